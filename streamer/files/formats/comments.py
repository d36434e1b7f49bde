"""Comment lines in delimited text, and a header that is commented out."""

import re
from collections.abc import Mapping, Sequence

from streamer.validation.column_mapping import TableSchema, normalize_name

COMMENT_MARKER = r"(?:#+|%+|//+|--+)"
_MARKED_LINE = re.compile(rf" *{COMMENT_MARKER}")
_COMMENT_LINE = re.compile(rf" *{COMMENT_MARKER}( |[\r\n]*$)")
_HEADER_PREFIX = re.compile(
    rf" *{COMMENT_MARKER} *((columns|fields|format|header): *)?", re.IGNORECASE
)
_NAME_SUFFIX = re.compile(r" *\([^()]*\)|(?<=user) id\b|(?<=item) id\b", re.IGNORECASE)


def has_comment_marker(line: str) -> bool:
    """Whether the line starts with a comment marker, as a row with the id `#1` also does."""
    return _MARKED_LINE.match(line) is not None


def is_comment(line: str) -> bool:
    """Whether the line starts with a comment marker and a space, or has only the marker."""
    return _COMMENT_LINE.match(line) is not None


def find_commented_header(
    comments: Sequence[str],
    delimiter: str,
    column_count: int,
    schema: TableSchema,
    overrides: Mapping[str, str],
) -> list[str] | None:
    """Finds a header among the comments above a table.

    Args:
        comments: The comment lines, in file order.
        delimiter: The table's delimiter. A comment may separate its names differently.
        column_count: The number of names that a header must have.
        schema: The roles whose aliases identify a header.
        overrides: The `columns` option, whose names also identify one.

    Returns:
        The column names in the last comment that is a header, or None.
    """

    def has_role(role: str, words: Sequence[str]) -> bool:
        return any(word == overrides.get(role) or schema.is_alias(role, word) for word in words)

    for comment in reversed(comments):
        text = _HEADER_PREFIX.sub("", comment, count=1).strip()
        cells = [cell.strip(' "') for cell in text.split(delimiter)]
        is_delimited = delimiter != " " and len(cells) == column_count
        if is_delimited and any(schema.is_known_name(cell, overrides) for cell in cells):
            return cells
        words = re.split(r"[\s,;|]+", _NAME_SUFFIX.sub("", text))
        if len(words) == column_count and _contradicts_default_order(words, schema):
            return words
        if all(has_role(role, words) for role in schema.required_roles):
            if len(words) == column_count:
                return words
            if delimiter == " " and len(words) + 1 == column_count:
                return ["#", *words]  # the marker is the name of a column of row numbers
    return None


def _contradicts_default_order(words: Sequence[str], schema: TableSchema) -> bool:
    """Whether a word names a required role at another position than its default one."""
    return any(
        normalize_name(word) in (role, f"{role}id") and index != schema.default_order.index(role)
        for index, word in enumerate(words)
        for role in schema.required_roles
    )
