"""A deployment in one SQLite file.

A write adds one row to the journal, so that it costs one sync however many lists it changes. A
checkpoint moves the journal into the histories, and stores the lists that it changed.

The SQL must run on SQLite 3.8.8 without extensions: no upsert, and no JSON functions.
"""

import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import msgspec

from sharding.domain.catalogue import Item
from sharding.domain.settings import Settings
from sharding.domain.storage import RaterCandidates, WriteBatch
from streamer.errors import BadInput, StreamerError
from streamer.stores.base import FORMAT, CorruptValueError, check_format, get_format
from streamer.stores.sqlite import fan_index, item_histories, merge_links
from streamer.stores.sqlite.connection import SqliteConnection
from streamer.stores.sqlite.journal import Journal, JournalEntry
from streamer.stores.sqlite.tables import (
    IGNORED_COUNT_EXTRA,
    ITEM_COUNTS_EXTRA,
    POPULAR_LIST_EXTRA,
    read_blobs,
    recreate_tables,
    select_column,
    write_blobs,
)
from streamer.stores.sqlite.vacuum import request_vacuum
from streamer.stores.sqlite.values import (
    check_blob,
    check_history,
    check_ids,
    check_neighbour_list,
    decode_settings,
)

APPLICATION_ID = 0x5354524D  # "STRM"
SHARD = 0  # a file has one shard

_decode_journal_entry = msgspec.msgpack.Decoder(JournalEntry).decode
_decode_item = msgspec.json.Decoder(Item).decode


class StoredListRow(NamedTuple):
    """A user's stored list (b"" if the user is unknown), and the setting `list_size`."""

    document: bytes
    list_size: int


def may_exist(path: str | Path) -> bool:
    """Return whether `path` exists, or is in a directory that this user may not search."""
    try:
        os.stat(path)
    except (OSError, ValueError) as error:
        return isinstance(error, PermissionError)
    return True


