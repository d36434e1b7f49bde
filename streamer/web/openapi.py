"""The OpenAPI document, generated from `routes.OPERATIONS`."""

from importlib.metadata import version

import msgspec

from streamer.validation.json_schema import STRING_ID_SCHEMA, Schema, build_message_definitions
from streamer.web.api_keys import API_KEY_VARIABLE, SCOPED_KEYS_VARIABLE
from streamer.web.responses import Problem
from streamer.web.routes import OPERATIONS, Operation
from streamer.web.scopes import get_required_scope

REFERENCE_PREFIX = "#/components/schemas/"
COMMON_ERRORS = {
    "400": "A parameter, an id or an event is invalid. Nothing was written.",
    "503": "Redis, Kafka, a worker or the database file did not respond. Retrying is safe.",
}
AUTH_ERRORS = {
    "401": "The server has API keys, and the request does not provide one of them.",
    "403": "The key lacks a scope or, without keys, the request is cross-site or proxied.",
}
BODY_ERRORS = {
    "413": "The body is over 1 MB.",
    "415": "The Content-Type is not application/json.",
}
ID_PARAMETER = {
    "name": "id",
    "in": "path",
    "required": True,
    "description": "Percent-encoded UTF-8, with / as %2F.",
    "schema": STRING_ID_SCHEMA,
    "example": "42",
}


def build_openapi_document() -> Schema:
    """Return the OpenAPI 3.1 document of the HTTP API."""
    (problem_schema, *result_schemas), components = msgspec.json.schema_components(
        [Problem, *(operation.result_type for operation in OPERATIONS)],
        ref_template=REFERENCE_PREFIX + "{name}",
    )
    body_types = [operation.body_type for operation in OPERATIONS if operation.body_type]
    components |= msgspec.json.schema_components(body_types)[1]
    paths: dict[str, Schema] = {}
    for operation, result_schema in zip(OPERATIONS, result_schemas, strict=True):
        path_item = paths.setdefault(operation.path, {})
        path_item[operation.method.lower()] = _describe_operation(
            operation, result_schema=result_schema, problem_schema=problem_schema
        )
    security_scheme = {
        "type": "http",
        "scheme": "bearer",
        "description": (
            f"A key of {SCOPED_KEYS_VARIABLE}, with the scopes read, write, metrics or admin, or "
            f"{API_KEY_VARIABLE}, which has admin. The scope admin includes the others. It is also "
            "required for records that erase or merge users, and for the field `neighbour`."
        ),
    }
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "streamer",
            "summary": "A recommender whose lists are never stale.",
            "version": version("top5-streamer"),
        },
        "security": [{"key": []}, {}],
        "paths": paths,
        "components": {
            "schemas": components | build_message_definitions(REFERENCE_PREFIX),
            "securitySchemes": {"key": security_scheme},
        },
    }


def _describe_operation(
    operation: Operation, *, result_schema: Schema, problem_schema: Schema
) -> Schema:
    path_parameters = [ID_PARAMETER] if "{id}" in operation.path else []
    operation_object: Schema = {
        "operationId": operation.operation_id,
        "summary": operation.handler.__doc__,
        "parameters": path_parameters + _describe_query_parameters(operation),
    }
    errors = dict(COMMON_ERRORS)
    operation_object["security"] = []
    if required_scope := get_required_scope(operation.operation_id):
        operation_object["security"] = [{"key": [required_scope]}, {}]  # {}: a server without keys
        errors |= AUTH_ERRORS
    if operation.body_type or operation.operation_id == "write":
        body_name = operation.body_type.__name__ if operation.body_type else "Message"
        body_content = _describe_content({"$ref": REFERENCE_PREFIX + body_name})
        operation_object["requestBody"] = {"required": True, "content": body_content}
        errors |= BODY_ERRORS
    media_type = "text/plain" if operation.result_type is str else "application/json"
    result_content = _describe_content(result_schema, media_type)
    responses = {"200": {"description": "Success.", "content": result_content}}
    for status_code, description in sorted(errors.items()):
        responses[status_code] = {
            "description": description,
            "content": _describe_content(problem_schema),
        }
    operation_object["responses"] = responses
    return operation_object


def _describe_query_parameters(operation: Operation) -> list[Schema]:
    _, components = msgspec.json.schema_components([operation.parameters_type])
    parameter_objects = []
    type_schema = components[operation.parameters_type.__name__]
    for name, schema in type_schema["properties"].items():
        description = schema.pop("description")
        if "anyOf" in schema:  # a query string has no null: the parameter is omitted instead
            (schema,) = (variant for variant in schema["anyOf"] if variant["type"] != "null")
        parameter_objects.append(
            {"name": name, "in": "query", "description": description, "schema": schema}
        )
        if name in type_schema.get("required", ()):
            parameter_objects[-1]["required"] = True
    return parameter_objects


def _describe_content(schema: Schema, media_type: str = "application/json") -> Schema:
    return {media_type: {"schema": schema}}
