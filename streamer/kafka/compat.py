"""Workarounds that use kafka-python's private API. Its version is pinned for this module.

Each function states the condition under which it can be removed.
"""

import logging
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any, cast
from weakref import WeakSet

from kafka import KafkaConsumer, KafkaProducer, errors

CLOSE_TIMEOUT_SECONDS = 2
MAX_POLL_BYTES = 4 * 2**20
MAX_REASON_LENGTH = 200

_producers: WeakSet[Any] = WeakSet()


def _disable_inherited_producers() -> None:
    """Keep a forked child from flushing the parent's records at exit, with no sender thread.

    Remove when kafka-python's exit handler checks the process id.
    """
    for producer in _producers:
        producer._closed = True


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=_disable_inherited_producers)


class BootstrapError(errors.KafkaError):  # type: ignore[misc]
    """The first connection failed. The message gives the reason."""


class _ConnectionErrorCollector(logging.Handler):
    """Collects connection errors from the client's log, since a failed bootstrap only times out."""

    def __init__(self) -> None:
        super().__init__()
        self._errors: list[Exception] = []

    def emit(self, record: logging.LogRecord) -> None:
        self._errors += [value for value in record.args or () if isinstance(value, Exception)]

    def build_error(self, *, uses_sasl: bool) -> Exception:
        """The error of the first attempt. The deadline interrupts the last one."""
        causes = [
            error for error in self._errors if not isinstance(error, errors.KafkaTimeoutError)
        ]
        reason = str(causes[0]).removeprefix("KafkaConnectionError: ") if causes else "no answer"
        # A broker disconnects after a failed login, and over TLS the client misses the response.
        if uses_sasl and (reason == "socket disconnected" or "SaslAuthenticationFailed" in reason):
            return cast(Exception, errors.SaslAuthenticationFailedError())
        return BootstrapError(reason[:MAX_REASON_LENGTH])


def create_client(client_class: Any, settings: Mapping[str, Any]) -> Any:
    """Construct a client, leaving no network thread behind if that fails.

    Remove when the constructors clean up after themselves and report why a bootstrap failed.

    Args:
        client_class: `KafkaProducer`, `KafkaConsumer` or `KafkaAdminClient`.
        settings: Keyword arguments of its constructor.

    Raises:
        BootstrapError: No broker could be reached.
        SaslAuthenticationFailedError: The broker rejected the credentials.
    """
    network_clients = []
    collector = _ConnectionErrorCollector()
    logger = logging.getLogger("kafka.net.manager")

    def create_network_client(**config: Any) -> Any:
        network_clients.append(client_class.DEFAULT_CONFIG["kafka_client"](**config))
        return network_clients[-1]

    logger.addHandler(collector)
    try:
        client = client_class(**settings, kafka_client=create_network_client)
        if client_class is KafkaProducer:
            _producers.add(client)
        for network_client in network_clients:
            _reset_metadata_backoff(network_client)
        return client
    except BaseException as error:
        for network_client in network_clients:
            network_client.close()
        if isinstance(error, errors.KafkaTimeoutError):
            uses_sasl = "SASL" in settings.get("security_protocol", "")
            raise collector.build_error(uses_sasl=uses_sasl) from None
        raise
    finally:
        logger.removeHandler(collector)


def _reset_metadata_backoff(network_client: Any) -> None:
    """Let the first request for a topic's metadata follow the bootstrap at once, not after 100 ms.

    Remove when `retry_backoff_ms` applies to metadata requests.
    """
    network_client._manager.cluster._last_refresh_ms = 0


def close_client(client: Any) -> None:
    """Close any client within a few seconds. A producer's unconfirmed records are dropped.

    Remove when `close` stops the client's threads even if it times out.
    """
    with suppress(errors.KafkaError):
        if isinstance(client, KafkaProducer):
            # With records pending, `close(0)` raises before it has stopped the sender.
            client._sender.force_close()
            client._sender.join(CLOSE_TIMEOUT_SECONDS)
            client.close(timeout=0)
        elif isinstance(client, KafkaConsumer):
            try:
                client.close(timeout_ms=CLOSE_TIMEOUT_SECONDS * 1000)
            finally:
                client._client.close()
        else:
            client.close()


def make_joins_blocking(consumer: Any) -> None:
    """Make a poll that starts a group join wait until the join has finished.

    Remove when a join that outlasts its poll is neither discarded nor stuck, as it is in 3.0.13.
    """
    join_group = consumer._coordinator.ensure_active_group
    consumer._coordinator.ensure_active_group = lambda timeout_ms=None: join_group(None)


def limit_poll_bytes(consumer: Any, max_bytes: int = MAX_POLL_BYTES) -> None:
    """End each poll with the record that reaches `max_bytes`, after decompression.

    The client's own limits count compressed bytes. It decompresses one batch at a time, so
    the rest of a fetch stays compressed until a later poll. Remove when the consumer has a
    limit on decompressed bytes.
    """
    fetcher = consumer._fetcher
    append_records = fetcher._append
    remaining_bytes = max_bytes

    class BoundedPartitionRecords(fetcher.PartitionRecords):  # type: ignore[misc,name-defined]
        def take(self, n: int | None = None) -> list[Any]:
            nonlocal remaining_bytes
            records = []
            for record in islice(self.record_iterator, n):
                records.append(record)
                remaining_bytes -= (
                    record.serialized_key_size
                    + record.serialized_value_size
                    + record.serialized_header_size
                )
                if remaining_bytes <= 0:
                    break
            return records

    def append_bounded(drained: Any, part: Any, max_records: int, update_offsets: bool) -> int:
        nonlocal remaining_bytes
        if not drained:  # a new poll
            remaining_bytes = max_bytes
        record_count: int = append_records(drained, part, max_records, update_offsets)
        return record_count if remaining_bytes > 0 else max_records  # which ends the poll

    fetcher.PartitionRecords = BoundedPartitionRecords
    fetcher._append = append_bounded


def add_connect_callback(client: Any, callback: Callable[[], None]) -> None:
    """Call `callback` for each new connection of a consumer or producer, before its first request.

    The callback runs on the client's network thread. Remove when clients report reconnects.
    """
    manager = (client._sender if isinstance(client, KafkaProducer) else client)._client._manager
    build_transport = manager._build_transport

    async def build_and_notify(*arguments: Any, **keywords: Any) -> Any:
        transport = await build_transport(*arguments, **keywords)
        callback()
        return transport

    manager._build_transport = build_and_notify


def get_leader_epochs(consumer: Any) -> dict[Any, int | None]:
    """Return the leader epoch of each assigned partition, from the consumer's cached metadata.

    Remove when the consumer exposes its metadata.
    """
    get_epoch = consumer._cluster.leader_epoch_for_partition
    return {partition: get_epoch(partition) for partition in consumer.assignment()}


def discard_fetches(consumer: Any) -> None:
    """Discard the records that are fetched but not yet polled.

    Remove when `seek` to the current position discards them.
    """
    consumer._fetcher._completed_fetches.clear()
    consumer._fetcher.close()  # empties its other buffers, and leaves it usable
