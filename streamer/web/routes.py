"""The HTTP operations.

A handler's annotations define its parameters and its result. Its docstring is published as the
summary in the OpenAPI document, so it is a single line.
"""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeVar, get_type_hints

from msgspec import Struct, json
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from sharding.domain.query import Answer, Query
from streamer.errors import BadInput, StreamerError, Unavailable
from streamer.operations import browse
from streamer.operations.inspect import get_user_ratings, inspect_user
from streamer.operations.query import get_status, query_similar_items
from streamer.results import Inspection, Similar, Status, UserRatings
from streamer.validation.queries import build_batch_queries, build_query
from streamer.validation.records import MAX_MESSAGE_BYTES
from streamer.validation.scalars import parse_id
from streamer.web.async_backend import AsyncBackend
from streamer.web.auth import get_granted_scopes
from streamer.web.metrics import HttpMetrics
from streamer.web.parameters import (
    BatchRequest,
    MergeParameters,
    Parameters,
    SearchParameters,
    SessionRequest,
    SimilarParameters,
    Top5Parameters,
    WaitParameters,
    parse_body,
    parse_path_id,
)
from streamer.web.responses import BadRecord, Problem, build_json_response
from streamer.web.scopes import ADMIN, ADMIN_EVENT_REASON

Handler = TypeVar("Handler", bound=Callable[..., Awaitable[Any]])

BODY_TOO_LARGE_MESSAGE = "the body is over the limit of 1 MB: send fewer events or ids per request"


class Accepted(Struct):
    """The number of records that were written. They are durable."""

    accepted: int


class Done(Struct):
    """The result of a successful operation that returns no data."""

    ok: bool


class Operation(NamedTuple):
    """A route, its handler, and the types that describe it in the OpenAPI document."""

    operation_id: str  # published in the OpenAPI document and as a Prometheus label
    method: str
    path: str
    handler: Callable[..., Awaitable[Any]]
    parameters_type: type[Parameters]
    result_type: Any
    body_type: type[Parameters] | None


OPERATIONS: list[Operation] = []  # routes are matched in this order


def register_operation(
    method: str,
    path: str,
    *,
    operation_id: str,
    result_type: Any = None,
    body_type: type[Parameters] | None = None,
) -> Callable[[Handler], Handler]:
    """Create a decorator that appends a method of `Api` to `OPERATIONS`.

    Args:
        method: The HTTP method, in upper case.
        path: The route. Its only variable may be `{id}`.
        operation_id: The operation's public name, which must not change.
        result_type: The type of a 200 response's body. Defaults to the return annotation.
        body_type: The type of a request's body of parameters, which the handler decodes.

    Returns:
        A decorator that returns the handler unchanged.
    """

    def register_handler(handler: Handler) -> Handler:
        type_hints = get_type_hints(handler)
        operation = Operation(
            operation_id=operation_id,
            method=method,
            path=path,
            handler=handler,
            parameters_type=type_hints["parameters"],
            result_type=result_type or type_hints["return"],
            body_type=body_type,
        )
        OPERATIONS.append(operation)
        return handler

    return register_handler


