"""Values in the Confluent wire format, and the Schema Registry that describes them.

A value starts with the byte 0 and a 4-byte schema id. Alternatively, a record header identifies
the schema in the same way, or with the byte 1 and a 16-byte GUID, and the value has no prefix.
"""

import base64
import io
import os
from collections.abc import Callable
from http import HTTPStatus
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote, urlsplit
from urllib.request import Request, urlopen
from uuid import UUID

import fastavro
import msgspec

from streamer.errors import BadInput, BadUsage, Unavailable
from streamer.formatting import format_value

CREDENTIALS_VARIABLE = "STREAMER_SCHEMA_REGISTRY_AUTH"
REQUEST_TIMEOUT_SECONDS = 2
ID_MAGIC_BYTE = b"\x00"
_GUID_MAGIC_BYTE = b"\x01"
_ID_PREFIX_BYTES = 5
_GUID_PREFIX_BYTES = 17
_SCHEMA_NOT_FOUND_CODE = 40403

PayloadDecoder = Callable[[bytes], Any]


class RegistryUnavailable(Unavailable):
    """The registry has not answered whether a schema exists, so a record cannot be judged."""


class _Reference(msgspec.Struct):
    subject: str = msgspec.field(name="subject")
    version: int = msgspec.field(name="version")


class _Schema(msgspec.Struct):
    text: str = msgspec.field(name="schema")
    schema_type: str = msgspec.field(name="schemaType", default="AVRO")
    references: list[_Reference] | None = msgspec.field(name="references", default=None)


def validate_registry_url(url: str) -> str:
    """Return the URL to store. Raises `BadUsage` unless it is HTTP(S) without credentials."""
    if "@" in url:  # not echoed
        raise BadUsage(
            "--schema-registry (schema_registry=) is stored, so it must not contain credentials. "
            f"Set {CREDENTIALS_VARIABLE} to USER:PASSWORD instead."
        )
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise BadUsage(
            "--schema-registry (schema_registry=) must be an http:// or https:// URL, "
            f"got {format_value(url)}"
        )
    return url.rstrip("/")


class SchemaRegistry:
    """Decodes values, and caches their schemas, which never change.

    Args:
        url: The result of `validate_registry_url`.
        decode_json: Decodes a payload that is JSON.
    """

    def __init__(self, url: str, decode_json: PayloadDecoder) -> None:
        self._url = url
        self._decode_json = decode_json
        self._decoders: dict[bytes, PayloadDecoder] = {}  # by schema prefix

    def decode_value(self, value: bytes, schema_header: bytes | None) -> Any:
        """Decode a record's key or value. One that names no schema is JSON.

        Args:
            value: The key or the value.
            schema_header: The record's header that identifies the schema, if any.

        Raises:
            BadInput: The schema is unknown or unsupported, or the payload does not match it.
            RegistryUnavailable: The registry is unreachable, denies access or fails.
        """
        if schema_header:
            prefix = schema_header
        elif value.startswith(ID_MAGIC_BYTE):
            prefix = value[:_ID_PREFIX_BYTES]
            value = value[_ID_PREFIX_BYTES:]
        else:
            return self._decode_json(value)
        if prefix not in self._decoders:
            self._decoders[prefix] = self._build_decoder(_get_schema_path(prefix))
        return self._decoders[prefix](value)

    def _build_decoder(self, path: str) -> PayloadDecoder:
        schema = self._fetch_schema(path)
        if schema.schema_type == "JSON":
            return self._decode_json
        if schema.schema_type != "AVRO":
            return _build_rejecter(f"the schema type {schema.schema_type} is not AVRO or JSON")
        try:
            avro_schema = self._parse_avro_schema(schema, named_schemas={}, visited_paths=set())
        except (ValueError, TypeError, KeyError, fastavro.schema.SchemaParseException):
            return _build_rejecter(f"the Avro schema at {path} is invalid")

        def decode_avro(payload: bytes) -> Any:
            try:
                return fastavro.schemaless_reader(io.BytesIO(payload), avro_schema, None)
            except Exception:  # fastavro has no common error class, and a message may quote data
                raise BadInput(f"the value does not match the Avro schema at {path}") from None

        return decode_avro

    def _parse_avro_schema(
        self, schema: _Schema, *, named_schemas: dict[str, Any], visited_paths: set[str]
    ) -> Any:
        for reference in schema.references or ():
            path = f"subjects/{quote(reference.subject, safe='')}/versions/{reference.version}"
            if path not in visited_paths:
                visited_paths.add(path)
                self._parse_avro_schema(
                    self._fetch_schema(f"{path}?deleted=true"),
                    named_schemas=named_schemas,
                    visited_paths=visited_paths,
                )
        return fastavro.parse_schema(msgspec.json.decode(schema.text), named_schemas)

    def _fetch_schema(self, path: str) -> _Schema:
        request = Request(f"{self._url}/{path}")
        if credentials := os.getenv(CREDENTIALS_VARIABLE):
            token = base64.b64encode(credentials.encode()).decode()
            request.add_unredirected_header("Authorization", f"Basic {token}")
        try:
            with urlopen(request, timeout=REQUEST_TIMEOUT_SECONDS) as response:
                return msgspec.json.decode(response.read(), type=_Schema)
        except HTTPError as error:
            with error:
                if error.code == HTTPStatus.NOT_FOUND and _is_unknown_schema(error):
                    raise BadInput(f"the schema registry has no schema at {path}") from None
            reason = f"status {error.code}"
            if error.code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
                reason += f": set {CREDENTIALS_VARIABLE} to USER:PASSWORD"
        except (OSError, HTTPException, msgspec.DecodeError) as error:
            reason = str(error)
        raise RegistryUnavailable(f"cannot read {path} from the registry at {self._url} ({reason})")


def _get_schema_path(prefix: bytes) -> str:
    if prefix.startswith(ID_MAGIC_BYTE) and len(prefix) >= _ID_PREFIX_BYTES:
        return f"schemas/ids/{int.from_bytes(prefix[1:_ID_PREFIX_BYTES], 'big')}"
    if prefix.startswith(_GUID_MAGIC_BYTE) and len(prefix) >= _GUID_PREFIX_BYTES:
        return f"schemas/guids/{UUID(bytes=prefix[1:_GUID_PREFIX_BYTES])}"
    raise BadInput("the record's schema id is malformed")


def _is_unknown_schema(error: HTTPError) -> bool:
    """Return whether a 404 is the registry's own, rather than a proxy's or a wrong URL's."""
    try:
        body = msgspec.json.decode(error.read(), type=dict[str, Any])
    except (OSError, HTTPException, msgspec.DecodeError):
        return False
    return body.get("error_code") == _SCHEMA_NOT_FOUND_CODE


def _build_rejecter(reason: str) -> PayloadDecoder:
    def reject_payload(payload: bytes) -> Any:
        raise BadInput(reason)

    return reject_payload
