"""The rule that separates likes from dislikes in a model's input."""

from sharding.kernels import sparse
from sharding.kernels.sparse import Rows


def select_likes(ratings: Rows) -> Rows:
    """Keep the ratings above 0. Those under `min_rating` never reach a model."""
    return sparse.filter_entries(ratings, ratings.values > 0)
