"""Incremental maintenance of exact top-k lists in bounded memory.

Each list keeps its best *candidates* with exact scores, and a row of *counters*. An item maps to
the counter `code % counter_count`, which is an upper bound on the score of every unrated item
that maps to it and is not a candidate. So a delivery is nearly always one addition and one
comparison. The list can be wrong only if a bound would reach the *threshold*, the score of the
last visible item. The caller must then compute the item's exact score for `insert_candidate`.

Item codes are assigned roughly by popularity, so the most rated items each have their own counter.
Scores are thousandths. `order` is always the item vocabulary's, and breaks ties.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sharding.domain.arrays import Int32Array, Int64Array, NumericArray, StructuredArray
from sharding.domain.constants import UNRATE
from sharding.kernels.id_table import IdOrder
from sharding.kernels.jit import as_index, as_int64, inline_leaf, leaf, prefetch
from sharding.kernels.rating_table import ITEM, VALUE
from sharding.kernels.scoring import COEFFICIENT, TARGET, ranks_higher

# A counter is two flags and a bound. The bound is in units of 2**shift thousandths, rounded up.
HAS_CANDIDATE = 0x8000  # a candidate may map to this counter
IS_FIRST_ITEM_RATED = 0x4000  # the user has rated the item whose code is this counter's index
BOUND_MASK = 0x3FFF

# The outcomes of an update to a list.
EXACT = 0
STALE = 1  # the list must be recomputed from scratch
NEEDS_EXACT_SCORE = 2  # the item must be passed to `insert_candidate`

OUTCOME = 1  # the column beside TARGET in the result of `deliver_change`
_COUNTER = 0  # the column of the same buffer that temporarily stores each fan's counter

_CANDIDATE_PREFETCH_ELEMENTS = 32  # the default number of candidates
_MAX_INITIAL_LIMIT = BOUND_MASK // 8  # lets the threshold rise eightfold between recomputes

LIST_STATE = np.dtype(
    [
        ("lookup_budget", "i4"),  # exact scores to compute before a recompute is preferable
        ("bound_limit", "i2"),  # the threshold in counter units, at most BOUND_MASK
        ("candidate_count", "i2"),
        ("shift", "i1"),  # the base-2 logarithm of the counter unit
        ("is_stale", "?"),
        ("is_changed", "?"),  # whether the visible items changed since the list was last stored
    ],
    align=True,
)


class TopKTable(NamedTuple):
    """The top-k state of all materialized users. Each array has one row per list index."""

    list_size: int  # the number of visible candidates, which is the length of a stored list
    states: StructuredArray  # shape (capacity,): LIST_STATE
    items: Int32Array  # shape (capacity, max_candidate_count): the candidates, best first
    scores: Int64Array  # the same shape as `items`
    counters: NDArray[np.uint16]  # shape (capacity, counter_count)

    @classmethod
    def create_empty(
        cls, list_size: int, spare_candidate_count: int, counter_count: int
    ) -> "TopKTable":
        """Create a table with no rows.

        Args:
            list_size: The number of visible candidates per list.
            spare_candidate_count: The number of further candidates with exact scores.
            counter_count: The number of counters per list, a power of two.
        """
        max_candidate_count = list_size + spare_candidate_count
        return cls(
            list_size=list_size,
            states=np.zeros(0, LIST_STATE),
            items=np.zeros((0, max_candidate_count), np.int32),
            scores=np.zeros((0, max_candidate_count), np.int64),
            counters=np.zeros((0, counter_count), np.uint16),
        )

    def grow(self, list_count: int) -> "TopKTable":
        """Return a copy with rows for `list_count` lists, plus 50% spare capacity."""
        capacity = list_count + list_count // 2
        return TopKTable(
            list_size=self.list_size,
            states=_copy_with_capacity(self.states, capacity),
            items=_copy_with_capacity(self.items, capacity),
            scores=_copy_with_capacity(self.scores, capacity),
            counters=_copy_with_capacity(self.counters, capacity),
        )


def _copy_with_capacity(array: NumericArray, capacity: int) -> NumericArray:
    # Not `grow_array`: deliveries access rows randomly, and only numpy requests huge pages.
    grown = np.zeros((capacity, *array.shape[1:]), array.dtype)
    grown[: len(array)] = array
    return grown


@leaf
def deliver_change(
    lists: TopKTable,
    order: IdOrder,
    fans: Int32Array,
    item: int,
    difference: int,
    pending: Int32Array,
) -> int:
    """Apply a change in one user's rating to the lists of that user's fans.

    Args:
        lists: The table to update.
        order: The item id order.
        fans: The result of `get_fan_links`: links whose TARGET is a list index.
        item: The rated item.
        difference: The change in the rating's contribution, in thousandths.
        pending: An output buffer of shape (at least fan_count, 2).

    Returns:
        The number of rows written to `pending`. Each has a list index in TARGET, and STALE or
        NEEDS_EXACT_SCORE in OUTCOME. A list that was already stale is not reported.
    """
    slow_path_count = _add_to_counters(lists, fans, item, difference, pending)
    for row in range(slow_path_count):
        start = pending[row, TARGET] * lists.items.shape[1]
        prefetch(lists.items, start, _CANDIDATE_PREFETCH_ELEMENTS)
        prefetch(lists.scores, start, _CANDIDATE_PREFETCH_ELEMENTS)
    pending_count = 0
    for row in range(slow_path_count):
        list_index = pending[row, TARGET]
        coefficient = pending[row, COEFFICIENT]
        if not lists.states[list_index].is_stale:
            outcome = _add_to_score(lists, order, list_index, item, difference * coefficient)
            pending[pending_count, TARGET] = list_index
            pending[pending_count, OUTCOME] = outcome
            pending_count += outcome != EXACT
    return pending_count


@inline_leaf
def _add_to_counters(
    lists: TopKTable, fans: Int32Array, item: int, difference: int, pending: Int32Array
) -> int:
    """Run the fast path: update the fans for whom only a counter changes.

    Copies the links of the other fans to `pending`, and returns their number.
    """
    slot = as_index(item & (lists.counters.shape[1] - 1))
    # In a loop that only loads, the CPU overlaps the cache misses of many counters.
    for row in range(len(fans)):
        pending[row, _COUNTER] = lists.counters[as_index(fans[row, TARGET]), slot]

    # Other items share the counter, so a decrease in this item's score cannot lower it.
    increase = max(difference, 0)
    rated_flag = IS_FIRST_ITEM_RATED if item == as_int64(slot) else 0
    pending_count = 0
    for row in range(len(fans)):  # branch-free: conditions are multiplied or added as 0 or 1
        list_index = as_index(fans[row, TARGET])
        coefficient = fans[row, COEFFICIENT]
        counter = pending[row, _COUNTER]
        state = lists.states[list_index]
        is_unrated = (counter & rated_flag) == 0
        units = _convert_to_units(increase * coefficient, state.shift) * is_unrated
        # HAS_CANDIDATE exceeds every limit, so one comparison tests both the flag and the bound.
        is_complete = (counter & (HAS_CANDIDATE | BOUND_MASK)) + units < state.bound_limit
        lists.counters[list_index, slot] = counter + units * is_complete
        pending[as_index(pending_count), TARGET] = list_index
        pending[as_index(pending_count), COEFFICIENT] = coefficient
        pending_count += not is_complete
    return pending_count


@inline_leaf
def _add_to_score(lists: TopKTable, order: IdOrder, list_index: int, item: int, delta: int) -> int:
    """Run the slow path for one fan, and return EXACT, STALE or NEEDS_EXACT_SCORE."""
    slot = item & (lists.counters.shape[1] - 1)
    state = lists.states[list_index]
    counter = lists.counters[list_index, slot]
    rank = _find_rank(lists, list_index, item) if counter & HAS_CANDIDATE else -1
    if rank >= 0:
        lists.scores[list_index, rank] += delta
        return _reorder_candidate(lists, order, list_index, rank, delta < 0)
    if delta < 0 or (item == slot and counter & IS_FIRST_ITEM_RATED):
        return EXACT
    units = _convert_to_units(delta, state.shift)
    if (counter & BOUND_MASK) + units >= state.bound_limit:
        return NEEDS_EXACT_SCORE
    lists.counters[list_index, slot] = counter + units
    return EXACT


@leaf
def insert_candidate(
    lists: TopKTable, order: IdOrder, list_index: int, item: int, score: int
) -> int:
    """Resolve a NEEDS_EXACT_SCORE outcome.

    Args:
        lists: The table to update.
        order: The item id order.
        list_index: The list, to which all rating changes so far have been delivered.
        item: An item that the list's user has not rated.
        score: The item's exact score.

    Returns:
        EXACT, or STALE if the score of the item that is left out overflows its counter.
    """
    state = lists.states[list_index]
    counters = lists.counters[list_index]
    items = lists.items[list_index]
    scores = lists.scores[list_index]
    if score <= 0 or _find_rank(lists, list_index, item) >= 0:
        return EXACT
    if state.candidate_count < len(items):  # append a placeholder, which any score outranks
        items[state.candidate_count] = item
        scores[state.candidate_count] = 0
        state.candidate_count += 1

    last_rank = state.candidate_count - 1
    slot_mask = len(counters) - 1
    if ranks_higher(order, score, item, scores[last_rank], items[last_rank]):
        items[last_rank], item = item, items[last_rank]
        scores[last_rank], score = score, scores[last_rank]
        has_decreased = last_rank < 0  # False; a literal would compile a second signature
        _reorder_candidate(lists, order, list_index, last_rank, has_decreased)
        counters[item & slot_mask] &= IS_FIRST_ITEM_RATED | BOUND_MASK
        for rank in range(state.candidate_count):
            counters[items[rank] & slot_mask] |= HAS_CANDIDATE

    # `item` is now the rejected or evicted item, which its counter must bound. As after any tie
    # with the threshold, that bound may reach the limit.
    units = _convert_to_units(score, state.shift)
    bound = counters[item & slot_mask] & BOUND_MASK
    if units > BOUND_MASK:
        return STALE
    counters[item & slot_mask] += max(0, units - bound)
    return EXACT


@leaf
def remove_rated_item(lists: TopKTable, order: IdOrder, list_index: int, item: int) -> int:
    """Exclude `item` from a list, because the list's own user has rated it.

    Returns:
        EXACT, or STALE if an item that is not a candidate might now be visible.
    """
    if item < lists.counters.shape[1]:
        lists.counters[list_index, item] |= IS_FIRST_ITEM_RATED
    rank = _find_rank(lists, list_index, item)
    if rank < 0:
        return EXACT
    lists.scores[list_index, rank] = 0
    has_decreased = rank >= 0  # True; a literal would compile a second signature
    return _reorder_candidate(lists, order, list_index, rank, has_decreased)


@leaf
def rebuild_list(
    lists: TopKTable,
    list_index: int,
    items: Int32Array,
    scores: Int64Array,
    top_indexes: Int64Array,
    user_ratings: Int32Array,
) -> None:
    """Reset a list's candidates and counters from scores that were computed from scratch.

    Args:
        lists: The table to update.
        list_index: The list to reset.
        items: Shape (item_count,): the items from `score_candidates`.
        scores: Shape (item_count,): their scores. Those at `top_indexes` are overwritten with 0.
        top_indexes: The result of `select_top_k`, with `lists.items.shape[1]` as the count.
        user_ratings: Shape (entry_count, 2): the list's user's row of the rating table.
    """
    state = lists.states[list_index]
    counters = lists.counters[list_index]
    visible_count = min(len(top_indexes), lists.list_size)
    state.is_changed |= visible_count != min(state.candidate_count, lists.list_size)
    for rank, index in enumerate(top_indexes):
        is_identical = (
            lists.items[list_index, rank] == items[index]
            and lists.scores[list_index, rank] == scores[index]
        )
        state.is_changed |= rank < lists.list_size and not is_identical
        lists.items[list_index, rank] = items[index]
        lists.scores[list_index, rank] = scores[index]
        scores[index] = 0  # the counters do not bound candidates
    state.candidate_count = len(top_indexes)
    state.is_stale = False

    shift = 0
    while (_get_threshold(lists, list_index) >> shift) > _MAX_INITIAL_LIMIT:
        shift += 1
    state.shift = shift
    _update_bound_limit(lists, list_index)

    slot_mask = len(counters) - 1
    for index in range(len(counters)):
        counters[index] = 0
    for index in range(len(items)):  # no remaining score exceeds the threshold, so none overflows
        slot = as_index(items[index] & slot_mask)
        counters[slot] = max(counters[slot], _convert_to_units(scores[index], shift))
    for index in top_indexes:
        counters[items[index] & slot_mask] |= HAS_CANDIDATE
    for index in range(len(user_ratings)):
        if user_ratings[index, ITEM] <= slot_mask and user_ratings[index, VALUE] != UNRATE:
            counters[user_ratings[index, ITEM]] |= IS_FIRST_ITEM_RATED


@inline_leaf
def _convert_to_units(score: int, shift: int) -> int:
    """Return `score / 2**shift`, rounded up."""
    return ((score - 1) >> (shift & 63)) + 1  # the mask avoids a range check on `shift`


@inline_leaf
def _find_rank(lists: TopKTable, list_index: int, item: int) -> int:
    """Return the index of `item` among a list's candidates, or -1."""
    for rank in range(lists.states[list_index].candidate_count):
        if lists.items[list_index, rank] == item:
            return rank
    return -1


