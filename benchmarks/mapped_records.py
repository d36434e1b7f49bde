"""A worker's rate on a site's nested records, against its rate on native ones."""

from typing import Any

import confluent_kafka.admin
import redis

from benchmarks.cluster_harness import (
    BacklogTiming,
    ServerAddresses,
    create_record_sender,
    create_value_sender,
    measure_backlog,
    run_workers,
)
from benchmarks.measurement import print_result
from benchmarks.workload import Workload
from streamer import Recommender
from streamer.formatting import format_timestamp
from streamer.validation.options import DEFAULT_SHARDS

EVENT_TYPE = "Product Reviewed"


def measure_throughput(workload: Workload, servers: ServerAddresses) -> None:
    """Stream the same ratings as Segment events in a source topic, and as native records."""
    record_count = workload.rating_count - workload.stream_start
    mapped = _measure_stream(workload, servers, is_mapped=True)
    native = _measure_stream(workload, servers, is_mapped=False)
    print_result(
        "one worker, mapped nested records / native records",
        measured=record_count / mapped.seconds,
        baseline=record_count / native.seconds,
        unit="a second",
    )
    print_result(
        "the same, by the worker's CPU time",
        measured=record_count / mapped.max_cpu_seconds,
        baseline=record_count / native.max_cpu_seconds,
        unit="a second",
    )


def build_track_call(record: dict[str, Any]) -> dict[str, Any]:
    """Return a native record as a Segment event of about 350 bytes."""
    return {
        "type": "track",
        "event": EVENT_TYPE,
        "messageId": "022bb90c-bbac-11e4-8dfc-aa07a5b093db",
        "userId": record["user"],
        "anonymousId": "507f191e810c19729de860ea",
        "timestamp": format_timestamp(record["time"] * 1000),
        "context": {"ip": "192.0.2.7", "locale": "en-GB", "page": {"path": "/products"}},
        "properties": {"product_id": record["item"], "rating": record["rating"], "price": 18.99},
    }


def _measure_stream(
    workload: Workload, servers: ServerAddresses, *, is_mapped: bool
) -> BacklogTiming:
    connection = servers.create_connection_options()
    options = {}
    if is_mapped:
        topic = f"{connection['name']}-site"
        admin = confluent_kafka.admin.AdminClient({"bootstrap.servers": servers.kafka})
        admin.create_topics([confluent_kafka.admin.NewTopic(topic, DEFAULT_SHARDS)])[topic].result()
        records = workload.get_records(slice(workload.stream_start, None))
        keyed_values = [(record["user"], build_track_call(record)) for record in records]
        send_backlog = create_value_sender(servers.kafka, topic, keyed_values)
        options = {"source_topic": topic, "preset": "segment", "weights": {EVENT_TYPE: "value"}}
    else:
        send_backlog = create_record_sender(workload, connection, workload.stream_start)
    # The file is native, so it is loaded first, and the mapping is added on restore.
    snapshot_path = workload.directory / "mapped.db"
    with workload.load_recommender(":memory:") as recommender:
        recommender.export("snapshot", snapshot_path)
    with (
        Recommender.load(snapshot=snapshot_path, **connection, **options) as recommender,
        run_workers(recommender, connection, worker_count=1) as processes,
    ):
        timing = measure_backlog(recommender, processes, send_backlog)
        workload.verify_lists(recommender.top5)
    redis.Redis.from_url(servers.store).flushall()
    return timing
