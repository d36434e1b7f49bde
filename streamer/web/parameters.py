"""Request parameters. Their types both validate requests and generate the OpenAPI document."""

from contextlib import suppress
from functools import cache
from typing import Annotated, Any, Literal, TypeVar
from urllib.parse import parse_qs, unquote

import msgspec
from msgspec import Meta, Struct
from starlette.requests import Request

from streamer.errors import BadUsage
from streamer.formatting import format_value
from streamer.validation.options import MAX_ITEMS, MAX_OFFSET
from streamer.validation.scalars import MAX_ID_BYTES, parse_id

MAX_TIMEOUT_SECONDS = 60
Id = str | int
Ids = tuple[Id, ...]
ItemCount = Annotated[int, Meta(ge=1, le=MAX_ITEMS, description="The maximum number of items.")]
TimeoutSeconds = Annotated[
    float, Meta(gt=0, le=MAX_TIMEOUT_SECONDS, description="Seconds to wait for the workers.")
]


class Parameters(Struct, frozen=True):
    """The base class of query parameters, also used by the operations that take none."""


class PageParameters(Parameters, frozen=True):
    """The pagination and filters of a ranked list."""

    n: ItemCount = 5
    offset: Annotated[
        int, Meta(ge=0, le=MAX_OFFSET, description="The number of leading items to skip.")
    ] = 0
    exclude: Annotated[Ids, Meta(description="The ids of items to omit.")] = ()
    candidates: Annotated[Ids | None, Meta(description="Return only these items.")] = None
    category: Annotated[Ids, Meta(description="Return only items in these categories.")] = ()
    category_match: Annotated[
        Literal["any", "all"], Meta(description="How many of `category` an item needs.")
    ] = "any"
    exclude_category: Annotated[
        Ids, Meta(description="Omit the items in any of these categories.")
    ] = ()
    include_rated: Annotated[bool, Meta(description="Return already rated items too.")] = False
    fill: Annotated[bool, Meta(description="Complete a short list from the fallback.")] = False

    def get_query_arguments(self, *omitted_names: str) -> dict[str, Any]:
        """Return the fields as keyword arguments of `build_query`, without `omitted_names`."""
        arguments = msgspec.structs.asdict(self)
        for name in omitted_names:
            del arguments[name]
        return arguments


class ListParameters(PageParameters, frozen=True):
    """The parameters of a list that may need a worker."""

    explain: Annotated[bool, Meta(description="Include the terms that sum to each score.")] = False
    timeout: TimeoutSeconds = 5


class Top5Parameters(ListParameters, frozen=True):
    """The parameters of `GET /users/{id}/top5`."""

    at: Annotated[
        str | None, Meta(description="Use only the events before this ISO 8601 or Unix time.")
    ] = None
    model: Annotated[
        str | None, Meta(description="A trained model to use instead of the user's neighbours.")
    ] = None


class BatchRequest(Top5Parameters, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The users whose lists to return, and the parameters of `GET /users/{id}/top5`."""

    users: Ids


class SessionRequest(ListParameters, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A session's items, oldest first, and optionally a user whose rated items are omitted."""

    items: Ids
    user: Id | None = None


class SimilarParameters(PageParameters, frozen=True):
    """The parameters of `GET /items/{id}/similar`."""

    model: Annotated[str, Meta(description="The trained model that compares items.")] = "item"
    user: Annotated[str | None, Meta(description="Omit the items that this user has rated.")] = None


class SearchParameters(Parameters, frozen=True):
    """The parameters of `GET /items`."""

    q: Annotated[str, Meta(max_length=1000, description="An id, or words of a title.")] = ""
    n: ItemCount = 10


class MergeParameters(Parameters, frozen=True):
    """The parameters of `POST /users/{id}/merge`."""

    into: Annotated[
        str,
        Meta(
            min_length=1,
            max_length=MAX_ID_BYTES,
            description="The id of the user who receives the events.",
        ),
    ]


class WaitParameters(Parameters, frozen=True):
    """The parameters of `POST /wait`."""

    timeout: TimeoutSeconds = 10


ParametersT = TypeVar("ParametersT", bound=Parameters)


def parse_query_string(parameters_type: type[ParametersT], query_string: bytes) -> ParametersT:
    """Decode and validate a query string.

    Args:
        parameters_type: Declares the allowed parameters. Only a tuple field may be repeated.
        query_string: Percent-encoded UTF-8, without the leading "?".

    Returns:
        The parameters, with defaults for the omitted ones.

    Raises:
        BadUsage: The encoding or a value is invalid, or a parameter is unknown or repeated.
    """
    if not query_string:
        with suppress(TypeError):  # a required parameter is reported below
            return parameters_type()
    try:
        values_by_name = parse_qs(query_string.decode(), keep_blank_values=True, errors="strict")
    except UnicodeDecodeError:
        raise BadUsage("the query string must be percent-encoded UTF-8") from None
    is_repeatable = _get_repeatable_flags(parameters_type)
    fields: dict[str, Any] = {}
    for name, values in values_by_name.items():
        if name not in is_repeatable:
            expected_names = ", ".join(is_repeatable) or "no parameters"
            raise BadUsage(
                f"unknown parameter {format_value(name)}: this operation takes {expected_names}"
            )
        if len(values) > 1 and not is_repeatable[name]:
            raise BadUsage(f"the parameter {name} may appear only once")
        fields[name] = values if is_repeatable[name] else values[0]
    try:
        return msgspec.convert(fields, parameters_type, strict=False)
    except msgspec.ValidationError as error:
        reason, _, name = str(error).rpartition(" - at `$.")
        if not reason:
            raise BadUsage(f"the parameter {name.split('`')[1]} is required") from None
        raise BadUsage(f"the parameter {name.rstrip('`')} is invalid: {reason}") from None


def parse_body(parameters_type: type[ParametersT], body: bytes) -> ParametersT:
    """Decode and validate a JSON object of parameters.

    Raises:
        BadUsage: The body is not such an object.
    """
    try:
        return msgspec.json.decode(body, type=parameters_type)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BadUsage(f"the body is invalid: {error}") from None


def parse_path_id(request: Request, field_name: str) -> str:
    """Decode and validate the `{id}` segment of a request's path.

    Args:
        request: A request that was routed by its undecoded path, as `AuthMiddleware` arranges.
        field_name: The name of the id in error messages: "user" or "item".

    Returns:
        The percent-decoded id.

    Raises:
        BadInput: The segment is not a valid id.
    """
    return parse_id(unquote(request.path_params["id"], errors="surrogateescape"), field_name)


@cache
def _get_repeatable_flags(parameters_type: type[Parameters]) -> dict[str, bool]:
    """Return, for the name of each parameter, whether it may appear more than once."""
    fields = msgspec.structs.fields(parameters_type)
    return {field.name: field.default == () or field.name == "candidates" for field in fields}
