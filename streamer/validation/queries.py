"""Validation of the arguments that select and filter a list."""

from collections.abc import Iterable
from itertools import islice
from typing import TypedDict
from uuid import UUID

from msgspec.structs import replace

from sharding.domain.query import Query
from streamer.errors import BadInput, BadUsage
from streamer.validation.options import MAX_ITEMS, MAX_OFFSET, validate_choice, validate_integer
from streamer.validation.scalars import parse_date, parse_id

MAX_FILTER_IDS = 10_000  # in `exclude` or `candidates`
MAX_CATEGORIES = 1000  # in `category` or `exclude_category`
MAX_SESSION_ITEMS = 1000
MAX_BATCH_USERS = 10_000
MAX_BATCH_ENTRIES = 1_000_000  # users times `n`
CATEGORY_MATCHES = ("any", "all")
FILL_WITH_DATE_MESSAGE = "--fill (fill=) applies only to current lists. Remove it or --at (at=)."
_COMPACT_DATE_LIMIT = 10**8  # a smaller integer may be a date such as 2001 or 20010131

OneOrMoreIds = Iterable[object] | str | int | UUID


class PageOptions(TypedDict, total=False):
    """The keyword arguments of every method that returns a list. Filters apply before `offset`.

    Attributes:
        offset: The number of leading items to skip.
        exclude: Items to omit.
        candidates: List only these items, such as search results. None allows all items.
        category: List only the items in these categories.
        category_match: Whether an item needs `any` (the default) or `all` of `category`.
        exclude_category: Omit the items in any of these categories.
        include_rated: Whether the user's own rated items may be listed, for repeat purchases.
        fill: Whether to complete a short list from the fallback, with a `source` on each entry.
    """

    offset: int
    exclude: OneOrMoreIds
    candidates: OneOrMoreIds | None
    category: OneOrMoreIds | None
    category_match: str
    exclude_category: OneOrMoreIds | None
    include_rated: bool
    fill: bool


def build_query(
    user: object,
    *,
    at: object = None,
    n: int = 5,
    explain: bool = False,
    model: str | None = None,
    session: OneOrMoreIds | None = None,
    offset: int = 0,
    exclude: OneOrMoreIds | None = None,
    candidates: OneOrMoreIds | None = None,
    category: OneOrMoreIds | None = None,
    category_match: str = "any",
    exclude_category: OneOrMoreIds | None = None,
    include_rated: bool = False,
    fill: bool = False,
) -> Query:
    """Validate the arguments of a list. `PageOptions` documents those from `offset` on.

    Args:
        user: The user id, or the item id for `similar`. With a session, it may be None.
        at: A time that `parse_date` accepts, or None for the current list.
        n: The page size, up to `MAX_ITEMS`.
        explain: Whether to include the terms of each score.
        model: The name of a model. None and "neighbours" select the user's neighbours.
        session: Items, oldest first, to use in place of the user's ratings.

    Returns:
        The query, with ids as strings and `at` in milliseconds.

    Raises:
        BadUsage: An argument is invalid.
    """
    if type(at) is int and 0 < at < _COMPACT_DATE_LIMIT:  # 2001 is as ambiguous as "2001"
        at = str(at)
    if fill and at is not None:
        raise BadUsage(FILL_WITH_DATE_MESSAGE)
    try:  # on this hot path, `translate_to_usage_error` would be measurable overhead
        session_ids = None if session is None else _parse_session(session)
        excluded_ids = parse_ids(exclude, "exclude", "excluded item", MAX_FILTER_IDS)
        if session_ids and not include_rated:
            excluded_ids += session_ids
        return Query(
            user="" if user is None and session is not None else parse_id(user, "user"),
            at=None if at is None else parse_date(at),
            n=validate_integer(n, "n", 1, MAX_ITEMS),
            offset=validate_integer(offset, "offset", 0, MAX_OFFSET),
            exclude=excluded_ids,
            categories=parse_ids(category, "category", "category", MAX_CATEGORIES),
            explain=bool(explain),
            model=None if model in (None, "neighbours") else parse_id(model, "model"),
            candidates=None if candidates is None else _parse_candidates(candidates),
            excluded_categories=parse_ids(
                exclude_category, "exclude_category", "excluded category", MAX_CATEGORIES
            ),
            requires_all_categories=(
                validate_choice(category_match, "category_match", CATEGORY_MATCHES) == "all"
            ),
            include_rated=bool(include_rated),
            fill=bool(fill),
            session=session_ids,
        )
    except BadInput as error:
        raise BadUsage(str(error)) from None


def build_batch_queries(users: OneOrMoreIds, template: Query) -> list[Query]:
    """Return a copy of the validated `template` for each of `users`, in order.

    Raises:
        BadUsage: An id is invalid, or the batch exceeds a limit.
    """
    try:
        user_ids = parse_ids(users, "users", "user", MAX_BATCH_USERS)
    except BadInput as error:
        raise BadUsage(str(error)) from None
    if len(user_ids) * template.n > MAX_BATCH_ENTRIES:
        raise BadUsage(
            f"{len(user_ids):,} users with n={template.n} exceed the limit of "
            f"{MAX_BATCH_ENTRIES:,} entries. Split the batch."
        )
    return [replace(template, user=user_id) for user_id in user_ids]


def parse_ids(
    values: OneOrMoreIds | None, parameter: str, noun: str, max_count: int
) -> tuple[str, ...]:
    """Validate one id or several, without reading past the limit. None gives no ids.

    Args:
        values: The argument.
        parameter: Its name in the error message for too many ids.
        noun: The name of one id in error messages.
        max_count: The maximum number of ids.

    Raises:
        BadInput: An id is invalid, or there are too many.
    """
    if values is None:
        return ()
    if isinstance(values, str) or not isinstance(values, Iterable):
        return (parse_id(values, noun),)
    bounded_values = list(islice(values, max_count + 1))
    if len(bounded_values) > max_count:
        raise BadInput(f"{parameter} has over {max_count:,} values, which is the limit")
    return tuple([parse_id(value, noun) for value in bounded_values])


def _parse_candidates(candidates: OneOrMoreIds) -> tuple[str, ...]:
    return tuple(dict.fromkeys(parse_ids(candidates, "candidates", "candidate", MAX_FILTER_IDS)))


def _parse_session(session: OneOrMoreIds) -> tuple[str, ...]:
    """Return the distinct items, oldest first. A repeated item has its latest position."""
    item_ids = parse_ids(session, "items", "item", MAX_SESSION_ITEMS)
    return tuple(dict.fromkeys(item_ids[::-1]))[::-1]
