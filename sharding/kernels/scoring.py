"""Scores computed from scratch, and top-k selection.

    score(user, item) = sum over the user's neighbours of coefficient * rating

Users and items are codes, ratings and scores are thousandths, and times are milliseconds.
"""

from typing import Any

import numpy as np

from sharding.domain.arrays import BoolArray, Int32Array, Int64Array, NumericArray
from sharding.domain.constants import UNRATE
from sharding.kernels.id_table import IdOrder, IdTable, get_id_order, is_sorted_before
from sharding.kernels.jit import (
    KernelStruct,
    as_index,
    as_int64,
    get_row,
    grow_array,
    inline_leaf,
    kernel,
    leaf,
    prefetch,
)
from sharding.kernels.rating_table import ITEM, VALUE, RatingTable, get_rating

# The columns of an array of links: the neighbour or fan that a link points to, and its weight.
TARGET = 0
COEFFICIENT = 1

_ROW_PREFETCH_ELEMENTS = 48  # the first three cache lines of a user's ratings


class Scorer(KernelStruct):
    """The inputs and buffers for scoring. It is not thread-safe: create one per thread."""

    rating_table: RatingTable
    item_ids: IdTable
    min_rating: int  # lower ratings contribute 0; UNRATE is below every possible `min_rating`
    is_unavailable: BoolArray  # by item
    all_items: Int32Array  # 0, 1, 2, ...
    accumulator: Int64Array  # by item; all zero between calls


@kernel
def create_scorer(table: RatingTable, item_ids: IdTable, min_rating: int) -> Scorer:
    """Create a scorer, which needs a call to `resize_scorer` before use.

    Args:
        table: The ratings that `compute_score` reads.
        item_ids: The item vocabulary's table.
        min_rating: Lower ratings contribute 0. Pass MIN_RATING_VALUE for no minimum.
    """
    return Scorer(
        rating_table=table,
        item_ids=item_ids,
        min_rating=min_rating,
        is_unavailable=np.zeros(0, np.bool_),
        all_items=np.zeros(0, np.int32),
        accumulator=np.zeros(0, np.int64),
    )


@kernel
def resize_scorer(scorer: Scorer, item_count: int) -> BoolArray:
    """Ensure capacity for the item codes below `item_count`.

    Returns:
        Shape (item_capacity,): the scorer's mask of unavailable items, which the caller may
        modify. Valid until the next resize.
    """
    if item_count > len(scorer.accumulator):
        scorer.is_unavailable = grow_array(scorer.is_unavailable, item_count)
        scorer.accumulator = np.zeros(len(scorer.is_unavailable), np.int64)
        scorer.all_items = np.arange(len(scorer.is_unavailable), dtype=np.int32)
    return scorer.is_unavailable


@inline_leaf
def get_contribution(value: int, min_rating: int) -> int:
    """Return what a rating adds to a score per unit of coefficient."""
    return value if value >= min_rating else 0


@kernel
def is_exact_as_of(table: RatingTable, user: int, neighbours: Int32Array, before: int) -> bool:
    """Return whether `table` is sufficient to score `user` as of the time `before`.

    It is, unless the user or one of `neighbours` (links, of shape (neighbour_count, 2)) replaced
    or removed a rating at or after `before`. The earlier rating is then only in the store.
    """
    rewritten_at = table.users[user].rewritten_at
    for link in neighbours:
        rewritten_at = max(rewritten_at, table.users[link[TARGET]].rewritten_at)
    return bool(rewritten_at < before)


@kernel
def compute_score(scorer: Scorer, neighbours: Int32Array, item: int) -> int:
    """Return the current score of `item`, even if it is rated or unavailable.

    Args:
        scorer: Provides the ratings.
        neighbours: Shape (neighbour_count, 2): the user's links.
        item: The item code.
    """
    ratings = scorer.rating_table.ratings
    min_rating = scorer.min_rating
    for link in range(len(neighbours)):
        prefetch(get_row(ratings, neighbours[link, TARGET]), 0, _ROW_PREFETCH_ELEMENTS)
    score = 0
    for link in range(len(neighbours)):
        value = get_rating(get_row(ratings, neighbours[link, TARGET]), item)
        score += neighbours[link, COEFFICIENT] * get_contribution(value, min_rating)
    return score


