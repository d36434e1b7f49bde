"""Item metadata: titles, categories and availability."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct, field

CATALOGUE_SHARD = 0  # the shard that orders and stores item changes


class Item(Struct, frozen=True, omit_defaults=True):
    """An item's metadata, or a partial update in which None leaves a field unchanged."""

    item: str = field(name="item")
    title: str | None = field(name="title", default=None)
    categories: tuple[str, ...] | None = field(name="categories", default=None)
    available: bool | None = field(name="available", default=None)

    def apply_change(self, change: "Item") -> "Item":
        """Return a copy in which the fields that `change` sets are replaced."""
        return Item(
            item=self.item,
            title=self.title if change.title is None else change.title,
            categories=self.categories if change.categories is None else change.categories,
            available=self.available if change.available is None else change.available,
        )


class Catalogue:
    """The metadata of all items, with indexes for queries.

    Attributes:
        version: The number of changes applied so far. The caller of `apply_changes` sets it.
        items: Metadata by item id.
        has_categories: Whether any item has ever had its categories set.
        titles: Titles by item id, with None for a missing or empty title.
        categories: Item ids by category. Read it with `get`: indexing inserts a missing key.
    """

    def __init__(self) -> None:
        self.version = 0
        self.items: dict[str, Item] = {}
        self.has_categories = False
        self.titles: dict[str, str | None] = {}
        self.categories: defaultdict[str, set[str]] = defaultdict(set)

    def apply_changes(self, changes: Iterable[Item]) -> list[Item]:
        """Apply partial updates in order.

        Args:
            changes: The updates. One for an unknown item id adds the item.

        Returns:
            The complete metadata of each item that a change modified, once per item.
        """
        modified_items = {}
        for change in changes:
            previous = self.items.get(change.item)
            updated = previous.apply_change(change) if previous else change
            if updated != previous:
                self._replace_item(previous, updated)
                modified_items[updated.item] = updated
        return list(modified_items.values())

    def _replace_item(self, previous: Item | None, updated: Item) -> None:
        if previous:
            for category in previous.categories or ():
                self.categories[category].discard(updated.item)
        for category in updated.categories or ():
            self.categories[category].add(updated.item)
        self.items[updated.item] = updated
        self.has_categories |= updated.categories is not None
        self.titles[updated.item] = updated.title or None
