"""Scoring and top-k selection, compared with a Counter and `sorted`."""

from random import Random

import numpy as np
import pytest

from sharding.domain.constants import END_OF_TIME, MIN_RATING_VALUE, UNRATE
from sharding.kernels import scoring
from tests.support.kernel_inputs import (
    build_codes,
    build_item_vocabulary,
    build_pairs,
    build_rating_table,
    compute_expected_scores,
    generate_links,
    rank_expected_items,
)

USER_COUNT = 10
RATED_ITEM_COUNT = 20


def generate_events(random):
    """Return at most one event per (user, item) pair, so the table is exact at any time."""
    return [
        (user, item, random.choice([-1000, 0, 1500, 2000, 5000, UNRATE]), random.randrange(100))
        for user in range(USER_COUNT)
        for item in random.sample(range(RATED_ITEM_COUNT), 8)
    ]


def get_ratings_before(events, before):
    ratings = [{} for _ in range(USER_COUNT)]
    for user, item, value, time in events:
        if value != UNRATE and time < before:
            ratings[user][item] = value
    return ratings


@pytest.mark.parametrize("min_rating", [MIN_RATING_VALUE, 2000])
@pytest.mark.parametrize("before", [0, 10, 50, END_OF_TIME])
@pytest.mark.parametrize("item_count", [RATED_ITEM_COUNT, 1000], ids=["dense", "sparse"])
def test_score_candidates_matches_formula(item_count, before, min_rating):
    random = Random(0)
    events = generate_events(random)
    ratings = get_ratings_before(events, before)
    table = build_rating_table(USER_COUNT, item_count, events)
    vocabulary = build_item_vocabulary(random, item_count)
    scorer = scoring.create_scorer(table, vocabulary.table, min_rating)
    unavailable_item = 3
    scoring.resize_scorer(scorer, item_count)[unavailable_item] = True

    for user in range(USER_COUNT):  # the calls share one accumulator
        links = generate_links(random, user, USER_COUNT)
        items, scores = scoring.score_candidates(scorer, table, user, build_pairs(links), before)
        expected = [
            (item, score)
            for item, score in compute_expected_scores(ratings, links, min_rating).items()
            if score and item != unavailable_item and item not in ratings[user]
        ]
        actual = zip(items[scores != 0], scores[scores != 0], strict=True)
        assert sorted(actual) == sorted(expected)


@pytest.mark.parametrize("min_rating", [MIN_RATING_VALUE, 2000])
def test_compute_score_matches_formula(min_rating):
    random = Random(1)
    events = generate_events(random)
    table = build_rating_table(USER_COUNT, RATED_ITEM_COUNT, events)
    vocabulary = build_item_vocabulary(random, RATED_ITEM_COUNT)
    scorer = scoring.create_scorer(table, vocabulary.table, min_rating)
    links = [(1, 3), (4, 2), (7, 1)]
    expected = compute_expected_scores(get_ratings_before(events, END_OF_TIME), links, min_rating)
    for item in range(RATED_ITEM_COUNT):
        assert scoring.compute_score(scorer, build_pairs(links), item) == expected[item]


@pytest.mark.parametrize(
    ("user", "links", "before", "expected"),
    [(0, [], 20, False), (0, [], 21, True), (1, [(0, 1)], 20, False), (1, [(2, 1)], 20, True)],
)
def test_is_exact_as_of_detects_replaced_ratings(user, links, before, expected):
    table = build_rating_table(3, 1, [(0, 0, 1000, 10), (0, 0, 2000, 20), (2, 0, 1000, 30)])
    assert scoring.is_exact_as_of(table, user, build_pairs(links), before) == expected


@pytest.mark.parametrize("dtype", [np.int64, np.float64])
@pytest.mark.parametrize("count", [0, 1, 5, 32, 1000])
def test_select_top_k_orders_positive_scores_and_breaks_ties_by_id(count, dtype):
    random = Random(count)
    vocabulary = build_item_vocabulary(random, 200)
    scores_by_item = {item: random.randint(-3, 8) for item in random.sample(range(200), 150)}
    items = build_codes(scores_by_item)
    scores = np.array(list(scores_by_item.values()), dtype)
    indexes = scoring.select_top_k(vocabulary.table, items, scores, count)
    actual = list(zip(items[indexes], scores[indexes], strict=True))
    assert actual == rank_expected_items(scores_by_item, vocabulary)[:count]
