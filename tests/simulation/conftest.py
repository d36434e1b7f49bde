from contextlib import ExitStack, closing
from random import Random

import pytest

from sharding.domain.settings import Settings
from tests.simulation.simulated_cluster import SimulatedCluster


@pytest.fixture
def create_cluster(monkeypatch):
    """Return a factory of loaded clusters that have no workers and no random faults."""
    with ExitStack() as stack:

        def create_cluster(initial_ratings, shards=2, **setting_overrides):
            settings = Settings(groups="2x3,3x1", shards=shards, **setting_overrides)
            cluster = SimulatedCluster(monkeypatch, Random(0), settings, initial_ratings)
            return stack.enter_context(closing(cluster))

        yield create_cluster
