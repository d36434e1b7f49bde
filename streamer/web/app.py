"""The ASGI application: the API routes, the console's static files, and the middleware."""

from collections import defaultdict
from pathlib import Path

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import Receive, Scope, Send

from streamer.errors import StreamerError
from streamer.web.api_keys import ApiKeys
from streamer.web.async_backend import AsyncBackend
from streamer.web.auth import STATIC_PATH, AuthMiddleware, get_granted_scopes
from streamer.web.metrics import HttpMetrics, MetricsMiddleware
from streamer.web.openapi import build_openapi_document
from streamer.web.parameters import parse_query_string
from streamer.web.responses import build_json_response, handle_error
from streamer.web.routes import OPERATIONS, Api, Operation
from streamer.web.scopes import ADMIN, check_scope, remove_neighbour_ids

STATIC_DIRECTORY = Path(__file__).with_name("static")
CONSOLE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-cache",  # otherwise an upgrade could mix old and new scripts
}


class _ConsoleFiles(StaticFiles):
    """Static files that are served with `CONSOLE_HEADERS`."""

    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers.update(CONSOLE_HEADERS)
        return response


def create_app(backend: AsyncBackend, api_keys: ApiKeys) -> Starlette:
    """Create the application that serves the API and the console.

    Args:
        backend: The deployment to serve. The caller closes it.
        api_keys: The valid bearer tokens. With none, only direct loopback requests are accepted.

    Returns:
        An application for HTTP scopes only, with its own metrics registry.
    """
    metrics = HttpMetrics()
    api = Api(backend, metrics)
    openapi_document = build_openapi_document()
    console_files = _ConsoleFiles(directory=STATIC_DIRECTORY)
    operations_by_path: defaultdict[str, dict[str, Operation]] = defaultdict(dict)
    for operation in OPERATIONS:
        operations_by_path[operation.path][operation.method] = operation

    async def get_console_page(request: Request) -> Response:
        return await console_files.get_response("index.html", request.scope)

    async def get_openapi_document(request: Request) -> Response:
        return build_json_response(openapi_document)

    routes: list[BaseRoute] = [
        *(_build_route(api, path, operations) for path, operations in operations_by_path.items()),
        Route("/", get_console_page),
        Route("/openapi.json", get_openapi_document),
        Mount(STATIC_PATH, console_files),
    ]
    app = Starlette(
        routes=routes,
        middleware=[Middleware(MetricsMiddleware, metrics), Middleware(AuthMiddleware, api_keys)],
        exception_handlers=dict.fromkeys([HTTPException, StreamerError, Exception], handle_error),
    )
    app.router.redirect_slashes = False
    app.router.default = _raise_not_found
    return app


def _build_route(api: Api, path: str, operations_by_method: dict[str, Operation]) -> Route:
    async def handle_request(request: Request) -> Response:
        operation = operations_by_method["GET" if request.method == "HEAD" else request.method]
        request.scope["operation"] = operation.operation_id  # read by `MetricsMiddleware`
        granted_scopes = get_granted_scopes(request)
        check_scope(operation.operation_id, granted_scopes)
        parameters = parse_query_string(operation.parameters_type, request.scope["query_string"])
        result = await operation.handler(api, request, parameters)
        if ADMIN not in granted_scopes:
            remove_neighbour_ids(result)
        return result if isinstance(result, Response) else build_json_response(result)

    return Route(path, handle_request, methods=list(operations_by_method))


async def _raise_not_found(scope: Scope, receive: Receive, send: Send) -> None:
    raise HTTPException(404, "unknown path: see /openapi.json. Encode / in an id as %2F")
