"""The nearest rows of some rows of a matrix, among a subset of its rows."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from sharding.domain.arrays import BoolArray
from sharding.domain.cpu_count import get_cpu_count
from sharding.kernels import sparse
from sharding.kernels.sparse import Rows, WeightedRows
from sharding.similarity.candidate_buffers import NearestRows
from sharding.similarity.inverted_index import InvertedSearch, Queries
from sharding.similarity.measures import Measure, weight_rows


def find_nearest_in_subset(
    rows: Rows,
    k: int,
    measure: str,
    *,
    is_query: BoolArray,
    is_candidate: BoolArray,
    threshold: float | None = None,
) -> NearestRows:
    """Find the `k` most similar other candidate rows of each query row.

    Args:
        rows: The sparse matrix.
        k: The maximum number of neighbours per row.
        measure: A key of MEASURES.
        is_query: Shape (row count,): the rows to search for. Other rows get no neighbours.
        is_candidate: Shape (row count,): the rows that may become neighbours.
        threshold: The minimum similarity of a neighbour.

    Returns:
        A result row for each of `rows`, with the same similarities as `find_nearest_rows`.
    """
    rows = rows.checked()
    resolved_measure = Measure.from_name(measure, rows, threshold)
    weighted_rows = weight_rows(rows, resolved_measure)
    results = NearestRows.allocate(rows.height, k)
    search = InvertedSearch(
        _mask_rows(weighted_rows, is_candidate),
        min_entry_count=1,
        measure=resolved_measure,
        results=results,
        queries=Queries(
            _mask_rows(weighted_rows, is_query), np.arange(rows.height, dtype=np.int32)
        ),
    )
    with ThreadPoolExecutor(get_cpu_count()) as executor:
        list(executor.map(search.search_chunk, search.chunk_starts))
    return results


def _mask_rows(weighted_rows: WeightedRows, is_selected: BoolArray) -> WeightedRows:
    """Remove the entries of the rows that are not selected. Row indexes are unchanged."""
    rows = weighted_rows.rows
    entry_mask = np.repeat(is_selected, np.diff(rows.starts))
    return weighted_rows._replace(rows=sparse.filter_entries(rows, entry_mask))
