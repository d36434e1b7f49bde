"""The current ratings of the users that a worker owns or replicates.

Only the latest event of each (user, item) pair is in memory. Earlier events stay in the store, so
memory does not grow when items are rated again. Users and items are codes, values are thousandths
and times are milliseconds.
"""

from typing import NamedTuple

import numpy as np
from numba.typed import List

from sharding.domain.arrays import BoolArray, Int32Array, Int64Array, NumericArray, StructuredArray
from sharding.domain.constants import END_OF_TIME, FORGET, UNDATED, UNRATE
from sharding.kernels.jit import (
    KernelStruct,
    as_index,
    as_int64,
    get_row,
    grow_array,
    inline,
    inline_leaf,
    kernel,
)

# The columns of one user's ratings. A removed rating keeps its entry, with the value UNRATE.
ITEM = 0
VALUE = 1

# The columns of an array of rating changes. UNRATE stands for no rating. The two values are equal
# if only the time of a rating changed.
CHANGE_USER = 0
CHANGE_ITEM = 1
CHANGE_OLD_VALUE = 2
CHANGE_NEW_VALUE = 3

# The columns of an array of pending insertions into one user's ratings.
_INSERTION_INDEX = 0
_INSERTION_EVENT = 1

USER_STATE = np.dtype(
    [
        ("erased_at", "i8"),  # the time of the last `forget`; earlier events are dropped
        ("event_count", "i8"),  # events in the history; with `erased_at`, the history's version
        ("rewritten_at", "i8"),  # a query as of a later time needs only the events in memory
        ("earliest_time", "i8"),  # a lower bound on the times of the events in memory
        ("latest_time", "i8"),  # an upper bound on them
        ("rating_count", "i4"),  # current ratings
        ("count_at_search", "i4"),  # see `NeighbourList.count_at_search`
        ("local_shard_index", "i4"),  # the owner's index among the assigned shards, or -1
        ("is_loaded", "?"),
    ],
    align=True,
)
ORDER_BY_TIME_ONLY = np.empty(0, np.int64)  # as `supersede_from`: no event overrides a later time


class RatingTable(KernelStruct):
    """The latest event of each (user, item) pair. All arrays and lists have spare capacity."""

    users: StructuredArray  # by user: USER_STATE
    ratings: list[Int32Array]  # by user, shape (entry_count, 2): ITEM and VALUE, sorted by ITEM
    times: list[Int64Array]  # by user, shape (entry_count,): the time of each entry
    item_counts: Int32Array  # shape (item_capacity, shard_count): numbers of current ratings
    rating_totals: Int64Array  # shape (shard_count,): the column sums of `item_counts`


class RatingTableArrays(NamedTuple):
    """References to fields of a `RatingTable`, for Python. Valid until the next resize."""

    users: StructuredArray
    ratings: list[Int32Array]
    item_counts: Int32Array
    rating_totals: Int64Array


class CurrentRatings(NamedTuple):
    """Ratings in CSR form, with one row per user, sorted by item code."""

    starts: Int64Array  # shape (user_count + 1,): offsets into the other arrays
    items: Int32Array
    values: Int32Array
    times: Int64Array


@kernel
def create_rating_table(shard_count: int) -> RatingTable:
    """Create an empty table that counts ratings for `shard_count` assigned shards."""
    # numba infers the element type of each list from a placeholder.
    ratings = List([np.empty((0, 2), np.int32)])
    times = List([np.empty(0, np.int64)])
    ratings.clear()
    times.clear()
    return RatingTable(
        users=np.zeros(0, USER_STATE),
        ratings=ratings,
        times=times,
        item_counts=np.zeros((0, shard_count), np.int32),
        rating_totals=np.zeros(shard_count, np.int64),
    )


