"""Reading recommendations from an engine: maintained top lists, and lists computed on demand.

A `before` parameter is an exclusive upper bound on event times, in milliseconds.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import msgspec
import numpy as np

from sharding.domain.arrays import Int32Array, Int64Array, NumericArray
from sharding.domain.constants import END_OF_TIME, from_thousandths
from sharding.domain.query import (
    Answer,
    Entry,
    Query,
    Reason,
    StoredList,
)
from sharding.engine import fallback, point_in_time, recent_search, sessions
from sharding.engine.neighbour_lists import get_coefficient_array
from sharding.engine.pages import build_entries, select_page
from sharding.engine.state import Engine
from sharding.kernels import fan_out, neighbour_graph, rating_table, scoring
from sharding.kernels.rating_table import RatingTable
from sharding.kernels.scoring import COEFFICIENT, TARGET
from sharding.kernels.sparse import Rows

UNKNOWN_USER = -1  # the code of a user id that is not interned

_encode_json = msgspec.json.Encoder().encode


class ItemValues(NamedTuple):
    """One user's ratings or scores."""

    items: Int32Array  # item codes
    values: NumericArray  # thousandths


class RatingRows(NamedTuple):
    """Some users' ratings, with a row for each user and a column for each item code."""

    ratings: Rows  # values in thousandths
    times: Int64Array  # of each entry, in milliseconds


def execute_query(engine: Engine, query: Query) -> Answer:
    """Answer a query from the neighbours of its user or session, or else from the fallback.

    Args:
        engine: An engine that owns the user's shard.
        query: A validated query. Its `model` is not used.

    Returns:
        The requested page and its source. The caller fills in `at`.
    """
    user = find_user(engine, query.user)
    if user != UNKNOWN_USER and query.is_plain and not query.fill:
        page_end = query.offset + query.n
        if page_end <= engine.settings.list_size:
            entries = build_entries(engine, *_get_top_list(engine, user))[query.offset : page_end]
            if entries:
                return Answer(query.user, at=None, known=True, source="neighbours", items=entries)
    rank_items = _rank_neighbour_items if query.session is None else _rank_session_items
    return build_answer(engine, query, user, "neighbours", partial(rank_items, engine, user))


def build_answer(
    engine: Engine,
    query: Query,
    user: int,
    source: str,
    rank_page: Callable[[Int32Array, Query], list[Entry]],
) -> Answer:
    """Answer a query from a list, followed by the fallback as `fallback.complete_page` decides.

    Args:
        engine: An engine that owns the user's shard.
        query: A validated query.
        user: The result of `find_user`.
        source: The name of the list.
        rank_page: Returns a query's page of the list, without the given item codes.
    """
    excluded_items = fallback.NO_ITEMS
    if not query.include_rated:
        excluded_items = get_user_ratings(engine, user, _get_time_bound(query)).items
    page = fallback.complete_page(
        engine, query, source, partial(rank_page, excluded_items), excluded_items=excluded_items
    )
    is_known = user != UNKNOWN_USER and engine.has_user(user)
    return Answer(query.user, at=None, known=is_known, source=page.source, items=page.entries)


def read_excluded_items(engine: Engine, query: Query, user_id: str) -> Int32Array:
    """Return the items that `build_answer` excludes, from the store. Loads no user."""
    if query.include_rated:
        return fallback.NO_ITEMS
    view = point_in_time.build_view_from_store(engine, [user_id])
    _, items, _, _ = rating_table.get_current_ratings(view, np.zeros(1, np.int32), END_OF_TIME)
    return items


def find_user(engine: Engine, user_id: str) -> int:
    """Look up a user, and make their top list exact.

    Returns:
        The user's code, or UNKNOWN_USER. A fully loaded engine does not intern an unknown id, so
        queries cannot grow it. Any other engine must intern the id to read it from the store.
    """
    if not user_id:  # an anonymous session
        return UNKNOWN_USER
    if engine.is_fully_loaded:
        users = engine.users.find_codes([user_id])
    else:
        users = engine.intern_users([user_id])
    user = int(users[0])
    if user != UNKNOWN_USER:
        engine.materialize_lists(users)
        engine.recompute_stale_lists()
    return user


