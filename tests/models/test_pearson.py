"""Pearson similarity is rejected for ratings that do not vary."""

import pytest

from streamer import BadUsage, Recommender
from tests.support.model_helpers import convert_to_columns, generate_rows, load_recommender

ROWS = generate_rows(1)
CLICKS = convert_to_columns([(row.user, row.item) for row in ROWS])
USER_MESSAGE = r"pearson needs ratings that vary, but each user's .* Use cosine or jaccard"
ITEM_MESSAGE = r"pearson needs ratings that vary, but each item's .* Use cosine or tanimoto"


def test_load_rejects_pearson_without_rating_column_and_keeps_store(tmp_path):
    store_path = tmp_path / "store.db"
    with Recommender.load(CLICKS, store_path) as recommender:
        expected = recommender.top5("u3")
    with pytest.raises(BadUsage, match=USER_MESSAGE):
        Recommender.load(CLICKS, store_path, similarity="pearson", replace=True)
    with Recommender.open(store_path) as recommender:
        assert recommender.top5("u3") == expected


def test_load_rejects_pearson_if_ratings_vary_only_between_users():
    rows = [(user, item, user + 1) for user in range(3) for item in "xy"]
    with pytest.raises(BadUsage, match=USER_MESSAGE):
        load_recommender(rows, similarity="pearson")


def test_load_accepts_pearson_before_any_user_has_two_ratings():
    assert Recommender.load(store=":memory:", similarity="pearson").status().ratings == 0
    assert load_recommender([("a", "x", 5), ("b", "x", 5)], similarity="pearson").status().ratings


def test_refresh_rejects_pearson_without_rating_column_and_keeps_neighbours():
    recommender = Recommender.load(CLICKS, ":memory:")
    with pytest.raises(BadUsage, match=USER_MESSAGE):
        recommender.refresh(similarity="pearson")
    assert recommender.top5("u3").source == "neighbours"


def test_evaluate_rejects_pearson_without_rating_column():
    recommender = Recommender.load(CLICKS, ":memory:")
    with pytest.raises(BadUsage, match=USER_MESSAGE):
        recommender.evaluate(similarity="pearson")
    with pytest.raises(BadUsage, match=ITEM_MESSAGE):
        recommender.evaluate(model="item similarity=pearson")


def test_train_rejects_pearson_without_rating_column_or_with_boolean():
    with pytest.raises(BadUsage, match=ITEM_MESSAGE):
        Recommender.load(CLICKS, ":memory:").train("item", similarity="pearson")
    with pytest.raises(BadUsage, match=ITEM_MESSAGE):
        load_recommender(ROWS).train("item", similarity="pearson", boolean=True)
