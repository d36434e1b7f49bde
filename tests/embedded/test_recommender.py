"""Small inputs with known results, including regressions for bugs seen in other recommenders."""

import json
from datetime import UTC, datetime

import numpy as np
import pytest

from streamer import BadInput, BadUsage, Recommender
from tests.support.reference import export_neighbour_lists, export_rows, get_item_scores

A_FOLLOWS_B = {"user": ["A"], "neighbour": ["B"]}


@pytest.fixture
def recommender(store):
    """An empty deployment in which B is the only neighbour of A, with coefficient 1."""
    with Recommender.load(None, store, neighbours_file=A_FOLLOWS_B, groups="1x1") as recommender:
        yield recommender


def test_group_coefficients_outweigh_plain_means(store):
    users = ["U1", "U2", "U3", "U4", "U5"]
    ratings = {
        "user": users * 2,
        "item": ["F1"] * 5 + ["F2"] * 5,
        "rating": [2, 2, 3, 5, 4, 4, 4, 2, 2, 2],
    }
    neighbour_table = {"user": ["me"] * 5, "neighbour": users}
    with Recommender.load(
        ratings, store, neighbours_file=neighbour_table, groups="2x3,3x1"
    ) as recommender:
        answer = recommender.top5("me", explain=True)
        assert get_item_scores(answer) == [("F2", 30), ("F1", 24)]
        terms = [
            (reason.neighbour, reason.rating, reason.coefficient, reason.points)
            for reason in answer.items[0].because
        ]
        assert terms[1:3] == [("U2", 4, 3, 12), ("U3", 2, 1, 2)]

        inspection = recommender.inspect("U1")
        assert [(fan.user, fan.coefficient) for fan in inspection.fans] == [("me", 3)]
        candidates = [(candidate.rating, candidate.items) for candidate in inspection.candidates]
        assert candidates == [(4, ["F2"]), (2, ["F1"])]
        groups = recommender.inspect("me").groups
        assert [(group.coefficient, len(group.neighbours)) for group in groups] == [(3, 2), (1, 3)]

        recommender.forget("U1")  # U3 moves up into the first group
        assert export_neighbour_lists(recommender) == {
            "me": [("U2", 3), ("U3", 3), ("U4", 1), ("U5", 1)]
        }
        assert get_item_scores(recommender.top5("me")) == [("F1", 24), ("F2", 22)]


def test_ids_are_text(recommender):
    recommender.rate("B", "0108775015", 5)
    recommender.rate("B", 108775015, 3)
    recommender.rate("B", 10**30, 1)
    assert get_item_scores(recommender.top5("A")) == [
        ("0108775015", 5),
        ("108775015", 3),
        (str(10**30), 1),
    ]


def test_integer_id_equals_its_decimal_string(recommender):
    recommender.rate("7", "X", 1)
    recommender.produce([{"user": 7, "item": "Y", "rating": 1}])
    assert recommender.inspect(7).ratings == 2
    assert not recommender.top5("unknown").known


def test_ties_break_by_id_length_then_code_point(recommender):
    prefix = "a-long-shared-prefix-"
    items = [
        "9",
        "z",
        "é",
        "😀",
        "10",
        "éa",
        prefix + "1",
        prefix + "2",
        prefix + "é",
        prefix + "10",
    ]
    recommender.produce({"user": ["B"] * 10, "item": items[::-1], "rating": [2] * 10})
    assert [entry.item for entry in recommender.top5("A").items] == items[:5]
    assert [entry.item for entry in recommender.top5("A", n=20).items] == items


@pytest.mark.parametrize("order", [1, -1])
def test_latest_rating_is_current_in_any_arrival_order(recommender, order):
    for rating, timestamp in [(5, 100), (2, 200)][::order]:
        recommender.rate("B", "X", rating, timestamp)
    assert get_item_scores(recommender.top5("A")) == [("X", 2)]
    scores_by_date = [get_item_scores(recommender.top5("A", at)) for at in (100, 150, 200, 201)]
    assert scores_by_date == [[], [("X", 5)], [("X", 5)], [("X", 2)]]


