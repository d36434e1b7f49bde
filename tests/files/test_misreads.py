"""Inputs that are read correctly, or rejected with an option that works."""

import json
import re
from uuid import UUID

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sharding.domain.catalogue import Item
from sharding.domain.constants import UNDATED
from streamer.errors import BadInput
from streamer.files import read_id_rows, read_items, read_ratings
from streamer.operations.catalogue_report import report_id_matches
from streamer.validation.scalars import parse_id
from tests.support.file_helpers import read_rows


def get_suggested_overrides(source):
    """Returns the `--columns` values suggested by the error for `source`."""
    with pytest.raises(BadInput) as error:
        read_ratings(source)
    return re.findall(r"--columns ([\w=,]*\w)", str(error.value))


def read_pairs(source, **options):
    return [(row.user, row.item) for row in read_rows(source, **options)]


@pytest.mark.parametrize("delimiter", ["\t", ",", ";", "|", " "])
def test_merged_rows_are_rejected(write_file, delimiter):
    text = 'user,item,rating,review\na,1,5,"Best\nb,2,4,fine\nc,3,3,15"\nd,4,2,meh\n'
    path = write_file(text.replace(",", delimiter))
    assert [
        len(read_rows(path, columns=overrides)) for overrides in get_suggested_overrides(path)
    ] == [4, 2]


@pytest.mark.parametrize("review", ["Good,\nwell, I, think, so", "a\n\nb", "x\ny,z,w,v"])
def test_multi_line_cell_is_one_row(write_file, review):
    path = write_file(f'user,item,rating,review\na,1,5,"{review}"\nb,2,4,fine\n')
    assert read_pairs(path) == [("a", "1"), ("b", "2")]


@pytest.mark.parametrize(
    ("delimiter", "titles"),
    [("\t", ['"Odd" Ed', '"Heroes"', '"Open', '12" mix']), (",", ['"Odd" Ed', "Other"])],
)
def test_literal_quotes_stay_in_titles(write_file, delimiter, titles):
    lines = [f"{index}{delimiter}{title}\n" for index, title in enumerate(titles)]
    assert [
        item.title for item in read_items(write_file(f"id{delimiter}name\n" + "".join(lines)))
    ] == titles


def test_unrecognized_rating_and_time_are_rejected(make_source):
    columns = {"Feedback": [9, 2], "Bought": ["1970-01-02 00:00:00", "1970-01-03 00:00:00"]}
    source = make_source({"user": [1, 1], "item": [1, 2], **columns})
    first_rows = [
        read_rows(source, columns=overrides)[0] for overrides in get_suggested_overrides(source)
    ]
    assert [(row.value, row.time) for row in first_rows] == [
        (9000, 86_400_000),
        (1000, UNDATED),
    ]


def test_attributes_are_not_ratings_or_times(make_source):
    columns = {"sessionId": [5], "unit_price": [2.5], "release_date": ["2001-01-01"], "tag": ["x"]}
    assert read_rows(make_source({"user": [1], "item": [2], **columns})) == [
        ("1", "2", 1000, UNDATED)
    ]


def test_null_marker_is_a_bad_row(make_source, tmp_path):
    source = make_source({"user": ["NA", "Nan", "a"], "item": ["x", "y", "\\N"]})
    assert get_suggested_overrides(source) == ["ids=literal"]
    assert len(read_rows(source, columns="ids=literal")) == 3
    assert read_pairs(source, bad_rows=tmp_path / "bad.csv") == [("Nan", "y")]


def test_repeated_header_is_skipped(make_source):
    source = make_source({"user_id": ["1", "user_id", "2"], "item_id": ["10", "item_id", "10"]})
    assert read_pairs(source) == [("1", "10"), ("2", "10")]


@pytest.mark.parametrize("first_header", ["user_id,item_id\n", ""])
@pytest.mark.parametrize(
    "second_header", ['\ufeff"user_id","item_id"', "UserId,movieId", "# user,item"]
)
def test_repeated_header_with_aliases_is_skipped(write_file, first_header, second_header):
    assert read_pairs(write_file(f"{first_header}1,10\n{second_header}\n2,10\n")) == [
        ("1", "10"),
        ("2", "10"),
    ]


