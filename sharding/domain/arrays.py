"""Array type aliases, and chunked iteration."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

BoolArray = NDArray[np.bool_]
UInt8Array = NDArray[np.uint8]
Int32Array = NDArray[np.int32]
Int64Array = NDArray[np.int64]
Float64Array = NDArray[np.float64]
NumericArray = NDArray[Any]  # of any integer or floating-point dtype
StructuredArray = NDArray[Any]  # of a dtype with named fields

Sliceable = TypeVar("Sliceable", bound=Sequence[Any] | NDArray[Any])


def get_distinct(codes: Int32Array) -> Int32Array:
    """Return `np.unique(codes)`, without its fixed cost for the single code of a single write."""
    return codes if len(codes) < 2 else np.unique(codes)


def iter_chunks(sequence: Sliceable, size: int = 4096) -> Iterator[Sliceable]:
    """Iterate over consecutive slices, to bound the temporary memory of a bulk operation.

    Args:
        sequence: A sequence or an array. Slices of an array are views.
        size: The length of every slice but the last, which may be shorter.
    """
    return (sequence[start : start + size] for start in range(0, len(sequence), size))  # type: ignore[misc]
