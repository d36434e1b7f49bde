"""The scores of trending items, now or as of a past time."""

import numpy as np

from sharding.domain.arrays import Float64Array, Int64Array, iter_chunks
from sharding.domain.constants import END_OF_TIME
from sharding.engine import point_in_time
from sharding.engine.state import Engine
from sharding.kernels import latest_likes, rating_table
from sharding.kernels.rating_table import RatingTable

SCORE_DECIMALS = 9


def compute_trending_scores(engine: Engine, before: int = END_OF_TIME) -> Float64Array:
    """Score each item by its latest likes, as `latest_likes` defines, plus its share of all likes.

    The share is at most 1. It ranks the items that have no recent like, and undated ratings.

    Args:
        engine: The source of the ratings. It loads every user.
        before: Count only the events before this time, in milliseconds. That reads every rating.

    Returns:
        The score of each item code, which is 0 for an item without a like.
    """
    engine.load_all_users()
    if before == END_OF_TIME:
        likes = engine.get_latest_likes()
        like_counts = engine.count_item_likes()
    else:
        all_users = np.arange(len(engine.users), dtype=np.int32)
        table = point_in_time.build_snapshot_view(engine, all_users, before)
        likes = latest_likes.create_latest_likes(
            table, engine.min_like_value, before, engine.trending_window
        )
        like_counts = _count_likes(engine, table, before)
    scores = like_counts / max(like_counts.sum(), 1)
    latest_likes.add_trending_scores(likes, scores)
    return scores.round(SCORE_DECIMALS)


def _count_likes(engine: Engine, table: RatingTable, before: int) -> Int64Array:
    """Return each item's likes before `before` in `table`, whose rows are user codes."""
    counts = np.zeros(len(engine.items), np.int64)
    for users in iter_chunks(np.arange(len(engine.users), dtype=np.int32)):
        _, items, values, _ = rating_table.get_current_ratings(table, users, before)
        counts += np.bincount(items[values >= engine.min_like_value], minlength=len(counts))
    return counts
