"""Engines over an in-memory store, for unit tests of `sharding`."""

from sharding.domain.constants import SCALE
from sharding.domain.events import Events
from sharding.engine.event_processor import EventProcessor
from sharding.engine.neighbour_lists import NeighbourList
from sharding.engine.state import Engine


def build_ratings(user_id, ratings, time=1):
    """Return one user's events for `ratings`, a mapping from item id to stars."""
    values = [stars * SCALE for stars in ratings.values()]
    return Events.from_columns(
        [user_id] * len(ratings), list(ratings), values, [time] * len(ratings)
    )


def build_neighbour_list(similarities, groups="2x1"):
    """Return a list from `similarities`, a mapping from user id to billionths, nearest first."""
    return NeighbourList(groups, count_at_search=2).replace_pairs(list(similarities.items()))


def create_owner(store):
    """Return a processor that owns every shard of `store`."""
    return EventProcessor(Engine(store.settings, store, range(store.settings.shards)))


def save_writes(processor, store):
    """Write the processor's pending changes to `store`."""
    for shard, write in processor.drain_writes().items():
        store.write_batch(shard, write)
