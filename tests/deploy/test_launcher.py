"""`deploy/local` and the servers that it starts, through real clients."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import confluent_kafka
import psutil
import pytest
import redis
from kafka import KafkaAdminClient

from deploy import dependencies
from deploy.dependencies import LaunchError
from deploy.servers import HOST, find_free_port
from tests.support.kafka_helpers import create_topic, read_first_value, send_value
from tests.support.paths import PROJECT_ROOT
from tests.support.servers import Kafka, Redis, RedisCluster
from tests.support.stub_programs import write_stub_program

LAUNCHER_PATH = PROJECT_ROOT / "deploy/local"


def run_launcher(subcommand, directory, check=True, **options):
    command = [sys.executable, LAUNCHER_PATH, subcommand, "--folder", directory]
    return subprocess.run(command, capture_output=True, text=True, check=check, **options)


def start_servers(directory):
    output = run_launcher("up", directory).stdout
    return re.fullmatch(r"export STREAMER_STORE=(\S+) STREAMER_KAFKA=(\S+)\n", output).groups()


@pytest.fixture
def directory(tmp_path):
    """A data directory with random recorded ports, so that the default ports stay unused."""
    directory = tmp_path / "with a space"
    for name in ("redis", "kafka"):
        (directory / name).mkdir(parents=True)
        record = {"pid": os.getpid(), "port": find_free_port()}
        (directory / name / f"{name}.json").write_text(json.dumps(record))
    yield directory
    run_launcher("down", directory)


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    with Kafka(tmp_path_factory.mktemp("kafka"), {"num.partitions": 7}, secure=True) as broker:
        yield broker


def test_up_is_idempotent_and_data_survives_down_and_a_port_conflict(directory):
    store, kafka = start_servers(directory)
    redis.from_url(store).set("key", "kept")
    create_topic(kafka, "topic")
    send_value(kafka, "topic", b"kept")
    servers = [Redis(directory / "redis"), Kafka(directory / "kafka")]
    pids = [server.pid for server in servers]
    for pid in pids:
        sockets = psutil.Process(pid).net_connections()
        assert {connection.laddr.ip.removeprefix("::ffff:") for connection in sockets} == {HOST}

    assert start_servers(directory) == (store, kafka)
    assert [server.pid for server in servers] == pids

    assert run_launcher("down", directory).stdout == ""
    assert [server.pid for server in servers] == [None, None]

    with socket.create_server((HOST, servers[1].last_port)):
        same_store, moved_kafka = start_servers(directory)
    assert same_store == store
    assert moved_kafka != kafka
    assert redis.from_url(store).get("key") == b"kept"
    assert read_first_value(moved_kafka, "topic") == b"kept"


def test_down_ignores_a_process_that_reused_the_pid(directory):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as unrelated_process:
        (directory / "redis/redis.json").write_text(
            json.dumps({"pid": unrelated_process.pid, "port": 1})
        )
        assert "Redis is not running" in run_launcher("down", directory).stderr
        assert unrelated_process.poll() is None


def test_up_failure_names_the_log_and_stops_started_servers(directory, tmp_path):
    dependencies.fetch_kafka_jars()  # fetched while Java still works
    write_stub_program(
        tmp_path, "java", 'echo "openjdk 21"; case "$*" in *kafka.Kafka*) exit 1;; esac'
    )
    path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    result = run_launcher("up", directory, check=False, env={**os.environ, "PATH": path})
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.endswith(f"The reason is in {directory / 'kafka/kafka.log'}\n")
    assert "Started Redis" in result.stderr
    assert Redis(directory / "redis").pid is None


@pytest.mark.parametrize(
    ("name", "version_output", "min_major_version", "is_usable"),
    [
        ("java", "openjdk 17.0.15 2025-04-15", 17, True),
        ("java", "openjdk 11.0.2 2019-01-15", 17, False),
        ("java", "", 17, False),
        ("redis-server", "Redis server v=7.0.15 sha=00000000:0", 7, True),
        ("redis-server", "Redis server v=6.2.14 sha=00000000:0", 7, False),
    ],
)
def test_find_on_path_skips_outdated_versions(
    tmp_path, monkeypatch, name, version_output, min_major_version, is_usable
):
    path = write_stub_program(tmp_path, name, f"echo '{version_output}'")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert dependencies.find_on_path(name, min_major_version) == (path if is_usable else None)


def test_cache_retries_an_interrupted_download_and_reuses_a_complete_one(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def fail_partway(directory):
        (directory / "partial").mkdir(parents=True)
        raise LaunchError

    with pytest.raises(LaunchError):
        dependencies.ensure_cached("package", fail_partway)
    directory = dependencies.ensure_cached("package", Path.mkdir)
    assert not (directory / "partial").exists()
    assert dependencies.ensure_cached("package", fail_partway) == directory


def test_redis_retains_data_after_a_kill(tmp_path):
    with Redis(tmp_path, "--maxmemory", "64mb") as server:
        redis.from_url(server.url).set("key", "kept")
        pid = server.pid
        server.kill()
        assert not psutil.pid_exists(pid)
        client = redis.from_url(server.start().url)
        assert client.get("key") == b"kept"
        assert client.info()["maxmemory"] == 64 << 20


def test_stop_shuts_down_a_suspended_server_cleanly(tmp_path):
    with Redis(tmp_path) as server:
        os.kill(server.pid, signal.SIGSTOP)
    assert "ready to exit" in server.log.read_text()


def test_redis_with_tls_requires_its_password(tmp_path):
    with Redis(tmp_path, password="p@ss/word", tls=True) as server:
        assert redis.from_url(server.url).ping()
        with pytest.raises(redis.AuthenticationError):
            redis.from_url(f"rediss://{HOST}:{server.port}", ssl_ca_certs=server.ca).ping()


def test_redis_cluster_distributes_keys_and_retains_them_after_a_kill(tmp_path):
    keys = [f"key{index}" for index in range(30)]
    with RedisCluster(tmp_path) as cluster:
        with redis.RedisCluster.from_url(cluster.url) as client:
            client.mset_nonatomic(dict.fromkeys(keys, "kept"))
        assert all(redis.from_url(node.url).dbsize() for node in cluster.nodes)
        cluster.kill()
        with redis.RedisCluster.from_url(cluster.start().url) as client:
            assert client.mget_nonatomic(keys) == [b"kept"] * len(keys)


def test_kafka_applies_extra_settings(broker):
    with KafkaAdminClient(bootstrap_servers=broker.address) as admin:
        topic_options = {"num_partitions": -1, "replication_factor": -1}
        admin.create_topics({"defaults": topic_options}, wait_for_metadata=True)
        assert len(admin.describe_topics(["defaults"])[0]["partitions"]) == 7


@pytest.mark.parametrize("mechanism", Kafka.MECHANISMS)
def test_kafka_supports_tls_and_sasl(broker, mechanism):
    create_topic(broker.address, mechanism)
    send_value(
        broker.sasl_address,
        mechanism,
        b"private",
        security_protocol="SASL_SSL",
        ssl_cafile=str(broker.ca),
        sasl_mechanism=mechanism,
        sasl_plain_username=broker.username,
        sasl_plain_password=broker.password,
    )
    tls = {"security_protocol": "SSL", "ssl_cafile": str(broker.ca)}
    assert read_first_value(broker.ssl_address, mechanism, **tls) == b"private"


def test_kafka_hides_an_aborted_transaction(broker):
    create_topic(broker.address, "transactions")
    producer = confluent_kafka.Producer(
        {"bootstrap.servers": broker.address, "transactional.id": "test-producer"}
    )
    producer.init_transactions(30)
    for value, end_transaction in [
        (b"no", producer.abort_transaction),
        (b"yes", producer.commit_transaction),
    ]:
        producer.begin_transaction()
        producer.produce("transactions", value)
        producer.flush(30)
        end_transaction(30)
    assert read_first_value(broker.address, "transactions") == b"no"
    assert (
        read_first_value(broker.address, "transactions", isolation_level="read_committed") == b"yes"
    )


def test_kafka_retains_data_after_a_kill(broker):
    create_topic(broker.address, "durable")
    send_value(broker.address, "durable", b"kept")
    broker.kill()
    assert broker.pid is None
    assert read_first_value(broker.start().address, "durable", group_id="readers") == b"kept"
