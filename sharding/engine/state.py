"""The in-memory state of one process's shards: ratings, neighbour graph, catalogue and top lists.

A user is *loaded* once their ratings are in memory, and *materialized* once their top list is
maintained here. Both happen on demand, so that a one-off command reads only what it needs.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sharding.domain.arrays import BoolArray, Int32Array, Int64Array, get_distinct, iter_chunks
from sharding.domain.catalogue import Catalogue, Item
from sharding.domain.constants import END_OF_TIME, MIN_RATING_VALUE, UNDATED
from sharding.domain.settings import Settings
from sharding.domain.storage import RaterCandidates, ShardReader
from sharding.engine import item_counts, neighbour_lists
from sharding.engine.aggregation import Aggregator
from sharding.engine.neighbour_lists import LIST_CHUNK_SIZE, NeighbourList
from sharding.engine.rating_state import RatingState
from sharding.kernels import (
    fan_out,
    history_codec,
    latest_likes,
    neighbour_graph,
    rater_index,
    rating_table,
    scoring,
)
from sharding.kernels.history_codec import EncodedEvents
from sharding.kernels.latest_likes import LatestLikes
from sharding.kernels.like_counts import update_like_counts
from sharding.kernels.rater_index import RaterIndex
from sharding.kernels.top_k import TopKTable

MAX_PARTIAL_READS = 4  # of raters by item. A process that needs more is not a one-off command


class TopKConfig(NamedTuple):
    """The resources of one top list. Any values give the same lists; larger ones recompute less."""

    spare_candidate_count: int = 27  # candidates kept below the visible ones
    counter_count: int = 1024  # a power of two
    # Lookups of a neighbour's rating allowed between recomputes, per item that a recompute handles.
    lookup_budget_ratio: float = 0.25


class EngineStatistics(NamedTuple):
    """Work done since the statistics were last drained."""

    delivery_count: int  # rating changes passed to a fan
    recompute_count: int  # lists computed from scratch


class Engine(RatingState):
    """Maintains the top lists of the assigned shards' users as ratings change.

    The engine reads from its store and never writes to it; `EventProcessor` collects the writes.
    It is not thread-safe. Only the engine assigns its attributes, and only `sharding.engine` uses
    the kernel structures `graph`, `scorer` and `fan_out_state`.

    Args:
        settings: The deployment's settings.
        reader: The store to load histories, neighbour lists and the catalogue from.
        assigned_shards: The shards to own. May be empty, for an engine that only reads.
        is_empty: Whether the store has no users yet, so that there is nothing to load.

    Attributes:
        catalogue: The items' titles, categories and availability.
        unavailable: By item code, whether the item is withdrawn. May be longer than `items`.
        min_rating: The lowest rating that adds to a score, in thousandths.
        min_like_value: The lowest rating that is a like, in thousandths.
        is_fully_loaded: Whether every owned user is loaded.
        has_all_users: Whether `load_all_users` has loaded the users of every shard.
        is_fully_materialized: Whether every owned user is materialized.
    """

    top_k_config = TopKConfig()
    trending_window = latest_likes.WINDOW
    unavailable: BoolArray

    def __init__(
        self,
        settings: Settings,
        reader: ShardReader,
        assigned_shards: Sequence[int],
        *,
        is_empty: bool = False,
    ) -> None:
        super().__init__(settings, reader, assigned_shards)
        config = self.top_k_config
        self._aggregator = Aggregator(self.rating_table, settings.aggregate)
        self.catalogue = Catalogue()
        self._category_items: dict[str, Int32Array] = {}
        self.min_rating = MIN_RATING_VALUE if settings.min_rating is None else settings.min_rating
        self.min_like_value = max(self.min_rating, 1)  # a like is also above 0
        self.graph = neighbour_graph.create_graph()
        self.scorer = scoring.create_scorer(self.rating_table, self.items.table, self.min_rating)
        self._top_lists = TopKTable.create_empty(
            settings.list_size, config.spare_candidate_count, config.counter_count
        )
        self.fan_out_state = fan_out.create_fan_out_state(self.scorer, self.graph, self._top_lists)
        self.is_fully_loaded = is_empty
        self.is_fully_materialized = is_empty
        self.has_all_users = is_empty
        # Created on first use, so that fixed neighbour lists do not pay for them.
        self._rater_index: RaterIndex | None = None
        self._latest_likes: LatestLikes | None = None
        self._partial_read_count = 0
        self.delivery_count = 0
        self.recompute_count = 0
        self._stale_list_count = 0
        if assigned_shards:
            # The most rated items get the lowest codes, so that they do not share a counter.
            encoded_counts = reader.read_item_counts(assigned_shards[0])
            item_ids = item_counts.get_most_rated_items(encoded_counts, config.counter_count)
            self.items.intern_ids(item_ids)
        self._resize_arrays(user_count=0, item_count=len(self.items))
        self.reload_catalogue()

    def update_settings(self, settings: Settings) -> None:
        """Adopt `settings`, unless their revision is older than the current one."""
        super().update_settings(settings)
        if not self.settings.is_recent:
            self.has_all_users = False  # other shards stop sending their new users
            self._rater_index = None
            self._latest_likes = None

    def drain_statistics(self) -> EngineStatistics:
        """Return the counters and reset them."""
        statistics = EngineStatistics(
            delivery_count=self.delivery_count, recompute_count=self.recompute_count
        )
        self.delivery_count = 0
        self.recompute_count = 0
        return statistics

    # Ratings

    def apply_events(
        self, batch: EncodedEvents, supersede_from: Int64Array = rating_table.ORDER_BY_TIME_ONLY
    ) -> BoolArray:
        """Apply events and deliver the rating changes to their authors' fans.

        Top lists may be stale until `recompute_stale_lists` is called.

        Args:
            batch: Events of loaded users.
            supersede_from: See `rating_table.apply_events`.

        Returns:
            For each event, whether it belongs in its author's history.
        """
        is_accepted, changes = self._aggregator.apply_events(batch, supersede_from)
        update_like_counts(self._like_counts, self._records, changes, self.min_like_value)
        self._derived_values.clear()
        if self._rater_index is not None:
            rater_index.update_rater_index(self._rater_index, changes)
        if self._latest_likes is not None:
            latest_likes.update_latest_likes(self._latest_likes, changes)
        deliveries, self._stale_list_count = fan_out.deliver_changes(self.fan_out_state, changes)
        self.delivery_count += deliveries
        return is_accepted

    def apply_history_deltas(
        self, users: Int32Array, deltas: Sequence[bytes], event_counts: Int64Array
    ) -> None:
        """Advance the replicas of remote users' histories.

        Args:
            users: Distinct loaded users.
            deltas: For each user, an encoded suffix of the history that leaves no gap after the
                replica. It may overlap the replica, since a repeated event has no effect.
            event_counts: For each user, the length of the history including the suffix.
        """
        self.apply_events(self.decode_histories(users, deltas).events)
        self._records["event_count"][users] = event_counts

    def load_histories(self, users: Int32Array) -> None:
        """Load those of `users` who are not loaded yet. Duplicates are allowed."""
        unloaded_users = rating_table.select_unloaded_users(self.rating_table, users)
        if len(unloaded_users):
            self.reload_histories(get_distinct(unloaded_users))

    def reload_histories(self, users: Int32Array) -> None:
        """Read distinct users' stored histories, and apply those that are newer than memory."""
        for chunk in iter_chunks(users):
            histories = self.read_histories(self.users.get_ids(chunk))
            if any(histories):  # new users have none
                self._apply_newer_histories(chunk, histories)
            self._records["is_loaded"][chunk] = True

    def _apply_newer_histories(self, users: Int32Array, histories: Sequence[bytes]) -> None:
        batch, event_counts = self.decode_histories(users, histories)
        erased_at = history_codec.get_erasure_times(batch, event_counts)
        current = self.get_history_versions(users)
        is_longer = (erased_at == current.erased_at) & (event_counts > current.event_counts)
        is_newer = (erased_at > current.erased_at) | is_longer
        if not is_newer.all():
            batch = batch.take(np.repeat(is_newer, event_counts))
        self.apply_events(batch)
        self._records["event_count"][users[is_newer]] = event_counts[is_newer]

    def load_all_histories(self) -> None:
        """Load every user of the assigned shards."""
        if not self.is_fully_loaded:
            for shard in self.assigned_shards:
                self.load_histories(self.intern_users(self.reader.read_user_ids(shard)))
            self.is_fully_loaded = True

    def load_all_users(self) -> None:
        """Load the users of every shard. Remote users stay current only with full replication."""
        if not self.has_all_users:
            self.load_all_histories()
            for shard in range(self.settings.shards):
                if shard not in self.assigned_shards:
                    self.load_histories(self.intern_users(self.reader.read_user_ids(shard)))
            self.has_all_users = True

    def read_rater_candidates(self, items: Int32Array) -> RaterCandidates | None:
        """Read the stored raters of `items`, or return None if `load_all_users` must be used."""
        self._partial_read_count += 1
        if self._partial_read_count > MAX_PARTIAL_READS:
            return None
        return self.reader.read_rater_candidates(self.items.get_ids(items))

    def get_rater_index(self) -> RaterIndex:
        """Return the index of the loaded users' current ratings, which follows every change."""
        if self._rater_index is None:
            users = np.arange(len(self._records), dtype=np.int32)  # the table's whole capacity
            self._rater_index = rater_index.build_rater_index(
                self.rating_table,
                self.settings.has_rating_scale,
                self.users.table,
                users,
                len(self._item_counts),
                END_OF_TIME,
            )
        return self._rater_index

    def get_latest_likes(self) -> LatestLikes:
        """Return the loaded users' latest likes, which follow every change."""
        if self._latest_likes is None:
            self._latest_likes = latest_likes.create_latest_likes(
                self.rating_table, self.min_like_value, END_OF_TIME, self.trending_window
            )
        return self._latest_likes

    def count_item_ratings(self) -> Int64Array:
        """Return the current ratings of the assigned shards by item code. Loads every user."""
        self.load_all_histories()
        counts: Int64Array = self._item_counts[: len(self.items)].sum(axis=1, dtype=np.int64)
        return counts

    def count_item_likes(self) -> Int64Array:
        """Return the current likes by item code, remote counts included. Loads every user.

        A like is a rating that is above 0 and at least `min_rating`.
        """
        self.load_all_histories()
        counts: Int64Array = self._like_counts[: len(self.items)].sum(axis=1, dtype=np.int64)
        counts[: len(self._remote_like_counts)] += self._remote_like_counts
        return counts

    def has_user(self, user: int) -> bool:
        """Return whether a materialized user has neighbours, or any event but a `forget`."""
        record = self._records[user]
        tombstone_count = int(record["erased_at"] > UNDATED)
        if record["event_count"] > tombstone_count:
            return True
        return len(neighbour_graph.get_neighbours(self.graph, user)) > 0

    # Neighbours

    def load_neighbours(self, lists: Sequence[NeighbourList]) -> Int32Array:
        """Load every user in `lists`, and return their codes, concatenated in list order."""
        neighbours = self.intern_user_lines(
            b"".join([neighbour_list.ids for neighbour_list in lists])
        )
        self.load_histories(neighbours)
        return neighbours

    def set_neighbours(
        self, users: Int32Array, lists: Sequence[NeighbourList], neighbours: Int32Array
    ) -> None:
        """Replace users' neighbours in memory, which materializes and invalidates their top lists.

        Args:
            users: Distinct loaded users.
            lists: The new neighbour list of each user.
            neighbours: The result of `load_neighbours(lists)`.
        """
        sizes = np.array([neighbour_list.size for neighbour_list in lists], np.int32)
        coefficients = neighbour_lists.concatenate_coefficients(lists)
        list_count = neighbour_graph.set_neighbours(
            self.graph, users, sizes, neighbours, coefficients
        )
        if list_count > len(self._top_lists.states):
            self._top_lists = self._top_lists.grow(list_count)
            fan_out.resize_fan_out_state(self.fan_out_state, self._top_lists)
        self.set_counts_at_search(
            users, [neighbour_list.count_at_search for neighbour_list in lists]
        )
        self.invalidate_lists(users)

    def get_fans(self, users: Int32Array) -> Int32Array:
        """Return the distinct materialized fans of `users`, which must not be empty."""
        fans = [neighbour_graph.get_fans(self.graph, user) for user in users.tolist()]
        return np.unique(np.concatenate(fans))

    # Top lists

    def materialize_lists(self, users: Int32Array) -> None:
        """Materialize those of `users` who are not materialized yet. Duplicates are allowed."""
        unmaterialized = neighbour_graph.select_unmaterialized(self.graph, users)
        if len(unmaterialized):
            self.rematerialize_lists(get_distinct(unmaterialized))

    def rematerialize_lists(self, users: Int32Array) -> None:
        """Load distinct users, and replace their neighbours with the stored neighbour lists."""
        self.load_histories(users)
        for chunk in iter_chunks(users, LIST_CHUNK_SIZE):
            encoded_lists = self.reader.read_neighbour_lists(self.users.get_ids(chunk))
            lists = list(map(neighbour_lists.decode_neighbour_list, encoded_lists))
            self.set_neighbours(chunk, lists, self.load_neighbours(lists))

    def materialize_all_lists(self) -> None:
        """Materialize every user of the assigned shards."""
        if not self.is_fully_materialized:
            self.load_all_histories()
            self.materialize_lists(self.get_owned_users())
            self.is_fully_materialized = True

    def materialize_fan_lists(self, user_ids: Sequence[str]) -> None:
        """Materialize at least the fans of `user_ids`."""
        if not self.is_fully_materialized:
            self.materialize_lists(self.intern_users(self.reader.read_fans(user_ids)))

    def ensure_lists_exist(self, authors: Int32Array) -> None:
        """Ensure that each user in `authors` gets a stored list, even an empty one.

        The keys of the stored lists are the shard's user index. A user whose only event is an
        `unrate` changes no score, and would otherwise be missing from it.
        """
        self.materialize_lists(authors)
        self.invalidate_lists(authors[self.get_rating_counts(authors) == 0])

    def invalidate_lists(self, users: Int32Array) -> None:
        """Mark materialized users' top lists as stale and as changed."""
        if len(users):
            self._stale_list_count = fan_out.invalidate_lists(self.fan_out_state, users)

    def recompute_stale_lists(self) -> None:
        """Make every materialized top list exact. Call it after a batch, before reading lists."""
        if self._stale_list_count:
            fan_out.recompute_stale_lists(self.fan_out_state, self.top_k_config.lookup_budget_ratio)
            self.recompute_count += self._stale_list_count
            self._stale_list_count = 0

    def drain_changed_users(self) -> Int32Array:
        """Return the users whose top lists have changed since the last call."""
        return fan_out.drain_changed_users(self.fan_out_state)

    # Catalogue

    def get_category_items(self, name: str) -> Int32Array:
        """Return the codes of the items in a category. It is cached, so do not modify it."""
        members = self.catalogue.categories.get(name)
        if not members:  # not cached, so that queries cannot grow the cache
            return np.empty(0, np.int32)
        if name not in self._category_items:
            self._category_items[name] = self.items.find_codes(list(members))
        return self._category_items[name]

    def reload_catalogue(self) -> None:
        """Read the stored catalogue, and apply it if it is newer than memory."""
        version, items = self.reader.read_catalogue()
        if version > self.catalogue.version:
            self.apply_item_changes(items, version)

    def apply_item_changes(self, changes: Sequence[Item], version: int) -> list[Item]:
        """Change the catalogue, and invalidate the top lists that this can affect.

        Args:
            changes: Item changes in order. A field that is None keeps its value.
            version: The catalogue's version after the changes.

        Returns:
            The items that now differ, with all of their fields.
        """
        self.catalogue.version = version
        self._category_items.clear()
        changed_items = self.catalogue.apply_changes(changes)
        codes = self.intern_items([item.item for item in changed_items])
        is_changed = np.zeros_like(self.unavailable)
        is_changed[codes] = True
        was_unavailable = self.unavailable.copy()
        self.unavailable[codes] = [item.available is False for item in changed_items]
        is_restored = was_unavailable & ~self.unavailable
        affected_users = fan_out.find_affected_users(self.fan_out_state, is_changed, is_restored)
        self.invalidate_lists(affected_users)
        return changed_items

    def _resize_arrays(self, user_count: int, item_count: int) -> None:
        super()._resize_arrays(user_count, item_count)
        neighbour_graph.resize_graph(self.graph, len(self._records))
        self.unavailable = scoring.resize_scorer(self.scorer, len(self._item_counts))
        if self._rater_index is not None:
            rater_index.resize_rater_index(
                self._rater_index, len(self._records), len(self._item_counts)
            )
