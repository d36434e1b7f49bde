"""How the events of one user and item combine into a rating: `Settings.aggregate`."""

import numpy as np

from sharding.domain.arrays import BoolArray, Int32Array, Int64Array
from sharding.domain.constants import FORGET, MIN_RATING_VALUE, UNDATED, UNRATE
from sharding.domain.events import Events
from sharding.domain.settings import LATEST, SUM
from sharding.kernels import event_log, rating_table
from sharding.kernels.history_codec import EncodedEvents
from sharding.kernels.rating_table import RatingTable


class Aggregator:
    """Applies events to one rating table, which must receive them in no other way."""

    def __init__(self, table: RatingTable, aggregate: str) -> None:
        self._table = table
        self._log = None if aggregate == LATEST else event_log.create_event_log(aggregate == SUM)

    def apply_events(
        self, batch: EncodedEvents, supersede_from: Int64Array = rating_table.ORDER_BY_TIME_ONLY
    ) -> tuple[BoolArray, Int32Array]:
        """Apply events. `rating_table.apply_events` describes `supersede_from` and the result."""
        if self._log is None:
            return rating_table.apply_events(self._table, *batch, supersede_from)
        return event_log.aggregate_events(self._log, self._table, *batch, supersede_from)


def combine_undated_events(batch: EncodedEvents, aggregate: str) -> EncodedEvents:
    """Replace the undated events of each pair by their total, so that equal ones all count.

    Args:
        batch: The events of a load, in file order. Undated ones precede all dated ones.
        aggregate: The deployment's aggregate.

    Returns:
        The totals, followed by the other events in their order.
    """
    if aggregate == LATEST:
        return batch
    is_undated = (batch.time == UNDATED) & (batch.value != FORGET)
    if not is_undated.any():
        return batch
    undated = batch.take(is_undated)
    pairs = undated.user.astype(np.int64) << 32 | undated.item
    order = np.argsort(pairs, kind="stable")
    values = undated.value[order].astype(np.int64)
    starts = np.flatnonzero(np.diff(pairs[order], prepend=-1))
    lengths = np.diff(starts, append=len(order))
    rows = np.arange(len(order))
    last_resets = np.maximum.reduceat(np.where(values == UNRATE, rows, -1), starts)
    is_counted = rows > np.repeat(last_resets, lengths)
    if aggregate == SUM:
        totals = np.add.reduceat(np.where(is_counted, values, 0), starts)
    else:
        totals = np.maximum.reduceat(np.where(is_counted, values, MIN_RATING_VALUE), starts)
    totals = totals.clip(MIN_RATING_VALUE, -MIN_RATING_VALUE)
    totals[last_resets == starts + lengths - 1] = UNRATE
    combined = undated.take(order[starts])._replace(value=totals.astype(np.int32))
    batches = [combined, batch.take(~is_undated)]
    return EncodedEvents(*map(np.concatenate, zip(*batches, strict=True)))


def convert_to_totals(events: Events, aggregate: str) -> Events:
    """Give each rating its pair's total as of its time, so that `latest` yields the same ratings.

    Args:
        events: The events of stored histories, each user's in order of arrival.
        aggregate: The aggregate of the deployment that stored them.
    """
    if aggregate == LATEST:
        return events
    pairs = events.user.astype(np.int64) << 32 | events.item
    order = np.lexsort((events.time, pairs))  # stable, and the last key is primary
    values = events.value[order].astype(np.int64)
    is_rating = values >= MIN_RATING_VALUE
    is_start = ~is_rating | (np.diff(pairs[order], prepend=-1) != 0)
    segments = np.cumsum(is_start) - 1  # each has the ratings of one pair between two resets
    if aggregate == SUM:
        addends = np.where(is_rating, values, 0)
        sums = np.cumsum(addends)
        totals = sums - (sums - addends)[is_start][segments]
    else:
        offsets = segments << 32  # so that each segment exceeds the previous one
        totals = np.maximum.accumulate(values + offsets) - offsets
    total_values = events.value.copy()
    total_values[order[is_rating]] = totals[is_rating].clip(MIN_RATING_VALUE, -MIN_RATING_VALUE)
    return events._replace(value=total_values)
