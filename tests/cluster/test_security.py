"""TLS, SASL and passwords against the real servers. No output contains a secret."""

import pytest

from streamer import BadUsage, Recommender, StreamerError
from streamer.kafka.config import read_config
from tests.support.cluster_harness import ClusterHarness
from tests.support.fault_workload import generate_initial_ratings
from tests.support.reference import Reference, assert_exact
from tests.support.servers import Kafka, Redis

SECRET = "hunter2"
REDIS_PASSWORD = f"{SECRET}/#?@ %"


@pytest.fixture(scope="module")
def secure_kafka(tmp_path_factory):
    with Kafka(tmp_path_factory.mktemp("secure-kafka"), secure=True) as server:
        yield server


@pytest.fixture(scope="module")
def secure_redis(tmp_path_factory):
    with Redis(tmp_path_factory.mktemp("redis"), password=REDIS_PASSWORD, tls=True) as server:
        yield server


@pytest.fixture
def secure_cluster(secure_kafka, secure_redis, tmp_path):
    with ClusterHarness(secure_redis.url, secure_kafka.sasl_address, None, tmp_path) as deployment:
        yield deployment


def build_login_settings(kafka, **changes):
    return {
        "security.protocol": "SASL_SSL",
        "ssl.ca.location": kafka.ca,
        "sasl.mechanism": "SCRAM-SHA-512",
        "sasl.username": kafka.username,
        "sasl.password": kafka.password,
    } | changes


def test_deployment_runs_over_tls_and_leaks_no_secret(
    secure_cluster, secure_kafka, run_cli, tmp_path
):
    secure_cluster.configure_kafka(**build_login_settings(secure_kafka))
    records = generate_initial_ratings()
    recommender = secure_cluster.load(records[:3000])
    secure_cluster.start_workers()
    recommender.produce(records[3000:])
    recommender.wait(60)
    assert_exact(recommender, Reference(records))

    outputs = [
        repr(recommender.status()),
        *(" ".join(process.cmdline()) for process in secure_cluster.get_worker_processes()),
    ]
    for command in ("status --check", "export rejected", "export snapshot -o backup.db"):
        result = run_cli(*secure_cluster.arguments, *command.split())
        outputs += result.stdout, result.stderr
    secure_cluster.stop_workers()
    outputs += secure_cluster.log_path.read_text(), (tmp_path / "backup.db").read_text("latin-1")
    assert "Assigned shards" in secure_cluster.log_path.read_text()
    assert not [text for text in outputs if SECRET in text or secure_kafka.password in text]


@pytest.mark.parametrize("mechanism", ["PLAIN", "SCRAM-SHA-256", None])
def test_kafka_client_supports_other_mechanisms_and_tls_without_sasl(
    secure_cluster, secure_kafka, mechanism
):
    if mechanism:
        secure_cluster.configure_kafka(
            **build_login_settings(secure_kafka, **{"sasl.mechanism": mechanism})
        )
    else:
        secure_cluster.connection["kafka"] = secure_kafka.ssl_address
        secure_cluster.configure_kafka(security_protocol="ssl", ssl_cafile=secure_kafka.ca)
    secure_cluster.load().rate("a", "b", 1)
    assert secure_cluster.get_lag() == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sasl.password": SECRET}, "rejected the login: check the user name, password"),
        ({"ssl.ca.location": "other-ca.pem"}, "not trusted for this host: check ssl_cafile"),
        ({"ssl.ca.location": "missing.pem"}, "missing.pem"),
        ({"security.protocol": "PLAINTEXT"}, "check --kafka and --kafka-config"),
    ],
)
def test_wrong_kafka_settings_are_named(
    secure_cluster, secure_kafka, secure_redis, run_cli, tmp_path, change, message
):
    (tmp_path / "other-ca.pem").write_text(secure_redis.ca.read_text())
    secure_cluster.configure_kafka(**build_login_settings(secure_kafka, **change))
    expected_status = 2 if "missing" in message else 1
    result = run_cli(*secure_cluster.arguments, "load", status=expected_status)
    [line] = result.stderr.splitlines()
    assert message in line
    assert SECRET not in line
    assert secure_kafka.password not in line


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("rediss://:{secret}@{address}?ssl_ca_certs={ca}", "rejected the password"),
        ("rediss://{address}?ssl_ca_certs={ca}", "rejected the password"),
        ("rediss://:{secret}@{address}", "not trusted for this host: check .ssl_ca_certs"),
        ("rediss://:{secret}@{address}?ssl_ca_certs=missing.pem", "missing.pem"),
        ("redis://:{secret}@{address}", "rediss://"),
        ("rediss://:x@{address}/{secret}@{address}", "percent-encoded"),
        ("rediss://:{secret}@{address}?colour=red", "bad option"),
    ],
)
def test_wrong_redis_settings_are_named(secure_redis, url, message):
    url = url.format(secret=SECRET, address=f"127.0.0.1:{secure_redis.port}", ca=secure_redis.ca)
    with pytest.raises(StreamerError, match=message) as raised:
        Recommender.open(url)
    assert SECRET not in str(raised.value)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{SECRET}==", "line 2 of"),
        (SECRET, "one name=value on each line"),
        (f"sasl.pasword={SECRET}", "try s"),
        (f'sasl.jaas.config=Module required password="{SECRET}";', "try sasl_plain_username"),
        (f"request.timeout.ms={SECRET}", "request_timeout_ms must be a number"),
    ],
)
def test_invalid_settings_line_is_not_quoted(tmp_path, line, message):
    path = tmp_path / "kafka.properties"
    path.write_text(f"# settings\n{line}\n")
    with pytest.raises(BadUsage, match=message) as raised:
        read_config(path)
    assert SECRET not in str(raised.value).replace(str(path), "")
