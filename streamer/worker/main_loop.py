"""The main loop of one assignment. The worker process and the simulation both run it."""

import ctypes
import logging
from collections.abc import Callable

from kafka import TopicPartition

from streamer.clock import Clock, IntervalTimer
from streamer.errors import StreamerError
from streamer.worker.metrics import WorkerMetrics
from streamer.worker.shard_worker import ShardWorker
from streamer.worker.transport import KafkaTransport

log = logging.getLogger("streamer.worker")

FLUSH_INTERVAL_SECONDS = 1
STATUS_INTERVAL_SECONDS = 5
LOG_INTERVAL_SECONDS = 60
TRIM_INTERVAL_SECONDS = 3600


def release_free_memory() -> None:
    """Return freed heap memory to the system. glibc keeps it after a load or a large step."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)


class MainLoop:
    """Runs the steps of a `ShardWorker`, and the periodic tasks between them.

    Args:
        worker: A worker that has started.
        transport: The worker's transport.
        metrics: Receives the worker's statistics and lag.
        clock: The time source for the periodic tasks.
        on_progress: Called every `STATUS_INTERVAL_SECONDS` of error-free operation, with the
            next offset of each input partition and inbox.
    """

    def __init__(
        self,
        worker: ShardWorker,
        *,
        transport: KafkaTransport,
        metrics: WorkerMetrics,
        clock: Clock,
        on_progress: Callable[[dict[TopicPartition, int]], None],
    ) -> None:
        self._worker = worker
        self._transport = transport
        self._metrics = metrics
        self._on_progress = on_progress
        self._flush_timer = IntervalTimer(FLUSH_INTERVAL_SECONDS, clock)
        self._status_timer = IntervalTimer(STATUS_INTERVAL_SECONDS, clock)
        self._log_timer = IntervalTimer(LOG_INTERVAL_SECONDS, clock)
        self._trim_timer = IntervalTimer(TRIM_INTERVAL_SECONDS, clock, is_due_at_start=True)
        self._unlogged_event_count = 0

    def run_while(self, is_assigned: Callable[[], bool]) -> None:
        """Run iterations until the worker must stop or reload, then flush its checkpoints.

        Args:
            is_assigned: Returns False once the assignment has ended. Called before each iteration.

        Raises:
            FencedError: A shard has a newer owner, or Redis has lost writes.
            StreamerError: Redis or Kafka has failed.
        """
        while is_assigned():
            if not self.run_iteration():
                break
        self._worker.flush_checkpoints()

    def run_iteration(self) -> bool:
        """Run one step of the worker, then each periodic task that is due.

        Returns:
            False if an input topic's partition count has changed, so the worker must reload.
        """
        is_busy = self._worker.poll_and_process()
        if not is_busy or self._flush_timer.restart_if_due():
            self._flush_worker()
        if self._status_timer.restart_if_due():
            if self._unlogged_event_count and not is_busy:
                release_free_memory()
            self._metrics.record_lag(self._transport.get_lag())
            self._on_progress(self._transport.get_checkpoint_offsets())
            if self._transport.fetch_input_partitions() != self._worker.input_partitions:
                return False
        if self._log_timer.restart_if_due() and self._unlogged_event_count:
            self._log_throughput()
        if self._trim_timer.restart_if_due():
            self._trim_inboxes()
        return True

    def _flush_worker(self) -> None:
        self._worker.flush_popularity()
        statistics = self._worker.drain_statistics()
        self._metrics.record_statistics(statistics)
        self._unlogged_event_count += statistics.event_count

    def _log_throughput(self) -> None:
        lag = self._transport.get_lag()
        log.info("%d events in the last minute; %d records behind", self._unlogged_event_count, lag)
        self._unlogged_event_count = 0

    def _trim_inboxes(self) -> None:
        try:
            self._transport.trim_inboxes(self._worker.get_completed_offsets())
        except StreamerError as error:  # processing does not depend on trimming
            log.warning("Could not trim the inboxes: %s", error)
