"""The schema of a SQLite store, and access to its tables of BLOBs by name.

The table and column names are part of the stored format.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from streamer.stores.sqlite.connection import SqliteConnection
from streamer.stores.sqlite.values import check_blob

MAX_PARAMETERS = 999  # of one statement, before SQLite 3.32
SCHEMA = {
    # `step` counts writes. The lists and histories reflect all writes up to `checkpoint`.
    # `item_changes` is the catalogue's version, and `scrub` is the vacuum request.
    "state": "settings BLOB, generation TEXT, step INT, checkpoint INT,"
    " item_changes INT, scrub INT",
    "journal": "step INTEGER PRIMARY KEY, data BLOB",
    "histories": "name TEXT PRIMARY KEY, data BLOB",
    "neighbours": "id INTEGER PRIMARY KEY, name TEXT UNIQUE, data BLOB",
    "fans": "name TEXT PRIMARY KEY, data BLOB",  # by history key: ids of `neighbours` rows
    "unindexed": "name TEXT PRIMARY KEY",  # users whose neighbour lists are newer than `fans`
    "lists": "name TEXT PRIMARY KEY, data BLOB",
    "items": "name TEXT PRIMARY KEY, data BLOB",
    "extras": "name TEXT PRIMARY KEY, data BLOB",  # the *_EXTRA rows, and a snapshot's metadata
    "models": "name TEXT PRIMARY KEY, stamp TEXT, data BLOB",  # `stamp` is the revision
}
ITEM_COUNTS_EXTRA = "tally"
POPULAR_LIST_EXTRA = "popular"
IGNORED_COUNT_EXTRA = "ignored"


def recreate_tables(connection: SqliteConnection) -> None:
    """Replace every table of `SCHEMA` with an empty one."""
    for table, columns in SCHEMA.items():
        connection.execute(f"DROP TABLE IF EXISTS {table}")
        connection.execute(f"CREATE TABLE {table} ({columns})")


def read_blobs(connection: SqliteConnection, table: str, names: Sequence[str]) -> list[bytes]:
    """Return the `data` of each name in `table`, or b"" for a name without a row."""
    blobs = dict(select_in(connection, f"SELECT name, data FROM {table} WHERE name", names))
    return [check_blob(blobs.get(name, b"")) for name in names]


def write_blobs(connection: SqliteConnection, table: str, blobs: Mapping[str, bytes]) -> None:
    """Set the `data` of each name in `table`. An empty value deletes the row."""
    if not blobs:
        return
    rows = [(name, data) for name, data in blobs.items() if data]
    connection.execute_many(f"REPLACE INTO {table} (name, data) VALUES (?, ?)", rows)
    deleted_names = [(name,) for name, data in blobs.items() if not data]
    connection.execute_many(f"DELETE FROM {table} WHERE name = ?", deleted_names)


def select_column(connection: SqliteConnection, query: str, *parameters: object) -> list[Any]:
    """Return the values of a query that selects one column."""
    return [value for (value,) in connection.execute(query, parameters)]


def select_in(connection: SqliteConnection, query: str, values: Sequence[object]) -> Iterator[Any]:
    """Yield the rows of `query IN (values)`, for any number of values."""
    # Not `iter_chunks`, whose module imports numpy: reading a stored list calls this.
    for start in range(0, len(values), MAX_PARAMETERS):
        chunk = values[start : start + MAX_PARAMETERS]
        placeholders = ",".join("?" * len(chunk))
        yield from connection.execute(f"{query} IN ({placeholders})", chunk)
