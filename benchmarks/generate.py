"""Generate seeded ratings at sizes that public files do not reach, to measure speed and memory.

python -m benchmarks.generate SHAPE OUT.csv [--seed 1]

User activity is log-normal and item popularity is long-tailed. Each user belongs to three of 64
preference clusters, which produces hub users in the neighbour graph, as real data does. The
ratings are not suitable for measuring recommendation quality.
"""

import argparse
from typing import NamedTuple

import numpy as np

from streamer.files import write_table


class DatasetShape(NamedTuple):
    """The size of a generated data set. `rating_count` is approximate."""

    user_count: int
    item_count: int
    rating_count: int


SHAPES = {
    "10m": DatasetShape(user_count=70_000, item_count=10_700, rating_count=10_000_000),
    "100m": DatasetShape(user_count=480_000, item_count=17_770, rating_count=100_000_000),
    "wide": DatasetShape(user_count=200_000, item_count=1_000_000, rating_count=5_000_000),
    "1m": DatasetShape(user_count=7_000, item_count=10_700, rating_count=1_000_000),
}
CLUSTER_COUNT = 64
START_TIME_SECONDS = 1_500_000_000
DURATION_SECONDS = 3 * 365 * 86_400


def generate_ratings(shape: DatasetShape, seed: int) -> dict[str, np.ndarray]:
    """Return int32 columns `user`, `item`, `rating` and `timestamp`, in time order."""
    user_count, item_count, rating_count = shape
    random = np.random.default_rng(seed)
    activity = random.lognormal(0, 1, user_count)
    target_counts = (
        (activity / activity.sum() * rating_count).clip(3, item_count // 3).astype(np.int64)
    )
    user_clusters = random.integers(CLUSTER_COUNT, size=(user_count, 3))
    pair_codes = []
    for cluster in range(CLUSTER_COUNT):
        popularity = random.lognormal(0, 1.3, item_count) / (np.arange(item_count) + 60) ** 1.05
        members = np.nonzero(user_clusters == cluster)[0]
        # Draw twice the target count (2/3 per cluster, rounded up), since duplicates are dropped.
        user = np.repeat(members, -(-2 * target_counts[members] // 3))
        item = random.choice(item_count, len(user), p=popularity / popularity.sum())
        pair_codes.append(user * item_count + item)
    user, item = np.divmod(np.unique(np.concatenate(pair_codes)), item_count)
    is_kept = random.random(len(user)) < (target_counts / np.bincount(user))[user]
    user = user[is_kept]
    item = item[is_kept]
    values = random.normal(random.normal(3.5, 0.5, item_count)[item], 1).round().clip(1, 5)
    signup_seconds = random.integers(DURATION_SECONDS, size=user_count)[user]
    delay_seconds = (DURATION_SECONDS - signup_seconds) * random.random(len(user)) ** 3
    time = START_TIME_SECONDS + signup_seconds + delay_seconds
    columns = {"user": user + 1, "item": random.permutation(item_count)[item] + 1}
    columns |= {"rating": values, "timestamp": time}
    order = np.argsort(time)
    return {name: column.astype(np.int32)[order] for name, column in columns.items()}


def main() -> None:
    """Write the selected shape to a file."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("out")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    write_table(generate_ratings(SHAPES[args.shape], args.seed), args.out)


if __name__ == "__main__":
    main()
