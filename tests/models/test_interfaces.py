"""Models through the command line, and on a real cluster."""

import json
from functools import partial

import pytest

from streamer import BadUsage
from tests.support.model_helpers import (
    build_catalogue,
    convert_to_columns,
    generate_rows,
    load_recommender,
)
from tests.support.polling import wait_until
from tests.support.reference import export_rows, export_top_lists

ROWS = generate_rows(5)
USERS = ["unknown-user", *(f"u{index}" for index in range(8))]
TIMEOUT_SECONDS = 90


@pytest.fixture
def ratings_file(tmp_path):
    """Write `ROWS` to the working directory of `run_cli`, and return the file's name."""
    lines = ["user,item,rating,time", *(",".join(map(str, row)) for row in ROWS)]
    (tmp_path / "ratings.csv").write_text("\n".join(lines))
    return "ratings.csv"


def test_cli_reads_files_without_deployment(run_cli, tmp_path, ratings_file, plugin_package):
    (tmp_path / "baskets.txt").write_text("1 3 4\n2 3 5\n1 2 3 5\n2 5\n")
    result = run_cli("rules", "--baskets=baskets.txt", "--min-support=.5", "--min-confidence=1")
    first_rule = result.stdout.splitlines()[1]
    assert first_rule.split() == ["3", "0.7500", "1.0000", "1.3333", "2", "=>", "5"]

    result = run_cli("evaluate", ratings_file, "--model=mean damping=3", "--model=item boolean")
    assert "Best by nDCG" in result.stdout
    assert not (tmp_path / "streamer.db").exists()


def test_cli_matches_library(run_cli, ratings_file, plugin_package):
    recommender = load_recommender(ROWS)
    recommender.train("item", similarity="tanimoto", boolean=True)
    run_cli("load", ratings_file)
    run_cli("train", "item", "--similarity=tanimoto", "--boolean")

    result = run_cli("top5", "u3", "--model=item", "--explain")
    assert "The model item was built at" in result.stderr
    top_item = result.stdout.splitlines()[1].split()[1]
    assert top_item == recommender.top5("u3", model="item").items[0].item
    assert "The model item was" in run_cli("top5", "u3", "--model=item", "--offset=99").stderr

    similar = json.loads(run_cli("similar", "7", "-n2", "--format=json").stdout)
    expected_items = [entry.item for entry in recommender.similar(7, n=2).items]
    assert [entry["item"] for entry in similar["items"]] == expected_items

    lines = run_cli("export", "top5", "--model=item").stdout.splitlines()[1:]
    expected_rows = export_rows(recommender, "top5", model="item")
    assert lines == [",".join(row.values()) for row in expected_rows]

    result = run_cli("train", "mean", "--option=damping=3", "--format=json")
    assert json.loads(result.stdout)["options"]["damping"] == 3
    assert "no option --keep" in run_cli("train", "rules", "--keep=3", status=2).stderr


def test_cluster_matches_embedded_answers(plugin_package, cluster):
    clustered = cluster.load(convert_to_columns(ROWS), items=build_catalogue(), shards=4)
    embedded = load_recommender(ROWS, items=build_catalogue())
    models = {"item": {"sample": 8}, "content": {}, "rules": {"min_count": 2}, "mean": {}}

    # None of these needs a worker.
    for model, options in models.items():
        for recommender in (clustered, embedded):
            recommender.train(model, **options)
        expected_lists = export_top_lists(embedded, model=model)
        assert export_top_lists(clustered, model=model) == expected_lists != {}
    assert clustered.similar(7).items == embedded.similar(7).items != []
    expected_ndcg = embedded.evaluate(model="item").results[0].ndcg
    assert clustered.evaluate(model="item").results[0].ndcg == expected_ndcg

    def has_popular_items(user, items):
        return clustered.top5(user, model="popular", timeout=TIMEOUT_SECONDS).items == items

    def assert_answers_match(model):
        for user in USERS:
            actual = clustered.top5(user, model=model, explain=True, timeout=TIMEOUT_SECONDS)
            expected = embedded.top5(user, model=model, explain=True, timeout=TIMEOUT_SECONDS)
            assert actual.known == expected.known
            assert actual.source == expected.source
            assert actual.items == expected.items

    cluster.start_workers(2)
    top_item = embedded.top5("u3", model="item").items[0].item
    for recommender in (clustered, embedded):
        recommender.rate("u3", top_item, 5)
        recommender.wait(TIMEOUT_SECONDS)
    # `wait` does not cover the other worker's item counts, which follow within seconds.
    for user in USERS:
        expected_items = embedded.top5(user, model="popular").items
        wait_until(partial(has_popular_items, user, expected_items))
    for model in ["popular", *models]:
        assert_answers_match(model)
    for recommender in (clustered, embedded):
        recommender.train("item", similarity="loglikelihood")
    assert_answers_match("item")
    with pytest.raises(BadUsage, match="streamer train item --at"):
        clustered.top5("u3", at=1500, model="item")
