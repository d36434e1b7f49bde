"""The `recent` similarity and the trending fallback, against the reference."""

import sqlite3
from collections import Counter
from contextlib import closing
from random import Random

import pytest

from sharding.engine.state import Engine
from streamer import Recommender
from streamer.backends import sqlite
from streamer.errors import BadUsage
from streamer.stores.sqlite import fan_index
from streamer.stores.sqlite.store import SqliteStore
from tests.support import event_streams
from tests.support.reference import (
    Reference,
    assert_exact,
    export_neighbour_lists,
    export_rows,
    get_item_scores,
)

GROUPS = "2x3,3x1"
NEIGHBOUR_COUNT = 5


def get_neighbour_ids(recommender, user):
    groups = recommender.inspect(user).groups
    return [neighbour.user for group in groups for neighbour in group.neighbours]


def build_records(ratings_by_user, **fields):
    return [
        {"user": user, "item": item, "rating": rating, **fields}
        for user, ratings in ratings_by_user.items()
        for item, rating in ratings.items()
    ]


def generate_crowded_ratings(random):
    """Return ratings in which three items have over 500 raters, with many equal times."""
    return [
        {"user": f"u{user}", "item": item, "rating": random.randint(1, 5), "time": time}
        for user in range(800)
        for item in ("a", "b", "c", f"rare{random.randrange(40)}")
        if (time := random.randrange(1, 60)) > 5
    ]


def assert_dated_answer_matches(recommender, reference, user, at):
    neighbours = reference.find_neighbours(user, NEIGHBOUR_COUNT, "recent", at)
    expected = reference.rank_items(user, zip(neighbours, [3, 3, 1, 1, 1], strict=False), at)
    assert get_item_scores(recommender.top5(user, at)) == expected[:5]


def assert_trending_matches(answer, expected):
    assert [entry.item for entry in answer.items] == [item for item, _ in expected[:5]]
    expected_scores = pytest.approx([score for _, score in expected[:5]], abs=2e-9)
    assert [entry.score for entry in answer.items] == expected_scores
    assert answer.source == ("trending" if expected else "none")


@pytest.mark.parametrize("seed", range(12))
def test_neighbours_follow_each_batch_for_every_connection(seed, monkeypatch, tmp_path):
    random = Random(seed)
    window = random.choice([3, 20, 8000])
    monkeypatch.setattr(Engine, "trending_window", window)
    monkeypatch.setattr(sqlite, "MAX_JOURNAL_ENTRIES", random.choice([2, 5000]))
    monkeypatch.setattr(fan_index, "MAX_UNINDEXED_LISTS", random.choice([3, 10_000]))
    min_rating = random.choice([None, 3])
    initial_records = event_streams.generate_ratings(random, random.choice([0, 100]))
    reference = Reference(initial_records, min_rating)
    records = event_streams.generate_mixed_records(random, 250, start=100, forgets=0.02)
    path = tmp_path / "store.db"
    with (
        Recommender.load(
            initial_records or None, path, groups=GROUPS, min_rating=min_rating
        ) as loader,
        Recommender.open(path) as long_lived,
    ):
        for batch in event_streams.split_into_batches(random, records):
            previous_events = {user: set(events) for user, events in reference.events.items()}
            with Recommender.open(path) as short_lived:
                random.choice([loader, long_lived, short_lived]).produce(batch)
            reference.apply_records(batch)
            neighbour_lists = export_neighbour_lists(loader)
            for user, events in reference.events.items():
                if set(events) != previous_events.get(user):
                    neighbours = [neighbour for neighbour, _ in neighbour_lists.get(user, ())]
                    assert neighbours == reference.find_neighbours(user, NEIGHBOUR_COUNT, "recent")
            user = f"u{random.randrange(13)}"
            at = random.randrange(1, 350)
            with Recommender.open(path) as short_lived:
                reader = random.choice([loader, long_lived, short_lived])
                assert_dated_answer_matches(reader, reference, user, at)
                expected = reference.rank_trending_items(None, window=window)
                assert_trending_matches(reader.top5("unknown"), expected)
                expected = reference.rank_trending_items(user, at, window)
                assert_trending_matches(reader.top5(user, at, model="trending"), expected)
        assert_exact(loader, reference, [50, 200, 300])


