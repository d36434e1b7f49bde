"""Splitting of ratings by time into a training set and a held-out set."""

import zlib
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sharding.domain.arrays import BoolArray, Int32Array, Int64Array, NumericArray, iter_chunks
from sharding.domain.catalogue import Item
from sharding.domain.constants import END_OF_TIME, MERGE, MIN_RATING_VALUE, UNDATED
from sharding.domain.events import Events
from sharding.domain.partitioning import get_id_sort_key
from sharding.domain.settings import Settings
from sharding.engine.state import Engine
from sharding.kernels import history_codec
from sharding.kernels.id_table import IdVocabulary
from sharding.kernels.jit import kernel
from streamer.errors import BadUsage
from streamer.formatting import format_timestamp
from streamer.operations.store_builder import StoreBuilder
from streamer.stores.memory import MemoryStore
from streamer.validation.options import apply_overrides


class HoldoutSplit(NamedTuple):
    """Two sets of ratings that share their id lists, each ordered by user and then by arrival."""

    description: str  # of the held-out set, such as "the last 20% of each user's ratings"
    training: Events
    held_out: Events
    items: Sequence[Item]  # the catalogue


def split_ratings(
    events: Events, items: Sequence[Item], holdout: float, at: int | None, *, per_user: bool
) -> HoldoutSplit:
    """Hold out the most recent ratings.

    Args:
        events: The result of `read_stored_events` or `normalize_events`.
        items: The catalogue.
        holdout: The fraction of the ratings to hold out. Ignored if `at` is set.
        at: Hold out the ratings at or after this time, in milliseconds.
        per_user: Apply `holdout` to each user's ratings instead of to all ratings together.

    Raises:
        BadUsage: Either set would be empty, or a global split is requested for undated ratings.
    """
    ratings = _select_effective_ratings(events, END_OF_TIME)
    if not ratings.size:
        raise BadUsage("there are no ratings to evaluate on")
    training_fraction = 1 - Fraction(str(holdout)).limit_denominator(10**6)
    has_times = bool((ratings.time > UNDATED).any())

    if at is None and per_user:
        is_training = _mark_earliest_per_user(ratings, training_fraction)
        training = select_events(ratings, is_training)
        held_out = select_events(ratings, ~is_training)
        portion = f"{holdout * 100:g}% of each user's ratings"
        description = (
            f"the last {portion}" if has_times else f"a random {portion}, as they have no times"
        )
    else:
        if not has_times:
            raise BadUsage(
                "the ratings have no times, which --at (at=) and --replay (replay=) need"
            )
        cutoff_ms = _find_cutoff_time(ratings, training_fraction) if at is None else at
        training = _select_effective_ratings(events, cutoff_ms)
        held_out = select_events(ratings, ratings.time >= cutoff_ms)
        # An item that the user rated before the cutoff is never listed, so it cannot be a hit.
        is_rerated = np.isin(_encode_pairs(held_out), _encode_pairs(training))
        held_out = select_events(held_out, ~is_rerated)
        start = format_timestamp(cutoff_ms) if cutoff_ms > UNDATED + 1 else "their first date"
        description = f"the ratings from {start} on"

    if not training.size or not held_out.size:
        empty_set = "training" if held_out.size else "held-out"
        raise BadUsage(
            f"holding out {description} leaves the {empty_set} set empty. "
            "Change --holdout (holdout=) or --at (at=)."
        )
    return HoldoutSplit(description, training=training, held_out=held_out, items=items)


def create_store_builder(events: Events, items: Sequence[Item], settings: Settings) -> StoreBuilder:
    """Start an in-memory, single-shard deployment that contains only `events` and `items`."""
    store = MemoryStore(apply_overrides(settings, shards=1))
    builder = StoreBuilder(store, lambda stage, fraction: None)
    builder.add_events(events)
    builder.add_items(items)
    return builder


def select_events(events: Events, rows: slice | NumericArray) -> Events:
    """Index the columns by a slice, mask or index array. Unlike `take`, keep the id lists."""
    return events._replace(
        user=events.user[rows],
        item=events.item[rows],
        value=events.value[rows],
        time=events.time[rows],
    )


def read_stored_events(engine: Engine) -> Events:
    """Read the history of every user in the engine's shards, ordered by user id and arrival."""
    user_ids = [
        user_id
        for shard in engine.assigned_shards
        for user_id in engine.reader.read_user_ids(shard)
    ]
    user_ids.sort(key=get_id_sort_key)
    # The empty first chunk supplies the dtypes if there are no users.
    chunks = [engine.decode_histories(np.empty(0, np.int32), [])[0]]
    start = 0
    for chunk_ids in iter_chunks(user_ids):
        users = np.arange(start, start + len(chunk_ids), dtype=np.int32)
        chunks.append(engine.decode_histories(users, engine.read_histories(chunk_ids))[0])
        start += len(chunk_ids)
    user, item, value, time = map(np.concatenate, zip(*chunks, strict=True))
    return Events(
        users=user_ids, items=list(engine.items.ids), user=user, item=item, value=value, time=time
    )


