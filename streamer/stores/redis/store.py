"""One generation of a deployment in Redis, with reads and writes guarded by fencing tokens."""

import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from importlib.resources import files
from typing import Any

import msgspec

from sharding.domain.arrays import iter_chunks
from sharding.domain.catalogue import CATALOGUE_SHARD, Item
from sharding.domain.partitioning import KEY_LENGTH, get_shard_of_key, group_by_shard
from sharding.domain.storage import ShardCheckpoint, WriteBatch
from streamer.errors import StreamerError
from streamer.stores.redis import layout
from streamer.stores.redis.commands import MAX_KEYS_PER_COMMAND, Command, build_commands
from streamer.stores.redis.connection import HEARTBEAT_TTL_SECONDS, Deployment, RedisConnection

FENCED_READ = (files(__package__) / "fenced_read.lua").read_text()
FENCED_WRITE = (files(__package__) / "fenced_write.lua").read_text()
PROMOTE = (files(__package__) / "promote.lua").read_text()
TOKEN_BYTES = 12
INITIAL_TOKEN = b"new"  # of a shard that a load has just created
MODEL_CHUNK_BYTES = 2**24  # Redis limits the size of a value

_decode_checkpoint = msgspec.msgpack.Decoder(ShardCheckpoint).decode
_decode_item = msgspec.json.Decoder(Item).decode


class FencedError(Exception):
    """The shard has a newer owner, or Redis has lost writes. The owner must reload the shard."""


class ShardStateMissingError(StreamerError):
    """The generation's keys are not in Redis."""


