"""A worker's Prometheus metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, start_http_server

from streamer.errors import StreamerError
from streamer.worker.shard_worker import WorkerStatistics

LATENCY_BUCKETS_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60, 600)


class WorkerMetrics:
    """The metrics of one worker process, accumulated over all of its assignments."""

    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self._events = self._create_counter("events", "Events routed to their shards")
        self._rejected = self._create_counter("rejected", "Events sent to the dead-letter topic")
        self._deliveries = self._create_counter("deliveries", "Rating changes applied to a fan")
        self._recomputes = self._create_counter("recomputes", "Lists computed from scratch")
        self._loads = self._create_counter("loads", "Times that the worker loaded its shards")
        self._shards = Gauge("streamer_shards", "Shards loaded", registry=self._registry)
        self._lag = Gauge("streamer_lag_records", "Unread Kafka records", registry=self._registry)
        self._latency = Histogram(
            "streamer_event_to_list_seconds",
            "Time from a step's oldest input record until its lists are stored in Redis",
            buckets=LATENCY_BUCKETS_SECONDS,
            registry=self._registry,
        )

    def start_server(self, host: str, port: int) -> None:
        """Serve the metrics over HTTP from a daemon thread.

        Args:
            host: The address to listen on.
            port: The TCP port to listen on.

        Raises:
            StreamerError: The address cannot be bound.
        """
        try:
            start_http_server(port, host, self._registry)
        except OSError as error:
            raise StreamerError(
                f"cannot serve metrics on {host}:{port}: {error.strerror}. "
                "Change --metrics-port (metrics_port) or --metrics-host (metrics_host)."
            ) from None

    def record_load(self, shard_count: int) -> None:
        """Record that the worker has loaded an assignment of `shard_count` shards."""
        self._loads.inc()
        self._shards.set(shard_count)

    def record_unload(self) -> None:
        """Record that the worker has no shards loaded."""
        self._shards.set(0)

    def record_lag(self, record_count: int) -> None:
        """Record the number of unread records in the assigned partitions."""
        self._lag.set(record_count)

    def record_statistics(self, statistics: WorkerStatistics) -> None:
        """Add a result of `ShardWorker.drain_statistics` to the totals."""
        self._events.inc(statistics.event_count)
        self._rejected.inc(statistics.rejected_count)
        self._deliveries.inc(statistics.delivery_count)
        self._recomputes.inc(statistics.recompute_count)
        for latency_ms in statistics.latencies_ms:
            self._latency.observe(latency_ms / 1000)

    def _create_counter(self, name: str, description: str) -> Counter:
        return Counter(f"streamer_{name}", description, registry=self._registry)
