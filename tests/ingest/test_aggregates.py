"""The `sum` and `max` aggregates."""

from random import Random

import pytest

from streamer import BadUsage, Recommender
from tests.support.event_streams import generate_mixed_records, generate_ratings, split_into_batches
from tests.support.reference import Reference, assert_exact, export_ratings


def build_event(rating, time=None, **fields):
    return {"user": "u", "item": "i", "rating": rating, "time": time} | fields


def load_empty(aggregate="sum", **options):
    return Recommender.load(None, ":memory:", aggregate=aggregate, **options)


@pytest.mark.parametrize("similarity", ["recent", "cosine"])
@pytest.mark.parametrize("aggregate", ["sum", "max"])
@pytest.mark.parametrize("seed", range(3))
def test_lists_equal_the_reference_now_and_at_past_dates(seed, aggregate, similarity, tmp_path):
    random = Random(seed)
    initial_ratings = generate_ratings(random, 80, items=10, start=10**9)
    reference = Reference(initial_ratings, aggregate=aggregate)
    store = tmp_path / "store.db"
    Recommender.load(initial_ratings, store, aggregate=aggregate, similarity=similarity).close()
    records = generate_mixed_records(random, 300, items=10, start=10**9 + 80)
    for batch in split_into_batches(random, records):
        with Recommender.open(store) as recommender:
            recommender.produce(batch)
        reference.apply_records(batch)
    dates = [10**9 + 60, 10**9 + 240]
    with Recommender.open(store) as recommender:
        assert_exact(recommender, reference)
        recommender.export("snapshot", tmp_path / "backup.db")
    with Recommender.load(None, ":memory:", snapshot=tmp_path / "backup.db") as restored:
        assert_exact(restored, reference, dates)


@pytest.mark.parametrize("seed", range(5))
def test_sum_is_independent_of_order_and_redelivery(seed):
    events = [build_event(100, 1), build_event(50, 2), build_event(None, 2, op="unrate")]
    events += [build_event(1, 3), build_event(4, 3), build_event(1, 4)]
    events *= 2
    Random(seed).shuffle(events)
    with load_empty() as recommender:
        for event in events:
            recommender.produce([event])
        assert export_ratings(recommender) == {("u", "i"): 6}


@pytest.mark.parametrize(("aggregate", "expected"), [("sum", 15), ("max", 7), ("latest", 1)])
def test_undated_rows_all_count_after_the_last_unrate(aggregate, expected):
    rows = [build_event(9), build_event(9), build_event(None, op="unrate")]
    rows += [build_event(7), build_event(7), build_event(1)]
    with Recommender.load(rows, ":memory:", aggregate=aggregate) as recommender:
        assert export_ratings(recommender) == {("u", "i"): expected}
    with load_empty(aggregate) as recommender:
        recommender.produce(rows)
        assert export_ratings(recommender) == {("u", "i"): expected}


def test_simultaneous_types_with_equal_weights_both_count():
    events = [build_event(None, 1_700_000_000, event=name) for name in ("view", "click", "view")]
    columns = {
        name: [event[name] for event in events] for name in ("user", "item", "time", "event")
    }
    with Recommender.load(columns, ":memory:", weights="view=1,click=1", aggregate="sum") as shop:
        assert export_ratings(shop) == {("u", "i"): 2}
        shop.produce(events)
        assert export_ratings(shop) == {("u", "i"): 2}


def test_total_is_capped_without_losing_the_excess():
    with Recommender.load([build_event(10**6)] * 3000, ":memory:", aggregate="sum") as recommender:
        recommender.produce([build_event(10**6, time) for time in range(3000)])
        recommender.rate("u", "i", -5)
        assert export_ratings(recommender) == {("u", "i"): 10**6}


def test_unknown_aggregate_is_a_usage_error():
    with pytest.raises(BadUsage, match="must be one of latest, sum, max"):
        load_empty("mean")
