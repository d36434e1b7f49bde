"""Exports whose rows are those of single queries: with page options, or with titles."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from msgspec.structs import replace

from sharding.domain.query import Entry, Query
from sharding.engine.state import Engine
from streamer.models import cache, dispatch, inference
from streamer.operations.export_lists import ExportOptions, read_id_rows, select_users
from streamer.operations.export_tables import Table
from streamer.stores.base import Store
from streamer.types import ProgressCallback
from streamer.validation.options import MAX_ITEMS
from streamer.validation.queries import build_query

OwnerLists = Iterator[tuple[str, list[Entry]]]  # a user's or an item's id, and its list


def build_top_pages_table(
    engine: Engine, store: Store, at: int | None, options: ExportOptions, progress: ProgressCallback
) -> Table:
    """Build the columns `user`, `rank`, `item` and `score`, and the optional ones.

    The arguments and errors are those of `export_lists.build_top_lists`.
    """
    template = replace(_build_template(options, engine.settings.list_size), at=at)
    denied_items: dict[str, list[str]] = {}
    for user, item in read_id_rows(options.deny, ("user", "item")) or ():
        denied_items.setdefault(user, []).append(item)
    user_ids = engine.users.get_ids(select_users(engine, read_id_rows(options.users, ("user",))))
    expected_source = template.model or "neighbours"

    def iter_lists() -> OwnerLists:
        for index, user in enumerate(user_ids):
            progress("Building lists", index / len(user_ids))
            exclude = (*template.exclude, *denied_items.get(user, ()))
            query = replace(template, user=user, exclude=exclude)
            answer = dispatch.execute_query(engine, store, query)
            if query.fill or answer.source == expected_source:  # no fallback unless requested
                yield user, answer.items

    return _build_table(iter_lists(), ("user", "rank", "item", "score"), template, options)


def build_similar_pages_table(engine: Engine, store: Store, options: ExportOptions) -> Table:
    """Build the columns `item`, `rank`, `similar` and `similarity`, and the optional ones."""
    template = _build_template(options, default_length=5 if options.page.get("fill") else MAX_ITEMS)
    dispatch.check_has_categories(engine, template)
    model = cache.load_stored_model(engine, store, template.model or "item")
    query_items = partial(inference.query_similar_items, engine, store)
    lists = (
        (item, query_items(replace(template, user=item)).items)
        for item in engine.items.get_ids(model.item_codes)
    )
    return _build_table(lists, ("item", "rank", "similar", "similarity"), template, options)


def _build_template(options: ExportOptions, default_length: int) -> Query:
    length = default_length if options.n is None else options.n
    template = build_query("-", n=length, model=options.model, **options.page)
    allowed_rows = read_id_rows(options.items, ("item",))
    if allowed_rows is None:
        return template
    allowed_ids = dict.fromkeys(item for (item,) in allowed_rows)
    candidates = allowed_ids if template.candidates is None else template.candidates
    return replace(template, candidates=tuple(filter(allowed_ids.__contains__, candidates)))


def _build_table(
    lists: OwnerLists, column_names: Sequence[str], template: Query, options: ExportOptions
) -> Table:
    rows = [
        (owner, rank, entry)
        for owner, entries in lists
        for rank, entry in enumerate(entries, template.offset + 1)
    ]
    entries = [entry for _, _, entry in rows]
    columns = [
        [owner for owner, _, _ in rows],
        np.array([rank for _, rank, _ in rows], np.int64),
        [entry.item for entry in entries],
        np.array([entry.score for entry in entries], float),
    ]
    table = dict(zip(column_names, columns, strict=True))
    if template.fill:
        table["source"] = [entry.source for entry in entries]
    if options.titles:
        table["title"] = [entry.title or "" for entry in entries]
    return table
