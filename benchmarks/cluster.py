"""Updates, reads and memory use with Kafka and Redis."""

import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import redis

from benchmarks import baselines
from benchmarks.cluster_harness import (
    BacklogTiming,
    ServerAddresses,
    create_record_sender,
    get_lists_key,
    measure_backlog,
    run_workers,
)
from benchmarks.measurement import get_cpu_seconds, measure_command, measure_seconds, print_result
from benchmarks.workload import Workload
from streamer import Recommender

IDLE_SECONDS = 5


class ResourceUsage(NamedTuple):
    """The memory of a worker and of Redis, and the CPU time of an idle worker."""

    worker_bytes: int
    redis_bytes: int
    idle_cpu_seconds: float


def measure_throughput(workload: Workload, servers: ServerAddresses) -> None:
    """Compare one worker's ratings per second with a baseline, for both record formats."""
    baseline_name, baseline = baselines.measure_cluster_baseline(workload)
    for record_format in ("records", "arrays"):
        timing = _measure_stream(workload, servers, worker_count=1, record_format=record_format)
        rate = (workload.rating_count - workload.stream_start) / timing.seconds
        label = f"one worker, {record_format} / {baseline_name}"
        print_result(label, measured=rate, baseline=baseline, unit="a second")


def measure_scaling(workload: Workload, servers: ServerAddresses) -> None:
    """Compare the CPU time of the busiest of four workers with that of a single worker."""
    one_worker = _measure_stream(workload, servers, worker_count=1, record_format="records")
    four_workers = _measure_stream(workload, servers, worker_count=4, record_format="records")
    print_result(
        "busiest of 4 workers / one alone",
        measured=four_workers.max_cpu_seconds,
        baseline=one_worker.max_cpu_seconds,
        unit="CPU s",
    )


def _measure_stream(
    workload: Workload, servers: ServerAddresses, worker_count: int, record_format: str
) -> BacklogTiming:
    connection = servers.create_connection_options()
    send_backlog: Callable[[], Any]
    with workload.load_recommender(**connection) as recommender:
        if record_format == "records":
            send_backlog = create_record_sender(workload, connection, workload.stream_start)
        else:
            columns = workload.get_columns(slice(workload.stream_start, None))
            send_backlog = partial(recommender.rate_many, columns)
        with run_workers(recommender, connection, worker_count) as processes:
            timing = measure_backlog(recommender, processes, send_backlog)
            workload.verify_lists(recommender.top5)
    redis.Redis.from_url(servers.store).flushall()
    return timing


def measure_replay(workload: Workload, servers: ServerAddresses) -> None:
    """Stream the whole file into an empty deployment, with renewed and with fixed neighbours."""

    def measure_rate(neighbours_file: Path | None) -> float:
        connection = servers.create_connection_options()
        with Recommender.load(
            neighbours_file=neighbours_file, similarity="cosine", **connection
        ) as recommender:
            send_backlog = create_record_sender(workload, connection, start=0)
            with run_workers(recommender, connection, worker_count=1) as processes:
                timing = measure_backlog(recommender, processes, send_backlog)
                weights = workload.export_weights(recommender)
                workload.verify_lists(recommender.top5, weights=weights)
        return workload.rating_count / timing.seconds

    print_result(
        "replay from empty / with fixed lists, Kafka",
        measured=measure_rate(None),
        baseline=measure_rate(workload.neighbours_path),
        unit="a second",
    )


def measure_reads(workload: Workload, servers: ServerAddresses) -> None:
    """Compare `top5` with a plain Redis read, and its command with an interpreter's start-up."""
    connection = servers.create_connection_options()
    client = redis.Redis.from_url(servers.store)
    top5_seconds = []
    hget_seconds = []
    with workload.load_recommender(rating_count=workload.rating_count, **connection) as recommender:
        users = [
            user
            for user in workload.user_ids[workload.sample_users(1000)]
            if client.hget(get_lists_key(connection, user), user)
        ]
        fields = [(get_lists_key(connection, user), user) for user in users]
        for _ in range(9):
            top5_seconds.append(measure_seconds(lambda: [recommender.top5(user) for user in users]))
            hget_seconds.append(measure_seconds(lambda: [client.hget(*field) for field in fields]))
    print_result(
        "time of top5 / of one bare Redis read",
        measured=median(top5_seconds) / len(users) * 1e6,
        baseline=median(hget_seconds) / len(users) * 1e6,
        unit="µs",
    )

    executable = Path(sys.executable).with_name("streamer")
    flags = [f"--store={servers.store}", f"--name={connection['name']}"]
    command_seconds = []
    import_seconds = []
    for _ in range(15):
        command_seconds.append(measure_command(executable, "top5", users[0], *flags))
        import_seconds.append(measure_command(sys.executable, "-c", "import click, redis"))
    print_result(
        "time of `streamer top5` / of importing click and redis",
        measured=median(command_seconds) * 1000,
        baseline=median(import_seconds) * 1000,
        unit="ms",
    )


def measure_memory(workload: Workload, servers: ServerAddresses) -> None:
    """Compare memory use, above that of an empty deployment, with its budget.

    It is measured after the stream, because incremental growth allocates more than loading does.
    """
    redis.Redis.from_url(servers.store).flushall()
    empty = measure_usage(workload, servers, load=None)
    loaded = measure_usage(workload, servers, workload.load_recommender)
    ratings_budget_mb = 32 * workload.rating_count / 1e6
    user_thousands = len(workload.user_ids) / 1000
    print_result(
        "worker memory / 5 KB a user + 32 bytes a rating",
        measured=(loaded.worker_bytes - empty.worker_bytes) / 1e6,
        baseline=5 * user_thousands + ratings_budget_mb,
        unit="MB",
    )
    print_result(
        "Redis memory / 2 KB a user + 32 bytes a rating",
        measured=(loaded.redis_bytes - empty.redis_bytes) / 1e6,
        baseline=2 * user_thousands + ratings_budget_mb,
        unit="MB",
    )
    print_result(
        "an idle worker's CPU / a core",
        measured=loaded.idle_cpu_seconds,
        baseline=IDLE_SECONDS,
        unit="s",
    )


def measure_usage(
    workload: Workload, servers: ServerAddresses, load: Callable[..., Recommender] | None
) -> ResourceUsage:
    """Measure a deployment that `load` creates, after the stream. With None, an empty one."""
    connection = servers.create_connection_options()
    recommender = (load or Recommender.load)(**connection)
    with recommender, run_workers(recommender, connection, worker_count=1) as (process,):
        if load:
            for batch in workload.iter_batches(workload.stream_start, batch_size=20_000):
                recommender.rate_many(batch)
                recommender.wait()
        time.sleep(2)
        initial_cpu_seconds = get_cpu_seconds(process)
        time.sleep(IDLE_SECONDS)
        return ResourceUsage(
            idle_cpu_seconds=get_cpu_seconds(process) - initial_cpu_seconds,
            worker_bytes=process.memory_info().rss,
            redis_bytes=redis.Redis.from_url(servers.store).info("memory")["used_memory"],
        )
