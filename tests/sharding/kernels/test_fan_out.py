"""Fan-out of rating changes, compared with lists that are recomputed from dicts."""

from itertools import count, pairwise
from random import Random

import numpy as np
import pytest

from sharding.domain.constants import FORGET, MIN_RATING_VALUE, UNRATE
from sharding.kernels import fan_out, neighbour_graph, rating_table, scoring
from sharding.kernels.top_k import TopKTable
from tests.support.kernel_inputs import (
    build_codes,
    build_events,
    build_item_vocabulary,
    build_neighbour_arguments,
    build_rating_table,
    compute_expected_scores,
    generate_links,
    rank_expected_items,
)

USER_COUNT = 12
ITEM_COUNT = 30
LIST_SIZE = 3


class FanOutFixture:
    """A `FanOutState`, and a copy of its inputs in dicts."""

    def __init__(self, links_by_user, min_rating=MIN_RATING_VALUE, lookup_budget_ratio=0.25):
        self.links_by_user = links_by_user
        self.min_rating = min_rating
        self.lookup_budget_ratio = lookup_budget_ratio
        self.ratings = [{} for _ in range(USER_COUNT)]
        self.times = count()
        self.vocabulary = build_item_vocabulary(Random(0), ITEM_COUNT)
        self.table = build_rating_table(USER_COUNT, ITEM_COUNT)
        scorer = scoring.create_scorer(self.table, self.vocabulary.table, min_rating)
        self.is_unavailable = scoring.resize_scorer(scorer, ITEM_COUNT)
        graph = neighbour_graph.create_graph()
        neighbour_graph.resize_graph(graph, USER_COUNT)
        lists = TopKTable.create_empty(LIST_SIZE, spare_candidate_count=1, counter_count=8)
        self.state = fan_out.create_fan_out_state(scorer, graph, lists)
        neighbour_graph.set_neighbours(graph, *build_neighbour_arguments(links_by_user))
        fan_out.resize_fan_out_state(self.state, lists.grow(len(links_by_user)))
        fan_out.invalidate_lists(self.state, build_codes(links_by_user))
        self.recompute_lists()
        self.drain_changed_users()

    def apply_events(self, events):
        """Apply (user, item, value) tuples, and return the result of `deliver_changes`."""
        for user, item, value in events:
            if value == FORGET:
                self.ratings[user].clear()
            elif value == UNRATE:
                self.ratings[user].pop(item, None)
            else:
                self.ratings[user][item] = value
        batch = build_events([(*event, next(self.times)) for event in events])
        _, changes = rating_table.apply_events(self.table, *batch, rating_table.ORDER_BY_TIME_ONLY)
        counts = fan_out.deliver_changes(self.state, changes)
        self.recompute_lists()
        return counts

    def recompute_lists(self):
        fan_out.recompute_stale_lists(self.state, self.lookup_budget_ratio)

    def drain_changed_users(self):
        return set(fan_out.drain_changed_users(self.state).tolist())

    def get_lists(self):
        lists = fan_out.get_top_lists(self.state, build_codes(self.links_by_user))
        entries = list(zip(lists.items, lists.scores, strict=True))
        rows = [entries[start:end] for start, end in pairwise(lists.starts)]
        return dict(zip(self.links_by_user, rows, strict=True))

    def compute_expected_list(self, user):
        scores = compute_expected_scores(self.ratings, self.links_by_user[user], self.min_rating)
        excluded_items = {*self.ratings[user], *np.flatnonzero(self.is_unavailable)}
        return rank_expected_items(scores, self.vocabulary, excluded_items)[:LIST_SIZE]


@pytest.mark.parametrize("lookup_budget_ratio", [0.0, 0.25, 1000.0])
@pytest.mark.parametrize("min_rating", [MIN_RATING_VALUE, 2000])
@pytest.mark.parametrize("seed", range(2))
def test_lists_are_exact_and_changes_are_reported(seed, min_rating, lookup_budget_ratio):
    random = Random(seed)
    users = random.sample(range(USER_COUNT), USER_COUNT - 2)  # two are not materialized
    links_by_user = {user: generate_links(random, user, USER_COUNT) for user in users}
    fixture = FanOutFixture(links_by_user, min_rating, lookup_budget_ratio)
    fixture.is_unavailable[7] = True
    for _ in range(80):
        previous_lists = fixture.get_lists()
        values = random.choices(
            [-1000, 1001, 2000, 5000, UNRATE, FORGET],
            weights=[5, 10, 10, 10, 5, 1],
            k=random.randint(1, 10),
        )
        fixture.apply_events(
            [
                (random.randrange(USER_COUNT), random.randrange(ITEM_COUNT), value)
                for value in values
            ]
        )

        lists = fixture.get_lists()
        assert lists == {user: fixture.compute_expected_list(user) for user in users}
        changed_users = {user for user in users if lists[user] != previous_lists[user]}
        assert fixture.drain_changed_users() >= changed_users


@pytest.mark.parametrize(("lookup_budget_ratio", "stale_count"), [(0.0, 2), (1000.0, 0)])
def test_exhausted_lookup_budget_makes_list_stale(lookup_budget_ratio, stale_count):
    fixture = FanOutFixture({0: [(2, 1)], 1: [(2, 3)]}, lookup_budget_ratio=lookup_budget_ratio)
    assert fixture.apply_events([(2, 5, 1000)]) == (2, stale_count)
    assert fixture.get_lists() == {0: [(5, 1000)], 1: [(5, 3000)]}


def test_drain_changed_users_reports_each_change_once():
    fixture = FanOutFixture({0: [(3, 1)], 1: [(4, 1)], 2: []})
    # The list of user 2 stays empty, but an empty list is stored with the rated items.
    fixture.apply_events([(3, 5, 1000), (2, 6, 1000)])
    assert fixture.drain_changed_users() == {0, 2}
    assert fixture.drain_changed_users() == set()


def test_invalidate_lists_queues_each_list_once():
    fixture = FanOutFixture({0: [], 1: [], 2: []})
    assert fan_out.invalidate_lists(fixture.state, build_codes([2, 0, 2])) == 2
    assert fixture.drain_changed_users() == {0, 2}


def test_find_affected_users_covers_modified_and_restored_items():
    fixture = FanOutFixture({2: [(5, 1)], 1: [(4, 1)], 0: [(3, 1)]})
    fixture.is_unavailable[11] = True
    fixture.apply_events([(3, 10, 1000), (4, 11, 1000), (5, 12, 1000)])
    items = np.arange(len(fixture.is_unavailable))
    no_items = np.zeros_like(fixture.is_unavailable)
    assert fan_out.find_affected_users(fixture.state, items == 10, no_items).tolist() == [0]
    assert fan_out.find_affected_users(fixture.state, items == 11, no_items).tolist() == []
    assert fan_out.find_affected_users(fixture.state, items == 11, items == 11).tolist() == [1]
