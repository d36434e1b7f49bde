"""`evaluate --replay`: the hit rate of live lists, compared with lists that are rebuilt daily.

The held-out ratings are applied in time order. Just before each relevant rating, the user's lists
are checked for the rated item.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sharding.domain.arrays import Float64Array, Int64Array
from sharding.domain.constants import DAY_MS, from_thousandths
from sharding.domain.settings import Settings
from streamer.evaluation.holdout_split import HoldoutSplit
from streamer.evaluation.metrics import compute_margin_of_error
from streamer.evaluation.model_spec import ModelSpec, group_by_settings
from streamer.evaluation.replayer import ListFunction, Replayer, sample_queries, sort_held_out
from streamer.results import Freshness, Replay
from streamer.types import ProgressCallback

MAX_QUERIES = 20_000  # further relevant ratings are sampled for querying, but all are applied
LIST_LABELS = ("live", "daily, less what was rated since", "daily")  # in the order of `_Hits`


class _Hits(NamedTuple):
    """Whether each kind of list contained the item that the user was about to rate."""

    live: bool
    filtered_daily: bool  # the daily list without the items that the user has rated since
    daily: bool


def replay_ratings(
    split: HoldoutSplit,
    settings: Settings,
    specs: Sequence[ModelSpec],
    *,
    k: int,
    hit_threshold: int,
    report: ProgressCallback,
) -> Replay:
    """Measure the hit rates of live and daily lists.

    A model's kinds of list come from one deployment, and differ only in when they are read.

    Args:
        split: The training set is loaded first, and the held-out set is replayed.
        settings: The settings that `specs` may override.
        specs: At least one model. If there are several, each row's label starts with its model's.
        k: The list length.
        hit_threshold: The minimum relevant rating, in thousandths. At least one held-out rating
            must reach it.
        report: Receives the progress.

    Returns:
        The hit rate of each model and kind of list, and the gain of the first model's live lists
        over its filtered daily lists.
    """
    split = sort_held_out(split)
    events = split.held_out
    query_indexes = sample_queries(np.flatnonzero(events.value >= hit_threshold), MAX_QUERIES)
    hits_by_label: dict[str, Float64Array] = {}  # each has a row for each kind of list
    for spec_settings, shared_specs in group_by_settings(specs, settings):
        report("Finding neighbours", 0)
        replayer = Replayer(split, spec_settings, list_size=k)
        hits_by_label |= _replay_models(replayer, shared_specs, query_indexes, k, report)

    query_users = events.user[query_indexes]
    results = [
        Freshness(
            lists=f"{spec.label}: {list_label}" if len(specs) > 1 else list_label,
            hits=int(is_hit.sum()),
            hit_rate=float(is_hit.mean()),
            margin=compute_margin_of_error(is_hit, query_users),
        )
        for spec in specs
        for list_label, is_hit in zip(LIST_LABELS, hits_by_label[spec.label], strict=True)
    ]
    is_live_hit, is_filtered_daily_hit, _ = hits_by_label[specs[0].label]
    gains = is_live_hit - is_filtered_daily_hit
    return Replay(
        k=k,
        split=split.description,
        hit_rating=from_thousandths(hit_threshold),
        trained_on=split.training.size,
        held_out=events.size,
        asked=len(query_indexes),
        users=len(np.unique(query_users)),
        gain=float(gains.mean()),
        margin=compute_margin_of_error(gains, query_users),
        results=results,
    )


def _replay_models(
    replayer: Replayer,
    specs: Sequence[ModelSpec],
    query_indexes: Int64Array,
    k: int,
    report: ProgressCallback,
) -> dict[str, Float64Array]:
    """Return, by the label of each of `specs`, its hits with shape (kinds of list, queries)."""
    events = replayer.events
    list_functions = [replayer.create_list_function(spec) for spec in specs]
    day_boundaries = np.flatnonzero(np.diff(events.time[query_indexes] // DAY_MS)) + 1
    hits = []
    for day_indexes in np.split(query_indexes, day_boundaries):
        report("Replaying", replayer.applied_count / events.size)
        hits += _replay_day(replayer, list_functions, day_indexes, k)
    hits_by_spec = np.array(hits, float).transpose(1, 2, 0)
    return {spec.label: spec_hits for spec, spec_hits in zip(specs, hits_by_spec, strict=True)}


def _replay_day(
    replayer: Replayer, list_functions: Sequence[ListFunction], query_indexes: Int64Array, k: int
) -> list[list[_Hits]]:
    """Query each model just before each of the events `query_indexes`, which are in one UTC day."""
    events = replayer.events
    replayer.apply_events_before(int(events.time[query_indexes[0]]) // DAY_MS * DAY_MS)
    day_start = replayer.applied_count
    day_users = events.user[day_start : query_indexes[-1] + 1]

    # Extend each daily list, so that it is still full without the items rated during the day.
    event_counts = np.bincount(day_users)
    daily_lists = {
        user: [list_items(user, k + int(event_counts[user])) for list_items in list_functions]
        for user in np.unique(events.user[query_indexes]).tolist()
    }

    hits = []
    for index in query_indexes.tolist():
        user = int(events.user[index])
        item_id = events.items[events.item[index]]
        replayer.apply_events_before(events.time[index])
        rated_rows = day_start + np.flatnonzero(
            day_users[: replayer.applied_count - day_start] == user
        )
        rated_ids = {events.items[item] for item in events.item[rated_rows].tolist()}
        query_hits = []
        for list_items, daily_list in zip(list_functions, daily_lists[user], strict=True):
            filtered_list = [listed_id for listed_id in daily_list if listed_id not in rated_ids]
            query_hits.append(
                _Hits(
                    live=item_id in list_items(user, k),
                    filtered_daily=item_id in filtered_list[:k],
                    daily=item_id in daily_list[:k],
                )
            )
        hits.append(query_hits)
    return hits
