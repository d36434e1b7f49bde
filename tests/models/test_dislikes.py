"""A rating of 0 or less does not promote an item in a trained model."""

import pytest

from tests.support.model_helpers import (
    convert_to_rows,
    generate_rows,
    get_scored_items,
    load_recommender,
)
from tests.support.reference import export_rows

ROWS = generate_rows(7, ratings=(-1, 0, 1, 2))
POSITIVE_ROWS = [row for row in ROWS if row.rating > 0]
UNSIGNED_SIMILARITIES = ["cooccurrence", "tanimoto", "cityblock", "loglikelihood", "euclidean"]


def load_disliked_item(dislike):
    """Three users dislike `bad`, and one likes `good`. All of them like `common`."""
    ratings = {user: {"common": 1, "bad": dislike} for user in "abc"}
    ratings["d"] = {"common": 1, "good": 1}
    ratings["query"] = {"common": 1}
    return load_recommender(convert_to_rows(ratings))


def query_item_ids(recommender, kind):
    answer = recommender.top5("query", model=kind)
    assert answer.source == kind
    return [entry.item for entry in answer.items]


@pytest.mark.parametrize("dislike", [-1, 0])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("popular", {}),
        ("popular", {"min_rating": -5}),
        ("rules", {}),
        ("item", {}),
        ("item", {"similarity": "tanimoto"}),
    ],
)
def test_disliked_item_is_not_listed(kind, options, dislike):
    recommender = load_disliked_item(dislike)
    recommender.train(kind, **options)
    assert query_item_ids(recommender, kind) == ["good"]


def test_boolean_counts_dislikes():
    recommender = load_disliked_item(-1)
    recommender.train("item", similarity="tanimoto", boolean=True)
    assert query_item_ids(recommender, "item") == ["bad", "good"]


@pytest.mark.parametrize("similarity", UNSIGNED_SIMILARITIES)
def test_unsigned_similarities_ignore_dislikes(similarity):
    def export_similarities(rows):
        recommender = load_recommender(rows)
        recommender.train("item", similarity=similarity)
        return export_rows(recommender, "similar")

    assert export_similarities(ROWS) == export_similarities(POSITIVE_ROWS)


def test_dislike_does_not_supply_second_term_of_mean():
    ratings = {"a": {"x": 5, "y": 5, "candidate": 5}, "query": {"x": 5}}
    recommender = load_recommender(convert_to_rows(ratings))
    recommender.train("item", similarity="cooccurrence", scoring="mean")
    recommender.rate("query", "y", -1)
    assert recommender.top5("query", model="item").source == "trending"
    recommender.rate("query", "y", 1)
    assert get_scored_items(recommender.top5("query", model="item")) == [("candidate", 3)]
