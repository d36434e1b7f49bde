"""Seeded event streams compared with the reference. tests/simulation covers clusters."""

from decimal import Decimal
from math import inf
from random import Random

import pytest

from sharding.engine.state import Engine, TopKConfig
from streamer import Recommender
from streamer.backends import sqlite
from tests.support import event_streams
from tests.support.reference import Reference, assert_exact, export_neighbour_lists, get_item_scores

USERS = [f"u{index}" for index in range(13)]


def generate_settings(random, monkeypatch):
    """Return random settings, and give the engine a random top-k configuration."""
    choices = [0, 1, 3, 27], [1, 4, 16, 1024], [0.0, 0.25, 1e6, 1e6]
    monkeypatch.setattr(Engine, "top_k_config", TopKConfig(*map(random.choice, choices)))
    return {
        "groups": random.choice(["1x1", "2x3,3x1", "1x1000,2x7,9x1"]),
        "similarity": random.choice(["cosine", "jaccard", "pearson"]),
        "min_rating": random.choice([None, None, 3, -1]),
        "list_size": random.choice([1, 5, 5, 8]),
        "renew": random.choice(["newcomers", "newcomers", "never"]),
    }


def generate_initial_records(random):
    return event_streams.generate_ratings(random, random.choice([0, 30, 150]))


def generate_batches(random, record_count):
    records = event_streams.generate_mixed_records(random, record_count, start=100)
    return event_streams.split_into_batches(random, records)


def assert_answers_match(random, recommender, reference, list_size):
    neighbour_lists = export_neighbour_lists(recommender)
    assert_plain_answers_match(recommender, reference, neighbour_lists, list_size)
    assert_random_query_matches(random, recommender, reference, neighbour_lists)


def assert_plain_answers_match(recommender, reference, neighbour_lists, list_size):
    for user in USERS:
        expected = reference.rank_items(user, neighbour_lists.get(user, ()))
        expected_source = "neighbours"
        if not expected:
            expected = reference.rank_popular_items(user)
            expected_source = "popular" if expected else "none"
        answer = recommender.top5(user, n=list_size)
        assert get_item_scores(answer) == expected[:list_size]
        assert answer.source == expected_source
        assert answer.known == (user in reference.events or user in neighbour_lists)
        expected_titles = [reference.items[item].get("title") for item, _ in expected[:list_size]]
        assert [entry.title for entry in answer.items] == expected_titles


def assert_random_query_matches(random, recommender, reference, neighbour_lists):
    """Check one explained query with a random date, offset, exclusion list and category."""
    user = random.choice(USERS)
    date = random.choice([None, random.randrange(500)])
    neighbours = neighbour_lists.get(user, ())
    expected = reference.rank_items(user, neighbours, inf if date is None else date)
    excluded_items = [str(random.randrange(8)) for _ in range(3)]
    offset = random.randrange(4)
    categories = {name for item in reference.items.values() for name in item.get("categories", ())}
    category = random.choice([None, *sorted(categories)])
    expected = [
        (item, score)
        for item, score in expected
        if item not in excluded_items
        and (category is None or category in reference.items[item].get("categories", ()))
    ]
    answer = recommender.top5(
        user, date, n=4, offset=offset, exclude=excluded_items, category=category, explain=True
    )
    if not expected and date is None:  # test_pages.py covers the fallback after filters
        assert answer.source != "neighbours"
        return
    assert get_item_scores(answer) == expected[offset : offset + 4]
    if answer.source == "neighbours":
        for entry in answer.items:
            total_points = sum(Decimal(str(reason.points)) for reason in entry.because)
            assert total_points == Decimal(str(entry.score))


@pytest.mark.parametrize("seed", range(60))
def test_lists_in_memory_are_exact_after_every_batch(seed, monkeypatch):
    random = Random(seed)
    settings = generate_settings(random, monkeypatch)
    initial_records = generate_initial_records(random)
    reference = Reference(initial_records, settings["min_rating"])
    with Recommender.load(initial_records or None, ":memory:", **settings) as recommender:
        for batch in generate_batches(random, 400):
            recommender.produce(batch)
            reference.apply_records(batch)
            if random.random() < 0.05:
                recommender.refresh(groups=random.choice([None, "3x2,1x5"]))
            assert_answers_match(random, recommender, reference, settings["list_size"])
        assert_exact(recommender, reference, [50, 300], settings["list_size"])


@pytest.mark.parametrize("seed", range(100, 125))
def test_lists_in_a_shared_file_are_exact_for_every_connection(seed, monkeypatch, tmp_path):
    random = Random(seed)
    settings = generate_settings(random, monkeypatch)
    initial_records = generate_initial_records(random)
    monkeypatch.setattr(sqlite, "MAX_JOURNAL_ENTRIES", random.choice([2, 7, 5000]))
    reference = Reference(initial_records, settings["min_rating"])
    path = tmp_path / "store.db"
    with (
        Recommender.load(initial_records or None, path, **settings) as loader,
        Recommender.open(path) as long_lived,
    ):
        for batch in generate_batches(random, 300):
            with Recommender.open(path) as short_lived:
                writer = random.choice([loader, long_lived, short_lived])
                writer.produce(batch)
                if random.random() < 0.05:
                    writer.refresh(groups=random.choice([None, "3x2,1x5"]))
            reference.apply_records(batch)
            with Recommender.open(path) as short_lived:
                reader = random.choice([loader, long_lived, short_lived])
                assert_answers_match(random, reader, reference, settings["list_size"])
    with Recommender.open(path) as recommender:
        assert_answers_match(random, recommender, reference, settings["list_size"])
        assert_exact(recommender, reference, [50, 300], settings["list_size"])


@pytest.mark.parametrize("similarity", ["cosine", "jaccard", "pearson"])
def test_new_user_neighbours_are_recomputed_only_at_milestones(similarity):
    random = Random(1)
    initial_records = event_streams.generate_ratings(random, 1500, users=60, items=80)
    reference = Reference(initial_records)
    expected = []
    with Recommender.load(
        initial_records, ":memory:", groups="3x2,4x1", similarity=similarity
    ) as recommender:
        for count, item in enumerate(random.sample(range(80), 30), 1):
            record = {"user": "new", "item": str(item), "rating": count % 5 + 1, "time": count}
            recommender.produce([record])
            reference.apply_records([record])
            if count in (2, 5, 10, 20):
                expected = reference.find_neighbours("new", 7, similarity)
            neighbours = export_neighbour_lists(recommender).get("new", ())
            assert [user for user, _ in neighbours] == expected
    assert len(expected) == 7


@pytest.mark.parametrize("increment", [0, 1])
def test_non_decreasing_ratings_rarely_force_a_recompute(increment):
    neighbours = {"user": ["fan"], "neighbour": ["rater"]}
    ratings = {str(index): 1 + increment * index for index in range(3000)}
    expected_items = sorted(ratings, key=ratings.get, reverse=True)[:5]
    expected = [(item, ratings[item]) for item in expected_items]
    with Recommender.load(
        None, ":memory:", neighbours_file=neighbours, groups="1x1"
    ) as recommender:
        for item, rating in ratings.items():
            recommender.rate("rater", item, rating)
        assert get_item_scores(recommender.top5("fan")) == expected
        with recommender._backend.open_read_session() as (engine, _):
            assert engine.recompute_count < 30
