"""Removing erased data from a SQLite file, which leaves old bytes in free pages and in the WAL.

The column `state.scrub` is positive while the file needs VACUUM, negative while only the WAL needs
truncating, and else 0. Its magnitude is random, so that finishing one request clears no later one.
"""

import secrets
from contextlib import suppress

from streamer.errors import StreamerError, Unavailable
from streamer.stores.sqlite.connection import SqliteConnection

# A truncating checkpoint blocks writers while it waits for readers.
BUSY_TIMEOUT_SECONDS = 0.1


def request_vacuum(connection: SqliteConnection) -> None:
    """Record, in the current transaction, that it erases data."""
    connection.execute("UPDATE state SET scrub = ?", [secrets.randbits(62) + 1])


def try_vacuum(connection: SqliteConnection) -> bool:
    """Remove any erased bytes.

    Returns:
        Whether none remain. False means that another connection blocked the vacuum, or has
        requested a new one.

    Raises:
        StreamerError: The vacuum failed, for example on a full disk. The request remains.
    """
    try:
        if request := _get_request(connection):
            with connection.limit_busy_timeout(BUSY_TIMEOUT_SECONDS):
                if request > 0:
                    _rewrite_file(connection)
                    _replace_request(connection, request, -request)
                if not _truncate_wal(connection):
                    return False
                _replace_request(connection, -abs(request), 0)
                return not _get_request(connection)
    except Unavailable:
        return False
    except StreamerError as error:
        raise StreamerError(
            f"every write is stored, but erased data remains in {connection.path}, because VACUUM "
            f"failed ({error}). It needs twice the file's size in free space; `wait` retries it"
        ) from error
    return True


def _rewrite_file(connection: SqliteConnection) -> None:
    try:
        connection.execute("VACUUM")
    except StreamerError:
        with suppress(StreamerError):
            _truncate_wal(connection)  # frees the disk space of a partial copy
        raise


def _truncate_wal(connection: SqliteConnection) -> bool:
    is_busy = connection.get_value("PRAGMA wal_checkpoint(TRUNCATE)")
    return not is_busy


def _get_request(connection: SqliteConnection) -> int:
    return int(connection.get_value("SELECT scrub FROM state"))


def _replace_request(connection: SqliteConnection, old_value: int, new_value: int) -> None:
    connection.execute("UPDATE state SET scrub = ? WHERE scrub = ?", [new_value, old_value])
