"""Runs the workload in a cluster of real servers and worker processes."""

import secrets
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import confluent_kafka
import msgspec
import psutil

from benchmarks.measurement import format_flags, get_cpu_seconds
from benchmarks.workload import Workload
from sharding.domain.partitioning import get_shard
from streamer import Recommender
from streamer.stores.redis.layout import LOADING_SUFFIX
from streamer.validation.options import DEFAULT_SHARDS


class ServerAddresses(NamedTuple):
    """The Redis URL and the Kafka bootstrap address."""

    store: str
    kafka: str

    def create_connection_options(self) -> dict[str, Any]:
        """Return the `store`, `kafka` and unique `name` of a new deployment."""
        return {**self._asdict(), "name": f"bench{secrets.token_hex(3)}"}


class BacklogTiming(NamedTuple):
    """The wall-clock time to process a backlog, and the CPU time of the busiest worker."""

    seconds: float
    max_cpu_seconds: float


def get_lists_key(connection: dict[str, str], user_id: str) -> str:
    """Return the key of the Redis hash that stores the user's list."""
    return f"{connection['name']}:{{{get_shard(user_id, DEFAULT_SHARDS)}}}:lists"


@contextmanager
def run_workers(
    recommender: Recommender, connection: dict[str, str], worker_count: int
) -> Iterator[list[psutil.Process]]:
    """Start workers, yield their processes once all shards are loaded, and stop them on exit."""
    command = [sys.executable, "-m", "streamer", "worker", f"-n{worker_count}"]
    command += format_flags(connection)
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as supervisor:
        try:
            while supervisor.poll() is None and not _has_ready_workers(recommender, worker_count):
                time.sleep(0.5)
            time.sleep(1)
            yield psutil.Process(supervisor.pid).children()
        finally:
            supervisor.terminate()


def _has_ready_workers(recommender: Recommender, worker_count: int) -> bool:
    names = {shard.worker for shard in recommender.status().shards}
    is_loaded = all(name and not name.endswith(LOADING_SUFFIX) for name in names)
    return is_loaded and len(names) == worker_count


def create_record_sender(
    workload: Workload, connection: dict[str, str], start: int
) -> Callable[[], None]:
    """Return a function that produces a record for each rating from index `start` onwards."""
    keyed_values = [(record["user"], record) for record in workload.get_records(slice(start, None))]
    return create_value_sender(connection["kafka"], f"{connection['name']}.ratings", keyed_values)


def create_value_sender(
    kafka: str, topic: str, keyed_values: list[tuple[str, Any]]
) -> Callable[[], None]:
    """Return a function that produces each value as JSON, with librdkafka for its speed."""
    records = [(msgspec.json.encode(value), key) for key, value in keyed_values]

    def send_records() -> None:
        producer = confluent_kafka.Producer(
            {"bootstrap.servers": kafka, "queue.buffering.max.messages": 0}
        )
        for value, key in records:
            producer.produce(topic, value, key)
        producer.flush()

    return send_records


def measure_backlog(
    recommender: Recommender, processes: list[psutil.Process], send_backlog: Callable[[], Any]
) -> BacklogTiming:
    """Suspend the workers during `send_backlog`, then time them until it is processed."""
    recommender.wait()
    for process in processes:
        process.suspend()
    try:
        send_backlog()
    finally:
        initial_cpu_seconds = [get_cpu_seconds(process) for process in processes]
        start_time = time.perf_counter()
        for process in processes:
            process.resume()
    recommender.wait()
    seconds = time.perf_counter() - start_time
    max_cpu_seconds = max(
        get_cpu_seconds(process) - initial
        for process, initial in zip(processes, initial_cpu_seconds, strict=True)
    )
    return BacklogTiming(seconds=seconds, max_cpu_seconds=max_cpu_seconds)
