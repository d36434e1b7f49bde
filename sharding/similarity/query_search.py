"""The nearest rows of a few queries among a live shard's rows, with no persistent index.

The *pool* is the shard's rating rows, read in place, and the *candidates* are indexes into it. A
candidate's *rank* is its position among the candidates.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy import uint32, uint64  # numba does not check an unsigned index for being negative

from sharding.domain.arrays import Float64Array, Int32Array, Int64Array
from sharding.domain.constants import UNRATE
from sharding.kernels.jit import inline, inline_leaf, kernel
from sharding.kernels.sparse import Rows, WeightedRows
from sharding.similarity.candidate_buffers import CandidateBuffers, NearestRows, insert_candidates
from sharding.similarity.inverted_index import InvertedSearch, Queries
from sharding.similarity.measures import (
    Measure,
    compute_row_size,
    compute_similarities,
    compute_weight_transform,
    weight_rows,
)
from sharding.similarity.simd import add_scaled_row, create_zero_vector, store_vector
from sharding.similarity.tiled import allocate_tile, fill_tile

# The two fields of each entry in a pool row.
COLUMN = 0
VALUE = 1

LANE_COUNT = 8  # queries per tile
MAX_TILE_ROWS = 2**20  # in all tiles together, of 64 bytes each
BLOCK_SIZE = 512  # candidates evaluated at a time
LENGTH_SAMPLE_STEP = 64  # one candidate in this many is sampled for the mean row length


def find_nearest_among(
    queries: Rows,
    pool: Sequence[Int32Array],
    candidates: Int32Array,
    width: int,
    k: int,
    measure: str,
    *,
    own_rows: Int32Array,
    min_entry_count: int = 2,
) -> NearestRows:
    """Find the `k` most similar candidates of each query, as `find_nearest_rows` would.

    Args:
        queries: The rows to find neighbours for.
        pool: A numba typed list of contiguous int32 arrays of (column, value) entries, sorted by
            column. Entries whose value is UNRATE are skipped.
        candidates: The indexes in `pool` that may become neighbours. Ties go to the earlier one.
        width: An exclusive upper bound on the columns of `queries` and `pool`.
        k: The maximum number of neighbours per query.
        measure: A key of MEASURES.
        own_rows: Each query's own index in `pool`, which is excluded, or -1.
        min_entry_count: The minimum number of entries in a neighbour's row.

    Returns:
        Each query's neighbours, as indexes in `pool`, and their similarities.

    Raises:
        ValueError: An array is malformed, `k` is below 1, or `measure` is unknown.
    """
    queries = queries._replace(width=width).checked()
    candidates = np.ascontiguousarray(candidates, np.int32)
    own_rows = np.ascontiguousarray(own_rows, np.int32)
    if len(own_rows) != queries.height:
        raise ValueError(
            f"own_rows must have one entry per query ({queries.height}), got {len(own_rows)}"
        )
    resolved_measure = Measure.from_name(measure, queries)
    results = NearestRows.allocate(queries.height, k)
    slot_by_column, query_slots, slot_count = _assign_column_slots(queries.columns, width)
    compact_queries = Rows(queries.starts, query_slots, queries.values, slot_count)
    weighted_queries = weight_rows(compact_queries, resolved_measure)
    own_ranks = _find_candidate_ranks(pool, candidates, own_rows)

    # Each tile costs a pass over the pool. An index costs more passes the longer the rows are.
    tile_count = math.ceil(queries.height / LANE_COUNT)
    is_tiling_faster = queries.height <= 16 + _estimate_row_length(pool, candidates)
    if is_tiling_faster and tile_count * slot_count <= MAX_TILE_ROWS:
        tiles = allocate_tile(tile_count * slot_count, LANE_COUNT, np.float64)
        buffers = CandidateBuffers.allocate(queries.height, k, resolved_measure.threshold)
        _search_tiles(
            weighted_queries,
            own_ranks,
            tiles.reshape(tile_count, slot_count, LANE_COUNT),
            pool,
            candidates,
            slot_by_column,
            min_entry_count,
            resolved_measure,
            buffers,
        )
        results.write_candidates(np.arange(queries.height), buffers.keys, resolved_measure.scale)
    else:
        starts, slots, weights, sizes = _extract_shared_entries(
            pool, candidates, slot_by_column, min_entry_count, resolved_measure
        )
        search = InvertedSearch(
            candidates=WeightedRows(Rows(starts, slots, weights, slot_count), sizes),
            min_entry_count=1,  # rows that are too short have been emptied
            measure=resolved_measure,
            results=results,
            queries=Queries(weighted_queries, own_ranks),
        )
        for start in search.chunk_starts:
            search.search_chunk(start)
    pool_index_by_rank = np.append(candidates, np.int32(-1))  # the padding rank -1 selects -1
    return NearestRows(pool_index_by_rank.take(results.rows), results.similarities)


@kernel
def _assign_column_slots(columns: Int32Array, width: int) -> tuple[Int32Array, Int32Array, int]:
    """Number the queries' distinct columns from 1. Every other column shares slot 0.

    Returns:
        The slot of each column, of shape (`width`,); the slot of each entry of `columns`; and the
        number of slots.
    """
    slot_by_column = np.zeros(width, np.int32)
    entry_slots = np.empty_like(columns)
    slot_count = 1
    for entry, column in enumerate(columns):
        if not slot_by_column[column]:
            slot_by_column[column] = slot_count
            slot_count += 1
        entry_slots[entry] = slot_by_column[column]
    return slot_by_column, entry_slots, slot_count


@kernel
def _find_candidate_ranks(
    pool: Sequence[Int32Array], candidates: Int32Array, rows: Int32Array
) -> Int32Array:
    """Return the rank of each pool index in `rows`, or -1 if it is not a candidate."""
    rank_by_row = np.full(len(pool), -1, np.int32)
    for rank, candidate in enumerate(candidates):
        if not 0 <= candidate < len(rank_by_row):
            raise ValueError("candidates must be indexes into pool")
        rank_by_row[candidate] = rank
    ranks = np.empty_like(rows)
    for index, row in enumerate(rows):
        ranks[index] = rank_by_row[row] if 0 <= row < len(rank_by_row) else -1
    return ranks


@kernel
def _estimate_row_length(pool: Sequence[Int32Array], candidates: Int32Array) -> float:
    """Return the mean number of entries in a sample of the candidates."""
    sample = candidates[::LENGTH_SAMPLE_STEP]
    entry_count = 0
    for candidate in sample:
        entry_count += len(pool[candidate])
    return entry_count / max(1, len(sample))


@kernel
def _search_tiles(
    queries: WeightedRows,
    own_ranks: Int32Array,
    tiles: Float64Array,
    pool: Sequence[Int32Array],
    candidates: Int32Array,
    slot_by_column: Int32Array,
    min_entry_count: int,
    measure: Measure,
    buffers: CandidateBuffers,
) -> None:
    """Multiply each candidate's row by tiles of the queries.

    Args:
        queries: The queries, with slots for columns.
        own_ranks: Shape (query count,): the rank that each query must skip, or -1.
        tiles: Zeros of shape (tile count, slot count, LANE_COUNT).
        pool: See `find_nearest_among`.
        candidates: Shape (candidate count,): indexes into `pool`.
        slot_by_column: Shape (width,).
        min_entry_count: The minimum number of entries in a neighbour's row.
        measure: The similarity measure.
        buffers: The output: a buffer of candidate ranks for each query.
    """
    query_count = len(own_ranks)
    for tile_index in range(len(tiles)):
        first_query = tile_index * LANE_COUNT
        stop_query = min(first_query + LANE_COUNT, query_count)
        fill_tile(queries.rows, first_query, stop_query, tiles[tile_index])
    # Rows slightly longer than a power of two do not map to the same cache sets.
    dots = np.empty((len(tiles) * LANE_COUNT, BLOCK_SIZE + LANE_COUNT))
    sizes = np.empty(BLOCK_SIZE)
    ranks = np.empty(BLOCK_SIZE, np.int32)
    scratch = np.empty((1, LANE_COUNT))
    for block_start in range(0, len(candidates), BLOCK_SIZE):
        count = min(BLOCK_SIZE, len(candidates) - block_start)
        for position in range(count):
            row = pool[candidates[block_start + position]]
            ranks[position] = block_start + position
            sizes[position] = _multiply_row(
                row, tiles, slot_by_column, min_entry_count, measure, scratch, dots, position
            )
        for query in range(query_count):
            similarities = dots[query]
            if block_start <= own_ranks[query] < block_start + count:
                similarities[own_ranks[query] - block_start] = 0
            compute_similarities(measure, similarities, queries.sizes[query], sizes, count)
            insert_candidates(buffers, query, similarities, ranks, count)


@inline_leaf
def _multiply_row(
    row: Int32Array,
    tiles: Float64Array,
    slot_by_column: Int32Array,
    min_entry_count: int,
    measure: Measure,
    scratch: Float64Array,
    dots: Float64Array,
    position: int,
) -> float:
    """Write a pool row's dot product with each query to `dots[:, position]`; return its size."""
    _check_pool_row(row, len(slot_by_column))
    gain, offset = compute_weight_transform(measure, row[:, VALUE])
    squared_norm = 0.0
    for tile_index in range(len(tiles)):
        tile = tiles[tile_index]
        sums = create_zero_vector(0.0, LANE_COUNT)
        squared_norm = 0.0
        entry_count = 0
        for entry in range(len(row)):
            if row[entry, VALUE] != UNRATE:
                weight = gain * row[entry, VALUE] - offset
                slot = slot_by_column[uint32(row[entry, COLUMN])]
                sums = add_scaled_row(sums, tile, slot, weight)
                squared_norm += weight * weight
                entry_count += 1
        store_vector(sums, scratch, 0)
        for lane in range(LANE_COUNT):
            dot = scratch[0, lane] if entry_count >= min_entry_count else 0.0
            dots[tile_index * LANE_COUNT + lane, position] = dot
    return compute_row_size(measure, squared_norm)


