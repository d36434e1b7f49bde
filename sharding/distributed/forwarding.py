"""Merges between shards: events travel to a merge's target through the inboxes.

An event is forwarded through the target's inbox even within one shard. So what a shard forwards
depends only on its inbox, a replay numbers it alike, and the receiver drops repeats by number.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from itertools import pairwise

import numpy as np

from sharding.distributed.event_order import EventOrder
from sharding.distributed.messages import ForwardedEvents, RoutedEvents
from sharding.distributed.outbox import Outbox
from sharding.domain.arrays import BoolArray
from sharding.domain.constants import FORGET, MERGE
from sharding.domain.partitioning import get_shard
from sharding.domain.storage import ShardCheckpoint
from sharding.engine.merges import HistorySource, MergeTable, UserEvent


class Forwarder:
    """Resolves the events of merged users in a worker's shards.

    Args:
        merges: The links of the assigned shards' users.
        histories: The state of those users.
        checkpoints: The checkpoint of each assigned shard. They are updated in place.
        event_orders: The `EventOrder` of each assigned shard.
        outbox: Receives the forwarded events.
        buffer_events: Receives a shard and resolved events of its own users.
    """

    def __init__(
        self,
        merges: MergeTable,
        histories: HistorySource,
        *,
        checkpoints: Mapping[int, ShardCheckpoint],
        event_orders: Mapping[int, EventOrder],
        outbox: Outbox,
        buffer_events: Callable[[int, list[UserEvent]], None],
    ) -> None:
        self._merges = merges
        self._histories = histories
        self._checkpoints = checkpoints
        self._event_orders = event_orders
        self._outbox = outbox
        self._buffer_events = buffer_events

    def split_message(self, message: RoutedEvents) -> list[RoutedEvents]:
        """Split `message` after each event that can change a link."""
        values = message.rows["value"]
        is_last = values == MERGE
        if is_last.any() or self._merges.find_linked_users(message.users):
            is_last |= values == FORGET
        if not is_last[:-1].any():
            return [message]
        stops = (np.flatnonzero(is_last[:-1]) + 1).tolist()
        bounds = pairwise([0, *stops, len(message)])
        return [message.slice_rows(slice(start, stop)) for start, stop in bounds]

    def mark_linked_rows(self, message: RoutedEvents) -> BoolArray:
        """Mark the events of a part of `split_message` that `resolve_events` must handle."""
        values = message.rows["value"]
        is_linked: BoolArray = values == MERGE
        if linked_users := self._merges.find_linked_users(message.users):
            sources = {user for user in linked_users if self._merges.get_target(user)}
            is_linked |= np.array([user in sources for user in message.users], np.bool_)
            is_linked[-1] |= values[-1] == FORGET and message.users[-1] in linked_users
        return is_linked

    def handle_message(self, shard: int, message: ForwardedEvents) -> None:
        """Resolve the events of `message` that `shard` has not received before."""
        last_numbers = self._checkpoints[shard].forward_numbers
        last_number = last_numbers.get(message.shard, -1)
        last_numbers[message.shard] = max(last_number, message.numbers[-1])
        numbered_events = zip(message.numbers, message.events, strict=True)
        self.resolve_events(
            shard, [event for number, event in numbered_events if number > last_number]
        )

    def resolve_events(self, shard: int, events: list[UserEvent]) -> None:
        """Apply or forward events of the users of `shard`."""
        checkpoint = self._checkpoints[shard]
        event_order = self._event_orders[shard]
        messages = defaultdict[int, ForwardedEvents](lambda: ForwardedEvents(shard, [], []))
        for event in events:
            ordered_event, erased_by = event_order.order_after_erasure(event)
            resolution = self._merges.resolve_event(
                ordered_event, self._histories, erased_by=erased_by
            )
            for local_event in resolution.local:
                self._buffer_events(shard, event_order.resolve_user_event(local_event))
            for forwarded_event in resolution.forwarded:
                message = messages[get_shard(forwarded_event.user, checkpoint.settings.shards)]
                message.numbers.append(checkpoint.forwarded_count)
                message.events.append(forwarded_event)
                checkpoint.forwarded_count += 1
        for recipient, message in messages.items():
            self._outbox.add_message(shard, message, [recipient])
