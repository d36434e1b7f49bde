"""`evaluate`: the split, the metrics, the replay and the plot."""

import sys
from math import log2, sqrt
from statistics import mean, stdev
from typing import NamedTuple

import numpy as np
import pytest

from sharding.kernels.sparse import Rows
from streamer import BadUsage, Recommender, StreamerError
from streamer.evaluation import holdout_split
from streamer.evaluation.metrics import compute_ranking_metrics
from tests.support.model_helpers import (
    build_catalogue,
    convert_to_columns,
    generate_rows,
    get_scored_items,
    load_recommender,
)
from tests.support.reference import export_top_lists

ROWS = generate_rows(2, user_count=60)
DAY_SECONDS = 86_400
COSINE = "neighbours similarity=cosine"


class RankingMetrics(NamedTuple):
    precision: float
    recall: float
    ndcg: float
    hit_rate: float


@pytest.fixture(scope="module")
def evaluate_rows():
    recommender = Recommender.load(store=":memory:")
    return lambda rows, **options: recommender.evaluate(convert_to_columns(rows), **options)


def get_metrics_by_model(evaluation):
    return {
        row.model: RankingMetrics(row.precision, row.recall, row.ndcg, row.hit_rate)
        for row in evaluation.results
    }


def split_rows(rows, at):
    """Return the training and held-out rows: split at `at`, or else at 80% for each user."""
    if at is not None:
        return [row for row in rows if row.time < at], [row for row in rows if row.time >= at]
    training_rows = []
    held_out_rows = []
    for user in {row.user for row in rows}:
        user_rows = sorted((row for row in rows if row.user == user), key=lambda row: row.time)
        training_count = len(user_rows) * 4 // 5
        training_rows += user_rows[:training_count]
        held_out_rows += user_rows[training_count:]
    return training_rows, held_out_rows


def compute_reference_metrics(scored_items, relevant_items, k=5):
    hit_ranks = [rank for rank, (item, _) in enumerate(scored_items) if item in relevant_items]
    ideal_dcg = sum(1 / log2(rank + 2) for rank in range(min(k, len(relevant_items))))
    return RankingMetrics(
        precision=len(hit_ranks) / k,
        recall=len(hit_ranks) / len(relevant_items),
        ndcg=sum(1 / log2(rank + 2) for rank in hit_ranks) / ideal_dcg,
        hit_rate=bool(hit_ranks),
    )


def test_ndcg_of_perfect_list_is_1_when_relevant_items_exceed_k():
    def build_row(items):
        return Rows(np.array([0, len(items)]), np.array(items, np.int32), np.ones(len(items)), 9)

    metrics = compute_ranking_metrics(lists=build_row([4, 5]), relevant=build_row([3, 4, 5]), k=2)
    assert {name: values[0] for name, values in metrics.items()} == pytest.approx(
        {"precision": 1, "recall": 2 / 3, "ndcg": 1, "hit_rate": 1}
    )


