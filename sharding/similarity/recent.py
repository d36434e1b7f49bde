"""The `recent` similarity: neighbours among the latest raters of a user's latest items.

    similarity(u, v) = sum over items j of  weight(u, j) x agreement(u, v, j)  /  ratings of v^0.4
    weight(u, j)     = 2^(-lag / LAG_HALF_LIFE) / (1 + latest raters of j)^0.25
    agreement        = max(0, (3 x rating(u, j) - rating(v, j)) x rating(v, j))

`lag` is the number of distinct times of u's later ratings, so the items of a basket weigh the same.
The agreement is 0 if v's rating has the other sign or is at least three times u's. That separates a
scale's lowest rating from its high ones without any knowledge of the scale. Totals and event
weights are not a scale, so for them the subtracted rating is omitted. The limits below bound the
cost of a search, whatever the number of users.
"""

from typing import NamedTuple

import numpy as np

from sharding.domain.arrays import BoolArray, Float64Array, Int32Array, Int64Array
from sharding.domain.constants import BILLION, UNDATED, UNRATE
from sharding.kernels.id_table import IdTable
from sharding.kernels.jit import as_index, as_int64, inline_leaf, kernel
from sharding.kernels.rater_index import RATER, RaterIndex, get_raters, select_latest
from sharding.kernels.rating_table import ITEM, VALUE, RatingTable, get_rating
from sharding.kernels.scoring import select_top_k

MAX_ITEMS = 50  # of the user's latest ratings
MAX_LAG = 7
MAX_RATERS = 500  # of each item's latest raters
LAG_HALF_LIFE = 1.5
RATER_COUNT_EXPONENT = 0.25
MAX_RATING_RATIO = 3.0

_BUCKET_SHIFT = 22  # divides the similarities into about 240 buckets


class LatestRatings(NamedTuple):
    """The ratings of one user that a search starts from, latest first."""

    items: Int32Array
    values: Int32Array  # thousandths
    lags: Int32Array


@kernel
def get_latest_ratings(
    table: RatingTable, item_ids: IdTable, row: int, before: int
) -> LatestRatings:
    """Select up to MAX_ITEMS of a user's ratings with a lag up to MAX_LAG, ties in id order.

    Args:
        table: The ratings, which must be exact as of `before`.
        item_ids: The item vocabulary's table.
        row: The user's row in `table`.
        before: Ignore ratings dated at or after this time. END_OF_TIME ignores none.
    """
    ratings = table.ratings[row]
    all_items = np.empty(len(ratings), np.int32)
    times = table.times[row].copy()
    for position in range(len(ratings)):
        all_items[position] = ratings[position, ITEM]
        if ratings[position, VALUE] == UNRATE or times[position] >= before:
            times[position] = UNDATED - 1
    positions = select_latest(item_ids, all_items, times, as_int64(MAX_ITEMS))

    items = np.empty(len(positions), np.int32)
    values = np.empty(len(positions), np.int32)
    lags = np.empty(len(positions), np.int32)
    lag = 0
    count = 0
    for position in positions:
        if count and times[position] != times[positions[count - 1]]:
            lag += 1
        if lag > MAX_LAG:
            break
        items[count] = all_items[position]
        values[count] = ratings[position, VALUE]
        lags[count] = lag
        count += 1
    return LatestRatings(items[:count], values[:count], lags[:count])


@kernel
def find_recent_neighbours(
    index: RaterIndex, item_ids: IdTable, rows: Int32Array, before: int, max_size: int
) -> tuple[Int64Array, Int32Array, Int32Array]:
    """Search for the nearest neighbours of some users.

    Args:
        index: An index as of `before`, which has the latest raters of those users' latest items.
        item_ids: The item vocabulary's table.
        rows: Shape (user_count,): the users' rows in the index's table.
        before: Ignore ratings dated at or after this time. END_OF_TIME ignores none.
        max_size: The maximum number of neighbours per user.

    Returns:
        A CSR matrix, as a plain tuple because a single `rate` call boxes it: the row starts, the
        neighbours' user codes, nearest first with ties in id order, and their similarities, in
        billionths of the nearest neighbour's.
    """
    starts = np.zeros(len(rows) + 1, np.int64)
    neighbours = np.empty(len(rows) * max_size, np.int32)
    similarities = np.empty(len(neighbours), np.int32)
    count = 0
    for position, row in enumerate(rows):
        items, values, lags = get_latest_ratings(index.table, item_ids, as_int64(row), before)
        codes, billionths = find_nearest_raters(index, as_int64(row), items, values, lags, max_size)
        for rank in range(len(codes)):
            neighbours[count] = codes[rank]
            similarities[count] = billionths[rank]
            count += 1
        starts[position + 1] = count
    return starts, neighbours[:count], similarities[:count]


