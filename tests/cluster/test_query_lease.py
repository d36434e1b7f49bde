"""A client queues its query again only if the worker that received it has died."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest

from sharding.domain.query import Query
from sharding.domain.settings import Settings
from streamer.stores.redis import query_queue
from streamer.stores.redis import store as redis_store
from streamer.stores.redis.connection import Deployment, RedisConnection
from streamer.stores.redis.query_queue import QueryQueue, QueryReply
from streamer.stores.redis.store import RedisStore
from streamer.worker.query_server import QueryServer
from tests.support.polling import wait_until


@pytest.fixture
def connection(redis, request):
    with closing(RedisConnection(redis.url, request.node.name)) as connection:
        yield connection


def test_slow_query_is_queued_once_and_its_worker_stays_alive(connection, monkeypatch):
    monkeypatch.setattr(redis_store, "HEARTBEAT_TTL_SECONDS", 3)
    store = RedisStore(connection, Deployment("generation", Settings(), "ratings", "", {}))
    queue = QueryQueue(connection, "generation")

    def reply_slowly(*_):
        time.sleep(3.5)
        return QueryReply(
            message=f"queued: {queue.receive_request([0])}, alive: {all(store.read_worker_names())}"
        )

    monkeypatch.setattr(QueryServer, "_build_reply", reply_slowly)
    with closing(QueryServer(store, SimpleNamespace(shards=(0,)))) as query_server:
        query_server.attach_worker(SimpleNamespace(assigned_shards=(0,)))
        assert queue.submit_query(0, Query("A"), 30).message == "queued: None, alive: True"


def test_query_is_queued_again_when_its_lease_expires(connection, monkeypatch):
    monkeypatch.setattr(query_queue, "HEARTBEAT_TTL_SECONDS", 1)
    monkeypatch.setattr(query_queue, "BLOCK_SECONDS", 0.1)
    queue = QueryQueue(connection, "generation")
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(queue.submit_query, 0, Query("A"), 30)
        _, request = wait_until(lambda: queue.receive_request([0]))
        queue.renew_lease(request)
        assert wait_until(lambda: queue.receive_request([0]), 15) == (0, request)
        queue.send_reply(request, QueryReply(message="second worker"))
        assert future.result().message == "second worker"
