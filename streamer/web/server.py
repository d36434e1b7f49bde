"""The HTTP server. It listens on a non-loopback address only if an API key is set."""

import os
import socket
import sys
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from ipaddress import ip_address

import uvicorn

from streamer.backends.base import Backend
from streamer.errors import BadUsage, StreamerError
from streamer.formatting import format_value
from streamer.validation.options import validate_integer
from streamer.web.api_keys import API_KEY_VARIABLE, ApiKeys
from streamer.web.app import create_app
from streamer.web.async_backend import AsyncBackend
from streamer.web.protocol import LimitedHttpProtocol

MAX_PORT = 65_535
SHUTDOWN_TIMEOUT_SECONDS = 10


def serve_http(backend: Backend, host: str, port: int, ready: Callable[[str], object]) -> None:
    """Serve the HTTP API and the console until SIGINT or SIGTERM.

    Args:
        backend: The deployment to serve. The caller closes it.
        host: The name or address to listen on.
        port: The TCP port, or 0 for any free port.
        ready: Called with the server's URL once the socket is listening and `backend` is warm.

    Raises:
        BadUsage: `port` or an API key is invalid, or `host` is not loopback and no key is set.
        StreamerError: The address cannot be resolved or bound.
    """
    api_keys = ApiKeys(os.environ)
    port = validate_integer(port, "port", minimum=0, maximum=MAX_PORT)
    with (
        _open_listener(host, port, allow_remote=bool(api_keys)) as listener,
        closing(AsyncBackend(backend)) as async_backend,
        suppress(KeyboardInterrupt),
    ):
        backend.warm_up()
        protocol = partial(LimitedHttpProtocol, timers={}, max_connections=_get_max_connections())
        config = uvicorn.Config(
            create_app(async_backend, api_keys),
            http=protocol,  # type: ignore[arg-type]
            ws="none",
            lifespan="off",
            log_level="warning",
            access_log=False,  # paths contain user ids, which `forget` could not erase from a log
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
        )
        ready(_format_url(listener))
        uvicorn.Server(config).run([listener])


def _get_max_connections() -> int:
    """Return the connection limit. A quarter of the descriptors is for the store and `accept`."""
    descriptor_limit = -1 if sys.platform == "win32" else os.sysconf("SC_OPEN_MAX")
    return descriptor_limit * 3 // 4 if descriptor_limit > 0 else sys.maxsize


def _open_listener(host: str, port: int, *, allow_remote: bool) -> socket.socket:
    try:
        address_infos = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(address_infos)  # prefers IPv4 if `host` has both families
        if not allow_remote and not ip_address(address[0]).is_loopback:
            raise BadUsage(
                f"the host {format_value(host)} is reachable from other machines: set "
                f"{API_KEY_VARIABLE} to a long secret, or serve on 127.0.0.1"
            )
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise StreamerError(
            f"cannot listen on {host}:{port}: {error}. "
            "Choose another --host or --port (host=, port=)"
        ) from None


def _format_url(listener: socket.socket) -> str:
    address, port, *_ = listener.getsockname()
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
