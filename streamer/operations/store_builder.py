"""Bulk loading of an empty store: histories, items, neighbours, subscriptions and lists."""

from collections import ChainMap, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import compress, groupby, repeat
from typing import NamedTuple

import numpy as np

from sharding.distributed.subscriptions import Subscriptions
from sharding.domain.arrays import Float64Array, Int32Array, Int64Array, iter_chunks
from sharding.domain.catalogue import CATALOGUE_SHARD, Item
from sharding.domain.constants import END_OF_TIME, FORGET, MERGE, UNDATED
from sharding.domain.events import Events
from sharding.domain.partitioning import get_history_key, get_shard_of_key
from sharding.domain.settings import get_coefficients
from sharding.domain.storage import WriteBatch
from sharding.engine import fallback, item_counts, neighbour_search
from sharding.engine.aggregation import combine_undated_events
from sharding.engine.event_processor import EventProcessor
from sharding.engine.local_merges import LocalMerger, list_user_events
from sharding.engine.neighbour_lists import (
    NeighbourList,
    build_neighbour_lists,
    convert_to_billionths,
    decode_neighbour_list,
)
from sharding.engine.state import Engine
from sharding.kernels import history_codec, sparse
from sharding.kernels.history_codec import EncodedEvents
from sharding.kernels.id_table import IdVocabulary
from streamer.clock import get_time_ms
from streamer.errors import BadInput
from streamer.files import NeighbourTable
from streamer.operations.similarity_check import validate_user_similarity
from streamer.stores.base import Store
from streamer.stores.erasures import Erasures, decode_erasure_time, encode_tombstone, read_erasures
from streamer.types import ProgressCallback

EVENTS_PER_CHUNK = 1_000_000
ITEMS_PER_CHUNK = 50_000
HISTORIES_PER_CHUNK = 4096
LISTS_PER_CHUNK = 32_768
POPULAR_ITEM_COUNT = 4096  # interned first, so that the most rated items get the lowest codes
MAX_ABSOLUTE_SIMILARITY = 2  # similarities are stored as 32-bit billionths

NeighbourChunk = tuple[Int32Array, list[NeighbourList]]  # user codes, and a list for each


