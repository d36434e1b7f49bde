"""Compare the latency from produce to an updated list in Redis with one kafka-python hop.

Both receive the same 2,000 records per second. Every tenth record is a probe: one user rates one
item higher each time, so the score in their fan's list identifies the latest probe to arrive.
"""

import json
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import duckdb
import numpy as np
import redis
from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, TopicPartition

from benchmarks.cluster_harness import ServerAddresses, get_lists_key, run_workers
from benchmarks.measurement import print_result
from benchmarks.workload import Workload
from streamer import Recommender
from streamer.validation.options import DEFAULT_SHARDS

RECORDS_PER_SECOND = 2000
DURATION_SECONDS = 10
PROBE_INTERVAL = 10  # records
PROBE_COUNT = RECORDS_PER_SECOND * DURATION_SECONDS // PROBE_INTERVAL
WARM_UP_PROBE_COUNT = PROBE_COUNT // 10


def measure_latency(workload: Workload, servers: ServerAddresses) -> None:
    """Print the median and the 99th percentile of both latencies."""
    connection = servers.create_connection_options()
    neighbours_path = workload.directory / "probed.parquet"
    duckdb.sql(
        f"SELECT user, neighbour FROM '{workload.neighbours_path}' UNION ALL SELECT 'fan', 'probe'"
    ).write_parquet(str(neighbours_path))
    columns = workload.get_columns(slice(workload.stream_start))
    warm_up_topic = f"{connection['name']}.warm"
    baseline_topic = f"{connection['name']}.bare"
    with KafkaAdminClient(bootstrap_servers=servers.kafka) as admin:
        topics = {
            topic: {"num_partitions": DEFAULT_SHARDS} for topic in (warm_up_topic, baseline_topic)
        }
        admin.create_topics(topics, wait_for_metadata=True)
    # A broker is slow until the JVM has compiled it, so the first pass is discarded.
    _measure_delays(workload, servers, warm_up_topic, _consume_probes, servers.kafka, warm_up_topic)
    baseline_delays = _measure_delays(
        workload, servers, baseline_topic, _consume_probes, servers.kafka, baseline_topic
    )
    with (
        Recommender.load(
            columns, neighbours_file=neighbours_path, groups="20x3,80x1", **connection
        ) as recommender,
        run_workers(recommender, connection, worker_count=1),
    ):
        key = get_lists_key(connection, "fan")
        delays = _measure_delays(
            workload, servers, f"{connection['name']}.ratings", _watch_list, servers.store, key
        )
    for percentile in (50, 99):
        print_result(
            f"produce to list / one bare hop, p{percentile}",
            measured=np.percentile(delays[WARM_UP_PROBE_COUNT:], percentile) * 1000,
            baseline=np.percentile(baseline_delays[WARM_UP_PROBE_COUNT:], percentile) * 1000,
            unit="ms",
        )


def _measure_delays(
    workload: Workload,
    servers: ServerAddresses,
    topic: str,
    observer: Callable[..., Any],
    *observer_arguments: str,
) -> np.ndarray:
    """Produce to `topic`, and return each probe's delay in seconds until `observer` yields it."""
    end = workload.stream_start + RECORDS_PER_SECOND * DURATION_SECONDS
    records = workload.get_records(slice(workload.stream_start, end))
    records[::PROBE_INTERVAL] = [
        {"user": "probe", "item": "p", "rating": index + 1} for index in range(PROBE_COUNT)
    ]
    with (
        ProcessPoolExecutor(1, get_context("spawn")) as pool,
        KafkaProducer(bootstrap_servers=servers.kafka) as producer,
    ):
        pool.submit(len, [observer]).result()  # completes the subprocess's imports
        arrival_times = pool.submit(_record_arrival_times, observer, *observer_arguments)
        send_times = []
        time.sleep(2)
        start_time = time.monotonic()
        for index, record in enumerate(records):
            time.sleep(max(0, start_time + index / RECORDS_PER_SECOND - time.monotonic()))
            send_times.append(time.monotonic())
            producer.send(topic, json.dumps(record).encode(), record["user"].encode())
        return arrival_times.result() - np.array(send_times[::PROBE_INTERVAL])


def _record_arrival_times(
    observer: Callable[..., Iterator[int]], *observer_arguments: str
) -> np.ndarray:
    times: list[float] = []
    for probe_number in observer(*observer_arguments):
        times += [time.monotonic()] * (probe_number - len(times))
        if len(times) == PROBE_COUNT:
            break
    return np.array(times)


def _watch_list(url: str, key: str) -> Iterator[int]:
    client = redis.Redis.from_url(url)
    client.config_set("notify-keyspace-events", "Kh")
    changes = client.pubsub()
    changes.subscribe(f"__keyspace@0__:{key}")
    while changes.get_message(timeout=30):
        for entry in json.loads(client.hget(key, "fan"))["items"]:
            yield entry["score"] // 3
    raise SystemExit("the fan's list did not change for 30 s")


def _consume_probes(address: str, topic: str) -> Iterator[int]:
    consumer = KafkaConsumer(
        bootstrap_servers=address, auto_offset_reset="earliest", consumer_timeout_ms=30_000
    )
    consumer.assign([TopicPartition(topic, partition) for partition in range(DEFAULT_SHARDS)])
    for record in consumer:
        if record.key == b"probe":
            yield json.loads(record.value)["rating"]
