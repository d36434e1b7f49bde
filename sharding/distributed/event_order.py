"""Ordering a shard's rating events across input partitions.

Event times normally decide between ratings. The exception is a write that carries a barrier (see
`sharding.domain.provenance`): it supersedes every event below the barrier, whether that event
reaches the shard before it or after it. Both arrival orders need handling:

- If the superseded event arrives first, the write's time is raised to that event's time.
- If it arrives second, it is dropped, or kept only as history if its time is earlier.

For this the shard stores each user's last `forget` permanently, and recent undated or future-dated
writes in a bounded window. Other events are not tracked, and most batches take a fast path.

An untracked event with a later time than the write may have been written before it, by a faster
clock, or after it, on a partition that is further ahead. The write supersedes such an event if no
partition has passed its barrier, and otherwise only if the event is dated after the router's clock.

With the `sum` and `max` aggregates a rating supersedes no other rating, so a pair's last `unrate`
is tracked apart from its last rating.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from sharding.distributed.messages import RoutedEvents
from sharding.domain.arrays import BoolArray, Int64Array
from sharding.domain.constants import END_OF_TIME, FORGET, SUPERSEDES_NOTHING, UNDATED, UNRATE
from sharding.domain.events import Events
from sharding.domain.partitioning import KEY_LENGTH, get_history_key
from sharding.domain.provenance import OFFSET_SHIFT, Barrier, Provenance
from sharding.engine.merges import UserEvent, convert_to_columns

# The size of a shard's window, in stored integers: 10,000 events at 8 input partitions.
WINDOW_CAPACITY = 160_000
_RESET_SUFFIX = "\n"  # of the entry key of an `unrate`, if ratings accumulate
_ENTRY_BASE_SIZE = 8  # the size of an entry without its barrier's offsets


class TrackedEvent(msgspec.Struct, array_like=True, gc=False):
    """A `forget`, an undated write or a future-dated event. The field order is a stored format."""

    provenance: Provenance  # with the time at which the event took effect
    value: int
    insertion_index: int  # the order of eviction from the window

    @property
    def size(self) -> int:
        """The entry's share of WINDOW_CAPACITY."""
        barrier = self.provenance.barrier
        offset_count = len(barrier.end_offsets) + len(barrier.source_end_offsets) if barrier else 0
        return _ENTRY_BASE_SIZE + offset_count


class OrderedEvents(NamedTuple):
    """The arguments for `EventProcessor.process_events`."""

    events: Events
    supersede_from: Int64Array  # for each event; see `rating_table.apply_events`


_encode_tracked_event = msgspec.msgpack.Encoder().encode
decode_tracked_event = msgspec.msgpack.Decoder(TrackedEvent).decode