def test_timestamp_formats_of_one_instant_are_deduplicated(recommender):
    instant = datetime(2023, 11, 14, 22, 13, 20, tzinfo=UTC)
    for timestamp in (1700000000, 1700000000000, "2023-11-14T22:13:20Z", instant):
        recommender.rate("B", "X", 3, timestamp)
    assert [row["time"] for row in export_rows(recommender, "ratings")] == ["2023-11-14T22:13:20Z"]
    recommender.rate("B", "X", 1, 1700000001)
    assert get_item_scores(recommender.top5("A")) == [("X", 1)]


def test_times_before_1970_and_undated_rows_are_kept(store):
    rows = [{"user": "B", "item": "ever", "rating": 1}]
    with Recommender.load(rows, store, neighbours_file=A_FOLLOWS_B) as recommender:
        recommender.rate("B", "X", 2, "1901-01-01")
        recommender.rate("B", "X", -3, "1960-01-01")
        assert get_item_scores(recommender.top5("A", "0001-01-02")) == [("ever", 3)]
        assert get_item_scores(recommender.top5("A", "1950-01-01")) == [("X", 6), ("ever", 3)]


def test_rated_item_is_replaced_by_the_next_candidate(recommender):
    for item, rating in zip("PQRSTU", (5, 5, 4, 4, 3, 2), strict=True):
        recommender.rate("B", item, rating)
    recommender.unrate("B", "P")
    assert [entry.item for entry in recommender.top5("A").items] == list("QRSTU")
    recommender.rate("A", "Q", 0)
    assert [entry.item for entry in recommender.top5("A").items] == list("RSTU")


def test_filters_apply_before_truncation(recommender):
    recommender.produce(
        {"user": ["B"] * 8, "item": list("abcdefgh"), "rating": list(range(8, 0, -1))}
    )
    assert [entry.item for entry in recommender.top5("A", exclude=["a", "c"]).items] == list(
        "bdefg"
    )
    recommender.items([{"item": item, "categories": ["late"]} for item in "gh"])
    assert [entry.item for entry in recommender.top5("A", category="late").items] == list("gh")
    assert [entry.item for entry in recommender.top5("A", n=2, offset=7).items] == ["h"]


def test_item_availability_applies_to_every_list(recommender):
    recommender.produce({"user": ["B", "B", "C"], "item": ["X", "Y", "X"], "rating": [5, 4, 1]})
    for available, expected in [(False, ["Y"]), (True, ["X", "Y"])]:
        recommender.items([{"item": "X", "available": available}])
        for user, at in [("A", None), ("A", "2999-01-01"), ("unknown", None)]:
            assert [entry.item for entry in recommender.top5(user, at).items] == expected


def test_fallback_is_labelled_undated_and_excludes_rated_items(recommender):
    recommender.produce({"user": ["C", "D", "D"], "item": ["X", "X", "Y"], "rating": [1, 1, 5]})
    answers = [
        recommender.top5("unknown"),
        recommender.top5("C"),
        recommender.top5("D"),
        recommender.top5("C", "2999-01-01"),
    ]
    assert [(answer.known, answer.source, get_item_scores(answer)) for answer in answers] == [
        (False, "popular", [("X", 2), ("Y", 1)]),
        (True, "popular", [("Y", 1)]),
        (True, "none", []),
        (True, "none", []),
    ]
    assert export_rows(recommender, "top5") == []


def test_forget_drops_earlier_ratings_and_accepts_later_ones(recommender):
    for _ in range(3):  # faster than the clock ticks
        recommender.rate("B", "X", 5)
        recommender.forget("B")
        assert not recommender.top5("B").known
    recommender.rate("B", "late", 5, "2020-01-01")
    recommender.rate("B", "new", 5)
    assert [row["item"] for row in export_rows(recommender, "ratings")] == ["new"]
    assert export_neighbour_lists(recommender) == {}


def test_maximum_score_is_exact(store):
    users = [f"n{index}" for index in range(1000)]
    ratings = {"user": users, "item": ["X"] * 1000, "rating": [999_999.999] * 1000}
    neighbour_table = {"user": ["me"] * 1000, "neighbour": users}
    with Recommender.load(
        ratings, store, neighbours_file=neighbour_table, groups="999x1000,1x1"
    ) as recommender:
        assert export_rows(recommender, "top5")[0]["score"] == "999000999000.999"
        assert json.dumps(recommender.top5("me").items[0].score) == "999000999000.999"


