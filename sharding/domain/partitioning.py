"""The mapping of users and input partitions to shards, and the sort order of ids.

This module must not import numpy: a client that only reads a stored list imports it.
"""

from collections.abc import Callable, Iterable
from hashlib import sha256
from zlib import crc32

KEY_LENGTH = 32  # characters in a history key
_CHECKSUM_LENGTH = 8  # leading characters of a history key: the user id's CRC-32, in hexadecimal


def get_shard(user: str, shard_count: int) -> int:
    """Return the shard that owns `user`, from 0 to `shard_count - 1`."""
    return crc32(user.encode()) % shard_count


def get_shards(users: Iterable[str], shard_count: int) -> list[int]:
    """Return `get_shard` of each user, without the cost of a Python call per user."""
    return [checksum % shard_count for checksum in map(crc32, map(str.encode, users))]


def get_history_key(user: str) -> str:
    """Return the key under which a store keeps the history of `user`.

    The key outlives `forget`, so it is a hash and not the id. It starts with the checksum that
    `get_shard` uses, so resharding can move a history without knowing the id.
    """
    encoded_id = user.encode()
    digest = sha256(encoded_id).hexdigest()[: KEY_LENGTH - _CHECKSUM_LENGTH]
    return f"{crc32(encoded_id):08x}{digest}"


def get_shard_of_key(key: str, shard_count: int) -> int:
    """Return the shard that owns the user whose history key is `key`."""
    return int(key[:_CHECKSUM_LENGTH], 16) % shard_count


def group_by_shard(
    keys: Iterable[str],
    shard_count: int,
    get_key_shard: Callable[[str, int], int] = get_shard,
) -> dict[int, list[str]]:
    """Group keys by the shard that owns them.

    Args:
        keys: User ids, or any keys that `get_key_shard` accepts.
        shard_count: The number of shards in the deployment.
        get_key_shard: Maps a key and `shard_count` to a shard. Pass `get_shard_of_key` for
            history keys.

    Returns:
        The keys of each shard that has any, in input order, duplicates included.
    """
    keys_by_shard: dict[int, list[str]] = {}
    for key in keys:
        keys_by_shard.setdefault(get_key_shard(key, shard_count), []).append(key)
    return keys_by_shard


def get_routing_shard(partition: int, shard_count: int) -> int:
    """Return the shard whose owner routes the records of an input partition."""
    return partition % shard_count


def get_item_stream_key(partition: int) -> int:
    """Return the key of an input partition's item changes in `ShardCheckpoint.sequence_numbers`.

    Rating events are deduplicated under `partition` itself. Item changes travel in separate
    messages, so they are deduplicated separately, under a negative key.
    """
    return ~partition


def get_id_sort_key(name: str) -> tuple[int, str]:
    """Return the sort key that breaks ties: length, then code points, so "9" precedes "10"."""
    return len(name), name
