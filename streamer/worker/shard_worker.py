"""The state of one assignment of shards, and the order of its reads, writes and sends."""

import logging
import secrets
from collections.abc import Iterator, Mapping, Sequence
from threading import Lock
from typing import NamedTuple

import msgspec

from sharding.distributed.messages import RoutedEvents, decode_message
from sharding.distributed.state_machine import ShardStateMachine
from sharding.domain.partitioning import get_routing_shard
from sharding.domain.provenance import SOURCE_PARTITION_BASE
from sharding.domain.query import Answer, Query
from sharding.domain.storage import ShardCheckpoint, WriteBatch
from streamer.clock import SYSTEM_CLOCK, Clock, get_time_ms
from streamer.errors import BadUsage
from streamer.kafka.dead_letters import RejectionLog
from streamer.kafka.schema_registry import RegistryUnavailable
from streamer.kafka.topics import KafkaRecord
from streamer.kafka.truncation import compute_fingerprint
from streamer.models import dispatch, live
from streamer.stores.redis.store import RedisStore
from streamer.worker.popularity import PopularityUpdater
from streamer.worker.router import Router
from streamer.worker.transport import SOURCE_BYTES_FACTOR, KafkaTransport

# A poll's timeout is short while there is state to flush, so that a gap in the stream flushes it.
LINGER_SECONDS = 0.01
IDLE_SECONDS = 0.5
ROUTING_CHUNK_BYTES = 2**20  # parsing multiplies the size, especially for rejected events
SOURCE_PAUSE_SECONDS = 5  # after a failed request to the schema registry

log = logging.getLogger("streamer.worker")

_EMPTY_BATCH = WriteBatch()


class WorkerStatistics(NamedTuple):
    """The work done since the statistics were last drained."""

    event_count: int  # events and item changes routed
    rejected_count: int  # events sent to the dead-letter topic
    delivery_count: int  # rating changes applied to a fan's scores
    recompute_count: int  # lists computed from scratch
    latencies_ms: list[int]  # for each inbox batch, from its oldest input record to its commit