@kernel
def resize_rating_table(table: RatingTable, user_count: int, item_count: int) -> RatingTableArrays:
    """Ensure capacity for the codes below `user_count` and `item_count`, and return the arrays."""
    table.users = grow_array(table.users, user_count)
    table.item_counts = grow_array(table.item_counts, item_count)
    empty_ratings = np.empty((0, 2), np.int32)
    empty_times = np.empty(0, np.int64)
    for user in range(len(table.ratings), len(table.users)):
        table.ratings.append(empty_ratings)
        table.times.append(empty_times)
        state = table.users[user]
        state.erased_at = UNDATED
        state.rewritten_at = UNDATED
        state.earliest_time = END_OF_TIME
        state.latest_time = UNDATED
        state.local_shard_index = -1
    return RatingTableArrays(table.users, table.ratings, table.item_counts, table.rating_totals)


@kernel
def select_unloaded_users(table: RatingTable, users: Int32Array) -> Int32Array:
    """Return the codes in `users` that are not loaded, in order, duplicates included."""
    states = table.users
    unloaded_users = np.empty(len(users), np.int32)
    count = 0
    for user in users:
        unloaded_users[count] = user
        count += not states[user].is_loaded
    return unloaded_users[:count]


@inline_leaf
def find_item_index(row: Int32Array, item: int) -> int:
    """Return the index of `item` in `row`, one user's ratings, or its insertion index."""
    low = 0
    size = len(row)
    while size:  # a binary search with no data-dependent branch, so the CPU can overlap several
        half = size >> 1
        is_below_mask = (row[as_index(low + half), ITEM] - item) >> 63  # all ones or zero
        low += (size - half) & is_below_mask
        size = half
    return low


@inline_leaf
def get_rating(row: Int32Array, item: int) -> int:
    """Return the value of `item` in `row`, one user's ratings, or UNRATE if it has none."""
    index = find_item_index(row, item)
    return int(row[index, VALUE]) if index < len(row) and row[index, ITEM] == item else UNRATE


@inline
def get_rating_time(table: RatingTable, user: int, item: int) -> int:
    """Return the time of a (user, item) pair that has an entry."""
    index = find_item_index(get_row(table.ratings, user), item)
    return int(get_row(table.times, user)[index])


