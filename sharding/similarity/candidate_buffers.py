"""Top-k selection for each row, from candidates that arrive in any order.

A candidate is one integer key: its quantized similarity in the high bits, and MAX_ROW minus its
row index in the low bits. The greater key is the better candidate and no two keys are equal, so
the result does not depend on the order of arrival. Key 0 marks an empty slot.
"""

from typing import NamedTuple

import numpy as np

from sharding.domain.arrays import Float64Array, Int32Array, Int64Array
from sharding.kernels.jit import inline, kernel, leaf
from sharding.similarity.simd import trailing_zeros

ROW_BITS = 31
MAX_ROW = (1 << ROW_BITS) - 1
MASK_BITS = 64  # candidates that are compared with a threshold at a time


class CandidateBuffers(NamedTuple):
    """The best candidates so far of each row. Spare capacity makes truncation to `k` rare."""

    keys: Int64Array  # shape (row count, 2 * k + 1), unordered
    counts: Int64Array  # shape (row count,): the keys in use
    thresholds: Float64Array  # shape (row count,): the lowest quantized similarity that can enter
    k: int

    @classmethod
    def allocate(cls, row_count: int, k: int, threshold: float) -> "CandidateBuffers":
        """Return empty buffers that accept quantized similarities from `threshold` up."""
        return cls(
            keys=np.zeros((row_count, 2 * k + 1), np.int64),
            counts=np.zeros(row_count, np.int64),
            thresholds=np.full(row_count, threshold),
            k=k,
        )


class NearestRows(NamedTuple):
    """The result of a search. Both arrays have shape (query count, k), nearest first."""

    rows: Int32Array  # padded with -1
    similarities: Float64Array  # padded with 0

    @classmethod
    def allocate(cls, query_count: int, k: int) -> "NearestRows":
        """Return uninitialized arrays. Raises ValueError if `k` is below 1."""
        if k < 1:
            raise ValueError(f"k, the number of neighbours, must be at least 1, got {k}")
        return cls(np.empty((query_count, k), np.int32), np.empty((query_count, k)))

    def write_candidates(self, queries: Int64Array, keys: Int64Array, scale: float) -> None:
        """Rank finished candidate buffers and store the best k of each.

        Args:
            queries: For each buffer, the result row to fill.
            keys: Rows of `CandidateBuffers.keys`. They are sorted in place.
            scale: `Measure.scale`.
        """
        keys.sort()
        _decode_keys(keys, scale, queries, self)


@inline
def encode_key(similarity: float, row: int) -> int:
    """Return the key of the candidate `row`, whose quantized similarity is `similarity`."""
    return int(similarity) << ROW_BITS | (MAX_ROW - row)


@leaf
def insert_candidates(
    buffers: CandidateBuffers,
    row: int,
    similarities: Float64Array,
    candidates: Int32Array,
    count: int,
) -> None:
    """Add to one row's buffer the candidates that reach its threshold.

    Args:
        buffers: Modified in place.
        row: The index of the buffer.
        similarities: Quantized similarities, of shape (at least `count`,).
        candidates: The row index of each candidate.
        count: The number of candidates.
    """
    for start in range(0, count, MASK_BITS):
        block = similarities[start:]
        threshold = buffers.thresholds[row]
        mask = 0
        for index in range(min(MASK_BITS, count - start)):
            mask |= (block[index] >= threshold) << index
        while mask:
            index = trailing_zeros(mask)
            mask &= mask - 1
            _append_key(buffers, row, encode_key(block[index], candidates[start + index]))


@leaf
def insert_keys(buffers: CandidateBuffers, rows: Int32Array, keys: Int64Array, count: int) -> None:
    """Add `keys[i]` to the buffer `rows[i]`, for each `i` below `count`."""
    for index in range(count):
        _append_key(buffers, rows[index], keys[index])


@inline
def _append_key(buffers: CandidateBuffers, row: int, key: int) -> None:
    count = buffers.counts[row]
    buffers.keys[row, count] = key
    buffers.counts[row] = count + 1
    if count + 1 == buffers.keys.shape[1]:
        _truncate_buffer(buffers, row)


@leaf
def _truncate_buffer(buffers: CandidateBuffers, row: int) -> None:
    """Keep the k greatest keys of a full buffer, by quickselect, and raise its threshold."""
    keys = buffers.keys[row]
    k = buffers.k
    low = np.int64(0)
    high = np.int64(len(keys) - 1)
    while low < high:
        middle = (low + high) // 2
        pivot = keys[middle]
        keys[middle] = keys[high]
        split = np.uint64(low)
        # Swapping unconditionally is faster than an unpredictable branch.
        for index in range(np.uint64(low), np.uint64(high)):
            key = keys[index]
            keys[index] = keys[split]
            keys[split] = key
            split += np.uint64(key > pivot)
        keys[high] = keys[split]
        keys[split] = pivot
        if np.int64(split) >= k - 1:
            high = np.int64(split) - 1
        if np.int64(split) <= k - 1:
            low = np.int64(split) + 1
    for index in range(k, len(keys)):
        keys[index] = 0
    buffers.counts[row] = k
    buffers.thresholds[row] = keys[k - 1] >> ROW_BITS


@kernel
def _decode_keys(keys: Int64Array, scale: float, queries: Int64Array, results: NearestRows) -> None:
    """Write the greatest of the ascending `keys[i]` to the result row `queries[i]`."""
    for index, query in enumerate(queries):
        ascending_keys = keys[index]
        rows = results.rows[query]
        similarities = results.similarities[query]
        for rank in range(len(rows)):
            key = ascending_keys[np.uint64(len(ascending_keys) - 1 - rank)]
            rows[rank] = MAX_ROW - (key & MAX_ROW) if key else -1
            similarities[rank] = (key >> ROW_BITS) / scale
