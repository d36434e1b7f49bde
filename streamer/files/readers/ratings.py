"""Reading ratings and other events from any source."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np

from sharding.domain.arrays import BoolArray
from sharding.domain.constants import MIN_RATING_VALUE, SCALE, UNDATED
from sharding.domain.events import Events
from sharding.domain.input_mapping import InputMapping
from streamer.files.formats.base import deduplicate_ids
from streamer.files.formats.dataframes import DataFrameTable
from streamer.files.readers.bad_rows import BadRowSink, check_bad_rows_path, get_skip_hint
from streamer.files.readers.items import parse_item_rows
from streamer.files.readers.mapped_tables import MappedSource, RowWeights
from streamer.files.readers.plausibility import check_column_mapping
from streamer.files.readers.ratings_result import RatingsReadResult
from streamer.files.readers.table_reader import TableReader
from streamer.files.staging import is_path
from streamer.formatting import (
    format_value,
)
from streamer.validation.column_mapping import (
    NO_COLUMN,
    RATINGS_SCHEMA,
    format_columns_option,
    map_columns,
)
from streamer.validation.columns import InvalidRowError, parse_events, parse_ratings
from streamer.validation.debezium import has_deleted_field
from streamer.validation.epoch_days import MAX_EPOCH_DAY
from streamer.validation.field_paths import is_plain_name
from streamer.validation.mapping_options import build_mapping, override_columns
from streamer.validation.records import RecordParser
from streamer.validation.scalars import NULL_MARKERS

log = logging.getLogger("streamer")
MAX_UNENCODED_ROWS = 100_000  # up to this size, a data frame is faster without dictionary encoding
_RATE_OPS = (None, "rate")


def read_ratings(
    source: Any,
    *,
    columns: str | Mapping[str, str] | None = None,
    encoding: str | None = None,
    bad_rows: BadRowSink | None = None,
    mapping: InputMapping | None = None,
    stored_mapping: InputMapping | None = None,
    counts_types: bool = False,
) -> RatingsReadResult:
    """Reads and validates a table of events. Logs a warning if every rating is 0.

    Args:
        source: A path, "-", a data frame, a dict of columns or a list of records.
        columns: Column overrides and format options, such as "user=buyer,dates=dmy".
        encoding: The encoding of a text file, or None to detect it.
        bad_rows: A CSV file or a function that receives the bad rows, which are then skipped.
        mapping: The mapping to apply, instead of `columns`.
        stored_mapping: A deployment's mapping, for the roles that `columns` does not set. The
            source need not have its columns.
        counts_types: Whether to count event types even if the mapping has no weights.

    Returns:
        The events and item records, with the column mapping that was used.

    Raises:
        BadInput: The source is unreadable or ambiguous, or has a bad row and `bad_rows` is None.
        BadUsage: `columns` or `encoding` is invalid, or `bad_rows` is the source.
    """
    if stored_mapping is not None:
        mapping = override_columns(stored_mapping, columns)
    mapping = mapping or build_mapping(columns)
    mapped_source = MappedSource(mapping, stored_mapping=stored_mapping, counts_types=counts_types)
    is_flat = not (mapping.weights or mapping.preset or counts_types) and all(
        map(is_plain_name, mapping.columns.values())
    )
    result = None
    if is_flat and not is_path(source) and not isinstance(source, list | tuple):
        with suppress(InvalidRowError):  # the value may be valid after normalization
            result = _try_read_unencoded(DataFrameTable(source), mapped_source)
    if result is None:
        result = _read_table(source, mapped_source, encoding, bad_rows)
    if result.ignored_count and not result.events.size and stored_mapping is None:
        log.warning(
            "Every record was ignored. The event types are %s, and --weights (weights=) must "
            "list those to read.",
            format_value(", ".join(result.type_counts)),
        )
    values = result.events.value
    if len(values) > 1 and values.max() == 0 and not values[values >= MIN_RATING_VALUE].any():
        log.warning(
            "Every rating is 0, so these ratings add nothing to any list. "
            "To rate every row 1, pass %s.",
            format_columns_option("rating=none"),
        )
    return result


def _read_table(
    source: Any, mapped_source: MappedSource, encoding: str | None, bad_rows: BadRowSink | None
) -> RatingsReadResult:
    check_bad_rows_path(source, bad_rows)
    with mapped_source.open_reader(source, encoding) as reader:
        has_ops = "op" in reader.columns
        rating_mask = reader.get_op_mask(*_RATE_OPS) if has_ops else None
        weights = None
        overrides = reader.overrides
        if "event" in reader.columns and not mapped_source.maps_records:
            weights = mapped_source.read_weights(reader, rating_mask)
            if mapped_source.has_weights:
                overrides = {"rating": NO_COLUMN, **overrides}
        if rating_mask is None or rating_mask.any():
            check_column_mapping(reader.table, reader.column_indexes, overrides)
        events = _parse_event_columns(reader, rating_mask, weights)
        items = []
        if has_ops:
            items = parse_item_rows(reader, reader.get_op_mask("item"))
            events = _apply_other_ops(reader, events)
        skipped_count = reader.report_bad_rows(bad_rows, hint=get_skip_hint(source))

    rows: slice | BoolArray = slice(None)
    if items or weights or reader.row_errors:
        rows = reader.get_valid_mask()
        if items:
            rows &= ~reader.get_op_mask("item")
        if weights:
            rows &= ~weights.is_ignored
    notes = list(reader.table.notes)
    if skipped_count:
        notes.insert(0, f"the bad rows are in {bad_rows}")
    return RatingsReadResult(
        events=_select_events(events, rows, drop_unused_ids=has_ops or not isinstance(rows, slice)),
        items=items,
        skipped_count=skipped_count,
        column_names=reader.table.column_names,
        column_indexes=reader.column_indexes,
        notes=notes,
        alias_indexes=reader.alias_indexes,
        mapping=mapped_source.resolve_mapping(
            reader.table.column_names, reader.column_indexes if reader.row_count else None
        ),
        maps_records=mapped_source.maps_records,
        type_counts=mapped_source.type_counts,
        ignored_count=mapped_source.ignored_count,
    )


def _select_events(events: Events, rows: slice | BoolArray, *, drop_unused_ids: bool) -> Events:
    users = deduplicate_ids(events.users, events.user[rows], drop_unused=drop_unused_ids)
    items = deduplicate_ids(events.items, events.item[rows], drop_unused=drop_unused_ids)
    return Events(
        users=users.ids,
        items=items.ids,
        user=users.codes,
        item=items.codes,
        value=events.value[rows],
        time=events.time[rows],
    )


def _try_read_unencoded(
    table: DataFrameTable, mapped_source: MappedSource
) -> RatingsReadResult | None:
    """The fast path for a small batch of ratings. Returns None if it needs the general reader."""
    column_names = None if table.column_names is None else tuple(table.column_names)
    if has_deleted_field(column_names or ()):
        return None
    overrides = mapped_source.resolve_overrides(column_names)
    column_indexes = _map_columns_cached(column_names, table.column_count, tuple(overrides.items()))
    columns = table.read_unencoded_columns(column_indexes)
    row_count = len(columns["user"])
    if "op" in columns or row_count > MAX_UNENCODED_ROWS or not overrides.keys() <= columns.keys():
        return None
    check_column_mapping(table, column_indexes, overrides)
    ratings = columns["rating"] if "rating" in columns else np.ones(row_count)
    events = parse_events(columns["user"], columns["item"], ratings, columns.get("time"))
    if 0 < events.time.max(initial=0) < MAX_EPOCH_DAY * 1000:
        return None
    non_ids = NULL_MARKERS.union(column_names or ())
    if not (non_ids.isdisjoint(events.users) and non_ids.isdisjoint(events.items)):
        return None
    return RatingsReadResult(
        events=events,
        items=[],
        skipped_count=0,
        column_names=column_names,
        column_indexes=column_indexes,
        mapping=mapped_source.resolve_mapping(column_names, column_indexes if row_count else None),
    )


@lru_cache
def _map_columns_cached(
    column_names: tuple[str, ...] | None, column_count: int, overrides: tuple[tuple[str, str], ...]
) -> dict[str, int]:
    return map_columns(RATINGS_SCHEMA, column_names, column_count, dict(overrides))


def _parse_event_columns(
    reader: TableReader, rating_mask: BoolArray | None, weights: RowWeights | None
) -> Events:
    """Returns an event for every row. Its value is undefined unless the row is a valid rating."""
    has_ops = "op" in reader.columns
    event_mask = ~reader.get_op_mask("item") if has_ops else None
    value_mask = rating_mask  # the rows whose rating is their own
    if weights:
        is_used = ~weights.is_ignored
        event_mask = is_used if event_mask is None else event_mask & is_used
        rating_mask = is_used if rating_mask is None else rating_mask & is_used
        value_mask = rating_mask & ~weights.has_weight
    users = reader.parse_ids("user", rating_mask)
    items = reader.parse_ids("item", rating_mask)
    if "rating" in reader.columns and (value_mask is None or value_mask.any()):
        values = reader.parse_numbers("rating", parse_ratings, value_mask)
    else:
        values = np.full(reader.row_count, SCALE, np.int32)
        for row in np.flatnonzero(weights.has_own_value).tolist() if weights else ():
            reader.row_errors.setdefault(row, "the rating is missing")
    if "time" in reader.columns:
        times = reader.parse_times(event_mask)
    else:
        times = np.full(reader.row_count, UNDATED)
    events = Events(
        users=users.ids,
        items=items.ids,
        user=users.codes,
        item=items.codes,
        value=values,
        time=times,
    )
    if weights:
        weights.apply_to(events)
    return events


def _apply_other_ops(reader: TableReader, events: Events) -> Events:
    """Validates the rows that are neither ratings nor items as records, and updates `events`."""
    rows = np.flatnonzero(~reader.get_op_mask(*_RATE_OPS, "item"))
    records = [
        {
            "op": reader.get_value("op", row),
            "user": events.users[events.user[row]] or reader.get_value("user", row),
            "item": events.items[events.item[row]] or reader.get_value("item", row),
            "into": reader.get_value("into", row),
        }
        for row in rows.tolist()
    ]
    parsed = RecordParser().parse_messages(
        [msgspec.json.encode(record, enc_hook=str) for record in records]
    )
    for rejection in parsed.rejections:
        reader.row_errors.setdefault(int(rows[rejection.message_index]), rejection.reason)
    message_indexes, _ = parsed.event_indexes.T
    accepted_rows = rows[message_indexes]
    events.value[accepted_rows] = parsed.events.value
    # A `forget` has the empty item id, and a `merge` that of its target.
    events.item[accepted_rows] = len(events.items) + parsed.events.item
    return events._replace(items=[*events.items, *parsed.events.items])
