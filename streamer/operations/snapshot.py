"""Snapshots: a single-shard SQLite copy of a deployment, with a cluster's input checkpoint."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import msgspec

from sharding.domain.settings import LATEST, Settings
from streamer.backends.base import Backend
from streamer.errors import BadUsage, StreamerError
from streamer.files.atomic_write import write_atomically
from streamer.kafka.topics import InputCheckpoint
from streamer.operations.store_builder import StoreBuilder
from streamer.stores.base import Store
from streamer.stores.sqlite.store import SqliteStore
from streamer.types import FilePath, ProgressCallback
from streamer.validation.options import apply_overrides

TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".parquet", ".gz")


class Snapshot(NamedTuple):
    """An open snapshot file."""

    store: SqliteStore
    settings: Settings  # with the shard count of the deployment that was exported
    input_checkpoint: InputCheckpoint | None  # None if that deployment was embedded


def export_snapshot(backend: Backend, output: FilePath | None, progress: ProgressCallback) -> None:
    """Write a snapshot of a deployment atomically.

    Args:
        backend: The deployment to copy.
        output: The file to create or replace. None, which stands for a stream, is an error.
        progress: Receives progress updates.

    Raises:
        BadUsage: `output` is not a suitable path for a database file.
        StreamerError: The file cannot be written.
    """
    path = _validate_output(output)
    # The offsets are read before the data, so a restore repeats a few events and misses none.
    input_checkpoint = backend.get_input_checkpoint()
    with (
        # A link such as latest.db may point to an earlier backup, which must survive.
        write_atomically(path, follow_symlinks=False) as temporary_path,
        backend.open_read_session() as (engine, source),
        closing(SqliteStore(temporary_path)) as store,
    ):
        with store.open_transaction(write=True):
            store.create_tables(apply_overrides(engine.settings, shards=1))
            _copy_store(source=source, target=store, progress=progress)
            if input_checkpoint is not None:
                # Read after the histories, so that it covers every tombstone among them.
                input_checkpoint.erasures = source.read_erasure_provenance()
                if engine.settings.aggregate != LATEST and (
                    later := backend.get_input_checkpoint()
                ):
                    input_checkpoint.overlap_end_offsets = later.overlap_end_offsets
                store.write_extras(input=msgspec.json.encode(input_checkpoint))
                store.write_extras(shards=b"%d" % engine.settings.shards)
        store.close_without_wal()


@contextmanager
def open_snapshot(path: Path) -> Iterator[Snapshot]:
    """Open a snapshot, or any embedded store, in a read transaction.

    Raises:
        StreamerError: The file is missing, empty or corrupt.
    """
    if not path.is_file():
        raise StreamerError(f"there is no snapshot at {path}")
    with closing(SqliteStore(path)) as store:
        if not store.is_loaded():
            raise StreamerError(
                f"{path} is empty. Create a snapshot with `streamer export snapshot`."
            )
        with store.translate_decode_errors(), store.open_transaction(write=False):
            store.read_new_journal_entries()
            settings = apply_overrides(store.settings, shards=int(store.read_extra("shards") or 1))
            input_checkpoint = None
            if encoded_checkpoint := store.read_extra("input"):
                input_checkpoint = msgspec.json.decode(encoded_checkpoint, type=InputCheckpoint)
            yield Snapshot(store, settings, input_checkpoint)


def _validate_output(output: FilePath | None) -> Path:
    if output is None:
        raise BadUsage("a snapshot is a database file. Pass its path with -o (output=).")
    path = Path(os.path.abspath(output))
    is_special_file = os.path.exists(path) and not os.path.isfile(path)
    if is_special_file or not os.path.isdir(path.parent):
        raise BadUsage(f"-o (output=): {output} is not a file in an existing directory")
    if path.suffix.lower() in TABLE_SUFFIXES:
        raise BadUsage(
            f"a snapshot is a database, not a table, but -o (output=) ends in {path.suffix}. "
            "Use a name such as backup.db."
        )
    return path


def _copy_store(*, source: Store, target: SqliteStore, progress: ProgressCallback) -> None:
    builder = StoreBuilder(target, progress)
    builder.copy_store(source)
    builder.finish_build()
    target.index_fans()
