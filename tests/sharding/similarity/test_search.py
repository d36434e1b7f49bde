"""Both similarity searches agree with the measures' definitions and with Mahout."""

import csv
import time
from pathlib import Path

import numpy as np
import pytest
from numba.typed import List

from sharding.domain.constants import UNRATE
from sharding.similarity import MEASURES, Rows, all_pairs, find_nearest_among, find_nearest_rows

SHARED_DIRECTORY = Path(__file__).parents[4] / "shared"


def build_rows(table):
    """Return sparse rows, with shuffled columns, of a table of thousandths. NaN is unrated."""
    table = np.asarray(table, float)
    row, column = np.nonzero(~np.isnan(table))
    order = np.lexsort((np.random.default_rng(0).random(len(row)), row))
    starts = np.searchsorted(row, np.arange(len(table) + 1))
    values = table[row, column][order].astype(np.int32)
    return Rows(starts, column[order].astype(np.int32), values, table.shape[1])


def build_pool(table):
    """Return a shard's rating rows, with UNRATE entries in some of the unrated columns."""
    pool = List()
    for index, row in enumerate(table):
        is_removed = np.isnan(row) & (np.arange(len(row)) % 7 == index % 7)
        columns = np.flatnonzero(~np.isnan(row) | is_removed)
        values = np.nan_to_num(row[columns], nan=UNRATE)
        pool.append(np.column_stack([columns, values]).astype(np.int32))
    return pool


def build_random_table(seed, height, width, density, ratings):
    rng = np.random.default_rng(seed)
    table = rng.choice(np.array(ratings, float), (height, width))
    table[rng.random((height, width)) > density * rng.lognormal(0, 1, (height, 1))] = np.nan
    return table


def compute_entropy(*counts):
    def compute_x_log_x(x):
        return x * np.log(np.maximum(x, 1))

    return compute_x_log_x(sum(counts)) - sum(map(compute_x_log_x, counts))


@np.errstate(all="ignore")
def compute_all_similarities(table, measure):
    """Return every pair's similarity, computed directly from the definitions."""
    is_rated = (~np.isnan(table)).astype(float)
    weights = np.nan_to_num(table)
    column_count = table.shape[1]
    shared_counts = is_rated @ is_rated.T
    counts = is_rated.sum(1, keepdims=True)
    if measure.endswith("pearson"):
        mean = (weights if measure == "pearson" else abs(weights)).sum(1, keepdims=True) / counts
        weights = np.nan_to_num(table - mean)
    dots = weights @ weights.T
    squared_norms = (weights * weights).sum(1, keepdims=True)
    if measure == "euclidean":
        return (dots != 0) / (1 + np.sqrt(squared_norms + squared_norms.T - 2 * dots) / 1000)
    if measure == "loglikelihood":
        cells = compute_entropy(
            shared_counts,
            counts - shared_counts,
            counts.T - shared_counts,
            column_count - counts - counts.T + shared_counts,
        )
        ratio = 2 * (
            compute_entropy(counts, column_count - counts)
            + compute_entropy(counts.T, column_count - counts.T)
            - cells
        )
        return (shared_counts > 0) * (1 - 1 / (1 + ratio))
    if measure == "cityblock":
        return (shared_counts > 0) / (1 + counts + counts.T - 2 * shared_counts)
    if measure in ("jaccard", "tanimoto"):
        return shared_counts / (counts + counts.T - shared_counts)
    if measure == "cooccurrence":
        return shared_counts
    return dots / (np.sqrt(squared_norms) * np.sqrt(squared_norms.T))


def compute_expected_neighbours(table, k, measure, min_entry_count=2, threshold=0):
    values = np.nan_to_num(compute_all_similarities(table, measure)).round(9)
    np.fill_diagonal(values, 0)
    values[:, (~np.isnan(table)).sum(1) < min_entry_count] = 0
    values[values < threshold] = 0
    return select_top_k(values, k)


def select_top_k(values, k):
    values = np.pad(values, ((0, 0), (0, k)))
    index = np.argsort(-values, kind="stable")[:, :k]
    values = np.take_along_axis(values, index, 1)
    return np.where(values > 0, index, -1), values


