"""The ACLs in docs/operations.md are sufficient, and a denial names the missing permission."""

import json
import re
from contextlib import closing

import pytest
from kafka.admin import (
    ACL,
    ACLFilter,
    ACLOperation,
    ACLPermissionType,
    ACLResourcePatternType,
    ResourcePattern,
    ResourcePatternFilter,
    ResourceType,
)

from sharding.domain.query import Query
from streamer import Recommender, StreamerError, Unavailable
from streamer.backends.cluster.backend import ClusterBackend
from streamer.config import ConnectionConfig
from tests.support.cluster_harness import ClusterHarness
from tests.support.kafka_helpers import create_topic, send_value
from tests.support.paths import PROJECT_ROOT
from tests.support.polling import wait_until
from tests.support.reference import Reference, assert_exact
from tests.support.servers import Kafka

MANUAL = (PROJECT_ROOT / "docs/operations.md").read_text()
RATINGS = [
    {"user": user, "item": item, "rating": 4, "time": 100}
    for user, item in ("AX", "AY", "BX", "BZ")
]


def create_redis_user(server, name, manual_row, *extra_rules):
    """Return the store URL of a user with the rules of one row in the manual."""
    rules = re.search(rf"\| {manual_row}.* \| `(.*)` \|", MANUAL)[1].replace("<name>", name).split()
    if len(server.nodes) > 1:
        rules += re.search(r"On a Redis Cluster, add `(.*?)`", MANUAL)[1].split()
    for node in server.nodes:
        node.execute_command(
            "ACL", "SETUSER", "app", "reset", "on", ">secret", *rules, *extra_rules
        )
    return server.store.replace("//", "//app:secret@")


def run_every_command(cluster, output_directory):
    cluster.load(RATINGS[:1], replace=True, from_="latest")
    recommender = cluster.load(RATINGS[:3], replace=True, from_="latest", shards=2)
    cluster.start_workers()
    recommender.produce(RATINGS[3:])
    recommender.forget("C")
    recommender.wait(60)
    recommender.refresh()
    recommender.wait(60)
    assert recommender.top5("A", at=200, timeout=60).items[0].item == "Z"
    recommender.export("snapshot", output_directory / "backup.db")
    assert_exact(recommender, Reference(RATINGS))
    assert "WARNING" not in cluster.log_path.read_text()
    recommender.train("popular")
    assert recommender.top5("A", model="popular", timeout=60).items[0].item == "Z"


@pytest.mark.faults
def test_documented_redis_acl_allows_every_command(isolated_cluster, isolated_redis, tmp_path):
    isolated_cluster.connection["store"] = create_redis_user(
        isolated_redis, isolated_cluster.name, "Every command"
    )
    run_every_command(isolated_cluster, tmp_path)


def test_documented_redis_reader_acl_allows_batched_reads(isolated_cluster, isolated_redis):
    isolated_cluster.load(RATINGS)
    url = create_redis_user(isolated_redis, isolated_cluster.name, "Reading stored lists")
    with closing(
        ClusterBackend(
            ConnectionConfig(store=url, kafka=None, kafka_config=None, name=isolated_cluster.name)
        )
    ) as reader:
        answers = reader.read_stored_answers([Query("A"), Query("B"), Query("unknown")])
        assert [answer.items[0].item for answer in answers] == ["Z", "Y", "X"]
        assert reader.read_stored_answers([Query("A")]) == answers[:1]


def test_load_works_without_dangerous_redis_commands(isolated_cluster, isolated_redis, caplog):
    url = create_redis_user(isolated_redis, isolated_cluster.name, "Every command", "-@dangerous")
    isolated_cluster.connection["store"] = url
    assert isolated_cluster.load(RATINGS).top5("A").items
    assert "+info" in caplog.text


@pytest.mark.parametrize(
    ("rule", "expected_text"),
    [("-get", "'get'"), ("-hlen", "'hlen'"), ("resetkeys", "keys"), ("-hscan", "script")],
    ids=["command", "pipeline", "key", "script"],
)
def test_redis_denial_names_the_permission(isolated_cluster, isolated_redis, rule, expected_text):
    isolated_cluster.load(RATINGS)
    url = create_redis_user(isolated_redis, isolated_cluster.name, "Every command", rule)
    with (
        pytest.raises(StreamerError, match=rf"denied permission \(.*{expected_text}") as raised,
        Recommender.open(url, name=isolated_cluster.name) as recommender,
    ):
        recommender.status()
    assert not isinstance(raised.value, Unavailable)


@pytest.fixture(scope="module")
def authorizing_kafka(tmp_path_factory):
    """Plaintext clients are super users. The SASL user has only what a test grants."""
    settings = {
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS",
    }
    with Kafka(tmp_path_factory.mktemp("acl-kafka"), settings, secure=True) as server:
        yield server


