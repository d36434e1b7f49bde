"""Every row's nearest rows, found on several threads by the algorithm that suits the data."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from sharding.domain.cpu_count import get_cpu_count
from sharding.kernels.sparse import Rows
from sharding.similarity.candidate_buffers import NearestRows
from sharding.similarity.inverted_index import InvertedSearch
from sharding.similarity.measures import Measure, weight_rows
from sharding.similarity.simd import TILE_LANES
from sharding.similarity.tiled import TileSearch

MAX_TILE_COLUMNS = 2**19  # each thread holds a tile of up to 256 bytes per column


def find_nearest_rows(
    rows: Rows,
    k: int,
    measure: str,
    *,
    min_entry_count: int = 2,
    threshold: float | None = None,
    threads: int | None = None,
    progress: Callable[[float], object] | None = None,
) -> NearestRows:
    """Find the `k` most similar other rows of each row.

    Args:
        rows: The sparse matrix.
        k: The maximum number of neighbours per row.
        measure: A key of MEASURES.
        min_entry_count: The minimum number of entries in a neighbour's row.
        threshold: The minimum similarity of a neighbour. It must be positive in any case.
        threads: The number of threads. By default, one for each usable CPU.
        progress: Called in the caller's thread with the completed fraction.

    Returns:
        Neighbours and similarities, rounded to 9 decimals. Ties go to the lower row index.

    Raises:
        ValueError: `rows` is malformed, `k` is below 1, or `measure` is unknown.
    """
    rows = rows.checked()
    resolved_measure = Measure.from_name(measure, rows, threshold)
    results = NearestRows.allocate(rows.height, k)
    search_class = TileSearch if _is_tiling_faster(rows) else InvertedSearch
    search = search_class(
        weight_rows(rows, resolved_measure), min_entry_count, resolved_measure, results
    )
    executor = ThreadPoolExecutor(threads or get_cpu_count())
    try:
        for completed_fraction in executor.map(search.search_chunk, search.chunk_starts):
            if progress:
                progress(completed_fraction)
        search.write_results(executor)
    finally:
        executor.shutdown(cancel_futures=True)  # an interrupt waits only for the running chunks
    return results


def _is_tiling_faster(rows: Rows) -> bool:
    """Compare the estimated costs of the two searches, in approximate nanoseconds."""
    if rows.width > MAX_TILE_COLUMNS:
        return False
    lane_count = TILE_LANES["int8"]
    descending_lengths = np.sort(np.diff(rows.starts))[::-1]
    tiles_per_row = np.arange(rows.height) / lane_count  # a row meets the tiles of longer rows
    scan_cost = ((5 * descending_lengths + 80) * tiles_per_row).sum()
    allocation_cost = 5 * rows.width * rows.height / lane_count

    match_count = np.square(rows.column_counts(), dtype=float).sum()
    accumulation_cost = 1.5 * match_count
    collection_cost = min(3 * match_count, rows.height**2)
    return bool(scan_cost + allocation_cost < accumulation_cost + collection_cost)
