"""Validation and defaults of the options that the command line and the library share."""

import math
import os
import re
from collections.abc import Sequence
from numbers import Real

import msgspec

from sharding.domain.settings import (
    AGGREGATES,
    DEFAULT_SETTINGS,
    FIXED_SETTINGS,
    RECENT,
    RENEW_POLICIES,
    SIMILARITIES,
    Settings,
    parse_groups,
)
from streamer.errors import BadUsage, translate_to_usage_error
from streamer.formatting import format_value
from streamer.types import FilePath
from streamer.validation.scalars import parse_date, parse_rating

MAX_NEIGHBOURS = 1000
MAX_COEFFICIENT = 1000
MAX_ITEMS = 1000
MAX_OFFSET = 2**31
MAX_SHARDS = 256
DEFAULT_SHARDS = 8
_GROUPS_PATTERN = r"[0-9]{1,9}x[0-9]{1,9}(,[0-9]{1,9}x[0-9]{1,9}){0,999}"


def resolve_bad_rows_path(skip_bad_rows: bool | FilePath) -> FilePath | None:
    """Choose the file that receives skipped rows.

    Args:
        skip_bad_rows: A path, True for the default path, or False if bad rows are errors.

    Returns:
        The path, or None for False. The default is the first of bad-rows.csv, bad-rows-2.csv
        and so on that does not exist in the working directory.
    """
    if skip_bad_rows is not True:
        return skip_bad_rows or None
    path = "bad-rows.csv"
    suffix_number = 1
    while os.path.lexists(path):
        suffix_number += 1
        path = f"bad-rows-{suffix_number}.csv"
    return path


def validate_integer(value: object, name: str, minimum: int, maximum: int | None = None) -> int:
    """Check that an option is an integer within a range.

    Args:
        value: Any object with `__index__`, except a boolean.
        name: The name of the option in the error message.
        minimum: The inclusive lower bound.
        maximum: The inclusive upper bound, or None for no bound.

    Returns:
        `value` as a plain `int`.

    Raises:
        BadUsage: `value` is not an integer, or is out of range.
    """
    integer = value.__index__() if hasattr(value, "__index__") else None
    if integer is None or isinstance(value, bool) or not minimum <= integer <= (maximum or integer):
        bounds = f"from {minimum} to {maximum:,}" if maximum else f"of {minimum} or more"
        raise BadUsage(f"{name} must be an integer {bounds}, got {format_value(value)}")
    return int(integer)


def validate_choice(value: str, name: str, choices: Sequence[str]) -> str:
    """Check that an option has one of the allowed values.

    Args:
        value: The value of the option.
        name: The name of the option in the error message.
        choices: The allowed values, in the order in which the error message lists them.

    Returns:
        `value` as a plain `str`.

    Raises:
        BadUsage: `value` is not in `choices`.
    """
    if value not in choices:
        raise BadUsage(f"{name} must be one of {', '.join(choices)}, got {format_value(value)}")
    return str(value)


def validate_timeout(value: object) -> float:
    """Return a timeout in seconds as a `float`.

    Raises:
        BadUsage: `value` is not a positive, finite number.
    """
    # `int` and `float` come first because the check against the abstract `Real` is slow.
    if isinstance(value, (int, float, Real)) and 0 < float(value) < math.inf:
        return float(value)
    raise BadUsage(f"timeout must be a positive number of seconds, got {format_value(value)}")


def parse_groups_option(text: str) -> str:
    """Validate and normalize the `groups` option.

    Args:
        text: Comma-separated SIZExCOEFFICIENT pairs. Case and whitespace are ignored.

    Returns:
        The canonical form, such as "20x3,80x1".

    Raises:
        BadUsage: The syntax is invalid, or a size, a coefficient or the total is out of range.
    """
    formatted_text = format_value(text)
    normalized_text = "".join(str(text).split()).lower()
    if not re.fullmatch(_GROUPS_PATTERN, normalized_text):
        raise BadUsage(
            f"groups must be SIZExCOEFFICIENT pairs such as 20x3,80x1, got {formatted_text}"
        )
    groups = parse_groups(normalized_text)
    for size, coefficient in groups:
        validate_integer(size, f"each size in the groups {formatted_text}", minimum=1)
        validate_integer(
            coefficient,
            f"each coefficient in the groups {formatted_text}",
            minimum=1,
            maximum=MAX_COEFFICIENT,
        )
    if sum(size for size, _ in groups) > MAX_NEIGHBOURS:
        raise BadUsage(f"the groups {formatted_text} total over {MAX_NEIGHBOURS:,} neighbours")
    return ",".join(f"{size}x{coefficient}" for size, coefficient in groups)


def apply_overrides(
    settings: Settings,
    *,
    groups: str | None = None,
    similarity: str | None = None,
    min_rating: float | str | None = None,
    renew: str | None = None,
    list_size: int | None = None,
    shards: int | None = None,
    aggregate: str | None = None,
) -> Settings:
    """Validate setting overrides and apply them. An override of None has no effect.

    `renew` applies only to fixed lists, so it replaces `recent` with their default similarity.
    Default groups follow a change between `recent` and fixed lists.

    Args:
        settings: The base settings, which are not modified.
        groups: SIZExCOEFFICIENT pairs, as in `parse_groups_option`.
        similarity: One of `SIMILARITIES`.
        min_rating: A rating on the user's scale. It is stored in thousandths.
        renew: One of `RENEW_POLICIES`.
        list_size: The length of stored lists, up to `MAX_ITEMS`.
        shards: The shard count, up to `MAX_SHARDS`.
        aggregate: One of `AGGREGATES`.

    Returns:
        A copy of `settings` with the overrides.

    Raises:
        BadUsage: An override is invalid.
    """
    overrides: dict[str, object] = {}
    if renew is not None:
        overrides["renew"] = validate_choice(renew, "renew", RENEW_POLICIES)
        if similarity == RECENT:
            raise BadUsage(
                f"--renew (renew=) {renew} applies to fixed neighbour lists, but --similarity "
                "(similarity=) recent renews a list after each event. Pass only one of them."
            )
        if similarity is None and settings.is_recent:
            similarity = FIXED_SETTINGS.similarity
    if similarity is not None:
        overrides["similarity"] = validate_choice(similarity, "similarity", SIMILARITIES)
        if settings.groups == _get_default_groups(settings.similarity):
            overrides["groups"] = _get_default_groups(similarity)
    if groups is not None:
        overrides["groups"] = parse_groups_option(groups)
    if list_size is not None:
        overrides["list_size"] = validate_integer(
            list_size, "--list-size (list_size)", minimum=1, maximum=MAX_ITEMS
        )
    if shards is not None:
        overrides["shards"] = validate_integer(shards, "shards", minimum=1, maximum=MAX_SHARDS)
    if aggregate is not None:
        overrides["aggregate"] = validate_choice(aggregate, "--aggregate (aggregate=)", AGGREGATES)
    if min_rating is not None:
        with translate_to_usage_error(prefix="--min-rating (min_rating): "):
            overrides["min_rating"] = parse_rating(min_rating)
    return msgspec.structs.replace(settings, **overrides)


def _get_default_groups(similarity: str) -> str:
    return (DEFAULT_SETTINGS if similarity == RECENT else FIXED_SETTINGS).groups


def parse_optional_date(at: object) -> int | None:
    """Convert the option `at` to milliseconds since the Unix epoch. None is returned unchanged.

    Raises:
        BadUsage: `parse_date` rejects `at`.
    """
    with translate_to_usage_error():
        return None if at is None else parse_date(at)