@inline_leaf
def _reorder_candidate(
    lists: TopKTable, order: IdOrder, list_index: int, rank: int, has_decreased: bool
) -> int:
    """Move the candidate at `rank` after its score has changed, and return EXACT or STALE.

    A candidate whose score is no longer positive is removed.
    """
    state = lists.states[list_index]
    items = lists.items[list_index]
    scores = lists.scores[list_index]
    item = items[rank]
    score = scores[rank]
    step = 1 if has_decreased else -1
    last_rank = state.candidate_count - 1 if has_decreased else 0
    new_rank = rank
    while new_rank != last_rank:
        next_rank = new_rank + step
        if ranks_higher(order, score, item, scores[next_rank], items[next_rank]) == has_decreased:
            break
        items[new_rank] = items[next_rank]
        scores[new_rank] = scores[next_rank]
        new_rank = next_rank
    items[new_rank] = item
    scores[new_rank] = score
    state.candidate_count -= score <= 0

    if min(rank, new_rank) >= lists.list_size:  # the visible candidates are unchanged
        return EXACT
    state.is_changed = True
    _update_bound_limit(lists, list_index)
    if has_decreased and _get_max_bound(lists.counters[list_index]) >= state.bound_limit:
        return STALE
    return EXACT


@inline_leaf
def _get_threshold(lists: TopKTable, list_index: int) -> int:
    """Return the minimum score with which an item might be visible."""
    is_full = lists.states[list_index].candidate_count >= lists.list_size
    return int(lists.scores[list_index, lists.list_size - 1]) if is_full else 1


@inline_leaf
def _update_bound_limit(lists: TopKTable, list_index: int) -> None:
    state = lists.states[list_index]
    units = _convert_to_units(_get_threshold(lists, list_index), state.shift)
    state.bound_limit = min(units, BOUND_MASK)


@inline_leaf
def _get_max_bound(counters: NDArray[np.uint16]) -> int:
    max_bound = np.uint16(0)  # the casts let the loop vectorize in 16-bit lanes
    for slot in range(len(counters)):
        max_bound = max(max_bound, np.uint16(counters[slot] & BOUND_MASK))
    return int(max_bound)