@kernel
def apply_events(
    table: RatingTable,
    user: Int32Array,
    item: Int32Array,
    value: Int32Array,
    time: Int64Array,
    supersede_from: Int64Array,
) -> tuple[BoolArray, Int32Array]:
    """Apply events. The resulting state does not depend on how a stream is split into batches.

    Args:
        table: The table to update, with capacity for every user and item.
        user, item, value, time: Shape (event_count,): the columns of `EncodedEvents`.
        supersede_from: ORDER_BY_TIME_ONLY, or shape (event_count,), with END_OF_TIME for an
            event that is ordered by `time` alone. Any other event overrides a rating or `forget`
            dated `supersede_from` or later, and a `forget` overrides any earlier `forget`. To
            achieve that, the event's entry in `time` is increased in place.

    Returns:
        A mask of the events to append to their users' histories, and the net changes to the
        current ratings, of shape (change_count, 4) with the CHANGE_* columns. The tuple is not
        named, because boxing a NamedTuple would slow down every single `rate` call.
    """
    users = table.users
    event_count = len(user)
    is_accepted = np.empty(event_count, np.bool_)
    keys = np.empty(event_count, np.int64)
    erased_count = screen_events(table, user, item, value, time, supersede_from, is_accepted, keys)
    order = np.argsort(keys, kind="mergesort")  # stable, so equal keys stay in arrival order
    changes = np.empty((event_count + erased_count, 4), np.int32)
    insertions = np.empty((event_count, 2), np.int64)

    position = as_int64(0)  # in `order`
    change_count = as_int64(0)
    while position < event_count:  # one user per iteration
        author = user[order[position]]
        state = users[author]
        last_forget = -1
        while position < event_count:
            event = order[position]
            if user[event] != author or value[event] != FORGET:
                break
            last_forget = event if is_accepted[event] else last_forget
            position += 1
        if last_forget >= 0:
            change_count = _erase_user(table, author, changes, change_count)

        row = get_row(table.ratings, author)
        times = get_row(table.times, author)
        insertion_count = 0
        while position < event_count and user[order[position]] == author:  # one item per iteration
            key = keys[order[position]]
            item_code = item[order[position]]
            index = find_item_index(row, item_code)
            has_entry = index < len(row) and row[index, ITEM] == item_code
            old_value = as_int64(row[index, VALUE] if has_entry else UNRATE)
            latest_time = as_int64(times[index] if has_entry else UNDATED - 1)
            new_value = old_value
            latest_event = -1
            while position < event_count and keys[order[position]] == key:
                event = order[position]
                position += 1
                if len(supersede_from) and latest_time >= supersede_from[event]:
                    time[event] = max(time[event], latest_time)
                is_duplicate = time[event] == latest_time and value[event] == new_value
                is_accepted[event] &= event > last_forget and not is_duplicate
                if is_accepted[event]:
                    state.event_count += 1
                    state.earliest_time = min(state.earliest_time, time[event])
                    state.latest_time = max(state.latest_time, time[event])
                    if latest_time >= UNDATED:  # the pair has another event
                        state.rewritten_at = max(state.rewritten_at, latest_time, time[event])
                    if time[event] >= latest_time:
                        new_value = value[event]
                        latest_time = time[event]
                        latest_event = event
            if has_entry:
                row[index, VALUE] = new_value
                times[index] = latest_time
            elif latest_event >= 0:
                insertions[insertion_count, _INSERTION_INDEX] = index
                insertions[insertion_count, _INSERTION_EVENT] = latest_event
                insertion_count += 1
            if latest_event >= 0 and (old_value != UNRATE or new_value != UNRATE):
                _write_change(changes[change_count], author, item_code, old_value, new_value)
                change_count += 1
        if insertion_count:
            _insert_ratings(table, author, insertions[:insertion_count], item, value, time)

    _update_counts(users, table.item_counts, table.rating_totals, changes[:change_count])
    return is_accepted, changes[:change_count]


@inline
def screen_events(
    table: RatingTable,
    user: Int32Array,
    item: Int32Array,
    value: Int32Array,
    time: Int64Array,
    supersede_from: Int64Array,
    is_accepted: BoolArray,
    keys: Int64Array,
) -> int:
    """Advance each user's `erased_at` in arrival order, and reject the events dated before it.

    Fills `is_accepted`, and `keys` with sort keys: by user, then `forget` events, then by item.
    Returns an upper bound on the number of ratings that the `forget` events erase.
    """
    users = table.users
    erased_count = 0
    for event in range(len(user)):
        erased_at = users[user[event]].erased_at
        is_forget = value[event] == FORGET
        if len(supersede_from) and supersede_from[event] < END_OF_TIME:
            if is_forget:
                time[event] = max(time[event], erased_at + 1)
            elif erased_at >= supersede_from[event]:
                time[event] = max(time[event], erased_at)
        is_accepted[event] = time[event] > erased_at if is_forget else time[event] >= erased_at
        keys[event] = np.int64(user[event]) << 32
        if not is_forget:
            keys[event] += item[event] + 1
        elif is_accepted[event]:
            users[user[event]].erased_at = time[event]
            erased_count += len(table.ratings[user[event]])
    return erased_count


@inline_leaf
def _write_change(change: Int32Array, user: int, item: int, old_value: int, new_value: int) -> None:
    change[CHANGE_USER] = user
    change[CHANGE_ITEM] = item
    change[CHANGE_OLD_VALUE] = old_value
    change[CHANGE_NEW_VALUE] = new_value


