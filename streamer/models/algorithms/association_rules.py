"""The association rule model.

score(user, item) = sum of the confidences of the rules from the user's basket to the item

A user's basket is the set of items that the user rated above 0.
"""

from collections.abc import Sequence
from fractions import Fraction
from math import ceil
from typing import Annotated

import numpy as np
from msgspec import Meta

from sharding.domain.constants import BILLION
from sharding.kernels import sparse
from sharding.kernels.sparse import Rows
from streamer.models.algorithms.frequent_itemsets import (
    ItemsetTree,
    derive_association_rules,
    find_frequent_itemsets,
)
from streamer.models.algorithms.likes import select_likes
from streamer.models.algorithms.weight_matrix import WeightMatrix, encode_weights
from streamer.models.defaults import DEFAULT_MAX_LENGTH, DEFAULT_MIN_CONFIDENCE, DEFAULT_MIN_SUPPORT
from streamer.models.protocol import Arrays, Count, Model, Options, Term, Training


class RulesOptions(Options, frozen=True, kw_only=True):
    """The thresholds for frequent itemsets and association rules."""

    min_support: Annotated[float, Meta(gt=0, le=1)] | None = None  # a fraction of the baskets
    min_count: Count | None = None  # a number of baskets
    min_confidence: Annotated[float, Meta(ge=0, le=1)] = DEFAULT_MIN_CONFIDENCE
    max_length: Count | None = None  # items per itemset

    def get_min_count(self, basket_count: int) -> int:
        """Return how many of `basket_count` baskets must contain a frequent itemset."""
        default_support = 0 if self.min_count else DEFAULT_MIN_SUPPORT
        # Exact arithmetic: in floating point, 0.28 x 25 exceeds 7 and would round up to 8.
        support = Fraction(str(self.min_support or default_support))
        return max(ceil(support * basket_count), self.min_count or 1)

    def get_max_length(self) -> int | None:
        """Return the maximum itemset length, or None if it is unlimited.

        With the default support it defaults to pairs, because rating data can have billions of
        longer itemsets at that support.
        """
        if self.max_length:
            return self.max_length
        return None if self.min_support or self.min_count else DEFAULT_MAX_LENGTH


def mine_itemsets(data: Training, options: RulesOptions) -> ItemsetTree:
    """Find the frequent itemsets in the users' baskets.

    Args:
        data: The ratings. Users with an empty basket do not count towards the support.
        options: The support and length limits.

    Raises:
        BadUsage: The limits admit too many itemsets.
    """
    baskets = sparse.filter_rows_by_length(select_likes(data.ratings), 1)
    return find_frequent_itemsets(
        baskets,
        min_count=options.get_min_count(baskets.height),
        max_length=options.get_max_length(),
        progress=data.progress,
    )


class RulesModel(Model):
    """Recommends the consequents of the rules whose antecedents are in the user's basket."""

    options_type = RulesOptions

    @classmethod
    def train(cls, data: Training, options: RulesOptions) -> Arrays:
        """Mine the rules, as a matrix of confidences with a row for each distinct antecedent."""
        itemsets = mine_itemsets(data, options)
        rules = derive_association_rules(itemsets, options.min_confidence)
        antecedents, rule_counts = np.unique(rules.antecedent, return_counts=True)
        order = np.argsort(rules.antecedent, kind="stable")
        confidences = Rows(
            starts=sparse.compute_row_starts(rule_counts),
            columns=rules.consequent[order],
            values=rules.confidence[order],
            width=data.ratings.width,
        )
        arrays = encode_weights(confidences, scale=BILLION)
        arrays["antecedents"] = itemsets.get_items(antecedents)
        return arrays

    def __init__(self, arrays: Arrays, options: RulesOptions, width: int) -> None:
        self._confidences = WeightMatrix.from_arrays(arrays, width)
        self._antecedent_items = arrays["antecedents"]  # rows are padded with -1
        is_item = self._antecedent_items >= 0
        self._antecedent_lengths = is_item.sum(axis=1)
        items = self._antecedent_items[is_item]
        items_by_antecedent = Rows(
            starts=sparse.compute_row_starts(self._antecedent_lengths),
            columns=items,
            values=np.ones_like(items),
            width=width,
        )
        self._antecedents_by_item = WeightMatrix(items_by_antecedent.transposed())

    def scores(self, users: Rows) -> Rows:
        """Return, for each user, the summed confidences of the matching rules by consequent."""
        return self._confidences.multiply(self._match_antecedents(users))

    def terms(self, user: Rows, items: Sequence[int]) -> list[list[Term]]:
        """Return, for each of `items`, a term for each matching rule with that consequent."""
        antecedents = self._match_antecedents(user).columns
        terms_by_item: list[list[Term]] = [[] for _ in items]
        for entry in self._confidences.iter_entries(antecedents, items):
            padded_items = self._antecedent_items[antecedents[entry.source_index]]
            term = Term(items=padded_items[padded_items >= 0].tolist(), points=entry.weight)
            terms_by_item[entry.target_index].append(term)
        return terms_by_item

    def is_empty(self) -> bool:
        """Return whether there is no rule."""
        return not len(self._confidences.rows.columns)

    def _match_antecedents(self, users: Rows) -> Rows:
        """Return a row for each user, with a 1 for each antecedent that is within the basket."""
        baskets = sparse.fill_values(select_likes(users), 1)
        overlaps = self._antecedents_by_item.multiply(baskets)
        is_subset = overlaps.values == self._antecedent_lengths[overlaps.columns]
        return sparse.fill_values(sparse.filter_entries(overlaps, is_subset), 1)
