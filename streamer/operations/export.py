"""`export`: validation of the request, and dispatch by kind and format."""

import os
from dataclasses import dataclass
from pathlib import Path

import msgspec

from streamer import files
from streamer.backends.base import Backend
from streamer.errors import BadUsage
from streamer.files.writers.table_writer import Destination, get_path, write_text
from streamer.operations import export_lists, export_pages, export_tables
from streamer.operations.export_lists import ExportOptions, RankedLists
from streamer.operations.export_mahout import write_mahout_format
from streamer.operations.export_tables import Table
from streamer.operations.snapshot import export_snapshot
from streamer.types import EXPORT_KINDS, FilePath, ProgressCallback
from streamer.validation.options import parse_optional_date, validate_choice
from streamer.validation.queries import FILL_WITH_DATE_MESSAGE

EXPORT_FORMATS = ("csv", "json", "mahout")
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".json")


@dataclass(frozen=True, kw_only=True)
class ExportRequest:
    """The arguments of an export. `Recommender.export` documents the fields."""

    kind: str
    output: Destination
    format: str
    at: object
    options: ExportOptions


def export_data(backend: Backend, request: ExportRequest, progress: ProgressCallback) -> None:
    """Write an export to a file, which is replaced atomically, or to a stream.

    Args:
        backend: The deployment to read.
        request: The data to export, and its destination.
        progress: Receives progress updates.

    Raises:
        BadUsage: An argument is invalid, or does not apply to the kind of export.
        StreamerError: The output cannot be written.
    """
    _validate_request(request)
    at = parse_optional_date(request.at)
    output_path = get_path(request.output)
    if output_path is not None:
        _check_not_live_store(backend, output_path)
    if request.kind == "snapshot":
        export_snapshot(backend, output_path, progress)
    elif request.kind == "rejected":
        _export_dead_letters(backend, request.output)
    elif request.format == "mahout":
        write_mahout_format(_rank_lists(backend, request, at, progress), request.output)
    else:
        if output_path is not None:
            files.check_destination(output_path)  # fail before a long computation
        table = _build_table(backend, request, at, progress)
        stream_format = "jsonl" if request.format == "json" else "csv"
        files.write_table(table, request.output, format=stream_format)


def _validate_request(request: ExportRequest) -> None:
    kind = validate_choice(request.kind, "the kind of export", EXPORT_KINDS)
    validate_choice(request.format, "format", EXPORT_FORMATS)
    if request.at is not None and kind not in ("top5", "neighbours"):
        raise BadUsage(
            f"--at (at=) applies only to `export top5` and `export neighbours`, "
            f"not to `export {kind}`"
        )
    options = request.options
    if request.format == "mahout" and (options.page or options.titles):
        raise BadUsage(
            '--mahout (format="mahout") takes no titles, and only the filters --users, --items '
            "and --deny (users=, items=, deny=)"
        )
    if kind == "similar" and (options.users is not None or options.deny is not None):
        raise BadUsage(
            "--users and --deny (users=, deny=) apply only to `export top5`, "
            "not to `export similar`"
        )
    if request.at is not None and options.page.get("fill"):
        raise BadUsage(FILL_WITH_DATE_MESSAGE)
    if kind in ("top5", "similar"):
        return
    list_parameters = [
        "-n (n=)" if name == "n" else f"--{name.replace('_', '-')} ({name}=)"
        for name in options.get_specified_names()
        if (kind, name) != ("ratings", "users")
    ]
    if request.format == "mahout":
        list_parameters.append('--mahout (format="mahout")')
    if list_parameters:
        raise BadUsage(
            f"{list_parameters[0]} applies only to `export top5` and `export similar`, "
            f"not to `export {kind}`"
        )


def _check_not_live_store(backend: Backend, output: FilePath) -> None:
    if backend.is_stored_at(output):
        raise BadUsage(f"-o (output=): {output} is the store itself. Use another path.")
    # SQLite would apply the old write-ahead log to the new file.
    if os.path.exists(f"{os.path.realpath(output)}-wal"):
        raise BadUsage(
            f"-o (output=): {output} is a store that is open, or was not closed. Use another path."
        )


def _build_table(
    backend: Backend, request: ExportRequest, at: int | None, progress: ProgressCallback
) -> Table:
    options = request.options
    if options.page or options.titles:
        with backend.open_read_session() as (engine, store):
            if request.kind == "similar":
                return export_pages.build_similar_pages_table(engine, store, options)
            return export_pages.build_top_pages_table(engine, store, at, options, progress)
    if request.kind == "similar" or (request.kind == "top5" and options.get_specified_names()):
        return _rank_lists(backend, request, at, progress).build_table()
    if request.kind == "top5" and at is None:
        stored_lists = backend.read_stored_lists()
        if stored_lists is not None:
            return export_tables.build_stored_lists_table(stored_lists)
    with backend.open_read_session() as (engine, _):
        if request.kind == "top5":
            return export_tables.build_top_lists_table(engine, at)
        if request.kind == "ratings":
            user_rows = export_lists.read_id_rows(options.users, ("user",))
            user_ids = None if user_rows is None else [user for (user,) in user_rows]
            return export_tables.build_ratings_table(engine, user_ids)
        return export_tables.build_neighbours_table(engine, at)


def _rank_lists(
    backend: Backend, request: ExportRequest, at: int | None, progress: ProgressCallback
) -> RankedLists:
    with backend.open_read_session() as (engine, store):
        if request.kind == "similar":
            return export_lists.build_similar_lists(engine, store, request.options)
        return export_lists.build_top_lists(engine, store, at, request.options, progress)


def _export_dead_letters(backend: Backend, output: Destination) -> None:
    """Write the rejected events as JSON Lines. An embedded deployment has none."""
    path = get_path(output)
    if path is not None and Path(path).suffix not in JSON_LINES_SUFFIXES:
        raise BadUsage(
            f"rejected events are JSON Lines, so -o (output=) must end in .jsonl, got {path}"
        )
    lines = msgspec.json.Encoder().encode_lines(backend.read_dead_letters())
    write_text([lines.decode()], output)
