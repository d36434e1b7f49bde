"""The tables of `export top5`, `export neighbours` and `export ratings`, as named columns."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sharding.domain.arrays import Int32Array, Int64Array, iter_chunks
from sharding.domain.constants import BILLION, SCALE
from sharding.domain.partitioning import get_id_sort_key
from sharding.engine import neighbour_lists, neighbour_search, queries
from sharding.engine.neighbour_lists import NO_SIMILARITY
from sharding.engine.state import Engine
from streamer.backends.stored_lists import decode_stored_list
from streamer.files import DictionaryText, ThousandthsColumn, TimestampColumn
from streamer.models import batch_inference

Table = dict[str, Any]  # columns of equal length, by name


def build_top_lists_table(engine: Engine, at: int | None) -> Table:
    """Build the table of every user's neighbour-based list, with exact scores.

    Args:
        engine: An engine that is assigned every shard.
        at: Count only the events before this time, in milliseconds. None counts all events.

    Returns:
        The columns `user`, `rank`, `item` and `score`, in user id order.
    """
    engine.materialize_all_lists()
    users = engine.get_owned_users()
    if at is None:
        lists = queries.get_current_lists(engine, users)
        scores = lists.values
    else:
        filters = batch_inference.RankingFilters(engine.settings.list_size)
        lists = batch_inference.rank_items_for_users(engine, None, users, at, filters)
        # Batch ranking returns float64 points. The conversion back is exact: a score is at most
        # 10**15 thousandths, where the four roundings on the way add up to less than 0.45.
        scores = np.rint(lists.values * SCALE).astype(np.int64)
    return {
        **build_rank_columns(engine.users.ids, users, np.diff(lists.starts)),
        "item": DictionaryText(engine.items.ids, lists.columns),
        "score": ThousandthsColumn(scores),
    }


def build_stored_lists_table(documents: Mapping[str, bytes]) -> Table:
    """Build the table of the lists that clients currently read, without recomputing them.

    Args:
        documents: Each user's encoded `StoredList`, by user id.

    Returns:
        The columns `user`, `rank`, `item` and `score`, in user id order.
    """
    user_ids = sorted(documents, key=get_id_sort_key)
    lists = [decode_stored_list(documents[user]).items for user in user_ids]
    list_lengths = np.array([len(entries) for entries in lists], np.int64)
    all_entries = [entry for entries in lists for entry in entries]
    scores = np.array([round(entry.score * SCALE) for entry in all_entries], np.int64)
    return {
        **build_rank_columns(user_ids, np.arange(len(user_ids), dtype=np.int32), list_lengths),
        "item": [entry.item for entry in all_entries],
        "score": ThousandthsColumn(scores),
    }


def build_neighbours_table(engine: Engine, at: int | None) -> Table:
    """Build the columns `user`, `rank`, `neighbour`, `similarity` and `coefficient`.

    Args:
        engine: An engine that is assigned every shard.
        at: Show the neighbours that a query for this time uses, in milliseconds. Fixed lists are
            the same for every time.
    """
    user_ids = [
        user for shard in engine.assigned_shards for user in engine.reader.read_user_ids(shard)
    ]
    user_ids.sort(key=get_id_sort_key)
    users = engine.intern_users(user_ids)
    if at is not None and engine.settings.is_recent:
        engine.load_all_users()
        lists, _ = neighbour_search.find_recent_lists(engine, users, engine.settings.groups, at)
    else:
        lists = [
            neighbour_lists.decode_neighbour_list(encoded_list)
            for chunk in iter_chunks(user_ids)
            for encoded_list in engine.reader.read_neighbour_lists(chunk)
        ]
    encoded_ids = b"".join([neighbour_list.ids for neighbour_list in lists])
    encoded_similarities = b"".join([neighbour_list.similarities for neighbour_list in lists])
    neighbours = engine.intern_user_lines(encoded_ids)
    billionths = np.frombuffer(encoded_similarities, "<i4")
    list_lengths = np.array([neighbour_list.size for neighbour_list in lists], np.int64)
    return {
        **build_rank_columns(engine.users.ids, users, list_lengths),
        "neighbour": DictionaryText(engine.users.ids, neighbours),
        "similarity": np.where(billionths == NO_SIMILARITY, np.nan, billionths / BILLION),
        "coefficient": neighbour_lists.concatenate_coefficients(lists),
    }


def build_ratings_table(engine: Engine, user_ids: Sequence[str] | None) -> Table:
    """Build the columns `user`, `item`, `rating` and `time`, ordered by user id, then item id.

    Args:
        engine: An engine that is assigned every shard.
        user_ids: Read only these users. None reads all of them.
    """
    if user_ids is None:
        engine.load_all_histories()
        users = engine.get_owned_users()
    else:
        users = engine.intern_users(sorted(set(user_ids), key=get_id_sort_key))
        engine.load_histories(users)
    ratings, times = queries.get_ratings_as_of(engine, users)
    rating_counts = np.diff(ratings.starts)
    item_ranks = np.argsort(engine.items.get_sorted_codes())
    # One 64-bit sort key: the user's rank in the high half, and the item's in the low half.
    user_keys = np.repeat(np.arange(len(users)) << 32, rating_counts)
    order = np.argsort(user_keys | item_ranks[ratings.columns])
    return {
        "user": DictionaryText(engine.users.ids, np.repeat(users, rating_counts)),
        "item": DictionaryText(engine.items.ids, ratings.columns[order]),
        "rating": ThousandthsColumn(ratings.values[order]),
        "time": TimestampColumn(times[order]),
    }


def build_rank_columns(
    ids: Sequence[str], owners: Int32Array, list_lengths: Int64Array, *, owner_column: str = "user"
) -> Table:
    """Build the two leading columns of a table of concatenated lists.

    Args:
        ids: The ids that `owners` indexes.
        owners: The code of the user or item that each list belongs to.
        list_lengths: The number of rows in each list.
        owner_column: The name of the first column.

    Returns:
        The owner of each row, and `rank`, which starts at 1 in each list.
    """
    list_starts = np.cumsum(list_lengths) - list_lengths
    ranks = np.arange(list_lengths.sum()) - np.repeat(list_starts, list_lengths) + 1
    return {owner_column: DictionaryText(ids, np.repeat(owners, list_lengths)), "rank": ranks}
