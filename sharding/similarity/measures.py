"""The similarity measures. Each is a weighting of a row's values, and a formula.

A formula takes two rows' dot product and their *sizes*: the Euclidean norm of a row's weights for
COSINE, and the squared norm otherwise. Its result is *quantized*: multiplied by `Measure.scale`
and rounded to a whole number.
"""

from typing import NamedTuple

import numpy as np

from sharding.domain.arrays import Float64Array, NumericArray
from sharding.domain.constants import BILLION, SCALE, UNRATE
from sharding.kernels.jit import inline, kernel, leaf
from sharding.kernels.sparse import Rows, WeightedRows

# Weightings
RATINGS = 0
BINARY = 1
CENTRED = 2
CENTRED_ON_MAGNITUDE = 3

# Formulas
COSINE = 0
EUCLIDEAN = 1
JACCARD = 2
COOCCURRENCE = 3
CITYBLOCK = 4
LOGLIKELIHOOD = 5


class _Definition(NamedTuple):
    weighting: int
    formula: int


MEASURES = {
    "cosine": _Definition(RATINGS, COSINE),
    "jaccard": _Definition(BINARY, JACCARD),
    "pearson": _Definition(CENTRED, COSINE),
    "cooccurrence": _Definition(BINARY, COOCCURRENCE),
    "loglikelihood": _Definition(BINARY, LOGLIKELIHOOD),
    "tanimoto": _Definition(BINARY, JACCARD),
    "cityblock": _Definition(BINARY, CITYBLOCK),
    "euclidean": _Definition(RATINGS, EUCLIDEAN),
    # Mahout subtracts the mean of the absolute values, which differs only for negative ratings.
    "mahout-pearson": _Definition(CENTRED_ON_MAGNITUDE, COSINE),
}


class Measure(NamedTuple):
    """A measure's parameters for one matrix, in the form that kernels take."""

    weighting: int
    formula: int
    rating_unit: float  # the stored value of a rating of 1: the unit of Euclidean distances
    scale: float  # similarities are rounded to multiples of 1 / scale
    threshold: float  # the lowest quantized similarity of a neighbour
    x_log_x: Float64Array  # for LOGLIKELIHOOD: x ln x, for x from 0 to the number of columns

    @classmethod
    def from_name(cls, name: str, rows: Rows, threshold: float | None = None) -> "Measure":
        """Look up a measure.

        Args:
            name: A key of MEASURES.
            rows: The matrix. Integer values are thousandths, and floats are used unscaled.
            threshold: The minimum similarity of a neighbour.

        Raises:
            ValueError: `name` is unknown.
        """
        if name not in MEASURES:
            raise ValueError(f"unknown similarity {name!r}: choose from {', '.join(MEASURES)}")
        weighting, formula = MEASURES[name]
        # Co-occurrence counts are whole numbers, and in billionths would overflow a candidate key.
        scale = 1.0 if formula == COOCCURRENCE else float(BILLION)
        x_log_x = np.empty(0)
        if formula == LOGLIKELIHOOD:
            counts = np.arange(rows.width + 1.0)
            x_log_x = counts * np.log(counts.clip(1))
        return cls(
            weighting=weighting,
            formula=formula,
            rating_unit=1.0 if rows.values.dtype.kind == "f" else float(SCALE),
            scale=scale,
            threshold=max(1.0, float(np.rint((threshold or 0) * scale))),
            x_log_x=x_log_x,
        )


def weight_rows(rows: Rows, measure: Measure) -> WeightedRows:
    """Return `rows` with the measure's weights as values, and the size of each row."""
    weights, sizes = _compute_weights(rows, measure)
    return WeightedRows(rows._replace(values=weights), sizes)


@kernel
def _compute_weights(rows: Rows, measure: Measure) -> tuple[Float64Array, Float64Array]:
    """Return the weights, of shape (entry count,), and the sizes, of shape (row count,)."""
    weights = np.empty(len(rows.values))
    sizes = np.empty(len(rows.starts) - 1)
    for row in range(len(sizes)):
        start = rows.starts[row]
        stop = rows.starts[row + 1]
        gain, offset = compute_weight_transform(measure, rows.values[start:stop])
        squared_norm = 0.0
        for entry in range(start, stop):
            weight = gain * rows.values[entry] - offset
            weights[entry] = weight
            squared_norm += weight * weight
        sizes[row] = compute_row_size(measure, squared_norm)
    return weights, sizes


