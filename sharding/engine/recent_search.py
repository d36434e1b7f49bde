"""Neighbour searches with the `recent` similarity, now or as of a past time.

A `before` parameter is an exclusive upper bound on event times, in milliseconds.
"""

from typing import NamedTuple

import numpy as np

from sharding.domain.arrays import Int32Array
from sharding.domain.constants import END_OF_TIME, UNRATE
from sharding.domain.settings import get_coefficients
from sharding.engine import point_in_time
from sharding.engine.state import Engine
from sharding.kernels import history_codec, rater_index
from sharding.kernels.id_table import IdVocabulary
from sharding.kernels.rater_index import RaterIndex
from sharding.kernels.scoring import COEFFICIENT, TARGET
from sharding.kernels.sparse import Rows
from sharding.similarity.recent import MAX_RATERS, find_recent_neighbours, get_latest_ratings

MAX_PARTIAL_USERS = 4  # the latest raters of more users' items are a large part of all users


class IndexView(NamedTuple):
    """A rater index as of some time, and the rows that some users have in its table."""

    rater_index: RaterIndex
    rows: Int32Array


def find_neighbours(
    engine: Engine, users: Int32Array, groups: str, before: int = END_OF_TIME
) -> Rows:
    """Search for neighbours among the ratings that all users had just before a time.

    Args:
        engine: The source of the ratings. It loads those that the search needs.
        users: Loaded users.
        groups: Gives the maximum number of neighbours.
        before: END_OF_TIME for the current ratings.

    Returns:
        A row for each of `users`: the codes of loaded users, nearest first, and their
        similarities in billionths.
    """
    if before == END_OF_TIME and engine.has_all_users:
        view = IndexView(engine.get_rater_index(), users)
    elif len(users) > MAX_PARTIAL_USERS:
        view = build_full_view(engine, users, before)
    else:
        view = build_item_view(engine, users, _get_latest_items(engine, users, before), before)
    max_size = len(get_coefficients(groups))
    neighbours = find_recent_neighbours(
        view.rater_index, engine.items.table, view.rows, before, max_size
    )
    return Rows(*neighbours, width=len(engine.users))


def build_links(neighbours: Int32Array, coefficients: Int32Array) -> Int32Array:
    """Pair neighbours, nearest first, with the coefficient of each rank."""
    links = np.empty((len(neighbours), 2), np.int32)
    links[:, TARGET] = neighbours
    links[:, COEFFICIENT] = coefficients[: len(neighbours)]
    return links


def build_full_view(engine: Engine, users: Int32Array, before: int) -> IndexView:
    """Return an index of every item as of `before`, whose rows are user codes. Loads every user."""
    engine.load_all_users()
    if before == END_OF_TIME:
        return IndexView(engine.get_rater_index(), users)
    all_users = np.arange(len(engine.users), dtype=np.int32)
    table = point_in_time.build_snapshot_view(engine, all_users, before)
    index = rater_index.build_rater_index(
        table,
        engine.settings.has_rating_scale,
        engine.users.table,
        all_users,
        len(engine.items),
        before,
    )
    return IndexView(index, users)


def build_item_view(engine: Engine, users: Int32Array, items: Int32Array, before: int) -> IndexView:
    """Return an index that has the latest MAX_RATERS raters of `items` as of `before`.

    Args:
        engine: The source of the ratings. It loads those raters.
        users: Loaded users, whom the index's table must include.
        items: Distinct item codes.
        before: END_OF_TIME for the current ratings.
    """
    _load_latest_raters(engine, items, before)
    index = engine.get_rater_index()
    if before == END_OF_TIME:
        return IndexView(index, users)
    raters = [
        rater_index.find_past_raters(index, item, before, MAX_RATERS) for item in items.tolist()
    ]
    view_users = np.unique(np.concatenate([users, *raters]))
    table = point_in_time.build_snapshot_view(engine, view_users, before)
    index = rater_index.build_partial_index(
        table,
        engine.settings.has_rating_scale,
        engine.users.table,
        view_users,
        len(engine.items),
        before,
        items,
    )
    return IndexView(index, np.searchsorted(view_users, users).astype(np.int32))


def _get_latest_items(engine: Engine, users: Int32Array, before: int) -> Int32Array:
    """Return the distinct items that the searches for `users` start from."""
    table = point_in_time.build_snapshot_view(engine, users, before)
    items = [
        get_latest_ratings(table, engine.items.table, row, before).items
        for row in range(len(users))
    ]
    return np.unique(np.concatenate([np.empty(0, np.int32), *items]))


def _load_latest_raters(engine: Engine, items: Int32Array, before: int) -> None:
    """Load at least the latest MAX_RATERS raters of each item as of `before`."""
    if engine.has_all_users or not len(items):
        return
    candidates = engine.read_rater_candidates(items)
    if candidates is None:
        engine.load_all_users()
        return
    # After this, the stored events are complete for every user who is not loaded.
    engine.load_histories(engine.intern_users(candidates.unindexed_users))
    rater_ids = [
        rater_id
        for item_history in candidates.item_histories
        for rater_id in _select_unloaded_raters(engine, item_history, before)
    ]
    engine.load_histories(engine.intern_users(rater_ids))


def _select_unloaded_raters(engine: Engine, item_history: bytes, before: int) -> list[str]:
    """Return the latest MAX_RATERS of an item's raters as of `before` who are not loaded."""
    raters = IdVocabulary()
    events, _ = history_codec.decode_histories(np.zeros(1, np.int32), [item_history], raters)
    # An item's history has users in the item column.
    is_unloaded = engine.find_loaded_users(raters.ids) < 0
    events = events.take((events.time < before) & is_unloaded[events.item])
    events = events.take(np.argsort(events.time, kind="stable")[::-1])
    _, last_events = np.unique(events.item, return_index=True)
    events = events.take(last_events[events.value[last_events] != UNRATE])
    latest = rater_index.select_latest(raters.table, events.item, events.time, MAX_RATERS)
    return raters.get_ids(events.item[latest])
