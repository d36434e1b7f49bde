"""Opening any source as a table."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from streamer.files.formats.base import Table
from streamer.files.formats.dataframes import DataFrameTable
from streamer.files.formats.delimited import DelimitedTable
from streamer.files.formats.json_records import (
    JsonRecordTable,
    RecordIterator,
    iter_file_records,
    iter_list_records,
)
from streamer.files.formats.parquet import ParquetTable
from streamer.files.formats.sniffer import detect_layout
from streamer.files.readers.table_reader import TableReader
from streamer.files.staging import StagedFile, is_path, stage_input
from streamer.validation.column_mapping import TableSchema


@contextmanager
def open_table(
    source: Any, schema: TableSchema, overrides: Mapping[str, str], encoding: str | None
) -> Iterator[TableReader]:
    """Detects the format of a source and reads its columns.

    Args:
        source: A path, "-", a data frame, a dict of columns or a list of records.
        schema: The roles to read.
        overrides: The result of `parse_column_overrides`.
        encoding: The encoding of a text file, or None to detect it.

    Yields:
        The reader. Bad rows must be reported inside the block, while the source is open.

    Raises:
        BadInput: The source is unreadable, or its columns do not match `schema`.
        BadUsage: `overrides` or `encoding` is invalid.
    """
    read_records = partial(build_record_table, schema=schema, overrides=overrides)
    with open_source(source, schema, overrides, encoding, read_records=read_records) as table:
        yield TableReader(table, schema, overrides)


@contextmanager
def open_source(
    source: Any,
    schema: TableSchema,
    overrides: Mapping[str, str],
    encoding: str | None,
    *,
    read_records: Callable[[RecordIterator], Table],
    read_lines: Callable[[StagedFile], Table | None] = lambda file: None,
) -> Iterator[Table]:
    """Detects the format of a source, and yields it as a table.

    Args:
        source: As in `open_table`.
        schema: The roles whose names identify a header.
        overrides: The result of `parse_column_overrides`.
        encoding: The encoding of a text file, or None to detect it.
        read_records: Builds the table of a source that is JSON or a list.
        read_lines: Builds the table of any other text, or returns None if it is delimited.
    """
    if isinstance(source, list | tuple):
        yield read_records(partial(iter_list_records, source))
    elif not is_path(source):
        yield DataFrameTable(source)
    else:
        with stage_input(source, encoding) as file:
            table: Table
            if file.format == "parquet":
                table = ParquetTable(file)
            elif file.format == "json":
                table = read_records(partial(iter_file_records, file))
            else:
                table = read_lines(file) or DelimitedTable(
                    file,
                    detect_layout(file, schema, overrides),
                    overrides,
                    accepts_overrides=schema.accepts_overrides,
                )
            if file.source_encoding != "utf-8":
                table.add_note(f"text read as {file.source_encoding}")
            yield table


def build_record_table(
    iter_records: RecordIterator, schema: TableSchema, overrides: Mapping[str, str]
) -> JsonRecordTable:
    """Reads records, and keeps the fields that have a role in `schema` or in `overrides`."""

    def should_keep(name: str, index: int) -> bool:
        is_overridden = not {name, str(index + 1)}.isdisjoint(overrides.values())
        return is_overridden or schema.is_known_name(name, overrides)

    return JsonRecordTable(iter_records, should_keep)
