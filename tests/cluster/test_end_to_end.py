"""Ratings through real Kafka and worker processes, into exact lists in real Redis."""

import json
import signal
import time
from random import Random
from zlib import crc32

import psutil
import pytest
from redis import Redis

from deploy.servers import find_free_port
from streamer import BadUsage, Recommender, Unavailable
from tests.support import event_streams
from tests.support.polling import wait_until
from tests.support.reference import Reference, assert_exact, export_neighbour_lists, get_item_scores


def test_stream_from_plain_client_produces_exact_lists(cluster):
    random = Random(1)
    initial_records = event_streams.generate_ratings(random, 8000, users=300, items=400)
    streamed_records = event_streams.generate_mixed_records(
        random, 6000, users=360, items=450, start=8000, forgets=0.002
    )
    recommender = cluster.load(initial_records, groups="5x3,15x1")
    reference = Reference(initial_records + streamed_records)
    supervisor = cluster.start_workers(3)
    cluster.send(streamed_records)
    recommender.wait(60)

    assert_exact(recommender, reference, [4000, 11_000])
    neighbours = export_neighbour_lists(recommender)
    past_neighbours = export_neighbour_lists(recommender, at=11_000)
    ranked_lists = {user: reference.rank_items(user, neighbours[user]) for user in neighbours}
    for user in random.sample([user for user, ranked in ranked_lists.items() if ranked], 40):
        ranked = ranked_lists[user]
        assert get_item_scores(recommender.top5(user)) == ranked[:5]
        assert get_item_scores(recommender.top5(user, n=9, offset=3)) == ranked[3:12]
        historical_ranking = reference.rank_items(user, past_neighbours.get(user, ()), 11_000)
        assert (
            get_item_scores(recommender.top5(user, 11_000, explain=True)) == historical_ranking[:5]
        )
    status = recommender.status()
    assert status.ratings == len(reference.get_all_ratings())
    assert [shard.lag for shard in status.shards] == [0] * 8

    children = psutil.Process(supervisor.pid).children()
    supervisor.send_signal(signal.SIGINT)
    assert supervisor.wait(20) == 0
    assert len(children) == 3
    assert not any(child.is_running() for child in children)
    assert not any(shard.worker for shard in recommender.status().shards)
    assert "Traceback" not in cluster.log_path.read_text()


@pytest.mark.parametrize(("shards", "workers"), [(1, 1), (8, 1), (8, 2)])
def test_empty_deployment_builds_lists_from_stream(cluster, shards, workers):
    random = Random(2)
    records = event_streams.generate_ratings(random, 3000, users=80, items=120)
    recommender = cluster.load(shards=shards, groups="3x2,7x1", similarity="cosine")
    reference = Reference(records)
    cluster.start_workers(workers)
    for batch in event_streams.split_into_batches(random, records):
        recommender.produce(batch)
    recommender.wait(60)
    assert len(export_neighbour_lists(recommender)) == 80
    assert_exact(recommender, reference)

    new_user_records = [
        {"user": "new", "item": str(index), "rating": index + 1, "time": 5000} for index in range(5)
    ]
    recommender.produce(new_user_records)
    reference.apply_records(new_user_records)
    recommender.wait(60)
    assert [
        user for user, _ in export_neighbour_lists(recommender)["new"]
    ] == reference.find_neighbours("new", 10)

    recommender.refresh(groups="4x1", similarity="jaccard")
    recommender.wait(60)
    for user, neighbour_list in export_neighbour_lists(recommender).items():
        assert neighbour_list == [
            (other, 1) for other in reference.find_neighbours(user, 4, "jaccard")
        ]
    assert recommender.status().settings["similarity"] == "jaccard"
    assert_exact(recommender, reference)

    expected = reference.rank_popular_items("unknown")
    wait_until(lambda: get_item_scores(recommender.top5("unknown")) == expected[:5], 10)
    recommender.items([{"item": expected[0][0], "available": False}])
    recommender.wait(60)
    assert get_item_scores(recommender.top5("unknown")) == expected[1:6]
    with pytest.raises(BadUsage, match="category 'nope'"):
        recommender.top5("new", category="nope")


@pytest.fixture
def recommender(cluster):
    """An empty deployment in which B is the only neighbour of A."""
    neighbours = {"user": ["A"], "neighbour": ["B"]}
    return cluster.load(neighbours_file=neighbours, groups="1x1")


