"""Nearest-neighbour searches over an engine's users."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from sharding.domain.arrays import BoolArray, Float64Array, Int32Array, NumericArray, iter_chunks
from sharding.domain.constants import END_OF_TIME, UNDATED
from sharding.domain.settings import Settings, get_coefficients
from sharding.engine import point_in_time, recent_search
from sharding.engine.neighbour_lists import (
    LIST_CHUNK_SIZE,
    NeighbourList,
    build_neighbour_lists,
    convert_to_billionths,
)
from sharding.engine.state import Engine
from sharding.kernels import rating_table, sparse
from sharding.kernels.rating_table import RatingTable
from sharding.similarity import Rows, find_nearest_among, find_nearest_rows
from sharding.similarity.recent import mark_agreeing_neighbours

_NO_USER = np.int32(-1)
_UNDATED_SIMILARITY = "cosine"  # replaces `recent` for users who have no dated event

NeighbourChunks = Iterator[tuple[Int32Array, list[NeighbourList]]]


def find_all_neighbours(
    engine: Engine, settings: Settings, progress: Callable[[float], None] = lambda fraction: None
) -> NeighbourChunks:
    """Compute every user's neighbour list.

    Args:
        engine: An engine that owns every shard.
        settings: Gives the similarity measure and the groups.
        progress: Called with the completed fraction of the search.

    Yields:
        A chunk of user codes in id order, and the list of each.
    """
    engine.load_all_users()
    users = engine.get_owned_users()
    if not settings.is_recent:
        yield from _find_all_pairs(engine, settings, users, np.ones(len(users), np.bool_), progress)
        return
    # No rating of such a user is recent, and a search from an arbitrary few would be a poor one.
    is_undated = (engine.get_latest_times(users) == UNDATED) & (engine.get_rating_counts(users) > 0)
    dated_users = users[~is_undated]
    lists: list[NeighbourList] = []
    for chunk in iter_chunks(dated_users):
        lists += find_recent_lists(engine, chunk, settings.groups)[0]
        progress(len(lists) / len(users))
    user_chunks = iter_chunks(dated_users, LIST_CHUNK_SIZE)
    yield from zip(user_chunks, iter_chunks(lists, LIST_CHUNK_SIZE), strict=True)
    if is_undated.any():
        yield from _find_all_pairs(engine, settings, users, is_undated, progress)


def find_recent_lists(
    engine: Engine, users: Int32Array, groups: str, before: int = END_OF_TIME
) -> tuple[list[NeighbourList], Int32Array]:
    """Return the result of `recent_search.find_neighbours` as lists, and as concatenated codes."""
    neighbours = recent_search.find_neighbours(engine, users, groups, before)
    event_counts = engine.get_event_counts(users)
    return build_neighbour_lists(engine.users, groups, event_counts, neighbours), neighbours.columns


def _find_all_pairs(
    engine: Engine,
    settings: Settings,
    users: Int32Array,
    is_query: BoolArray,
    progress: Callable[[float], None],
) -> NeighbourChunks:
    """Compare all of `users` with each other, and yield the lists of those in `is_query`."""
    max_size = len(get_coefficients(settings.groups))
    measure = _UNDATED_SIMILARITY if settings.is_recent else settings.similarity
    nearest_rows, similarities = find_nearest_rows(
        _get_rating_rows(engine, engine.rating_table, users), max_size, measure, progress=progress
    )
    user_by_row = np.append(users, _NO_USER)  # the padding row -1 selects _NO_USER
    for rows in iter_chunks(np.flatnonzero(is_query), LIST_CHUNK_SIZE):
        chunk = users[rows]
        neighbours = user_by_row[nearest_rows[rows]]
        counts: NumericArray = engine.get_rating_counts(chunk)
        if settings.is_recent:
            is_agreeing = mark_agreeing_neighbours(
                engine.rating_table, settings.has_rating_scale, chunk, neighbours
            )
            neighbours[~is_agreeing] = _NO_USER
            counts = engine.get_event_counts(chunk)
        yield chunk, _build_lists(engine, settings, counts, neighbours, similarities[rows])


def find_owned_neighbours(engine: Engine, users: Int32Array) -> list[NeighbourList]:
    """Return the nearest neighbours of each of the owned `users` among all the owned users."""
    engine.load_all_histories()
    return _find_neighbours_among(
        engine,
        engine.settings,
        query_ratings=_get_rating_rows(engine, engine.rating_table, users),
        query_users=users,
        candidates=engine.get_owned_users(),
    )


def find_shard_neighbours(
    engine: Engine, settings: Settings, user_ids: Sequence[str], shard: int
) -> list[NeighbourList]:
    """Search one assigned shard for the neighbours of another worker's users.

    Args:
        engine: A fully loaded engine.
        settings: The requesting worker's settings.
        user_ids: The users to search for. Their ratings are read from the store.
        shard: The assigned shard whose users are the candidates.

    Returns:
        The list of each user.
    """
    view = point_in_time.build_view_from_store(engine, user_ids)
    rows = np.arange(len(user_ids), dtype=np.int32)
    return _find_neighbours_among(
        engine,
        settings,
        query_ratings=_get_rating_rows(engine, view, rows),
        query_users=np.full_like(rows, _NO_USER),
        candidates=engine.select_shard_users(engine.get_owned_users(), shard),
    )


def _find_neighbours_among(
    engine: Engine,
    settings: Settings,
    *,
    query_ratings: Rows,
    query_users: Int32Array,
    candidates: Int32Array,
) -> list[NeighbourList]:
    """Return the nearest `candidates` for each query row, other than its own user."""
    max_size = len(get_coefficients(settings.groups))
    neighbours, similarities = find_nearest_among(
        query_ratings,
        engine.rating_rows,
        candidates,
        len(engine.items),
        max_size,
        settings.similarity,
        own_rows=query_users,
    )
    rating_counts = np.diff(query_ratings.starts)
    return _build_lists(engine, settings, rating_counts, neighbours, similarities)


def _get_rating_rows(engine: Engine, table: RatingTable, rows: Int32Array) -> Rows:
    starts, items, values, _ = rating_table.get_current_ratings(table, rows, END_OF_TIME)
    return Rows(starts, items, values, len(engine.items))


def _build_lists(
    engine: Engine,
    settings: Settings,
    counts_at_search: NumericArray,
    neighbours: Int32Array,
    similarities: Float64Array,
) -> list[NeighbourList]:
    """Build a list from each row of `neighbours`, whose rows are padded with _NO_USER."""
    is_neighbour = neighbours != _NO_USER
    rows = Rows(
        starts=sparse.compute_row_starts(is_neighbour.sum(axis=1)),
        columns=neighbours[is_neighbour],
        values=convert_to_billionths(similarities[is_neighbour]),
        width=len(engine.users),
    )
    return build_neighbour_lists(engine.users, settings.groups, counts_at_search, rows)