def assert_neighbours_equal(actual, expected):
    expected_rows, expected_similarities = expected
    np.testing.assert_array_equal(actual.rows, expected_rows)
    np.testing.assert_array_equal(actual.similarities, expected_similarities)


TABLES = {
    "stars": build_random_table(1, 600, 90, 0.3, [1000, 2000, 3000, 4000, 5000]),
    "ties": build_random_table(2, 700, 300, 0.006, [1000, 2000]),
    "signed": build_random_table(3, 300, 40, 0.3, [-2500, -1000, 0, 500, 1000]),
    "percent": build_random_table(4, 300, 200, 0.4, range(0, 100_001, 1000)),
    "plays": build_random_table(5, 300, 60, 0.3, [1000, 13_000, 4_097_000, 352_698_000, 1]),
}


@pytest.fixture(params=["tiles", "inverted"])
def _force_algorithm(request, monkeypatch):
    monkeypatch.setattr(all_pairs, "_is_tiling_faster", lambda _: request.param == "tiles")


with_each_algorithm = pytest.mark.usefixtures("_force_algorithm")


@with_each_algorithm
@pytest.mark.parametrize("measure", MEASURES)
@pytest.mark.parametrize("table_name", TABLES)
def test_find_nearest_rows_matches_definitions(table_name, measure):
    table = TABLES[table_name]
    expected = compute_expected_neighbours(table, 7, measure)
    for threads in (1, 3):
        assert_neighbours_equal(
            find_nearest_rows(build_rows(table), 7, measure, threads=threads), expected
        )


@pytest.mark.parametrize("measure", MEASURES)
@pytest.mark.parametrize("table_name", TABLES)
@pytest.mark.parametrize("query_count", [1, 11, 290])
def test_find_nearest_among_matches_definitions(table_name, measure, query_count):
    table = TABLES[table_name]
    candidates = np.random.default_rng(query_count).permutation(len(table))[:290].astype(np.int32)
    index, values = compute_expected_neighbours(table[candidates], 7, measure)
    own_rows = candidates[-query_count:]
    queries = build_rows(table[own_rows])
    actual = find_nearest_among(
        queries, build_pool(table), candidates, table.shape[1], 7, measure, own_rows=own_rows
    )
    assert_neighbours_equal(
        actual, (np.where(index < 0, -1, candidates[index])[-query_count:], values[-query_count:])
    )


@pytest.mark.parametrize("query_count", [2, 600])
@pytest.mark.parametrize("min_entry_count", [0, 30])
def test_find_nearest_among_accepts_queries_outside_pool(query_count, min_entry_count):
    table = TABLES["stars"]
    own_rows = np.full(query_count, -1)
    candidates = np.arange(600, dtype=np.int32)
    actual = find_nearest_among(
        build_rows(table[-query_count:]),
        build_pool(table),
        candidates,
        90,
        5,
        "cosine",
        own_rows=own_rows,
        min_entry_count=min_entry_count,
    )
    values = np.nan_to_num(compute_all_similarities(table, "cosine")).round(9)[-query_count:]
    values[:, (~np.isnan(table)).sum(1) < min_entry_count] = 0
    assert_neighbours_equal(actual, select_top_k(values, 5))


def test_find_nearest_among_accepts_no_candidates_or_no_queries():
    table = TABLES["stars"][:3]
    no_candidates = np.empty(0, np.int32)
    pool = build_pool(table)
    own_rows = np.arange(3)
    index, values = find_nearest_among(
        build_rows(table), pool, no_candidates, 90, 2, "cosine", own_rows=own_rows
    )
    assert (index.tolist(), values.tolist()) == ([[-1, -1]] * 3, [[0, 0]] * 3)
    actual = find_nearest_among(build_rows(table[:0]), pool, own_rows, 90, 2, "cosine", own_rows=[])
    assert actual.rows.shape == (0, 2)