class StoreBuilder:
    """Fills an empty store.

    Add the erasures first, then the events and items, then the neighbours, and call `finish`.

    Args:
        store: The empty store, which provides the settings.
        progress: Receives progress updates.

    Attributes:
        engine: An engine that is assigned every shard and contains all the data added so far.
        processor: The event processor over `engine`.
        dropped_rating_count: The number of ratings that an erasure has excluded.
    """

    def __init__(self, store: Store, progress: ProgressCallback) -> None:
        self.engine = Engine(store.settings, store, range(store.settings.shards), is_empty=True)
        self.processor = EventProcessor(self.engine)
        self.returned_user_count = 0  # forgotten users with events dated after their erasure
        self.dropped_rating_count = 0
        self._store = store
        self._progress = progress
        self._subscriptions = Subscriptions(self.engine)
        self._erasures: Erasures = {}

    def add_erasures(self, erasures: Erasures) -> None:
        """Store tombstones. Data added later is dropped if it predates its user's tombstone."""
        writes: defaultdict[int, WriteBatch] = defaultdict(WriteBatch)
        for key, erased_at in erasures.items():
            if erased_at > self._erasures.get(key, UNDATED):
                self._erasures[key] = erased_at
                shard = get_shard_of_key(key, self.engine.settings.shards)
                writes[shard].replaced_histories[key] = encode_tombstone(erased_at)
        self._write_batches(writes)

    def add_events(self, events: Events) -> None:
        """Apply events, which may be in any order, and store the users' histories."""
        is_merge = events.value == MERGE
        if is_merge.any():  # last, since an event of a source belongs to the target at any time
            self.add_events(events.take(~is_merge))
            merge_events = list_user_events(events.take(is_merge), repeat(END_OF_TIME))
            self._create_merger().deliver_events(merge_events)
            self._flush_writes(include_lists=False)
            return
        event_counts = np.bincount(events.item, minlength=len(events.items))
        popular_items = np.argsort(-event_counts)[:POPULAR_ITEM_COUNT].tolist()
        self.engine.intern_items([events.items[index] for index in popular_items])
        batch = self.engine.encode_events(events)
        if "" in events.items:  # the item id of a `forget`, which needs a time to take effect from
            is_undated_forget = (batch.value == FORGET) & (batch.time == UNDATED)
            batch = batch._replace(time=np.where(is_undated_forget, get_time_ms(), batch.time))
        if self._erasures:
            batch = self._drop_erased_events(batch)
        batch = combine_undated_events(batch, self.engine.settings.aggregate)
        # Sorted by user, almost every history falls within one chunk and is written once.
        order = history_codec.argsort_by_user(batch.user)
        for chunk_index, rows in enumerate(iter_chunks(order, EVENTS_PER_CHUNK)):
            self._progress("Storing ratings", chunk_index * EVENTS_PER_CHUNK / len(order))
            self.processor.record_events(batch.take(rows))
            self._flush_writes(include_lists=False)

    def add_items(self, items: Sequence[Item]) -> None:
        """Apply catalogue changes in order, and store them."""
        for chunk in iter_chunks(items, ITEMS_PER_CHUNK):
            self.processor.apply_item_changes(chunk)
            self._flush_writes(include_lists=False)

    def find_neighbours(self) -> None:
        """Search for every user's neighbours, and store them with the resulting lists.

        Raises:
            BadUsage: The similarity measure is undefined for the ratings.
        """
        validate_user_similarity(self.engine, self.engine.settings.similarity)
        chunks = neighbour_search.find_all_neighbours(
            self.engine, self.engine.settings, partial(self._progress, "Finding neighbours")
        )
        self._replace_neighbours(chunks)

    def add_neighbours(self, table: NeighbourTable) -> None:
        """Store the neighbours of a neighbours file, with the resulting lists.

        Args:
            table: The file's rows. A list that exceeds the groups' total size is truncated, and a
                user without rows gets an empty list.

        Raises:
            BadInput: A similarity is out of range.
        """
        engine = self.engine
        groups = engine.settings.groups
        codes = engine.intern_users(table.users)
        layout = _get_list_layout(table)
        max_length = len(get_coefficients(groups))
        is_kept = layout.ranks < max_length
        users = codes[table.user[layout.starts]]
        lists = build_neighbour_lists(
            engine.users,
            groups,
            engine.get_rating_counts(users),
            sparse.Rows(
                starts=sparse.compute_row_starts(np.minimum(layout.lengths, max_length)),
                columns=codes[table.neighbour[is_kept]],
                values=convert_to_billionths(_get_similarities(table)[is_kept]),
                width=len(engine.users),
            ),
        )
        if self._erasures:
            erased_users = self._find_erased_users(codes)
            for index, user in enumerate(engine.users.get_ids(users)):
                if user in erased_users:
                    lists[index] = NeighbourList(groups, 0)
                else:
                    lists[index] = lists[index].remove_users(erased_users)
        unlisted_users = np.setdiff1d(engine.get_owned_users(), users)
        rating_counts = engine.get_rating_counts(unlisted_users).tolist()
        users = np.append(users, unlisted_users)
        lists += [NeighbourList(groups, rating_count) for rating_count in rating_counts]
        user_chunks = iter_chunks(users, LISTS_PER_CHUNK)
        list_chunks = iter_chunks(lists, LISTS_PER_CHUNK)
        self._replace_neighbours(zip(user_chunks, list_chunks, strict=True))

    def copy_store(self, source: Store, *, copy_neighbours: bool = True) -> None:
        """Copy another store's histories, erasures, catalogue and models.

        Args:
            source: The store to read, which may have a different shard count.
            copy_neighbours: Whether to copy the neighbour lists too. If not, the caller adds them.
        """
        encoded_counts = source.read_item_counts(0)
        self.engine.intern_items(
            item_counts.get_most_rated_items(encoded_counts, POPULAR_ITEM_COUNT)
        )
        user_ids = [
            user for shard in range(source.settings.shards) for user in source.read_user_ids(shard)
        ]
        if self._erasures:
            user_ids = self._drop_erased_histories(source, user_ids)
        self._copy_histories(source, user_ids)
        remaining_keys = set(source.read_history_keys()).difference(map(get_history_key, user_ids))
        self.add_erasures(read_erasures(source, sorted(remaining_keys)))
        user_ids = self._copy_merge_links(source, user_ids)
        _, items = source.read_catalogue()
        self.add_items(items)
        for name, revision in source.read_model_revisions().items():
            self._store.save_model(name, revision, source.read_model(name))
        if copy_neighbours:
            self._replace_neighbours(
                self._read_neighbour_lists(source, chunk)
                for chunk in iter_chunks(user_ids, LISTS_PER_CHUNK)
            )

    def finish_build(self) -> EventProcessor:
        """Store the remaining lists, the item counts and the popular list.

        Returns:
            The event processor, which is consistent with the store and can apply further events.
        """
        self._progress("Storing lists", 0)
        self._flush_writes(include_lists=True)
        writes = self.processor.drain_writes()
        self.processor.add_item_counts(writes)
        writes[CATALOGUE_SHARD].popular_list = fallback.encode_popular_list(self.engine)
        self._write_batches(writes)
        return self.processor

    def _drop_erased_events(self, batch: EncodedEvents) -> EncodedEvents:
        """Remove the events that are undated or older than their user's erasure."""
        keys = map(get_history_key, self.engine.users.ids)
        erased_at = np.array([self._erasures.get(key, UNDATED) for key in keys], np.int64)
        is_dropped = batch.time < erased_at[batch.user]
        self.dropped_rating_count += int((batch.value[is_dropped] > FORGET).sum())
        batch = batch.take(~is_dropped)
        # The history of a user with newer events continues from the tombstone.
        returned_users = np.unique(batch.user[erased_at[batch.user] > UNDATED])
        self.returned_user_count += len(returned_users)
        self.engine.load_histories(returned_users)
        return batch

    def _drop_erased_histories(self, source: Store, user_ids: list[str]) -> list[str]:
        """Remove the users whose history in `source` predates their erasure."""
        erased_users = [user for user in user_ids if get_history_key(user) in self._erasures]
        keys = [get_history_key(user) for user in erased_users]
        histories = source.read_histories(keys)
        stale_histories = {
            user: history
            for user, key, history in zip(erased_users, keys, histories, strict=True)
            if decode_erasure_time(history) < self._erasures[key]
        }
        user_codes = np.zeros(len(stale_histories), np.int32)  # the events are only counted
        batch, _ = history_codec.decode_histories(
            user_codes, list(stale_histories.values()), IdVocabulary()
        )
        self.dropped_rating_count += int((batch.value > FORGET).sum())
        return [user for user in user_ids if user not in stale_histories]

    def _find_erased_users(self, users: Int32Array) -> set[str]:
        """Return the ids of the `users` who were forgotten and have no rating since."""
        unrated_users = users[self.engine.get_rating_counts(users) == 0]
        user_ids = self.engine.users.get_ids(unrated_users)
        erasure_times = self.engine.get_erasure_times(unrated_users).tolist()
        return {
            user
            for user, erased_at in zip(user_ids, erasure_times, strict=True)
            if erased_at > UNDATED or get_history_key(user) in self._erasures
        }

    def _copy_histories(self, source: Store, user_ids: list[str]) -> None:
        for chunk_index, chunk in enumerate(iter_chunks(user_ids, HISTORIES_PER_CHUNK)):
            self._progress("Copying ratings", chunk_index * HISTORIES_PER_CHUNK / len(user_ids))
            users = self.engine.intern_users(chunk)
            histories = source.read_histories([get_history_key(user) for user in chunk])
            batch, _ = self.engine.decode_histories(users, histories)
            self.processor.record_events(batch)
            self._flush_writes(include_lists=False)

    def _copy_merge_links(self, source: Store, user_ids: list[str]) -> list[str]:
        """Repeat the merges of `source`, and return the `user_ids` that this has not erased."""
        links = ChainMap(*map(source.read_merge_links, range(source.settings.shards)))
        if not links:
            return user_ids
        users = self.engine.intern_users(user_ids)
        erased_at = self.engine.get_erasure_times(users)
        self._create_merger().restore_links(links)
        self._flush_writes(include_lists=False)
        return list(compress(user_ids, self.engine.get_erasure_times(users) == erased_at))

    def _create_merger(self) -> LocalMerger:
        def record_events(events: Events, supersede_from: Int64Array) -> None:
            self.processor.record_events(self.engine.encode_events(events), supersede_from)

        return LocalMerger(self.processor, record_events)

    def _read_neighbour_lists(self, source: Store, user_ids: list[str]) -> NeighbourChunk:
        lists = list(map(decode_neighbour_list, source.read_neighbour_lists(user_ids)))
        # When the source was read, a `forget` may not yet have reached the user's fans.
        neighbours = np.unique(self.engine.load_neighbours(lists))
        if erased_users := self._find_erased_users(neighbours):
            lists = [neighbour_list.remove_users(erased_users) for neighbour_list in lists]
        return self.engine.intern_users(user_ids), lists

    def _replace_neighbours(self, chunks: Iterable[NeighbourChunk]) -> None:
        """Set users' neighbours, and store their subscriptions and recommendation lists."""
        completed_count = 0
        for users, lists in chunks:
            self._progress("Building lists", completed_count / len(self.engine.users))
            self.engine.load_histories(users)
            neighbours = self.engine.load_neighbours(lists)
            self.processor.replace_neighbours(users, lists, neighbours)
            # With `recent`, every shard receives every update, and needs no subscription.
            if len(self.engine.assigned_shards) > 1 and not self.engine.settings.is_recent:
                self._subscribe_shards(users=users, lists=lists, neighbours=neighbours)
            self._flush_writes(include_lists=True)
            completed_count += len(users)

    def _subscribe_shards(
        self, *, users: Int32Array, lists: list[NeighbourList], neighbours: Int32Array
    ) -> None:
        """Subscribe each user's shard to their neighbours, which `neighbours` concatenates."""
        list_lengths = [neighbour_list.size for neighbour_list in lists]
        fan_shards = np.repeat(self.engine.get_owner_shards(users), list_lengths)
        for shard in self.engine.assigned_shards:
            self._subscriptions.add_subscriber(np.unique(neighbours[fan_shards == shard]), shard)

    def _flush_writes(self, *, include_lists: bool) -> None:
        writes = self.processor.drain_writes(lists=include_lists)
        self._subscriptions.add_to_writes(writes)
        self._write_batches(writes)

    def _write_batches(self, writes: Mapping[int, WriteBatch]) -> None:
        for shard, batch in writes.items():
            self._store.write_batch(shard, batch)


