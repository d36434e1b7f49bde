"""Reading ranges of offsets, outside a worker's main consumer."""

import time
from collections.abc import Generator, Mapping
from typing import Any

from kafka import TopicPartition

from streamer.errors import Unavailable
from streamer.kafka import compat
from streamer.kafka.client import KafkaClients

POLL_TIMEOUT_MS = 20
PROGRESS_TIMEOUT_SECONDS = 10


def read_ranges(
    kafka: KafkaClients, ranges: Mapping[TopicPartition, range]
) -> Generator[Any, None, None]:
    """Yield the committed records in `ranges` that Kafka still retains, in order by partition.

    Raises `Unavailable` if no partition advances for `PROGRESS_TIMEOUT_SECONDS`.
    """
    positions = {partition: offsets.start for partition, offsets in ranges.items() if offsets}
    if not positions:
        return
    consumer = kafka.create_consumer(fetch_max_wait_ms=10, auto_offset_reset="earliest")
    try:
        with kafka.translate_errors():
            compat.limit_poll_bytes(consumer)
            consumer.assign(list(positions))
            for partition, offset in positions.items():
                consumer.seek(partition, offset)
            advanced_at = time.monotonic()
            while positions:
                for partition, records in consumer.poll(timeout_ms=POLL_TIMEOUT_MS).items():
                    yield from (record for record in records if record.offset in ranges[partition])
                for partition, previous in list(positions.items()):
                    # Transaction markers advance the position without yielding a record.
                    if (position := consumer.position(partition, 0) or previous) > previous:
                        positions[partition] = position
                        advanced_at = time.monotonic()
                    if position >= ranges[partition].stop:
                        consumer.pause(partition)
                        del positions[partition]
                if time.monotonic() - advanced_at > PROGRESS_TIMEOUT_SECONDS:
                    topic = next(iter(positions)).topic
                    raise Unavailable(f"Kafka at {kafka.address} stopped sending {topic}")
    finally:
        compat.close_client(consumer)
