"""Workers resume a cluster state that the released code wrote: see tests/formats/README.md."""

import json
from base64 import b64decode

from kafka import KafkaProducer

from streamer import Recommender
from tests.support.cluster_harness import ClusterHarness
from tests.support.format_fixtures import read_fixture
from tests.support.reference import Reference, assert_exact

DEPLOYMENT_NAME = "released"
SHARD_COUNT = 3


def read_rows(name):
    return [json.loads(line) for line in read_fixture(name).splitlines()]


def restore_redis_keys(redis):
    for row in read_rows("cluster-redis.jsonl"):
        key = row["key"]
        value = row["value"]
        if row["type"] == "string":
            redis.execute_command("SET", key, b64decode(value))
        elif row["type"] == "hash":
            for field, data in value.items():
                redis.execute_command("HSET", key, field, b64decode(data))
        else:
            command = {"list": "RPUSH", "set": "SADD"}[row["type"]]
            redis.execute_command(command, key, *map(b64decode, value))


def restore_kafka_records(cluster):
    rows = read_rows("cluster-kafka.jsonl")
    # The records keep their timestamps, whatever the clock of this machine.
    configs = {"retention.ms": "-1", "message.timestamp.after.max.ms": str(2**63 - 1)}
    topics = {row["topic"]: {"num_partitions": SHARD_COUNT, "configs": configs} for row in rows}
    topics[f"{DEPLOYMENT_NAME}.rejected"] = {"num_partitions": 1}
    cluster.admin.create_topics(topics, wait_for_metadata=True)
    with KafkaProducer(bootstrap_servers=cluster.connection["kafka"]) as producer:
        futures = [
            producer.send(
                row["topic"],
                value=b64decode(row["value"]),
                key=row["key"] and b64decode(row["key"]),
                partition=row["partition"],
                timestamp_ms=row["timestamp"],
            )
            for row in rows
        ]
        assert [future.get(60).offset for future in futures] == [row["offset"] for row in rows]


def update_topic_id(cluster, redis):
    """Kafka assigns topic ids, so this is the one stored value that cannot be restored."""
    [topic] = cluster.admin.describe_topics([cluster.topic])
    record = json.loads(redis.execute_command("GET", f"{DEPLOYMENT_NAME}:deployment"))
    record["topic_id"] = str(topic["topic_id"])
    redis.execute_command("SET", f"{DEPLOYMENT_NAME}:deployment", json.dumps(record))


def test_workers_resume_a_released_cluster_state_with_a_backlog(kafka, redis, tmp_path):
    with ClusterHarness(redis.url, kafka.address, DEPLOYMENT_NAME, tmp_path) as cluster:
        restore_redis_keys(redis)
        restore_kafka_records(cluster)
        update_topic_id(cluster, redis)
        recommender = cluster.enter_context(Recommender.open(**cluster.connection))
        cluster.recommender = recommender
        assert all(shard.lag for shard in recommender.status().shards)

        cluster.start_workers(2)
        recommender.wait(60)

        assert_exact(recommender, Reference(read_rows("cluster-events.jsonl")), dates=[70, 120])
        status = recommender.status()
        assert status.settings["groups"] == "2x4,3x1"  # from a refresh in the inboxes
        assert status.rejected == 1
        assert recommender.top5("u0", model="popular").items