@kernel
def _extract_shared_entries(
    pool: Sequence[Int32Array],
    candidates: Int32Array,
    slot_by_column: Int32Array,
    min_entry_count: int,
    measure: Measure,
) -> tuple[Int64Array, Int32Array, Float64Array, Float64Array]:
    """Build a sparse matrix of the candidates' weights in the queries' columns only.

    Returns:
        The row starts, of shape (candidate count + 1,); the slots and the weights, both with
        unused space at the end; and the size of each candidate's whole row.
    """
    capacity = 0
    for candidate in candidates:
        capacity += len(pool[candidate])
    starts = np.zeros(len(candidates) + 1, np.int64)
    sizes = np.empty(len(candidates))
    slots = np.empty(capacity, np.int32)
    weights = np.empty(capacity)
    for rank, candidate in enumerate(candidates):
        starts[rank + 1], sizes[rank] = _append_shared_entries(
            pool[candidate], slot_by_column, min_entry_count, measure, slots, weights, starts[rank]
        )
    return starts, slots, weights, sizes


@inline_leaf
def _append_shared_entries(
    row: Int32Array,
    slot_by_column: Int32Array,
    min_entry_count: int,
    measure: Measure,
    slots: Int32Array,
    weights: Float64Array,
    start: int,
) -> tuple[int, float]:
    """Write a pool row's shared entries from `start` on. Returns their end, and the row's size."""
    _check_pool_row(row, len(slot_by_column))
    gain, offset = compute_weight_transform(measure, row[:, VALUE])
    stop = start
    squared_norm = 0.0
    entry_count = 0
    for entry in range(len(row)):
        if row[entry, VALUE] != UNRATE:
            slot = slot_by_column[uint32(row[entry, COLUMN])]
            slots[uint64(stop)] = slot
            weight = gain * row[entry, VALUE] - offset
            weights[uint64(stop)] = weight
            stop += slot != 0  # branch-free: the next entry overwrites an unshared one
            squared_norm += weight * weight
            entry_count += 1
    if entry_count < min_entry_count:
        stop = start
    return stop, compute_row_size(measure, squared_norm)


@inline
def _check_pool_row(row: Int32Array, width: int) -> None:
    if row.shape[1] != 2 or (len(row) and row[-1, COLUMN] >= width):
        raise ValueError("pool rows must be (column, value) pairs, sorted, with column < width")
