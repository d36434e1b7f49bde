"""A worker's reads from and writes to Kafka."""

import math
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kafka import TopicPartition, errors

from sharding.domain.storage import OutboxMessage, ShardCheckpoint
from streamer.clock import get_time_ms
from streamer.errors import StreamerError
from streamer.kafka import compat, truncation
from streamer.kafka.client import EARLIEST, KafkaClients
from streamer.kafka.dead_letters import RejectedEvent, encode_dead_letters
from streamer.kafka.topics import (
    INBOX_RETENTION_MS,
    REJECTED_CONFIG,
    RESTORE_HINT,
    KafkaRecord,
    TopicNames,
)

# A site's records are several times as large as native ones, and each step has a fixed cost. So
# the limits on the bytes of a step are this many times as high with a source topic.
SOURCE_BYTES_FACTOR = 4


class PollResult(NamedTuple):
    """The records of one poll, in offset order within each partition."""

    inputs: list[KafkaRecord]  # of the ratings topic
    inboxes: list[KafkaRecord]  # each key is the time of the oldest input record that caused it
    sources: Sequence[KafkaRecord] = ()  # of the source topic


class LoopbackRecord(NamedTuple):
    """A record that a worker has sent to one of its own inboxes."""

    partition: int
    offset: int
    timestamp: int
    value: bytes | None
    key: bytes | None


class _PendingSend(NamedTuple):
    future: Any
    payload: bytes


