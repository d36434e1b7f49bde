"""Writing events to the ratings topic, as JSON arrays that are partitioned by user."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from sharding.domain.catalogue import Item
from sharding.domain.constants import (
    FORGET,
    MAX_RECORD_BYTES,
    MIN_RATING_VALUE,
    UNDATED,
    from_thousandths,
)
from sharding.domain.events import Events
from sharding.domain.partitioning import get_shard
from streamer.formatting import format_timestamp
from streamer.kafka.barrier_header import Headers, encode_barrier, encode_ignored_count
from streamer.kafka.client import KafkaClients
from streamer.kafka.topics import InputTopics
from streamer.validation.records import build_native_fields, build_record_type
from streamer.validation.scalars import UNIX_UNITS

MAX_EVENTS_PER_MESSAGE = 5_000
MAX_EVENTS_IN_FLIGHT = 100_000  # the client's own buffer has no limit
# A reader takes a smaller Unix time for seconds.
MIN_UNAMBIGUOUS_TIME_MS = UNIX_UNITS[0][0]


class EventProducer:
    """Writes validated events and item changes to one deployment's ratings topic.

    Args:
        kafka: The Kafka clients.
        inputs: The topics that a barrier covers. Only the ratings topic is written.
        topic_id: The id of the ratings topic.
        columns: See `Deployment.columns`.
        has_mapping: Whether a rating needs an explicit `op`, which marks it as a native record.
    """

    def __init__(
        self,
        kafka: KafkaClients,
        inputs: InputTopics,
        *,
        topic_id: str,
        columns: Mapping[str, str],
        has_mapping: bool,
    ) -> None:
        self._kafka = kafka
        self._topic = inputs.ratings
        self._source = inputs.source
        self._rating_op = "rate" if has_mapping else None
        self._topic_id = topic_id
        self._record_type = build_record_type(columns)

    def write_events(self, events: Events | None, items: Sequence[Item]) -> None:
        """Send `items`, then `events`, and return once Kafka has acknowledged them.

        Item changes and undated events carry a barrier, so they supersede every record that was
        acknowledged before this call.

        Raises:
            Unavailable: Kafka did not acknowledge in time. Some records may have been written.
        """
        has_undated = bool(items) or (events is not None and (events.time == UNDATED).any())
        headers = self._fetch_barrier(events) if has_undated else []
        item_records = list(map(self._build_item_record, items))
        self._send_records([item.item for item in items], item_records, headers)
        if events is None:
            return
        for start in range(0, events.size, MAX_EVENTS_IN_FLIGHT):
            chunk = events.take(slice(start, start + MAX_EVENTS_IN_FLIGHT))
            self._send_records(chunk.users, self._build_event_records(chunk), headers)

    def write_ignored_count(self, record_count: int) -> None:
        """Send a record without events, which adds to the workers' count of ignored records."""
        with self._kafka.borrow_producer() as producer:
            headers = encode_ignored_count(record_count)
            future = producer.send(self._topic, b"[]", partition=0, headers=headers)
            self._kafka.confirm_sends(self._topic, [future])

    def _fetch_barrier(self, events: Events | None) -> Headers:
        fetch_end_offsets = self._kafka.fetch_end_offsets_quickly
        # An erasure must also cover a partition that was added a moment ago.
        if events is not None and (events.value == FORGET).any():
            fetch_end_offsets = self._kafka.fetch_end_offsets
        end_offsets = fetch_end_offsets(self._topic)
        if self._source is None:
            return encode_barrier(self._topic_id, end_offsets)
        source_end_offsets = fetch_end_offsets(self._source.name)
        return encode_barrier(self._topic_id, end_offsets, self._source.id, source_end_offsets)

    def _build_item_record(self, item: Item) -> Any:
        return self._record_type(op="item", **msgspec.structs.asdict(item))

    def _build_event_records(self, events: Events) -> list[Any]:
        default_ops = [self._rating_op] * events.size
        ratings = map(from_thousandths, events.value.tolist())
        times = events.time.tolist()
        records = list(
            map(self._record_type, default_ops, events.users, events.items, ratings, times)
        )
        for row in np.flatnonzero(events.value < MIN_RATING_VALUE).tolist():
            fields = build_native_fields(events.items[row], int(events.value[row]))
            records[row] = self._record_type(user=events.users[row], time=times[row], **fields)
        is_ambiguous = np.abs(events.time) < MIN_UNAMBIGUOUS_TIME_MS
        for row in np.flatnonzero(is_ambiguous | (events.time == UNDATED)).tolist():
            record = records[row]
            record.time = None if record.time == UNDATED else format_timestamp(record.time)
        return records

    def _send_records(self, keys: Sequence[str], records: list[Any], headers: Headers) -> None:
        if not records:
            return
        with self._kafka.borrow_producer() as producer:
            partition_count = len(producer.partitions_for(self._topic))
            records_by_partition = defaultdict(list)
            for key, record in zip(keys, records, strict=True):
                records_by_partition[get_shard(key, partition_count)].append(record)
            futures = [
                producer.send(self._topic, message, partition=partition, headers=headers)
                for partition, partition_records in records_by_partition.items()
                for message in _encode_messages(partition_records)
            ]
            self._kafka.confirm_sends(self._topic, futures)


def _encode_messages(records: list[Any]) -> Iterator[bytes]:
    """Yield JSON messages that hold `records` in order, each within the size limits."""
    if len(records) <= MAX_EVENTS_PER_MESSAGE:
        message = msgspec.json.encode(records if len(records) > 1 else records[0])
        if len(message) <= MAX_RECORD_BYTES:
            yield message
            return
    middle = len(records) // 2
    yield from _encode_messages(records[:middle])
    yield from _encode_messages(records[middle:])
