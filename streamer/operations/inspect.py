"""Inspection of one user: shard, neighbours, fans, candidate lists and ratings."""

from collections import defaultdict

import numpy as np

from sharding.domain.constants import BILLION, END_OF_TIME, UNDATED, from_thousandths
from sharding.domain.partitioning import get_id_sort_key, get_shard
from sharding.domain.settings import get_coefficients
from sharding.engine import point_in_time, queries
from sharding.engine.neighbour_lists import NO_SIMILARITY, decode_neighbour_list
from sharding.engine.state import Engine
from sharding.kernels.rating_table import get_current_ratings
from streamer.backends.base import Backend
from streamer.formatting import format_timestamp
from streamer.results import Candidates, Fan, Group, Inspection, Neighbour, UserRating, UserRatings


def inspect_user(backend: Backend, user: str) -> Inspection:
    """Describe a user's state in a deployment.

    Args:
        backend: The deployment to read.
        user: A validated user id. An unknown id is not an error.

    Returns:
        The user's shard, neighbours by group, fans, and rated items by rating.
    """
    with backend.open_read_session() as (engine, _):
        user_code = queries.find_user(engine, user)
        candidates = _get_candidate_lists(engine, user_code)
        return Inspection(
            user=user,
            known=user_code >= 0 and engine.has_user(user_code),
            shard=get_shard(user, engine.settings.shards),
            ratings=sum(len(candidate_list.items) for candidate_list in candidates),
            groups=_get_groups(engine, user),
            fans=_find_fans(engine, user),
            candidates=candidates,
        )


def get_user_ratings(backend: Backend, user: str) -> UserRatings:
    """Return the current ratings of a validated user id, latest first. This needs no worker."""
    with backend.open_catalogue_session() as (engine, _):
        view = point_in_time.build_view_from_store(engine, [user])
        _, items, values, times = get_current_ratings(view, np.zeros(1, np.int32), END_OF_TIME)
        rows = zip(engine.items.get_ids(items), values.tolist(), times.tolist(), strict=True)
        ratings = [
            UserRating(
                item=item,
                rating=from_thousandths(value),
                time=None if time_ms == UNDATED else format_timestamp(time_ms),
                title=engine.catalogue.titles.get(item),
            )
            for item, value, time_ms in sorted(
                rows, key=lambda row: (-row[2], get_id_sort_key(row[0]))
            )
        ]
    return UserRatings(user, ratings)


def _get_candidate_lists(engine: Engine, user_code: int) -> list[Candidates]:
    """Group the user's rated items by rating, highest rating first."""
    item_codes, ratings = queries.get_user_ratings(engine, user_code)
    items_by_rating = defaultdict[int, list[str]](list)
    for item, rating in zip(engine.items.get_ids(item_codes), ratings.tolist(), strict=True):
        items_by_rating[rating].append(item)
    return [
        Candidates(rating=from_thousandths(rating), items=sorted(items, key=get_id_sort_key))
        for rating, items in sorted(items_by_rating.items(), reverse=True)
    ]


def _get_groups(engine: Engine, user: str) -> list[Group]:
    """Group the user's neighbours by coefficient, in rank order."""
    [encoded_list] = engine.reader.read_neighbour_lists([user])
    neighbour_list = decode_neighbour_list(encoded_list)
    groups: list[Group] = []
    for index, (neighbour, billionths) in enumerate(neighbour_list.get_pairs()):
        coefficient = get_coefficients(neighbour_list.groups)[index]
        if not groups or groups[-1].coefficient != coefficient:
            groups.append(Group(coefficient=coefficient, neighbours=[]))
        similarity = None if billionths == NO_SIMILARITY else billionths / BILLION
        groups[-1].neighbours.append(
            Neighbour(user=neighbour, rank=index + 1, similarity=similarity)
        )
    return groups


def _find_fans(engine: Engine, user: str) -> list[Fan]:
    """Find the users who have `user` as a neighbour, highest coefficient first."""
    possible_fans = queries.find_possible_fans(engine, user)
    encoded_lists = engine.reader.read_neighbour_lists(possible_fans)
    fans = []
    for fan, encoded_list in zip(possible_fans, encoded_lists, strict=True):
        neighbour_list = decode_neighbour_list(encoded_list)
        neighbours = [neighbour for neighbour, _ in neighbour_list.get_pairs()]
        if user in neighbours:
            coefficients = get_coefficients(neighbour_list.groups)
            fans.append(Fan(user=fan, coefficient=coefficients[neighbours.index(user)]))
    return sorted(fans, key=lambda fan: (-fan.coefficient, *get_id_sort_key(fan.user)))