@kernel
def find_nearest_raters(
    index: RaterIndex,
    row: int,
    items: Int32Array,
    values: Int32Array,
    lags: Int32Array,
    max_size: int,
) -> tuple[Int32Array, Int32Array]:
    """Search from the fields of one `LatestRatings`, omitting the user in `row` unless it is -1.

    Returns:
        The codes and the similarities of one row of `find_recent_neighbours`.
    """
    candidates, billionths = _score_candidates(index, row, LatestRatings(items, values, lags))
    candidates, billionths = _preselect_candidates(index, candidates, billionths, max_size)
    nearest = select_top_k(index.user_ids, candidates, billionths, max_size)
    codes = np.empty(len(nearest), np.int32)
    similarities = np.empty(len(nearest), np.int32)
    for rank, candidate in enumerate(nearest):
        codes[rank] = candidates[candidate]
        similarities[rank] = billionths[candidate]
    return codes, similarities


@kernel
def _score_candidates(
    index: RaterIndex, row: int, ratings: LatestRatings
) -> tuple[Int32Array, Int64Array]:
    """Return the rows of the users who agree with the user in `row`, and their similarities."""
    accumulator = index.accumulator
    candidates = np.empty(len(ratings.items) * MAX_RATERS + 1, np.int32)
    count = 0
    for position, item in enumerate(ratings.items):
        raters = get_raters(index, as_int64(item))[-MAX_RATERS:]
        weight = 2.0 ** (-ratings.lags[position] / LAG_HALF_LIFE)
        weight /= (1.0 + len(raters)) ** RATER_COUNT_EXPONENT
        value = ratings.values[position]
        count = _accumulate_raters(
            accumulator, raters, value, index.has_rating_scale, weight, candidates, count
        )

    if row >= 0:
        accumulator[row] = 0
    user_weights = index.user_weights
    similarities = np.empty(count)
    max_similarity = 0.0
    for position in range(count):
        candidate = as_index(candidates[position])
        similarities[position] = accumulator[candidate] * user_weights[candidate]
        max_similarity = max(max_similarity, similarities[position])
        accumulator[candidate] = 0
    scale = BILLION / max_similarity if max_similarity else 0.0
    billionths = np.empty(count, np.int64)
    for position in range(count):
        billionths[position] = np.rint(similarities[position] * scale)
    return candidates[:count], billionths


@kernel
def _preselect_candidates(
    index: RaterIndex, rows: Int32Array, billionths: Int64Array, min_count: int
) -> tuple[Int32Array, Int64Array]:
    """Return the user codes and similarities of at least the best `min_count` candidates.

    A histogram finds the cut-off several times faster than a heap of all candidates would.
    The arrays are overwritten.
    """
    histogram = np.zeros((BILLION >> _BUCKET_SHIFT) + 1, np.int32)
    for similarity in billionths:
        histogram[as_index(similarity >> _BUCKET_SHIFT)] += 1
    min_bucket = len(histogram)
    count = 0
    while min_bucket and count < min_count:
        min_bucket -= 1
        count += histogram[min_bucket]
    count = 0
    for position in range(len(rows)):  # branch-free: always write, and advance only to retain
        similarity = billionths[position]
        rows[as_index(count)] = rows[position]
        billionths[as_index(count)] = similarity
        count += similarity >> _BUCKET_SHIFT >= min_bucket
    user_codes = index.user_codes
    for position in range(count):
        rows[position] = user_codes[rows[position]]
    return rows[:count], billionths[:count]


@inline_leaf
def _accumulate_raters(
    accumulator: Float64Array,
    raters: Int32Array,
    value: int,
    has_rating_scale: bool,
    weight: float,
    candidates: Int32Array,
    count: int,
) -> int:
    """Add one item's terms, append the new candidates after `count`, and return the new count."""
    for entry in range(len(raters)):  # branch-free: always write, and advance only to retain
        rater = as_index(raters[entry, RATER])
        term = weight * _compute_agreement(value, raters[entry, VALUE], has_rating_scale)
        candidates[as_index(count)] = rater
        count += (accumulator[rater] == 0) & (term > 0)
        accumulator[rater] += term
    return count


@inline_leaf
def _compute_agreement(value: int, other_value: int, has_rating_scale: bool) -> float:
    return max(0.0, (MAX_RATING_RATIO * value - has_rating_scale * other_value) * other_value)


@kernel
def mark_agreeing_neighbours(
    table: RatingTable, has_rating_scale: bool, users: Int32Array, neighbours: Int32Array
) -> BoolArray:
    """Mark the neighbours who agree with their user on at least one item.

    Args:
        table: The current ratings.
        has_rating_scale: The property of `Settings`.
        users: Shape (user_count,): user codes.
        neighbours: Shape (user_count, max_size): user codes, padded with negative values.

    Returns:
        A mask with the shape of `neighbours`.
    """
    is_agreeing = np.zeros(neighbours.shape, np.bool_)
    for position, user in enumerate(users):
        ratings = table.ratings[user]
        for rank, neighbour in enumerate(neighbours[position]):
            if neighbour >= 0:
                is_agreeing[position, rank] = _has_agreement(
                    ratings, table.ratings[neighbour], has_rating_scale
                )
    return is_agreeing


@inline_leaf
def _has_agreement(ratings: Int32Array, other_ratings: Int32Array, has_rating_scale: bool) -> bool:
    for position in range(len(ratings)):
        value = ratings[position, VALUE]
        other_value = get_rating(other_ratings, ratings[position, ITEM])
        is_shared = value != UNRATE and other_value != UNRATE
        if is_shared and _compute_agreement(value, other_value, has_rating_scale):
            return True
    return False
