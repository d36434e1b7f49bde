"""`load` in a cluster: existing topics, replacing, and failures that keep the old data."""

import json
import subprocess
import sys
import time

import pytest

from streamer import Recommender, StreamerError, Unavailable
from tests.support.fault_workload import generate_initial_ratings
from tests.support.reference import Reference, assert_exact, export_rows


def consume_and_list_items(cluster):
    cluster.start_workers()
    cluster.recommender.wait(60)
    cluster.stop_workers()
    return sorted(row["item"] for row in export_rows(cluster.recommender, "ratings"))


def list_generations(server, name):
    keys = [
        key for node in server.nodes for key in node.execute_command("KEYS", f"{name}:????????:*")
    ]
    return {key.split(b":")[1] for key in keys}


def test_topic_with_custom_field_names_is_read_from_requested_offset(cluster, run_cli, tmp_path):
    def run_load(*options, status=0):
        options += ("--topic", cluster.topic, "--columns", "user=uid,item=sku,rating=stars")
        return run_cli(*cluster.arguments, "load", *options, status=status)

    cluster.topic = f"{cluster.name}-shop"
    now = int(time.time())
    cluster.admin.create_topics({cluster.topic: {"num_partitions": 2}}, wait_for_metadata=True)
    for item, stars, age_seconds in (("old", 3, 7200), ("recent", 4, 60), ("bad", "many", 30)):
        record = {"uid": 1, "sku": item, "stars": stars, "user": "somebody else"}
        cluster.send([record], key=None, partition=1, timestamp_ms=(now - age_seconds) * 1000)
    run_load()
    cluster.recommender = cluster.enter_context(Recommender.open(**cluster.connection))
    assert consume_and_list_items(cluster) == ["old", "recent"]

    line = json.loads(run_cli(*cluster.arguments, "export", "rejected").stdout)
    assert "many" in line["rejected"]["reason"]
    (tmp_path / "fixed.jsonl").write_text(json.dumps(line | {"rating": 5}))
    run_cli(*cluster.arguments, "produce", "fixed.jsonl")
    assert "--replace" in run_load(status=1).stderr
    assert "--from" in run_load("--replace", status=2).stderr
    run_load("--replace", "--from", now - 3600)
    assert consume_and_list_items(cluster) == ["bad", "recent"]
    rows = export_rows(cluster.recommender, "ratings")
    assert {row["user"] for row in rows} == {"1"}
    assert line["time"] in {row["time"] for row in rows}

    run_load("--replace", "--from", "latest")
    cluster.recommender.rate(1, "new", 2)
    assert consume_and_list_items(cluster) == ["new"]


def test_failed_load_keeps_old_data(isolated_cluster, isolated_redis):
    old_ratings = generate_initial_ratings()[:1000]
    new_ratings = generate_initial_ratings()[1000:]
    recommender = isolated_cluster.load(old_ratings)
    initial_state = (
        list_generations(isolated_redis, isolated_cluster.name),
        isolated_cluster.list_inbox_topics(),
    )

    def fill_redis(stage, _):
        if stage == "Storing lists":
            isolated_redis.nodes[0].execute_command("CONFIG", "SET", "maxmemory", 1)

    with pytest.raises(Unavailable, match="out of memory"):
        isolated_cluster.load(new_ratings, replace=True, progress=fill_redis)
    isolated_redis.nodes[0].execute_command("CONFIG", "SET", "maxmemory", 0)
    with pytest.raises(StreamerError, match="five"):
        isolated_cluster.load([*new_ratings, new_ratings[0] | {"rating": "five"}], replace=True)
    assert_exact(recommender, Reference(old_ratings))
    assert (
        list_generations(isolated_redis, isolated_cluster.name),
        isolated_cluster.list_inbox_topics(),
    ) == initial_state


KILLED_LOAD_PROGRAM = """
import json, os, sys
from streamer import Recommender
def exit_while_storing(stage, _):
    if stage == "Storing lists":
        os._exit(9)
ratings = {"user": ["a", "b"], "item": ["x", "x"]}
Recommender.load(ratings, **json.loads(sys.argv[1]), replace=True, progress=exit_while_storing)
"""


def test_load_removes_data_of_killed_load(isolated_cluster, isolated_redis):
    old_ratings = generate_initial_ratings()[:1000]
    new_ratings = generate_initial_ratings()[1000:]
    recommender = isolated_cluster.load(old_ratings)
    command = [sys.executable, "-c", KILLED_LOAD_PROGRAM, json.dumps(isolated_cluster.connection)]
    assert subprocess.run(command, timeout=300).returncode == 9
    assert_exact(recommender, Reference(old_ratings))
    assert len(list_generations(isolated_redis, isolated_cluster.name)) == 2

    isolated_cluster.load(new_ratings, replace=True, shards=2)
    assert_exact(recommender, Reference(new_ratings))
    assert (
        len(list_generations(isolated_redis, isolated_cluster.name))
        == len(isolated_cluster.list_inbox_topics())
        == 1
    )
    assert sum(len(node.execute_command("KEYS", "*:lists")) for node in isolated_redis.nodes) == 2


def test_later_load_supersedes_concurrent_load(cluster, redis):
    earlier_ratings = generate_initial_ratings()[:1000]
    later_ratings = generate_initial_ratings()[1000:]

    def run_later_load(stage, _):
        if stage == "Storing lists":
            cluster.load(later_ratings)

    with pytest.raises(StreamerError, match="a later load"):
        cluster.load(earlier_ratings, progress=run_later_load)
    assert_exact(cluster.recommender, Reference(later_ratings))
    assert len(list_generations(redis, cluster.name)) == 1
