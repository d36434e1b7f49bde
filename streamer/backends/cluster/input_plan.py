"""The input topics of a new deployment: their validation and their start offsets."""

import logging
import re
from collections.abc import Mapping
from typing import NamedTuple

from sharding.domain.provenance import SOURCE_PARTITION_BASE
from streamer.config import SourceTopic
from streamer.errors import BadUsage, StreamerError, translate_to_usage_error
from streamer.formatting import format_value
from streamer.kafka.client import EARLIEST, LATEST, KafkaClients, TopicDescription
from streamer.kafka.topics import RATINGS_CONFIG, InputCheckpoint, InputTopics, topic_ids_differ
from streamer.validation.scalars import parse_date

TOPIC_NAME_PATTERN = re.compile(r"[A-Za-z0-9._-]{1,249}")

log = logging.getLogger("streamer")


class InputRequest(NamedTuple):
    """The options of a load that concern its topics. `Recommender.load` documents them."""

    topic: str | None = None
    source_topic: str | None = None
    schema_registry: str | None = None
    start: object = None  # "earliest", "latest", a date, or None


class InputPlan(NamedTuple):
    """How a new deployment reads its input. Offsets are by input partition.

    Attributes:
        topic: The name of the ratings topic.
        topic_id: Kafka's id of that topic.
        source: The source topic, if any.
        field_names: The `Deployment.columns` of the restored snapshot, if they still apply.
        start_offsets: The offset of the first record to apply.
        snapshot_input: The checkpoint of the restored snapshot, if it refers to the ratings topic.
            It has no positions in any other source topic than `source`.
        is_resuming: Whether `start_offsets` continue from `snapshot_input`.
        replay_end_offsets: See `ShardCheckpoint.replay_end_offsets`.
    """

    topic: str
    topic_id: str
    source: SourceTopic | None
    field_names: dict[str, str]
    start_offsets: dict[int, int]
    snapshot_input: InputCheckpoint | None
    is_resuming: bool
    replay_end_offsets: dict[int, int]

    @property
    def inputs(self) -> InputTopics:
        """The topics to read."""
        return InputTopics(self.topic, self.source)


def plan_input(
    kafka: KafkaClients,
    request: InputRequest,
    *,
    default_topic: str,
    partition_count: int,
    snapshot_input: InputCheckpoint | None,
    replace: bool,
    reads_changes: bool,
) -> InputPlan:
    """Create the ratings topic if it does not exist, and determine where to start reading.

    Args:
        kafka: The Kafka clients.
        request: The options. Without a start, reading resumes from the snapshot in the topics
            that it refers to, and otherwise starts at the earliest record.
        default_topic: The ratings topic, unless `request` or the snapshot names one.
        partition_count: The number of partitions, if the ratings topic is created.
        snapshot_input: The input checkpoint of the snapshot that is being restored, if any.
        replace: Whether the load may replace a deployment.
        reads_changes: Whether the source topic has change events, and so may be compacted.

    Raises:
        BadUsage: An option is invalid, or a start is required.
        StreamerError: A topic is compacted, the source topic does not exist, or records since the
            snapshot have expired.
    """
    topic = request.topic or (snapshot_input.topic if snapshot_input else default_topic)
    validate_topic_name(topic, "--topic (topic=)")
    start_timestamp = EARLIEST if request.start is None else parse_start(request.start)
    snapshot_source = snapshot_input.source if snapshot_input else None
    source = _describe_source(kafka, request, snapshot_source, reads_changes=reads_changes)
    if source and source.name == topic:
        raise BadUsage(
            f"--source-topic (source_topic=) is never written, but {topic} is also the ratings "
            "topic, which receives streamer's own writes. Pass another --topic (topic=)."
        )
    field_names = snapshot_input.columns if snapshot_input and snapshot_input.topic == topic else {}
    if kafka.describe_topic(topic):
        _check_cleanup_policy(kafka, topic, log_level=logging.WARNING)
    description = kafka.ensure_topic(topic, partition_count, RATINGS_CONFIG)
    if snapshot_input and not _is_snapshot_topic(kafka, topic, description, snapshot_input):
        snapshot_input = None
    if snapshot_input and not is_same_source(source, snapshot_input.source):
        snapshot_input = snapshot_input.remove_source()

    inputs = InputTopics(topic, source)
    end_offsets = kafka.fetch_input_offsets(inputs, LATEST)
    start_offsets = kafka.fetch_input_offsets(inputs, start_timestamp)
    if request.start is None and snapshot_input:
        _check_retention(snapshot_input, start_offsets)
        start_offsets = start_offsets | snapshot_input.positions
    elif request.start is None and replace:
        _check_is_empty(inputs, start_offsets=start_offsets, end_offsets=end_offsets)
    return InputPlan(
        topic=topic,
        topic_id=description.id,
        source=source,
        field_names=field_names,
        start_offsets=start_offsets,
        snapshot_input=snapshot_input,
        is_resuming=request.start is None and snapshot_input is not None,
        replay_end_offsets={
            partition: end_offset
            for partition, end_offset in end_offsets.items()
            if snapshot_input is None and start_offsets[partition] < end_offset
        },
    )


