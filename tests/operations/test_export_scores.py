"""`export top5 --at` writes exact scores, although the batch ranking computes in float64."""

from decimal import Decimal

import pytest

from streamer import Recommender
from tests.support.reference import export_rows

NEIGHBOUR_COUNT = 1000
COEFFICIENT = 999
ITEM_COUNT = 200


@pytest.mark.parametrize("top_rating", [Decimal(5), Decimal(1_000_000)])
def test_dated_export_has_exact_scores(top_rating):
    """With the largest rating, the scores are close to the maximum of 10**15 thousandths."""
    neighbours = [f"neighbour-{index}" for index in range(NEIGHBOUR_COUNT)]
    ratings = [("fan", "other", 1)]
    expected_scores = []
    for item in range(ITEM_COUNT):
        reduction = Decimal(item) / 1000
        ratings.append((neighbours[0], item, top_rating - reduction))
        ratings += [(neighbour, item, top_rating) for neighbour in neighbours[1:]]
        expected_scores.append((top_rating * NEIGHBOUR_COUNT - reduction) * COEFFICIENT)
    users, items, values = zip(*ratings, strict=True)
    with Recommender.load(
        {"user": list(users), "item": list(map(str, items)), "rating": list(map(float, values))},
        ":memory:",
        neighbours_file={"user": ["fan"] * NEIGHBOUR_COUNT, "neighbour": neighbours},
        groups=f"{NEIGHBOUR_COUNT}x{COEFFICIENT}",
        list_size=ITEM_COUNT,
    ) as recommender:
        rows = export_rows(recommender, "top5", at="2020-01-01")
        assert [Decimal(row["score"]) for row in rows] == expected_scores
        assert rows == export_rows(recommender, "top5")
