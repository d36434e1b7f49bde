"""Checks of a simulated cluster's store against the reference implementation."""

import json
from copy import copy
from decimal import Decimal
from typing import NamedTuple

import pytest

from sharding.domain.constants import FORGET, UNRATE
from sharding.domain.partitioning import get_history_key
from sharding.domain.settings import get_coefficients, get_latest_settings
from sharding.engine.neighbour_lists import decode_neighbour_list
from sharding.engine.state import Engine
from sharding.kernels.history_codec import HEADER_BYTES, TIME_BYTES
from streamer.kafka.dead_letters import decode_dead_letter
from tests.support.reference import RatingEvent

SEARCH_RATING_COUNTS = {2, 5, 10, 20}  # reaching one of these triggers a neighbour search


class HistoryEvent(NamedTuple):
    """One event of a stored history."""

    time_ms: int
    value: int  # a rating in thousandths, `UNRATE` or `FORGET`
    item: str


def check_lists(cluster):
    """Check the guarantees of `wait`: every history, list and neighbour list is up to date."""
    _check_histories(cluster)
    store = cluster.store
    stored_lists = {}
    for shard in store.shards:
        stored_lists |= store.read_lists(shard)
    assert stored_lists.keys() == cluster.reference.events.keys(), "the users with a list"
    for user, encoded_list in stored_lists.items():
        _check_user_list(cluster, user, encoded_list)


def check_idle_state(cluster):
    """Check the lists, and what may lag behind `wait`: counts, popular items and erasure."""
    check_lists(cluster)
    reference = cluster.reference
    checkpoints = cluster.store.read_checkpoints(cluster.store.shards).values()
    rating_count = sum(checkpoint.rating_count for checkpoint in checkpoints)
    assert rating_count == len(reference.get_all_ratings())
    rejected_count = sum(checkpoint.rejected_count for checkpoint in checkpoints)
    assert rejected_count == cluster.invalid_record_count

    (dead_letters,) = cluster.kafka.topics[cluster.topics.rejected]
    rejected_events = {event.raw for record in dead_letters for event in decode_dead_letter(record)}
    assert len(rejected_events) == cluster.invalid_record_count

    _check_fallback_list(cluster)

    redis_dump = repr(cluster.redis.data)
    for user in reference.erasure_times.keys() - reference.events.keys():
        assert user not in redis_dump, f"Redis contains the id of the forgotten user {user}"


def check_nearest_neighbours(cluster, user):
    """Check that the user's neighbours equal the result of a full search, and return them."""
    checkpoints = cluster.store.read_checkpoints(cluster.store.shards).values()
    settings = get_latest_settings(checkpoint.settings for checkpoint in checkpoints)
    neighbour_count = len(get_coefficients(settings.groups))
    neighbours = _get_neighbour_ids(read_neighbour_list(cluster, user))
    reference = _build_stored_reference(cluster)
    expected = reference.find_neighbours(user, neighbour_count, settings.similarity)
    assert neighbours == expected, f"the nearest neighbours of {user}"
    return neighbours


def read_neighbour_list(cluster, user):
    """Return the user's stored `NeighbourList`."""
    (encoded_list,) = cluster.store.read_neighbour_lists([user])
    return decode_neighbour_list(encoded_list)


def has_neighbour(cluster, fan, neighbour):
    """Return whether the stored neighbour list of `fan` contains `neighbour`."""
    return neighbour in _get_neighbour_ids(read_neighbour_list(cluster, fan))


def _check_fallback_list(cluster):
    """Check the list that shard 0 stores, in whichever mode the last refresh has left it."""
    fallback = json.loads(cluster.store.connection.read_popular_list())
    if "source" not in fallback:
        expected = _build_list_entries(
            cluster.reference, cluster.reference.rank_popular_items(None)
        )
        assert fallback["items"] == expected, "the most rated items"
    elif cluster.settings.is_recent:  # otherwise an interrupted refresh may have left it partial
        stored_reference = _build_stored_reference(cluster)
        ranked_items = stored_reference.rank_trending_items(None, window=Engine.trending_window)
        expected_scores = pytest.approx(dict(ranked_items), abs=2e-9)
        scores = {entry["item"]: entry["score"] for entry in fallback["items"]}
        assert scores == expected_scores, "the trending items"


