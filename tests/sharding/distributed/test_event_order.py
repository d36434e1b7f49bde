"""The ordering of events across input partitions, for every order of arrival."""

from itertools import permutations

import numpy as np
import pytest

from sharding.distributed import event_order
from sharding.distributed.event_order import EventOrder
from sharding.distributed.messages import RoutedEvents, get_sequence_numbers
from sharding.domain.constants import FORGET, UNDATED
from sharding.domain.events import Events
from sharding.domain.partitioning import KEY_LENGTH
from sharding.domain.provenance import Barrier

NOW = 1_000_000


def build_message(partition, offset, value, time, end_offsets=None, item="X"):
    events = Events.from_columns(["A"], ["" if value == FORGET else item], [value], [time])
    sequence_numbers = get_sequence_numbers(np.array([offset]), np.array([0]))
    message = RoutedEvents.from_events(events, np.array([partition]), sequence_numbers)
    message.routed_at = NOW
    if end_offsets:
        message.kinds = bytes([RoutedEvents.UNDATED])
        message.barriers = {(partition, offset): Barrier(time, end_offsets)}
    elif time > NOW:
        message.kinds = bytes([RoutedEvents.FUTURE_DATED])
    return message


def get_final_value(messages):
    """Return the value of the latest event. `EventOrder` is reloaded before each message."""
    stored = {}
    events = []
    for message in messages:
        order = EventOrder(stored, {})
        resolved = order.resolve_events(message, np.array([True]), {}).events
        stored = {key: data for key, data in (stored | order.drain_changes()).items() if data}
        for value, time in zip(resolved.value.tolist(), resolved.time.tolist(), strict=True):
            if value == FORGET:
                events.clear()
            events.append((time, value))
    _, final_value = sorted(events, key=lambda event: event[0])[-1]
    return final_value


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([build_message(1, 0, 5, NOW + 60), build_message(0, 0, 1, NOW, (0, 1))], 1),
        ([build_message(0, 0, 1, NOW, (0, 0)), build_message(1, 0, 5, NOW + 60)], 5),
        ([build_message(0, 0, 1, NOW - 9, (0, 0)), build_message(1, 0, 5, NOW - 5)], 5),
        ([build_message(1, 0, 5, NOW + 60), build_message(0, 0, FORGET, NOW, (0, 1))], FORGET),
        ([build_message(0, 0, FORGET, NOW, (0, 0)), build_message(1, 0, 5, NOW + 60)], 5),
        ([build_message(1, 0, FORGET, NOW + 60), build_message(0, 0, 1, NOW, (0, 1))], 1),
    ],
)
def test_order_of_acknowledgement_decides_in_any_order_of_arrival(messages, expected):
    assert [get_final_value(order) for order in permutations(messages)] == [expected] * 2


def test_timed_out_write_appended_late_does_not_replace_later_call():
    later_call = build_message(0, 0, 5, NOW - 5, (0,))
    timed_out_call = build_message(0, 1, 1, NOW - 9, (0,))
    assert get_final_value([later_call, timed_out_call]) == 5


def test_window_evicts_oldest_entries_but_no_erasure(monkeypatch):
    monkeypatch.setattr(event_order, "WINDOW_CAPACITY", 3 * 9)
    order = EventOrder({}, {})
    order.resolve_events(build_message(0, 0, FORGET, NOW, (0,)), np.array([True]), {})
    for offset, item in enumerate("VWXYZ", 1):
        order.resolve_events(
            build_message(0, offset, 1, NOW, (offset,), item), np.array([True]), {}
        )
    stored_items = [key[KEY_LENGTH:] for key, data in order.drain_changes().items() if data]
    assert stored_items == ["", "X", "Y", "Z"]


@pytest.mark.parametrize(
    ("last_offset", "replay_end_offsets", "expected"),
    [(4, {}, UNDATED), (5, {}, NOW), (4, {0: 1}, NOW)],
)
def test_write_supersedes_any_time_unless_overtaken_or_replayed(
    last_offset, replay_end_offsets, expected
):
    message = build_message(0, 0, 1, NOW - 9, (0, 5))
    order = EventOrder({}, replay_end_offsets)
    resolved = order.resolve_events(message, np.array([True]), {1: last_offset << 20})
    assert resolved.supersede_from.tolist() == [expected]