class Api:
    """The request handlers. Each receives the request and its validated query parameters."""

    def __init__(self, backend: AsyncBackend, metrics: HttpMetrics) -> None:
        self._backend = backend
        self._metrics = metrics

    @register_operation("GET", "/healthz", operation_id="health")
    async def check_liveness(self, request: Request, parameters: Parameters) -> Done:
        """Check that the process is alive."""
        return Done(ok=True)

    @register_operation("GET", "/users/{id}/top5", operation_id="top5")
    async def get_top_list(self, request: Request, parameters: Top5Parameters) -> Answer:
        """Get a user's recommendations, now or as of any date."""
        user = parse_path_id(request, "user")
        query = build_query(user, **parameters.get_query_arguments("timeout"))
        if answer := await self._backend.read_stored_answer(query):
            return answer
        return (await self._backend.execute_queries([query], parameters.timeout))[0]

    @register_operation("POST", "/top5", operation_id="top5_many", body_type=BatchRequest)
    async def get_top_lists(self, request: Request, parameters: Parameters) -> list[Answer]:
        """Get the recommendations of many users, in the given order."""
        body = parse_body(BatchRequest, await _read_json_body(request))
        template = build_query("-", **body.get_query_arguments("timeout", "users"))
        queries = build_batch_queries(body.users, template)
        answers = await self._backend.run_operation(
            lambda backend: backend.read_stored_answers(queries)
        )
        other_queries = [
            query for query, answer in zip(queries, answers, strict=True) if not answer
        ]
        other_answers = iter(await self._backend.execute_queries(other_queries, body.timeout))
        return [answer or next(other_answers) for answer in answers]

    @register_operation(
        "POST", "/recommendations", operation_id="recommend", body_type=SessionRequest
    )
    async def recommend_items(self, request: Request, parameters: Parameters) -> Answer:
        """Get recommendations for a session or a cart. Nothing is written."""
        body = parse_body(SessionRequest, await _read_json_body(request))
        query = build_query(session=body.items, **body.get_query_arguments("timeout", "items"))
        return (await self._backend.execute_queries([query], body.timeout))[0]

    @register_operation("POST", "/ratings", operation_id="write", result_type=Accepted)
    async def write_events(self, request: Request, parameters: Parameters) -> Accepted | Response:
        """Write one event or an array of events: all are accepted, or none."""
        return await self._write_message(request, await _read_json_body(request))

    @register_operation("POST", "/wait", operation_id="wait")
    async def wait_for_lists(self, request: Request, parameters: WaitParameters) -> Done:
        """Wait until the lists reflect every earlier write."""
        await self._backend.run_operation(
            lambda backend: backend.wait(parameters.timeout),
            extra_timeout_seconds=parameters.timeout,
        )
        return Done(ok=True)

    @register_operation("GET", "/users/{id}", operation_id="inspect")
    async def get_user(self, request: Request, parameters: Parameters) -> Inspection:
        """Get a user's shard, neighbours by group, fans and candidate lists."""
        user = parse_path_id(request, "user")
        return await self._backend.run_operation(lambda backend: inspect_user(backend, user))

    @register_operation("DELETE", "/users/{id}", operation_id="forget", result_type=Accepted)
    async def forget_user(self, request: Request, parameters: Parameters) -> Accepted | Response:
        """Permanently erase a user's ratings, history and lists."""
        record = {"op": "forget", "user": parse_path_id(request, "user")}
        return await self._write_message(request, json.encode(record))

    @register_operation("GET", "/users/{id}/ratings", operation_id="user_ratings")
    async def get_ratings(self, request: Request, parameters: Parameters) -> UserRatings:
        """Get a user's own current ratings, latest first."""
        user = parse_path_id(request, "user")
        return await self._backend.run_operation(lambda backend: get_user_ratings(backend, user))

    @register_operation("POST", "/users/{id}/merge", operation_id="merge", result_type=Accepted)
    async def merge_users(
        self, request: Request, parameters: MergeParameters
    ) -> Accepted | Response:
        """Move a user's history and later events to another user."""
        record = {"op": "merge", "user": parse_path_id(request, "user"), "into": parameters.into}
        return await self._write_message(request, json.encode(record))

    @register_operation("GET", "/users/{id}/timeline", operation_id="timeline")
    async def get_timeline(self, request: Request, parameters: Parameters) -> browse.Timeline:
        """Get times at which a user's past lists are likely to differ, as values for `at`."""
        user = parse_path_id(request, "user")
        return await self._backend.run_operation(
            lambda backend: browse.build_timeline(backend, user)
        )

    @register_operation("GET", "/users", operation_id="users")
    async def sample_users(self, request: Request, parameters: Parameters) -> browse.Users:
        """Get a small sample of user ids."""
        return await self._backend.run_operation(browse.sample_users)

    @register_operation("GET", "/scale", operation_id="scale")
    async def get_scale(self, request: Request, parameters: Parameters) -> browse.RatingScale:
        """Get the lowest and highest rating of a sample of users."""
        return await self._backend.run_operation(browse.estimate_rating_scale)

    @register_operation("GET", "/items", operation_id="items")
    async def search_items(self, request: Request, parameters: SearchParameters) -> browse.Items:
        """Search the catalogue by id or title."""
        return await self._backend.run_operation(
            lambda backend: browse.search_items(backend, parameters.q, parameters.n)
        )

    @register_operation("GET", "/items/{id}/similar", operation_id="similar")
    async def get_similar_items(self, request: Request, parameters: SimilarParameters) -> Similar:
        """Get the items most similar to an item, according to a trained model."""
        item = parse_path_id(request, "item")
        query = build_query(item, **parameters.get_query_arguments("user"))
        user = None if parameters.user is None else parse_id(parameters.user, "user")
        return await self._backend.run_operation(
            lambda backend: query_similar_items(backend, query, user)
        )

    @register_operation("GET", "/status", operation_id="status")
    async def get_deployment_status(self, request: Request, parameters: Parameters) -> Status:
        """Get the settings, the counts, and each shard's worker and lag."""
        return await self._backend.run_operation(get_status)

    @register_operation("GET", "/readyz", operation_id="ready")
    async def check_readiness(self, request: Request, parameters: Parameters) -> Done:
        """Check that current lists can be read."""
        try:
            await self._backend.read_stored_answer(Query(user="ready"))
        except StreamerError:  # its message contains server addresses, and this route is public
            raise Unavailable("the store cannot be read: see /status for the cause") from None
        return Done(ok=True)

    @register_operation("GET", "/metrics", operation_id="metrics", result_type=str)
    async def get_metrics(self, request: Request, parameters: Parameters) -> Response:
        """Get the server's metrics in Prometheus's text format."""
        return Response(self._metrics.render_text(), media_type=CONTENT_TYPE_LATEST)

    async def _write_message(self, request: Request, message: bytes) -> Accepted | Response:
        is_admin = ADMIN in get_granted_scopes(request)
        outcome = await self._backend.write_message(message, is_admin=is_admin)
        if isinstance(outcome, int):
            self._metrics.written_records.inc(outcome)
            return Accepted(outcome)
        bad_records = [
            BadRecord(index=rejection.element_index, reason=rejection.reason)
            for rejection in outcome
        ]
        problem = Problem(f"{bad_records[0].reason}. Nothing was written", rejected=bad_records)
        return build_json_response(problem, 403 if outcome[0].reason == ADMIN_EVENT_REASON else 400)


async def _read_json_body(request: Request) -> bytes:
    """Return the undecoded body, after checking its size and its media type."""
    if int(request.headers.get("content-length", 0)) > MAX_MESSAGE_BYTES:
        raise HTTPException(413, BODY_TOO_LARGE_MESSAGE)
    media_type, _, _ = request.headers.get("content-type", "").partition(";")
    if media_type.strip().lower() != "application/json":
        raise HTTPException(415, "send the header `Content-Type: application/json`")
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_MESSAGE_BYTES:  # a chunked body has no Content-Length
                raise HTTPException(413, BODY_TOO_LARGE_MESSAGE)
    except ClientDisconnect:
        raise BadInput("the client disconnected before the end of the body") from None
    return bytes(body)
