"""Checks a ratings table's column mapping against a sample of its values.

The mapping is rejected if a positional default is implausible, or if a column that would be
ignored appears to hold the missing rating or time.
"""

import re
import time
from collections.abc import Callable, Mapping, Sequence
from difflib import get_close_matches
from itertools import product
from typing import Any

from sharding.domain.constants import MAX_RATING
from streamer.errors import BadInput
from streamer.files.formats.base import SAMPLE_SIZE, Table
from streamer.files.readers.locale_parsing import COMPACT_DATE, EXCEL_DAY_RANGE, is_excel_day
from streamer.formatting import format_value
from streamer.validation.column_mapping import (
    COLUMN_ALIASES,
    format_columns_option,
    is_attribute_name,
    is_standard_alias,
    normalize_name,
    split_words,
)
from streamer.validation.scalars import NULL_MARKERS

Sample = Sequence[str]  # the first values of a column, without nulls

_NUMBER = re.compile(r"[+\u2212-]?([0-9][0-9.,' \u00a0\u202f\u2019]*|[.,][0-9]+)([eE][+-]?\d+)?")
_DECIMAL = re.compile(r"-?\d\d?\.\d")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    r"((19|20)\d\d[/.-]\d\d?[/.-]\d\d?|\d\d?[/.-]\d\d?[/.-](19|20)\d\d|\d\d?/\d\d?/\d\d"
    rf"|([a-z]{{3,9}},? )?(\d\d?[ -]{_MONTH},?[ -]|{_MONTH} \d\d?,? )\d\d(\d\d)?)"
    r"($|[T ,]*\d\d?:|:\d)",
    re.IGNORECASE,
)
_UNIX_TIME = re.compile(r"([6-9]\d{8}|1\d{9})(\d{3}){0,3}(\.\d+)?")  # 1989 to 2033
_SECONDS_OR_MS = re.compile(r"(\d{10})(\d{3})?(\.\d+)?")
_MIN_RECENT_TIME_SECONDS = 1_100_000_000  # in 2004; serial ids often start at 1,000,000,000
_CLOCK_TIME = re.compile(r"\d+:\d\d(:\d\d(\.\d+)?)?( ?[ap]m)?", re.IGNORECASE)
_RATING_NAME = re.compile(r"rating|stars|score|^(is)?((dis)?liked?|recommended)$|^thumbs|^voted")
_RATING_TEXT = re.compile(
    r"\d\d?([.,]\d)? ?(stars?|(/|out of) ?(5|10)( stars)?)|[\u2605\u2606\u2b50]+", re.IGNORECASE
)
_RATING_WORDS = {"like", "dislike", "liked", "disliked", "up", "down", "positive", "negative"}
_TIME_WORDS = {"time", "date", "datetime", "timestamp", "ts", "dt", "day", "when", "at"}
_DURATION_WORDS = {"watch", "play", "dwell", "read", "load", "response", "elapsed", "total"}
# The last words in the names of an event's numeric dimensions and measures, which are no rating.
_CONTEXT_TEXT = """category brand store shop department aisle device platform os browser channel
    source country region city tenant type status group variant slot order rownum episode season
    day dow size width height amount total revenue tax duration ms key id"""
_CONTEXT_WORDS = frozenset(_CONTEXT_TEXT.split())
# Names that end like an attribute's, but denote a rating or a data warehouse's date.
_CODED_ROLE_NAME = re.compile(r"(rating|stars?|score)(num|number|code)|(date|time)(key|id)")


