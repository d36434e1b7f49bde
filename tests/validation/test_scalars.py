"""Validation of ids, ratings and times, as scalars and as columns."""

from datetime import date, datetime, timedelta, timezone

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sharding.domain.constants import UNDATED
from streamer.clock import get_time_ms
from streamer.errors import BadInput
from streamer.formatting import format_timestamp
from streamer.validation import columns, scalars

TIME_MS = 1_700_000_000_000
deterministic = settings(max_examples=200, deadline=None, derandomize=True, database=None)


def test_parse_id_returns_a_string():
    ids = ["007", 7, np.int8(7), 10**30, "é" * 128]
    assert list(map(scalars.parse_id, ids)) == ["007", "7", "7", "1" + "0" * 30, "é" * 128]


def test_parse_rating_returns_thousandths():
    ratings = [4.5, "3", 0, -1e6, 0.0006]
    assert list(map(scalars.parse_rating, ratings)) == [4500, 3000, 0, -(10**9), 1]


@pytest.mark.parametrize(
    "value",
    [
        *(1_700_000_000 * 1000**power for power in range(4)),
        "1700000000.0004",
        "2023-11-14T22:13:20Z",
        "2023-11-14 22:13:20",
        datetime(2023, 11, 14, 23, 13, 20, tzinfo=timezone(timedelta(hours=1))),
        np.datetime64("2023-11-14T22:13:20"),
    ],
)
def test_parse_date_accepts_each_format(value):
    assert scalars.parse_date(value) == TIME_MS


def test_time_conversion_handles_dates_none_and_milliseconds():
    assert scalars.parse_date(date(1970, 1, 2)) == scalars.parse_date("1970-01-02") == 86_400_000
    assert scalars.parse_event_time(None) == UNDATED
    assert format_timestamp(TIME_MS + 7) == "2023-11-14T22:13:20.007Z"


@pytest.mark.parametrize(
    ("parse_value", "invalid_values"),
    [
        (scalars.parse_id, [None, "", "é" * 129, "a\n", "\x85", "\ud800", 1.0, True, 10**5000]),
        (scalars.parse_rating, [None, "", "x", True, float("nan"), 1e6 + 1, 0.0004, 10**400, [1]]),
        (scalars.parse_date, ["2001", "20010101", "soon", True, float("nan"), 10**30, [1]]),
        (scalars.parse_event_time, [get_time_ms() + 2 * scalars.MAX_CLOCK_LEAD_MS]),
    ],
    ids=["id", "rating", "date", "event time"],
)
def test_scalar_parser_rejects_invalid_values(parse_value, invalid_values):
    for value in invalid_values:
        with pytest.raises(BadInput):
            parse_value(value)


BOUNDARIES = st.sampled_from([0, 10**6, 10**11, 10**14, 10**17, 2**53, 2**63 - 2])
NEAR_BOUNDARIES = st.builds(
    lambda boundary, step, sign: sign * (boundary + step),
    BOUNDARIES,
    st.integers(-1, 1),
    st.sampled_from([1, -1]),
)
INTEGERS = NEAR_BOUNDARIES | st.integers(-(2**63), 2**63 - 1) | st.integers(0, 17 * 10**8)
FLOATS = st.floats() | st.floats(-5, 5) | INTEGERS.map(float)
STRINGS = st.text(max_size=4) | st.text("aé😀", min_size=60, max_size=70) | INTEGERS.map(str)
MIXED_VALUES = INTEGERS | FLOATS | STRINGS | st.integers() | st.none() | st.booleans() | st.dates()
COLUMNS = st.one_of(
    *(
        st.lists(values, max_size=6)
        for values in (INTEGERS, FLOATS, INTEGERS | FLOATS, STRINGS, MIXED_VALUES)
    ),
    st.lists(INTEGERS, max_size=6).map(lambda column: np.array(column, np.int64)),
    st.lists(INTEGERS.map(abs), max_size=6).map(lambda column: np.array(column, np.uint64)),
    st.lists(FLOATS, max_size=6).map(np.array),
    st.lists(st.floats(width=32), max_size=6).map(lambda column: np.array(column, np.float32)),
)
PARSERS = {
    "id": (
        lambda column, row_errors: columns.parse_ids(column, "id", row_errors),
        scalars.parse_id,
    ),
    "rating": (columns.parse_ratings, scalars.parse_rating),
    "time": (columns.parse_times, scalars.parse_event_time),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("field_name", PARSERS)
@deterministic
@given(column=COLUMNS)
def test_column_parser_agrees_with_scalar_parser(field_name, column):
    parse_column, parse_value = PARSERS[field_name]
    expected_values = {}
    expected_errors = {}
    for row, value in enumerate(column.tolist() if isinstance(column, np.ndarray) else column):
        try:
            expected_values[row] = parse_value(value)
        except BadInput as error:
            expected_errors[row] = str(error)
    row_errors = {}
    result = parse_column(column, row_errors)
    assert row_errors == expected_errors
    assert {row: result[row] for row in expected_values} == expected_values
    if expected_errors:
        with pytest.raises(columns.InvalidRowError, match=f"^row {min(expected_errors) + 1}: "):
            parse_column(column, None)


@deterministic
@given(st.lists(st.none() | st.datetimes(max_value=datetime(2020, 1, 1)), max_size=5))
def test_datetime64_column_agrees_with_scalar_parser(datetimes):
    column = np.array(datetimes, "datetime64[us]")
    assert columns.parse_times(column).tolist() == list(map(scalars.parse_event_time, datetimes))
