"""Runs `streamer serve` in a subprocess, on a free loopback port."""

import os
import re
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection
from random import Random
from urllib.parse import quote

import requests

from tests.support import event_streams
from tests.support.polling import wait_until

API_KEY = "correct-horse-battery-staple"
MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
RATINGS = event_streams.generate_ratings(Random(7), 500, users=30, items=80, start=1_000_000_000)
ITEMS = [
    {
        "item": str(index),
        "title": f"Film {index}",
        "categories": [event_streams.CATEGORIES[index % 3]],
    }
    for index in range(80)
]
STARTUP_TIMEOUT_SECONDS = 240  # the server may have to compile its kernels


def get_user_path(user, suffix=""):
    """Return the URL path of a user, followed by `suffix`."""
    return f"/users/{quote(user, safe='')}{suffix}"


class ServerProcess:
    """A context manager that runs a server, and fails on exit if it has logged a traceback.

    Args:
        log_directory: Receives the server's output as server.log.
        *arguments: The command-line arguments, without `--port`.
        api_key: The value of STREAMER_API_KEY, or None for no key.
        setup_code: Python statements to run in the subprocess before the command.
    """

    def __init__(self, log_directory, *arguments, api_key=None, setup_code=None):
        self.api_key = api_key
        self.log_path = log_directory / "server.log"
        entry_point = ["-m", "streamer"]
        if setup_code:
            entry_point = ["-c", f"{setup_code}; from streamer.cli import main; main()"]
        self._command = [sys.executable, *entry_point, *map(str, arguments), "--port=0"]

    def __enter__(self):
        environment = {
            name: value for name, value in os.environ.items() if not name.startswith("STREAMER_")
        }
        environment["STREAMER_API_KEY"] = self.api_key or ""
        with self.log_path.open("w") as log_file:
            self.process = subprocess.Popen(
                self._command, stdout=log_file, stderr=log_file, env=environment
            )
        try:
            url_match = wait_until(self._find_url_in_log, STARTUP_TIMEOUT_SECONDS)
        except BaseException:
            self.process.kill()
            raise
        self.url = url_match.group()
        self.port = int(url_match["port"])
        return self

    def __exit__(self, *_):
        self.process.terminate()
        try:
            self.process.wait(30)
        finally:
            self.process.kill()
        assert "Traceback" not in self.log_path.read_text(), self.log_path.read_text()

    def send_request(self, method, path, **options):
        """Return the response to a request. `options` are passed to `requests`."""
        with requests.Session() as session:
            session.trust_env = False  # ignore proxy variables
            return session.request(method, self.url + path, timeout=120, **options)

    def request_json(self, method, path, expected_status=200, **options):
        """Send a request, assert the response's status and media type, and return its body."""
        response = self.send_request(method, path, **options)
        assert response.status_code == expected_status, response.text
        assert response.headers["content-type"] == "application/json"
        return response.json()

    def get_json(self, path, expected_status=200, **parameters):
        """Send a GET request with the query `parameters`, and return the response's body."""
        return self.request_json("GET", path, expected_status, params=parameters)

    def post_records(self, records, expected_status=200):
        """Send a record or a list of records to /ratings, and return the response's body."""
        return self.request_json("POST", "/ratings", expected_status, json=records)

    def open_connection(self):
        """Return a context manager of a persistent `HTTPConnection`."""
        return closing(HTTPConnection("127.0.0.1", self.port, timeout=60))

    def _find_url_in_log(self):
        assert self.process.poll() is None, self.log_path.read_text()
        return re.search(r"http://127\.0\.0\.1:(?P<port>\d+)(?= )", self.log_path.read_text())
