"""Records accept the field names that files do."""

import json
from unittest.mock import Mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sharding.domain.catalogue import Item
from sharding.domain.constants import FORGET, UNDATED, UNRATE
from streamer.files import read_ratings
from streamer.kafka.dead_letters import RejectedEvent, build_export_record
from streamer.validation import records
from streamer.validation.records import RecordParser
from tests.support.file_helpers import get_event_rows

NATIVE_RECORD = {"user": "u", "item": "i", "rating": 4}
TIME_SECONDS = 1_600_000_000
DATED_ROW = ("u", "i", 4000, TIME_SECONDS * 1000)
UNDATED_ROW = ("u", "i", 4000, UNDATED)


def parse_record(record, field_keys=None):
    """Parse `record` alone and with an invalid message, which disables the columnar path."""
    message = json.dumps(record).encode()
    parsed = RecordParser(field_keys).parse_messages([message])
    assert get_event_rows(
        RecordParser(field_keys).parse_messages([message, b"?"]).events
    ) == get_event_rows(parsed.events)
    return parsed


@pytest.mark.parametrize(
    "record",
    [
        NATIVE_RECORD | {"timestamp": TIME_SECONDS},
        NATIVE_RECORD | {"Created-At": "2020-09-13T12:26:40Z"},
        NATIVE_RECORD | {"date": "2001-01-01", "ts": TIME_SECONDS},
        {"userId": "u", "movie_id": "i", "Stars": 4, "unixReviewTime": TIME_SECONDS},
    ],
    ids=str,
)
def test_alias_is_read_as_in_a_table(record):
    assert get_event_rows(parse_record(record).events) == [DATED_ROW]
    assert get_event_rows(read_ratings([record]).events) == [DATED_ROW]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (
            NATIVE_RECORD | {"time": TIME_SECONDS, "timestamp": 5, "userId": "x", "score": 1},
            DATED_ROW,
        ),
        (NATIVE_RECORD | {"time": None, "timestamp": TIME_SECONDS}, UNDATED_ROW),
        (NATIVE_RECORD | {"date": "yesterday"}, UNDATED_ROW),
        (NATIVE_RECORD | {"timestamp": "9000-01-01"}, UNDATED_ROW),
        (NATIVE_RECORD | {"timestamp": {"seconds": 1}}, UNDATED_ROW),
        (NATIVE_RECORD | {"epoch": 3}, UNDATED_ROW),
        (NATIVE_RECORD | {"ts": TIME_SECONDS, "event_time": TIME_SECONDS + 1}, UNDATED_ROW),
        (NATIVE_RECORD | {"Op": "forget", "name": 1, "item_name": 2}, UNDATED_ROW),
        ({"op": "forget", "user": "u", "created_at": TIME_SECONDS}, ("u", "", FORGET, UNDATED)),
        ({"op": "forget", "user": "u", "timestamp": 5}, ("u", "", FORGET, 5000)),
        ({"OP": "unrate", "uid": "u", "sku": "i", "ts": 5}, ("u", "i", UNRATE, 5000)),
    ],
    ids=str,
)
def test_alias_precedence(record, expected):
    assert get_event_rows(parse_record(record).events) == [expected]


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        ({"user": "u", "movieId": 1, "bookId": 2, "rating": 4}, "both 'movieId' and 'bookId'"),
        ({"uid": "u", "item": 1, "rating": 4, "ts": "soon"}, "the time 'soon'"),
        (NATIVE_RECORD | {"rating": None, "score": 1}, "the rating is missing"),
    ],
)
def test_aliased_record_is_validated(record, reason):
    (rejection,) = parse_record(record).rejections
    assert reason in rejection.reason


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"sku": "i", "name": "N", "genres": ["g"]}, Item("i", "N", ("g",))),
        ({"item": "i", "name": 7, "in_stock": False}, Item("i", available=False)),
        ({"item": "i", "name": "n" * 100_001}, Item("i")),
    ],
)
def test_item_aliases(fields, expected):
    assert parse_record({"op": "item"} | fields).items == [expected]


def test_topic_mapping_takes_precedence_over_aliases():
    record = {"who": "u", "item": "i", "ts": 4, "date": TIME_SECONDS}
    assert get_event_rows(parse_record(record, {"user": "who", "rating": "ts"}).events) == [
        DATED_ROW
    ]
    record = NATIVE_RECORD | {"timestamp": TIME_SECONDS}
    assert get_event_rows(parse_record(record, {"time": "when"}).events) == [UNDATED_ROW]


TIMES = st.sampled_from([TIME_SECONDS, TIME_SECONDS + 1, 3, None])
RECORDS = st.builds(
    lambda required, optional: required | optional,
    st.sampled_from([NATIVE_RECORD, {"uid": "v", "sku": "j", "stars": 2}]),
    st.dictionaries(
        st.sampled_from(["time", "timestamp", "ts", "epoch", "date"]), TIMES, max_size=2
    )
    | st.dictionaries(st.sampled_from(["score", "userId", 'a"b', "name"]), st.just(1), max_size=2)
    | st.dictionaries(st.sampled_from(["op", "Op"]), st.sampled_from(["rate", "unrate"])),
)


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.lists(RECORDS, min_size=1, max_size=2), max_size=4),
    st.sampled_from([{}, {"time": "ts"}, {"user": "uid"}]),
)
def test_result_is_independent_of_batching(batches, field_keys):
    parser = RecordParser(field_keys)
    for batch in batches:
        messages = [json.dumps(record).encode() for record in batch]
        expected = RecordParser(field_keys).parse_messages([*messages, b"?"])
        assert get_event_rows(parser.parse_messages(messages).events) == get_event_rows(
            expected.events
        )


def test_rejected_export_uses_native_names():
    event = RejectedEvent(
        reason="invalid", partition=0, offset=0, index=0, time=TIME_SECONDS * 1000
    )
    originals = [
        {"userId": "u", "movieId": "i", "stars": "bad", "timestamp": TIME_SECONDS - 1},
        NATIVE_RECORD | {"rating": "bad", "timestamp": "ignored", "user_id": "x"},
    ]
    exported = [build_export_record(event, json.dumps(record).encode(), {}) for record in originals]
    corrected = [record | {"rating": 4} for record in exported]
    earlier_row = ("u", "i", 4000, (TIME_SECONDS - 1) * 1000)
    assert get_event_rows(read_ratings(corrected).events) == [earlier_row, DATED_ROW]


def test_repeated_invalid_element_is_decoded_once_and_rejected_each_time(monkeypatch):
    decode_spy = Mock(wraps=records.decode_json)
    monkeypatch.setattr(records, "decode_json", decode_spy)
    parsed = RecordParser().parse_messages([json.dumps([0] * 1000 + [NATIVE_RECORD]).encode()])
    assert [rejection.element_index for rejection in parsed.rejections] == list(range(1000))
    assert get_event_rows(parsed.events) == [UNDATED_ROW]
    assert decode_spy.call_count == 3  # the array, 0 and the rating


def test_max_rejections_applies_to_each_message():
    parsed = RecordParser(max_rejections=2).parse_messages([b"[1,2,3]", b"[4,5,6]"])
    assert [rejection.raw for rejection in parsed.rejections] == [b"1", b"2", b"4", b"5"]
