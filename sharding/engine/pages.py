"""The filters of a query, and the selection of its page from scored items."""

from functools import reduce

import numpy as np

from sharding.domain.arrays import BoolArray, Int32Array, Int64Array, NumericArray
from sharding.domain.constants import SCALE, from_thousandths
from sharding.domain.query import Entry, Query
from sharding.engine.state import Engine
from sharding.kernels import scoring

_MAX_SCALAR_CONVERSIONS = 50  # above this many scores, converting them with numpy is faster


def build_item_mask(engine: Engine, query: Query) -> BoolArray:
    """Return, by item code, whether an item passes the query's filters.

    The mask has one further element, which absorbs the code -1 of unknown ids.
    """

    def mark_items(item_groups: list[Int32Array]) -> BoolArray:
        is_marked = np.zeros(len(engine.items) + 1, np.bool_)
        for items in item_groups:
            is_marked[items] = True
        return is_marked

    members = [engine.get_category_items(name) for name in query.categories]
    if query.requires_all_categories:
        requirements = [[items] for items in members]
    else:
        requirements = [members] if members else []
    if query.candidates is not None:
        requirements.append([engine.items.find_codes(query.candidates)])
    mask = reduce(
        np.logical_and, map(mark_items, requirements), np.ones(len(engine.items) + 1, bool)
    )
    for name in query.excluded_categories:
        mask[engine.get_category_items(name)] = False
    if query.exclude:
        mask[engine.items.find_codes(query.exclude)] = False
    return mask


def select_page(
    engine: Engine, query: Query, items: Int32Array, scores: NumericArray
) -> Int64Array:
    """Filter and rank scored items, then select the query's page.

    Args:
        engine: Gives the item ids and categories.
        query: Gives the filters, `offset` and `n`.
        items: Item codes.
        scores: The score of each item. Only positive scores are ranked.

    Returns:
        Indexes into `items`, best first, with ties in id order.
    """
    if query.has_filters:
        scores = scores * build_item_mask(engine, query).take(items)
    page_end = min(query.offset + query.n, len(items))
    return scoring.select_top_k(engine.items.table, items, scores, page_end)[query.offset :]


def build_entries(engine: Engine, items: Int32Array, thousandths: Int64Array) -> list[Entry]:
    """Return an `Entry`, with id and title, for each item code and its score in thousandths."""
    item_ids = engine.items.get_ids(items)
    if len(items) > _MAX_SCALAR_CONVERSIONS and not (thousandths % SCALE).any():
        scores = (thousandths // SCALE).tolist()
    else:
        scores = map(from_thousandths, thousandths.tolist())
    titles = map(engine.catalogue.titles.get, item_ids)
    return list(map(Entry, item_ids, scores, titles))
