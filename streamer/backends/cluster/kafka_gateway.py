"""The operations of a cluster's client that use Kafka.

Function-level imports keep numba out of a process that only writes a rating.
"""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import TYPE_CHECKING, Any

from kafka import TopicPartition

from sharding.domain.catalogue import Item
from sharding.domain.events import Events
from sharding.domain.partitioning import get_routing_shard, get_shards
from sharding.domain.provenance import OFFSET_SHIFT
from sharding.domain.settings import Settings
from sharding.domain.storage import ShardCheckpoint
from streamer.backends.cluster.client_factory import DEFAULT_CLIENT_FACTORY, ClientFactory
from streamer.backends.cluster.waiter import CheckpointWaiter, wait_for_input
from streamer.config import ConnectionConfig
from streamer.errors import Unavailable
from streamer.kafka import truncation
from streamer.kafka.producer import EventProducer
from streamer.kafka.range_reader import read_ranges
from streamer.kafka.topics import InputCheckpoint, TopicNames
from streamer.stores.redis.store import RedisStore

if TYPE_CHECKING:
    from sharding.engine.neighbour_lists import NeighbourList

SNAPSHOT_WAIT_SECONDS = 10  # for the workers to process their inboxes before a snapshot

log = logging.getLogger("streamer")


class KafkaGateway:
    """The Kafka clients and topics of one generation.

    Any method may raise `Unavailable` if Kafka or Redis does not respond in time.

    Args:
        config: The location of the cluster.
        store: The store of the generation.
        clients: The factory of the Kafka clients, and the clock for waiting.
    """

    def __init__(
        self,
        config: ConnectionConfig,
        store: RedisStore,
        *,
        clients: ClientFactory = DEFAULT_CLIENT_FACTORY,
    ) -> None:
        deployment = store.deployment
        self.store = store
        self._clock = clients.clock
        self._kafka_clients = clients.connect_kafka(config)
        self._topics = TopicNames.for_deployment(
            config.name, deployment.generation, deployment.topic, deployment.source
        )
        self._producer = EventProducer(
            self._kafka_clients,
            self._topics.inputs,
            topic_id=deployment.topic_id,
            columns=deployment.columns,
            has_mapping=not deployment.settings.mapping.is_native,
        )

    def write_events(self, events: Events | None, items: Sequence[Item]) -> None:
        """Write events and item changes to the input topic, and block until acknowledged."""
        self._producer.write_events(events, items)

    def write_ignored_count(self, record_count: int) -> None:
        """Report records that this process has ignored, and block until acknowledged."""
        self._producer.write_ignored_count(record_count)

    def replace_neighbours(
        self,
        settings: Settings,
        users: list[str],
        erased_at: list[int],
        neighbour_lists: list[NeighbourList],
    ) -> None:
        """Send each shard its users' part of a refresh. See `Backend.replace_neighbours`."""
        from sharding.distributed.messages import ReplaceNeighbours, encode_message

        messages = [ReplaceNeighbours(settings, [], [], []) for _ in self.store.shards]
        for index, shard in enumerate(get_shards(users, len(messages))):
            messages[shard].users.append(users[index])
            messages[shard].erased_at.append(erased_at[index])
            messages[shard].lists.append(neighbour_lists[index])
        inbox = self._topics.inbox
        with self._kafka_clients.borrow_producer() as producer:
            for shard, message in enumerate(messages):
                for record in encode_message(message):
                    future = producer.send(inbox, record, partition=shard)
                    self._kafka_clients.confirm_sends(inbox, [future])

    def wait(self, timeout: float | None) -> None:
        """Check that no input topic was recreated, then call `wait_for_input`."""
        self._kafka_clients.fetch_input_partitions(
            self._topics.inputs, self.store.deployment.topic_id
        )
        wait_for_input(self.store, self._kafka_clients, self._topics, timeout, self._clock)

    def compute_lags(self, checkpoints: Mapping[int, ShardCheckpoint]) -> list[int]:
        """Count each shard's unprocessed inbox records and unrouted input records.

        Args:
            checkpoints: The checkpoint of every shard, in shard order.
        """
        inbox_ends = self._kafka_clients.fetch_offsets(self._topics.inbox, checkpoints)
        lags = [inbox_ends[shard] - checkpoints[shard].inbox_offset for shard in checkpoints]
        input_ends = self._kafka_clients.fetch_input_offsets(self._topics.inputs)
        for partition, end_offset in input_ends.items():
            shard = get_routing_shard(partition, len(checkpoints))
            lags[shard] += end_offset - checkpoints[shard].input_offsets.get(partition, 0)
        return [max(0, lag) for lag in lags]

    def read_dead_letters(self) -> list[dict[str, Any]]:
        """Return the records of the dead-letter topic."""
        from streamer.kafka import dead_letters

        return dead_letters.read_dead_letters(
            self._kafka_clients, self._topics.rejected, self.store.deployment.columns
        )

    def get_input_checkpoint(self) -> InputCheckpoint:
        """Return the input offsets before which every event is in Redis.

        Blocks for up to `SNAPSHOT_WAIT_SECONDS`, so that workers can apply the routed events.
        """
        store = self.store
        offsets: dict[int, int] = {}
        for checkpoint in store.read_checkpoints(store.shards).values():
            offsets |= checkpoint.input_offsets
        inbox_ends = self._kafka_clients.fetch_offsets(self._topics.inbox, store.shards)
        with suppress(Unavailable):
            if any(store.read_worker_names()):
                waiter = CheckpointWaiter(store, SNAPSHOT_WAIT_SECONDS, self._clock)
                waiter.wait_until_completed(inbox_ends)

        # An event that is routed but still in an inbox or an outbox is not in Redis.
        checkpoints = store.read_checkpoints(store.shards)
        for partition, offset in self._find_first_input_offsets(checkpoints).items():
            offsets[partition] = min(offset, offsets.get(partition, 0))
        if self._is_inbox_truncated(checkpoints):  # any routed event may be missing from Redis
            offsets = dict.fromkeys(offsets, 0)

        fingerprints = {
            partition: fingerprint
            for checkpoint in checkpoints.values()
            for partition, fingerprint in checkpoint.input_fingerprints.items()
        }
        overlap_ends = dict(store.deployment.overlap_end_offsets)
        for partition, fingerprint in fingerprints.items():
            overlap_ends[partition] = max(fingerprint.offset + 1, overlap_ends.get(partition, 0))

        # Provenance is read before the items, so that it covers only changes that are copied.
        return InputCheckpoint(
            topic=store.deployment.topic,
            topic_id=store.deployment.topic_id,
            columns=store.deployment.columns,
            source=store.deployment.source,
            positions=offsets,
            item_provenance=store.read_all_item_provenance(),
            fingerprints=fingerprints,
            overlap_end_offsets=overlap_ends,
        )

    def close(self) -> None:
        """Close the Kafka clients."""
        self._kafka_clients.close()

    def _is_inbox_truncated(self, checkpoints: Mapping[int, ShardCheckpoint]) -> bool:
        cursors = truncation.get_cursors(self._topics, checkpoints)
        inbox_cursors = {
            partition: cursor for partition, cursor in cursors.items() if cursor.is_inbox
        }
        try:
            truncation.verify_cursors(self._kafka_clients, inbox_cursors)
        except truncation.TruncationError:
            return True
        return False

    def _find_first_input_offsets(
        self, checkpoints: Mapping[int, ShardCheckpoint]
    ) -> dict[int, int]:
        """Return, by input partition, the offset of the earliest event that is in transit."""
        from sharding.distributed import messages

        # Fetched after the checkpoints, so they cover every message that has left an outbox.
        inbox_ends = self._kafka_clients.fetch_offsets(self._topics.inbox, checkpoints)
        ranges = {
            TopicPartition(self._topics.inbox, shard): range(
                checkpoint.inbox_offset, inbox_ends[shard]
            )
            for shard, checkpoint in checkpoints.items()
        }
        payloads = chain(
            (unsent.payload for checkpoint in checkpoints.values() for unsent in checkpoint.outbox),
            (record.value for record in read_ranges(self._kafka_clients, ranges)),
        )
        first_offsets: dict[int, int] = {}
        has_pending_refresh = False
        for message in map(messages.decode_message, payloads):
            has_pending_refresh |= isinstance(message, messages.ReplaceNeighbours)
            if isinstance(message, messages.RoutedEvents):
                origins = message.rows[["partition", "sequence_number"]].tolist()
            elif isinstance(message, messages.RoutedItemChanges):
                origins = zip(message.partitions, message.sequence_numbers, strict=True)
            elif isinstance(message, messages.ForwardedEvents):
                provenances = filter(None, (event.provenance for event in message.events))
                origins = [(each.partition, each.sequence_number) for each in provenances]
            else:
                continue
            for partition, sequence_number in origins:
                offset = sequence_number >> OFFSET_SHIFT
                first_offsets[partition] = min(offset, first_offsets.get(partition, offset))
        if has_pending_refresh:
            log.warning("A refresh has not reached every shard: repeat it after a restore.")
        return first_offsets
