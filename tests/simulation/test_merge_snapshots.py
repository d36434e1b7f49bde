"""A snapshot that is taken at any moment of a merge loses no event, and revives no user."""

from contextlib import closing
from random import Random

import pytest

from sharding.domain.settings import Settings
from streamer import Recommender
from streamer.operations.snapshot import open_snapshot
from tests.simulation.records import FAN, INITIAL_RATINGS, NEIGHBOUR, build_ratings
from tests.simulation.simulated_cluster import SimulatedCluster
from tests.support.reference import export_ratings

SEED_COUNT = 25


@pytest.mark.parametrize("is_forgotten", [False, True])
def test_restore_and_replay_complete_a_merge_in_transit(is_forgotten, monkeypatch, tmp_path):
    monkeypatch.setattr("streamer.backends.cluster.kafka_gateway.SNAPSHOT_WAIT_SECONDS", 0)
    records = [
        {"op": "merge", "user": NEIGHBOUR, "into": FAN, "time": 5},
        *build_ratings(NEIGHBOUR, "e", time=6),
        *([{"op": "forget", "user": FAN, "time": 7}] if is_forgotten else []),
    ]
    expected = {} if is_forgotten else {(FAN, item): 4 for item in "abcde"}
    path = tmp_path / "backup.db"
    for seed in range(SEED_COUNT):
        random = Random(seed)
        with closing(
            SimulatedCluster(monkeypatch, random, Settings(shards=2), INITIAL_RATINGS)
        ) as cluster:
            cluster.start_worker(0)
            cluster.start_worker(1)
            cluster.run_until_idle()
            for record in records:
                cluster.produce_records(record)
            cluster.run_until(lambda random=random: random.random() < 0.1)
            cluster.run_until_exit(cluster.start_snapshot(path))
        with open_snapshot(path) as snapshot:
            start_offset = snapshot.input_checkpoint.positions[0]
        with Recommender.load(None, ":memory:", snapshot=path) as restored:
            restored.produce(records[start_offset:])
            assert export_ratings(restored) == expected, f"seed {seed}"
