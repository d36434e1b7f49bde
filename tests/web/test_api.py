"""The HTTP operations, on a SQLite deployment."""

import json
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import msgspec
import pytest

from streamer import Recommender
from streamer.validation.scalars import parse_date
from tests.support.http_server import RATINGS, get_user_path
from tests.support.polling import wait_until

JSON_HEADERS = {"Content-Type": "application/json"}


@pytest.fixture
def recommender(server):
    with Recommender.open(server.store_path) as recommender:
        yield recommender


def convert_to_json_value(result):
    return msgspec.json.decode(msgspec.json.encode(result))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"n": 20, "offset": 3},
        {"at": "2001-09-09T03:50:00+02:00"},
        {"at": 1_000_000_300, "explain": True},
        {"exclude": ["0", "1", "2", "3"], "category": ["red", "blue"]},
        {"model": "item"},
    ],
)
def test_top5_matches_the_library(server, recommender, options):
    answer = server.get_json("/users/u1/top5", **options)
    assert answer["items"]
    assert answer == convert_to_json_value(recommender.top5("u1", **options))


def test_inspect_status_and_similar_match_the_library(server, recommender):
    assert server.get_json("/users/u1") == convert_to_json_value(recommender.inspect("u1"))
    assert server.get_json("/status") == convert_to_json_value(recommender.status())
    assert server.get_json("/users/unknown/top5") == convert_to_json_value(
        recommender.top5("unknown")
    )
    similar = server.get_json("/items/3/similar", n=2, category="red")
    assert len(similar["items"]) == 2
    assert similar == convert_to_json_value(recommender.similar("3", n=2, category="red"))


@pytest.mark.parametrize("user", ["a/b", "a/top5", "é ü+?#", "%2F", "007", "a/../b", "x" * 256])
def test_unusual_id_can_be_written_read_and_erased(server, user):
    assert server.post_records({"user": user, "item": user, "rating": 4}) == {"accepted": 1}
    assert server.get_json(get_user_path(user))["candidates"] == [{"rating": 4, "items": [user]}]
    answer = server.get_json(get_user_path(user, "/top5"))
    assert (answer["user"], answer["known"]) == (user, True)
    assert server.request_json("DELETE", get_user_path(user)) == {"accepted": 1}
    assert not server.get_json(get_user_path(user, "/top5"))["known"]


def test_acknowledged_rating_is_visible_in_a_fans_list(server):
    fan = server.get_json("/users/u2")["fans"][0]
    records = [
        {"op": "item", "item": "hit", "title": "A Hit"},
        {"user": "u2", "item": "hit", "rating": 900},
    ]
    assert server.post_records(records) == {"accepted": 2}
    top_entry = server.get_json(get_user_path(fan["user"], "/top5"))["items"][0]
    assert top_entry == {"item": "hit", "score": 900 * fan["coefficient"], "title": "A Hit"}
    server.post_records({"op": "unrate", "user": "u2", "item": "hit"})
    assert server.get_json(get_user_path(fan["user"], "/top5"))["items"][0]["item"] != "hit"


def test_external_write_is_visible_between_server_writes(server, recommender):
    fan = server.get_json("/users/u3")["fans"][0]
    for rating in (700, 800, 0):
        server.post_records({"user": "busy", "item": "1", "rating": rating})
        recommender.rate("u3", "external", rating)
        top_entry = server.get_json(get_user_path(fan["user"], "/top5"))["items"][0]
        assert (top_entry == {"item": "external", "score": rating * fan["coefficient"]}) == (
            rating > 0
        )


def test_invalid_record_rejects_only_its_own_request(server):
    def post_message(index):
        records = [
            {"user": f"m{index}", "item": "1", "rating": 1},
            {"op": "item", "item": f"m{index}"},
        ]
        if index % 2 == 0:
            return server.post_records(records)
        record_without_rating = {"user": f"m{index}", "item": "2"}
        return server.post_records([*records, record_without_rating], 400)

    with ThreadPoolExecutor(16) as pool:
        responses = list(pool.map(post_message, range(32)))
    assert responses[0] == {"accepted": 2}
    assert responses[1]["rejected"] == [{"index": 2, "reason": "the rating is missing"}]
    for index in range(32):
        is_valid = index % 2 == 0
        assert server.get_json(f"/users/m{index}")["known"] == is_valid
        items = server.get_json("/items", q=f"m{index}")["items"]
        assert (items == [{"item": f"m{index}"}]) == is_valid


