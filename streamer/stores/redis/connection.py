"""The connection to Redis, and the keys that do not change when a deployment is replaced."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlencode, urlsplit

import msgspec
import redis
from redis.backoff import NoBackoff
from redis.exceptions import MovedError, NoPermissionError, RedisClusterException
from redis.retry import Retry

from sharding.domain.partitioning import get_shard, group_by_shard
from sharding.domain.settings import Settings
from streamer.config import SourceTopic
from streamer.errors import BadUsage, StreamerError, Unavailable
from streamer.stores.base import FIRST_FORMAT, check_format
from streamer.stores.redis import layout

HEARTBEAT_TTL_SECONDS = 5  # the lifetime of a worker's heartbeat, and of its lease on a query
CONNECT_TIMEOUT_SECONDS = 2
MAX_CONNECTIONS = 1000
MAX_REASON_LENGTH = 200  # characters of a redis-py error that a message quotes
DEFAULT_PORT = 6379
CLIENT_ERRORS = (redis.RedisError, RedisClusterException, OSError)
FILE_OPTIONS = {"ssl_ca_certs", "ssl_certfile", "ssl_keyfile"}
# Inside a script, these errors can arrive as a plain ERR, which has no exception class.
READ_ONLY_PATTERN = re.compile(r"read ?only replica")
ACL_DENIAL_PATTERN = re.compile(r"ACL failure in script|The user executing the script can't")

log = logging.getLogger("streamer")
logging.getLogger("redis").addHandler(logging.NullHandler())


class Deployment(msgspec.Struct, frozen=True):
    """The pointer to the active generation, which a load writes last.

    Attributes:
        generation: The identifier in the generation's keys and in its inbox topic.
        settings: The settings of the load. Each shard's checkpoint has those of the last refresh.
        topic: The name of the input topic.
        topic_id: Kafka's id of that topic, which changes if the topic is recreated.
        columns: The field names of that topic's records, by role, in a deployment that predates
            `Settings.mapping`.
        format: The version of the stored format.
        source: The topic that the deployment only reads, if any.
        overlap_end_offsets: By input partition, the offset below which the restored snapshot may
            already have a record's events.
    """

    generation: str = msgspec.field(name="generation")
    settings: Settings = msgspec.field(name="settings")
    topic: str = msgspec.field(name="topic")
    topic_id: str = msgspec.field(name="topic_id")
    columns: dict[str, str] = msgspec.field(name="columns")
    format: int = msgspec.field(name="format", default=FIRST_FORMAT)
    source: SourceTopic | None = msgspec.field(name="source", default=None)
    overlap_end_offsets: dict[int, int] = msgspec.field(
        name="overlap_end_offsets", default_factory=dict
    )


class _FormatHeader(msgspec.Struct):
    """The only field of `Deployment` that every format version is certain to have."""

    format: int = msgspec.field(name="format")


class _ParsedUrl(NamedTuple):
    client_url: str  # without the option `cluster`, which redis-py does not know
    address: str  # HOST:PORT, without the password
    is_plaintext: bool
    is_cluster: bool


def _parse_url(url: str) -> _ParsedUrl:
    try:
        parts = urlsplit(url)
        if "@" in parts.path + parts.query + parts.fragment:
            raise ValueError  # a part of the password would be parsed as the host
        address = f"{parts.hostname or 'localhost'}:{parts.port or DEFAULT_PORT}"
        options = dict(parse_qsl(parts.query))
    except ValueError:
        raise BadUsage(
            "the store's URL must have the form redis://:PASSWORD@HOST:PORT, "
            "with any / ? # or @ in a value percent-encoded"
        ) from None
    for option in options.keys() & FILE_OPTIONS:
        if not os.access(options[option], os.R_OK):
            raise BadUsage(
                f"the store's URL has {option}={options[option]}, which is not a readable file"
            )
    is_cluster = options.pop("cluster", "false").lower() in ("true", "1", "yes")
    return _ParsedUrl(
        client_url=f"{parts.scheme}://{parts.netloc}{parts.path}?{urlencode(options)}",
        address=address,
        is_plaintext=parts.scheme == "redis",
        is_cluster=is_cluster,
    )


def _create_client(url: _ParsedUrl) -> Any:
    client_class: Any = redis.RedisCluster if url.is_cluster else redis.Redis
    return client_class.from_url(
        url.client_url,
        socket_connect_timeout=CONNECT_TIMEOUT_SECONDS,
        # One retry replaces a connection that was closed while idle. Writes tolerate the repeat.
        retry=Retry(NoBackoff(), 1, (redis.ConnectionError,)),
        max_connections=MAX_CONNECTIONS,
    )


class RedisConnection:
    """A thread-safe Redis client for one deployment. The constructor connects.

    Args:
        url: A redis:// or rediss:// URL. `?cluster=true` selects a Redis Cluster.
        name: The deployment's name, which prefixes every key.
        client: A substitute for the redis-py client that `url` describes.

    Raises:
        BadUsage: `url` is invalid, or names a file that cannot be read.
        StreamerError: The server is unavailable or rejects the credentials.
    """

    def __init__(self, url: str, name: str, *, client: Any = None) -> None:
        parsed_url = _parse_url(url)
        self.name = name
        self.deployment_key = f"{name}:deployment"
        self.address = parsed_url.address
        self.is_cluster = parsed_url.is_cluster
        self._may_require_tls = parsed_url.is_plaintext  # until the server has replied once
        with self.translate_errors():
            try:
                self.client: Any = _create_client(parsed_url) if client is None else client
                self.client.ping()
            except (TypeError, ValueError) as error:
                raise BadUsage(f"the store's URL has a bad option: {error}") from None
        self._may_require_tls = False

    def close(self) -> None:
        """Close the client's connections."""
        self.client.close()

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Re-raise a redis-py or socket error as the result of `translate_error`."""
        try:
            yield
        except CLIENT_ERRORS as error:
            raise self.translate_error(error) from None

    def translate_error(self, error: Exception) -> StreamerError:
        """Translate a redis-py error. After READONLY, also discard the pooled connections.

        Returns:
            `Unavailable` if a retry may succeed, `BadUsage` if the URL lacks `cluster=true`, and
            a plain `StreamerError` if authentication or authorization failed.
        """
        server = f"Redis at {self.address}"
        # A pipeline's error quotes its command, which may contain user data, before the reason.
        reason = str(error).rpartition("caused error: ")[2].partition("\n")[0][:MAX_REASON_LENGTH]
        cause = error.__cause__ or error
        if isinstance(cause, redis.AuthenticationError):
            return StreamerError(f"{server} rejected the password: check the store's URL")
        if isinstance(cause, NoPermissionError) or ACL_DENIAL_PATTERN.search(reason):
            return StreamerError(
                f"{server} denied permission ({reason}): grant the command and the keys "
                f"~{self.name}:* with ACL SETUSER. ACL LOG lists each denial"
            )
        if isinstance(cause, redis.ReadOnlyError) or READ_ONLY_PATTERN.search(reason):
            self._discard_connections()
            return Unavailable(
                f"{server} is a read-only replica: retry after a failover, "
                "or use the primary's address in the store's URL"
            )
        if "CERTIFICATE_VERIFY_FAILED" in reason:
            return Unavailable(
                f"{server} has a certificate that is not trusted for this host: "
                "check ?ssl_ca_certs=FILE in the store's URL"
            )
        if isinstance(error, MovedError) and not self.is_cluster:
            return BadUsage(f"{server} is a Redis Cluster: add ?cluster=true to the store's URL")
        if isinstance(error, redis.OutOfMemoryError):
            return Unavailable(f"{server} is out of memory: increase maxmemory")
        message = f"{server} is unavailable: {reason}"
        was_disconnected = "reset by peer" in reason or "closed by server" in reason
        if was_disconnected and self._may_require_tls:
            message += " (for TLS, use rediss://)"
        return Unavailable(message)

    def _discard_connections(self) -> None:
        """Force reconnection: a demoted primary keeps its existing connections open."""
        if not self.is_cluster:  # a cluster client follows MOVED instead
            pool = self.client.connection_pool
            pool.update_active_connections_for_reconnect()  # other threads finish their commands
            pool.disconnect(inuse_connections=False)

    def check_eviction_policy(self) -> None:
        """Raise `StreamerError` if a primary may evict keys. Only warn if INFO is denied."""
        options = {"target_nodes": "primaries"} if self.is_cluster else {}
        with self.translate_errors():
            try:
                info = self.client.info("memory", **options)
            except NoPermissionError:  # INFO is in the ACL category @dangerous
                log.warning(
                    "Cannot verify that maxmemory-policy is noeviction on Redis at %s: "
                    "the user lacks the permission +info",
                    self.address,
                )
                return
        node_infos = [info] if "used_memory" in info else info.values()
        for node_info in node_infos:
            policy = node_info.get("maxmemory_policy", "")
            if policy.startswith("allkeys"):
                raise StreamerError(
                    f"Redis at {self.address} may evict ratings (maxmemory-policy is {policy}): "
                    "set it to noeviction"
                )

    def read_deployment(self) -> Deployment | None:
        """Return the active deployment, or None if no load has finished.

        Raises:
            StreamerError: The deployment has a newer format than this version supports.
        """
        with self.translate_errors():
            data = self.client.get(self.deployment_key)
        if data is None:
            return None
        version = msgspec.json.decode(data, type=_FormatHeader).format
        check_format(version, f"the deployment {self.name} in Redis at {self.address}")
        return msgspec.json.decode(data, type=Deployment)

    def require_deployment(self) -> Deployment:
        """Return the active deployment, or raise `StreamerError` if there is none."""
        if deployment := self.read_deployment():
            return deployment
        raise StreamerError(
            f"Redis at {self.address} has no deployment named {self.name}: run `streamer load`"
        )

    def get_public_key(self, shard: int, suffix: str) -> str:
        """Return the key of `layout.LISTS` or `layout.POPULAR`, which has no generation."""
        return f"{self.name}:{{{shard}}}:{suffix}"

    def read_stored_list(self, user: str, shard_count: int) -> bytes:
        """Return the stored list of `user`, or b"" if the user is unknown."""
        key = self.get_public_key(get_shard(user, shard_count), layout.LISTS)
        try:  # cheaper than `translate_errors`, on the hottest read path
            return self.client.hget(key, user) or b""
        except CLIENT_ERRORS as error:
            raise self.translate_error(error) from None

    def read_stored_lists(self, users: Sequence[str], shard_count: int) -> list[bytes]:
        """Return `read_stored_list` of each user, in one round trip."""
        if len(users) == 1:
            return [self.read_stored_list(users[0], shard_count)]
        users_by_shard = group_by_shard(users, shard_count)
        pipeline = self.client.pipeline(transaction=False)
        documents: dict[str, bytes | None] = {}
        with self.translate_errors():
            for shard, shard_users in users_by_shard.items():
                pipeline.hmget(self.get_public_key(shard, layout.LISTS), shard_users)
            for shard_users, reply in zip(users_by_shard.values(), pipeline.execute(), strict=True):
                documents.update(zip(shard_users, reply, strict=True))
        return [documents[user] or b"" for user in users]

    def read_popular_list(self) -> bytes:
        """Return the stored list of the most rated items, or b"" if there is none yet."""
        key = self.get_public_key(layout.POPULAR_SHARD, layout.POPULAR)
        with self.translate_errors():
            return self.client.get(key) or b""
