"""Run one large file through a cluster, and print the time and peak memory of each command.

python -m benchmarks.large RATINGS.csv

The file must have a header and be in time order. Its last 2% of rows are streamed.
"""

import argparse
import os
import subprocess
import sys
import time
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import duckdb
import redis

from benchmarks.cluster_harness import ServerAddresses, run_workers
from benchmarks.measurement import format_flags, get_cpu_seconds
from deploy.servers import Kafka, Redis
from streamer import Recommender


class SplitFiles(NamedTuple):
    """The first 98% of a file's rows, and the remainder."""

    loaded: Path
    streamed: Path


def split_file(path: Path, output_directory: Path) -> SplitFiles:
    """Split a CSV file in two, and copy its header to both parts."""
    parts = SplitFiles(
        loaded=output_directory / "loaded.csv", streamed=output_directory / "streamed.csv"
    )
    with path.open("rb") as lines:
        loaded_count = sum(1 for _ in lines) * 49 // 50
        lines.seek(0)
        header = next(lines)
        for part, row_count in zip(parts, (loaded_count, None), strict=True):
            with part.open("wb") as output:
                output.write(header)
                output.writelines(islice(lines, row_count))
    return parts


def print_step(label: str, start_time: float, *, cpu_seconds: float, memory_bytes: int) -> None:
    """Print a step's resource usage, and the time elapsed since `start_time`."""
    seconds = time.monotonic() - start_time
    print(
        f"{label:28}{seconds:8.1f} s {cpu_seconds:8.1f} s of CPU {memory_bytes / 1e9:6.2f} GB",
        flush=True,
    )


def run_step(connection: dict[str, str], subcommand: str, *arguments: str | Path) -> None:
    """Run a streamer command and print its resource usage. Exit if it fails."""
    command = [sys.executable, "-m", "streamer", subcommand, *map(str, arguments)]
    start_time = time.monotonic()
    process = subprocess.Popen(command + format_flags(connection))
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"streamer {subcommand} failed with wait status {status}")
    print_step(
        subcommand,
        start_time,
        cpu_seconds=usage.ru_utime + usage.ru_stime,
        memory_bytes=usage.ru_maxrss * 1024,
    )


def verify_lists(recommender: Recommender, path: Path) -> None:
    """Compare the lists of a sample of users with the scoring formula, computed in SQL."""
    database = duckdb.connect()
    database.execute(
        "CREATE TABLE ratings AS FROM read_csv(?, names = ['user_id', 'item', 'rating'])",
        [str(path)],
    )
    for (user,) in database.sql(
        "SELECT user_id FROM ratings USING SAMPLE 10 (reservoir, 1)"
    ).fetchall():
        groups = recommender.inspect(user).groups
        links = [
            {"user_id": int(neighbour.user), "coefficient": group.coefficient}
            for group in groups
            for neighbour in group.neighbours
        ]
        expected = database.execute(
            "SELECT item::TEXT, sum(rating * coefficient) AS score"
            " FROM ratings JOIN (SELECT unnest(?, recursive := true)) USING (user_id)"
            " WHERE item NOT IN (SELECT item FROM ratings WHERE user_id = ?)"
            " GROUP BY item ORDER BY score DESC, item LIMIT 5",
            [links, user],
        ).fetchall()
        actual = [(entry.item, entry.score) for entry in recommender.top5(user).items]
        if actual != expected:
            raise SystemExit(f"user {user}: expected {expected}, got {actual}")


def main() -> None:
    """Load, stream, train and export, on temporary servers."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ratings", type=Path)
    path = parser.parse_args().ratings
    with (
        TemporaryDirectory() as directory,
        Kafka(Path(directory, "kafka")) as kafka,
        Redis(Path(directory, "redis")) as store,
    ):
        loaded, streamed = split_file(path, Path(directory))
        connection = ServerAddresses(
            store=store.url, kafka=kafka.address
        ).create_connection_options()
        run_step(connection, "load", loaded)
        with Recommender.open(**connection) as recommender:
            for label in ("start a worker", "restart it"):
                start_time = time.monotonic()
                with run_workers(recommender, connection, worker_count=1) as (worker,):
                    cpu_seconds = get_cpu_seconds(worker)
                    print_step(
                        label,
                        start_time,
                        cpu_seconds=cpu_seconds,
                        memory_bytes=worker.memory_info().rss,
                    )
                    if label == "start a worker":
                        start_time = time.monotonic()
                        count = recommender.produce(streamed)
                        recommender.wait()
                        cpu_seconds = get_cpu_seconds(worker) - cpu_seconds
                        print_step(
                            f"stream {count:,}",
                            start_time,
                            cpu_seconds=cpu_seconds,
                            memory_bytes=worker.memory_info().rss,
                        )
            verify_lists(recommender, path)
        print(f"Redis holds {redis.from_url(store.url).info()['used_memory'] / 1e9:.2f} GB")
        run_step(connection, "train", "item")
        run_step(connection, "export", "top5", "--model=item", "-o", Path(directory, "lists.csv"))


if __name__ == "__main__":
    main()
