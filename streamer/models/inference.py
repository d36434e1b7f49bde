"""Single queries against a stored model: one user's list, or one item's nearest items."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from sharding.domain.arrays import Float64Array, Int32Array
from sharding.domain.constants import END_OF_TIME
from sharding.domain.query import Answer, Entry, Query, Reason
from sharding.engine import fallback, pages, queries
from sharding.engine.fallback import NO_ITEMS, ItemScores
from sharding.engine.state import Engine
from sharding.kernels import sparse
from sharding.kernels.sparse import Rows
from streamer.errors import BadUsage
from streamer.formatting import format_timestamp
from streamer.models import cache
from streamer.models.cache import BoundModel
from streamer.models.eligibility import SCORE_DECIMALS, mask_ineligible_items
from streamer.models.protocol import Term
from streamer.results import Similar
from streamer.stores.base import Store


class ScoredItems(NamedTuple):
    """Candidates for one list."""

    items: Int32Array  # the engine's item codes
    scores: Float64Array


def execute_model_query(engine: Engine, store: Store, name: str, query: Query) -> Answer:
    """Apply a stored model to a user's ratings.

    Args:
        engine: An engine to which the user's shard is assigned.
        store: The store that contains the model.
        name: The model's name. An undated query for "popular" needs no stored model.
        query: The user, date, filters and page.

    Returns:
        The model's list. An undated query with no eligible candidate gets the fallback.

    Raises:
        BadUsage: The model is not trained, or was trained on events at or after `query.at`.
    """
    if name == "popular" and query.at is None and name not in store.read_model_revisions():
        return build_popular_answer(engine, query)
    return apply_model(engine, cache.load_stored_model(engine, store, name), name, query)


def apply_model(engine: Engine, model: BoundModel, name: str, query: Query) -> Answer:
    """Like `execute_model_query`, for a model that need not be stored."""
    if query.at is not None and query.at <= model.last_event_ms:
        raise BadUsage(
            f"the model {name} was trained on events up to "
            f"{format_timestamp(model.last_event_ms)}, so "
            f"it cannot serve an earlier date. Run `streamer train {model.kind} --at "
            f"{format_timestamp(query.at)} --as NAME` (Recommender.train with at and as_), then "
            "query the model NAME."
        )

    user = queries.find_user(engine, query.user)
    before = END_OF_TIME if query.at is None else query.at
    rated_items, values = queries.get_user_ratings(engine, user, before)
    ratings = Rows(np.array([0, len(rated_items)]), rated_items, values, len(engine.items))
    scores = model.compute_scores(ratings)

    def rank_page(excluded_items: Int32Array, query: Query) -> list[Entry]:
        candidates = filter_eligible_items(engine, scores, model.item_codes, excluded_items)
        page = select_page(engine, query, candidates)
        entries = build_entries(engine, page)
        if query.explain:
            explanations = _explain_scores(engine, model, ratings, page.items)
            for entry, reasons in zip(entries, explanations, strict=True):
                entry.because = reasons or [Reason(points=entry.score)]
        return entries

    answer = queries.build_answer(engine, query, user, name, rank_page)
    if answer.source in (name, "none"):
        answer.built = model.built_at
    return answer


def query_similar_items(
    engine: Engine,
    store: Store,
    query: Query,
    user_id: str | None = None,
    score_fallback: Callable[[Engine], ItemScores] = fallback.score_fallback_items,
) -> Similar:
    """List an item's nearest items according to a stored model.

    Args:
        engine: An engine with the current catalogue.
        store: The store that contains the model.
        query: The model, filters and page. Its `user` field contains the item's id.
        user_id: A user whose rated items are omitted.
        score_fallback: Scores the items that complete the list, if `query.fill` is set.

    Returns:
        The nearest items, of which there are none if the item is unknown to the model.

    Raises:
        BadUsage: The model is not trained, or has no item similarities.
    """
    name = query.model or "item"
    model = cache.load_stored_model(engine, store, name)
    similarities = model.get_similarities()
    rated_items = queries.read_excluded_items(engine, query, user_id) if user_id else NO_ITEMS
    item_index = model.get_item_index(engine.items.find_codes([query.user])[0])
    query = replace(query, exclude=(*query.exclude, query.user))

    def rank_page(query: Query) -> list[Entry]:
        if item_index < 0:
            return []
        scores = sparse.slice_rows(similarities, item_index, item_index + 1)
        candidates = filter_eligible_items(engine, scores, model.item_codes, rated_items)
        return build_entries(engine, select_page(engine, query, candidates))

    if query.fill:
        entries = fallback.complete_page(
            engine,
            query,
            name,
            rank_page,
            excluded_items=rated_items,
            score_fallback=score_fallback,
        ).entries
    else:
        entries = rank_page(query)
    return Similar(
        item=query.user, known=item_index >= 0, source=name, items=entries, built=model.built_at
    )


def build_popular_answer(engine: Engine, query: Query) -> Answer:
    """Answer an undated query with the most rated items."""
    user = queries.find_user(engine, query.user)
    scores = fallback.score_popular_items(engine)
    rank_page = partial(fallback.rank_items, engine, scores)
    return queries.build_answer(engine, query, user, scores.source, rank_page)


def filter_eligible_items(
    engine: Engine, model_scores: Rows, item_codes: Int32Array, excluded_items: Int32Array
) -> ScoredItems:
    """Return the candidates that a list may contain, with rounded scores.

    Args:
        engine: Gives the unavailable items.
        model_scores: A single row.
        item_codes: The engine's code of each column of `model_scores`.
        excluded_items: The codes of further items to omit, such as rated ones.
    """
    is_blocked = engine.unavailable
    scratch = np.zeros(len(is_blocked), np.bool_)
    items, scores = mask_ineligible_items(
        model_scores.columns,
        model_scores.values,
        item_codes,
        is_blocked,
        excluded_items,
        scratch,
    )
    is_eligible = scores > 0
    return ScoredItems(items[is_eligible], scores[is_eligible])


def select_page(engine: Engine, query: Query, candidates: ScoredItems) -> ScoredItems:
    """Apply the query's filters, and return its page of `candidates`, best first."""
    indexes = pages.select_page(engine, query, candidates.items, candidates.scores)
    return ScoredItems(candidates.items[indexes], candidates.scores[indexes])


