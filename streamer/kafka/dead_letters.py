"""The dead-letter topic, which has two record formats.

With the header `rejected`, the value is one bad event's bytes, and the header has the details.
With the header `rejected-batch`, the value is a gzipped JSON array of `RejectedEvent`.
"""

import gzip
import logging
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
from kafka import TopicPartition

from sharding.domain.constants import MAX_RECORD_BYTES
from streamer.formatting import format_timestamp
from streamer.kafka.client import EARLIEST, KafkaClients
from streamer.kafka.range_reader import read_ranges
from streamer.validation.aliases import FIELDS, get_alias, read_aliases

log = logging.getLogger("streamer.worker")
EVENT_HEADER = "rejected"
BATCH_HEADER = "rejected-batch"
MAX_UNBATCHED_EVENTS = 10  # each record costs a round trip
MAX_BATCH_EVENTS = 20_000
LOG_INTERVAL_SECONDS = 10
MAX_LOGGED_REASONS = 1000  # a reason may quote a value, so there can be one for each event


class RejectedEvent(msgspec.Struct):
    """An invalid event, and its position in an input topic."""

    reason: str = msgspec.field(name="reason")
    partition: int = msgspec.field(name="partition")
    offset: int = msgspec.field(name="offset")
    index: int = msgspec.field(name="index")  # in the record's array
    # The record's timestamp, which an event without a time would have taken.
    time: int = msgspec.field(name="time")
    raw: bytes = msgspec.field(name="raw", default=b"")
    # Set only for the source topic, in which case `raw` has only the mapped fields.
    topic: str | msgspec.UnsetType = msgspec.field(name="topic", default=msgspec.UNSET)


class DeadLetter(NamedTuple):
    """A record for the dead-letter topic."""

    value: bytes
    headers: list[tuple[str, bytes]]


class RejectionLog:
    """Logs the number of bad events and their commonest reason, at a limited rate."""

    def __init__(self) -> None:
        self._event_count = 0
        self._reason_counts: Counter[str] = Counter()
        self._due_at = time.monotonic()

    def add_events(self, events: Sequence[RejectedEvent]) -> None:
        """Count `events` towards the next log line."""
        if events:
            self._event_count += len(events)
            self._reason_counts.update(event.reason for event in events)
            self._reason_counts = Counter(dict(self._reason_counts.most_common(MAX_LOGGED_REASONS)))

    def write_if_due(self) -> None:
        """Log the events added since the last line, if that is `LOG_INTERVAL_SECONDS` old."""
        if not self._event_count or time.monotonic() < self._due_at:
            return
        [(reason, reason_count)] = self._reason_counts.most_common(1)
        log.warning(
            "Rejected events: %d (see `streamer export rejected`). Commonest reason (%d): %s",
            self._event_count,
            reason_count,
            reason,
        )
        self._event_count = 0
        self._reason_counts.clear()
        self._due_at = time.monotonic() + LOG_INTERVAL_SECONDS


def encode_dead_letters(events: Sequence[RejectedEvent]) -> Iterator[DeadLetter]:
    """Yield records that hold `events`: one for each if they are few, and otherwise batches."""
    if len(events) <= MAX_UNBATCHED_EVENTS:
        for event in events:
            details = msgspec.json.encode(msgspec.structs.replace(event, raw=msgspec.UNSET))
            yield DeadLetter(event.raw, [(EVENT_HEADER, details)])
        return
    if len(events) <= MAX_BATCH_EVENTS:
        value = gzip.compress(msgspec.json.encode(events), compresslevel=1, mtime=0)
        if len(value) <= MAX_RECORD_BYTES:
            yield DeadLetter(value, [(BATCH_HEADER, b"")])
            return
    yield from encode_dead_letters(events[: len(events) // 2])
    yield from encode_dead_letters(events[len(events) // 2 :])


def decode_dead_letter(record: Any) -> list[RejectedEvent]:
    """Return the events in a Kafka `record` of either format; none for any other record."""
    headers = dict(record.headers)
    if BATCH_HEADER in headers:
        return msgspec.json.decode(gzip.decompress(record.value), type=list[RejectedEvent])
    if details := headers.get(EVENT_HEADER):
        event = msgspec.json.decode(details, type=RejectedEvent)
        return [msgspec.structs.replace(event, raw=record.value or b"")]
    return []


def read_dead_letters(
    kafka: KafkaClients, topic: str, columns: Mapping[str, str]
) -> list[dict[str, Any]]:
    """Read every rejected event that the dead-letter topic retains, without duplicates.

    Args:
        kafka: The clients to read with.
        topic: The dead-letter topic.
        columns: The ratings topic's own names for a record's fields.

    Returns:
        Records in input order, each ready to be corrected and passed to `produce`.
    """
    end_offsets = kafka.fetch_end_offsets(topic)
    start_offsets = kafka.fetch_offsets(topic, end_offsets, EARLIEST)
    ranges = {
        TopicPartition(topic, partition): range(start_offsets[partition], end_offset)
        for partition, end_offset in end_offsets.items()
    }
    records_by_position: dict[tuple[int, str, int, int, int], dict[str, Any]] = {}
    for record in read_ranges(kafka, ranges):
        for event in decode_dead_letter(record):
            position = (event.time, event.topic or "", event.partition, event.offset, event.index)
            records_by_position[position] = build_export_record(
                event, event.raw, {} if event.topic else columns
            )
    return [records_by_position[position] for position in sorted(records_by_position)]


def build_export_record(
    event: RejectedEvent, raw: bytes, columns: Mapping[str, str]
) -> dict[str, Any]:
    """The event under the native field names, with its details in the field `rejected`."""
    values: dict[str, Any] = {}
    with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        values = msgspec.json.decode(raw, type=dict[str, Any])
    fields_by_key = {key: field for field, key in columns.items()}
    record = {}
    for key, value in values.items():
        if key in fields_by_key:
            record[fields_by_key[key]] = value
        # A native name that the topic maps elsewhere was ignored, and must stay ignored. A file
        # has one column for each field, so aliases are dropped here and resolved below.
        elif key not in columns and (key in FIELDS or not get_alias(key)):
            record[key] = value
    record |= read_aliases(raw, columns).values
    if record.get("time") is None:
        record["time"] = format_timestamp(event.time)
    details = msgspec.structs.asdict(event)
    if not event.topic:
        del details["topic"]
    details["time"] = format_timestamp(event.time)
    details["raw"] = raw.decode(errors="backslashreplace")
    return record | {"rejected": details}
