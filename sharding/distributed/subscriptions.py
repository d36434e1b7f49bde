"""Which shards have fans of which users. A subscription is never withdrawn."""

import math
from collections.abc import Iterator

import numpy as np

from sharding.domain.arrays import BoolArray, Int32Array, iter_chunks
from sharding.domain.partitioning import get_history_key
from sharding.domain.storage import WriteBatch
from sharding.engine.state import Engine
from sharding.kernels.jit import grow_array


class Subscriptions:
    """The subscribers of an engine's users, and the subscriptions that its shards have requested.

    A user's subscribers are stored as a bit mask by shard, which is read on first use.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        # Incoming subscriptions, by owned user and subscribing shard.
        self._subscribed = np.zeros((0, engine.settings.shards), np.bool_)
        self._is_loaded = np.zeros(0, np.bool_)  # by user: whether the stored mask has been read
        self._unsaved_users: set[int] = set()
        # Outgoing requests since the shards were loaded, by neighbour and local shard index.
        self._is_requested = np.zeros((0, len(engine.assigned_shards)), np.bool_)

    def get_subscribers(self, users: Int32Array) -> BoolArray:
        """Return, for each owned user and each shard, whether the shard is subscribed."""
        user_count = len(self._engine.users)
        self._subscribed = grow_array(self._subscribed, user_count)
        self._is_loaded = grow_array(self._is_loaded, user_count)
        for chunk in iter_chunks(users[~self._is_loaded[users]]):
            self._subscribed[chunk] = self._read_subscribers(chunk)
            self._is_loaded[chunk] = True
        return self._subscribed[users]

    def add_subscriber(self, users: Int32Array, shard: int) -> None:
        """Subscribe `shard` to the histories of the owned `users`. This is idempotent."""
        was_subscribed = self.get_subscribers(users)[:, shard]
        self._unsaved_users.update(users[~was_subscribed].tolist())
        self._subscribed[users, shard] = True

    def claim_new_subscriptions(
        self, fan_shard_indexes: Int32Array, neighbours: Int32Array
    ) -> Iterator[tuple[int, list[str]]]:
        """Select the subscriptions that have not been requested yet, and mark them as requested.

        Args:
            fan_shard_indexes: For each edge of the neighbour graph, its fan's local shard index.
            neighbours: For each edge, its neighbour's code.

        Yields:
            An assigned shard, and the distinct user ids that it must subscribe to.
        """
        engine = self._engine
        self._is_requested = grow_array(self._is_requested, len(engine.users))
        is_new = ~self._is_requested[neighbours, fan_shard_indexes]
        self._is_requested[neighbours, fan_shard_indexes] = True
        for local_index in np.unique(fan_shard_indexes[is_new]).tolist():
            new_neighbours = np.unique(neighbours[is_new & (fan_shard_indexes == local_index)])
            yield engine.assigned_shards[local_index], engine.users.get_ids(new_neighbours)

    def add_to_writes(self, writes: dict[int, WriteBatch]) -> None:
        """Add the masks that have changed since the last call to their shards' batches."""
        if not self._unsaved_users:
            return
        engine = self._engine
        users = np.fromiter(self._unsaved_users, np.int32)
        for user, shard in zip(
            users.tolist(), engine.get_owner_shards(users).tolist(), strict=True
        ):
            key = get_history_key(engine.users.ids[user])
            writes[shard].subscribers[key] = np.packbits(self._subscribed[user]).tobytes()
        self._unsaved_users.clear()

    def _read_subscribers(self, users: Int32Array) -> BoolArray:
        engine = self._engine
        shard_count = engine.settings.shards
        keys = list(map(get_history_key, engine.users.get_ids(users)))
        empty_mask = bytes(math.ceil(shard_count / 8))
        data = b"".join(mask or empty_mask for mask in engine.reader.read_subscribers(keys))
        masks = np.frombuffer(data, np.uint8).reshape(len(users), -1)
        return np.unpackbits(masks, axis=1, count=shard_count).view(np.bool_)