def build_entries(engine: Engine, page: ScoredItems) -> list[Entry]:
    """Return an `Entry`, with id and title, for each item of `page`."""
    titles = engine.catalogue.titles
    return [
        Entry(item=item_id, score=round_score(score), title=titles.get(item_id))
        for item_id, score in zip(engine.items.get_ids(page.items), page.scores, strict=True)
    ]


def _explain_scores(
    engine: Engine, model: BoundModel, ratings: Rows, items: Int32Array
) -> list[list[Reason]]:
    """Return each item's terms, ordered by descending points and then by item id."""
    item_indexes = [model.get_item_index(code) for code in items.tolist()]
    explanations = []
    for terms in model.model.terms(model.project_ratings(ratings), item_indexes):
        sorted_terms = sorted(terms, key=lambda term: (-term.points, term.items))
        explanations.append([_build_reason(engine, model, term) for term in sorted_terms])
    return explanations


def _build_reason(engine: Engine, model: BoundModel, term: Term) -> Reason:
    item_ids = engine.items.get_ids(model.item_codes[list(term.items)])
    return Reason(
        item=" + ".join(item_ids) or None,
        rating=None if term.rating is None else round_score(term.rating),
        coefficient=None if term.coefficient is None else round_score(term.coefficient),
        points=round_score(term.points),
    )


def round_score(score: float) -> int | float:
    """Round to `SCORE_DECIMALS`. An integral result is an int, so it prints as 18, not 18.0."""
    rounded = round(float(score), SCORE_DECIMALS)
    return int(rounded) if rounded.is_integer() else rounded
