"""Parsing of JSON messages into events, item changes and rejections."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sharding.domain.catalogue import Item
from sharding.domain.constants import FORGET, UNDATED, UNRATE
from streamer.validation.records import RecordParser
from tests.support.file_helpers import get_event_rows

VALID_MESSAGE = b'{"user": 7, "item": "007", "rating": 4.5, "time": 100, "other": [1]}'
EXPECTED_ROW = ("7", "007", 4500, 100_000)
PARSER = RecordParser()


def test_parser_accepts_every_op():
    other_records = [
        {"op": "unrate", "user": "7", "item": "a"},
        {"op": "item", "item": 1, "categories": ["c"], "available": False},
        {"op": "forget", "user": "7"},
    ]
    parsed = PARSER.parse_messages([VALID_MESSAGE, json.dumps(other_records).encode()])
    assert get_event_rows(parsed.events) == [
        EXPECTED_ROW,
        ("7", "a", UNRATE, UNDATED),
        ("7", "", FORGET, UNDATED),
    ]
    assert parsed.event_indexes.tolist() == [[0, 0], [1, 0], [1, 2]]
    assert parsed.items == [Item("1", None, ("c",), False)]
    assert parsed.item_indexes.tolist() == [[1, 1]]


def test_parser_applies_topic_field_mapping():
    parsed = RecordParser({"user": "uid"}).parse_messages([VALID_MESSAGE.replace(b"user", b"uid")])
    assert get_event_rows(parsed.events) == [EXPECTED_ROW]


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        (VALID_MESSAGE[:20], "not a JSON record"),
        (None, "no value"),
        (b"\xff\xfe", "not a JSON record"),
        (VALID_MESSAGE.replace(b"4.5", b"NaN"), "not a JSON record"),
        (VALID_MESSAGE.replace(b"4.5", b'"NaN"'), "not a number"),
        (b'{"op": "like"}', "the op 'like'"),
        (b'{"op": "item", "item": 1, "title": 2}', "title"),
        (b'{"user":' + b"[" * 100_000, "nested too deeply"),
        (VALID_MESSAGE + b" " * 1_000_000, "limit of 1 MB"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_invalid_message_does_not_affect_other_messages(message, reason):
    parsed = PARSER.parse_messages([VALID_MESSAGE, message, VALID_MESSAGE])
    assert get_event_rows(parsed.events) == [EXPECTED_ROW, EXPECTED_ROW]
    (rejection,) = parsed.rejections
    assert (rejection.message_index, rejection.raw) == (1, message or b"")
    assert reason in rejection.reason


def test_deep_nesting_is_rejected_without_an_exception():
    nested_arrays = ["[" * depth + "]" * depth for depth in range(800, 1100)]
    messages = [f'{{"user": {array}, "item": 1, "rating": 1}}'.encode() for array in nested_arrays]
    assert len(PARSER.parse_messages(messages).rejections) == len(messages)


IDS = st.integers(0, 10**30) | st.text("a7é\n", max_size=3)
RECORDS = st.fixed_dictionaries(
    {"user": IDS, "item": IDS, "rating": st.integers(-1, 5) | st.floats(0, 5)},
    optional={"time": st.integers(0, 2 * 10**9) | st.floats(0, 1e9) | st.just("2001-01-01")},
)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.lists(RECORDS | st.lists(RECORDS, max_size=2), max_size=3))
def test_columnar_and_per_record_paths_agree(batch):
    """An invalid message disables the columnar path for its batch."""
    messages = [json.dumps(value).encode() for value in batch]
    by_column = PARSER.parse_messages(messages)
    by_record = PARSER.parse_messages([*messages, b"?"])
    assert get_event_rows(by_column.events) == get_event_rows(by_record.events)
    assert by_column.event_indexes.tolist() == by_record.event_indexes.tolist()
    assert by_column.rejections == by_record.rejections[:-1]
