"""The search for rows that mostly overlap: every pair once, up to 64 at a time in vector registers.

Rows are sorted longest first. Each chunk of them is copied into a dense *tile*, of shape (column
count, lane count) with a lane for each row, and every later row is multiplied by the tile. A pair
therefore costs a fraction of its shorter row's length, and yields a candidate for both rows.
Integer weights use the narrowest types that keep every sum exact.
"""

import math
import threading
from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from sharding.domain.arrays import Float64Array, Int32Array, Int64Array, NumericArray
from sharding.kernels.jit import as_int64, kernel, leaf, prefetch
from sharding.kernels.sparse import Rows, WeightedRows
from sharding.similarity.candidate_buffers import (
    CandidateBuffers,
    NearestRows,
    encode_key,
    insert_keys,
)
from sharding.similarity.measures import Measure, compute_similarities
from sharding.similarity.simd import (
    TILE_LANES,
    add_scaled_row,
    create_zero_vector,
    get_lane_count,
    store_vector,
    trailing_zeros,
)

PREFETCH_DISTANCE = 24  # entries between prefetching a row of the tile and using it
ROW_COST_IN_ENTRIES = 25  # the fixed cost of evaluating one row against a tile
MAX_PENDING_CANDIDATES = 16_384  # collected by a thread before it locks the shared buffers
RESULT_CHUNK_SIZE = 1024  # rows whose candidates one task ranks
CACHE_LINE_BYTES = 64


class SortedRows(NamedTuple):
    """Weighted rows in descending order of length."""

    rows: Rows  # with their weights divided by `divisor`
    divisor: float
    original_rows: Int64Array  # each row's index before sorting
    sizes: Float64Array
    eligible_count: int  # the number of leading rows that are long enough to be neighbours


class TileSearch:
    """Call `search_chunk` for each of `chunk_starts`, from any thread, then `write_results`.

    Args:
        candidates: The rows, each of which is also a query.
        min_entry_count: The minimum number of entries in a neighbour's row.
        measure: The measure that weighted the rows.
        results: The output, with a row for each query.
    """

    def __init__(
        self, candidates: WeightedRows, min_entry_count: int, measure: Measure, results: NearestRows
    ) -> None:
        rows, sizes = candidates
        lengths = np.diff(rows.starts)
        order = np.argsort(-lengths, kind="stable")
        divisor, max_quotient = _find_common_divisor(rows.values)
        weights = np.empty(len(rows.values), _select_weight_type(max_quotient))
        starts, columns, squared_norms = _reorder_rows(rows, order, divisor, weights)
        eligible_count = int((lengths >= min_entry_count).sum())
        self._sorted_rows = SortedRows(
            rows=Rows(starts, columns, weights, rows.width),
            divisor=divisor,
            original_rows=order,
            sizes=sizes[order],
            eligible_count=eligible_count,
        )
        # By Cauchy-Schwarz, entry `i` bounds every dot product among the rows from `i` on.
        self._dot_product_bounds = np.maximum.accumulate(squared_norms[::-1])[::-1]
        self._lane_count = TILE_LANES[weights.dtype.name]
        self._measure = measure
        self._results = results
        _, k = results.rows.shape
        self._buffers = CandidateBuffers.allocate(rows.height, k, measure.threshold)
        self._buffers_lock = threading.Lock()
        # Shortest first: a row is then compared early with rows of similar length, which raises
        # its threshold soonest.
        self.chunk_starts = range(0, eligible_count, self._lane_count)[::-1]
        self._completed_fractions = self._estimate_completed_fractions()

    def search_chunk(self, start: int) -> float:
        """Compare the tile at row `start` with all later rows. Returns the completed fraction."""
        rows = self._sorted_rows.rows
        tile = allocate_tile(rows.width, self._lane_count, rows.values.dtype)
        fill_tile(
            rows, start, min(start + self._lane_count, self._sorted_rows.eligible_count), tile
        )
        zero = _select_accumulator_zero(tile, self._dot_product_bounds[start])
        target_rows = np.empty(MAX_PENDING_CANDIDATES, np.int32)
        keys = np.empty(MAX_PENDING_CANDIDATES, np.int64)
        scratch = np.empty((1, self._lane_count))
        next_row = start
        while next_row < rows.height:
            # Thresholds only rise, so reading them without the lock at worst admits extra keys.
            next_row, key_count = _scan_rows(
                self._sorted_rows,
                tile,
                zero,
                start,
                next_row,
                self._measure,
                self._buffers.thresholds,
                target_rows,
                keys,
                scratch,
            )
            with self._buffers_lock:
                insert_keys(self._buffers, target_rows, keys, key_count)
        return self._completed_fractions[start]

    def write_results(self, executor: Executor) -> None:
        """Rank every row's candidates on `executor`, and wait for it."""

        def write_chunk(start: int) -> None:
            chunk = slice(start, start + RESULT_CHUNK_SIZE)
            queries = self._sorted_rows.original_rows[chunk]
            self._results.write_candidates(queries, self._buffers.keys[chunk], self._measure.scale)

        list(executor.map(write_chunk, range(0, self._sorted_rows.rows.height, RESULT_CHUNK_SIZE)))

    def _estimate_completed_fractions(self) -> dict[int, float]:
        """Return, by chunk start, the share of the work that is complete after that chunk."""
        rows = self._sorted_rows.rows
        chunk_starts = np.array(self.chunk_starts, np.int64)
        entry_counts = rows.starts[-1] - rows.starts[chunk_starts]
        row_counts = rows.height - chunk_starts
        cumulative_costs = np.cumsum(entry_counts + ROW_COST_IN_ENTRIES * row_counts)
        fractions = cumulative_costs / cumulative_costs[-1:]  # a slice, since it may be empty
        return dict(zip(self.chunk_starts, fractions.tolist(), strict=True))


