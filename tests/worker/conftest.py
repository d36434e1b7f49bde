from random import Random

import pytest

from sharding.domain.settings import Settings
from streamer.worker.shard_worker import ShardWorker
from tests.simulation.fake_clients import SimulatedClock
from tests.simulation.records import INITIAL_RATINGS
from tests.simulation.simulated_cluster import SimulatedCluster


@pytest.fixture
def cluster(monkeypatch):
    """A deployment of one shard. The tests call its worker directly, without the scheduler."""
    return SimulatedCluster(monkeypatch, Random(0), Settings(shards=1), INITIAL_RATINGS)


@pytest.fixture
def clock(cluster):
    return SimulatedClock(cluster.redis)


@pytest.fixture
def transport(cluster):
    return cluster.create_transport()


@pytest.fixture
def worker(cluster, transport, clock):
    """A started worker, after the first poll, which only verifies the logs."""
    worker = ShardWorker(cluster.create_store(), transport, [0], clock)
    worker.start()
    worker.poll_and_process()
    return worker
