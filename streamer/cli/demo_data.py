"""Deterministic synthetic films and ratings, for the demo."""

from itertools import product
from random import Random
from typing import Any, NamedTuple

from streamer.validation.scalars import parse_date

NOUNS_BY_GENRE = {
    "Science fiction": ("Orbit", "Signal", "Colony", "Android", "Comet"),
    "Crime": ("Alibi", "Heist", "Witness", "Verdict", "Getaway"),
    "Romance": ("Letter", "Waltz", "Summer", "Promise", "Serenade"),
    "Adventure": ("Voyage", "Summit", "Compass", "Island", "Expedition"),
    "Comedy": ("Wedding", "Picnic", "Neighbour", "Mix-Up", "Holiday"),
    "Horror": ("Cellar", "Lantern", "Harvest", "Whisper", "Marsh"),
}
ADJECTIVES = ("Last", "Silent", "Crimson", "Second", "Midnight", "Forgotten", "Endless", "Hollow")
FIRST_DAY = "2024-01-01"
LAST_DAY = "2025-12-31"
USER_COUNT = 600
RANDOM_SEED = 5
QUALITY_DEVIATION = 0.6
RATING_DEVIATION = 0.7


class _GenreAffinity(NamedTuple):
    """How a user responds to a film of average quality."""

    rating_probability: float
    mean_rating: float


_FAVOURITE_GENRE = _GenreAffinity(rating_probability=0.3, mean_rating=3.9)
_OTHER_GENRE = _GenreAffinity(rating_probability=0.03, mean_rating=2.6)


def generate_films() -> list[dict[str, Any]]:
    """Return catalogue records with an id, a title and one genre."""
    titles_and_genres = [
        (f"The {adjective} {noun}", genre)
        for genre, nouns in NOUNS_BY_GENRE.items()
        for adjective, noun in product(ADJECTIVES, nouns)
    ]
    return [
        {"item": str(film_id), "title": title, "categories": [genre]}
        for film_id, (title, genre) in enumerate(titles_and_genres, 1)
    ]


def generate_ratings() -> list[dict[str, Any]]:
    """Return rating records, from 1 to 5 stars.

    Each user has two favourite genres. Each film has a latent quality, which raises both its
    probability of being rated and its mean rating.
    """
    random = Random(RANDOM_SEED)
    films = generate_films()
    qualities = [random.gauss(0, QUALITY_DEVIATION) for _ in films]
    first_time_ms = parse_date(FIRST_DAY)
    last_time_ms = parse_date(LAST_DAY)
    records = []
    for user in range(1, USER_COUNT + 1):
        favourite_genres = random.sample(list(NOUNS_BY_GENRE), 2)
        for film, quality in zip(films, qualities, strict=True):
            [genre] = film["categories"]
            affinity = _FAVOURITE_GENRE if genre in favourite_genres else _OTHER_GENRE
            if random.random() >= affinity.rating_probability * 2**quality:
                continue
            stars = round(random.gauss(affinity.mean_rating + quality, RATING_DEVIATION))
            rating = min(5, max(1, stars))
            time_ms = random.randrange(first_time_ms, last_time_ms, 1000)  # whole seconds
            records.append({"user": user, "item": film["item"], "rating": rating, "time": time_ms})
    return records
