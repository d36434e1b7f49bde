"""Servers that a cluster test may stop or reconfigure."""

import pytest

from tests.support.cluster_harness import ClusterHarness
from tests.support.servers import Kafka, Redis, RedisCluster


@pytest.fixture(params=[Redis, pytest.param(RedisCluster, marks=pytest.mark.faults)])
def isolated_redis(request, tmp_path):
    """A store for this test alone: one server, then a Redis Cluster of three."""
    with request.param(tmp_path / "redis") as server:
        yield server


@pytest.fixture(params=["recent", pytest.param("cosine", marks=pytest.mark.faults)])
def similarity(request):
    """Each kind of neighbour list, since their protocols differ."""
    return request.param


@pytest.fixture
def isolated_cluster(kafka, isolated_redis, tmp_path):
    """A deployment on `isolated_redis`."""
    with ClusterHarness(isolated_redis.store, kafka.address, None, tmp_path) as deployment:
        yield deployment


@pytest.fixture(scope="session")
def restartable_kafka(tmp_path_factory):
    """A broker that tests may restart, whose groups have Kafka's default timings."""
    default_timings = {
        "group.initial.rebalance.delay.ms": 3000,
        "group.min.session.timeout.ms": 6000,
    }
    with Kafka(tmp_path_factory.mktemp("restartable-kafka"), default_timings) as server:
        yield server
