"""Access control: a bearer token or, without an API key, direct same-origin loopback requests."""

import re
from functools import lru_cache
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from streamer.web.api_keys import API_KEY_VARIABLE, ApiKeys
from streamer.web.responses import build_error_response
from streamer.web.scopes import ALL_SCOPES

PUBLIC_PATHS = frozenset({"/", "/healthz", "/readyz"})
STATIC_PATH = "/static"
PROXY_HEADER_PATTERN = re.compile(
    rb"via|(x-)?forwarded(-.*)?|x-(original|envoy|proxy)-.*|.*-(real|client|connecting)-ip"
    rb"|client-ip|cdn-loop|x-amzn-trace-id|x-varnish"
)

Headers = dict[bytes, bytes]  # by lowercase name


class AuthMiddleware:
    """Rejects unauthenticated requests, except to `PUBLIC_PATHS` and to static files.

    Args:
        app: The application that handles the other requests. It enforces `get_granted_scopes`.
        api_keys: The valid bearer tokens. If there are none, a request has all scopes, but is
            rejected if it is cross-site or appears to come through a proxy.
    """

    def __init__(self, app: ASGIApp, api_keys: ApiKeys) -> None:
        self._app = app
        self._api_keys = api_keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Authorize and route the undecoded path, so that %2F in an id is not a separator.
        path = scope["raw_path"].decode("latin-1")
        scope["path"] = path
        error_response = None
        if path not in PUBLIC_PATHS and not path.startswith(STATIC_PATH + "/"):
            error_response = self._authenticate_request(scope)
        await (error_response or self._app)(scope, receive, send)

    def _authenticate_request(self, scope: Scope) -> Response | None:
        """Record the request's granted scopes, and return an error response if it is rejected."""
        headers = dict(scope["headers"])
        if not self._api_keys:
            scope["auth"] = ALL_SCOPES
            return _check_origin(headers) or _check_direct_request(headers, scope["http_version"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        scope["auth"] = self._api_keys.get_scopes(token.strip())
        if scheme.lower() == b"bearer" and scope["auth"]:
            return None
        message = "the API key is missing or invalid: send `Authorization: Bearer KEY`"
        return build_error_response(message, 401, {"WWW-Authenticate": "Bearer"})


def get_granted_scopes(request: Request) -> frozenset[str]:
    """Return the scopes that `AuthMiddleware` granted. A request to a public path has none."""
    return frozenset(request.scope.get("auth", ()))


def _check_origin(headers: Headers) -> Response | None:
    """Return a 403 response if a page of another site may have sent the request."""
    host = headers.get(b"host", b"")
    if not _is_loopback_host(host):  # DNS rebinding: another site can resolve to 127.0.0.1
        message = f"the Host header must be localhost or 127.0.0.1 unless {API_KEY_VARIABLE} is set"
        return build_error_response(message, 403)
    origin = headers.get(b"origin")
    fetch_site = headers.get(b"sec-fetch-site", b"none")
    if origin not in (None, b"http://" + host) or fetch_site not in (b"none", b"same-origin"):
        return build_error_response("cross-origin requests are not allowed", 403)
    return None


def _check_direct_request(headers: Headers, http_version: str) -> Response | None:
    """Return a 403 response if the request appears to come through a reverse proxy.

    A reverse proxy connects from loopback on behalf of remote clients.
    """
    server_url = b"http://" + headers[b"host"] + b"/"
    if proxy_header := next(filter(PROXY_HEADER_PATTERN.fullmatch, headers), None):
        evidence = f"has the header {proxy_header.decode()}"
    elif http_version == "1.0":  # nginx's default `proxy_pass` rewrites Host and adds no header
        evidence = "uses HTTP/1.0"
    elif not headers.get(b"referer", server_url).startswith(server_url):
        evidence = "has a Referer that does not match its Host"
    else:
        return None
    return build_error_response(
        f"the request {evidence}, which indicates a proxy: set {API_KEY_VARIABLE} on the server",
        403,
    )


@lru_cache(maxsize=64)
def _is_loopback_host(host_header: bytes) -> bool:
    try:
        hostname = urlsplit("//" + host_header.decode()).hostname or ""
        return hostname == "localhost" or ip_address(hostname).is_loopback
    except ValueError:
        return False
