"""The CSV file in which skipped rows are saved."""

import csv
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from streamer.errors import BadUsage
from streamer.files.atomic_write import write_atomically
from streamer.files.csv_escape import escape_cell
from streamer.files.formats.base import BadRow
from streamer.files.staging import is_path
from streamer.types import FilePath

BadRowSink = FilePath | Callable[[BadRow], None]  # a CSV file, or a function to call for each row
_HEADER = ("place", "reason", "text")  # documented names for the fields of `BadRow`


def check_bad_rows_path(source: Any, output_path: BadRowSink | None) -> None:
    """Raises `BadUsage` if saving the bad rows in `output_path` would overwrite `source`."""
    if output_path is None or callable(output_path):
        return
    with suppress(OSError):
        if is_path(source) and os.path.samefile(source, output_path):
            raise BadUsage("the bad rows would overwrite the input. Save them in another file.")


def get_skip_hint(source: Any) -> str:
    """Returns the sentence that ends the error message for a bad row of `source`."""
    if is_path(source):
        return "Fix the row or pass --skip-bad-rows (skip_bad_rows=True)."
    return "Fix the row or pass skip_bad_rows=True."


def write_bad_rows(bad_rows: Iterable[BadRow], output_path: BadRowSink) -> int:
    """Writes bad rows as CSV, escaped against formula injection.

    Args:
        bad_rows: The rows, in output order.
        output_path: The file to create or replace, atomically, or a function that receives them.

    Returns:
        The number of rows written.

    Raises:
        StreamerError: The file cannot be written.
    """
    row_count = 0
    if callable(output_path):
        for bad_row in bad_rows:
            output_path(bad_row)
            row_count += 1
        return row_count
    with (
        write_atomically(output_path) as path,
        path.open("w", encoding="utf-8", errors="replace") as file,
    ):
        writer = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_ALL)
        writer.writerow(_HEADER)
        for bad_row in bad_rows:
            writer.writerow(map(escape_cell, bad_row))
            row_count += 1
    return row_count
