"""The periodic tasks of `MainLoop`, on a simulated clock."""

from unittest.mock import Mock

import pytest
from kafka import TopicPartition

from streamer.errors import Unavailable
from streamer.worker.main_loop import (
    FLUSH_INTERVAL_SECONDS,
    STATUS_INTERVAL_SECONDS,
    TRIM_INTERVAL_SECONDS,
    MainLoop,
)
from streamer.worker.metrics import WorkerMetrics
from tests.simulation.records import NEIGHBOUR, build_ratings


@pytest.fixture
def on_progress():
    return Mock()


@pytest.fixture
def main_loop(worker, transport, clock, on_progress):
    return MainLoop(
        worker, transport=transport, metrics=WorkerMetrics(), clock=clock, on_progress=on_progress
    )


def test_busy_worker_flushes_once_per_interval(main_loop, worker, clock):
    worker.poll_and_process = Mock(return_value=True)
    worker.flush_popularity = Mock()
    main_loop.run_iteration()
    worker.flush_popularity.assert_not_called()
    clock.advance_time(FLUSH_INTERVAL_SECONDS)
    main_loop.run_iteration()
    main_loop.run_iteration()
    worker.flush_popularity.assert_called_once()


def test_progress_reports_next_offsets(main_loop, cluster, clock, on_progress):
    cluster.produce_records(*build_ratings(NEIGHBOUR, "x"))
    for _ in range(5):
        main_loop.run_iteration()
    on_progress.assert_not_called()
    clock.advance_time(STATUS_INTERVAL_SECONDS)
    assert main_loop.run_iteration()
    on_progress.assert_called_once_with(
        {TopicPartition(cluster.topics.ratings, 0): 1, TopicPartition(cluster.topics.inbox, 0): 1}
    )


def test_new_input_partition_ends_loop(main_loop, cluster, clock):
    cluster.input_logs.append([])
    assert main_loop.run_iteration()
    clock.advance_time(STATUS_INTERVAL_SECONDS)
    assert not main_loop.run_iteration()


def test_failed_trim_is_retried_after_interval(main_loop, transport, clock, caplog):
    transport.trim_inboxes = Mock(side_effect=Unavailable("injected failure"))
    assert main_loop.run_iteration()
    assert main_loop.run_iteration()
    assert transport.trim_inboxes.call_count == 1
    assert "Could not trim the inboxes: injected failure" in caplog.text
    clock.advance_time(TRIM_INTERVAL_SECONDS)
    assert main_loop.run_iteration()
    assert transport.trim_inboxes.call_count == 2
