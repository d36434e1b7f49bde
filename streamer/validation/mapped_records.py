"""Parsing of messages under a mapping: conversion to native records, then validation."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import msgspec

from sharding.domain.arrays import iter_chunks
from sharding.domain.input_mapping import InputMapping
from streamer.errors import BadInput
from streamer.validation import snowplow
from streamer.validation.aliases import JSON_DECODE_ERRORS, read_aliases
from streamer.validation.mapping_options import SNOWPLOW, affects_records
from streamer.validation.record_mapper import Record, RecordMapper
from streamer.validation.records import (
    MAX_MESSAGE_BYTES,
    ParseResult,
    RecordParser,
    Rejection,
    check_message_size,
    decode_json,
    index_elements,
)

MAX_MAPPED_BYTES = 16 * MAX_MESSAGE_BYTES  # each element of an array repeats the other fields
_MESSAGES_PER_CHUNK = 256  # decoded at once; few enough to stay in the CPU cache
_EVENT_FIELDS = ("op", "user", "item", "rating", "time", "into")
_DOCUMENT_DECODER = msgspec.json.Decoder()
_encode_json = msgspec.json.Encoder(enc_hook=str).encode


MappedRecords = Sequence[Record | BadInput]  # an error stands for a record that cannot be mapped


class MappedParser:
    """Parses messages that contain a site's own records, native records, or both.

    In its results, an element index counts the native records that the message maps to.

    Args:
        mapping: The deployment's mapping.
        field_keys: As in `RecordParser`, for a deployment that stores them instead of a mapping.
        max_rejections: As in `RecordParser`.
        counts_types: As in `RecordMapper`.
    """

    def __init__(
        self,
        mapping: InputMapping,
        field_keys: Mapping[str, str] | None = None,
        *,
        max_rejections: int | None = None,
        counts_types: bool = False,
    ) -> None:
        self.mapping = mapping
        self._mapper = RecordMapper(mapping, counts_types=counts_types)
        self._maps_records = affects_records(mapping)
        self._parser = RecordParser(
            field_keys,
            max_rejections=max_rejections,
            is_implicit=mapping.is_implicit,
            max_message_bytes=MAX_MAPPED_BYTES if self._maps_records else MAX_MESSAGE_BYTES,
        )

    @property
    def type_counts(self) -> Counter[str]:
        """See `RecordMapper.type_counts`."""
        return self._mapper.type_counts

    def parse_messages(self, messages: Sequence[bytes | None]) -> ParseResult:
        """Parse a batch of JSON messages, as `RecordParser.parse_messages` does."""
        if not self._maps_records:
            return self._parser.parse_messages(messages)
        result = self._parse_documents(messages, self.decode_message)
        rejections = [
            rejection._replace(raw=rejection.raw or messages[rejection.message_index] or b"")
            for rejection in result.rejections
        ]
        return result._replace(rejections=rejections)

    def parse_foreign_messages(
        self, messages: Sequence[Any], decode: Callable[[Any], Any]
    ) -> ParseResult:
        """Parse messages whose unmapped fields must not be copied, since they may be personal.

        Args:
            messages: Encoded messages, in any form that `decode` accepts.
            decode: Returns a record or a list of records, or raises `BadInput` to reject a
                message. Its other exceptions propagate.

        Returns:
            A result in which each rejection has only the mapped fields, under their native names.
        """
        result = self._parse_documents(messages, decode)
        rejections = [
            rejection._replace(raw=self._select_mapped_fields(rejection.raw))
            for rejection in result.rejections
        ]
        return result._replace(rejections=rejections)

    def decode_message(self, message: bytes | None) -> Any:
        """Decode a message that is text. Raises `BadInput` if it is malformed or too large."""
        message = check_message_size(message)
        if self.mapping.preset == SNOWPLOW:
            line = message.decode(errors="replace")
            if snowplow.is_enriched_line(line):
                return snowplow.decode_enriched_line(line)
        return decode_json(_DOCUMENT_DECODER, message)

    def find_original_indexes(self, message: bytes, rejections: list[Rejection]) -> list[Rejection]:
        """Return one message's `rejections` with the indexes of the elements that caused them."""
        if not self._maps_records:
            return rejections
        elements = self._map_elements(_try_decode(self.decode_message, message))
        indexes = [index for index, records in enumerate(elements) for _ in records]
        return [
            rejection._replace(element_index=indexes[rejection.element_index])
            for rejection in rejections
        ]

    def _parse_documents(
        self, messages: Sequence[Any], decode: Callable[[Any], Any]
    ) -> ParseResult:
        mapped_messages: list[MappedRecords] = []
        ignored_counts = {}
        for chunk in iter_chunks(messages, _MESSAGES_PER_CHUNK):
            documents = [_try_decode(decode, message) for message in chunk]
            plain_records = self._mapper.map_plain_records(documents)
            for document, records in zip(documents, plain_records, strict=True):
                if records is not None:
                    mapped_messages.append(records)
                    continue
                elements = self._map_elements(document)
                if ignored_count := elements.count([]):
                    ignored_counts[len(mapped_messages)] = ignored_count
                mapped_messages.append(list(chain.from_iterable(elements)))
        result = self._validate_together(mapped_messages) or self._validate_each(mapped_messages)
        return result._replace(ignored_counts=ignored_counts)

    def _map_elements(self, document: Any) -> list[MappedRecords]:
        """Return the native records of each element of an array, or of a single record."""
        if isinstance(document, BadInput):
            return [[document]]
        elements: list[MappedRecords] = []
        for element in document if type(document) is list else (document,):
            try:
                elements.append(self._mapper.map_record(element))
            except BadInput as error:
                elements.append([error.with_traceback(None)])
        return elements

    def _validate_together(self, mapped_messages: list[MappedRecords]) -> ParseResult | None:
        """Validate all records as one message, for speed. Return None unless all are events."""
        records = list(chain.from_iterable(mapped_messages))
        result = self._parser.parse_messages([_encode_records(records)])
        if result.rejections or result.items:
            return None
        return result._replace(event_indexes=index_elements(mapped_messages))

    def _validate_each(self, mapped_messages: list[MappedRecords]) -> ParseResult:
        result = self._parser.parse_messages(list(map(_encode_records, mapped_messages)))
        rejections = []
        for rejection in result.rejections:
            record = mapped_messages[rejection.message_index][rejection.element_index]
            if isinstance(record, BadInput):
                rejection = rejection._replace(reason=str(record), raw=b"")
            rejections.append(rejection)
        return result._replace(rejections=rejections)

    def _select_mapped_fields(self, raw: bytes) -> bytes:
        fields: dict[str, Any] = {}
        with suppress(*JSON_DECODE_ERRORS):
            fields = msgspec.json.decode(raw, type=dict[str, Any]) | read_aliases(raw, {}).values
        names = (*_EVENT_FIELDS, "event") if self.mapping.weights else _EVENT_FIELDS
        return _encode_json({name: fields[name] for name in names if name in fields})


def _try_decode(decode: Callable[[Any], Any], message: Any) -> Any:
    """Return the decoded message, or the `BadInput` that rejects it."""
    try:
        return decode(message)
    except BadInput as error:
        return error.with_traceback(None)


def _encode_records(records: MappedRecords) -> bytes:
    """Encode records as a JSON array. An error becomes a string, which validation rejects."""
    try:
        return _encode_json(records)
    except (RecursionError, UnicodeEncodeError, OverflowError):
        return b"{}"  # rejected for its missing fields
