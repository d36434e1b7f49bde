"""Log truncation on a real broker, and the positions that must not be mistaken for it."""

import json
import time
from contextlib import closing

import pytest
from confluent_kafka import Producer
from kafka import TopicPartition
from msgspec.structs import replace

from streamer import StreamerError
from streamer.config import resolve_connection
from streamer.kafka.client import KafkaClients
from streamer.kafka.truncation import (
    NO_RECORD,
    Cursor,
    TruncationError,
    complete_fingerprints,
    verify_cursors,
)
from tests.support.cluster_harness import ClusterHarness, restore_from_earliest
from tests.support.reference import export_rows
from tests.support.servers import Kafka

BATCH_PREFIX_BYTES = 12  # an 8-byte base offset, and the 4-byte length of the rest


@pytest.fixture(scope="module")
def restartable_kafka(tmp_path_factory):
    with Kafka(tmp_path_factory.mktemp("truncated")) as server:
        yield server


@pytest.fixture
def deployment(restartable_kafka, redis, tmp_path):
    with ClusterHarness(redis.url, restartable_kafka.address, None, tmp_path) as deployment:
        yield deployment


def truncate_log(kafka, topic, batch_count):
    """Kill `kafka`, and restart it without the last `batch_count` batches of partition 0."""
    kafka.kill()
    [segment] = (kafka.directory / "data" / f"{topic}-0").glob("*.log")
    data = segment.read_bytes()
    boundaries = [0]
    while (start := boundaries[-1]) < len(data):
        header_end = start + BATCH_PREFIX_BYTES
        boundaries.append(header_end + int.from_bytes(data[header_end - 4 : header_end]))
    segment.write_bytes(data[: boundaries[-1 - batch_count]])
    kafka.start()


def send_ratings(deployment, prefix, rating_count):
    """Send each rating in a batch of its own."""
    for index in range(rating_count):
        deployment.send([{"user": "A", "item": f"{prefix}{index}", "rating": 4}])


@pytest.mark.faults
@pytest.mark.parametrize("worker_state", ["stopped", "paused"])
def test_input_truncation_is_reported_and_recoverable(
    deployment, restartable_kafka, run_cli, worker_state
):
    recommender = deployment.load(shards=1)
    deployment.start_workers()
    send_ratings(deployment, "old", 12)
    recommender.wait(60)
    if worker_state == "stopped":
        deployment.stop_workers()
    for process in deployment.get_worker_processes():
        process.suspend()
    truncate_log(restartable_kafka, deployment.topic, 10)
    for prefix in ("below", "equal", "above"):  # the end offset, against the stored position
        send_ratings(deployment, prefix, 5)
        with pytest.raises(StreamerError, match=r"was truncated.*--from earliest"):
            recommender.wait(1)

    for process in deployment.get_worker_processes():
        process.resume()
    if worker_state == "stopped":
        deployment.start_workers(expected_worker_count=0)
    deployment.wait_for_log(f"partition 0 of {deployment.topic} was truncated")
    restore_from_earliest(deployment, run_cli)
    recommender.wait(60)
    assert recommender.status().ratings == 12 + 15


@pytest.mark.faults
def test_recovery_applies_a_forgotten_users_events_at_reused_offsets(
    deployment, restartable_kafka, run_cli
):
    recommender = deployment.load(shards=1)
    deployment.start_workers()
    deployment.send([{"user": "B", "item": "ahead", "rating": 4, "time": time.time() + 3600}])
    recommender.forget("B")
    send_ratings(deployment, "old", 4)
    recommender.forget("A")
    recommender.rate("B", "returned", 4)
    recommender.wait(60)
    deployment.stop_workers()
    truncate_log(restartable_kafka, deployment.topic, 5)
    send_ratings(deployment, "new", 2)
    deployment.start_workers(expected_worker_count=0)
    restore_from_earliest(deployment, run_cli)
    recommender.wait(60)
    items = [row["item"] for row in export_rows(recommender, "ratings")]
    assert items == ["new0", "new1", "returned"]


@pytest.mark.faults
def test_inbox_truncation_is_reported_and_recoverable(deployment, restartable_kafka, run_cli):
    recommender = deployment.load(shards=1)
    deployment.start_workers()
    for index in range(3):
        recommender.rate("A", f"old{index}", 4)
        recommender.wait(60)
    [inbox] = deployment.list_inbox_topics()
    deployment.stop_workers()
    truncate_log(restartable_kafka, inbox, 2)
    send_ratings(deployment, "new", 3)
    deployment.start_workers(expected_worker_count=0)
    deployment.wait_for_log(f"partition 0 of {inbox} was truncated")
    with pytest.raises(StreamerError, match="was truncated"):
        recommender.wait(60)
    restore_from_earliest(deployment, run_cli)
    recommender.wait(60)
    assert recommender.status().ratings == 6


@pytest.mark.faults
def test_load_and_snapshot_positions_have_fingerprints(deployment, restartable_kafka, tmp_path):
    deployment.admin.create_topics(
        {deployment.topic: {"num_partitions": 1}}, wait_for_metadata=True
    )
    send_ratings(deployment, "old", 3)
    recommender = deployment.load(shards=1, from_="latest")
    recommender.export("snapshot", snapshot := tmp_path / "snapshot.db")
    truncate_log(restartable_kafka, deployment.topic, 2)
    send_ratings(deployment, "new", 2)
    with pytest.raises(StreamerError, match="was truncated"):
        recommender.wait(60)
    with pytest.raises(StreamerError, match=r"was truncated.*add --from earliest"):
        deployment.load(snapshot=snapshot, replace=True)


def test_fingerprints_allow_for_transactions_and_deleted_records(cluster):
    def send_transaction(record_count):
        producer.begin_transaction()
        for index in range(record_count):
            producer.produce(cluster.topic, json.dumps(index))
        assert producer.flush(60) == 0

    def read_fingerprint(position):
        return complete_fingerprints(clients, {partition: Cursor(position, None)}).get(partition)

    cluster.admin.create_topics({cluster.topic: {"num_partitions": 1}}, wait_for_metadata=True)
    partition = TopicPartition(cluster.topic, 0)
    address = cluster.connection["kafka"]
    clients = cluster.enter_context(
        closing(KafkaClients(resolve_connection(kafka_config=None, **cluster.connection)))
    )
    producer = Producer({"bootstrap.servers": address, "transactional.id": cluster.name})
    producer.init_transactions(60)
    send_transaction(2)
    producer.commit_transaction(60)  # offsets 0 and 1, and a marker
    send_transaction(3)
    producer.abort_transaction(60)  # 3 to 5, and a marker
    send_transaction(1)
    assert read_fingerprint(8) is None  # 7 may still be committed
    producer.commit_transaction(60)
    send_transaction(1)  # which waits for the marker at 8

    fingerprint = read_fingerprint(7)
    assert fingerprint.offset == 1
    verify_cursors(clients, {partition: Cursor(7, fingerprint)})
    with pytest.raises(TruncationError, match="offset 7 has changed"):  # where a marker was read
        verify_cursors(clients, {partition: Cursor(9, fingerprint)})
    with pytest.raises(TruncationError, match="offset 2 is missing"):  # a marker has replaced it
        verify_cursors(clients, {partition: Cursor(3, replace(fingerprint, offset=2))})

    cluster.admin.delete_records({partition: 3})
    verify_cursors(clients, {partition: Cursor(7, fingerprint)})
    assert read_fingerprint(7) == NO_RECORD
    producer.abort_transaction(60)
