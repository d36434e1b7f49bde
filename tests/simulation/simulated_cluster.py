"""One simulated deployment: fake servers, workers, clients, and the scheduler that runs them."""

from collections import defaultdict
from contextlib import contextmanager, suppress
from itertools import count
from typing import NamedTuple

import msgspec
from greenlet import getcurrent

from sharding.domain.partitioning import get_shard
from sharding.domain.settings import RECENT
from streamer.backends.cluster.input_plan import InputRequest
from streamer.backends.cluster.loader import ClusterLoader
from streamer.clock import get_time_ms
from streamer.errors import BadUsage, Unavailable
from streamer.kafka.barrier_header import encode_barrier
from streamer.kafka.topics import TopicNames
from streamer.operations.refresh import refresh_neighbours
from streamer.operations.snapshot import export_snapshot
from streamer.operations.store_builder import StoreBuilder
from streamer.stores.redis.store import RedisStore
from streamer.validation.mapping_options import build_mapping
from streamer.validation.records import RecordParser
from streamer.worker.transport import KafkaTransport
from tests.simulation.fake_clients import (
    CONNECTION_CONFIG,
    SimulatedClientFactory,
    replace_consumer_hooks,
)
from tests.simulation.fake_kafka import FakeKafka
from tests.simulation.fake_redis import FakeRedis
from tests.simulation.faults import Fault, FaultInjector
from tests.simulation.scheduler import Process
from tests.simulation.simulated_worker import MAX_STEPS, SimulatedWorker
from tests.support.reference import Reference

INPUT_TOPIC = "ratings"
SOURCE_TOPIC = "site"
FIRST_TIMESTAMP_MS = 10**12  # of input records
CLOCK_SKEW_MS = 60_000  # of producers other than the product's own client
FUTURE_LEAD_MS = 12 * 3_600_000  # of a future-dated event over the wall clock
EXTRA_BURST_STEPS = (0, 0, 3, 10, 30)  # a burst is one step and a random choice of these
TIMEOUT_PROBABILITY = 0.1  # that the scheduler also considers blocked processes
MAX_DRAIN_ROUNDS = 1000
SITE_MAPPING = build_mapping("user=by,time=at,item=products[].id,rating=products[].stars")


class WriteLoss(NamedTuple):
    """One loss of a shard's last writes."""

    shard: int
    write_count: int  # of Redis at that moment, which makes the loss unique


def _build_site_record(rating):
    return {
        "by": rating["user"],
        "at": rating["time"],
        "products": [{"id": rating["item"], "stars": rating["rating"]}],
    }


def _ignore_progress(*_):
    pass


