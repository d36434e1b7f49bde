"""A shard's stored like counts by item. Summed over the shards, they rank the popular items.

Every rated item is listed, even with a count of 0. Release 0.1.0 counted dislikes too, in the same
format, and its counts apply until the shard stores new ones.

An encoded value of b"" stands for a shard that has stored no counts.
"""

from collections.abc import Iterable
from typing import NamedTuple

import msgspec
import numpy as np

from sharding.domain.arrays import Int32Array, Int64Array
from sharding.kernels.id_table import IdVocabulary, decode_lines


class _ItemCounts(NamedTuple):
    """The field order is a stored format."""

    id_lines: bytes  # newline-terminated item ids, most rated first
    counts: bytes  # the likes of each item, as little-endian int32


_decode_item_counts = msgspec.msgpack.Decoder(_ItemCounts).decode


def encode_item_counts(
    items: IdVocabulary, *, rating_counts: Int32Array, like_counts: Int32Array
) -> bytes:
    """Encode one shard's counts.

    Args:
        items: The item vocabulary, whose codes index both arrays.
        rating_counts: Orders the items. Those without a rating are omitted.
        like_counts: The counts to store.
    """
    rated_items = np.flatnonzero(rating_counts).astype(np.int32)
    rated_items = rated_items[np.argsort(-rating_counts[rated_items])]
    id_lines, _ = items.get_lines(rated_items)
    packed_counts = like_counts[rated_items].astype("<i4").tobytes()
    return msgspec.msgpack.encode(_ItemCounts(id_lines=id_lines, counts=packed_counts))


def get_most_rated_items(encoded_counts: bytes, max_count: int) -> list[str]:
    """Return the ids of up to `max_count` of one shard's items, most rated first."""
    if not encoded_counts:
        return []
    *lines, _remainder = _decode_item_counts(encoded_counts).id_lines.split(b"\n", max_count)
    return [line.decode() for line in lines]


def count_rated_items(encoded_counts: Iterable[bytes]) -> int:
    """Return the number of distinct items in several shards' counts."""
    item_ids: set[str] = set()
    for data in filter(None, encoded_counts):
        item_ids.update(decode_lines(_decode_item_counts(data).id_lines))
    return len(item_ids)


def sum_item_counts(items: IdVocabulary, encoded_counts: Iterable[bytes]) -> Int64Array:
    """Add up several shards' counts.

    Args:
        items: The item vocabulary. Ids that it lacks are interned.
        encoded_counts: The encoded counts of each shard.

    Returns:
        The total for each code of `items`.
    """
    shard_counts = [_decode_item_counts(data) for data in encoded_counts if data]
    codes = items.intern_lines(b"".join(shard.id_lines for shard in shard_counts))
    counts = np.frombuffer(b"".join(shard.counts for shard in shard_counts), "<i4")
    return np.bincount(codes, weights=counts, minlength=len(items)).astype(np.int64)
