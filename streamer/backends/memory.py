"""The backend of a `:memory:` deployment, which lives as long as its `Recommender`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from sharding.domain.catalogue import Item
from sharding.domain.events import Events
from sharding.domain.input_mapping import InputMapping
from sharding.domain.query import Answer, Query
from sharding.domain.settings import Settings
from sharding.engine.event_processor import EventProcessor
from sharding.engine.neighbour_lists import NeighbourList
from sharding.engine.state import Engine
from streamer.backends.embedded import EMBEDDED_SHARD, EmbeddedBackend
from streamer.backends.local_write import apply_write
from streamer.models import dispatch
from streamer.stores.base import Store
from streamer.stores.fork_lock import ForkLock
from streamer.stores.memory import MemoryStore

# Current lists come from the engine. Only dated queries and sessions read the store, so it may lag.
MAX_UNSAVED_EVENTS = 500_000
MAX_UNSAVED_WRITES = 10_000


class MemoryBackend(EmbeddedBackend):
    """A `Backend` without persistence. One lock serializes its calls.

    Args:
        store: The store that the load populated.
        processor: The processor of that load, whose engine has every list.
    """

    def __init__(self, store: MemoryStore, processor: EventProcessor) -> None:
        self._store = store
        self._processor = processor
        self._lock = ForkLock()
        self._unsaved_write_count = 0
        self._ignored_count = 0

    def write_events(self, events: Events | None, items: Sequence[Item]) -> None:
        """Apply a write to the engine."""
        with self._lock:
            apply_write(self._processor, events, items)
            self._unsaved_write_count += 1
            if (
                self._processor.unsaved_event_count > MAX_UNSAVED_EVENTS
                or self._unsaved_write_count > MAX_UNSAVED_WRITES
            ):
                self._flush_writes(include_lists=False)

    def get_mapping(self) -> InputMapping:
        """Return the mapping of the load."""
        return self._store.settings.mapping

    def add_ignored_count(self, record_count: int) -> None:
        """Add to the count in memory."""
        with self._lock:
            self._ignored_count += record_count

    def _read_ignored_count(self) -> int:
        return self._ignored_count

    def execute_query(self, query: Query, timeout: float) -> Answer:
        """Answer from the engine. `timeout` is unused."""
        with self._lock:
            if query.at is not None and self._unsaved_write_count:
                self._flush_writes(include_lists=False)
            return dispatch.execute_query(self._processor.engine, self._store, query)

    def read_stored_answers(self, queries: Sequence[Query]) -> list[Answer | None]:
        """Answer the plain queries, or none if another thread holds the lock."""
        if not self._lock.acquire(blocking=False):
            return [None] * len(queries)
        try:
            return [
                self.execute_query(query, timeout=0) if query.is_plain else None
                for query in queries
            ]
        finally:
            self._lock.release()

    @contextmanager
    def open_read_session(self) -> Iterator[tuple[Engine, Store]]:
        """Lock the backend, bring the store up to date, and yield the engine and the store."""
        with self._lock:
            self._flush_writes(include_lists=True)
            yield self._processor.engine, self._store

    def replace_neighbours(
        self,
        settings: Settings,
        users: list[str],
        erased_at: list[int],
        neighbour_lists: list[NeighbourList],
        generation: str,
    ) -> None:
        """Apply the result of a refresh. No load can replace `generation`."""
        with self._lock:
            self._processor.apply_refresh(settings, users, erased_at, neighbour_lists)
            self._store.settings = self._processor.engine.settings
            self._flush_writes(include_lists=False)

    def save_model(self, name: str, revision: str, data: bytes, generation: str) -> None:
        """Store a trained model. No load can replace `generation`."""
        self._store.save_model(name, revision, data)

    def wait(self, timeout: float | None) -> None:
        """Return immediately: a write is complete when it returns."""

    def close(self) -> None:
        """Do nothing: there is no connection."""

    def _flush_writes(self, *, include_lists: bool) -> None:
        batches = self._processor.drain_writes(lists=include_lists)
        self._store.write_batch(EMBEDDED_SHARD, batches[EMBEDDED_SHARD])
        self._unsaved_write_count = 0
