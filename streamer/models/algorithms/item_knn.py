"""Item-based collaborative filtering with k nearest neighbours.

score(user, item) = sum over the user's rated items of rating x similarity(rated item, item)
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Annotated

import numpy as np
from msgspec import Meta

from sharding.domain.constants import BILLION, SCALE
from sharding.kernels import sparse
from sharding.kernels.sparse import Rows
from sharding.similarity import find_nearest_rows
from sharding.similarity.subset_search import find_nearest_in_subset
from streamer.models.algorithms.likes import select_likes
from streamer.models.algorithms.weight_matrix import WeightEntry, WeightMatrix, encode_weights
from streamer.models.defaults import (
    DEFAULT_ITEM_SIMILARITY,
    DEFAULT_KEEP,
    DEFAULT_SCORING,
    DEFAULT_SEED,
)
from streamer.models.protocol import Arrays, Count, Model, Options, Term, Training
from streamer.validation.options import MAX_NEIGHBOURS, validate_choice
from streamer.validation.pearson import validate_pearson_ratings

SIMILARITIES = (
    "cosine",
    "cooccurrence",
    "loglikelihood",
    "tanimoto",
    "cityblock",
    "pearson",
    "euclidean",
)
# Only these can be negative. The others are positive for two items with a common rater, even one
# who likes the first and dislikes the second, so they are computed from likes alone.
SIGNED_SIMILARITIES = ("cosine", "pearson")
MIN_TERMS_FOR_MEAN = 2  # as in Mahout: the mean of one term would only repeat the user's rating


class NearestItemsOptions(Options, frozen=True, kw_only=True):
    """The options that the item and content models share."""

    keep: Annotated[int, Meta(ge=1, le=MAX_NEIGHBOURS)] = DEFAULT_KEEP  # similar items per item
    threshold: Annotated[float, Meta(ge=0, le=2**31)] | None = None  # the minimum similarity
    scoring: str = DEFAULT_SCORING  # "sum", or "mean" to divide by the sum of the similarities
    boolean: bool = False  # treat every rating as 1
    max_user_ratings: Count | None = None  # score from only this many of a user's ratings

    def __post_init__(self) -> None:
        validate_choice(self.scoring, "--scoring (scoring=)", ("sum", "mean"))
        if self.boolean and self.scoring == "mean":
            raise ValueError(
                "with --boolean (boolean=True) every mean is 1. Use --scoring sum (scoring='sum')."
            )


class ItemOptions(NearestItemsOptions, frozen=True, kw_only=True):
    """The options of the item model."""

    similarity: str = DEFAULT_ITEM_SIMILARITY
    min_user_ratings: Count = 1  # train only on users with at least this many ratings
    sample: Count | None = None  # downsample each user and item to about this many ratings
    seed: Annotated[int, Meta(ge=0)] = DEFAULT_SEED  # for `sample`

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_choice(self.similarity, "--similarity (similarity=)", SIMILARITIES)


class NearestItemsModel(Model):
    """Base class of the models whose `train` returns the result of `build_similarity_arrays`."""

    def __init__(self, arrays: Arrays, options: NearestItemsOptions, width: int) -> None:
        self._matrix = WeightMatrix.from_arrays(arrays, width)
        self._options = options

    def scores(self, users: Rows) -> Rows:
        """Return the similarity-weighted sum, or mean, of each user's ratings."""
        ratings = self._select_scoring_ratings(users)
        sums = self._matrix.multiply(ratings, factor_scale=SCALE)
        if self._options.scoring == "sum":
            return sums
        indicators = sparse.fill_values(ratings, 1)
        similarity_sums = sparse.gather_values(self._matrix.multiply(indicators), sums)
        # Only likes count towards the minimum, or a dislike could add an item to the list.
        like_indicators = sparse.fill_values(select_likes(ratings), 1)
        term_counts = sparse.gather_values(self._indicator_matrix.multiply(like_indicators), sums)
        means = sums.values / similarity_sums
        return sums._replace(values=means * (term_counts >= MIN_TERMS_FOR_MEAN))

    def terms(self, user: Rows, items: Sequence[int]) -> list[list[Term]]:
        """Return, for each of `items`, a term for each rated item that is similar to it."""
        ratings = self._select_scoring_ratings(user)
        entries_by_item: list[list[WeightEntry]] = [[] for _ in items]
        for entry in self._matrix.iter_entries(ratings.columns, items):
            entries_by_item[entry.target_index].append(entry)
        return [self._build_terms(ratings, entries) for entries in entries_by_item]

    def is_empty(self) -> bool:
        """Return whether no item has a similar item."""
        return not len(self._matrix.rows.columns)

    def similarities(self) -> Rows:
        """Return each item's nearest items and their similarities."""
        return self._similarities

    @cached_property
    def _similarities(self) -> Rows:
        return self._matrix.decode_weights()

    @cached_property
    def _indicator_matrix(self) -> WeightMatrix:
        return WeightMatrix(sparse.fill_values(self._matrix.rows, 1))

    def _build_terms(self, ratings: Rows, entries: list[WeightEntry]) -> list[Term]:
        """Convert the similarities that contribute to one item's score into terms."""
        is_mean = self._options.scoring == "mean"
        divisor = sum(entry.weight for entry in entries) if is_mean else 1
        terms = []
        for entry in entries:
            rating = ratings.values[entry.source_index] / SCALE
            coefficient = entry.weight / divisor
            terms.append(
                Term(
                    items=[int(ratings.columns[entry.source_index])],
                    points=rating * coefficient,
                    rating=rating,
                    coefficient=coefficient,
                )
            )
        return terms

    def _select_scoring_ratings(self, users: Rows) -> Rows:
        ratings = _convert_to_preferences(users, self._options)
        max_count = self._options.max_user_ratings
        if max_count is None or not len(ratings.values):
            return ratings
        return _select_largest_ratings(ratings, max_count)


