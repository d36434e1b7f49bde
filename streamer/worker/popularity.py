"""Keeps the list of the most rated items up to date across workers, within a few seconds."""

from collections.abc import Mapping

from sharding.distributed.state_machine import ShardStateMachine
from sharding.domain.catalogue import CATALOGUE_SHARD
from sharding.domain.storage import ShardCheckpoint, WriteBatch
from sharding.engine.fallback import encode_popular_list
from streamer.clock import Clock
from streamer.stores.redis.store import RedisStore

# The interval between two updates, as a multiple of an update's duration. It limits the updates
# to 5% of a worker's time.
UPDATE_INTERVAL_FACTOR = 20


class PopularityUpdater:
    """Each shard stores its item counts. The catalogue's owner sums them and stores the list.

    It is a part of `ShardWorker`, which provides the locking and commits the writes.

    Args:
        store: The store from which to read the other workers' item counts.
        state_machine: The state of the assigned shards.
        checkpoints: The assigned shards' checkpoints. Their `item_counts_offset` is updated.
        clock: The time source for `is_due`.
    """

    def __init__(
        self,
        store: RedisStore,
        state_machine: ShardStateMachine,
        checkpoints: Mapping[int, ShardCheckpoint],
        clock: Clock,
    ) -> None:
        self._store = store
        self._state_machine = state_machine
        self._checkpoints = checkpoints
        self._clock = clock
        self._remote_shards = [shard for shard in store.shards if shard not in checkpoints]
        self._remote_offsets: list[int] | None = None  # at which the loaded counts were computed
        self._due_at = clock.get_monotonic_seconds()

    def load_remote_counts(self) -> None:
        """Load the other workers' item counts, and make the next update store the list."""
        self._update_remote_counts()
        self._remote_offsets = None

    def is_due(self) -> bool:
        """Return whether the interval since the last `collect_writes` has elapsed."""
        return self._clock.get_monotonic_seconds() >= self._due_at

    def collect_writes(self) -> Mapping[int, WriteBatch]:
        """Return each assigned shard's pending writes, with any new counts and popular list."""
        started_at = self._clock.get_monotonic_seconds()
        writes = self._state_machine.drain_writes()
        has_local_changes = any(
            checkpoint.item_counts_offset != checkpoint.inbox_offset
            for checkpoint in self._checkpoints.values()
        )
        if has_local_changes:
            self._state_machine.add_item_counts(writes)
            for checkpoint in self._checkpoints.values():
                checkpoint.item_counts_offset = checkpoint.inbox_offset
        # Every worker needs the total counts, to answer a filtered query with popular items.
        has_remote_changes = self._update_remote_counts()
        if CATALOGUE_SHARD in writes and (has_local_changes or has_remote_changes):
            writes[CATALOGUE_SHARD].popular_list = encode_popular_list(self._state_machine.engine)
        elapsed_seconds = self._clock.get_monotonic_seconds() - started_at
        self._due_at = started_at + UPDATE_INTERVAL_FACTOR * elapsed_seconds
        return writes

    def _update_remote_counts(self) -> bool:
        """Read the other workers' item counts if they have changed, and return whether they had."""
        checkpoints = self._store.read_checkpoints(self._remote_shards)
        offsets = [checkpoint.item_counts_offset for checkpoint in checkpoints.values()]
        if offsets == self._remote_offsets:
            return False
        self._state_machine.engine.set_remote_item_counts(
            map(self._store.read_item_counts, self._remote_shards)
        )
        self._remote_offsets = offsets
        return True
