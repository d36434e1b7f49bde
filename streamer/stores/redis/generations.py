"""The registry of generations, with which a load deletes the data of an interrupted one."""

from importlib.resources import files
from itertools import islice

import msgspec

from streamer.stores.redis.commands import MAX_KEYS_PER_COMMAND
from streamer.stores.redis.connection import Deployment, RedisConnection

ACTIVATE = (files(__package__) / "activate.lua").read_text()


class GenerationRegistry:
    """Tracks the generations that have keys in Redis.

    Only the load that started last may activate its generation, so it can safely delete every
    other inactive one.
    """

    def __init__(self, connection: RedisConnection) -> None:
        self._connection = connection
        self._client = connection.client
        # The hash tag puts these keys in the deployment pointer's slot of a Redis Cluster.
        prefix = f"{connection.name}:{{{connection.deployment_key}}}"
        self._generations_key = f"{prefix}:generations"
        self._latest_key = f"{prefix}:latest"

    def register_generation(self, generation: str) -> set[str]:
        """Record that the latest load is creating `generation`.

        Returns:
            The earlier generations that are inactive and can no longer be activated.
        """
        with self._connection.translate_errors():
            members = self._client.smembers(self._generations_key)
            self._client.set(self._latest_key, generation)
            self._client.sadd(self._generations_key, generation)
        abandoned_generations = {member.decode() for member in members}
        if active_deployment := self._connection.read_deployment():
            abandoned_generations.discard(active_deployment.generation)
        return abandoned_generations

    def activate_deployment(self, deployment: Deployment) -> bool:
        """Point clients and workers to `deployment`. Return False if a later load has started."""
        keys = (self._latest_key, self._connection.deployment_key)
        arguments = (deployment.generation, msgspec.json.encode(deployment))
        with self._connection.translate_errors():
            return bool(self._client.eval(ACTIVATE, len(keys), *keys, *arguments))

    def delete_keys(self, generation: str) -> None:
        """Delete every key of `generation`."""
        pattern = f"{self._connection.name}:{generation}:*"
        with self._connection.translate_errors():
            keys = self._client.scan_iter(pattern, count=MAX_KEYS_PER_COMMAND)
            while chunk := list(islice(keys, MAX_KEYS_PER_COMMAND)):
                self._client.unlink(*chunk)

    def unregister_generation(self, generation: str) -> None:
        """Remove `generation` from the registry, once its data is deleted."""
        with self._connection.translate_errors():
            self._client.srem(self._generations_key, generation)
