"""A deployment's topic names and topic settings, and the types that describe its input."""

from typing import NamedTuple, Protocol, TypeVar

import msgspec

from sharding.domain.constants import DAY_MS
from sharding.domain.provenance import SOURCE_PARTITION_BASE
from sharding.domain.storage import Fingerprint
from streamer.config import SourceTopic
from streamer.errors import StreamerError
from streamer.kafka.barrier_header import Headers

Value = TypeVar("Value")

RESTORE_HINT = (
    "run `streamer export snapshot -o F`, "
    "then `streamer load --snapshot F --replace --from earliest`"
)
# How long processed inbox records are kept, and so how old a restored Redis dump may be.
INBOX_RETENTION_MS = 3 * DAY_MS
MAX_BATCH_BYTES = 1_048_588  # Kafka's default, which a broker may have lowered
# Kafka frees the bytes of deleted records only with their segment, so segments roll daily.
_CONFIG = {"cleanup.policy": "delete", "segment.ms": DAY_MS, "max.message.bytes": MAX_BATCH_BYTES}
INBOX_CONFIG = _CONFIG | {"retention.ms": -1, "retention.bytes": -1}  # only workers trim it
REJECTED_CONFIG = _CONFIG | {"retention.ms": 7 * DAY_MS}
RATINGS_CONFIG = {"cleanup.policy": "delete"}  # the broker's default may be compact


def topic_ids_differ(first_id: str, second_id: str) -> bool:
    """Whether both ids are known and differ. An id is "" below Kafka API version 2.8."""
    return bool(first_id and second_id) and first_id != second_id


def check_topic_id(topic: str, *, loaded_id: str, current_id: str) -> None:
    """Raise `StreamerError` if an input topic's id has changed since the load."""
    if topic_ids_differ(loaded_id, current_id):
        raise StreamerError(
            f"the topic {topic} was recreated, so the stored offsets are invalid: {RESTORE_HINT}"
        )


class PartitionName(NamedTuple):
    """The fields of kafka-python's `TopicPartition`, which an embedded load does not import."""

    topic: str
    partition: int


class InputTopics(NamedTuple):
    """The topics whose partitions are a deployment's input partitions."""

    ratings: str
    source: SourceTopic | None = None

    def get_topic_partition(self, input_partition: int) -> PartitionName:
        """Return the topic and the partition that an input partition stands for."""
        if self.source and input_partition >= SOURCE_PARTITION_BASE:
            return PartitionName(self.source.name, input_partition - SOURCE_PARTITION_BASE)
        return PartitionName(self.ratings, input_partition)

    def get_input_partition(self, topic: str, partition: int) -> int:
        """Return the input partition that stands for a partition of one of the topics."""
        return partition if topic == self.ratings else SOURCE_PARTITION_BASE + partition

    def get_names(self) -> list[str]:
        """Return the name of each topic."""
        return [self.ratings, self.source.name] if self.source else [self.ratings]


class TopicNames(NamedTuple):
    """A deployment's topics and consumer group."""

    ratings: str  # the input
    rejected: str  # the dead-letter topic
    inbox: str  # has a partition for each shard
    group: str
    source: SourceTopic | None = None

    @classmethod
    def for_deployment(
        cls, name: str, generation: str, ratings: str, source: SourceTopic | None = None
    ) -> "TopicNames":
        """The names for one `generation` of the deployment `name`, whose input is `ratings`."""
        return cls(
            ratings=ratings,
            rejected=f"{name}.rejected",
            inbox=f"{name}.inbox.{generation}",
            group=f"{name}.workers.{generation}",
            source=source,
        )

    @property
    def inputs(self) -> InputTopics:
        """The topics that the workers route."""
        return InputTopics(self.ratings, self.source)


class InputCheckpoint(msgspec.Struct):
    """The input topics, and the offsets before which a snapshot holds all of their events."""

    topic: str = msgspec.field(name="topic")
    topic_id: str = msgspec.field(name="topic_id")
    columns: dict[str, str] = msgspec.field(name="columns")
    positions: dict[int, int] = msgspec.field(name="positions")
    # The input positions of each user's last `forget`, by history key, and of items' last changes.
    erasures: dict[str, bytes] = msgspec.field(name="erasures", default_factory=dict)
    item_provenance: dict[str, bytes] = msgspec.field(name="item_provenance", default_factory=dict)
    fingerprints: dict[int, Fingerprint] = msgspec.field(name="fingerprints", default_factory=dict)
    source: SourceTopic | None = msgspec.field(name="source", default=None)
    # The snapshot has no event of a record at or after these offsets.
    overlap_end_offsets: dict[int, int] = msgspec.field(
        name="overlap_end_offsets", default_factory=dict
    )

    @property
    def inputs(self) -> InputTopics:
        """The topics that the positions refer to."""
        return InputTopics(self.topic, self.source)

    def remove_source(self) -> "InputCheckpoint":
        """Return a copy without the source topic, its positions and its fingerprints."""
        return msgspec.structs.replace(
            self,
            source=None,
            positions=_select_ratings_partitions(self.positions),
            fingerprints=_select_ratings_partitions(self.fingerprints),
            overlap_end_offsets=_select_ratings_partitions(self.overlap_end_offsets),
        )


def _select_ratings_partitions(values: dict[int, Value]) -> dict[int, Value]:
    return {key: value for key, value in values.items() if key < SOURCE_PARTITION_BASE}


class KafkaRecord(Protocol):
    """The fields that are read from kafka-python's `ConsumerRecord`."""

    partition: int
    offset: int
    timestamp: int
    value: bytes | None
    key: bytes | None
    headers: Headers