def test_search_is_limited_to_latest_raters(store):
    random = Random(0)
    records = generate_crowded_ratings(random)
    reference = Reference(records)
    with Recommender.load(records, store, groups=GROUPS) as loader:
        for step in range(8):
            user = f"u{random.randrange(800)}"
            batch = [
                {"op": "unrate", "user": f"u{random.randrange(800)}", "item": "a", "time": 60},
                {"op": "forget", "user": f"u{step}", "time": 60},
                {"user": user, "item": "a", "rating": 4, "time": 61 + step},
            ]
            reference.apply_records(batch)
            recommender = loader if store == ":memory:" else Recommender.open(store)
            recommender.produce(batch)
            expected = reference.find_neighbours(user, NEIGHBOUR_COUNT, "recent")
            assert get_neighbour_ids(recommender, user) == expected
            recommender.close()
            recommender = loader if store == ":memory:" else Recommender.open(store)
            assert_dated_answer_matches(recommender, reference, user, at=random.randrange(50, 62))
            recommender.close()


def test_search_is_limited_to_50_items_of_a_basket():
    basket = {f"i{index:02}": 5 for index in range(60)}
    ratings = {"u": basket, "first": {"i49": 5, "x": 5}, "last": {"i50": 5, "y": 5}}
    with Recommender.load(build_records(ratings, time=1), ":memory:") as recommender:
        assert get_neighbour_ids(recommender, "u") == ["first"]


def test_dated_answers_ignore_later_events(store):
    random = Random(3)
    users = [f"u{index}" for index in range(12)]
    with Recommender.load(event_streams.generate_ratings(random, 150), store) as recommender:

        def read_past_state():
            answers = [recommender.top5(user, at=100, explain=True) for user in users]
            return answers, export_rows(recommender, "neighbours", at=100)

        expected = read_past_state()
        assert all(answer.items for answer in expected[0])
        recommender.produce(
            event_streams.generate_mixed_records(random, 300, start=400, forgets=0, item_changes=0)
        )
        assert read_past_state() == expected
        assert export_rows(recommender, "neighbours") != expected[1]


@pytest.mark.parametrize(
    ("lowest", "high", "highest"),
    [(1, 4, 5), (0.5, 4, 5), (-1, 1, 1), (0, 8, 10), (1, 7, 10), (1, 3, 3), (1, 900, 300_000)],
)
@pytest.mark.parametrize("fields", [{}, {"time": 1}], ids=["undated", "dated"])
def test_lowest_rating_is_not_matched_with_admirers(lowest, high, highest, fields):
    ratings = {
        "admirer": {"x": highest, "y": highest},
        "other-admirer": {"x": high, "y": high},
        "loaded-critic": {"x": lowest},
        "loaded-fan": {"x": highest},
    }
    with Recommender.load(build_records(ratings, **fields), ":memory:") as recommender:
        recommender.rate("critic", "x", lowest)
        recommender.rate("fan", "x", highest)
        for user in ("loaded-critic", "critic"):
            assert get_neighbour_ids(recommender, user) == []
            assert recommender.top5(user).source == "trending"
        for user in ("loaded-fan", "fan"):
            assert sorted(get_neighbour_ids(recommender, user)) == ["admirer", "other-admirer"]
            assert [entry.item for entry in recommender.top5(user).items] == ["y"]


@pytest.mark.parametrize("options", [{"weights": "view=1,purchase=10"}, {"aggregate": "sum"}])
def test_low_event_weight_or_total_is_not_a_dislike(options):
    with Recommender.load(None, ":memory:", **options) as recommender:
        recommender.rate("buyer", "x", 10)
        recommender.rate("buyer", "y", 10)
        recommender.rate("viewer", "x", 1)
        assert get_neighbour_ids(recommender, "viewer") == ["buyer"]