@pytest.mark.parametrize("at", [None, 1400])
@pytest.mark.parametrize("model", ["neighbours", "item", "popular", "content", "rules"])
def test_metrics_match_deployment_with_only_training_rows(evaluate_rows, model, at):
    training_rows, held_out_rows = split_rows(ROWS, at)
    recommender = load_recommender(training_rows, items=build_catalogue())
    if model != "neighbours":
        recommender.train(model)
    lists = export_top_lists(recommender, model=model)
    if model == "popular":  # it also has lists for users without training ratings
        lists = {
            row.user: get_scored_items(recommender.top5(row.user, model=model)) for row in ROWS
        }
    relevant_rows = [row for row in held_out_rows if row.rating >= 4]
    test_users = {row.user for row in relevant_rows}
    user_metrics = []
    for user in test_users:
        relevant_items = {row.item for row in relevant_rows if row.user == user}
        user_metrics.append(compute_reference_metrics(lists.get(user, ()), relevant_items))
    if at is not None and model != "popular":
        assert test_users - lists.keys(), "the data must include users with empty lists"

    evaluation = evaluate_rows(ROWS, model=model, at=at, hit_rating=4, items=build_catalogue())

    assert evaluation.trained_on == len(training_rows)
    assert evaluation.held_out == len(held_out_rows)
    assert evaluation.users == len(test_users)
    expected_means = tuple(map(mean, zip(*user_metrics, strict=True)))
    assert get_metrics_by_model(evaluation)[model] == pytest.approx(expected_means)
    standard_error = stdev(metrics.ndcg for metrics in user_metrics) / sqrt(len(test_users))
    assert evaluation.results[0].margins["ndcg"] == pytest.approx(1.96 * standard_error)
    listed_items = {item for user in test_users for item, _ in lists.get(user, ())}
    training_items = {row.item for row in training_rows}
    assert evaluation.results[0].coverage == len(listed_items) / len(training_items)


def test_held_out_ratings_do_not_leak_into_training(evaluate_rows):
    """Every user rates item Z last, so a single leaked rating would put it in every list."""
    rows = [
        (user, item, 5, 1000 + index) for user in range(20) for index, item in enumerate("abcdZ")
    ]
    models = ["neighbours", "sequence", "trending", "item", "popular", "rules"]
    expected = dict.fromkeys(models, (0, 0, 0, 0))
    for split_options in ({}, {"at": 1004}):
        assert get_metrics_by_model(evaluate_rows(rows, **split_options)) == expected

    leaked_rows = [(user, item, 5, 1) for user in "pqrst" for item in "abZ"]
    evaluation = evaluate_rows(rows + leaked_rows, at=1004)
    assert [row.ndcg for row in evaluation.results] == [1] * len(models)


def test_split_holds_out_event_at_cutoff_and_trains_on_earlier_values(evaluate_rows):
    rows = [
        ("a", "x", 5, 10),
        ("b", "x", 1, 10),
        ("b", "y", 5, 19),
        ("a", "y", 5, 20),
        ("b", "y", 1, 30),
    ]
    evaluation = evaluate_rows(rows, at=20, model="popular min-rating=5")
    assert evaluation.trained_on == 3
    assert evaluation.held_out == 1
    assert evaluation.results[0].ndcg == 1


