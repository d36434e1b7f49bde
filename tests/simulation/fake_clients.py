"""The clock and the client factory that connect the product's code to the fake servers."""

from kafka import KafkaConsumer, KafkaProducer

from streamer.backends.cluster.client_factory import ClientFactory
from streamer.clock import Clock
from streamer.config import ConnectionConfig
from streamer.kafka import compat
from streamer.kafka.client import KafkaClients, TopicDescription
from streamer.stores.redis.connection import RedisConnection
from tests.simulation.fake_kafka import FakeAdminClient, FakeConsumer, FakeProducer
from tests.simulation.fake_redis import FakeRedisClient
from tests.simulation.scheduler import yield_before

CONNECTION_CONFIG = ConnectionConfig(
    store="redis://simulated", kafka="simulated", kafka_config=None, name="site"
)


class SimulatedClock(Clock):
    """A clock that only `advance_time` moves, so no timeout expires by itself."""

    def __init__(self, redis):
        self._redis = redis
        self._seconds = 0

    def get_monotonic_seconds(self):
        return self._seconds

    def advance_time(self, seconds):
        """Move the clock forward."""
        self._seconds += seconds

    def sleep(self, seconds):
        """Block until Redis changes, because the only sleeping process polls Redis."""
        write_count = self._redis.write_count
        yield_before("sleep", wake_condition=lambda: self._redis.write_count != write_count)


class SimulatedKafkaClients(KafkaClients):
    """Uses fake clients, and manages topics directly on the fake broker."""

    def __init__(self, config, broker):
        super().__init__(config, create_client=self._create_fake_client)
        self._broker = broker

    def describe_topic(self, name):
        return TopicDescription(id="", partitions=len(self._broker.topics[name]))

    def ensure_topic(self, name, partitions, configs, replicate_like=""):
        self._broker.create_topic(name, partitions)
        return self.describe_topic(name)

    def get_topic_config(self, name, key):
        return {"cleanup.policy": "delete"}[key]

    def _create_fake_client(self, client_class, settings):
        if client_class is KafkaConsumer:
            return FakeConsumer(self._broker, settings)
        if client_class is KafkaProducer:
            return FakeProducer(self._broker)
        return FakeAdminClient(self._broker)


class SimulatedClientFactory(ClientFactory):
    """Creates clients of a `FakeRedis` and a `FakeKafka`."""

    def __init__(self, redis, kafka, faults):
        self.clock = SimulatedClock(redis)
        self._redis_client = FakeRedisClient(redis, faults)
        self._kafka = kafka

    def connect_redis(self, config):
        return RedisConnection(config.store, config.name, client=self._redis_client)

    def connect_kafka(self, config):
        return SimulatedKafkaClients(config, self._kafka)


def replace_consumer_hooks(monkeypatch, kafka):
    """Replace the functions that use private attributes of kafka-python's clients."""

    def add_connect_callback(client, callback):
        kafka.connect_callbacks.add(callback)

    monkeypatch.setattr(compat, "limit_poll_bytes", lambda *_: None)
    monkeypatch.setattr(compat, "discard_fetches", lambda consumer: None)
    monkeypatch.setattr(compat, "get_leader_epochs", lambda consumer: {})
    monkeypatch.setattr(compat, "add_connect_callback", add_connect_callback)
