"""JSON responses, and the mapping from exceptions to status codes."""

from collections.abc import Mapping

from msgspec import Struct, json
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from streamer.errors import BadInput, StreamerError, Unavailable

COMMON_HEADERS = [(b"cache-control", b"no-store"), (b"x-content-type-options", b"nosniff")]


class BadRecord(Struct):
    """An invalid record, identified by its 0-based index in the request's array."""

    index: int
    reason: str


class Problem(Struct, omit_defaults=True):
    """An error message. For a rejected write, `rejected` lists the first invalid records."""

    error: str
    rejected: list[BadRecord] | None = None


def build_json_response(
    body: object, status_code: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    """Return a response with `body` encoded by msgspec, and with `COMMON_HEADERS` added."""
    response = Response(json.encode(body), status_code, headers, media_type="application/json")
    response.raw_headers += COMMON_HEADERS
    return response


def build_error_response(
    message: str, status_code: int, headers: Mapping[str, str] | None = None
) -> Response:
    """Return a JSON response whose body is a `Problem` with `message`."""
    return build_json_response(Problem(message), status_code, headers)


async def handle_error(request: Request, error: Exception) -> Response:
    """Convert an exception to a response. The message of an unexpected exception is not exposed."""
    match error:
        case HTTPException():
            return build_error_response(error.detail, error.status_code, error.headers)
        case BadInput():
            return build_error_response(str(error), 400)
        case Unavailable():
            return build_error_response(str(error), 503, {"Retry-After": "1"})
        case StreamerError():  # a server-side fault, such as a missing deployment or a bad password
            return build_error_response(str(error), 503)
    return build_error_response("internal server error: see the server's log", 500)
