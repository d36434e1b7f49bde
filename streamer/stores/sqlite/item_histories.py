"""The index from an item to its events, which a store has with the `recent` similarity.

It lets a short-lived process find an item's latest raters without reading every history. An item's
history has the format of a user's, with user ids in place of item ids. It is stored in segments,
one for each write of the table `histories`, so a write does not copy the earlier events.

Function-level imports keep numpy and numba out of a process that only reads a stored list.
"""

from collections.abc import Mapping, Sequence

from sharding.domain.constants import FORGET
from sharding.domain.partitioning import get_history_key
from sharding.domain.storage import WriteBatch
from streamer.stores.sqlite.connection import SqliteConnection
from streamer.stores.sqlite.tables import read_blobs, select_column
from streamer.stores.sqlite.values import check_blob, check_history

USERS_PER_CHUNK = 8192  # of a rebuild


def drop_index(connection: SqliteConnection) -> None:
    """Delete the index, if it exists."""
    connection.execute("DROP TABLE IF EXISTS item_histories")


def build_index(connection: SqliteConnection) -> None:
    """Create the index, from the histories as of the last checkpoint."""
    from sharding.domain.arrays import iter_chunks

    connection.execute("CREATE TABLE item_histories (id INTEGER PRIMARY KEY, name TEXT, data BLOB)")
    connection.execute("CREATE INDEX item_histories_by_name ON item_histories (name)")
    for users in iter_chunks(select_column(connection, "SELECT name FROM lists"), USERS_PER_CHUNK):
        _insert_segments(connection, _transpose_histories(_read_user_histories(connection, users)))


def update_index(connection: SqliteConnection, batch: WriteBatch) -> None:
    """Index the history changes of `batch`, before they are written to the table `histories`."""
    histories = batch.appended_histories | batch.replaced_histories
    if not histories:
        return
    keys = {user: get_history_key(user) for user in batch.authors}
    _remove_users(connection, [user for user in keys if keys[user] in batch.replaced_histories])
    new_events = {user: histories[key] for user, key in keys.items() if key in histories}
    _insert_segments(connection, _transpose_histories(new_events))


def read_item_history(connection: SqliteConnection, item: str) -> bytes:
    """Return an item's events. Those of one user are in order of arrival."""
    query = "SELECT data FROM item_histories WHERE name = ? ORDER BY id"
    return check_history(b"".join(map(check_blob, select_column(connection, query, item))))


def _remove_users(connection: SqliteConnection, users: Sequence[str]) -> None:
    """Rewrite the history of each item of `users` without their events."""
    from sharding.kernels.history_codec import remove_events

    for item in _transpose_histories(_read_user_histories(connection, users)):
        item_history = remove_events(read_item_history(connection, item), users)
        connection.execute("DELETE FROM item_histories WHERE name = ?", [item])
        if item_history:
            _insert_segments(connection, {item: item_history})


def _read_user_histories(connection: SqliteConnection, users: Sequence[str]) -> dict[str, bytes]:
    histories = read_blobs(connection, "histories", [get_history_key(user) for user in users])
    return dict(zip(users, map(check_history, histories), strict=True))


def _transpose_histories(histories: Mapping[str, bytes]) -> dict[str, bytes]:
    """Convert histories by user id to histories by item id, without the `forget` events."""
    from sharding.kernels import history_codec
    from sharding.kernels.id_table import IdVocabulary

    if not histories:
        return {}
    users = IdVocabulary()
    items = IdVocabulary()
    user_codes = users.intern_ids(list(histories))
    events, _ = history_codec.decode_histories(user_codes, list(histories.values()), items)
    events = events._replace(user=events.item, item=events.user).take(events.value != FORGET)
    segments = history_codec.encode_histories(events, users)
    return dict(zip(items.get_ids(segments.users), segments.data, strict=True))


def _insert_segments(connection: SqliteConnection, segments: Mapping[str, bytes]) -> None:
    query = "INSERT INTO item_histories (name, data) VALUES (?, ?)"
    connection.execute_many(query, sorted(segments.items()))
