"""Compare the 100-nearest-neighbour search with similaripy, sparse_dot_topn and implicit.

python -m benchmarks.similarity RATINGS... [--only users|items] [--runs 3]

All use 2 threads. The baselines are timed at cosine. Their cost is one sparse product for any
measure, so the other measures are compared with the fastest cosine time. With --each, the
baselines run every measure that they support.
"""

import argparse
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import similaripy
from implicit.nearest_neighbours import all_pairs_knn
from scipy import sparse
from sparse_dot_topn import sp_matmul_topn

from benchmarks.measurement import TimedResult
from sharding.domain.constants import MIN_RATING_VALUE, SCALE
from sharding.similarity import Rows, find_nearest_rows
from streamer.files import read_ratings

K = 100
THREAD_COUNT = 2
CHECKED_ROW_COUNT = 50
MEASURES = {
    "users": ["cosine", "jaccard", "pearson"],
    "items": [
        *("cosine", "tanimoto", "pearson"),
        *("cooccurrence", "loglikelihood", "cityblock", "euclidean"),
    ],
}


class BaselineTiming(NamedTuple):
    """The fastest run of one baseline library."""

    seconds: float
    library: str


def read_users(path: Path) -> Rows:
    """Return a row for each user, with the first rating in the file for each item."""
    events = read_ratings(path).events
    rated = events.value >= MIN_RATING_VALUE
    user = np.unique(events.users, return_inverse=True)[1][events.user[rated]]
    item = np.unique(events.items, return_inverse=True)[1][events.item[rated]]
    width = int(item.max()) + 1
    _, first = np.unique(user * width + item, return_index=True)
    starts = np.searchsorted(user[first], np.arange(user.max() + 2))
    return Rows(starts, item[first].astype(np.int32), events.value[rated][first], width)


def build_vectors(rows: Rows, measure: str) -> Any:
    """Return the matrix from whose row dot products `measure` is computed."""
    values = rows.values / SCALE
    lengths = np.diff(rows.starts)
    if measure == "pearson":
        row = np.repeat(np.arange(rows.height), lengths)
        values = values - np.bincount(row, values)[row] / lengths[row]
    elif measure not in ("cosine", "euclidean"):
        values = np.ones_like(values)
    return sparse.csr_matrix((values, rows.columns, rows.starts), (rows.height, rows.width))


def build_baselines(rows: Rows, measure: str) -> dict[str, Callable[[], object]]:
    """Return a call for each library that supports `measure`. Preprocessing is not timed."""
    matrix = build_vectors(rows, measure).astype(np.float32)
    # K + 1, because these libraries return each row as its own neighbour.
    options = {"k": K + 1, "num_threads": THREAD_COUNT, "verbose": False}
    if measure in ("jaccard", "tanimoto"):
        return {"similaripy": partial(similaripy.jaccard, matrix, **options)}
    if measure not in ("cosine", "pearson"):
        return {}
    normalized = similaripy.normalize(matrix, norm="l2")
    transposed = normalized.T.tocsr()
    return {
        # similaripy.cosine fails if the last row is all zeros, which centring can cause.
        "similaripy": partial(similaripy.dot_product, normalized, **options),
        "sparse_dot_topn": partial(
            sp_matmul_topn, normalized, transposed, K + 1, n_threads=THREAD_COUNT
        ),
        "implicit": partial(
            all_pairs_knn,
            transposed.astype(float),
            K + 1,
            show_progress=False,
            num_threads=THREAD_COUNT,
        ),
    }


