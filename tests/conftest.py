"""Fixtures that every test package can use."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support.cluster_harness import ClusterHarness
from tests.support.paths import PROJECT_ROOT
from tests.support.servers import Kafka, Redis

SHARED_DIRECTORY = PROJECT_ROOT.parent / "shared"


def pytest_configure():
    """A shell's background job ignores SIGINT, and the processes under test would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def clear_streamer_environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith("STREAMER_")]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def shared_directory():
    """The directory beside the checkout with data sets that may not be redistributed."""
    if not SHARED_DIRECTORY.is_dir():
        pytest.skip("needs the real data sets in ../shared")
    return SHARED_DIRECTORY


@pytest.fixture(scope="session")
def kafka(tmp_path_factory):
    with Kafka(tmp_path_factory.mktemp("kafka")) as server:
        yield server


@pytest.fixture(scope="session")
def redis(tmp_path_factory):
    with Redis(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture
def cluster(kafka, redis, tmp_path):
    """A deployment with a unique name on the shared servers. Nothing is loaded yet."""
    with ClusterHarness(redis.url, kafka.address, None, tmp_path) as deployment:
        yield deployment


@pytest.fixture
def run_cli(tmp_path):
    """A function that runs `streamer` in a subprocess and asserts its exit status."""

    def run_command(*arguments, status=0, input=None):
        command = [sys.executable, "-m", "streamer", *map(str, arguments)]
        result = subprocess.run(
            command, cwd=tmp_path, input=input, capture_output=True, text=True, timeout=300
        )
        assert "Traceback" not in result.stderr, result.stderr
        assert result.returncode == status, result.stderr
        return result

    return run_command
