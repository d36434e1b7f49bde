"""The interface of `ShardWorker`. The simulation tests its order of effects."""

import pytest

from sharding.domain.query import Query
from streamer.errors import Unavailable
from streamer.stores.redis.store import FencedError, RedisStore
from streamer.worker.shard_worker import ShardWorker
from tests.simulation.records import FAN, NEIGHBOUR, build_ratings

STEP_COUNT = 10  # more than one input record needs


def run_steps(worker):
    for _ in range(STEP_COUNT):
        worker.poll_and_process()


def test_constructor_does_not_fence_current_owner(cluster, worker):
    write_count = cluster.redis.write_count
    new_worker = ShardWorker(cluster.create_store(), cluster.create_transport(), [0])
    assert cluster.redis.write_count == write_count
    assert new_worker.execute_query(0, Query(FAN), cluster.store) is None
    assert worker.execute_query(0, Query(FAN), cluster.store) is not None


def test_start_fences_previous_owner(cluster, worker):
    ShardWorker(cluster.create_store(), cluster.create_transport(), [0]).start()
    with pytest.raises(FencedError):
        worker.execute_query(0, Query(FAN), cluster.store)
    with pytest.raises(FencedError):
        worker.flush_checkpoints()


def test_query_is_not_answered_after_failed_commit(cluster, worker, monkeypatch):
    commit_writes = RedisStore.commit_writes

    def fail_on_history(store, writes):
        if writes[0].appended_histories:
            raise Unavailable("injected failure")
        commit_writes(store, writes)

    monkeypatch.setattr(RedisStore, "commit_writes", fail_on_history)
    cluster.produce_records(*build_ratings(NEIGHBOUR, "x"))
    with pytest.raises(Unavailable, match="injected failure"):
        run_steps(worker)
    assert worker.execute_query(0, Query(FAN), cluster.store) is None


def test_drain_statistics_resets_counters(cluster, worker):
    cluster.produce_records(*build_ratings(NEIGHBOUR, "x"), {"op": "bad", "user": NEIGHBOUR})
    run_steps(worker)
    statistics = worker.drain_statistics()
    assert statistics.event_count == 1
    assert statistics.rejected_count == 1
    assert statistics.delivery_count == 1
    assert len(statistics.latencies_ms) == 1
    assert not any(worker.drain_statistics())
