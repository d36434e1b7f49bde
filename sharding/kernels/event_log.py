"""The `sum` and `max` aggregates: every event of each (user, item) pair, and the pairs' totals.

A pair's events are a set of (time, value), so neither their order nor a repeat changes the total.
An `unrate` resets the total: only events with a later time count. The rating table receives each
total as one event, with the pair's latest time.
"""

import numpy as np
from numba.typed import List

from sharding.domain.arrays import BoolArray, Int32Array, Int64Array
from sharding.domain.constants import END_OF_TIME, FORGET, MIN_RATING_VALUE, UNDATED, UNRATE
from sharding.kernels.jit import KernelStruct, as_int64, inline, kernel
from sharding.kernels.rating_table import RatingTable, apply_events, screen_events

# The columns of a user's entries.
_ITEM = 0
_TIME = 1
_VALUE = 2
_COLUMN_COUNT = 3


class EventLog(KernelStruct):
    """The accepted events of the users of one rating table."""

    entries: list[Int64Array]  # by user, shape (event_count, 3): sorted by item, then by time
    is_sum: bool  # otherwise the total is the maximum


@kernel
def create_event_log(is_sum: bool) -> EventLog:
    """Create an empty log for the `sum` aggregate, or else for `max`."""
    entries = List([np.empty((0, _COLUMN_COUNT), np.int64)])  # numba infers the type from it
    return EventLog(entries=entries, is_sum=is_sum)


@kernel
def aggregate_events(
    log: EventLog,
    table: RatingTable,
    user: Int32Array,
    item: Int32Array,
    value: Int32Array,
    time: Int64Array,
    supersede_from: Int64Array,
) -> tuple[BoolArray, Int32Array]:
    """Add events to `log`, and apply the changed totals to `table`.

    The other arguments and the result are those of `rating_table.apply_events`. An event whose
    `supersede_from` is not END_OF_TIME had no time of its own, so it is never a repeat: its entry
    in `time` is increased until it is distinct.
    """
    no_entries = np.empty((0, _COLUMN_COUNT), np.int64)
    for _ in range(len(log.entries), len(table.users)):
        log.entries.append(no_entries)
    event_count = len(user)
    is_accepted = np.empty(event_count, np.bool_)
    keys = np.empty(event_count, np.int64)
    screen_events(table, user, item, value, time, supersede_from, is_accepted, keys)
    order = np.argsort(keys, kind="mergesort")  # by user, then `forget` events, then by item

    # For each total, an event of its pair. There is also one for each user's last `forget`.
    total_events = np.empty(event_count, np.int64)
    total_values = np.empty(event_count, np.int32)
    total_times = np.empty(event_count, np.int64)
    rewrite_times = np.full(event_count, UNDATED)
    total_count = 0
    start = 0
    while start < event_count:  # one user per iteration
        author = user[order[start]]
        last_forget = -1
        stop = start
        while stop < event_count and user[order[stop]] == author:
            if value[order[stop]] == FORGET:
                last_forget = order[stop] if is_accepted[order[stop]] else last_forget
                start = stop + 1
            stop += 1
        old_entries = log.entries[author]
        if last_forget >= 0:
            old_entries = no_entries
            table.users[author].erased_at -= 1  # so that `apply_events` accepts the `forget` too
            total_events[total_count] = last_forget
            total_values[total_count] = FORGET
            total_times[total_count] = time[last_forget]
            total_count += 1

        entries = np.empty((len(old_entries) + stop - start, _COLUMN_COUNT), np.int64)
        size = as_int64(0)
        copied_count = as_int64(0)  # of `old_entries`
        while start < stop:  # one item per iteration
            first_event = order[start]
            pair_start = size
            while copied_count < len(old_entries):
                old_item = old_entries[copied_count, _ITEM]
                if old_item > item[first_event]:
                    break
                _copy_entry(old_entries, copied_count, entries, size)
                copied_count += 1
                size += 1
                pair_start = size if old_item < item[first_event] else pair_start
            old_size = size
            while start < stop and item[order[start]] == item[first_event]:
                event = order[start]
                start += 1
                is_accepted[event] &= event > last_forget
                if not is_accepted[event]:
                    continue
                new_value = as_int64(value[event])
                if len(supersede_from) and supersede_from[event] < END_OF_TIME:
                    time[event] = _order_undated_event(
                        entries[pair_start:size],
                        time[event],
                        new_value,
                        supersede_from[event],
                        log.is_sum,
                    )
                is_accepted[event] = _insert_entry(
                    entries[pair_start : size + 1], as_int64(item[event]), time[event], new_value
                )
                size += is_accepted[event]
            if size > old_size:
                total_events[total_count] = first_event
                total_values[total_count] = _compute_total(entries[pair_start:size], log.is_sum)
                total_times[total_count] = entries[size - 1, _TIME]
                if size - pair_start > 1:
                    rewrite_times[total_count] = entries[size - 1, _TIME]
                total_count += 1
        for old_index in range(copied_count, len(old_entries)):
            _copy_entry(old_entries, as_int64(old_index), entries, size)
            size += 1
        log.entries[author] = entries if size == len(entries) else entries[:size].copy()

    total_users = np.empty(total_count, np.int32)
    total_items = np.empty(total_count, np.int32)
    for index in range(total_count):
        total_users[index] = user[total_events[index]]
        total_items[index] = item[total_events[index]]
    _, changes = apply_events(
        table, total_users, total_items, total_values, total_times, supersede_from[:0]
    )
    for index in range(total_count):  # the table has seen the totals, not the events
        state = table.users[total_users[index]]
        state.event_count = len(log.entries[total_users[index]]) + (state.erased_at > UNDATED)
        state.rewritten_at = max(state.rewritten_at, rewrite_times[index])
    return is_accepted, changes


