"""A deployment's Kafka clients, configured to lose nothing and to fail quickly."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar, cast

from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, TopicPartition, errors
from kafka.admin import ConfigResource, ConfigResourceType

from streamer.config import ConnectionConfig
from streamer.errors import BadUsage, Unavailable
from streamer.kafka import compat
from streamer.kafka.config import DEFAULT_SETTINGS, FIXED_SETTINGS, read_config
from streamer.kafka.errors import translate_kafka_error
from streamer.kafka.shared_client import SharedClient
from streamer.kafka.topics import MAX_BATCH_BYTES, InputTopics, check_topic_id

# Kafka's special timestamps for the end and the start of a partition.
LATEST = -1
EARLIEST = -2
RETRY_TIMEOUT_SECONDS = 3
RETRY_INTERVAL_SECONDS = 0.2
CONFIRM_MARGIN_MS = 2_000  # added to the delivery timeout, which a stuck client does not enforce
FETCH_BYTES_SETTING = "max_partition_fetch_bytes"
MIN_ISR_SETTING = "min.insync.replicas"

Result = TypeVar("Result")

logging.getLogger("kafka").addHandler(logging.NullHandler())


class TopicDescription(NamedTuple):
    """A topic's metadata."""

    id: str  # "" if the broker reports none
    partitions: int
    replication_factor: int = 1


