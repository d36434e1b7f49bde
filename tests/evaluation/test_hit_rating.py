"""The default of `hit_rating`."""

import pytest

from streamer import BadUsage
from tests.support.model_helpers import generate_rows, load_recommender


@pytest.mark.parametrize("replay", [False, True])
@pytest.mark.parametrize(
    ("ratings", "expected"),
    [((-1, -1, -1, 1), 1), ((0, 0, 0, 1), 1), ((-1, -1, -1, -1, 2, 5), 2), ((-1, 1, 4, 4, 5), 4)],
)
def test_default_hit_rating_is_above_zero(ratings, expected, replay):
    recommender = load_recommender(generate_rows(6, ratings=ratings))
    assert recommender.evaluate(model="neighbours", replay=replay).hit_rating == expected


def test_evaluate_without_positive_ratings_requires_hit_rating():
    recommender = load_recommender(generate_rows(6, ratings=(-1, 0)))
    with pytest.raises(BadUsage, match=r"no training rating is above 0.*--hit-rating"):
        recommender.evaluate(model="neighbours")
    assert recommender.evaluate(model="neighbours", hit_rating=0).hit_rating == 0