class ShardWorker:
    """Routes the input partitions of some shards, processes their inboxes, and answers queries.

    One thread calls `start` and then the other methods. Only `execute_query` may be called from
    other threads. If any other method raises, memory may be ahead of the store: discard the
    instance and start a new one. All of them raise `FencedError` if a shard has a newer owner or
    Redis has lost writes, and `Unavailable` if Redis or Kafka does not respond.

    Args:
        store: The deployment's store. It keeps this assignment's fencing tokens, so it must not
            be shared with another worker.
        transport: The connection to Kafka. `start` assigns its partitions.
        shards: The shards that the consumer group has assigned to this process.
        clock: The time source for limiting the rate of popularity updates.
    """

    # `start` sets these.
    input_partitions: list[int]
    _state_machine: ShardStateMachine
    _popularity: PopularityUpdater

    def __init__(
        self,
        store: RedisStore,
        transport: KafkaTransport,
        shards: Sequence[int],
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        self.assigned_shards = tuple(shards)
        self._store = store
        self._transport = transport
        self._clock = clock
        self._shard_count = len(store.shards)
        self._router = Router(store.deployment)
        self._rejection_log = RejectionLog()

        # Guards the engine and the fencing tokens. While the lock is free and `_is_consistent`
        # is true, the engine equals the store.
        self._lock = Lock()
        self._is_consistent = False
        self._has_pending_state = False  # whether `flush_checkpoints` may have anything to commit
        self._checkpoints: dict[int, ShardCheckpoint] = {}
        self._committed_checkpoints: dict[int, bytes] = {}  # encoded, to detect changes

        self._event_count = 0
        self._rejected_count = 0
        self._latencies_ms: list[int] = []

    def start(self) -> None:
        """Acquire the shards, load their state, resend their outboxes and assign the partitions.

        Acquiring a shard replaces its fencing token, so its previous owner can no longer write.
        """
        for shard in self.assigned_shards:
            self._checkpoints[shard] = self._store.acquire_shard(shard)
            self._committed_checkpoints[shard] = msgspec.msgpack.encode(self._checkpoints[shard])
        self._state_machine = ShardStateMachine(
            self._store, self._checkpoints, secrets.token_hex(8)
        )
        self._commit_recomputed_lists()
        self._send_outboxes(get_time_ms())

        self.input_partitions = self._transport.fetch_input_partitions()
        for partition in self.input_partitions:
            if checkpoint := self._checkpoints.get(get_routing_shard(partition, self._shard_count)):
                # A partition that was added after `streamer load` has no offset yet.
                checkpoint.input_offsets.setdefault(partition, 0)
        self._transport.assign_shards(self._checkpoints)

        self._popularity = PopularityUpdater(
            self._store, self._state_machine, self._checkpoints, self._clock
        )
        self._popularity.load_remote_counts()
        self._is_consistent = True

    def poll_and_process(self) -> bool:
        """Run one step: poll Kafka, route the input records and process the inbox records.

        The delivery guarantees depend on this order of effects. For input records:

        1. Commit each partition's fingerprint, so that a later truncation is detected.
        2. Send the events to their shards' inboxes and the rejected ones to the dead-letter
           topic, and wait for Kafka's confirmation.
        3. Advance the input offsets in memory. A failure before the next commit repeats the
           records, and their receivers drop the duplicates.

        Then, for inbox records:

        4. Verify the fencing tokens, if a message could come from a newer owner of an assigned
           shard.
        5. Apply the messages in memory, which adds the resulting messages to the outboxes.
        6. Commit each shard's histories, lists, offsets and outbox in one atomic, fenced write.
        7. Send the outboxes and wait for confirmation. Local messages are not sent: the fencing
           tokens are verified instead.
        8. Clear the outboxes and advance the completed offsets in memory. The next commit stores
           both, and a failure before it sends the outboxes again.

        Effects 4 to 6 happen under the lock, so a query never sees uncommitted state.

        Returns:
            Whether the poll returned any record.
        """
        timeout_seconds = LINGER_SECONDS if self._has_pending_state else IDLE_SECONDS
        input_records, inbox_records, source_records = self._transport.poll(timeout_seconds)
        if input_records:
            self._route_input_records(input_records, is_source=False)
        if source_records:
            try:
                self._route_input_records(source_records, is_source=True)
            except RegistryUnavailable as error:  # the other topics do not depend on the registry
                log.warning("Pausing the source topic for %g s: %s", SOURCE_PAUSE_SECONDS, error)
                self._transport.pause_source(SOURCE_PAUSE_SECONDS)
        if inbox_records:
            self._process_inbox_batch(inbox_records)
        self._has_pending_state = bool(input_records or inbox_records or source_records)
        return self._has_pending_state

    def flush_checkpoints(self) -> None:
        """Commit input offsets and cleared outboxes, then verify the fencing tokens."""
        self._flush_writes(self._create_empty_writes())

    def flush_popularity(self) -> None:
        """Flush the checkpoints, together with the item counts and the popular list if due."""
        if self._popularity.is_due():
            with self._lock:
                writes = self._popularity.collect_writes()
        else:
            writes = self._create_empty_writes()
        self._flush_writes(writes)

    def execute_query(self, shard: int, query: Query, model_store: RedisStore) -> Answer | None:
        """Answer a query from committed state. Blocks while a step changes the state.

        Args:
            shard: The assigned shard that owns the query's user.
            query: The query to answer.
            model_store: The store from which to read a trained model that `query` names.

        Returns:
            The answer, or None if the worker has not started or a step has failed part-way.

        Raises:
            FencedError: `shard` has a newer owner, so the answer could be stale.
            StreamerError: `query` is invalid, or Redis is unavailable.
        """
        with self._lock:
            if not self._is_consistent:
                return None
            self._store.verify_tokens([shard])
            engine = self._state_machine.engine
            has_fixed_lists = not engine.settings.is_recent
            if has_fixed_lists and query.model and live.find_live_model(model_store, query.model):
                raise BadUsage(
                    f"the model {query.model} needs every user's ratings, which workers with fixed "
                    "neighbour lists do not have. Run `streamer refresh --similarity recent`."
                )
            return dispatch.execute_query(engine, model_store, query)

    def drain_statistics(self) -> WorkerStatistics:
        """Return the counters and reset them."""
        engine_statistics = self._state_machine.engine.drain_statistics()
        statistics = WorkerStatistics(
            event_count=self._event_count,
            rejected_count=self._rejected_count,
            delivery_count=engine_statistics.delivery_count,
            recompute_count=engine_statistics.recompute_count,
            latencies_ms=self._latencies_ms,
        )
        self._event_count = 0
        self._rejected_count = 0
        self._latencies_ms = []
        return statistics

    def get_completed_offsets(self) -> dict[int, int]:
        """Return, by shard, the inbox offset below which every effect is stored or sent."""
        return {
            shard: checkpoint.completed_offset for shard, checkpoint in self._checkpoints.items()
        }

    def _commit_recomputed_lists(self) -> None:
        """Commit the result of loading, without the lists that equal their stored value."""
        writes = self._state_machine.drain_writes()
        for shard, write in writes.items():
            stored_lists = self._store.read_lists(shard)
            write.lists = {
                user: encoded_list
                for user, encoded_list in write.lists.items()
                if encoded_list != stored_lists.get(user, b"")
            }
        self._commit_writes(writes)

    def _route_input_records(self, records: Sequence[KafkaRecord], *, is_source: bool) -> None:
        self._commit_fingerprints(records, is_source=is_source)
        chunk_bytes = ROUTING_CHUNK_BYTES * (SOURCE_BYTES_FACTOR if is_source else 1)
        for chunk in _iter_routing_chunks(records, chunk_bytes):
            self._route_input_batch(chunk, is_source=is_source)

    def _commit_fingerprints(self, records: Sequence[KafkaRecord], *, is_source: bool) -> None:
        """Commit the fingerprints of input `records`, before any is routed.

        Shards drop repeated offsets. If this worker crashed with its stored offset behind the
        events that it had sent, a truncation between the two would be undetected, and new events
        would be dropped as duplicates.
        """
        for partition, record in _get_last_records(records, is_source=is_source).items():
            fingerprints = self._get_routing_checkpoint(partition).input_fingerprints
            if partition not in fingerprints or fingerprints[partition].offset < record.offset:
                fingerprints[partition] = compute_fingerprint(record, is_inbox=False)
        with self._lock:
            self._commit_writes(self._create_empty_writes())

    def _route_input_batch(self, records: Sequence[KafkaRecord], *, is_source: bool) -> None:
        """Route `records`, send the messages, and advance the input offsets."""
        result = self._router.route_records(records, is_source=is_source)
        self._transport.send_messages(
            result.messages,
            rejected_events=result.dead_letters,
            caused_at_ms=min(record.timestamp for record in records),
        )
        for partition, record in _get_last_records(records, is_source=is_source).items():
            self._advance_input_offset(partition, record.offset + 1)
        self._rejection_log.add_events(result.dead_letters)
        for partition, record_count in result.rejected_counts.items():
            self._get_routing_checkpoint(partition).rejected_count += record_count
        for partition, record_count in result.ignored_counts.items():
            self._get_routing_checkpoint(partition).ignored_count += record_count
        self._event_count += result.event_count
        self._rejected_count += len(result.dead_letters)

    def _process_inbox_batch(self, records: list[KafkaRecord]) -> None:
        """Apply inbox `records`, commit the writes, and send the outboxes."""
        caused_at_ms = min(int(record.key or get_time_ms()) for record in records)
        messages = [decode_message(record.value or b"") for record in records]
        with self._lock:
            if len(self.assigned_shards) > 1 and any(
                type(message) is not RoutedEvents for message in messages
            ):
                # An update about a user of an assigned shard is dropped as already applied.
                # That is correct only if it does not come from a newer owner of that shard.
                self._store.verify_tokens(self.assigned_shards)
            self._is_consistent = False
            for record, message in zip(records, messages, strict=True):
                self._state_machine.handle_message(record.partition, message)
                self._checkpoints[record.partition].inbox_offset = record.offset + 1
            for shard, record in _get_last_records(records).items():
                fingerprint = compute_fingerprint(record, is_inbox=True)
                self._checkpoints[shard].inbox_fingerprint = fingerprint
            self._commit_writes(self._state_machine.drain_writes())
            self._is_consistent = True
        self._latencies_ms.append(get_time_ms() - caused_at_ms)
        self._send_outboxes(caused_at_ms)

    def _commit_writes(self, writes: Mapping[int, WriteBatch]) -> None:
        """Write each shard's batch and checkpoint atomically, unless nothing has changed."""
        changed_writes = {}
        for shard, write in writes.items():
            checkpoint = self._checkpoints[shard]
            checkpoint.rating_count = self._state_machine.get_rating_count(shard)
            encoded_checkpoint = msgspec.msgpack.encode(checkpoint)
            if encoded_checkpoint != self._committed_checkpoints[shard] or write != _EMPTY_BATCH:
                write.checkpoint = checkpoint
                self._committed_checkpoints[shard] = encoded_checkpoint
                changed_writes[shard] = write
        if changed_writes:
            self._store.commit_writes(changed_writes)

    def _send_outboxes(self, caused_at_ms: int) -> None:
        """Send the committed outboxes, and clear them in memory."""
        messages = [
            message for checkpoint in self._checkpoints.values() for message in checkpoint.outbox
        ]
        remote_messages = [message for message in messages if not message.is_local]
        self._transport.send_messages(remote_messages, caused_at_ms=caused_at_ms)
        if len(remote_messages) < len(messages):
            # A worker that acquires a shard after this check loads the updates from the store.
            with self._lock:
                self._store.verify_tokens(self.assigned_shards)
        for shard, checkpoint in self._checkpoints.items():
            checkpoint.outbox = []
            checkpoint.completed_offset = self._state_machine.get_completed_offset(shard)
        self._has_pending_state = True

    def _flush_writes(self, writes: Mapping[int, WriteBatch]) -> None:
        for partition, offset in self._transport.get_input_positions().items():
            self._advance_input_offset(partition, offset)
        with self._lock:
            self._commit_writes(writes)
            # A shard with nothing to commit must also detect that Redis has lost its writes.
            self._store.verify_tokens(self.assigned_shards)
        self._rejection_log.write_if_due()

    def _create_empty_writes(self) -> dict[int, WriteBatch]:
        return {shard: WriteBatch() for shard in self.assigned_shards}

    def _get_routing_checkpoint(self, partition: int) -> ShardCheckpoint:
        return self._checkpoints[get_routing_shard(partition, self._shard_count)]

    def _advance_input_offset(self, partition: int, offset: int) -> None:
        input_offsets = self._get_routing_checkpoint(partition).input_offsets
        input_offsets[partition] = max(input_offsets[partition], offset)


def _get_last_records(
    records: Sequence[KafkaRecord], *, is_source: bool = False
) -> dict[int, KafkaRecord]:
    """Return the last record of each inbox or input partition."""
    first_partition = SOURCE_PARTITION_BASE if is_source else 0
    return {first_partition + record.partition: record for record in records}


def _iter_routing_chunks(
    records: Sequence[KafkaRecord], chunk_bytes: int
) -> Iterator[Sequence[KafkaRecord]]:
    """Split `records`, ending each chunk with the record that reaches `chunk_bytes`."""
    start = 0
    byte_count = 0
    for stop, record in enumerate(records, 1):
        byte_count += len(record.value or b"")
        if byte_count >= chunk_bytes or stop == len(records):
            yield records[start:stop]
            start = stop
            byte_count = 0
