"""The search for rows that rarely overlap: an inverted index, which visits only shared entries."""

from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np
from numpy import uint32, uint64  # numba does not check an unsigned index for being negative

from sharding.domain.arrays import Int32Array
from sharding.kernels.jit import kernel
from sharding.kernels.sparse import Rows, WeightedRows, transpose_rows
from sharding.similarity.candidate_buffers import CandidateBuffers, NearestRows, insert_candidates
from sharding.similarity.measures import Measure, compute_similarities

BATCH_SIZE = 512  # candidates evaluated at a time, few enough to stay in the L1 cache
MIN_CHUNK_SIZE = 512  # queries


class Queries(NamedTuple):
    """The rows to find neighbours for."""

    weighted_rows: WeightedRows
    own_rows: Int32Array  # each query's own row among the candidates, or -1


class InvertedSearch:
    """Call `search_chunk` for each of `chunk_starts`, from any thread, to fill `results`.

    Args:
        candidates: The rows that may become neighbours.
        min_entry_count: The minimum number of entries in a neighbour's row.
        measure: The measure that weighted the rows.
        results: The output, with a row for each query.
        queries: By default, the candidates themselves.
    """

    def __init__(
        self,
        candidates: WeightedRows,
        min_entry_count: int,
        measure: Measure,
        results: NearestRows,
        queries: Queries | None = None,
    ) -> None:
        rows = candidates.rows
        eligible_rows = np.flatnonzero(np.diff(rows.starts) >= min_entry_count)
        postings = Rows(*transpose_rows(rows, eligible_rows), rows.height)
        self._index = WeightedRows(postings, candidates.sizes)
        self._queries = queries or Queries(candidates, np.arange(rows.height, dtype=np.int32))
        self._measure = measure
        self._results = results
        # Each chunk allocates an accumulator per candidate, so chunks grow with their number.
        self.chunk_starts = range(0, len(results.rows), max(MIN_CHUNK_SIZE, rows.height // 256))

    def search_chunk(self, start: int) -> float:
        """Write the results of the chunk at query `start`, and return the completed fraction."""
        query_count, k = self._results.rows.shape
        stop = min(start + self.chunk_starts.step, query_count)
        buffers = CandidateBuffers.allocate(stop - start, k, self._measure.threshold)
        queries, own_rows = self._queries
        _search_index(queries, own_rows, start, self._index, self._measure, buffers)
        self._results.write_candidates(np.arange(start, stop), buffers.keys, self._measure.scale)
        return float(stop / query_count)

    def write_results(self, _executor: Executor) -> None:
        """Do nothing, since each chunk has written its own results."""


@kernel
def _search_index(
    queries: WeightedRows,
    own_rows: Int32Array,
    first_query: int,
    index: WeightedRows,
    measure: Measure,
    buffers: CandidateBuffers,
) -> None:
    """Fill the candidate buffers of consecutive queries.

    Args:
        queries: All of the queries.
        own_rows: Shape (query count,): the candidate that each query must skip, or -1.
        first_query: The query of buffer 0.
        index: For each column, the candidates that have it and their weights. Its `sizes` are
            indexed by candidate.
        measure: The similarity measure.
        buffers: The output, with a buffer for each query of the chunk.
    """
    rows = queries.rows
    posting_starts, postings, weights, candidate_count = index.rows
    accumulators = np.zeros(candidate_count)
    all_candidates = np.empty(candidate_count, np.int32)
    for candidate in range(candidate_count):
        all_candidates[candidate] = candidate
    batch_products = np.empty(BATCH_SIZE)
    batch_sizes = np.empty(BATCH_SIZE)
    for buffer in range(len(buffers.keys)):
        query = first_query + buffer
        start = rows.starts[query]
        stop = rows.starts[query + 1]
        query_size = queries.sizes[query]
        match_count = 0
        for entry in range(start, stop):
            column = rows.columns[entry]
            weight = rows.values[entry]
            for posting in range(
                uint64(posting_starts[column]), uint64(posting_starts[column + 1])
            ):
                accumulators[uint32(postings[posting])] += weight * weights[posting]
            match_count += posting_starts[column + 1] - posting_starts[column]
        if own_rows[query] >= 0:
            accumulators[own_rows[query]] = 0

        # Read and reset the accumulators by the cheaper route: all of them, or the postings again.
        if 4 * match_count > candidate_count:
            compute_similarities(measure, accumulators, query_size, index.sizes, candidate_count)
            insert_candidates(buffers, buffer, accumulators, all_candidates, candidate_count)
            accumulators[:] = 0
            continue
        for column in rows.columns[start:stop]:
            posting_stop = posting_starts[column + 1]
            for batch_start in range(posting_starts[column], posting_stop, BATCH_SIZE):
                batch = postings[batch_start : min(batch_start + BATCH_SIZE, posting_stop)]
                for position in range(len(batch)):
                    row = uint32(batch[position])
                    batch_products[position] = accumulators[row]
                    batch_sizes[position] = index.sizes[row]
                    accumulators[row] = 0
                compute_similarities(measure, batch_products, query_size, batch_sizes, len(batch))
                insert_candidates(buffers, buffer, batch_products, batch, len(batch))
