"""Applies events to an engine, and collects the writes that they require."""

from collections.abc import Sequence

import numpy as np

from sharding.domain.arrays import BoolArray, Int32Array, Int64Array, iter_chunks
from sharding.domain.catalogue import CATALOGUE_SHARD, Item
from sharding.domain.constants import FORGET
from sharding.domain.events import Events
from sharding.domain.partitioning import get_history_key, get_shard
from sharding.domain.settings import Settings
from sharding.domain.storage import WriteBatch
from sharding.engine import neighbour_lists, neighbour_search, queries
from sharding.engine.merges import MergeTable
from sharding.engine.neighbour_lists import EMPTY_NEIGHBOUR_LIST, NeighbourList
from sharding.engine.state import Engine
from sharding.kernels import history_codec
from sharding.kernels.history_codec import EncodedEvents, HistoryDeltas
from sharding.kernels.rating_table import ORDER_BY_TIME_ONLY

WriteBatches = dict[int, WriteBatch]  # by shard


class EventProcessor:
    """The write path of an engine: events in, a `WriteBatch` for each assigned shard out.

    On its own it serves an engine that owns every shard. `ShardStateMachine` adds the messages
    between workers by overriding the hooks: `search_neighbours`, `cancel_searches`,
    `on_neighbours_replaced`, `on_users_erased` and `on_history_deltas_encoded`.

    Attributes:
        engine: The state that the events change.
        merges: The links between merged users. It is empty, unless the caller replaces it.
        unsaved_event_count: The number of events recorded since the last `drain_writes`.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.merges = MergeTable()
        self.unsaved_event_count = 0
        # Each batch, with whether each of its events belongs in a history.
        self._unsaved_batches: list[tuple[EncodedEvents, BoolArray]] = []
        # For `read_current_history`: the first of those batches, encoded by user code.
        self._unsaved_deltas: dict[int, list[bytes]] = {}
        self._indexed_batch_count = 0
        self._unsaved_neighbour_lists: dict[int, NeighbourList] = {}  # by user code
        self._unsaved_items: dict[str, Item] = {}
        self._is_catalogue_unsaved = False

    def process_events(
        self, events: Events, supersede_from: Int64Array = ORDER_BY_TIME_ONLY
    ) -> None:
        """Apply events, erase the forgotten users, and start the neighbour searches that are due.

        Args:
            events: Events of owned users, in arrival order, after `merges` has resolved them.
            supersede_from: See `rating_table.apply_events`.
        """
        batch = self.engine.encode_events(events)
        is_accepted = self.record_events(batch, supersede_from)
        if "" in events.items:  # the item id of a `forget`
            is_erasure = is_accepted & (batch.value == FORGET)
            if is_erasure.any():
                self._erase_users(np.unique(batch.user[is_erasure]))
        self.update_due_neighbours(batch.user)

    def record_events(
        self, batch: EncodedEvents, supersede_from: Int64Array = ORDER_BY_TIME_ONLY
    ) -> BoolArray:
        """Apply events and queue them for storage, without changing any neighbour list.

        Args:
            batch: Events of owned users, in arrival order.
            supersede_from: See `rating_table.apply_events`.

        Returns:
            For each event, whether it belongs in its author's history.
        """
        self.engine.materialize_lists(batch.user)
        is_accepted = self.engine.apply_events(batch, supersede_from)
        self._unsaved_batches.append((batch, is_accepted))
        self.unsaved_event_count += len(is_accepted)
        return is_accepted

    def get_erasure_time(self, user: str) -> int:
        """Load an owned user, and return the time of their tombstone, or UNDATED."""
        users = self.engine.intern_users([user])
        self.engine.load_histories(users)
        return int(self.engine.get_erasure_times(users)[0])

    def read_current_history(self, user: str) -> bytes:
        """Return an owned user's encoded events, unsaved ones included, without a tombstone."""
        [history] = self.engine.read_histories([user])
        [code] = self.engine.intern_users([user])
        for batch, is_accepted in self._unsaved_batches[self._indexed_batch_count :]:
            deltas = history_codec.encode_histories(batch.take(is_accepted), self.engine.items)
            for author, data in zip(deltas.users.tolist(), deltas.data, strict=True):
                self._unsaved_deltas.setdefault(author, []).append(data)
        self._indexed_batch_count = len(self._unsaved_batches)
        for data in self._unsaved_deltas.get(int(code), ()):
            history = data if history_codec.get_tombstone(data) else history + data
        return history.removeprefix(history_codec.get_tombstone(history))

    def apply_item_changes(self, changes: Sequence[Item]) -> None:
        """Apply item changes and queue them for storage. The engine must own CATALOGUE_SHARD."""
        version = self.engine.catalogue.version + len(changes)
        for item in self.engine.apply_item_changes(changes, version):
            self._unsaved_items[item.item] = item
        self._is_catalogue_unsaved = True

    def update_due_neighbours(self, users: Int32Array) -> None:
        """Search for the neighbours of those of `users` whom `Engine.claim_due_users` selects."""
        engine = self.engine
        due_users = engine.claim_due_users(users)
        if not len(due_users):
            return
        for chunk in iter_chunks(due_users):
            if engine.settings.is_recent:  # always local, so it is stored with its events
                self.cancel_searches(chunk)
                groups = engine.settings.groups
                lists, neighbours = neighbour_search.find_recent_lists(engine, chunk, groups)
                self.replace_neighbours(chunk, lists, neighbours)
            else:
                self.search_neighbours(chunk)

    def apply_refresh(
        self,
        settings: Settings,
        user_ids: Sequence[str],
        erased_at: list[int],
        lists: list[NeighbourList],
    ) -> None:
        """Install the neighbour lists that a refresh computed.

        Args:
            settings: The refresh's settings. They are adopted unless newer ones have been.
            user_ids: Distinct owned users.
            erased_at: Each user's erasure time as the refresh read it. The list of a user who has
                been forgotten since then is discarded.
            lists: The new neighbour list of each user.
        """
        engine = self.engine
        engine.update_settings(settings)
        users = engine.intern_users(user_ids)
        engine.materialize_lists(users)
        valid_rows = np.flatnonzero(engine.get_erasure_times(users) == erased_at)
        self.apply_search_results(users[valid_rows], [lists[row] for row in valid_rows.tolist()])
        self.update_due_neighbours(users)

    def apply_search_results(self, users: Int32Array, lists: list[NeighbourList]) -> None:
        """Install computed neighbour lists, omitting neighbours who no longer have a rating.

        Args:
            users: Distinct owned, loaded users.
            lists: The list of each user. It may name users who were forgotten during the search.
        """
        self.cancel_searches(users)
        engine = self.engine
        neighbours = engine.load_neighbours(lists)
        unrated_users = np.unique(neighbours[engine.get_rating_counts(neighbours) == 0])
        if len(unrated_users):
            # A replica may be empty only because it lags behind the owner's store.
            engine.reload_histories(engine.select_remote_users(unrated_users))
            erased_users = unrated_users[engine.get_rating_counts(unrated_users) == 0]
            erased_ids = set(engine.users.get_ids(erased_users))
            lists = [neighbour_list.remove_users(erased_ids) for neighbour_list in lists]
            neighbours = engine.load_neighbours(lists)
        self.replace_neighbours(users, lists, neighbours)

    def replace_neighbours(
        self, users: Int32Array, lists: list[NeighbourList], neighbours: Int32Array | None = None
    ) -> None:
        """Replace users' neighbour lists, and queue the lists for storage.

        Args:
            users: Distinct owned, loaded users.
            lists: The new list of each user.
            neighbours: The result of `Engine.load_neighbours(lists)`, if the caller has it.
        """
        if neighbours is None:
            neighbours = self.engine.load_neighbours(lists)
        self.engine.set_neighbours(users, lists, neighbours)
        self._unsaved_neighbour_lists.update(zip(users.tolist(), lists, strict=True))
        self.on_neighbours_replaced(users, lists, neighbours)

    def remove_neighbours(self, erased_users: Int32Array, shard: int) -> None:
        """Remove forgotten users from their fans' neighbour lists.

        Args:
            erased_users: At least one user, owned or remote.
            shard: The assigned shard whose users' lists are changed.
        """
        engine = self.engine
        erased_ids = engine.users.get_ids(erased_users)
        engine.materialize_fan_lists(erased_ids)
        fans = engine.select_shard_users(engine.get_fans(erased_users), shard)
        erased_id_set = set(erased_ids)
        lists = [
            neighbour_list.remove_users(erased_id_set)
            for neighbour_list in self._read_current_neighbour_lists(fans)
        ]
        # A pending search has advanced these counts past the lists' own, so preserve them.
        counts = engine.get_counts_at_search(fans)
        self.replace_neighbours(fans, lists)
        engine.set_counts_at_search(fans, counts)

    def drain_writes(self, *, lists: bool = True) -> WriteBatches:
        """Make the top lists exact, and collect every change since the last call.

        Args:
            lists: Whether to include the changed top lists. If False, a later call returns them.

        Returns:
            A batch, possibly empty, for each assigned shard.
        """
        engine = self.engine
        writes = {shard: WriteBatch() for shard in engine.assigned_shards}
        if self._unsaved_batches:
            deltas = self._add_history_writes(writes)
            self.on_history_deltas_encoded(deltas)
            engine.ensure_lists_exist(deltas.users)
        engine.recompute_stale_lists()
        if self._unsaved_neighbour_lists:
            self._add_neighbour_list_writes(writes)
        if lists:
            self._add_top_list_writes(writes)
        if self._is_catalogue_unsaved:
            self._add_catalogue_write(writes[CATALOGUE_SHARD])
        for user, link in self.merges.drain_changes().items():
            writes[get_shard(user, engine.settings.shards)].merge_links[user] = link
        return writes

    def add_item_counts(self, writes: WriteBatches) -> None:
        """Add each assigned shard's rating counts by item. The engine must be fully loaded."""
        for shard in self.engine.assigned_shards:
            writes[shard].item_counts = self.engine.encode_item_counts(shard)

    # Hooks

    def search_neighbours(self, users: Int32Array) -> None:
        """Find fixed neighbours for distinct owned users.

        An override may finish later, by calling `apply_search_results`.
        """
        self.apply_search_results(users, neighbour_search.find_owned_neighbours(self.engine, users))

    def cancel_searches(self, users: Int32Array) -> None:
        """Abandon pending searches. Called before `users` get search results or are erased."""

    def on_neighbours_replaced(
        self, users: Int32Array, lists: list[NeighbourList], neighbours: Int32Array
    ) -> None:
        """Called at the end of `replace_neighbours`, with its arguments."""

    def on_users_erased(self, users: Int32Array) -> None:
        """Called once forgotten `users` are removed from the neighbour lists of their own shard."""

    def on_history_deltas_encoded(self, deltas: HistoryDeltas) -> None:
        """Called by `drain_writes` once it has added `deltas` to the write batches."""

    def _erase_users(self, users: Int32Array) -> None:
        self.cancel_searches(users)
        self.replace_neighbours(users, [EMPTY_NEIGHBOUR_LIST] * len(users))
        for shard, rows in self.engine.iter_rows_by_shard(users):
            self.remove_neighbours(users[rows], shard)
        self.on_users_erased(users)

    def _read_current_neighbour_lists(self, users: Int32Array) -> list[NeighbourList]:
        """Return each user's unsaved neighbour list, or else the stored one."""
        encoded_lists = self.engine.reader.read_neighbour_lists(self.engine.users.get_ids(users))
        return [
            self._unsaved_neighbour_lists.get(user) or neighbour_lists.decode_neighbour_list(data)
            for user, data in zip(users.tolist(), encoded_lists, strict=True)
        ]

    def _add_history_writes(self, writes: WriteBatches) -> HistoryDeltas:
        batches, accepted_masks = zip(*self._unsaved_batches, strict=True)
        self._unsaved_batches = []
        self._unsaved_deltas = {}
        self._indexed_batch_count = 0
        self.unsaved_event_count = 0
        columns = map(np.concatenate, zip(*batches, strict=True))
        accepted_events = EncodedEvents(*columns).take(np.concatenate(accepted_masks))
        deltas = history_codec.encode_histories(accepted_events, self.engine.items)
        for write, user_id, data, is_replacement in zip(
            self._get_owner_writes(writes, deltas.users),
            self.engine.users.get_ids(deltas.users),
            deltas.data,
            deltas.is_replacement.tolist(),
            strict=True,
        ):
            histories = write.replaced_histories if is_replacement else write.appended_histories
            histories[get_history_key(user_id)] = data
            write.authors.append(user_id)
        return deltas

    def _add_neighbour_list_writes(self, writes: WriteBatches) -> None:
        users = np.fromiter(self._unsaved_neighbour_lists, np.int32)
        for write, user_id, (user, neighbour_list) in zip(
            self._get_owner_writes(writes, users),
            self.engine.users.get_ids(users),
            self._unsaved_neighbour_lists.items(),
            strict=True,
        ):
            # An empty list is stored only to record that an existing user's search has run.
            was_searched = neighbour_list.count_at_search > 0
            if neighbour_list.size or (was_searched and self.engine.has_user(user)):
                write.neighbours[user_id] = neighbour_lists.encode_neighbour_list(neighbour_list)
            else:
                write.neighbours[user_id] = b""
        self._unsaved_neighbour_lists = {}

    def _add_top_list_writes(self, writes: WriteBatches) -> None:
        for users in iter_chunks(self.engine.drain_changed_users()):
            for write, user_id, document in zip(
                self._get_owner_writes(writes, users),
                self.engine.users.get_ids(users),
                queries.encode_stored_lists(self.engine, users),
                strict=True,
            ):
                write.lists[user_id] = document

    def _add_catalogue_write(self, write: WriteBatch) -> None:
        write.items = list(self._unsaved_items.values())
        write.catalogue_version = self.engine.catalogue.version
        self._unsaved_items = {}
        self._is_catalogue_unsaved = False

    def _get_owner_writes(self, writes: WriteBatches, users: Int32Array) -> list[WriteBatch]:
        """Return the batch of each owned user's shard. `writes` is in `assigned_shards` order."""
        batches = list(writes.values())
        return [batches[index] for index in self.engine.get_local_shard_indexes(users).tolist()]
