"""The erasures that a store records as tombstones, and that `load --replace` carries over."""

from collections.abc import Sequence

from sharding.domain.arrays import iter_chunks
from sharding.domain.constants import FORGET, MERGE_TOMBSTONE_LIMIT, UNDATED
from sharding.kernels import history_codec
from sharding.kernels.history_codec import TIME_BYTES, VALUE_BYTES
from streamer.stores.base import Store

Erasures = dict[str, int]  # by history key: the time of the user's latest `forget`


def read_erasures(store: Store, keys: Sequence[str] | None = None) -> Erasures:
    """Return the erasures that the tombstones in `store` record.

    Args:
        store: The store to read.
        keys: The history keys to examine, or None for all.
    """
    erasures: Erasures = {}
    for chunk in iter_chunks(store.read_history_keys() if keys is None else keys):
        for key, data in zip(chunk, store.read_histories(chunk), strict=True):
            if is_erased_history(data):
                erasures[key] = decode_erasure_time(data)
    return erasures


def is_erased_history(history_data: bytes) -> bool:
    """Return whether an encoded history starts with the tombstone of a `forget`, not a merge."""
    return decode_erasure_time(history_data) >= MERGE_TOMBSTONE_LIMIT


def decode_erasure_time(history_data: bytes) -> int:
    """Return the time of the tombstone that starts an encoded history, or else `UNDATED`."""
    tombstone = history_codec.get_tombstone(history_data)
    return int.from_bytes(tombstone[:TIME_BYTES], "little", signed=True) if tombstone else UNDATED


def encode_tombstone(erased_at: int) -> bytes:
    """Return a history that contains only a `forget` at `erased_at`, in milliseconds."""
    time_bytes = erased_at.to_bytes(TIME_BYTES, "little", signed=True)
    return time_bytes + FORGET.to_bytes(VALUE_BYTES, "little", signed=True) + b"\n"
