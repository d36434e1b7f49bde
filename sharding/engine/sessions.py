"""The neighbours of a session: items that are given in a query, and are not stored."""

import numpy as np

from sharding.domain.arrays import Int32Array
from sharding.domain.constants import END_OF_TIME, MAX_RATING, SCALE
from sharding.engine import recent_search
from sharding.engine.neighbour_lists import get_coefficient_array
from sharding.engine.state import Engine
from sharding.similarity.recent import MAX_LAG, find_nearest_raters

# A session has no ratings. The highest one agrees with every like, in proportion to its value.
_VALUES = np.full(MAX_LAG + 1, MAX_RATING * SCALE, np.int32)
_LAGS = np.arange(MAX_LAG + 1, dtype=np.int32)


def find_session_links(engine: Engine, items: Int32Array, user: int) -> Int32Array:
    """Search with the `recent` similarity, as for a user who has rated `items` one at a time.

    With fixed lists, a worker searches only the users whom it owns or replicates.

    Args:
        engine: The source of the ratings.
        items: Distinct item codes, oldest first.
        user: A user who must not be a neighbour, or -1.

    Returns:
        Shape (neighbour_count, 2): links, nearest first.
    """
    latest_items = items[: -MAX_LAG - 2 : -1].copy()
    if engine.settings.is_recent:
        index = recent_search.build_item_view(
            engine, items[:0], latest_items, END_OF_TIME
        ).rater_index
    else:
        engine.load_all_histories()
        index = engine.get_rater_index()
    count = len(latest_items)
    coefficients = get_coefficient_array(engine.settings.groups)
    neighbours, _ = find_nearest_raters(
        index, user, latest_items, _VALUES[:count], _LAGS[:count], len(coefficients)
    )
    return recent_search.build_links(neighbours, coefficients)
