"""The stored format of a history: one user's accepted events, in arrival order.

Each event is a 6-byte time and a 4-byte value, both signed and little-endian, followed by the item
id and a newline. A history is append-only, except that a `forget` replaces it with a history that
starts with that event.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from sharding.domain.arrays import BoolArray, Int32Array, Int64Array, NumericArray, UInt8Array
from sharding.domain.constants import FORGET, UNDATED
from sharding.kernels.id_table import (
    NEWLINE,
    RANGE_END,
    RANGE_START,
    IdTable,
    IdVocabulary,
    intern_byte_ranges,
)
from sharding.kernels.jit import inline_leaf, kernel

TIME_BYTES = 6
VALUE_BYTES = 4
HEADER_BYTES = TIME_BYTES + VALUE_BYTES
_MIN_EVENT_BYTES = HEADER_BYTES + 1  # a `forget`, whose item id is empty

# The columns of the table in which `_encode_events` describes each user's delta.
_DELTA_USER = 0
_DELTA_EVENT_COUNT = 1
_DELTA_IS_REPLACEMENT = 2
_DELTA_START = 3
_DELTA_COLUMN_COUNT = 4


class EncodedEvents(NamedTuple):
    """Events with codes instead of ids. Each array has the shape (event_count,)."""

    user: Int32Array
    item: Int32Array
    value: Int32Array  # thousandths, UNRATE or FORGET
    time: Int64Array  # milliseconds, or UNDATED

    def take(self, rows: BoolArray | NumericArray) -> "EncodedEvents":
        """Return the events that `rows`, a mask or an array of indexes, selects."""
        return EncodedEvents(self.user[rows], self.item[rows], self.value[rows], self.time[rows])


class HistoryDeltas(NamedTuple):
    """The bytes that a batch adds to histories. Each field has one entry per distinct user."""

    users: Int32Array  # ascending
    data: list[bytes]
    event_counts: Int64Array
    is_replacement: BoolArray  # whether the delta starts with a `forget`, and replaces the history


class DecodedHistories(NamedTuple):
    """The concatenated events of several histories."""

    events: EncodedEvents
    event_counts: Int64Array  # by history


def encode_histories(batch: EncodedEvents, items: IdVocabulary) -> HistoryDeltas:
    """Group events by user, and encode them.

    Args:
        batch: Accepted events in arrival order. Those before a user's last `forget` are dropped.
        items: The vocabulary of `batch.item`.
    """
    buffer, delta_table = _encode_events(items.table, argsort_by_user(batch.user), *batch)
    users, event_counts, is_replacement, starts = delta_table.T
    data = buffer.tobytes()
    deltas = [data[start:end] for start, end in pairwise([*starts.tolist(), len(data)])]
    return HistoryDeltas(
        users.astype(np.int32), deltas, event_counts, is_replacement.astype(np.bool_)
    )


def decode_histories(
    users: Int32Array, histories: Sequence[bytes], items: IdVocabulary
) -> DecodedHistories:
    """Decode stored histories or deltas.

    Args:
        users: Shape (history_count,): the user code to assign to each history's events.
        histories: The encoded histories. An empty one has no events.
        items: The item vocabulary. Unknown item ids are added to it.
    """
    ends = np.cumsum(np.fromiter(map(len, histories), np.int64, len(histories)))
    item, value, time, event_counts, id_count = _decode_events(
        items.table, b"".join(histories), ends
    )
    items.sync_id_cache(id_count)
    events = EncodedEvents(np.repeat(users, event_counts), item, value, time)
    return DecodedHistories(events, event_counts)


def remove_events(history: bytes, ids: Sequence[str]) -> bytes:
    """Return an encoded history without the events that name one of `ids`."""
    vocabulary = IdVocabulary()
    events, _ = decode_histories(np.zeros(1, np.int32), [history], vocabulary)
    is_kept = ~np.isin(events.item, vocabulary.find_codes(ids))
    return b"".join(encode_histories(events.take(is_kept), vocabulary).data)


def get_erasure_times(batch: EncodedEvents, event_counts: Int64Array) -> Int64Array:
    """Find the `forget` that each history starts with.

    Args:
        batch: The events from `decode_histories`.
        event_counts: Shape (history_count,): the counts from `decode_histories`.

    Returns:
        Shape (history_count,): the time of the `forget` in milliseconds, or UNDATED if none.
    """
    has_events = event_counts > 0
    first_rows = (np.cumsum(event_counts) - event_counts)[has_events]
    is_forget = batch.value[first_rows] == FORGET
    erasure_times = np.full(len(event_counts), UNDATED)
    erasure_times[has_events] = np.where(is_forget, batch.time[first_rows], UNDATED)
    return erasure_times


def get_tombstone(history: bytes) -> bytes:
    """Return the encoded `forget` that `history` starts with, or b"" if there is none."""
    value = int.from_bytes(history[TIME_BYTES:HEADER_BYTES], "little", signed=True)
    return history[:_MIN_EVENT_BYTES] if value == FORGET else b""


@kernel
def argsort_by_user(user: Int32Array) -> Int64Array:
    """Compute a stable argsort by counting sort.

    Args:
        user: Shape (event_count,): non-negative user codes.

    Returns:
        Shape (event_count,): indexes that group events by user, each user's in arrival order.
    """
    next_positions = np.zeros(user.max() + 2 if len(user) else 0, np.int64)
    for code in user:
        next_positions[code + 1] += 1
    for code in range(1, len(next_positions)):
        next_positions[code] += next_positions[code - 1]
    order = np.empty(len(user), np.int64)
    for event, code in enumerate(user):
        order[next_positions[code]] = event
        next_positions[code] += 1
    return order


@inline_leaf
def _write_integer(data: UInt8Array, offset: int, value: int, size_bytes: int) -> None:
    for index in range(size_bytes):
        data[offset + index] = (value >> (8 * index)) & 0xFF


@inline_leaf
def _read_integer(data: bytes, offset: int, size_bytes: int) -> int:
    value = 0
    for index in range(size_bytes):
        value |= data[offset + index] << (8 * index)
    unused_bits = 64 - 8 * size_bytes
    return (value << unused_bits) >> unused_bits  # sign extension


@kernel
def _encode_events(
    items: IdTable,
    order: Int64Array,
    user: Int32Array,
    item: Int32Array,
    value: Int32Array,
    time: Int64Array,
) -> tuple[UInt8Array, Int64Array]:
    """Encode the columns of `EncodedEvents` in `order`, which groups them by user.

    Returns:
        The concatenated deltas, and a table of shape (user_count, 4) with the _DELTA_* columns.
    """
    id_text = items.text
    id_starts = items.starts
    max_size = 0
    for code in item:
        max_size += HEADER_BYTES + id_starts[code + 1] - id_starts[code]
    data = np.empty(max_size, np.uint8)
    deltas = np.zeros((len(order), _DELTA_COLUMN_COUNT), np.int64)
    offset = 0
    delta = -1
    for event in order:
        if delta < 0 or deltas[delta, _DELTA_USER] != user[event]:
            delta += 1
            deltas[delta, _DELTA_USER] = user[event]
            deltas[delta, _DELTA_START] = offset
        if value[event] == FORGET:  # overwrite the user's earlier events
            deltas[delta, _DELTA_EVENT_COUNT] = 0
            deltas[delta, _DELTA_IS_REPLACEMENT] = True
            offset = deltas[delta, _DELTA_START]
        deltas[delta, _DELTA_EVENT_COUNT] += 1
        _write_integer(data, offset, time[event], TIME_BYTES)
        _write_integer(data, offset + TIME_BYTES, value[event], VALUE_BYTES)
        offset += HEADER_BYTES
        for id_offset in range(id_starts[item[event]], id_starts[item[event] + 1]):
            data[offset] = id_text[id_offset]
            offset += 1
    return data[:offset], deltas[: delta + 1]


@kernel
def _decode_events(
    items: IdTable, data: bytes, ends: Int64Array
) -> tuple[Int32Array, Int32Array, Int64Array, Int64Array, int]:
    """Decode concatenated histories, which end at the byte offsets `ends`.

    Returns:
        The item, value and time columns of `EncodedEvents`, each history's event count, and the
        resulting number of ids in `items`.
    """
    max_event_count = len(data) // _MIN_EVENT_BYTES
    id_ranges = np.empty((max_event_count, 2), np.int64)
    value = np.empty(max_event_count, np.int32)
    time = np.empty(max_event_count, np.int64)
    event_counts = np.zeros(len(ends), np.int64)
    offset = 0
    event = 0
    for history, end in enumerate(ends):
        while offset + HEADER_BYTES < end:
            time[event] = _read_integer(data, offset, TIME_BYTES)
            value[event] = _read_integer(data, offset + TIME_BYTES, VALUE_BYTES)
            offset += HEADER_BYTES
            id_ranges[event, RANGE_START] = offset
            while offset < end - 1 and data[offset] != NEWLINE:
                offset += 1
            id_ranges[event, RANGE_END] = offset
            offset += 1
            event += 1
            event_counts[history] += 1
        offset = end
    item = intern_byte_ranges(items, data, id_ranges[:event], True)
    return item, value[:event], time[:event], event_counts, items.count