@pytest.mark.parametrize(("candidates", "width"), [([0, 3], 4), ([-1], 4), ([0, 1], 3)])
def test_find_nearest_among_rejects_out_of_bounds_pool(candidates, width):
    pool = build_pool(np.ones((2, 4)))
    queries = build_rows([[1, 1]])
    with pytest.raises(ValueError, match="pool"):
        find_nearest_among(queries, pool, candidates, width, 2, "cosine", own_rows=[-1])


@with_each_algorithm
@pytest.mark.parametrize(
    ("k", "min_entry_count", "threshold"), [(1, 0, None), (900, 1, 0.3), (20, 40, 0.25)]
)
def test_find_nearest_rows_applies_limits(k, min_entry_count, threshold):
    table = TABLES["stars"]
    actual = find_nearest_rows(
        build_rows(table), k, "jaccard", min_entry_count=min_entry_count, threshold=threshold
    )
    assert_neighbours_equal(
        actual, compute_expected_neighbours(table, k, "jaccard", min_entry_count, threshold or 0)
    )


@with_each_algorithm
def test_threshold_is_inclusive():
    rows = build_rows([[1, 1, np.nan], [np.nan, 1, 1]])
    assert find_nearest_rows(rows, 1, "jaccard", threshold=1 / 3).rows.tolist() == [[1], [0]]


@with_each_algorithm
@pytest.mark.parametrize("height", [0, 1, 3])
@pytest.mark.parametrize("width", [0, 2])
def test_empty_rows_have_no_neighbours(height, width):
    index, values = find_nearest_rows(
        build_rows(np.full((height, width), np.nan)), 2, "pearson", min_entry_count=0
    )
    assert (index.tolist(), values.tolist()) == ([[-1, -1]] * height, [[0, 0]] * height)


@with_each_algorithm
@pytest.mark.parametrize(
    ("value", "length"), [(127, 2), (127, 3), (128, 2), (127, 140_000), (2**24 + 1, 2), (10**9, 20)]
)
def test_accumulators_do_not_overflow(value, length):
    table = np.full((2, length + 2), float(value))
    table[:, :2] = [[1, 0], [0, 1]]
    assert_neighbours_equal(
        find_nearest_rows(build_rows(table), 1, "cosine"),
        compute_expected_neighbours(table, 1, "cosine"),
    )


@with_each_algorithm
@pytest.mark.parametrize("measure", ["cosine", "pearson", "euclidean"])
def test_float_values_are_not_scaled(measure):
    table = build_random_table(6, 200, 50, 0.3, range(1, 3000))
    rows = build_rows(table)
    actual = find_nearest_rows(rows._replace(values=rows.values / 1000), 5, measure)
    assert_neighbours_equal(actual, compute_expected_neighbours(table, 5, measure))


@with_each_algorithm
@pytest.mark.parametrize("scale", [1, 1e-4])
def test_pearson_ignores_rounding_error(scale):
    constant = [1000] * 6
    unrelated = [[1100, 1100, 1100, 700, 700, 700], [1, 3, 7, 7, 1, 3]]
    rows = build_rows([constant, constant, [7000] * 6, *unrelated])
    actual = find_nearest_rows(rows._replace(values=rows.values * scale), 3, "pearson")
    assert (actual.rows == -1).all()


BINARY_ROW_A = "0100110101110"
BINARY_ROW_B = "1000101111111"


@with_each_algorithm
@pytest.mark.parametrize(
    ("measure", "row_a", "row_b", "value"),
    [
        ("cooccurrence", BINARY_ROW_A, BINARY_ROW_B, 5),
        ("tanimoto", BINARY_ROW_A, BINARY_ROW_B, 0.454545455),
        ("cityblock", BINARY_ROW_A, BINARY_ROW_B, 0.142857143),
        ("loglikelihood", BINARY_ROW_A, BINARY_ROW_B, 0.033201554),
        ("cosine", "0200830601220", "3000702213211", 0.769846046),
        ("pearson", "0200830601121", "3000702213243", 0.530330086),
        ("mahout-pearson", "0200830601121", "3000702213243", 0.530330086),
        ("euclidean", "0200830601121", "3000702213244", 0.112688654),
    ],
)
def test_measures_match_mahout_unit_tests(measure, row_a, row_b, value):
    rows = build_rows([[1000 * int(digit) or np.nan for digit in row] for row in (row_a, row_b)])
    assert find_nearest_rows(rows, 1, measure).similarities.tolist() == [[value], [value]]


