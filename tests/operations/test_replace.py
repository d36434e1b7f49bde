"""`load --replace`: erasures persist, and operations on the replaced deployment fail."""

from functools import partial

import pytest

from streamer import Recommender, StreamerError
from tests.support.reference import export_rows, get_item_scores

USER = "forgotten@example.org"
RATINGS = [
    {"user": user, "item": item, "rating": 4, "time": "2020-01-01"}
    for user, items in {USER: "XYS", "a": "XY", "b": "XZ"}.items()
    for item in items
]
UNDATED_RATINGS = [{"user": row["user"], "item": row["item"]} for row in RATINGS]
NEIGHBOURS = {"user": ["a", "a", USER], "neighbour": [USER, "b", "a"]}


@pytest.fixture
def store_path(tmp_path):
    return tmp_path / "store.db"


def get_rated_items(recommender):
    return sorted(row["item"] for row in export_rows(recommender, "ratings") if row["user"] == USER)


@pytest.mark.parametrize("source", ["dated", "undated", "neighbours_file", "snapshot"])
def test_erasure_persists_across_repeated_reloads_until_cleared(
    store_path, tmp_path, caplog, source
):
    snapshot = tmp_path / "snapshot.db"
    arguments = {
        "dated": {"ratings": RATINGS},
        "undated": {"ratings": UNDATED_RATINGS},
        "neighbours_file": {"ratings": RATINGS, "neighbours_file": NEIGHBOURS},
        "snapshot": {"snapshot": snapshot},
    }[source]
    reload_deployment = partial(Recommender.load, store=store_path, replace=True, **arguments)
    with Recommender.load(RATINGS, store_path) as recommender:
        recommender.export("snapshot", snapshot)
        recommender.forget(USER)
    for _ in range(2):
        caplog.clear()
        with reload_deployment() as recommender:
            assert not recommender.top5(USER).known
            assert [item for item, _ in get_item_scores(recommender.top5("a"))] == ["Z"]
            assert recommender.status().users == 2
            recommender.produce(RATINGS)
            assert get_rated_items(recommender) == []
        assert "Dropped 3 ratings" in caplog.text
        assert USER.encode() not in store_path.read_bytes()
    with reload_deployment(clear_erasures=True) as recommender:
        assert get_rated_items(recommender) == ["S", "X", "Y"]


@pytest.mark.parametrize("source", ["ratings", "snapshot"])
def test_reload_keeps_erasure_time_and_later_ratings(store_path, tmp_path, source):
    snapshot = tmp_path / "snapshot.db"
    with Recommender.load(RATINGS, store_path) as recommender:
        recommender.forget(USER)
        recommender.rate(USER, "new", 5)
        recommender.export("snapshot", snapshot)
        ratings = RATINGS + export_rows(recommender, "ratings")
    arguments = {"ratings": ratings} if source == "ratings" else {"snapshot": snapshot}
    Recommender.load(store=store_path, replace=True, **arguments).close()
    with Recommender.open(store_path) as recommender:
        assert get_rated_items(recommender) == ["new"]
    with Recommender.load(RATINGS, store_path, replace=True) as recommender:
        assert get_rated_items(recommender) == []


def check_replacement_fails_refresh_and_train(load_deployment):
    def replace_deployment(stage, fraction):
        if stage in ("Writing neighbour lists", "Storing the model"):
            load_deployment(RATINGS[3:], groups="7x2", replace=True).close()

    with load_deployment(RATINGS) as recommender:
        with pytest.raises(StreamerError, match="was replaced"):
            recommender.refresh(groups="1x1", progress=replace_deployment)
        with pytest.raises(StreamerError, match="was replaced"):
            recommender.train("popular", progress=replace_deployment)
        status = recommender.status()
        assert (status.settings["groups"], status.users, status.models) == ("7x2", 2, [])


def test_refresh_and_train_fail_if_the_file_store_was_replaced(store_path):
    check_replacement_fails_refresh_and_train(partial(Recommender.load, store=store_path))


def test_refresh_and_train_fail_if_the_cluster_was_replaced(cluster):
    check_replacement_fails_refresh_and_train(partial(cluster.load, shards=2))


def test_cluster_reload_keeps_an_unapplied_forget(cluster, tmp_path):
    snapshot = tmp_path / "snapshot.db"
    recommender = cluster.load(RATINGS, shards=2)
    recommender.export("snapshot", snapshot)
    recommender.forget(USER)  # no worker runs, so only Kafka has it
    reload_deployment = partial(cluster.load, replace=True, from_="latest")
    assert get_rated_items(reload_deployment(RATINGS, shards=3)) == []
    recommender = reload_deployment(snapshot=snapshot)  # now only Redis has it
    assert get_rated_items(recommender) == []
    assert [item for item, _ in get_item_scores(recommender.top5("a", n=1))] == ["Z"]
    assert get_rated_items(reload_deployment(RATINGS, clear_erasures=True)) == ["S", "X", "Y"]
    assert get_rated_items(reload_deployment(RATINGS)) == ["S", "X", "Y"]
