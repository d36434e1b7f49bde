"""The rule for which candidates a list may contain, shared by single queries and batch ranking."""

import numpy as np

from sharding.domain.arrays import BoolArray, Float64Array, Int32Array
from sharding.kernels.jit import kernel

SCORE_DECIMALS = 9  # scores are rounded before ranking, so that rounding error cannot break a tie


@kernel
def mask_ineligible_items(
    columns: Int32Array,
    raw_scores: Float64Array,
    item_codes: Int32Array,
    is_blocked: BoolArray,
    excluded_items: Int32Array,
    scratch: BoolArray,
) -> tuple[Int32Array, Float64Array]:
    """Round one user's candidate scores, and set those of ineligible items to 0.

    `select_top_k` ignores scores that are not positive, so the list that it selects from the result
    has no blocked, excluded or non-positive item.

    Args:
        columns: (candidates,) indexes into `item_codes`.
        raw_scores: (candidates,) in points.
        item_codes: (model's items,) the engine's code of each item.
        is_blocked: (engine's items,) items that no list may contain, such as unavailable ones.
        excluded_items: Codes of items that this list may not contain, such as rated ones.
        scratch: (engine's items,) all False before and after the call.

    Returns:
        The candidates' item codes and scores, both (candidates,).
    """
    multiplier = 10.0**SCORE_DECIMALS
    scores = np.empty(len(columns))
    for index in range(len(columns)):  # a separate loop, so that it can be vectorized
        scores[index] = np.rint(raw_scores[index] * multiplier) / multiplier

    for item in excluded_items:
        scratch[item] = True
    items = np.empty(len(columns), np.int32)
    for index in range(len(columns)):
        code = np.uint32(item_codes[np.uint32(columns[index])])
        items[index] = code
        if is_blocked[code] | scratch[code]:
            scores[index] = 0
    for item in excluded_items:
        scratch[item] = False
    return items, scores


def warm_up_kernel() -> None:
    """Compile `mask_ineligible_items`, or load it from the kernel cache."""
    no_items = np.empty(0, np.int32)
    no_flags = np.empty(0, np.bool_)
    mask_ineligible_items(no_items, np.empty(0), no_items, no_flags, no_items, no_flags)
