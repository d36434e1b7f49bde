"""The sequence model: the items that other users liked next to a user's latest items.

A score is the sum of up to three parts, each scaled to a given total:

1. The proximity scores of the user's `recent` neighbours, with the user's latest likes as anchors.
2. If neighbours are scarce, the proximity scores with the best items of part 1 as anchors.
3. The trending scores, whose total grows with the time since the user's latest rating.

Nothing is trained. A current list reads a bounded number of histories, and a dated one reads all.
"""

from collections import defaultdict
from threading import Lock
from typing import NamedTuple

import numpy as np

from sharding.domain.arrays import BoolArray, Float64Array, Int32Array
from sharding.domain.constants import HOUR_MS, UNDATED
from sharding.engine import recent_search
from sharding.engine.state import Engine
from sharding.engine.trending import SCORE_DECIMALS, compute_trending_scores
from sharding.kernels import proximity, rating_table
from sharding.kernels.proximity import WeightedCodes
from sharding.kernels.rater_index import RATER, get_raters
from sharding.kernels.rating_table import VALUE
from sharding.kernels.scoring import select_top_k
from sharding.similarity.recent import find_recent_neighbours, get_latest_ratings

NEIGHBOUR_COUNT = 100
OVERLAP_EXPONENT = 0.7  # a neighbour's weight is similarity x shared items^OVERLAP_EXPONENT
ANCHOR_HALF_LIFE = 2.0  # in lags: distinct times of the user's later ratings
NEIGHBOUR_POINTS = 100.0  # the total of part 1

MIN_TOTAL_SCORE = 1e-100  # a part with a lower total is dropped, since its scale could overflow

EXPANSION_ITEM_COUNT = 5  # the anchors of part 2
EXPANSION_RATER_COUNT = 20  # the latest raters that are read for each of them
EXPANSION_WEIGHT = 1.0  # the total of part 2, relative to that of its anchors in part 1
EXPANSION_PRIOR_COUNT = 2  # added to an anchor's raters, so that a single one weighs less

MIN_TRENDING_POINTS = 1.0  # the total of part 3 for a user who has just rated
IDLE_TRENDING_POINTS = 400.0  # added for an idle user; half of it after IDLE_HALF_SATURATION_MS
IDLE_HALF_SATURATION_MS = HOUR_MS


class ProximityPart(NamedTuple):
    """Part 1 or 2 of a user's scores."""

    users: WeightedCodes
    anchors: WeightedCodes
    reference_time: int
    scale: float  # the factor from proximity scores to points
    points: Float64Array  # by item code


class SequenceScores(NamedTuple):
    """One user's scores and their parts. Rated items have positive trending points."""

    points: Float64Array  # by item code: the sum of the parts, not rounded
    parts: list[ProximityPart]  # only those that score an item
    trending_points: Float64Array  # by item code