@inline
def _copy_entry(source: Int64Array, source_index: int, target: Int64Array, index: int) -> None:
    for column in range(_COLUMN_COUNT):
        target[index, column] = source[source_index, column]


@kernel
def _order_undated_event(
    pair: Int64Array, time: int, value: int, supersede_from: int, is_sum: bool
) -> int:
    """Return the time at which an undated event follows the entries of its pair.

    Earlier undated events with the same time have moved into the consecutive milliseconds after
    it. A rating keeps its time unless that conflicts, so that a replay finds it as a repeat.
    """
    for entry in pair:
        if entry[_TIME] >= supersede_from and UNRATE in (value, entry[_VALUE]):
            time = max(time, entry[_TIME])
    free_time = time
    has_conflict = False
    for entry in pair:
        if time <= entry[_TIME] <= free_time:
            free_time = entry[_TIME] + 1
            is_repeat = is_sum and entry[_TIME] == time and entry[_VALUE] == value
            has_conflict |= is_repeat or entry[_VALUE] == UNRATE
    if value == UNRATE:
        return max(time, free_time - 1)
    return free_time if has_conflict else time


@kernel
def _insert_entry(pair: Int64Array, item: int, time: int, value: int) -> bool:
    """Insert an event into `pair`, whose last row is spare, unless no query could count it."""
    position = len(pair) - 1
    while position and pair[position - 1, _TIME] > time:
        position -= 1
    for index in range(position - 1, -1, -1):
        if pair[index, _TIME] < time:
            break
        if pair[index, _VALUE] == value or pair[index, _VALUE] == UNRATE:
            return False
    for index in range(len(pair) - 1, position, -1):
        _copy_entry(pair, index - 1, pair, index)
    pair[position, _ITEM] = item
    pair[position, _TIME] = time
    pair[position, _VALUE] = value
    return True


@kernel
def _compute_total(pair: Int64Array, is_sum: bool) -> int:
    """Return the capped total of the entries after the last `unrate`, or UNRATE without any."""
    total = pair[-1, _VALUE]
    if total == UNRATE:
        return UNRATE
    for index in range(len(pair) - 2, -1, -1):
        value = pair[index, _VALUE]
        if value == UNRATE:
            break
        total = total + value if is_sum else max(total, value)
    return int(min(max(total, MIN_RATING_VALUE), -MIN_RATING_VALUE))
