"""Updates with the `recent` similarity, in which each batch's authors get new neighbours."""

import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import redis
from scipy import sparse
from sparse_dot_topn import sp_matmul_topn

from benchmarks import baselines
from benchmarks.cluster import measure_usage
from benchmarks.cluster_harness import (
    ServerAddresses,
    create_record_sender,
    measure_backlog,
    run_workers,
)
from benchmarks.embedded import measure_batch_rate
from benchmarks.measurement import measure_seconds, print_result
from benchmarks.workload import ALL_ROWS, Workload
from sharding.similarity.recent import MAX_LAG, MAX_RATERS
from streamer import Recommender
from streamer.files import write_table
from streamer.warmup import warm_up_kernels

BATCH_SIZE = 1000
RELEASED_COMMIT = "417f9bd"
PROJECT_ROOT = Path(__file__).parent.parent


def measure_updates(workload: Workload) -> None:
    """Compare `rate_many` with searching for each batch's authors and recomputing their fans."""
    warm_up_kernels()
    batches = list(workload.iter_batches(workload.stream_start, BATCH_SIZE))
    baseline = _measure_baseline_rate(workload, batches)
    path = workload.directory / "recent.db"
    for label, store in ((":memory:", ":memory:"), ("SQLite", path)):
        recommender = workload.load_recent_recommender(store)
        rate = measure_batch_rate(recommender, batches)
        print_result(
            f"recent: rate_many, {label} / search and recompute",
            measured=rate,
            baseline=baseline,
            unit="a second",
        )
        with recommender if store == ":memory:" else Recommender.open(path) as reader:
            workload.verify_lists(reader.top5, weights=workload.export_weights(reader))


def _measure_baseline_rate(workload: Workload, batches: list[dict[str, Any]]) -> float:
    """Time sparse_dot_topn at some batches, with the fans that users have at those batches."""
    recommender = workload.load_recent_recommender(":memory:")
    sample_indexes = np.linspace(0, len(batches) - 2, baselines.SAMPLE_POINT_COUNT, dtype=int)
    seconds = 0.0
    for index, batch in enumerate(batches):
        recommender.rate_many(batch)
        if index in sample_indexes:
            end = workload.stream_start + (index + 1) * BATCH_SIZE
            weights = workload.export_weights(recommender)
            seconds += _measure_search_seconds(workload, end)
            seconds += baselines.measure_recompute_seconds(workload, weights, end, BATCH_SIZE)
    return len(set(sample_indexes)) * BATCH_SIZE / seconds


def _measure_search_seconds(workload: Workload, end: int) -> float:
    """Time the product of the authors' latest ratings and each item's latest raters.

    Only the product is timed. Its weights are simpler than streamer's, at the same cost.
    """
    authors = np.unique(workload.user_codes[end - BATCH_SIZE : end])
    latest_ratings = _select_last_rows(workload.user_codes[:end], MAX_LAG + 1)
    latest_raters = _select_last_rows(workload.item_codes[:end], MAX_RATERS)
    left = sparse.csr_matrix(workload.build_matrix(latest_ratings)[authors], dtype=np.float32)
    right = sparse.csr_matrix(workload.build_matrix(latest_raters).T, dtype=np.float32)
    return measure_seconds(lambda: sp_matmul_topn(left, right, 100, sort=True, n_threads=2))


def _select_last_rows(codes: np.ndarray, count: int) -> np.ndarray:
    """Return the indexes of the last `count` occurrences of each code."""
    order = np.argsort(codes, kind="stable")
    group_ends = np.cumsum(np.bincount(codes))[codes[order]]
    return order[group_ends - np.arange(len(codes)) <= count]


def measure_new_users(workload: Workload) -> None:
    """Compare a new user's two ratings and `top5` with the same calls in release 0.1.0."""
    released_root = workload.directory / "released"
    released_root.mkdir()
    archive = subprocess.check_output(["git", "archive", RELEASED_COMMIT], cwd=PROJECT_ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=released_root, check=True)
    ratings_path = workload.directory / "ratings.csv"
    write_table(workload.get_columns(ALL_ROWS), ratings_path)

    def measure_rate(root: Path) -> float:
        script = (PROJECT_ROOT / "benchmarks/new_users.py").read_text()
        # With -c, the working directory is first on the module search path.
        command = [sys.executable, "-c", script, str(ratings_path)]
        return float(subprocess.check_output(command, cwd=root))

    print_result(
        "recent: a new user's two ratings and top5 / release 0.1.0",
        measured=measure_rate(PROJECT_ROOT),
        baseline=measure_rate(released_root),
        unit="a second",
    )


def measure_throughput(workload: Workload, servers: ServerAddresses) -> None:
    """Compare one worker's records per second with sorted sets, which keep fixed neighbours."""
    baseline_name, baseline = baselines.measure_cluster_baseline(workload)
    connection = servers.create_connection_options()
    with workload.load_recent_recommender(**connection) as recommender:
        send_backlog = create_record_sender(workload, connection, workload.stream_start)
        with run_workers(recommender, connection, worker_count=1) as processes:
            timing = measure_backlog(recommender, processes, send_backlog)
            workload.verify_lists(recommender.top5, weights=workload.export_weights(recommender))
    print_result(
        f"recent: one worker, records / {baseline_name}",
        measured=(workload.rating_count - workload.stream_start) / timing.seconds,
        baseline=baseline,
        unit="a second",
    )
    redis.Redis.from_url(servers.store).flushall()


def measure_memory(workload: Workload, servers: ServerAddresses) -> None:
    """Compare a worker's memory after the stream, above an empty worker's, with fixed lists."""
    empty = measure_usage(workload, servers, load=None).worker_bytes
    fixed = measure_usage(workload, servers, workload.load_recommender).worker_bytes
    recent = measure_usage(workload, servers, workload.load_recent_recommender).worker_bytes
    print_result(
        "recent: worker memory / with fixed lists",
        measured=(recent - empty) / 1e6,
        baseline=(fixed - empty) / 1e6,
        unit="MB",
    )
