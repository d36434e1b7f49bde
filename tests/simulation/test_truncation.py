"""Kafka loses the end of a log and reuses its offsets. No new record may be skipped silently."""

import pytest

from sharding.domain.storage import WriteBatch
from streamer.backends.cluster import waiter
from streamer.kafka import truncation
from streamer.kafka.truncation import TruncationError
from streamer.worker.shard_worker import ShardWorker
from streamer.worker.transport import KafkaTransport
from tests.simulation.invariants import check_idle_state
from tests.simulation.truncation_scenarios import (
    LOST_RECORD_COUNT,
    create_cluster_with_history,
    produce_ratings,
    run_truncation_before_restart,
    run_truncation_before_wait,
    run_truncation_of_uncommitted_input,
    run_truncation_with_reconnect,
    truncate_and_refill,
)

parametrize_topic_kind = pytest.mark.parametrize("topic_kind", ["ratings", "inbox"])
parametrize_new_record_count = pytest.mark.parametrize("new_record_count", [1, 3, 5])


@pytest.fixture
def cluster(create_cluster):
    return create_cluster_with_history(create_cluster)


@parametrize_topic_kind
@parametrize_new_record_count
@pytest.mark.parametrize("should_restart", [False, True])
def test_worker_reports_truncation(cluster, topic_kind, new_record_count, should_restart):
    truncate_and_refill(cluster, topic_kind, new_record_count)
    if should_restart:
        cluster.workers[0].crash()
    topic = getattr(cluster.topics, topic_kind)
    with pytest.raises(TruncationError, match=f"0 of {topic} was truncated.*--from earliest"):
        cluster.run_until_idle()


@parametrize_topic_kind
@parametrize_new_record_count
def test_wait_reports_truncation_without_worker(cluster, topic_kind, new_record_count):
    cluster.workers[0].is_paused = True
    truncate_and_refill(cluster, topic_kind, new_record_count)
    with pytest.raises(TruncationError):
        cluster.run_until_exit(cluster.start_wait(lambda: None))


def test_restart_without_loss_is_not_reported(cluster):
    produce_ratings(cluster, "new", 2)
    cluster.workers[0].run_until_effect("confirm")
    cluster.kafka.restart()
    cluster.run_until_idle()
    check_idle_state(cluster)


def test_loopback_record_does_not_hide_truncation(cluster):
    produce_ratings(cluster, "new", 1)
    cluster.workers[0].run_until_effect("send")
    # The log has its previous length again, so the send gets the expected offset.
    truncate_and_refill(cluster, "inbox", LOST_RECORD_COUNT)
    with pytest.raises(TruncationError):
        cluster.run_until_idle()


def test_checkpoint_without_fingerprints_gains_them_at_start(cluster):
    checkpoint = cluster.store.acquire_shard(0)
    checkpoint.inbox_fingerprint = None
    checkpoint.input_fingerprints = {}
    cluster.store.commit_writes({0: WriteBatch(checkpoint=checkpoint)})
    cluster.workers[0].crash()
    cluster.run_until_idle()
    checkpoint = cluster.store.read_checkpoints([0])[0]
    assert checkpoint.inbox_fingerprint.offset == checkpoint.inbox_offset - 1
    assert checkpoint.input_fingerprints[0].offset == checkpoint.input_offsets[0] - 1


@pytest.mark.parametrize(
    ("scenario", "target", "function_name"),
    [
        (run_truncation_before_restart, truncation, "verify_cursors"),
        (run_truncation_with_reconnect, KafkaTransport, "_mark_reconnected"),
        (run_truncation_before_wait, waiter, "verify_cursors"),
    ],
)
def test_scenario_fails_only_with_mutation(
    create_cluster, monkeypatch, scenario, target, function_name
):
    scenario(create_cluster)
    monkeypatch.setattr(target, function_name, lambda *_, **__: None)
    with pytest.raises(AssertionError, match="the history of"):
        scenario(create_cluster)


def test_fingerprint_must_be_committed_before_routing(create_cluster, monkeypatch):
    commit_fingerprints = ShardWorker._commit_fingerprints

    def update_without_commit(worker, records, is_source):
        with monkeypatch.context() as patch:
            patch.setattr(worker, "_commit_writes", lambda _: None)
            commit_fingerprints(worker, records, is_source=is_source)

    run_truncation_of_uncommitted_input(create_cluster)
    monkeypatch.setattr(ShardWorker, "_commit_fingerprints", update_without_commit)
    with pytest.raises(AssertionError, match="the history of"):
        run_truncation_of_uncommitted_input(create_cluster)
