"""The partial order of events by input position and barrier."""

import pytest

from sharding.domain.provenance import OFFSET_SHIFT, Barrier, Provenance


def build_provenance(partition, offset, index=0, time=0, barrier=None):
    return Provenance(partition, offset << OFFSET_SHIFT | index, time, barrier)


@pytest.mark.parametrize(
    ("partition", "offset", "expected"),
    [(0, 4, True), (0, 5, False), (1, 0, False), (2, 0, False)],
)
def test_is_below_compares_offset_with_end_offset(partition, offset, expected):
    provenance = build_provenance(partition, offset, index=7)
    assert provenance.is_below(Barrier(called_at=0, end_offsets=(5, 0))) == expected
    assert not provenance.is_below(None)


@pytest.mark.parametrize(("offset", "index"), [(3, 2), (4, 0)])
def test_sequence_number_orders_events_in_one_partition(offset, index):
    earlier = build_provenance(0, 3, index=1, time=200)
    later = build_provenance(0, offset, index, time=100)
    assert earlier.precedes(later)
    assert not later.precedes(earlier)
    assert not earlier.precedes(earlier)


def test_partitions_are_ordered_only_by_barrier():
    earlier = build_provenance(0, 3)
    assert not earlier.precedes(build_provenance(1, 9))
    assert not earlier.precedes(build_provenance(1, 9, barrier=Barrier(0, (3, 9))))
    assert earlier.precedes(build_provenance(1, 9, barrier=Barrier(0, (4, 9))))


@pytest.mark.parametrize(("called_at", "expected"), [(99, False), (100, True), (101, True)])
def test_delayed_send_does_not_follow_later_call(called_at, expected):
    first_appended = build_provenance(0, 3, barrier=Barrier(called_at=100, end_offsets=(3,)))
    second_appended = build_provenance(0, 4, barrier=Barrier(called_at, end_offsets=(3,)))
    assert first_appended.precedes(second_appended) == expected
