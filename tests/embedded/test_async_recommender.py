"""`AsyncRecommender`: parity with `Recommender`, concurrency, and closing."""

import asyncio
import inspect
import subprocess
import sys
import threading

import pytest

from streamer import AsyncRecommender, BadInput, Recommender, StreamerError
from streamer.async_recommender import THREADS_PER_POOL
from tests.support.http_server import ITEMS, RATINGS
from tests.support.paths import PROJECT_ROOT

BLOCKING_ONLY_METHODS = {"serve", "worker"}  # they run until a signal, which a thread cannot get
PUBLIC_METHODS = {name for name in vars(Recommender) if not name.startswith("_")}
USERS = [f"u{index}" for index in range(30)] + ["unknown"]
DATE = RATINGS[300]["time"]
TIMEOUT_SECONDS = 60


@pytest.fixture(params=["memory", "file"])
def blocking(request, tmp_path):
    store = ":memory:" if request.param == "memory" else tmp_path / "store.db"
    with Recommender.load(RATINGS, store, items=ITEMS) as recommender:
        yield recommender


def run_with_async_recommender(blocking, test_function):
    async def run_test():
        async with AsyncRecommender(blocking) as recommender, asyncio.timeout(TIMEOUT_SECONDS):
            return await test_function(recommender)

    return asyncio.run(run_test())


def block_backend_method(monkeypatch, blocking, method_name):
    """Block calls of a backend method. Return the event that unblocks them, and their arguments."""
    release_event = threading.Event()
    calls = []
    method = getattr(blocking._backend, method_name)

    def call_when_released(*args, **kwargs):
        if not kwargs:  # the in-memory backend's own calls have keyword arguments
            calls.append(args)
            assert threading.current_thread() is not threading.main_thread()
            assert release_event.wait(TIMEOUT_SECONDS)
        return method(*args, **kwargs)

    monkeypatch.setattr(blocking._backend, method_name, call_when_released)
    return release_event, calls


@pytest.mark.parametrize("name", sorted(PUBLIC_METHODS - BLOCKING_ONLY_METHODS))
def test_public_method_has_an_async_counterpart(name):
    method = getattr(Recommender, name)
    counterpart = getattr(AsyncRecommender, name)
    assert inspect.iscoroutinefunction(counterpart) or inspect.isasyncgenfunction(counterpart)
    assert inspect.signature(counterpart) == inspect.signature(method)
    assert name == "close" or counterpart.__doc__ == method.__doc__


def test_import_of_streamer_omits_asyncio():
    code = "import sys, streamer.cli; assert 'asyncio' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.faults  # without its cache, mypy takes about a minute
def test_mypy_checks_arguments_and_results(tmp_path):
    code = """from streamer import AsyncRecommender
async def main() -> None:
    async with await AsyncRecommender.open("shop.db", name="shop") as recommender:
        item: str = (await recommender.top5("42", n=3)).items[0].item
        await recommender.train("item", keep=50)
        await recommender.top5("42", n="3")
        await recommender.rate("42", "1")
        count: str = await recommender.rate_many([])
        await AsyncRecommender.load(replace="yes")
"""
    program_path = tmp_path / "program.py"
    program_path.write_text(code)
    command = [sys.executable, "-m", "mypy", program_path]
    output = subprocess.run(command, cwd=PROJECT_ROOT, capture_output=True, text=True).stdout
    error_lines = [line.split(":")[1] for line in output.splitlines() if ": error:" in line]
    assert error_lines == ["6", "7", "8", "9"], output


@pytest.mark.parametrize(
    "options", [{}, {"n": 40}, {"at": DATE}, {"explain": True}, {"exclude": ["1", "2"]}], ids=str
)
def test_top5_equals_the_blocking_result(blocking, options):
    expected = [blocking.top5(user, **options) for user in USERS]

    async def read_lists(recommender):
        return await asyncio.gather(*(recommender.top5(user, **options) for user in USERS))

    assert run_with_async_recommender(blocking, read_lists) == expected


