"""Writing tables as CSV, TSV, JSON Lines, JSON or Parquet."""

import gzip
import io
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any

from streamer.errors import BadUsage, StreamerError
from streamer.files.atomic_write import build_write_error, write_atomically
from streamer.files.formats.duckdb_session import DuckDbError, connect_duckdb
from streamer.files.writers.cell_format import (
    CellFormatter,
    OutputColumn,
    build_column_formatter,
    format_csv_cell,
    format_json_cell,
    infer_parquet_type,
)
from streamer.formatting import escape_control_characters, format_value
from streamer.types import FilePath

TEXT_FORMATS = ("csv", "tsv", "jsonl", "json")
FILE_FORMATS = (*TEXT_FORMATS, "parquet")
ROWS_PER_BLOCK = 100_000
OutputTable = Mapping[str, OutputColumn]
Destination = FilePath | IO[str] | IO[bytes] | None  # None is standard output


def get_path(destination: Destination) -> FilePath | None:
    """Returns `destination` if it is a path, or None if it is a stream or standard output.

    Raises:
        BadUsage: `destination` is neither a path nor a stream.
    """
    if isinstance(destination, str | os.PathLike):
        return destination
    if destination is not None and not hasattr(destination, "write"):
        raise BadUsage(f"output must be a path or a stream, got {type(destination).__name__}")
    return None


def check_destination(path: FilePath) -> str:
    """Checks that a table can be written to a path.

    Args:
        path: The output file, which need not exist.

    Returns:
        The member of `FILE_FORMATS` that the extension selects, ignoring a final `.gz`.

    Raises:
        BadUsage: The extension is unknown, `path` is a directory, or its parent is not writable.
    """
    file_format = Path(os.fspath(path).lower().removesuffix(".gz")).suffix[1:]
    label = escape_control_characters(os.fspath(path))
    directory = Path(os.path.realpath(path)).parent
    if file_format not in FILE_FORMATS:
        extensions = ", ".join(f".{name}" for name in FILE_FORMATS)
        raise BadUsage(
            f"{label}: the extension must be one of {extensions}, optionally followed by .gz"
        )
    if os.path.isdir(path):
        raise BadUsage(f"{label} is a directory. Pass a file path.")
    if not directory.is_dir() or not os.access(directory, os.W_OK):
        raise BadUsage(f"{label}: the parent directory does not exist or is not writable")
    return file_format


def write_table(table: OutputTable, destination: Destination, *, format: str = "csv") -> None:
    """Writes a table to a file, atomically, or to a stream.

    Args:
        table: The columns by name, in output order.
        destination: A path, whose extension selects the format; a stream; or None for standard
            output.
        format: One of `TEXT_FORMATS`. Ignored if `destination` is a path.

    Raises:
        ValueError: The columns differ in length.
        BadUsage: The path or `format` is invalid.
        StreamerError: Writing failed.
    """
    if len(set(map(len, table.values()))) > 1:
        raise ValueError("the columns differ in length")
    if not isinstance(destination, str | os.PathLike):
        if format not in TEXT_FORMATS:
            raise BadUsage(
                f"format must be one of {', '.join(TEXT_FORMATS)} for a stream, got "
                f"{format_value(format)}. Pass a file path with -o (output=)."
            )
        write_text(_iter_text_blocks(table, format), destination)
        return
    file_format = check_destination(destination)
    open_file: Callable[..., Any] = open
    if os.fspath(destination).lower().endswith(".gz"):
        open_file = partial(gzip.open, compresslevel=6)
    with write_atomically(destination) as path, open_file(path, "wb") as file:
        if file_format == "parquet":
            _write_parquet(table, file, destination)
        else:
            file.writelines(map(str.encode, _iter_text_blocks(table, file_format)))


def write_text(blocks: Iterable[str], destination: Destination) -> None:
    """Writes text to a file, atomically, or to a stream.

    Args:
        blocks: Consecutive parts of the text. Files and binary streams receive UTF-8.
        destination: A path; a stream, which stays open; or None for standard output.

    Raises:
        StreamerError: Writing failed.
        BrokenPipeError: The reader of a stream has exited.
    """
    if destination is None:
        _write_stdout(blocks)
    elif isinstance(destination, str | os.PathLike):
        with write_atomically(destination) as path, path.open("wb") as file:
            file.writelines(map(str.encode, blocks))
    else:
        _write_stream(blocks, destination)