class EventOrder:
    """One shard's tracked events. Its output depends only on them and the inbox, so it replays.

    An *entry key* is the user's history key followed by the item id, which is "" for a `forget`.

    Args:
        stored_entries: The accumulated results of `drain_changes`, by entry key.
        replay_end_offsets: See `ShardCheckpoint.replay_end_offsets`.
        accumulates: Whether the aggregate is `sum` or `max`.
    """

    def __init__(
        self,
        stored_entries: Mapping[str, bytes],
        replay_end_offsets: Mapping[int, int],
        *,
        accumulates: bool = False,
    ) -> None:
        self._reset_suffix = _RESET_SUFFIX if accumulates else ""
        self._replay_end_offsets = replay_end_offsets
        self._erasures: dict[str, TrackedEvent] = {}  # by history key
        self._window: OrderedDict[str, TrackedEvent] = OrderedDict()  # by entry key, oldest first
        self._window_size = 0
        self._window_keys: defaultdict[str, set[str]] = defaultdict(set)  # by history key
        # By partition: no entry can supersede an event with this sequence number or a higher one.
        self._watermarks: defaultdict[int, int] = defaultdict(int)
        self._last_barrier: Barrier | None = None  # the events of one call share a barrier
        self._last_insertion_index = 0
        self._unsaved: dict[str, TrackedEvent | None] = {}  # by entry key; None deletes
        entries = {key: decode_tracked_event(data) for key, data in stored_entries.items()}
        for entry_key in sorted(entries, key=lambda key: entries[key].insertion_index):
            self._insert_entry(entry_key, entries[entry_key])
        self._unsaved.clear()

    def resolve_events(
        self, message: RoutedEvents, is_new: BoolArray, last_numbers: Mapping[int, int]
    ) -> OrderedEvents:
        """Decide which of a message's events take effect, and at what times.

        Args:
            message: The events, in arrival order.
            is_new: For each event, False if it is a duplicate.
            last_numbers: By partition, the highest sequence number before this message.

        Returns:
            The new events that no earlier arrival supersedes. A `forget` is followed by the
            user's tracked writes that arrived before it but were written after it.
        """
        if self._needs_tracking(message) or self._is_below_watermark(message):
            resolved_events = self._resolve_each_event(message, is_new, dict(last_numbers))
            return OrderedEvents(*convert_to_columns(resolved_events))
        events = message.get_events()
        if not is_new.all():
            events = events.take(is_new)
        return OrderedEvents(events, np.full(events.size, END_OF_TIME))

    def order_after_erasure(self, event: UserEvent) -> tuple[UserEvent, Provenance | None]:
        """Compare an event's provenance with that of its user's last `forget`.

        Returns:
            The event, which is not dated before a `forget` that it is known to follow, and the
            provenance of the `forget` if that covers the event.
        """
        erasure = self._erasures.get(get_history_key(event.user))
        if erasure is None or event.provenance is None:
            return event, None
        if _is_erased(event.provenance, erasure.provenance):
            return event, erasure.provenance
        if event.provenance.barrier and erasure.provenance.precedes(event.provenance):
            event = replace(event, time=max(event.time, erasure.provenance.time))
        return event, None

    def resolve_user_event(self, event: UserEvent) -> list[UserEvent]:
        """Return the events to apply for one that a `MergeTable` has resolved."""
        if event.provenance is None:  # such as the tombstone of a merge, which covers no event
            return [event]
        provenance = replace(event.provenance, time=event.time)
        return self._resolve_event(event, provenance, is_tracked=provenance.barrier is not None)

    def drain_changes(self) -> dict[str, bytes]:
        """Return the entries to store since the last call, by entry key. b"" deletes."""
        changes = {
            entry_key: _encode_tracked_event(entry) if entry else b""
            for entry_key, entry in self._unsaved.items()
        }
        self._unsaved.clear()
        return changes

    @staticmethod
    def _needs_tracking(message: RoutedEvents) -> bool:
        is_ordinary = message.get_row_kinds() == RoutedEvents.ORDINARY
        return not is_ordinary.all() or bool((message.rows["value"] == FORGET).any())

    def _is_below_watermark(self, message: RoutedEvents) -> bool:
        """Return whether an entry might supersede any event. A partition's events are in order."""
        if not self._watermarks:
            return False
        partitions = message.partitions
        sequence_numbers = message.sequence_numbers
        return any(
            sequence_numbers[partitions == partition][0] < self._watermarks[partition]
            for partition in set(partitions.tolist())
        )

    def _resolve_each_event(
        self, message: RoutedEvents, is_new: BoolArray, last_numbers: dict[int, int]
    ) -> list[UserEvent]:
        resolved_events: list[UserEvent] = []
        thresholds: dict[tuple[int, int], int] = {}  # `supersede_from`, by (partition, offset)
        for user, item, row, kind, is_new_event in zip(
            message.users,
            message.items,
            message.rows.tolist(),
            message.get_row_kinds().tolist(),
            is_new.tolist(),
            strict=True,
        ):
            if not is_new_event:
                continue
            partition, sequence_number, value, time = row
            event = UserEvent(user, item, value, time, message.get_supersede_time(kind))
            is_ordinary = kind not in (RoutedEvents.UNDATED, RoutedEvents.FUTURE_DATED)
            previous_number = last_numbers.get(partition, -1)
            last_numbers[partition] = sequence_number
            if is_ordinary and value != FORGET and sequence_number >= self._watermarks[partition]:
                resolved_events.append(event)
                continue
            barrier = None
            if kind == RoutedEvents.UNDATED:
                record = (partition, sequence_number >> OFFSET_SHIFT)
                barrier = message.barriers[record]
                if record not in thresholds:
                    earlier_numbers = last_numbers | {partition: previous_number}
                    is_overtaken = not _is_below(earlier_numbers, barrier)
                    is_ambiguous = is_overtaken or self._is_replayed(partition, sequence_number)
                    thresholds[record] = message.routed_at if is_ambiguous else UNDATED
                event = UserEvent(user, item, value, time, supersede_from=thresholds[record])
            provenance = Provenance(partition, sequence_number, time, barrier)
            resolved_events += self._resolve_event(event, provenance, is_tracked=not is_ordinary)
        return resolved_events

    def _resolve_event(
        self, event: UserEvent, provenance: Provenance, *, is_tracked: bool
    ) -> list[UserEvent]:
        """Return the events to apply for one arrival."""
        history_key = get_history_key(event.user)
        erasure = self._erasures.get(history_key)
        if erasure and _is_erased(provenance, erasure.provenance):
            return []
        if event.value == FORGET:
            if erasure and not provenance.barrier and event.time <= erasure.provenance.time:
                return []  # a duplicate, which erases nothing
            if self._is_replayed(provenance.partition, provenance.sequence_number):
                # The tombstone that `load` inherited must not make it look like a duplicate.
                event = replace(event, supersede_from=UNDATED)
            return [event, *self._record_erasure(event.user, history_key, provenance)]

        rating_key = history_key + event.item
        reset_key = rating_key + self._reset_suffix
        last_write = self._window.get(reset_key)
        if last_write and provenance.is_below(last_write.provenance.barrier):
            # Superseded. With an earlier time it cannot replace the write, so it is kept for
            # dated queries.
            if event.time < last_write.provenance.time:
                return [replace(event, supersede_from=END_OF_TIME)]
            return []

        earlier_arrivals = [entry.provenance for entry in (erasure, last_write) if entry]
        predecessors = list(earlier_arrivals)
        if self._reset_suffix and (last_rating := self._window.get(rating_key)):
            earlier_arrivals.append(last_rating.provenance)
            if event.value == UNRATE:
                predecessors.append(last_rating.provenance)
        if provenance.barrier:
            for arrival in predecessors:
                if arrival.precedes(provenance):
                    event = replace(event, time=max(event.time, arrival.time))
                else:  # concurrent or later, so the times decide
                    event = replace(event, supersede_from=SUPERSEDES_NOTHING)
        if is_tracked and all(event.time >= arrival.time for arrival in earlier_arrivals):
            entry_key = reset_key if event.value == UNRATE else rating_key
            self._track_event(entry_key, provenance, value=event.value, time=event.time)
        return [event]

    def _is_replayed(self, partition: int, sequence_number: int) -> bool:
        return sequence_number >> OFFSET_SHIFT < self._replay_end_offsets.get(partition, 0)

    def _record_erasure(
        self, user: str, history_key: str, provenance: Provenance
    ) -> list[UserEvent]:
        """Track a `forget`, and return the user's tracked writes that must be applied again."""
        erased_at = provenance.time
        barrier = provenance.barrier
        if last_erasure := self._erasures.get(history_key):
            erased_at = max(erased_at, last_erasure.provenance.time + 1)
            barrier = _get_later_barrier(last_erasure.provenance.barrier, barrier)

        later_writes = []
        for entry_key in sorted(self._window_keys.get(history_key, ())):
            entry = self._remove_entry(entry_key)
            if _is_written_after(entry.provenance, provenance):
                time = max(erased_at, entry.provenance.time)
                self._track_event(entry_key, entry.provenance, value=entry.value, time=time)
                item = entry_key[KEY_LENGTH:].removesuffix(_RESET_SUFFIX)
                later_writes.append(UserEvent(user, item, entry.value, time))
        provenance = replace(provenance, barrier=barrier)
        self._track_event(history_key, provenance, value=FORGET, time=erased_at)
        return later_writes

    def _track_event(
        self, entry_key: str, provenance: Provenance, *, value: int, time: int
    ) -> None:
        """Add or replace an entry, and evict the oldest ones if the window is then too large."""
        if entry_key in self._window:
            self._remove_entry(entry_key)
        entry = TrackedEvent(
            provenance=replace(provenance, time=time),
            value=value,
            insertion_index=self._last_insertion_index + 1,
        )
        self._insert_entry(entry_key, entry)
        while self._window_size > WINDOW_CAPACITY:
            oldest_key = next(iter(self._window))
            self._remove_entry(oldest_key)

    def _insert_entry(self, entry_key: str, entry: TrackedEvent) -> None:
        self._last_insertion_index = entry.insertion_index
        self._unsaved[entry_key] = entry
        provenance = entry.provenance
        if entry.value == FORGET:
            self._erasures[entry_key] = entry
            self._advance_watermark(provenance.partition, provenance.sequence_number + 1)
        else:
            self._window[entry_key] = entry
            self._window_size += entry.size
            self._window_keys[entry_key[:KEY_LENGTH]].add(entry_key)
        if provenance.barrier and provenance.barrier is not self._last_barrier:
            self._last_barrier = provenance.barrier
            for partition, end_offset in provenance.barrier.get_end_offsets().items():
                self._advance_watermark(partition, end_offset << OFFSET_SHIFT)

    def _remove_entry(self, entry_key: str) -> TrackedEvent:
        entry = self._window.pop(entry_key)
        self._window_size -= entry.size
        self._unsaved[entry_key] = None
        history_key = entry_key[:KEY_LENGTH]
        self._window_keys[history_key].remove(entry_key)
        if not self._window_keys[history_key]:
            del self._window_keys[history_key]
        return entry

    def _advance_watermark(self, partition: int, sequence_number: int) -> None:
        self._watermarks[partition] = max(self._watermarks[partition], sequence_number)


