"""The `forget` events that Kafka acknowledged and a replaced deployment never applied."""

from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from itertools import islice

import numpy as np
from kafka import TopicPartition

from sharding.domain.constants import FORGET
from sharding.domain.partitioning import get_history_key
from streamer.backends.cluster.client_factory import ClientFactory
from streamer.backends.cluster.kafka_gateway import KafkaGateway
from streamer.clock import get_time_ms
from streamer.config import ConnectionConfig
from streamer.errors import StreamerError
from streamer.kafka.client import EARLIEST, KafkaClients
from streamer.kafka.range_reader import read_ranges
from streamer.kafka.topics import topic_ids_differ
from streamer.kafka.truncation import get_input_cursors, verify_cursors
from streamer.stores.redis.store import RedisStore
from streamer.validation.mapped_records import MappedParser

RECORDS_PER_BATCH = 100


def iter_pending_erasures(
    kafka: KafkaClients,
    config: ConnectionConfig,
    store: RedisStore,
    end_offsets: Mapping[int, int],
    clients: ClientFactory,
) -> Iterator[tuple[str, int]]:
    """Find the `forget` events in the ratings topic that `store` may not have applied.

    Args:
        kafka: The clients that read the topic.
        config: The location of the cluster.
        store: The store of the deployment that is being replaced.
        end_offsets: By partition, the offset to stop at. Other partitions are read to the end.
        clients: The factory of the clients that determine which records `store` has applied.

    Yields:
        The history key and the time in milliseconds of each `forget`.
    """
    deployment = store.deployment
    topic = kafka.describe_topic(deployment.topic)
    if topic is None:
        return
    applied_offsets: Mapping[int, int] = {}
    if not topic_ids_differ(topic.id, deployment.topic_id):
        # If the shard state or the inbox is lost, or a log truncated, any record may be unapplied.
        with (
            suppress(StreamerError),
            closing(KafkaGateway(config, store, clients=clients)) as gateway,
        ):
            checkpoint = gateway.get_input_checkpoint().remove_source()
            cursors = get_input_cursors(
                checkpoint.inputs, checkpoint.positions, checkpoint.fingerprints
            )
            verify_cursors(kafka, cursors)
            applied_offsets = checkpoint.positions
    earliest_offsets = kafka.fetch_offsets(deployment.topic, range(topic.partitions), EARLIEST)
    latest_offsets = kafka.fetch_offsets(deployment.topic, earliest_offsets)
    parser = MappedParser(deployment.settings.mapping, deployment.columns)
    for partition, latest_offset in latest_offsets.items():
        start_offset = max(earliest_offsets[partition], applied_offsets.get(partition, 0))
        offsets = range(start_offset, end_offsets.get(partition, latest_offset))
        records = read_ranges(kafka, {TopicPartition(deployment.topic, partition): offsets})
        while batch := list(islice(records, RECORDS_PER_BATCH)):
            parsed = parser.parse_messages([record.value for record in batch])
            now = get_time_ms()
            timestamps = np.array([record.timestamp for record in batch], np.int64)
            timestamps[(timestamps < 0) | (timestamps > now)] = now
            record_indexes = parsed.event_indexes[:, 0]
            events = parsed.events.fill_missing_times(timestamps[record_indexes])
            forgets = events.take(events.value == FORGET)
            yield from zip(map(get_history_key, forgets.users), forgets.time.tolist(), strict=True)
