"""The ordering of item changes across input partitions, for both orders of arrival."""

import pytest

from sharding.distributed.item_order import ItemOrder
from sharding.distributed.messages import RoutedItemChanges
from sharding.domain.catalogue import Item
from sharding.domain.provenance import OFFSET_SHIFT, Barrier, Provenance


def build_provenance(*, partition, offset, time, end_offsets=None):
    barrier = Barrier(time, end_offsets) if end_offsets else None
    return Provenance(partition, offset << OFFSET_SHIFT, time, barrier)


def resolve_change(stored, change, provenance, *, is_new=True):
    """Resolve one change with a freshly loaded order, and update `stored`."""
    order = ItemOrder(lambda item_ids: [stored.get(item_id, b"") for item_id in item_ids])
    message = RoutedItemChanges(
        items=[change],
        partitions=[provenance.partition],
        sequence_numbers=[provenance.sequence_number],
        times=[provenance.time],
        barriers=[provenance.barrier],
    )
    changes = order.resolve_changes(message, [is_new])
    stored.update(order.drain_changes())
    return changes


@pytest.mark.parametrize(
    ("earlier", "later"),
    [
        pytest.param(
            build_provenance(partition=0, offset=0, time=9),
            build_provenance(partition=0, offset=1, time=1),
            id="offset within a partition",
        ),
        pytest.param(
            build_provenance(partition=0, offset=0, time=9),
            build_provenance(partition=1, offset=0, time=1, end_offsets=(1, 0)),
            id="below the barrier",
        ),
        pytest.param(
            build_provenance(partition=1, offset=0, time=9, end_offsets=(0, 0)),
            build_provenance(partition=0, offset=0, time=1),
            id="above the barrier",
        ),
        pytest.param(
            build_provenance(partition=1, offset=0, time=1),
            build_provenance(partition=0, offset=0, time=9),
            id="timestamp without barriers",
        ),
    ],
)
def test_later_change_wins_each_field(earlier, later):
    earlier_change = Item("x", title="Old", available=False)
    later_change = Item("x", title="New")

    stored = {}
    resolve_change(stored, earlier_change, earlier)
    assert resolve_change(stored, later_change, later) == [later_change]

    stored = {}
    resolve_change(stored, later_change, later)
    assert resolve_change(stored, earlier_change, earlier) == [Item("x", available=False)]


def test_duplicate_change_is_dropped():
    provenance = build_provenance(partition=0, offset=0, time=1)
    assert resolve_change({}, Item("x", title="Title"), provenance, is_new=False) == []
