"""The cluster's `wait`: polling the shards' checkpoints until the lists reflect earlier input."""

from collections.abc import Callable, Mapping
from contextlib import suppress

from sharding.domain.partitioning import get_routing_shard
from sharding.domain.storage import ShardCheckpoint
from streamer.clock import Clock
from streamer.errors import Unavailable
from streamer.kafka.client import KafkaClients
from streamer.kafka.topics import TopicNames
from streamer.kafka.truncation import get_cursors, verify_cursors
from streamer.stores.redis.store import RedisStore

# An event causes a chain of inbox messages. The longest chain is the event, a search with its
# responses (one round), a subscription, its response, and one more if the batch has a `forget`.
MAX_ROUNDS = 5
MAX_FORWARD_ROUNDS = 16  # more, if users are merged: one for each link that an event crosses
NO_WORKER_TIMEOUT_SECONDS = 25  # longer than a failover
MIN_POLL_SECONDS = 0.002
MAX_POLL_SECONDS = 0.2
POLL_BACKOFF_FRACTION = 0.02  # of the elapsed time, added to the poll interval


def wait_for_input(
    store: RedisStore, kafka: KafkaClients, topics: TopicNames, timeout: float | None, clock: Clock
) -> None:
    """Block until the stored lists reflect every record that is in the input topics now.

    Args:
        store: The store of the generation.
        kafka: The clients that fetch the topics' end offsets.
        topics: The topics of the generation.
        timeout: As for `CheckpointWaiter`.
        clock: The time source.

    Raises:
        Unavailable: The timeout expired.
        TruncationError: A topic has lost records that a shard had read.
    """

    def verify_logs() -> None:
        verify_cursors(kafka, get_cursors(topics, store.read_checkpoints(store.shards)))

    def has_routed_input(shard: int, checkpoint: ShardCheckpoint) -> bool:
        return all(
            checkpoint.input_offsets.get(partition, 0) >= end_offset
            for partition, end_offset in input_ends.items()
            if get_routing_shard(partition, len(store.shards)) == shard
        )

    def has_forwarded_events() -> bool:
        checkpoints = store.read_checkpoints(store.shards).values()
        return any(checkpoint.forwarded_count for checkpoint in checkpoints)

    waiter = CheckpointWaiter(store, timeout, clock, diagnose=verify_logs)
    input_ends = kafka.fetch_input_offsets(topics.inputs)
    waiter.wait_until(has_routed_input)
    completed_ends: Mapping[int, int] = {}
    for round_index in range(MAX_ROUNDS + MAX_FORWARD_ROUNDS):
        if round_index == MAX_ROUNDS and not has_forwarded_events():
            break
        inbox_ends = kafka.fetch_offsets(topics.inbox, store.shards)
        if inbox_ends == completed_ends:
            break
        waiter.wait_until_completed(inbox_ends)
        completed_ends = inbox_ends
    verify_logs()  # in a truncated log, an offset at the end does not imply completion


class CheckpointWaiter:
    """Polls the shards' checkpoints. All calls share one timeout.

    Args:
        store: The store of the generation.
        timeout: Seconds from construction. With None, a call fails only after a lagging shard has
            had no worker for `NO_WORKER_TIMEOUT_SECONDS`.
        clock: The time source.
        diagnose: Called when a lagging shard loses its worker and when the timeout expires. It
            may raise a more specific error; `Unavailable` is ignored.
    """

    def __init__(
        self,
        store: RedisStore,
        timeout: float | None,
        clock: Clock,
        diagnose: Callable[[], None] = lambda: None,
    ) -> None:
        self._store = store
        self._timeout = timeout
        self._diagnose = diagnose
        self._clock = clock
        self._start_time = clock.get_monotonic_seconds()
        self._last_assigned_time = self._start_time  # when every lagging shard last had a worker

    def wait_until_completed(self, inbox_ends: Mapping[int, int]) -> None:
        """Block until each shard has completed its inbox up to its offset in `inbox_ends`."""
        self.wait_until(lambda shard, checkpoint: checkpoint.completed_offset >= inbox_ends[shard])

    def wait_until(self, is_done: Callable[[int, ShardCheckpoint], bool]) -> None:
        """Block until `is_done(shard, checkpoint)` is true for every shard.

        Raises:
            Unavailable: The timeout expired.
        """
        had_unassigned_shards = False
        while lagging_shards := self._find_lagging_shards(is_done):
            worker_names = self._store.read_worker_names()
            now = self._clock.get_monotonic_seconds()
            unassigned_shards = [shard for shard in lagging_shards if not worker_names[shard]]
            if not unassigned_shards:
                self._last_assigned_time = now
            is_expired = self._is_expired(now)
            if is_expired or (unassigned_shards and not had_unassigned_shards):
                with suppress(Unavailable):
                    self._diagnose()
            had_unassigned_shards = bool(unassigned_shards)
            if is_expired and unassigned_shards:
                raise Unavailable(
                    f"no worker owns {_format_shards(unassigned_shards)}. Start "
                    "`streamer worker`. Nothing is lost: the records remain in Kafka."
                )
            if is_expired:
                raise Unavailable(
                    f"wait timed out after {self._timeout:g} s with unprocessed records in "
                    f"{_format_shards(lagging_shards)}. Retry or increase --timeout (timeout=)."
                )
            backoff_seconds = (now - self._start_time) * POLL_BACKOFF_FRACTION
            self._clock.sleep(min(MAX_POLL_SECONDS, MIN_POLL_SECONDS + backoff_seconds))

    def _find_lagging_shards(self, is_done: Callable[[int, ShardCheckpoint], bool]) -> list[int]:
        checkpoints = self._store.read_checkpoints(self._store.shards)
        return [shard for shard in checkpoints if not is_done(shard, checkpoints[shard])]

    def _is_expired(self, now: float) -> bool:
        if self._timeout is None:
            return now - self._last_assigned_time > NO_WORKER_TIMEOUT_SECONDS
        return now - self._start_time > self._timeout


def _format_shards(shards: list[int]) -> str:
    noun = "shard" if len(shards) == 1 else "shards"
    return f"{noun} {', '.join(map(str, shards))}"
