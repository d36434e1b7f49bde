"""The backend of a deployment in a SQLite file, which several processes may share.

Function-level imports keep numpy and numba out of a process that only reads a stored list.
"""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from sharding.domain.catalogue import Item
from sharding.domain.input_mapping import InputMapping
from sharding.domain.query import Answer, Query
from sharding.domain.settings import Settings
from streamer.backends.embedded import EMBEDDED_SHARD, EmbeddedBackend
from streamer.backends.stored_lists import answer_from_stored_list
from streamer.errors import BadInput, StreamerError, Unavailable
from streamer.stores.base import Store, check_generation
from streamer.stores.sqlite.journal import JournalEntry
from streamer.stores.sqlite.merge_links import find_links
from streamer.stores.sqlite.store import SqliteStore
from streamer.stores.sqlite.vacuum import try_vacuum
from streamer.types import FilePath

if TYPE_CHECKING:
    from sharding.domain.events import Events
    from sharding.engine.event_processor import EventProcessor
    from sharding.engine.neighbour_lists import NeighbourList
    from sharding.engine.state import Engine

# A longer journal means fewer checkpoints, and a slower start for the next process.
MAX_JOURNAL_EVENTS = 500_000
MAX_JOURNAL_ENTRIES = 5_000
MAX_LAZY_EVENTS = 10_000  # journaled events above which the next checkpoint needs every list
VACUUM_POLL_SECONDS = 0.25  # in `wait`
VACUUM_RETRY_SECONDS = 30  # in writes, which retry a failed vacuum or finish another process's

log = logging.getLogger("streamer")


