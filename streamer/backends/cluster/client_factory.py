"""Construction of a cluster client's connections, which a simulation can substitute."""

from __future__ import annotations

from typing import TYPE_CHECKING

from streamer.clock import SYSTEM_CLOCK, Clock
from streamer.config import ConnectionConfig
from streamer.stores.redis.connection import RedisConnection

if TYPE_CHECKING:
    from streamer.kafka.client import KafkaClients


class ClientFactory:
    """Creates the Redis and Kafka clients. The caller closes each client that it receives.

    Attributes:
        clock: The time source for timeouts and polling.
    """

    clock: Clock = SYSTEM_CLOCK

    def connect_redis(self, config: ConnectionConfig) -> RedisConnection:
        """Connect to the Redis server at `config.store`.

        Raises:
            BadUsage: The URL is invalid.
            StreamerError: The server is unavailable or rejects the credentials.
        """
        return RedisConnection(config.store, config.name)

    def connect_kafka(self, config: ConnectionConfig) -> KafkaClients:
        """Create the Kafka clients for `config`. Each connects on its first use."""
        # Imported here for start-up time: reading a stored list does not need Kafka.
        from streamer.kafka.client import KafkaClients

        return KafkaClients(config)


DEFAULT_CLIENT_FACTORY = ClientFactory()