def is_same_source(first: SourceTopic | None, second: SourceTopic | None) -> bool:
    """Return whether offsets in one source topic are valid in the other."""
    if first is None or second is None:
        return first is second
    return first.name == second.name and not topic_ids_differ(first.id, second.id)


def validate_topic_name(topic: str, option_name: str) -> None:
    """Raise `BadUsage`, which names `option_name`, unless `topic` is a valid name."""
    if not TOPIC_NAME_PATTERN.fullmatch(topic):
        raise BadUsage(
            f"{option_name} must be 1 to 249 letters, digits, . _ or -, got {format_value(topic)}"
        )


def parse_start(start: object) -> int:
    """Convert the option `--from` to `EARLIEST`, `LATEST` or a timestamp in milliseconds."""
    if start == "earliest":
        return EARLIEST
    if start == "latest":
        return LATEST
    with translate_to_usage_error("--from (from_=) must be earliest, latest or a date: "):
        return max(0, parse_date(start))


def _describe_source(
    kafka: KafkaClients,
    request: InputRequest,
    snapshot_source: SourceTopic | None,
    *,
    reads_changes: bool,
) -> SourceTopic | None:
    name = request.source_topic
    registry_url = request.schema_registry
    if snapshot_source and name in (None, snapshot_source.name):
        name = snapshot_source.name
        registry_url = registry_url or snapshot_source.schema_registry
    if name is None:
        if registry_url is not None:
            raise BadUsage(
                "--schema-registry (schema_registry=) requires --source-topic (source_topic=)"
            )
        return None
    validate_topic_name(name, "--source-topic (source_topic=)")
    if registry_url:
        from streamer.kafka.schema_registry import validate_registry_url  # imports fastavro

        registry_url = validate_registry_url(registry_url)
    description = kafka.describe_topic(name)
    if description is None:
        raise StreamerError(
            f"Kafka at {kafka.address} has no topic {name}. Check --source-topic (source_topic=)."
        )
    if not reads_changes:
        _check_cleanup_policy(kafka, name, log_level=logging.INFO)  # read rights must suffice
    return SourceTopic(
        name=name,
        id=description.id,
        schema_registry=registry_url or "",
        may_be_compacted=reads_changes,
    )


def _check_cleanup_policy(kafka: KafkaClients, topic: str, *, log_level: int) -> None:
    policy = kafka.get_topic_config(topic, "cleanup.policy")
    if policy is None:
        log.log(
            log_level,
            "Cannot verify that topic %s has cleanup.policy=delete: "
            "the ACLs must allow DescribeConfigs on it",
            topic,
        )
    elif "compact" in policy:
        raise StreamerError(
            f"topic {topic} has cleanup.policy={policy}, and compaction drops all but the "
            "last event of each key: set cleanup.policy=delete, or use another topic"
        )


def _check_is_empty(
    inputs: InputTopics, *, start_offsets: Mapping[int, int], end_offsets: Mapping[int, int]
) -> None:
    for partition, end_offset in end_offsets.items():
        if start_offsets[partition] != end_offset:
            raise BadUsage(
                f"topic {inputs.get_topic_partition(partition).topic} already has records. Pass "
                "--from earliest (from_='earliest') to apply them again, --from latest to skip "
                "them, or --from DATE."
            )


def _check_retention(snapshot_input: InputCheckpoint, earliest_offsets: Mapping[int, int]) -> None:
    for partition, earliest_offset in earliest_offsets.items():
        if partition >= SOURCE_PARTITION_BASE and snapshot_input.source is None:
            continue  # a new source topic is read from its start
        if snapshot_input.positions.get(partition, 0) < earliest_offset:
            topic = snapshot_input.inputs.get_topic_partition(partition).topic
            raise StreamerError(
                f"topic {topic} has deleted records that are newer than the "
                "snapshot. Pass --from earliest (from_='earliest') to continue without them."
            )


def _is_snapshot_topic(
    kafka: KafkaClients, topic: str, description: TopicDescription, checkpoint: InputCheckpoint
) -> bool:
    """Return whether the positions of a snapshot's `checkpoint` are offsets of this topic."""
    if checkpoint.topic != topic or topic_ids_differ(checkpoint.topic_id, description.id):
        return False
    if checkpoint.topic_id and description.id:
        return True
    # Without both ids, only a position past the end identifies a recreated topic.
    end_offsets = kafka.fetch_offsets(topic, range(description.partitions))
    return all(
        offset <= end_offsets.get(partition, -1)
        for partition, offset in checkpoint.remove_source().positions.items()
    )
