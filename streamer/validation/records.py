"""Parsing of JSON records from the ratings topic, a file or an HTTP request into events.

In this module a *message* is one Kafka record's value or one request body, and a *record* is one
JSON object in it.
"""

from collections.abc import Collection, Mapping, Sequence, Sized
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
import numpy as np

from sharding.domain.arrays import Int64Array
from sharding.domain.catalogue import Item
from sharding.domain.constants import FORGET, MERGE, UNDATED, UNRATE, from_thousandths
from sharding.domain.events import Events
from streamer.errors import BadInput
from streamer.formatting import format_value
from streamer.validation import columns
from streamer.validation.aliases import (
    FIELDS,
    JSON_DECODE_ERRORS,
    MIN_PLAUSIBLE_TIME_MS,
    find_aliases,
    read_aliases,
)
from streamer.validation.debezium import DELETED_FIELD, is_deleted_marker
from streamer.validation.scalars import parse_event_time, parse_id, parse_rating

MAX_MESSAGE_BYTES = 1_000_000
MAX_ITEM_BYTES = 100_000
IMPLICIT_RATING = 1
MAX_LAYOUT_CHARACTERS = 20_000  # the total length of a layout's keys
_OBJECTS_DECODER = msgspec.json.Decoder(dict[str, msgspec.Raw] | list[dict[str, msgspec.Raw]])
_ARRAY_DECODER = msgspec.json.Decoder(list[msgspec.Raw])


class Rejection(NamedTuple):
    """An invalid record, or a message that cannot be split into records."""

    message_index: int  # in the batch
    element_index: int  # in the message's array; 0 if the message is not an array
    reason: str
    raw: bytes


class ParseResult(NamedTuple):
    """The valid and invalid records of a batch of messages, each in input order."""

    events: Events
    event_indexes: Int64Array  # shape (event count, 2): the message index and the element index
    items: list[Item]
    item_indexes: Int64Array  # shape (item count, 2), like `event_indexes`
    rejections: list[Rejection]
    ignored_counts: Mapping[int, int] = {}  # by message index: the records that a mapping ignores


class _Event(msgspec.Struct, gc=False):
    user: str
    item: str  # empty for a `forget`, and the target of a `merge`
    value: int  # a rating in thousandths, `UNRATE`, `FORGET` or `MERGE`
    time_ms: int


class _Layout(NamedTuple):
    """A decoder for messages with a known set of keys. Any other key raises an error."""

    decoder: msgspec.json.Decoder[Any]
    is_time_aliased: bool
    unread_alias_fields: Collection[str]


def build_record_type(
    field_keys: Mapping[str, str], ignored_keys: Collection[str] | None = None
) -> Any:
    """Define the struct type of a JSON record.

    Args:
        field_keys: The topic's mapping from fields to JSON keys, such as {"user": "uid"}.
        ignored_keys: If not None, decoding fails at any unknown key except these.

    Returns:
        A `msgspec.Struct` type with the attributes `FIELDS` and `deleted`, which accept any value
        and default to None.

    Raises:
        ValueError: Two fields have the same key, or msgspec does not support a key.
    """
    ignored_fields = {f"ignored_{index}": key for index, key in enumerate(ignored_keys or ())}
    fields: list[Any] = [(field, Any, None) for field in (*FIELDS, "deleted")]
    fields += [(field, msgspec.Raw, None) for field in ignored_fields]
    return msgspec.defstruct(
        "Record",
        fields,
        rename={"deleted": DELETED_FIELD, **field_keys, **ignored_fields},
        omit_defaults=True,
        gc=False,
        forbid_unknown_fields=ignored_keys is not None,
    )


@lru_cache(maxsize=64)
def _build_layout(keys: frozenset[str], field_key_pairs: tuple[tuple[str, str], ...]) -> _Layout:
    field_keys = dict(field_key_pairs)
    aliases_by_field = find_aliases(keys, field_keys)
    alias_keys = {
        field: aliases[0].name for field, aliases in aliases_by_field.items() if len(aliases) == 1
    }
    # Whether an alias of `op` applies depends on the record, so a layout cannot resolve it.
    if "op" in find_aliases(keys - {"op"}, field_keys):
        alias_keys = {}
    decoded_keys = {field: field for field in FIELDS} | field_keys | alias_keys
    ignored_keys = keys.difference(decoded_keys.values(), [DELETED_FIELD])
    record_type = build_record_type(decoded_keys, ignored_keys)
    return _Layout(
        decoder=msgspec.json.Decoder(record_type | list[record_type]),  # type: ignore[valid-type]
        is_time_aliased="time" in alias_keys,
        unread_alias_fields=find_aliases(ignored_keys, field_keys).keys(),
    )


