"""Ratings and times in locale-dependent formats, and bad rows."""

import csv

import pytest

from sharding.domain.constants import UNDATED
from streamer.errors import BadInput, BadUsage
from streamer.files import read_ratings
from streamer.validation.scalars import parse_date
from tests.support.file_helpers import get_event_rows, read_rows


def format_table(role, cells, delimiter="\t"):
    lines = [("user", "item", role), *(("a", "b", cell) for cell in cells)]
    return "".join(delimiter.join(line) + "\n" for line in lines)


@pytest.mark.parametrize(
    "cell",
    [
        "1700000000",
        "1700000000.0",
        "1700000000000",
        "1700000000000000999",
        "1,700,000,000",
        "2023-11-14T22:13:20Z",
        "2023-11-14 22:13:20.0009",
        "2023-11-14T23:13:20+01:00",
        "2023-11-14 22:13:20 UTC",
        "2023/11/14 22:13:20",
        "14.11.2023 22:13:20",
        "11/14/23 10:13:20 PM",
        "14-Nov-2023 22:13:20",
        "November 14, 2023 10:13:20 pm",
        "Tue, 14 Nov 2023 23:13:20 GMT+0100",
    ],
)
def test_time_formats_give_the_same_instant(write_file, cell):
    assert read_rows(write_file(format_table("time", [cell])))[0].time == 1_700_000_000_000


@pytest.mark.parametrize(
    ("cells", "columns", "expected"),
    [
        (["01/02/2020", "13/02/2020"], None, ["2020-02-01", "2020-02-13"]),
        (["01/02/2020", "02/13/2020"], None, ["2020-01-02", "2020-02-13"]),
        (["01/02/2020"], "dates=dmy", ["2020-02-01"]),
        (["01/02/2020"], "dates=mdy", ["2020-01-02"]),
        (["20200102", "19991231"], None, ["2020-01-02", "1999-12-31"]),
        (["43845.5"], "dates=excel", ["2020-01-15T12:00"]),
        (["43845"], "dates=unix", [43845]),
        (["100", "2001"], None, [100, 2001]),
        (["1969-12-31", "1975-01-01", ""], None, ["1969-12-31", "1975-01-01", None]),
        (["978300760"] * 300 + ["978300760.75", "0", ""], None, [978300760.75, 0, None]),
    ],
)
def test_date_format_is_inferred_from_the_column(write_file, cells, columns, expected):
    times = [
        row.time for row in read_rows(write_file(format_table("time", cells)), columns=columns)
    ]
    assert times[-len(expected) :] == [
        UNDATED if date is None else parse_date(date) for date in expected
    ]


@pytest.mark.parametrize(
    ("role", "cells", "message"),
    [
        ("time", ["01/01/2020", "01/02/2020"], "line 3.*dates=dmy"),
        ("time", ["13/01/2020", "01/13/2020"], "line 2.*day first"),
        ("time", ["43845"], "line 2.*dates=excel"),
        ("rating", ["1", "1,250"], "line 3.*decimal=comma"),
    ],
)
def test_ambiguous_format_is_rejected_even_when_skipping(
    write_file, tmp_path, role, cells, message
):
    with pytest.raises(BadInput, match=message):
        read_ratings(write_file(format_table(role, cells)), bad_rows=tmp_path / "bad.csv")


@pytest.mark.parametrize(
    "cell",
    ["2001", "March 2020", "2020-02-30", "2020/13/01", "23-11-14", "3 May 2020 10:00 CST", "10:30"],
)
def test_incomplete_or_invalid_time_is_rejected(write_file, cell):
    with pytest.raises(BadInput, match="line 2: the time"):
        read_ratings(write_file(format_table("time", [cell])))


@pytest.mark.parametrize(
    ("cells", "delimiter", "columns", "expected"),
    [
        (["4,5", "1.250"], ";", None, [4500, 1_250_000]),
        (["4.5", "1,250"], "\t", None, [4500, 1_250_000]),
        (["1.250"], "\t", None, [1250]),
        (["1.250"], "\t", "decimal=comma", [1_250_000]),
        (["1.250"], ";", "decimal=point", [1250]),
        (["1 250", "\u22121", "1e2", ".5"], "\t", None, [1_250_000, -1000, 100_000, 500]),
    ],
)
def test_decimal_mark_is_inferred_from_the_column(write_file, cells, delimiter, columns, expected):
    path = write_file(format_table("rating", cells, delimiter))
    assert [row.value for row in read_rows(path, columns=columns)] == expected


@pytest.mark.parametrize("valid_row_count", [1, 70_000])
@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ("a,b,,978300760", "the rating is missing"),
        ("a,b,nan,978300760", "is not a number"),
        ("a,b,0.0001,978300760", "would round to 0"),
        ("a,b,4,99783007600", "more than a day ahead"),
        (",b,4,978300760", "the user is missing"),
        ("a,b,4", "3 cells"),
        ("a,b,4,5,978300760", "5 cells"),
        ('a,"b,4,978300760', "quotes"),
    ],
)
def test_bad_row_error_names_its_line(write_file, row, reason, valid_row_count):
    valid_row = "a,b,4,978300760\n"
    with pytest.raises(BadInput, match=f"input, line {valid_row_count + 3}: .*{reason}"):
        read_ratings(
            write_file(
                "user,item,rating,time\n\n" + valid_row * valid_row_count + row + "\n" + valid_row
            )
        )


def test_bad_first_row_is_not_mistaken_for_header_or_title(write_file):
    for first_row in ("1,2,five", '"1,2,3', "1"):
        with pytest.raises(BadInput, match="line 1: "):
            read_ratings(write_file(first_row + "\n1,3,4\n1,4,4\n"))


def test_skipped_rows_are_counted_and_saved(write_file, tmp_path):
    text = 'user,item,rating,note\na,x,1,"two\nlines"\n=b,y,,\n,,,\nc,"z,2,\nd,w,3,\ne\n'
    result = read_ratings(write_file(text), bad_rows=tmp_path / "bad.csv")
    assert get_event_rows(result.events) == [("a", "x", 1000, UNDATED), ("d", "w", 3000, UNDATED)]
    assert result.events.users == ["a", "d"]
    assert result.skipped_count == 3
    assert "3 bad rows skipped" in result.format_summary()
    with open(tmp_path / "bad.csv") as file:
        saved_rows = [(row["place"], row["text"]) for row in csv.DictReader(file)]
    assert saved_rows == [("line 4", "'=b,y,,"), ("line 6", 'c,"z,2,'), ("line 8", "e")]


def test_bad_rows_never_replace_the_input(write_file):
    path = write_file("1,2,x\n")
    with pytest.raises(BadUsage, match="overwrite"):
        read_ratings(path, bad_rows=path)
