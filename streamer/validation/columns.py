"""Vectorized validation of whole columns, by the rules of `scalars`.

Each function converts the clearly valid entries with numpy, and passes every other entry to the
scalar parser, which either accepts it or supplies the error message.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any
from uuid import UUID

import numpy as np
from numpy.typing import NDArray

from sharding.domain.arrays import BoolArray, Float64Array, Int32Array, Int64Array
from sharding.domain.constants import MAX_RATING, SCALE, UNDATED
from sharding.domain.events import Events
from streamer.clock import EPOCH, MILLISECOND, get_time_ms
from streamer.errors import BadInput
from streamer.validation import scalars
from streamer.validation.scalars import NANOSECONDS_PER_MS, UnixTimeUnit

Column = Sequence[Any] | NDArray[Any]
RowErrors = dict[int, str]  # error messages by 0-based row index

_MAX_UTF8_CHARACTER_BYTES = 4
_EXACT_FLOAT_LIMIT = 2**53  # float64 represents every integer of a smaller magnitude
_ALL_UNIX_UNITS = (*scalars.UNIX_UNITS, UnixTimeUnit(magnitude_limit=2**64, nanoseconds=1))


class InvalidRowError(BadInput):
    """The first invalid entry of a column.

    Attributes:
        row: The 0-based row index. The message counts rows from 1.
        reason: The message without the row number.
    """

    def __init__(self, row: int, reason: str) -> None:
        super().__init__(f"row {row + 1}: {reason}")
        self.row = row
        self.reason = reason


def parse_events(users: Column, items: Column, ratings: Column, times: Column | None) -> Events:
    """Validate parallel columns and convert them to rating events.

    Args:
        users: The user id of each event.
        items: The item id of each event.
        ratings: The rating of each event.
        times: The time of each event, or None if all events are undated.

    Returns:
        One event for each row, in row order.

    Raises:
        InvalidRowError: An entry is invalid.
    """
    times_ms = np.full(len(users), UNDATED) if times is None else parse_times(times)
    return Events.from_columns(
        users=parse_ids(users, "user"),
        items=parse_ids(items, "item"),
        values=parse_ratings(ratings),
        times=times_ms,
    )


def parse_ids(column: Column, field_name: str, row_errors: RowErrors | None = None) -> list[str]:
    """Apply `scalars.parse_id` to a column.

    Args:
        column: The ids.
        field_name: The name of the column in error messages, such as "user".
        row_errors: If not None, receives the error of each invalid row, and nothing is raised.

    Returns:
        The ids as strings, with "" in invalid rows.

    Raises:
        InvalidRowError: An entry is invalid and `row_errors` is None.
    """
    ids: list[Any] = column.tolist() if isinstance(column, np.ndarray) else list(column)
    with suppress(TypeError, ValueError):  # mixed types, or an integer too long for `str`
        needs_conversion = ids and type(ids[0]) in (int, UUID) and has_only_types(ids, int, UUID)
        strings = list(map(str, ids)) if needs_conversion else ids
        if (
            "".join(strings).isprintable()
            and all(strings)
            and has_only_types(strings, str)
            and max(map(len, strings), default=0)
            <= scalars.MAX_ID_BYTES // _MAX_UTF8_CHARACTER_BYTES
        ):
            return strings
    parse_scalar = partial(scalars.parse_id, field_name=field_name)
    return [_parse_entry(parse_scalar, ids, row, row_errors) or "" for row in range(len(ids))]


def parse_ratings(column: Column, row_errors: RowErrors | None = None) -> Int32Array:
    """Apply `scalars.parse_rating` to a column.

    Args:
        column: The ratings.
        row_errors: If not None, receives the error of each invalid row, and nothing is raised.

    Returns:
        The ratings in thousandths, with 0 in invalid rows.

    Raises:
        InvalidRowError: An entry is invalid and `row_errors` is None.
    """
    ratings = _convert_to_numeric(column).astype(np.float64)
    thousandths: Float64Array = np.rint(ratings.clip(-MAX_RATING, MAX_RATING) * SCALE)
    is_parsed = (np.abs(ratings) <= MAX_RATING) & ((thousandths != 0) | (ratings == 0))
    _parse_remaining_rows(thousandths, is_parsed, scalars.parse_rating, column, row_errors)
    return thousandths.astype(np.int32)


def parse_times(column: Column, row_errors: RowErrors | None = None) -> Int64Array:
    """Apply `scalars.parse_event_time` to a column.

    Args:
        column: The event times. None and NaT mark undated events.
        row_errors: If not None, receives the error of each invalid row, and nothing is raised.

    Returns:
        Milliseconds since the Unix epoch or `UNDATED`, with 0 in invalid rows.

    Raises:
        InvalidRowError: An entry is invalid and `row_errors` is None.
    """
    if isinstance(column, np.ndarray) and column.dtype.kind == "M":
        is_undated = np.isnat(column)
        times_ms = np.where(is_undated, UNDATED, column.astype("M8[ms]").view(np.int64))
        is_parsed = _is_in_time_range(times_ms) | is_undated
    elif (iso_times_ms := _convert_iso_times(column)) is not None:
        times_ms = iso_times_ms
        is_parsed = _is_in_time_range(times_ms)
    else:
        unix_times = _convert_to_numeric(column)
        if unix_times.dtype.kind == "f":
            is_exact = np.abs(unix_times) < _EXACT_FLOAT_LIMIT
            is_integer = is_exact & (unix_times == np.floor(unix_times))
            unix_times = np.where(is_integer, unix_times, 0).astype(np.int64)
        else:
            is_integer = np.ones(len(unix_times), np.bool_)
        times_ms = _convert_unix_times_to_ms(unix_times)
        is_parsed = is_integer & _is_in_time_range(times_ms)
    _parse_remaining_rows(times_ms, is_parsed, scalars.parse_event_time, column, row_errors)
    return times_ms


def has_only_types(column: Sequence[Any], *types: type) -> bool:
    """Return whether the exact type of every entry is in `types`. Subclasses do not match."""
    return set(map(type, column)).issubset(types)


def _convert_iso_times(column: Column) -> Int64Array | None:
    """Return milliseconds if every entry is ISO 8601 text with a time zone, or else None."""
    if not len(column) or type(column[0]) is not str:
        return None
    try:  # a naive time, which includes every number that reads as a date, raises TypeError
        times_ms = [(datetime.fromisoformat(text) - EPOCH) // MILLISECOND for text in column]
    except (TypeError, ValueError):
        return None
    return np.array(times_ms, np.int64)


def _convert_unix_times_to_ms(unix_times: Int64Array) -> Int64Array:
    """Infer each entry's unit. Units finer than the largest entry's are not evaluated."""
    max_magnitude = max(int(unix_times.max(initial=0)), -int(unix_times.min(initial=0)))
    finest_index = next(
        index for index, unit in enumerate(_ALL_UNIX_UNITS) if max_magnitude < unit.magnitude_limit
    )
    times_ms = _scale_to_ms(unix_times, _ALL_UNIX_UNITS[finest_index])
    for unit in reversed(_ALL_UNIX_UNITS[:finest_index]):
        has_unit = (-unit.magnitude_limit < unix_times) & (unix_times < unit.magnitude_limit)
        times_ms = np.where(has_unit, _scale_to_ms(unix_times, unit), times_ms)
    return times_ms


def _scale_to_ms(unix_times: Int64Array, unit: UnixTimeUnit) -> Int64Array:
    if unit.nanoseconds >= NANOSECONDS_PER_MS:
        return unix_times * (unit.nanoseconds // NANOSECONDS_PER_MS)
    return unix_times // (NANOSECONDS_PER_MS // unit.nanoseconds)


def _is_in_time_range(times_ms: Int64Array) -> BoolArray:
    max_time_ms = get_time_ms() + scalars.MAX_CLOCK_LEAD_MS
    return (times_ms >= scalars.MIN_TIME_MS) & (times_ms <= max_time_ms)


def _convert_to_numeric(column: Column) -> NDArray[Any]:
    """Return the column as int64 or float64, or all NaN if any entry is not a number."""
    if not isinstance(column, np.ndarray) and has_only_types(column, int, float):
        column = np.array(column)
    if not isinstance(column, np.ndarray) or column.dtype.kind not in "iuf":
        return np.full(len(column), np.nan)
    return column.astype(np.int64 if np.can_cast(column.dtype, np.int64) else np.float64)


def _parse_remaining_rows(
    output: NDArray[Any],
    is_parsed: BoolArray,
    parse_scalar: Callable[[Any], int],
    column: Column,
    row_errors: RowErrors | None,
) -> None:
    """Overwrite `output` with the result of `parse_scalar` wherever `is_parsed` is false."""
    if not is_parsed.all():
        rows = np.flatnonzero(~is_parsed).tolist()
        output[rows] = [_parse_entry(parse_scalar, column, row, row_errors) for row in rows]


def _parse_entry(
    parse_scalar: Callable[[Any], Any], column: Column, row: int, row_errors: RowErrors | None
) -> Any:
    value = column[row]
    try:
        return parse_scalar(value.item() if isinstance(value, np.number | np.bool_) else value)
    except BadInput as error:
        if row_errors is None:
            raise InvalidRowError(row, str(error)) from None
        row_errors[row] = str(error)
        return 0