@with_each_algorithm
def test_progress_increases_to_one():
    fractions = []
    find_nearest_rows(build_rows(TABLES["stars"]), 3, "cosine", progress=fractions.append)
    assert fractions == sorted(fractions)
    assert 0 < fractions[0] < fractions[-1] == 1


def test_interrupt_cancels_pending_chunks(monkeypatch):
    started_chunks = []

    def search_chunk(_search, start):
        started_chunks.append(start)
        time.sleep(0.05)

    def raise_interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(all_pairs.TileSearch, "search_chunk", search_chunk)
    with pytest.raises(KeyboardInterrupt):
        find_nearest_rows(
            build_rows(np.ones((6400, 4))), 3, "cosine", threads=1, progress=raise_interrupt
        )
    assert 0 < len(started_chunks) < 100


def test_transpose_swaps_rows_and_columns():
    table = TABLES["signed"]
    transposed = build_rows(table).transposed()
    row, column = np.nonzero(~np.isnan(table.T))
    assert transposed.width == len(table)
    assert np.repeat(np.arange(40), np.diff(transposed.starts)).tolist() == row.tolist()
    assert transposed.columns.tolist() == column.tolist()
    assert transposed.values.tolist() == table.T[row, column].tolist()


@pytest.mark.parametrize(
    ("overrides", "k", "measure", "message"),
    [
        ({"width": 1}, 1, "cosine", "below the width"),
        ({"columns": np.array([0, -1])}, 1, "cosine", "at least 0"),
        ({"starts": np.array([0, 3])}, 1, "cosine", "starts must rise"),
        ({}, 0, "cosine", "at least 1"),
        ({}, 1, "cosin", "choose from cosine"),
    ],
)
def test_find_nearest_rows_rejects_invalid_arguments(overrides, k, measure, message):
    with pytest.raises(ValueError, match=message):
        find_nearest_rows(build_rows([[1, 2]])._replace(**overrides), k, measure)


def test_movielens_neighbours_match_reference():
    if not SHARED_DIRECTORY.exists():
        pytest.skip("needs MovieLens 1M")
    text = (SHARED_DIRECTORY / "data/ml-1m/ratings.dat").read_text().replace("::", " ")
    user, item, rating, _ = np.fromstring(text, np.int32, sep=" ").reshape(-1, 4).T
    rows = Rows(np.searchsorted(user, np.arange(1, 6042)), item, rating * 1000, 3953)
    index, values = find_nearest_rows(rows, 100, "cosine")
    with (SHARED_DIRECTORY / "expected/ml-1m.neighbours.first-50-users.csv").open() as lines:
        expected = list(csv.DictReader(lines))
    assert (index[:50] + 1).ravel().tolist() == [int(row["neighbour"]) for row in expected]
    assert values[:50].ravel().tolist() == [float(row["similarity"]) for row in expected]


@pytest.mark.parametrize(
    ("bits", "k", "threshold", "expected_pairs"),
    [
        ("10110 00110 00001", 3, None, {(0, 1): 2 / 3, (1, 0): 2 / 3}),
        ("101101 011111 110100", 1, None, {(0, 1): 0.5, (1, 0): 0.5, (2, 0): 0.4}),
        ("101101 011111 110100", 3, 0.5, {(0, 1): 0.5, (1, 0): 0.5}),
    ],
)
def test_tanimoto_matches_mahout_row_similarity_job(bits, k, threshold, expected_pairs):
    rows = build_rows([[1000 if bit == "1" else np.nan for bit in row] for row in bits.split()])
    index, values = find_nearest_rows(rows, k, "tanimoto", min_entry_count=1, threshold=threshold)
    actual = {(row, index[row, rank]): values[row, rank] for row, rank in np.argwhere(index >= 0)}
    assert actual == pytest.approx(expected_pairs)