def _build_stored_reference(cluster):
    """Return the reference with the stored event times, which may depend on the arrival order."""
    reference = copy(cluster.reference)
    users = [*reference.events, *reference.erasure_times]
    histories = cluster.store.read_histories([get_history_key(user) for user in users])
    reference.events = {
        user: [
            RatingEvent(time_ms, item, None if value == UNRATE else Decimal(value) / 1000)
            for time_ms, value, item in _decode_history(history)
            if value != FORGET
        ]
        for user, history in zip(users, histories, strict=True)
    }
    return reference


def _check_histories(cluster):
    reference = cluster.reference
    stored_reference = _build_stored_reference(cluster)
    users = sorted({*reference.events, *reference.erasure_times})
    histories = cluster.store.read_histories([get_history_key(user) for user in users])
    for user, history in zip(users, histories, strict=True):
        events = _decode_history(history)
        message = f"the history of {user}"
        if user in cluster.reordered_users:
            assert stored_reference.get_ratings(user) == reference.get_ratings(user), message
        else:
            assert events == _build_expected_history(reference, user), message


def _check_user_list(cluster, user, encoded_list):
    reference = cluster.reference
    neighbour_list = read_neighbour_list(cluster, user)
    neighbours = _get_neighbour_ids(neighbour_list)
    assert set(neighbours) <= reference.events.keys(), f"a forgotten neighbour of {user}"

    coefficients = get_coefficients(neighbour_list.groups)
    ranked_items = reference.rank_items(user, zip(neighbours, coefficients, strict=False))
    expected = {"items": _build_list_entries(reference, ranked_items[: cluster.settings.list_size])}
    if not ranked_items:
        expected["rated"] = sorted(reference.get_ratings(user))
    assert json.loads(encoded_list, parse_float=Decimal) == expected, f"the list of {user}"

    if cluster.has_switched_mode:
        return  # the shards may differ in their rule for when a search is due
    if cluster.settings.is_recent:
        (history,) = cluster.store.read_histories([get_history_key(user)])
        event_count = len(_decode_history(history))
        assert neighbour_list.count_at_search == event_count, f"{user} is due a search"
    elif cluster.settings.renew != "never":
        rating_count = len(reference.get_ratings(user))
        counts_since_search = range(neighbour_list.count_at_search + 1, rating_count + 1)
        assert SEARCH_RATING_COUNTS.isdisjoint(counts_since_search), f"{user} is due a search"


def _get_neighbour_ids(neighbour_list):
    return [neighbour for neighbour, _ in neighbour_list.get_pairs()]


def _build_list_entries(reference, ranked_items):
    entries = []
    for item, score in ranked_items:
        entry = {"item": item, "score": score}
        if title := reference.items[item].get("title"):
            entry["title"] = title
        entries.append(entry)
    return entries


def _build_expected_history(reference, user):
    """Return each accepted event once, except those that repeat the item's current event."""
    history = []
    current_events = {}
    if user in reference.erasure_times:
        history.append(HistoryEvent(reference.erasure_times[user] * 1000, FORGET, item=""))
    for time_seconds, item, rating in reference.events.get(user, ()):
        value = UNRATE if rating is None else int(rating * 1000)
        event = HistoryEvent(time_seconds * 1000, value, item)
        current_event = current_events.get(item)
        if reference.aggregate != "latest":  # an `unrate` covers the ratings of the same time
            if event not in history and event._replace(value=UNRATE) not in history:
                history.append(event)
        elif event != current_event:
            history.append(event)
        if current_event is None or event.time_ms >= current_event.time_ms:
            current_events[item] = event
    return history


def _decode_history(data):
    """Decode a stored history independently of the product's decoder."""
    events = []
    while data:
        time_ms = int.from_bytes(data[:TIME_BYTES], "little", signed=True)
        value = int.from_bytes(data[TIME_BYTES:HEADER_BYTES], "little", signed=True)
        item, _, data = data[HEADER_BYTES:].partition(b"\n")
        events.append(HistoryEvent(time_ms, value, item.decode()))
    return events