def _is_below(sequence_numbers: Mapping[int, int], barrier: Barrier) -> bool:
    """Return whether each partition's sequence number is below `barrier`."""
    return all(
        sequence_number >> OFFSET_SHIFT < barrier.get_end_offset(partition)
        for partition, sequence_number in sequence_numbers.items()
        if partition >= 0  # the other keys are streams of item changes
    )


def _is_erased(event: Provenance, erasure: Provenance) -> bool:
    """Return whether `erasure` covers `event`. After a restore, that includes the `forget`."""
    is_replayed = (
        event.partition == erasure.partition and event.sequence_number <= erasure.sequence_number
    )
    return is_replayed or event.is_below(erasure.barrier)


def _is_written_after(event: Provenance, erasure: Provenance) -> bool:
    """Return whether a barrier shows that `event` was written after `erasure`."""
    if event.barrier:
        return erasure.precedes(event)
    return erasure.barrier is not None and not event.precedes(erasure)


def _get_later_barrier(previous: Barrier | None, current: Barrier | None) -> Barrier | None:
    """Return the later of two barriers. End offsets only grow, so their sums order them."""
    barriers = [barrier for barrier in (current, previous) if barrier]
    return max(barriers, key=lambda barrier: sum(barrier.get_end_offsets().values()), default=None)