def check_column_mapping(
    table: Table, column_indexes: Mapping[str, int], overrides: Mapping[str, str]
) -> None:
    """Checks that a mapping does not misread a ratings table.

    Args:
        table: The table to sample.
        column_indexes: The result of `map_columns`.
        overrides: The `columns` option. The roles that it sets are not checked.

    Raises:
        BadInput: The mapping is implausible. The message suggests a `--columns` value.
    """
    missing_roles = {"rating", "time"} - {*column_indexes, *overrides}
    unused_indexes = [
        index for index in range(table.column_count) if index not in column_indexes.values()
    ]
    if table.column_names is None:
        samples = _format_samples(table.read_sample(range(table.column_count)))
        _check_positional_defaults(samples, column_indexes, overrides)
    elif missing_roles:
        unused_indexes = [
            index for index in unused_indexes if _is_candidate_name(table.column_names[index])
        ]
        raw_samples = table.read_sample(unused_indexes) if unused_indexes else {}
        for index, values in raw_samples.items():
            _check_nested_fields(table.column_names[index], values, missing_roles)
        samples = _format_samples(raw_samples)
    else:
        return
    inconclusive_indexes = [
        index for index in unused_indexes if _is_inconclusive(samples[index], missing_roles)
    ]
    if inconclusive_indexes:
        samples |= _format_samples(table.read_distinct_values(inconclusive_indexes))
    candidates: dict[str, int] = {}
    for index in unused_indexes:
        name = table.column_names[index] if table.column_names else None
        if (role := _infer_role(name, samples[index])) in missing_roles:
            candidates.setdefault(role, index)
    if candidates:
        raise BadInput(_describe_candidates(table.column_names, candidates, samples))


def _is_candidate_name(name: str) -> bool:
    is_coded_role = _CODED_ROLE_NAME.fullmatch("".join(split_words(name))) is not None
    return is_coded_role or not is_attribute_name(name)


def _check_nested_fields(name: str, values: Sequence[Any], missing_roles: set[str]) -> None:
    """Raises `BadInput` if the objects in the column `name` hold a missing rating or time."""
    keys = dict.fromkeys(str(key) for value in values if isinstance(value, dict) for key in value)
    for key, role in product(keys, sorted(missing_roles)):
        if normalize_name(key) in COLUMN_ALIASES[role][0].split():
            raise BadInput(
                f"the {role} appears to be in the nested field {format_value(f'{name}.{key}')}. "
                f"Pass {format_columns_option(f'{role}={name}.{key}')} to read it, or "
                f"{format_columns_option(f'{role}=none')} to ignore it."
            )


def _is_inconclusive(sample: Sample, missing_roles: set[str]) -> bool:
    """Whether only later rows can show the column's role, as in a file sorted by rating."""
    if not sample:
        return bool(missing_roles)
    return "rating" in missing_roles and all(_parse_number(value) == 1 for value in sample)


def _format_samples(raw_samples: Mapping[int, Sequence[Any]]) -> dict[int, Sample]:
    return {index: _format_sample(values) for index, values in raw_samples.items()}


def _format_sample(values: Sequence[Any]) -> Sample:
    texts = (
        str(value).strip() for value in values[:SAMPLE_SIZE] if not isinstance(value, list | dict)
    )
    return [text for text in texts if text and text not in NULL_MARKERS]


def _infer_role(name: str | None, sample: Sample) -> str:
    """Returns the role that an ignored column appears to have, or an empty string."""
    if _is_majority(_is_timestamp, sample) or (name and is_standard_alias("time", name)):
        return "time"
    if name is None:
        is_small = all(abs(_parse_number(value)) <= 10 for value in sample)
        return "rating" if is_small and len(set(sample)) > 1 else ""
    words = split_words(name)
    is_time_name = words[-1] in _TIME_WORDS and _DURATION_WORDS.isdisjoint(words)
    if is_time_name and _is_majority(_is_possible_date, sample):
        return "time"
    is_misspelling = get_close_matches(name.lower(), ["rating"], n=1, cutoff=0.8)
    if _RATING_NAME.search("".join(words)) or is_misspelling:
        return "rating"
    is_numeric = _is_majority(_is_rating, sample) and words[-1] not in _CONTEXT_WORDS
    if is_numeric and any(_parse_number(value) != 1 for value in sample):
        return "rating"
    if _is_majority(_RATING_TEXT.fullmatch, sample):
        return "rating"
    distinct_values = {value.lower() for value in sample}
    return "rating" if len(distinct_values) > 1 and distinct_values <= _RATING_WORDS else ""


def _describe_candidates(
    names: Sequence[str] | None, candidates: Mapping[str, int], samples: Mapping[int, Sample]
) -> str:
    causes = []
    settings = []
    for role, index in candidates.items():
        name = names[index] if names else ""
        label = format_value(name) if name else f"column {index + 1}"
        example = f" (such as {format_value(samples[index][0])})" if samples[index] else ""
        causes.append(f"no column is recognized as the {role}, but {label}{example} may be it")
        if role == "rating" and samples[index] and not _is_majority(_is_rating, samples[index]):
            causes[-1] += ", once you convert its values to numbers"
        is_shell_safe = re.fullmatch(r"[^\W\d][\w.-]*", name)
        settings.append(f"{role}={name if is_shell_safe else index + 1}")
    opt_out = ",".join(f"{role}=none" for role in candidates)
    return (
        f"{'; '.join(causes)}. Pass {format_columns_option(','.join(settings))} to read it, "
        f"or {format_columns_option(opt_out)} to ignore it."
    )


