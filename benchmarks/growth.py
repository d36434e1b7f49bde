"""Check for superlinear cost: run each worst case at two sizes, a factor of ten apart.

python -m benchmarks.growth
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import psutil

from benchmarks.generate import DatasetShape, generate_ratings
from benchmarks.measurement import measure_seconds, print_result
from streamer import Recommender
from streamer.warmup import warm_up_kernels


def create_star_graph(fan_count: int) -> Recommender:
    """Create a deployment in which every user has the single neighbour "hub"."""
    neighbour_lists = {"user": list(range(fan_count)), "neighbour": ["hub"] * fan_count}
    return Recommender.load(None, ":memory:", neighbours_file=neighbour_lists, groups="1x1")


def rate_as_hub(recommender: Recommender, items: list[int]) -> None:
    """Rate each item higher than the previous one, so that each rating changes every list."""
    for start in range(0, len(items), 100):
        chunk = items[start : start + 100]
        times = list(range(start, start + len(chunk)))
        ratings = [(time + 1) / 1000 for time in times]
        recommender.rate_many(
            {"user": ["hub"] * len(chunk), "item": chunk, "rating": ratings, "time": times}
        )
    top_entry = recommender.top5(0).items[0]
    if (top_entry.item, top_entry.score) != (str(items[-1]), ratings[-1]):
        raise SystemExit(f"the fan's top item must be {items[-1]}, got {top_entry}")


def measure_long_history(count: int) -> float:
    """Return the seconds per rating for a user who rates `count` items."""
    return measure_seconds(rate_as_hub, create_star_graph(100), list(range(count))) / count


def measure_fan_out(count: int) -> float:
    """Return the seconds per fan for 1,000 ratings by a user with `count` fans."""
    return measure_seconds(rate_as_hub, create_star_graph(count), list(range(1000))) / count


def measure_repeated_pair(count: int) -> float:
    """Return the seconds per rating for a user who rates one item `count` times."""
    return measure_seconds(rate_as_hub, create_star_graph(100), [1] * count) / count


def measure_generated_stream(user_count: int, item_count: int, **options: Any) -> float:
    """Return the seconds per rating for the last fifth of a stream with 25 ratings per user."""
    shape = DatasetShape(user_count=user_count, item_count=item_count, rating_count=25 * user_count)
    columns = generate_ratings(shape, seed=1)
    size = len(columns["user"])

    def slice_columns(start: int, stop: int) -> dict[str, Any]:
        return {name: column[start:stop] for name, column in columns.items()}

    with Recommender.load(slice_columns(0, size * 4 // 5), ":memory:", **options) as recommender:
        batches = [slice_columns(start, start + 1000) for start in range(size * 4 // 5, size, 1000)]
        seconds = measure_seconds(lambda: list(map(recommender.rate_many, batches)))
        for user in batches[-1]["user"]:
            expected = recommender.top5(user, n=6).items[:5]  # computed from scratch
            actual = recommender.top5(user).items
            if actual != expected:
                raise SystemExit(f"user {user}: expected {expected}, got {actual}")
    return seconds / (size / 5)


def measure_rerating_memory(path: Path) -> list[float]:
    """Return the RSS in MB after each million ratings, as 1,000 users re-rate 20 items."""
    users = np.arange(1000)
    sizes_mb = []
    neighbour_lists = {"user": users, "neighbour": np.roll(users, 1)}
    with Recommender.load(None, path, neighbours_file=neighbour_lists) as recommender:
        for iteration in range(1, 5001):
            values = {"item": iteration % 20, "rating": iteration % 7 + 1, "time": iteration}
            columns = {name: [value] * len(users) for name, value in values.items()}
            recommender.rate_many({"user": users, **columns})
            if iteration % 1000 == 0:
                sizes_mb.append(psutil.Process().memory_info().rss / 1e6)
    return sizes_mb


def main() -> None:
    """Print the cost of each case at both sizes."""
    warm_up_kernels()
    with TemporaryDirectory() as directory:
        first, *_, last = measure_rerating_memory(Path(directory, "store.db"))
    print_result(
        "memory after 5 million re-ratings / after 1 million",
        measured=last,
        baseline=first,
        unit="MB",
    )

    cases: list[tuple[str, Callable[[int], float], int]] = [
        ("a rating of a user with 50,000 / with 5,000", measure_long_history, 5000),
        ("a fan of a user with 20,000 / with 2,000", measure_fan_out, 2000),
        ("a rating of a pair rated 10,000 times / 1,000 times", measure_repeated_pair, 1000),
        (
            "a rating among 70,000 users / among 7,000",
            partial(measure_generated_stream, item_count=10_000, renew="never"),
            7000,
        ),
        (
            "recent: a rating among 70,000 users / among 7,000",
            partial(measure_generated_stream, item_count=10_000),
            7000,
        ),
        (
            "a rating among a million items / among 100,000",
            partial(measure_generated_stream, 40_000, renew="never"),
            100_000,
        ),
    ]
    for label, measure_cost, size in cases:
        large_seconds = min(measure_cost(10 * size) for _ in range(2))
        small_seconds = min(measure_cost(size) for _ in range(2))
        print_result(label, measured=large_seconds * 1e6, baseline=small_seconds * 1e6, unit="µs")


if __name__ == "__main__":
    main()