def test_undated_users_get_cosine_neighbours():
    ratings = event_streams.generate_ratings(Random(0), 600, users=40)
    clicks = [{"user": record["user"], "item": record["item"]} for record in ratings]
    with (
        Recommender.load(clicks, ":memory:", groups=GROUPS) as default,
        Recommender.load(clicks, ":memory:", groups=GROUPS, similarity="cosine") as fixed,
    ):
        assert export_rows(default, "neighbours") == export_rows(fixed, "neighbours")
        trending, popular = ([e.item for e in r.top5("unknown").items] for r in (default, fixed))
        assert trending == popular


def test_one_off_commands_read_only_the_raters_of_the_latest_items(tmp_path, monkeypatch):
    ratings = {f"u{user}": {f"a{user // 10}": 5, f"b{user // 10}": 4} for user in range(1000)}
    path = tmp_path / "store.db"
    Recommender.load(build_records(ratings, time=1), path).close()
    read_keys = Counter()
    read_histories = SqliteStore.read_histories

    def count_reads(store, keys):
        read_keys.update(keys)
        return read_histories(store, keys)

    monkeypatch.setattr(SqliteStore, "read_histories", count_reads)
    with Recommender.open(path) as recommender:
        recommender.rate("new", "a7", 5, 2)
    for at in (None, 3):
        with Recommender.open(path) as recommender:
            assert [entry.item for entry in recommender.top5("new", at).items] == ["b7"]
    assert len(read_keys) == 11


def test_forget_removes_user_from_file_and_searches(tmp_path):
    ratings = {"secret-user": {"x": 5, "y": 5}, "other": {"x": 5, "z": 5}}
    path = tmp_path / "store.db"
    with Recommender.load(build_records(ratings, time=1), path) as recommender:
        recommender.rate("secret-user", "w", 5)
        recommender.wait()
        recommender.forget("secret-user")
        recommender.rate("new", "x", 5)
        assert get_neighbour_ids(recommender, "new") == ["other"]
        assert {entry.item for entry in recommender.top5("unknown").items} == {"x", "z"}
    assert b"secret-user" not in path.read_bytes()


def test_refresh_switches_a_file_in_both_directions(tmp_path):
    records = event_streams.generate_ratings(Random(1), 200)
    reference = Reference(records)
    path = tmp_path / "store.db"

    def read_format():
        with closing(sqlite3.connect(path)) as database:
            return database.execute("PRAGMA user_version").fetchone()[0]

    with Recommender.load(records, path, renew="never") as recommender:
        fixed_rows = export_rows(recommender, "neighbours")
        assert read_format() == 1
        recommender.refresh(similarity="recent")
        assert recommender.status().settings["groups"] == "5x8,15x3,80x1"
        assert read_format() == 2
    with Recommender.open(path) as recommender:
        recommender.rate("new", "3", 5, 500)
        reference.apply_records([{"user": "new", "item": "3", "rating": 5, "time": 500}])
        assert get_neighbour_ids(recommender, "new") == reference.find_neighbours(
            "new", 100, "recent"
        )
        assert_exact(recommender, reference, [100])
        recommender.forget("new")
        recommender.refresh(similarity="cosine")
        assert export_rows(recommender, "neighbours") == fixed_rows
        assert recommender.top5("unknown").source == "popular"
        assert read_format() == 1


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ("recent", "5x8,15x3,80x1", "always")),
        ({"groups": "3x1"}, ("recent", "3x1", "always")),
        ({"similarity": "jaccard"}, ("jaccard", "20x3,80x1", "newcomers")),
        ({"renew": "newcomers"}, ("cosine", "20x3,80x1", "newcomers")),
        (
            {"neighbours_file": {"user": ["a"], "neighbour": ["b"]}},
            ("cosine", "20x3,80x1", "never"),
        ),
    ],
)
def test_load_options_select_mode_and_default_groups(options, expected):
    settings = Recommender.load(None, ":memory:", **options).status().settings
    assert (settings["similarity"], settings["groups"], settings["renew"]) == expected


@pytest.mark.parametrize("options", [{"renew": "never"}, {"neighbours_file": "lists.csv"}])
def test_recent_rejects_options_of_fixed_lists(options):
    with pytest.raises(BadUsage, match=r"fixed.*Pass only one"):
        Recommender.load(None, ":memory:", similarity="recent", **options)
