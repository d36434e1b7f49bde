"""Columnar event batches."""

import numpy as np
import pytest

from sharding.domain.constants import UNDATED
from sharding.domain.events import Events

ROWS = [("b", "x", 1000, 10), ("a", "y", 2000, UNDATED), ("b", "y", 3000, UNDATED)]


def convert_to_rows(events):
    columns = zip(events.user, events.item, events.value, events.time, strict=True)
    return [
        (events.users[user], events.items[item], value, time) for user, item, value, time in columns
    ]


@pytest.fixture
def events():
    """ROWS with dictionary-encoded ids, one of which is unused."""
    return Events(
        users=["a", "b", "unused"],
        items=["x", "y"],
        user=np.array([1, 0, 1], np.int32),
        item=np.array([0, 1, 1], np.int32),
        value=np.array([1000, 2000, 3000], np.int32),
        time=np.array([10, UNDATED, UNDATED], np.int64),
    )


def test_from_columns_uses_kernel_dtypes():
    events = Events.from_columns(*zip(*ROWS, strict=True))
    assert convert_to_rows(events) == ROWS
    assert events.size == 3
    assert events.user.dtype == events.item.dtype == events.value.dtype == np.int32
    assert events.time.dtype == np.int64


@pytest.mark.parametrize(
    "rows", [slice(0, 3, 2), np.array([True, False, True]), np.array([0, 2])], ids=repr
)
def test_take_keeps_one_id_per_selected_event(events, rows):
    selection = events.take(rows)
    assert convert_to_rows(selection) == [ROWS[0], ROWS[2]]
    assert selection.users == ["b", "b"]


def test_concatenate_keeps_batch_order(events):
    batches = [events.take(slice(2, 3)), events.take(slice(0, 0)), events.take(slice(0, 2))]
    assert convert_to_rows(Events.concatenate(batches)) == [ROWS[2], ROWS[0], ROWS[1]]


def test_fill_missing_times_replaces_only_undated_times(events):
    assert events.fill_missing_times(99).time.tolist() == [10, 99, 99]
    assert events.fill_missing_times(np.array([1, 2, 3])).time.tolist() == [10, 2, 3]
    assert convert_to_rows(events) == ROWS