def test_exported_neighbours_file_preserves_coefficients(tmp_path):
    ratings = {"user": list("AABBCC"), "item": list("XYXYXZ"), "rating": [5, 4, 5, 4, 1, 2]}
    with Recommender.load(ratings, ":memory:", groups="1x7,1x2") as source:
        path = tmp_path / "lists.csv"
        source.export("neighbours", path)
        with Recommender.load(ratings, ":memory:", neighbours_file=path) as restored:
            assert export_rows(restored, "neighbours") == export_rows(source, "neighbours")
            assert get_item_scores(restored.top5("A")) == [("Z", 4)]


@pytest.mark.parametrize(
    ("event", "message"),
    [
        (("", "X", 1), "1 to 256 bytes"),
        (("B", "X\n", 1), "control character"),
        (("B", "X", float("nan")), "not a number"),
        (("B", "X", 1_000_001), "within ±1,000,000"),
        (("B", "X", 0.0001), "round to 0"),
        (("B", "X", 1, "2999-01-01"), "more than a day ahead"),
    ],
)
def test_invalid_event_rejects_its_batch(recommender, event, message):
    with pytest.raises(BadInput, match=message):
        recommender.rate(*event)
    valid_event = ("B", "Y", 1, "2020-01-01")
    column_values = zip(
        valid_event, event, strict=False
    )  # an event without a time drops that column
    columns = zip(("user", "item", "rating", "time"), column_values, strict=False)
    with pytest.raises(BadInput, match="row 2"):
        recommender.rate_many(dict(columns))
    assert recommender.status().ratings == 0


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ({"at": "2001"}, "ambiguous"),
        ({"at": "20010101"}, "ambiguous"),
        ({"at": 2001}, "ambiguous"),
        ({"timeout": 0}, "timeout"),
        ({"offset": -1}, "offset"),
        ({"n": 1001}, "1 to 1,000"),
        ({"category": "Westren"}, "Westren"),
    ],
)
def test_invalid_query_error_names_the_cause(recommender, query, message):
    with pytest.raises(BadUsage, match=message):
        recommender.top5("A", **query)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": "twenty"}, "groups must be .* got 'twenty'"),
        ({"groups": "0x3"}, "each size .* got 0"),
        ({"groups": "5x1001"}, "each coefficient .* got 1001"),
        ({"groups": "999x1,2x1"}, "over 1,000 neighbours"),
        ({"similarity": "nice"}, "cosine, jaccard, pearson"),
        ({"kafka": "127.0.0.1:1"}, "need a cluster"),
        ({"shards": 4}, "need a cluster"),
        ({"name": "a{b}"}, "the name"),
    ],
)
def test_invalid_setting_error_names_the_cause(options, message):
    with pytest.raises(BadUsage, match=message):
        Recommender.load(None, ":memory:", **options)


def test_numpy_scalars_and_arrays_are_accepted(recommender):
    users = np.array(["A", "B"])
    items = np.array(["1", "2", "3"])
    recommender.rate(users[1], items[0], np.float32(5))
    recommender.rate_many(
        {"user": [users[1]] * 2, "item": list(items[1:]), "rating": np.array([4, 3])}
    )
    recommender.items(
        [{"item": items[2], "title": np.str_("Three"), "categories": [np.str_("odd")]}]
    )
    assert get_item_scores(
        recommender.top5(users[0], exclude=np.int64(1), timeout=np.int64(1))
    ) == [
        ("2", 4),
        ("3", 3),
    ]
    assert (
        recommender.top5("A", exclude=None, category=np.array(["odd", "odd"])).items[0].title
        == "Three"
    )
    assert recommender.inspect(users[1]).ratings == 3


@pytest.mark.parametrize("name", ["ratng", "stars_given"])
def test_misnamed_rating_column_does_not_default_to_1(recommender, name):
    table = {"user": ["B"], "item": ["X"], name: [3]}
    with pytest.raises(BadInput, match=name):
        recommender.rate_many(table)
    recommender.rate_many(table, columns="rating=none")
    assert get_item_scores(recommender.top5("A")) == [("X", 1)]
