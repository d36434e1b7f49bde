"""The store of a `:memory:` deployment."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from sharding.domain.catalogue import Item
from sharding.domain.settings import Settings
from sharding.domain.storage import WriteBatch


class MemoryStore:
    """A `Store` in dictionaries. It is not thread-safe.

    Attributes:
        lists: The stored lists, by shard and then by user id.
    """

    generation = ""  # no load can replace it

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.lists: defaultdict[int, dict[str, bytes]] = defaultdict(dict)
        self._histories: dict[str, bytearray] = {}
        self._neighbour_lists: dict[str, bytes] = {}
        self._merge_links: defaultdict[int, dict[str, bytes]] = defaultdict(dict)
        self._subscribers: dict[str, bytes] = {}
        self._items: dict[str, Item] = {}
        self._catalogue_version = 0
        self._item_counts: dict[int, bytes] = {}
        self._models: dict[str, bytes] = {}
        self._model_revisions: dict[str, str] = {}

    def write_batch(self, shard: int, batch: WriteBatch) -> None:
        """Store one shard's changes."""
        self._histories |= {key: bytearray(data) for key, data in batch.replaced_histories.items()}
        for key, data in batch.appended_histories.items():
            self._histories.setdefault(key, bytearray()).extend(data)
        _update_table(self._neighbour_lists, batch.neighbours)
        _update_table(self.lists[shard], batch.lists)
        _update_table(self._merge_links[shard], batch.merge_links)
        self._subscribers |= batch.subscribers
        self._items |= {item.item: item for item in batch.items}
        if batch.catalogue_version:
            self._catalogue_version = batch.catalogue_version
        if batch.item_counts is not None:
            self._item_counts[shard] = batch.item_counts

    def read_user_ids(self, shard: int) -> list[str]:
        """Return the ids of the shard's users."""
        return list(self.lists[shard])

    def read_histories(self, keys: Sequence[str]) -> list[bytes]:
        """Return the encoded history for each history key."""
        return [bytes(self._histories.get(key, b"")) for key in keys]

    def read_history_keys(self) -> list[str]:
        """Return every history key."""
        return list(self._histories)

    def read_neighbour_lists(self, users: Sequence[str]) -> list[bytes]:
        """Return each user's encoded neighbour list."""
        return [self._neighbour_lists.get(user, b"") for user in users]

    def read_fans(self, users: Sequence[str]) -> list[str]:
        """Return every user who has neighbours, which is a superset of the fans of `users`."""
        return list(self._neighbour_lists)

    def read_rater_candidates(self, items: Sequence[str]) -> None:
        """Return None: there is no index by item."""

    def read_subscribers(self, keys: Sequence[str]) -> list[bytes]:
        """Return the encoded set of subscribed shards for each history key."""
        return [self._subscribers.get(key, b"") for key in keys]

    def read_event_provenance(self, shard: int) -> dict[str, bytes]:
        """Return no entries: there is no input topic."""
        return {}

    def read_item_provenance(self, items: Sequence[str]) -> list[bytes]:
        """Return b"" for each item: there is no input topic."""
        return [b""] * len(items)

    def read_erasure_provenance(self) -> dict[str, bytes]:
        """Return no entries: there is no input topic."""
        return {}

    def read_merge_links(self, shard: int) -> dict[str, bytes]:
        """Return the shard's encoded links, by user id."""
        return dict(self._merge_links[shard])

    def read_catalogue(self) -> tuple[int, list[Item]]:
        """Return the catalogue's version and its items."""
        return self._catalogue_version, list(self._items.values())

    def read_item_counts(self, shard: int) -> bytes:
        """Return the shard's encoded rating count per item."""
        return self._item_counts.get(shard, b"")

    def read_model_revisions(self) -> dict[str, str]:
        """Return each trained model's revision, by name."""
        return dict(self._model_revisions)

    def read_model(self, name: str) -> bytes:
        """Return the serialized model `name`."""
        return self._models[name]

    def save_model(self, name: str, revision: str, data: bytes) -> None:
        """Store a model and its revision."""
        self._models[name] = data  # first, so that no reader sees a revision without its model
        self._model_revisions[name] = revision


def _update_table(table: dict[str, bytes], changes: Mapping[str, bytes]) -> None:
    """Apply `changes` to `table`. An empty value deletes its key."""
    table.update(changes)
    for key in [key for key, data in changes.items() if not data]:
        del table[key]
