"""Items that are unavailable during training do not count towards `keep`."""

import pytest

from streamer.models.algorithms.item_knn import SIMILARITIES
from tests.support.model_helpers import generate_rows, get_scored_items, load_recommender

UNAVAILABLE_ITEMS = [f"old{index}" for index in range(100)]


def get_item_ids(answer):
    return [entry.item for entry in answer.items]


@pytest.mark.parametrize("kind", ["item", "content"])
def test_unavailable_items_do_not_displace_available_ones(kind):
    items = [{"item": item, "title": "red shoe", "available": False} for item in UNAVAILABLE_ITEMS]
    items += [{"item": "shoe", "title": "red shoe"}, {"item": "sock", "title": "red sock"}]
    rows = [(user, item, 5) for user in "ab" for item in ["shoe", *UNAVAILABLE_ITEMS]]
    recommender = load_recommender([*rows, ("a", "sock", 5)], items=items)
    recommender.train(kind)
    assert get_item_ids(recommender.similar("shoe", model=kind)) == ["sock"]
    assert get_item_ids(recommender.similar("old0", model=kind)) == ["shoe", "sock"]
    answer = recommender.top5("b", model=kind)
    assert answer.source == kind
    assert get_item_ids(answer) == ["sock"]

    recommender.items([{"item": "old7", "available": True}])
    assert get_item_ids(recommender.similar("shoe", model=kind)) == ["old7", "sock"]


@pytest.mark.parametrize("similarity", SIMILARITIES)
def test_similar_items_are_nearest_available_ones(similarity):
    items = [{"item": str(index), "available": index % 3 > 0} for index in range(25)]
    recommender = load_recommender(generate_rows(4), items=items)
    recommender.train("item", similarity=similarity, threshold=0.1, keep=3, as_="truncated")
    recommender.train("item", similarity=similarity, threshold=0.1)
    for item in range(25):
        expected = get_scored_items(recommender.similar(item, n=3))
        assert get_scored_items(recommender.similar(item, n=25, model="truncated")) == expected