def test_reordered_header_is_rejected(write_file, tmp_path):
    with pytest.raises(BadInput, match="line 3: a second header"):
        read_ratings(
            write_file("user,item\n1,10\nitem,user\n10,2\n"), bad_rows=tmp_path / "bad.csv"
        )


def test_repeated_header_is_skipped_in_catalogues_and_id_lists(write_file):
    assert len(read_items(write_file("id,name\n1,A\nid,name\nitem,B\n"))) == 2
    assert read_id_rows(write_file("user\n1\nuser\n2\n"), ["user"]) == [("1",), ("2",)]


@pytest.mark.parametrize("delimiter", [" ", "\t", ","])
@pytest.mark.parametrize("marker", ["# ", "#", "% ", "// ", "-- ", "# Fields: "])
def test_commented_header_names_columns(write_file, marker, delimiter):
    body = "10 1 4\n11 1 5\n".replace(" ", delimiter)
    path = write_file(f"# Nodes: 3\n{marker}item user rating\n{body}# the end\n")
    assert read_pairs(path) == [("1", "10"), ("1", "11")]


def test_comment_as_wide_as_a_row_is_rejected(write_file):
    assert get_suggested_overrides(write_file("user,item\n1,10\n# first, second\n")) == [
        "ids=literal"
    ]


@pytest.mark.parametrize(
    "line", ["1,2014-04-07T10:51:09Z,7,0", "1,7,1396867869", "1396867869000,1,7,view", "1,4.5,7"]
)
def test_implausible_positional_default_is_rejected(write_file, line):
    path = write_file(f"{line}\n{line}\n")
    assert read_pairs(path, columns=get_suggested_overrides(path)[0]) == [("1", "7")] * 2


@pytest.mark.parametrize("preamble", ["sep=,\n", "Weekly report\n\n", "# exported\n"])
def test_id_list_header_may_follow_a_title(write_file, preamble):
    assert read_id_rows(write_file(f"{preamble}user\nann\n"), ["user"]) == [("ann",)]


def test_all_zero_ratings_warn(make_source, caplog):
    read_ratings(make_source({"user": [1, 2], "item": [1, 2], "value": [0, 1]}))
    assert not caplog.text
    read_ratings(make_source({"user": [1, 2], "item": [1, 2], "value": [0, 0]}))
    assert "rating=none" in caplog.text


def test_time_alias_applies_per_record():
    records = [{"user": 1, "item": 1, "time": 5}, {"user": 1, "item": 1, "timestamp": 3}]
    assert [row.time for row in read_rows(records)] == [5000, 3000]
    assert "ignored" not in " ".join(read_ratings(records).format_summary())


def test_ignored_catalogue_columns_warn(make_source, caplog):
    read_items(make_source({"Game_ID": [3], "Game Name": ["Lamp"], "class": ["Puzzle"]}))
    assert "'Game Name', 'class'" in caplog.text


@pytest.mark.parametrize("catalogue_id", ["3.0", "003", "x"])
def test_unmatched_catalogue_ids_warn(catalogue_id, caplog):
    caplog.set_level("WARNING", logger="streamer")  # a command run in this process lowers it
    report_id_matches([Item("3")], ["3", "4"])
    assert not caplog.text
    report_id_matches([Item(catalogue_id)], ["3", "4"])
    assert re.search(f"0 of 1 .*'{catalogue_id}'.*'3'", caplog.text)


def test_nested_categories_are_flattened(write_file):
    categories = [["Books", "Music"], ["Books", {"id": 1, "name": "Gifts"}]]
    for value in (categories, json.dumps(categories), str(categories)):
        path = write_file(json.dumps({"asin": "1", "categories": value}))
        assert read_items(path)[0].categories == ("Books", "Music", "Gifts")


def test_uuid_is_converted_to_text(tmp_path):
    uuid = UUID(int=7)
    columns = {"user": [uuid], "item": [uuid]}
    table = pa.table({name: pa.array([uuid.bytes], pa.uuid()) for name in columns})
    pq.write_table(table, tmp_path / "table")
    frames = [pd.DataFrame(columns), pl.DataFrame(columns), table]
    for source in (columns, [{"user": uuid, "item": uuid}], *frames, tmp_path / "table"):
        assert read_pairs(source) == [(parse_id(uuid), str(uuid))]
        assert read_items(source) == [Item(str(uuid))]
