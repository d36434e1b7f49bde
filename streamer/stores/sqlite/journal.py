"""The in-memory copy of a SQLite store's journal: the writes since the last checkpoint."""

import msgspec


class JournalEntry(msgspec.Struct, array_like=True):
    """One write, as a row of the journal. The field order is part of the stored format.

    Attributes:
        appended_histories: The new events, by history key.
        authors: The ids of the users whose histories changed.
        neighbour_list_users: The ids of the users whose neighbour lists changed.
        items_changed: Whether the catalogue changed.
    """

    appended_histories: dict[str, bytes]
    authors: list[str]
    neighbour_list_users: list[str]
    items_changed: bool


class Journal:
    """Journal entries in write order, with a lazily built index of their events.

    Attributes:
        entries: The entries. Callers may only append.
    """

    def __init__(self) -> None:
        self.entries: list[JournalEntry] = []
        self._deltas_by_key: dict[str, list[bytes]] = {}
        self._indexed_count = 0  # of the entries that `_deltas_by_key` includes

    def get_authors(self) -> list[str]:
        """Return the distinct ids of the users whose histories the entries change."""
        return list(dict.fromkeys(user for entry in self.entries for user in entry.authors))

    def get_history_deltas(self) -> dict[str, list[bytes]]:
        """Return the encoded events to append to each stored history, by history key."""
        for entry in self.entries[self._indexed_count :]:
            for key, delta in entry.appended_histories.items():
                self._deltas_by_key.setdefault(key, []).append(delta)
        self._indexed_count = len(self.entries)
        return self._deltas_by_key

    def discard_history_deltas(self, key: str) -> None:
        """Exclude the events so far of a replaced history from `get_history_deltas`."""
        self.get_history_deltas().pop(key, None)