@kernel
def score_candidates(
    scorer: Scorer, table: RatingTable, user: int, neighbours: Int32Array, before: int
) -> tuple[Int32Array, Int64Array]:
    """Score every item that a user's neighbours have rated.

    Args:
        scorer: Provides the buffers, `min_rating` and the unavailable items.
        table: The ratings, which must be exact as of `before`: see `is_exact_as_of`.
        user: The row in `table` of the user whose rated items score 0, or -1 for none.
        neighbours: Shape (neighbour_count, 2): links to rows of `table`.
        before: Ignore ratings dated at or after this time. END_OF_TIME ignores none.

    Returns:
        Items and their scores, both of shape (candidate_count,). Rated and unavailable items
        score 0. Other items, and repeats of an item, may also appear with the score 0. The items
        may be a view of `scorer.all_items`, so do not modify them.
    """
    accumulator = scorer.accumulator
    min_rating = scorer.min_rating
    item_count = scorer.item_ids.count
    users = table.users
    ratings = table.ratings
    times = table.times

    term_count = 0
    for link in range(len(neighbours)):
        neighbour = neighbours[link, TARGET]
        if users[neighbour].earliest_time < before:
            prefetch(get_row(ratings, neighbour), 0, _ROW_PREFETCH_ELEMENTS)
            term_count += len(get_row(ratings, neighbour))

    # Scanning all items is faster than recording the item of each term, unless terms are sparse.
    is_dense = 2 * term_count >= item_count
    items = scorer.all_items[:item_count] if is_dense else np.empty(term_count, np.int32)
    recorded_count = 0
    for link in range(len(neighbours)):
        neighbour = neighbours[link, TARGET]
        coefficient = as_int64(neighbours[link, COEFFICIENT])
        if users[neighbour].earliest_time >= before:
            continue
        row = get_row(ratings, neighbour)
        if users[neighbour].latest_time < before:
            _accumulate_row(accumulator, row, coefficient, min_rating)
        else:
            row_times = get_row(times, neighbour)
            _accumulate_row_before(accumulator, row, coefficient, min_rating, row_times, before)
        for index in range(0 if is_dense else len(row)):
            items[recorded_count] = row[index, ITEM]
            recorded_count += 1

    if user >= 0:
        user_row = ratings[user]
        user_times = times[user]
        is_row_before = users[user].latest_time < before
        for index in range(len(user_row)):
            if user_row[index, VALUE] != UNRATE and (is_row_before or user_times[index] < before):
                accumulator[user_row[index, ITEM]] = 0

    # Multiplying by availability avoids a branch. Each element is reset as it is read.
    scores = np.empty(len(items), np.int64)
    is_unavailable = scorer.is_unavailable
    if is_dense:
        for index in range(item_count):
            scores[index] = accumulator[index] * (not is_unavailable[index])
            accumulator[index] = 0
    else:
        for index in range(term_count):
            item = as_index(items[index])
            scores[index] = accumulator[item] * (not is_unavailable[item])
            accumulator[item] = 0
    return items, scores


@inline_leaf
def _accumulate_row(
    accumulator: Int64Array, row: Int32Array, coefficient: int, min_rating: int
) -> None:
    for index in range(len(row)):
        term = coefficient * get_contribution(row[index, VALUE], min_rating)
        accumulator[as_index(row[index, ITEM])] += term


@inline_leaf
def _accumulate_row_before(
    accumulator: Int64Array,
    row: Int32Array,
    coefficient: int,
    min_rating: int,
    times: Int64Array,
    before: int,
) -> None:
    for index in range(len(row)):
        # All ones or zero. The CPU could not predict a branch on the time.
        is_before_mask = -as_int64(times[index] < before)
        term = coefficient * get_contribution(row[index, VALUE], min_rating)
        accumulator[as_index(row[index, ITEM])] += term & is_before_mask


@inline_leaf
def ranks_higher(order: IdOrder, score: Any, item: int, other_score: Any, other_item: int) -> bool:
    """Return whether `item` precedes `other_item` in a list: by higher score, then by id."""
    return bool(
        score > other_score or (score == other_score and is_sorted_before(order, item, other_item))
    )


@kernel
def select_top_k(
    item_ids: IdTable, items: Int32Array, scores: NumericArray, count: int
) -> Int64Array:
    """Select the highest positive scores.

    Args:
        item_ids: The item vocabulary's table, to break ties by id.
        items: Shape (candidate_count,): item codes.
        scores: Shape (candidate_count,): integer or floating-point scores.
        count: The maximum number of results.

    Returns:
        At most `count` indexes into `items` and `scores`, best first.
    """
    heap = np.empty(min(count, len(items)), np.int64)
    return heap[: _select_with_heap(get_id_order(item_ids), items, scores, heap)]


@leaf
def _select_with_heap(
    order: IdOrder, items: Int32Array, scores: NumericArray, heap: Int64Array
) -> int:
    """Write the result of `select_top_k` to the start of `heap`, and return its length."""
    # Build a min-heap of the first positive scores: its root is the lowest-ranked candidate.
    size = 0
    scanned_count = 0
    while scanned_count < len(items) and size < len(heap):
        heap[size] = scanned_count
        size += scores[scanned_count] > 0
        scanned_count += 1
    for parent in range(size // 2 - 1, -1, -1):
        _sift_down(order, items, scores, heap, size, parent)

    root = as_int64(0)
    if size:
        min_score = scores[heap[root]]
        for index in range(scanned_count, len(items)):
            score = scores[as_index(index)]
            if score >= min_score and ranks_higher(
                order, score, items[index], min_score, items[heap[root]]
            ):
                heap[root] = index
                _sift_down(order, items, scores, heap, size, root)
                min_score = scores[heap[root]]

    for last in range(size - 1, 0, -1):  # heapsort
        heap[root], heap[last] = heap[last], heap[root]
        _sift_down(order, items, scores, heap, last, root)
    return size


@inline_leaf
def _sift_down(
    order: IdOrder, items: Int32Array, scores: NumericArray, heap: Int64Array, size: int, node: int
) -> None:
    """Restore the min-heap property of `heap[:size]` below `node`."""
    sifted = heap[node]
    while 2 * node + 1 < size:
        child = 2 * node + 1
        if child + 1 < size:  # select the lower-ranked child by addition, without a branch
            left = as_index(heap[child])
            right = as_index(heap[child + 1])
            child += ranks_higher(order, scores[left], items[left], scores[right], items[right])
        lowest = heap[child]
        if not ranks_higher(order, scores[sifted], items[sifted], scores[lowest], items[lowest]):
            break
        heap[node] = lowest
        node = child
    heap[node] = sifted
