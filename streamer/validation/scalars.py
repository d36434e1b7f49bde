"""Validation of a single id, rating or time."""

import re
from datetime import UTC, date, datetime
from numbers import Integral
from typing import Any, NamedTuple
from uuid import UUID

from sharding.domain.constants import MAX_RATING, SCALE, UNDATED
from streamer.clock import EPOCH, MILLISECOND, get_time_ms
from streamer.errors import BadInput
from streamer.formatting import format_timestamp, format_value


class UnixTimeUnit(NamedTuple):
    """A unit of Unix times, which is inferred from their magnitude."""

    magnitude_limit: int  # exclusive
    nanoseconds: int  # the duration of the unit


MAX_ID_BYTES = 256
# An event that is dated further in the future could not be superseded by a new event.
MAX_CLOCK_LEAD_MS = 86_400_000
MIN_TIME_MS = (datetime.min.replace(tzinfo=UTC) - EPOCH) // MILLISECOND
MAX_TIME_MS = (datetime.max.replace(tzinfo=UTC) - EPOCH) // MILLISECOND
NANOSECONDS_PER_MS = 10**6
UNIX_SECONDS_LIMIT = 10**11
# The first unit whose limit exceeds a time's magnitude applies. Larger times are in nanoseconds.
UNIX_UNITS = (
    UnixTimeUnit(magnitude_limit=UNIX_SECONDS_LIMIT, nanoseconds=10**9),
    UnixTimeUnit(magnitude_limit=10**14, nanoseconds=10**6),
    UnixTimeUnit(magnitude_limit=10**17, nanoseconds=10**3),
)

# The strings that databases, data frames, spreadsheets and programs write for a missing value.
NULL_MARKERS = frozenset(
    r"""NA na N/A n/a #N/A #NA <NA> NULL Null null (null) (NULL) <null> [NULL] \N NaN nan NAN NaT
    None none NONE (none) nil NIL <nil> undefined UNDEFINED Undefined #DIV/0! #NAME? #NULL! #NUM!
    #REF! #VALUE! - ?""".split()  # noqa: SIM905
) | {"(not set)"}
INVALID_ID_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_DECIMAL_PATTERN = re.compile(r"[+-]?[0-9]{1,30}(\.[0-9]*)?")
_COMPACT_DATE_PATTERN = re.compile(r"(19|20)\d\d((0[1-9]|1[0-2])([0-3]\d)?)?")


def parse_id(value: object, field_name: str = "id") -> str:
    """Validate an id and convert it to a string.

    Args:
        value: A string, an integer or a UUID.
        field_name: The name of the value in error messages, such as "user".

    Returns:
        A plain `str`, even if `value` is an instance of a subclass.

    Raises:
        BadInput: `value` is None, has another type, contains a control character or a surrogate,
            or is not 1 to `MAX_ID_BYTES` bytes long in UTF-8.
    """
    if not isinstance(value, str):
        if value is None:
            raise BadInput(f"the {field_name} is missing")
        if isinstance(value, UUID):
            return str(value)
        if isinstance(value, bool) or not isinstance(value, Integral):
            raise BadInput(f"the {field_name} {format_value(value)} must be a string or an integer")
        if abs(int(value)) >= 10**MAX_ID_BYTES:
            raise BadInput(f"the {field_name} must be 1 to {MAX_ID_BYTES} bytes long")
        value = str(value)
    if INVALID_ID_CHARACTERS.search(value):
        raise BadInput(
            f"the {field_name} {format_value(value)} contains a control character or "
            "invalid Unicode"
        )
    if not 1 <= len(value.encode()) <= MAX_ID_BYTES:
        raise BadInput(
            f"the {field_name} {format_value(value)} must be 1 to {MAX_ID_BYTES} bytes long"
        )
    return str.__str__(value)  # msgspec cannot encode subclasses, such as `numpy.str_`