class RecordParser:
    """Parses messages that each contain one JSON record or an array of records.

    Args:
        field_keys: The topic's mapping from fields to JSON keys, such as {"user": "uid"}.
        max_rejections: If not None, the rest of a message is skipped after this many rejections.
            It is for callers that discard such a message entirely.
        is_implicit: Whether a missing rating is 1, rather than an error.
        max_message_bytes: Larger messages are rejected.
    """

    def __init__(
        self,
        field_keys: Mapping[str, str] | None = None,
        *,
        max_rejections: int | None = None,
        is_implicit: bool = False,
        max_message_bytes: int = MAX_MESSAGE_BYTES,
    ) -> None:
        self._is_implicit = is_implicit
        self._max_message_bytes = max_message_bytes
        self._field_keys = dict(field_keys or {})
        self._max_rejections = max_rejections
        self._record_decoder = msgspec.json.Decoder(build_record_type(self._field_keys))
        self._native_layout = _build_layout(frozenset(), tuple(self._field_keys.items()))
        self._layout = self._native_layout  # of the previous batch

    def parse_messages(self, messages: Sequence[bytes | None]) -> ParseResult:
        """Parse a batch. The result for a message does not depend on the other messages.

        Args:
            messages: UTF-8 JSON documents. None represents a Kafka record without a value.

        Returns:
            The events and item changes, and a rejection for each invalid record. Invalid input
            never raises an exception.
        """
        with suppress(BadInput, TypeError, ValueError, *JSON_DECODE_ERRORS):
            if result := self._parse_by_column(messages):
                return result
        self._layout = self._native_layout
        return self._parse_by_record(messages)

    def _parse_by_column(self, messages: Sequence[Any]) -> ParseResult | None:
        """Parse a batch of valid ratings only. For any other batch, return None or raise."""
        if max(map(len, messages), default=0) > self._max_message_bytes:
            return None
        documents = self._decode_messages(messages)
        arrays = [document if type(document) is list else (document,) for document in documents]
        records = [record for array in arrays for record in array]
        if not all(
            (record.op is None or record.op == "rate") and record.deleted is None
            for record in records
        ):
            return None
        times = [record.time for record in records]
        if "time" in self._layout.unread_alias_fields and None in times:
            return None
        ratings = [record.rating for record in records]
        if self._is_implicit and "rating" not in self._layout.unread_alias_fields:
            ratings = [IMPLICIT_RATING if rating is None else rating for rating in ratings]
        events = columns.parse_events(
            users=[record.user for record in records],
            items=[record.item for record in records],
            ratings=ratings,
            times=None if times.count(None) == len(times) else times,
        )
        if self._layout.is_time_aliased:
            dated_times = events.time[events.time != UNDATED]
            if (dated_times < MIN_PLAUSIBLE_TIME_MS).any():
                return None
        return ParseResult(
            events=events,
            event_indexes=index_elements(arrays),
            items=[],
            item_indexes=_build_index_array([]),
            rejections=[],
        )

    def _decode_messages(self, messages: Sequence[bytes]) -> list[Any]:
        """Decode with the previous batch's layout, or else with a new layout for this batch."""
        with suppress(msgspec.ValidationError):
            return list(map(self._layout.decoder.decode, messages))
        keys = set[str]()
        for document in map(_OBJECTS_DECODER.decode, messages):
            keys.update(*(document if isinstance(document, list) else (document,)))
        if sum(map(len, keys)) > MAX_LAYOUT_CHARACTERS:
            raise ValueError("the keys exceed MAX_LAYOUT_CHARACTERS")
        self._layout = _build_layout(frozenset(keys), tuple(self._field_keys.items()))
        return list(map(self._layout.decoder.decode, messages))

    def _parse_by_record(self, messages: Sequence[bytes | None]) -> ParseResult:
        events: list[_Event] = []
        event_indexes: list[tuple[int, int]] = []
        items: list[Item] = []
        item_indexes: list[tuple[int, int]] = []
        rejections: list[Rejection] = []
        for message_index, message in enumerate(messages):
            try:
                elements = _split_message(check_message_size(message, self._max_message_bytes))
            except BadInput as error:
                rejections.append(Rejection(message_index, 0, str(error), message or b""))
                continue
            # A message can contain very many elements only if they are short, and those repeat.
            cached_reasons: dict[bytes, str] = {}
            previous_rejection_count = len(rejections)
            for element_index, raw in enumerate(map(bytes, elements)):
                if raw not in cached_reasons:
                    try:
                        record = self._decode_record(raw)
                        if record.op == "item":
                            items.append(_parse_item_record(record))
                            item_indexes.append((message_index, element_index))
                        else:
                            events.append(self._parse_event_record(record))
                            event_indexes.append((message_index, element_index))
                        continue
                    except BadInput as error:
                        cached_reasons[raw] = str(error)
                rejections.append(Rejection(message_index, element_index, cached_reasons[raw], raw))
                if len(rejections) - previous_rejection_count == self._max_rejections:
                    break
        return ParseResult(
            events=Events.from_columns(
                users=[event.user for event in events],
                items=[event.item for event in events],
                values=[event.value for event in events],
                times=[event.time_ms for event in events],
            ),
            event_indexes=_build_index_array(event_indexes),
            items=items,
            item_indexes=_build_index_array(item_indexes),
            rejections=rejections,
        )

    def _parse_event_record(self, record: Any) -> _Event:
        op = record.op
        if op not in (None, "rate", "unrate", "forget", "merge"):
            raise BadInput(f"the op {format_value(op)} is not rate, unrate, forget, merge or item")
        user = parse_id(record.user, "user")
        time_ms = parse_event_time(record.time)
        if op == "forget":
            return _Event(user, "", FORGET, time_ms)
        if op == "merge":
            return _Event(user, parse_id(record.into, "target ('into')"), MERGE, time_ms)
        item = parse_id(record.item, "item")
        if op == "unrate" or is_deleted_marker(record.deleted):
            return _Event(user, item, UNRATE, time_ms)
        rating = IMPLICIT_RATING if record.rating is None and self._is_implicit else record.rating
        return _Event(user, item, parse_rating(rating), time_ms)

    def _decode_record(self, raw: bytes) -> Any:
        """Decode one record, and fill its missing fields from aliases."""
        record = decode_json(self._record_decoder, raw)
        rating_fields = (record.user, record.item, record.rating, record.time)
        if record.op != "item" and None not in rating_fields:
            return record
        aliases = read_aliases(raw, self._field_keys)
        if aliases.errors:
            raise BadInput(aliases.errors[0])
        if not aliases.values:
            return record
        aliased_record = msgspec.structs.replace(record, **aliases.values)
        if record.op == "item" and record.item is not None:
            try:
                _parse_item_record(aliased_record)
            except BadInput:  # optional aliases must not make an item exceed MAX_ITEM_BYTES
                return record
        return aliased_record