def find_possible_fans(engine: Engine, user_id: str) -> list[str]:
    """Return distinct user ids that include all of the fans of `user_id`."""
    if not engine.is_fully_materialized:
        return list(set(engine.reader.read_fans([user_id])))
    user = int(engine.users.find_codes([user_id])[0])
    if user == UNKNOWN_USER:
        return []
    return engine.users.get_ids(neighbour_graph.get_fans(engine.graph, user))


def get_user_ratings(engine: Engine, user: int, before: int = END_OF_TIME) -> ItemValues:
    """Return the ratings that a loaded user had just before `before`. UNKNOWN_USER has none."""
    if user == UNKNOWN_USER:
        return ItemValues(fallback.NO_ITEMS, fallback.NO_ITEMS)
    ratings = get_ratings_as_of(engine, np.array([user], np.int32), before).ratings
    return ItemValues(ratings.columns, ratings.values)


def get_ratings_as_of(engine: Engine, users: Int32Array, before: int = END_OF_TIME) -> RatingRows:
    """Return the ratings that the loaded `users` had just before `before`."""
    if before < END_OF_TIME:
        table = point_in_time.build_snapshot_view(engine, users, before)
        rows = np.arange(len(users), dtype=np.int32)
    else:
        table = engine.rating_table
        rows = users
    starts, items, values, times = rating_table.get_current_ratings(table, rows, before)
    return RatingRows(Rows(starts, items, values, len(engine.items)), times)


def get_current_lists(engine: Engine, users: Int32Array) -> Rows:
    """Return the top list of each of `users`: item codes, best first, and scores in thousandths."""
    engine.materialize_lists(users)
    engine.recompute_stale_lists()
    starts, items, scores = fan_out.get_top_lists(engine.fan_out_state, users)
    return Rows(starts, items, scores, len(engine.items))


def create_candidate_scorer(
    engine: Engine, users: Int32Array, before: int
) -> Callable[[Int32Array], Rows]:
    """Prepare to score many users' candidates from scratch.

    Args:
        engine: The source of ratings and neighbours. It must not change during the scoring.
        users: Every user that will be scored.
        before: Only ratings from before this time count.

    Returns:
        A thread-safe function from a non-empty chunk of `users` to a row for each: unordered item
        codes and scores in thousandths. Rated items score 0. The caller filters unavailable items.
    """
    engine.materialize_lists(users)
    get_links = _prepare_links(engine, users, before)
    all_users = np.arange(len(engine.users), dtype=np.int32)
    view = point_in_time.build_snapshot_view(engine, all_users, before)

    def score_users(chunk: Int32Array) -> Rows:
        # A scorer has scratch space, so threads cannot share one.
        scorer = scoring.create_scorer(view, engine.items.table, engine.min_rating)
        scoring.resize_scorer(scorer, len(engine.items))
        item_rows = []
        score_rows = []
        for user in chunk.tolist():
            items, scores = scoring.score_candidates(scorer, view, user, get_links(user), before)
            item_rows.append(items)
            score_rows.append(scores)
        starts = np.cumsum([0, *map(len, item_rows)])
        return Rows(
            starts, np.concatenate(item_rows), np.concatenate(score_rows), len(engine.items)
        )

    return score_users


def encode_stored_lists(engine: Engine, users: Int32Array) -> list[bytes]:
    """Encode top lists for the store.

    Args:
        engine: An engine with no stale list.
        users: Materialized users.

    Returns:
        Each user's `StoredList` as JSON, or b"" for a user who does not exist. An empty list
        carries the user's rated items, which a reader excludes from the fallback.
    """
    starts, items, scores = fan_out.get_top_lists(engine.fan_out_state, users)
    entries = build_entries(engine, items, scores)
    documents = [
        _encode_json(StoredList(entries[start:end])) for start, end in pairwise(starts.tolist())
    ]

    empty_rows = np.flatnonzero(starts[1:] == starts[:-1])
    rating_starts, rated_items, _, _ = rating_table.get_current_ratings(
        engine.rating_table, users[empty_rows], END_OF_TIME
    )
    rated_ids = engine.items.get_ids(rated_items)
    rating_ranges = pairwise(rating_starts.tolist())
    for row, (start, end) in zip(empty_rows.tolist(), rating_ranges, strict=True):
        if end > start or engine.has_user(int(users[row])):
            documents[row] = _encode_json(StoredList([], rated=sorted(rated_ids[start:end])))
        else:
            documents[row] = b""
    return documents


