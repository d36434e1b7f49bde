"""The client of a cluster.

Function-level imports keep numpy, numba and kafka out of a process that only reads a stored list.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from threading import Lock
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from sharding.domain.catalogue import Item
from sharding.domain.input_mapping import InputMapping
from sharding.domain.partitioning import get_shard
from sharding.domain.query import Answer, Query
from sharding.domain.settings import Settings, get_latest_settings
from streamer.backends.base import BackendStatistics, BackendTraits
from streamer.backends.cluster.client_factory import DEFAULT_CLIENT_FACTORY, ClientFactory
from streamer.backends.stored_lists import answer_from_stored_list
from streamer.config import ConnectionConfig
from streamer.errors import StreamerError, Unavailable
from streamer.stores.base import check_generation
from streamer.stores.redis.connection import RedisConnection
from streamer.types import FilePath

if TYPE_CHECKING:
    from sharding.domain.events import Events
    from sharding.engine.fallback import ItemScores
    from sharding.engine.neighbour_lists import NeighbourList
    from sharding.engine.state import Engine
    from streamer.backends.cluster.kafka_gateway import KafkaGateway
    from streamer.kafka.topics import InputCheckpoint
    from streamer.stores.redis.store import RedisStore


class ClusterBackend:
    """A `Backend` that reads from Redis and writes to Kafka. It is safe to use after `fork()`.

    Args:
        config: The location of the cluster. Kafka is connected only when a call needs it.
        clients: The factory of the Redis and Kafka clients.

    Raises:
        StreamerError: Redis is unavailable, or has no deployment named `config.name`.
    """

    traits = BackendTraits(
        has_local_reads=False, defers_list_storage=False, description="the cluster"
    )

    def __init__(
        self, config: ConnectionConfig, *, clients: ClientFactory = DEFAULT_CLIENT_FACTORY
    ) -> None:
        self._config = config
        self._clients = clients
        self._reset_process_state()
        try:
            self._deployment = self._connection.require_deployment()
        except BaseException:
            self.close()
            raise
        _open_backends.add(self)

    def _reset_process_state(self) -> None:
        """Initialize the state that a forked child cannot share with its parent."""
        self._redis: RedisConnection | None = None
        self._kafka: KafkaGateway | None = None
        self._lock = Lock()  # guards `_kafka`
        self._catalogue_lock = Lock()  # guards `_catalogue_engine` and `_catalogue_generation`
        self._catalogue_engine: Engine | None = None
        self._catalogue_generation = ""

    @property
    def _connection(self) -> RedisConnection:
        if self._redis is None:
            self._redis = self._clients.connect_redis(self._config)
        return self._redis

    def write_events(self, events: Events | None, items: Sequence[Item]) -> None:
        """Write to the input topic, and block until Kafka acknowledges."""
        self._get_kafka_gateway().write_events(events, items)

    def get_mapping(self) -> InputMapping:
        """Read the mapping of the active generation."""
        return self._open_store().settings.mapping

    def add_ignored_count(self, record_count: int) -> None:
        """Send the count to the workers, since a writer needs no write access to Redis."""
        self._get_kafka_gateway().write_ignored_count(record_count)

    def execute_query(self, query: Query, timeout: float) -> Answer:
        """Answer from the stored list if possible, and otherwise through the user's worker."""
        return self.read_stored_answers([query])[0] or self._query_worker(query, timeout)

    def read_stored_answers(self, queries: Sequence[Query]) -> list[Answer | None]:
        """Answer from the stored lists, in one round trip if each of them fills its page."""
        connection = self._connection
        shard_count = self._deployment.settings.shards
        documents = connection.read_stored_lists([query.user for query in queries], shard_count)
        answers = [
            answer_from_stored_list(query, document, None, connection.read_popular_list)
            for query, document in zip(queries, documents, strict=True)
        ]
        if all(answers):
            return answers
        # Anything but a full page depends on settings, which `load --replace` may have changed.
        self._deployment = connection.require_deployment()
        settings = self._deployment.settings
        if settings.shards != shard_count:
            return self.read_stored_answers(queries)
        read_popular_list = cache(connection.read_popular_list)
        return [
            answer
            or answer_from_stored_list(query, document, settings.list_size, read_popular_list)
            for answer, query, document in zip(answers, queries, documents, strict=True)
        ]

    def _query_worker(self, query: Query, timeout: float) -> Answer:
        from streamer.stores.redis.query_queue import QueryQueue

        # Any worker can answer an anonymous session, so its last item only spreads the load.
        routing_id = query.user or "".join((query.session or ())[-1:])
        shard = get_shard(routing_id, self._deployment.settings.shards)
        queue = QueryQueue(self._connection, self._deployment.generation)
        if reply := queue.submit_query(shard, query, timeout, needs_ready_worker=query.at is None):
            return reply.get_answer()
        if query.at is None:
            return self._build_degraded_answer(query)
        if worker_name := self._open_store().read_worker_names()[shard]:
            raise Unavailable(
                f"worker {worker_name} did not reply within {timeout:g} s. "
                "Retry or increase --timeout (timeout=)."
            )
        raise Unavailable(
            f"this query needs a worker, but shard {shard} has none. Start `streamer worker`."
        )

    def _build_degraded_answer(self, query: Query) -> Answer:
        from streamer.backends.cluster.degraded import build_degraded_answer

        with self.open_catalogue_session() as (engine, store):
            return build_degraded_answer(engine, store, query)

    def score_fallback_items(self, engine: Engine) -> ItemScores:
        """Read the stored fallback list, since `engine` has no ratings."""
        from streamer.backends.cluster.degraded import read_stored_fallback

        return read_stored_fallback(self._open_store(), engine)

    def read_stored_lists(self) -> dict[str, bytes]:
        """Return every shard's stored lists, by user id."""
        store = self._open_store()
        return {
            user: document
            for shard in store.shards
            for user, document in store.read_lists(shard).items()
        }

    @contextmanager
    def open_read_session(self) -> Iterator[tuple[Engine, RedisStore]]:
        """Yield a new engine that loads from Redis on demand, and its store."""
        from sharding.engine.state import Engine

        store = self._open_store()
        checkpoints = store.read_checkpoints(store.shards).values()
        settings = get_latest_settings(checkpoint.settings for checkpoint in checkpoints)
        yield Engine(settings, store, store.shards), store
        store.read_checkpoints(store.shards)  # raises if a load has replaced the deployment

    @contextmanager
    def open_catalogue_session(self) -> Iterator[tuple[Engine, RedisStore]]:
        """Yield a cached engine that owns no shard and has the current catalogue."""
        from sharding.engine.state import Engine

        store = self._open_store()
        with self._catalogue_lock:
            engine = self._catalogue_engine
            if engine is None or self._catalogue_generation != store.generation:
                engine = Engine(store.settings, store, [])
                self._catalogue_engine = engine
                self._catalogue_generation = store.generation
            elif store.read_catalogue_version() > engine.catalogue.version:
                engine.reload_catalogue()
            yield engine, store

    @contextmanager
    def open_store_session(self) -> Iterator[RedisStore]:
        """Yield the store of the active generation."""
        yield self._open_store()

    def replace_neighbours(
        self,
        settings: Settings,
        users: list[str],
        erased_at: list[int],
        neighbour_lists: list[NeighbourList],
        generation: str,
    ) -> None:
        """Send the result of a refresh to the shards' inboxes."""
        gateway = self._get_kafka_gateway()
        with self._require_generation(gateway.store, generation):
            gateway.replace_neighbours(settings, users, erased_at, neighbour_lists)

    def save_model(self, name: str, revision: str, data: bytes, generation: str) -> None:
        """Store a trained model in Redis."""
        store = self._open_store()
        with self._require_generation(store, generation):
            store.save_model(name, revision, data)

    def get_statistics(self) -> BackendStatistics:
        """Sum the shards' checkpoints. Lags are None unless Kafka is configured."""
        from sharding.engine.item_counts import count_rated_items
        from streamer.results import ShardStatus

        store = self._open_store()
        checkpoints = store.read_checkpoints(store.shards)
        lags: Sequence[int | None] = [None] * len(checkpoints)
        if self._config.kafka or self._config.kafka_config:
            lags = self._get_kafka_gateway().compute_lags(checkpoints)
        item_count = count_rated_items(map(store.read_item_counts, store.shards))
        model_names = sorted(store.read_model_revisions())
        worker_names = store.read_worker_names()
        user_counts = store.count_users()
        return BackendStatistics(
            settings=get_latest_settings(
                checkpoint.settings for checkpoint in checkpoints.values()
            ),
            items=item_count,
            ratings=sum(checkpoint.rating_count for checkpoint in checkpoints.values()),
            rejected=sum(checkpoint.rejected_count for checkpoint in checkpoints.values()),
            models=model_names,
            shards=[
                ShardStatus(
                    shard=shard,
                    worker=worker_names[shard],
                    lag=lags[shard],
                    users=user_counts[shard],
                )
                for shard in store.shards
            ],
            topic=store.deployment.topic,
            source=store.deployment.source,
            ignored=sum(checkpoint.ignored_count for checkpoint in checkpoints.values()),
        )

    def read_dead_letters(self) -> list[dict[str, Any]]:
        """Return the records of the dead-letter topic."""
        return self._get_kafka_gateway().read_dead_letters()

    def get_input_checkpoint(self) -> InputCheckpoint:
        """Return the input offsets before which every event is in Redis."""
        return self._get_kafka_gateway().get_input_checkpoint()

    def get_cluster_config(self) -> ConnectionConfig:
        """Return the configuration that this backend was opened with."""
        return self._config

    def is_stored_at(self, path: FilePath) -> bool:
        """Return False: a cluster has no file."""
        return False

    def warm_up(self) -> None:
        """Connect to Kafka and prepare degraded answers. Lists can be served if either fails."""
        with suppress(StreamerError):
            self.write_events(None, ())
        with suppress(StreamerError):
            self._build_degraded_answer(Query(user="-"))

    def wait(self, timeout: float | None) -> None:
        """Block until the workers have applied every record that is in the input topic now."""
        self._get_kafka_gateway().wait(timeout)

    def close(self) -> None:
        """Close the Kafka and Redis clients."""
        if self._kafka:
            self._kafka.close()
        if self._redis:
            self._redis.close()

    @contextmanager
    def _require_generation(self, store: RedisStore, generation: str) -> Iterator[None]:
        """Raise if `generation` is replaced before or during a write to `store`."""
        check_generation(store, generation)
        yield
        check_generation(self._open_store(), generation)

    def _open_store(self) -> RedisStore:
        """Reread the deployment pointer, and return the store of the active generation."""
        from streamer.stores.redis.store import RedisStore

        self._deployment = self._connection.require_deployment()
        return RedisStore(self._connection, self._deployment)

    def _get_kafka_gateway(self) -> KafkaGateway:
        """Return the gateway of the active generation, creating it if necessary."""
        from streamer.backends.cluster.kafka_gateway import KafkaGateway

        store = self._open_store()
        with self._lock:
            if self._kafka and self._kafka.store.deployment != store.deployment:
                self._kafka.close()
                self._kafka = None
            if self._kafka is None:
                self._kafka = KafkaGateway(self._config, store, clients=self._clients)
            return self._kafka


_open_backends: WeakSet[ClusterBackend] = WeakSet()
# Never closed or garbage-collected: their sockets and epoll sets are shared with the parent
# process, and their locks may be held by threads that the child does not have.
_inherited_clients: list[object] = []


def _reset_backends_after_fork() -> None:
    for backend in _open_backends:
        _inherited_clients.extend((backend._redis, backend._kafka))
        backend._reset_process_state()


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=_reset_backends_after_fork)
