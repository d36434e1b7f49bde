"""`evaluate` with the live models, and its replay with any model."""

import pytest

from streamer import Recommender
from tests.support.model_helpers import convert_to_columns, generate_rows, load_recommender

ROWS = generate_rows(4, user_count=50)
CUTOFF_SECONDS = 1700
LOAD_OPTIONS = {"neighbours": {}, "neighbours similarity=cosine": {"similarity": "cosine"}}
MODELS = [*LOAD_OPTIONS, "sequence", "trending", "popular", "item"]


def evaluate_rows(**options):
    recommender = Recommender.load(store=":memory:")
    return recommender.evaluate(convert_to_columns(ROWS), at=CUTOFF_SECONDS, **options)


def count_live_hits(model):
    """Replay `ROWS` through the public API, with a query before each held-out rating."""
    training_rows = [row for row in ROWS if row.time < CUTOFF_SECONDS]
    recommender = load_recommender(training_rows, **LOAD_OPTIONS.get(model, {}))
    if model == "item":
        recommender.train(model)
    hit_count = 0
    for time in sorted({row.time for row in ROWS if row.time >= CUTOFF_SECONDS}):
        rows = [row for row in ROWS if row.time == time]
        for row in rows:
            answer = recommender.top5(row.user, model=model.split()[0])
            hit_count += row.item in [entry.item for entry in answer.items]
        recommender.produce(convert_to_columns(rows))
    return hit_count


def test_replay_of_several_models_matches_public_api():
    replay = evaluate_rows(replay=True, model=MODELS, hit_rating=1)
    hits_by_label = {row.lists: row.hits for row in replay.results}
    actual = {model: hits_by_label[f"{model}: live"] for model in MODELS}
    assert actual == {model: count_live_hits(model) for model in MODELS}
    assert len(set(actual.values())) > 2
    assert replay.gain == pytest.approx(replay.results[0].hit_rate - replay.results[1].hit_rate)


def test_replay_of_one_model_keeps_plain_labels():
    replay = evaluate_rows(replay=True, model="sequence")
    assert [row.lists.split(",")[0] for row in replay.results] == ["live", "daily", "daily"]


@pytest.mark.parametrize("model", ["sequence", "trending"])
def test_holdout_hit_rate_of_live_model_matches_public_api(model):
    recommender = load_recommender([row for row in ROWS if row.time < CUTOFF_SECONDS])
    held_out = {(row.user, row.item) for row in ROWS if row.time >= CUTOFF_SECONDS}
    hits = [
        any((user, entry.item) in held_out for entry in recommender.top5(user, model=model).items)
        for user in {user for user, _ in held_out}
    ]
    evaluation = evaluate_rows(model=model, hit_rating=1)
    assert evaluation.results[0].hit_rate == pytest.approx(sum(hits) / len(hits))
