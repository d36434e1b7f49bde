"""Detecting log truncation: Kafka lost records that were read, and reuses their offsets.

A leader epoch does not reveal it on a sole broker, so each position has a fingerprint of the last
record read. The log is intact if that record is unchanged, and no other precedes the position.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple
from zlib import crc32

from kafka import TopicPartition

from sharding.domain.storage import Fingerprint, ShardCheckpoint
from streamer.errors import StreamerError
from streamer.kafka.client import EARLIEST, LATEST, KafkaClients
from streamer.kafka.compat import close_client
from streamer.kafka.range_reader import read_ranges
from streamer.kafka.topics import RESTORE_HINT, InputTopics, KafkaRecord, TopicNames

NO_RECORD = Fingerprint(offset=-1, checksum=0)  # no retained record precedes the position


class Cursor(NamedTuple):
    """A reader's state in one partition."""

    position: int
    fingerprint: Fingerprint | None
    is_inbox: bool = False
    may_be_compacted: bool = False  # so a missing record is no evidence of truncation


Cursors = Mapping[TopicPartition, Cursor]


class TruncationError(StreamerError):
    """A partition no longer holds the records that were read from it."""


def compute_fingerprint(record: KafkaRecord, *, is_inbox: bool) -> Fingerprint:
    """Identify `record`.

    Input records may differ in their timestamps alone. An inbox record has its time in the key,
    and a loopback record lacks Kafka's timestamp.
    """
    timestamp = 0 if is_inbox else record.timestamp
    prefix = b"%d %b " % (timestamp, record.key or b"")
    return Fingerprint(offset=record.offset, checksum=crc32(record.value or b"", crc32(prefix)))


def get_cursors(
    topics: TopicNames, checkpoints: Mapping[int, ShardCheckpoint]
) -> dict[TopicPartition, Cursor]:
    """Return the cursors of the inboxes and input partitions of the shards in `checkpoints`."""
    cursors: dict[TopicPartition, Cursor] = {}
    for shard, state in checkpoints.items():
        cursors |= get_input_cursors(topics.inputs, state.input_offsets, state.input_fingerprints)
        inbox = TopicPartition(topics.inbox, shard)
        cursors[inbox] = Cursor(state.inbox_offset, state.inbox_fingerprint, is_inbox=True)
    return cursors


def get_input_cursors(
    inputs: InputTopics, positions: Mapping[int, int], fingerprints: Mapping[int, Fingerprint]
) -> dict[TopicPartition, Cursor]:
    """Combine `positions` and `fingerprints`, which are both by input partition."""
    compacted_topic = inputs.source.name if inputs.source and inputs.source.may_be_compacted else ""
    cursors = {}
    for partition, position in positions.items():
        name = inputs.get_topic_partition(partition)
        cursors[TopicPartition(*name)] = Cursor(
            position, fingerprints.get(partition), may_be_compacted=name.topic == compacted_topic
        )
    return cursors


def verify_cursors(kafka: KafkaClients, cursors: Cursors, hint: str = RESTORE_HINT) -> None:
    """Raise `TruncationError`, ending in `hint`, if a log no longer agrees with its cursor.

    Without a fingerprint, or if its record has expired, only the offsets can be checked.
    """

    def build_error(partition: TopicPartition, evidence: str) -> TruncationError:
        return TruncationError(
            f"partition {partition.partition} of {partition.topic} was truncated: {evidence}. "
            f"Kafka lost acknowledged records, and new ones would be skipped. To recover, {hint}"
        )

    ranges = {}
    unseen = {}  # by partition: the offset of a record that is yet to be compared
    for partition, end in _get_offsets(kafka, cursors, LATEST).items():
        position, fingerprint, *_ = cursors[partition]
        read_end = max(position, fingerprint.offset + 1) if fingerprint else position
        if end < read_end:
            raise build_error(partition, f"it ends at offset {end}, but was read to {read_end}")
        if fingerprint:
            ranges[partition] = range(max(0, fingerprint.offset), read_end)
            if fingerprint != NO_RECORD:
                unseen[partition] = fingerprint.offset
    for record in read_ranges(kafka, ranges):
        partition = TopicPartition(record.topic, record.partition)
        cursor = cursors[partition]
        if compute_fingerprint(record, is_inbox=cursor.is_inbox) != cursor.fingerprint:
            raise build_error(partition, f"the record at offset {record.offset} has changed")
        del unseen[partition]
    for partition, start in _get_offsets(kafka, unseen, EARLIEST).items():
        if start <= unseen[partition] and not cursors[partition].may_be_compacted:
            raise build_error(partition, f"the record at offset {unseen[partition]} is missing")


