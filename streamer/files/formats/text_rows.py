"""Splitting delimited text into rows in Python. Unlike DuckDB, this reports line numbers."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from streamer.files.staging import MAX_LINE_BYTES

UNBALANCED_QUOTES_REASON = "the row has unbalanced quotes"


class TextRow(NamedTuple):
    """A row of delimited text, which spans several lines if a quoted cell does."""

    line_number: int  # of its first line, 1-based
    text: str
    cells: list[str] | None  # None if its quotes are unbalanced
    has_literal_quotes: bool = False  # invalid as CSV, and split with its quotes as text

    @property
    def cell_count(self) -> int:
        """The number of cells, or 0 if the row could not be split."""
        return len(self.cells or ())

    @property
    def nonempty_cells(self) -> list[str]:
        """The cells that are not blank, trimmed."""
        return [cell.strip() for cell in self.cells or () if cell.strip()]


def split_unquoted(line: str, delimiter: str) -> list[str]:
    """Returns the cells of a line in which quotes are text."""
    return line.split() if delimiter == " " else line.rstrip("\r\n").split(delimiter)


def split_rows(
    lines: Iterable[str], delimiter: str, *, skip_lines: int = 0, quoting: bool = True
) -> Iterator[TextRow]:
    """Splits lines into rows of cells.

    Args:
        lines: The lines, with their endings.
        delimiter: One character or "::". A space stands for a run of spaces.
        skip_lines: The number of leading lines to omit. Line numbers still count them.
        quoting: Whether double quotes follow CSV's rules, rather than being text.

    Yields:
        Each row. An unbalanced quote invalidates only its own line: parsing resumes at the next.
    """
    remaining_lines = islice(lines, skip_lines, None)
    if delimiter == "::" or not quoting:  # MovieLens files have no quoting
        for line_number, line in enumerate(remaining_lines, skip_lines + 1):
            yield TextRow(line_number, line, split_unquoted(line, delimiter))
        return
    # Spaces after a closing quote, which the strict CSV parser rejects.
    padding = re.compile(rf'(?<=[^"{delimiter}])((?:"")*") +(?=[\r\n{delimiter.strip()}]|$)')
    row_lines: list[str] = []  # consumed by the row being parsed
    retry_lines: deque[str] = deque()

    def iter_parser_input() -> Iterator[str]:
        while line := retry_lines.popleft() if retry_lines else next(remaining_lines, ""):
            row_lines.append(line)
            if delimiter == " ":
                yield line.strip() + "\n"
            else:
                yield padding.sub(r"\1", line) if '" ' in line else line

    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
    line_number = skip_lines + 1
    while True:
        parser = csv.reader(
            iter_parser_input(), delimiter=delimiter, skipinitialspace=True, strict=True
        )
        try:
            for cells in parser:
                yield TextRow(line_number, "".join(row_lines), cells)
                line_number += len(row_lines)
                row_lines.clear()
            return
        except csv.Error:
            yield TextRow(line_number, row_lines[0], cells=None)
            line_number += 1
            retry_lines.extendleft(reversed(row_lines[1:]))
            row_lines.clear()
