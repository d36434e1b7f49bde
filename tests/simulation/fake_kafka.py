"""A fake Kafka broker, and the parts of kafka-python's clients that a deployment uses."""

from types import SimpleNamespace
from typing import NamedTuple

from kafka import errors

from streamer.kafka.client import LATEST
from tests.simulation.faults import Fault
from tests.simulation.scheduler import yield_before

MAX_FETCH_RECORDS = 1000
SHORT_FETCH_RECORDS = (1, 2, 5)


class Record(NamedTuple):
    """A record in a partition's log."""

    topic: str
    partition: int
    offset: int
    timestamp: int
    key: bytes | None
    value: bytes
    headers: tuple


class FakeKafka:
    """The broker.

    Attributes:
        topics: By topic name, a list of records for each partition.
        pending_sends: Sends that may be appended at any time, even after their sender crashed.
        hidden_partitions: The (topic, partition) pairs from which workers fetch nothing.
        connect_callbacks: The functions to call when the clients reconnect.
    """

    def __init__(self, random, faults):
        self.random = random
        self.should_inject_fault = faults.should_inject_fault
        self.topics = {}
        self.pending_sends = []
        self.hidden_partitions = set()
        self.connect_callbacks = set()

    def create_topic(self, name, partition_count):
        """Create the topic unless it exists."""
        self.topics.setdefault(name, [[] for _ in range(partition_count)])

    def get_log(self, topic_partition):
        """Return the partition's list of records."""
        return self.topics[topic_partition.topic][topic_partition.partition]

    def append_record(self, topic, partition, value, *, key=None, headers=(), timestamp=0):
        """Append a record to a partition, and return it."""
        log = self.topics[topic][partition]
        record = Record(
            topic=topic,
            partition=partition,
            offset=len(log),
            timestamp=timestamp,
            key=key,
            value=value,
            headers=headers,
        )
        log.append(record)
        return record

    def restart(self):
        """Make every client reconnect."""
        for callback in self.connect_callbacks:
            callback()

    def truncate_log(self, topic, partition, record_count):
        """Restart without the partition's last `record_count` records, at the same leader epoch."""
        del self.topics[topic][partition][-record_count:]
        self.restart()


class FakeClient:
    """The base of the fake clients, whose method names and parameters are kafka-python's."""

    def __init__(self, kafka):
        self._kafka = kafka

    def close(self, *_, **__):
        pass


class FakeAdminClient(FakeClient):
    """Replaces `KafkaAdminClient`."""

    def list_partition_offsets(self, timestamps):
        """No record is ever deleted or old, so any time other than `LATEST` maps to offset 0."""
        yield_before("offsets")
        offsets = {}
        for topic_partition, timestamp in timestamps.items():
            offset = len(self._kafka.get_log(topic_partition)) if timestamp == LATEST else 0
            offsets[topic_partition] = SimpleNamespace(offset=offset)
        return offsets


class FakeProducer(FakeClient):
    """Replaces `KafkaProducer`."""

    def send(self, topic, value, key=None, partition=0, headers=()):
        yield_before("send", partition, value)
        future = PendingSend(self._kafka, topic, partition, value, key=key, headers=headers)
        self._kafka.pending_sends.append(future)
        return future


class PendingSend:
    """A record in transit, and the future of its result."""

    def __init__(self, kafka, topic, partition, value, *, key, headers):
        self._kafka = kafka
        self._topic = topic
        self._partition = partition
        self._value = value
        self._key = key
        self._headers = headers
        self._appended_record = None

    def apply(self):
        """Append the record to its partition."""
        self._appended_record = self._kafka.append_record(
            self._topic, self._partition, self._value, key=self._key, headers=self._headers
        )

    def get(self, timeout):
        """Return the appended record, or raise `KafkaTimeoutError`."""
        kafka = self._kafka
        yield_before("confirm", self._partition, self._value)
        is_dropped = not self._appended_record and self not in kafka.pending_sends
        if kafka.should_inject_fault(Fault.SEND_FAILURE) or is_dropped:
            raise errors.KafkaTimeoutError
        if not self._appended_record:
            kafka.pending_sends.remove(self)
            self.apply()
        if kafka.should_inject_fault(Fault.DUPLICATE_SEND):
            kafka.pending_sends.append(self)
        return self._appended_record


class FakeConsumer(FakeClient):
    """Replaces `KafkaConsumer`."""

    def __init__(self, kafka, settings):
        super().__init__(kafka)
        self._positions = {}
        self._paused_partitions = set()
        # The other consumers read a fixed range of offsets.
        self._is_worker_consumer = settings["auto_offset_reset"] == "none"

    def assign(self, topic_partitions):
        self._positions = dict.fromkeys(topic_partitions)

    def assignment(self):
        return set(self._positions)

    def seek(self, topic_partition, offset):
        self._positions[topic_partition] = offset

    def pause(self, topic_partition):
        self._paused_partitions.add(topic_partition)

    def highwater(self, topic_partition):
        return len(self._kafka.get_log(topic_partition))

    def end_offsets(self, topic_partitions):
        return {partition: self.highwater(partition) for partition in topic_partitions}

    def position(self, topic_partition, timeout_ms=None):
        return self._positions[topic_partition]

    def poll(self, timeout_ms):
        """Return a random part of the unread records. After a timeout, there are none."""
        effect = "poll" if self._is_worker_consumer else "read range"
        yield_before(effect, timeout_ms, wake_condition=self._get_fetchable_partitions)
        kafka = self._kafka
        if kafka.should_inject_fault(Fault.RECONNECT):
            kafka.restart()
        for topic_partition, position in self._positions.items():
            if position > self.highwater(topic_partition):
                raise errors.OffsetOutOfRangeError({topic_partition: position})
        batches = {}
        for topic_partition in self._get_fetchable_partitions():
            if not kafka.should_inject_fault(Fault.PARTITION_LAG):
                batches[topic_partition] = self._fetch_records(topic_partition)
        return batches

    def _fetch_records(self, topic_partition):
        record_count = MAX_FETCH_RECORDS
        if self._kafka.should_inject_fault(Fault.SHORT_FETCH):
            record_count = self._kafka.random.choice(SHORT_FETCH_RECORDS)
        start = self._positions[topic_partition]
        records = self._kafka.get_log(topic_partition)[start : start + record_count]
        self._positions[topic_partition] += len(records)
        return records

    def _get_fetchable_partitions(self):
        kafka = self._kafka
        excluded = kafka.hidden_partitions if self._is_worker_consumer else self._paused_partitions
        return [
            topic_partition
            for topic_partition, position in self._positions.items()
            if position < len(kafka.get_log(topic_partition)) and topic_partition not in excluded
        ]