def parse_item(item: object, title: object, categories: object, available: object) -> Item:
    """Validate a change to an item's metadata. A field of None is left unchanged.

    Args:
        item: The item id.
        title: A string or None.
        categories: A sequence of strings, or None.
        available: A boolean or None.

    Returns:
        The change, with plain `str` values.

    Raises:
        BadInput: A value is invalid, or the item exceeds `MAX_ITEM_BYTES` as JSON.
    """
    item_id = parse_id(item, "item")
    fields = {"item": item_id, "title": title, "categories": categories, "available": available}
    try:
        converted_item = msgspec.convert(fields, Item)
        # msgspec cannot encode subclasses of `str`, such as `numpy.str_`.
        normalized_item = Item(
            item=item_id,
            title=converted_item.title and str(converted_item.title),
            categories=converted_item.categories and tuple(map(str, converted_item.categories)),
            available=converted_item.available,
        )
        size_bytes = len(msgspec.json.encode(normalized_item))
    except (msgspec.ValidationError, UnicodeEncodeError) as error:
        raise BadInput(f"item {format_value(item_id)}: {error}") from None
    if size_bytes > MAX_ITEM_BYTES:
        raise BadInput(
            f"item {format_value(item_id)}: its metadata is over {MAX_ITEM_BYTES:,} bytes"
        )
    return normalized_item


def build_native_fields(item: str, value: int) -> dict[str, Any]:
    """Return the fields of an event's native record, except for the user and the time."""
    if value == FORGET:
        return {"op": "forget"}
    if value == MERGE:
        return {"op": "merge", "into": item}
    if value == UNRATE:
        return {"op": "unrate", "item": item}
    return {"item": item, "rating": from_thousandths(value)}


def _parse_item_record(record: Any) -> Item:
    return parse_item(
        record.item, title=record.title, categories=record.categories, available=record.available
    )


def check_message_size(message: bytes | None, max_bytes: int = MAX_MESSAGE_BYTES) -> bytes:
    """Return `message`. Raises `BadInput` if it is None, empty or longer than `max_bytes`."""
    if not message:
        raise BadInput("the record has no value")
    if len(message) > max_bytes:
        raise BadInput(f"the message is over the limit of {max_bytes / 10**6:g} MB")
    return message


def _split_message(message: bytes) -> Sequence[bytes | msgspec.Raw]:
    """Return the undecoded elements of an array, or else the whole message as one element."""
    if not message.lstrip().startswith(b"["):
        return [message]
    elements: list[msgspec.Raw] = decode_json(_ARRAY_DECODER, message)
    return elements


def decode_json(decoder: msgspec.json.Decoder[Any], raw: bytes | msgspec.Raw) -> Any:
    """Return `decoder.decode(raw)`. Raises `BadInput` if that fails."""
    try:
        return decoder.decode(raw)
    except RecursionError:
        raise BadInput("the JSON is nested too deeply") from None
    except JSON_DECODE_ERRORS as error:
        raise BadInput(f"not a JSON record: {error}") from None


def index_elements(arrays: Sequence[Sized]) -> Int64Array:
    """Return the array index and the element index of each element, with shape (count, 2)."""
    array_lengths = np.fromiter(map(len, arrays), np.int64, len(arrays))
    array_starts = np.cumsum(array_lengths) - array_lengths
    array_indexes = np.repeat(np.arange(len(arrays)), array_lengths)
    element_indexes = np.arange(len(array_indexes)) - array_starts[array_indexes]
    return np.column_stack([array_indexes, element_indexes])


def _build_index_array(index_pairs: list[tuple[int, int]]) -> Int64Array:
    return np.array(index_pairs, np.int64).reshape(-1, 2)
