"""Small data sets for the tests of the models and of the evaluation."""

import random
from typing import NamedTuple

from streamer import Recommender


class RatingRow(NamedTuple):
    """One rating. `time` is in seconds."""

    user: str
    item: str
    rating: float
    time: int


def convert_to_columns(rows):
    """Convert (user, item, rating) or (user, item, rating, time) rows to a dict of columns."""
    columns = map(list, zip(*rows, strict=True))
    return dict(zip(RatingRow._fields, columns, strict=False))


def convert_to_rows(ratings_by_user):
    """Convert {user: {item: rating}} to (user, item, rating) rows."""
    return [
        (user, item, rating)
        for user, ratings in ratings_by_user.items()
        for item, rating in ratings.items()
    ]


def load_recommender(rows, **options):
    """Return an in-memory recommender that contains `rows`."""
    return Recommender.load(convert_to_columns(rows), ":memory:", **options)


def get_scored_items(answer):
    """Return an answer's (item, score) pairs, in order."""
    return [(entry.item, entry.score) for entry in answer.items]


def generate_rows(seed, user_count=30, item_count=25, max_per_user=12, ratings=(1, 2, 3, 4, 5)):
    """Return random ratings with distinct (user, item) pairs and times from 1,000 to 1,999."""
    rng = random.Random(seed)
    return [
        RatingRow(f"u{user}", str(item), rating=rng.choice(ratings), time=rng.randrange(1000, 2000))
        for user in range(user_count)
        for item in rng.sample(range(item_count), rng.randint(2, max_per_user))
    ]


def build_catalogue(item_count=25):
    """Return items with overlapping titles. Even items are in category c0, and odd ones in c1."""
    colours = ["red", "green", "blue"]
    return [
        {
            "item": str(index),
            "title": f"{colours[index % 3]} no{index % 7}",
            "categories": [f"c{index % 2}"],
        }
        for index in range(item_count)
    ]