def infer_groups(table: NeighbourTable) -> str | None:
    """Derive the `groups` setting from the coefficient column of a neighbours file.

    Returns:
        A setting such as `20x3,80x1`, or None if the file has no coefficients.

    Raises:
        BadInput: Two users have different coefficients at the same rank.
    """
    if table.coefficient is None or not len(table.user):
        return None
    layout = _get_list_layout(table)
    longest_start = layout.starts[layout.lengths.argmax()]
    coefficients = table.coefficient[longest_start : longest_start + layout.lengths.max()]
    if (table.coefficient != coefficients[layout.ranks]).any():
        raise BadInput(
            "the neighbours file has different coefficients for the same rank. "
            "Pass --groups (groups=) to override them."
        )
    runs = groupby(coefficients.tolist())
    return ",".join(f"{len(list(run))}x{coefficient}" for coefficient, run in runs)


class _ListLayout(NamedTuple):
    """The positions of the users' lists in a `NeighbourTable`, whose rows are grouped by user."""

    starts: Int64Array  # the first row of each list
    lengths: Int64Array  # the row count of each list
    ranks: Int64Array  # the zero-based index of each row within its list


def _get_list_layout(table: NeighbourTable) -> _ListLayout:
    row_count = len(table.user)
    starts = np.flatnonzero(np.diff(table.user, prepend=-1))
    lengths = np.diff(starts, append=row_count)
    ranks = np.arange(row_count) - np.repeat(starts, lengths)
    return _ListLayout(starts=starts, lengths=lengths, ranks=ranks)


def _get_similarities(table: NeighbourTable) -> Float64Array:
    """Return each row's validated similarity, which is NaN if the file has none."""
    if table.similarity is None:
        return np.full(len(table.user), np.nan)
    is_invalid = np.abs(table.similarity) > MAX_ABSOLUTE_SIMILARITY
    if is_invalid.any():
        raise BadInput(
            f"a similarity in the neighbours file must be from -{MAX_ABSOLUTE_SIMILARITY} to "
            f"{MAX_ABSOLUTE_SIMILARITY}, got {table.similarity[is_invalid][0]:g}"
        )
    return table.similarity
