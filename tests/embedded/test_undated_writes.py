"""A write without a time supersedes every earlier write, regardless of that write's time."""

import time

import pytest

from streamer import Recommender
from tests.support.reference import export_rows


@pytest.fixture
def recommender(store):
    with Recommender.load(None, store) as recommender:
        yield recommender


def get_ratings(recommender):
    return {row["item"]: row["rating"] for row in export_rows(recommender, "ratings")}


def test_undated_writes_supersede_future_dated_ratings(recommender):
    for item in "XY":
        recommender.rate("A", item, 5, time.time() + 30)
    recommender.rate("A", "X", 1)
    recommender.unrate("A", "Y")
    assert get_ratings(recommender) == {"X": "1"}


def test_undated_row_supersedes_an_earlier_row_of_its_batch(recommender):
    rows = [{"time": time.time() + 30, "rating": 5}, {"time": None, "rating": 1}]
    recommender.produce([{"user": "A", "item": "X"} | row for row in rows])
    assert get_ratings(recommender) == {"X": "1"}


def test_dated_write_does_not_supersede_a_later_time(recommender):
    recommender.rate("A", "X", 5, time.time() + 30)
    recommender.rate("A", "X", 1, time.time() + 10)
    assert get_ratings(recommender) == {"X": "5"}


def test_undated_writes_take_effect_after_a_future_dated_forget(recommender):
    recommender.produce([{"op": "forget", "user": "A", "time": time.time() + 3600}])
    recommender.rate("A", "X", 5, time.time() + 3700)
    recommender.forget("A")
    assert not recommender.top5("A").known
    recommender.rate("A", "Y", 4)
    assert get_ratings(recommender) == {"Y": "4"}
