"""A category without items selects nothing."""

from streamer import Recommender

RATINGS = {
    "user": [1, 1, 2, 2, 2, 3, 3],
    "item": [10, 11, 10, 11, 12, 11, 12],
    "rating": [5, 4, 5, 4, 3, 1, 2],
}


def query_category(recommender, category):
    """Return the items of each kind of query that accepts a category filter."""
    return [
        recommender.top5(1, category=category).items,
        recommender.top5("unknown", category=category).items,
        recommender.top5(1, category=category, model="item").items,
        recommender.similar(11, category=category).items,
    ]


def test_category_without_items_returns_empty_lists(tmp_path):
    path = tmp_path / "store.db"
    items = [{"item": "12", "categories": ["sale"]}]
    with Recommender.load(RATINGS, path, items=items) as recommender:
        recommender.train("item")
        assert all(query_category(recommender, "sale"))
        recommender.items([{"item": "12", "categories": ["regular"]}])
        assert not any(query_category(recommender, "sale"))
    with Recommender.open(path) as recommender:
        assert not any(query_category(recommender, "sale"))
        assert all(query_category(recommender, ["sale", "regular"]))
