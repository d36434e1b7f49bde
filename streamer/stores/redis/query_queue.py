"""The Redis lists that carry queries to a shard's worker, when no stored list answers them."""

import secrets
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from sharding.domain.query import Answer, Query
from streamer import errors
from streamer.stores.redis import layout
from streamer.stores.redis.connection import HEARTBEAT_TTL_SECONDS, RedisConnection

QUEUE_TTL_SECONDS = 60  # of requests and replies that are never received
BLOCK_SECONDS = 0.5  # of one BLPOP; well under the client's socket timeout
MIN_BLOCK_SECONDS = 0.01  # a timeout of 0 would block forever
MAX_MISSING_POLLS = 4  # consecutive polls in which a request is neither queued nor leased


class QueryRequest(msgspec.Struct):
    """A query, and the key of the list that receives its reply."""

    reply_to: str = msgspec.field(name="reply_to")
    query: Query = msgspec.field(name="query")


class QueryReply(msgspec.Struct):
    """An answer, or the name of a class of `streamer.errors` with its message."""

    answer: Answer | None = msgspec.field(name="answer", default=None)
    error: str = msgspec.field(name="error", default="")
    message: str = msgspec.field(name="message", default="")

    def get_answer(self) -> Answer:
        """Return the answer, or raise the worker's error."""
        if self.answer is None:
            error_class = getattr(errors, self.error, errors.StreamerError)
            raise error_class(self.message)
        return self.answer


class ReceivedRequest(NamedTuple):
    """A request, and the shard from whose queue it was removed."""

    shard: int
    request: QueryRequest


class QueryQueue:
    """The request queues of one generation's shards, for both clients and workers."""

    def __init__(self, connection: RedisConnection, generation: str) -> None:
        self._connection = connection
        self._client = connection.client
        self._generation = generation
        # One hash tag, so that a worker can block on all of its shards' queues in one command.
        self._prefix = f"{connection.name}:{generation}:{{queries}}:"

    def submit_query(
        self, shard: int, query: Query, timeout_seconds: float, *, needs_ready_worker: bool = False
    ) -> QueryReply | None:
        """Queue a query and block until its reply. Queue it again if its worker dies.

        Args:
            shard: The shard that owns the query's user.
            query: A validated query.
            timeout_seconds: The maximum time to block.
            needs_ready_worker: Whether to give up as soon as the shard has no loaded worker.

        Returns:
            The reply, or None if none has arrived.
        """
        if needs_ready_worker and not self._has_ready_worker(shard):
            return None
        reply_to = f"{self._prefix}reply:{secrets.token_hex(12)}"
        queue_key = self._get_queue_key(shard)
        request = msgspec.msgpack.encode(QueryRequest(reply_to, query))
        self._push_message(queue_key, request)
        remaining_seconds = timeout_seconds
        missing_count = 0
        was_requeued = False
        with self._connection.translate_errors():
            while True:
                block_seconds = max(MIN_BLOCK_SECONDS, min(remaining_seconds, BLOCK_SECONDS))
                popped = self._client.blpop([reply_to], block_seconds)
                remaining_seconds -= BLOCK_SECONDS
                if popped or remaining_seconds <= 0:
                    break
                if needs_ready_worker and not self._has_ready_worker(shard):
                    break
                is_queued = self._client.lpos(queue_key, request) is not None
                is_pending = is_queued or self._client.get(_get_lease_key(reply_to)) is not None
                missing_count = 0 if is_pending else missing_count + 1
                if missing_count == MAX_MISSING_POLLS:  # the worker that received it has died
                    self._push_message(queue_key, request)
                    missing_count = 0
                    was_requeued = True
            if not popped or was_requeued:
                self._client.lrem(queue_key, 1, request)
        if not popped:
            return None
        _, data = popped
        return msgspec.msgpack.decode(data, type=QueryReply)

    def receive_request(self, shards: Sequence[int]) -> ReceivedRequest | None:
        """Remove the next request for one of `shards`. Return None after `BLOCK_SECONDS`."""
        queue_keys = [self._get_queue_key(shard) for shard in shards]
        with self._connection.translate_errors():
            popped = self._client.blpop(queue_keys, BLOCK_SECONDS)
        if not popped:
            return None
        queue_key, data = popped
        return ReceivedRequest(
            shard=int(queue_key.rpartition(b":")[2]),
            request=msgspec.msgpack.decode(data, type=QueryRequest),
        )

    def renew_lease(self, request: QueryRequest) -> None:
        """Mark a received request as in progress, so that its client does not queue it again."""
        with self._connection.translate_errors():
            self._client.set(_get_lease_key(request.reply_to), b"", ex=HEARTBEAT_TTL_SECONDS)

    def requeue_request(self, shard: int, request: QueryRequest) -> None:
        """Return a received request to the queue of `shard`, for the shard's next owner."""
        self._push_message(self._get_queue_key(shard), msgspec.msgpack.encode(request))

    def send_reply(self, request: QueryRequest, reply: QueryReply) -> None:
        """Send `reply` to the client that submitted `request`."""
        self._push_message(request.reply_to, msgspec.msgpack.encode(reply))

    def _has_ready_worker(self, shard: int) -> bool:
        key = layout.get_shard_key(self._connection.name, self._generation, shard, layout.WORKER)
        with self._connection.translate_errors():
            name = self._client.get(key)
        return bool(name) and not name.decode().endswith(layout.LOADING_SUFFIX)

    def _get_queue_key(self, shard: int) -> str:
        return f"{self._prefix}{shard}"

    def _push_message(self, key: str, data: bytes) -> None:
        pipeline = self._client.pipeline(transaction=False)
        with self._connection.translate_errors():
            pipeline.rpush(key, data).expire(key, QUEUE_TTL_SECONDS).execute()


def _get_lease_key(reply_to: str) -> str:
    return f"{reply_to}:lease"
