"""The asyncio API. Each method takes its logic, signature and docstring from `Recommender`."""

from __future__ import annotations

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypeVar, cast, final

from sharding.domain.query import Answer, Query
from streamer.backends.base import Backend
from streamer.errors import StreamerError
from streamer.operations.query import query_top_list
from streamer.recommender import Recommender
from streamer.web.batching import MAX_READS_PER_BATCH, ThreadBatcher

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Result_co = TypeVar("Result_co", covariant=True)

THREADS_PER_POOL = 32  # threads start on demand


class _Method(Protocol[Arguments, Result_co]):
    """An unbound method of `Recommender`. With `Concatenate`, mypy rejects one with `**kwargs`."""

    __name__: str

    def __call__(
        _method, self: Recommender, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result_co: ...


class _QueryRecorder:
    """A backend that records queries instead of executing them, and so never waits for a worker.

    Attributes:
        read_stored_answers: The method of the real backend.
        placeholder: The result of every `execute_query`.
        queries: The arguments of `execute_query`, in order.
        deadline: The monotonic time at which the timeout of the last query expires.
    """

    def __init__(self, backend: Backend) -> None:
        self.read_stored_answers = backend.read_stored_answers
        self.placeholder = Answer(user="", at=None, known=False, source="none", items=[])
        self.queries: list[Query] = []
        self.deadline = math.inf

    def execute_query(self, query: Query, timeout: float) -> Answer:
        self.queries.append(query)
        self.deadline = time.monotonic() + timeout
        return self.placeholder


def _wrap_function(
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Coroutine[Any, Any, Result]]:
    """Return a coroutine function that calls `function` in the event loop's default executor."""

    @wraps(function)
    async def call_function(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return await asyncio.to_thread(function, *args, **kwargs)

    return call_function


def _wrap_constructor(
    constructor: Callable[Arguments, Recommender],
) -> Callable[Arguments, Coroutine[Any, Any, AsyncRecommender]]:
    """Like `_wrap_function`, but convert the result to an `AsyncRecommender`."""

    @wraps(constructor)
    def construct_instance(*args: Arguments.args, **kwargs: Arguments.kwargs) -> AsyncRecommender:
        return AsyncRecommender(constructor(*args, **kwargs))

    return _wrap_function(construct_instance)


def _wrap_method(
    method: _Method[Arguments, Result],
) -> Callable[Concatenate[AsyncRecommender, Arguments], Coroutine[Any, Any, Result]]:
    """Return a coroutine method that calls `method` in a thread pool of its own."""

    @wraps(method)
    async def call_method(
        self: AsyncRecommender, /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        with self._track_call():
            call = partial(method, self._recommender, *args, **kwargs)
            return await self._run_in_pool(method.__name__, call)

    return call_method


def _wrap_query(
    method: _Method[Arguments, Answer],
) -> Callable[Concatenate[AsyncRecommender, Arguments], Coroutine[Any, Any, Answer]]:
    """Like `_wrap_method`, for a method that only builds one query and executes it.

    The query is built on the event loop. Concurrent queries share one read of the stored lists.
    """

    @wraps(method)
    async def call_method(
        self: AsyncRecommender, /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Answer:
        with self._track_call():
            recorder = _QueryRecorder(self._backend)
            method(Recommender(cast(Backend, recorder)), *args, **kwargs)
            [query] = recorder.queries
            if answer := await self._read_batcher.submit(query):
                return answer
            [answer] = await self._execute_queries([query], recorder.deadline)
            return answer

    return call_method


def _wrap_batch_query(
    method: _Method[Arguments, list[Answer]],
) -> Callable[Concatenate[AsyncRecommender, Arguments], Coroutine[Any, Any, list[Answer]]]:
    """Like `_wrap_method`, but execute elsewhere the queries that no stored list answers."""

    @wraps(method)
    async def call_method(
        self: AsyncRecommender, /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> list[Answer]:
        with self._track_call():
            recorder = _QueryRecorder(self._backend)
            call = partial(method, Recommender(cast(Backend, recorder)), *args, **kwargs)
            answers = await self._run_in_pool(method.__name__, call)
            if not recorder.queries:
                return answers
            executed = iter(await self._execute_queries(recorder.queries, recorder.deadline))
            return [next(executed) if each is recorder.placeholder else each for each in answers]

    return call_method


@final
class AsyncRecommender:
    """A `Recommender` whose methods are coroutines, for the tasks of one event loop at a time.

    Blocking work runs in threads, and so do `progress` callbacks. Cancelling a call does not stop
    work that has started, so a cancelled write may still be applied.

    Example:
        >>> async with await AsyncRecommender.open("shop.db") as recommender:
        ...     await recommender.rate("42", "1193", 5)
        ...     answer = await recommender.top5("42")
    """

    def __init__(self, recommender: Recommender) -> None:
        """Wrap an open `Recommender`, which `close` closes. `load` and `open` create both."""
        self._recommender = recommender
        self._backend = recommender._backend
        self._read_batcher = ThreadBatcher(
            self._backend.read_stored_answers,
            service_name=self._backend.traits.description,
            timeout_seconds=math.inf,  # the store's own timeouts apply, as in `Recommender`
            batch_capacity=MAX_READS_PER_BATCH,
        )
        self._pools: defaultdict[str, ThreadPoolExecutor] = defaultdict(
            partial(ThreadPoolExecutor, THREADS_PER_POOL, "streamer")
        )
        self._active_call_count = 0
        self._idle_event = asyncio.Event()
        self._idle_event.set()
        self._is_closed = False

    load = staticmethod(_wrap_constructor(Recommender.load))
    open = staticmethod(_wrap_constructor(Recommender.open))
    preview = staticmethod(_wrap_function(Recommender.preview))

    top5 = _wrap_query(Recommender.top5)
    top5_many = _wrap_batch_query(Recommender.top5_many)
    recommend = _wrap_query(Recommender.recommend)
    similar = _wrap_method(Recommender.similar)
    inspect = _wrap_method(Recommender.inspect)
    ratings = _wrap_method(Recommender.ratings)
    status = _wrap_method(Recommender.status)
    export = _wrap_method(Recommender.export)

    rate = _wrap_method(Recommender.rate)
    unrate = _wrap_method(Recommender.unrate)
    forget = _wrap_method(Recommender.forget)
    merge_users = _wrap_method(Recommender.merge_users)
    merge = merge_users
    produce = _wrap_method(Recommender.produce)
    rate_many = produce
    items = _wrap_method(Recommender.items)
    wait = _wrap_method(Recommender.wait)

    refresh = _wrap_method(Recommender.refresh)
    train = _wrap_method(Recommender.train)
    rules = _wrap_method(Recommender.rules)
    evaluate = _wrap_method(Recommender.evaluate)
    tune = _wrap_method(Recommender.tune)

    async def close(self) -> None:
        """Reject new calls, wait for the active ones, and close the `Recommender`."""
        self._is_closed = True
        await self._idle_event.wait()
        await asyncio.to_thread(self._release_resources)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @contextmanager
    def _track_call(self) -> Iterator[None]:
        """Delay `close` until the block exits. Raises `StreamerError` after `close`."""
        if self._is_closed:
            raise StreamerError("this AsyncRecommender is closed. Open a new one.")
        self._active_call_count += 1
        self._idle_event.clear()
        try:
            yield
        finally:
            self._active_call_count -= 1
            if not self._active_call_count:
                self._idle_event.set()

    def _run_in_pool(self, pool_name: str, call: Callable[[], Result]) -> asyncio.Future[Result]:
        return asyncio.get_running_loop().run_in_executor(self._pools[pool_name], call)

    def _execute_queries(
        self, queries: Sequence[Query], deadline: float
    ) -> asyncio.Future[list[Answer]]:
        """Execute queries that may need a worker. Time in the queue counts towards `deadline`."""

        def execute_query(query: Query) -> Answer:
            remaining_seconds = max(deadline - time.monotonic(), 0)
            return query_top_list(self._backend, query, round(remaining_seconds, 2))

        pool_name = "current queries" if queries[0].at is None else "dated queries"
        return self._run_in_pool(pool_name, lambda: list(map(execute_query, queries)))

    def _release_resources(self) -> None:
        self._read_batcher.close()
        for pool in self._pools.values():
            pool.shutdown()  # waits for the work of cancelled calls
        self._recommender.close()
