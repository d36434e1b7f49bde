"""Compare reading a ratings CSV with DuckDB reading the same file as text.

python -m benchmarks.reading [--rows 1000000 10000000] [--text-ids] [--iso-times]
"""

import argparse
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import duckdb

from streamer.files import read_ratings


class ReadCost(NamedTuple):
    """The duration of a read, and the peak memory of its process."""

    seconds: float
    peak_mb: float


def generate_csv(path: Path, row_count: int, *, text_ids: bool, iso_times: bool) -> None:
    """Write unsorted ratings with the proportions of MovieLens 10M."""
    user = f"hash(n) % {row_count // 140 + 1}"
    item = "hash(n, 1) % 10000"
    seconds = "(900000000 + hash(n, 3) % 400000000)::BIGINT"
    if text_ids:
        user = f"left(md5(({user})::VARCHAR), 14)"
        item = f"left(md5(({item})::VARCHAR), 10)"
    if iso_times:
        seconds = f"strftime(make_timestamp({seconds} * 1000000), '%Y-%m-%dT%H:%M:%SZ')"
    with duckdb.connect() as database:
        database.execute("SET enable_progress_bar = false")
        database.sql(
            f"SELECT {user} AS userId, {item} AS movieId, (1 + hash(n, 2) % 10) / 2 AS rating, "
            f"{seconds} AS timestamp FROM range({row_count}) numbers(n)"
        ).write_csv(str(path))


def read_with_duckdb(path: Path) -> int:
    """Read every column as text, and return the row count."""
    with duckdb.connect() as database:
        database.execute("SET enable_progress_bar = false")
        query = "CREATE TABLE ratings AS FROM read_csv(?, all_varchar = true)"
        return int(database.execute(query, [str(path)]).fetchall()[0][0])


def read_with_streamer(path: Path) -> int:
    """Parse the ratings, and return the row count."""
    return read_ratings(path).events.size


def measure_read(read: Callable[[Path], int], path: Path, row_count: int) -> ReadCost:
    """Time `read(path)`, which must return `row_count`."""
    read(path.with_name("small.csv"))  # excludes imports from the timing
    start_time = time.perf_counter()
    if read(path) != row_count:
        raise RuntimeError(f"{read.__name__} did not return {row_count} rows")
    seconds = time.perf_counter() - start_time
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes
    return ReadCost(seconds=seconds, peak_mb=peak_bytes / 1e6)


def main() -> None:
    """Print both readers' costs for each file size."""
    parser = argparse.ArgumentParser(description="Time the ratings reader against DuckDB alone.")
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--repeats", type=int, default=3, help="the fastest run is reported")
    parser.add_argument("--text-ids", action="store_true", help="ids of 10 and 14 characters")
    parser.add_argument("--iso-times", action="store_true", help="instead of Unix times")
    options = parser.parse_args()
    print(f"{'rows':>12} {'DuckDB s':>9} {'MB':>6} {'streamer s':>11} {'MB':>6} {'ratio':>6}")
    # Each task runs in a new process, so that peak memory is measured separately.
    pool = ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1)
    with pool, TemporaryDirectory() as directory:
        path = Path(directory, "ratings.csv")
        formats = {"text_ids": options.text_ids, "iso_times": options.iso_times}
        generate_csv(path.with_name("small.csv"), 1000, **formats)
        for row_count in options.rows:
            pool.submit(generate_csv, path, row_count, **formats).result()
            duckdb_costs = []
            streamer_costs = []
            for _ in range(options.repeats):
                duckdb_costs.append(
                    pool.submit(measure_read, read_with_duckdb, path, row_count).result()
                )
                streamer_costs.append(
                    pool.submit(measure_read, read_with_streamer, path, row_count).result()
                )
            baseline = min(duckdb_costs)
            measured = min(streamer_costs)
            print(
                f"{row_count:12,} {baseline.seconds:9.2f} {baseline.peak_mb:6.0f} "
                f"{measured.seconds:11.2f} {measured.peak_mb:6.0f} "
                f"{measured.seconds / baseline.seconds:6.2f}"
            )


if __name__ == "__main__":
    main()
