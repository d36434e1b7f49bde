"""Updates and queries in embedded mode, without servers."""

import sys
import time
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from scipy import sparse

from benchmarks import baselines
from benchmarks.measurement import measure_command, measure_seconds, print_result
from benchmarks.workload import ALL_ROWS, Workload
from streamer import Recommender
from streamer.formatting import format_timestamp
from streamer.warmup import warm_up_kernels

SINGLE_RATING_COUNT = 50_000


def measure_updates(workload: Workload) -> None:
    """Compare `rate_many` and `rate` with recomputing the affected lists."""
    warm_up_kernels()
    batches = list(workload.iter_batches(workload.stream_start))
    baseline = baselines.measure_recompute_rate(workload, batch_size=1000)
    recommender = workload.load_recommender(":memory:")
    rate = measure_batch_rate(recommender, batches)
    print_result(
        "rate_many, :memory: / recompute", measured=rate, baseline=baseline, unit="a second"
    )
    workload.verify_lists(recommender.top5)

    path = workload.directory / "updates.db"
    rate = measure_batch_rate(workload.load_recommender(path), batches)
    print_result("rate_many, SQLite / recompute", measured=rate, baseline=baseline, unit="a second")
    with Recommender.open(path) as recommender:
        workload.verify_lists(recommender.top5)

    recommender = workload.load_recommender(":memory:")
    print_result(
        "rate, :memory: / recompute, one at a time",
        measured=_measure_single_rate(recommender, batches),
        baseline=baselines.measure_recompute_rate(workload, batch_size=1),
        unit="a second",
    )
    workload.verify_lists(recommender.top5)


def measure_dated_queries(workload: Workload) -> None:
    """Compare `top5` at a past time with the same computation in SciPy."""
    query_time = int(workload.time_seconds[workload.rating_count // 2])
    recommender = workload.load_recommender(":memory:", workload.rating_count)
    workload.verify_lists(
        partial(recommender.top5, at=query_time), rows=workload.time_seconds < query_time
    )
    ratings = workload.build_matrix(ALL_ROWS)
    coordinates = (workload.user_codes, workload.item_codes)
    times = sparse.csr_array((workload.time_seconds, coordinates), ratings.shape)
    weights = workload.weights

    def query_with_scipy(user: int) -> Any:
        links = slice(weights.indptr[user], weights.indptr[user + 1])
        neighbour_ratings = ratings[weights.indices[links]]
        neighbour_ratings.data *= times[weights.indices[links]].data < query_time
        scores = weights.data[links] @ neighbour_ratings
        history = slice(times.indptr[user], times.indptr[user + 1])
        scores[times.indices[history][times.data[history] < query_time]] = 0
        top_items = np.argpartition(-scores, 5)[:5]
        return top_items[np.argsort(-scores[top_items])]

    users = workload.sample_users(2000)
    streamer_seconds = measure_seconds(
        lambda: [recommender.top5(user_id, query_time) for user_id in workload.user_ids[users]]
    )
    scipy_seconds = measure_seconds(lambda: [query_with_scipy(user) for user in users])
    print_result(
        "dated top5 / SciPy",
        measured=len(users) / streamer_seconds,
        baseline=len(users) / scipy_seconds,
        unit="a second",
    )


def measure_commands(workload: Workload) -> None:
    """Compare single commands on a file of all ratings with those on a file of 10 ratings."""
    full_store = workload.directory / "full.db"
    tiny_store = workload.directory / "tiny.db"
    workload.load_recommender(full_store, workload.rating_count).close()
    Recommender.load(workload.get_columns(slice(10)), tiny_store, similarity="cosine").close()
    query_time = format_timestamp(int(workload.time_seconds[workload.rating_count // 2]) * 1000)
    users = workload.user_ids[workload.sample_users(7)]

    def measure_median_seconds(store: Path, subcommand: str, *arguments: str) -> float:
        command = [sys.executable, "-m", "streamer", subcommand, f"--store={store}"]
        return median(measure_command(*command, user, *arguments) for user in users)

    arguments_by_label = {
        "top5": ["top5"],
        "top5 --at": ["top5", "--at", query_time],
        "rate": ["rate", workload.item_ids[0], "3"],
    }
    for label, arguments in arguments_by_label.items():
        print_result(
            f"time of `streamer {label}` / on a tiny file",
            measured=measure_median_seconds(full_store, *arguments),
            baseline=measure_median_seconds(tiny_store, *arguments),
            unit="s",
        )


def measure_replay(workload: Workload) -> None:
    """Stream the whole file into an empty deployment, with renewed and with fixed neighbours."""
    warm_up_kernels()
    batches = list(workload.iter_batches(start=0))
    cases: list[tuple[str, str | Path, str | Path]] = [
        (":memory:", ":memory:", ":memory:"),
        ("SQLite", workload.directory / "fixed.db", workload.directory / "renewed.db"),
    ]
    for label, fixed_store, renewed_store in cases:
        fixed_rate = measure_batch_rate(
            Recommender.load(None, fixed_store, neighbours_file=workload.neighbours_path), batches
        )
        recommender = Recommender.load(None, renewed_store, similarity="cosine")
        print_result(
            f"replay from empty / with fixed lists, {label}",
            measured=measure_batch_rate(recommender, batches),
            baseline=fixed_rate,
            unit="a second",
        )
        if renewed_store != ":memory:":
            recommender = Recommender.open(renewed_store)
        workload.verify_lists(recommender.top5, weights=workload.export_weights(recommender))


def measure_batch_rate(recommender: Recommender, batches: list[dict[str, Any]]) -> float:
    """Return ratings per second. `close` is timed too, since it checkpoints a file's journal."""
    start_time = time.perf_counter()
    for batch in batches:
        recommender.rate_many(batch)
    recommender.close()
    return sum(len(batch["user"]) for batch in batches) / (time.perf_counter() - start_time)


def _measure_single_rate(recommender: Recommender, batches: list[dict[str, Any]]) -> float:
    """Return `rate` calls per second. Untimed batches spread the calls over the whole stream."""
    seconds = 0.0
    rating_count = 0
    stride = max(1, len(batches) * 1000 // SINGLE_RATING_COUNT)
    for index, batch in enumerate(batches):
        if index % stride:
            recommender.rate_many(batch)
            continue
        start_time = time.perf_counter()
        for event in zip(*batch.values(), strict=True):
            recommender.rate(*event)
        seconds += time.perf_counter() - start_time
        rating_count += len(batch["user"])
    return rating_count / seconds
