"""Incremental updates of one top-k list, compared with a full table of scores."""

from collections import Counter
from random import Random

import numpy as np
import pytest

from sharding.kernels import top_k
from sharding.kernels.id_table import get_id_order
from sharding.kernels.top_k import EXACT, NEEDS_EXACT_SCORE, STALE, TopKTable
from tests.support.kernel_inputs import (
    build_codes,
    build_item_vocabulary,
    build_pairs,
    rank_expected_items,
)

ITEM_COUNT = 40
LIST_SIZE = 3
LIST_INDEX = 1
COEFFICIENT = 2


class ListFixture:
    """One list in a `TopKTable`, and the exact score of every item."""

    def __init__(self, scores, spare_candidate_count=1, counter_count=8):
        self.vocabulary = build_item_vocabulary(Random(0), ITEM_COUNT)
        self.order = get_id_order(self.vocabulary.table)
        self.lists = TopKTable.create_empty(LIST_SIZE, spare_candidate_count, counter_count).grow(2)
        self.state = self.lists.states[LIST_INDEX]
        self.scores = Counter(scores)
        self.rated_items = set()
        self.rebuild_list()

    def rank_items(self):
        return rank_expected_items(self.scores, self.vocabulary, self.rated_items)

    def rebuild_list(self):
        ranking = self.rank_items()
        items = build_codes(item for item, _ in ranking)
        scores = np.array([score for _, score in ranking], np.int64)
        top_indexes = np.arange(min(len(ranking), self.lists.items.shape[1]))
        user_ratings = build_pairs((item, 1000) for item in sorted(self.rated_items))
        top_k.rebuild_list(self.lists, LIST_INDEX, items, scores, top_indexes, user_ratings)

    def deliver_change(self, item, difference):
        self.scores[item] += COEFFICIENT * difference
        fans = build_pairs([(LIST_INDEX, COEFFICIENT)])
        pending = np.zeros_like(fans)
        if top_k.deliver_change(self.lists, self.order, fans, item, difference, pending):
            return pending[0, top_k.OUTCOME]
        return EXACT

    def insert_candidate(self, item):
        return top_k.insert_candidate(self.lists, self.order, LIST_INDEX, item, self.scores[item])

    def rate_item(self, item):
        self.rated_items.add(item)
        return top_k.remove_rated_item(self.lists, self.order, LIST_INDEX, item)

    def get_candidates(self):
        pairs = zip(self.lists.items[LIST_INDEX], self.lists.scores[LIST_INDEX], strict=True)
        return list(pairs)[: self.state["candidate_count"]]

    def get_bound(self, item):
        counters = self.lists.counters[LIST_INDEX]
        return (int(counters[item % len(counters)]) & top_k.BOUND_MASK) << int(self.state["shift"])


@pytest.fixture
def full_list():
    """Three visible items with the threshold 8000, one spare candidate, and one bounded item."""
    fixture = ListFixture({0: 10_000, 1: 9000, 2: 8000, 3: 7000, 4: 6000})
    fixture.state["is_changed"] = False
    return fixture


@pytest.mark.parametrize("counter_count", [1, 8, 64])
@pytest.mark.parametrize("spare_candidate_count", [0, 4])
def test_list_stays_exact_and_counters_bound_other_items(spare_candidate_count, counter_count):
    random = Random(counter_count)
    fixture = ListFixture({}, spare_candidate_count, counter_count)
    for _ in range(400):
        item = random.randrange(ITEM_COUNT)
        previous_items = fixture.get_candidates()[:LIST_SIZE]
        fixture.state["is_changed"] = False
        if random.random() < 0.03:
            outcome = fixture.rate_item(item)
        else:
            outcome = fixture.deliver_change(item, random.choice([-3000, -1, 1, 1000, 3000]))
        if outcome == NEEDS_EXACT_SCORE and item not in fixture.rated_items:
            outcome = fixture.insert_candidate(item)
        if outcome == STALE:
            fixture.rebuild_list()

        ranking = fixture.rank_items()
        candidates = fixture.get_candidates()
        assert candidates[:LIST_SIZE] == ranking[:LIST_SIZE]
        assert fixture.state["is_changed"] or candidates[:LIST_SIZE] == previous_items
        assert set(candidates) <= set(ranking)
        for other_item, score in set(ranking) - set(candidates):
            assert fixture.get_bound(other_item) >= score


def test_increase_below_threshold_changes_only_counter(full_list):
    assert full_list.deliver_change(4, 500) == EXACT
    assert full_list.get_bound(4) == 7000
    assert not full_list.state["is_changed"]


def test_increase_to_threshold_needs_exact_score(full_list):
    assert full_list.deliver_change(4, 1000) == NEEDS_EXACT_SCORE


def test_threshold_decrease_to_highest_bound_makes_list_stale(full_list):
    assert full_list.rate_item(0) == EXACT  # the spare candidate becomes visible
    assert full_list.deliver_change(3, -500) == STALE


def test_counter_overflow_makes_list_stale(full_list):
    for item in range(4):
        assert full_list.deliver_change(item, 10**7) == EXACT
    assert full_list.deliver_change(5, 10**6) == NEEDS_EXACT_SCORE
    assert full_list.insert_candidate(5) == STALE


def test_rated_item_with_own_counter_needs_no_exact_score(full_list):
    assert full_list.rate_item(5) == EXACT
    assert full_list.deliver_change(5, 10**6) == EXACT
    assert full_list.deliver_change(5 + 8, 10**6) == NEEDS_EXACT_SCORE  # the same counter


def test_grow_keeps_existing_rows(full_list):
    candidates = full_list.get_candidates()
    full_list.lists = full_list.lists.grow(100)
    full_list.state = full_list.lists.states[LIST_INDEX]
    assert len(full_list.lists.counters) >= 100
    assert full_list.get_candidates() == candidates
    assert full_list.get_bound(4) == 6000