@pytest.mark.parametrize("options", [{}, {"n": 9, "fill": True}, {"at": DATE}], ids=str)
def test_top5_many_equals_the_blocking_result(blocking, options):
    expected = blocking.top5_many(USERS, **options)
    answers = run_with_async_recommender(
        blocking, lambda recommender: recommender.top5_many(iter(USERS), **options)
    )
    assert answers == expected


def test_recommend_equals_the_blocking_result(blocking):
    expected = blocking.recommend(["1", "2"], "u1")
    answer = run_with_async_recommender(
        blocking, lambda recommender: recommender.recommend(iter(["1", "2"]), "u1")
    )
    assert answer == expected


def test_writes_are_stored_and_errors_propagate(tmp_path):
    path = tmp_path / "store.db"

    async def write_and_reopen():
        with pytest.raises(StreamerError):
            await AsyncRecommender.open(path)
        async with await AsyncRecommender.load(RATINGS, path) as recommender:
            await asyncio.gather(*(recommender.rate("new", item, 5) for item in range(50)))
            with pytest.raises(BadInput, match="rating"):
                await recommender.rate("new", "1", "high")
            with pytest.raises(BadInput, match="timeout"):
                await recommender.top5("new", timeout=-1)
        async with await AsyncRecommender.open(path) as recommender:
            return await recommender.inspect("new")

    assert asyncio.run(write_and_reopen()).ratings == 50


def test_concurrent_reads_share_one_backend_call(blocking, monkeypatch):
    release_event, calls = block_backend_method(monkeypatch, blocking, "read_stored_answers")
    release_event.set()
    run_with_async_recommender(
        blocking, lambda recommender: asyncio.gather(*map(recommender.top5, USERS))
    )
    assert [len(queries) for (queries,) in calls] == [len(USERS)]


def test_slow_queries_delay_no_other_call_and_time_out_in_the_queue(blocking, monkeypatch):
    release_event, calls = block_backend_method(monkeypatch, blocking, "execute_query")

    async def call_during_slow_queries(recommender):
        slow_queries = asyncio.gather(
            *(recommender.top5("u1", DATE, timeout=0.1) for _ in range(THREADS_PER_POOL + 1))
        )
        while len(calls) < THREADS_PER_POOL:
            await asyncio.sleep(0.01)
        assert (await recommender.top5("u1")).items
        assert len(await recommender.top5_many(["u1", "u2"])) == 2
        await recommender.rate("u1", "1", 5)
        assert (await recommender.status()).users == 30
        await asyncio.sleep(0.1)
        release_event.set()
        await slow_queries

    run_with_async_recommender(blocking, call_during_slow_queries)
    _, queued_timeout = calls[THREADS_PER_POOL]
    assert queued_timeout == 0


def test_close_completes_active_calls_and_rejects_new_ones(blocking, monkeypatch):
    expected = blocking.top5("u1", DATE)
    release_event, _ = block_backend_method(monkeypatch, blocking, "read_stored_answers")

    async def close_during_call(recommender):
        active_call = asyncio.create_task(recommender.top5("u1", DATE))
        closing_task = asyncio.create_task(recommender.close())
        await asyncio.sleep(0.05)
        with pytest.raises(StreamerError, match="closed"):
            await recommender.status()
        assert not closing_task.done()
        release_event.set()
        await closing_task
        return await active_call

    assert run_with_async_recommender(blocking, close_during_call) == expected


def test_cancelled_read_does_not_affect_a_later_event_loop(blocking, monkeypatch):
    release_event, _ = block_backend_method(monkeypatch, blocking, "read_stored_answers")
    recommender = AsyncRecommender(blocking)
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(recommender.top5("u1"), 0.05))
    release_event.set()
    answer = asyncio.run(asyncio.wait_for(recommender.top5("u2"), TIMEOUT_SECONDS))
    assert answer == blocking.top5("u2")
    asyncio.run(recommender.close())
