"""One Kafka client shared between threads, with reference counting."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Lock
from typing import Any

from streamer.kafka.compat import close_client


class SharedClient:
    """A client that is created on first use, and created again after a failure."""

    def __init__(self, create_client: Callable[[], Any]) -> None:
        self._create_client = create_client
        self._lock = Lock()
        self._current_client: Any = None
        # A reference for each borrower, and one for being the current client.
        self._reference_counts: dict[Any, int] = {}

    @contextmanager
    def borrow_client(self) -> Iterator[Any]:
        """Yield the client. If the block raises, the next borrower gets a new one."""
        client = self._acquire_client()
        try:
            yield client
        except BaseException:
            self._retire_client(client)
            raise
        finally:
            self._release_client(client)

    def close(self) -> None:
        """Close the client once the threads that have borrowed it are done."""
        self._retire_client(self._current_client)

    def _acquire_client(self) -> Any:
        with self._lock:
            if client := self._current_client:
                self._reference_counts[client] += 1
                return client
        # Connect outside the lock, or the threads' timeouts would add up during an outage.
        client = self._create_client()
        with self._lock:
            self._current_client = self._current_client or client
            self._reference_counts[client] = 2 if client is self._current_client else 1
        return client

    def _retire_client(self, client: Any) -> None:
        with self._lock:
            if client is None or client is not self._current_client:
                return
            self._current_client = None
        self._release_client(client)

    def _release_client(self, client: Any) -> None:
        with self._lock:
            self._reference_counts[client] -= 1
            if self._reference_counts[client]:
                return
            del self._reference_counts[client]
        close_client(client)
