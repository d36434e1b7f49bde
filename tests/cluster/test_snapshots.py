"""`export snapshot` and `load --snapshot`: backup, moving to a cluster, and more shards."""

import json
import sqlite3
from contextlib import closing

import pytest
from kafka import TopicPartition

from streamer import Recommender
from streamer.stores.base import FORMAT
from tests.support.fault_workload import (
    INITIAL_RATING_COUNT,
    FaultWorkload,
    generate_initial_ratings,
    generate_mixed_batches,
    start_workload,
)
from tests.support.polling import wait_until
from tests.support.reference import Reference, assert_exact, export_neighbour_lists


def restore_snapshot(cluster, run_cli, *options, status=0):
    command = ["load", "--snapshot", "backup.db", "--replace", *options]
    return run_cli(*cluster.arguments, *command, status=status)


def test_snapshot_during_stream_restores_to_more_shards(isolated_cluster, run_cli, similarity):
    workload = start_workload(isolated_cluster, shards=3, similarity=similarity)
    workload.refresh()
    isolated_cluster.recommender.wait(60)
    initial_record_count = len(workload.records)
    run_cli(*isolated_cluster.arguments, "export", "snapshot", "-o", "backup.db")
    assert len(workload.records) > initial_record_count
    workload.pause_stream()
    assert "workers are alive" in restore_snapshot(isolated_cluster, run_cli, status=1).stderr
    isolated_cluster.stop_workers()
    restore_snapshot(isolated_cluster, run_cli, "--shards", 12)
    assert isolated_cluster.get_lag()
    isolated_cluster.start_workers(2)
    assert len(isolated_cluster.wait_for_workers(2)) == 12
    workload.assert_nothing_lost()
    assert len(isolated_cluster.list_inbox_topics()) == 1


@pytest.mark.faults
def test_snapshot_rewinds_offsets_only_for_unread_inboxes(cluster, run_cli):
    cluster.load(generate_initial_ratings())
    supervisor = cluster.start_workers(2)
    workload = FaultWorkload(cluster)
    workload.send_batches(30)
    workload.pause_stream()
    workload.refresh()
    cluster.recommender.wait(60)
    partitions = [TopicPartition(cluster.topic, partition) for partition in range(8)]
    end_offsets = cluster.admin.list_partition_offsets(dict.fromkeys(partitions, -1))
    cluster.admin.delete_records(
        {topic_partition: end.offset for topic_partition, end in end_offsets.items()}
    )  # expired

    # One worker routes to the other, which never reads its inboxes.
    pids_by_shard = cluster.wait_for_workers(2)
    (router, suspended_worker) = cluster.get_worker_processes()
    suspended_worker.suspend()
    unread_records = [
        {"user": f"u{9000 + index}", "item": "1", "rating": 4, "time": index} for index in range(40)
    ]
    cluster.send(unread_records, partition=pids_by_shard.index(router.pid))
    workload.records += unread_records
    router_shard = pids_by_shard.index(router.pid)
    wait_until(lambda: cluster.recommender.status().shards[router_shard].lag == 0)
    for process in (supervisor, router, suspended_worker):
        process.kill()
    assert cluster.get_lag()
    cluster.wait_for_unassigned_shards()

    run_cli(*cluster.arguments, "export", "snapshot", "-o", "backup.db")
    restore_snapshot(cluster, run_cli)
    cluster.start_workers()
    workload.assert_nothing_lost()


def test_embedded_to_cluster_and_back_keeps_history_items_and_erasures(cluster, run_cli, tmp_path):
    batches = generate_mixed_batches()
    records = generate_initial_ratings() + [record for _ in range(30) for record in next(batches)]
    records += [{"op": "forget", "user": user, "time": 10**6} for user in ("u1", "u2", "u3")]
    late_records = [
        {"user": user, "item": "1", "rating": 5, "time": 10**6 - 1} for user in ("u1", "u2", "u3")
    ]
    reference = Reference(records + late_records)
    options = {"groups": "3x4,5x1", "list_size": 7}
    with Recommender.load(
        records[:INITIAL_RATING_COUNT], tmp_path / "streamer.db", **options
    ) as embedded:
        embedded.produce(records[INITIAL_RATING_COUNT:])
        neighbours = export_neighbour_lists(embedded)
        answer = embedded.top5("u4", category="red")
    run_cli("export", "snapshot", "-o", "backup.db")

    recommender = cluster.load(snapshot=tmp_path / "backup.db")
    cluster.start_workers()
    recommender.produce(late_records[:2])
    recommender.wait(60)
    assert export_neighbour_lists(recommender) == neighbours
    assert recommender.top5("u4", category="red") == answer
    assert not recommender.top5("u1").known
    assert_exact(recommender, reference, [INITIAL_RATING_COUNT], n=7)

    run_cli(*cluster.arguments, "export", "snapshot", "-o", "again.db")
    with Recommender.load(store=":memory:", snapshot=tmp_path / "again.db") as restored:
        restored.produce(late_records)
        assert restored.status().settings["list_size"] == 7
        assert export_neighbour_lists(restored) == neighbours
        assert_exact(restored, reference, [INITIAL_RATING_COUNT], n=7)


def test_newer_format_is_rejected(cluster, redis, run_cli, tmp_path):
    cluster.load(generate_initial_ratings()[:100]).export("snapshot", tmp_path / "backup.db")
    with closing(sqlite3.connect(tmp_path / "backup.db")) as database:
        database.execute(f"PRAGMA user_version = {FORMAT + 1}")
    assert f"has format {FORMAT + 1}" in restore_snapshot(cluster, run_cli, status=1).stderr

    deployment_key = f"{cluster.name}:deployment"
    newer_deployment = json.loads(redis.execute_command("GET", deployment_key)) | {
        "format": FORMAT + 1,
        "settings": None,
    }
    redis.execute_command("SET", deployment_key, json.dumps(newer_deployment))
    for command in (["status"], ["worker"], ["load", "--replace"]):
        assert "upgrade it" in run_cli(*cluster.arguments, *command, status=1).stderr


@pytest.mark.faults
def test_restore_reports_records_expired_since_snapshot(cluster, run_cli, tmp_path):
    cluster.load(shards=1).export("snapshot", tmp_path / "backup.db")
    cluster.recommender.rate("a", "b", 1)
    cluster.admin.delete_records({TopicPartition(cluster.topic, 0): 1})
    assert "--from earliest" in restore_snapshot(cluster, run_cli, status=1).stderr
    restore_snapshot(cluster, run_cli, "--from", "earliest")
    assert len(cluster.recommender.status().shards) == 1
