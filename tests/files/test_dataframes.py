"""Records, data frames and Parquet."""

import json
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sharding.domain.catalogue import Item
from sharding.domain.constants import FORGET, UNDATED, UNRATE
from streamer.errors import BadInput
from streamer.files import read_items, read_ratings
from streamer.files.formats import json_records
from streamer.files.readers import ratings
from tests.support.file_helpers import get_event_rows, read_rows

LARGE_ID = 2**53 + 1
COLUMNS = {
    "userId": [LARGE_ID, 7],
    "item": ["007", " x"],
    "rating": [4.5, 3.0],
    "time": [datetime(2001, 9, 9, 1, 46, 40, tzinfo=UTC), None],
}
EXPECTED_ROWS = [(str(LARGE_ID), "007", 4500, 10**12), ("7", " x", 3000, UNDATED)]


@pytest.fixture(params=["dict", "pandas", "polars", "arrow", "parquet"])
def make_table(request, tmp_path):
    def write_parquet(columns):
        pq.write_table(pa.table(columns), tmp_path / "table")
        return tmp_path / "table"

    factories = {"pandas": pd.DataFrame, "polars": pl.DataFrame, "arrow": pa.table}
    return {**factories, "dict": dict, "parquet": write_parquet}[request.param]


@pytest.mark.parametrize("max_rows", [0, 100], ids=["encoded", "unencoded"])
def test_table_types_give_the_same_rows(make_table, monkeypatch, max_rows):
    monkeypatch.setattr(ratings, "MAX_UNENCODED_ROWS", max_rows)
    assert read_rows(make_table(COLUMNS)) == EXPECTED_ROWS


def test_float_ids_are_accepted_only_when_exact(make_table):
    assert read_rows(make_table({"user": [7.0], "item": [1]}))[0].user == "7"
    for users in ([7.0, 7.5], [7.0, float(LARGE_ID)], np.float32([7, 2**24 + 1])):
        with pytest.raises(BadInput, match=r"row 2: the user .* is a float"):
            read_ratings(make_table({"user": users, "item": [1, 2]}))


def test_null_rating_is_rejected(make_table):
    with pytest.raises(BadInput, match="row 2: the rating is missing"):
        read_ratings(make_table({"user": [1, 2], "item": [1, 2], "rating": [1.0, None]}))


def test_catalogue_is_read_from_each_table_type(make_table):
    columns = {"id": [1, 2], "genres": [["a", "é"], ["b", "c"]], "available": [False, None]}
    assert read_items(make_table(columns)) == [
        Item("1", None, ("a", "é"), False),
        Item("2", None, ("b", "c")),
    ]


@pytest.mark.parametrize("make_frame", [pl.DataFrame, pa.table, pd.DataFrame])
def test_integer_ids_keep_precision_in_nullable_column(tmp_path, make_frame):
    users = pd.array([LARGE_ID, None], "Int64") if make_frame is pd.DataFrame else [LARGE_ID, None]
    rows = read_rows(make_frame({"user": users, "item": [1, 2]}), bad_rows=tmp_path / "bad.csv")
    assert rows == [(str(LARGE_ID), "1", 1000, UNDATED)]


def test_pandas_index_and_unnamed_columns_are_read():
    assert read_rows(pd.DataFrame(COLUMNS).set_index(["userId", "item"])) == EXPECTED_ROWS
    assert read_rows(pd.DataFrame([[1, 2, 3]])) == [("1", "2", 3000, UNDATED)]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"user": [1, 2], "item": [1]}, "differ in length"),
        ({"user": "ab", "item": "cd"}, "must be a list"),
        ({"user": [1, True], "item": [1, 2]}, "row 2: the user True"),
        ([(1, 2, 3)], "record 1: a record must be an object"),
        (42, "cannot read"),
    ],
)
def test_invalid_python_source_is_rejected(source, message):
    with pytest.raises(BadInput, match=message):
        read_ratings(source)


@pytest.fixture(params=["list", "file"])
def make_source(request, write_file):
    def write_json_lines(records):
        return write_file("\n".join(map(json.dumps, records)))

    return list if request.param == "list" else write_json_lines


def test_records_support_each_op(make_source):
    source = [
        {"user": 10**30, "item": "a", "rating": 5, "time": 100, "timestamp": "x", "user_id": 1},
        {"op": "item", "item": "a", "title": "A", "categories": ["c"], "available": False},
        {"op": "unrate", "user": "7", "item": "a"},
        {"op": "forget", "user": 7, "item": "ignored", "time": "1970-01-02"},
    ]
    result = read_ratings(make_source(source))
    assert get_event_rows(result.events) == [
        (str(10**30), "a", 5000, 100_000),
        ("7", "a", UNRATE, UNDATED),
        ("7", "", FORGET, 86_400_000),
    ]
    assert result.items == [Item("a", "A", ("c",), False)]


def test_records_may_omit_fields_unused_by_their_op(make_source):
    assert read_rows(make_source([{"op": "forget", "user": 1}])) == [("1", "", FORGET, UNDATED)]
    assert read_ratings(make_source([{"op": "item", "item": 1}])).items == [Item("1")]
    assert read_rows([]) == []


def test_field_may_first_appear_in_a_later_batch(make_source, monkeypatch):
    monkeypatch.setattr(json_records, "RECORDS_PER_BATCH", 1)
    source = [{"user": 1, "item": 2}, {"user": 1, "item": 3, "time": 5}]
    assert read_rows(make_source(source)) == [("1", "2", 1000, UNDATED), ("1", "3", 1000, 5000)]


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        ({"user": 1, "item": 2}, "the rating is missing"),
        ({"user": 1, "item": 2, "rating": True}, "not a number"),
        ({"user": [1], "item": 2, "rating": 1}, "must be a string or an integer"),
        ({"op": "like", "user": 1, "item": 2}, "the op 'like'"),
        ({"op": "unrate", "user": 1}, "the item is missing"),
        ({"op": "forget", "user": 1, "time": "soon"}, "the time 'soon'"),
        ({"op": "item", "title": "A"}, "the item is missing"),
        ({"op": "item", "item": 1, "title": []}, "title"),
        (None, "a record must be an object"),
    ],
)
def test_bad_record_is_rejected_or_skipped(make_source, tmp_path, record, reason):
    source = make_source([{"user": 1, "item": 2, "rating": 1}, record])
    with pytest.raises(BadInput, match=f"(line|record) 2: .*{reason}"):
        read_ratings(source)
    result = read_ratings(source, bad_rows=tmp_path / "bad.csv")
    assert (result.events.size, result.items, result.skipped_count) == (1, [], 1)


def test_nesting_is_limited_to_100_levels(write_file):
    def write_nested_record(depth):
        return write_file(f'{{"user": 1, "item": 1, "other": {"[" * depth}{"]" * depth}}}')

    assert read_ratings(write_nested_record(99)).events.size == 1
    with pytest.raises(BadInput, match=r"line 1: .*limit is 100 levels"):
        read_ratings(write_nested_record(100))


def test_nesting_of_any_depth_is_a_bad_row(write_file, tmp_path):
    depths = range(1, 1200, 3)
    lines = (f'{{"user": {"[" * depth}{"]" * depth}, "item": 1}}\n' for depth in depths)
    assert read_ratings(write_file("".join(lines)), bad_rows=tmp_path / "bad").skipped_count == len(
        depths
    )
