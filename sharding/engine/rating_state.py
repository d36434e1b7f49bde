"""The part of an engine that holds ids, ratings and each user's bookkeeping record."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from sharding.domain.arrays import Int32Array, Int64Array, StructuredArray
from sharding.domain.events import Events
from sharding.domain.partitioning import get_history_key, get_shards
from sharding.domain.settings import Settings
from sharding.domain.storage import ShardReader
from sharding.engine import item_counts, neighbour_lists
from sharding.kernels import history_codec, rating_table
from sharding.kernels.history_codec import EncodedEvents
from sharding.kernels.id_table import IdVocabulary

REMOTE = -1  # the owner shard, and the local shard index, of a user whom another engine owns

Value = TypeVar("Value")


class HistoryVersions(NamedTuple):
    """The versions of some users' histories. Versions compare by `erased_at` first."""

    erased_at: Int64Array  # the time of the last `forget` in milliseconds, or UNDATED
    event_counts: Int64Array  # the number of events in the history


class DecodedHistories(NamedTuple):
    """The events of several histories, concatenated."""

    events: EncodedEvents
    event_counts: Int64Array  # by history


class RatingState:
    """The base class of `Engine`: id vocabularies and the arrays that their codes index.

    Kernels index the arrays without bounds checks, so every method that can intern an id also
    resizes them. Intern ids only through these methods. A `users` array holds user codes.

    Attributes:
        settings: The current settings. Change them with `update_settings`.
        reader: The store that data is loaded from.
        assigned_shards: The shards that this engine owns. A shard's position in this list is
            its *local shard index*.
        users: The vocabulary of user ids.
        items: The vocabulary of item ids.
        rating_table: The loaded users' ratings. For `sharding.engine` only.
        rating_rows: By user code, the table's rows of (item, value). For `sharding.engine` only.
    """

    rating_rows: list[Int32Array]
    _records: StructuredArray  # a `rating_table.USER_STATE` by user code
    _item_counts: Int32Array  # current ratings, by item code and local shard index
    _rating_totals: Int64Array  # current ratings, by local shard index

    def __init__(
        self, settings: Settings, reader: ShardReader, assigned_shards: Sequence[int]
    ) -> None:
        self.settings = settings
        self.reader = reader
        self.assigned_shards = list(assigned_shards)
        self.users = IdVocabulary()
        self.items = IdVocabulary()
        self.rating_table = rating_table.create_rating_table(len(assigned_shards))
        self._local_indexes = {shard: index for index, shard in enumerate(assigned_shards)}
        self._like_counts = np.zeros((0, len(assigned_shards)), np.int32)  # as `_item_counts`
        self._remote_like_counts = np.zeros(0, np.int64)  # by item code
        self._derived_values: dict[str, Any] = {}
        self._user_count = 0  # of the users whose shard is recorded

    def update_settings(self, settings: Settings) -> None:
        """Adopt `settings`, unless their revision is older than the current one."""
        if settings.revision >= self.settings.revision:
            self.settings = settings
            self._derived_values.clear()

    def get_derived_value(self, name: str, compute: Callable[[], Value]) -> Value:
        """Return the result of `compute`, which is cached until a rating or a setting changes."""
        if name not in self._derived_values:
            value = compute()  # may load ratings, which clears the cache
            self._derived_values[name] = value
        return cast(Value, self._derived_values[name])

    def intern_users(self, user_ids: Sequence[str]) -> Int32Array:
        """Return the codes of `user_ids`. A new id gets the next code."""
        users = self.users.intern_ids(user_ids)
        self._ensure_capacity()
        return users

    def intern_user_lines(self, id_lines: bytes) -> Int32Array:
        """Return `intern_users` of newline-terminated ids."""
        users = self.users.intern_lines(id_lines)
        self._ensure_capacity()
        return users

    def intern_items(self, item_ids: Sequence[str]) -> Int32Array:
        """Return the codes of `item_ids`. A new id gets the next code."""
        items = self.items.intern_ids(item_ids)
        self._ensure_capacity()
        return items

    def encode_events(self, events: Events) -> EncodedEvents:
        """Return `events` with codes for ids. The value and time arrays are shared, not copied."""
        users = self.users.intern_ids(events.users)
        items = self.items.intern_ids(events.items)
        self._ensure_capacity()
        return EncodedEvents(
            users.take(events.user), items.take(events.item), events.value, events.time
        )

    def read_histories(self, user_ids: Sequence[str]) -> list[bytes]:
        """Return each user's stored history, or b"" if there is none."""
        return self.reader.read_histories(list(map(get_history_key, user_ids)))

    def decode_histories(self, users: Int32Array, histories: Sequence[bytes]) -> DecodedHistories:
        """Decode stored histories and intern their item ids, without applying the events.

        Args:
            users: For each history, the value of its events' `user` column.
            histories: Encoded histories, or suffixes of them.

        Returns:
            The events in stored order, and their number in each history.
        """
        events, event_counts = history_codec.decode_histories(users, histories, self.items)
        self._ensure_capacity()
        return DecodedHistories(events, event_counts)

    def find_loaded_users(self, user_ids: Sequence[str]) -> Int32Array:
        """Return the code of each id, or -1 if that user is not loaded. Interns nothing."""
        users = self.users.find_codes(user_ids)
        is_interned = users >= 0
        interned_users = users[is_interned]
        is_loaded = self._records["is_loaded"][interned_users]
        users[is_interned] = np.where(is_loaded, interned_users, -1)
        return users

    def get_rating_counts(self, users: Int32Array) -> Int32Array:
        """Return each loaded user's number of current ratings."""
        return self._records["rating_count"][users]

    def get_event_counts(self, users: Int32Array) -> Int64Array:
        """Return the number of events in each loaded user's history."""
        return self._records["event_count"][users]

    def get_erasure_times(self, users: Int32Array) -> Int64Array:
        """Return the time of each loaded user's last `forget`, or UNDATED."""
        return self._records["erased_at"][users]

    def get_latest_times(self, users: Int32Array) -> Int64Array:
        """Return an upper bound on the times of each loaded user's events, or UNDATED."""
        return self._records["latest_time"][users]

    def get_rewrite_times(self, users: Int32Array) -> Int64Array:
        """Return the latest time at which each user replaced or removed a rating, or UNDATED."""
        return self._records["rewritten_at"][users]

    def get_history_versions(self, users: Int32Array) -> HistoryVersions:
        """Return the version of each user's history that is in memory."""
        return HistoryVersions(
            erased_at=self.get_erasure_times(users), event_counts=self.get_event_counts(users)
        )

    def get_counts_at_search(self, users: Int32Array) -> Int32Array:
        """Return each user's `NeighbourList.count_at_search`, or that of a pending search."""
        return self._records["count_at_search"][users]

    def set_counts_at_search(self, users: Int32Array, counts: Int32Array | Sequence[int]) -> None:
        """Set the counts from which `claim_due_users` decides whether each user is due."""
        self._records["count_at_search"][users] = counts

    def claim_due_users(self, users: Int32Array) -> Int32Array:
        """Select the users who are due for a neighbour search, and mark the search as started.

        Args:
            users: The users to check. Duplicates are allowed.

        Returns:
            The distinct users who, since their last search, have had any event with the `recent`
            similarity, or else have reached one of `RENEWAL_RATING_COUNTS`.
        """
        if self.settings.is_recent:
            return neighbour_lists.claim_changed_users(self._records, users)
        if self.settings.renew == "never":
            return users[:0]
        return neighbour_lists.claim_due_users(self._records, users)

    def get_local_shard_indexes(self, users: Int32Array) -> Int32Array:
        """Return the position of each user's shard in `assigned_shards`, or REMOTE."""
        return self._records["local_shard_index"][users]

    def get_owner_shards(self, users: Int32Array) -> Int32Array:
        """Return each user's shard, or REMOTE if that shard is not assigned to this engine."""
        shards = np.array([*self.assigned_shards, REMOTE], np.int32)  # index -1 selects REMOTE
        return shards.take(self.get_local_shard_indexes(users))

    def get_owned_users(self) -> Int32Array:
        """Return the interned users of the assigned shards, in id order."""
        users = self.users.get_sorted_codes()
        return users.compress(self.get_local_shard_indexes(users) != REMOTE)

    def select_shard_users(self, users: Int32Array, shard: int) -> Int32Array:
        """Return those of `users` who belong to the assigned shard `shard`."""
        return users.compress(self.get_local_shard_indexes(users) == self._local_indexes[shard])

    def select_remote_users(self, users: Int32Array) -> Int32Array:
        """Return those of `users` whom another engine owns."""
        return users.compress(self.get_local_shard_indexes(users) == REMOTE)

    def iter_rows_by_shard(self, users: Int32Array) -> Iterator[tuple[int, Int64Array]]:
        """Group owned users by shard.

        Args:
            users: Users of the assigned shards.

        Yields:
            Each shard that has any of them, in the order of `assigned_shards`, with the
            positions of its users in `users`.
        """
        local_indexes = self.get_local_shard_indexes(users)
        for local_index in np.unique(local_indexes).tolist():
            yield self.assigned_shards[local_index], np.flatnonzero(local_indexes == local_index)

    def get_shard_rating_count(self, shard: int) -> int:
        """Return the number of current ratings of an assigned shard's loaded users."""
        return int(self._rating_totals[self._local_indexes[shard]])

    def encode_item_counts(self, shard: int) -> bytes:
        """Return an assigned shard's like counts by item, in the stored format."""
        local_index = self._local_indexes[shard]
        return item_counts.encode_item_counts(
            self.items,
            rating_counts=self._item_counts[:, local_index],
            like_counts=self._like_counts[:, local_index],
        )

    def set_remote_item_counts(self, encoded_counts: Iterable[bytes]) -> None:
        """Replace the like counts by item of the shards that are not assigned to this engine."""
        self._remote_like_counts = item_counts.sum_item_counts(self.items, encoded_counts)
        self._derived_values.clear()
        self._ensure_capacity()

    def _ensure_capacity(self) -> None:
        """Resize the arrays for the ids interned so far. This invalidates views of them."""
        user_count = len(self.users.ids)
        item_count = len(self.items.ids)
        if user_count > len(self._records) or item_count > len(self._item_counts):
            self._resize_arrays(user_count, item_count)
        if user_count > self._user_count:
            new_users = slice(self._user_count, user_count)
            shards = get_shards(self.users.ids[new_users], self.settings.shards)
            self._records["local_shard_index"][new_users] = [
                self._local_indexes.get(shard, REMOTE) for shard in shards
            ]
            self._user_count = user_count

    def _resize_arrays(self, user_count: int, item_count: int) -> None:
        arrays = rating_table.resize_rating_table(self.rating_table, user_count, item_count)
        self._records, self.rating_rows, self._item_counts, self._rating_totals = arrays
        if added_capacity := len(self._item_counts) - len(self._like_counts):
            self._like_counts = np.pad(self._like_counts, ((0, added_capacity), (0, 0)))
