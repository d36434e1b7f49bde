"""The provenance that a new generation inherits, so that a replay undoes no erasure or change."""

from collections import defaultdict
from typing import NamedTuple

import msgspec
from kafka import TopicPartition

from sharding.distributed.event_order import TrackedEvent, decode_tracked_event
from sharding.domain.catalogue import CATALOGUE_SHARD
from sharding.domain.constants import FORGET, UNDATED
from sharding.domain.partitioning import get_history_key, get_shard_of_key
from sharding.domain.provenance import OFFSET_SHIFT, SOURCE_PARTITION_BASE
from sharding.domain.storage import WriteBatch
from streamer.backends.cluster.input_plan import InputPlan, is_same_source
from streamer.kafka.client import KafkaClients
from streamer.kafka.range_reader import read_ranges
from streamer.kafka.topics import TopicNames, topic_ids_differ
from streamer.kafka.truncation import (
    Cursors,
    TruncationError,
    get_cursors,
    get_input_cursors,
    verify_cursors,
)
from streamer.stores.erasures import read_erasures
from streamer.stores.redis.store import RedisStore, ShardStateMissingError
from streamer.validation.mapped_records import MappedParser


class _Origin(NamedTuple):
    """A snapshot or a replaced deployment that read the new generation's ratings topic."""

    erasures: dict[str, bytes]  # encoded, by history key
    cursors: Cursors
    has_same_source: bool  # whether its offsets in a source topic are valid in the new one


def inherit_provenance(
    kafka: KafkaClients, store: RedisStore, plan: InputPlan, replaced_store: RedisStore | None
) -> None:
    """Copy provenance from the snapshot and the replaced deployment, if they read the same topic.

    Args:
        kafka: The clients that read the input topic.
        store: The new generation, whose histories are complete.
        plan: The new generation's input.
        replaced_store: The deployment that is being replaced, if any.
    """
    batches = {shard: WriteBatch() for shard in store.shards}
    origins: list[_Origin] = []
    if snapshot := plan.snapshot_input:
        snapshot_cursors = get_input_cursors(plan.inputs, snapshot.positions, snapshot.fingerprints)
        has_same_source = snapshot.source is not None  # `plan_input` has removed any other
        origins.append(_Origin(snapshot.erasures, snapshot_cursors, has_same_source))
        if plan.is_resuming:  # otherwise item changes are applied again from the start offsets
            batches[CATALOGUE_SHARD].item_provenance = snapshot.item_provenance
    if (
        replaced_store
        and replaced_store.deployment.topic == plan.topic
        and not topic_ids_differ(replaced_store.deployment.topic_id, plan.topic_id)
    ):
        erasures = replaced_store.read_erasure_provenance()
        has_same_source = is_same_source(plan.source, replaced_store.deployment.source)
        cursors = _read_input_cursors(replaced_store, includes_source=has_same_source)
        origins.append(_Origin(erasures, cursors, has_same_source))

    for encoded_entries, cursors, has_same_source in origins:
        entries = {key: decode_tracked_event(data) for key, data in encoded_entries.items()}
        if not has_same_source:
            entries = _remove_source_offsets(entries)
        if entries and _is_truncated(kafka, cursors):
            entries = _select_surviving_erasures(
                kafka, plan, store, _remove_source_offsets(entries)
            )
        erased_at = read_erasures(store, list(entries))
        for key, entry in entries.items():
            # A `forget` that the new histories do not reflect must take effect when it is replayed.
            if erased_at.get(key, UNDATED) >= entry.provenance.time:
                batch = batches[get_shard_of_key(key, len(batches))]
                batch.event_provenance[key] = msgspec.msgpack.encode(entry)
    for shard, batch in batches.items():
        store.write_batch(shard, batch)


def _remove_source_offsets(entries: dict[str, TrackedEvent]) -> dict[str, TrackedEvent]:
    """Return the entries of the ratings topic, with barriers that cover only that topic."""
    ratings_entries = {}
    for key, entry in entries.items():
        provenance = entry.provenance
        if provenance.partition < SOURCE_PARTITION_BASE:
            if provenance.barrier:
                barrier = msgspec.structs.replace(provenance.barrier, source_end_offsets=())
                entry.provenance = msgspec.structs.replace(provenance, barrier=barrier)
            ratings_entries[key] = entry
    return ratings_entries


def _read_input_cursors(store: RedisStore, *, includes_source: bool) -> Cursors:
    try:
        checkpoints = store.read_checkpoints(store.shards)
    except ShardStateMissingError:
        return {}
    deployment = store.deployment
    topics = TopicNames.for_deployment("", store.generation, deployment.topic, deployment.source)
    topic_names = topics.inputs.get_names() if includes_source else [deployment.topic]
    cursors = get_cursors(topics, checkpoints)
    return {
        partition: cursors[partition] for partition in cursors if partition.topic in topic_names
    }


def _is_truncated(kafka: KafkaClients, cursors: Cursors) -> bool:
    try:
        verify_cursors(kafka, cursors)
    except TruncationError:
        return True
    return False


def _select_surviving_erasures(
    kafka: KafkaClients, plan: InputPlan, store: RedisStore, entries: dict[str, TrackedEvent]
) -> dict[str, TrackedEvent]:
    """Return the entries whose `forget` is still at its offset, without their barriers.

    A truncated log reuses offsets, so any other position could cover events that are new.
    """
    offsets_by_partition = defaultdict(set)
    for entry in entries.values():
        provenance = entry.provenance
        offsets_by_partition[provenance.partition].add(provenance.sequence_number >> OFFSET_SHIFT)
    end_offsets = kafka.fetch_end_offsets(plan.topic)
    ranges = {
        TopicPartition(plan.topic, partition): range(
            min(offsets), min(max(offsets) + 1, end_offsets[partition])
        )
        for partition, offsets in offsets_by_partition.items()
    }
    parser = MappedParser(store.settings.mapping, store.deployment.columns)
    surviving_entries = {}
    for record in read_ranges(kafka, ranges):
        if record.offset not in offsets_by_partition[record.partition]:
            continue
        events = parser.parse_messages([record.value]).events
        for key in map(get_history_key, events.take(events.value == FORGET).users):
            if key in entries:
                entry = entries[key]
                provenance = entry.provenance
                position = (provenance.partition, provenance.sequence_number >> OFFSET_SHIFT)
                if position == (record.partition, record.offset):
                    entry.provenance = msgspec.structs.replace(provenance, barrier=None)
                    surviving_entries[key] = entry
    return surviving_entries