def _write_stream(blocks: Iterable[str], stream: IO[Any]) -> None:
    try:
        is_binary = _is_binary_stream(stream)
        for block in blocks:
            stream.write(block.encode() if is_binary else block)
    except BrokenPipeError:
        raise
    except (OSError, ValueError) as error:  # such as a closed stream, or an unencodable character
        raise StreamerError(f"cannot write to the output stream: {error}") from None


def _is_binary_stream(stream: IO[Any]) -> bool:
    """Probes with a write, since the class of a wrapper such as tempfile's hides its mode."""
    try:
        stream.write("")
    except TypeError:
        return True
    return False


def _write_stdout(blocks: Iterable[str]) -> None:
    sys.stdout.flush()
    for block in blocks:
        if isinstance(sys.stdout, io.TextIOWrapper):
            text = _escape_for_terminal(block) if sys.stdout.isatty() else block
            sys.stdout.buffer.write(text.encode())  # UTF-8, regardless of the locale
        else:
            sys.stdout.write(block)
    sys.stdout.flush()


def _escape_for_terminal(text: str) -> str:
    """Escapes every control character except tabs and newlines."""
    return "\n".join(
        "\t".join(map(escape_control_characters, line.split("\t"))) for line in text.split("\n")
    )


def _iter_text_blocks(table: OutputTable, text_format: str) -> Iterator[str]:
    if text_format == "json":
        yield "["
        separator = "\n"
        for objects in _iter_json_objects(table):
            yield separator + ",\n".join(objects)
            separator = ",\n"
        yield "\n]\n"
    elif text_format == "jsonl":
        for objects in _iter_json_objects(table):
            yield "\n".join(objects) + "\n"
    else:
        delimiter = "\t" if text_format == "tsv" else ","
        yield delimiter.join(map(format_csv_cell, table)) + "\n"
        for rows in _iter_row_blocks(table, format_csv_cell):
            yield "\n".join(map(delimiter.join, rows)) + "\n"


def _iter_json_objects(table: OutputTable) -> Iterator[Iterable[str]]:
    """Yields blocks of rows, with each row as the text of a JSON object."""
    fields = (format_json_cell(name).replace("%", "%%") + ": %s" for name in table)
    template = "{" + ", ".join(fields) + "}"
    for rows in _iter_row_blocks(table, format_json_cell):
        yield (template % row for row in rows)


def _iter_row_blocks(
    table: OutputTable, format_cell: CellFormatter
) -> Iterator[Iterable[tuple[str, ...]]]:
    """Yields blocks of up to `ROWS_PER_BLOCK` rows of formatted cells."""
    formatters = [build_column_formatter(column, format_cell) for column in table.values()]
    row_count = max(map(len, table.values()), default=0)
    for start in range(0, row_count, ROWS_PER_BLOCK):
        rows = slice(start, start + ROWS_PER_BLOCK)
        yield zip(*(format_column(rows) for format_column in formatters), strict=True)


def _write_parquet(table: OutputTable, file: io.BufferedIOBase, destination: FilePath) -> None:
    """Converts from JSON Lines, so that every format holds identical values."""
    column_types = {name: infer_parquet_type(column) for name, column in table.items()}
    with TemporaryDirectory(prefix="streamer-") as directory:
        json_path = Path(directory, "rows.jsonl")
        parquet_path = Path(directory, "rows.parquet")
        with json_path.open("wb") as json_file:
            json_file.writelines(map(str.encode, _iter_text_blocks(table, "jsonl")))
        query = "FROM read_json($input, columns = $types, format = 'newline_delimited')"
        parameters = {"input": str(json_path), "types": column_types, "output": str(parquet_path)}
        try:
            with connect_duckdb(Path(directory)) as connection:
                connection.execute(f"COPY ({query}) TO $output (FORMAT parquet)", parameters)
        except DuckDbError as error:
            raise build_write_error(destination, str(error)) from None
        with parquet_path.open("rb") as parquet_file:
            shutil.copyfileobj(parquet_file, file)