class ItemModel(NearestItemsModel):
    """Recommends items that were rated similarly to the user's rated items."""

    options_type = ItemOptions

    @classmethod
    def train(cls, data: Training, options: ItemOptions) -> Arrays:
        """Find each item's nearest items by comparing their vectors of ratings.

        Raises:
            BadUsage: The similarity is pearson, and no item's ratings vary.
        """
        preferences = _convert_to_preferences(data.ratings, options)
        if options.similarity not in SIGNED_SIMILARITIES:
            preferences = select_likes(preferences)
        vectors = sparse.filter_rows_by_length(preferences, options.min_user_ratings).transposed()
        if options.sample:
            vectors = _sample_ratings(vectors, sample_size=options.sample, seed=options.seed)
        measure = options.similarity
        if measure == "pearson":
            validate_pearson_ratings([vectors], row_name="item", alternative="tanimoto")
            measure = "mahout-pearson"
        return build_similarity_arrays(vectors, measure, options, data)


def build_similarity_arrays(
    vectors: Rows, measure: str, options: NearestItemsOptions, data: Training
) -> Arrays:
    """Find each item's `keep` nearest available items.

    Unavailable items among the `keep` nearest of all are stored in addition, so that they are
    listed as soon as they are available again.

    Args:
        vectors: A row for each item.
        measure: A similarity measure that `find_nearest_rows` accepts.
        options: Supplies `keep` and `threshold`.
        data: Supplies the items' availability and the progress callback.

    Returns:
        The arrays from which a `NearestItemsModel` is constructed.
    """
    neighbour_count = min(options.keep, max(vectors.height, 1))
    neighbours, similarities = find_nearest_rows(
        vectors,
        neighbour_count,
        measure,
        min_entry_count=1,
        threshold=options.threshold,
        progress=data.progress,
    )
    is_present = neighbours >= 0  # short rows are padded with -1
    is_available = np.array([item.available is not False for item in data.items], np.bool_)
    is_unavailable_neighbour = is_present & ~is_available[neighbours]
    is_full = neighbours[:, -1] >= 0  # a shorter row already has every similar item
    needs_search = is_full & is_unavailable_neighbour.any(axis=1)
    if needs_search.any():
        available = find_nearest_in_subset(
            vectors,
            neighbour_count,
            measure,
            is_query=needs_search,
            is_candidate=is_available,
            threshold=options.threshold,
        )
        # The second search finds these rows' available neighbours again.
        is_present[needs_search] = is_unavailable_neighbour[needs_search]
        is_present = np.hstack([is_present, available.rows >= 0])
        neighbours = np.hstack([neighbours, available.rows])
        similarities = np.hstack([similarities, available.similarities])
    matrix = Rows(
        starts=sparse.compute_row_starts(is_present.sum(axis=1)),
        columns=neighbours[is_present],
        values=similarities[is_present],
        width=vectors.height,
    )
    return encode_weights(matrix, scale=1 if measure == "cooccurrence" else BILLION)


def _convert_to_preferences(ratings: Rows, options: NearestItemsOptions) -> Rows:
    """Set every rating to 1 if `options.boolean`. Otherwise drop ratings of 0 as neutral."""
    if options.boolean:
        return sparse.fill_values(ratings, SCALE)
    return sparse.filter_entries(ratings, ratings.values != 0)


def _select_largest_ratings(ratings: Rows, max_count: int) -> Rows:
    """Keep each user's `max_count` ratings of largest magnitude, and any tied with the last."""
    # The keys sort by user, then by descending magnitude.
    user_keys = sparse.get_row_indexes(ratings).astype(np.int64) << 32
    keys = user_keys | (2**31 - 1 - np.abs(ratings.values))
    last_indexes = np.minimum(ratings.starts[:-1] + max_count, ratings.starts[1:]) - 1
    max_keys = np.repeat(np.sort(keys)[last_indexes], np.diff(ratings.starts))
    return sparse.filter_entries(ratings, keys <= max_keys)


def _sample_ratings(vectors: Rows, *, sample_size: int, seed: int) -> Rows:
    """Downsample each item (row) and user (column) to about `sample_size` ratings at most."""
    item_counts = np.diff(vectors.starts).astype(np.int32)
    user_counts = vectors.column_counts().astype(np.int32)
    max_counts = np.maximum(np.repeat(item_counts, item_counts), user_counts[vectors.columns])
    random_values = np.random.default_rng(seed).integers(max_counts, dtype=np.int32)
    return sparse.filter_entries(vectors, random_values < sample_size)
