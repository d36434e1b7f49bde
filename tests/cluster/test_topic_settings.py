"""What `load` requires of topics and brokers: ids, compaction, replication and deletion."""

import pytest
from kafka.admin import ConfigResource

from streamer import BadUsage, Recommender, StreamerError
from streamer.kafka.config import read_config
from tests.support.cluster_harness import ClusterHarness
from tests.support.polling import wait_until
from tests.support.servers import Kafka, KafkaFollower


@pytest.mark.parametrize("policy", ["compact", "compact,delete"])
def test_load_rejects_a_compacted_topic(cluster, policy):
    configs = {"cleanup.policy": policy}
    cluster.admin.create_topics({cluster.topic: {"configs": configs}}, wait_for_metadata=True)
    with pytest.raises(StreamerError, match=f"cleanup.policy={policy}"):
        cluster.load(topic=cluster.topic)
    assert not cluster.list_inbox_topics()


@pytest.mark.parametrize(("load_version", "later_version"), [("2.7", "auto"), ("auto", "2.7")])
def test_unknown_topic_id_is_not_a_recreated_topic(cluster, tmp_path, load_version, later_version):
    cluster.configure_kafka(api_version=load_version)
    cluster.load(shards=1).rate("A", "X", 1)
    cluster.load(replace=True, from_="latest", shards=1).export("snapshot", tmp_path / "backup.db")
    cluster.configure_kafka(api_version=later_version)
    with Recommender.open(**cluster.connection) as recommender:
        recommender.wait(5)
        recommender.rate("A", "Y", 1)
    cluster.load(snapshot=tmp_path / "backup.db", replace=True)
    assert cluster.get_lag() == 1


def test_restore_without_topic_ids_ignores_positions_past_the_end(cluster, tmp_path):
    cluster.configure_kafka(api_version="2.7")
    cluster.load(shards=1).rate("A", "X", 1)
    cluster.load(replace=True, from_="latest", shards=1).export("snapshot", tmp_path / "backup.db")
    cluster.admin.delete_topics([cluster.topic])
    wait_until(lambda: cluster.topic not in cluster.admin.list_topics())
    cluster.load(snapshot=tmp_path / "backup.db", replace=True).rate("A", "Y", 1)
    assert cluster.get_lag() == 1


@pytest.mark.parametrize("line", ["compression.type=none", "compression.codec=None"])
def test_compression_type_none_is_accepted(cluster, line):
    name, value = line.split("=")
    cluster.configure_kafka(**{name: value})
    cluster.load(shards=1).rate("A", "X", 1)
    assert cluster.get_lag() == 1


def test_invalid_api_version_is_rejected(tmp_path):
    path = tmp_path / "kafka.properties"
    path.write_text("api_version=latest")
    with pytest.raises(BadUsage, match="api_version must be"):
        read_config(path)


@pytest.fixture(scope="module")
def two_brokers(tmp_path_factory):
    settings = {"delete.topic.enable": "false", "log.cleanup.policy": "compact"}
    with (
        Kafka(tmp_path_factory.mktemp("first"), settings) as controller,
        KafkaFollower(tmp_path_factory.mktemp("second"), controller),
    ):
        yield controller


@pytest.fixture
def two_broker_cluster(two_brokers, redis, tmp_path):
    with ClusterHarness(redis.url, two_brokers.address, None, tmp_path) as deployment:
        yield deployment


@pytest.mark.faults
def test_internal_topics_are_replicated_like_the_input(two_broker_cluster):
    cluster = two_broker_cluster
    configs = {"min.insync.replicas": "2", "cleanup.policy": "delete"}
    options = {"replication_factor": 2, "configs": configs}
    cluster.admin.create_topics({cluster.topic: options}, wait_for_metadata=True)
    cluster.load(topic=cluster.topic)
    for name in (wait_until(cluster.list_inbox_topics)[0], f"{cluster.name}.rejected"):
        cluster.admin.wait_for_topics([name])
        [topic] = cluster.admin.describe_topics([name])
        assert {len(partition["replica_nodes"]) for partition in topic["partitions"]} == {2}
        result = cluster.admin.describe_configs([ConfigResource("topic", name)])
        assert result["topic"][name]["min.insync.replicas"]["value"] == "2"


@pytest.mark.faults
def test_load_warns_until_the_old_inbox_is_deleted(two_broker_cluster, caplog):
    cluster = two_broker_cluster
    cluster.load()  # the broker's default policy, compact, must not apply to a new input topic
    [old_inbox] = wait_until(cluster.list_inbox_topics)
    for _ in range(2):
        caplog.clear()
        cluster.load(replace=True)
        assert f"cannot delete {old_inbox}" in caplog.text
