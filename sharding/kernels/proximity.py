"""Scores of the items that other users liked shortly after, or before, some anchor items.

Each pair of an anchor and a like in one user's history adds to the liked item's score:

    user weight x anchor weight x proximity x rating / (1 + age of the like in hours)^AGE_EXPONENT

The proximity depends on the distance `d`: the number of distinct times in that history from
the anchor to the like. Equal times, as in a basket or an undated file, have no order.
"""

from typing import NamedTuple

import numpy as np

from sharding.domain.arrays import BoolArray, Float64Array, Int32Array, Int64Array
from sharding.domain.constants import HOUR_MS, UNDATED, UNRATE
from sharding.kernels.jit import as_index, kernel, leaf
from sharding.kernels.rater_index import RaterIndex
from sharding.kernels.rating_table import ITEM, VALUE, RatingTable, find_item_index

FORWARD_DECAY = 0.85  # a later like has the proximity FORWARD_DECAY^d
BACKWARD_DECAY = 0.7  # an earlier like has BACKWARD_WEIGHT x BACKWARD_DECAY^d
BACKWARD_WEIGHT = 0.8
SAME_TIME_PROXIMITY = 0.7
AGE_EXPONENT = 0.25


class WeightedCodes(NamedTuple):
    """Distinct users or items, each with a weight."""

    codes: Int32Array
    weights: Float64Array


@kernel
def get_indexed_table(index: RaterIndex) -> RatingTable:
    """Return the table of `index`, whose fields Python cannot read."""
    return index.table


@kernel
def find_latest_time(table: RatingTable, rows: Int32Array, before: int) -> int:
    """Return the time of the latest rating before `before` in `rows`, or UNDATED."""
    latest_time = UNDATED
    for row in rows:
        ratings = table.ratings[row]
        times = table.times[row]
        for position in range(len(times)):
            if latest_time < times[position] < before and ratings[position, VALUE] != UNRATE:
                latest_time = times[position]
    return latest_time


@kernel
def count_marked_items(
    table: RatingTable, rows: Int32Array, is_marked: BoolArray, before: int
) -> Int64Array:
    """Count each row's ratings before `before` of the items that `is_marked` marks by code."""
    counts = np.zeros(len(rows), np.int64)
    for rank, row in enumerate(rows):
        ratings = table.ratings[row]
        times = table.times[row]
        for position in range(len(times)):
            is_current = (times[position] < before) & (ratings[position, VALUE] != UNRATE)
            counts[rank] += is_current & is_marked[as_index(ratings[position, ITEM])]
    return counts


@kernel
def add_proximity_scores(
    table: RatingTable,
    users: WeightedCodes,
    anchors: WeightedCodes,
    before: int,
    reference_time: int,
    min_like_value: int,
    scores: Float64Array,
) -> None:
    """Add the terms of the module's formula to `scores`.

    Args:
        table: The ratings, which must be exact as of `before`.
        users: The rows of `table` to read.
        anchors: Item codes. An anchor counts whatever its rating in the row is.
        before: Ignore ratings dated at or after this time. END_OF_TIME ignores none.
        reference_time: The time at which ages are measured. A later like has the age 0.
        min_like_value: The lowest rating that adds to a score, in thousandths.
        scores: Shape (item_count,).
    """
    for rank, row in enumerate(users.codes):
        ratings = table.ratings[row]
        times = table.times[row]
        time_indexes, distinct_times = _index_distinct_times(ratings, times, before)
        anchor_weights = np.zeros(len(distinct_times))
        for anchor, item in enumerate(anchors.codes):
            position = find_item_index(ratings, item)
            has_entry = position < len(ratings) and ratings[position, ITEM] == item
            if has_entry and time_indexes[position] >= 0:
                anchor_weights[time_indexes[position]] += anchors.weights[anchor]

        weights = np.empty(len(distinct_times))
        _spread_weights(anchor_weights, weights)
        for time_index, time in enumerate(distinct_times):
            age_hours = max(0, reference_time - time) / HOUR_MS
            weights[time_index] *= users.weights[rank] / (1 + age_hours) ** AGE_EXPONENT
        for position, time_index in enumerate(time_indexes):
            value = ratings[position, VALUE]
            if time_index >= 0 and value >= min_like_value:
                scores[as_index(ratings[position, ITEM])] += weights[time_index] * value


@kernel
def _index_distinct_times(
    ratings: Int32Array, times: Int64Array, before: int
) -> tuple[Int64Array, Int64Array]:
    """Find the distinct times of one user's ratings before `before`, in ascending order.

    Returns:
        The index of each entry's time, or -1 if the entry does not count, and the times.
    """
    time_indexes = np.empty(len(times), np.int64)
    distinct_times = np.empty(len(times), np.int64)
    count = 0
    for position in np.argsort(times, kind="mergesort"):
        time_indexes[position] = -1
        if times[position] < before and ratings[position, VALUE] != UNRATE:
            if not count or times[position] != distinct_times[count - 1]:
                distinct_times[count] = times[position]
                count += 1
            time_indexes[position] = count - 1
    return time_indexes, distinct_times[:count]


@leaf
def _spread_weights(anchor_weights: Float64Array, weights: Float64Array) -> None:
    """Set `weights` to the sum of anchor weight x proximity. Both are by distinct time."""
    forward_sum = 0.0
    for index in range(len(weights)):
        weights[index] = forward_sum + SAME_TIME_PROXIMITY * anchor_weights[index]
        forward_sum = (forward_sum + anchor_weights[index]) * FORWARD_DECAY
    backward_sum = 0.0
    for index in range(len(weights) - 1, -1, -1):
        weights[index] += BACKWARD_WEIGHT * backward_sum
        backward_sum = (backward_sum + anchor_weights[index]) * BACKWARD_DECAY
