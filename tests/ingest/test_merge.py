"""Merging users in an embedded deployment."""

import re
from itertools import permutations

import pytest

from streamer import Recommender
from tests.support.http_server import ServerProcess
from tests.support.reference import Reference, assert_exact, export_ratings

RATINGS = [
    {"user": user, "item": item, "rating": 4, "time": 10**9 + index}
    for index, (user, items) in enumerate(
        {"visitor-1": "ab", "member-1": "bc", "fan": "abx", "other": "acy"}.items()
    )
    for item in items
]


def get_user_items(recommender):
    items = {}
    for user, item in export_ratings(recommender):
        items[user] = items.get(user, "") + item
    return {user: items[user] for user in items.keys() - {"fan", "other"}}


@pytest.mark.parametrize("similarity", ["recent", "cosine"])
@pytest.mark.parametrize("aggregate", ["latest", "sum", "max"])
def test_merge_moves_the_history_and_later_events(aggregate, similarity, tmp_path):
    store = tmp_path / "store.db"
    late_event = {"user": "visitor-1", "item": "d", "rating": 2, "time": 10**9 - 5}
    with (
        Recommender.load(RATINGS, store, aggregate=aggregate, similarity=similarity) as first,
        Recommender.open(store) as second,
    ):
        second.merge_users("visitor-1", "member-1")
        first.produce([late_event, RATINGS[0]])
        records = [
            record | {"user": "member-1"} if record["user"] == "visitor-1" else record
            for record in [*RATINGS, late_event]
        ]
        assert_exact(second, Reference(records, aggregate=aggregate), dates=[10**9 + 3])
        assert not second.top5("visitor-1").known
        assert second.status().users == 3


@pytest.mark.parametrize("forgotten_user", ["visitor-1", "member-1", "account-1"])
def test_forget_erases_every_merged_user_from_the_file(forgotten_user, tmp_path):
    with Recommender.load(RATINGS, tmp_path / "store.db") as recommender:
        recommender.merge_users("visitor-1", "member-1")
        recommender.merge_users("member-1", "account-1")
        recommender.forget(forgotten_user)
        recommender.produce(RATINGS)
        assert get_user_items(recommender) == {}
    assert not re.search(b"visitor-1|member-1|account-1", (tmp_path / "store.db").read_bytes())
    with Recommender.load(RATINGS, tmp_path / "store.db", replace=True) as recommender:
        recommender.rate("visitor-1", "z", 1)
        assert get_user_items(recommender) == {"visitor-1": "z"}


@pytest.mark.parametrize("users", list(permutations(["visitor-1", "member-1", "account-1"])))
def test_repeats_cycles_and_second_targets_have_no_effect(users):
    first, second, third = users
    with Recommender.load(RATINGS, ":memory:", aggregate="sum") as recommender:
        for source, target in [(first, second), (second, third), (third, first)] * 2:
            recommender.merge_users(source, target)
        recommender.merge_users(first, "fan")
        recommender.merge_users(third, third)
        recommender.rate(first, "d", 1)
        assert get_user_items(recommender) == {third: "abcd"}
        assert export_ratings(recommender)[third, "b"] == 8


def test_merge_in_a_loaded_file_survives_a_snapshot(tmp_path):
    (tmp_path / "events.csv").write_text(
        "op,user,item,rating,into\n,v,a,1,\nmerge,v,,,m\n,m,a,1,\n,v,b,1,\nmerge,w,,,m\n,w,a,1,\n"
    )
    with Recommender.load(tmp_path / "events.csv", ":memory:", aggregate="sum") as recommender:
        recommender.export("snapshot", tmp_path / "backup.db")
    with Recommender.load(None, ":memory:", snapshot=tmp_path / "backup.db") as recommender:
        recommender.rate("v", "c", 5)
        assert export_ratings(recommender) == {("m", "a"): 3, ("m", "b"): 1, ("m", "c"): 5}


def test_replace_does_not_take_a_merge_for_an_erasure(tmp_path):
    undated_ratings = {"user": ["v"], "item": ["a"]}
    with Recommender.load(undated_ratings, tmp_path / "store.db") as recommender:
        recommender.merge_users("v", "m")
    with Recommender.load(undated_ratings, tmp_path / "store.db", replace=True) as recommender:
        assert export_ratings(recommender) == {("v", "a"): 1}


def test_merge_is_a_command_an_op_and_a_route(run_cli, tmp_path):
    ratings = {"user": ["a", "b", "c"], "item": ["x", "y", "z"]}
    Recommender.load(ratings, tmp_path / "streamer.db").close()
    run_cli("merge", "a", "m")
    with ServerProcess(tmp_path, "serve", "--store", tmp_path / "streamer.db") as server:
        server.post_records({"op": "merge", "user": "b", "into": "m"})
        assert server.request_json("POST", "/users/c/merge?into=m") == {"accepted": 1}
        assert "into is required" in server.request_json("POST", "/users/c/merge", 400)["error"]
    with Recommender.open(tmp_path / "streamer.db") as recommender:
        assert get_user_items(recommender) == {"m": "xyz"}
