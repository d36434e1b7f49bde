"""Parsing the records of a source topic, which other programs own."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from streamer.errors import BadInput
from streamer.kafka.schema_registry import ID_MAGIC_BYTE, SchemaRegistry
from streamer.kafka.topics import KafkaRecord
from streamer.validation.debezium import Tombstone
from streamer.validation.mapped_records import MappedParser
from streamer.validation.records import ParseResult

_KEY_SCHEMA_HEADER = "__key_schema_id"
_VALUE_SCHEMA_HEADER = "__value_schema_id"


class SourceParser:
    """Decodes records that are text or in the Confluent wire format, and maps them.

    Args:
        parser: Maps and validates the decoded records.
        registry_url: The Schema Registry's URL, or "" if there is none.
    """

    def __init__(self, parser: MappedParser, registry_url: str) -> None:
        self._parser = parser
        self._registry = None
        if registry_url:
            self._registry = SchemaRegistry(registry_url, parser.decode_message)

    def parse_records(self, records: Sequence[KafkaRecord]) -> ParseResult:
        """Return the result of `MappedParser.parse_foreign_messages`.

        Raises:
            RegistryUnavailable: A record needs a schema that cannot be fetched now.
        """
        return self._parser.parse_foreign_messages(records, self._decode_record)

    def _decode_record(self, record: KafkaRecord) -> Any:
        if record.value is not None:
            return self._decode_bytes(record.value, record, _VALUE_SCHEMA_HEADER)
        key = None
        if record.key:
            with suppress(BadInput):  # a key in another format identifies no row
                key = self._decode_bytes(record.key, record, _KEY_SCHEMA_HEADER)
        return Tombstone(key)

    def _decode_bytes(self, data: bytes, record: KafkaRecord, header_name: str) -> Any:
        if self._registry:
            return self._registry.decode_value(data, dict(record.headers).get(header_name))
        if data.startswith(ID_MAGIC_BYTE):
            raise BadInput(
                "the record is in the Confluent wire format. "
                "Load with --schema-registry URL (schema_registry=)"
            )
        return self._parser.decode_message(data)
