"""Bursts of malformed records, and backlogs that compress well."""

import json
import logging
import os
from contextlib import closing
from types import SimpleNamespace

from confluent_kafka import Producer

from sharding.domain.constants import MAX_RECORD_BYTES
from sharding.domain.settings import Settings
from sharding.domain.storage import ShardCheckpoint
from streamer.config import resolve_connection
from streamer.kafka import dead_letters
from streamer.kafka.client import KafkaClients
from streamer.kafka.compat import MAX_POLL_BYTES
from streamer.kafka.dead_letters import RejectedEvent
from streamer.kafka.topics import TopicNames
from streamer.worker.transport import KafkaTransport
from tests.support.polling import wait_until


def produce_values(cluster, values):
    settings = {"compression.type": "zstd", "linger.ms": 50, "message.max.bytes": 2_000_000}
    producer = Producer({"bootstrap.servers": cluster.connection["kafka"], **settings})
    for value in values:
        producer.produce(cluster.topic, value, partition=0)
    assert producer.flush(60) == 0


def build_rejected_event(reason="bad", raw=b"0", index=0):
    return RejectedEvent(reason=reason, partition=0, offset=0, index=index, time=0, raw=raw)


def test_malformed_burst_does_not_stall_worker(cluster, tmp_path):
    recommender = cluster.load(shards=1)
    cluster.start_workers()
    produce_values(cluster, [b'{"who": "A", "sequence": %d}' % index for index in range(30_000)])
    recommender.rate("A", "first", 4)
    recommender.wait(60)
    recommender.export("rejected", export_path := tmp_path / "rejected.jsonl")
    lines = export_path.read_text().splitlines()
    assert [json.loads(line)["sequence"] for line in lines] == list(range(30_000))
    cluster.wait_for_log("): the user is missing")

    produce_values(cluster, [b"[" + b",".join([b"0"] * 499_999) + b"]"])
    recommender.rate("A", "second", 4)
    recommender.wait(60)
    status = recommender.status()
    assert (status.ratings, status.rejected) == (2, 30_000 + 499_999)
    assert cluster.log_path.read_text().count("Assigned shards") == 1


def test_dead_letters_fit_record_limit_and_round_trip():
    sizes = [1_000_000] + [100_000] * 30 + [1] * 50
    events = [
        build_rejected_event(raw=os.urandom(size), index=index) for index, size in enumerate(sizes)
    ]
    records = list(dead_letters.encode_dead_letters(events))
    assert max(len(record.value) for record in records) <= max(MAX_RECORD_BYTES, *sizes)
    assert [
        event for record in records for event in dead_letters.decode_dead_letter(record)
    ] == events


def test_rejection_log_is_rate_limited_and_names_commonest_reason(caplog, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(dead_letters, "time", clock)
    rejection_log = dead_letters.RejectionLog()
    with caplog.at_level(logging.WARNING):
        for _ in range(3):
            rejection_log.add_events(
                [build_rejected_event(reason) for reason in ("rare", "common", "common")]
            )
            rejection_log.write_if_due()
        clock.monotonic = lambda: dead_letters.LOG_INTERVAL_SECONDS
        rejection_log.write_if_due()
    assert [record.args for record in caplog.records] == [(3, 2, "common"), (6, 4, "common")]


def test_poll_is_bounded_by_decompressed_bytes(cluster):
    def poll_backlog():
        records = transport.poll(0.1).inputs
        assert sum(len(record.value) for record in records) <= MAX_POLL_BYTES + len(large_value)
        offsets.extend(record.offset for record in records)
        checkpoint.input_offsets[0] = len(offsets)
        return len(offsets) >= len(values)

    cluster.load(shards=1)
    large_value = b" " * 500_000
    values = [b"{}"] * 1000 + [large_value] * 60
    produce_values(cluster, values)
    [inbox] = cluster.list_inbox_topics()
    topics = TopicNames.for_deployment(cluster.name, inbox.rpartition(".")[2], cluster.topic)
    clients = KafkaClients(resolve_connection(kafka_config=None, **cluster.connection))
    topic_id = clients.require_topic(cluster.topic).id
    checkpoint = ShardCheckpoint(Settings(), input_offsets={0: 0})
    offsets = []
    with closing(KafkaTransport(clients, topics, topic_id)) as transport:
        transport.assign_shards({0: checkpoint})
        wait_until(poll_backlog)
    assert offsets == list(range(len(values)))