class SqliteBackend(EmbeddedBackend):
    """A `Backend` on a SQLite file. One lock serializes its calls.

    Args:
        store: A loaded store, which this backend closes.
        processor: The processor of the load that populated `store`. Without one, an engine is
            created when a call first needs it, and reads only what that call needs.
    """

    def __init__(self, store: SqliteStore, processor: EventProcessor | None = None) -> None:
        self._store = store
        self._processor = processor and self._connect_merges(processor)
        self._lock = store.connection
        self._journaled_event_count = 0
        self._has_written = False
        self._next_vacuum_time = -math.inf
        self._is_vacuum_blocked = False  # by another process, at the last attempt

    def write_events(self, events: Events | None, items: Sequence[Item]) -> None:
        """Apply a write and commit it to the journal. After a `forget`, also try to vacuum."""
        from streamer.backends.local_write import apply_write

        with self._lock:
            with self._open_transaction(write=True) as processor:
                if events is not None:
                    self._journaled_event_count += events.size
                if items or self._journaled_event_count > MAX_LAZY_EVENTS:
                    processor.engine.materialize_all_lists()  # the next checkpoint needs them all
                apply_write(processor, events, items)
                batch = processor.drain_writes(lists=False)[EMBEDDED_SHARD]
                self._store.append_to_journal(batch)
                has_erasure = bool(batch.replaced_histories)  # the journal may contain its data
                if has_erasure or self._is_journal_full():
                    self._checkpoint_journal(processor)
            self._has_written = True
            if has_erasure or time.monotonic() >= self._next_vacuum_time:
                self.vacuum_store()

    def get_mapping(self) -> InputMapping:
        """Read the mapping from the file, which another process may have replaced."""
        with self._lock, self._store.translate_decode_errors():
            return self._store.read_settings().mapping

    def add_ignored_count(self, record_count: int) -> None:
        """Add to the count in the file."""
        with self._lock, self._store.open_transaction(write=True):
            self._store.add_ignored_count(record_count)

    def _read_ignored_count(self) -> int:
        return self._store.read_ignored_count()

    def execute_query(self, query: Query, timeout: float) -> Answer:
        """Answer from the stored list if possible, or else from the engine. `timeout` is unused."""
        with self._lock:
            if answer := self._read_stored_answer(query):
                return answer
            from streamer.models import dispatch

            with self._open_transaction(write=False) as processor:
                return dispatch.execute_query(processor.engine, self._store, query)

    def read_stored_answers(self, queries: Sequence[Query]) -> list[Answer | None]:
        """Answer from current lists, or answer none if another thread holds the lock."""
        if not self._lock.acquire(blocking=False):
            return [None] * len(queries)
        try:
            processor = self._processor
            # While the journal has entries, only an up-to-date engine has the current lists.
            if (
                self._store.journal.entries
                and processor
                and processor.engine.is_fully_materialized
                and self._store.is_up_to_date()
            ):
                from sharding.engine.queries import execute_query

                return [
                    execute_query(processor.engine, query) if query.is_plain else None
                    for query in queries
                ]
            return list(map(self._read_stored_answer, queries))
        finally:
            self._lock.release()

    @contextmanager
    def open_read_session(self) -> Iterator[tuple[Engine, Store]]:
        """Lock the backend, and yield the engine and the store inside a read transaction."""
        with self._lock, self._open_transaction(write=False) as processor:
            yield processor.engine, self._store

    def replace_neighbours(
        self,
        settings: Settings,
        users: list[str],
        erased_at: list[int],
        neighbour_lists: list[NeighbourList],
        generation: str,
    ) -> None:
        """Apply the result of a refresh, checkpoint, and rebuild the fan index, atomically."""
        with self._lock, self._open_transaction(write=True) as processor:
            check_generation(self._store, generation)
            processor.apply_refresh(settings, users, erased_at, neighbour_lists)
            self._store.save_settings(processor.engine.settings)
            self._store.append_to_journal(processor.drain_writes(lists=False)[EMBEDDED_SHARD])
            self._checkpoint_journal(processor)
            self._store.index_fans()

    def save_model(self, name: str, revision: str, data: bytes, generation: str) -> None:
        """Store a trained model in the file."""
        with self._lock, self._open_transaction(write=True):
            check_generation(self._store, generation)
            self._store.save_model(name, revision, data)

    def is_stored_at(self, path: FilePath) -> bool:
        """Return whether `path` is the store's file, under any name."""
        try:
            return self._store.path.samefile(path)
        except OSError:
            return False

    def wait(self, timeout: float | None) -> None:
        """Store the lists that this backend changed, and wait until no erased data remains.

        Raises:
            Unavailable: Another process's transaction blocked the vacuum for `timeout` seconds.
            StreamerError: VACUUM failed.
        """
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        self._checkpoint_own_writes()
        while not try_vacuum(self._store.connection):
            if time.monotonic() >= deadline:
                raise Unavailable(
                    f"wait timed out after {timeout:g} s: erased data remains in "
                    f"{self._store.path} until another process ends its transaction. "
                    "Retry or increase --timeout (timeout=)."
                )
            time.sleep(VACUUM_POLL_SECONDS)

    def close(self) -> None:
        """Checkpoint and close the file. A failed checkpoint is only logged."""
        with self._lock:
            try:
                self._checkpoint_own_writes()
            except StreamerError as error:
                log.warning("Every write is stored, but the checkpoint failed: %s", error)
            else:
                if self._is_vacuum_blocked:
                    self.vacuum_store()
            finally:
                self._has_written = False
                self._is_vacuum_blocked = False
                self._store.close()

    def vacuum_store(self) -> None:
        """Try to remove erased bytes. A failure is only logged: the write before it is stored."""
        self._next_vacuum_time = time.monotonic() + VACUUM_RETRY_SECONDS
        try:
            self._is_vacuum_blocked = not try_vacuum(self._store.connection)
        except StreamerError as error:
            log.warning("%s", error)

    def _read_stored_answer(self, query: Query) -> Answer | None:
        store = self._store
        with store.translate_decode_errors():
            row = store.read_stored_list(query.user)
            if row is None:
                return None
            return answer_from_stored_list(
                query, row.document, row.list_size, store.read_popular_list
            )

    @contextmanager
    def _open_transaction(self, *, write: bool) -> Iterator[EventProcessor]:
        """Yield a processor whose engine reflects the writes of every process."""
        from sharding.engine.event_processor import EventProcessor
        from sharding.engine.state import Engine

        store = self._store
        processor = self._processor
        self._processor = None  # discarded on failure, when the engine may be ahead of the file
        with store.translate_decode_errors(), store.open_transaction(write=write):
            new_entries = store.read_new_journal_entries()
            if processor is None or new_entries is None:
                engine = Engine(store.settings, store, [EMBEDDED_SHARD])
                processor = self._connect_merges(EventProcessor(engine))
            elif new_entries:
                _replay_entries(processor.engine, new_entries)
            try:
                yield processor
            except BadInput:
                if not write:  # an invalid query has changed nothing
                    self._processor = processor
                raise
        self._processor = processor

    def _connect_merges(self, processor: EventProcessor) -> EventProcessor:
        """Make `processor` read links from the file, where other processes may change them."""
        from sharding.engine.merges import MergeTable

        processor.merges = MergeTable(find_links=partial(find_links, self._store.connection))
        return processor

    def _is_journal_full(self) -> bool:
        return (
            self._journaled_event_count > MAX_JOURNAL_EVENTS
            or len(self._store.journal.entries) > MAX_JOURNAL_ENTRIES
        )

    def _checkpoint_own_writes(self) -> None:
        with self._lock:
            if self._has_written and self._store.journal.entries:
                with self._open_transaction(write=True) as processor:
                    if self._store.journal.entries:  # another process may have checkpointed
                        self._checkpoint_journal(processor)

    def _checkpoint_journal(self, processor: EventProcessor) -> None:
        """Compute and store every list that the journal has changed, and empty the journal."""
        from sharding.engine.fallback import encode_popular_list

        engine = processor.engine
        entries = self._store.journal.entries
        if any(entry.items_changed for entry in entries):
            engine.materialize_all_lists()
        if not engine.is_fully_materialized:
            authors = _get_authors(entries)
            engine.materialize_fan_lists(authors)
            changed_users = authors + _get_neighbour_list_users(entries)
            engine.materialize_lists(engine.intern_users(changed_users))
        batches = processor.drain_writes()
        if engine.is_fully_loaded:
            processor.add_item_counts(batches)
            batches[EMBEDDED_SHARD].popular_list = encode_popular_list(engine)
        self._store.checkpoint_journal(batches[EMBEDDED_SHARD])
        self._journaled_event_count = 0


def _replay_entries(engine: Engine, entries: list[JournalEntry]) -> None:
    """Update `engine` with the writes of other processes."""
    authors = engine.intern_users(_get_authors(entries))
    engine.reload_histories(authors)
    engine.rematerialize_lists(engine.intern_users(_get_neighbour_list_users(entries)))
    engine.ensure_lists_exist(authors)
    if any(entry.items_changed for entry in entries):
        engine.reload_catalogue()
    engine.recompute_stale_lists()


def _get_authors(entries: list[JournalEntry]) -> list[str]:
    return list({user for entry in entries for user in entry.authors})


def _get_neighbour_list_users(entries: list[JournalEntry]) -> list[str]:
    return list({user for entry in entries for user in entry.neighbour_list_users})
