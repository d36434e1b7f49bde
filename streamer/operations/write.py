"""Writes: single events, batches of events, and catalogue changes.

Modules that need NumPy or DuckDB are imported inside the functions, to keep start-up time short.
"""

import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from streamer.backends.base import Backend
from streamer.errors import Unavailable
from streamer.formatting import format_count
from streamer.types import FilePath

logger = logging.getLogger("streamer")

# Up to this many records are written without comparing their ids with the rated ids.
MAX_LIVE_UPDATE_ITEMS = 100


def write_event(backend: Backend, *, user: str, item: str, value: int, time_ms: int) -> None:
    """Write one validated event.

    Args:
        backend: The deployment to write to.
        user: The user id.
        item: The item id, which is empty for `FORGET`, and the target's id for `MERGE`.
        value: A rating in thousandths, `UNRATE`, `FORGET` or `MERGE`.
        time_ms: The event time, or `UNDATED` for the time of the write.
    """
    from sharding.domain.events import Events

    backend.write_events(Events.from_columns([user], [item], [value], [time_ms]), ())


def produce_events(
    backend: Backend,
    source: Any,
    *,
    columns: Mapping[str, str] | str | None,
    encoding: str | None,
    bad_rows_path: FilePath | None,
) -> int:
    """Validate every event of a source, then write them.

    Args:
        backend: The deployment to write to.
        source: A file, a table, a dict of columns or a list of records.
        columns: Columns that take precedence over those of the deployment's mapping.
        encoding: The text encoding of a file, or None to detect it.
        bad_rows_path: The file that receives invalid rows. With None, they are an error.

    Returns:
        The number of events written, including item changes.

    Raises:
        BadInput: The source is unreadable or has an invalid row. Nothing was written.
    """
    from streamer.files import read_ratings

    ratings = read_ratings(
        source,
        encoding=encoding,
        bad_rows=bad_rows_path,
        columns=columns,
        stored_mapping=backend.get_mapping(),
    )
    if ratings.skipped_count:
        logger.warning("Skipped %d bad rows, which are in %s", ratings.skipped_count, bad_rows_path)
    backend.write_events(ratings.events, ratings.items)
    if ratings.ignored_count:
        backend.add_ignored_count(ratings.ignored_count)
        logger.info("Ignored %s of other types", format_count(ratings.ignored_count, "record"))
    return ratings.events.size + len(ratings.items)


def update_items(
    backend: Backend,
    source: Any,
    *,
    columns: Mapping[str, str] | str | None,
    encoding: str | None,
    bad_rows_path: FilePath | None,
) -> int:
    """Write catalogue changes, and log how many of their ids match a rated item.

    The arguments and errors are those of `produce_events`.

    Returns:
        The number of item changes written.
    """
    from streamer.files import read_items
    from streamer.operations.catalogue_report import read_rated_ids, report_id_matches

    items = read_items(source, columns=columns, encoding=encoding, bad_rows=bad_rows_path)
    backend.write_events(None, items)
    # Reading every rated id would dominate the cost of a live update of a few records.
    is_live_update = isinstance(source, list | tuple) and len(items) <= MAX_LIVE_UPDATE_ITEMS
    if not is_live_update:
        with suppress(Unavailable):  # the write has succeeded, and the report is optional
            report_id_matches(items, read_rated_ids(backend))
    return len(items)
