"""The HTTP server's Prometheus metrics."""

from functools import cache
from time import perf_counter

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from starlette.types import ASGIApp, Message, Receive, Scope, Send

LATENCY_BUCKETS_SECONDS = (0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1, 2.5, 10)


class HttpMetrics:
    """The metrics of one server, in a registry of their own.

    Attributes:
        written_records: Counts the records that were written.
        get_latency_histogram: Returns the histogram for an operation id and a status code.
    """

    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self.written_records = Counter(
            "streamer_http_records", "Records written", registry=self._registry
        )
        latency_histogram = Histogram(
            "streamer_http_request_seconds",
            "Time from receiving a request's headers to the end of its response",
            ["operation", "status"],
            buckets=LATENCY_BUCKETS_SECONDS,
            registry=self._registry,
        )
        self.get_latency_histogram = cache(latency_histogram.labels)

    def render_text(self) -> bytes:
        """Return all metrics in Prometheus's text exposition format."""
        return generate_latest(self._registry)


class MetricsMiddleware:
    """Records the latency of each request.

    The label is the operation id, never the path, which would expose user ids and make the number
    of series unbounded.
    """

    def __init__(self, app: ASGIApp, metrics: HttpMetrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_seconds = perf_counter()
        status_code = 500

        async def send_and_record_status(message: Message) -> None:
            nonlocal status_code
            status_code = message.get("status", status_code)
            await send(message)

        try:
            await self._app(scope, receive, send_and_record_status)
        finally:
            operation_id = scope.get("operation", "other")
            histogram = self._metrics.get_latency_histogram(operation_id, status_code)
            histogram.observe(perf_counter() - start_seconds)
