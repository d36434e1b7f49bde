"""An embedded `Recommender` after `fork()`."""

import sqlite3
import time
from contextlib import closing
from threading import Event, Thread

import pytest

from streamer import Recommender, StreamerError
from tests.support.forking import CHILD_TIMEOUT_SECONDS, FORK_CONTEXT, run_in_child

RATINGS = [{"user": user, "item": item} for user, item in ("aX", "aY", "bX", "bZ")]
pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")


def rate_items(recommender, user):
    for item in range(20):
        recommender.rate(user, item, 1)


@pytest.mark.parametrize("closes_first", ["parent", "child"])
def test_fork_loses_no_write_whichever_process_closes_first(tmp_path, closes_first):
    path = tmp_path / "store.db"
    recommender = Recommender.load(RATINGS, path)
    first_closed = FORK_CONTEXT.Event()

    def write_and_close(process):
        if process != closes_first:
            assert first_closed.wait(CHILD_TIMEOUT_SECONDS)
        rate_items(recommender, process)
        recommender.close()
        first_closed.set()

    with run_in_child(lambda: write_and_close("child")):
        write_and_close("parent")
    with Recommender.open(path) as reopened:
        assert reopened.status().ratings == len(RATINGS) + 40
    with closing(sqlite3.connect(path)) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_fork_during_another_threads_call_leaves_the_child_usable(monkeypatch, store):
    lock_acquired = Event()

    def hold_lock(stage, fraction):
        if stage == "Reading ratings":
            lock_acquired.set()
            time.sleep(0.3)

    def use_recommender():
        monkeypatch.chdir("/")  # as a daemon does
        recommender.produce([{"user": "b", "item": "W", "rating": 5}])
        recommender.refresh()
        assert recommender.top5("a").items[0].item == "W"

    with Recommender.load(RATINGS, store) as recommender:
        thread = Thread(target=recommender.refresh, kwargs={"progress": hold_lock})
        thread.start()
        assert lock_acquired.wait(CHILD_TIMEOUT_SECONDS)
        with run_in_child(use_recommender):
            thread.join()


def test_fork_inside_a_transaction_rejects_only_the_childs_calls(tmp_path):
    def write_in_child():
        with pytest.raises(StreamerError, match="forked inside"):
            recommender.rate("c", "X", 1)

    def fork_child(stage, fraction):
        if stage == "Reading ratings":
            with run_in_child(write_in_child):
                pass

    with Recommender.load(RATINGS, tmp_path / "store.db") as recommender:
        recommender.refresh(progress=fork_child)
        assert recommender.status().ratings == len(RATINGS)