class SequenceScorer:
    """Scores users as of one time. Threads may share it, while the engine does not change.

    Args:
        engine: The source of the ratings. It loads every user.
        before: Count only the events before this time, in milliseconds, or END_OF_TIME.
    """

    def __init__(self, engine: Engine, before: int) -> None:
        view = recent_search.build_full_view(engine, np.empty(0, np.int32), before)
        self._index = view.rater_index
        self._index_lock = Lock()
        self._table = proximity.get_indexed_table(self._index)
        self._item_ids = engine.items.table
        self._min_like_value = engine.min_like_value
        self._before = before
        trending_scores = compute_trending_scores(engine, before)
        self._trending_shares = trending_scores / (trending_scores.sum() or 1)

    def score_user(self, user: int) -> SequenceScores:
        """Score every item for a user code. The caller excludes rated and unavailable items."""
        rows = np.array([user], np.int32)
        _, rated_items, _, _ = rating_table.get_current_ratings(self._table, rows, self._before)
        is_rated = np.zeros(len(self._trending_shares), np.bool_)
        is_rated[rated_items] = True
        neighbours = self._find_neighbours(rows, is_rated)
        user_time = proximity.find_latest_time(self._table, rows, self._before)
        # The clock is not used, so that the scores depend only on the ratings.
        neighbour_time = proximity.find_latest_time(self._table, neighbours.codes, self._before)
        reference_time = max(user_time, neighbour_time)

        anchors = self._select_anchors(user)
        part = self._build_part(neighbours, anchors, reference_time, is_rated, NEIGHBOUR_POINTS)
        parts = [part]
        if part.scale and len(neighbours.codes) < NEIGHBOUR_COUNT:
            parts.append(self._expand_part(part, is_rated))
        parts = [part for part in parts if part.scale]

        idle_ms = 0 if user_time == UNDATED else reference_time - user_time
        idle_fraction = idle_ms / (idle_ms + IDLE_HALF_SATURATION_MS)
        trending_total = MIN_TRENDING_POINTS + IDLE_TRENDING_POINTS * idle_fraction
        trending_points = trending_total * self._trending_shares
        points = sum((part.points for part in parts), trending_points)
        return SequenceScores(points, parts=parts, trending_points=trending_points)

    def split_by_anchor(self, scores: SequenceScores, items: Int32Array) -> dict[int, Float64Array]:
        """Return, by the item code of each anchor, the points that it adds to each of `items`."""
        points_by_anchor = defaultdict[int, Float64Array](lambda: np.zeros(len(items)))
        for part in scores.parts:
            codes, weights = part.anchors
            for index, code in enumerate(codes.tolist()):
                anchor = WeightedCodes(codes[index : index + 1], weights[index : index + 1])
                anchor_scores = self._compute_proximity(part.users, anchor, part.reference_time)
                points_by_anchor[code] += part.scale * anchor_scores[items]
        return points_by_anchor

    def _find_neighbours(self, rows: Int32Array, is_rated: BoolArray) -> WeightedCodes:
        with self._index_lock:
            _, neighbours, similarities = find_recent_neighbours(
                self._index, self._item_ids, rows, self._before, NEIGHBOUR_COUNT
            )
        overlaps = proximity.count_marked_items(self._table, neighbours, is_rated, self._before)
        return WeightedCodes(neighbours, similarities * overlaps**OVERLAP_EXPONENT)

    def _select_anchors(self, user: int) -> WeightedCodes:
        items, values, lags = get_latest_ratings(self._table, self._item_ids, user, self._before)
        weights = values * 2.0 ** (-lags / ANCHOR_HALF_LIFE)
        is_like = values >= self._min_like_value
        return WeightedCodes(items[is_like], weights[is_like])

    def _expand_part(self, part: ProximityPart, is_rated: BoolArray) -> ProximityPart:
        """Build part 2 from part 1."""
        candidates = np.flatnonzero(part.points).astype(np.int32)
        points = part.points[candidates].round(SCORE_DECIMALS)
        best = select_top_k(self._item_ids, candidates, points, EXPANSION_ITEM_COUNT)
        items = candidates[best]
        raters = [self._find_latest_likers(item) for item in items.tolist()]
        weights = points[best] / (EXPANSION_PRIOR_COUNT + np.array(list(map(len, raters))))
        codes = np.array(list(dict.fromkeys(code for row in raters for code in row)), np.int32)
        return self._build_part(
            users=WeightedCodes(codes, np.ones(len(codes))),
            anchors=WeightedCodes(items, weights),
            reference_time=part.reference_time,
            is_rated=is_rated,
            total_points=EXPANSION_WEIGHT * points[best].sum(),
        )

    def _find_latest_likers(self, item: int) -> list[int]:
        with self._index_lock:
            entries = get_raters(self._index, item)[-EXPANSION_RATER_COUNT:]
        likers: list[int] = entries[entries[:, VALUE] >= self._min_like_value, RATER].tolist()
        return likers

    def _build_part(
        self,
        users: WeightedCodes,
        anchors: WeightedCodes,
        reference_time: int,
        is_rated: BoolArray,
        total_points: float,
    ) -> ProximityPart:
        scores = self._compute_proximity(users, anchors, reference_time)
        scores[is_rated] = 0
        total = scores.sum()
        scale = total_points / total if total > MIN_TOTAL_SCORE else 0.0
        return ProximityPart(users, anchors, reference_time, scale=scale, points=scale * scores)

    def _compute_proximity(
        self, users: WeightedCodes, anchors: WeightedCodes, reference_time: int
    ) -> Float64Array:
        scores = np.zeros(len(self._trending_shares))
        proximity.add_proximity_scores(
            self._table, users, anchors, self._before, reference_time, self._min_like_value, scores
        )
        return scores
