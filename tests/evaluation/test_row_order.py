"""The result of `evaluate` does not depend on the order of the rows."""

from random import Random

import pytest

from streamer import Recommender
from streamer.evaluation import replay
from tests.support.model_helpers import convert_to_columns, generate_rows

ROWS = generate_rows(5, user_count=80)


def evaluate_rows(rows, **options):
    return Recommender.load(store=":memory:").evaluate(convert_to_columns(rows), **options)


def evaluate_in_two_orders(rows, **options):
    sorted_rows = sorted(rows, key=lambda row: int(row[1]))
    shuffled_rows = Random(0).sample(rows, len(rows))
    return evaluate_rows(sorted_rows, **options), evaluate_rows(shuffled_rows, **options)


def get_metrics(evaluation):
    return [(row.model, row.ndcg, row.recall, row.coverage) for row in evaluation.results]


@pytest.mark.parametrize("time_column", [(1000,), ()], ids=["one date", "undated"])
def test_split_ignores_row_order(time_column):
    rows = [(row.user, row.item, row.rating, *time_column) for row in ROWS]
    sorted_result, shuffled_result = evaluate_in_two_orders(rows)
    assert get_metrics(sorted_result) == get_metrics(shuffled_result)


def test_split_holds_out_different_tied_items_for_different_users():
    rows = [(user, item, 1, 1000) for user in range(50) for item in range(5)]
    # An item that is held out for every user has no training rating, so it is never a hit.
    assert evaluate_rows(rows, model="popular").results[0].hit_rate == 1


def test_replay_sample_ignores_row_order(monkeypatch):
    monkeypatch.setattr(replay, "MAX_QUERIES", 60)
    rows = [row._replace(time=row.time // 500) for row in ROWS]
    sorted_result, shuffled_result = evaluate_in_two_orders(rows, replay=True, at=3)
    assert sorted_result.asked == 60
    assert sorted_result == shuffled_result
