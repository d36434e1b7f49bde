"""`rules`: frequent itemsets and association rules, from stored ratings or from baskets."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple, cast

import numpy as np

from sharding.domain.arrays import Int32Array, NumericArray
from sharding.kernels import sparse
from sharding.kernels.id_table import IdVocabulary
from sharding.kernels.sparse import Rows
from streamer import files
from streamer.backends.base import Backend
from streamer.errors import BadInput, BadUsage
from streamer.models import registry, training
from streamer.models.algorithms.association_rules import RulesOptions, mine_itemsets
from streamer.models.algorithms.frequent_itemsets import (
    ItemsetTree,
    derive_association_rules,
    find_frequent_itemsets,
)
from streamer.results import FrequentSet, Mined, Rule
from streamer.validation.columns import InvalidRowError, parse_ids
from streamer.validation.options import validate_integer


class EncodedBaskets(NamedTuple):
    """Baskets as a sparse matrix."""

    item_ids: list[str]  # in id order
    rows: Rows  # a row for each basket, whose sorted columns index `item_ids`


class _RankedRules(NamedTuple):
    total_count: int
    rules: list[Rule]


def mine_rules(
    backend: Backend,
    baskets: Any,
    itemsets: bool,
    n: int | None,
    encoding: str | None,
    thresholds: Mapping[str, Any],
) -> Mined:
    """Find association rules or frequent itemsets.

    Args:
        backend: The deployment, which is read only if `baskets` is None.
        baskets: A file, or collections of item ids. With None, each user's liked items form one.
        itemsets: Whether to return the frequent itemsets instead of the rules.
        n: The maximum number of results, or None for all.
        encoding: The text encoding of the file, or None to detect it.
        thresholds: Unvalidated fields of `RulesOptions`. None selects a field's default.

    Returns:
        The first `n` results in rank order, with their total count and the effective thresholds.

    Raises:
        BadUsage: `n` or a threshold is invalid.
        BadInput: The baskets are unreadable or contain an invalid id.
    """
    options = cast(RulesOptions, registry.validate_model_options("rules", thresholds))
    if n is not None:
        n = validate_integer(n, "n", 1)
    if baskets is None:
        with backend.open_read_session() as (engine, _):
            training_data, _ = training.collect_training_data(engine, "rules", options, None)
        item_ids = [item.item for item in training_data.items]
        frequent_sets = mine_itemsets(training_data, options)
    else:
        if options.min_rating is not None:
            raise BadUsage("baskets have no ratings. Remove --min-rating (min_rating=).")
        if isinstance(baskets, str | os.PathLike):
            baskets = files.read_baskets(baskets, encoding=encoding)
        item_ids, rows = encode_baskets(baskets)
        min_count = options.get_min_count(rows.height)
        frequent_sets = find_frequent_itemsets(rows, min_count, options.get_max_length())
    basket_count = _count_baskets(frequent_sets)
    result = Mined(
        baskets=basket_count,
        min_count=options.get_min_count(basket_count),
        max_length=options.get_max_length(),
        found=len(frequent_sets.counts) - 1,  # without the empty set
    )
    if itemsets:
        result.itemsets = _rank_itemsets(item_ids, frequent_sets, n)
    else:
        result.found, result.rules = _rank_rules(item_ids, frequent_sets, options.min_confidence, n)
    return result


def encode_baskets(baskets: Iterable[Collection[object]]) -> EncodedBaskets:
    """Convert baskets to a sparse matrix. An item that is repeated in a basket counts once.

    Raises:
        BadInput: A basket is not a collection of valid item ids.
    """
    try:
        baskets = list(baskets)
        if any(issubclass(basket_type, str) for basket_type in set(map(type, baskets))):
            raise TypeError  # a string is a collection, but of characters
        basket_sizes = np.fromiter(map(len, baskets), np.int64, len(baskets))
        entries = parse_ids(list(chain.from_iterable(baskets)), "item")
    except TypeError:
        raise BadInput("baskets must be a file, or a list of lists of items") from None
    except InvalidRowError as error:
        raise BadInput(error.reason) from None
    vocabulary = IdVocabulary()
    codes = vocabulary.intern_ids(entries)
    sorted_codes = vocabulary.get_sorted_codes()
    item_ids = vocabulary.get_ids(sorted_codes)
    columns = np.argsort(sorted_codes)[codes]
    rows = Rows(sparse.compute_row_starts(basket_sizes), codes, codes, len(item_ids))
    # Sorting (row, column) keys orders each basket's columns and makes duplicates adjacent.
    keys = np.sort(sparse.get_row_indexes(rows).astype(np.int64) << 32 | columns)
    rows = rows._replace(columns=keys.astype(np.int32))
    is_first_occurrence = np.diff(keys, prepend=-1) != 0
    return EncodedBaskets(item_ids, sparse.filter_entries(rows, is_first_occurrence))


def _count_baskets(frequent_sets: ItemsetTree) -> int:
    """Return the count of set 0, the empty set, which every basket contains."""
    return int(frequent_sets.counts[0])


def _rank_itemsets(
    item_ids: Sequence[str], frequent_sets: ItemsetTree, limit: int | None
) -> list[FrequentSet]:
    """Order the non-empty sets by descending count, then length, then item ids."""
    members = frequent_sets.get_items(np.arange(1, len(frequent_sets.counts)))
    counts = frequent_sets.counts[1:]
    order = _select_top_indices(counts, tie_breakers=list(members.T), limit=limit)
    supports = counts[order] / _count_baskets(frequent_sets)
    itemsets = _decode_itemsets(item_ids, members[order])
    return list(map(FrequentSet, itemsets, counts[order].tolist(), supports.tolist()))


def _rank_rules(
    item_ids: Sequence[str], frequent_sets: ItemsetTree, min_confidence: float, limit: int | None
) -> _RankedRules:
    """Order the rules by descending confidence, then descending count, length and item ids."""
    rules = derive_association_rules(frequent_sets, min_confidence)
    members = frequent_sets.get_items(rules.antecedent)
    tie_breakers = [-rules.counts, *members.T, rules.consequent]
    order = _select_top_indices(rules.confidence, tie_breakers=tie_breakers, limit=limit)
    antecedents = _decode_itemsets(item_ids, members[order])
    consequents = map(item_ids.__getitem__, rules.consequent[order].tolist())
    counts = rules.counts[order].tolist()
    supports = (rules.counts[order] / _count_baskets(frequent_sets)).tolist()
    confidences = rules.confidence[order].tolist()
    lifts = rules.lift[order].tolist()
    # There can be millions of rules, so `map` constructs them without a Python-level loop.
    ranked_rules = list(map(Rule, antecedents, consequents, counts, supports, confidences, lifts))
    return _RankedRules(total_count=len(rules.counts), rules=ranked_rules)


def _select_top_indices(
    scores: NumericArray, *, tie_breakers: list[NumericArray], limit: int | None
) -> NumericArray:
    """Return the indices of the highest `scores`, with ties in ascending `tie_breakers` order."""
    threshold = np.partition(scores, -limit)[-limit] if limit and limit < len(scores) else 0
    candidates = np.flatnonzero(scores >= threshold)
    sort_keys = [key[candidates] for key in (-scores, *tie_breakers)]
    order = np.lexsort(sort_keys[::-1])  # lexsort takes the primary key last
    return candidates[order[:limit]]


def _decode_itemsets(item_ids: Sequence[str], members: Int32Array) -> list[tuple[str, ...]]:
    """Convert rows of item indices, padded on the left with -1, to tuples of ids.

    Sets of equal length are converted together, so that `zip` builds the tuples in C.
    """
    lengths = (members >= 0).sum(axis=1)
    id_array = np.array(item_ids, object)
    itemsets = np.empty(len(members), object)
    for length in range(1, members.shape[1] + 1):
        rows = np.flatnonzero(lengths == length)
        columns = id_array[members[rows, -length:].T].tolist()
        itemsets[rows] = np.fromiter(zip(*columns, strict=True), object, len(rows))
    return list(itemsets.tolist())
