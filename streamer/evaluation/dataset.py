"""The ratings that `evaluate` and `tune` measure, and the rating that counts as a hit."""

from typing import Any, NamedTuple

import numpy as np

from sharding.domain.arrays import Int32Array
from sharding.domain.catalogue import Item
from sharding.domain.constants import from_thousandths
from sharding.domain.events import Events
from sharding.domain.settings import DEFAULT_SETTINGS, LATEST, Settings
from sharding.engine.aggregation import convert_to_totals
from streamer import files
from streamer.backends.base import Backend
from streamer.errors import BadUsage, translate_to_usage_error
from streamer.evaluation import holdout_split
from streamer.evaluation.holdout_split import HoldoutSplit
from streamer.operations.catalogue_report import report_id_matches
from streamer.validation.options import apply_overrides
from streamer.validation.scalars import parse_rating


class Dataset(NamedTuple):
    """A copy of a deployment's data, or a file's data with the settings that `load` would use."""

    settings: Settings
    events: Events  # ordered by user id and arrival
    items: list[Item]


def read_dataset(
    backend: Backend | None,
    ratings: Any,
    *,
    columns: Any,
    encoding: str | None,
    items: Any = None,
    item_columns: Any = None,
) -> Dataset:
    """Read the source `ratings`, or `backend` if that is None.

    The keyword arguments are those of `Recommender.evaluate`.

    Raises:
        BadInput: A source cannot be read.
    """
    extra_items = []
    if items is not None:
        extra_items = files.read_items(
            items, columns=item_columns, encoding=encoding, columns_flag="--item-columns"
        )
    if ratings is None and backend:
        with backend.open_read_session() as (engine, _):
            catalogue = [*engine.catalogue.items.values(), *extra_items]
            events = holdout_split.read_stored_events(engine)
            events = convert_to_totals(events, engine.settings.aggregate)
            return Dataset(apply_overrides(engine.settings, aggregate=LATEST), events, catalogue)
    table = files.read_ratings(ratings, columns=columns, encoding=encoding)
    report_id_matches(extra_items, table.events.items)
    events = holdout_split.normalize_events(table.events)
    return Dataset(DEFAULT_SETTINGS, events, [*extra_items, *table.items])


def parse_hit_rating(hit_rating: float | None) -> int | None:
    """Convert `hit_rating` to thousandths, or raise `BadUsage`. None stays None."""
    with translate_to_usage_error("--hit-rating (hit_rating=): "):
        return None if hit_rating is None else parse_rating(hit_rating)


def resolve_hit_threshold(split: HoldoutSplit, hit_threshold: int | None) -> int:
    """Return `hit_threshold`, or its default for None, in thousandths.

    Raises:
        BadUsage: There is no default, or no held-out rating reaches the threshold.
    """
    if hit_threshold is None:
        hit_threshold = _compute_default_hit_threshold(split.training.value)
    if not (split.held_out.value >= hit_threshold).any():
        raise BadUsage(
            f"no held-out rating is at least {from_thousandths(hit_threshold)}. "
            "Decrease --hit-rating (hit_rating=)."
        )
    return hit_threshold


def _compute_default_hit_threshold(training_values: Int32Array) -> int:
    """Return the median rating in thousandths, or the lowest positive one if that is higher."""
    positive_values = training_values[training_values > 0]
    if not len(positive_values):
        raise BadUsage(
            "no training rating is above 0, so --hit-rating (hit_rating=) has no default. "
            "Check the rating column, or pass the minimum rating of a hit."
        )
    median = int(np.quantile(training_values, 0.5, method="lower"))
    return max(median, int(positive_values.min()))
