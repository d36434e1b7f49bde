"""Delimited text. DuckDB parses it; an irregular file is first rewritten as normalized CSV."""

import csv
import mmap
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from streamer.errors import BadInput
from streamer.files.csv_escape import unescape_cell
from streamer.files.formats.base import SAMPLE_SIZE, BadRow, DictionaryColumn, Table
from streamer.files.formats.comments import has_comment_marker, is_comment
from streamer.files.formats.duckdb_session import DuckDbError, connect_duckdb, query_columns
from streamer.files.formats.quoting import (
    build_merged_rows_filter,
    has_merged_rows,
    parse_literal_quotes,
    requires_quoting,
)
from streamer.files.formats.sniffer import HEAD_LINE_COUNT, NETFLIX_ITEM_LINE, Layout
from streamer.files.formats.text_rows import UNBALANCED_QUOTES_REASON, TextRow, split_rows
from streamer.files.staging import MAX_LINE_BYTES, StagedFile
from streamer.formatting import format_count
from streamer.validation.column_mapping import format_columns_option
from streamer.validation.columns import RowErrors

# No `new_line`: given CRLF and lines to skip, DuckDB 2.0 finds no rows and raises no error.
_READ_CSV = """read_csv(?, columns = ?, delim = ?, quote = ?, escape = ?, skip = ?,
    max_line_size = ?, header = false, auto_detect = false, strict_mode = true,
    hive_partitioning = false)"""
_PLAIN_NUMBER_PATTERNS = {
    "rating": re.compile(r"-?\d+(\.\d+)?"),
    "time": re.compile(r"\d{9,16}(\.0)?"),
}
_PADDED_QUOTE = re.compile(r' +"')


class NormalizedCsv(NamedTuple):
    """A file in which DuckDB, unless it fails, finds the same rows as `split_rows`."""

    path: Path
    delimiter: str
    skip_lines: int
    quoting: bool = True