def parse_rating(value: Any) -> int:
    """Validate a rating and convert it to fixed point.

    Args:
        value: Any value that `float` accepts, except a boolean.

    Returns:
        The rating in thousandths.

    Raises:
        BadInput: `value` is None, is not a number, exceeds `MAX_RATING` in magnitude, or is
            nonzero but would round to 0.
    """
    if value is None:
        raise BadInput("the rating is missing")
    try:
        rating = float(value)
    except OverflowError:
        rating = float("inf")
    except (TypeError, ValueError):
        rating = float("nan")
    if rating != rating or isinstance(value, bool):  # only NaN differs from itself
        raise BadInput(f"the rating {format_value(value)} is not a number")
    if abs(rating) > MAX_RATING:
        raise BadInput(f"the rating {format_value(value)} is not within ±{MAX_RATING:,}")
    thousandths = round(rating * SCALE)
    if rating and not thousandths:
        raise BadInput(
            f"the rating {format_value(value)} would round to 0: ratings are stored with 3 decimals"
        )
    return thousandths


def parse_date(value: Any) -> int:
    """Validate a point in time and convert it to a timestamp.

    Args:
        value: An ISO 8601 string, a Unix time in any of `UNIX_UNITS` or in nanoseconds, a `date`,
            a `datetime` or a `numpy.datetime64`. A time without a time zone is in UTC.

    Returns:
        Milliseconds since the Unix epoch.

    Raises:
        BadInput: `value` cannot be parsed, is ambiguous, or is outside the years 1 to 9999.
    """
    try:
        time_ms = _convert_to_ms(value)
    except BadInput:
        raise
    except (TypeError, ValueError, OverflowError):
        raise BadInput(
            f"the time {format_value(value)} is neither ISO 8601 (2001-01-31T12:00:00Z) nor "
            "a Unix time"
        ) from None
    if not MIN_TIME_MS <= time_ms <= MAX_TIME_MS:
        raise BadInput(f"the time {format_value(value)} is not within the years 1 to 9999")
    return time_ms


def parse_event_time(value: object) -> int:
    """Validate the time of an event.

    Args:
        value: None, or any value that `parse_date` accepts.

    Returns:
        Milliseconds since the Unix epoch, or `UNDATED` for None.

    Raises:
        BadInput: `parse_date` rejects `value`, or it is over `MAX_CLOCK_LEAD_MS` in the future.
    """
    if value is None:
        return UNDATED
    time_ms = parse_date(value)
    if time_ms > get_time_ms() + MAX_CLOCK_LEAD_MS:
        raise BadInput(
            f"the time {format_value(value)} ({format_timestamp(time_ms)}) is more than a day ahead"
        )
    return time_ms


def _convert_to_ms(value: Any) -> int:
    if type(value) is int and 0 <= value < UNIX_SECONDS_LIMIT:  # fast path for the common case
        return value * 1000
    if isinstance(value, str):
        text = value.strip()
        if _COMPACT_DATE_PATTERN.fullmatch(text):
            raise BadInput(
                f"the time {format_value(value)} is ambiguous: use a date such as 2001-01-31, "
                "or a full Unix time"
            )
        if _DECIMAL_PATTERN.fullmatch(text):
            value = float(text) if "." in text else int(text)
        else:
            value = datetime.fromisoformat(text)
    elif type(value).__name__ == "datetime64":  # compared by name to avoid importing numpy
        value = value.astype("datetime64[ms]").item()
    if isinstance(value, date):
        if not isinstance(value, datetime):
            value = datetime(value.year, value.month, value.day)
        return int((value.replace(tzinfo=value.tzinfo or UTC) - EPOCH) // MILLISECOND)
    if isinstance(value, bool):
        raise TypeError
    unit_ns = next(
        (unit.nanoseconds for unit in UNIX_UNITS if abs(value) < unit.magnitude_limit), 1
    )
    if isinstance(value, Integral) or value == int(value):
        return int(value) * unit_ns // NANOSECONDS_PER_MS
    # Round to microseconds before truncating, because 0.007 s may be stored as 0.00699... s.
    microseconds = round(value * unit_ns / 1000)
    return int(microseconds // 1000)
