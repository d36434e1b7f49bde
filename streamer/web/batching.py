"""Batching of concurrent requests into one backend call."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Generic, TypeVar

from streamer.errors import Unavailable

Job = TypeVar("Job")
Result = TypeVar("Result")

MAX_READS_PER_BATCH = 500


class EventLoopBatcher(Generic[Job, Result]):
    """Processes the jobs of each event loop iteration as one batch, on the event loop.

    Args:
        process_batch: Returns one result for each job, in order. It must not block, and should
            cost less than a switch to another thread.
    """

    def __init__(self, process_batch: Callable[[list[Job]], Sequence[Result]]) -> None:
        self._process_batch = process_batch
        self._pending_jobs: dict[asyncio.Future[Result], Job] = {}

    def submit(self, job: Job) -> asyncio.Future[Result]:
        """Queue a job, and return the future of its result or of its batch's exception."""
        loop = asyncio.get_running_loop()
        if not self._pending_jobs:
            loop.call_soon(self._process_pending_jobs)
        future = loop.create_future()
        self._pending_jobs[future] = job
        return future

    def close(self) -> None:
        """Do nothing. The method exists for parity with `ThreadBatcher`."""

    def _process_pending_jobs(self) -> None:
        jobs_by_future = self._pending_jobs
        self._pending_jobs = {}
        try:
            _set_results(jobs_by_future, self._process_batch(list(jobs_by_future.values())))
        except Exception as error:
            _set_exceptions(jobs_by_future, error)


@dataclass(slots=True)
class _PendingJob(Generic[Job, Result]):
    job: Job
    weight: int
    future: asyncio.Future[Result]


class ThreadBatcher(Generic[Job, Result]):
    """Processes one batch at a time in a dedicated thread, in order of submission.

    A batch consists of the jobs that were queued while the previous batch ran: no job is delayed
    in order to fill a batch.

    Args:
        process_batch: Returns one result for each job, in order. It may block.
        service_name: The name in error messages of the service that `process_batch` calls.
        timeout_seconds: A call that takes longer counts as an outage. Until that call returns,
            every running, queued and new job fails immediately.
        batch_capacity: A batch is complete once the weights of its jobs reach this total.
    """

    def __init__(
        self,
        process_batch: Callable[[list[Job]], Sequence[Result]],
        *,
        service_name: str,
        timeout_seconds: float,
        batch_capacity: int,
    ) -> None:
        self._process_batch = process_batch
        self._timeout_seconds = timeout_seconds
        self._batch_capacity = batch_capacity
        self._timeout_message = (
            f"{service_name} has not responded for {timeout_seconds:g} s: retry the request"
        )
        self._executor = ThreadPoolExecutor(1, "batcher")
        self._pending_jobs: deque[_PendingJob[Job, Result]] = deque()
        self._running_futures: list[asyncio.Future[Result]] = []
        self._drain_task: asyncio.Task[None] | None = None
        self._is_stalled = False

    def submit(self, job: Job, weight: int = 1) -> asyncio.Future[Result]:
        """Queue a job.

        Args:
            job: One element of the argument of `process_batch`.
            weight: The job's size, in the unit of `batch_capacity`.

        Returns:
            The future of the job's result, of its batch's exception, or of `Unavailable`.

        Raises:
            Unavailable: The running call has exceeded `timeout_seconds`.
        """
        if self._is_stalled:
            raise Unavailable(self._timeout_message)
        loop = asyncio.get_running_loop()
        future: asyncio.Future[Result] = loop.create_future()
        self._pending_jobs.append(_PendingJob(job, weight, future))
        if self._drain_task is None or self._drain_task.done():
            self._drain_task = loop.create_task(self._drain_queue(loop))
        return future

    def close(self) -> None:
        """Wait for the running batch, and stop the thread."""
        self._executor.shutdown()

    async def _drain_queue(self, loop: asyncio.AbstractEventLoop) -> None:
        while self._pending_jobs:
            timer = loop.call_later(self._timeout_seconds, self._handle_timeout)
            jobs = self._dequeue_batch()
            try:
                results = await loop.run_in_executor(self._executor, self._process_batch, jobs)
            except Exception as error:
                self._fail_jobs(error)
            else:
                _set_results(self._running_futures, results)
            timer.cancel()
            self._is_stalled = False

    def _dequeue_batch(self) -> list[Job]:
        """Remove the next batch from the queue, and record its futures as running."""
        jobs = []
        self._running_futures = []
        remaining_capacity = self._batch_capacity
        while self._pending_jobs and remaining_capacity > 0:
            pending_job = self._pending_jobs.popleft()
            jobs.append(pending_job.job)
            self._running_futures.append(pending_job.future)
            remaining_capacity -= pending_job.weight
        return jobs

    def _handle_timeout(self) -> None:
        self._is_stalled = True
        self._fail_jobs(Unavailable(self._timeout_message))

    def _fail_jobs(self, error: Exception) -> None:
        _set_exceptions(self._running_futures, error)
        if isinstance(error, Unavailable):  # the queued jobs would fail in the same way, but later
            _set_exceptions([pending_job.future for pending_job in self._pending_jobs], error)
            self._pending_jobs.clear()


def _set_results(futures: Iterable[asyncio.Future[Result]], results: Sequence[Result]) -> None:
    for future, result in zip(futures, results, strict=True):
        if not future.done():
            future.set_result(result)


def _set_exceptions(futures: Iterable[asyncio.Future[Result]], error: Exception) -> None:
    for future in futures:
        if not future.done():
            future.set_exception(error)
