"""Merges in an engine that owns every shard, where a forwarded event arrives at once."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence

from msgspec.structs import astuple

from sharding.domain.arrays import Int64Array
from sharding.domain.constants import FORGET, MERGE
from sharding.domain.events import Events
from sharding.engine.event_processor import EventProcessor
from sharding.engine.merges import UserEvent, convert_to_columns, decode_link, decode_moved_events

EventSink = Callable[[Events, Int64Array], object]  # like `EventProcessor.process_events`


def process_with_merges(
    processor: EventProcessor, events: Events, supersede_from: Int64Array
) -> None:
    """Extend `EventProcessor.process_events` to merges, and to the events of merged users."""
    if processor.merges.find_linked_users(events.users) or MERGE in events.value:
        merger = LocalMerger(processor, processor.process_events)
        merger.deliver_events(list_user_events(events, supersede_from.tolist()))
    else:
        processor.process_events(events, supersede_from)


def list_user_events(events: Events, supersede_from: Iterable[int]) -> list[UserEvent]:
    """Convert columns to one object for each event."""
    users = map(events.users.__getitem__, events.user.tolist())
    items = map(events.items.__getitem__, events.item.tolist())
    values = events.value.tolist()
    return list(map(UserEvent, users, items, values, events.time.tolist(), supersede_from))


class LocalMerger:
    """Resolves events with a processor's `MergeTable`, and is that table's `HistorySource`.

    Args:
        processor: A processor whose engine owns every shard.
        apply_events: Receives the resolved events, in batches.
    """

    def __init__(self, processor: EventProcessor, apply_events: EventSink) -> None:
        self._processor = processor
        self._apply_events = apply_events
        self._resolved_events: list[UserEvent] = []

    def deliver_events(self, events: Sequence[UserEvent]) -> None:
        """Apply each event, and all that it causes, before the next."""
        for first_event in events:
            pending_events = deque([first_event])
            while pending_events:
                resolution = self._processor.merges.resolve_event(pending_events.popleft(), self)
                self._resolved_events += resolution.local
                pending_events += resolution.forwarded
        self._flush_events()

    def restore_links(self, stored_links: Mapping[str, bytes]) -> None:
        """Repeat the merges of another store, once its histories and erasures are copied.

        The copy of a running cluster may lack the effects of any event that was in transit.
        """
        links = {user: decode_link(data) for user, data in stored_links.items()}
        sources = [user for user in links if links[user].target]
        for source in sorted(sources, key=lambda user: (links[user].merged_at, user)):
            self.deliver_events(
                [UserEvent(source, links[source].target, MERGE, links[source].merged_at)]
            )
        missing_events = [
            event
            for source in sources
            for event in self._find_missing_events(source, links[source].history)
        ]
        self.deliver_events(missing_events)
        for user, link in links.items():
            for source, merged_at in link.sources.items():
                erased_at = self.get_erasure_time(source)
                if erased_at > merged_at:
                    self.deliver_events([UserEvent(user, "", FORGET, erased_at)])

    def get_erasure_time(self, user: str) -> int:
        """Apply the resolved events, then call `EventProcessor.get_erasure_time`."""
        self._flush_events()
        return self._processor.get_erasure_time(user)

    def read_current_history(self, user: str) -> bytes:
        """Apply the resolved events, then call `EventProcessor.read_current_history`."""
        self._flush_events()
        return self._processor.read_current_history(user)

    def _find_missing_events(self, source: str, history: bytes) -> list[UserEvent]:
        """Return those events of a source's former `history` that its final target lacks."""
        target = source
        while next_target := self._processor.merges.get_target(target):
            target = next_target
        if target == source:  # forgotten since the merge
            return []
        arrived_events = decode_moved_events(
            self.read_current_history(target), source=target, target=target
        )
        arrived_keys = set(map(astuple, arrived_events))
        moved_events = decode_moved_events(history, source=source, target=target)
        return [event for event in moved_events if astuple(event) not in arrived_keys]

    def _flush_events(self) -> None:
        if self._resolved_events:
            self._apply_events(*convert_to_columns(self._resolved_events))
            self._resolved_events = []
