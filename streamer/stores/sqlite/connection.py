"""A connection to a SQLite file that threads share, and that reconnects after `fork()`."""

import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from streamer.errors import StreamerError, Unavailable
from streamer.stores.fork_lock import ForkLock
from streamer.stores.sqlite.read_only import connect_read_only, get_primary_error_code, is_read_only

BUSY_TIMEOUT_SECONDS = 60


class SqliteConnection(ForkLock):
    """A lazily opened connection to the file at `path`.

    Every method raises `StreamerError` for a SQLite error, and `Unavailable` for a busy file.

    `with connection:` excludes other threads. No SQLite handle may be open across a fork: POSIX
    locks are not inherited, but SQLite's per-process record of them is, so even a new handle in
    the child would hold no lock.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._absolute_path = Path(os.path.realpath(path))  # the working directory may change
        self._handle: sqlite3.Connection | None = None
        self._open_mode = "rwc"
        self._is_in_wal_mode = False
        self._use_count = 0
        self._unusable_reason = ""
        super().__init__()

    def execute(self, query: str, parameters: Sequence[object] = ()) -> list[Any]:
        """Run one statement, and return its rows."""
        with self._use_handle() as handle:
            return handle.execute(query, parameters).fetchall()

    def execute_many(self, query: str, rows: Iterable[Sequence[object]]) -> None:
        """Run one statement for each of `rows`."""
        with self._use_handle() as handle:
            handle.executemany(query, rows)

    def get_value(self, query: str) -> Any:
        """Return the first column of the first row."""
        return self.execute(query)[0][0]

    @contextmanager
    def open_transaction(self, *, write: bool) -> Iterator[None]:
        """Commit at the end of the block, or roll back if it raises."""
        with self._use_handle(write=write) as handle:
            if write and not self._is_in_wal_mode:  # a new file, or a snapshot
                handle.execute("PRAGMA journal_mode = WAL")
                self._is_in_wal_mode = True
            handle.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            try:
                yield
                handle.execute("COMMIT")
            except BaseException:
                handle.rollback()
                raise

    @contextmanager
    def limit_busy_timeout(self, timeout_seconds: float) -> Iterator[None]:
        """Within the block, a write waits at most `timeout_seconds` for other connections."""
        with self._use_handle(write=True) as handle:
            handle.execute(f"PRAGMA busy_timeout = {timeout_seconds * 1000:.0f}")
            try:
                yield
            finally:
                handle.execute(f"PRAGMA busy_timeout = {BUSY_TIMEOUT_SECONDS * 1000}")

    def close(self) -> None:
        """Close the handle. Any later statement raises."""
        with self:
            self._unusable_reason = "it is closed"
            self._disconnect()

    def prepare_fork(self) -> None:
        """Close the handle unless it is in use. The next statement reopens it."""
        self._disconnect()

    def finish_fork_in_child(self) -> None:
        """Disable this connection in the child if it inherited an open handle."""
        if self._use_count:
            self._unusable_reason = "this process was forked inside one of its transactions"

    def _disconnect(self) -> None:
        if self._handle and not self._use_count:
            self._handle.close()
            self._handle = None

    @contextmanager
    def _use_handle(self, *, write: bool = False) -> Iterator[sqlite3.Connection]:
        with self:
            if self._unusable_reason:
                raise StreamerError(f"cannot use {self.path} as a store: {self._unusable_reason}")
            self._use_count += 1
            try:
                if self._handle or not is_read_only(self._absolute_path):
                    self._handle = self._handle or self._connect()
                    yield self._handle
                elif write:
                    raise StreamerError(
                        f"cannot write {self.path}: it or its directory is read-only for this user"
                    )
                else:
                    with connect_read_only(self._absolute_path, BUSY_TIMEOUT_SECONDS) as handle:
                        self._handle = handle
                        try:
                            yield handle
                        finally:
                            self._handle = None
            except sqlite3.DatabaseError as error:
                raise self._translate_error(error) from error
            finally:
                self._use_count -= 1

    def _connect(self) -> sqlite3.Connection:
        handle = sqlite3.connect(
            f"{self._absolute_path.as_uri()}?mode={self._open_mode}",
            timeout=BUSY_TIMEOUT_SECONDS,
            isolation_level=None,
            check_same_thread=False,
            uri=True,
        )
        self._open_mode = "rw"  # a reconnect must not recreate a deleted file
        try:
            handle.execute("PRAGMA synchronous = FULL")
            # On macOS, fsync leaves data in the drive cache.
            handle.execute("PRAGMA fullfsync = ON")
        except BaseException:
            handle.close()
            raise
        return handle

    def _translate_error(self, error: sqlite3.DatabaseError) -> StreamerError:
        error_code = get_primary_error_code(error)
        if error_code == sqlite3.SQLITE_BUSY:
            return Unavailable(f"{self.path} is locked by another process. Retry later.")
        hint = ""
        if error_code in (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY):
            hint = (
                ". Check this user's permissions on it, its directory and its -wal and -shm files"
            )
        return StreamerError(f"cannot use {self.path} as a store: {error}{hint}")
