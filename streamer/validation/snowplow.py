"""Snowplow's enriched events in their tab-separated form, which its pipeline writes to Kafka."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from streamer.errors import BadInput
from streamer.validation.aliases import JSON_DECODE_ERRORS

FIELD_COUNT = 131
# The fields that can identify a user, an item, an event type, a value or a time.
_FIELD_INDEXES = {
    "collector_tstamp": 3,
    "dvce_created_tstamp": 4,
    "event": 5,
    "user_id": 12,
    "domain_userid": 15,
    "network_userid": 17,
    "page_url": 29,
    "page_urlpath": 35,
    "se_category": 53,
    "se_action": 54,
    "se_label": 55,
    "se_property": 56,
    "se_value": 57,
    "ti_sku": 68,
    "ti_quantity": 72,
    "domain_sessionid": 123,
    "derived_tstamp": 124,
    "event_name": 126,
    "true_tstamp": 130,
}
_CONTEXTS_INDEXES = (52, 122)  # `contexts` and `derived_contexts`
_UNSTRUCT_EVENT_INDEX = 58
_SCHEMA_URI = re.compile(r"iglu:(?P<vendor>[^/]+)/(?P<name>[^/]+)/[^/]+/(?P<model>\d+)-\d+-\d+")


def is_enriched_line(line: str) -> bool:
    """Return whether `line` has as many tab-separated fields as an enriched event."""
    return line.count("\t") == FIELD_COUNT - 1


def decode_enriched_line(line: str) -> dict[str, Any]:
    """Convert an enriched event to the JSON form of Snowplow's analytics SDKs.

    Args:
        line: A line for which `is_enriched_line` is true.

    Raises:
        BadInput: Its entities or its self-describing event are malformed.
    """
    cells = line.rstrip("\r\n").split("\t")
    record: dict[str, Any] = {
        name: cells[index] for name, index in _FIELD_INDEXES.items() if cells[index]
    }
    try:
        for text in filter(None, (cells[index] for index in _CONTEXTS_INDEXES)):
            for entity in msgspec.json.decode(text)["data"]:
                record.setdefault(_get_field_name("contexts", entity), []).append(entity["data"])
        if text := cells[_UNSTRUCT_EVENT_INDEX]:
            event = msgspec.json.decode(text)["data"]
            record[_get_field_name("unstruct_event", event)] = event["data"]
    except (*JSON_DECODE_ERRORS, KeyError, TypeError):
        raise BadInput("the enriched event has invalid self-describing JSON") from None
    return record


def _get_field_name(prefix: str, value: Mapping[str, Any]) -> str:
    """Map `iglu:com.acme/linkClick/jsonschema/1-0-2` to `PREFIX_com_acme_link_click_1`."""
    match = _SCHEMA_URI.fullmatch(value["schema"])
    if match is None:
        raise KeyError("schema")
    name = re.sub(r"(?<=[^A-Z_])(?=[A-Z])", "_", match["name"])
    return re.sub(r"[.-]", "_", f"{prefix}_{match['vendor']}_{name}_{match['model']}").lower()
