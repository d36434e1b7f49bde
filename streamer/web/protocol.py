"""uvicorn's HTTP protocol, with the timeouts and the header size limit that it lacks."""

import asyncio
from collections import deque
from http import HTTPStatus
from typing import Any

from msgspec import json
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from streamer.web.responses import Problem

CLIENT_TIMEOUT_SECONDS = 10
MAX_HEADER_BYTES = 65_536
MAX_PIPELINED_REQUESTS = 1000
CHUNK_BYTES = 16_384  # input is parsed, and the progress of a body is measured, in this unit


class LimitedHttpProtocol(HttpToolsProtocol):
    """One connection. It has a timer whenever the server is waiting for the client.

    The public methods are callbacks of asyncio, httptools and uvicorn.

    Args:
        timers: The running timers of all connections of the server, oldest first.
        max_connections: Above this count, a new connection evicts the one with the oldest timer.
        **uvicorn_arguments: Passed to `HttpToolsProtocol`.
    """

    def __init__(
        self,
        *,
        timers: dict["LimitedHttpProtocol", asyncio.TimerHandle],
        max_connections: int,
        **uvicorn_arguments: Any,
    ) -> None:
        super().__init__(**uvicorn_arguments)
        self._timers = timers
        self._max_connections = max_connections
        self._header_bytes = 0  # includes the request line, chunk extensions and trailers
        self._body_bytes = 0  # since the timer started
        self._pending_cycles: deque[RequestResponseCycle] = deque()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        """Start the timer, and evict a connection if there are too many."""
        super().connection_made(transport)
        self._start_timer()
        if len(self.connections) > self._max_connections:
            oldest_connection = next(iter(self._timers))
            oldest_connection._expire_connection()

    def connection_lost(self, exc: Exception | None) -> None:
        """Cancel the timer, and mark every pending request as disconnected."""
        self._cancel_timer()
        for cycle in self._pending_cycles:  # uvicorn marks only the last pipelined one
            cycle.disconnected = True
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        """Parse `data` in chunks, and enforce the header and pipeline limits after each."""
        was_idle = self.timeout_keep_alive_task is not None
        for start in range(0, len(data), CHUNK_BYTES):
            chunk = data[start : start + CHUNK_BYTES]
            self._header_bytes += len(chunk)
            super().data_received(chunk)
            if self._header_bytes > MAX_HEADER_BYTES:
                message = f"the request line and headers exceed {MAX_HEADER_BYTES:,} bytes"
                self._reject_request(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, message)
            elif len(self.pipeline) > MAX_PIPELINED_REQUESTS:
                self.transport.abort()
            if self.transport.is_closing():
                return
        if self._is_processing():
            self._cancel_timer()
        elif was_idle or self._body_bytes >= CHUNK_BYTES:
            self._start_timer()

    def on_headers_complete(self) -> None:
        """Reset the header size, and record the request as pending."""
        self._header_bytes = 0
        super().on_headers_complete()
        self._pending_cycles.append(self.cycle)

    def on_body(self, body: bytes) -> None:
        """Count `body` as progress towards extending the timeout."""
        self._header_bytes = 0
        if not self.cycle.response_complete:  # a rejected body does not extend the timeout
            self._body_bytes += len(body)
        super().on_body(body)

    def on_response_complete(self) -> None:
        """Start the keep-alive timer, unless a pipelined request is ready."""
        self._pending_cycles.popleft()
        super().on_response_complete()
        if not self._is_processing():
            self._start_timer(idle_seconds=self.timeout_keep_alive)

    def pause_writing(self) -> None:
        """Start the timer, because the client is not reading its response."""
        super().pause_writing()
        self._start_timer()

    def resume_writing(self) -> None:
        """Cancel the timer, unless the server is still waiting for a request."""
        super().resume_writing()
        if self._is_processing():
            self._cancel_timer()

    def _is_processing(self) -> bool:
        """Return whether the application has a complete request and can write its response."""
        if self.cycle is None or self.cycle.response_complete or self.flow.write_paused:
            return False
        return bool(self.pipeline) or not self.cycle.more_body

    def _start_timer(self, idle_seconds: float = 0) -> None:
        self._cancel_timer()
        self._body_bytes = 0
        timeout_seconds = idle_seconds + CLIENT_TIMEOUT_SECONDS
        self._timers[self] = self.loop.call_later(timeout_seconds, self._expire_connection)

    def _cancel_timer(self) -> None:
        if timer := self._timers.pop(self, None):
            timer.cancel()

    def _expire_connection(self) -> None:
        self._cancel_timer()
        if self.timeout_keep_alive_task is None:
            self._reject_request(HTTPStatus.REQUEST_TIMEOUT, "timed out reading the request")
        else:
            self.transport.abort()  # idle: there is no request to answer

    def _reject_request(self, status: HTTPStatus, message: str) -> None:
        if self.transport.is_closing() or self.transport.get_write_buffer_size():
            self.transport.abort()  # `close` would wait for the client to read
            return
        body = json.encode(Problem(message))
        header = (
            f"HTTP/1.1 {status.value} {status.phrase}\r\ncontent-type: application/json\r\n"
            f"content-length: {len(body)}\r\nconnection: close\r\n\r\n"
        )
        self.transport.write(header.encode() + body)
        self.transport.close()
        self._start_timer()
