"""CSR operations, compared with dense arrays in which NaN marks a missing entry."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from sharding.kernels import sparse
from sharding.kernels.sparse import Rows

HEIGHT = 12
WIDTH = 7


def generate_dense(seed):
    """Return a matrix with explicit zeros, and an empty first row, last row and last column."""
    generator = np.random.default_rng(seed)
    dense = generator.integers(-2, 5, (HEIGHT, WIDTH)).astype(float)
    dense[generator.random(dense.shape) < 0.5] = np.nan
    dense[[0, -1]] = np.nan
    dense[:, -1] = np.nan
    return dense


def convert_to_rows(dense, dtype=np.int32):
    has_entry = ~np.isnan(dense)
    starts = np.cumsum([0, *has_entry.sum(axis=1)])
    _, columns = np.nonzero(has_entry)
    return Rows(starts, columns.astype(np.int32), dense[has_entry].astype(dtype), dense.shape[1])


def convert_to_dense(rows):
    dense = np.full((rows.height, rows.width), np.nan)
    for row in range(rows.height):
        entries = slice(rows.starts[row], rows.starts[row + 1])
        dense[row, rows.columns[entries]] = rows.values[entries]
    return dense


@pytest.fixture
def dense():
    return generate_dense(0)


@pytest.fixture
def rows(dense):
    return convert_to_rows(dense)


@pytest.mark.parametrize(("dtype", "expected"), [(np.int64, np.int32), (np.float32, np.float64)])
def test_checked_converts_to_kernel_dtypes(dtype, expected):
    rows = Rows(np.array([0, 1], np.int16), np.array([1]), np.array([3], dtype), 2).checked()
    assert rows.starts.dtype == np.int64
    assert rows.columns.dtype == np.int32
    assert rows.values.dtype == expected


@pytest.mark.parametrize(
    ("starts", "columns", "message"),
    [
        ([1, 2], [0, 1], r"starts must rise .* got \[1 2\]"),
        ([0, 3], [0, 1], r"starts must rise .* got \[0 3\]"),
        ([0, 2, 1, 2], [0, 1], r"starts must rise .* got \[0 2 1 2\]"),
        ([0, 1], [0], r"columns \(1\) and of values \(2\)"),
        ([0, 2], [0, 2], r"below the width \(2\), got 0 to 2"),
        ([0, 2], [-1, 0], r"at least 0 .* got -1 to 0"),
    ],
)
def test_checked_rejects_invalid_matrix(starts, columns, message):
    with pytest.raises(ValueError, match=message):
        Rows(np.array(starts), np.array(columns), np.ones(2), 2).checked()


def test_column_counts_include_explicit_zeros(dense, rows):
    assert_array_equal(rows.column_counts(), (~np.isnan(dense)).sum(axis=0))


def test_transposed_matches_dense_transpose(dense, rows):
    transposed = rows.transposed()
    assert_array_equal(convert_to_dense(transposed), dense.T)
    assert_array_equal(transposed.columns, convert_to_rows(dense.T).columns)


def test_transpose_rows_omits_unselected_rows(dense, rows):
    transposed = Rows(*sparse.transpose_rows(rows, np.arange(0, HEIGHT, 2)), HEIGHT)
    dense[1::2] = np.nan
    assert_array_equal(convert_to_dense(transposed), dense.T)


def test_build_from_pairs_accepts_any_order(dense, rows):
    order = np.random.default_rng(1).permutation(len(rows.columns))
    row_indexes = sparse.get_row_indexes(rows)
    actual = sparse.build_from_pairs(row_indexes[order], rows.columns[order], HEIGHT, WIDTH)
    assert_array_equal(convert_to_dense(actual), np.where(np.isnan(dense), np.nan, 1))


def test_stack_rows_matches_vstack(dense, rows):
    other_dense = generate_dense(1)
    stacked = sparse.stack_rows([rows, convert_to_rows(other_dense)], WIDTH)
    assert_array_equal(convert_to_dense(stacked), np.vstack([dense, other_dense]))
    assert sparse.stack_rows([], WIDTH).height == 0


@pytest.mark.parametrize("min_value", [-10, 2, 10])
def test_filter_entries_keeps_height(dense, rows, min_value):
    filtered = sparse.filter_entries(rows, rows.values >= min_value)
    assert_array_equal(convert_to_dense(filtered), np.where(dense >= min_value, dense, np.nan))


@pytest.mark.parametrize("min_length", [1, 3, WIDTH])
def test_filter_rows_by_length_drops_short_rows(dense, rows, min_length):
    expected = dense[(~np.isnan(dense)).sum(axis=1) >= min_length]
    assert_array_equal(convert_to_dense(sparse.filter_rows_by_length(rows, min_length)), expected)


@pytest.mark.parametrize(("start", "stop"), [(0, 1), (3, 3), (2, 6), (5, 100)])
def test_slice_rows_matches_dense_slice(dense, rows, start, stop):
    assert_array_equal(convert_to_dense(sparse.slice_rows(rows, start, stop)), dense[start:stop])


def test_fill_values_keeps_entries(dense, rows):
    expected = np.where(np.isnan(dense), np.nan, 9)
    assert_array_equal(convert_to_dense(sparse.fill_values(rows, 9)), expected)


def test_gather_values_returns_zero_for_missing_entries(dense, rows):
    pattern = generate_dense(1)
    expected = np.nan_to_num(dense)[~np.isnan(pattern)]
    assert_array_equal(sparse.gather_values(rows, convert_to_rows(pattern, np.float64)), expected)
