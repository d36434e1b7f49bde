"""The input topic is managed externally: other producers, new partitions and deleted records."""

import json
from contextlib import closing
from threading import Event, Thread

import pytest
from confluent_kafka import Producer
from kafka import TopicPartition

from streamer import StreamerError
from streamer.config import resolve_connection
from streamer.kafka.client import EARLIEST, KafkaClients
from streamer.worker import main_loop, runner, transport
from streamer.worker.metrics import WorkerMetrics
from tests.support.cluster_harness import restore_from_earliest
from tests.support.fault_workload import (
    FaultWorkload,
    generate_initial_ratings,
    generate_mixed_batches,
    start_workload,
)
from tests.support.polling import wait_until


def test_librdkafka_writes_to_an_existing_topic_in_every_codec(cluster):
    cluster.topic = f"{cluster.name}-clicks"
    cluster.admin.create_topics({cluster.topic: {"num_partitions": 5}}, wait_for_metadata=True)
    cluster.load(generate_initial_ratings(), topic=cluster.topic, shards=3)
    records = generate_initial_ratings()
    batches = generate_mixed_batches()
    for codec in ("gzip", "snappy", "lz4", "zstd"):
        workload = FaultWorkload(cluster, batches, **{"compression.type": codec, "linger.ms": 100})
        workload.records = records
        workload.send_batches(15)
        workload.pause_stream()
    cluster.start_workers(2)

    address = cluster.connection["kafka"]
    producer = Producer({"bootstrap.servers": address, "transactional.id": cluster.name})
    producer.init_transactions(60)
    for user, end_transaction in (
        ("u1", producer.commit_transaction),
        ("u2", producer.abort_transaction),
    ):
        producer.begin_transaction()
        record = {"user": user, "item": "in a transaction", "rating": 5, "time": 10**6}
        for partition in range(5):
            producer.produce(cluster.topic, json.dumps(record), partition=partition)
        assert producer.flush(60) == 0
        end_transaction(60)
    records.append(record | {"user": "u1"})
    workload.refresh()
    workload.assert_nothing_lost()
    assert cluster.recommender.status().rejected == 0
    wait_until(lambda: cluster.get_lag() == 0)


@pytest.mark.faults
def test_workers_read_added_partitions(cluster):
    workload = start_workload(cluster, shards=3)
    late_records = [
        {"user": f"u{9000 + index}", "item": "1", "rating": 4, "time": index} for index in range(4)
    ]
    with workload.suspend_workers_mid_stream():
        workload.pause_stream()  # otherwise a user's events could span two partitions, unordered
        cluster.admin.create_partitions({cluster.topic: 7})
        wait_until(lambda: len(cluster.admin.describe_topics([cluster.topic])[0]["partitions"]) > 3)
        for partition, record in enumerate(late_records, 3):
            cluster.send([record], partition=partition)
    workload.records += late_records
    workload.assert_nothing_lost()


@pytest.mark.faults
def test_recreated_topic_is_reported_and_recoverable(cluster, run_cli):
    workload = start_workload(cluster)
    workload.refresh()
    workload.pause_stream()
    cluster.recommender.wait(60)
    cluster.admin.delete_topics([cluster.topic])
    wait_until(lambda: cluster.topic not in cluster.admin.list_topics())
    cluster.admin.create_topics({cluster.topic: {"num_partitions": 8}}, wait_for_metadata=True)
    cluster.send(unread_records := next(workload.batches))  # at offsets below the stored checkpoint
    workload.records += unread_records

    cluster.wait_for_log("was recreated")
    with pytest.raises(StreamerError, match="was recreated"):
        cluster.recommender.wait(5)
    restore_from_earliest(cluster, run_cli)
    workload.assert_nothing_lost()


@pytest.mark.faults
def test_expired_unread_records_are_reported_and_recoverable(cluster, run_cli):
    cluster.load(generate_initial_ratings())
    cluster.send([{"user": "expired", "item": "1", "rating": 1}], partition=2)
    cluster.admin.delete_records({TopicPartition(cluster.topic, 2): 1})
    workload = FaultWorkload(cluster)
    workload.send_batches(30)
    workload.pause_stream()
    cluster.start_workers(expected_worker_count=0)
    cluster.wait_for_log("no longer holds records that were still to be read")
    assert cluster.get_lag()
    restore_from_earliest(cluster, run_cli)
    workload.refresh()
    workload.assert_nothing_lost()


@pytest.mark.faults
def test_inbox_trimming_deletes_only_old_processed_records(cluster, monkeypatch):
    workload = start_workload(cluster, 1)
    cluster.recommender.wait(60)
    cluster.stop_workers()
    connection_config = resolve_connection(kafka_config=None, **cluster.connection)
    [inbox] = cluster.list_inbox_topics()
    clients = cluster.enter_context(closing(KafkaClients(connection_config)))
    cluster.start_workers()
    cluster.recommender.wait(60)
    cluster.stop_workers()
    assert not any(clients.fetch_offsets(inbox, range(8), EARLIEST).values())

    workload.refresh()  # past the retention, but unread
    monkeypatch.setattr(transport, "INBOX_RETENTION_MS", 0)
    monkeypatch.setattr(main_loop, "TRIM_INTERVAL_SECONDS", 0)
    stop_event = Event()
    worker = Thread(target=runner.WorkerRunner(connection_config, WorkerMetrics(), stop_event).run)
    worker.start()
    try:
        wait_until(lambda: all(clients.fetch_offsets(inbox, range(8), EARLIEST).values()))
        workload.refresh()
    finally:
        stop_event.set()
        worker.join()
    cluster.start_workers()
    workload.assert_nothing_lost()
