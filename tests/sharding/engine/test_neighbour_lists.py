"""Building, merging and inverting neighbour lists."""

import numpy as np

from sharding.engine.neighbour_lists import (
    NO_SIMILARITY,
    build_neighbour_lists,
    concatenate_coefficients,
    convert_to_billionths,
    decode_neighbour_list,
    encode_neighbour_list,
    iter_fans_by_user,
)
from sharding.kernels.id_table import IdVocabulary
from sharding.kernels.sparse import Rows
from tests.support.engine_helpers import build_neighbour_list


def test_neighbour_list_survives_round_trip():
    neighbour_list = build_neighbour_list({"é": 9, "b": -3})
    decoded = decode_neighbour_list(encode_neighbour_list(neighbour_list))
    assert decoded == neighbour_list
    assert decoded.get_pairs() == [("é", 9), ("b", -3)]


def test_missing_list_decodes_as_empty():
    assert decode_neighbour_list(b"").get_pairs() == []


def test_remove_users_promotes_later_neighbours():
    neighbour_list = build_neighbour_list({"a": 9, "b": 8, "c": 7}, groups="1x3,2x1")
    remaining = neighbour_list.remove_users({"a"})
    assert remaining.get_pairs() == [("b", 8), ("c", 7)]
    assert concatenate_coefficients([neighbour_list, remaining]).tolist() == [3, 1, 1, 3, 1]


def test_merge_lists_deduplicates_truncates_and_breaks_ties_by_id():
    local_list = build_neighbour_list({"a": 9, "10": 5}, groups="3x1")
    remote_lists = [build_neighbour_list({"a": 9, "b": 1}), build_neighbour_list({"9": 5})]
    assert local_list.merge_lists(remote_lists).get_pairs() == [("a", 9), ("9", 5), ("10", 5)]


def test_build_neighbour_lists_splits_by_size():
    users = IdVocabulary()
    lists = build_neighbour_lists(
        users,
        "2x1",
        counts_at_search=np.array([4, 5, 6], np.int32),
        neighbours=Rows(
            starts=np.array([0, 2, 2, 3]),
            columns=users.intern_ids(["a", "bb", "a"]),
            values=convert_to_billionths(np.array([0.5, 0.25, np.nan])),
            width=2,
        ),
    )
    assert [neighbour_list.count_at_search for neighbour_list in lists] == [4, 5, 6]
    assert [neighbour_list.get_pairs() for neighbour_list in lists] == [
        [("a", 500_000_000), ("bb", 250_000_000)],
        [],
        [("a", NO_SIMILARITY)],
    ]


def test_iter_fans_by_user_inverts_lists():
    numbered_lists = [
        (7, encode_neighbour_list(build_neighbour_list({"a": 2, "b": 1}))),
        (8, b""),
        (9, encode_neighbour_list(build_neighbour_list({"b": 1}))),
    ]
    fans = {user_id: numbers.tolist() for user_id, numbers in iter_fans_by_user(numbered_lists)}
    assert fans == {"a": [7], "b": [7, 9]}