class KafkaClients:
    """An admin client and a producer that threads may share, and a factory of consumers.

    Clients connect on first use. Every method raises `Unavailable` if Kafka does not respond in
    time, and another `StreamerError` for a missing permission or an invalid setting.
    """

    def __init__(
        self,
        config: ConnectionConfig,
        *,
        create_client: Callable[[Any, Mapping[str, Any]], Any] = compat.create_client,
    ) -> None:
        """Read the settings, without connecting.

        Args:
            config: Gives the bootstrap servers and the settings file.
            create_client: Constructs a client from its class and settings.

        Raises:
            BadUsage: No bootstrap server is given, or the settings file is invalid.
        """
        self._create_client = create_client
        self._overrides = read_config(config.kafka_config) if config.kafka_config else {}
        self.address = config.kafka or self._overrides.get("bootstrap_servers")
        if not self.address:
            raise BadUsage(
                "this needs Kafka: pass --kafka HOST:PORT (kafka=) or set STREAMER_KAFKA"
            )
        self._admin = SharedClient(lambda: self._connect_client(KafkaAdminClient))
        self._producer = SharedClient(lambda: self._connect_client(KafkaProducer))
        # It only looks up offsets, which runs on its network thread, so threads may share it.
        self._offset_consumer = SharedClient(
            lambda: self.create_consumer(isolation_level="read_uncommitted")
        )

    @contextmanager
    def borrow_admin(self, operation: str = "Delete", topic: str = "") -> Iterator[Any]:
        """Yield the admin client. The parameters are those of `translate_errors`."""
        with self.translate_errors(operation, topic), self._admin.borrow_client() as admin:
            yield admin

    @contextmanager
    def borrow_producer(self) -> Iterator[Any]:
        """Yield the producer. A failure replaces it, so that abandoned sends are not retried."""
        with self.translate_errors("Write"), self._producer.borrow_client() as producer:
            yield producer

    def create_consumer(self, *, fetch_factor: int = 1, **overrides: Any) -> Any:
        """A new consumer with some settings overridden. Close it with `compat.close_client`.

        `fetch_factor` multiplies the default of `max_partition_fetch_bytes`.
        """
        if FETCH_BYTES_SETTING not in self._overrides:
            default_bytes = KafkaConsumer.DEFAULT_CONFIG[FETCH_BYTES_SETTING]
            overrides[FETCH_BYTES_SETTING] = fetch_factor * default_bytes
        return self._connect_client(KafkaConsumer, **overrides)

    def close(self) -> None:
        """Close the shared clients. They are created again on the next use."""
        self._producer.close()
        self._admin.close()
        self._offset_consumer.close()

    @contextmanager
    def translate_errors(self, operation: str = "Read", topic: str = "") -> Iterator[None]:
        """Re-raise kafka-python's errors as `StreamerError`s.

        Args:
            operation: The ACL operation to name if authorization fails.
            topic: The topic to name with it, if known.
        """
        try:
            yield
        except errors.KafkaError as error:
            raise translate_kafka_error(
                error,
                address=str(self.address),
                operation=operation,
                topic=topic,
                has_config_file=bool(self._overrides),
            ) from None

    def describe_topic(self, name: str) -> TopicDescription | None:
        """The topic's metadata, or None if it does not exist."""

        def request_description(admin: Any) -> TopicDescription | None:
            [metadata] = admin.describe_topics([name])
            if metadata["error_code"] == errors.UnknownTopicOrPartitionError.errno:
                return None
            if metadata["error_code"]:
                raise errors.for_code(metadata["error_code"])()
            replica_counts = [len(entry["replica_nodes"]) for entry in metadata["partitions"]]
            return TopicDescription(
                id=str(metadata.get("topic_id") or ""),
                partitions=len(replica_counts),
                # A partition that is being reassigned lists its old and its new replicas.
                replication_factor=min(replica_counts, default=1),
            )

        return self._call_with_retry(request_description, name)

    def get_topic_config(self, name: str, key: str) -> str | None:
        """The effective value of the topic setting `key`, or None without DescribeConfigs."""
        resources = [ConfigResource(ConfigResourceType.TOPIC, name, {key: None})]
        response = self._call_with_retry(
            lambda admin: admin.describe_configs(resources, config_filter="all")
        )
        return cast(str | None, response["topic"][name].get(key, {}).get("value"))

    def require_topic(self, name: str) -> TopicDescription:
        """The topic's metadata.

        Raises:
            Unavailable: The topic does not appear within `RETRY_TIMEOUT_SECONDS`. A new topic
                reaches each broker separately.
        """
        deadline = time.monotonic() + RETRY_TIMEOUT_SECONDS
        while not (description := self.describe_topic(name)):
            if time.monotonic() > deadline:
                raise Unavailable(
                    f"Kafka at {self.address} has no topic {name}: "
                    "check that --kafka names the deployment's cluster"
                )
            time.sleep(RETRY_INTERVAL_SECONDS)
        return description

    def ensure_topic(
        self, name: str, partitions: int, configs: Mapping[str, object], replicate_like: str = ""
    ) -> TopicDescription:
        """Create the topic unless it exists, and return its metadata.

        Args:
            name: The topic.
            partitions: The partition count of a new topic.
            configs: The settings of a new topic.
            replicate_like: A topic whose replication factor and min.insync.replicas apply where
                they exceed the broker's defaults.
        """
        if description := self.describe_topic(name):
            return description
        config_texts = {key: str(value) for key, value in configs.items()}
        options: dict[str, Any] = {"num_partitions": partitions, "configs": config_texts}
        factor = self.require_topic(replicate_like).replication_factor if replicate_like else 1
        if factor > 1:
            # A dry run reports the broker's defaults, given the DescribeConfigs permission.
            defaults = self._create_topic(name, options, validate_only=True)
            default_configs = defaults.get("configs") or {}
            default_min_isr = int(default_configs.get(MIN_ISR_SETTING, {}).get("value") or 1)
            min_isr = min(factor, int(self.get_topic_config(replicate_like, MIN_ISR_SETTING) or 1))
            options["replication_factor"] = max(factor, defaults.get("replication_factor", 1))
            if min_isr > default_min_isr:
                config_texts[MIN_ISR_SETTING] = str(min_isr)
        self._create_topic(name, options)
        with self.borrow_admin("Describe", name) as admin:
            admin.wait_for_topics([name])
        return self.require_topic(name)

    def delete_topic(self, name: str) -> None:
        """Delete the topic if it exists.

        Raises:
            StreamerError: The topic remains.
        """
        # With delete.topic.enable=false, deleting a missing topic is an error too.
        if self.describe_topic(name):
            with self.borrow_admin("Delete", name) as admin:
                [result] = admin.delete_topics([name], raise_errors=False)["topics"]
                self._check_result(result, "delete", errors.UnknownTopicOrPartitionError)

    def fetch_offsets(
        self, topic: str, partitions: Iterable[int], timestamp: int = LATEST
    ) -> dict[int, int]:
        """Look up an offset in each of `partitions`.

        Args:
            topic: The topic.
            partitions: Its partitions to query.
            timestamp: `LATEST`, `EARLIEST`, or a time in milliseconds.

        Returns:
            By partition: its end, its start, or its first offset from that time on, which is
            its end if no record is that recent.
        """
        request = {TopicPartition(topic, partition): timestamp for partition in partitions}
        if not request:
            return {}
        response = self._call_with_retry(lambda admin: admin.list_partition_offsets(request), topic)
        offsets = {key.partition: entry.offset for key, entry in response.items()}
        if unmatched := [partition for partition, offset in offsets.items() if offset < 0]:
            offsets |= self.fetch_offsets(topic, unmatched)
        return offsets

    def fetch_end_offsets(self, topic: str) -> dict[int, int]:
        """The end offset of every partition that the topic has now."""
        return self.fetch_offsets(topic, range(self.require_topic(topic).partitions))

    def fetch_input_offsets(self, inputs: InputTopics, timestamp: int = LATEST) -> dict[int, int]:
        """The result of `fetch_offsets` for every partition of `inputs`, by input partition."""
        offsets = {}
        for topic in inputs.get_names():
            partitions = range(self.require_topic(topic).partitions)
            for partition, offset in self.fetch_offsets(topic, partitions, timestamp).items():
                offsets[inputs.get_input_partition(topic, partition)] = offset
        return offsets

    def fetch_input_partitions(self, inputs: InputTopics, ratings_topic_id: str) -> list[int]:
        """The input partitions that exist now.

        Raises:
            StreamerError: A topic was recreated since its id was stored.
        """
        loaded_ids = {inputs.ratings: ratings_topic_id}
        if inputs.source:
            loaded_ids[inputs.source.name] = inputs.source.id
        partitions = []
        for topic, loaded_id in loaded_ids.items():
            description = self.require_topic(topic)
            check_topic_id(topic, loaded_id=loaded_id, current_id=description.id)
            first_partition = inputs.get_input_partition(topic, 0)
            partitions += list(range(first_partition, first_partition + description.partitions))
        return partitions

    def fetch_end_offsets_quickly(self, topic: str) -> dict[int, int]:
        """Like `fetch_end_offsets`, in one round trip instead of three.

        It uses the producer's cached metadata, which may lack a partition that was just added.
        """
        with self.borrow_producer() as producer:
            partitions = [TopicPartition(topic, index) for index in producer.partitions_for(topic)]
        with self.translate_errors("Write", topic), self._offset_consumer.borrow_client() as client:
            end_offsets = client.end_offsets(partitions, timeout_ms=RETRY_TIMEOUT_SECONDS * 1000)
        return {key.partition: offset for key, offset in end_offsets.items()}

    def confirm_sends(self, topic: str, futures: Iterable[Any]) -> list[int]:
        """Wait for acknowledgements, inside `borrow_producer`. `flush` would ignore failed sends.

        Args:
            topic: The records' topic, for error messages.
            futures: The results of `producer.send`.

        Returns:
            The records' offsets.
        """
        settings = DEFAULT_SETTINGS | self._overrides
        timeout_seconds = (settings["delivery_timeout_ms"] + CONFIRM_MARGIN_MS) / 1000
        try:
            return [future.get(timeout_seconds).offset for future in futures]
        except (errors.MessageSizeTooLargeError, errors.RecordListTooLargeError):
            raise Unavailable(
                f"Kafka at {self.address} rejected a record as too large for {topic}: "
                f"set that topic's max.message.bytes to {MAX_BATCH_BYTES}"
            ) from None

    def _connect_client(self, client_class: Any, **overrides: Any) -> Any:
        servers = [server.strip() for server in str(self.address).split(",")]
        settings = DEFAULT_SETTINGS | self._overrides | FIXED_SETTINGS
        settings["bootstrap_servers"] = servers
        supported = {key: settings[key] for key in settings if key in client_class.DEFAULT_CONFIG}
        with self.translate_errors():
            try:
                return self._create_client(client_class, supported | overrides)
            except (ValueError, TypeError, AssertionError, OSError) as error:
                raise BadUsage(f"invalid Kafka client settings: {error}") from None

    def _call_with_retry(self, request: Callable[[Any], Result], topic: str = "") -> Result:
        """The admin client itself does not retry after a leader change or a broker restart."""
        deadline = time.monotonic() + RETRY_TIMEOUT_SECONDS
        with self.translate_errors("Describe", topic):
            while True:
                try:
                    with self._admin.borrow_client() as admin:
                        return request(admin)
                except errors.KafkaError as error:
                    if not error.retriable or time.monotonic() > deadline:
                        raise
                time.sleep(RETRY_INTERVAL_SECONDS)

    def _create_topic(
        self, name: str, options: Mapping[str, Any], *, validate_only: bool = False
    ) -> dict[str, Any]:
        with self.borrow_admin("Create", name) as admin:
            response = admin.create_topics(
                {name: options}, validate_only=validate_only, raise_errors=False
            )
            [result] = response["topics"]
            self._check_result(result, "create", errors.TopicAlreadyExistsError)
        return cast(dict[str, Any], result)

    def _check_result(self, result: Mapping[str, Any], action: str, ignored_error: type) -> None:
        """Raise the error in one topic's result of an admin request."""
        error_class = errors.for_code(result["error_code"])
        if issubclass(error_class, errors.AuthorizationError):
            raise error_class()
        if error_class not in (errors.NoError, ignored_error):
            reason = result.get("error_message") or error_class.__name__
            raise Unavailable(f"Kafka at {self.address} cannot {action} {result['name']}: {reason}")
