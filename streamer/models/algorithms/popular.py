"""The popularity model: the most liked items, identical for all users."""

import numpy as np

from sharding.kernels.sparse import Rows
from streamer.models.algorithms.likes import select_likes
from streamer.models.protocol import Arrays, Model, Options, Training


class PopularModel(Model):
    """Scores each item by its number of ratings above 0."""

    @classmethod
    def train(cls, data: Training, options: Options) -> Arrays:
        """Count the likes of each item."""
        return {"raters": select_likes(data.ratings).column_counts()}

    def __init__(self, arrays: Arrays, options: Options, width: int) -> None:
        self._shared_scores = Rows(
            starts=np.array([0, width]),
            columns=np.arange(width, dtype=np.int32),
            values=arrays["raters"].astype(float),
            width=width,
        )

    def scores(self, users: Rows) -> Rows:
        """Return a single row of like counts, which applies to all users."""
        return self._shared_scores

    def is_empty(self) -> bool:
        """Return whether every count is 0."""
        return not self._shared_scores.values.any()
