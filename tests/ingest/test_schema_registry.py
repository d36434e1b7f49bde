"""Records that confluent-kafka's serializers write are decoded."""

import json
from datetime import UTC, datetime
from decimal import Decimal
from types import SimpleNamespace

import pytest
from confluent_kafka.schema_registry import (
    Schema,
    SchemaReference,
    SchemaRegistryClient,
    header_schema_id_serializer,
)
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

from sharding.domain.constants import UNDATED, UNRATE
from streamer import BadUsage
from streamer.kafka.schema_registry import (
    CREDENTIALS_VARIABLE,
    RegistryUnavailable,
    validate_registry_url,
)
from streamer.kafka.source_parser import SourceParser
from streamer.validation.mapped_records import MappedParser
from streamer.validation.mapping_options import build_mapping
from tests.support.file_helpers import get_event_rows
from tests.support.schema_registry import run_schema_registry
from tests.support.site_records import EMAIL, TIME_SECONDS, build_row

KEY_FIELDS = [{"name": "user_id", "type": "long"}, {"name": "item_id", "type": "string"}]
DECIMAL_TYPE = {"type": "bytes", "logicalType": "decimal", "precision": 2, "scale": 1}
ROW_SCHEMA = {
    "type": "record",
    "name": "Row",
    "fields": [
        *KEY_FIELDS,
        {"name": "rating", "type": ["null", DECIMAL_TYPE]},
        {"name": "created_at", "type": {"type": "long", "logicalType": "timestamp-millis"}},
        {"name": "email", "type": "string"},
    ],
}
ROW = {
    "user_id": 1,
    "item_id": "a",
    "rating": Decimal("4.5"),
    "created_at": datetime.fromtimestamp(TIME_SECONDS, UTC),
    "email": EMAIL,
}
EVENT_ROW = ("1", "a", 4500, TIME_SECONDS * 1000)


@pytest.fixture
def registry():
    with run_schema_registry() as server:
        yield server


@pytest.fixture
def client(registry):
    return SchemaRegistryClient({"url": registry.url})


def serialize(serializer, value, field=MessageField.VALUE, headers=None):
    return serializer(value, SerializationContext("rows", field, headers))


def parse_record(url, value, key=None, headers=()):
    parser = SourceParser(MappedParser(build_mapping(preset="debezium")), url)
    return parser.parse_records([SimpleNamespace(value=value, key=key, headers=headers)])


def test_avro_with_logical_types_is_decoded(registry, client):
    value = serialize(AvroSerializer(client, json.dumps(ROW_SCHEMA)), ROW)
    assert get_event_rows(parse_record(registry.url, value).events) == [EVENT_ROW]


def test_avro_envelope_with_a_referenced_schema_is_decoded(registry, client):
    client.register_schema("row", Schema(json.dumps(ROW_SCHEMA), "AVRO"))
    fields = [{"name": name, "type": ["null", "Row"]} for name in ("before", "after")]
    envelope = {
        "type": "record",
        "name": "Envelope",
        "fields": [*fields, {"name": "op", "type": "string"}],
    }
    schema = Schema(json.dumps(envelope), "AVRO", [SchemaReference("Row", "row", 1)])
    value = serialize(AvroSerializer(client, schema), {"before": None, "after": ROW, "op": "r"})
    assert get_event_rows(parse_record(registry.url, value).events) == [EVENT_ROW]


def test_json_schema_record_is_decoded(registry, client):
    serializer = JSONSerializer('{"title": "Row", "type": "object"}', client)
    value = serialize(serializer, build_row(1, "a", 4.5))
    assert get_event_rows(parse_record(registry.url, value).events) == [EVENT_ROW]


def test_schema_guid_in_a_header_is_used(registry, client):
    conf = {"schema.id.serializer": header_schema_id_serializer}
    headers = []
    value = serialize(
        AvroSerializer(client, json.dumps(ROW_SCHEMA), conf=conf), ROW, headers=headers
    )
    assert get_event_rows(parse_record(registry.url, value, headers=headers).events) == [EVENT_ROW]


def test_tombstone_removes_the_pair_in_its_key(registry, client):
    schema = json.dumps({"type": "record", "name": "Key", "fields": KEY_FIELDS})
    key = serialize(
        AvroSerializer(client, schema), {"user_id": 1, "item_id": "a"}, MessageField.KEY
    )
    assert get_event_rows(parse_record(registry.url, None, key).events) == [
        ("1", "a", UNRATE, UNDATED)
    ]
    assert parse_record(registry.url, None, b'{"id": 5}').ignored_counts == {0: 1}


def test_undecodable_value_is_rejected_without_its_content(registry, client):
    value = serialize(AvroSerializer(client, json.dumps(ROW_SCHEMA)), ROW)
    for url, data, reason in (
        (registry.url, value[:-3], "does not match the Avro schema"),
        (registry.url, b"\0\0\0\1\0" + value[5:], "has no schema at schemas/ids/256"),
        (registry.url, b"\0\1", "schema id is malformed"),
        ("", value, "--schema-registry"),
    ):
        [rejection] = parse_record(url, data).rejections
        assert reason in rejection.reason
        assert rejection.raw == b"{}"


@pytest.mark.parametrize("status", [401, 404, 500])
def test_registry_failure_rejects_nothing(registry, status, monkeypatch):
    monkeypatch.setenv(CREDENTIALS_VARIABLE, "key:secret")
    registry.failure_status = status
    with pytest.raises(RegistryUnavailable, match=f"status {status}"):
        parse_record(registry.url, b"\0\0\0\0\1")
    assert registry.authorizations == ["Basic a2V5OnNlY3JldA=="]


@pytest.mark.parametrize("url", ["http://key:secret@127.0.0.1", "127.0.0.1:8081", "http://"])
def test_registry_url_must_be_http_without_credentials(url):
    with pytest.raises(BadUsage, match="--schema-registry") as error:
        validate_registry_url(url)
    assert "secret" not in str(error.value)
