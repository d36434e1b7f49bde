"""Encoding, splitting and routing of inbox messages."""

import numpy as np
import pytest

from sharding.distributed import messages
from sharding.distributed.messages import (
    CatalogueUpdate,
    HistoryUpdate,
    ReplaceNeighbours,
    RoutedEvents,
    RoutedItemChanges,
    SearchRequest,
    SearchResponse,
    SubscribeRequest,
    UnsupportedMessageVersionError,
    UsersErased,
    decode_message,
    encode_message,
    get_sequence_numbers,
)
from sharding.domain.catalogue import Item
from sharding.domain.constants import MAX_RECORD_BYTES
from sharding.domain.events import Events
from sharding.domain.partitioning import get_shard
from sharding.domain.provenance import Barrier
from sharding.domain.settings import Settings
from tests.support.engine_helpers import build_neighbour_list

USER_IDS = [f"user{number}" for number in range(40)]


def build_routed_events():
    """Return an undated event for each user. Its value and its record's offset are its index."""
    indexes = np.arange(len(USER_IDS))
    zeros = np.zeros_like(indexes)
    events = Events.from_columns(USER_IDS, ["item"] * len(USER_IDS), indexes, zeros)
    message = RoutedEvents.from_events(events, zeros, get_sequence_numbers(indexes, zeros))
    message.kinds = bytes([RoutedEvents.UNDATED] * len(USER_IDS))
    message.barriers = {(0, offset): Barrier(1, (offset,)) for offset in indexes.tolist()}
    message.routed_at = 7
    return message


def assert_rows_are_aligned(message):
    indexes = [USER_IDS.index(user_id) for user_id in message.users]
    assert message.rows["value"].tolist() == indexes
    assert list(message.barriers) == [(0, index) for index in indexes]
    assert len(message.kinds) == len(indexes)
    assert message.routed_at == 7


@pytest.mark.parametrize(
    "message",
    [
        build_routed_events(),
        RoutedItemChanges([Item("x", "Title")], [1], [2], [3], [Barrier(4, (5, 6))]),
        HistoryUpdate(["a"], [1], [3], [2], [b"delta"]),
        CatalogueUpdate([Item("x", available=False)], [4]),
        SubscribeRequest(1, ["a"]),
        UsersErased(["a"]),
        SearchRequest("nonce.1", 1, Settings(), ["a"]),
        SearchResponse("nonce.1", 2, ["a"], [build_neighbour_list({"b": 5})]),
        ReplaceNeighbours(Settings(revision=1), ["a"], [1], [build_neighbour_list({"b": 5})]),
    ],
    ids=lambda message: type(message).__name__,
)
def test_message_survives_round_trip(message):
    (record,) = encode_message(message)
    assert decode_message(record) == message


def test_large_message_is_split_in_row_order(monkeypatch):
    monkeypatch.setattr(messages, "MAX_RECORD_BYTES", 100)
    records = encode_message(SubscribeRequest(3, USER_IDS))
    parts = list(map(decode_message, records))
    assert max(map(len, records)) <= 100
    assert [user_id for part in parts for user_id in part.users] == USER_IDS
    assert {part.shard for part in parts} == {3}


def test_large_routed_events_are_split_with_their_barriers(monkeypatch):
    monkeypatch.setattr(messages, "MAX_RECORD_BYTES", 300)
    parts = list(map(decode_message, encode_message(build_routed_events())))
    assert len(parts) > 1
    assert [user_id for part in parts for user_id in part.users] == USER_IDS
    for part in parts:
        assert_rows_are_aligned(part)


def test_oversized_history_delta_is_reduced_to_its_version():
    update = HistoryUpdate(["a", "b"], [1, 2], [8, 9], [3, 4], [bytes(MAX_RECORD_BYTES), b"delta"])
    assert list(map(decode_message, encode_message(update))) == [
        HistoryUpdate(["a"], [1], [8], [0], [b""]),
        HistoryUpdate(["b"], [2], [9], [4], [b"delta"]),
    ]


def test_split_by_shard_keeps_event_order():
    parts = build_routed_events().split_by_shard(3)
    assert list(parts) == [0, 1, 2]
    for shard, part in parts.items():
        assert part.users == [user_id for user_id in USER_IDS if get_shard(user_id, 3) == shard]
        assert_rows_are_aligned(part)


def test_decode_message_rejects_unknown_version():
    (record,) = encode_message(UsersErased(["a"]))
    with pytest.raises(UnsupportedMessageVersionError, match=r"version 02.*upgrade this worker"):
        decode_message(b"\x02" + record[1:])
