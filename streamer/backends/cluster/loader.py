"""The creation of a cluster's deployment: a new generation of keys and topics, then the pointer."""

import logging
import secrets
from collections.abc import Callable, Mapping

from sharding.domain.partitioning import get_item_stream_key, get_routing_shard
from sharding.domain.provenance import OFFSET_SHIFT
from sharding.domain.settings import Settings
from sharding.domain.storage import Fingerprint, ShardCheckpoint, WriteBatch
from sharding.engine.event_processor import EventProcessor
from sharding.engine.state import Engine
from streamer.backends.cluster.backend import ClusterBackend
from streamer.backends.cluster.client_factory import DEFAULT_CLIENT_FACTORY, ClientFactory
from streamer.backends.cluster.input_plan import InputPlan, InputRequest, plan_input
from streamer.backends.cluster.pending_erasures import iter_pending_erasures
from streamer.backends.cluster.provenance import inherit_provenance
from streamer.config import ConnectionConfig
from streamer.errors import StreamerError
from streamer.kafka.topics import (
    INBOX_CONFIG,
    REJECTED_CONFIG,
    InputCheckpoint,
    TopicNames,
)
from streamer.kafka.truncation import get_start_fingerprints
from streamer.stores.base import FORMAT, Store, get_format
from streamer.stores.erasures import Erasures, read_erasures
from streamer.stores.redis import layout
from streamer.stores.redis.connection import Deployment
from streamer.stores.redis.generations import GenerationRegistry
from streamer.stores.redis.store import FencedError, RedisStore
from streamer.validation.mapping_options import DEBEZIUM, affects_records
from streamer.validation.options import MAX_SHARDS

log = logging.getLogger("streamer")


