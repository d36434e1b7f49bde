"""Distinguishing CSV quoting from quotation marks that are part of the text."""

import re
from collections.abc import Sequence

from streamer.files.formats.text_rows import TextRow, split_unquoted

_NUMBER = re.compile(r" *[+-]?[0-9][0-9.]* *")
_QUOTED_CELL = re.compile(r'\s*"((?:[^"]|"")*)"\s*')


def parse_literal_quotes(row: TextRow, delimiter: str, column_count: int) -> list[str] | None:
    """Splits a line that is invalid as CSV, if its quotes can only be text.

    That holds for `"Odd Ed" Smith`. An unclosed quote is text only between tabs, where most
    programs write no quoting.

    Args:
        row: A row that the CSV parser rejected.
        delimiter: The table's delimiter.
        column_count: The number of cells that the row must have.

    Returns:
        The cells, or None if the row is malformed.
    """
    cells = split_unquoted(row.text, delimiter)
    matches = list(map(_QUOTED_CELL.fullmatch, cells))
    allows_unclosed = delimiter == "\t" and not matches[0]
    if len(cells) != column_count:
        return None
    if not allows_unclosed and any(cell.count('"') % 2 for cell in cells):
        return None
    return [
        match[1].replace('""', '"') if match else cell
        for cell, match in zip(cells, matches, strict=True)
    ]


def requires_quoting(row: TextRow, delimiter: str) -> bool:
    """Whether a valid CSV row shows that its writer quoted cells."""
    return '"' in row.text and (
        row.text.startswith('"')
        or '""' in row.text
        or len(split_unquoted(row.text, delimiter)) != row.cell_count
    )


def has_merged_rows(row: TextRow, delimiter: str) -> bool:
    """Whether the lines of a multi-line cell also parse as rows of the table."""
    if '"' not in row.text:
        return False
    lines = filter(str.strip, re.split(r"[\r\n]+", row.text))
    first_line, *later_lines = (split_unquoted(line, delimiter) for line in lines)
    column_count = row.cell_count
    if not later_lines or len(first_line) < column_count:
        return False
    numeric_indexes = [i for i in range(column_count) if _NUMBER.fullmatch(first_line[i])]
    matches = [
        len(cells) == column_count and _is_similar(first_line, cells, numeric_indexes)
        for cells in later_lines
    ]
    return any(matches) if numeric_indexes else all(matches)


def build_merged_rows_filter(text_indexes: Sequence[int], delimiter: str, first_row: str) -> str:
    """Builds a SQL approximation of `has_merged_rows`.

    Args:
        text_indexes: The indexes of the VARCHAR columns, which are named c0, c1 and so on.
        delimiter: The table's delimiter.
        first_row: The first data line, which shows the line ending and any padding.

    Returns:
        A condition that holds for every merged row, and for few others.
    """
    separator = re.escape(delimiter)
    # In prose a space follows each comma or semicolon.
    excluded_start = "" if delimiter + " " in first_row else " "
    cell = rf"([^{excluded_start}{separator}\r\n][^{separator}\r\n]*)?{separator}"
    newline = "chr(13)" if first_row.endswith("\r") else "chr(10)"
    conditions = [
        rf"CASE WHEN contains(c{index}, {newline}) THEN "
        rf"regexp_matches(c{index}, '[\r\n]({cell}){{{index}}}') END"
        for index in text_indexes
    ]
    return " OR ".join(conditions)


def _is_similar(first: Sequence[str], other: Sequence[str], numeric_indexes: Sequence[int]) -> bool:
    """Whether `other` has numbers at `numeric_indexes`, and no padding that `first` lacks."""
    has_numbers = all(_NUMBER.fullmatch(other[index]) for index in numeric_indexes)
    is_padded = len(other) > 1 and other[1].startswith(" ") and not first[1].startswith(" ")
    return has_numbers and not is_padded