@inline_leaf
def _update_counts(
    users: StructuredArray, item_counts: Int32Array, rating_totals: Int64Array, changes: Int32Array
) -> None:
    """Apply `changes` to the numbers of current ratings by user, by item and by shard."""
    for index in range(len(changes)):
        state = users[changes[index, CHANGE_USER]]
        was_rated = changes[index, CHANGE_OLD_VALUE] != UNRATE
        is_rated = changes[index, CHANGE_NEW_VALUE] != UNRATE
        increment = is_rated - was_rated
        state.rating_count += increment
        if state.local_shard_index >= 0:
            item_counts[changes[index, CHANGE_ITEM], state.local_shard_index] += increment
            rating_totals[state.local_shard_index] += increment


@kernel
def _erase_user(table: RatingTable, user: int, changes: Int32Array, change_count: int) -> int:
    """Remove a user's ratings, append the removals to `changes`, and return the new count."""
    for rating in table.ratings[user]:
        if rating[VALUE] != UNRATE:
            _write_change(changes[change_count], user, rating[ITEM], rating[VALUE], UNRATE)
            change_count += 1
    table.ratings[user] = np.empty((0, 2), np.int32)
    table.times[user] = np.empty(0, np.int64)
    state = table.users[user]
    state.event_count = 1  # the `forget` itself
    state.rewritten_at = UNDATED
    return change_count


@kernel
def _insert_ratings(
    table: RatingTable,
    user: int,
    insertions: Int64Array,
    item: Int32Array,
    value: Int32Array,
    time: Int64Array,
) -> None:
    """Reallocate a user's row once per batch, at its exact size, to apply sorted `insertions`."""
    old_row = get_row(table.ratings, user)
    old_times = get_row(table.times, user)
    entry_count = len(old_row) + len(insertions)
    row = np.empty((entry_count, 2), np.int32)
    times = np.empty(entry_count, np.int64)
    old_cells = old_row.reshape(-1)
    cells = row.reshape(-1)
    start = 0
    for shift in range(len(insertions) + 1):  # old entries move by the insertions before them
        end = insertions[shift, _INSERTION_INDEX] if shift < len(insertions) else len(old_row)
        _copy_elements(old_cells[2 * start : 2 * end], cells[2 * (start + shift) :])
        _copy_elements(old_times[start:end], times[start + shift :])
        if shift < len(insertions):
            event = insertions[shift, _INSERTION_EVENT]
            row[end + shift, ITEM] = item[event]
            row[end + shift, VALUE] = value[event]
            times[end + shift] = time[event]
        start = end
    table.ratings[user] = row
    table.times[user] = times


@inline_leaf
def _copy_elements(source: NumericArray, destination: NumericArray) -> None:
    for index in range(len(source)):
        destination[index] = source[index]


@kernel
def get_current_ratings(table: RatingTable, users: Int32Array, before: int) -> CurrentRatings:
    """Copy the current ratings of `users`.

    Args:
        table: The table to read.
        users: Shape (user_count,): the user of each result row.
        before: Omit ratings dated at or after this time. END_OF_TIME omits none.
    """
    max_count = 0
    for user in users:
        max_count += table.users[user].rating_count
    starts = np.zeros(len(users) + 1, np.int64)
    items = np.empty(max_count, np.int32)
    values = np.empty(max_count, np.int32)
    times = np.empty(max_count, np.int64)
    count = 0
    for position, user in enumerate(users):
        row = table.ratings[user]
        row_times = table.times[user]
        for index in range(len(row)):
            if row[index, VALUE] != UNRATE and row_times[index] < before:
                items[count] = row[index, ITEM]
                values[count] = row[index, VALUE]
                times[count] = row_times[index]
                count += 1
        starts[position + 1] = count
    return CurrentRatings(starts, items[:count], values[:count], times[:count])


@kernel
def share_rows(
    view: RatingTable, indexes: Int64Array, table: RatingTable, users: Int32Array
) -> None:
    """Make the rows `indexes` of the read-only `view` refer to the rows `users` of `table`."""
    for position, user in enumerate(users):
        index = indexes[position]
        view.users[index] = table.users[user]
        view.ratings[index] = table.ratings[user]
        view.times[index] = table.times[user]