@np.errstate(all="ignore")
def compute_reference_similarity(
    measure: str, dots: Any, a: float, b: Any, column_count: int
) -> Any:
    """Return one row's similarity to every row, by the definition of `measure`.

    Args:
        measure: A name from `MEASURES`.
        dots: The row's dot product with every row, of shape (rows,).
        a: The row's sum of squares.
        b: Every row's sum of squares, of shape (rows,).
        column_count: The width of the matrix.
    """
    if measure in ("cosine", "pearson"):
        return dots / np.sqrt(a * b)
    if measure in ("jaccard", "tanimoto"):
        return dots / (a + b - dots)
    if measure == "cityblock":
        return 1 / (1 + a + b - 2 * dots)
    if measure == "euclidean":
        return 1 / (1 + np.sqrt(a + b - 2 * dots))
    if measure == "loglikelihood":
        cells = np.array([dots, a - dots, b - dots, column_count - a - b + dots])
        marginal_products = np.array(
            [
                a * b,
                a * (column_count - b),
                (column_count - a) * b,
                (column_count - a) * (column_count - b),
            ]
        )
        return 1 - 1 / (
            1 + 2 * np.nansum(cells * np.log(cells * column_count / marginal_products), axis=0)
        )
    return dots


def verify_neighbours(rows: Rows, measure: str, neighbours: Any, values: Any) -> None:
    """Exit if a sampled row has an incorrect similarity or lacks a neighbour."""
    matrix = build_vectors(rows, measure)
    transposed = matrix.T.tocsr()
    squares = np.asarray(matrix.multiply(matrix).sum(axis=1)).ravel()
    for row in np.random.default_rng(0).integers(rows.height, size=CHECKED_ROW_COUNT):
        dots = (matrix[row] @ transposed).toarray()[0]
        expected = compute_reference_similarity(measure, dots, squares[row], squares, rows.width)
        expected[row] = 0
        expected[(dots == 0) | (np.diff(rows.starts) < 2)] = 0
        top_values = np.sort(np.append(expected, np.zeros(K)))[::-1][:K]
        actual = np.where(neighbours[row] < 0, 0, expected[neighbours[row]])
        if not np.allclose([top_values, actual], values[row], rtol=0, atol=1e-8):
            sys.exit(f"wrong {measure} neighbours for row {row}")


def measure_fastest_run(function: Callable[[], Any], run_count: int) -> TimedResult:
    """Call `function` exactly `run_count` times."""
    durations = []
    for _ in range(run_count):
        start_time = time.perf_counter()
        result = function()
        durations.append(time.perf_counter() - start_time)
    return TimedResult(min(durations), result)


def compare_libraries(
    rows: Rows, measures: list[str], run_count: int, time_each_measure: bool
) -> None:
    """Print streamer's time and the fastest baseline's for `measures`, which start with cosine."""
    fastest: dict[str, BaselineTiming] = {}
    for measure in measures:
        baselines = (
            build_baselines(rows, measure) if time_each_measure or measure == "cosine" else {}
        )
        if baselines:
            fastest[measure] = min(
                BaselineTiming(measure_fastest_run(function, run_count).seconds, library)
                for library, function in baselines.items()
            )
            baseline = fastest[measure]
            label = baseline.library
        else:
            baseline = fastest["cosine"]
            label = f"{baseline.library} at cosine"
        search = partial(find_nearest_rows, rows, K, measure, threads=THREAD_COUNT)
        seconds, lists = measure_fastest_run(search, run_count)
        verify_neighbours(rows, measure, *lists)
        print(
            f"  {measure:14}{seconds:8.3f} s {baseline.seconds / seconds:6.1f}x  "
            f"{label} ({baseline.seconds:.3f} s)"
        )


def main() -> None:
    """Run the comparison for each file."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ratings", nargs="+", type=Path)
    parser.add_argument("--only", choices=MEASURES)
    parser.add_argument(
        "--runs", type=int, default=3, help="the fastest is reported; the first may compile"
    )
    parser.add_argument("--each", action="store_true", help="time the baselines at every measure")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", module="implicit")
    for path in args.ratings:
        users = read_users(path)
        for side in [args.only] if args.only else MEASURES:
            rows = users if side == "users" else users.transposed()
            print(f"{path}, {side}: {rows.height:,} x {rows.width:,}", flush=True)
            compare_libraries(rows, MEASURES[side], args.runs, args.each)


if __name__ == "__main__":
    main()
