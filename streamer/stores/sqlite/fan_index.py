"""The index from a user to the users who have that user as a neighbour.

It lets a short-lived process apply a write without reading every neighbour list. A load or refresh
rebuilds the table `fans`, as does a checkpoint once many lists have changed. Neighbour lists that
change in between are recorded in `unindexed`.
"""

from collections.abc import Iterable, Mapping, Sequence

from sharding.domain.partitioning import get_history_key
from streamer.stores.sqlite.connection import SqliteConnection
from streamer.stores.sqlite.tables import read_blobs, select_column, select_in, write_blobs
from streamer.stores.sqlite.values import check_blob, check_neighbour_list, decode_row_ids

MAX_LOOKUP_USERS = 20  # the fans of more users have nearly all users as neighbours
# A lookup scans the unindexed lists. They are indexed when they exceed both of these limits.
MAX_UNINDEXED_LISTS = 10_000
MAX_UNINDEXED_FRACTION = 0.2


def find_fans(connection: SqliteConnection, users: Sequence[str]) -> list[str]:
    """Return a superset of the fans of `users`, possibly with duplicates."""
    if len(users) > MAX_LOOKUP_USERS:
        return select_column(connection, "SELECT name FROM neighbours")
    keys = [get_history_key(user) for user in users]
    row_ids = decode_row_ids(b"".join(read_blobs(connection, "fans", keys)))
    rows = select_in(connection, "SELECT name FROM neighbours WHERE id", row_ids)
    fans = [name for (name,) in rows]
    query = "SELECT name FROM unindexed CROSS JOIN neighbours USING (name) WHERE instr(data, ?)"
    for user in users:
        fans += select_column(connection, query, f"{user}\n".encode())
    return fans


def is_rebuild_due(connection: SqliteConnection) -> bool:
    """Return whether enough lists are unindexed to amortize a rebuild."""
    unindexed_count: int = connection.get_value("SELECT count(*) FROM unindexed")
    if unindexed_count <= MAX_UNINDEXED_LISTS:
        return False
    list_count: int = connection.get_value("SELECT count(*) FROM neighbours")
    return unindexed_count > MAX_UNINDEXED_FRACTION * list_count


def rebuild_index(connection: SqliteConnection) -> None:
    """Index every stored neighbour list."""
    # Imported here for start-up time: reading a stored list must not import numba.
    from sharding.engine.neighbour_lists import iter_fans_by_user

    rows = [
        (row_id, check_neighbour_list(check_blob(data)))
        for row_id, data in connection.execute("SELECT id, data FROM neighbours")
    ]
    connection.execute("DELETE FROM fans")
    connection.execute("DELETE FROM unindexed")
    fans = {get_history_key(user): row_ids.tobytes() for user, row_ids in iter_fans_by_user(rows)}
    write_blobs(connection, "fans", fans)


def mark_unindexed(connection: SqliteConnection, neighbour_lists: Mapping[str, bytes]) -> None:
    """Record that these users' neighbour lists changed. An empty value is a deleted list."""
    changed_users = [(user,) for user, data in neighbour_lists.items() if data]
    connection.execute_many("INSERT OR IGNORE INTO unindexed VALUES (?)", changed_users)
    deleted_users = [(user,) for user, data in neighbour_lists.items() if not data]
    connection.execute_many("DELETE FROM unindexed WHERE name = ?", deleted_users)


def delete_entries(connection: SqliteConnection, history_keys: Iterable[str]) -> None:
    """Delete the index entries of forgotten users."""
    connection.execute_many("DELETE FROM fans WHERE name = ?", [(key,) for key in history_keys])
