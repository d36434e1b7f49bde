"""The rating table, compared with dicts that are updated one event at a time."""

from itertools import pairwise
from random import Random

import numpy as np
import pytest

from sharding.domain.arrays import iter_chunks
from sharding.domain.constants import END_OF_TIME, FORGET, UNDATED, UNRATE
from sharding.kernels import rating_table
from tests.support.kernel_inputs import build_codes, build_events, build_rating_table

USER_COUNT = 6
ITEM_COUNT = 12


class ReferenceTable:
    """Last write wins, by time and then by arrival."""

    def __init__(self):
        self.erasure_times = [UNDATED] * USER_COUNT
        self.entries = [{} for _ in range(USER_COUNT)]  # item -> (value, time)

    def apply_event(self, user, item, value, time):
        if value == FORGET:
            if time > self.erasure_times[user]:
                self.erasure_times[user] = time
                self.entries[user] = {}
        elif time >= self.erasure_times[user]:
            _, latest_time = self.entries[user].get(item, (UNRATE, UNDATED))
            if time >= latest_time:
                self.entries[user][item] = (value, time)

    def get_ratings(self):
        return [
            [(item, value, time) for item, (value, time) in sorted(row.items()) if value != UNRATE]
            for row in self.entries
        ]


def generate_events(random, event_count):
    """Return events whose times mostly increase, with ties and late arrivals."""
    values = [0, 1000, -2500, UNRATE, FORGET]
    return [
        (
            random.randrange(USER_COUNT),
            random.randrange(ITEM_COUNT),
            random.choices(values, weights=[8, 8, 8, 5, 1])[0],
            index // 20 + random.randint(-4, 4),
        )
        for index in range(event_count)
    ]


def read_ratings(table, users=range(USER_COUNT), before=END_OF_TIME):
    """Return each user's (item, value, time) tuples."""
    ratings = rating_table.get_current_ratings(table, build_codes(users), before)
    entries = list(zip(ratings.items, ratings.values, ratings.times, strict=True))
    return [entries[start:end] for start, end in pairwise(ratings.starts)]


def get_arrays(table):
    return rating_table.resize_rating_table(table, USER_COUNT, ITEM_COUNT)


@pytest.mark.parametrize("batch_size", [1, 7, 400])
@pytest.mark.parametrize("seed", range(3))
def test_apply_events_matches_reference_for_any_batch_size(seed, batch_size):
    table = build_rating_table(USER_COUNT, ITEM_COUNT)
    reference = ReferenceTable()
    replayed_values = np.full((USER_COUNT, ITEM_COUNT), UNRATE)
    for events in iter_chunks(generate_events(Random(seed), 400), batch_size):
        _, changes = rating_table.apply_events(
            table, *build_events(events), rating_table.ORDER_BY_TIME_ONLY
        )
        for event in events:
            reference.apply_event(*event)
        assert read_ratings(table) == reference.get_ratings()

        for user, item, old_value, new_value in changes:
            assert replayed_values[user, item] == old_value
            assert (old_value, new_value) != (UNRATE, UNRATE)
            replayed_values[user, item] = new_value
        expected_values = np.full_like(replayed_values, UNRATE)
        for user, ratings in enumerate(reference.get_ratings()):
            for item, value, _ in ratings:
                expected_values[user, item] = value
        assert replayed_values.tolist() == expected_values.tolist()
    assert get_arrays(table).users["erased_at"][:USER_COUNT].tolist() == reference.erasure_times


def test_item_counts_include_only_owned_users():
    table = build_rating_table(USER_COUNT, ITEM_COUNT)
    arrays = get_arrays(table)
    owned_count = 4
    arrays.users["local_shard_index"][:owned_count] = 0
    for events in iter_chunks(generate_events(Random(0), 300), 25):
        rating_table.apply_events(table, *build_events(events), rating_table.ORDER_BY_TIME_ONLY)

    ratings = read_ratings(table)
    owned_items = [item for row in ratings[:owned_count] for item, _, _ in row]
    expected_counts = np.bincount(owned_items, minlength=ITEM_COUNT)
    assert arrays.item_counts[:ITEM_COUNT, 0].tolist() == expected_counts.tolist()
    assert arrays.rating_totals.tolist() == [len(owned_items)]
    assert arrays.users["rating_count"][:USER_COUNT].tolist() == list(map(len, ratings))


def test_history_mask_omits_duplicates_and_erased_events():
    events_and_acceptance = [
        ((0, 1, 1000, 5), False),  # erased by the next event
        ((0, 0, FORGET, 10), True),
        ((0, 0, FORGET, 10), False),  # a duplicate
        ((0, 1, 2000, 9), False),  # dated before the `forget`
        ((0, 1, 3000, 20), True),
        ((0, 1, 3000, 20), False),  # a duplicate
        ((0, 1, 4000, 15), True),  # late: not current, but part of the history
    ]
    events, expected = zip(*events_and_acceptance, strict=True)
    table = build_rating_table(USER_COUNT, ITEM_COUNT)
    is_accepted, _ = rating_table.apply_events(
        table, *build_events(events), rating_table.ORDER_BY_TIME_ONLY
    )
    assert is_accepted.tolist() == list(expected)
    state = get_arrays(table).users[0]
    assert state["event_count"] == 3
    assert state["rewritten_at"] == 20


@pytest.mark.parametrize(
    ("stored_value", "value", "supersede_from", "expected_time", "expected_ratings"),
    [
        (1000, 2000, 100, 100, [(1, 2000, 100)]),
        (1000, 2000, 101, 50, [(1, 1000, 100)]),
        (1000, 2000, END_OF_TIME, 50, [(1, 1000, 100)]),
        (FORGET, 2000, 100, 100, [(1, 2000, 100)]),
        (FORGET, 2000, 101, 50, []),
        (FORGET, FORGET, 101, 101, []),
    ],
)
def test_supersede_from_raises_event_time(
    stored_value, value, supersede_from, expected_time, expected_ratings
):
    table = build_rating_table(USER_COUNT, ITEM_COUNT, [(0, 1, stored_value, 100)])
    batch = build_events([(0, 1, value, 50)])
    rating_table.apply_events(table, *batch, np.array([supersede_from], np.int64))
    assert batch.time.tolist() == [expected_time]
    assert read_ratings(table, [0]) == [expected_ratings]


def test_get_current_ratings_excludes_time_before():
    table = build_rating_table(USER_COUNT, ITEM_COUNT, [(0, 1, 1000, 9), (0, 2, 2000, 10)])
    assert read_ratings(table, [1, 0], before=10) == [[], [(1, 1000, 9)]]


def test_resize_keeps_ratings_and_initializes_new_users():
    table = build_rating_table(1, ITEM_COUNT, [(0, 1, 1000, 9)])
    arrays = rating_table.resize_rating_table(table, 100, 100)
    assert read_ratings(table, [0, 99]) == [[(1, 1000, 9)], []]
    assert arrays.users[99]["erased_at"] == UNDATED
    assert arrays.users[99]["local_shard_index"] == -1


def test_share_rows_exposes_ratings_under_new_indexes():
    table = build_rating_table(USER_COUNT, ITEM_COUNT, generate_events(Random(0), 100))
    view = build_rating_table(3, 0)
    rating_table.share_rows(view, np.array([2, 0], np.int64), table, build_codes([4, 5]))
    assert read_ratings(view, [2, 0, 1]) == [*read_ratings(table, [4, 5]), []]
    assert rating_table.resize_rating_table(view, 3, 0).users[2] == get_arrays(table).users[4]