def normalize_events(events: Events) -> Events:
    """Return a file's events as `read_stored_events` would, had the file been loaded."""
    if "" in events.items or MERGE in events.value:  # let a deployment erase and merge users
        builder = create_store_builder(events, [], Settings())
        return read_stored_events(builder.finish_build().engine)
    users = IdVocabulary()
    items = IdVocabulary()
    user_codes = users.intern_ids(events.users)[events.user]
    item_codes = items.intern_ids(events.items)[events.item]
    sorted_user_codes = users.get_sorted_codes()
    user_ranks = np.argsort(sorted_user_codes).astype(np.int32)[user_codes]
    encoded = events._replace(
        users=users.get_ids(sorted_user_codes), items=items.ids, user=user_ranks, item=item_codes
    )
    return select_events(encoded, history_codec.argsort_by_user(user_ranks))


def compute_tie_breakers(events: Events) -> Int64Array:
    """Return a pseudo-random sort key for each event, to order events with equal times.

    It is a hash of the user id and the item id. Row order would make the result depend on how a
    file is sorted, and item order would hold out the same items for every user.
    """
    keys = (_hash_ids(events.users)[events.user] << 32) | _hash_ids(events.items)[events.item]
    # The finalizer of SplitMix64: a bijection in which every output bit depends on both ids.
    keys = (keys ^ (keys >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> 27)) * np.uint64(0x94D049BB133111EB)
    tie_breakers: Int64Array = (keys ^ (keys >> 31)).view(np.int64)
    return tie_breakers


def _hash_ids(ids: Sequence[str]) -> NDArray[np.uint64]:
    return np.array([zlib.crc32(text.encode()) for text in ids], np.uint64)


def _encode_pairs(events: Events) -> Int64Array:
    """Return a key for each event that identifies its (user, item) pair."""
    return (events.user.astype(np.int64) << 32) | events.item


def _find_cutoff_time(ratings: Events, training_fraction: Fraction) -> int:
    """Return the `training_fraction` quantile of the times, but later than the earliest time."""
    index = min(int(training_fraction * ratings.size), ratings.size - 1)
    quantile_ms = int(np.partition(ratings.time, index)[index])
    return max(quantile_ms, int(ratings.time.min()) + 1)


def _select_effective_ratings(events: Events, before: int) -> Events:
    """Return the ratings that were neither replaced nor removed as of the time `before`."""
    is_last = _mark_last_events(events.user, events.item, events.time, len(events.items), before)
    return select_events(events, is_last & (events.value >= MIN_RATING_VALUE))


@kernel
def _mark_last_events(
    users: Int32Array, items: Int32Array, times: Int64Array, item_count: int, before: int
) -> BoolArray:
    """Mark the last event of each (user, item) pair. Arrival order breaks ties in time.

    Args:
        users: (events,) user codes. Each user's events are contiguous, in order of arrival.
        items: (events,) item codes below `item_count`.
        times: (events,) in milliseconds.
        item_count: The number of item codes.
        before: Events at or after this time are ignored.

    Returns:
        (events,) a mask.
    """
    is_last = np.zeros(len(users), np.bool_)
    last_index_by_item = np.full(item_count, -1)
    for index in range(len(users)):
        previous = last_index_by_item[items[index]]
        is_same_pair = previous >= 0 and users[previous] == users[index]
        is_superseded = is_same_pair and times[previous] > times[index]
        if times[index] < before and not is_superseded:
            if is_same_pair:
                is_last[previous] = False
            is_last[index] = True
            last_index_by_item[items[index]] = index
    return is_last


def _mark_earliest_per_user(ratings: Events, fraction: Fraction) -> BoolArray:
    """Mark the earliest `fraction` of each user's ratings, rounded down."""
    tie_breakers = compute_tie_breakers(ratings)
    rating_counts = np.bincount(ratings.user)
    marked_counts = rating_counts * fraction.numerator // fraction.denominator
    is_marked = np.zeros(ratings.size, np.bool_)
    start = 0
    for count, marked_count in zip(rating_counts.tolist(), marked_counts.tolist(), strict=True):
        rows = slice(start, start + count)
        order = np.lexsort((tie_breakers[rows], ratings.time[rows]))  # the last key is primary
        is_marked[start + order[:marked_count]] = True
        start += count
    return is_marked
