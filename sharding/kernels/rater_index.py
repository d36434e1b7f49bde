"""An inverted index of a rating table: each item's raters, ordered by the time of their rating.

An entry is a row of RATER and VALUE. Times stay in the table, so an entry takes 8 bytes. New
entries are appended in any order, and are sorted when their item is next read. Of two ratings with
the same time, that of the user who is first in id order counts as the later one.
"""

import numpy as np
from numba.typed import List

from sharding.domain.arrays import Float64Array, Int32Array, Int64Array, StructuredArray
from sharding.domain.constants import UNDATED, UNRATE
from sharding.kernels.id_table import IdTable
from sharding.kernels.jit import KernelStruct, as_int64, get_row, grow_array, inline, kernel
from sharding.kernels.rating_table import (
    CHANGE_ITEM,
    CHANGE_NEW_VALUE,
    CHANGE_OLD_VALUE,
    CHANGE_USER,
    ITEM,
    VALUE,
    RatingTable,
    find_item_index,
    get_rating_time,
)
from sharding.kernels.scoring import select_top_k

RATER = 0  # the column beside VALUE: a row of the table

MIN_RATING_COUNT = 2  # a user whose only rating matches has nothing to recommend
RATING_COUNT_EXPONENT = 0.4  # a long history matches more items by chance

_EMPTY_SLOT = 0  # shared by the items that have never had an entry
_SLOT_COUNTS = np.dtype([("entry_count", "i4"), ("sorted_count", "i4")])


class RaterIndex(KernelStruct):
    """The index, and the buffer of a search. It is not thread-safe. Arrays have spare capacity."""

    table: RatingTable
    has_rating_scale: bool  # see `Settings.has_rating_scale`
    user_ids: IdTable
    user_codes: Int32Array  # by row: the code in `user_ids`, which differs only in a view
    user_weights: Float64Array  # by row: see `_get_user_weight`
    accumulator: Float64Array  # by row; all zero between searches
    slot_by_item: Int32Array
    entries: list[Int32Array]  # by slot, shape (capacity, 2), oldest first
    counts: StructuredArray  # by slot: _SLOT_COUNTS


@kernel
def build_rater_index(
    table: RatingTable,
    has_rating_scale: bool,
    user_ids: IdTable,
    user_codes: Int32Array,
    item_count: int,
    before: int,
) -> RaterIndex:
    """Index every item of a table.

    Args:
        table: The ratings, which must be exact as of `before`.
        has_rating_scale: The property of `Settings`, which searches read.
        user_ids: The user vocabulary's table, to break ties by id.
        user_codes: Shape (row_count,): the user code of each row to index.
        item_count: An exclusive upper bound on item codes.
        before: Omit ratings dated at or after this time. END_OF_TIME omits none.
    """
    index = _create_index(table, has_rating_scale, user_ids, user_codes, item_count)
    _add_rows(index, before, item_count >= 0)  # True; a literal would compile a second signature
    return index


@kernel
def build_partial_index(
    table: RatingTable,
    has_rating_scale: bool,
    user_ids: IdTable,
    user_codes: Int32Array,
    item_count: int,
    before: int,
    items: Int32Array,
) -> RaterIndex:
    """Index only the distinct `items`. The other arguments are those of `build_rater_index`."""
    index = _create_index(table, has_rating_scale, user_ids, user_codes, item_count)
    for item in items:
        _add_slot(index, as_int64(item))
    _add_rows(index, before, item_count < 0)  # False
    return index


@kernel
def _create_index(
    table: RatingTable,
    has_rating_scale: bool,
    user_ids: IdTable,
    user_codes: Int32Array,
    item_count: int,
) -> RaterIndex:
    return RaterIndex(
        table=table,
        has_rating_scale=has_rating_scale,
        user_ids=user_ids,
        user_codes=user_codes,
        user_weights=np.zeros(len(user_codes)),
        accumulator=np.zeros(len(user_codes)),
        slot_by_item=np.zeros(item_count, np.int32),
        entries=List([np.empty((0, 2), np.int32)]),
        counts=np.zeros(1, _SLOT_COUNTS),
    )


@kernel
def _add_rows(index: RaterIndex, before: int, adds_slots: bool) -> None:
    slot_by_item = index.slot_by_item
    for row in range(len(index.user_codes)):
        ratings = index.table.ratings[row]
        times = index.table.times[row]
        rating_count = 0
        for position in range(len(ratings)):
            value = as_int64(ratings[position, VALUE])
            if value != UNRATE and times[position] < before:
                rating_count += 1
                item = as_int64(ratings[position, ITEM])
                if adds_slots or slot_by_item[item] != _EMPTY_SLOT:
                    _append_entry(index, item, row, value)
        index.user_weights[row] = _get_user_weight(rating_count)


@kernel
def resize_rater_index(index: RaterIndex, user_count: int, item_count: int) -> None:
    """Ensure capacity for these codes, in an index whose rows are user codes."""
    index.slot_by_item = grow_array(index.slot_by_item, item_count)
    if user_count > len(index.user_codes):
        index.user_weights = grow_array(index.user_weights, user_count)
        index.accumulator = np.zeros(len(index.user_weights))
        index.user_codes = np.arange(len(index.user_weights), dtype=np.int32)


@kernel
def update_rater_index(index: RaterIndex, changes: Int32Array) -> None:
    """Apply `changes`, the result of the latest `apply_events` on the index's table."""
    users = index.table.users
    for position in range(len(changes)):
        user = as_int64(changes[position, CHANGE_USER])
        item = as_int64(changes[position, CHANGE_ITEM])
        if changes[position, CHANGE_OLD_VALUE] != UNRATE:
            _remove_entry(index, item, user)
        if changes[position, CHANGE_NEW_VALUE] != UNRATE:
            _append_entry(index, item, user, as_int64(changes[position, CHANGE_NEW_VALUE]))
        if position == 0 or changes[position - 1, CHANGE_USER] != user:
            index.user_weights[user] = _get_user_weight(users[user].rating_count)


