"""One small table in each supported format and dialect."""

import gzip
import io
import json
import os
import subprocess
import sys
import threading

import pytest

from sharding.domain.constants import UNDATED
from streamer.errors import BadInput, BadUsage
from streamer.files import read_ratings, staging
from streamer.validation.column_mapping import parse_column_overrides
from tests.support.file_helpers import read_rows

HEADER = "user,item,rating,time\n"
BODY = "1,007,4.5,978300760\nZoé,7,3,978300761\n1,7,0,978300762\n"
CSV_TEXT = HEADER + BODY
EXPECTED_ROWS = [
    ("1", "007", 4500, 978300760000),
    ("Zoé", "7", 3000, 978300761000),
    ("1", "7", 0, 978300762000),
]
RECORDS = [
    {"userId": user, "movieId": item, "rating": value / 1000, "ts": time}
    for user, item, value, time in EXPECTED_ROWS
]
QUOTED_TEXT = "".join('"' + line.replace(",", '","') + '"\n' for line in CSV_TEXT.splitlines())

DELIMITED_VARIANTS = {
    "commas": lambda text: text,
    "semicolons": lambda text: text.replace(",", ";").replace(".", ","),
    "tabs": lambda text: text.replace(",", "\t"),
    "colons": lambda text: text.replace(",", "::"),
    "pipes": lambda text: text.replace(",", "|"),
    "spaces": lambda text: text.replace(",", " "),
    "aligned": lambda text: text.replace(",", "    ").replace("\n", "  \n "),
    "padded": lambda text: text.replace(",", " , "),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "mixed endings": lambda text: text.replace("\n", "\r\n", 2),
    "no last newline": str.rstrip,
    "empty lines": lambda text: "\n" + text.replace("\n", "\n\n"),
    "blank lines": lambda text: text.replace("\n", "\n  \n"),
    "empty rows": lambda text: text.replace("\n", "\n,,,\n"),
    "trailing commas": lambda text: text.replace("\n", ",\n"),
    "title": lambda text: "User item ratings\n\n" + text,
    "title in a row": lambda text: "Exported on Monday,,,\n,,,\n" + text,
    "title and crlf": lambda text: ("Ratings\n\n" + text).replace("\n", "\r\n"),
    "title with its own ending": lambda text: "Ratings\r\r\n" + text.replace("\n", "\r\n"),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "latin-1": lambda text: text.encode("latin-1"),
    "utf-16": lambda text: text.encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode()),
}
OTHER_FORMATS = {
    "quotes": QUOTED_TEXT,
    "padded quotes": QUOTED_TEXT.replace(",", "  ,  "),
    "saved index": ",USER_ID,Movie-Id,Rating (1-5),timestamp:float\n"
    + "".join(f"{index},{line}\n" for index, line in enumerate(BODY.splitlines())),
    "other order": "".join(
        ",".join(line.split(",")[::-1]) + "\n" for line in CSV_TEXT.splitlines()
    ),
    "repeated header": CSV_TEXT + HEADER,
    "json lines": "\n".join(map(json.dumps, RECORDS)),
    "json lines of arrays": json.dumps(RECORDS[:2]) + "\n\n" + json.dumps(RECORDS[2:]),
    "json array": json.dumps(RECORDS),
    "indented json": json.dumps(RECORDS, indent=2, ensure_ascii=False).encode("utf-8-sig"),
}


@pytest.mark.parametrize("text", [CSV_TEXT, BODY], ids=["header", "no header"])
@pytest.mark.parametrize("variant", DELIMITED_VARIANTS)
def test_delimited_variants_give_the_same_rows(write_file, variant, text):
    assert read_rows(write_file(DELIMITED_VARIANTS[variant](text))) == EXPECTED_ROWS


@pytest.mark.parametrize("variant", OTHER_FORMATS)
def test_other_formats_give_the_same_rows(write_file, variant):
    assert read_rows(write_file(OTHER_FORMATS[variant])) == EXPECTED_ROWS


@pytest.mark.parametrize(
    "irregular_row",
    ['  "a","b",1,978300760\n', "a,b,1,978300760\r\n", "a,b,1,978300760\r", "a,b,1,978300760,,"],
)
def test_irregular_row_after_the_head_is_read(write_file, irregular_row):
    assert read_rows(write_file(BODY * 100 + irregular_row + "\n" + BODY)) == [
        *EXPECTED_ROWS * 100,
        ("a", "b", 1000, 978300760000),
        *EXPECTED_ROWS,
    ]


def test_quoted_line_break_in_first_row_of_irregular_file_is_read(write_file):
    assert read_rows(write_file('user,item,note\na,b,"x\ry"\r\n')) == [("a", "b", 1000, UNDATED)]


def test_netflix_prize_format_is_read(write_file):
    assert read_rows(write_file("1:\n30,3,1970-01-02\n40,5,1970-01-03\n2:\n30,4,1970-01-02\n")) == [
        ("30", "1", 3000, 86_400_000),
        ("40", "1", 5000, 172_800_000),
        ("30", "2", 4000, 86_400_000),
    ]


def test_standard_input_is_read(monkeypatch):
    monkeypatch.setattr(
        sys, "stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(CSV_TEXT.encode())))
    )
    assert read_rows("-") == EXPECTED_ROWS


