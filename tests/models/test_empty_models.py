"""`train` does not store a model that can recommend nothing."""

import pytest

from streamer import BadUsage
from tests.support.model_helpers import build_catalogue, generate_rows, load_recommender


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("item", {"min_rating": 6}, r"--min-rating \(min_rating=\) 6"),
        ("item", {"min_user_ratings": 99}, r"--min-user-ratings \(min_user_ratings=\) 99"),
        ("item", {"threshold": 2}, r"--threshold \(threshold=\) 2"),
        ("item", {"at": 1}, r"--at \(at=\) 1970-01-01T00:00:01Z"),
        ("content", {"threshold": 2}, "--threshold"),
        ("popular", {"min_rating": 6}, "--min-rating"),
        ("rules", {"min_rating": 6}, "--min-rating"),
        ("rules", {"min_count": 99}, "--min-count"),
        ("rules", {"max_length": 1}, "--max-length"),
        ("mean", {"min_rating": 6}, "--min-rating"),
    ],
)
def test_train_rejects_empty_model_and_keeps_stored_one(kind, options, message, plugin_package):
    recommender = load_recommender(generate_rows(1), items=build_catalogue())
    recommender.train(kind)
    expected = recommender.top5("u3", model=kind)
    assert expected.source == kind
    with pytest.raises(BadUsage, match=f"would be empty with {message}"):
        recommender.train(kind, **options)
    assert recommender.top5("u3", model=kind) == expected


def test_train_rejects_empty_model_with_default_options():
    recommender = load_recommender([("a", "x", 5), ("b", "y", 5)])
    with pytest.raises(BadUsage, match="would be empty with the default options"):
        recommender.train("item")
    assert recommender.status().models == []
