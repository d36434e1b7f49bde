"""A topic that a deployment reads and never writes."""

import json
import time

import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.json_schema import JSONSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from kafka import KafkaProducer, TopicPartition
from kafka.admin import OffsetSpec

from streamer import BadUsage, Recommender, StreamerError
from tests.support.polling import wait_until
from tests.support.reference import export_ratings
from tests.support.schema_registry import run_schema_registry
from tests.support.site_records import EMAIL, IP_ADDRESS, build_row, build_segment_event


def create_source_topic(cluster, partition_count=3, **configs):
    """Create a topic, and make `cluster.send` write to it."""
    cluster.topic = f"{cluster.name}-site"
    options = {"num_partitions": partition_count, "configs": configs}
    cluster.admin.create_topics({cluster.topic: options}, wait_for_metadata=True)


def count_source_records(cluster, partition_count=3):
    partitions = [TopicPartition(cluster.topic, index) for index in range(partition_count)]
    offsets = cluster.admin.list_partition_offsets(dict.fromkeys(partitions, OffsetSpec.LATEST))
    return sum(entry.offset for entry in offsets.values())


def test_source_topic_is_read_and_never_written(cluster, run_cli, tmp_path):
    create_source_topic(cluster)
    records = [
        build_segment_event("Product Viewed", "ann", "hat"),
        build_segment_event("Order Completed", "bob", "hat", "cap"),
        build_segment_event("Product Added", "eve", "hat", time=int(time.time()) + 3600),
        build_segment_event("Product Viewed", "ann", time="2024-01-01"),
        build_segment_event("Product Viewed", "ann", "cap", time="yesterday"),
        {"type": "identify", "userId": "ann", "traits": {"email": EMAIL}},
        f"not JSON {EMAIL}".encode(),
    ]
    cluster.send(records, key=None)
    options = {"source_topic": cluster.topic, "preset": "segment"}
    connection = {"store": cluster.connection["store"], "kafka": cluster.connection["kafka"]}
    preview = Recommender.preview(**connection, **options)
    assert [preview.accepted, preview.ignored, preview.rejected] == [4, 1, 3]
    assert not cluster.list_inbox_topics()

    recommender = cluster.load(**options, shards=2)
    recommender.forget("eve")  # covers her event in the other topic, although that is dated later
    recommender.rate("ann", "pin", 3)
    recommender.items([{"item": "hat", "title": "Hat"}])
    recommender.produce([build_segment_event("Cart Viewed", "ann")])
    cluster.start_workers()
    recommender.wait(60)
    expected = {("ann", "hat"): 1, ("ann", "pin"): 3, ("bob", "hat"): 10, ("bob", "cap"): 10}
    assert export_ratings(recommender) == expected
    assert count_source_records(cluster) == len(records)
    status = recommender.status()
    assert [status.ignored, status.rejected, cluster.get_lag()] == [2, 3, 0]

    rejected_text = run_cli(*cluster.arguments, "export", "rejected").stdout
    rejected = [json.loads(line) for line in rejected_text.splitlines()]
    assert [record["rejected"]["topic"] for record in rejected] == [cluster.topic] * 3
    assert {record.get("item") for record in rejected} == {"cap", None}
    for text in (rejected_text, cluster.log_path.read_text()):
        assert EMAIL not in text
        assert IP_ADDRESS not in text

    recommender.export("snapshot", tmp_path / "backup.db")
    cluster.stop_workers()
    cluster.wait_for_unassigned_shards()
    cluster.send([build_segment_event("Product Added", "ann", "cap")], key=None)
    recommender = cluster.load(snapshot=tmp_path / "backup.db", replace=True, from_="earliest")
    cluster.start_workers()
    recommender.wait(60)
    assert export_ratings(recommender) == expected | {("ann", "cap"): 4}


def test_source_topic_must_exist_and_differ_from_the_ratings_topic(cluster):
    with pytest.raises(StreamerError, match="has no topic"):
        cluster.load(source_topic=f"{cluster.name}-absent")
    create_source_topic(cluster, **{"cleanup.policy": "compact"})
    with pytest.raises(StreamerError, match="compaction"):
        cluster.load(source_topic=cluster.topic)
    with pytest.raises(BadUsage, match="never written"):
        cluster.load(source_topic=cluster.topic, topic=cluster.topic, preset="debezium")
    with pytest.raises(BadUsage, match="requires --source-topic"):
        cluster.load(schema_registry="http://127.0.0.1:1")


@pytest.mark.faults
def test_registry_outage_pauses_only_the_source_topic(cluster):
    create_source_topic(cluster, partition_count=1, **{"cleanup.policy": "compact"})
    with (
        run_schema_registry() as registry,
        KafkaProducer(bootstrap_servers=cluster.connection["kafka"]) as producer,
    ):
        client = SchemaRegistryClient({"url": registry.url})
        serializer = JSONSerializer('{"title": "Row", "type": "object"}', client)
        context = SerializationContext(cluster.topic, MessageField.VALUE)
        # The row of "b" is deleted. That of "c" is deleted and inserted again with its old time.
        for item, rating in (("a", 5), ("b", 4), ("b", None), ("c", 3), ("c", None), ("c", 2)):
            key = json.dumps({"user_id": 1, "item_id": item}).encode()
            value = serializer(build_row(1, item, rating), context) if rating else None
            producer.send(cluster.topic, value, key).get(30)

        registry.failure_status = 503
        recommender = cluster.load(
            source_topic=cluster.topic, schema_registry=registry.url, preset="debezium", shards=1
        )
        cluster.start_workers()
        cluster.wait_for_log("Pausing the source topic")
        recommender.rate(2, "a", 1)
        wait_until(lambda: export_ratings(recommender) == {("2", "a"): 1})
        registry.failure_status = None
        recommender.wait(60)
    assert export_ratings(recommender) == {("1", "a"): 5, ("1", "c"): 2, ("2", "a"): 1}
    assert recommender.status().rejected == 0
    assert cluster.log_path.read_text().count("Assigned shards") == 1


@pytest.mark.faults
def test_sums_and_merges_survive_a_replay_over_a_snapshot(cluster, tmp_path):
    create_source_topic(cluster)
    views = [build_segment_event("Product Viewed", None, "hat")] * 3  # redelivered
    undated_views = [build_segment_event("Product Viewed", "ann", "cap", time=None)] * 3
    cluster.send([*views, *undated_views], key=None, timestamp_ms=int(time.time() * 1000))
    recommender = cluster.load(
        source_topic=cluster.topic, preset="segment", aggregate="sum", shards=3
    )
    recommender.produce({"user": ["cookie"] * 4, "item": ["pin"] * 4})
    recommender.merge_users("cookie", "ann")
    cluster.send([build_segment_event("Order Completed", None, "hat")], key=None)
    cluster.start_workers()
    recommender.wait(60)
    expected = {("ann", "hat"): 11, ("ann", "cap"): 3, ("ann", "pin"): 4}
    assert export_ratings(recommender) == expected

    recommender.export("snapshot", tmp_path / "backup.db")
    cluster.stop_workers()
    cluster.wait_for_unassigned_shards()
    recommender.produce({"user": ["cookie"] * 2, "item": ["pin"] * 2})
    recommender = cluster.load(snapshot=tmp_path / "backup.db", replace=True, from_="earliest")
    cluster.start_workers()
    recommender.wait(60)
    assert export_ratings(recommender) == expected | {("ann", "pin"): 6}
    recommender.forget("ann")
    recommender.wait(60)
    assert recommender.status().users == 0
