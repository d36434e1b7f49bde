"""Interning of string ids as dense integer codes.

The hash table is a kernel struct, because kernels decode millions of stored ids and break ties by
id. No id contains a control character, so a newline terminates each one, here and in stored data.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from sharding.domain.arrays import Int32Array, Int64Array, UInt8Array
from sharding.domain.partitioning import get_id_sort_key
from sharding.kernels.jit import KernelStruct, as_int64, grow_array, inline_leaf, kernel

NEWLINE = 10

# The columns of an array of byte ranges.
RANGE_START = 0
RANGE_END = 1

_INITIAL_CAPACITY = 16  # a power of two
_HASH_MULTIPLIER = 0x9E3779B97F4A7C15  # 2**64 divided by the golden ratio

# An occupied slot is `hash << _HASH_SHIFT | code + 1`. An empty slot is 0.
_HASH_SHIFT = 32
_CODE_MASK = 0xFFFFFFFF

# A sort key is the id's length in code points, followed by the first 54 bits of its UTF-8 bytes.
_PREFIX_BITS = 54
_PREFIX_BYTES = 7


def encode_lines(ids: Sequence[str]) -> bytes:
    """Encode ids as UTF-8, with a newline after each."""
    return ("\n".join(ids) + "\n").encode() if ids else b""


def decode_lines(lines: bytes) -> list[str]:
    """Decode the result of `encode_lines`."""
    return lines.decode().split("\n")[:-1]


class IdTable(KernelStruct):
    """A hash table from ids to codes. The arrays have spare capacity."""

    count: int
    text: UInt8Array  # the newline-terminated ids, in code order
    starts: Int64Array  # by code: the id's offset in `text`; `starts[count]` is the end
    sort_keys: Int64Array  # by code; they decide nearly every comparison
    slots: Int64Array  # open addressing with linear probing; the length is a power of two


class IdOrder(NamedTuple):
    """The arrays of an `IdTable` that compare ids, for leaves. Valid until an id is added."""

    sort_keys: Int64Array
    starts: Int64Array
    text: UInt8Array


class IdLines(NamedTuple):
    """Newline-terminated UTF-8 ids."""

    text: bytes
    starts: Int64Array  # the offset of each line, then the length of `text`


class IdVocabulary:
    """A bidirectional mapping between ids and codes, which are assigned in order of insertion.

    Attributes:
        table: The hash table, to pass to kernels.
        ids: The id of each code, cached as a Python string.
    """

    def __init__(self) -> None:
        self.table = _create_id_table()
        self.ids: list[str] = []
        self._sorted_codes = np.empty(0, np.int32)

    def __len__(self) -> int:
        return len(self.ids)

    def intern_ids(self, ids: Sequence[str]) -> Int32Array:
        """Return the code of each id. An unknown id is added, with the next code."""
        return self.intern_lines(encode_lines(ids))

    def intern_lines(self, lines: bytes) -> Int32Array:
        """Return `intern_ids` of ids that are in the format of `encode_lines`."""
        codes, id_count = _look_up_lines(self.table, lines, True)
        self.sync_id_cache(id_count)
        return codes

    def find_codes(self, ids: Sequence[str]) -> Int32Array:
        """Return the code of each id, or -1 for an unknown id, which is not added."""
        codes, _ = _look_up_lines(self.table, encode_lines(ids), False)
        return codes

    def sync_id_cache(self, id_count: int) -> None:
        """Extend `ids` after a kernel has added to `table`, which now has `id_count` ids."""
        if id_count > len(self.ids):
            new_codes = np.arange(len(self.ids), id_count, dtype=np.int32)
            self.ids += decode_lines(self.get_lines(new_codes).text)

    def get_ids(self, codes: Int32Array | Int64Array) -> list[str]:
        """Return the id of each code."""
        return list(map(self.ids.__getitem__, codes.tolist()))

    def get_lines(self, codes: Int32Array) -> IdLines:
        """Return the id of each code, in the format of `encode_lines`."""
        text, starts = _gather_lines(self.table, codes)
        return IdLines(text.tobytes(), starts)

    def get_sorted_codes(self) -> Int32Array:
        """Return every code, in id order. The array is cached, so do not modify it."""
        if unsorted_codes := range(len(self._sorted_codes), len(self.ids)):
            new_codes = np.array(self.sort_codes(unsorted_codes), np.int32)
            indexes = _find_insertion_indexes(self.table, self._sorted_codes, new_codes)
            self._sorted_codes = np.insert(self._sorted_codes, indexes, new_codes)
        return self._sorted_codes

    def sort_codes(self, codes: Iterable[int]) -> list[int]:
        """Return `codes` in id order, which `get_id_sort_key` defines."""
        return sorted(codes, key=lambda code: get_id_sort_key(self.ids[code]))


@kernel
def _create_id_table() -> IdTable:
    return IdTable(
        count=as_int64(0),
        text=np.zeros(_INITIAL_CAPACITY, np.uint8),
        starts=np.zeros(_INITIAL_CAPACITY, np.int64),
        sort_keys=np.zeros(_INITIAL_CAPACITY, np.int64),
        slots=np.zeros(_INITIAL_CAPACITY, np.int64),
    )


@inline_leaf
def _hash_bytes(data: bytes, start: int, size: int) -> int:
    """Return a 31-bit hash of `data[start : start + size]`."""
    state = np.uint64(0)  # unsigned, because the compiler assumes that signed values never overflow
    for offset in range(start, start + size):
        state = (state ^ np.uint64(data[offset])) * np.uint64(_HASH_MULTIPLIER)
        state ^= state >> np.uint64(32)
    return as_int64(state >> np.uint64(33))


@kernel
def intern_byte_ranges(
    table: IdTable, data: bytes, ranges: Int64Array, add_missing: bool
) -> Int32Array:
    """Look up ids that are substrings of `data`.

    Args:
        table: The table to search. If it grows, call `IdVocabulary.sync_id_cache` afterwards.
        data: A buffer that contains UTF-8 ids.
        ranges: Shape (id_count, 2): the RANGE_START and exclusive RANGE_END of each id, in bytes.
        add_missing: Whether to add unknown ids to `table`.

    Returns:
        Shape (id_count,): the codes, with -1 for an unknown id that was not added.
    """
    codes = np.empty(len(ranges), np.int32)
    text = table.text
    starts = table.starts
    slots = table.slots
    for index in range(len(ranges)):
        start = ranges[index, RANGE_START]
        size = ranges[index, RANGE_END] - start
        id_hash = _hash_bytes(data, start, size)
        slot = id_hash & (len(slots) - 1)
        code = -1
        while slots[slot] and code < 0:
            if slots[slot] >> _HASH_SHIFT == id_hash:
                code = (slots[slot] & _CODE_MASK) - 1
                matched = 0
                while matched < size and text[starts[code] + matched] == data[start + matched]:
                    matched += 1
                if matched < size or text[starts[code] + size] != NEWLINE:
                    code = -1
            slot = (slot + 1) & (len(slots) - 1)
        if code < 0 and add_missing:
            code = table.count
            slots[slot] = (id_hash << _HASH_SHIFT) | (code + 1)
            _append_id(table, data, start, size)
            # Appending may have reallocated the arrays.
            text = table.text
            starts = table.starts
            slots = table.slots
        codes[index] = code
    return codes


@kernel
def _append_id(table: IdTable, data: bytes, start: int, size: int) -> None:
    """Store `data[start : start + size]` under the next code, whose slot is already filled."""
    code = table.count
    text_start = table.starts[code]
    text = grow_array(table.text, text_start + size + 1)
    table.text = text
    table.starts = grow_array(table.starts, code + 2)
    table.sort_keys = grow_array(table.sort_keys, code + 1)

    code_point_count = 0
    for offset in range(size):
        text[text_start + offset] = data[start + offset]
        code_point_count += (data[start + offset] & 0xC0) != 0x80  # not a UTF-8 continuation byte
    text[text_start + size] = NEWLINE
    table.starts[code + 1] = text_start + size + 1

    prefix = 0
    for offset in range(_PREFIX_BYTES):
        prefix = (prefix << 8) | (data[start + offset] if offset < size else 0)
    prefix >>= 8 * _PREFIX_BYTES - _PREFIX_BITS
    table.sort_keys[code] = (code_point_count << _PREFIX_BITS) | prefix
    table.count += 1

    if 2 * table.count > len(table.slots):  # rehash, to keep the load factor at most 1/2
        slots = np.zeros(2 * len(table.slots), np.int64)
        for entry in table.slots:
            slot = (entry >> _HASH_SHIFT) & (len(slots) - 1)
            while entry and slots[slot]:
                slot = (slot + 1) & (len(slots) - 1)
            slots[slot] |= entry  # has no effect for an empty entry
        table.slots = slots


@kernel
def _look_up_lines(table: IdTable, lines: bytes, add_missing: bool) -> tuple[Int32Array, int]:
    """Return the code of each line, and the resulting number of ids in `table`."""
    line_count = 0
    for byte in lines:
        line_count += byte == NEWLINE
    ranges = np.zeros((line_count + 1, 2), np.int64)
    line = 0
    for offset in range(len(lines)):
        if lines[offset] == NEWLINE:
            ranges[line, RANGE_END] = offset
            ranges[line + 1, RANGE_START] = offset + 1
            line += 1
    codes = intern_byte_ranges(table, lines, ranges[:line_count], add_missing)
    return codes, table.count


@kernel
def _gather_lines(table: IdTable, codes: Int32Array) -> tuple[UInt8Array, Int64Array]:
    """Return the fields of `IdLines` for `codes`, with the text as an array."""
    text = table.text
    starts = table.starts
    line_starts = np.zeros(len(codes) + 1, np.int64)
    for line, code in enumerate(codes):
        line_starts[line + 1] = line_starts[line] + starts[code + 1] - starts[code]
    lines = np.empty(line_starts[-1], np.uint8)
    for line, code in enumerate(codes):
        for offset in range(line_starts[line + 1] - line_starts[line]):
            lines[line_starts[line] + offset] = text[starts[code] + offset]
    return lines, line_starts


@kernel
def get_id_order(table: IdTable) -> IdOrder:
    """Return the arrays that `is_sorted_before` needs."""
    return IdOrder(sort_keys=table.sort_keys, starts=table.starts, text=table.text)


@inline_leaf
def is_sorted_before(order: IdOrder, code: int, other_code: int) -> bool:
    """Return whether the id of `code` precedes that of `other_code`, as in `get_id_sort_key`."""
    if order.sort_keys[code] != order.sort_keys[other_code]:
        return bool(order.sort_keys[code] < order.sort_keys[other_code])
    # The lengths are equal, and UTF-8 bytes sort in the same order as code points.
    text = order.text
    offset = order.starts[code]
    other_offset = order.starts[other_code]
    while text[offset] == text[other_offset] and text[offset] != NEWLINE:
        offset += 1
        other_offset += 1
    return bool(text[offset] < text[other_offset])


@kernel
def _find_insertion_indexes(
    table: IdTable, sorted_codes: Int32Array, codes: Int32Array
) -> Int64Array:
    """Return `numpy.searchsorted(sorted_codes, codes)`, comparing by id."""
    indexes = np.empty(len(codes), np.int64)
    order = get_id_order(table)
    for position, code in enumerate(codes):
        low = 0
        high = len(sorted_codes)
        while low < high:
            middle = (low + high) // 2
            if is_sorted_before(order, sorted_codes[middle], code):
                low = middle + 1
            else:
                high = middle
        indexes[position] = low
    return indexes
