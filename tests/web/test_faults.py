"""Concurrent clients, a killed server, and outages of Redis and Kafka."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPException
from itertools import count
from random import Random
from typing import NamedTuple

import psutil

from streamer import Recommender
from tests.support.cluster_harness import ClusterHarness
from tests.support.http_server import ITEMS, RATINGS, ServerProcess
from tests.support.polling import wait_until
from tests.support.reference import Reference, assert_exact, export_rows
from tests.support.servers import Redis

CLIENT_COUNT = 32
WRITES_BEFORE_KILL = 600


class WriteLog(NamedTuple):
    acknowledged: list[dict]
    in_flight: list[dict]  # each client's last record, which may or may not have been written


def write_and_read_until_killed(server):
    """Run concurrent clients, kill the server while they are active, and return their writes."""
    write_log = WriteLog(acknowledged=[], in_flight=[])

    def run_client(client_index):
        random = Random(client_index)
        with server.open_connection() as connection:

            def request_json(*request):
                connection.request(*request)
                response = connection.getresponse()
                assert response.status == 200, response.read()
                return json.load(response)

            for write_index in count():
                # All times are equal, so arrival order alone determines a pair's current rating.
                record = {
                    "user": f"u{random.randrange(30)}",
                    "item": f"{client_index}-{write_index % 3}",
                    "rating": 1 + write_index,
                    "time": 1_100_000_000,
                }
                headers = {"Content-Type": "application/json"}
                try:
                    request_json("POST", "/ratings", json.dumps(record), headers)
                    write_log.acknowledged.append(record)
                    answer = request_json("GET", f"/users/u{random.randrange(30)}/top5")
                    assert len(answer["items"]) == 5
                except (OSError, HTTPException):
                    write_log.in_flight.append(record)
                    break

    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        futures = [pool.submit(run_client, index) for index in range(CLIENT_COUNT)]
        try:
            wait_until(lambda: len(write_log.acknowledged) > WRITES_BEFORE_KILL)
            assert not [future.result() for future in futures if future.done()]
        finally:
            server.process.kill()
    for future in futures:
        future.result()
    return write_log


def assert_no_write_lost(recommender, write_log):
    stored_ratings = {
        (row["user"], row["item"], row["rating"]) for row in export_rows(recommender, "ratings")
    }
    stored_in_flight = [
        record
        for record in write_log.in_flight
        if (record["user"], record["item"], str(record["rating"])) in stored_ratings
    ]
    assert_exact(recommender, Reference(RATINGS + write_log.acknowledged + stored_in_flight))


def test_killed_embedded_server_loses_no_acknowledged_rating(store_path, tmp_path):
    with ServerProcess(tmp_path, "serve", "--store", store_path) as server:
        write_log = write_and_read_until_killed(server)
    with Recommender.open(store_path) as recommender:
        assert_no_write_lost(recommender, write_log)


def test_killed_cluster_server_loses_no_acknowledged_rating(cluster, tmp_path):
    recommender = cluster.load(RATINGS, items=ITEMS, groups="3x3,6x1", shards=4)
    cluster.start_workers()
    with ServerProcess(tmp_path, "serve", *cluster.arguments) as server:
        write_log = write_and_read_until_killed(server)
    with ServerProcess(tmp_path, "serve", *cluster.arguments) as server:
        assert server.request_json("POST", "/wait?timeout=60") == {"ok": True}
        assert_no_write_lost(recommender, write_log)

        def is_equal_to_library(user, **options):
            items = server.get_json(f"/users/{user}/top5", **options)["items"]
            item_scores = [(entry["item"], entry["score"]) for entry in items]
            expected = [
                (entry.item, entry.score) for entry in recommender.top5(user, **options).items
            ]
            return item_scores and item_scores == expected

        with ThreadPoolExecutor(16) as pool:  # concurrently, so that reads share batches
            assert all(pool.map(is_equal_to_library, [f"u{index}" for index in range(40)]))
        assert is_equal_to_library("u1", at=1_000_000_300)
        assert is_equal_to_library("u1", n=9)
        assert server.get_json("/users/u1/timeline")["times"][-1] == "2004-11-09T11:33:21Z"
        assert server.get_json("/items", q="film 79")["items"] == [ITEMS[79]]
        assert server.get_json("/users")["users"]


@contextmanager
def suspend_server(server):
    process = psutil.Process(server.pid)
    process.suspend()
    try:
        yield
    finally:
        process.resume()


def test_outage_returns_503_and_the_server_recovers(kafka, tmp_path):
    rating = {"user": "u1", "item": "new", "rating": 5}
    with (
        Redis(tmp_path / "redis") as redis,
        ClusterHarness(redis.url, kafka.address, "outage", tmp_path) as cluster,
    ):
        cluster.load(RATINGS, shards=2)
        with ServerProcess(tmp_path, "serve", *cluster.arguments) as server:

            def wait_until_ok(method, path, **options):
                return wait_until(lambda: server.send_request(method, path, **options).ok)

            server.post_records(rating)
            assert server.get_json("/users/u1/top5", n=9)["degraded"]
            problem = server.get_json("/users/u1/top5", 503, at="2030-01-01", timeout=0.1)
            assert "streamer worker" in problem["error"]
            assert (
                "Nothing is lost" in server.request_json("POST", "/wait?timeout=0.1", 503)["error"]
            )

            with suspend_server(kafka):
                server.post_records(rating, 503)
                assert server.get_json("/users/u1/top5")["items"]
            wait_until_ok("POST", "/ratings", json=rating)

            with suspend_server(redis):
                assert "for 2 s" in server.get_json("/users/u1/top5", 503)["error"]
                start_seconds = time.monotonic()
                assert server.send_request("GET", "/users/u1/top5").headers["retry-after"] == "1"
                assert time.monotonic() - start_seconds < 2, (
                    "a detected outage must fail immediately"
                )
            wait_until_ok("GET", "/readyz")

            redis.stop()
            assert "Redis at" in server.get_json("/users/u1/top5", 503)["error"]
            assert str(redis.port) not in server.get_json("/readyz", 503)["error"]
            server.post_records(rating, 503)
            assert server.get_json("/healthz") == {"ok": True}
            redis.start()
            wait_until_ok("GET", "/users/u1/top5")
        assert server.process.returncode == 0
