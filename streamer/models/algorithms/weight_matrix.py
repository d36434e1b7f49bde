"""A sparse matrix of fixed-point weights, and its exact product with users' ratings.

Each row is a source (a rated item, or a rule's antecedent) and each column a target. Weights are
integers, so a sum does not depend on the order of its terms.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from sharding.domain.arrays import Float64Array, Int32Array, Int64Array
from sharding.kernels import sparse
from sharding.kernels.jit import as_index, as_int64, kernel
from sharding.kernels.sparse import Rows
from streamer.models.protocol import Arrays

MAX_SUM = 2.0**62  # half of the int64 range, which leaves a margin for rounding


class WeightEntry(NamedTuple):
    """One result of `WeightMatrix.iter_entries`."""

    source_index: int  # into the `sources` argument
    target_index: int  # into the `targets` argument
    weight: float


def encode_weights(weights: Rows, scale: int) -> Arrays:
    """Convert a matrix to the arrays that `WeightMatrix.from_arrays` reads.

    Args:
        weights: The matrix, with a row for each source.
        scale: Weights are rounded to multiples of 1 / scale. Scaled weights must fit int32.

    Returns:
        The arrays to store. Their keys are part of the stored format.
    """
    return {
        "starts": weights.starts,
        "targets": weights.columns,
        "weights": np.rint(weights.values * scale).astype(np.int32),
        "steps": np.array(scale),
    }


class WeightMatrix:
    """An immutable CSR matrix of fixed-point weights. Its methods are thread-safe.

    Args:
        rows: Integer weights, in units of 1 / scale.
        scale: The integer that represents a weight of 1.

    Raises:
        ValueError: `rows` is not a valid CSR matrix.
    """

    def __init__(self, rows: Rows, scale: int = 1) -> None:
        self.rows = rows.checked()
        self._scale = scale
        self._max_weight = float(self.rows.values.max(initial=1))

    @classmethod
    def from_arrays(cls, arrays: Arrays, width: int) -> Self:
        """Restore a matrix of `width` targets from the result of `encode_weights`."""
        rows = Rows(
            starts=arrays["starts"],
            columns=arrays["targets"],
            values=arrays["weights"],
            width=width,
        )
        return cls(rows, scale=int(arrays["steps"]))

    def decode_weights(self) -> Rows:
        """Return the matrix with floating-point weights."""
        return self.rows._replace(values=self.rows.values / self._scale)

    def multiply(self, factors: Rows, factor_scale: int = 1) -> Rows:
        """Compute the matrix product `factors @ self`.

        Args:
            factors: Integers, with a row for each user and a column for each source.
            factor_scale: The integer that represents a factor of 1.

        Returns:
            The positive entries of the product, as floats, with a row for each user.
        """
        divisor = float(self._scale * factor_scale)
        starts, columns, values = _multiply(factors.checked(), self.rows, self._max_weight, divisor)
        return Rows(starts, columns, values, self.rows.width)

    def iter_entries(self, sources: Int32Array, targets: Sequence[int]) -> Iterator[WeightEntry]:
        """Yield the entries in the rows `sources` and the columns `targets`, row by row."""
        target_indexes = {target: index for index, target in enumerate(targets)}
        is_requested = np.zeros(self.rows.width, np.bool_)
        is_requested[list(targets)] = True
        for source_index, source in enumerate(sources.tolist()):
            row = sparse.slice_rows(self.rows, source, source + 1)
            for entry in np.flatnonzero(is_requested[row.columns]):
                yield WeightEntry(
                    source_index=source_index,
                    target_index=target_indexes[row.columns[entry]],
                    weight=int(row.values[entry]) / self._scale,
                )


@kernel
def _multiply(
    factors: Rows, weights: Rows, max_weight: float, divisor: float
) -> tuple[Int64Array, Int32Array, Float64Array]:
    """Multiply two CSR matrices row by row, in a dense accumulator (Gustavson's algorithm).

    Args:
        factors: (users, sources) int32.
        weights: (sources, targets) int32.
        max_weight: The largest of `weights.values`.
        divisor: Converts an integer sum to the result's unit.

    Returns:
        The starts, columns and values of the positive entries of the (users, targets) product.
    """
    row_count = len(factors.starts) - 1
    term_counts = np.zeros(row_count, np.int64)
    capacity = 1  # the branch-free loops below write one entry past the last result
    for row in range(row_count):
        for entry in range(factors.starts[row], factors.starts[row + 1]):
            source = factors.columns[entry]
            term_counts[row] += weights.starts[source + 1] - weights.starts[source]
        capacity += min(term_counts[row], weights.width)

    starts = np.zeros(row_count + 1, np.int64)
    columns = np.empty(capacity, np.int32)
    values = np.empty(capacity)
    sums = np.zeros(weights.width, np.int64)  # all zero between rows
    size = 0
    for row in range(row_count):
        sources = factors.columns[factors.starts[row] : factors.starts[row + 1]]
        row_factors = factors.values[factors.starts[row] : factors.starts[row + 1]]
        downscale = _compute_downscale(row_factors, max_weight)
        for index, source in enumerate(sources):
            factor = as_int64(row_factors[index])
            if downscale > 1:
                factor = round(factor / downscale)
            for entry in range(weights.starts[source], weights.starts[source + 1]):
                target = as_index(weights.columns[as_index(entry)])
                sums[target] += factor * weights.values[as_index(entry)]

        # Scanning every target is faster than revisiting the terms, unless the terms are few.
        if 2 * term_counts[row] >= weights.width:
            for column in range(weights.width):
                columns[as_index(size)] = column
                values[as_index(size)] = sums[column]
                size += sums[column] > 0
                sums[column] = 0
        else:
            for source in sources:
                for entry in range(weights.starts[source], weights.starts[source + 1]):
                    target = as_index(weights.columns[as_index(entry)])
                    columns[as_index(size)] = target
                    values[as_index(size)] = sums[target]
                    size += sums[target] > 0
                    sums[target] = 0  # so a repeated target is output once

        row_values = values[starts[row] : size]
        for index in range(len(row_values)):
            row_values[index] = row_values[index] * downscale / divisor
        starts[row + 1] = size
    return starts, columns[:size], values[:size]


@kernel
def _compute_downscale(factors: Int32Array, max_weight: float) -> int:
    """Return the divisor for one row's `factors`, (entries,), that keeps its sums within int64.

    It exceeds 1 only for extreme inputs, such as ratings in the millions.
    """
    sum_bound = 0.0
    for factor in factors:
        sum_bound += max_weight * abs(factor)
    return 1 + int(sum_bound / MAX_SUM)
