"""Ordering item changes across input partitions: for each field, the later change wins."""

from collections.abc import Callable, Sequence

import msgspec

from sharding.distributed.messages import RoutedItemChanges
from sharding.domain.catalogue import Item
from sharding.domain.provenance import Provenance

# An item's stored value is the provenance of each field's last change, in this order.
FIELDS = ("title", "categories", "available")

_encode_provenances = msgspec.msgpack.Encoder().encode
_decode_provenances = msgspec.msgpack.Decoder(list[Provenance | None]).decode


class ItemOrder:
    """Tracks the last change to each field of each item.

    Args:
        read_provenance: Returns the stored provenance of each item id, or b"" if there is none.
    """

    def __init__(self, read_provenance: Callable[[Sequence[str]], list[bytes]]) -> None:
        self._read_provenance = read_provenance
        self._unsaved: dict[str, list[Provenance | None]] = {}  # by item id, then by field

    def resolve_changes(self, message: RoutedItemChanges, is_new: Sequence[bool]) -> list[Item]:
        """Decide which parts of a message's changes take effect.

        Args:
            message: The changes, in arrival order.
            is_new: For each change, False if it is a duplicate.

        Returns:
            The new changes, with None in each field that a later change has already set.
        """
        unread_ids = list({change.item for change in message.items} - self._unsaved.keys())
        for item_id, data in zip(unread_ids, self._read_provenance(unread_ids), strict=True):
            self._unsaved[item_id] = _decode_provenances(data) if data else [None] * len(FIELDS)
        rows = zip(message.items, message.get_provenances(), is_new, strict=True)
        return [
            self._resolve_change(change, provenance)
            for change, provenance, is_new_change in rows
            if is_new_change
        ]

    def drain_changes(self) -> dict[str, bytes]:
        """Return the provenance to store since the last call, by item id."""
        changes = {
            item_id: _encode_provenances(provenances)
            for item_id, provenances in self._unsaved.items()
        }
        self._unsaved.clear()
        return changes

    def _resolve_change(self, change: Item, provenance: Provenance) -> Item:
        last_changes = self._unsaved[change.item]
        for index, field in enumerate(FIELDS):
            if getattr(change, field) is None:
                continue
            last_change = last_changes[index]
            if last_change is None or _is_later(provenance, last_change):
                last_changes[index] = provenance
            else:
                change = msgspec.structs.replace(change, **{field: None})
        return change


def _is_later(change: Provenance, other: Provenance) -> bool:
    """Compare by offsets and barriers if they decide, and otherwise by record timestamps."""
    if change.partition == other.partition:
        return change.sequence_number > other.sequence_number
    if other.is_below(change.barrier):
        return True
    if change.is_below(other.barrier):
        return False
    if (change.barrier is None) != (other.barrier is None):
        # The change without a barrier was acknowledged after the other call began.
        return change.barrier is None
    return change.time >= other.time
