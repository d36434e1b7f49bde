"""Ranking for many users at once, in chunks that run on a thread pool."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from sharding.domain.arrays import BoolArray, Float64Array, Int32Array, Int64Array
from sharding.domain.constants import END_OF_TIME, SCALE
from sharding.domain.cpu_count import get_cpu_count
from sharding.engine import queries
from sharding.engine.state import Engine
from sharding.kernels import sparse
from sharding.kernels.id_table import IdTable
from sharding.kernels.jit import kernel
from sharding.kernels.scoring import select_top_k
from sharding.kernels.sparse import Rows
from streamer.models.cache import BoundModel
from streamer.models.eligibility import mask_ineligible_items
from streamer.models.live import LiveModel

TARGET_SCORES_PER_CHUNK = 2**20
MIN_USERS_PER_CHUNK = 32
MAX_USERS_PER_CHUNK = 1024

# Maps a chunk of user codes, and those users' ratings, to their candidates' scores in points.
_ScoreFunction = Callable[[Int32Array, Rows], Rows]


class RankingFilters(NamedTuple):
    """Restrictions on lists, in addition to the eligibility rule that always applies."""

    max_length: int  # the maximum list length
    allowed: Int32Array | None = None  # the only item codes that may be listed
    denied: Rows | None = None  # a row of item codes to omit for each requested user


def rank_items_for_users(
    engine: Engine,
    model: BoundModel | LiveModel | None,
    users: Int32Array,
    at: int | None,
    filters: RankingFilters,
    progress: Callable[[float], object] = lambda fraction: None,
) -> Rows:
    """Compute the lists of many users. An empty list does not fall back to other items.

    Args:
        engine: An engine that has loaded the histories of `users`.
        model: The model, or None to score by each user's neighbours.
        users: User codes.
        at: Use only the ratings before this time, in milliseconds. None uses all ratings.
        filters: The list length, and the allowed and denied items.
        progress: Called with the completed fraction.

    Returns:
        A row for each user, with item codes and scores in descending order of score.
    """
    before = END_OF_TIME if at is None else at
    score_users = _create_score_function(engine, model, users, before)
    ratings = queries.get_ratings_as_of(engine, users, before).ratings
    denied = filters.denied or _create_empty_rows(len(users))
    ranker = _Ranker(engine, filters)
    item_count = len(engine.items)
    all_item_codes = np.arange(item_count, dtype=np.int32)
    chunk_size = TARGET_SCORES_PER_CHUNK // max(item_count, 1)
    has_dense_rows = model == LiveModel("sequence")
    min_chunk_size = 1 if has_dense_rows else MIN_USERS_PER_CHUNK
    chunk_size = min(max(chunk_size, min_chunk_size), MAX_USERS_PER_CHUNK)

    def rank_chunk(start: int) -> Rows:
        stop = start + chunk_size
        chunk_ratings = sparse.slice_rows(ratings, start, stop)
        chunk_denied = sparse.slice_rows(denied, start, stop)
        scores = score_users(users[start:stop], chunk_ratings)
        item_codes = model.item_codes if isinstance(model, BoundModel) else all_item_codes
        if scores.height < chunk_ratings.height:
            # All users share one row. Truncate it once, to the items that can reach any list.
            max_excluded_count = int(np.diff(chunk_ratings.starts + chunk_denied.starts).max())
            scores = ranker.rank_rows(scores, item_codes, filters.max_length + max_excluded_count)
            item_codes = all_item_codes
        return ranker.rank_rows(
            scores, item_codes, filters.max_length, rated=chunk_ratings, denied=chunk_denied
        )

    chunks = []
    executor = ThreadPoolExecutor(get_cpu_count())
    try:
        for chunk in executor.map(rank_chunk, range(0, len(users), chunk_size)):
            chunks.append(chunk)
            progress(len(chunks) * chunk_size / len(users))
    finally:
        executor.shutdown(cancel_futures=True)
    return sparse.stack_rows(chunks, len(engine.items))


def rank_similar_items(engine: Engine, model: BoundModel, filters: RankingFilters) -> Rows:
    """List the nearest items of every item in a model.

    Args:
        engine: The engine that `model` is bound to.
        model: A model with item similarities.
        filters: The list length and the allowed items. `denied` is ignored.

    Returns:
        A row for each of `model.codes`, with item codes and similarities in descending order.

    Raises:
        BadUsage: The model has no item similarities.
    """
    similarities = model.get_similarities()
    return _Ranker(engine, filters).rank_rows(similarities, model.item_codes, filters.max_length)


class _Ranker:
    """Selects the best eligible candidates from rows of scores. It is thread-safe."""

    def __init__(self, engine: Engine, filters: RankingFilters) -> None:
        self._id_table = engine.items.table
        self._is_blocked = engine.unavailable[: len(engine.items)].copy()
        if filters.allowed is not None:
            is_allowed = np.zeros_like(self._is_blocked)
            is_allowed[filters.allowed] = True
            self._is_blocked |= ~is_allowed

    def rank_rows(
        self,
        scores: Rows,
        item_codes: Int32Array,
        max_length: int,
        *,
        rated: Rows | None = None,
        denied: Rows | None = None,
    ) -> Rows:
        """Call `_rank_rows`. `rated` and `denied` default to an empty row per row of `scores`."""
        rated = rated or _create_empty_rows(scores.height)
        denied = denied or _create_empty_rows(rated.height)
        starts, items, list_scores = _rank_rows(
            self._id_table, scores, item_codes, self._is_blocked, rated, denied, max_length
        )
        return Rows(starts, items, list_scores, len(self._is_blocked))


def _create_empty_rows(height: int) -> Rows:
    no_entries = np.empty(0, np.int32)
    return Rows(np.zeros(height + 1, np.int64), columns=no_entries, values=no_entries, width=0)


def _create_score_function(
    engine: Engine, model: BoundModel | LiveModel | None, users: Int32Array, before: int
) -> _ScoreFunction:
    if isinstance(model, LiveModel):
        score_users = model.create_score_function(engine, before)
        return lambda chunk, ratings: score_users(chunk)
    if model:
        return lambda chunk, ratings: model.compute_scores(ratings)
    score_candidates = queries.create_candidate_scorer(engine, users, before)

    def score_by_neighbours(chunk: Int32Array, ratings: Rows) -> Rows:
        candidates = score_candidates(chunk)
        return candidates._replace(values=candidates.values / SCALE)

    return score_by_neighbours


@kernel
def _rank_rows(
    id_table: IdTable,
    candidates: Rows,
    item_codes: Int32Array,
    is_blocked: BoolArray,
    rated: Rows,
    denied: Rows,
    max_length: int,
) -> tuple[Int64Array, Int32Array, Float64Array]:
    """Select each user's best eligible candidates.

    Args:
        id_table: The item ids, which break ties.
        candidates: (users or 1, model's items) float64 scores. A single row applies to all users.
        item_codes: (model's items,) the engine's code of each column of `candidates`.
        is_blocked: (engine's items,) items that no list may contain.
        rated: (users, engine's items) each user's rated items.
        denied: (users, engine's items) further items to omit for each user.
        max_length: The maximum list length.

    Returns:
        The starts, item codes and scores of a CSR matrix with a row for each user, best first.
    """
    user_count = len(rated.starts) - 1
    is_shared_row = len(candidates.starts) == 2
    candidate_count = len(candidates.columns) * (user_count if is_shared_row else 1)
    capacity = min(user_count * max_length, candidate_count)
    starts = np.zeros(user_count + 1, np.int64)
    list_items = np.empty(capacity, np.int32)
    list_scores = np.empty(capacity)
    scratch = np.zeros(len(is_blocked), np.bool_)
    size = 0
    for user in range(user_count):
        row = 0 if is_shared_row else user
        columns = candidates.columns[candidates.starts[row] : candidates.starts[row + 1]]
        raw_scores = candidates.values[candidates.starts[row] : candidates.starts[row + 1]]
        rated_items = rated.columns[rated.starts[user] : rated.starts[user + 1]]
        denied_items = denied.columns[denied.starts[user] : denied.starts[user + 1]]
        excluded_items = np.concatenate((rated_items, denied_items))
        items, scores = mask_ineligible_items(
            columns, raw_scores, item_codes, is_blocked, excluded_items, scratch
        )
        for index in select_top_k(id_table, items, scores, max_length):
            list_items[size] = items[index]
            list_scores[size] = scores[index]
            size += 1
        starts[user + 1] = size
    return starts, list_items[:size], list_scores[:size]
