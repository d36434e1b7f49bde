"""Public data sets, if a copy exists next to the checkout."""

from pathlib import Path

import pytest

from streamer.errors import BadInput
from streamer.files import read_baskets, read_items, read_ratings

DATA_DIRECTORY = Path(__file__).parents[3] / "shared" / "data"
pytestmark = pytest.mark.skipif(
    not DATA_DIRECTORY.is_dir(), reason="the public data sets are absent"
)


@pytest.mark.parametrize(
    ("name", "expected_count", "max_rating"),
    [
        ("ml-1m/ratings.dat", 1_000_209, 5),
        ("ml-100k/u.data", 100_000, 5),
        ("ml-latest-small/ratings.csv", 100_836, 5),
        ("ml-latest-small/tags.csv", 3683, 1),
        ("movietweetings/ratings.dat", 100_000, 10),
        ("lastfm/user_artists.dat", 92_834, 352_698),
        ("formats/recbole-ml-100k.inter", 299, 5),
        ("formats/mahout-intro.csv", 21, 5),
        ("formats/spark-sample_movielens_ratings.txt", 1501, 5),
        ("formats/bookcrossing-semicolon.csv", 299, 10),
        ("formats/goodbooks-ratings.csv", 99, 5),
        ("formats/personalize-interactions.csv", 299, 1),
        ("formats/amazon-ratings-only-item-first.csv", 546, 5),
    ],
)
def test_ratings_have_published_count_and_maximum(name, expected_count, max_rating):
    events = read_ratings(DATA_DIRECTORY / name).events
    assert (events.size, events.value.max()) == (expected_count, max_rating * 1000)


def test_matrix_is_rejected():
    with pytest.raises(BadInput, match="matrix"):
        read_ratings(DATA_DIRECTORY / "formats/jester-wide.csv")


@pytest.mark.parametrize(
    ("name", "expected_count", "title"),
    [
        ("ml-1m/movies.dat", 3883, "Misérables, Les (1995)"),
        ("ml-100k/u.item", 1682, "Misérables, Les (1995)"),
        ("ml-latest-small/movies.csv", 9742, "Misérables, Les (1995)"),
        ("movietweetings/movies.dat", 10_506, "Les Misérables (2012)"),
    ],
)
def test_catalogues_have_published_count_and_titles(name, expected_count, title):
    titles = [item.title for item in read_items(DATA_DIRECTORY / name)]
    assert len(titles) == expected_count
    assert title in titles


@pytest.mark.parametrize(
    ("name", "expected_count"), [("groceries.csv", 9835), ("mushroom.dat", 8124)]
)
def test_baskets_have_published_count(name, expected_count):
    assert len(read_baskets(DATA_DIRECTORY / "baskets" / name)) == expected_count
