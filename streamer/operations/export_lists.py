"""The lists of `export similar`, and of `export top5` with a model, a length or filters."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from sharding.domain.arrays import Int32Array
from sharding.domain.constants import from_thousandths
from sharding.engine.state import Engine
from sharding.kernels import sparse
from sharding.kernels.sparse import Rows
from streamer import files
from streamer.errors import BadInput
from streamer.formatting import format_timestamp, format_value
from streamer.models import batch_inference, cache, live
from streamer.models.cache import BoundModel
from streamer.models.protocol import Options
from streamer.operations.export_tables import Table, build_rank_columns
from streamer.stores.base import Store
from streamer.types import ProgressCallback
from streamer.validation.options import MAX_ITEMS, validate_integer
from streamer.validation.queries import PageOptions
from streamer.validation.scalars import parse_id

logger = logging.getLogger("streamer")

IdRows = list[tuple[str, ...]]


class ExportOptions(NamedTuple):
    """Options of a list export. `users`, `items` and `deny` are each a file, a table or a list."""

    model: str | None = None  # None ranks by the users' neighbours
    n: int | None = None
    users: Any = None
    items: Any = None
    deny: Any = None
    titles: bool = False
    page: PageOptions = {}  # noqa: RUF012  # never modified

    def get_specified_names(self) -> list[str]:
        """Return the parameter names of the options that differ from their defaults."""
        values = {**self._asdict(), "titles": self.titles or None, "page": None, **self.page}
        return [name for name, value in values.items() if value is not None]


class RankedLists(NamedTuple):
    """A ranked list of items for each of several owners, which are users or items."""

    is_item_similarity: bool  # whether the owners are items
    owner_ids: Sequence[str]  # by row
    item_ids: Sequence[str]  # by item code
    rows: Rows  # item codes and scores, best first

    def build_table(self) -> Table:
        """Build the columns `user,rank,item,score`, or `item,rank,similar,similarity`."""
        owners = np.arange(self.rows.height, dtype=np.int32)
        list_lengths = np.diff(self.rows.starts)
        items = files.DictionaryText(self.item_ids, self.rows.columns)
        if self.is_item_similarity:
            columns = build_rank_columns(self.owner_ids, owners, list_lengths, owner_column="item")
            return {**columns, "similar": items, "similarity": self.rows.values}
        columns = build_rank_columns(self.owner_ids, owners, list_lengths)
        return {**columns, "item": items, "score": self.rows.values}


def build_top_lists(
    engine: Engine, store: Store, at: int | None, options: ExportOptions, progress: ProgressCallback
) -> RankedLists:
    """Rank items for every user, or for the users that `options` selects.

    Args:
        engine: An engine that is assigned every shard.
        store: The store that contains the trained models.
        at: Count only the events before this time, in milliseconds. None counts all events.
        options: The model and the filters. The default length is the deployment's list size.
        progress: Receives progress updates.

    Returns:
        The lists, in user id order.

    Raises:
        BadInput: An option is invalid, or a filter cannot be read.
    """
    list_length = _validate_list_length(options, default=engine.settings.list_size)
    requested_users = read_id_rows(options.users, ("user",))
    allowed_items = read_id_rows(options.items, ("item",))
    denied_pairs = read_id_rows(options.deny, ("user", "item"))
    model: BoundModel | live.LiveModel | None = None
    if options.model is not None:
        model = _load_model_as_of(engine, store, options.model, at, progress)
    progress("Building lists", 0)
    users = select_users(engine, requested_users)
    if model is None:
        engine.materialize_lists(users)
    denied = _encode_denied_pairs(engine, users, denied_pairs)
    allowed = _encode_allowed_items(engine, allowed_items)
    filters = batch_inference.RankingFilters(list_length, allowed=allowed, denied=denied)
    rows = batch_inference.rank_items_for_users(
        engine, model, users, at, filters, partial(progress, "Building lists")
    )
    return RankedLists(
        is_item_similarity=False,
        owner_ids=engine.users.get_ids(users),
        item_ids=engine.items.ids,
        rows=rows,
    )


def build_similar_lists(engine: Engine, store: Store, options: ExportOptions) -> RankedLists:
    """Rank the nearest items of every item that a trained model knows.

    Args:
        engine: An engine with the current catalogue.
        store: The store that contains the trained models.
        options: The model (`item` by default), the length (all by default) and the allowed items.

    Raises:
        BadInput: An option is invalid or applies only to users' lists.
    """
    list_length = _validate_list_length(options, default=MAX_ITEMS)
    model = cache.load_stored_model(engine, store, options.model or "item")
    allowed = _encode_allowed_items(engine, read_id_rows(options.items, ("item",)))
    filters = batch_inference.RankingFilters(list_length, allowed=allowed)
    rows = batch_inference.rank_similar_items(engine, model, filters)
    return RankedLists(
        is_item_similarity=True,
        owner_ids=engine.items.get_ids(model.item_codes),
        item_ids=engine.items.ids,
        rows=rows,
    )


def _validate_list_length(options: ExportOptions, *, default: int) -> int:
    return validate_integer(default if options.n is None else options.n, "n", 1, MAX_ITEMS)


def _load_model_as_of(
    engine: Engine, store: Store, name: str, at: int | None, progress: ProgressCallback
) -> BoundModel | live.LiveModel:
    """Look up a model. If it was trained on ratings from `at` on, train a temporary one instead."""
    if live_model := live.find_live_model(store, name):
        return live_model
    if name == "popular" and name not in store.read_model_revisions():
        options = Options(min_rating=from_thousandths(engine.min_rating))  # as in the fallback list
        return cache.build_transient_model(engine, name, options, at)
    model = cache.load_stored_model(engine, store, name)
    if at is None or at > model.last_event_ms:
        logger.info("The model %s was built at %s.", name, model.built_at)
        return model
    progress(f"Training for {format_timestamp(at)}", 0)
    return cache.build_transient_model(engine, model.kind, model.options, at)


def read_id_rows(source: Any, fields: tuple[str, ...]) -> IdRows | None:
    """Read a tuple of ids for each row of a file, a table or a list. None stays None."""
    if source is None:
        return None
    if isinstance(source, Iterable) and not _is_file_or_table(source):
        source = list(source)
    has_records = isinstance(source, list) and any(isinstance(row, Mapping) for row in source)
    if has_records or _is_file_or_table(source):
        return files.read_id_rows(source, fields)
    try:
        return [_parse_id_row(row, fields) for row in source]
    except (TypeError, ValueError) as error:
        raise BadInput(f"expected a file, or a list of {'-'.join(fields)} ids: {error}") from None


def _parse_id_row(row: Any, fields: tuple[str, ...]) -> tuple[str, ...]:
    values = [row] if isinstance(row, str) or len(fields) == 1 else row
    return tuple(parse_id(value, field) for value, field in zip(values, fields, strict=True))


def _is_file_or_table(source: Any) -> bool:
    if isinstance(source, Mapping):  # either a dict of columns, or a dict whose keys are ids
        return any(
            isinstance(value, Iterable) and not isinstance(value, str) for value in source.values()
        )
    return isinstance(source, str | os.PathLike) or hasattr(source, "columns")


def select_users(engine: Engine, requested_users: IdRows | None) -> Int32Array:
    """Return the codes of the requested users that exist, or of all users, in id order."""
    engine.load_all_histories()
    users = engine.get_owned_users()
    if requested_users is None:
        return users
    requested_codes = engine.users.find_codes([user for (user,) in requested_users])
    users = users[np.isin(users, requested_codes)]
    if unknown_count := len(set(requested_users)) - len(users):
        logger.warning("%d of the requested users are unknown, and have no list", unknown_count)
    return users


def _encode_allowed_items(engine: Engine, allowed_items: IdRows | None) -> Int32Array | None:
    if allowed_items is None:
        return None
    codes = _find_item_codes(engine, [item for (item,) in allowed_items], "allowed")
    return codes[codes >= 0]


def _encode_denied_pairs(engine: Engine, users: Int32Array, pairs: IdRows | None) -> Rows | None:
    """Build a row of denied item codes for each of `users`, ignoring unknown ids."""
    if pairs is None:
        return None
    # The extra last element maps the code of an unknown user, -1, to row -1.
    row_by_user = np.full(len(engine.users) + 1, -1)
    row_by_user[users] = np.arange(len(users))
    rows = row_by_user[engine.users.find_codes([user for user, _ in pairs])]
    items = _find_item_codes(engine, [item for _, item in pairs], "denied")
    is_known = (rows >= 0) & (items >= 0)
    return sparse.build_from_pairs(rows[is_known], items[is_known], len(users), len(engine.items))


def _find_item_codes(engine: Engine, item_ids: list[str], filter_name: str) -> Int32Array:
    """Return the items' codes, with -1 for an unknown item. Logs a warning if most are unknown."""
    codes = engine.items.find_codes(item_ids)
    unknown_indices = np.flatnonzero(codes < 0)
    if len(unknown_indices) * 2 > len(item_ids):
        logger.warning(
            "%d of the %s items are unknown, such as %s",
            len(unknown_indices),
            filter_name,
            format_value(item_ids[unknown_indices[0]]),
        )
    return codes