def test_named_pipe_is_read(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    threading.Thread(target=pipe.write_bytes, args=[CSV_TEXT.encode()], daemon=True).start()
    assert read_rows(pipe) == EXPECTED_ROWS


@pytest.mark.parametrize("name", ["*.csv", "[o]ther.csv", "a'); --.csv", "user=9", "plain.gz"])
def test_path_is_not_interpreted_as_glob_or_sql(write_file, name):
    write_file("9,9,9,978300760\n", "other.csv")
    assert read_rows(write_file(CSV_TEXT, name)) == EXPECTED_ROWS


@pytest.mark.parametrize("user", ["auth0|123", "Jane Doe", "Nan", "1.0", "user", "#1"])
def test_unusual_ids_are_not_mistaken_for_a_header(write_file, user):
    assert read_rows(write_file(f"{user},5\n{user},6\n")) == [
        (user, item, 1000, UNDATED) for item in "56"
    ]


@pytest.mark.parametrize(
    ("text", "columns", "expected"),
    [
        ("b,a,2\n", "user=2,item=1", ("a", "b", 2000, UNDATED)),
        ("a,b,978300760\n", {"time": 3}, ("a", "b", 1000, 978300760000)),
        ("Who,What,Mark\na,b,2\n", "user=who,item=What,rating=3", ("a", "b", 2000, UNDATED)),
        ("x,y,z\na,b,2\n", "user=1,item=2,rating=3", ("a", "b", 2000, UNDATED)),
        ("user,item,score\na,b,2\n", "rating=none", ("a", "b", 1000, UNDATED)),
        ("user,item_id,isbn\na,b,c\n", None, ("a", "b", 1000, UNDATED)),
        ('{"who": "a", "sku": "b"}', "user=who", ("a", "b", 1000, UNDATED)),
    ],
)
def test_column_overrides_select_columns(write_file, text, columns, expected):
    assert read_rows(write_file(text), columns=columns) == [expected]


def test_column_overrides_are_parsed_from_text():
    assert parse_column_overrides("user=uid, item = 2") == {"user": "uid", "item": "2"}


@pytest.mark.parametrize(
    "text", ["", "user", "user=", "usr=1", "user=1,user=2", "dates=ymd", "user=9", "user=1,item=1"]
)
def test_invalid_column_overrides_are_rejected(write_file, text):
    with pytest.raises(BadUsage, match="--columns"):
        read_ratings(write_file(CSV_TEXT), columns=text)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "the input is empty"),
        ("who,what\n1,2\n", "no user column.*--columns user="),
        ("user,movieId,book_id\n1,2,3\n", "both 'movieId' and 'book_id'"),
        ("0,1,2,3,978300760\n", "5 columns and no header.*--columns"),
        ("1,2,3,4,5,4,3,2,1\n" * 2, "matrix"),
        ("user,101,102,103\n1,2,3,4\n", "matrix"),
        (b"PK\3\4abc", "save it as CSV"),
        (b"PAR1\0\0", "Parquet file is corrupt"),
        (gzip.compress(CSV_TEXT.encode(), mtime=0)[:-12], "gzip data is corrupt or truncated"),
        (CSV_TEXT.encode("utf-16-le"), "--encoding"),
        ('[\n{"user": 1, "item": 2},\n{"us', "invalid JSON"),
        ('{"user": 1, "it', "line 1: invalid JSON"),
        ('// saved today\n{"user": 1, "item": 2}\n', "line 1: invalid JSON"),
        ("1," * 1001 + "1\n", "over the limit of 1,000"),
        ("x" * 1_000_001, "line 1 is over the limit"),
        (BODY * 100 + "x" * 2_000_000, "line 301 is over the limit"),
        ('{"user":' + "[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_unreadable_file_is_rejected_with_its_cause(write_file, content, message):
    with pytest.raises(BadInput, match=f"input.*{message}"):
        read_ratings(write_file(content))


def test_missing_file_is_rejected(tmp_path):
    with pytest.raises(BadInput, match="missing: cannot be read: No such file"):
        read_ratings(tmp_path / "missing")


def test_oversized_line_is_rejected_before_it_is_fully_read(monkeypatch):
    stream = io.BytesIO(b"x" * 30_000_000)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(stream))
    with pytest.raises(BadInput, match="over the limit"):
        read_ratings("-")
    assert stream.tell() < 10_000_000


def test_encoding_option_is_applied_and_validated(write_file, monkeypatch):
    assert read_rows(write_file("Žofie,1\n".encode("cp1250")), encoding="cp1250")[0].user == "Žofie"
    with pytest.raises(BadUsage, match="--encoding 'klingon'"):
        read_ratings(write_file(CSV_TEXT), encoding="klingon")
    monkeypatch.setattr(staging, "HEAD_BYTES", 8)
    with pytest.raises(BadInput, match=r"line 3 is not UTF-8.*--encoding"):
        read_ratings(write_file(CSV_TEXT.encode("latin-1")))


def test_describe_reports_mapping_and_summary(write_file):
    assert read_ratings(
        write_file("note," + CSV_TEXT.replace("\n", "\nx,", 3))
    ).format_summary() == [
        "user: column 2 'user', such as 1",
        "item: column 3 'item', such as 007",
        "rating: column 4 'rating', such as 4.5",
        "time: column 5 'time', such as 2000-12-31T22:12:40Z",
        "ignored: 'note'",
        "3 ratings from 0 to 4.5, dated 2000-12-31 to 2000-12-31",
    ]


def test_in_memory_columns_import_no_heavy_library():
    script = (
        "import sys, streamer.files as f; f.read_ratings({'user': [1], 'item': [2]});"
        "print(*{'duckdb', 'numba', 'bs4', 'pandas'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script]).strip() == b""