class RestrictedDeployment(ClusterHarness):
    """Its clients log in as the SASL user, and `admin` is a super user."""

    def __init__(self, kafka, redis, directory):
        super().__init__(redis.url, kafka.address, None, directory)
        self.principal = f"User:{kafka.username}"
        self.admin.delete_acls(self.admin.describe_acls(self._build_acl_filter())[0])
        self.connection["kafka"] = kafka.sasl_address
        self.configure_kafka(
            security_protocol="SASL_SSL",
            ssl_cafile=kafka.ca,
            sasl_mechanism="PLAIN",
            sasl_plain_username=kafka.username,
            sasl_plain_password=kafka.password,
        )

    def grant(self, *operations, prefix="", resource_type=ResourceType.TOPIC):
        pattern = ResourcePattern(
            resource_type, f"{self.name}.{prefix}", ACLResourcePatternType.PREFIXED
        )
        acls = [
            ACL(self.principal, "*", ACLOperation[operation], ACLPermissionType.ALLOW, pattern)
            for operation in operations
        ]
        assert not self.admin.create_acls(acls)["failed"]
        wait_until(lambda: set(acls) <= set(self.admin.describe_acls(self._build_acl_filter())[0]))

    def _build_acl_filter(self):
        pattern = ResourcePatternFilter(ResourceType.ANY, None, ACLResourcePatternType.ANY)
        return ACLFilter(self.principal, None, ACLOperation.ANY, ACLPermissionType.ANY, pattern)


@pytest.fixture
def restricted_cluster(authorizing_kafka, redis, tmp_path):
    with RestrictedDeployment(authorizing_kafka, redis, tmp_path) as deployment:
        yield deployment


def assert_denied(action, permission):
    with pytest.raises(StreamerError, match=f"must allow {permission}") as raised:
        action()
    assert not isinstance(raised.value, Unavailable)


@pytest.mark.faults
def test_documented_kafka_acls_allow_every_command(restricted_cluster, tmp_path, caplog):
    cluster = restricted_cluster
    cluster.grant("CREATE", "DELETE", "DESCRIBE_CONFIGS")
    cluster.load()
    cluster.load(replace=True)
    assert len(cluster.list_inbox_topics()) == 1
    assert not [record for record in caplog.records if record.name == "streamer"]
    cluster.grant("WRITE")
    cluster.recommender.forget("D")
    assert_denied(
        lambda: cluster.load(replace=True, from_="latest"), f"Read on topic {cluster.topic}"
    )
    cluster.grant("READ")
    cluster.grant("READ", prefix="workers.", resource_type=ResourceType.GROUP)
    run_every_command(cluster, tmp_path)


@pytest.mark.faults
def test_kafka_denial_names_the_permission(restricted_cluster, caplog):
    cluster = restricted_cluster
    assert_denied(cluster.load, f"Describe on topic {cluster.topic}")
    cluster.grant("DESCRIBE")
    assert_denied(cluster.load, f"Create on topic {cluster.topic}")
    cluster.grant("CREATE")
    recommender = cluster.load()

    # With no Write permission at all, InitProducerId fails before any Produce request.
    assert_denied(lambda: recommender.rate("A", "X", 1), "Write on")
    cluster.grant("WRITE", prefix="inbox.")
    assert_denied(lambda: recommender.rate("A", "X", 1), f"Write on topic {cluster.topic}")
    cluster.grant("WRITE")
    recommender.rate("A", "X", 1)


@pytest.mark.faults
def test_load_retries_a_denied_inbox_deletion(restricted_cluster, caplog):
    cluster = restricted_cluster
    cluster.grant("CREATE", "DESCRIBE")
    cluster.load()
    [old_inbox] = cluster.list_inbox_topics()
    cluster.load(replace=True)
    assert "DescribeConfigs" in caplog.text
    assert f"Delete on topic {old_inbox}" in caplog.text
    cluster.grant("DELETE")
    cluster.load(replace=True)
    wait_until(lambda: len(cluster.list_inbox_topics()) == 1)


@pytest.mark.faults
def test_source_topic_needs_only_read_rights(restricted_cluster, authorizing_kafka, caplog):
    cluster = restricted_cluster
    source_topic = f"{cluster.name}.site"
    create_topic(authorizing_kafka.address, source_topic)
    send_value(authorizing_kafka.address, source_topic, json.dumps(RATINGS).encode())
    cluster.grant("READ", prefix="site")
    for prefix in ("ratings", "rejected", "inbox."):
        cluster.grant("CREATE", "DELETE", "DESCRIBE_CONFIGS", "READ", "WRITE", prefix=prefix)
    cluster.grant("READ", prefix="workers.", resource_type=ResourceType.GROUP)
    recommender = cluster.load(source_topic=source_topic, shards=2)
    recommender.forget("B")
    cluster.start_workers()
    recommender.wait(60)
    assert_exact(recommender, Reference(RATINGS[:2]))
    assert "WARNING" not in cluster.log_path.read_text() + caplog.text