def complete_fingerprints(
    kafka: KafkaClients, cursors: Cursors
) -> dict[TopicPartition, Fingerprint]:
    """Return each cursor's fingerprint, reading a missing one from the log as it is now.

    A partition is omitted if its position is past an open transaction or the end of the log.
    """
    fingerprints = {
        partition: cursor.fingerprint for partition, cursor in cursors.items() if cursor.fingerprint
    }
    stops = {
        partition: cursor.position
        for partition, cursor in cursors.items()
        if not cursor.fingerprint
    }
    starts = _get_offsets(kafka, stops, EARLIEST)
    fingerprints |= {
        partition: NO_RECORD for partition, stop in stops.items() if stop <= starts[partition]
    }
    stable_ends = _get_stable_ends(kafka, stops.keys() - fingerprints.keys())
    stops = {
        partition: stops[partition]
        for partition, end in stable_ends.items()
        if stops[partition] <= end
    }
    fingerprints |= dict.fromkeys(stops, NO_RECORD)
    window_size = 2  # grows, since markers and aborted records take offsets too
    while stops:
        ranges = {
            partition: range(max(starts[partition], stop - window_size), stop)
            for partition, stop in stops.items()
        }
        for record in read_ranges(kafka, ranges):
            partition = TopicPartition(record.topic, record.partition)
            is_inbox = cursors[partition].is_inbox
            fingerprints[partition] = compute_fingerprint(record, is_inbox=is_inbox)
        stops = {
            partition: offsets.start
            for partition, offsets in ranges.items()
            if fingerprints[partition] == NO_RECORD and offsets.start > starts[partition]
        }
        window_size *= 32
    return fingerprints


def get_start_fingerprints(
    kafka: KafkaClients,
    inputs: InputTopics,
    positions: Mapping[int, int],
    inherited: Mapping[int, Fingerprint],
) -> dict[int, Fingerprint]:
    """Return the fingerprints for a load's `positions`, by input partition.

    `inherited` are a snapshot's. Raises `TruncationError` if the log no longer agrees with them.
    """
    cursors = get_input_cursors(inputs, positions, inherited)
    verify_cursors(kafka, cursors, hint="add --from earliest")
    return {
        inputs.get_input_partition(*partition): value
        for partition, value in complete_fingerprints(kafka, cursors).items()
    }


def _get_offsets(
    kafka: KafkaClients, partitions: Collection[TopicPartition], timestamp: int
) -> dict[TopicPartition, int]:
    offsets = {}
    for topic in sorted({partition.topic for partition in partitions}):
        indexes = [partition.partition for partition in partitions if partition.topic == topic]
        for index, offset in kafka.fetch_offsets(topic, indexes, timestamp).items():
            offsets[TopicPartition(topic, index)] = offset
    return offsets


def _get_stable_ends(
    kafka: KafkaClients, partitions: Collection[TopicPartition]
) -> dict[TopicPartition, int]:
    """Return each partition's last stable offset, where a `read_committed` consumer stops."""
    if not partitions:
        return {}
    consumer = kafka.create_consumer()
    try:
        with kafka.translate_errors():
            return dict(consumer.end_offsets(sorted(partitions)))
    finally:
        close_client(consumer)