@inline
def _get_user_weight(rating_count: int) -> float:
    """Return the factor of a user's similarity to any other user."""
    return rating_count**-RATING_COUNT_EXPONENT if rating_count >= MIN_RATING_COUNT else 0.0


@kernel
def _add_slot(index: RaterIndex, item: int) -> None:
    index.slot_by_item[item] = len(index.entries)
    index.entries.append(index.entries[_EMPTY_SLOT])
    index.counts = grow_array(index.counts, len(index.entries))


@inline
def _append_entry(index: RaterIndex, item: int, rater: int, value: int) -> None:
    if index.slot_by_item[item] == _EMPTY_SLOT:
        _add_slot(index, item)
    slot = index.slot_by_item[item]
    counts = index.counts[slot]
    entries = get_row(index.entries, slot)
    if counts.entry_count == len(entries):
        entries = grow_array(entries, counts.entry_count + 1)
        index.entries[slot] = entries
    entries[counts.entry_count, RATER] = rater
    entries[counts.entry_count, VALUE] = value
    counts.entry_count += 1


@inline
def _remove_entry(index: RaterIndex, item: int, rater: int) -> None:
    slot = index.slot_by_item[item]
    counts = index.counts[slot]
    entries = get_row(index.entries, slot)
    position = counts.entry_count - 1
    while entries[position, RATER] != rater:  # from the end: most changes are to a recent rating
        position -= 1
    counts.entry_count -= 1
    counts.sorted_count -= position < counts.sorted_count
    for later in range(position, counts.entry_count):
        entries[later, RATER] = entries[later + 1, RATER]
        entries[later, VALUE] = entries[later + 1, VALUE]


@kernel
def get_raters(index: RaterIndex, item: int) -> Int32Array:
    """Return an item's entries, oldest first, with shape (rater_count, 2). They are not copied."""
    slot = index.slot_by_item[item]
    counts = index.counts[slot]
    entries: Int32Array = get_row(index.entries, slot)[: counts.entry_count]
    if counts.sorted_count < counts.entry_count:
        _sort_entries(index, item, entries, as_int64(counts.sorted_count))
        counts.sorted_count = counts.entry_count
    return entries


@kernel
def _sort_entries(index: RaterIndex, item: int, entries: Int32Array, sorted_count: int) -> None:
    """Sort `entries`, without reading the part of its sorted prefix that stays in place."""
    times = _get_entry_times(index.table, item, entries[sorted_count:])
    min_time = times.min()
    start = sorted_count
    while start and get_rating_time(index.table, entries[start - 1, RATER], item) >= min_time:
        start -= 1
    if start < sorted_count:
        times = _get_entry_times(index.table, item, entries[start:])

    unsorted = entries[start:].copy()
    user_codes = np.empty(len(unsorted), np.int32)
    for position in range(len(unsorted)):
        user_codes[position] = index.user_codes[unsorted[position, RATER]]
    latest_first = select_latest(index.user_ids, user_codes, times, len(unsorted))
    for rank, position in enumerate(latest_first):
        entries[-1 - rank, RATER] = unsorted[position, RATER]
        entries[-1 - rank, VALUE] = unsorted[position, VALUE]


@kernel
def _get_entry_times(table: RatingTable, item: int, entries: Int32Array) -> Int64Array:
    times = np.empty(len(entries), np.int64)
    for position in range(len(entries)):
        times[position] = get_rating_time(table, entries[position, RATER], item)
    return times


@kernel
def select_latest(ids: IdTable, codes: Int32Array, times: Int64Array, count: int) -> Int64Array:
    """Return the indexes of up to `count` of the latest `times`, latest first, ties in id order.

    Args:
        ids: The vocabulary's table.
        codes: Shape (entry_count,): codes of `ids`.
        times: Shape (entry_count,): milliseconds or UNDATED. A lower value is never selected.
        count: The maximum number of results.
    """
    positive_times = np.empty(len(times), np.int64)
    for position in range(len(times)):
        positive_times[position] = times[position] - UNDATED + 1
    return select_top_k(ids, codes, positive_times, count)


@kernel
def find_past_raters(index: RaterIndex, item: int, before: int, count: int) -> Int32Array:
    """Find a superset of an item's latest raters as of a past time.

    Args:
        index: An index of the current ratings.
        item: The item code.
        before: An exclusive upper bound on event times.
        count: The number of latest raters that the result must include.

    Returns:
        Distinct rows: the latest `count` raters before that time, and the users who may have
        replaced or removed a rating of the item since.
    """
    table = index.table
    entries = get_raters(index, item)
    stop = 0
    high = len(entries)
    while stop < high:
        middle = (stop + high) // 2
        if get_rating_time(table, entries[middle, RATER], item) < before:
            stop = middle + 1
        else:
            high = middle
    users = table.users
    raters = np.empty(len(users), np.int32)
    rater_count = 0
    for position in range(max(0, stop - count), stop):
        raters[rater_count] = entries[position, RATER]
        rater_count += 1
    for user in range(len(users)):
        if users[user].rewritten_at >= before:
            ratings = get_row(table.ratings, user)
            position = find_item_index(ratings, item)
            has_entry = position < len(ratings) and ratings[position, ITEM] == item
            if has_entry and get_row(table.times, user)[position] >= before:
                raters[rater_count] = user
                rater_count += 1
    return raters[:rater_count].copy()
