"""Validating the columns of a table, and reporting its bad rows."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sharding.domain.arrays import BoolArray, Int64Array
from streamer.errors import BadInput
from streamer.files.formats.base import IdColumn, Table, coalesce_columns
from streamer.files.formats.comments import COMMENT_MARKER
from streamer.files.formats.json_records import (
    JsonRecordTable,
)
from streamer.files.readers.bad_rows import BadRowSink, write_bad_rows
from streamer.files.readers.locale_parsing import (
    AmbiguousFormatError,
    normalize_numbers,
    normalize_times,
)
from streamer.files.readers.repeated_headers import find_repeated_headers
from streamer.formatting import format_count, format_value
from streamer.validation.column_mapping import TableSchema, format_columns_option, map_columns
from streamer.validation.columns import Column, RowErrors, parse_ids, parse_times
from streamer.validation.epoch_days import (
    DAY_SECONDS,
    MAX_EPOCH_DAY,
    describe_ambiguous_day,
    may_be_epoch_day,
)
from streamer.validation.scalars import NULL_MARKERS

ROWS_PER_CHUNK = 2**16  # validated at once; small enough for the CPU cache
# Parses values, and records the reason for each invalid one by index.
ColumnParser = Callable[[Column, RowErrors], NDArray[Any]]
_UNREPORTED = ""  # the error of a row that is dropped silently, such as a repeated header
_COMMENT_LINE = re.compile(rf"\n({COMMENT_MARKER} .*)")


def describe_column(column_names: Sequence[str] | None, index: int) -> str:
    """Returns the 1-based position of a column and any name, such as "column 2 'movieId'"."""
    name = f" {format_value(column_names[index])}" if column_names else ""
    return f"column {index + 1}{name}"


class TableReader:
    """Validates the columns of a table.

    The `parse_*` methods return a result for every row, and record invalid rows in `row_errors`.
    Given a `row_mask`, they record only the rows in it. `report_bad_rows` then raises or saves.

    Attributes:
        table: The source.
        overrides: The columns and format options that were specified.
        column_indexes: The 0-based column index of each role that has a column.
        columns: The unvalidated values of each such role.
        row_count: The number of rows, excluding malformed ones.
        row_errors: The first error of each invalid row.
        alias_indexes: The indexes of the columns that were merged into a role's column.
    """

    def __init__(self, table: Table, schema: TableSchema, overrides: Mapping[str, str]) -> None:
        self.table = table
        self.overrides = overrides
        self._rejects_non_ids = schema.accepts_overrides and "ids" not in overrides
        if isinstance(table, JsonRecordTable):
            if not table.row_count and table.has_malformed_rows:
                bad_row = next(table.iter_bad_rows({}))
                raise BadInput(f"{bad_row.location}: {bad_row.reason}")
            _add_omitted_fields(table, schema, overrides)
            overrides = _prefer_exact_field_names(table, schema, overrides)
        self.column_indexes = map_columns(schema, table.column_names, table.column_count, overrides)
        self.columns = table.read_columns(self.column_indexes)
        self.row_count = len(self.columns[schema.required_roles[0]].codes)
        self.row_errors: RowErrors = {}
        self.alias_indexes: list[int] = []
        if isinstance(table, JsonRecordTable):
            self._merge_aliases(table, schema)
        self._drop_repeated_headers(schema)

    def parse_ids(self, role: str, row_mask: BoolArray | None = None) -> IdColumn:
        """Validates a column of ids.

        Args:
            role: The column to parse.
            row_mask: The rows that must be valid, or None for all.

        Returns:
            The ids, whose dictionary may have duplicates and invalid entries.
        """
        column = self.columns[role]
        float_errors: RowErrors = {}
        id_errors: RowErrors = {}
        ids = parse_ids(_convert_float_ids(column.values, role, float_errors), role, id_errors)
        self._record_value_errors(role, id_errors | float_errors, row_mask)
        if self._rejects_non_ids:
            self._record_value_errors(role, self._find_non_ids(role, ids), row_mask)
        return IdColumn(ids, column.codes)

    def parse_numbers(
        self, role: str, parser: ColumnParser, row_mask: BoolArray | None = None
    ) -> NDArray[Any]:
        """Validates a numeric column.

        Args:
            role: The column to parse.
            parser: Converts and validates values, after their decimal marks are normalized.
            row_mask: The rows that must be valid, or None for all.

        Returns:
            The result of `parser` for each row.

        Raises:
            BadInput: The decimal mark is ambiguous.
        """
        values, codes, numbers = self.columns[role]
        if numbers is not None:
            return self._parse_in_chunks(parser, numbers, row_mask)
        format_errors: RowErrors = {}
        value_errors: RowErrors = {}
        if not isinstance(values, np.ndarray):
            with self._translate_ambiguity(role):
                values = normalize_numbers(
                    values,
                    decimal=self.overrides.get("decimal"),
                    delimiter=self.table.delimiter,
                    errors=format_errors,
                )
        parsed_values = parser(values, value_errors)
        self._record_value_errors(role, value_errors | format_errors, row_mask)
        return parsed_values[codes]

    def parse_times(self, row_mask: BoolArray | None = None) -> Int64Array:
        """Validates the time column.

        Args:
            row_mask: The rows that must be valid, or None for all.

        Returns:
            For each row, its Unix time in milliseconds, or `UNDATED`.

        Raises:
            BadInput: The date format is ambiguous.
        """
        values, codes, unix_times = self.columns["time"]
        if not isinstance(values, np.ndarray):
            with self._translate_ambiguity("time"):
                values = normalize_times(
                    values,
                    date_format=self.overrides.get("dates"),
                    has_unix_times=unix_times is not None and bool(unix_times.any()),
                )
        value_errors: RowErrors = {}
        parsed_values = parse_times(values, value_errors)
        self._record_value_errors("time", value_errors, row_mask)
        if unix_times is None:
            return self._resolve_epoch_days(parsed_values[codes], row_mask)
        times_ms = self._parse_in_chunks(parse_times, unix_times, row_mask)
        if not unix_times.all():
            np.copyto(times_ms, parsed_values[codes], where=unix_times == 0)
        return self._resolve_epoch_days(times_ms, row_mask)

    def get_value(self, role: str, row: int) -> Any:
        """Returns the unvalidated value of a cell, or None if `role` has no column."""
        return self.columns[role].get_value(row) if role in self.columns else None

    def get_op_mask(self, *ops: str | None) -> BoolArray:
        """Returns for each row whether its op is one of `ops`. None matches an empty cell."""
        column = self.columns["op"]
        return np.array([op in ops for op in column.values], np.bool_)[column.codes]

    def get_valid_mask(self) -> BoolArray:
        """Returns for each row whether it is absent from `row_errors`."""
        is_valid = np.ones(self.row_count, np.bool_)
        is_valid[list(self.row_errors)] = False
        return is_valid

    def report_bad_rows(self, output_path: BadRowSink | None = None, *, hint: str = "") -> int:
        """Raises for the first bad row, or saves all of them.

        Args:
            output_path: The CSV file in which to save them. It is not written if there are none.
            hint: A sentence to append to the error message.

        Returns:
            The number of rows saved.

        Raises:
            BadInput: There is a bad row and `output_path` is None.
        """
        errors = {row: reason for row, reason in self.row_errors.items() if reason != _UNREPORTED}
        if not errors and not self.table.has_malformed_rows:
            return 0
        bad_rows = self.table.iter_bad_rows(errors)
        first_row = next(bad_rows, None)
        if first_row is None:
            return 0
        if output_path is None:
            message = f"{first_row.location}: {first_row.reason}"
            raise BadInput(f"{message.removesuffix('.')}. {hint}" if hint else message)
        return write_bad_rows(chain([first_row], bad_rows), output_path)

    def _resolve_epoch_days(self, times_ms: Int64Array, row_mask: BoolArray | None) -> Int64Array:
        """Converts day numbers, which were parsed as seconds, or raises if they are ambiguous."""
        date_format = self.overrides.get("dates")
        names = self.table.column_names
        if date_format == "days":
            is_day = np.abs(times_ms) < MAX_EPOCH_DAY * 1000
            day_errors: RowErrors = {}
            times_ms[is_day] = parse_times(times_ms[is_day] // 1000 * DAY_SECONDS, day_errors)
            rows = np.flatnonzero(is_day)
            for index, reason in day_errors.items():
                if row_mask is None or row_mask[rows[index]]:
                    self.row_errors.setdefault(int(rows[index]), reason)
        elif date_format is None and names and len(times_ms):
            row = int(times_ms.argmax())
            seconds, milliseconds = divmod(int(times_ms[row]), 1000)
            if not milliseconds and may_be_epoch_day(names[self.column_indexes["time"]], seconds):
                raise self._build_row_error(row, describe_ambiguous_day(seconds))
        return times_ms

    def _merge_aliases(self, table: JsonRecordTable, schema: TableSchema) -> None:
        """Records of one source may name a field differently, such as `time` and `timestamp`."""
        used_indexes = self.column_indexes.values()
        unused_indexes = [index for index in range(table.column_count) if index not in used_indexes]
        for role in self.column_indexes.keys() - self.overrides.keys():
            tiers = {
                index: tier
                for index in unused_indexes
                if (tier := schema.get_alias_tier(role, table.column_names[index])) is not None
            }
            for index in sorted(tiers, key=tiers.__getitem__):
                if tiers[index] == 0 or role == "time":
                    fallback = table.read_columns({role: index})[role]
                    self.columns[role] = coalesce_columns(self.columns[role], fallback)
                    self.alias_indexes.append(index)

    def _drop_repeated_headers(self, schema: TableSchema) -> None:
        headers = find_repeated_headers(self.table, schema, self.column_indexes, self.columns)
        for row, has_same_order in headers.items():
            if not has_same_order:
                reason = "a second header has different columns. Read each file separately."
                raise self._build_row_error(row, reason)
            self.row_errors[row] = _UNREPORTED
        if headers:
            self.table.add_note(f"{format_count(len(headers), 'repeated header')} skipped")

    def _find_non_ids(self, role: str, ids: list[str]) -> RowErrors:
        """Returns, by code, errors for null markers and for comments as wide as a row."""
        descriptions = dict.fromkeys(NULL_MARKERS.intersection(ids), "a null marker")
        if self.table.delimiter and self.column_indexes[role] == 0:
            comments = _COMMENT_LINE.findall("\n".join(["", *ids]))
            descriptions |= dict.fromkeys(comments, "a comment")
        if not descriptions:
            return {}
        hint = f"If it is an id, pass {format_columns_option('ids=literal')}"
        return {
            code: f"the {role} '{text}' looks like {descriptions[text]}. {hint}"
            for code, text in enumerate(ids)
            if text in descriptions
        }

    def _build_row_error(self, row: int, reason: str) -> BadInput:
        bad_rows = self.table.iter_bad_rows({row: reason})  # includes the malformed rows
        location = next(bad_row.location for bad_row in bad_rows if bad_row.reason == reason)
        return BadInput(f"{location}: {reason}")

    def _parse_in_chunks(
        self, parser: ColumnParser, numbers: NDArray[Any], row_mask: BoolArray | None
    ) -> NDArray[Any]:
        result_dtype = parser(numbers[:0], {}).dtype
        results = np.empty(self.row_count, result_dtype)
        for start in range(0, self.row_count, ROWS_PER_CHUNK):
            rows = slice(start, start + ROWS_PER_CHUNK)
            chunk_errors: RowErrors = {}
            results[rows] = parser(numbers[rows], chunk_errors)
            for offset, reason in chunk_errors.items():
                if row_mask is None or row_mask[start + offset]:
                    self.row_errors.setdefault(start + offset, reason)
        return results

    def _record_value_errors(
        self, role: str, errors_by_code: RowErrors, row_mask: BoolArray | None
    ) -> None:
        """Records the error of each dictionary value for every row that holds the value."""
        if not errors_by_code:
            return
        column = self.columns[role]
        is_invalid_code = np.zeros(len(column.values), np.bool_)
        is_invalid_code[list(errors_by_code)] = True
        is_invalid_row = is_invalid_code[column.codes]
        if row_mask is not None:
            is_invalid_row &= row_mask
        rows = np.flatnonzero(is_invalid_row)
        for row, code in zip(rows.tolist(), column.codes[rows].tolist(), strict=True):
            self.row_errors.setdefault(row, errors_by_code[code])

    @contextmanager
    def _translate_ambiguity(self, role: str) -> Iterator[None]:
        try:
            yield
        except AmbiguousFormatError as error:
            row = int(np.argmax(self.columns[role].codes == error.index))
            raise self._build_row_error(row, f"the {role} {error.reason}") from None


def _add_omitted_fields(
    table: JsonRecordTable, schema: TableSchema, overrides: Mapping[str, str]
) -> None:
    """Adds the required columns that are validly absent: `forget` has no item, for example."""
    if "op" not in table.column_names and table.row_count:
        return
    for role in schema.required_roles:
        field_name = overrides.get(role, role)
        has_alias = any(schema.is_alias(role, name) for name in table.column_names)
        if field_name not in table.column_names and not has_alias:
            table.add_empty_column(field_name)


def _prefer_exact_field_names(
    table: JsonRecordTable, schema: TableSchema, overrides: Mapping[str, str]
) -> Mapping[str, str]:
    """Extends `overrides` so that a field named exactly as a role precedes its aliases."""
    unused_names = set(table.column_names) - set(overrides.values())
    roles = schema.required_roles + schema.optional_roles
    exact_names = {role: role for role in roles if role in unused_names}
    return {**exact_names, **overrides}


def _convert_float_ids(values: Column, role: str, errors: RowErrors) -> Column:
    """Converts a float to an integer only if no other integer rounds to the same float."""
    if isinstance(values, np.ndarray) and values.dtype.kind != "f":
        return values
    converted = list(values)
    for index, value in enumerate(converted):
        if isinstance(value, float | np.floating):
            if value.is_integer() and abs(np.spacing(value)) <= 1:
                converted[index] = int(value)
            else:
                errors[index] = (
                    f"the {role} {format_value(float(value))} is a float, which may have lost "
                    "digits. Store ids as text or integers"
                )
    return converted
