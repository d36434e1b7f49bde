"""Workers crash, stall, join and leave in the middle of a stream."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from sharding.domain.query import Query
from streamer.stores.redis.connection import RedisConnection
from streamer.stores.redis.query_queue import QueryQueue, QueryReply
from tests.support.cluster_harness import ClusterHarness, parse_worker_pid
from tests.support.fault_workload import FaultWorkload, generate_initial_ratings, start_workload
from tests.support.polling import wait_until
from tests.support.servers import Redis, RedisCluster

SHORT_SESSION_SETTINGS = {"session_timeout_ms": 3000, "heartbeat_interval_ms": 300}


@pytest.mark.parametrize(
    ("isolated_redis", "similarity"),
    [(Redis, "cosine"), (RedisCluster, "recent")],
    indirect=["isolated_redis"],
)
def test_killed_worker_is_restarted(isolated_cluster, similarity):
    isolated_cluster.configure_kafka(**SHORT_SESSION_SETTINGS)
    workload = start_workload(isolated_cluster, similarity=similarity)
    with workload.suspend_workers_mid_stream() as (killed_worker, _):
        killed_worker.kill()
    isolated_cluster.wait_for_workers(2, excluded_pids=[killed_worker.pid])
    workload.assert_nothing_lost()


@pytest.mark.faults
def test_new_workers_resume_after_all_processes_are_killed(isolated_cluster, similarity):
    isolated_cluster.configure_kafka(**SHORT_SESSION_SETTINGS)
    workload = start_workload(isolated_cluster, similarity=similarity)
    with workload.suspend_workers_mid_stream() as workers:
        for process in (*isolated_cluster.supervisors, *workers):
            process.kill()
    assert isolated_cluster.recommender.top5("u1").items
    isolated_cluster.start_workers(3)
    workload.assert_nothing_lost()


def test_paused_worker_rejoins_after_rebalance(isolated_cluster, similarity):
    isolated_cluster.configure_kafka(**SHORT_SESSION_SETTINGS)
    workload = start_workload(isolated_cluster, similarity=similarity)
    with workload.suspend_workers_mid_stream() as (paused_worker, other_worker):
        other_worker.resume()
        isolated_cluster.wait_for_workers(1, excluded_pids=[paused_worker.pid])
        isolated_cluster.recommender.wait(60)
    assert paused_worker.pid in isolated_cluster.wait_for_workers(2)
    workload.assert_nothing_lost()


@pytest.mark.faults
def test_shards_rebalance_when_workers_join_and_leave(isolated_cluster, similarity):
    workload = start_workload(isolated_cluster, 1, similarity=similarity)
    with workload.suspend_workers_mid_stream():
        isolated_cluster.start_workers(1, expected_worker_count=0)
        supervisor = isolated_cluster.start_workers(3, expected_worker_count=0)
    isolated_cluster.wait_for_workers(5)
    with workload.suspend_workers_mid_stream():
        supervisor.terminate()
    assert supervisor.wait(30) == 0
    isolated_cluster.wait_for_workers(2)
    workload.assert_nothing_lost()


@pytest.mark.faults
def test_surplus_worker_stands_by(cluster):
    workload = start_workload(cluster, 2, shards=2)
    cluster.start_workers(1, expected_worker_count=0)
    wait_until(lambda: len(list_group_members(cluster)) == 3)
    with workload.suspend_workers_mid_stream():
        cluster.supervisors[0].terminate()
    assert cluster.supervisors[0].wait(30) == 0
    cluster.wait_for_workers(1)
    workload.assert_nothing_lost()


@pytest.mark.faults
def test_worker_keeps_shards_when_loading_exceeds_session_timeout(isolated_cluster, isolated_redis):
    isolated_cluster.configure_kafka(**SHORT_SESSION_SETTINGS)
    isolated_cluster.load(generate_initial_ratings(), groups="5x3,10x1")
    workload = FaultWorkload(isolated_cluster)
    workload.send_batches(30)
    workload.pause_stream()
    workload.refresh()
    separator = "&" if "?" in isolated_redis.store else "?"
    isolated_cluster.connection["store"] += f"{separator}socket_timeout=90"
    for node in isolated_redis.nodes:
        node.execute_command("CLIENT", "PAUSE", 90_000, "WRITE")  # loading starts with a write
    isolated_cluster.start_workers(expected_worker_count=0)
    initial_members = wait_until(lambda: list_group_members(isolated_cluster))
    time.sleep(8)
    assert isolated_cluster.get_lag()
    for node in isolated_redis.nodes:
        node.execute_command("CLIENT", "UNPAUSE")
    workload.assert_nothing_lost()
    [seconds] = re.findall(r"loaded in (\S+) s", isolated_cluster.log_path.read_text())
    assert float(seconds) > 6
    assert list_group_members(isolated_cluster) == initial_members


@pytest.mark.faults
def test_failover_takes_under_twenty_seconds_with_default_settings(
    restartable_kafka, redis, tmp_path
):
    with ClusterHarness(redis.url, restartable_kafka.address, None, tmp_path) as cluster:
        workload = start_workload(cluster, 1)
        recommender = cluster.recommender
        cluster.start_workers(1, expected_worker_count=2)
        with workload.suspend_workers_mid_stream() as (killed_worker, _):
            user = next(
                f"u{index}"
                for index in range(150)
                if get_owner_pid(cluster, f"u{index}") == killed_worker.pid
            )
            cluster.supervisors[0].kill()
            killed_worker.kill()
            kill_time = time.monotonic()
        assert recommender.top5(user).items  # the stored list needs no worker
        recommender.top5(user, "2001-01-01", timeout=60)
        seconds = time.monotonic() - kill_time
        loading_seconds = float(re.findall(r"loaded in (\S+) s", cluster.log_path.read_text())[-1])
        print(f"Failover took {seconds:.1f} s, of which loading took {loading_seconds} s")
        assert seconds - loading_seconds < 20
        workload.assert_nothing_lost()


def test_query_is_resubmitted_after_worker_crash(redis):
    with (
        closing(RedisConnection(redis.url, "asking")) as connection,
        ThreadPoolExecutor(1) as executor,
    ):
        queue = QueryQueue(connection, "generation")
        future = executor.submit(queue.submit_query, 3, Query("u"), 20)
        wait_until(lambda: queue.receive_request([3]))
        _, request = wait_until(lambda: queue.receive_request([3]), 15)
        queue.send_reply(request, reply := QueryReply(message="from the next worker"))
        assert future.result() == reply
        assert queue.receive_request([3]) is None


def get_owner_pid(cluster, user):
    shards = cluster.recommender.status().shards
    return parse_worker_pid(shards[cluster.recommender.inspect(user).shard].worker)


def list_group_members(cluster):
    group = cluster.get_consumer_group()
    description = cluster.admin.describe_groups([group])[group]
    if description["group_state"] != "Stable":
        return []
    return [member["member_id"] for member in description["members"]]
