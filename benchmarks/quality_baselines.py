"""Models of the library implicit, served as a deployment would serve them during a replay."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from implicit.cpu.als import AlternatingLeastSquares
from implicit.nearest_neighbours import BM25Recommender, CosineRecommender
from scipy.sparse import csr_matrix

from sharding.domain.events import Events

create_als = partial(AlternatingLeastSquares, factors=64, regularization=0.1, random_state=0)

# The variants of each algorithm. The benchmark reports the best one.
MODEL_FACTORIES: dict[str, list[Callable[[], Any]]] = {
    "implicit item-kNN": [partial(CosineRecommender, K=100), partial(BM25Recommender, K=100)],
    "implicit ALS": [partial(create_als, alpha=1.0), partial(create_als, alpha=20.0)],
}
RECENCY_HALF_LIVES = (2, 5)  # in the user's later ratings; the variants of a weighted history


class ImplicitBaseline:
    """One model of implicit, on a matrix that is 1 for each rating.

    Args:
        create_model: Returns an untrained model.
        events: All ratings, in time order, with distinct (user, item) pairs.
    """

    def __init__(self, create_model: Callable[[], Any], events: Events) -> None:
        self._create_model = create_model
        self._events = events
        self._model: Any = None
        self._histories = defaultdict[int, list[int]](list)
        self._applied_count = 0

    def train_model(self, event_count: int) -> None:
        """Replace the model by one that is trained on the first `event_count` ratings."""
        events = self._events
        pairs = (events.user[:event_count], events.item[:event_count])
        matrix = csr_matrix((np.ones(event_count), pairs), (len(events.users), len(events.items)))
        self._model = self._create_model()
        self._model.fit(matrix, show_progress=False)

    def extend_histories(self, event_count: int) -> None:
        """Make the users' live histories include the first `event_count` ratings."""
        rows = slice(self._applied_count, event_count)
        users = self._events.user[rows].tolist()
        for user, item in zip(users, self._events.item[rows].tolist(), strict=True):
            self._histories[user].append(item)
        self._applied_count = event_count

    def list_items(self, user: int, half_life: float, fallback: Sequence[str]) -> list[str]:
        """Return a list as long as `fallback`, which fills it if the model has too few items.

        Args:
            user: An index into the events' user ids.
            half_life: The number of the user's later ratings that halves a rating's weight, or inf.
            fallback: Ids of items that the user has not rated.
        """
        item_ids = []
        if history := self._histories[user]:
            lags = np.arange(len(history))[::-1]
            # A weight must stay positive in single precision, to mark its item as rated.
            weights = np.maximum(2.0 ** (-lags / half_life), 1e-20)
            row = csr_matrix((weights, history, [0, len(history)]), (1, len(self._events.items)))
            items, scores = self._model.recommend(0, row, N=len(fallback), recalculate_user=True)
            item_ids = [self._events.items[item] for item in items[scores > 0]]
        return list(dict.fromkeys([*item_ids, *fallback]))[: len(fallback)]