@pytest.mark.parametrize(
    ("method", "path", "status", "expected_message"),
    [
        ("GET", "/users/u1/top5?at=2001", 400, "ambiguous"),
        ("GET", "/users/u1/top5?n=1001", 400, "parameter n is invalid"),
        ("GET", "/users/u1/top5?timeout=nan", 400, "parameter timeout is invalid"),
        ("GET", "/users/u1/top5?n=1&n=2", 400, "only once"),
        ("GET", "/users/u1/top5?limit=3", 400, "unknown parameter 'limit'"),
        ("GET", "/users/u1/top5?exclude=%FF", 400, "UTF-8"),
        ("GET", "/users/u1/top5?model=absent", 400, "absent"),
        ("GET", "/users/%FF/top5", 400, "invalid Unicode"),
        ("DELETE", "/users/a%0Ab", 400, "control character"),
        ("GET", "/users/a/b/top5", 404, "%2F"),
        ("GET", "/static/absent.js", 404, "Not Found"),
        ("DELETE", "/users/u1/top5", 405, "Not Allowed"),
        ("POST", "/ratings", 415, "application/json"),
    ],
)
def test_errors_are_json_and_name_the_cause(server, method, path, status, expected_message):
    assert expected_message in server.request_json(method, path, status)["error"]


@pytest.mark.parametrize("body", [b"", b"{", b"\xff", b"[" * 100_000, b"null", b"[[]]"], ids=len)
def test_malformed_body_is_rejected(server, body):
    problem = server.request_json("POST", "/ratings", 400, data=body, headers=JSON_HEADERS)
    assert "Nothing was written" in problem["error"]


def test_oversized_body_is_rejected_by_content_length(server):
    assert server.request_json(
        "POST", "/ratings", data=b"[]".ljust(10**6), headers=JSON_HEADERS
    ) == {"accepted": 0}
    with server.open_connection() as connection:
        connection.request("POST", "/ratings", headers=JSON_HEADERS | {"Content-Length": 10**6 + 1})
        response = connection.getresponse()
        assert response.status == 413
        assert "1 MB" in json.load(response)["error"]


def test_chunked_body_is_rejected_when_it_exceeds_the_limit(server):
    with server.open_connection() as connection:
        connection.request(
            "POST", "/ratings", headers=JSON_HEADERS | {"Transfer-Encoding": "chunked"}
        )
        connection.send(b"%x\r\n" % 10**9 + b" " * (10**6 + 1))
        assert connection.getresponse().status == 413


def test_idle_server_stores_its_lists_for_other_processes(server):
    server.post_records({"user": "idle", "item": "1", "rating": 3})
    with closing(sqlite3.connect(server.store_path)) as connection:
        wait_until(
            lambda: connection.execute("SELECT 1 FROM lists WHERE name = 'idle'").fetchone(), 10
        )


def test_blocked_write_does_not_stall_the_event_loop(server):
    with (
        ThreadPoolExecutor() as pool,
        closing(sqlite3.connect(server.store_path)) as other_connection,
    ):
        other_connection.execute("BEGIN IMMEDIATE")
        write_future = pool.submit(
            server.post_records, {"user": "blocked", "item": "1", "rating": 3}
        )
        with pytest.raises(TimeoutError):
            write_future.result(0.3)
        read_future = pool.submit(server.get_json, "/users/u1/top5")
        for path in ["/healthz", "/readyz"] * 5:
            assert pool.submit(server.get_json, path).result(5) == {"ok": True}
        other_connection.rollback()
        assert write_future.result() == {"accepted": 1}
        assert read_future.result()["items"]


def test_browse_operations_return_users_items_and_timeline(server_with_key):
    def get_json(path, **parameters):
        headers = {"Authorization": f"Bearer {server_with_key.api_key}"}
        return server_with_key.request_json("GET", path, params=parameters, headers=headers)

    assert get_json("/users")["users"] == [f"u{index}" for index in range(12)]
    entries = get_json("/items", q="7 FILM", n=3)["items"]
    assert [entry["item"] for entry in entries] == ["7", "17", "27"]
    own_seconds = sorted({record["time"] for record in RATINGS if record["user"] == "u1"})
    times = list(map(parse_date, get_json("/users/u1/timeline")["times"]))
    assert times == [(seconds + 1) * 1000 for seconds in own_seconds]
    assert get_json("/users/unknown/timeline")["times"] == []


def test_metrics_count_requests_without_naming_users(server):
    def read_metric(series):
        text = server.send_request("GET", "/metrics").text
        assert "secret" not in text
        return sum(float(line.split()[1]) for line in text.splitlines() if line.startswith(series))

    read_series = 'streamer_http_request_seconds_count{operation="top5",status="200"}'
    previous_read_count = read_metric(read_series)
    previous_record_count = read_metric("streamer_http_records_total")
    server.get_json("/users/secret/top5")
    server.post_records([{"user": "secret", "item": item, "rating": 1} for item in "12"])
    assert read_metric(read_series) == previous_read_count + 1
    assert read_metric("streamer_http_records_total") == previous_record_count + 2