def test_store_evaluation_matches_file_and_stores_no_model(evaluate_rows):
    rows = [row._replace(time=row.time // 300) for row in ROWS]  # creates many equal times
    recommender = load_recommender(rows)
    assert get_metrics_by_model(recommender.evaluate()) == get_metrics_by_model(evaluate_rows(rows))
    assert recommender.status().models == []


def test_removals_and_erasures_in_file_are_applied():
    records = [row._asdict() for row in ROWS]
    records.append({"op": "forget", "user": "u1", "time": 3000})
    records.append({"op": "unrate", "user": ROWS[0].user, "item": ROWS[0].item, "time": 3000})
    evaluation = Recommender.load(store=":memory:").evaluate(records, model="popular")
    expected_count = sum(row.user != "u1" for row in ROWS) - 1
    assert evaluation.trained_on + evaluation.held_out == expected_count


def test_settings_grid_is_compared_and_best_is_reported(evaluate_rows):
    evaluation = evaluate_rows(
        ROWS, groups=["1x1", "9x2,9x1"], similarity="jaccard", model="item keep=2"
    )
    metrics_by_model = get_metrics_by_model(evaluation)
    assert metrics_by_model.keys() == {
        "neighbours groups=1x1 similarity=jaccard",
        "neighbours groups=9x2,9x1 similarity=jaccard",
        "item keep=2",
    }
    assert len(set(metrics_by_model.values())) == 3
    assert evaluation.best == max(evaluation.results, key=lambda row: row.ndcg).model


def test_undated_ratings_are_split_at_random(evaluate_rows):
    rows = [(user, item, 1) for user in range(50) for item in range(5)]
    evaluation = evaluate_rows(rows, model="popular")
    assert "random" in evaluation.split
    # A split in row order would hold out the same item for every user, giving a hit rate of 0.
    assert evaluation.results[0].hit_rate == 1
    with pytest.raises(BadUsage, match="have no times"):
        evaluate_rows(rows, replay=True)


def test_replay_credits_lists_only_with_earlier_ratings(evaluate_rows):
    rows = [(user, item, 5, 10) for user in "ab" for item in "xy"]
    rows += [
        ("b", "p", 5, 10),
        ("b", "q", 4, 10),
        ("a", "p", 5, DAY_SECONDS + 1),  # in every kind of list
        ("a", "q", 5, DAY_SECONDS + 2),  # ranked first once p is rated
        ("b", "new", 3, DAY_SECONDS + 3),
        ("a", "new", 5, DAY_SECONDS + 4),  # only in the live list
        ("b", "same", 3, DAY_SECONDS + 5),
        ("a", "same", 5, DAY_SECONDS + 5),  # in no list: b's rating is not strictly earlier
        ("b", "late", 3, DAY_SECONDS + 6),
        ("a", "late", 5, 2 * DAY_SECONDS),  # in every kind of list after midnight
    ]
    replay = evaluate_rows(rows, replay=True, at=DAY_SECONDS, k=1, hit_rating=5)
    assert replay.asked == 5
    assert [row.hits for row in replay.results] == [4, 3, 2]
    assert replay.gain == pytest.approx(1 / 5)


@pytest.mark.parametrize(("replay", "expected_label"), [(False, "popular"), (True, "live")])
def test_plot_labels_its_bars(evaluate_rows, tmp_path, replay, expected_label):
    evaluate_rows(ROWS, replay=replay, plot=tmp_path / "plot.svg")
    assert expected_label in (tmp_path / "plot.svg").read_text()


def test_plot_without_matplotlib_names_install_command(evaluate_rows, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(StreamerError, match=r"top5-streamer\[plot\]"):
        evaluate_rows(ROWS, plot=tmp_path / "plot.png")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"holdout": 20}, "between 0 and 1"),
        ({"holdout": 0.1, "at": 1500}, "mutually exclusive"),
        ({"at": 1}, "leaves the training set empty"),
        ({"at": 5000}, "leaves the held-out set empty"),
        ({"hit_rating": 6}, "Decrease --hit-rating"),
        ({"model": "item groups=1x1"}, "no option --groups"),
        ({"model": "neighbours keep=1"}, "an option of neighbours"),
        ({"model": "sequence keep=1", "replay": True}, "has no options"),
        ({"plot": "plot.txt"}, r"\.png, \.svg or \.pdf"),
    ],
)
def test_evaluate_rejects_invalid_arguments(evaluate_rows, options, message):
    with pytest.raises(BadUsage, match=message):
        evaluate_rows(ROWS, **options)


@pytest.mark.parametrize(
    ("file_name", "expected_ndcg"),
    [
        ("ml-100k/u.data", {COSINE: 0.177, "item": 0.177, "popular": 0.092}),
        ("ml-1m/ratings.dat", {COSINE: 0.123, "item": 0.124, "popular": 0.095}),
    ],
)
def test_movielens_quality_matches_independent_measurements(
    shared_directory, monkeypatch, file_name, expected_ndcg
):
    # The independent measurements break ties in time by row order.
    monkeypatch.setattr(holdout_split, "compute_tie_breakers", lambda rows: np.arange(rows.size))
    path = shared_directory / "data" / file_name
    evaluation = Recommender.load(store=":memory:").evaluate(path, model=list(expected_ndcg))
    ndcg_by_model = {row.model: row.ndcg for row in evaluation.results}
    assert ndcg_by_model == pytest.approx(expected_ndcg, abs=0.003)
