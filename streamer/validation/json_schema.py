"""JSON Schemas of the messages that clients write to Kafka and the lists they read from Redis."""

from typing import Any

import msgspec

from sharding.domain.constants import MAX_RATING, SCALE
from sharding.domain.query import StoredList
from streamer.validation.records import MAX_ITEM_BYTES, MAX_MESSAGE_BYTES
from streamer.validation.scalars import MAX_CLOCK_LEAD_MS, MAX_ID_BYTES

Schema = dict[str, Any]

STRING_ID_SCHEMA = {
    "type": "string",
    "minLength": 1,
    "maxLength": MAX_ID_BYTES,
    "not": {"type": "string", "pattern": r"[\u0000-\u001f\u007f-\u009f]"},
}
_DIALECT = "https://json-schema.org/draft/2020-12/schema"
_DATE_PATTERN = r"\d{4}-\d\d-\d\d"
_TIME_OF_DAY_PATTERN = r"\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[+-]\d\d(:?\d\d)?)?"
_MS_PER_HOUR = 3_600_000


def build_message_schema() -> Schema:
    """Return the standalone schema of a message on the ratings topic."""
    definitions = build_message_definitions("#/$defs/")
    message_schema = definitions.pop("Message")
    return {"$schema": _DIALECT, "title": "Message", **message_schema, "$defs": definitions}


def build_stored_list_schema() -> Schema:
    """Return the standalone schema of a user's stored list."""
    return {"$schema": _DIALECT, **msgspec.json.schema(StoredList)}


def build_message_definitions(reference_prefix: str) -> dict[str, Schema]:
    """Build the schema of a message and the schemas that it refers to.

    Args:
        reference_prefix: The location of the definitions in the enclosing document, such as
            "#/$defs/".

    Returns:
        The schemas by name. "Message" is the root.
    """

    def build_reference(name: str) -> Schema:
        return {"$ref": reference_prefix + name}

    id_reference = build_reference("Id")
    time_reference = build_reference("Time")
    event_reference = build_reference("Event")
    event_names = ("Rate", "Unrate", "Forget", "Merge", "ChangeItem")
    rounding_threshold = 0.5 / SCALE
    return {
        "Message": {
            "description": f"One event or an array, in at most {MAX_MESSAGE_BYTES:,} bytes of "
            "UTF-8. A missing field is also read from an alias: any column name that files accept "
            "for it, such as userId or timestamp. This schema describes only the native names. "
            "Other fields are ignored.",
            "anyOf": [event_reference, {"type": "array", "items": event_reference}],
            "examples": [{"user": "42", "item": "1193", "rating": 5}],
        },
        "Event": {"oneOf": [build_reference(name) for name in event_names]},
        "Rate": _build_object_schema(
            "Sets a rating. For each user and item, the event with the latest time takes effect.",
            required=["user", "item", "rating"],
            op={"enum": ["rate", None]},
            user=id_reference,
            item=id_reference,
            rating=build_reference("Rating"),
            time=time_reference,
        ),
        "Unrate": _build_object_schema(
            "Removes the user's rating of the item, as of the event's time.",
            required=["op", "user", "item"],
            op={"const": "unrate"},
            user=id_reference,
            item=id_reference,
            time=time_reference,
        ),
        "Forget": _build_object_schema(
            "Erases the user's ratings, history and lists.",
            required=["op", "user"],
            op={"const": "forget"},
            user=id_reference,
            time=time_reference,
        ),
        "Merge": _build_object_schema(
            "Moves the user's history and later events to the user `into`.",
            required=["op", "user", "into"],
            op={"const": "merge"},
            user=id_reference,
            into=id_reference,
            time=time_reference,
        ),
        "ChangeItem": _build_object_schema(
            f"Updates an item's metadata, in at most {MAX_ITEM_BYTES:,} bytes. A field that is "
            "missing or null is left unchanged.",
            required=["op", "item"],
            op={"const": "item"},
            item=id_reference,
            title={"type": ["string", "null"], "maxLength": MAX_ITEM_BYTES},
            categories={"type": ["array", "null"], "items": {"type": "string"}},
            available={"type": ["boolean", "null"]},
        ),
        "Id": {
            "description": f"1 to {MAX_ID_BYTES} bytes of UTF-8 without control characters, "
            "stored verbatim. An integer without a decimal point or exponent is converted to its "
            "decimal string.",
            "anyOf": [STRING_ID_SCHEMA, {"type": "integer"}],
        },
        "Rating": {
            "description": "Rounded to 3 decimals. A nonzero rating that would round to 0 is "
            "rejected.",
            "type": "number",
            "minimum": -MAX_RATING,
            "maximum": MAX_RATING,
            "anyOf": [
                {"const": 0},
                {"exclusiveMinimum": rounding_threshold},
                {"exclusiveMaximum": -rounding_threshold},
            ],
        },
        "Time": {
            "description": "ISO 8601 (UTC if it has no time zone), or a Unix time in seconds, "
            "milliseconds, microseconds or nanoseconds, inferred from its magnitude. At most "
            f"{MAX_CLOCK_LEAD_MS // _MS_PER_HOUR} hours in the future. Defaults to the event's "
            "arrival time.",
            "type": ["string", "number", "null"],
            "pattern": rf"^({_DATE_PATTERN}([T ]{_TIME_OF_DAY_PATTERN})?|\d{{9,19}}(\.\d+)?)$",
        },
    }


def _build_object_schema(description: str, *, required: list[str], **properties: Schema) -> Schema:
    return {
        "description": description,
        "type": "object",
        "required": required,
        "properties": properties,
    }
