"""FAILOVER behind a TCP proxy: the old primary stays up as a replica, with its connections."""

import pytest

from deploy.servers import HOST
from streamer import Unavailable
from streamer.stores.redis.connection import RedisConnection
from tests.support.cluster_harness import ClusterHarness
from tests.support.fault_workload import start_workload
from tests.support.polling import wait_until
from tests.support.servers import Redis, TcpProxy

WRITES = {
    "command": lambda client: client.set("key", 1),
    "pipeline": lambda client: client.pipeline(transaction=False).set("key", 1).execute(),
    "transaction": lambda client: client.pipeline(transaction=True).set("key", 1).execute(),
    "script": lambda client: client.eval("redis.call('SET', KEYS[1], 1)", 1, "key"),
    "shebang script": lambda client: client.eval("#!lua\nreturn 1", 1, "key"),
}


@pytest.fixture
def primary(tmp_path):
    with Redis(tmp_path / "primary", "--repl-diskless-sync-delay", "0") as server:
        yield server


@pytest.fixture
def proxy(primary):
    with TcpProxy(primary.port) as server:
        yield server


@pytest.fixture
def run_failover(primary, proxy, tmp_path):
    def promote_replica():
        wait_until(
            lambda: primary.execute_command("INFO").get("slave0", {}).get("state") == "online"
        )
        primary.execute_command("FAILOVER")
        wait_until(lambda: replica.execute_command("INFO")["role"] == "master")
        proxy.target_port = replica.port

    with Redis(tmp_path / "replica", "--replicaof", HOST, str(primary.port)) as replica:
        yield promote_replica


def test_readonly_error_discards_every_pooled_connection(proxy, run_failover, request):
    connections = {}
    busy_connections = {}
    for name in WRITES:
        connection = RedisConnection(f"redis://{HOST}:{proxy.port}", "test")
        connections[name] = connection
        request.addfinalizer(connection.close)
        pool = connection.client.connection_pool
        busy_connections[name], *idle_connections = (pool.get_connection() for _ in range(3))
        for idle_connection in idle_connections:
            pool.release(idle_connection)
    run_failover()

    for name, write in WRITES.items():
        connection = connections[name]
        with pytest.raises(Unavailable, match="read-only replica"), connection.translate_errors():
            write(connection.client)
        connection.client.connection_pool.release(busy_connections[name])
        for _ in range(3):
            write(connection.client)
            connection.client.connection_pool.get_connection()  # the next write takes another one


@pytest.mark.faults
def test_workers_and_clients_reconnect_after_failover(kafka, proxy, run_failover, tmp_path):
    with ClusterHarness(f"redis://{HOST}:{proxy.port}", kafka.address, None, tmp_path) as cluster:
        workload = start_workload(cluster)
        with workload.suspend_workers_mid_stream():
            run_failover()
        with pytest.raises(Unavailable, match="read-only replica"):
            cluster.recommender.top5("u1", at=100)
        assert cluster.recommender.top5("u1", at=100, timeout=60).user == "u1"
        workload.assert_nothing_lost()