@inline
def compute_weight_transform(measure: Measure, values: NumericArray) -> tuple[float, float]:
    """Return the gain and offset of one row, such that weight = gain * value - offset.

    `values` has shape (entry count,). Entries equal to UNRATE are skipped.
    """
    if measure.weighting == RATINGS:
        return 1.0, 0.0
    if measure.weighting == BINARY:
        return 0.0, -1.0
    # A cosine ignores scale, so count * value - total can replace value - mean, and is an integer.
    # Summing differences from the first value makes a constant row of floats exactly 0 too.
    count = 0
    first_term = 0
    difference_sum = 0
    for index in range(len(values)):
        value = values[index]
        if value != UNRATE:
            term = abs(value) if measure.weighting == CENTRED_ON_MAGNITUDE else value
            first_term = first_term if count else term
            difference_sum += term - first_term
            count += 1
    return float(count), float(count * first_term + difference_sum)


@inline
def compute_row_size(measure: Measure, squared_norm: float) -> float:
    """Return a row's size, given the sum of its squared weights."""
    return np.sqrt(squared_norm) if measure.formula == COSINE else squared_norm


@leaf
def compute_similarities(
    measure: Measure, dots: Float64Array, size: float, sizes: Float64Array, count: int
) -> None:
    """Convert one row's dot products with other rows to quantized similarities, in place.

    A dot product of 0 gives a similarity of 0, and for COOCCURRENCE the two are always equal.
    Each formula has its own loop so that it can be vectorized.

    Args:
        measure: The similarity measure.
        dots: The dot products, of shape (at least `count`,).
        size: The row's size.
        sizes: The other rows' sizes, of shape (at least `count`,).
        count: The number of other rows.
    """
    scale = measure.scale
    if measure.formula == COSINE:
        for index in range(count):
            dot = dots[index]
            dots[index] = np.rint(scale * (dot / (size * sizes[index]))) if dot else 0
    elif measure.formula == JACCARD:
        for index in range(count):
            dot = dots[index]
            dots[index] = np.rint(scale * (dot / (size + sizes[index] - dot))) if dot else 0
    elif measure.formula == CITYBLOCK:
        for index in range(count):
            dot = dots[index]
            dots[index] = np.rint(scale * (1 / (1 + size + sizes[index] - 2 * dot))) if dot else 0
    elif measure.formula == EUCLIDEAN:
        for index in range(count):
            dot = dots[index]
            distance = np.sqrt(max(0.0, size + sizes[index] - 2 * dot)) / measure.rating_unit
            dots[index] = np.rint(scale * (1 / (1 + distance))) if dot else 0
    elif measure.formula == LOGLIKELIHOOD:
        x_log_x = measure.x_log_x
        for index in range(count):
            ratio = _compute_log_likelihood_ratio(
                x_log_x, int(dots[index]), int(size), int(sizes[index])
            )
            dots[index] = np.rint(scale * (1 - 1 / (1 + ratio)))


@inline
def _compute_log_likelihood_ratio(
    x_log_x: Float64Array, shared_count: int, count_a: int, count_b: int
) -> float:
    """Return Dunning's statistic for two rows, from their entry counts and their shared entries."""
    column_count = len(x_log_x) - 1
    # Independent rows must give exactly 0, where the sums below would leave rounding error.
    if shared_count == 0 or shared_count * column_count == count_a * count_b:
        return 0.0
    neither_count = column_count - count_a - count_b + shared_count
    diagonal = x_log_x[shared_count] + x_log_x[neither_count]
    off_diagonal = x_log_x[count_a - shared_count] + x_log_x[count_b - shared_count]
    margin_a = x_log_x[count_a] + x_log_x[column_count - count_a]
    margin_b = x_log_x[count_b] + x_log_x[column_count - count_b]
    cells = diagonal + off_diagonal
    margins = margin_a + margin_b
    return max(0.0, 2 * float(cells + x_log_x[column_count] - margins))
