"""The two threads that serve a worker's clients: one answers queries, one sends heartbeats."""

import logging
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from threading import Event, Lock, Thread
from typing import NamedTuple

from sharding.domain.query import Query
from streamer.errors import StreamerError, Unavailable
from streamer.stores.redis.layout import LOADING_SUFFIX
from streamer.stores.redis.query_queue import QueryQueue, QueryReply, QueryRequest
from streamer.stores.redis.store import FencedError, RedisStore
from streamer.worker.group_membership import GroupMembership
from streamer.worker.shard_worker import ShardWorker

log = logging.getLogger("streamer.worker")

POLL_INTERVAL_SECONDS = 0.1
OUTAGE_RETRY_SECONDS = 1
ERROR_RETRY_SECONDS = 5


class _Heartbeat(NamedTuple):
    shards: tuple[int, ...]
    worker_name: str
    second: int  # of the monotonic clock, so that an unchanged heartbeat is sent once per second


class QueryServer:
    """Answers the queries in the assigned shards' Redis queues, and reports the worker as alive.

    The threads start on construction and run until `close`.

    Args:
        store: The store for heartbeats and trained models. It needs no fencing tokens.
        membership: Provides the shards to report while no worker is attached.
    """

    def __init__(self, store: RedisStore, membership: GroupMembership) -> None:
        self._store = store
        self._membership = membership
        self._queue = QueryQueue(store.connection, store.deployment.generation)
        self._worker_name = f"{socket.gethostname()}:{os.getpid()}"
        self._worker: ShardWorker | None = None
        self._current_request: QueryRequest | None = None
        self._last_heartbeat = _Heartbeat(shards=(), worker_name="", second=0)
        self._heartbeat_lock = Lock()
        self._stop_event = Event()
        self._query_thread = self._start_thread("queries", self._serve_next_request)
        # A separate thread, so that a slow query does not make the worker appear dead.
        self._heartbeat_thread = self._start_thread("heartbeat", self._send_heartbeat)

    def attach_worker(self, worker: ShardWorker) -> None:
        """Answer queries from `worker`, which must have started."""
        self._worker = worker
        with suppress(StreamerError):  # at once: until then, clients answer without this worker
            self._send_heartbeat()

    def detach_worker(self) -> None:
        """Stop receiving queries, and report the assigned shards as loading."""
        self._worker = None

    def close(self) -> None:
        """Stop the threads and, if Redis is available, remove the heartbeats."""
        self._stop_event.set()
        self._query_thread.join()
        self._heartbeat_thread.join()
        with suppress(StreamerError):
            self._store.send_heartbeat(self._last_heartbeat.shards, None)

    def _start_thread(self, name: str, task: Callable[[], bool | None]) -> Thread:
        thread = Thread(target=self._repeat_task, args=(task,), name=name, daemon=True)
        thread.start()
        return thread

    def _repeat_task(self, task: Callable[[], bool | None]) -> None:
        """Call `task` until `close`, with a delay after each call that does not return True."""
        while not self._stop_event.is_set():
            try:
                if not task():
                    self._stop_event.wait(POLL_INTERVAL_SECONDS)
            except Unavailable:  # the main thread logs the same outage
                self._stop_event.wait(OUTAGE_RETRY_SECONDS)
            except StreamerError as error:  # such as a denied BLPOP, which only this thread uses
                log.warning("Cannot serve queries: %s", error)
                self._stop_event.wait(ERROR_RETRY_SECONDS)

    def _send_heartbeat(self) -> None:
        """Send a heartbeat if it differs from the last one, and renew the current query's lease."""
        with self._heartbeat_lock:
            if worker := self._worker:
                shards = worker.assigned_shards
                worker_name = self._worker_name
            else:
                shards = self._membership.shards or ()
                worker_name = self._worker_name + LOADING_SUFFIX
            heartbeat = _Heartbeat(shards, worker_name, second=int(time.monotonic()))
            if heartbeat != self._last_heartbeat and self._query_thread.is_alive():
                self._store.send_heartbeat(shards, worker_name)
                if request := self._current_request:
                    self._queue.renew_lease(request)
                self._last_heartbeat = heartbeat

    def _serve_next_request(self) -> bool:
        """Wait briefly for a request and answer it. Return False if no worker can answer now."""
        if not (worker := self._worker):
            return False
        if not (received := self._queue.receive_request(worker.assigned_shards)):
            return True
        shard, request = received
        self._current_request = request
        try:
            reply = self._build_reply(worker, shard, request.query)
        finally:
            self._current_request = None
        if reply is None:
            self._queue.requeue_request(shard, request)
            return False
        self._queue.send_reply(request, reply)
        return True

    def _build_reply(self, worker: ShardWorker, shard: int, query: Query) -> QueryReply | None:
        """Return the answer or error for the client, or None if the query must be queued again."""
        try:
            answer = worker.execute_query(shard, query, self._store)
        except (FencedError, Unavailable):
            return None
        except StreamerError as error:
            return QueryReply(error=type(error).__name__, message=str(error))
        except Exception as error:  # such as a bug in a third-party model
            log.exception("A query failed")
            return QueryReply(
                error=StreamerError.__name__,
                message=f"the worker {self._worker_name} failed: {error!r}",
            )
        return None if answer is None else QueryReply(answer)