def test_invalid_records_are_dead_lettered_and_can_be_resubmitted(cluster, recommender, tmp_path):
    valid_records = [{"user": "B", "item": item, "rating": 4} for item in "XY"]
    invalid_records = [
        b'{"user": "B", "it',
        None,
        b"\xff\xfe",
        b'{"user":"B","item":"Z","rating":NaN}',
    ]
    cluster.send([valid_records[0], *invalid_records, valid_records[1]], partition=3)
    for _ in range(2):  # a restart does not stall on them either
        cluster.stop_workers()
        cluster.start_workers()
        recommender.wait(60)
        assert get_item_scores(recommender.top5("A")) == [("X", 4), ("Y", 4)]
        assert recommender.status().rejected == 4

    mixed = b'[{"user":"B","item":"V","rating":2},{"user":"B","item":"W","rating":"five"}]'
    cluster.send([mixed], timestamp_ms=int(time.time() * 1000) - 60_000)
    recommender.wait(60)
    recommender.export("rejected", export_path := tmp_path / "rejected.jsonl")
    lines = [json.loads(line) for line in export_path.read_text().splitlines()]
    assert len(lines) == 5
    assert all(line["rejected"]["reason"] for line in lines)
    export_path.write_text(json.dumps(lines[0] | {"rating": 5}))
    recommender.produce(export_path)
    recommender.wait(60)
    assert get_item_scores(recommender.top5("A", time.time() - 50)) == [("W", 5), ("V", 2)]


def test_routing_ignores_record_key_and_lists_are_plain_json(cluster, recommender, redis):
    cluster.start_workers()
    events = [
        {"user": "B", "item": "007", "rating": rating, "time": 100 * rating} for rating in (3, 1, 2)
    ]
    cluster.send(events[:1])
    cluster.send(events[1:2], partition=crc32(b"B") % 8)
    cluster.send([events[2], {"user": "B", "item": 7, "rating": 0.5}], key=None)
    recommender.wait(60)
    key = f"{cluster.connection['name']}:{{{crc32(b'A') % 8}}}:lists"
    assert json.loads(Redis.from_url(redis.url).hget(key, "A")) == {
        "items": [{"item": "007", "score": 3}, {"item": "7", "score": 0.5}]
    }
    assert get_item_scores(recommender.top5("A", 250)) == [("007", 2)]


def test_forget_leaves_nothing_in_redis(cluster, redis):
    random = Random(3)
    name = "somebody@example.org"
    user_records = [
        {"user": name, "item": str(index), "rating": 3.217, "time": index} for index in range(12)
    ]
    records = event_streams.generate_ratings(random, 600, users=30) + user_records
    recommender = cluster.load(records)
    client = Redis.from_url(redis.url)

    def dump_redis():
        readers = {b"string": client.get, b"hash": client.hgetall}
        keys = list(client.scan_iter(f"{cluster.connection['name']}:*"))
        parts = list(keys)
        for key in keys:
            read_value = readers.get(client.type(key), client.dump)
            value = read_value(key)
            if isinstance(value, dict):
                parts += [*value, *value.values()]
            else:
                parts.append(value or b"")
        return b"\n".join(parts)

    traces = name.encode(), (3217).to_bytes(4, "little") + b"11\n"
    assert all(trace in dump_redis() for trace in traces)
    cluster.start_workers(2)
    recommender.forget(name)
    recommender.produce(user_records)  # dropped, because they predate the erasure
    recommender.wait(60)
    assert not any(trace in dump_redis() for trace in traces)
    assert not recommender.top5(name).known
    assert_exact(recommender, Reference(records[:600]))


def test_unavailable_error_names_missing_component(cluster, recommender):
    with pytest.raises(Unavailable, match=r"needs a worker.*shard 3"):
        recommender.top5("A", "2020-01-01", timeout=0.2)
    recommender.rate("B", "X", 1)
    with pytest.raises(Unavailable, match="no worker owns shard"):
        recommender.wait(0.2)
    with pytest.raises(Unavailable, match=r"Redis at 127\.0\.0\.1"):
        Recommender.open(f"redis://127.0.0.1:{find_free_port()}")
    unreachable_connection = cluster.connection | {"kafka": f"127.0.0.1:{find_free_port()}"}
    with Recommender.open(**unreachable_connection) as client:
        assert client.top5("A").known  # needs only Redis
        with pytest.raises(Unavailable, match=r"Kafka at 127\.0\.0\.1"):
            client.rate("B", "X", 1)
