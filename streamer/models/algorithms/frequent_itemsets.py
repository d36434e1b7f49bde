"""Frequent itemset mining, and the derivation of association rules.

The result equals Apriori's, but the search is depth first. Each item in turn, from the least
frequent, is the root of a search over the baskets that contain it. One pass over those baskets
counts the root's pairs. Longer itemsets are counted by intersecting bitsets over the same baskets.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import types

from sharding.domain.arrays import Int32Array, Int64Array, NumericArray
from sharding.kernels.jit import as_index, grow_array, kernel, llvm_intrinsic
from sharding.kernels.sparse import Rows, transpose_rows
from streamer.errors import BadUsage

MAX_ITEMSETS = 2_000_000
ROOTS_PER_PROGRESS_REPORT = 64

# Columns of the tree under construction, in the order of the fields of `ItemsetTree`.
PARENT, ITEM, COUNT, LENGTH = range(4)
# Columns of a table of extensions: an item that extends an itemset, and the resulting count.
EXTENSION_ITEM, EXTENSION_COUNT = range(2)
# Columns of a search frame: an itemset's index in the tree, and its unvisited extensions.
NODE, NEXT_EXTENSION, END_EXTENSION = range(3)


class ItemsetTree(NamedTuple):
    """Itemsets as a prefix tree, with one entry per itemset in each array.

    An itemset is its parent plus one item. Itemset 0 is empty, so it is in every basket.
    """

    parent: Int32Array  # an itemset index
    item: Int32Array  # -1 for the empty itemset
    counts: Int32Array  # the number of baskets that contain the itemset
    length: Int32Array  # the number of items

    def get_items(self, indexes: NumericArray) -> Int32Array:
        """Return a row of ascending items for each itemset in `indexes`, left-padded with -1."""
        items = np.empty((len(indexes), self.length[indexes].max(initial=0)), np.int32)
        for column in items.T:
            column[:] = self.item[indexes]
            indexes = self.parent[indexes]
        items.sort(axis=1)
        return items


class AssociationRules(NamedTuple):
    """Rules of the form antecedent => consequent, with one entry per rule in each array."""

    antecedent: Int64Array  # an itemset index
    consequent: Int32Array  # an item
    counts: Int32Array  # the number of baskets that contain both sides
    confidence: NumericArray
    lift: NumericArray


class _RuleSides(NamedTuple):
    """Itemsets, each split into one item and the itemset of the remaining items."""

    antecedents: Int64Array
    consequents: Int32Array


def find_frequent_itemsets(
    baskets: Rows,
    min_count: int,
    max_length: int | None = None,
    progress: Callable[[float], object] = lambda fraction: None,
) -> ItemsetTree:
    """Find every itemset that is contained in at least `min_count` baskets.

    Args:
        baskets: A row for each basket and a column for each item. Values are ignored.
        min_count: The minimum support, as a number of baskets.
        max_length: The maximum number of items in an itemset, or None for no limit.
        progress: Called with the completed fraction.

    Returns:
        The frequent itemsets, preceded by the empty one.

    Raises:
        BadUsage: There are more than `MAX_ITEMSETS` frequent itemsets.
    """
    baskets_by_item = baskets.transposed()
    item_counts = np.diff(baskets_by_item.starts)
    infrequent_count = np.count_nonzero(item_counts < min_count)
    items = np.argsort(item_counts, kind="stable")[infrequent_count:]

    # The search identifies an item by its rank: its index in `items`. Baskets are sorted by rank.
    starts, columns, values = transpose_rows(baskets_by_item, items)
    ranks = np.zeros(baskets.width, np.int32)
    ranks[items] = np.arange(len(items))
    ranked_baskets = Rows(starts, ranks[columns], values, len(items))

    # The subsets of any longer itemset would exceed MAX_ITEMSETS by themselves.
    max_depth = min(max_length or MAX_ITEMSETS, MAX_ITEMSETS.bit_length())
    tree = np.empty((MAX_ITEMSETS + 1, len(ItemsetTree._fields)), np.int32)
    tree[0, PARENT] = 0
    tree[0, ITEM] = len(items)  # the rank that is mapped to item -1 below
    tree[0, COUNT] = baskets.height
    tree[0, LENGTH] = 0
    tree_size = 1
    scratch = np.zeros(len(items), np.int32)
    touched_items = np.zeros(len(items), np.int32)
    for rank, item in enumerate(items.tolist()):
        entries = slice(baskets_by_item.starts[item], baskets_by_item.starts[item + 1])
        tree_size = _add_itemsets(
            baskets=ranked_baskets,
            root=rank,
            root_baskets=baskets_by_item.columns[entries],
            min_count=min_count,
            max_length=max_depth,
            scratch=scratch,
            touched_items=touched_items,
            tree=tree,
            tree_size=tree_size,
        )
        if tree_size < 0:
            raise BadUsage(
                f"more than {MAX_ITEMSETS:,} itemsets (the limit) occur in at least {min_count:,} "
                f"of the {baskets.height:,} baskets. Increase --min-support (min_support=) or "
                "--min-count (min_count=), or decrease --max-length (max_length=)."
            )
        if rank % ROOTS_PER_PROGRESS_REPORT == 0:
            progress(rank / len(items))

    itemsets = ItemsetTree(*tree[:tree_size].T.copy())
    items_by_rank = np.append(items, -1).astype(np.int32)
    return itemsets._replace(item=items_by_rank[itemsets.item])


def derive_association_rules(itemsets: ItemsetTree, min_confidence: float) -> AssociationRules:
    """Derive the rules that have a single item as their consequent.

    Args:
        itemsets: The result of `find_frequent_itemsets`. Each item of each itemset of two or more
            items gives one candidate rule, whose antecedent is the remaining items.
        min_confidence: Rules with a lower confidence are omitted.

    Returns:
        The rules, ordered by the length of their antecedents.
    """
    keys = _encode_tree_edges(itemsets.parent, itemsets.item)
    key_order = np.argsort(keys)
    sorted_keys = keys[key_order]

    def find_children(parents: NumericArray, items: Int32Array) -> Int64Array:
        return key_order[np.searchsorted(sorted_keys, _encode_tree_edges(parents, items))]

    def split_last_item(indexes: NumericArray) -> _RuleSides:
        return _RuleSides(itemsets.parent[indexes].astype(np.int64), itemsets.item[indexes])

    # A level is the itemsets of one length. `splits` has an element for each item position.
    singletons = np.flatnonzero(itemsets.length == 1)
    level = singletons
    index_in_level = np.zeros(len(keys), np.int64)
    splits = [split_last_item(level)]
    antecedent_chunks = [np.empty(0, np.int64)]
    consequent_chunks = [np.empty(0, np.int32)]
    count_chunks = [np.empty(0, np.int32)]
    for length in range(2, itemsets.length.max() + 1):
        index_in_level[level] = np.arange(len(level))
        level = np.flatnonzero(itemsets.length == length)
        parent_indexes = index_in_level[itemsets.parent[level]]
        last_items = itemsets.item[level]
        level_counts = itemsets.counts[level]
        # Each split of the parent is inherited, with the last item added to its antecedent.
        splits = [
            _RuleSides(
                antecedents=find_children(split.antecedents[parent_indexes], last_items),
                consequents=split.consequents[parent_indexes],
            )
            for split in splits
        ]
        splits.append(split_last_item(level))
        for split in splits:
            is_confident = level_counts / itemsets.counts[split.antecedents] >= min_confidence
            antecedent_chunks.append(split.antecedents[is_confident])
            consequent_chunks.append(split.consequents[is_confident])
            count_chunks.append(level_counts[is_confident])

    antecedents = np.concatenate(antecedent_chunks)
    consequents = np.concatenate(consequent_chunks)
    counts = np.concatenate(count_chunks)
    antecedent_counts = itemsets.counts[antecedents]
    basket_count = float(itemsets.counts[0])
    item_counts = np.zeros(itemsets.item.max() + 1)
    item_counts[itemsets.item[singletons]] = itemsets.counts[singletons]
    return AssociationRules(
        antecedent=antecedents,
        consequent=consequents,
        counts=counts,
        confidence=counts / antecedent_counts,
        lift=counts * basket_count / (antecedent_counts * item_counts[consequents]),
    )


def _encode_tree_edges(parents: NumericArray, items: Int32Array) -> Int64Array:
    """Return a unique key for each (parent, item) pair. An item may be -1."""
    return (parents.astype(np.int64) << 32) | (items + 1)


@llvm_intrinsic
def _count_set_bits(typing_context: Any, word: Any) -> Any:
    """The population count of an int64, for use in kernels."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ctpop(arguments[0])

    return types.int64(word), generate_code