def _prepare_links(engine: Engine, users: Int32Array, before: int) -> Callable[[int], Int32Array]:
    """Return a function from each of the materialized `users` to their links as of `before`."""
    if before == END_OF_TIME or not engine.settings.is_recent:
        return partial(neighbour_graph.get_neighbours, engine.graph)
    groups = engine.settings.groups
    neighbours = recent_search.find_neighbours(engine, users, groups, before)
    coefficients = get_coefficient_array(groups)
    ranges = dict(zip(users.tolist(), pairwise(neighbours.starts.tolist()), strict=True))

    def get_links(user: int) -> Int32Array:
        start, end = ranges[user]
        return recent_search.build_links(neighbours.columns[start:end], coefficients)

    return get_links


def _get_top_list(engine: Engine, user: int) -> ItemValues:
    _, items, scores = fan_out.get_top_lists(engine.fan_out_state, np.array([user], np.int32))
    return ItemValues(items, scores)


def _get_time_bound(query: Query) -> int:
    return END_OF_TIME if query.at is None else query.at


def _find_session_items(engine: Engine, query: Query) -> Int32Array:
    """Return the codes of the session's known items, oldest first."""
    item_ids = query.session or ()
    if not engine.is_fully_loaded:  # the store may have ratings of any of them
        return engine.intern_items(item_ids)
    items = engine.items.find_codes(item_ids)
    return items[items >= 0]


def _rank_session_items(
    engine: Engine, user: int, _rated_items: Int32Array, query: Query
) -> list[Entry]:
    links = sessions.find_session_links(engine, _find_session_items(engine, query), user)
    return _rank_linked_items(engine, user, links, query)


def _rank_neighbour_items(
    engine: Engine, user: int, _rated_items: Int32Array, query: Query
) -> list[Entry]:
    if user == UNKNOWN_USER:
        return []
    links = _prepare_links(engine, np.array([user], np.int32), _get_time_bound(query))(user)
    return _rank_linked_items(engine, user, links, query)


def _rank_linked_items(engine: Engine, user: int, edges: Int32Array, query: Query) -> list[Entry]:
    """Return the query's page of the formula over `edges`. Only a session may lack a `user`."""
    before = _get_time_bound(query)
    neighbours = edges[:, TARGET]
    table = engine.rating_table
    user_row = user
    if query.at is not None and not scoring.is_exact_as_of(table, user, edges, before):
        # The view has a row for each neighbour, in rank order, and then one for the user.
        view_users = np.append(neighbours, np.int32(user))
        table = point_in_time.build_snapshot_view(engine, view_users, before)
        user_row = len(edges)
        edges = edges.copy()
        edges[:, TARGET] = np.arange(len(edges))
    if query.include_rated:
        user_row = UNKNOWN_USER
    items, scores = scoring.score_candidates(engine.scorer, table, user_row, edges, before)
    page = select_page(engine, query, items, scores)
    page_items = items.take(page)
    entries = build_entries(engine, page_items, scores.take(page))
    if query.explain:
        neighbour_ids = engine.users.get_ids(neighbours)
        reasons = _explain_scores(engine, table, edges, neighbour_ids, page_items, before)
        for entry, item_reasons in zip(entries, reasons, strict=True):
            entry.because = item_reasons
    return entries


def _explain_scores(
    engine: Engine,
    table: RatingTable,
    edges: Int32Array,
    neighbour_ids: list[str],
    items: Int32Array,
    before: int,
) -> list[list[Reason]]:
    """Return, for each item, the neighbours' ratings that add up to its score, nearest first.

    `edges` has a row of (row in `table`, coefficient) for each of `neighbour_ids`.
    """
    neighbour_rows = edges[:, TARGET].copy()  # kernels are compiled for contiguous arrays
    starts, rated_items, values, _ = rating_table.get_current_ratings(table, neighbour_rows, before)
    ranks = np.repeat(np.arange(len(edges)), np.diff(starts))
    is_term = np.isin(rated_items, items) & (values >= engine.min_rating) & (values != 0)
    reasons: dict[int, list[Reason]] = {item: [] for item in items.tolist()}
    for rank, item, value in np.column_stack([ranks, rated_items, values])[is_term].tolist():
        coefficient = int(edges[rank, COEFFICIENT])
        reason = Reason(
            neighbour=neighbour_ids[rank],
            rating=from_thousandths(value),
            coefficient=coefficient,
            points=from_thousandths(value * coefficient),
        )
        reasons[item].append(reason)
    return list(reasons.values())
