"""The list for unknown users, and the rule for when it replaces or completes another list."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from sharding.domain.arrays import BoolArray, Float64Array, Int32Array
from sharding.domain.constants import END_OF_TIME
from sharding.domain.query import POPULAR_LIST_LENGTH, Entry, FallbackList, Query
from sharding.engine import pages, trending
from sharding.engine.state import Engine
from sharding.kernels import scoring

NO_ITEMS = np.empty(0, np.int32)


class ItemScores(NamedTuple):
    """A ranking of all items that is the same for every user."""

    source: str
    points: Float64Array  # by item code; 0 for an item that is not ranked. Do not modify it


class Page(NamedTuple):
    """The entries of an answer, and the source of the first one, or "none"."""

    source: str
    entries: list[Entry]


def score_popular_items(engine: Engine) -> ItemScores:
    """Score each item by its number of likes. Loads every owned user."""
    return ItemScores("popular", engine.count_item_likes().astype(float))


def score_trending_items(engine: Engine, before: int = END_OF_TIME) -> ItemScores:
    """Return the result of `trending.compute_trending_scores`."""
    return ItemScores("trending", trending.compute_trending_scores(engine, before))


def score_fallback_items(engine: Engine) -> ItemScores:
    """Score the trending items with the `recent` similarity, and otherwise the popular ones."""
    score_items = score_trending_items if engine.settings.is_recent else score_popular_items
    return engine.get_derived_value("fallback", lambda: score_items(engine))


def convert_entries(engine: Engine, source: str, entries: Sequence[Entry]) -> ItemScores:
    """Convert a stored list to scores by item code."""
    items = engine.intern_items([entry.item for entry in entries])
    points = np.zeros(len(engine.items))
    points[items] = [entry.score for entry in entries]
    return ItemScores(source, points)


def rank_items(
    engine: Engine, scores: ItemScores, excluded_items: Int32Array, query: Query
) -> list[Entry]:
    """Return the query's page of the available items in `scores`, without `excluded_items`."""
    return _rank_eligible_items(
        engine,
        scores,
        _build_eligibility_mask(engine, query, excluded_items),
        query.offset,
        query.n,
    )


def encode_popular_list(engine: Engine) -> bytes:
    """Return the `FallbackList` for unknown users and empty lists, as JSON."""
    scores = score_fallback_items(engine)
    entries = rank_items(engine, scores, NO_ITEMS, Query(user="", n=POPULAR_LIST_LENGTH))
    return msgspec.json.encode(FallbackList(entries, scores.source))


def complete_page(
    engine: Engine,
    query: Query,
    source: str,
    rank_page: Callable[[Query], list[Entry]],
    *,
    excluded_items: Int32Array,
    score_fallback: Callable[[Engine], ItemScores] = score_fallback_items,
) -> Page:
    """Select a query's page from a list, followed by the fallback where the query calls for it.

    A current list that is empty after the filters is replaced by the fallback. If the query selects
    categories or candidates and none of them has a like, they are listed with the score 0. With
    `query.fill`, the three follow each other until the page is full.

    Args:
        engine: Gives the catalogue.
        query: A validated query.
        source: The name of the list.
        rank_page: Returns a query's page of the list, with the filters applied.
        excluded_items: The codes of the items that the fallback must omit, such as rated ones.
        score_fallback: Called only if the fallback is needed.
    """
    entries = rank_page(query)
    _label_entries(query, entries, source)
    if len(entries) == query.n or query.at is not None or (entries and not query.fill):
        return Page(source if entries else "none", entries)
    skipped_entries = rank_page(replace(query, offset=0, n=query.offset)) if query.offset else []
    if skipped_entries and not query.fill:
        return Page("none", [])

    scores = score_fallback(engine)
    is_eligible = _build_eligibility_mask(engine, query, excluded_items)
    if listed_ids := [entry.item for entry in skipped_entries + entries]:
        is_eligible[engine.items.find_codes(listed_ids)] = False
    offset = query.offset - len(skipped_entries)
    fallback_entries = _rank_eligible_items(
        engine, scores, is_eligible, offset, query.n - len(entries)
    )
    parts = [Page(source, entries), Page(scores.source, fallback_entries)]

    missing_count = query.n - len(entries) - len(fallback_entries)
    if missing_count and (query.fill or query.categories or query.candidates):
        scored_items = np.flatnonzero(scores.points)
        scored_count = int(is_eligible[scored_items].sum())
        if query.fill or not scored_count:
            is_eligible[scored_items] = False
            start = max(0, offset - scored_count)
            item_ids = _iter_eligible_ids(engine, query, is_eligible)
            titles = engine.catalogue.titles
            unscored_entries = [
                Entry(item_id, 0, titles.get(item_id))
                for item_id in islice(item_ids, start, start + missing_count)
            ]
            parts.append(Page("catalogue", unscored_entries))

    for part in parts:
        _label_entries(query, part.entries, part.source)
    first_source = next((part.source for part in parts if part.entries), "none")
    return Page(first_source, [entry for part in parts for entry in part.entries])


def _label_entries(query: Query, entries: list[Entry], source: str) -> None:
    if query.fill:
        for entry in entries:
            entry.source = source


def _build_eligibility_mask(engine: Engine, query: Query, excluded_items: Int32Array) -> BoolArray:
    is_eligible = pages.build_item_mask(engine, query)
    is_eligible[:-1] &= ~engine.unavailable[: len(engine.items)]
    is_eligible[excluded_items] = False
    return is_eligible


def _rank_eligible_items(
    engine: Engine, scores: ItemScores, is_eligible: BoolArray, offset: int, count: int
) -> list[Entry]:
    items = is_eligible[: len(scores.points)].nonzero()[0].astype(np.int32)
    points = scores.points.take(items)
    page_end = min(offset + count, len(items))
    page = scoring.select_top_k(engine.items.table, items, points, page_end)[offset:]
    titles = engine.catalogue.titles
    return [
        Entry(item_id, int(score) if score.is_integer() else score, titles.get(item_id))
        for item_id, score in zip(
            engine.items.get_ids(items.take(page)), points.take(page).tolist(), strict=True
        )
    ]


def _iter_eligible_ids(engine: Engine, query: Query, is_eligible: BoolArray) -> Iterable[str]:
    """Return the eligible candidates in their given order, or else the catalogue in id order."""
    if query.candidates is None:
        items = engine.items.get_sorted_codes()
        item_ids = engine.items.get_ids(items[is_eligible[items]])
        return filter(engine.catalogue.items.__contains__, item_ids)
    # An id that the engine has never seen has no category, no rating and no withdrawal.
    omitted_ids = set(query.exclude)
    codes = engine.items.find_codes(query.candidates).tolist()
    return (
        item_id
        for item_id, code in zip(query.candidates, codes, strict=True)
        if (is_eligible[code] if code >= 0 else not query.categories and item_id not in omitted_ids)
    )
