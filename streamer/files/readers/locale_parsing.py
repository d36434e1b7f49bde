"""Normalizing locale-dependent numbers and dates.

The format of an ambiguous cell, such as `1,250` or `01/02/2020`, is inferred from its column.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from streamer.formatting import format_value
from streamer.validation.column_mapping import format_columns_option
from streamer.validation.columns import RowErrors

EXCEL_DAY_RANGE = range(25_569, 60_000)  # the serial day numbers of 1970 to 2064
_EXCEL_EPOCH = datetime(1899, 12, 30)
_MAX_DATE_LENGTH = 80
_PLAIN_NUMBER = re.compile(r"[+-]?[0-9]{1,19}(\.[0-9]*)?")
_YEAR_LIKE = re.compile(r"(19|20)\d\d(\d\d){0,2}")
COMPACT_DATE = re.compile(r"((?:19|20)\d\d)(0[1-9]|1[0-2])([0-3]\d)")
_YEAR_LAST_DATE = re.compile(
    r"(?P<first>\d\d?)(?P<separator>[/.-]) ?(?P<second>\d\d?)(?P=separator) ?"
    r"(?P<year>\d{4}|(?<!-)\d\d)(?!\d)(?P<time>.*)"
)
_UNAMBIGUOUS_DATE = re.compile(r"\d{4}[/.-]|.*\b[A-Za-z]{3}")  # year first, or a month's name
_NULL_TIMES = {"null", "none", "nan", "nat", "na", "n/a", "\\n"}
_GROUP_SEPARATOR = "[ \u00a0\u202f'\u2019]"
_GROUPED_INTEGER = re.compile(rf"[1-9]\d{{0,2}}(([,.]|{_GROUP_SEPARATOR})\d{{3}}){{2,}}")
_POINT_DECIMAL = re.compile(rf"[+-]?([1-9]\d{{0,2}}((,|{_GROUP_SEPARATOR})\d{{3}})+|\d*)(\.\d+)?")
_COMMA_DECIMAL = re.compile(rf"[+-]?([1-9]\d{{0,2}}((\.|{_GROUP_SEPARATOR})\d{{3}})+|\d*)(,\d+)?")


class AmbiguousFormatError(Exception):
    """No cell determines the column's format, so skipping rows cannot resolve the error.

    Attributes:
        index: The index of a value that shows the ambiguity.
        reason: A message that starts with that value and ends with the options that resolve it.
    """

    def __init__(self, index: int, reason: str) -> None:
        self.index = index
        self.reason = reason


class _DecimalMatch(NamedTuple):
    """The decimal marks with which a text is a valid number."""

    point: bool
    comma: bool


def normalize_numbers(
    values: Sequence[Any], *, decimal: str | None, delimiter: str, errors: RowErrors
) -> list[Any]:
    """Rewrites text such as `4,5` or `13,883` in Python's number syntax.

    Args:
        values: The distinct values of a column. Those that are not text are unchanged.
        decimal: "comma" or "point", or None to infer the decimal mark.
        delimiter: The file's delimiter, which is evidence of its locale.
        errors: Receives, by index, the reason for each value that has the other decimal mark.

    Returns:
        The values, in the same order.

    Raises:
        AmbiguousFormatError: `decimal` is None and cannot be inferred.
    """
    normalized = [
        value.replace("\u2212", "-") if isinstance(value, str) else value for value in values
    ]
    matches = {
        index: _DecimalMatch(
            point=bool(_POINT_DECIMAL.fullmatch(value)), comma=bool(_COMMA_DECIMAL.fullmatch(value))
        )
        for index, value in enumerate(normalized)
        if isinstance(value, str) and not value.isdigit()
    }
    if decimal is None:
        decimal = _infer_decimal_mark(normalized, matches, delimiter)
    is_comma = decimal == "comma"
    grouping = re.compile(r"[^\d+,-]" if is_comma else r"[^\d+.-]")
    for index, match in matches.items():
        text = normalized[index]
        is_valid = match.comma if is_comma else match.point
        if is_valid:
            normalized[index] = grouping.sub("", text).replace(",", ".")
        elif match.point or match.comma:
            errors[index] = f"the column uses a decimal {decimal}, got {format_value(text)}"
    return normalized


def normalize_times(
    values: Sequence[Any], *, date_format: str | None, has_unix_times: bool
) -> list[Any]:
    """Converts text that denotes one instant to a number, a datetime or ISO 8601 text.

    Args:
        values: The distinct values of a column. Those that are not text are unchanged.
        date_format: "dmy", "mdy", "excel", "unix" or "days", or None to infer the format.
        has_unix_times: Whether other rows of the column were already parsed as Unix times.

    Returns:
        The values in the same order, with None for a null marker. Unrecognized text remains
        text, for validation to reject.

    Raises:
        AmbiguousFormatError: The format is neither specified nor inferable.
    """
    texts = {
        index: _remove_digit_grouping(value.strip())
        for index, value in enumerate(values)
        if isinstance(value, str)
    }
    numbers = {index: text for index, text in texts.items() if _PLAIN_NUMBER.fullmatch(text)}
    if date_format in ("excel", "unix", "days"):  # the caller converts days from seconds
        number_format = "excel" if date_format == "excel" else "unix"
    else:
        number_format = "unix" if has_unix_times else _infer_number_format(numbers)
    date_order = date_format if date_format in ("dmy", "mdy") else _infer_date_order(texts)

    normalized = list(values)
    for index, text in texts.items():
        if not text or text.lower() in _NULL_TIMES:
            normalized[index] = None
        elif index not in numbers:
            normalized[index] = _parse_datetime(text, date_order) or text
        elif number_format == "compact":
            normalized[index] = COMPACT_DATE.sub(r"\1-\2-\3", text)
        elif number_format == "excel":
            with suppress(OverflowError):
                normalized[index] = _EXCEL_EPOCH + timedelta(seconds=round(float(text) * 86_400))
        elif number_format == "unix":
            may_be_date = date_format != "unix" and COMPACT_DATE.fullmatch(text)
            normalized[index] = int(text) if text.isdigit() and not may_be_date else text
    return normalized


def is_excel_day(number: float) -> bool:
    """Whether `number` is a plausible spreadsheet day number."""
    return EXCEL_DAY_RANGE.start <= number < EXCEL_DAY_RANGE.stop


def _infer_decimal_mark(
    values: Sequence[Any], matches: Mapping[int, _DecimalMatch], delimiter: str
) -> str:
    distinct_matches = set(matches.values())
    if _DecimalMatch(point=True, comma=False) in distinct_matches:
        return "point"
    if _DecimalMatch(point=False, comma=True) in distinct_matches:
        return "comma"
    # Semicolons suggest a European spreadsheet, in which a point may separate thousands.
    ambiguous_marks = ",." if delimiter == ";" else ","
    for index, match in matches.items():
        if match.point and match.comma and any(mark in values[index] for mark in ambiguous_marks):
            raise AmbiguousFormatError(
                index,
                f"{format_value(values[index])} may have a decimal mark or a thousands separator. "
                f"Pass {format_columns_option('decimal=comma', 'decimal=point')}.",
            )
    return "point"


def _remove_digit_grouping(text: str) -> str:
    return re.sub(r"\D", "", text) if _GROUPED_INTEGER.fullmatch(text) else text


def _infer_number_format(numbers: Mapping[int, str]) -> str:
    """Returns "compact" (20200131), "unix", or "year", which validation later rejects."""
    if all(map(COMPACT_DATE.fullmatch, numbers.values())):
        return "compact"
    if all(map(_YEAR_LIKE.fullmatch, numbers.values())):
        return "year"
    if all(is_excel_day(float(text)) for text in numbers.values()):
        index, text = next(iter(numbers.items()))
        raise AmbiguousFormatError(
            index,
            f"{text} may be a spreadsheet day number or a Unix time. "
            f"Pass {format_columns_option('dates=excel', 'dates=unix')}.",
        )
    return "unix"


def _infer_date_order(texts: Mapping[int, str]) -> str:
    """Returns "dmy" or "mdy", according to the dates that have a field above 12."""
    day_first_indexes = []
    month_first_indexes = []
    ambiguous_indexes = []
    for index, text in texts.items():
        if match := _YEAR_LAST_DATE.fullmatch(text):
            first = int(match["first"])
            second = int(match["second"])
            if second <= 12 < first <= 31:
                day_first_indexes.append(index)
            elif first <= 12 < second <= 31:
                month_first_indexes.append(index)
            elif first != second and max(first, second) <= 12:
                ambiguous_indexes.append(index)
    hint = f"Pass {format_columns_option('dates=dmy', 'dates=mdy')}."
    if day_first_indexes and month_first_indexes:
        day_first = format_value(texts[day_first_indexes[0]])
        month_first = format_value(texts[month_first_indexes[0]])
        reason = f"{day_first} has the day first, but {month_first} has the month first. {hint}"
        raise AmbiguousFormatError(day_first_indexes[0], reason)
    if ambiguous_indexes and not day_first_indexes and not month_first_indexes:
        index = ambiguous_indexes[0]
        reason = f"{format_value(texts[index])} may have the day or the month first. {hint}"
        raise AmbiguousFormatError(index, reason)
    return "dmy" if day_first_indexes else "mdy"


def _parse_datetime(text: str, date_order: str) -> datetime | None:
    with suppress(ValueError):
        return datetime.fromisoformat(text)
    if match := _YEAR_LAST_DATE.fullmatch(text):
        day = match["first" if date_order == "dmy" else "second"]
        month = match["second" if date_order == "dmy" else "first"]
        year = match["year"]
        if len(year) != 4:
            year = str(datetime.strptime(year, "%y").year)
        text = f"{year}-{month:0>2}-{day:0>2}{match['time']}"
        with suppress(ValueError):
            return datetime.fromisoformat(text)
    elif not _UNAMBIGUOUS_DATE.match(text):
        return None
    return _parse_with_dateutil(text) if len(text) <= _MAX_DATE_LENGTH else None


def _parse_with_dateutil(text: str) -> datetime | None:
    from dateutil import parser  # imported here for start-up time

    text = re.sub(r"\b(UTC|GMT) ?(?=[+-]\d)", "", text)  # dateutil reads GMT+2 as UTC-02:00
    with suppress(ValueError, OverflowError):
        # Missing fields come from the default, so an incomplete date gives two different results.
        parsed = parser.parse(text, default=datetime(2000, 1, 1), tzinfos=_get_utc_offset)
        reparsed = parser.parse(text, default=datetime(2004, 3, 3), tzinfos=_get_utc_offset)
        # dateutil swaps the month and the day if the month is above 12.
        year_first = re.match(r"\d{4}[/.-](?P<month>\d+)", text)
        is_swapped = year_first and int(year_first["month"]) != parsed.month
        if parsed == reparsed and not is_swapped:
            return parsed
    return None


def _get_utc_offset(zone_name: str | None, offset_seconds: int | None) -> int:
    if offset_seconds is None and zone_name:
        raise ValueError("a time zone abbreviation such as CST is ambiguous")
    return offset_seconds or 0