class SimulatedCluster:
    """A loaded deployment. It has no workers until `start_worker` is called.

    Args:
        monkeypatch: Replaces the hooks into kafka-python.
        random: The source of all scheduling decisions.
        settings: The deployment's settings.
        initial_ratings: The records to load.
        partition_count: The number of partitions of the input topic.
        source_partition_count: If not 0, dated records go to a source topic of this size, and
            ratings in the form of `settings.mapping`, which must be `SITE_MAPPING`.
        faults: Decides which faults occur. By default, none does.
        slow_step_probability: The probability that a worker's step lasts a whole flush interval.

    Attributes:
        reference: The plain implementation, which receives every valid record.
        store: A view of Redis without fencing tokens, for checks.
        invalid_record_count: The number of produced records that must be rejected.
        reordered_users: The users whose stored event times depend on the order of arrival.
        has_switched_mode: Whether a refresh has changed between `recent` and fixed lists.
        clock_resolution_ms: Of the undated records' timestamps. Above 1, several are equal.
        undetected_losses: The write losses since which no worker has verified the shard's token.
    """

    def __init__(
        self,
        monkeypatch,
        random,
        settings,
        initial_ratings=(),
        *,
        partition_count=1,
        source_partition_count=0,
        faults=None,
        slow_step_probability=0,
    ):
        self.random = random
        self.settings = settings
        self.faults = faults or FaultInjector(random)
        self.slow_step_probability = slow_step_probability
        self.redis = FakeRedis()
        self.kafka = FakeKafka(random, self.faults)
        self.workers = []
        min_rating = settings.min_rating and settings.min_rating / 1000
        self.reference = Reference(initial_ratings, min_rating, settings.aggregate)
        self.invalid_record_count = 0
        self.reordered_users = set()
        self.has_switched_mode = False
        self.clock_resolution_ms = 1
        self.undetected_losses = set()
        self._client_processes = []
        self._timestamps = count(FIRST_TIMESTAMP_MS)
        self._future_offset_ms = get_time_ms() + FUTURE_LEAD_MS - FIRST_TIMESTAMP_MS
        self._client_factory = SimulatedClientFactory(self.redis, self.kafka, self.faults)

        replace_consumer_hooks(monkeypatch, self.kafka)
        self.kafka.create_topic(INPUT_TOPIC, partition_count)
        self._source_topic = SOURCE_TOPIC if source_partition_count else None
        self.kafka.create_topic(SOURCE_TOPIC, source_partition_count)
        self._backend = self._load_deployment(initial_ratings)
        self.redis.undo_logs.clear()
        connection = self._client_factory.connect_redis(CONNECTION_CONFIG)
        self.store = RedisStore(connection, connection.read_deployment())
        self.topics = TopicNames.for_deployment(
            CONNECTION_CONFIG.name,
            self.store.deployment.generation,
            INPUT_TOPIC,
            self.store.deployment.source,
        )

    def _load_deployment(self, ratings):
        def fill_store(store, erasures):
            builder = StoreBuilder(store, _ignore_progress)
            if ratings:
                builder.add_events(
                    RecordParser().parse_messages([msgspec.json.encode(ratings)]).events
                )
                builder.find_neighbours()
            return builder.finish_build()

        loader = ClusterLoader(CONNECTION_CONFIG, False, clients=self._client_factory)
        return loader.create_deployment(
            self.settings,
            fill_store,
            None,
            InputRequest(topic=INPUT_TOPIC, source_topic=self._source_topic),
        )

    @property
    def input_logs(self):
        """The records of each partition of the input topic."""
        return self.kafka.topics[INPUT_TOPIC]

    def close(self):
        """Kill all processes."""
        for process in self._client_processes + [worker.process for worker in self.workers]:
            process.kill()

    # Producers

    def produce_records(self, *records):
        """Append one message to each partition that gets a record. The `op` "bad" is invalid."""
        timestamp = next(self._timestamps) + CLOCK_SKEW_MS
        topic = self._source_topic or INPUT_TOPIC
        records_by_partition = defaultdict(list)
        for record in records:
            # Changes of one item may be in any partition, so only their timestamps order them.
            key = record.get("user") or f"{record['item']} {timestamp}"
            if self._source_topic and "rating" in record:
                record = _build_site_record(record)
            records_by_partition[get_shard(key, len(self.kafka.topics[topic]))].append(record)
        for partition, partition_records in records_by_partition.items():
            value = msgspec.json.encode(partition_records)
            self.kafka.append_record(topic, partition, value, timestamp=timestamp)
        valid_records = [record for record in records if record.get("op") != "bad"]
        self.reference.apply_records(valid_records)
        self.invalid_record_count += len(records) - len(valid_records)

    def produce_undated(self, record):
        """Write as the product's own client does: with no time, a barrier and a correct clock."""
        end_offsets = dict(enumerate(map(len, self.input_logs)))
        source_end_offsets = dict(enumerate(map(len, self.kafka.topics[SOURCE_TOPIC])))
        headers = encode_barrier("", end_offsets, "", source_end_offsets)
        partition = get_shard(record.get("user") or record["item"], len(self.input_logs))
        self._append_acknowledged(record, partition, headers=headers)

    def produce_future_dated(self, record, partition):
        """Write as a producer with another partitioner and a fast clock does."""
        time_ms = next(self._timestamps) + self._future_offset_ms
        self._append_acknowledged(record | {"time": time_ms}, partition, headers=())

    def move_reference_events(self, source, target):
        """Give the reference's events of `source` to `target`, as a merge does in any order."""
        moved_events = self.reference.events.pop(source)
        self.reference.events[target] += moved_events
        self.reordered_users.add(target)

    def _append_acknowledged(self, record, partition, headers):
        """Append `record`. The reference gets a time that reflects the acknowledgement order."""
        timestamp = next(self._timestamps)
        value = msgspec.json.encode(record)
        self.kafka.append_record(
            INPUT_TOPIC,
            partition,
            value,
            headers=headers,
            timestamp=timestamp - timestamp % self.clock_resolution_ms,
        )
        self.reference.apply_records([record | {"time": timestamp}])
        self.reordered_users.add(record.get("user"))

    # Clients

    def start_refresh(self, groups=None, similarity=None):
        """Return a new client process that runs `refresh`."""
        if similarity and (similarity == RECENT) != self.settings.is_recent:
            self.has_switched_mode = True

        def run_refresh():
            try:
                refresh_neighbours(self._backend, groups, similarity, _ignore_progress)
            except BadUsage as error:
                if "pearson needs ratings that vary" not in str(error):
                    raise
                # A few random ratings may all be equal. Follow the message's advice.
                refresh_neighbours(self._backend, groups, "cosine", _ignore_progress)

        return self._start_client(run_refresh)

    def start_snapshot(self, path):
        """Return a new client process that writes a snapshot."""
        return self._start_client(lambda: export_snapshot(self._backend, path, _ignore_progress))

    def start_wait(self, on_return):
        """Return a new client process that runs `wait`, then `on_return` with no step between."""

        def wait_and_check():
            self._backend.wait(None)
            with self._suspend_simulation():
                on_return()

        return self._start_client(wait_and_check)

    def _start_client(self, command):
        def retry_command():
            while True:
                with suppress(Unavailable):
                    return command()

        process = Process(retry_command)
        self._client_processes.append(process)
        return process

    @contextmanager
    def _suspend_simulation(self):
        """Let the current process read the store without faults and without yielding."""
        process = getcurrent()
        probabilities = self.faults.probabilities
        self.faults.probabilities = {}
        process.is_preemptible = False
        yield
        process.is_preemptible = True
        self.faults.probabilities = probabilities

    # Workers and servers

    def start_worker(self, *shards):
        """Return a new worker that is assigned `shards`. Their previous owners are not notified."""
        worker = SimulatedWorker(self, shards)
        self.workers.append(worker)
        return worker

    def create_store(self):
        """Return a store for one assignment of a worker."""
        return RedisStore(self.store.connection, self.store.deployment)

    def create_transport(self):
        """Return a transport for one worker process."""
        clients = self._client_factory.connect_kafka(CONNECTION_CONFIG)
        return KafkaTransport(clients, self.topics, self.store.deployment.topic_id)

    def lose_writes(self, shard, write_count):
        """Undo the last `write_count` writes of `shard` in Redis."""
        self.redis.undo_writes(shard, write_count)
        self.undetected_losses.add(WriteLoss(shard, self.redis.write_count))

    def complete_pending_request(self):
        """Choose a server, and apply or drop a random one of its pending requests, if any."""
        requests = self.random.choice([self.kafka.pending_sends, self.redis.delayed_writes])
        if not requests:
            return
        request = requests.pop(self.random.randrange(len(requests)))
        if self.faults.should_inject_fault(Fault.DROPPED_REQUEST):
            return
        if requests is self.kafka.pending_sends:
            request.apply()
        else:
            request()

    # Scheduling

    def run_until(self, is_done, before_burst=lambda: None):
        """Run bursts of random processes until `is_done()`. Paused workers do not run."""
        for _ in range(MAX_STEPS):
            if is_done():
                return
            before_burst()
            process = self._choose_process()
            if process is not None:  # a greenlet is falsy until it has started
                self._run_burst(process)
        raise AssertionError(f"the cluster did not reach the condition in {MAX_STEPS} bursts")

    def run_until_exit(self, process):
        """Run the cluster until a client process has finished."""
        self.run_until(lambda: process.dead)

    def run_until_idle(self):
        """Run until no request is pending and the workers that are not paused are idle."""
        for _ in range(MAX_DRAIN_ROUNDS):
            while self.kafka.pending_sends or self.redis.delayed_writes:
                self.complete_pending_request()
            effect_count = self._count_effects()
            for worker in self.workers:
                if not worker.is_paused:
                    worker.run_until_idle()
                    worker.run_until_idle()  # a full iteration: the first may have been partial
            if self._count_effects() == effect_count:
                return
        raise AssertionError(f"the cluster did not become idle in {MAX_DRAIN_ROUNDS} rounds")

    def _choose_process(self):
        self._client_processes = [client for client in self._client_processes if not client.dead]
        processes = [worker.process for worker in self.workers if not worker.is_paused]
        processes += self._client_processes
        runnable_processes = [process for process in processes if process.is_runnable]
        if runnable_processes and self.random.random() < 1 - TIMEOUT_PROBABILITY:
            return self.random.choice(runnable_processes)
        return self.random.choice(processes) if processes else None

    def _run_burst(self, process):
        process.run_step()
        for _ in range(self.random.choice(EXTRA_BURST_STEPS)):
            if process.wake_condition or process.dead:
                break
            process.run_step()

    def _count_effects(self):
        """Return the number of Redis writes and inbox records so far."""
        return self.redis.write_count + sum(map(len, self.kafka.topics[self.topics.inbox]))