class DelimitedTable(Table):
    """A delimited text file.

    Args:
        file: The text.
        layout: The result of `detect_layout`.
        overrides: The `columns` option, of which `quotes` and `decimal` apply here.
        accepts_overrides: Whether the command takes `--columns`, so that errors may suggest it.
    """

    def __init__(
        self,
        file: StagedFile,
        layout: Layout,
        overrides: Mapping[str, str],
        *,
        accepts_overrides: bool,
    ) -> None:
        self._file = file
        self._layout = layout
        self._has_decimal_override = "decimal" in overrides
        self._accepts_overrides = accepts_overrides
        self._detects_quoting = "quotes" not in overrides
        self._quoting = overrides.get("quotes") != "none" and layout.delimiter != "::"
        self._has_literal_quotes = False
        self.column_names = layout.column_names
        self.column_count = layout.column_count
        self.delimiter = layout.delimiter
        if layout.title_line_count:
            lines = format_count(layout.title_line_count, "line")
            self.add_note(f"{lines} above the table skipped as a title")

    def read_columns(self, column_indexes: Mapping[str, int]) -> dict[str, DictionaryColumn]:
        """Reads the columns as trimmed, unescaped text, with None for an empty cell."""
        try:
            columns = self._try_parse_original(column_indexes)
            if not columns:
                columns = self._parse_csv(self._write_normalized_copy(), column_indexes)
        except DuckDbError as error:
            raise BadInput(f"cannot be read as a table: {error}") from None
        return {role: _unescape_column(column) for role, column in columns.items()}

    def read_sample(self, indexes: Sequence[int]) -> dict[int, Sequence[Any]]:
        """Samples the columns from the rows that have the expected number of cells."""
        rows = [cells for cells in self._read_head(SAMPLE_SIZE) if len(cells) == self.column_count]
        return {index: [cells[index] for cells in rows] for index in indexes}

    def iter_bad_rows(self, row_errors: RowErrors) -> Iterator[BadRow]:
        """Reads the file again to find each bad row. Blank rows and headers are not reported."""
        row_index = 0
        for row in self._iter_rows():
            if row.cells is None:
                reason = UNBALANCED_QUOTES_REASON
                if self._accepts_overrides:
                    reason += f". If quotes are text, pass {format_columns_option('quotes=none')}"
            elif len(row.cells) != self.column_count:
                cell_count = format_count(len(row.cells), "cell")
                reason = f"the row has {cell_count}, expected {self.column_count}"
            else:
                reason = row_errors.get(row_index, "")
                row_index += 1
            if reason and not _is_blank(row) and not self._is_repeated_header(row):
                text = row.text.rstrip("\r\n")
                yield BadRow(location=f"line {row.line_number}", reason=reason, text=text)

    def _is_repeated_header(self, row: TextRow) -> bool:
        if self.column_names is None:
            return False
        return row.nonempty_cells == [name for name in self.column_names if name]

    def _try_parse_original(
        self, column_indexes: Mapping[str, int]
    ) -> dict[str, DictionaryColumn] | None:
        """The fast path. Returns None if the file must be normalized first."""
        if not self._is_original_normalized():
            return None
        original = NormalizedCsv(
            path=self._file.path,
            delimiter=self.delimiter,
            skip_lines=self._layout.skip_lines,
            quoting=self._quoting,
        )
        columns = None
        if numeric_roles := self._find_numeric_roles(column_indexes):
            with suppress(DuckDbError):
                columns = self._parse_csv(original, column_indexes, numeric_roles)
        if columns is None:
            try:
                columns = self._parse_csv(original, column_indexes)
            except DuckDbError:
                return None
        # DuckDB reads a quote that follows two spaces as text.
        texts = (text for column in columns.values() for text in column.values if text)
        return None if any(map(_PADDED_QUOTE.match, texts)) else columns

    def _parse_csv(
        self,
        file: NormalizedCsv,
        column_indexes: Mapping[str, int],
        numeric_roles: Collection[str] = (),
    ) -> dict[str, DictionaryColumn]:
        expressions = {role: f"c{index}" for role, index in column_indexes.items()}
        sql_types = {f"c{index}": "VARCHAR" for index in range(self.column_count)}
        sql_types |= {expressions[role]: "DOUBLE" for role in numeric_roles}
        source = _READ_CSV
        if file.path == self._file.path and self._may_merge_rows():
            text_indexes = [i for i in range(self.column_count) if sql_types[f"c{i}"] == "VARCHAR"]
            first_row = next(islice(self._file.iter_lines(), file.skip_lines, None), "")
            condition = build_merged_rows_filter(text_indexes, file.delimiter, first_row)
            # The error leads to `_write_normalized_copy`, which makes the exact check.
            check = f"CASE WHEN {condition} THEN error('merged rows') ELSE true END"
            source = f"(FROM {_READ_CSV} WHERE {check})"
        quote = '"' if file.quoting else ""
        dialect = [file.delimiter, quote, quote, file.skip_lines, MAX_LINE_BYTES]
        parameters = [str(file.path), sql_types, *dialect]
        with connect_duckdb(file.path.parent) as connection:
            return query_columns(connection, expressions, source, parameters, numeric_roles)

    def _may_merge_rows(self) -> bool:
        if not (self._quoting and self._detects_quoting):
            return False
        with (
            self._file.path.open("rb") as handle,
            mmap.mmap(handle.fileno(), 0, access=mmap.ACCESS_READ) as data,
        ):
            return data.find(b'"') >= 0

    def _find_numeric_roles(self, column_indexes: Mapping[str, int]) -> list[str]:
        """Returns the roles whose first cells are all plain numbers."""
        if self.delimiter == ";" or self._has_decimal_override:  # 1.250 may mean 1250
            return []
        head = self._read_head(HEAD_LINE_COUNT)
        if any(len(cells) != self.column_count for cells in head):
            return []
        return [
            role
            for role, pattern in _PLAIN_NUMBER_PATTERNS.items()
            if role in column_indexes
            and all(pattern.fullmatch(cells[column_indexes[role]]) for cells in head)
        ]

    def _is_original_normalized(self) -> bool:
        """Whether DuckDB supports the layout, and would skip the same lines as `split_rows`."""
        if self._layout.is_netflix or self.delimiter == " " or self.column_count == 1:
            return False
        skip_lines = self._layout.skip_lines
        head = list(islice(self._file.iter_lines(), skip_lines + HEAD_LINE_COUNT))
        line_endings = {line[len(line.rstrip("\r\n")) :] for line in head} - {""}
        skipped_rows = split_rows(head[:skip_lines], self.delimiter, quoting=self._quoting)
        skipped_row_count = sum(row.cells is not None for row in skipped_rows)
        return len(line_endings) == 1 and skipped_row_count == skip_lines

    def _write_normalized_copy(self) -> NormalizedCsv:
        """Writes the well-formed rows as fully quoted CSV, and determines if quotes are text."""
        path = self._file.path.with_name("normalized")
        first_merged_row = None
        has_quoted_cells = False
        self.has_malformed_rows = False
        with path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, quoting=csv.QUOTE_ALL, lineterminator="\n")
            writer.writerow(["header"])  # DuckDB detects the line ending even inside quotes
            for row in self._iter_rows():
                if row.cells is not None and len(row.cells) == self.column_count:
                    writer.writerow(row.cells)
                    if '"' in row.text and self._quoting and self._detects_quoting:
                        if has_merged_rows(row, self.delimiter):
                            first_merged_row = first_merged_row or row
                        elif not row.has_literal_quotes:
                            has_quoted_cells |= requires_quoting(row, self.delimiter)
                elif not _is_blank(row):
                    self.has_malformed_rows = True
        if self._quoting and self._has_literal_quotes and not has_quoted_cells:
            header_lines = islice(self._file.iter_lines(), self._layout.skip_lines)
            if not any(line.startswith('"') for line in header_lines):
                self._quoting = False
                self.add_note("quotes read as text")
                return self._write_normalized_copy()
        if first_merged_row:
            raise BadInput(self._describe_merged_row(first_merged_row))
        return NormalizedCsv(path=path, delimiter=",", skip_lines=1)

    def _describe_merged_row(self, row: TextRow) -> str:
        hint = "Remove the quote."
        if self._accepts_overrides:
            hint = (
                f"Pass {format_columns_option('quotes=none')} if quotes are text, "
                f"or {format_columns_option('quotes=csv')} if it is one cell."
            )
        return (
            f"line {row.line_number}: a quote opens a multi-line cell whose lines "
            f"look like rows. {hint}"
        )

    def _is_comment_row(self, row: TextRow) -> bool:
        """A line such as `#1,5` may be a bad row, and `# 1,5` a row with the id `# 1`."""
        if row.text[0] not in "#%/- " or not has_comment_marker(row.text):
            return False
        if is_comment(row.text):
            is_ragged = row.cell_count != self.column_count
            return is_ragged or self.column_count == 1 or self.delimiter == " "
        is_single_cell = self.delimiter not in row.text
        return self.column_count > 1 and is_single_cell and not row.text[1:2].isdigit()

    def _read_head(self, row_count: int) -> list[list[str]]:
        return [row.cells for row in islice(self._iter_rows(), row_count) if row.cells]

    def _iter_rows(self) -> Iterator[TextRow]:
        """Yields the data rows, without comments or surplus blank cells."""
        netflix_item = ""
        rows = split_rows(
            self._file.iter_lines(),
            self.delimiter,
            skip_lines=self._layout.skip_lines,
            quoting=self._quoting,
        )
        for row in rows:
            if self._is_comment_row(row):
                continue
            if row.cells is None and self._detects_quoting:
                cells = parse_literal_quotes(row, self.delimiter, self.column_count)
                row = row._replace(cells=cells, has_literal_quotes=True)
                self._has_literal_quotes |= cells is not None
            if row.cells and self._layout.is_netflix:
                if match := NETFLIX_ITEM_LINE.fullmatch(row.text):
                    netflix_item = match[1]
                    continue
                row.cells.insert(0, netflix_item)
            if row.cells and not "".join(row.cells[self.column_count :]).strip():
                del row.cells[self.column_count :]
            yield row


def _is_blank(row: TextRow) -> bool:
    return row.cells is not None and not row.nonempty_cells


def _unescape_column(column: DictionaryColumn) -> DictionaryColumn:
    values = [(unescape_cell(text) or None) if text else None for text in column.values]
    return column._replace(values=values)
