"""Status and metrics of a running cluster, and the server configurations that it rejects."""

import gc
import json
import logging
import os
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from deploy.servers import HOST, find_free_port
from streamer import BadUsage, Recommender, Unavailable
from streamer.config import resolve_connection
from streamer.kafka.client import KafkaClients
from tests.support.cluster_harness import ClusterHarness
from tests.support.compose import SERVICES, get_service_command
from tests.support.fault_workload import generate_initial_ratings
from tests.support.polling import wait_until
from tests.support.servers import Kafka, RedisCluster


def fetch_metrics(port):
    with build_opener(ProxyHandler({})).open(
        f"http://{HOST}:{port}/metrics", timeout=10
    ) as response:
        families = text_string_to_metric_families(response.read().decode())
    return {sample.name: sample.value for family in families for sample in family.samples}


def test_worker_reports_status_and_metrics_and_idles(cluster, run_cli):
    records = generate_initial_ratings()
    port = find_free_port()
    recommender = cluster.load(records[:3000], shards=2)
    cluster.send([*records[3000:], b"not JSON"])
    result = run_cli(*cluster.arguments, "status", "--check", "--format=json", status=1)
    assert "shards with no worker: 0, 1" in result.stderr
    assert sum(shard["lag"] for shard in json.loads(result.stdout)["shards"]) == 1001

    cluster.start_workers(1, f"--metrics-port={port}")
    recommender.wait(60)
    [worker] = cluster.get_worker_processes()
    table = run_cli(*cluster.arguments, "status", "--check").stdout
    rows = [line.split() for line in table.splitlines()[-2:]]
    assert [(row[1].rpartition(":")[2], row[2]) for row in rows] == [(str(worker.pid), "0")] * 2
    assert sum(int(row[3]) for row in rows) == 150

    wait_until(lambda: fetch_metrics(port)["streamer_events_total"] == 1000)
    samples = {name.removeprefix("streamer_"): value for name, value in fetch_metrics(port).items()}
    assert [samples[name] for name in ("rejected_total", "loads_total", "shards")] == [1, 1, 2]
    assert samples["deliveries_total"] > 1000
    assert samples["recomputes_total"] > 0
    assert samples["event_to_list_seconds_sum"] > 0
    assert samples["lag_records"] == 0

    group = cluster.get_consumer_group()

    def get_committed_count():
        offsets = cluster.admin.list_group_offsets({group: None})[group]
        return sum(
            metadata.offset
            for partition, metadata in offsets.items()
            if partition.topic == cluster.topic
        )

    def get_cpu_seconds():
        cpu_times = worker.cpu_times()
        return cpu_times.user + cpu_times.system

    initial_cpu_seconds = get_cpu_seconds()
    start_time = time.monotonic()
    time.sleep(2)
    wait_until(lambda: get_committed_count() == 1001)  # for Kafka's own lag monitors
    cpu_fraction = (get_cpu_seconds() - initial_cpu_seconds) / (time.monotonic() - start_time)
    print(f"An idle worker used {cpu_fraction:.1%} of a core")
    assert cpu_fraction < 0.05

    port_conflict = run_cli(*cluster.arguments, "worker", f"--metrics-port={port}", status=1)
    assert f"cannot serve metrics on {HOST}:{port}" in port_conflict.stderr


def test_redis_with_eviction_policy_is_rejected(isolated_cluster, isolated_redis, run_cli):
    isolated_cluster.load()
    isolated_redis.nodes[-1].execute_command("CONFIG", "SET", "maxmemory-policy", "allkeys-lru")
    for command in (["worker"], ["load", "--replace"]):
        result = run_cli(*isolated_cluster.arguments, *command, status=1)
        assert "set it to noeviction" in result.stderr


def test_failed_connections_leave_no_thread_or_socket(monkeypatch):
    monkeypatch.setattr(logging.getLogger("kafka"), "propagate", False)  # pytest would keep them

    def count_threads_and_descriptors():
        gc.collect()
        return threading.active_count(), psutil.Process().num_fds()

    connection_config = resolve_connection(
        "redis://unused", f"{HOST}:{find_free_port()}", None, None
    )
    with closing(KafkaClients(connection_config)) as clients:
        initial_usage = count_threads_and_descriptors()
        with pytest.raises(Unavailable, match="ECONNREFUSED"):
            clients.create_consumer(bootstrap_timeout_ms=200)
        assert all(
            current_count <= initial_count
            for current_count, initial_count in zip(
                count_threads_and_descriptors(), initial_usage, strict=True
            )
        )


@pytest.mark.faults
def test_compose_worker_waits_for_load_and_stops_cleanly(cluster):
    service = SERVICES["worker"]
    command = get_service_command(service)
    settings = {f"STREAMER_{name.upper()}": value for name, value in cluster.connection.items()}
    assert service["environment"].keys() < settings.keys()
    settings["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with cluster.log_path.open("a") as log:
        container = subprocess.Popen(command, env=os.environ | settings, stderr=log)
    cluster.supervisors.append(container)
    cluster.wait_for_log("run `streamer load`")
    cluster.load(generate_initial_ratings())
    cluster.wait_for_workers(1)
    container.terminate()
    assert container.wait(30) == 0


@pytest.mark.faults
def test_redis_cluster_requires_url_option(kafka, tmp_path):
    with RedisCluster(tmp_path) as servers:
        for node in servers.nodes:
            with pytest.raises(BadUsage, match=r"add \?cluster=true"):
                Recommender.load(store=node.url, kafka=kafka.address)


@pytest.mark.faults
def test_topics_take_the_brokers_replication_factor(redis, tmp_path):
    """One broker cannot host three replicas, so its error shows the requested factor."""
    with (
        Kafka(tmp_path / "kafka", {"default.replication.factor": 3}) as kafka,
        ClusterHarness(redis.url, kafka.address, None, tmp_path) as cluster,
    ):
        for topic in (None, "existing"):
            with pytest.raises(Unavailable, match="replication factor of 3"):
                cluster.load(topic=topic)
            topic_options = {"num_partitions": 1, "replication_factor": 1}
            cluster.admin.create_topics({"existing": topic_options}, raise_errors=False)