class KafkaTransport:
    """Reads input partitions and inboxes, and writes inbox messages and dead letters.

    Offsets come from the shards' checkpoints, not from the consumer group. The class is not
    thread-safe. Its methods raise `Unavailable` if Kafka does not respond.

    Args:
        kafka: The Kafka clients. `close` closes them.
        topics: The deployment's topic names.
        topic_id: The id that the ratings topic had when the deployment was loaded.
    """

    def __init__(self, kafka: KafkaClients, topics: TopicNames, topic_id: str) -> None:
        self._kafka = kafka
        self._topics = topics
        self._topic_id = topic_id
        self._consumer: Any = None
        self._checkpoints: Mapping[int, ShardCheckpoint] = {}
        self._input_partitions: list[TopicPartition] = []
        self._loopback_records: list[Any] = []
        self._source_resume_time = math.inf  # by the monotonic clock, while the source is paused
        self._monitored_producer: Any = None
        self._has_reconnected = False  # since the last verification of the logs
        self._verified_epochs: dict[TopicPartition, int | None] | None = None

    def fetch_input_partitions(self) -> list[int]:
        """Return the current input partitions.

        Raises:
            StreamerError: An input topic was deleted and recreated.
        """
        return self._kafka.fetch_input_partitions(self._topics.inputs, self._topic_id)

    def assign_shards(self, checkpoints: Mapping[int, ShardCheckpoint]) -> None:
        """Assign the inboxes and input partitions of some shards, at their stored offsets.

        Args:
            checkpoints: By shard. Missing fingerprints are filled in. The caller must update
                them with the records of each poll before the next poll, because reading resumes
                from them after a reconnect.
        """
        # A new consumer has no buffered records, and no state left by a decoding error.
        self._close_consumer()
        self._kafka.require_topic(self._topics.inbox)
        self._kafka.ensure_topic(
            self._topics.rejected, 1, REJECTED_CONFIG, replicate_like=self._topics.ratings
        )
        cursors = truncation.get_cursors(self._topics, checkpoints)
        self._input_partitions = [
            topic_partition for topic_partition, cursor in cursors.items() if not cursor.is_inbox
        ]
        self._complete_fingerprints(checkpoints, cursors)
        self._verified_epochs = None  # so that the first poll verifies the logs
        bytes_factor = SOURCE_BYTES_FACTOR if self._topics.source else 1
        self._consumer = self._kafka.create_consumer(fetch_factor=bytes_factor)
        self._checkpoints = checkpoints
        compat.limit_poll_bytes(self._consumer, bytes_factor * compat.MAX_POLL_BYTES)
        compat.add_connect_callback(self._consumer, self._mark_reconnected)
        with self._kafka.translate_errors():
            self._consumer.assign(list(cursors))
        self._seek_cursors(cursors)

    def poll(self, timeout_seconds: float) -> PollResult:
        """Return the next records.

        Args:
            timeout_seconds: The maximum time to wait if no record is available.

        Returns:
            The records. There are none after a timeout, a reconnect or a change of leader.

        Raises:
            TruncationError: A partition has lost records that were already read.
            StreamerError: Kafka has deleted unread records, or the ratings topic was recreated.
        """
        if time.monotonic() >= self._source_resume_time:
            self._source_resume_time = math.inf
            self._consumer.resume(*self._get_source_cursors())
        if self._loopback_records:
            result = PollResult(inputs=[], inboxes=self._loopback_records)
            self._loopback_records = []
        else:
            result = self._poll_consumer(timeout_seconds)
        # Checked after the fetch: the client reconnects silently and resumes at the same offsets.
        epochs = compat.get_leader_epochs(self._consumer)
        if not self._has_reconnected and epochs == self._verified_epochs:
            return result
        self._has_reconnected = False
        self._verified_epochs = epochs
        self._verify_logs()
        # Fetched records may come from before or after a broker's restart, so fetch them again.
        compat.discard_fetches(self._consumer)
        self._seek_cursors(self._get_cursors())
        return PollResult(inputs=[], inboxes=[])

    def pause_source(self, seconds: float) -> None:
        """Stop reading the source topic for `seconds`, then resume at the checkpoints' offsets."""
        cursors = self._get_source_cursors()
        self._seek_cursors(cursors)
        self._consumer.pause(*cursors)
        self._source_resume_time = time.monotonic() + seconds

    def send_messages(
        self,
        messages: Sequence[OutboxMessage],
        *,
        rejected_events: Sequence[RejectedEvent] = (),
        caused_at_ms: int,
    ) -> None:
        """Send messages and dead letters, and return once Kafka has confirmed all of them.

        Each inbox has at most one unconfirmed message, so if a send fails, no later message
        reaches the same inbox.

        Args:
            messages: The messages for the inboxes, in order.
            rejected_events: The events for the dead-letter topic.
            caused_at_ms: The time of the oldest input record that caused the messages. It is
                sent as their key, for the latency metric.
        """
        if not messages and not rejected_events:
            return
        with self._kafka.borrow_producer() as producer:
            if producer is not self._monitored_producer:
                # A loopback record bypasses the consumer, so only the producer's reconnect
                # shows that the log may have been truncated before it.
                self._monitored_producer = producer
                compat.add_connect_callback(producer, self._mark_reconnected)
                self._mark_reconnected()
            # Dead letters first: one rejected send fails all pending sends, on every topic.
            for value, headers in encode_dead_letters(rejected_events):
                future = producer.send(self._topics.rejected, value, headers=headers)
                self._kafka.confirm_sends(self._topics.rejected, [future])
            self._send_to_inboxes(producer, messages, caused_at_ms)

    def get_input_positions(self) -> dict[int, int]:
        """Return, by input partition, the offset after the polled records and their markers.

        Transaction markers occupy offsets, so this can exceed the last record's offset plus 1.
        """
        with self._kafka.translate_errors():
            return {
                self._topics.inputs.get_input_partition(*topic_partition): position
                for topic_partition in self._input_partitions
                if (position := self._get_position(topic_partition)) is not None
            }

    def get_checkpoint_offsets(self) -> dict[TopicPartition, int]:
        """Return the next offset of each assigned partition, according to the checkpoints."""
        return {partition: cursor.position for partition, cursor in self._get_cursors().items()}

    def get_lag(self) -> int:
        """Return the number of unread records in the assigned partitions, as of the last fetch."""
        lag = 0
        with self._kafka.translate_errors():
            for topic_partition in self._consumer.assignment():
                end_offset = self._consumer.highwater(topic_partition) or 0
                position = self._get_position(topic_partition) or 0
                lag += max(0, end_offset - position)
        return lag

    def trim_inboxes(self, completed_offsets: Mapping[int, int]) -> None:
        """Delete the inbox records that are completed and older than `INBOX_RETENTION_MS`.

        Args:
            completed_offsets: By shard, the offset below which no record is needed any more.
        """
        inbox = self._topics.inbox
        shards = list(completed_offsets)
        retained_from = self._kafka.fetch_offsets(inbox, shards, get_time_ms() - INBOX_RETENTION_MS)
        start_offsets = self._kafka.fetch_offsets(inbox, shards, EARLIEST)
        new_start_offsets = {}
        for shard in shards:
            offset = min(completed_offsets[shard], retained_from[shard])
            if offset > start_offsets[shard]:
                new_start_offsets[TopicPartition(inbox, shard)] = offset
        if new_start_offsets:
            with self._kafka.borrow_admin() as admin:
                admin.delete_records(new_start_offsets)

    def close(self) -> None:
        """Close all connections. The transport reconnects if it is used again."""
        self._close_consumer()
        self._kafka.close()

    def _complete_fingerprints(
        self, checkpoints: Mapping[int, ShardCheckpoint], cursors: truncation.Cursors
    ) -> None:
        fingerprints = truncation.complete_fingerprints(self._kafka, cursors)
        input_fingerprints = {
            self._topics.inputs.get_input_partition(*topic_partition): fingerprints[topic_partition]
            for topic_partition in self._input_partitions
            if topic_partition in fingerprints
        }
        for shard, checkpoint in checkpoints.items():
            inbox = TopicPartition(self._topics.inbox, shard)
            checkpoint.inbox_fingerprint = fingerprints.get(inbox)
            checkpoint.input_fingerprints = {
                partition: fingerprint
                for partition, fingerprint in input_fingerprints.items()
                if partition in checkpoint.input_offsets
            }

    def _poll_consumer(self, timeout_seconds: float) -> PollResult:
        with self._kafka.translate_errors():
            try:
                batches = self._consumer.poll(timeout_ms=timeout_seconds * 1000)
            except (errors.OffsetOutOfRangeError, errors.LogTruncationError) as error:
                self._verify_logs()  # raises a more specific error, if there is one
                raise StreamerError(
                    f"Kafka no longer holds records that were still to be read ({error}). "
                    f"To continue without them, {RESTORE_HINT}"
                ) from None
        sources: list[KafkaRecord] = []
        result = PollResult(inputs=[], inboxes=[], sources=sources)
        for topic_partition, records in batches.items():
            if topic_partition.topic == self._topics.inbox:
                result.inboxes.extend(records)
            elif topic_partition.topic == self._topics.ratings:
                result.inputs.extend(records)
            else:
                sources.extend(records)
        return result

    def _send_to_inboxes(
        self, producer: Any, messages: Sequence[OutboxMessage], caused_at_ms: int
    ) -> None:
        inbox = self._topics.inbox
        key = b"%d" % caused_at_ms
        pending_sends: dict[int, _PendingSend] = {}

        def confirm_send(shard: int) -> None:
            future, payload = pending_sends[shard]
            for offset in self._kafka.confirm_sends(inbox, [future]):
                record = LoopbackRecord(
                    partition=shard, offset=offset, timestamp=caused_at_ms, value=payload, key=key
                )
                self._add_loopback_record(record)

        for message in messages:
            for shard in message.shards:
                if shard in pending_sends:
                    confirm_send(shard)
                future = producer.send(inbox, message.payload, key, partition=shard)
                pending_sends[shard] = _PendingSend(future, message.payload)
        for shard in pending_sends:
            confirm_send(shard)

    def _add_loopback_record(self, record: LoopbackRecord) -> None:
        """Deliver a confirmed record without a fetch, if it is the next of an assigned inbox."""
        if record.partition not in self._checkpoints:
            return
        inbox = TopicPartition(self._topics.inbox, record.partition)
        if self._get_position(inbox) == record.offset:
            self._consumer.seek(inbox, record.offset + 1)
            self._loopback_records.append(record)

    def _mark_reconnected(self) -> None:
        """Make the next poll verify the logs. Called from the clients' network threads."""
        self._has_reconnected = True

    def _verify_logs(self) -> None:
        self.fetch_input_partitions()  # report a recreated topic as such, not as truncated
        truncation.verify_cursors(self._kafka, self._get_cursors())

    def _get_cursors(self) -> truncation.Cursors:
        return truncation.get_cursors(self._topics, self._checkpoints)

    def _get_source_cursors(self) -> truncation.Cursors:
        return {
            topic_partition: cursor
            for topic_partition, cursor in self._get_cursors().items()
            if topic_partition.topic not in (self._topics.ratings, self._topics.inbox)
        }

    def _get_position(self, topic_partition: TopicPartition) -> int | None:
        """Return the consumer's next offset without blocking, or None if it is unknown."""
        position: int | None = self._consumer.position(topic_partition, timeout_ms=0)
        return position

    def _seek_cursors(self, cursors: truncation.Cursors) -> None:
        for topic_partition, cursor in cursors.items():
            self._consumer.seek(topic_partition, cursor.position)

    def _close_consumer(self) -> None:
        consumer = self._consumer
        self._consumer = None
        self._checkpoints = {}
        self._loopback_records = []
        if consumer:
            compat.close_client(consumer)
