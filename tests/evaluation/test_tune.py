"""`tune`: its choice, its two periods, `apply`, and data that it cannot use."""

import json
from random import Random

import pytest

from streamer import BadUsage, Recommender
from tests.support.model_helpers import RatingRow, convert_to_columns, load_recommender

ITEM_COUNT = 60
SESSION_LENGTH = 4


def generate_sessions(session_count):
    """Return sessions that each visit consecutive items, one per second."""
    random = Random(0)
    rows = []
    for session in range(session_count):
        first_item = random.randrange(ITEM_COUNT)
        for step in range(SESSION_LENGTH):
            item = str((first_item + step) % ITEM_COUNT)
            rows.append(RatingRow(f"s{session}", item, 1, 1000 + session * SESSION_LENGTH + step))
    return rows


def generate_noise(row_count, start=0):
    """Return ratings of random items, which no model can predict."""
    random = Random(0)
    return [
        RatingRow(f"n{index // 4}", str(random.randrange(ITEM_COUNT)), 1, 1000 + index)
        for index in range(start, start + row_count)
    ]


SESSIONS = generate_sessions(150)


def tune_rows(rows, **options):
    return Recommender.load(store=":memory:").tune(convert_to_columns(rows), **options)


def test_tune_applies_significantly_better_settings():
    recommender = load_recommender(SESSIONS, similarity="jaccard", groups="1x1")
    fractions = []
    tuning = recommender.tune(progress=lambda stage, fraction: fractions.append(fraction))
    assert tuning.current.label == "neighbours similarity=jaccard groups=1x1"
    assert tuning.best_settings.similarity == "recent"
    assert tuning.best_settings.gain.value > tuning.best_settings.gain.margin > 0
    assert tuning.selection.end < tuning.test.start
    assert "popular" in [trial.label for trial in tuning.results]
    assert fractions == sorted(fractions)
    assert 0.9 < fractions[-1] <= 1
    assert not tuning.applied
    assert recommender.status().settings["similarity"] == "jaccard"

    assert recommender.tune(apply=True).applied
    settings = recommender.status().settings
    assert (settings["similarity"], settings["groups"]) == ("recent", tuning.best_settings.groups)


def test_tune_keeps_current_settings_on_noise():
    tuning = load_recommender(generate_noise(600)).tune(apply=True)
    assert tuning.results[0].selection.value > tuning.current.selection.value
    assert tuning.best == tuning.best_settings == tuning.current
    assert not tuning.applied


def test_tune_choice_ignores_test_period():
    shared_count = len(SESSIONS) * 4 // 5
    noise = generate_noise(len(SESSIONS) - shared_count, start=shared_count)
    noise = [row._replace(user=f"single{row.time}") for row in noise]  # no pair is repeated
    original = tune_rows(SESSIONS, k=1)
    altered = tune_rows(SESSIONS[:shared_count] + noise, k=1)
    assert original.best.label == altered.best.label == "sequence"
    assert original.best.selection == altered.best.selection
    assert original.best.test.value > 0.5 > altered.best.test.value


def test_tune_never_replaces_lists_of_neighbours_file(caplog):
    neighbours = {"user": ["s0"], "neighbour": ["s1"]}
    recommender = load_recommender(SESSIONS, neighbours_file=neighbours)
    with pytest.raises(BadUsage, match="may come from --neighbours-file"):
        recommender.tune(apply=True)
    recommender.tune()
    assert "may come from --neighbours-file" in caplog.text
    assert recommender.inspect("s0").groups[0].neighbours[0].user == "s1"


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([row[:3] for row in SESSIONS], {}, "have no times"),
        ([row._replace(time=1000) for row in SESSIONS], {}, "all the same"),
        ([SESSIONS[0], SESSIONS[0]._replace(time=2000)], {}, "only repeat"),
        (SESSIONS[:2], {}, "too few ratings"),
        (SESSIONS[:200], {}, "needs 50 ratings of 1 or more, got 40 and 40"),
        (SESSIONS, {"hit_rating": 2}, "Decrease --hit-rating"),
        (SESSIONS, {"k": 0}, "k must be"),
        (SESSIONS, {"plot": "plot.txt"}, r"\.png, \.svg or \.pdf"),
    ],
)
def test_tune_rejects_unusable_input(rows, options, message):
    with pytest.raises(BadUsage, match=message):
        tune_rows(rows, **options)


def test_tune_rejects_empty_deployment():
    with pytest.raises(BadUsage, match="no ratings to tune on"):
        Recommender.load(store=":memory:").tune()


def test_cli_tunes_file_and_applies_to_deployment(run_cli, tmp_path):
    lines = ["user,item,rating,time", *(",".join(map(str, row)) for row in SESSIONS)]
    (tmp_path / "ratings.csv").write_text("\n".join(lines))
    output = run_cli("tune", "ratings.csv", "-k1", "--plot=plot.svg").stdout
    assert "(current)" in output
    assert "streamer top5 USER --model sequence" in output
    assert "Test: hit rate" in (tmp_path / "plot.svg").read_text()
    assert not (tmp_path / "streamer.db").exists()

    Recommender.load(store=tmp_path / "streamer.db", similarity="jaccard", groups="1x1").close()
    assert json.loads(run_cli("tune", "ratings.csv", "--apply", "--format=json").stdout)["applied"]
    with Recommender.open(tmp_path / "streamer.db") as recommender:
        assert recommender.status().settings["similarity"] == "recent"
