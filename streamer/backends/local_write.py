"""The write path of the embedded backends."""

from collections.abc import Sequence

import numpy as np

from sharding.domain.catalogue import Item
from sharding.domain.constants import END_OF_TIME, UNDATED
from sharding.domain.events import Events
from sharding.engine.event_processor import EventProcessor
from sharding.engine.local_merges import process_with_merges
from streamer.clock import get_time_ms


def apply_write(processor: EventProcessor, events: Events | None, items: Sequence[Item]) -> None:
    """Apply a write to the engine and recompute the affected lists, without storing anything.

    Args:
        processor: The processor of the deployment's only shard.
        events: The events, or None. An undated event gets the current time, and supersedes
            stored events that are dated later.
        items: Catalogue changes, which are applied before the events.
    """
    if items:
        processor.apply_item_changes(items)
    if events is not None:
        call_time = get_time_ms()
        supersede_from = np.where(events.time == UNDATED, call_time, END_OF_TIME)
        process_with_merges(processor, events.fill_missing_times(call_time), supersede_from)
    processor.engine.recompute_stale_lists()
