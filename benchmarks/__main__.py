"""Measure updates, queries and memory on one ratings file, each against its baseline.

python -m benchmarks RATINGS [--columns MAPPING] [--only PART...]

Lists are verified against the scoring formula. docs/performance.md describes the method.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import cluster, embedded, latency, mapped_records, pages, recent
from benchmarks.cluster_harness import ServerAddresses
from benchmarks.workload import Workload
from deploy.servers import Kafka, Redis

EMBEDDED_BENCHMARKS = {
    "updates": embedded.measure_updates,
    "dated": embedded.measure_dated_queries,
    "commands": embedded.measure_commands,
    "newcomers": embedded.measure_replay,
    "recent-updates": recent.measure_updates,
    "recent-new-users": recent.measure_new_users,
    "sessions": pages.measure_sessions,
    "category-pages": pages.measure_category_pages,
}
CLUSTER_BENCHMARKS = {
    "throughput": cluster.measure_throughput,
    "mapped": mapped_records.measure_throughput,
    "scaling": cluster.measure_scaling,
    "replay": cluster.measure_replay,
    "latency": latency.measure_latency,
    "reads": cluster.measure_reads,
    "memory": cluster.measure_memory,
    "recent-throughput": recent.measure_throughput,
    "recent-memory": recent.measure_memory,
    "batches": pages.measure_batches,
}


class OptimizedKafka(Kafka):
    """A broker with full JIT compilation, as in production."""

    JAVA_OPTIONS = ("-Xmx1g",)


def main() -> None:
    """Run the selected benchmarks, the embedded ones first."""
    all_names = [*EMBEDDED_BENCHMARKS, *CLUSTER_BENCHMARKS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ratings", type=Path)
    parser.add_argument("--columns", help="as for `streamer load`")
    parser.add_argument("--only", nargs="+", choices=all_names, default=all_names, metavar="PART")
    args = parser.parse_args()
    with TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        workload = Workload(args.ratings, directory, args.columns)
        user_count = len(workload.user_ids)
        print(
            f"{args.ratings}: {workload.rating_count:,} ratings by {user_count:,} users", flush=True
        )
        for name in args.only:
            if name in EMBEDDED_BENCHMARKS:
                EMBEDDED_BENCHMARKS[name](workload)
        if cluster_names := [name for name in args.only if name in CLUSTER_BENCHMARKS]:
            with OptimizedKafka(directory / "kafka") as kafka, Redis(directory / "redis") as redis:
                servers = ServerAddresses(store=redis.url, kafka=kafka.address)
                for name in cluster_names:
                    CLUSTER_BENCHMARKS[name](workload, servers)


if __name__ == "__main__":
    main()
