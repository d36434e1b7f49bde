"""Sparse matrices in compressed sparse row (CSR) form."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sharding.domain.arrays import BoolArray, Float64Array, Int32Array, Int64Array, NumericArray
from sharding.kernels.jit import kernel


class Rows(NamedTuple):
    """A CSR matrix. The entries of `row` are those from `starts[row]` up to `starts[row + 1]`.

    Attributes:
        starts: Shape (height + 1,): offsets into `columns` and `values`.
        columns: Shape (entry_count,): unique within a row, in any order.
        values: Shape (entry_count,): int32 thousandths, where 0 is a valid rating, or floats.
        width: The number of columns.
    """

    starts: Int64Array
    columns: Int32Array
    values: NumericArray
    width: int

    @property
    def height(self) -> int:
        """The number of rows."""
        return len(self.starts) - 1

    def checked(self) -> "Rows":
        """Validate the matrix for use in kernels, which check no bounds.

        Returns:
            The same matrix with contiguous arrays of the dtypes that kernels take.

        Raises:
            ValueError: `starts` is inconsistent with the entries, or a column is out of range.
        """
        starts = np.ascontiguousarray(self.starts, np.int64)
        columns = np.ascontiguousarray(self.columns, np.int32)
        value_dtype = np.float64 if self.values.dtype.kind == "f" else np.int32
        values = np.ascontiguousarray(self.values, value_dtype)
        covers_entries = starts[0] == 0 and starts[-1] == len(columns) == len(values)
        if not covers_entries or (starts[1:] < starts[:-1]).any():
            raise ValueError(
                f"starts must rise monotonically from 0 to the length of columns ({len(columns)}) "
                f"and of values ({len(values)}), got {starts}"
            )
        # As unsigned, a negative column exceeds every width, so one pass checks both limits.
        if len(columns) and columns.view(np.uint32).max() >= self.width:
            raise ValueError(
                f"columns must be at least 0 and below the width ({self.width}), "
                f"got {columns.min()} to {columns.max()}"
            )
        return Rows(starts, columns, values, int(self.width))

    def column_counts(self) -> Int64Array:
        """Return the number of entries in each column, with shape (width,)."""
        return _count_columns(self.columns, self.width)

    def transposed(self) -> "Rows":
        """Return the transpose, with each row sorted by column.

        Raises:
            ValueError: The matrix is invalid: see `checked`.
        """
        return Rows(*transpose_rows(self.checked(), np.arange(self.height)), self.height)


class WeightedRows(NamedTuple):
    """A matrix that is prepared for a similarity measure."""

    rows: Rows  # the values are the measure's weights
    sizes: Float64Array  # shape (height,): the per-row term of the measure's formula


class TransposedRows(NamedTuple):
    """The arrays of a transposed `Rows`, whose width is the original height."""

    starts: Int64Array  # shape (original width + 1,)
    columns: Int32Array  # the original row of each entry
    values: NumericArray


@kernel
def _count_columns(columns: Int32Array, width: int) -> Int64Array:
    counts = np.zeros(width, np.int64)  # `np.bincount` would copy `columns` to int64
    for column in columns:
        counts[column] += 1
    return counts


@kernel
def transpose_rows(rows: Rows, selected_rows: Int64Array) -> TransposedRows:
    """Transpose a subset of the rows.

    Args:
        rows: A checked matrix.
        selected_rows: The indexes of the rows to include. Each result row lists them in this
            order, under their original indexes.
    """
    # Column c is counted at c + 2, so the prefix sum leaves its start at c + 1. That element is
    # then its write cursor, and finishes as the start of column c + 1.
    starts = np.zeros(rows.width + 2, np.int64)
    for row in selected_rows:
        for column in rows.columns[rows.starts[row] : rows.starts[row + 1]]:
            starts[column + 2] += 1
    for column in range(rows.width):
        starts[column + 2] += starts[column + 1]
    source_rows = np.empty(starts[-1], np.int32)
    values = np.empty(starts[-1], rows.values.dtype)
    for row in selected_rows:
        for entry in range(rows.starts[row], rows.starts[row + 1]):
            position = starts[rows.columns[entry] + 1]
            starts[rows.columns[entry] + 1] = position + 1
            source_rows[position] = row
            values[position] = rows.values[entry]
    return TransposedRows(starts[:-1], source_rows, values)


def compute_row_starts(row_lengths: NumericArray) -> Int64Array:
    """Return the `Rows.starts` of rows that have these numbers of entries."""
    return np.concatenate([[0], np.cumsum(row_lengths, dtype=np.int64)])


def build_from_pairs(rows: NumericArray, columns: Int32Array, height: int, width: int) -> Rows:
    """Build a matrix with the value 1 at each (row, column) pair.

    Args:
        rows: Shape (entry_count,): the row of each entry, in any order.
        columns: Shape (entry_count,): the column of each entry. Their order in a row is kept.
        height: The number of rows.
        width: The number of columns.
    """
    starts = compute_row_starts(np.bincount(rows, minlength=height))
    return Rows(starts, columns[np.argsort(rows, kind="stable")], np.ones_like(columns), width)


def stack_rows(matrices: Sequence[Rows], width: int) -> Rows:
    """Stack zero or more matrices of `width` columns vertically. The values become float64."""
    row_lengths = [np.diff(rows.starts) for rows in matrices]
    starts = compute_row_starts(np.concatenate([np.empty(0, np.int64), *row_lengths]))
    columns = np.concatenate([np.empty(0, np.int32), *(rows.columns for rows in matrices)])
    values = np.concatenate([np.empty(0), *(rows.values for rows in matrices)])
    return Rows(starts, columns, values, width)


def get_row_indexes(rows: Rows) -> NumericArray:
    """Return the row of each entry, with shape (entry_count,)."""
    return np.repeat(np.arange(rows.height, dtype=np.int32), np.diff(rows.starts))


def filter_entries(rows: Rows, mask: BoolArray) -> Rows:
    """Keep the entries that `mask`, of shape (entry_count,), selects. The height is unchanged."""
    if mask.all():
        return rows
    starts = rows.starts - np.searchsorted(np.flatnonzero(~mask), rows.starts)
    return Rows(starts, rows.columns[mask], rows.values[mask], rows.width)


def filter_rows_by_length(rows: Rows, min_length: int) -> Rows:
    """Drop the rows with fewer than `min_length` entries. `min_length` must be at least 1."""
    row_lengths = np.diff(rows.starts)
    filtered = filter_entries(rows, np.repeat(row_lengths >= min_length, row_lengths))
    return filtered._replace(starts=np.unique(filtered.starts))  # removes the empty rows


def slice_rows(rows: Rows, start: int, stop: int) -> Rows:
    """Return the rows from `start` up to `stop`, as views. `stop` may exceed the height."""
    starts = rows.starts[start : stop + 1]
    entries = slice(starts[0], starts[-1])
    return Rows(starts - starts[0], rows.columns[entries], rows.values[entries], rows.width)


def fill_values(rows: Rows, value: int) -> Rows:
    """Return a matrix with the same entries, each with the int32 `value`."""
    return rows._replace(values=np.full(len(rows.columns), value, np.int32))


@kernel
def gather_values(source: Rows, pattern: Rows) -> Float64Array:
    """Read one matrix at the entries of another.

    Args:
        source: The matrix to read, at least as high and as wide as `pattern`.
        pattern: The (row, column) pairs to read. Its values are ignored.

    Returns:
        Shape (entry count of `pattern`,): the values, with 0 where `source` has no entry.
    """
    dense_row = np.zeros(source.width)
    values = np.empty(len(pattern.columns))
    for row in range(len(pattern.starts) - 1):
        for entry in range(source.starts[row], source.starts[row + 1]):
            dense_row[source.columns[entry]] = source.values[entry]
        for entry in range(pattern.starts[row], pattern.starts[row + 1]):
            values[entry] = dense_row[pattern.columns[entry]]
        for entry in range(source.starts[row], source.starts[row + 1]):
            dense_row[source.columns[entry]] = 0
    return values
