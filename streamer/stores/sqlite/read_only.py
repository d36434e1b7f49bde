"""Reading a SQLite file without write access, and without creating files beside it.

Even in `mode=ro`, SQLite creates missing `-wal` and `-shm` files. That fails in a read-only
directory, and in a writable one leaves files that the store's owner cannot write.
"""

import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from threading import Lock

from streamer.errors import StreamerError, Unavailable

SHARED_LOCK_TIMEOUT_SECONDS = 5
RECOVERY_POLL_SECONDS = 0.01
_locked_paths: list[Path] = []  # an entry for each shared lock that this process holds
_locked_paths_lock = Lock()


def get_primary_error_code(error: sqlite3.Error) -> int:
    """Return the error's SQLite result code without its extended bits, or 0 if it has none."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def is_read_only(path: Path) -> bool:
    """Return whether `path` exists, and this process cannot write it or cannot create its WAL."""
    can_use_wal = _is_writable(path.parent) or _is_writable(Path(f"{path}-wal"))
    return os.path.exists(path) and not (can_use_wal and _is_writable(path))


@contextmanager
def connect_read_only(path: Path, timeout_seconds: float) -> Iterator[sqlite3.Connection]:
    """Open a connection for one statement or one transaction.

    Args:
        path: The absolute path of the file.
        timeout_seconds: The connection's busy timeout.

    Raises:
        Unavailable: A writer changed the file while the connection was open.
        StreamerError: The WAL has frames but no index.
    """
    with _hold_shared_lock(path):
        version = _get_file_version(path)
        if _has_wal_frames(path):
            if not os.path.exists(f"{path}-shm"):
                raise StreamerError(
                    f"{path} is read-only, and its -wal file cannot be read without a -shm file: "
                    "run `streamer status` on it once with write access"
                )
            with closing(_connect(path, "readonly_shm=1", timeout_seconds)) as database:
                _wait_for_wal_recovery(database)
                yield database
            return
        try:
            with closing(_connect(path, "immutable=1", timeout_seconds)) as database:
                yield database
        finally:  # a checkpoint does not wait for an immutable connection
            if _get_file_version(path) != version:
                raise Unavailable(f"{path} changed during a read without write access: retry")


@contextmanager
def _hold_shared_lock(path: Path) -> Iterator[None]:
    """Keep a writer that closes from checkpointing and deleting the WAL.

    In exclusive locking mode, a read-only connection takes the shared lock, fails to upgrade it
    before it opens the WAL, and keeps it. `fcntl` on a descriptor of our own is unsafe: closing
    that releases the POSIX locks of every connection in the process.
    """
    with _locked_paths_lock:
        # While this process holds another shared lock, the upgrade fails with SQLITE_BUSY.
        timeout_seconds = 0 if path in _locked_paths else SHARED_LOCK_TIMEOUT_SECONDS
        database = _connect(path, "readonly_shm=1", timeout_seconds)
        try:
            database.execute("PRAGMA locking_mode = EXCLUSIVE")
            database.execute("PRAGMA schema_version")
        except sqlite3.DatabaseError as error:
            if get_primary_error_code(error) not in (sqlite3.SQLITE_IOERR, sqlite3.SQLITE_BUSY):
                database.close()
                raise
        _locked_paths.append(path)
    try:
        yield
    finally:
        with _locked_paths_lock:
            _locked_paths.remove(path)
            database.close()


def _wait_for_wal_recovery(database: sqlite3.Connection) -> None:
    """A writer that opens the file rebuilds the WAL index, and read-only reads fail meanwhile."""
    deadline = time.monotonic() + SHARED_LOCK_TIMEOUT_SECONDS
    while True:
        try:
            database.execute("PRAGMA schema_version").fetchall()
            return
        except sqlite3.OperationalError as error:
            if (
                get_primary_error_code(error) != sqlite3.SQLITE_READONLY
                or time.monotonic() > deadline
            ):
                raise
        time.sleep(RECOVERY_POLL_SECONDS)


def _connect(path: Path, uri_parameter: str, timeout_seconds: float) -> sqlite3.Connection:
    uri = f"{path.as_uri()}?mode=ro&{uri_parameter}"
    return sqlite3.connect(uri, timeout=timeout_seconds, isolation_level=None, uri=True)


def _is_writable(path: Path) -> bool:
    return os.access(path, os.W_OK, effective_ids=os.access in os.supports_effective_ids)


def _has_wal_frames(path: Path) -> bool:
    with suppress(FileNotFoundError):
        return os.path.getsize(f"{path}-wal") > 0
    return False


def _get_file_version(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
