"""A worker's shards as one state machine: inbox messages in, writes and outbox messages out.

The shards share one engine, so a neighbour's ratings are stored once, and a change to them
reaches the fans in every assigned shard. docs/internals.md gives the protocol's rules.
"""

from collections import ChainMap
from typing import NamedTuple, assert_never

import numpy as np

from sharding.distributed import replication
from sharding.distributed.event_order import EventOrder, OrderedEvents
from sharding.distributed.forwarding import Forwarder
from sharding.distributed.item_order import ItemOrder
from sharding.distributed.messages import (
    CatalogueUpdate,
    ForwardedEvents,
    HistoryUpdate,
    Message,
    ReplaceNeighbours,
    RoutedEvents,
    RoutedItemChanges,
    SearchRequest,
    SearchResponse,
    SubscribeRequest,
    UsersErased,
)
from sharding.distributed.outbox import Outbox
from sharding.distributed.scatter_gather import PendingSearches
from sharding.distributed.subscriptions import Subscriptions
from sharding.domain.arrays import BoolArray, Int32Array, Int64Array
from sharding.domain.catalogue import CATALOGUE_SHARD
from sharding.domain.events import Events
from sharding.domain.partitioning import get_item_stream_key, group_by_shard
from sharding.domain.settings import LATEST, get_latest_settings
from sharding.domain.storage import ClusterShardReader, ShardCheckpoint
from sharding.engine import fallback, neighbour_search
from sharding.engine.event_processor import EventProcessor, WriteBatches
from sharding.engine.merges import MergeTable, UserEvent, convert_to_columns
from sharding.engine.neighbour_lists import NeighbourList
from sharding.engine.state import Engine
from sharding.kernels.history_codec import HistoryDeltas


class _SubscriptionReply(NamedTuple):
    """A `SubscribeRequest` that is still to be answered with the users' history versions."""

    shard: int
    subscriber: int
    users: Int32Array


