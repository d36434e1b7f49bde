"""The links between merged users: rows of the table `extras`, so that any store can have them."""

from collections.abc import Mapping, Sequence

from streamer.stores.sqlite.connection import SqliteConnection
from streamer.stores.sqlite.tables import read_blobs, write_blobs
from streamer.stores.sqlite.values import check_blob

_PREFIX = "merge:"  # followed by the user id
_IS_LINK = "name >= 'merge:' AND name < 'merge;'"


def write_links(connection: SqliteConnection, links: Mapping[str, bytes]) -> None:
    """Store encoded links by user id. An empty value deletes a link."""
    write_blobs(connection, "extras", {_PREFIX + user: data for user, data in links.items()})


def find_links(connection: SqliteConnection, users: Sequence[str]) -> dict[str, bytes]:
    """Return the encoded link of each of `users` who has one."""
    if not has_links(connection):
        return {}
    links = read_blobs(connection, "extras", [_PREFIX + user for user in users])
    return {user: data for user, data in zip(users, links, strict=True) if data}


def read_all_links(connection: SqliteConnection) -> dict[str, bytes]:
    """Return every encoded link, by user id."""
    rows = connection.execute(f"SELECT name, data FROM extras WHERE {_IS_LINK}")
    return {name.removeprefix(_PREFIX): check_blob(data) for name, data in rows}


def has_links(connection: SqliteConnection) -> bool:
    """Return whether any user has been merged."""
    return bool(connection.get_value(f"SELECT EXISTS (SELECT 1 FROM extras WHERE {_IS_LINK})"))