class SqliteStore:
    """A `Store` in a SQLite file, which is created if it does not exist.

    Start each transaction with `read_new_journal_entries`, which sets `settings`, `generation`
    and `journal` to the file's. `read_stored_list` and `read_extra` need neither.

    Raises:
        StreamerError: `path` cannot be opened, is not a store, or has a newer format.
    """

    settings: Settings

    def __init__(self, path: Path) -> None:
        self.path = path
        self.generation = ""
        self.journal = Journal()
        self._step = 0  # the number of writes that this object has seen
        self._checkpoint_step = 0  # the value of `_step` at the start of `journal`
        self.connection = SqliteConnection(path)
        try:
            self._check_file_header()
        except BaseException:
            self.close()
            raise

    def _check_file_header(self) -> None:
        if self.is_loaded():
            if self.connection.get_value("PRAGMA application_id") != APPLICATION_ID:
                raise StreamerError(f"{self.path} is another program's database: use a new file")
            check_format(self.connection.get_value("PRAGMA user_version"), str(self.path))

    def is_loaded(self) -> bool:
        """Return whether the file has any table."""
        return bool(self.connection.get_value("SELECT count(*) FROM sqlite_master"))

    def check_not_loaded(self) -> None:
        """Raise `StreamerError` if the file contains a deployment."""
        if self.is_loaded():
            raise StreamerError(
                f"{self.path} already contains a deployment. "
                "Pass --replace (replace=True) to discard it."
            )

    def close_without_wal(self) -> None:
        """Leave WAL mode and close, so that the file also opens in a read-only directory."""
        self.connection.execute("PRAGMA journal_mode = DELETE")
        self.close()

    def close(self) -> None:
        """Close the connection."""
        self.connection.close()

    @contextmanager
    def open_transaction(self, *, write: bool) -> Iterator[None]:
        """Commit at the end of the block, or roll back if it raises.

        Args:
            write: Whether to take the file's write lock, which blocks other writers.
        """
        try:
            with self.connection.open_transaction(write=write):
                yield
        except BaseException as error:
            if write or not isinstance(error, BadInput):
                self.generation = ""  # forces a reload: the cached journal may differ from the file
            raise

    @contextmanager
    def translate_decode_errors(self) -> Iterator[None]:
        """Report a value that the block cannot decode as corruption of this file."""
        try:
            yield
        except (msgspec.DecodeError, UnicodeDecodeError, CorruptValueError) as error:
            raise StreamerError(
                f"{self.path} is corrupt ({error}): restore a backup or load it again"
            ) from error

    def create_tables(self, settings: Settings) -> None:
        """Start a new, empty generation. The old data is intact until the transaction commits."""
        is_replacing = self.is_loaded()
        recreate_tables(self.connection)
        self.connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        self._adapt_format(settings)
        generation = secrets.token_hex(8)
        self.connection.execute(
            "INSERT INTO state VALUES (?, ?, 0, 0, 0, 0)",
            [msgspec.json.encode(settings), generation],
        )
        if is_replacing:
            request_vacuum(self.connection)
        self.read_new_journal_entries()

    def _adapt_format(self, settings: Settings) -> None:
        """Set the file's format version, and rebuild or drop its index by item."""
        version = FORMAT if merge_links.has_links(self.connection) else get_format(settings)
        self.connection.execute(f"PRAGMA user_version = {version}")
        item_histories.drop_index(self.connection)
        if settings.is_recent:
            item_histories.build_index(self.connection)

    # The journal

    def read_new_journal_entries(self) -> list[JournalEntry] | None:
        """Catch up with the writes of other connections.

        Returns:
            The entries that they appended since the last call, or None if a checkpoint or a load
            has removed some of those. After None, an engine must be rebuilt from the store.
        """
        query = "SELECT generation, step, checkpoint, settings FROM state"
        [(generation, step, checkpoint_step, settings)] = self.connection.execute(query)
        is_contiguous = generation == self.generation and self._step >= checkpoint_step
        if not is_contiguous or checkpoint_step != self._checkpoint_step:
            self._reset_journal(checkpoint_step)
        elif step == self._step:
            return []
        rows = self.connection.execute("SELECT data FROM journal WHERE step > ?", [self._step])
        entries = [_decode_journal_entry(check_blob(data)) for (data,) in rows]
        check_ids(user for entry in entries for user in entry.authors + entry.neighbour_list_users)
        self.journal.entries += entries
        self.generation = generation
        self._step = step
        self.settings = decode_settings(settings)
        return entries if is_contiguous else None

    def is_up_to_date(self) -> bool:
        """Return whether this object has seen every write to the file."""
        [(generation, step)] = self.connection.execute("SELECT generation, step FROM state")
        return bool(generation == self.generation and step == self._step)

    def append_to_journal(self, batch: WriteBatch) -> None:
        """Store a batch that has no lists, with its appended events in the journal."""
        entry = JournalEntry(
            appended_histories=batch.appended_histories,
            authors=batch.authors,
            neighbour_list_users=self._find_neighbour_list_users(batch),
            items_changed=bool(batch.catalogue_version),
        )
        self._step += 1
        self.journal.entries.append(entry)
        data = msgspec.msgpack.encode(entry)
        self.connection.execute("INSERT INTO journal VALUES (?, ?)", [self._step, data])
        self.connection.execute("UPDATE state SET step = ?", [self._step])
        if batch.replaced_histories:
            # Imported here for start-up time: reading a stored list must not import numba.
            from streamer.stores.erasures import is_erased_history

            for key in batch.replaced_histories:
                self.journal.discard_history_deltas(key)
            fan_index.delete_entries(self.connection, batch.replaced_histories)
            if any(map(is_erased_history, batch.replaced_histories.values())):
                request_vacuum(self.connection)
        self.write_batch(SHARD, msgspec.structs.replace(batch, appended_histories={}))

    def _find_neighbour_list_users(self, batch: WriteBatch) -> list[str]:
        """Return the users whose stored neighbour list `batch` changes.

        A refresh also deletes lists that are not stored. Those may belong to forgotten users,
        whose ids must not be written again.
        """
        deleted_users = [user for user, data in batch.neighbours.items() if not data]
        stored_lists = read_blobs(self.connection, "neighbours", deleted_users)
        unchanged_users = {
            user for user, data in zip(deleted_users, stored_lists, strict=True) if not data
        }
        return [user for user in batch.neighbours if user not in unchanged_users]

    def checkpoint_journal(self, batch: WriteBatch) -> None:
        """Move the journal into the histories. `batch` must have every list that it changed."""
        batch.appended_histories = {
            key: b"".join(deltas) for key, deltas in self.journal.get_history_deltas().items()
        }
        batch.authors = self.journal.get_authors()
        self.connection.execute("DELETE FROM extras WHERE name = ?", [POPULAR_LIST_EXTRA])
        self.write_batch(SHARD, batch)
        self.connection.execute("DELETE FROM journal")
        self.connection.execute("UPDATE state SET checkpoint = step")
        self._reset_journal(self._step)
        if fan_index.is_rebuild_due(self.connection):
            self.index_fans()

    def _reset_journal(self, checkpoint_step: int) -> None:
        self.journal = Journal()
        self._step = checkpoint_step
        self._checkpoint_step = checkpoint_step

    # Writes

    def write_batch(self, shard: int, batch: WriteBatch) -> None:
        """Store changes directly in their tables, bypassing the journal."""
        connection = self.connection
        if self.settings.is_recent:
            item_histories.update_index(connection, batch)
        write_blobs(connection, "histories", batch.replaced_histories)
        self._append_histories(batch.appended_histories)
        write_blobs(connection, "lists", batch.lists)
        items = {item.item: msgspec.json.encode(item) for item in batch.items}
        write_blobs(connection, "items", items)
        extras = {ITEM_COUNTS_EXTRA: batch.item_counts, POPULAR_LIST_EXTRA: batch.popular_list}
        self.write_extras(**extras)
        if batch.catalogue_version:
            connection.execute("UPDATE state SET item_changes = ?", [batch.catalogue_version])
        if batch.merge_links:
            merge_links.write_links(connection, batch.merge_links)
            connection.execute(f"PRAGMA user_version = {FORMAT}")
        if batch.neighbours:
            write_blobs(connection, "neighbours", batch.neighbours)
            fan_index.mark_unindexed(connection, batch.neighbours)

    def _append_histories(self, deltas: dict[str, bytes]) -> None:
        keys = list(deltas)
        histories = read_blobs(self.connection, "histories", keys)
        rows = {key: history + deltas[key] for key, history in zip(keys, histories, strict=True)}
        write_blobs(self.connection, "histories", rows)

    def write_extras(self, **extras: bytes | None) -> None:
        """Set rows of the table `extras`. None leaves a row unchanged, and b"" deletes it."""
        rows = {name: data for name, data in extras.items() if data is not None}
        write_blobs(self.connection, "extras", rows)

    def save_settings(self, settings: Settings) -> None:
        """Replace the deployment's settings."""
        if settings.is_recent != self.settings.is_recent:
            self._adapt_format(settings)
        self.settings = settings
        self.connection.execute("UPDATE state SET settings = ?", [msgspec.json.encode(settings)])

    def add_ignored_count(self, record_count: int) -> None:
        """Add to the number of records that the mapping has ignored."""
        total_count = self.read_ignored_count() + record_count
        self.write_extras(**{IGNORED_COUNT_EXTRA: total_count.to_bytes(8, "little")})

    def save_model(self, name: str, revision: str, data: bytes) -> None:
        """Store a model and its revision."""
        self.connection.execute("REPLACE INTO models VALUES (?, ?, ?)", [name, revision, data])

    def index_fans(self) -> None:
        """Rebuild the index that `read_fans` uses."""
        fan_index.rebuild_index(self.connection)

    # Reads

    def read_stored_list(self, user: str) -> StoredListRow | None:
        """Return the stored list of `user`, or None if the journal may have changed it."""
        query = (
            "SELECT step = checkpoint, settings, (SELECT data FROM lists WHERE name = ?) FROM state"
        )
        [(is_current, settings, data)] = self.connection.execute(query, [user])
        document = b"" if data is None else check_blob(data)
        list_size = decode_settings(settings).list_size
        return StoredListRow(document, list_size) if is_current else None

    def read_settings(self) -> Settings:
        """Return the file's settings. It needs no transaction."""
        return decode_settings(self.connection.get_value("SELECT settings FROM state"))

    def read_ignored_count(self) -> int:
        """Return the number of records that the mapping has ignored."""
        return int.from_bytes(self.read_extra(IGNORED_COUNT_EXTRA), "little")

    def read_popular_list(self) -> bytes:
        """Return the stored fallback list, or b"" if the checkpoint omitted it."""
        return self.read_extra(POPULAR_LIST_EXTRA)

    def read_extra(self, name: str) -> bytes:
        """Return a row of the table `extras`, or b"" if there is none."""
        return read_blobs(self.connection, "extras", [name])[0]

    def read_user_ids(self, shard: int) -> list[str]:
        """Return the ids of the users who have a stored list or a journaled event."""
        users = select_column(self.connection, "SELECT name FROM lists")
        return list(dict.fromkeys(users + self.journal.get_authors()))

    def read_histories(self, keys: Sequence[str]) -> list[bytes]:
        """Return the encoded history for each history key, including its journaled events."""
        deltas = self.journal.get_history_deltas()
        histories = read_blobs(self.connection, "histories", keys)
        return [
            check_history(b"".join([history, *deltas.get(key, ())]))
            for key, history in zip(keys, histories, strict=True)
        ]

    def get_tombstones(self) -> dict[str, bytes]:
        """Return the start of each history that has a tombstone. No other value is validated."""
        # Imported here for start-up time: reading a stored list must not import numba.
        from sharding.kernels.history_codec import HEADER_BYTES, get_tombstone

        query = "SELECT name, CAST(substr(data, 1, ?) AS BLOB) FROM histories"
        rows = self.connection.execute(query, [HEADER_BYTES + 1])
        return {key: data for key, data in rows if data and get_tombstone(data)}

    def read_history_keys(self) -> list[str]:
        """Return the key of every history as of the last checkpoint."""
        return select_column(self.connection, "SELECT name FROM histories")

    def read_neighbour_lists(self, users: Sequence[str]) -> list[bytes]:
        """Return each user's encoded neighbour list."""
        return list(map(check_neighbour_list, read_blobs(self.connection, "neighbours", users)))

    def read_fans(self, users: Sequence[str]) -> list[str]:
        """Return a superset of the fans of `users`."""
        return fan_index.find_fans(self.connection, users)

    def read_rater_candidates(self, items: Sequence[str]) -> RaterCandidates | None:
        """Return the stored raters of `items`, or None with fixed neighbour lists."""
        if not self.settings.is_recent:
            return None
        histories = [item_histories.read_item_history(self.connection, item) for item in items]
        return RaterCandidates(histories, unindexed_users=self.journal.get_authors())

    def read_subscribers(self, keys: Sequence[str]) -> list[bytes]:
        """Return b"" for each key: there is no other shard."""
        return [b""] * len(keys)

    def read_erasure_provenance(self) -> dict[str, bytes]:
        """Return no entries: there is no input topic."""
        return {}

    def read_merge_links(self, shard: int) -> dict[str, bytes]:
        """Return every encoded link, by user id."""
        return merge_links.read_all_links(self.connection)

    def read_catalogue(self) -> tuple[int, list[Item]]:
        """Return the catalogue's version and its items."""
        blobs = select_column(self.connection, "SELECT data FROM items")
        items = [_decode_item(check_blob(data)) for data in blobs]
        check_ids(item.item for item in items)
        return self.connection.get_value("SELECT item_changes FROM state"), items

    def read_item_counts(self, shard: int) -> bytes:
        """Return the encoded rating count per item."""
        return self.read_extra(ITEM_COUNTS_EXTRA)

    def read_model_revisions(self) -> dict[str, str]:
        """Return each trained model's revision, by name."""
        return dict(self.connection.execute("SELECT name, stamp FROM models"))

    def read_model(self, name: str) -> bytes:
        """Return the serialized model `name`."""
        return read_blobs(self.connection, "models", [name])[0]