@kernel
def _add_itemsets(
    baskets: Rows,
    root: int,
    root_baskets: Int32Array,
    min_count: int,
    max_length: int,
    scratch: Int32Array,
    touched_items: Int32Array,
    tree: Int32Array,
    tree_size: int,
) -> int:
    """Append to `tree` the frequent itemsets whose least frequent item is `root`.

    Args:
        baskets: (baskets, items), each row sorted by item rank.
        root: An item rank.
        root_baskets: (root's count,) indexes of the baskets that contain `root`.
        min_count: The minimum support, in baskets.
        max_length: The maximum number of items in an itemset.
        scratch: (items,) all zero before and after the call.
        touched_items: (items,) workspace with arbitrary contents.
        tree: (capacity, 4) with the columns PARENT, ITEM, COUNT and LENGTH.
        tree_size: The number of rows of `tree` in use.

    Returns:
        The new `tree_size`, or -1 if the capacity is exceeded.
    """
    # `extensions` is a stack with a contiguous range for each itemset on the search path. The
    # same row of `bitsets` marks the baskets that contain the extended itemset.
    pair_baskets = root_baskets if max_length > 1 else root_baskets[:0]
    extensions = _count_pairs(baskets, root, pair_baskets, min_count, scratch, touched_items)
    word_count = (len(root_baskets) + 63) // 64 if max_length > 2 else 0
    bitsets = _build_bitsets(baskets, root, root_baskets, extensions, word_count, scratch)
    frames = np.empty((max_length + 1, 3), np.int64)  # indexed by itemset length

    # The itemset to append next. Its extensions are `extensions[start:end]`.
    parent = 0
    item = root
    count = len(root_baskets)
    length = 1
    start = 0
    end = len(extensions)
    while True:
        if tree_size == len(tree):
            return -1
        tree[tree_size, PARENT] = parent
        tree[tree_size, ITEM] = item
        tree[tree_size, COUNT] = count
        tree[tree_size, LENGTH] = length
        frames[length, NODE] = tree_size
        frames[length, NEXT_EXTENSION] = start
        frames[length, END_EXTENSION] = end
        tree_size += 1

        # Backtrack to the longest itemset on the path that has an unvisited extension.
        while frames[length, NEXT_EXTENSION] == frames[length, END_EXTENSION]:
            length -= 1
            if not length:
                return tree_size
        parent = frames[length, NODE]
        current = frames[length, NEXT_EXTENSION]
        start = frames[length, END_EXTENSION]
        end = start
        frames[length, NEXT_EXTENSION] += 1
        item = extensions[current, EXTENSION_ITEM]
        count = extensions[current, EXTENSION_COUNT]
        length += 1

        # Its own extensions are the later siblings that share enough baskets with it.
        if length < max_length:
            capacity = 2 * start - current
            if capacity > len(extensions):
                extensions = grow_array(extensions, capacity)
                bitsets = grow_array(bitsets, capacity)
            for sibling in range(current + 1, start):
                shared_count = 0
                for word in range(word_count):
                    intersection = bitsets[current, word] & bitsets[sibling, word]
                    bitsets[end, word] = intersection
                    shared_count += _count_set_bits(intersection)
                extensions[end, EXTENSION_ITEM] = extensions[sibling, EXTENSION_ITEM]
                extensions[end, EXTENSION_COUNT] = shared_count
                end += shared_count >= min_count


