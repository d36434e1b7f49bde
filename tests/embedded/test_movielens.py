"""MovieLens 1M against lists computed independently. Skipped without the data set."""

import csv
from decimal import Decimal

import pytest

from streamer import Recommender
from tests.support.reference import export_rows, export_top_lists

QUERY_DATE = "2000-09-01"


def parse_decimals(rows):
    return [[Decimal(value) for value in row.values()] for row in rows]


def assert_matches_expected_files(recommender, shared_directory):
    def read_expected(name):
        with (shared_directory / f"expected/ml-1m.{name}.csv").open() as file:
            return parse_decimals(csv.DictReader(file))

    assert parse_decimals(export_rows(recommender, "top5")) == read_expected("top5")
    dated_rows = export_rows(recommender, "top5", at=QUERY_DATE)
    assert parse_decimals(dated_rows) == read_expected(f"top5.at-{QUERY_DATE}")
    first_50_users_rows = export_rows(recommender, "neighbours")[:5000]
    assert parse_decimals(first_50_users_rows) == read_expected("neighbours.first-50-users")
    status = recommender.status()
    assert (status.ratings, status.users, status.items) == (1_000_209, 6040, 3706)
    assert round(status.ratings_per_user, 1) == 165.6


@pytest.fixture
def ratings_path(shared_directory):
    return shared_directory / "data/ml-1m/ratings.dat"


def test_embedded_load_matches(shared_directory, ratings_path, tmp_path):
    Recommender.load(ratings_path, tmp_path / "store.db", similarity="cosine").close()
    with Recommender.open(tmp_path / "store.db") as recommender:
        assert_matches_expected_files(recommender, shared_directory)


def test_cluster_matches_after_streaming_the_last_fifth(
    shared_directory, ratings_path, cluster, tmp_path
):
    fully_loaded = cluster.load(ratings_path, similarity="cosine")
    assert_matches_expected_files(fully_loaded, shared_directory)
    neighbours_path = tmp_path / "neighbours.csv"
    fully_loaded.export("neighbours", neighbours_path)

    rows = [map(int, line.split("::")) for line in ratings_path.read_text().splitlines()]
    records = [dict(zip(("user", "item", "rating", "time"), row, strict=True)) for row in rows]
    records.sort(key=lambda record: record["time"])
    split_index = len(records) * 4 // 5
    recommender = cluster.load(records[:split_index], neighbours_file=neighbours_path, replace=True)
    cluster.start_workers(3)
    cluster.send(records[split_index:], key=lambda record: str(record["user"]))
    recommender.wait(120)

    assert_matches_expected_files(recommender, shared_directory)
    for user, expected_scores in export_top_lists(recommender, at=QUERY_DATE).items():
        answer = recommender.top5(user, QUERY_DATE, timeout=30)  # from the user's own shard
        assert [(entry.item, entry.score) for entry in answer.items] == expected_scores
