"""The check that ratings vary, without which every Pearson correlation is undefined."""

from collections.abc import Iterable

import numpy as np

from sharding.kernels import sparse
from sharding.kernels.sparse import Rows
from streamer.errors import BadUsage


def validate_pearson_ratings(chunks: Iterable[Rows], *, row_name: str, alternative: str) -> None:
    """Check that some row has two different ratings.

    Data with at most one rating in each row passes, since it does not show whether ratings vary.

    Args:
        chunks: The vectors to correlate. Iteration stops at the first chunk that varies.
        row_name: "user" or "item", for the error message.
        alternative: A similarity that ignores the rating values, for the error message.

    Raises:
        BadUsage: Every row is constant.
    """
    has_multiple_ratings = False
    for rows in chunks:
        is_same_row = np.diff(sparse.get_row_indexes(rows)) == 0
        if np.diff(rows.values)[is_same_row].any():
            return
        has_multiple_ratings |= bool(is_same_row.any())
    if has_multiple_ratings:
        raise BadUsage(
            f"--similarity (similarity=) pearson needs ratings that vary, but each {row_name}'s "
            "ratings are all equal, as in data without a rating column. "
            f"Use cosine or {alternative}."
        )