def _check_positional_defaults(
    samples: Mapping[int, Sample], column_indexes: Mapping[str, int], overrides: Mapping[str, str]
) -> None:
    for role, index in column_indexes.items():
        sample = samples[index]
        if role in overrides or not sample or (role == "time" and "dates" in overrides):
            continue
        is_misplaced_time = "time" not in {*column_indexes, *overrides} and _is_recent(sample)
        if is_misplaced_time or not _is_plausible(role, sample):
            option = format_columns_option(_suggest_positions(samples))
            raise BadInput(
                f"there is no header, and column {index + 1} (such as {format_value(sample[0])}) "
                f"is implausible as the {role}. Pass each column's position, for example "
                f"{option}, or {role}={index + 1} if it is the {role}."
            )


def _is_plausible(role: str, sample: Sample) -> bool:
    if role == "rating":
        return not _is_majority(lambda value: not _is_rating(value), sample)
    if role == "time":
        dated_values = [value for value in sample if value != "0"]
        return not _is_majority(_is_implausible_time, dated_values)
    is_decimal = all(map(_DECIMAL.fullmatch, sample))
    is_fractional = is_decimal and not all(value.endswith("0") for value in sample)
    return not is_fractional and not _is_majority(_DATE.match, sample)


def _suggest_positions(samples: Mapping[int, Sample]) -> str:
    """Returns a `--columns` value that maps each role to the first plausible unassigned column."""
    unassigned = dict(samples)
    predicates: dict[str, Callable[[Sample], bool]] = {
        "time": lambda sample: _is_majority(_is_timestamp, sample),
        "user": lambda sample: _is_plausible("user", sample),
        "item": lambda sample: _is_plausible("item", sample),
        "rating": lambda sample: _is_plausible("rating", sample) and not set(sample) <= {"0"},
    }
    positions = {"user": "N", "item": "N", "rating": "none", "time": "none"}
    for role, predicate in predicates.items():
        index = next((index for index, sample in unassigned.items() if predicate(sample)), None)
        if index is not None:
            positions[role] = str(index + 1)
            del unassigned[index]
    return ",".join(f"{role}={position}" for role, position in positions.items())


def _is_majority(predicate: Callable[[str], object], sample: Sample) -> bool:
    return sum(map(bool, map(predicate, sample))) * 2 > len(sample)


def _parse_number(text: str) -> float:
    """Returns the value of a plain number with either decimal mark, or NaN."""
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return float("nan")


def _is_rating(text: str) -> bool:
    is_number = _NUMBER.fullmatch(text) and not _DATE.match(text)
    return bool(is_number) and not abs(_parse_number(text)) > MAX_RATING


def _is_timestamp(text: str) -> bool:
    return bool(_DATE.match(text) or _UNIX_TIME.fullmatch(text) or COMPACT_DATE.fullmatch(text))


def _is_recent(sample: Sample) -> bool:
    """Whether every value is a compact date or a recent Unix time, which ids rarely all are."""

    def is_recent_unix_time(text: str) -> bool:
        match = _SECONDS_OR_MS.fullmatch(text)
        return match is not None and _MIN_RECENT_TIME_SECONDS <= int(match[1]) <= time.time()

    return all(map(is_recent_unix_time, sample)) or all(map(COMPACT_DATE.fullmatch, sample))


def _is_possible_date(text: str) -> bool:
    """Whether the text may be a date in some format, unlike "Mon", "2 days", "10:30" or "12"."""
    if _CLOCK_TIME.fullmatch(text) or _parse_number(text) < EXCEL_DAY_RANGE.start:
        return False
    return sum(map(str.isdigit, text)) >= 4


def _is_implausible_time(text: str) -> bool:
    number = _parse_number(text)
    is_small = abs(number) < 10**8 and not is_excel_day(number) and not COMPACT_DATE.fullmatch(text)
    return is_small or not any(map(str.isdigit, text))
