"""Connection settings, resolved from arguments and environment variables."""

import os
import re

import msgspec

from streamer.errors import BadUsage
from streamer.formatting import format_value
from streamer.types import FilePath

MEMORY_STORE = ":memory:"
DEFAULT_STORE = "streamer.db"
DEFAULT_NAME = "streamer"
MAX_NAME_LENGTH = 100


class ConnectionConfig(msgspec.Struct, frozen=True):
    """The location of a deployment.

    Attributes:
        store: A SQLite path, `:memory:`, or a Redis URL.
        kafka: Kafka's bootstrap servers, separated by commas.
        kafka_config: The path of a file of Kafka client settings.
        name: The prefix of the deployment's Redis keys and Kafka topics.
    """

    store: str
    kafka: str | None
    kafka_config: str | None
    name: str

    @property
    def is_cluster(self) -> bool:
        """Whether the deployment runs on Kafka and Redis rather than embedded."""
        return self.store.startswith(("redis://", "rediss://"))

    def __repr__(self) -> str:
        return "ConnectionConfig(...)"  # the store's URL may contain a password


class SourceTopic(msgspec.Struct, frozen=True):
    """A topic that a deployment reads and never writes.

    Attributes:
        name: The topic's name.
        id: Kafka's id of the topic, which changes if it is recreated.
        schema_registry: The URL of the registry of its records' schemas, or "".
        may_be_compacted: Whether Kafka may remove a record from the middle of a partition.
    """

    name: str = msgspec.field(name="name")
    id: str = msgspec.field(name="id")
    schema_registry: str = msgspec.field(name="schema_registry", default="")
    may_be_compacted: bool = msgspec.field(name="may_be_compacted", default=False)


def resolve_connection(
    store: FilePath | None, kafka: str | None, kafka_config: FilePath | None, name: str | None
) -> ConnectionConfig:
    """Resolve each setting from its argument, else its environment variable, else its default.

    Args:
        store: Overrides `STREAMER_STORE`.
        kafka: Overrides `STREAMER_KAFKA`.
        kafka_config: Overrides `STREAMER_KAFKA_CONFIG`.
        name: Overrides `STREAMER_NAME`.

    Returns:
        The settings. For an embedded store, `~` is expanded and the Kafka settings are None.

    Raises:
        BadUsage: A setting is invalid, or Kafka settings accompany an embedded store.
    """
    # An empty string usually comes from an unset shell variable, and must not select the default.
    if store == "":
        raise BadUsage("--store (store=) cannot be empty")
    if name == "":
        raise BadUsage("--name (name=) cannot be empty")
    config = ConnectionConfig(
        store=os.fspath(store or os.getenv("STREAMER_STORE") or DEFAULT_STORE),
        kafka=kafka or os.getenv("STREAMER_KAFKA") or None,
        kafka_config=os.fspath(kafka_config or os.getenv("STREAMER_KAFKA_CONFIG") or "") or None,
        name=validate_name(name or os.getenv("STREAMER_NAME") or DEFAULT_NAME, "--name (name=)"),
    )
    if config.is_cluster:
        return config
    if "://" in config.store:  # not echoed, because a URL may contain a password
        raise BadUsage(
            "--store (store=) must be a file path, :memory:, or a redis:// or rediss:// URL"
        )
    # An explicit embedded store overrides a cluster that is configured in the environment.
    if kafka or kafka_config or (not store and (config.kafka or config.kafka_config)):
        raise BadUsage(
            "Kafka settings need a cluster, but the store is embedded. "
            "Set --store (store=) to a redis:// URL, or remove the Kafka settings."
        )
    return ConnectionConfig(
        store=os.path.expanduser(config.store), kafka=None, kafka_config=None, name=config.name
    )


def validate_name(name: str, parameter: str) -> str:
    """Check that the name of a deployment or a model is safe in Redis keys and Kafka topics.

    Args:
        name: The value to check.
        parameter: How the error message refers to the value.

    Returns:
        `name`, unchanged.

    Raises:
        BadUsage: The name is too long or contains an invalid character.
    """
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]*", name) or len(name) > MAX_NAME_LENGTH:
        raise BadUsage(
            f"{parameter}: the name must be up to {MAX_NAME_LENGTH} letters, digits, _ . or -, "
            f"starting with a letter or a digit, got {format_value(name)}"
        )
    return name
