"""Compare serving current lists over HTTP with an empty route (/healthz) of the same server.

python -m benchmarks.serving [RATINGS] [--connections 32] [--only embedded|cluster]

Without a file it serves the demo's data. The client is a plain socket loop, so that the server is
the bottleneck. It compares every list with the library's.
"""

import argparse
import re
import selectors
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import cycle
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from urllib.parse import quote

import duckdb
import msgspec
import psutil

from benchmarks.measurement import format_flags, get_cpu_seconds
from deploy.servers import HOST, Kafka, Redis
from streamer import Recommender
from streamer.cli import demo_data

MAX_USERS = 2000


class RunningServer(NamedTuple):
    """A `streamer serve` process and its port."""

    port: int
    process: psutil.Process


class ResponseRate(NamedTuple):
    """Responses per second of wall-clock time, and per second of the server's CPU time."""

    wall: float
    cpu: float


@contextmanager
def run_server(connection: dict[str, Any]) -> Iterator[RunningServer]:
    """Run `streamer serve` on a free port until the context exits."""
    command = [sys.executable, "-m", "streamer", "serve", "--port=0", *format_flags(connection)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            line = server.stderr.readline() if server.stderr else ""
            if not (address := re.search(r"http://.*:(\d+)", line)):
                raise RuntimeError(f"the server did not start: {line}")
            yield RunningServer(int(address[1]), psutil.Process(server.pid))
        finally:
            server.terminate()


def encode_request(path: str) -> bytes:
    """Return an HTTP GET request for `path`."""
    return f"GET {path} HTTP/1.1\r\nHost: {HOST}\r\n\r\n".encode()


def generate_load(port: int, bodies: dict[bytes, bytes], connections: int, seconds: float) -> int:
    """Keep one request in flight on each connection.

    Args:
        port: The server's port on loopback.
        bodies: The expected response body for each encoded request.
        connections: The number of concurrent connections.
        seconds: How long to send requests.

    Returns:
        The number of responses.

    Raises:
        RuntimeError: An expected body did not arrive within 30 s.
    """
    requests = cycle(bodies.items())
    response_count = 0
    with ExitStack() as stack, selectors.DefaultSelector() as selector:
        pending: dict[Any, tuple[bytes, bytes]] = {}  # the expected body, and the bytes received

        def send_request(client: Any) -> None:
            message, body = next(requests)
            client.send(message)
            pending[client] = body, b""

        for _ in range(connections):
            client_socket = stack.enter_context(socket.create_connection((HOST, port)))
            selector.register(client_socket, selectors.EVENT_READ)
            send_request(client_socket)
        end = time.perf_counter() + seconds
        while pending:
            events = selector.select(30)
            is_running = time.perf_counter() < end
            if not events:
                raise RuntimeError(f"wrong or missing response: {pending.popitem()[1]}")
            for key, _ in events:
                client: Any = key.fileobj
                body, received = pending.pop(client)
                received += client.recv(65536)
                if not received.endswith(body):
                    pending[client] = body, received
                    continue
                response_count += 1
                if is_running:
                    send_request(client)
    return response_count


def measure_serving(
    connection: dict[str, Any], directory: Path, options: argparse.Namespace
) -> None:
    """Load a deployment, serve it, and print a row for each connection count."""
    if options.ratings:
        ratings = options.ratings
        items = None
    else:
        ratings = demo_data.generate_ratings()
        items = demo_data.generate_films()
    with Recommender.load(ratings, items=items, **connection) as recommender:
        export_path = directory / "top5.parquet"
        recommender.export("top5", export_path)
        users = (
            duckdb.read_parquet(str(export_path))
            .select("user")
            .distinct()
            .limit(MAX_USERS)
            .fetchall()
        )
        lists = {
            encode_request(f"/users/{quote(user, safe='')}/top5"): msgspec.json.encode(
                recommender.top5(user)
            )
            for (user,) in users
        }
    empty = {encode_request("/healthz"): b'{"ok":true}'}
    with run_server(connection) as (port, server):

        def measure_rate(bodies: dict[bytes, bytes], connections: int) -> ResponseRate:
            start_time = time.perf_counter()
            initial_cpu_seconds = get_cpu_seconds(server)
            response_count = generate_load(port, bodies, connections, options.seconds)
            cpu_seconds = get_cpu_seconds(server) - initial_cpu_seconds
            seconds = time.perf_counter() - start_time
            return ResponseRate(wall=response_count / seconds, cpu=response_count / cpu_seconds)

        generate_load(port, lists, connections=4, seconds=0.2)  # warm-up
        for connections in options.connections:
            runs = [
                (measure_rate(empty, connections), measure_rate(lists, connections))
                for _ in range(options.repeats)
            ]
            print(
                f"{'cluster' if 'kafka' in connection else 'embedded':<9}{connections:>12}"
                f"{median(baseline.wall for baseline, _ in runs):>10,.0f}"
                f"{median(measured.wall for _, measured in runs):>10,.0f}"
                f"{median(measured.wall / baseline.wall for baseline, measured in runs):>7.2f}"
                f"{median(measured.cpu / baseline.cpu for baseline, measured in runs):>8.2f}",
                flush=True,
            )


def main() -> None:
    """Measure the selected modes."""
    parser = argparse.ArgumentParser(description="Time current lists against an empty route.")
    parser.add_argument("ratings", type=Path, nargs="?")
    parser.add_argument("--connections", type=int, nargs="+", default=[32])
    parser.add_argument("--seconds", type=float, default=1, help="of each run")
    parser.add_argument("--repeats", type=int, default=5, help="the median is reported")
    parser.add_argument("--only", choices=["embedded", "cluster"])
    options = parser.parse_args()
    print(f"{'mode':<9}{'connections':>12}{'empty/s':>10}{'lists/s':>10}{'ratio':>7}{'by CPU':>8}")
    with TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        if options.only != "cluster":
            measure_serving({"store": directory / "streamer.db"}, directory, options)
        if options.only != "embedded":
            with Kafka(directory / "kafka") as kafka, Redis(directory / "redis") as redis:
                measure_serving({"store": redis.url, "kafka": kafka.address}, directory, options)


if __name__ == "__main__":
    main()
