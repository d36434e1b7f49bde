"""The live models, `sequence` and `trending`, which read the current ratings and store nothing."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from sharding.domain.arrays import Float64Array, Int32Array
from sharding.domain.constants import END_OF_TIME
from sharding.domain.query import Answer, Entry, Query, Reason
from sharding.engine import fallback, queries
from sharding.engine.sequence import SequenceScorer, SequenceScores
from sharding.engine.state import Engine
from sharding.engine.trending import compute_trending_scores
from sharding.kernels.sparse import Rows
from streamer.models import inference
from streamer.models.defaults import LIVE_MODELS
from streamer.stores.base import Store


class LiveModel(NamedTuple):
    """One of `LIVE_MODELS`, where a `BoundModel` would stand for a trained model."""

    kind: str

    def create_score_function(self, engine: Engine, before: int) -> Callable[[Int32Array], Rows]:
        """Prepare to score many users.

        Args:
            engine: The source of the ratings. It must not change during the scoring.
            before: Count only the events before this time, in milliseconds, or END_OF_TIME.

        Returns:
            A thread-safe function from user codes to scores by item code: a row for each user, or
            one row for all of them.
        """
        if self.kind == "trending":
            shared_row = _build_dense_rows([compute_trending_scores(engine, before)])
            return lambda users: shared_row
        scorer = SequenceScorer(engine, before)
        return lambda users: _build_dense_rows(
            [scorer.score_user(user).points for user in users.tolist()]
        )

    def execute_query(self, engine: Engine, query: Query) -> Answer:
        """Compute one user's list.

        Args:
            engine: An engine that owns the user's shard, and can load every other user.
            query: The user, date, filters and page.

        Returns:
            The page. Its source is `trending` if no neighbour adds to any `sequence` score.
        """
        user = queries.find_user(engine, query.user)
        before = END_OF_TIME if query.at is None else query.at
        if self.kind == "sequence" and user != queries.UNKNOWN_USER:
            scorer = SequenceScorer(engine, before)
            scores = scorer.score_user(user)
            if scores.parts:  # otherwise the scores have only the trending part
                rank_page = partial(_rank_sequence_items, engine, scorer, scores)
                return queries.build_answer(engine, query, user, self.kind, rank_page)
        trending = fallback.score_trending_items(engine, before)
        rank_page = partial(fallback.rank_items, engine, trending)
        answer = queries.build_answer(engine, query, user, trending.source, rank_page)
        if query.explain:
            for entry in answer.items:
                entry.because = [Reason(points=entry.score)]
        return answer


def find_live_model(store: Store, name: str) -> LiveModel | None:
    """Return the live model `name`, or None if it is not one or a stored model has that name."""
    is_live = name in LIVE_MODELS and name not in store.read_model_revisions()
    return LiveModel(name) if is_live else None


def _build_dense_rows(score_rows: list[Float64Array]) -> Rows:
    width = len(score_rows[0])
    return Rows(
        starts=width * np.arange(len(score_rows) + 1),
        columns=np.tile(np.arange(width, dtype=np.int32), len(score_rows)),
        values=np.concatenate(score_rows),
        width=width,
    )


def _rank_sequence_items(
    engine: Engine,
    scorer: SequenceScorer,
    scores: SequenceScores,
    excluded_items: Int32Array,
    query: Query,
) -> list[Entry]:
    row = _build_dense_rows([scores.points])
    candidates = inference.filter_eligible_items(engine, row, row.columns, excluded_items)
    page = inference.select_page(engine, query, candidates)
    entries = inference.build_entries(engine, page)
    if query.explain:
        explanations = _explain_scores(engine, scorer, scores, page.items)
        for entry, reasons in zip(entries, explanations, strict=True):
            entry.because = reasons
    return entries


def _explain_scores(
    engine: Engine, scorer: SequenceScorer, scores: SequenceScores, items: Int32Array
) -> list[list[Reason]]:
    """Return each item's terms by descending points. The trending term names no item."""
    points_by_anchor = scorer.split_by_anchor(scores, items)
    anchor_ids = engine.items.get_ids(np.array(list(points_by_anchor), np.int32))
    term_points = np.column_stack([*points_by_anchor.values(), scores.trending_points[items]])
    explanations = []
    for item_points in term_points.tolist():
        reasons = [
            Reason(item=anchor_id, points=inference.round_score(points))
            for anchor_id, points in zip([*anchor_ids, None], item_points, strict=True)
        ]
        reasons.sort(key=lambda reason: -reason.points)
        explanations.append([reason for reason in reasons if reason.points])
    return explanations
