"""Kafka and Redis restart, lose writes and reject them in the middle of a stream."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from threading import Event

import pytest
from kafka.admin import ConfigResource

from streamer import Unavailable
from tests.support.cluster_harness import ClusterHarness
from tests.support.fault_workload import start_workload
from tests.support.polling import wait_until
from tests.support.reference import export_rows


@pytest.mark.faults
def test_workers_resume_after_broker_restart(restartable_kafka, isolated_redis, tmp_path):
    with ClusterHarness(isolated_redis.store, restartable_kafka.address, None, tmp_path) as cluster:
        workload = start_workload(cluster)
        with workload.suspend_workers_mid_stream() as workers:
            restartable_kafka.kill()
        try:
            initial_rss_bytes = [worker.memory_info().rss for worker in workers]
            cluster.wait_for_log("ECONNREFUSED", min_count=2)
            assert cluster.recommender.top5("u1").items
            for worker, rss_bytes in zip(workers, initial_rss_bytes, strict=True):
                assert worker.memory_info().rss < rss_bytes + 100e6
        finally:
            restartable_kafka.start()
        cluster.wait_for_workers(2)
        workload.assert_nothing_lost()
        assert cluster.get_worker_processes() == workers


@pytest.mark.faults
def test_shared_recommender_recovers_from_broker_outage(restartable_kafka, redis, tmp_path):
    acknowledged = [[] for _ in range(4)]
    failure_counts = [0] * 6
    stop_event = Event()

    def call_until_stopped(thread):
        for item in count():
            try:
                if thread < len(acknowledged):
                    recommender.rate(f"u{thread}", item, 3)
                    acknowledged[thread].append((f"u{thread}", str(item)))
                else:
                    recommender.status()
            except Unavailable:
                failure_counts[thread] += 1
            if stop_event.wait(0.02):
                return

    def wait_for_more_writes():
        initial_counts = [len(writes) for writes in acknowledged]
        wait_until(
            lambda: all(
                len(writes) > initial_count + 5
                for writes, initial_count in zip(acknowledged, initial_counts, strict=True)
            )
        )

    with ClusterHarness(redis.url, restartable_kafka.address, None, tmp_path) as cluster:
        recommender = cluster.load()
        pool = ThreadPoolExecutor(6)
        threads = [pool.submit(call_until_stopped, thread) for thread in range(6)]
        try:
            wait_for_more_writes()
            restartable_kafka.kill()
            wait_until(lambda: min(failure_counts) > 1 or any(thread.done() for thread in threads))
            restartable_kafka.start()
            wait_for_more_writes()
        finally:
            stop_event.set()
            restartable_kafka.start()
            for thread in threads:
                thread.result(30)
        cluster.start_workers()
        recommender.wait(60)
        stored = {(row["user"], row["item"]) for row in export_rows(recommender, "ratings")}
        assert stored >= {pair for thread_writes in acknowledged for pair in thread_writes}


def test_workers_resume_after_redis_restart(isolated_cluster, isolated_redis, similarity):
    workload = start_workload(isolated_cluster, similarity=similarity)
    with workload.suspend_workers_mid_stream() as workers:
        isolated_redis.kill()
    isolated_cluster.wait_for_log("is unavailable", min_count=4)
    isolated_redis.start()
    workload.assert_nothing_lost()
    assert isolated_cluster.get_worker_processes() == workers


def test_workers_replay_after_redis_rollback(
    isolated_cluster, isolated_redis, tmp_path, similarity
):
    """In a Redis Cluster only one node rolls back, so the shards become inconsistent."""
    workload = start_workload(isolated_cluster, similarity=similarity)
    node = isolated_redis.nodes[0]
    with workload.suspend_workers_mid_stream():
        node.execute_command("SAVE")
    dumped_record_count = len(workload.records)
    wait_until(lambda: len(workload.records) > dumped_record_count + 800)
    with workload.suspend_workers_mid_stream():
        node.kill()
    shutil.rmtree(node.directory / "appendonlydir")
    node.arguments += ("--appendonly", "no")
    isolated_redis.start()
    workload.assert_nothing_lost()


def test_workers_resume_after_redis_out_of_memory(isolated_cluster, isolated_redis):
    workload = start_workload(isolated_cluster)
    node = isolated_redis.nodes[0]
    with workload.suspend_workers_mid_stream():
        node.execute_command("CONFIG", "SET", "maxmemory", 1)
    isolated_cluster.wait_for_log("out of memory", min_count=3)
    assert isolated_cluster.recommender.top5("u1").items
    node.execute_command("CONFIG", "SET", "maxmemory", 0)
    workload.assert_nothing_lost()


@pytest.mark.faults
def test_invalid_record_blocks_input_until_dead_lettered(isolated_cluster):
    def set_dead_letter_size_limit(max_bytes):
        topic = ConfigResource(
            "topic", f"{isolated_cluster.name}.rejected", {"max.message.bytes": max_bytes}
        )
        isolated_cluster.admin.alter_configs([topic])

    workload = start_workload(isolated_cluster)
    set_dead_letter_size_limit("100")
    time.sleep(1)  # the broker applies the setting after the controller has replied
    with workload.suspend_workers_mid_stream():
        isolated_cluster.send([b"not JSON " * 50])
    isolated_cluster.wait_for_log(f"{isolated_cluster.name}.rejected", min_count=2)
    with pytest.raises(Unavailable):
        isolated_cluster.recommender.wait(1)
    set_dead_letter_size_limit("1048588")
    workload.assert_nothing_lost()
    assert isolated_cluster.recommender.status().rejected == 1
    export_path = isolated_cluster.log_path.with_suffix(".jsonl")
    isolated_cluster.recommender.export("rejected", export_path)
    assert export_path.read_text().count("not JSON " * 50) == 1
