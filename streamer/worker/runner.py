"""The lifecycle of a worker process: follows deployments and assignments, and retries outages."""

import gc
import logging
from contextlib import closing
from threading import Event

from kafka import TopicPartition

from sharding.distributed.messages import UnsupportedMessageVersionError
from streamer.clock import SYSTEM_CLOCK, Clock, IntervalTimer
from streamer.config import ConnectionConfig
from streamer.errors import StreamerError, Unavailable
from streamer.kafka.client import KafkaClients
from streamer.kafka.topics import TopicNames
from streamer.stores.redis.connection import Deployment, RedisConnection
from streamer.stores.redis.store import FencedError, RedisStore, ShardStateMissingError
from streamer.worker.group_membership import GroupMembership
from streamer.worker.main_loop import MainLoop, release_free_memory
from streamer.worker.metrics import WorkerMetrics
from streamer.worker.query_server import QueryServer
from streamer.worker.shard_worker import ShardWorker
from streamer.worker.transport import KafkaTransport

log = logging.getLogger("streamer.worker")

MIN_BACKOFF_SECONDS = 0.25
MAX_BACKOFF_SECONDS = 5.0
DEPLOYMENT_CHECK_INTERVAL_SECONDS = 1
ASSIGNMENT_CHECK_INTERVAL_SECONDS = 0.05


class WorkerRunner:
    """Runs a `ShardWorker` for each assignment of each generation of a deployment.

    Args:
        connection_config: The addresses of Redis and Kafka, and the deployment's name.
        metrics: Receives the statistics of all assignments.
        stop_event: Set it, from any thread, to make `run` return.
        clock: The time source for periodic tasks.
    """

    def __init__(
        self,
        connection_config: ConnectionConfig,
        metrics: WorkerMetrics,
        stop_event: Event,
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        self._connection_config = connection_config
        self._metrics = metrics
        self._stop_event = stop_event
        self._clock = clock
        self._backoff_seconds = MIN_BACKOFF_SECONDS

    def run(self) -> None:
        """Run until `stop_event` is set. Outages are retried with exponential backoff.

        Raises:
            StreamerError: A failure that a retry cannot fix, such as a truncated topic.
        """
        config = self._connection_config
        while not self._stop_event.is_set():
            try:
                with closing(RedisConnection(config.store, config.name)) as connection:
                    connection.check_eviction_policy()
                    if not (deployment := connection.read_deployment()):
                        raise Unavailable(
                            f"Redis has no deployment named {config.name!r}: run `streamer load`"
                        )
                    self._run_generation(connection, deployment)
            except Unavailable as error:
                self._wait_before_retry(str(error))
            except UnsupportedMessageVersionError as error:
                raise StreamerError(str(error)) from None

    def _run_generation(self, connection: RedisConnection, deployment: Deployment) -> None:
        """Run the assignments of one generation, until `load --replace` starts another."""
        topics = TopicNames.for_deployment(
            connection.name, deployment.generation, deployment.topic, deployment.source
        )
        kafka = KafkaClients(self._connection_config)
        with (
            closing(KafkaTransport(kafka, topics, deployment.topic_id)) as transport,
            closing(GroupMembership(kafka, topics)) as membership,
            closing(QueryServer(RedisStore(connection, deployment), membership)) as query_server,
        ):
            check_timer = IntervalTimer(DEPLOYMENT_CHECK_INTERVAL_SECONDS, self._clock)
            while not self._stop_event.is_set():
                try:
                    if check_timer.restart_if_due() and connection.read_deployment() != deployment:
                        return
                    if membership.shards:
                        self._run_assignment(
                            RedisStore(connection, deployment), transport, membership, query_server
                        )
                    else:
                        self._stop_event.wait(ASSIGNMENT_CHECK_INTERVAL_SECONDS)
                except FencedError:
                    self._wait_before_retry("A shard has a newer owner, or Redis has lost writes")
                except (Unavailable, ShardStateMissingError) as error:
                    transport.close()
                    self._wait_before_retry(str(error))
                finally:
                    query_server.detach_worker()
                    self._metrics.record_unload()

    def _run_assignment(
        self,
        store: RedisStore,
        transport: KafkaTransport,
        membership: GroupMembership,
        query_server: QueryServer,
    ) -> None:
        """Load the assigned shards and process them until the assignment changes."""
        gc.collect()  # frees the previous assignment's state before this one is loaded
        started_at = self._clock.get_monotonic_seconds()
        assignment = membership.get_assignment()
        if not assignment.shards:
            return
        transport.fetch_input_partitions()  # if Kafka is unavailable, fail before loading
        worker = ShardWorker(store, transport, assignment.shards, self._clock)
        worker.start()
        query_server.attach_worker(worker)
        release_free_memory()
        log.info(
            "Assigned shards %s, loaded in %.1f s",
            ", ".join(map(str, assignment.shards)),
            self._clock.get_monotonic_seconds() - started_at,
        )
        self._metrics.record_load(len(assignment.shards))

        def is_assigned() -> bool:
            return membership.assignment_epoch == assignment.epoch and not self._stop_event.is_set()

        def record_progress(offsets: dict[TopicPartition, int]) -> None:
            self._backoff_seconds = MIN_BACKOFF_SECONDS
            membership.commit_offsets(offsets)

        main_loop = MainLoop(
            worker,
            transport=transport,
            metrics=self._metrics,
            clock=self._clock,
            on_progress=record_progress,
        )
        main_loop.run_while(is_assigned)

    def _wait_before_retry(self, reason: str) -> None:
        log.warning("%s. Retrying in %.1f s", reason, self._backoff_seconds)
        self._stop_event.wait(self._backoff_seconds)
        self._backoff_seconds = min(2 * self._backoff_seconds, MAX_BACKOFF_SECONDS)
