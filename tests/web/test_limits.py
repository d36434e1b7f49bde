"""Proxies without a key, stalled clients and oversized requests."""

import json
import socket
import time
from contextlib import ExitStack, suppress
from http.client import HTTPResponse
from typing import NamedTuple

import pytest

from tests.support.http_server import API_KEY, ServerProcess

DESCRIPTOR_LIMIT = 128
HEALTH_REQUEST = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n"
POST_HEADER = (
    b"POST /ratings HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    b"Content-Length: %d\r\n\r\n"
)


class JsonResponse(NamedTuple):
    status: int
    body: dict


def open_socket(server, request=b""):
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=8)
    connection.sendall(request)
    return connection


def read_response(connection):
    with HTTPResponse(connection) as response:
        response.begin()
        return JsonResponse(status=response.status, body=json.load(response))


def read_until_closed(connection):
    received = b""
    with suppress(ConnectionResetError):
        while chunk := connection.recv(65_536):
            received += chunk
    return received


def send_blank_lines(connection, timeout_seconds):
    for _ in range(timeout_seconds * 10):
        connection.sendall(b"\r\n")
        time.sleep(0.1)


def test_nginx_default_proxy_request_needs_a_key(server, server_with_key):
    request = "DELETE /users/proxied HTTP/1.0\r\nHost: 127.0.0.1:8000\r\nConnection: close\r\n"
    with open_socket(server, f"{request}\r\n".encode()) as connection:
        status, body = read_response(connection)
    assert status == 403
    assert "STREAMER_API_KEY" in body["error"]
    request += f"X-Forwarded-For: 192.0.2.1\r\nAuthorization: Bearer {API_KEY}\r\n\r\n"
    with open_socket(server_with_key, request.encode()) as connection:
        assert read_response(connection) == (200, {"accepted": 1})


@pytest.mark.parametrize(
    "name", ["Forwarded", "X-Forwarded-Proto", "X-Real-IP", "Via", "CF-Connecting-IP", "Referer"]
)
def test_proxy_header_needs_a_key(server, name):
    headers = {name: "https://site.example/"}
    assert "proxy" in server.request_json("GET", "/users/u1", 403, headers=headers)["error"]
    server.request_json("GET", "/healthz", headers=headers)


def test_direct_client_may_close_its_connection_and_send_a_referer(server):
    server.request_json(
        "GET", "/users/u1", headers={"Connection": "close", "Referer": f"{server.url}/"}
    )


@pytest.mark.parametrize(
    "prefix",
    [
        b"GET /",
        b"GET / HTTP/1.1\r\nX-Padding: ",
        b"POST /wait HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n"
        b"0\r\nX-Trailer: ",
    ],
)
def test_oversized_header_is_rejected(server, prefix):
    with open_socket(server, prefix + b"a" * 90_000) as connection:
        assert b"HTTP/1.1 431 " in read_until_closed(connection)


def test_header_limit_applies_to_each_request(server):
    with server.open_connection() as connection:
        for _ in range(3):
            connection.request("GET", "/healthz", headers={"X-Padding": "a" * 60_000})
            assert json.load(connection.getresponse()) == {"ok": True}


def test_pipeline_length_is_limited(server):
    with open_socket(server, HEALTH_REQUEST * 1400) as connection:
        assert read_until_closed(connection).count(b"HTTP/1.1 200 ") < 1400
    with open_socket(server, HEALTH_REQUEST * 50 + b"GET /healthz HTTP/1.0\r\n\r\n") as connection:
        assert read_until_closed(connection).count(b"HTTP/1.1 200 ") == 51


def test_stalled_connections_are_evicted_before_descriptors_run_out(store_path, tmp_path):
    limits = (DESCRIPTOR_LIMIT, DESCRIPTOR_LIMIT)
    setup_code = f"import resource; resource.setrlimit(resource.RLIMIT_NOFILE, {limits})"
    server = ServerProcess(tmp_path, "serve", "--store", store_path, setup_code=setup_code)
    with server, ExitStack() as connections:
        server.get_json("/healthz")
        for _ in range(2 * DESCRIPTOR_LIMIT):
            connections.enter_context(open_socket(server, b"GET /"))
        assert server.get_json("/users/u1")["known"]


def test_client_timeout_closes_only_stalled_connections(store_path, tmp_path):
    setup_code = "from streamer.web import protocol; protocol.CLIENT_TIMEOUT_SECONDS = 1"
    server = ServerProcess(tmp_path, "serve", "--store", store_path, setup_code=setup_code)
    with server, ExitStack() as connections:
        reused = connections.enter_context(open_socket(server, HEALTH_REQUEST))
        idle = connections.enter_context(open_socket(server, HEALTH_REQUEST))
        assert read_response(reused).status == read_response(idle).status == 200
        reused.sendall(b"\r\n")
        stalled = [
            connections.enter_context(open_socket(server, request))
            for request in (b"", b"GET / HTTP/1.1\r\nHo", POST_HEADER % 100 + b"[")
        ]
        large_request = HEALTH_REQUEST.replace(b"healthz", b"openapi.json")
        not_reading = connections.enter_context(open_socket(server, large_request * 900))
        with open_socket(server, POST_HEADER % 200_002 + b"[]") as slow_upload:
            for _ in range(10):
                time.sleep(0.15)
                slow_upload.sendall(b" " * 20_000)
            assert read_response(slow_upload) == (200, {"accepted": 0})
        idle.sendall(HEALTH_REQUEST)
        assert read_response(idle).status == 200
        for connection in (reused, *stalled):
            assert read_until_closed(connection).startswith(b"HTTP/1.1 408 ")
        with pytest.raises(ConnectionError):
            send_blank_lines(not_reading, timeout_seconds=15)


def test_array_of_invalid_elements_reports_the_first_twenty(server):
    problem = server.post_records([0] * 300_000, 400)
    assert [rejection["index"] for rejection in problem["rejected"]] == list(range(20))


def test_timestamp_alias_orders_ratings(server):
    record = {"user": "aliased", "item": "1", "rating": 5, "timestamp": "2020-01-01"}
    server.post_records(record | {"timestamp": "2024-01-01"})
    server.post_records({"op": "unrate", "user": "aliased", "item": "1", "timestamp": "2020-01-01"})
    assert server.get_json("/users/aliased")["ratings"] == 1
