"""The workload that every system runs, and the scoring formula that verifies its results.

Neighbour lists are computed from the whole file. The first 80% of the ratings by time are loaded,
and the last 20% are timed.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import numpy as np
from scipy import sparse

from sharding.domain.constants import SCALE
from sharding.domain.partitioning import get_id_sort_key
from streamer import Recommender
from streamer.files import read_ratings

CHECKED_USER_COUNT = 1000
ALL_ROWS = slice(None)


class Workload:
    """The ratings of one file in time order, with fixed neighbour lists.

    Args:
        path: A ratings file. Only the first rating of each user and item is used.
        directory: Receives the benchmarks' temporary files.
        columns: The `columns` of `Recommender.load`.

    Attributes:
        user_ids, item_ids: The distinct ids, in id order.
        user_codes, item_codes: For each rating, an index into `user_ids` or `item_ids`.
        ratings, time_seconds: Each rating's value in points, and its Unix time.
        stream_start: The index of the first timed rating.
        weights: The neighbour coefficients, of shape (users, users), with a row for each fan.
    """

    def __init__(self, path: Path, directory: Path, columns: str | None = None) -> None:
        events = read_ratings(path, columns=columns).events
        order = np.argsort(events.time, kind="stable")
        pairs = events.user[order].astype(np.int64) * len(events.items) + events.item[order]
        order = order[np.sort(np.unique(pairs, return_index=True)[1])]
        self.user_ids, self.user_codes = _encode_in_id_order(events.users, events.user[order])
        self.item_ids, self.item_codes = _encode_in_id_order(events.items, events.item[order])
        self.ratings = events.value[order] / SCALE
        self.time_seconds = events.time[order] // 1000
        self.rating_count = len(order)
        self.stream_start = len(order) * 4 // 5
        self.directory = directory
        self.neighbours_path = directory / "neighbours.parquet"

        all_columns = self.get_columns(ALL_ROWS)
        with Recommender.load(all_columns, ":memory:", similarity="jaccard") as recommender:
            self.weights = self.export_weights(recommender, self.neighbours_path)

    def export_weights(self, recommender: Recommender, path: Path | None = None) -> Any:
        """Export a deployment's neighbour lists to `path`, and return them like `weights`."""
        path = path or self.directory / "exported.parquet"
        recommender.export("neighbours", path)
        links = duckdb.read_parquet(str(path)).fetchnumpy()
        codes = {user_id: code for code, user_id in enumerate(self.user_ids)}
        fans = np.array([codes[user_id] for user_id in links["user"]], np.int32)
        neighbours = np.array([codes[user_id] for user_id in links["neighbour"]], np.int32)
        shape = (len(codes), len(codes))
        return sparse.csr_array((links["coefficient"], (fans, neighbours)), shape)

    def get_columns(self, rows: slice) -> dict[str, Any]:
        """Return `rows` as an application would pass them: plain lists, with string ids."""
        return {
            "user": self.user_ids[self.user_codes[rows]].tolist(),
            "item": self.item_ids[self.item_codes[rows]].tolist(),
            "rating": self.ratings[rows].tolist(),
            "time": self.time_seconds[rows].tolist(),
        }

    def get_records(self, rows: slice) -> list[dict[str, Any]]:
        """Return `rows` as one dict for each rating."""
        columns = self.get_columns(rows)
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def iter_batches(self, start: int, batch_size: int = 1000) -> Iterator[dict[str, Any]]:
        """Yield the ratings from index `start` onwards, as columns."""
        for offset in range(start, self.rating_count, batch_size):
            yield self.get_columns(slice(offset, offset + batch_size))

    def load_recommender(
        self, store: Any, rating_count: int | None = None, **options: Any
    ) -> Recommender:
        """Create a deployment with the fixed neighbour lists.

        Args:
            store: The `store` of `Recommender.load`.
            rating_count: How many ratings to load. The default is all before `stream_start`.
            options: Further arguments of `Recommender.load`.
        """
        columns = self.get_columns(
            slice(self.stream_start if rating_count is None else rating_count)
        )
        return Recommender.load(columns, store, neighbours_file=self.neighbours_path, **options)

    def load_recent_recommender(self, store: Any, **options: Any) -> Recommender:
        """Create a deployment with the default settings, from the ratings before the stream."""
        return Recommender.load(self.get_columns(slice(self.stream_start)), store, **options)

    def build_matrix(self, rows: Any, fill_value: int | None = None) -> Any:
        """Return a sparse (users, items) matrix of the ratings in `rows`, or of `fill_value`."""
        users = self.user_codes[rows]
        values = self.ratings[rows] if fill_value is None else np.full(len(users), fill_value)
        shape = (len(self.user_ids), len(self.item_ids))
        return sparse.csr_array((values, (users, self.item_codes[rows])), shape)

    def verify_lists(
        self, get_top5: Callable[[str], Any], rows: Any = ALL_ROWS, weights: Any = None
    ) -> None:
        """Compare the lists of a sample of users with the scoring formula.

        Args:
            get_top5: Returns the recommendations for a user id.
            rows: The ratings that the lists must reflect, as a slice or a mask.
            weights: The neighbour coefficients, if they are not the fixed ones.

        Raises:
            SystemExit: A list differs.
        """
        ratings = self.build_matrix(rows)
        rated = self.build_matrix(rows, fill_value=1)
        weights = self.weights if weights is None else weights
        for user in self.sample_users(CHECKED_USER_COUNT):
            product = (weights[[user]] @ ratings).tocoo()
            items = product.col
            scores = np.where(np.isin(items, rated[[user]].indices), 0, product.data)
            expected = [
                (self.item_ids[items[index]], scores[index])
                for index in np.lexsort((items, -scores))[:5]
                if scores[index] > 0
            ]
            result = get_top5(self.user_ids[user])
            entries = result.items if result.source == "neighbours" else []
            actual = [(entry.item, entry.score) for entry in entries]
            if actual != expected:
                raise SystemExit(f"user {self.user_ids[user]}: expected {expected}, got {actual}")

    def sample_users(self, count: int) -> np.ndarray:
        """Return the codes of up to `count` random users, the same ones in every run."""
        return np.random.default_rng(0).permutation(len(self.user_ids))[:count]


class _EncodedIds(NamedTuple):
    ids: np.ndarray
    codes: np.ndarray


def _encode_in_id_order(ids: Any, codes: np.ndarray) -> _EncodedIds:
    sorted_ids = sorted(set(ids), key=get_id_sort_key)
    code_by_id = {id_: code for code, id_ in enumerate(sorted_ids)}
    new_codes = np.array([code_by_id[id_] for id_ in ids], np.int32)
    return _EncodedIds(ids=np.array(sorted_ids, object), codes=new_codes[codes])
