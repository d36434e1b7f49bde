"""Per-user ranking metrics, and confidence intervals for their means."""

import numpy as np

from sharding.domain.arrays import Float64Array, NumericArray
from sharding.kernels import sparse
from sharding.kernels.sparse import Rows

Z_SCORE_95 = 1.96


def compute_ranking_metrics(lists: Rows, relevant: Rows, k: int) -> dict[str, Float64Array]:
    """Score each user's list against the user's relevant items.

    Args:
        lists: A row of at most `k` items for each user, best first.
        relevant: A row of at least one relevant item for each user.
        k: The nominal list length.

    Returns:
        "precision", "recall", "ndcg" and "hit_rate", each with one value per user.
    """
    users = sparse.get_row_indexes(lists)
    ranks = np.arange(len(users)) - lists.starts[users]
    is_hit = sparse.gather_values(sparse.fill_values(relevant, 1), lists)
    relevant_counts = np.diff(relevant.starts)
    hit_counts = np.bincount(users, weights=is_hit, minlength=lists.height).astype(float)
    discounts = 1 / np.log2(np.arange(k) + 2)
    dcg = np.bincount(users, weights=is_hit * discounts[ranks], minlength=lists.height)
    ideal_dcg = discounts.cumsum()[np.minimum(relevant_counts, k) - 1]
    return {
        "precision": hit_counts / k,
        "recall": hit_counts / relevant_counts,
        "ndcg": dcg / ideal_dcg,
        "hit_rate": (hit_counts > 0).astype(float),
    }


def compute_margin_of_error(values: NumericArray, users: NumericArray | None = None) -> float:
    """Return the half-width of the 95% confidence interval of the mean of `values`.

    Args:
        values: The observations.
        users: The user of each observation, if a user can have several. The standard error is then
            clustered by user.

    Returns:
        The half-width, or 1.0 if there is only one user, from whom no variance can be estimated.
    """
    residuals = values - values.mean()
    if users is not None:
        _, user_indexes = np.unique(users, return_inverse=True)
        residuals = np.bincount(user_indexes, weights=residuals)
    user_count = len(residuals)
    if user_count < 2:
        return 1.0
    variance_of_sum = residuals @ residuals * user_count / (user_count - 1)
    return float(Z_SCORE_95 * np.sqrt(variance_of_sum) / len(values))
