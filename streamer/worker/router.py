"""Converts records of the input topics to messages for the shards' inboxes."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import msgspec
import numpy as np

from sharding.distributed.messages import (
    Message,
    RoutedEvents,
    RoutedItemChanges,
    encode_message,
    get_sequence_numbers,
)
from sharding.domain.arrays import BoolArray, Int64Array
from sharding.domain.catalogue import CATALOGUE_SHARD
from sharding.domain.constants import FORGET, MERGE, UNDATED
from sharding.domain.provenance import SOURCE_PARTITION_BASE, Barrier
from sharding.domain.settings import LATEST
from sharding.domain.storage import OutboxMessage
from streamer.clock import get_time_ms
from streamer.kafka.barrier_header import decode_barrier, decode_ignored_count
from streamer.kafka.dead_letters import RejectedEvent
from streamer.kafka.source_parser import SourceParser
from streamer.kafka.topics import KafkaRecord
from streamer.stores.redis.connection import Deployment
from streamer.validation.mapped_records import MappedParser
from streamer.validation.records import MAX_MESSAGE_BYTES, ParseResult
from streamer.validation.scalars import MAX_CLOCK_LEAD_MS


class RoutingResult(NamedTuple):
    """What to send for a batch of input records."""

    messages: list[OutboxMessage]
    dead_letters: list[RejectedEvent]
    event_count: int  # valid events and item changes
    rejected_counts: Counter[int]  # by input partition
    ignored_counts: Counter[int]


class _RecordMetadata(NamedTuple):
    """The Kafka metadata of a batch. Each array has one element per record."""

    partitions: Int64Array
    offsets: Int64Array
    times_ms: Int64Array  # the record's timestamp, or `routed_at_ms` if that is not plausible
    barriers: dict[int, Barrier]  # by record index, for the records that have one
    is_tombstone: BoolArray
    is_in_snapshot: BoolArray  # whether the restored snapshot may already have the events
    routed_at_ms: int


class Router:
    """Parses input records and groups their events by shard. Its only I/O is to fetch schemas."""

    def __init__(self, deployment: Deployment) -> None:
        mapping = deployment.settings.mapping
        source = deployment.source
        self._shard_count = deployment.settings.shards
        self._topic_id = deployment.topic_id
        self._source = source
        self._accumulates = deployment.settings.aggregate != LATEST
        self._overlap_end_offsets = deployment.overlap_end_offsets if self._accumulates else {}
        self._parser = MappedParser(mapping, deployment.columns)
        self._source_parser = SourceParser(
            MappedParser(mapping), source.schema_registry if source else ""
        )

    def route_records(
        self, records: Sequence[KafkaRecord], *, is_source: bool = False
    ) -> RoutingResult:
        """Route a batch of input records.

        Args:
            records: Records of one topic, in offset order within each partition.
            is_source: Whether that is the source topic.

        Returns:
            The item changes for the catalogue's shard, then the events for their users' shards,
            and a dead letter for each invalid event.

        Raises:
            RegistryUnavailable: A record needs a schema that cannot be fetched now.
        """
        if is_source:
            parsed = self._source_parser.parse_records(records)
        else:
            parsed = self._parser.parse_messages([record.value for record in records])
        metadata = self._read_metadata(records, is_source=is_source)

        shard_messages: list[tuple[int, Message]] = []
        if parsed.items:
            shard_messages.append((CATALOGUE_SHARD, _build_item_changes(parsed, metadata)))
        routed_events = _build_routed_events(parsed, metadata, accumulates=self._accumulates)
        shard_messages += routed_events.split_by_shard(self._shard_count).items()

        messages = [
            OutboxMessage([shard], payload)
            for shard, message in shard_messages
            for payload in encode_message(message)
        ]
        dead_letters = [
            RejectedEvent(
                reason=reason,
                partition=records[record_index].partition,
                offset=records[record_index].offset,
                index=element_index,
                time=int(metadata.times_ms[record_index]),
                raw=raw[:MAX_MESSAGE_BYTES],
                topic=self._source.name if self._source and is_source else msgspec.UNSET,
            )
            for record_index, element_index, reason, raw in parsed.rejections
        ]
        partitions = metadata.partitions.tolist()
        ignored_counts: Counter[int] = Counter()
        for record_index, record_count in parsed.ignored_counts.items():
            ignored_counts[partitions[record_index]] += record_count
        for record in () if is_source else records:
            if record.headers:
                ignored_counts[record.partition] += decode_ignored_count(record.headers)
        return RoutingResult(
            messages=messages,
            dead_letters=dead_letters,
            event_count=parsed.events.size + len(parsed.items),
            rejected_counts=Counter(partitions[each.message_index] for each in parsed.rejections),
            ignored_counts=ignored_counts,
        )

    def _read_metadata(self, records: Sequence[KafkaRecord], *, is_source: bool) -> _RecordMetadata:
        now_ms = get_time_ms()
        times_ms = np.array([record.timestamp for record in records], np.int64)
        times_ms[(times_ms < 0) | (times_ms > now_ms + MAX_CLOCK_LEAD_MS)] = now_ms
        read_barrier = partial(
            decode_barrier,
            topic_id=self._topic_id,
            source_id=self._source.id if self._source else "",
        )
        barriers = {
            index: barrier
            for index, record in enumerate(() if is_source else records)
            if record.headers
            and (barrier := read_barrier(record.headers, called_at=int(times_ms[index])))
        }
        partitions = np.array([record.partition for record in records], np.int64)
        partitions += SOURCE_PARTITION_BASE if is_source else 0
        offsets = np.array([record.offset for record in records], np.int64)
        is_in_snapshot = np.zeros(len(records), np.bool_)
        for partition, end_offset in self._overlap_end_offsets.items():
            is_in_snapshot |= (partitions == partition) & (offsets < end_offset)
        return _RecordMetadata(
            partitions=partitions,
            is_in_snapshot=is_in_snapshot,
            is_tombstone=np.array([record.value is None for record in records], np.bool_),
            offsets=offsets,
            times_ms=times_ms,
            barriers=barriers,
            routed_at_ms=now_ms,
        )


def _build_item_changes(parsed: ParseResult, metadata: _RecordMetadata) -> RoutedItemChanges:
    record_indexes, element_indexes = parsed.item_indexes.T
    sequence_numbers = get_sequence_numbers(metadata.offsets[record_indexes], element_indexes)
    return RoutedItemChanges(
        items=parsed.items,
        partitions=metadata.partitions[record_indexes].tolist(),
        sequence_numbers=sequence_numbers.tolist(),
        times=metadata.times_ms[record_indexes].tolist(),
        barriers=[metadata.barriers.get(index) for index in record_indexes.tolist()],
    )


def _build_routed_events(
    parsed: ParseResult, metadata: _RecordMetadata, *, accumulates: bool
) -> RoutedEvents:
    """Build one message for all shards, and mark the events that their time cannot order."""
    record_indexes, element_indexes = parsed.event_indexes.T
    record_times_ms = metadata.times_ms[record_indexes]
    # A tombstone's timestamp may be later than the time of a row that was inserted after it.
    is_tombstone = metadata.is_tombstone[record_indexes]
    events = parsed.events.fill_missing_times(np.where(is_tombstone, 0, record_times_ms))
    sequence_numbers = get_sequence_numbers(metadata.offsets[record_indexes], element_indexes)
    message = RoutedEvents.from_events(
        events, metadata.partitions[record_indexes], sequence_numbers
    )

    is_future_dated = events.time > np.minimum(record_times_ms, metadata.routed_at_ms)
    kinds = np.where(is_future_dated, RoutedEvents.FUTURE_DATED, RoutedEvents.ORDINARY)
    is_undated = parsed.events.time == UNDATED
    if accumulates:
        # An undated event is never a repeat, unless it is replayed over a snapshot. Then it takes
        # its record's timestamp like a dated one, by which it is recognized.
        is_additive = (events.value != FORGET) & (events.value != MERGE)
        is_undated &= ~(is_additive & metadata.is_in_snapshot[record_indexes])
        kinds[is_undated & is_additive] = RoutedEvents.UNORDERED
    kinds[is_tombstone] = RoutedEvents.TOMBSTONE
    if metadata.barriers:
        kinds[is_undated & np.isin(record_indexes, list(metadata.barriers))] = RoutedEvents.UNDATED
    if kinds.any():
        message.kinds = kinds.astype(np.uint8).tobytes()
        message.routed_at = metadata.routed_at_ms
        message.barriers = {
            (int(metadata.partitions[index]), int(metadata.offsets[index])): barrier
            for index, barrier in metadata.barriers.items()
        }
    return message
