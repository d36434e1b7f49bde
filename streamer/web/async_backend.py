"""An asyncio adapter for a `Backend`. No call that can block runs on the event loop."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np

from sharding.domain.input_mapping import NATIVE_MAPPING
from sharding.domain.query import Answer, Query
from streamer.backends.base import Backend
from streamer.errors import StreamerError, Unavailable
from streamer.operations.query import query_top_lists
from streamer.validation.mapped_records import MappedParser
from streamer.validation.records import MAX_MESSAGE_BYTES, Rejection
from streamer.web.batching import MAX_READS_PER_BATCH, EventLoopBatcher, ThreadBatcher
from streamer.web.scopes import find_forbidden_events

log = logging.getLogger("streamer")
Result = TypeVar("Result")
WriteOutcome = int | list[Rejection]  # the number of records written, or why none was written

THREAD_COUNT = 32
MAX_REJECTIONS = 20  # reported for one request
LIST_STORAGE_DELAY_SECONDS = 0.5  # the time without writes after which deferred lists are stored
REMOTE_READ_TIMEOUT_SECONDS = 2
REMOTE_WRITE_TIMEOUT_SECONDS = 5
OPERATION_TIMEOUT_SECONDS = 30  # long, because an embedded operation may rewrite the whole file


class _WriteJob(NamedTuple):
    message: bytes
    is_admin: bool


class AsyncBackend:
    """Runs a backend's blocking calls in threads, and batches concurrent reads and writes.

    Every method except `close` must be called on the event loop.

    Args:
        backend: The deployment. The caller closes it.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._parser = MappedParser(NATIVE_MAPPING, max_rejections=MAX_REJECTIONS)
        self._executor = ThreadPoolExecutor(THREAD_COUNT, "operation")
        self._query_executor = ThreadPoolExecutor(THREAD_COUNT, "query")
        self._list_storage_timer: asyncio.TimerHandle | None = None
        self._read_batcher: (
            EventLoopBatcher[Query, Answer | None] | ThreadBatcher[Query, Answer | None]
        )
        if backend.traits.has_local_reads:
            self._read_batcher = EventLoopBatcher(backend.read_stored_answers)
            write_timeout_seconds = OPERATION_TIMEOUT_SECONDS
        else:
            self._read_batcher = ThreadBatcher(
                backend.read_stored_answers,
                service_name="Redis",
                timeout_seconds=REMOTE_READ_TIMEOUT_SECONDS,
                batch_capacity=MAX_READS_PER_BATCH,
            )
            write_timeout_seconds = REMOTE_WRITE_TIMEOUT_SECONDS
        self._write_batcher = ThreadBatcher(
            self._write_batch,
            service_name=backend.traits.description,
            timeout_seconds=write_timeout_seconds,
            batch_capacity=MAX_MESSAGE_BYTES,
        )

    def read_stored_answer(self, query: Query) -> Awaitable[Answer | None]:
        """Answer a query from the current lists. This is the fast path.

        Returns:
            An awaitable of the answer, or of None if the query requires `execute_queries`.

        Raises:
            Unavailable: The store did not respond in time.
        """
        return self._read_batcher.submit(query)

    async def execute_queries(self, queries: list[Query], timeout: float) -> list[Answer]:
        """Run `query_top_lists` in threads of its own, so that it delays no other operation.

        Args:
            queries: Validated queries.
            timeout: The seconds to wait for workers, including the time spent waiting for a thread.

        Raises:
            Unavailable: The timeout expired.
        """
        if not queries:
            return []
        deadline = time.monotonic() + timeout
        is_local = self._backend.traits.has_local_reads
        return await self._run_in_executor(
            self._query_executor,
            lambda backend: query_top_lists(backend, queries, max(deadline - time.monotonic(), 0)),
            timeout + (OPERATION_TIMEOUT_SECONDS if is_local else REMOTE_READ_TIMEOUT_SECONDS),
        )

    async def run_operation(
        self, operation: Callable[[Backend], Result], extra_timeout_seconds: float = 0
    ) -> Result:
        """Run a blocking function in the thread pool.

        Args:
            operation: Called with the backend. Its exceptions propagate.
            extra_timeout_seconds: Added to `OPERATION_TIMEOUT_SECONDS`, for an operation that has
                a timeout of its own.

        Returns:
            The result of `operation`.

        Raises:
            Unavailable: The timeout expired. An operation that has started keeps running.
        """
        timeout_seconds = OPERATION_TIMEOUT_SECONDS + extra_timeout_seconds
        return await self._run_in_executor(self._executor, operation, timeout_seconds)

    async def _run_in_executor(
        self, executor: Executor, operation: Callable[[Backend], Result], timeout_seconds: float
    ) -> Result:
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(timeout_seconds):
                return await loop.run_in_executor(executor, operation, self._backend)
        except TimeoutError:
            raise Unavailable(
                f"the operation timed out after {timeout_seconds:g} s: retry the request"
            ) from None

    async def write_message(self, message: bytes, *, is_admin: bool) -> WriteOutcome:
        """Validate a message and write all of its records, or none if any is invalid.

        Args:
            message: One JSON record or an array of records.
            is_admin: Whether the records may erase or merge users.

        Returns:
            The number of records, which are now durable, or up to `MAX_REJECTIONS` rejections.

        Raises:
            Unavailable: The backend did not respond in time. Records may have been written.
        """
        job = _WriteJob(message, is_admin)
        outcome = await self._write_batcher.submit(job, weight=len(message))
        if self._backend.traits.defers_list_storage:
            if self._list_storage_timer:
                self._list_storage_timer.cancel()
            self._list_storage_timer = asyncio.get_running_loop().call_later(
                LIST_STORAGE_DELAY_SECONDS, self._executor.submit, self._store_lists
            )
        return outcome

    def close(self) -> None:
        """Cancel the queued operations, and wait for the running calls to return."""
        self._write_batcher.close()
        self._read_batcher.close()
        self._executor.shutdown(cancel_futures=True)
        self._query_executor.shutdown(cancel_futures=True)

    def _write_batch(self, jobs: list[_WriteJob]) -> list[WriteOutcome]:
        messages = [job.message for job in jobs]
        mapping = self._backend.get_mapping()  # `load --replace` may have changed it
        if mapping != self._parser.mapping:
            self._parser = MappedParser(mapping, max_rejections=MAX_REJECTIONS)
        parsed = self._parser.parse_messages(messages)
        events = parsed.events
        items = parsed.items
        event_message_indexes, _ = parsed.event_indexes.T
        item_message_indexes, _ = parsed.item_indexes.T
        rejections_by_message = defaultdict(list)
        for rejection in parsed.rejections:
            rejections_by_message[rejection.message_index].append(rejection)
        rejections_by_message.update(find_forbidden_events(parsed, [job.is_admin for job in jobs]))
        if rejections_by_message:  # an invalid record rejects its whole message, and no other
            events = events.take(~np.isin(event_message_indexes, list(rejections_by_message)))
            items = [
                item
                for item, message_index in zip(items, item_message_indexes, strict=True)
                if message_index not in rejections_by_message
            ]
        if events.size or items:
            self._backend.write_events(events if events.size else None, items)
        ignored_count = sum(
            record_count
            for message_index, record_count in parsed.ignored_counts.items()
            if message_index not in rejections_by_message
        )
        if ignored_count:
            self._backend.add_ignored_count(ignored_count)
        for index, rejections in rejections_by_message.items():
            rejections[:] = self._parser.find_original_indexes(messages[index], rejections)
        message_indexes = np.concatenate([event_message_indexes, item_message_indexes])
        record_counts = np.bincount(message_indexes, minlength=len(messages)).tolist()
        return [
            rejections_by_message.get(message_index, record_count)
            for message_index, record_count in enumerate(record_counts)
        ]

    def _store_lists(self) -> None:
        """Store the changed lists, which speeds up reads in this and other processes."""
        try:
            self._backend.wait(timeout=None)
        except StreamerError as error:
            log.warning("The ratings are durable, but their lists are not stored yet: %s", error)
