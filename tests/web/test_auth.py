"""Access control: the API key, cross-site requests and the listening address."""

import re
import socket

import pytest

from streamer import BadUsage, Recommender
from streamer.web.routes import OPERATIONS
from tests.support.http_server import API_KEY

HEALTH_PATHS = ("/healthz", "/readyz")
PROTECTED_ROUTES = [
    (operation.method, operation.path.format(id="u1"))
    for operation in OPERATIONS
    if operation.path not in HEALTH_PATHS
]


@pytest.mark.parametrize(
    "authorization", [None, "Bearer", "Bearer wrong", f"Basic {API_KEY}", "Bearer é"]
)
def test_protected_routes_require_the_api_key(server_with_key, authorization):
    for method, path in [
        *PROTECTED_ROUTES,
        ("GET", "/openapi.json"),
        ("GET", "/static%2F..%2Fstatus"),
    ]:
        server_with_key.request_json(method, path, 401, headers={"Authorization": authorization})
    headers = {"Authorization": f"Bearer {API_KEY}", "Host": "recommend.example"}
    assert server_with_key.request_json("GET", "/users/u1", headers=headers)["known"]


def test_health_checks_and_the_console_need_no_key(server_with_key):
    page = server_with_key.send_request("GET", "/")
    assert "default-src 'self'" in page.headers["content-security-policy"]
    for path in [*HEALTH_PATHS, *("/" + name for name in re.findall(r'"(static/.*?)"', page.text))]:
        assert server_with_key.send_request("GET", path).status_code == 200
    with server_with_key.open_connection() as connection:
        connection.request("GET", "/static/../auth.py")
        assert connection.getresponse().status == 404


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://other.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        {"Host": "rebound.example", "Origin": "http://rebound.example"},
        {"Host": "127.0.0.1.rebound.example"},
        {"Host": "["},
    ],
    ids=str,
)
def test_cross_site_request_is_rejected_without_an_api_key(server, headers):
    for method, path in PROTECTED_ROUTES:
        server.request_json(method, path, 403, headers=headers)
    assert server.get_json("/users/u1")["known"]


@pytest.mark.parametrize("host", ["localhost:8000", "[::1]:8000", "127.0.0.1"])
def test_loopback_host_headers_are_accepted(server, host):
    assert server.request_json(
        "GET", "/users/u1", headers={"Host": host, "Origin": f"http://{host}"}
    )


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "0"])
def test_non_loopback_address_requires_an_api_key(store_path, monkeypatch, host):
    monkeypatch.setenv("STREAMER_API_KEY", " ")
    monkeypatch.delattr(socket, "create_server")  # so that a broken check opens no socket
    with (
        Recommender.open(store_path) as recommender,
        pytest.raises(BadUsage, match="STREAMER_API_KEY"),
    ):
        recommender.serve(host, 0)


def test_port_in_use_is_reported(store_path, run_cli):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        result = run_cli(
            "serve", "--store", store_path, "--port", listener.getsockname()[1], status=1
        )
    assert "Choose another --host or --port" in result.stderr