def allocate_tile(column_count: int, lane_count: int, dtype: DTypeLike) -> NumericArray:
    """Return zeros of shape (`column_count`, `lane_count`), aligned to a cache line."""
    byte_count = column_count * lane_count * np.dtype(dtype).itemsize
    memory = np.zeros(byte_count + CACHE_LINE_BYTES, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE_BYTES
    return memory[start : start + byte_count].view(dtype).reshape(column_count, lane_count)


@kernel
def fill_tile(rows: Rows, start: int, stop: int, tile: NumericArray) -> None:
    """Copy the rows from `start` up to `stop` into the lanes of a zeroed tile."""
    for row in range(start, stop):
        for entry in range(rows.starts[row], rows.starts[row + 1]):
            tile[rows.columns[entry], row - start] = rows.values[entry]


def _select_weight_type(max_magnitude: float) -> DTypeLike:
    """Return the narrowest tile type that is exact for integers up to `max_magnitude`."""
    if max_magnitude < 2**7:
        return np.int8
    if max_magnitude < 2**24:
        return np.float32
    return np.float64


def _select_accumulator_zero(tile: NumericArray, max_dot_product: float) -> np.number:
    """Return 0 in the narrowest type that sums the tile's dot products exactly."""
    if tile.dtype != np.int8 or max_dot_product >= 2**31:
        return np.float64(0)
    if max_dot_product >= 2**15:
        return np.int32(0)
    return np.int16(0)


@kernel
def _find_common_divisor(weights: Float64Array) -> tuple[float, float]:
    """Return the weights' greatest common divisor, and the largest absolute quotient.

    The result is (1, infinity) unless the weights are exactly representable integers.
    """
    divisor = 0.0
    max_magnitude = 0.0
    for weight in weights:
        max_magnitude = max(max_magnitude, abs(weight))
        if weight and np.rint(weight / divisor) * divisor != weight:
            if weight != np.rint(weight) or max_magnitude >= 2.0**53:
                return 1.0, np.inf
            divisor = float(math.gcd(int(divisor), int(weight)))
    divisor = max(divisor, 1.0)
    return divisor, max_magnitude / divisor


@kernel
def _reorder_rows(
    rows: Rows, order: Int64Array, divisor: float, weights: NumericArray
) -> tuple[Int64Array, Int32Array, Float64Array]:
    """Permute rows and scale their values.

    Args:
        rows: Weighted rows.
        order: Shape (row count,): the source row of each output row.
        divisor: Divides every value.
        weights: Shape (entry count,): receives the scaled values.

    Returns:
        The row starts, the columns followed by PREFETCH_DISTANCE zeros, and each row's squared
        norm.
    """
    starts = np.empty_like(rows.starts)
    columns = np.zeros(len(weights) + PREFETCH_DISTANCE, np.int32)
    squared_norms = np.empty(len(order))
    starts[0] = 0
    position = 0
    for row, source_row in enumerate(order):
        squared_norm = 0.0
        for entry in range(rows.starts[source_row], rows.starts[source_row + 1]):
            weight = rows.values[entry] / divisor
            columns[position] = rows.columns[entry]
            weights[position] = weight
            squared_norm += weight * weight
            position += 1
        starts[row + 1] = position
        squared_norms[row] = squared_norm
    return starts, columns, squared_norms


@leaf
def _scan_rows(
    sorted_rows: SortedRows,
    tile: NumericArray,
    zero: np.number,
    tile_start: int,
    start_row: int,
    measure: Measure,
    thresholds: Float64Array,
    target_rows: Int32Array,
    keys: Int64Array,
    scratch: Float64Array,
) -> tuple[int, int]:
    """Collect the candidates between a tile and consecutive rows, until `keys` is full.

    Args:
        sorted_rows: All of the rows.
        tile: Shape (column count, lane count).
        zero: Gives the type of the accumulators.
        tile_start: The row in lane 0.
        start_row: The first row to compare with the tile.
        measure: The similarity measure.
        thresholds: Shape (row count,): `CandidateBuffers.thresholds`.
        target_rows: Same shape as `keys`: receives the row that each key is a candidate for.
        keys: Receives the candidate keys.
        scratch: Shape (1, lane count).

    Returns:
        The next row to compare, and the number of keys.
    """
    rows = sorted_rows.rows
    original_rows = sorted_rows.original_rows
    similarities = scratch[0]
    key_count = 0
    lane_count = get_lane_count(tile)
    used_lane_count = min(lane_count, sorted_rows.eligible_count - tile_start)
    tile_stop = tile_start + used_lane_count
    lane_sizes = sorted_rows.sizes[tile_start:]
    lane_thresholds = thresholds[tile_start:]
    for row in range(start_row, len(thresholds)):
        if key_count + 2 * lane_count > len(keys):
            return row, key_count
        sums = create_zero_vector(zero, lane_count)
        for entry in range(np.uint64(rows.starts[row]), np.uint64(rows.starts[row + 1])):
            upcoming_column = as_int64(rows.columns[entry + np.uint64(PREFETCH_DISTANCE)])
            prefetch(tile, upcoming_column * lane_count, lane_count)
            sums = add_scaled_row(sums, tile, rows.columns[entry], rows.values[entry])
        store_vector(sums, scratch, 0)
        for lane in range(lane_count):
            similarities[lane] *= sorted_rows.divisor * sorted_rows.divisor
        row_size = sorted_rows.sizes[row]
        compute_similarities(measure, similarities, row_size, lane_sizes, used_lane_count)
        if row < tile_stop:
            similarities[row - tile_start] = 0  # a row is not its own neighbour

        row_threshold = thresholds[row]
        row_mask = 0  # the lanes that are candidates for the row
        lane_mask = 0  # the lanes for which the row is a candidate
        for lane in range(used_lane_count):
            row_mask |= (similarities[lane] >= row_threshold) << lane
            lane_mask |= (similarities[lane] >= lane_thresholds[lane]) << lane
        while row_mask:
            lane = trailing_zeros(row_mask)
            row_mask &= row_mask - 1
            keys[key_count] = encode_key(similarities[lane], original_rows[tile_start + lane])
            target_rows[key_count] = row
            key_count += 1
        # A pair within the tile is visited from both rows, so `row_mask` has covered it.
        while lane_mask and tile_stop <= row < sorted_rows.eligible_count:
            lane = trailing_zeros(lane_mask)
            lane_mask &= lane_mask - 1
            keys[key_count] = encode_key(similarities[lane], original_rows[row])
            target_rows[key_count] = tile_start + lane
            key_count += 1
    return len(thresholds), key_count