class ShardStateMachine(EventProcessor):
    """Loads a worker's shards, and applies their inbox messages.

    The caller passes messages to `handle_message`, stores the result of `drain_writes` together
    with `checkpoints`, and then sends the checkpoints' outboxes.

    Args:
        reader: The cluster's store.
        checkpoints: The stored checkpoint of each assigned shard. They are updated in place.
        nonce: Distinguishes this instance's search requests from those of any other.
    """

    def __init__(
        self, reader: ClusterShardReader, checkpoints: dict[int, ShardCheckpoint], nonce: str
    ) -> None:
        settings = get_latest_settings(checkpoint.settings for checkpoint in checkpoints.values())
        super().__init__(Engine(settings, reader, sorted(checkpoints)))
        self.checkpoints = checkpoints
        self._outbox = Outbox(checkpoints)
        remote_shards = [shard for shard in range(settings.shards) if shard not in checkpoints]
        self._searches = PendingSearches(nonce, remote_shards)
        self._subscriptions = Subscriptions(self.engine)
        self._subscription_replies: list[_SubscriptionReply] = []
        self._event_orders = {
            shard: EventOrder(
                reader.read_event_provenance(shard),
                checkpoint.replay_end_offsets,
                accumulates=settings.aggregate != LATEST,
            )
            for shard, checkpoint in checkpoints.items()
        }
        self.merges = MergeTable(ChainMap(*map(reader.read_merge_links, checkpoints)))
        self._forwarder = Forwarder(
            self.merges,
            self,
            checkpoints=checkpoints,
            event_orders=self._event_orders,
            outbox=self._outbox,
            buffer_events=self._buffer_user_events,
        )
        self._item_order = ItemOrder(reader.read_item_provenance)
        # Consecutive `RoutedEvents` are applied as one batch, since a batch has a fixed cost.
        self._buffered_events: list[OrderedEvents] = []
        # By shard: the inbox offset at which the work in progress began. A search that the work
        # starts keeps the shard's completed offset from passing it.
        self._trigger_offsets = {
            shard: checkpoint.completed_offset for shard, checkpoint in checkpoints.items()
        }
        self._has_full_replication = all(
            checkpoint.has_full_replication for checkpoint in checkpoints.values()
        )
        self.engine.materialize_all_lists()
        self._prepare_recent_searches()
        # The previous owner's pending searches were in its memory only, so restart them.
        self.update_due_neighbours(self.engine.get_owned_users())
        self._trigger_offsets.clear()

    def handle_message(self, shard: int, message: Message) -> None:
        """Apply one inbox message.

        Args:
            shard: The assigned shard whose inbox held the message.
            message: The next message of that inbox.
        """
        if isinstance(message, RoutedEvents):
            for part in self._forwarder.split_message(message):
                self._handle_routed_events(shard, part)
            return
        if isinstance(message, ForwardedEvents):
            self._forwarder.handle_message(shard, message)
            return
        self._process_buffered_events()
        match message:
            case RoutedItemChanges():
                self._handle_routed_item_changes(shard, message)
            case CatalogueUpdate():
                self._handle_catalogue_update(message)
            case HistoryUpdate():
                self._handle_history_update(message)
            case SubscribeRequest():
                self._handle_subscribe_request(shard, message)
            case UsersErased():
                self._handle_users_erased(shard, message)
            case SearchRequest():
                self._handle_search_request(shard, message)
            case SearchResponse():
                self._handle_search_response(message)
            case ReplaceNeighbours():
                self._handle_replace_neighbours(shard, message)
            case _:
                assert_never(message)

    def drain_writes(self, *, lists: bool = True) -> WriteBatches:
        """Extend `EventProcessor.drain_writes` with subscriptions, provenance and popular items.

        It also adds messages to the checkpoints' outboxes, so store both atomically.
        """
        self._process_buffered_events()
        writes = super().drain_writes(lists=lists)
        # After the history deltas, so that a shard that receives those has no version gap.
        self._send_subscription_replies()
        self._subscriptions.add_to_writes(writes)
        for shard, event_order in self._event_orders.items():
            writes[shard].event_provenance = event_order.drain_changes()
        if CATALOGUE_SHARD in writes:
            catalogue_write = writes[CATALOGUE_SHARD]
            catalogue_write.item_provenance = self._item_order.drain_changes()
            if catalogue_write.items:  # the popular list must not keep a withdrawn item
                catalogue_write.popular_list = fallback.encode_popular_list(self.engine)
        return writes

    def get_erasure_time(self, user: str) -> int:
        """Extend `EventProcessor.get_erasure_time` to the buffered events."""
        self._process_buffered_events()
        return super().get_erasure_time(user)

    def read_current_history(self, user: str) -> bytes:
        """Extend `EventProcessor.read_current_history` to the buffered events."""
        self._process_buffered_events()
        return super().read_current_history(user)

    def get_rating_count(self, shard: int) -> int:
        """Return the number of current ratings of an assigned shard's users."""
        return self.engine.get_shard_rating_count(shard)

    def get_completed_offset(self, shard: int) -> int:
        """Return the inbox offset below which no work remains, once the outbox has been sent."""
        pending_offsets = self._searches.get_pending_offsets(shard)
        return min(pending_offsets, default=self.checkpoints[shard].inbox_offset)

    # Message handlers

    def _handle_routed_events(self, shard: int, message: RoutedEvents) -> None:
        last_numbers = dict(self.checkpoints[shard].sequence_numbers)
        is_new = self._deduplicate_rows(shard, message.partitions, message.sequence_numbers)
        is_linked = self._forwarder.mark_linked_rows(message)
        event_order = self._event_orders[shard]
        self._buffer_events(
            shard, event_order.resolve_events(message, is_new & ~is_linked, last_numbers)
        )
        if len(linked_rows := np.flatnonzero(is_new & is_linked)):
            self._forwarder.resolve_events(shard, message.get_user_events(linked_rows))

    def _buffer_user_events(self, shard: int, events: list[UserEvent]) -> None:
        self._buffer_events(shard, OrderedEvents(*convert_to_columns(events)))

    def _buffer_events(self, shard: int, events: OrderedEvents) -> None:
        self._buffered_events.append(events)
        self._trigger_offsets.setdefault(shard, self.checkpoints[shard].inbox_offset)

    def _handle_routed_item_changes(self, shard: int, message: RoutedItemChanges) -> None:
        stream_keys = np.array([get_item_stream_key(partition) for partition in message.partitions])
        is_new = self._deduplicate_rows(shard, stream_keys, np.array(message.sequence_numbers))
        changes = self._item_order.resolve_changes(message, is_new.tolist())
        first_version = self.engine.catalogue.version + 1
        self.apply_item_changes(changes)
        versions = list(range(first_version, first_version + len(changes)))
        all_shards = range(self.engine.settings.shards)
        self._outbox.add_notification(shard, CatalogueUpdate(changes, versions), all_shards)

    def _handle_catalogue_update(self, message: CatalogueUpdate) -> None:
        if CATALOGUE_SHARD not in self.checkpoints:  # the catalogue's owner has no replica
            replication.apply_catalogue_update(self.engine, message)

    def _handle_history_update(self, message: HistoryUpdate) -> None:
        replication.apply_history_update(self.engine, message)

    def _handle_subscribe_request(self, shard: int, message: SubscribeRequest) -> None:
        users = self.engine.intern_users(message.users)
        self.engine.load_histories(users)
        self._subscriptions.add_subscriber(users, message.shard)
        reply = _SubscriptionReply(shard=shard, subscriber=message.shard, users=users)
        self._subscription_replies.append(reply)

    def _handle_users_erased(self, shard: int, message: UsersErased) -> None:
        users = self.engine.find_loaded_users(message.users)
        users = users[users >= 0]
        if len(users):
            self.engine.reload_histories(self.engine.select_remote_users(users))
            self.remove_neighbours(users, shard)

    def _handle_search_request(self, shard: int, message: SearchRequest) -> None:
        lists = neighbour_search.find_shard_neighbours(
            self.engine, message.settings, message.users, shard
        )
        response = SearchResponse(
            request_id=message.request_id, shard=shard, users=message.users, lists=lists
        )
        self._outbox.add_message(shard, response, [message.shard])

    def _handle_search_response(self, message: SearchResponse) -> None:
        users = self.engine.users.find_codes(message.users)
        completed = self._searches.add_response(users, message)
        if completed.lists:
            self.apply_search_results(completed.users, completed.lists)

    def _handle_replace_neighbours(self, shard: int, message: ReplaceNeighbours) -> None:
        engine = self.engine
        self.apply_refresh(message.settings, message.users, message.erased_at, message.lists)
        self._prepare_recent_searches()
        if engine.settings.is_recent and not self.checkpoints[shard].settings.is_recent:
            # A worker that switched earlier has missed the changes to this shard since then.
            users = engine.select_shard_users(engine.get_owned_users(), shard)
            update = replication.build_version_update(engine, users)
            self._outbox.add_notification(shard, update, range(engine.settings.shards))
            self.update_due_neighbours(users)
        self.checkpoints[shard].settings = engine.settings

    def _prepare_recent_searches(self) -> None:
        """With the `recent` similarity, replicate and index every user's ratings."""
        if self.engine.settings.is_recent:
            self.engine.load_all_users()
            self.engine.get_rater_index()

    # Hooks of `EventProcessor`

    def search_neighbours(self, users: Int32Array) -> None:
        """Search the assigned shards now, and send a `SearchRequest` to the remote ones."""
        remote_shards = self._searches.remote_shards
        if not remote_shards:
            super().search_neighbours(users)
            return
        engine = self.engine
        local_lists = neighbour_search.find_owned_neighbours(engine, users)
        for shard, rows in engine.iter_rows_by_shard(users):
            request_id = self._searches.start_search(
                shard=shard,
                inbox_offset=self._trigger_offsets.get(shard, self.checkpoints[shard].inbox_offset),
                users=users[rows],
                local_lists=[local_lists[row] for row in rows.tolist()],
            )
            request = SearchRequest(
                request_id=request_id,
                shard=shard,
                settings=engine.settings,
                users=engine.users.get_ids(users[rows]),
            )
            self._outbox.add_message(shard, request, remote_shards)

    def cancel_searches(self, users: Int32Array) -> None:
        """Ignore any further responses to the pending searches for `users`."""
        self._searches.cancel_searches(users)

    def on_neighbours_replaced(
        self, users: Int32Array, lists: list[NeighbourList], neighbours: Int32Array
    ) -> None:
        """Subscribe each user's shard to the new neighbours that other shards own."""
        if self._has_full_replication:
            return
        sizes = [neighbour_list.size for neighbour_list in lists]
        fan_shard_indexes = np.repeat(self.engine.get_local_shard_indexes(users), sizes)
        subscriptions = self._subscriptions.claim_new_subscriptions(fan_shard_indexes, neighbours)
        for shard, neighbour_ids in subscriptions:
            ids_by_owner = group_by_shard(neighbour_ids, self.engine.settings.shards)
            for owner, user_ids in ids_by_owner.items():
                if owner != shard:
                    self._outbox.add_message(shard, SubscribeRequest(shard, user_ids), [owner])

    def on_users_erased(self, users: Int32Array) -> None:
        """Tell every other shard to remove `users` from its neighbour lists."""
        engine = self.engine
        for shard, rows in engine.iter_rows_by_shard(users):
            other_shards = [other for other in range(engine.settings.shards) if other != shard]
            message = UsersErased(engine.users.get_ids(users[rows]))
            self._outbox.add_message(shard, message, other_shards)

    def on_history_deltas_encoded(self, deltas: HistoryDeltas) -> None:
        """Send the deltas to remote subscribers, and only the new versions to assigned ones."""
        engine = self.engine
        if self._has_full_replication or engine.settings.is_recent:
            self._broadcast_deltas(deltas)
            return
        is_subscribed = self._subscriptions.get_subscribers(deltas.users)
        for shard, rows in engine.iter_rows_by_shard(deltas.users):
            subscribers = np.flatnonzero(is_subscribed[rows].any(axis=0)).tolist()
            local_subscribers = [other for other in subscribers if other in self.checkpoints]
            version_update = replication.build_version_update(engine, deltas.users[rows])
            self._outbox.add_notification(shard, version_update, local_subscribers)
            for subscriber in set(subscribers).difference(local_subscribers):
                subscribed_rows = rows[is_subscribed[rows, subscriber]]
                delta_update = replication.build_delta_update(engine, deltas, subscribed_rows)
                self._outbox.add_message(shard, delta_update, [subscriber])

    def _broadcast_deltas(self, deltas: HistoryDeltas) -> None:
        """Treat every shard as a subscriber of every user."""
        engine = self.engine
        remote_shards = self._searches.remote_shards
        for shard, rows in engine.iter_rows_by_shard(deltas.users):
            version_update = replication.build_version_update(engine, deltas.users[rows])
            self._outbox.add_notification(shard, version_update, self.checkpoints)
            if remote_shards:
                delta_update = replication.build_delta_update(engine, deltas, rows)
                self._outbox.add_message(shard, delta_update, remote_shards)

    def _process_buffered_events(self) -> None:
        if self._buffered_events:
            batches, supersede_from = zip(*self._buffered_events, strict=True)
            self.process_events(Events.concatenate(batches), np.concatenate(supersede_from))
            self._buffered_events = []
            self._trigger_offsets = {}

    def _send_subscription_replies(self) -> None:
        for reply in self._subscription_replies:
            update = replication.build_version_update(self.engine, reply.users)
            self._outbox.add_message(reply.shard, update, [reply.subscriber])
        self._subscription_replies = []

    def _deduplicate_rows(
        self, shard: int, stream_keys: Int64Array, sequence_numbers: Int64Array
    ) -> BoolArray:
        """Return which rows are not duplicates, and advance the shard's sequence numbers.

        After a failure a router may resend rows, but it never skips one. The highest sequence
        number received from each stream is therefore enough to deduplicate.
        """
        last_numbers = self.checkpoints[shard].sequence_numbers
        is_new = np.empty(len(sequence_numbers), np.bool_)
        for stream_key in set(stream_keys.tolist()):
            is_in_stream = stream_keys == stream_key
            stream_numbers = sequence_numbers[is_in_stream]
            last_number = last_numbers.get(stream_key, -1)
            is_new[is_in_stream] = stream_numbers > last_number
            last_numbers[stream_key] = max(last_number, int(stream_numbers[-1]))
        return is_new
