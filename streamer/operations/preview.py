"""`load --dry-run`: how a file, or the first records of a topic, would be read."""

from collections.abc import Mapping
from contextlib import closing
from itertools import islice
from typing import Any

from sharding.domain.constants import UNDATED
from sharding.domain.events import Events
from sharding.domain.input_mapping import InputMapping
from streamer import files
from streamer.config import ConnectionConfig
from streamer.errors import BadUsage, StreamerError
from streamer.formatting import format_timestamp
from streamer.results import EventType, Preview
from streamer.validation.mapped_records import MappedParser
from streamer.validation.mapping_options import NO_TYPE, format_weight
from streamer.validation.records import build_native_fields

MAX_TOPIC_RECORDS = 1000
MAX_SHOWN_EVENTS = 10
MAX_SHOWN_REASONS = 5


def preview_source(source: Any, mapping: InputMapping, encoding: str | None) -> Preview:
    """Read a whole file or table as `load` would.

    Raises:
        BadInput: The source is unreadable or ambiguous. A bad row is only counted.
    """
    reasons: list[str] = []

    def keep_reason(bad_row: files.BadRow) -> None:
        if len(reasons) < MAX_SHOWN_REASONS:
            reasons.append(f"{bad_row.location}: {bad_row.reason}")

    ratings = files.read_ratings(
        source, encoding=encoding, bad_rows=keep_reason, mapping=mapping, counts_types=True
    )
    return Preview(
        events=_format_first_events(ratings.events),
        event_types=_list_event_types(ratings.type_counts, mapping),
        accepted=ratings.events.size + len(ratings.items),
        ignored=ratings.ignored_count,
        rejected=ratings.skipped_count,
        reasons=reasons,
    )


def preview_topic(
    config: ConnectionConfig,
    topic: str | None,
    mapping: InputMapping,
    *,
    registry_url: str | None,
    start: object,
) -> Preview:
    """Read up to `MAX_TOPIC_RECORDS` records as a worker would. It joins no consumer group.

    Args:
        config: The location of Kafka. Redis is not used.
        topic: The topic to read.
        mapping: The mapping to apply.
        registry_url: The Schema Registry's URL, if any.
        start: "earliest", "latest" or a date. None is "earliest".

    Raises:
        BadUsage: An argument is invalid.
        StreamerError: The topic does not exist, or a server is unavailable.
    """
    # Deferred for start-up time: the preview of a file does not need Kafka's client.
    from kafka import TopicPartition

    from streamer.backends.cluster.input_plan import parse_start, validate_topic_name
    from streamer.kafka.client import KafkaClients
    from streamer.kafka.range_reader import read_ranges
    from streamer.kafka.schema_registry import validate_registry_url
    from streamer.kafka.source_parser import SourceParser

    if topic is None:
        raise BadUsage("a preview needs a ratings file or --source-topic (source_topic=)")
    if not config.is_cluster:
        raise BadUsage("a topic needs a cluster. Set --store (store=) to a redis:// URL.")
    validate_topic_name(topic, "the topic")
    start_timestamp = parse_start("earliest" if start is None else start)
    parser = MappedParser(mapping, counts_types=True)
    source_parser = SourceParser(
        parser, validate_registry_url(registry_url) if registry_url else ""
    )
    with closing(KafkaClients(config)) as kafka:
        if kafka.describe_topic(topic) is None:
            raise StreamerError(f"Kafka at {kafka.address} has no topic {topic}")
        end_offsets = kafka.fetch_end_offsets(topic)
        start_offsets = kafka.fetch_offsets(topic, end_offsets, start_timestamp)
        ranges = {
            TopicPartition(topic, partition): range(start_offsets[partition], end_offset)
            for partition, end_offset in end_offsets.items()
        }
        with closing(read_ranges(kafka, ranges)) as reader:
            records = list(islice(reader, MAX_TOPIC_RECORDS))
    parsed = source_parser.parse_records(records)
    return Preview(
        events=_format_first_events(parsed.events),
        event_types=_list_event_types(parser.type_counts, mapping),
        accepted=parsed.events.size + len(parsed.items),
        ignored=sum(parsed.ignored_counts.values()),
        rejected=len(parsed.rejections),
        reasons=[
            f"partition {records[index].partition}, offset {records[index].offset}: {reason}"
            for index, _, reason, _ in parsed.rejections[:MAX_SHOWN_REASONS]
        ],
    )


def _format_first_events(events: Events) -> list[dict[str, Any]]:
    first_events = events.take(slice(MAX_SHOWN_EVENTS))
    records = []
    for user, item, value, time_ms in zip(
        first_events.users,
        first_events.items,
        first_events.value.tolist(),
        first_events.time.tolist(),
        strict=True,
    ):
        record = {"user": user, **build_native_fields(item, value)}
        if time_ms != UNDATED:
            record["time"] = format_timestamp(time_ms)
        records.append(record)
    return records


def _list_event_types(type_counts: Mapping[str, int], mapping: InputMapping) -> list[EventType]:
    """List the types that occur or have a weight, so that a misspelled one shows a count of 0."""
    weights = mapping.weights
    if not weights and type_counts.keys() <= {NO_TYPE}:
        return []
    counts = dict.fromkeys(weights, 0) | dict(type_counts)
    return [
        EventType(name, count, weight=format_weight(weights[name]) if name in weights else None)
        for name, count in sorted(counts.items(), key=lambda pair: (-pair[1], pair[0]))
    ]
