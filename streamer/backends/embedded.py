"""The part of `Backend` that the in-memory and SQLite backends share.

Function-level imports keep numpy and numba out of a process that only reads a stored list.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

from streamer.backends.base import BackendStatistics, BackendTraits
from streamer.errors import BadUsage

if TYPE_CHECKING:
    from sharding.engine.fallback import ItemScores
    from sharding.engine.state import Engine
    from streamer.config import ConnectionConfig
    from streamer.kafka.topics import InputCheckpoint
    from streamer.stores.base import Store
    from streamer.types import FilePath

EMBEDDED_SHARD = 0  # an embedded deployment has one shard


class EmbeddedBackend(ABC):
    """A backend whose engine runs in this process. `Backend` documents each method's contract."""

    traits = BackendTraits(has_local_reads=True, defers_list_storage=True, description="the store")

    @abstractmethod
    def open_read_session(self) -> AbstractContextManager[tuple[Engine, Store]]:
        """Lock the backend, and yield its engine and store."""

    @abstractmethod
    def _read_ignored_count(self) -> int:
        """Return the sum of the arguments of `add_ignored_count`. Called in a read session."""

    def open_catalogue_session(self) -> AbstractContextManager[tuple[Engine, Store]]:
        """Open a read session, since the engine already has the catalogue."""
        return self.open_read_session()

    @contextmanager
    def open_store_session(self) -> Iterator[Store]:
        """Yield the store of a read session."""
        with self.open_read_session() as (_, store):
            yield store

    def get_statistics(self) -> BackendStatistics:
        """Compute the statistics from the engine."""
        from streamer.results import ShardStatus

        with self.open_read_session() as (engine, store):
            rating_counts = engine.count_item_ratings()
            user_count = len(store.read_user_ids(EMBEDDED_SHARD))
            return BackendStatistics(
                settings=engine.settings,
                items=int((rating_counts != 0).sum()),
                ratings=int(rating_counts.sum()),
                rejected=0,
                ignored=self._read_ignored_count(),
                models=sorted(store.read_model_revisions()),
                shards=[ShardStatus(EMBEDDED_SHARD, "embedded", 0, user_count)],
            )

    def score_fallback_items(self, engine: Engine) -> ItemScores:
        """Compute the scores from the engine's ratings."""
        from sharding.engine.fallback import score_fallback_items

        return score_fallback_items(engine)

    def read_stored_lists(self) -> dict[str, bytes] | None:
        """Return None: the stored lists may lag behind the engine."""
        return None

    def read_dead_letters(self) -> list[dict[str, Any]]:
        """Return no records: an invalid write raises instead."""
        return []

    def get_input_checkpoint(self) -> InputCheckpoint | None:
        """Return None: there is no input topic."""
        return None

    def get_cluster_config(self) -> ConnectionConfig:
        """Raise `BadUsage`: there is no cluster."""
        raise BadUsage(
            "an embedded store needs no worker. To run a cluster, pass a redis:// URL as "
            "--store (store=)."
        )

    def is_stored_at(self, path: FilePath) -> bool:
        """Return False, unless a subclass has a file."""
        return False

    def warm_up(self) -> None:
        """Load the kernels, and materialize every list so that reads between writes are fast."""
        from streamer.warmup import warm_up_kernels

        warm_up_kernels()
        with self.open_read_session() as (engine, _):
            engine.materialize_all_lists()
