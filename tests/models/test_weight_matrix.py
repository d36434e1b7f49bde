"""The sparse matrix product, against NumPy's dense product."""

import numpy as np
import pytest

from sharding.kernels import sparse
from sharding.kernels.sparse import Rows
from streamer.models.algorithms.weight_matrix import WeightMatrix


def convert_to_sparse(matrix):
    rows, columns = np.nonzero(matrix)
    starts = sparse.compute_row_starts(np.count_nonzero(matrix, axis=1))
    return Rows(starts, columns, matrix[rows, columns], matrix.shape[1]).checked()


def convert_to_dense(rows):
    matrix = np.zeros((rows.height, rows.width))
    np.add.at(matrix, (sparse.get_row_indexes(rows), rows.columns), rows.values)
    return matrix


@pytest.mark.parametrize("density", [0, 0.05, 0.9], ids=["empty", "few terms", "many terms"])
def test_multiply_returns_positive_entries_of_dense_product(density):
    rng = np.random.default_rng(0)
    factors = rng.integers(-3, 6, (20, 60)) * (rng.random((20, 60)) < density)
    weights = rng.integers(1, 10, (60, 80)) * (rng.random((60, 80)) < density)
    matrix = WeightMatrix(convert_to_sparse(weights), scale=4)

    product = matrix.multiply(convert_to_sparse(factors), factor_scale=2)

    expected = np.maximum(factors @ weights, 0) / 8
    assert np.array_equal(convert_to_dense(product), expected)
    assert len(product.values) == np.count_nonzero(expected)


def test_multiply_downscales_only_rows_that_would_overflow():
    matrix = WeightMatrix(convert_to_sparse(np.full((50, 1), 10**9)))
    factors = np.array([[10**9] * 50, [1] * 50])
    product = matrix.multiply(convert_to_sparse(factors))
    assert product.values.tolist() == [pytest.approx(50 * 10**18), 50 * 10**9]
