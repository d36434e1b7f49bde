"""Membership of the consumer group, which assigns shards to workers."""

import gc
import logging
from collections.abc import Collection, Mapping
from threading import Event, Thread
from typing import NamedTuple

from kafka import ConsumerRebalanceListener, OffsetAndMetadata, TopicPartition

from streamer.errors import StreamerError
from streamer.kafka.client import KafkaClients
from streamer.kafka.compat import CLOSE_TIMEOUT_SECONDS, close_client, make_joins_blocking
from streamer.kafka.topics import TopicNames

log = logging.getLogger("streamer.worker")

POLL_TIMEOUT_MS = 250
MAX_POLL_INTERVAL_MS = 30_000
RETRY_BACKOFF_MS = 250
REJOIN_DELAY_SECONDS = 2


class Assignment(NamedTuple):
    """The values of `GroupMembership.assignment_epoch` and `GroupMembership.shards`."""

    epoch: int
    shards: tuple[int, ...] | None


class GroupMembership(ConsumerRebalanceListener):  # type: ignore[misc]
    """A group member that subscribes to the inbox topic, whose partitions are the shards.

    The member reads no records and has its own thread, so a slow load neither expires its session
    nor delays a rebalance. The thread starts on construction and runs until `close`.

    Args:
        kafka: Creates the member's consumer.
        topics: Names the inbox topic and the group.
    """

    def __init__(self, kafka: KafkaClients, topics: TopicNames) -> None:
        self._kafka = kafka
        self._topics = topics
        self._shards: tuple[int, ...] | None = None
        self._assignment_epoch = 0
        self._previous_shards: tuple[int, ...] = ()
        self._previous_generation_id = -1
        self._pending_offsets: Mapping[TopicPartition, int] = {}
        self._stop_event = Event()
        self._thread = Thread(target=self._maintain_membership, name="membership", daemon=True)
        self._thread.start()

    @property
    def shards(self) -> tuple[int, ...] | None:
        """The assigned shards, or None during a rebalance and outside the group."""
        return self._shards

    @property
    def assignment_epoch(self) -> int:
        """Increases when the shards change, or another worker may have owned one meanwhile."""
        return self._assignment_epoch

    def get_assignment(self) -> Assignment:
        """Return the current assignment. Its epoch is never newer than its shards."""
        # `on_partitions_assigned` writes these in the opposite order. If it runs in between,
        # the caller gets an outdated epoch and reloads, rather than keeping outdated shards.
        epoch = self._assignment_epoch
        return Assignment(epoch, self._shards)

    def commit_offsets(self, offsets: Mapping[TopicPartition, int]) -> None:
        """Commit `offsets` to the group asynchronously, on a best-effort basis.

        They are only for lag monitoring tools. Workers resume from the offsets in Redis.
        """
        self._pending_offsets = offsets

    def close(self) -> None:
        """Leave the group and stop the thread."""
        self._stop_event.set()
        self._thread.join(2 * CLOSE_TIMEOUT_SECONDS)

    def on_partitions_assigned(self, assigned: Collection[TopicPartition]) -> None:
        """Publish a new assignment. kafka-python calls this at the end of a rebalance."""
        self._consumer.pause(*assigned)
        for topic_partition in assigned:
            self._consumer.seek(topic_partition, 0)  # even a paused partition needs a position
        shards = tuple(sorted(topic_partition.partition for topic_partition in assigned))
        generation_id = self._consumer.group_metadata().generation_id
        self._shards = shards
        if shards != self._previous_shards or generation_id != self._previous_generation_id + 1:
            self._assignment_epoch += 1
        self._previous_shards = shards
        self._previous_generation_id = generation_id

    def on_partitions_revoked(self, revoked: Collection[TopicPartition]) -> None:
        """Clear the assignment. kafka-python calls this at the start of a rebalance."""
        self._shards = None

    def _maintain_membership(self) -> None:
        while not self._stop_event.is_set():
            try:
                self._run_consumer()
            except StreamerError as error:
                log.warning("Consumer group membership failed: %s", error)
            except Exception:  # without this thread, the worker would never get shards again
                log.exception("The Kafka client failed; rejoining the consumer group")
            gc.collect()  # the client leaves the sockets of failed connections in reference cycles
            self._stop_event.wait(REJOIN_DELAY_SECONDS)

    def _run_consumer(self) -> None:
        """Join the group with a new consumer, and poll until `close` or an error."""
        self._consumer = self._kafka.create_consumer(
            group_id=self._topics.group,
            max_poll_interval_ms=MAX_POLL_INTERVAL_MS,
            retry_backoff_ms=RETRY_BACKOFF_MS,
        )
        # kafka-python 3.0.13 abandons or hangs in a join that outlasts the poll that started it.
        make_joins_blocking(self._consumer)
        try:
            with self._kafka.translate_errors():
                self._consumer.subscribe([self._topics.inbox], listener=self)
                while not self._stop_event.is_set():
                    self._consumer.poll(timeout_ms=POLL_TIMEOUT_MS)
                    self._commit_pending_offsets()
        finally:
            self._shards = None
            close_client(self._consumer)

    def _commit_pending_offsets(self) -> None:
        if offsets := self._pending_offsets:
            self._pending_offsets = {}
            self._consumer.commit_async(
                {partition: OffsetAndMetadata(offset) for partition, offset in offsets.items()}
            )
