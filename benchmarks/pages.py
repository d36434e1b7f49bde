"""The queries of a site's pages: sessions, filled category pages and batches."""

import warnings
from collections.abc import Callable
from statistics import median
from typing import Any

import numpy as np
from implicit.nearest_neighbours import CosineRecommender
from scipy import sparse

from benchmarks.cluster_harness import ServerAddresses
from benchmarks.measurement import measure_seconds, print_result
from benchmarks.workload import ALL_ROWS, Workload
from streamer import Recommender

SAMPLE_USER_COUNT = 1000
CATEGORY_COUNT = 40
PAGE_SIZE = 12
ROUND_COUNT = 7


def _compare_calls(label: str, measured: Callable[[], Any], baseline: Callable[[], Any]) -> None:
    """Print the median rates of two functions that each serve SAMPLE_USER_COUNT requests."""
    durations = [(measure_seconds(measured), measure_seconds(baseline)) for _ in range(ROUND_COUNT)]
    measured_seconds, baseline_seconds = map(median, zip(*durations, strict=True))
    print_result(
        label,
        measured=SAMPLE_USER_COUNT / measured_seconds,
        baseline=SAMPLE_USER_COUNT / baseline_seconds,
        unit="a second",
    )


def measure_sessions(workload: Workload) -> None:
    """Compare `recommend` with implicit's item-kNN, on the histories of sampled users."""
    ratings = sparse.csr_matrix(workload.build_matrix(ALL_ROWS), dtype=float)
    model = CosineRecommender(K=100)
    with warnings.catch_warnings(action="ignore"):  # about a conversion inside implicit
        model.fit(ratings, show_progress=False)
    users = workload.sample_users(SAMPLE_USER_COUNT)
    rows = [ratings[user] for user in users]
    sessions = [
        workload.item_ids[workload.item_codes[workload.user_codes == user]].tolist()
        for user in users
    ]
    recommender = Recommender.load(workload.get_columns(ALL_ROWS), ":memory:")
    _compare_calls(
        "recommend / implicit's item-kNN",
        measured=lambda: [recommender.recommend(session[-1000:]) for session in sessions],
        baseline=lambda: [model.recommend(0, row, N=5) for row in rows],
    )


def measure_category_pages(workload: Workload) -> None:
    """Compare a filled page of a random category with an unfiltered list of the same length."""
    random = np.random.default_rng(0)
    categories = random.integers(CATEGORY_COUNT, size=len(workload.item_ids)).astype(str)
    items = {"item": workload.item_ids.tolist(), "categories": categories.tolist()}
    recommender = Recommender.load(workload.get_columns(ALL_ROWS), ":memory:", items=items)
    users = workload.user_ids[workload.sample_users(SAMPLE_USER_COUNT)]
    requests = list(zip(users, random.choice(categories, len(users)).tolist(), strict=True))

    def query_category_pages() -> None:
        for user, category in requests:
            answer = recommender.top5(user, n=PAGE_SIZE, category=category, fill=True)
            if len(answer.items) != PAGE_SIZE:
                raise SystemExit(f"user {user}, category {category}: the page is short: {answer}")

    _compare_calls(
        "a filled category page / an unfiltered list",
        measured=query_category_pages,
        baseline=lambda: [recommender.top5(user, n=PAGE_SIZE) for user in users],
    )


def measure_batches(workload: Workload, servers: ServerAddresses) -> None:
    """Compare `top5_many` in a cluster with a loop of `top5`."""
    users = workload.user_ids[workload.sample_users(SAMPLE_USER_COUNT)].tolist()
    with workload.load_recent_recommender(**servers.create_connection_options()) as recommender:
        if recommender.top5_many(users) != list(map(recommender.top5, users)):
            raise SystemExit("top5_many differs from top5")
        _compare_calls(
            "top5_many / a loop of top5",
            measured=lambda: recommender.top5_many(users),
            baseline=lambda: list(map(recommender.top5, users)),
        )
