"""The latest dated likes of a rating table, which rank the trending items.

A like adds `2^(-later likes / HALF_LIFE)` to its item's score, until WINDOW likes are later.
Decay by count adapts to any rate of traffic, and the scores depend only on the table's content.
"""

import numpy as np

from sharding.domain.arrays import Float64Array, Int32Array, Int64Array
from sharding.domain.constants import END_OF_TIME, UNDATED
from sharding.kernels.jit import KernelStruct, as_int64, get_row, grow_array, inline, kernel
from sharding.kernels.rating_table import (
    CHANGE_ITEM,
    CHANGE_NEW_VALUE,
    CHANGE_OLD_VALUE,
    CHANGE_USER,
    ITEM,
    VALUE,
    RatingTable,
    get_rating_time,
)

HALF_LIFE = 2000  # in likes
WINDOW = 4 * HALF_LIFE

_FIRST_TIME = UNDATED + 1
_USER_SHIFT = 32
_ITEM_MASK = 2**_USER_SHIFT - 1


class LatestLikes(KernelStruct):
    """Every like of `table` from `min_time` on. It is filled when the scores are first needed."""

    table: RatingTable
    min_like_value: int  # in thousandths
    before: int  # likes from this time on are ignored
    window: int
    min_time: int
    pairs: Int64Array  # user << _USER_SHIFT | item; this array and `times` have spare capacity
    times: Int64Array
    count: int
    sorted_count: int  # the length of the prefix that is in time order


@kernel
def create_latest_likes(
    table: RatingTable, min_like_value: int, before: int, window: int
) -> LatestLikes:
    """Create an empty buffer.

    Args:
        table: The ratings, which must be exact as of `before`.
        min_like_value: The lowest rating that is a like, in thousandths.
        before: An exclusive upper bound on times. Only with END_OF_TIME may `table` change.
        window: The number of later likes at which a like stops counting, normally WINDOW.
    """
    return LatestLikes(
        table=table,
        min_like_value=min_like_value,
        before=before,
        window=window,
        min_time=as_int64(END_OF_TIME),
        pairs=np.empty(0, np.int64),
        times=np.empty(0, np.int64),
        count=as_int64(0),
        sorted_count=as_int64(0),
    )


@kernel
def update_latest_likes(likes: LatestLikes, changes: Int32Array) -> None:
    """Apply `changes`, the result of the latest `apply_events` on the buffer's table."""
    for position in range(len(changes)):
        user = as_int64(changes[position, CHANGE_USER])
        item = as_int64(changes[position, CHANGE_ITEM])
        if changes[position, CHANGE_OLD_VALUE] >= likes.min_like_value:
            _remove_like(likes, user << _USER_SHIFT | item)
        if changes[position, CHANGE_NEW_VALUE] >= likes.min_like_value:
            time = get_rating_time(likes.table, user, item)
            if time >= likes.min_time:
                _append_like(likes, user << _USER_SHIFT | item, time)


@kernel
def add_trending_scores(likes: LatestLikes, scores: Float64Array) -> None:
    """Add each item's score to `scores`, which has the shape (item_count,)."""
    if likes.count < likes.window and likes.min_time > _FIRST_TIME:
        _refill_likes(likes)
    _sort_likes(likes)
    pairs = likes.pairs
    times = likes.times
    decay = 2.0 ** (-1 / HALF_LIFE)
    weight = 1.0  # of the next time
    tied_weight = weight  # likes with equal times have equal weights
    for later_count in range(likes.count):
        position = likes.count - 1 - later_count
        if later_count and times[position] != times[position + 1]:
            if later_count >= likes.window:
                break
            tied_weight = weight
        scores[pairs[position] & _ITEM_MASK] += tied_weight
        weight *= decay


@kernel
def _refill_likes(likes: LatestLikes) -> None:
    likes.count = 0
    likes.sorted_count = 0
    likes.min_time = _FIRST_TIME
    table = likes.table
    for user in range(len(table.ratings)):
        if table.users[user].latest_time >= likes.min_time:
            ratings = get_row(table.ratings, user)
            times = get_row(table.times, user)
            for position in range(len(ratings)):
                is_like = ratings[position, VALUE] >= likes.min_like_value
                if is_like and likes.min_time <= times[position] < likes.before:
                    pair = user << _USER_SHIFT | ratings[position, ITEM]
                    _append_like(likes, pair, times[position])


@kernel
def _append_like(likes: LatestLikes, pair: int, time: int) -> None:
    if likes.count == len(likes.pairs):
        likes.pairs = grow_array(likes.pairs, max(2 * likes.count, 2 * likes.window))
        likes.times = grow_array(likes.times, max(2 * likes.count, 2 * likes.window))
    likes.pairs[likes.count] = pair
    likes.times[likes.count] = time
    likes.count += 1
    if likes.count == len(likes.pairs):
        _drop_old_likes(likes)


@inline
def _drop_old_likes(likes: LatestLikes) -> None:
    """Keep the window, and half as much again so that removals rarely cause a refill."""
    _sort_likes(likes)
    likes.min_time = likes.times[likes.count - likes.window - likes.window // 2]
    old_count = 0
    while likes.times[old_count] < likes.min_time:
        old_count += 1
    _delete_range(likes, as_int64(0), old_count)


@inline
def _remove_like(likes: LatestLikes, pair: int) -> None:
    pairs = likes.pairs
    for position in range(likes.count - 1, -1, -1):
        if pairs[position] == pair:
            _delete_range(likes, position, as_int64(1))
            return


@kernel
def _delete_range(likes: LatestLikes, start: int, length: int) -> None:
    """Delete one like, or a range of the sorted prefix."""
    pairs = likes.pairs
    times = likes.times
    likes.count -= length
    if start < likes.sorted_count:
        likes.sorted_count -= length
    for position in range(start, likes.count):
        pairs[position] = pairs[position + length]
        times[position] = times[position + length]


@kernel
def _sort_likes(likes: LatestLikes) -> None:
    start = likes.sorted_count
    if start == likes.count:
        return
    min_time = likes.times[start : likes.count].min()
    while start and likes.times[start - 1] > min_time:
        start -= 1
    pairs = likes.pairs[start : likes.count].copy()
    times = likes.times[start : likes.count].copy()
    for rank, position in enumerate(np.argsort(times, kind="mergesort")):
        likes.pairs[start + rank] = pairs[position]
        likes.times[start + rank] = times[position]
    likes.sorted_count = likes.count
