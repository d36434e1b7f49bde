"""The translation of a `WriteBatch` into Redis commands."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import msgspec

from sharding.domain.arrays import iter_chunks
from sharding.domain.storage import WriteBatch
from streamer.stores.redis import layout

# Lua can unpack fewer than 8,000 values, and a long command blocks other clients.
MAX_KEYS_PER_COMMAND = 1000


class Command(NamedTuple):
    """A Redis command on a single key."""

    name: str
    key: str
    arguments: Sequence[str | bytes]


def build_commands(
    batch: WriteBatch, *, get_key: Callable[[str], str], get_list_key: Callable[[str], str]
) -> Iterator[Command]:
    """Yield the commands that store one shard's changes.

    Args:
        batch: The changes.
        get_key: Maps a suffix of `layout` to the shard's key.
        get_list_key: The same for the user lists and the popular list.
    """
    history_prefix = get_key(layout.HISTORY_PREFIX)
    for history_key, data in batch.replaced_histories.items():
        yield Command("SET", history_prefix + history_key, (data,))
    for history_key, data in batch.appended_histories.items():
        yield Command("APPEND", history_prefix + history_key, (data,))

    items = {item.item: msgspec.json.encode(item) for item in batch.items}
    if batch.catalogue_version:
        items[layout.CATALOGUE_VERSION_FIELD] = b"%d" % batch.catalogue_version
    state: dict[str, bytes] = {}
    if batch.checkpoint:
        state[layout.CHECKPOINT_FIELD] = msgspec.msgpack.encode(batch.checkpoint)
    if batch.item_counts:
        state[layout.ITEM_COUNTS_FIELD] = batch.item_counts
    for key, fields in (
        (get_key(layout.SUBSCRIBERS), batch.subscribers),
        (get_key(layout.NEIGHBOURS), batch.neighbours),
        (get_list_key(layout.LISTS), batch.lists),
        (get_key(layout.MERGE_LINKS), batch.merge_links),
        (get_key(layout.ITEMS), items),
        (get_key(layout.EVENT_PROVENANCE), batch.event_provenance),
        (get_key(layout.ITEM_PROVENANCE), batch.item_provenance),
        (get_key(layout.STATE), state),
    ):
        if fields:
            yield from _build_hash_commands(key, fields)

    if batch.popular_list:
        yield Command("SET", get_list_key(layout.POPULAR), (batch.popular_list,))


def _build_hash_commands(key: str, fields: Mapping[str, bytes]) -> Iterator[Command]:
    """Set the fields that have a value, and delete those whose value is empty."""
    pairs = [(field, value) for field, value in fields.items() if value]
    for chunk in iter_chunks(pairs, MAX_KEYS_PER_COMMAND):
        yield Command("HSET", key, list(chain.from_iterable(chunk)))
    deleted_fields = [field for field, value in fields.items() if not value]
    for deleted_chunk in iter_chunks(deleted_fields, MAX_KEYS_PER_COMMAND):
        yield Command("HDEL", key, deleted_chunk)