class RedisStore:
    """A cluster's `Store`. Any method may raise an error of `RedisConnection.translate_error`.

    An instance keeps the fencing token of each shard that it writes, and every write replaces the
    token. Reading or writing such a shard raises `FencedError` if Redis has a different token.

    Args:
        connection: The connection, which the caller closes.
        deployment: The generation to access.
        staging: Whether lists go to keys of the generation until `publish_staged_lists`, so that
            clients continue to read those of the previous generation.
    """

    def __init__(
        self, connection: RedisConnection, deployment: Deployment, *, staging: bool = False
    ) -> None:
        self.connection = connection
        self.deployment = deployment
        self.settings = deployment.settings
        self.generation = deployment.generation
        self.shards = range(self.settings.shards)
        self._client = connection.client
        self._is_staging = staging
        self._prefix = f"{connection.name}:{deployment.generation}:"
        self._tokens: dict[int, bytes] = {}

    def get_key(self, shard: int, suffix: str) -> str:
        """Return this generation's key for a shard and a suffix of `layout`."""
        return layout.get_shard_key(self.connection.name, self.generation, shard, suffix)

    def _get_list_key(self, shard: int, suffix: str) -> str:
        if self._is_staging:
            return self.get_key(shard, suffix)
        return self.connection.get_public_key(shard, suffix)

    # Writes of a worker

    def acquire_shard(self, shard: int) -> ShardCheckpoint:
        """Become the shard's only writer by replacing its token, and return its checkpoint.

        Raises:
            ShardStateMissingError: Redis does not have the shard.
            FencedError: Another worker acquired the shard during this call.
        """
        self.read_checkpoints([shard])  # raises before the token would recreate a missing shard
        self.publish_staged_lists(shard)
        token = secrets.token_bytes(TOKEN_BYTES)
        self._tokens[shard] = token
        with self.connection.translate_errors():
            self._client.hset(self.get_key(shard, layout.STATE), layout.TOKEN_FIELD, token)
        values = self._read_hash_fields(layout.STATE, shard, [layout.CHECKPOINT_FIELD])
        return self._decode_checkpoints(values)[0]

    def commit_writes(self, writes: Mapping[int, WriteBatch]) -> None:
        """Apply each acquired shard's batch atomically, in one round trip.

        Raises:
            FencedError: A shard's token has changed. Other shards' batches may be applied.
        """
        pipeline = self._client.pipeline(transaction=False)
        for shard, batch in writes.items():
            next_token = secrets.token_bytes(TOKEN_BYTES)
            keys = [self.get_key(shard, layout.STATE)]
            arguments: list[str | bytes] = [self._tokens[shard], next_token]
            self._tokens[shard] = next_token
            for name, key, command_arguments in self._build_commands(shard, batch):
                keys.append(key)
                arguments += (name, b"%d" % len(command_arguments), *command_arguments)
            pipeline.execute_command("EVAL", FENCED_WRITE, len(keys), *keys, *arguments)
        with self.connection.translate_errors():
            if not all(pipeline.execute()):
                raise FencedError

    def verify_tokens(self, shards: Sequence[int]) -> None:
        """Raise `FencedError` if the token of one of the acquired `shards` has changed."""
        stored_tokens = self._read_shard_fields(shards, layout.STATE, layout.TOKEN_FIELD)
        if stored_tokens != [self._tokens[shard] for shard in shards]:
            raise FencedError

    def _build_commands(self, shard: int, batch: WriteBatch) -> Iterator[Command]:
        return build_commands(
            batch,
            get_key=partial(self.get_key, shard),
            get_list_key=partial(self._get_list_key, shard),
        )

    # Writes of a load

    def write_batch(self, shard: int, batch: WriteBatch) -> None:
        """Apply a batch of a load. The first batch creates the shard and marks it as staged."""
        if shard not in self._tokens:
            self._tokens[shard] = INITIAL_TOKEN
            state_key = self.get_key(shard, layout.STATE)
            with self.connection.translate_errors():
                self._client.hset(state_key, layout.TOKEN_FIELD, INITIAL_TOKEN)
                self._client.set(self.get_key(shard, layout.STAGED), b"")
        self.commit_writes({shard: batch})

    def publish_staged_lists(self, shard: int) -> None:
        """Move the lists that a load staged to the shard's public keys. Idempotent."""
        suffixes = (layout.LISTS, layout.POPULAR)
        keys = [self.get_key(shard, suffix) for suffix in (layout.STAGED, *suffixes)]
        keys += [self.connection.get_public_key(shard, suffix) for suffix in suffixes]
        with self.connection.translate_errors():
            self._client.eval(PROMOTE, len(keys), *keys)

    def revoke_tokens(self) -> None:
        """Delete every shard's state, so that no worker can write to this generation again."""
        with self.connection.translate_errors():
            for shard in self.shards:
                self._client.delete(self.get_key(shard, layout.STATE))

    # Reads

    def read_checkpoints(self, shards: Sequence[int]) -> dict[int, ShardCheckpoint]:
        """Return each shard's checkpoint, or raise `ShardStateMissingError` if one is missing."""
        values = self._read_shard_fields(shards, layout.STATE, layout.CHECKPOINT_FIELD)
        return dict(zip(shards, self._decode_checkpoints(values), strict=True))

    def read_user_ids(self, shard: int) -> list[str]:
        """Return the ids of the shard's users."""
        users = self._read_fenced(shard, "HKEYS", [self._get_list_key(shard, layout.LISTS)])
        return [user.decode() for user in users]

    def read_lists(self, shard: int) -> dict[str, bytes]:
        """Return the shard's stored lists by user id."""
        return dict(self._scan_hash(shard, self._get_list_key(shard, layout.LISTS)))

    def read_histories(self, keys: Sequence[str]) -> list[bytes]:
        """Return the encoded history for each history key."""

        def read_chunk(shard: int, chunk: list[str]) -> Any:
            prefix = self.get_key(shard, layout.HISTORY_PREFIX)
            return self._read_fenced(shard, "MGET", [prefix + key for key in chunk])

        keys_by_shard = group_by_shard(keys, len(self.shards), get_shard_of_key)
        return _gather_values(keys, keys_by_shard, read_chunk)

    def read_history_keys(self) -> list[str]:
        """Return every history key, by scanning the keyspace."""
        pattern = f"{self._prefix}*:{layout.HISTORY_PREFIX}*"
        with self.connection.translate_errors():
            keys = self._client.scan_iter(pattern, count=MAX_KEYS_PER_COMMAND)
            return list({key.decode().rpartition(":")[2] for key in keys})

    def read_neighbour_lists(self, users: Sequence[str]) -> list[bytes]:
        """Return each user's encoded neighbour list."""
        read_chunk = partial(self._read_hash_fields, layout.NEIGHBOURS)
        return _gather_values(users, group_by_shard(users, len(self.shards)), read_chunk)

    def read_subscribers(self, keys: Sequence[str]) -> list[bytes]:
        """Return the encoded set of subscribed shards for each history key."""
        keys_by_shard = group_by_shard(keys, len(self.shards), get_shard_of_key)
        read_chunk = partial(self._read_hash_fields, layout.SUBSCRIBERS)
        return _gather_values(keys, keys_by_shard, read_chunk)

    def read_event_provenance(self, shard: int) -> dict[str, bytes]:
        """Return all of the shard's `EventOrder` entries."""
        return dict(self._scan_hash(shard, self.get_key(shard, layout.EVENT_PROVENANCE)))

    def read_merge_links(self, shard: int) -> dict[str, bytes]:
        """Return the shard's encoded links, by user id."""
        return dict(self._scan_hash(shard, self.get_key(shard, layout.MERGE_LINKS)))

    def read_erasure_provenance(self) -> dict[str, bytes]:
        """Return the provenance of each user's last `forget`, by history key."""
        return {
            field: data
            for shard in self.shards
            for field, data in self.read_event_provenance(shard).items()
            if len(field) == KEY_LENGTH
        }

    def read_all_item_provenance(self) -> dict[str, bytes]:
        """Return the provenance of every item's last change, by item id."""
        key = self.get_key(CATALOGUE_SHARD, layout.ITEM_PROVENANCE)
        return dict(self._scan_hash(CATALOGUE_SHARD, key))

    def read_item_provenance(self, items: Sequence[str]) -> list[bytes]:
        """Return the provenance of each item's last change."""
        read_chunk = partial(self._read_hash_fields, layout.ITEM_PROVENANCE)
        return _gather_values(items, {CATALOGUE_SHARD: list(items)}, read_chunk)

    def read_fans(self, users: Sequence[str]) -> list[str]:
        """Return a superset of the fans of `users`, by scanning every neighbour list."""
        id_lines = [f"{user}\n".encode() for user in users]
        return [
            fan
            for shard in self.shards
            for fan, data in self._scan_hash(shard, self.get_key(shard, layout.NEIGHBOURS))
            if any(line in data for line in id_lines)
        ]

    def read_rater_candidates(self, items: Sequence[str]) -> None:
        """Return None: only the workers have an index by item."""

    def read_catalogue(self) -> tuple[int, list[Item]]:
        """Return the catalogue's version and its items."""
        key = self.get_key(CATALOGUE_SHARD, layout.ITEMS)
        fields = dict(_iter_pairs(self._read_fenced(CATALOGUE_SHARD, "HGETALL", [key])))
        version = int(fields.pop(layout.CATALOGUE_VERSION_FIELD.encode(), 0))
        return version, list(map(_decode_item, fields.values()))

    def read_catalogue_version(self) -> int:
        """Return the number of item changes so far."""
        field = layout.CATALOGUE_VERSION_FIELD
        return int(self._read_shard_fields([CATALOGUE_SHARD], layout.ITEMS, field)[0] or 0)

    def read_item_counts(self, shard: int) -> bytes:
        """Return the shard's encoded rating count per item."""
        return self._read_shard_fields([shard], layout.STATE, layout.ITEM_COUNTS_FIELD)[0] or b""

    def count_users(self) -> list[int]:
        """Return the number of users in each shard."""
        return self._execute_per_shard(
            self.shards,
            lambda pipeline, shard: pipeline.hlen(self._get_list_key(shard, layout.LISTS)),
        )

    # Models

    def read_model_revisions(self) -> dict[str, str]:
        """Return each trained model's revision, by name."""
        revisions = self._scan_hash(CATALOGUE_SHARD, self.get_key(CATALOGUE_SHARD, layout.MODELS))
        return {name: revision.decode() for name, revision in revisions}

    def read_model(self, name: str) -> bytes:
        """Return the serialized model `name`."""
        key = self.get_key(CATALOGUE_SHARD, layout.MODEL_PREFIX + name)
        with self.connection.translate_errors():
            return b"".join(self._client.lrange(key, 0, -1))

    def save_model(self, name: str, revision: str, data: bytes) -> None:
        """Store a model and its revision in one transaction."""
        key = self.get_key(CATALOGUE_SHARD, layout.MODEL_PREFIX + name)
        pipeline = self._client.pipeline(transaction=True)
        pipeline.delete(key)  # a Redis Cluster pipeline returns None here, so do not chain
        pipeline.rpush(key, *iter_chunks(data, MODEL_CHUNK_BYTES))
        pipeline.hset(self.get_key(CATALOGUE_SHARD, layout.MODELS), name, revision)
        with self.connection.translate_errors():
            pipeline.execute()

    # Heartbeats

    def send_heartbeat(self, shards: Sequence[int], worker_name: str | None) -> None:
        """Register `worker_name` for `shards` until the heartbeat expires. None unregisters."""
        pipeline = self._client.pipeline(transaction=False)
        for shard in shards:
            key = self.get_key(shard, layout.WORKER)
            if worker_name:
                pipeline.set(key, worker_name, ex=HEARTBEAT_TTL_SECONDS)
            else:
                pipeline.delete(key)
        with self.connection.translate_errors():
            pipeline.execute()

    def read_worker_names(self) -> list[str | None]:
        """Return the name of each shard's worker, or None for a shard without a heartbeat."""
        names = self._execute_per_shard(
            self.shards, lambda pipeline, shard: pipeline.get(self.get_key(shard, layout.WORKER))
        )
        return [name.decode() if name else None for name in names]

    # Command execution

    def _read_shard_fields(self, shards: Sequence[int], suffix: str, field: str) -> list[Any]:
        """Read the same hash field of each shard, without a fence."""
        return self._execute_per_shard(
            shards, lambda pipeline, shard: pipeline.hget(self.get_key(shard, suffix), field)
        )

    def _execute_per_shard(
        self, shards: Sequence[int], add_command: Callable[[Any, int], object]
    ) -> list[Any]:
        pipeline = self._client.pipeline(transaction=False)
        for shard in shards:
            add_command(pipeline, shard)
        with self.connection.translate_errors():
            return list(pipeline.execute())

    def _read_fenced(
        self, shard: int, command: str, keys: list[str], *arguments: str | bytes
    ) -> Any:
        """Check the shard's token and run a read command, atomically.

        A former owner must never read a newer owner's writes. Checking after the read is not
        enough: if Redis loses those writes, the former owner's token is valid again.
        """
        keys = [self.get_key(shard, layout.STATE), *keys]
        token = self._tokens.get(shard, b"")
        with self.connection.translate_errors():
            reply = self._client.eval(FENCED_READ, len(keys), *keys, token, command, *arguments)
        if reply is None:
            raise FencedError
        return reply

    def _read_hash_fields(self, suffix: str, shard: int, fields: list[str]) -> Any:
        return self._read_fenced(shard, "HMGET", [self.get_key(shard, suffix)], *fields)

    def _scan_hash(self, shard: int, key: str) -> Iterator[tuple[str, bytes]]:
        cursor = b"0"
        while True:
            cursor, reply = self._read_fenced(
                shard, "HSCAN", [key], cursor, "COUNT", str(MAX_KEYS_PER_COMMAND)
            )
            for field, value in _iter_pairs(reply):
                yield field.decode(), value
            if cursor == b"0":
                return

    def _decode_checkpoints(self, values: list[bytes]) -> list[ShardCheckpoint]:
        if not all(values):
            raise ShardStateMissingError(
                f"Redis at {self.connection.address} is missing the state of a shard of "
                f"{self.connection.name}. Unless a load has just replaced the deployment, "
                "restore Redis or load a snapshot."
            )
        return list(map(_decode_checkpoint, values))


def _gather_values(
    keys: Sequence[str],
    keys_by_shard: Mapping[int, list[str]],
    read_chunk: Callable[[int, list[str]], list[bytes | None]],
) -> list[bytes]:
    """Read the value of each key from its shard, since a command may not span hash tags."""
    values: dict[str, bytes | None] = {}
    for shard, shard_keys in keys_by_shard.items():
        for chunk in iter_chunks(shard_keys, MAX_KEYS_PER_COMMAND):
            values.update(zip(chunk, read_chunk(shard, chunk), strict=True))
    return [values[key] or b"" for key in keys]


def _iter_pairs(reply: list[bytes]) -> Iterator[tuple[bytes, bytes]]:
    """Pair the alternating fields and values of a hash reply."""
    return zip(reply[::2], reply[1::2], strict=True)
