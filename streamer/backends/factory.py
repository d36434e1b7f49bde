"""Selection of the backend for a connection configuration."""

from pathlib import Path

from streamer.backends.base import Backend
from streamer.config import MEMORY_STORE, ConnectionConfig
from streamer.errors import StreamerError


def open_backend(config: ConnectionConfig) -> Backend:
    """Open a deployment that `load` has created.

    Args:
        config: The location of the deployment: a Redis URL or the path of a SQLite file.

    Raises:
        StreamerError: There is no deployment at that location, or it cannot be read.
    """
    # Imported here for start-up time: each mode loads only its own client library.
    if config.is_cluster:
        from streamer.backends.cluster.backend import ClusterBackend

        return ClusterBackend(config)
    from streamer.backends.sqlite import SqliteBackend
    from streamer.stores.sqlite.store import SqliteStore, may_exist

    if config.store != MEMORY_STORE and may_exist(config.store):
        store = SqliteStore(Path(config.store))
        if store.is_loaded():
            return SqliteBackend(store)
        store.close()
    raise StreamerError(f"there is no deployment at {config.store}: run `streamer load` first")
