"""Writing tables, and reading them back."""

import csv
import json
from datetime import UTC, datetime
from decimal import Decimal

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sharding.domain.constants import UNDATED
from streamer.errors import BadUsage, StreamerError
from streamer.files import (
    DictionaryText,
    ThousandthsColumn,
    TimestampColumn,
    write_table,
)
from streamer.files.csv_escape import escape_cell, unescape_cell
from streamer.files.writers import table_writer
from streamer.formatting import escape_control_characters, format_timestamp
from streamer.validation.scalars import MIN_TIME_MS
from tests.support.file_helpers import EventRow, read_rows

TABLE = {
    "id": DictionaryText(["=1+1", "a,b"], np.array([1, 0])),
    "rank": np.array([1, 2]),
    "score": ThousandthsColumn(np.array([242_000, -50])),
    "time": TimestampColumn(np.array([10**12, UNDATED])),
    "similarity": [0.000012345, float("nan")],
}
SPECIAL_CHARACTER_IDS = st.text(
    st.sampled_from("'\" =+-@,;|:\\#1a\u00a0\u2028\ufeff"), min_size=1, max_size=6
)
IDS = SPECIAL_CHARACTER_IDS | st.text(
    st.characters(exclude_categories=["Cc", "Cs"]), min_size=1, max_size=20
)
TIMES = st.just(UNDATED) | st.integers(MIN_TIME_MS, 17 * 10**11) | st.integers(0, 17 * 10**11)
RATINGS = st.lists(st.builds(EventRow, IDS, IDS, st.integers(-(10**9), 10**9), TIMES), max_size=30)


def test_csv_output_is_quoted_and_escaped(capsys):
    write_table(TABLE, None)
    assert capsys.readouterr().out == (
        "id,rank,score,time,similarity\n"
        '"a,b",1,242,2001-09-09T01:46:40Z,0.000012345\n'
        "'=1+1,2,-0.05,,\n"
    )


def test_json_and_json_lines_hold_the_same_records(capsys, tmp_path, monkeypatch):
    monkeypatch.setattr(table_writer, "ROWS_PER_BLOCK", 1)
    write_table(TABLE, None, format="jsonl")
    records = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert records[1] == {"id": "=1+1", "rank": 2, "score": -0.05, "time": None, "similarity": None}
    write_table(TABLE, tmp_path / "out.json")
    assert json.loads((tmp_path / "out.json").read_text()) == records


def test_parquet_output_has_typed_columns(tmp_path):
    write_table(TABLE, tmp_path / "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet").to_pydict() == {
        "id": ["a,b", "=1+1"],
        "rank": [1, 2],
        "score": [Decimal(242), Decimal("-0.05")],
        "time": [datetime(2001, 9, 9, 1, 46, 40, tzinfo=UTC), None],
        "similarity": [0.000012345, None],
    }


@pytest.mark.parametrize("extension", ["csv", "tsv.gz", "jsonl", "json", "parquet", "parquet.gz"])
@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(ratings=RATINGS)
def test_exported_ratings_round_trip(tmp_path_factory, extension, ratings):
    path = tmp_path_factory.mktemp("export") / f"ratings.{extension}"
    times = [row.time for row in ratings]
    table = {
        "user": [row.user for row in ratings],
        "item": [row.item for row in ratings],
        "rating": ThousandthsColumn([row.value for row in ratings]),
        "time": TimestampColumn(times),
    }
    write_table(table, path)
    if ratings or extension != "jsonl":  # no rows make an empty file
        assert read_rows(path, columns="ids=literal") == ratings
    if extension == "csv":
        with path.open(encoding="utf-8", newline="") as file:
            written_times = [row["time"] for row in csv.DictReader(file)]
        assert written_times == [
            "" if time == UNDATED else format_timestamp(time) for time in times
        ]


@settings(max_examples=500, derandomize=True, database=None)
@given(IDS)
def test_escaping_neutralizes_formulas_and_round_trips(text):
    cell = escape_cell(text)
    assert unescape_cell(cell) == text
    assert cell == cell.strip()
    assert cell[0] not in "=+-@" or cell[1:].isdigit()


@pytest.mark.parametrize("name", ["out.xlsx", "out", "out.gz", "absent/out.csv"])
def test_invalid_destination_is_rejected(tmp_path, name):
    with pytest.raises(BadUsage, match="out"):
        table_writer.check_destination(tmp_path / name)


def test_failed_write_keeps_the_old_file(write_file):
    path = write_file("old", "out.csv")
    with pytest.raises(IndexError):
        write_table({"id": DictionaryText([], np.array([0]))}, path)
    assert path.read_text() == "old"
    assert list(path.parent.iterdir()) == [path]


def test_duckdb_failure_names_the_parquet_destination(write_file):
    path = write_file("old", "out.parquet")
    with pytest.raises(StreamerError, match=r"cannot write .*out\.parquet: "):
        write_table({"count": [2**64 - 1]}, path)  # overflows BIGINT
    assert path.read_text() == "old"


def test_control_characters_are_escaped():
    assert escape_control_characters("é \x1b[2J\n\x9b\u202e[b]") == "é \\x1b[2J\\n\\x9b\\u202e[b]"
