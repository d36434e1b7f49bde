"""Look-ups behind the web console's user picker, item search, rating form and time slider."""

from heapq import nsmallest
from itertools import chain, islice

import numpy as np
from msgspec import Struct

from sharding.domain.arrays import Int64Array
from sharding.domain.catalogue import Item
from sharding.domain.constants import END_OF_TIME, FORGET, UNDATED, from_thousandths
from sharding.domain.partitioning import get_history_key, get_id_sort_key
from sharding.engine import point_in_time
from sharding.engine.neighbour_lists import decode_neighbour_list
from sharding.kernels import history_codec
from sharding.kernels.id_table import IdVocabulary
from sharding.kernels.rating_table import get_current_ratings
from streamer.backends.base import Backend
from streamer.formatting import format_timestamp
from streamer.operations.item_search import rank_items
from streamer.stores.base import Store

MAX_SAMPLE_USERS = 12
MAX_TIMELINE_POINTS = 60
MAX_SCALE_USERS = 500
SECOND_MS = 1000


class Users(Struct):
    """A sample of user ids."""

    users: list[str]


class Items(Struct):
    """Catalogue entries that match a search, best match first."""

    items: list[Item]


class RatingScale(Struct):
    """The lowest and highest rating of a sample of users. Both are null without any rating."""

    min: int | float | None
    max: int | float | None


class Timeline(Struct):
    """Times, oldest first, at which a user's past lists are likely to differ."""

    user: str
    times: list[str]


def sample_users(backend: Backend) -> Users:
    """Return up to `MAX_SAMPLE_USERS` users: the lowest ids of the first non-empty shard."""
    with backend.open_store_session() as store:
        for shard in range(store.settings.shards):
            if user_ids := store.read_user_ids(shard):
                return Users(nsmallest(MAX_SAMPLE_USERS, user_ids, key=get_id_sort_key))
    return Users([])


def search_items(backend: Backend, text: str, count: int) -> Items:
    """Return up to `count` catalogue entries for `text`, as `rank_items` defines."""
    with backend.open_catalogue_session() as (engine, _):
        items = list(engine.catalogue.items.values())  # the session blocks embedded writers
    return Items(rank_items(items, text, count))


def estimate_rating_scale(backend: Backend) -> RatingScale:
    """Return the range of the current ratings of up to `MAX_SCALE_USERS` users."""
    with backend.open_catalogue_session() as (engine, store):
        all_user_ids = chain.from_iterable(map(store.read_user_ids, range(store.settings.shards)))
        user_ids = list(islice(all_user_ids, MAX_SCALE_USERS))
        view = point_in_time.build_view_from_store(engine, user_ids)
        rows = np.arange(len(user_ids), dtype=np.int32)
        values = get_current_ratings(view, rows, END_OF_TIME).values
    if not len(values):
        return RatingScale(min=None, max=None)
    return RatingScale(
        min=from_thousandths(int(values.min())), max=from_thousandths(int(values.max()))
    )


def build_timeline(backend: Backend, user: str) -> Timeline:
    """Select the dates at which a user's past lists are likely to differ.

    Args:
        backend: The deployment to read.
        user: A validated user id.

    Returns:
        Up to `MAX_TIMELINE_POINTS` evenly spaced quantiles. With the `recent` similarity, they are
        of the next whole second after each of the user's own events, since a query omits the events
        of exactly its time. With fixed lists, they are of the times of the neighbours' events.
    """
    with backend.open_read_session() as (engine, store):  # its settings follow a refresh
        if engine.settings.is_recent:
            times = np.unique((_read_event_times(store, [user]) // SECOND_MS + 1) * SECOND_MS)
        else:
            [encoded_list] = store.read_neighbour_lists([user])
            pairs = decode_neighbour_list(encoded_list).get_pairs()
            times = _read_event_times(store, [neighbour for neighbour, _ in pairs])
    point_count = min(MAX_TIMELINE_POINTS, len(times))
    indices = np.linspace(0, len(times) - 1, point_count).astype(np.int64)
    return Timeline(user, [format_timestamp(time) for time in np.unique(times[indices]).tolist()])


def _read_event_times(store: Store, user_ids: list[str]) -> Int64Array:
    """Return the sorted times, in milliseconds, of the users' dated ratings and removals."""
    histories = store.read_histories([get_history_key(user) for user in user_ids])
    user_codes = np.zeros(len(user_ids), np.int32)  # only the times are used
    events, _ = history_codec.decode_histories(user_codes, histories, IdVocabulary())
    return np.sort(events.time[(events.time != UNDATED) & (events.value != FORGET)])
