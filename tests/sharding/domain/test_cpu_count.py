"""Thread pools follow the process's CPU count, not the host's."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from sharding.similarity import all_pairs
from streamer import Recommender
from streamer.files.formats.duckdb_session import connect_duckdb
from streamer.models import batch_inference


@pytest.fixture(autouse=True)
def simulate_small_container(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0}, raising=False)


def test_thread_pools_follow_affinity(monkeypatch, tmp_path):
    pool_sizes = []

    def create_executor(size):
        pool_sizes.append(size)
        return ThreadPoolExecutor(size)

    for module in (all_pairs, batch_inference):
        monkeypatch.setattr(module, "ThreadPoolExecutor", create_executor)
    ratings = {"user": [1, 1, 2, 2], "item": [1, 2, 1, 2], "rating": [5, 4, 3, 2]}
    with Recommender.load(ratings, ":memory:") as recommender:
        recommender.export("top5", tmp_path / "lists.csv", n=2)
    assert pool_sizes == [1, 1]


def test_duckdb_follows_affinity(tmp_path):
    with connect_duckdb(tmp_path) as connection:
        assert connection.sql("SELECT current_setting('threads')").fetchall() == [(1,)]