class ClusterLoader:
    """Creates a deployment. The constructor checks the servers, to fail before a file is read.

    Args:
        config: The location of the cluster.
        replace: Whether an existing deployment of the same name may be discarded.
        clients: The factory of the Redis and Kafka clients.

    Raises:
        StreamerError: A server is unavailable, Redis may evict keys, or a deployment exists and
            either `replace` is false or its workers are alive.
    """

    def __init__(
        self,
        config: ConnectionConfig,
        replace: bool,
        *,
        clients: ClientFactory = DEFAULT_CLIENT_FACTORY,
    ) -> None:
        self._config = config
        self._replace = replace
        self._clients = clients
        self._kafka = clients.connect_kafka(config)
        self._connection = clients.connect_redis(config)
        self._generations = GenerationRegistry(self._connection)
        try:
            self._connection.check_eviction_policy()
            self._open_replaced_store()
            with self._kafka.borrow_admin():  # raises if Kafka is unavailable
                pass
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Close the loader's clients. A backend that it returned has its own."""
        self._kafka.close()
        self._connection.close()

    def create_deployment(
        self,
        settings: Settings,
        populate_store: Callable[[Store, Erasures], EventProcessor],
        snapshot_input: InputCheckpoint | None,
        request: InputRequest,
        *,
        clear_erasures: bool = False,
        ignored_count: int = 0,
    ) -> ClusterBackend:
        """Build a new generation and activate it. Until then, clients read the previous one.

        Args:
            settings: The settings of the new deployment.
            populate_store: Writes the initial data to a store, applying the inherited erasures.
            snapshot_input: The input checkpoint of the snapshot that is being restored, if any.
            request: The topics, and where to start reading them. See `plan_input`.
            clear_erasures: Whether to discard the erasures of the replaced deployment.
            ignored_count: The number of records of the initial data that the mapping ignored.

        Returns:
            An open backend for the new deployment.

        Raises:
            BadUsage: `request` is invalid.
            StreamerError: The topic is unusable, or a later load has superseded this one.
        """
        plan = plan_input(
            self._kafka,
            request,
            default_topic=f"{self._config.name}.ratings",
            partition_count=settings.shards,
            reads_changes=settings.mapping.preset == DEBEZIUM,
            snapshot_input=snapshot_input,
            replace=self._replace,
        )
        erasures = {} if clear_erasures else self._read_inherited_erasures(plan)
        inherited_fingerprints: Mapping[int, Fingerprint] = {}
        if plan.snapshot_input and plan.is_resuming:
            inherited_fingerprints = plan.snapshot_input.fingerprints
        fingerprints = get_start_fingerprints(
            self._kafka, plan.inputs, plan.start_offsets, inherited_fingerprints
        )

        deployment = Deployment(
            generation=secrets.token_hex(4),
            settings=settings,
            topic=plan.topic,
            topic_id=plan.topic_id,
            columns={} if affects_records(settings.mapping) else plan.field_names,
            format=FORMAT if plan.source else get_format(settings),
            source=plan.source,
            overlap_end_offsets=plan.snapshot_input.overlap_end_offsets
            if plan.snapshot_input
            else {},
        )
        store = RedisStore(self._connection, deployment, staging=True)
        for abandoned_generation in self._generations.register_generation(deployment.generation):
            self._delete_generation(abandoned_generation)
        try:
            self._create_internal_topics(deployment)
            engine = populate_store(store, erasures).engine
            inherit_provenance(self._kafka, store, plan, self._open_replaced_store())
            _write_initial_checkpoints(store, engine, plan, fingerprints, ignored_count)
            replaced_store = self._open_replaced_store()
        except BaseException as error:
            self._delete_generation(deployment.generation)
            if isinstance(error, FencedError):
                raise self._build_superseded_error() from None
            raise

        # Outside the `try`: after a lost reply, the new generation may be the active one.
        self._activate_generation(store, replaced_store)
        return ClusterBackend(self._config, clients=self._clients)

    def _open_replaced_store(self) -> RedisStore | None:
        """Return the active deployment's store, if any. Raise if it must not be replaced."""
        deployment = self._connection.read_deployment()
        if deployment is None:
            return None
        if not self._replace:
            raise StreamerError(
                f"Redis at {self._connection.address} already has a deployment named "
                f"{self._config.name}. Pass --replace (replace=True) to discard it."
            )
        store = RedisStore(self._connection, deployment)
        if worker_names := sorted({name for name in store.read_worker_names() if name}):
            raise StreamerError(
                f"workers are alive ({', '.join(worker_names)}). "
                "Stop them before replacing the deployment."
            )
        return store

    def _read_inherited_erasures(self, plan: InputPlan) -> Erasures:
        """Return the replaced deployment's erasures, and those that the new one would skip."""
        replaced_store = self._open_replaced_store()
        if replaced_store is None:
            return {}
        end_offsets = plan.start_offsets if plan.topic == replaced_store.deployment.topic else {}
        # Kafka is read first, so that a `forget` that is applied concurrently is found in Redis.
        pending_erasures = list(
            iter_pending_erasures(
                self._kafka, self._config, replaced_store, end_offsets, self._clients
            )
        )
        erasures = read_erasures(replaced_store)
        for key, erased_at in pending_erasures:
            erasures[key] = max(erased_at, erasures.get(key, erased_at))
        return erasures

    def _create_internal_topics(self, deployment: Deployment) -> None:
        topic = deployment.topic
        topics = TopicNames.for_deployment(self._config.name, deployment.generation, topic)
        shard_count = deployment.settings.shards
        self._kafka.ensure_topic(topics.rejected, 1, REJECTED_CONFIG, replicate_like=topic)
        self._kafka.ensure_topic(topics.inbox, shard_count, INBOX_CONFIG, replicate_like=topic)

    def _activate_generation(self, store: RedisStore, replaced_store: RedisStore | None) -> None:
        """Switch the pointer and the public lists to `store`, and delete `replaced_store`."""
        if not self._generations.activate_deployment(store.deployment):
            self._delete_generation(store.generation)
            raise self._build_superseded_error()
        if replaced_store:
            replaced_store.revoke_tokens()
        for shard in store.shards:
            store.publish_staged_lists(shard)
        connection = self._connection
        with connection.translate_errors():
            for unused_shard in range(len(store.shards), MAX_SHARDS):
                connection.client.unlink(connection.get_public_key(unused_shard, layout.LISTS))
        if replaced_store:
            self._delete_generation(replaced_store.generation)

    def _delete_generation(self, generation: str) -> None:
        """Delete a generation's keys and inbox. A failure is logged, and the next load retries."""
        try:
            self._generations.delete_keys(generation)
            inbox = TopicNames.for_deployment(self._config.name, generation, "").inbox
            self._kafka.delete_topic(inbox)
            self._generations.unregister_generation(generation)
        except StreamerError as error:
            log.warning(
                "Generation %s still contains user ids and ratings (%s). "
                "The next load will retry its deletion",
                generation,
                error,
            )

    def _build_superseded_error(self) -> StreamerError:
        return StreamerError(f"a later load of {self._config.name} has superseded this one")


def _write_initial_checkpoints(
    store: RedisStore,
    engine: Engine,
    plan: InputPlan,
    fingerprints: Mapping[int, Fingerprint],
    ignored_count: int,
) -> None:
    """Store checkpoints which state that every record before the start offsets is applied."""
    start_offsets = plan.start_offsets
    sequence_numbers: dict[int, int] = {}
    for partition, offset in start_offsets.items():
        last_sequence_number = (offset << OFFSET_SHIFT) - 1
        sequence_numbers[partition] = last_sequence_number
        sequence_numbers[get_item_stream_key(partition)] = last_sequence_number
    for shard in store.shards:
        input_offsets = {
            partition: offset
            for partition, offset in start_offsets.items()
            if get_routing_shard(partition, len(store.shards)) == shard
        }
        checkpoint = ShardCheckpoint(
            store.settings,
            replay_end_offsets=plan.replay_end_offsets,
            sequence_numbers=sequence_numbers,
            input_offsets=input_offsets,
            ignored_count=ignored_count if shard == 0 else 0,
            has_full_replication=store.settings.is_recent,
            rating_count=engine.get_shard_rating_count(shard),
            input_fingerprints={
                partition: fingerprint
                for partition, fingerprint in fingerprints.items()
                if partition in input_offsets
            },
        )
        store.write_batch(shard, WriteBatch(checkpoint=checkpoint))