@kernel
def _count_pairs(
    baskets: Rows,
    root: int,
    root_baskets: Int32Array,
    min_count: int,
    counts: Int32Array,
    touched_items: Int32Array,
) -> Int32Array:
    """Find the items of higher rank that share at least `min_count` baskets with `root`.

    `counts` is the `scratch` of `_add_itemsets`, which also describes the other parameters.

    Returns:
        (pairs, 2) with the columns EXTENSION_ITEM and EXTENSION_COUNT, sorted by item.
    """
    touched_count = 0
    for basket in root_baskets:
        entry = baskets.starts[basket + 1] - 1
        while baskets.columns[as_index(entry)] != root:
            item = np.uint32(baskets.columns[as_index(entry)])
            touched_items[as_index(touched_count)] = item
            touched_count += counts[item] == 0
            counts[item] += 1
            entry -= 1

    items = touched_items[:touched_count]
    pairs = np.empty((touched_count, 2), np.int32)
    pair_count = 0
    for item in items[np.argsort(items.astype(np.int64), kind="mergesort")]:
        pairs[pair_count, EXTENSION_ITEM] = item
        pairs[pair_count, EXTENSION_COUNT] = counts[item]
        pair_count += counts[item] >= min_count
        counts[item] = 0
    return pairs[:pair_count]


@kernel
def _build_bitsets(
    baskets: Rows,
    root: int,
    root_baskets: Int32Array,
    pairs: Int32Array,
    word_count: int,
    row_by_item: Int32Array,
) -> Int64Array:
    """Mark the baskets that contain each of `pairs`, the result of `_count_pairs`.

    `row_by_item` is the `scratch` of `_add_itemsets`, which also describes the other parameters.

    Returns:
        (pairs, word_count) 64-bit words. Bit `i` of a row stands for `root_baskets[i]`.
    """
    # Row 0 absorbs the writes for items that are in no pair, which avoids a branch.
    bitsets = np.zeros((len(pairs) + 1, word_count), np.int64)
    if word_count and len(pairs) > 1:
        for index in range(len(pairs)):
            row_by_item[pairs[index, EXTENSION_ITEM]] = index + 1
        for bit, basket in enumerate(root_baskets):
            entry = baskets.starts[basket + 1] - 1
            while baskets.columns[entry] != root:
                bitsets[row_by_item[baskets.columns[entry]], bit >> 6] |= 1 << (bit & 63)
                entry -= 1
        for index in range(len(pairs)):
            row_by_item[pairs[index, EXTENSION_ITEM]] = 0
    return bitsets[1:]
