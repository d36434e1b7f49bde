"""Inputs near the boundary between a plausible and an implausible interpretation."""

import pytest

from sharding.domain.constants import UNDATED
from streamer.errors import BadInput
from streamer.files import read_items, read_ratings
from streamer.files.formats.base import SAMPLE_SIZE
from tests.support.file_helpers import read_rows


@pytest.mark.parametrize(
    ("head_value", "last_value", "role"),
    [(None, 5, "rating"), (1, 5, "rating"), (None, "2020-01-02", "time")],
)
def test_unrecognized_column_is_found_after_the_sample(make_source, head_value, last_value, role):
    ids = list(range(SAMPLE_SIZE + 1))
    values = [head_value] * SAMPLE_SIZE + [last_value]
    with pytest.raises(BadInput, match=f"--columns {role}=seen"):
        read_ratings(make_source({"user": ids, "item": ids, "seen": values}))


@pytest.mark.parametrize(
    ("name", "value", "role"),
    [
        ("rating_num", "4", "rating"),
        ("verdict", "4/5", "rating"),
        ("verdict", "4 stars", "rating"),
        ("is_recommended", "false", "rating"),
        ("date_key", "20200102", "time"),
        ("bought_at", "1.7e+09", "time"),
    ],
)
def test_unrecognized_column_is_named(write_file, name, value, role):
    with pytest.raises(BadInput, match=f"--columns {role}={name}"):
        read_ratings(write_file(f"user,item,{name}\n1,2,{value}\n"))


def test_event_context_is_not_a_rating(make_source):
    names = ["event_type", "category", "device", "order_dow", "revenue", "duration_ms", "date_id"]
    source = make_source({"user": [1], "item": [2], **{name: [3] for name in names}})
    assert read_rows(source) == [("1", "2", 1000, UNDATED)]


def test_duration_is_not_a_time(write_file):
    text = "user,item,rating,watch_time,lap_time,day\n1,2,4,35000,00:03:12,Mon\n"
    assert read_rows(write_file(text)) == [("1", "2", 4000, UNDATED)]


@pytest.mark.parametrize("time", ["1396867869", "1396867869000", "20140407"])
def test_numeric_time_is_implausible_as_an_id(write_file, time):
    path = write_file(f"1,{time},7\n")
    with pytest.raises(BadInput, match="user=1,item=3,rating=none,time=2"):
        read_ratings(path)
    assert read_rows(path, columns="item=2")[0].item == time


@pytest.mark.parametrize("text", ["1,1594480001,5\n2,0439023483,4\n", "1,7,5,0\n2,7,4,0\n"])
def test_plausible_positional_default_is_accepted(write_file, text):
    assert [row.value for row in read_rows(write_file(text))] == [5000, 4000]


def test_matrix_market_dimensions_are_not_a_rating(write_file):
    text = "%%MatrixMarket matrix coordinate real general\n%\n3 4 1\n1 2 5\n"
    assert read_rows(write_file(text)) == [("1", "2", 5000, UNDATED)]
    with pytest.raises(BadInput, match="general matrix"):
        read_ratings(write_file(text.replace("general", "symmetric")))


@pytest.mark.parametrize("header", ["movie user rating (1-5)", "item id, user id, rating"])
def test_commented_header_may_have_annotations(write_file, header):
    assert read_rows(write_file(f"# {header}\n10 1 4\n")) == [("1", "10", 4000, UNDATED)]


def test_commented_header_overrides_the_default_order(write_file):
    with pytest.raises(BadInput, match="no item column among 'listing, user, rating'"):
        read_ratings(write_file("# listing user rating\n10 1 4\n"))


def test_commented_header_is_read_with_literal_ids(write_file):
    path = write_file("# item user rating\n10 NA 4\n")
    assert read_rows(path, columns="ids=literal") == [("NA", "10", 4000, UNDATED)]


def test_first_row_is_not_dropped_as_a_comment(write_file):
    path = write_file("# 1 fan,10,5\nb,11,4\n")
    with pytest.raises(BadInput, match=r"line 1: .*ids=literal"):
        read_ratings(path)
    assert [row.user for row in read_rows(path, columns="ids=literal")] == ["# 1 fan", "b"]


def test_unrecognized_header_above_text_ids_is_not_data(write_file):
    path = write_file("buyer_id,listing_id\nA1,B2\n")
    with pytest.raises(BadInput, match="no user column"):
        read_ratings(path)
    assert read_rows(path, columns="user=1,item=2") == [("A1", "B2", 1000, UNDATED)]


@pytest.mark.parametrize("text", ["['Sci Fi' 'Drama']", "[Sci Fi, Drama]", '{"Sci Fi",Drama}'])
def test_printed_array_is_split_into_categories(text):
    items = read_items({"item": [1, 2], "categories": [text, "{}"]})
    assert [item.categories for item in items] == [("Sci Fi", "Drama"), ()]


def test_sql_null_leaves_availability_unchanged(write_file):
    assert read_items(write_file("id,available\n1,\\N\n"))[0].available is None


@pytest.mark.parametrize(("key", "role"), [("rating", "rating"), ("timestamp", "time")])
def test_nested_rating_or_time_is_rejected(key, role):
    records = [{"user": 1, "item": 2, "properties": {key: 4}}]
    with pytest.raises(BadInput, match=f"'properties.{key}'.*--columns {role}=none"):
        read_ratings(records)
    assert read_rows(records, columns=f"{role}=none") == [("1", "2", 1000, UNDATED)]


def test_text_rating_error_requests_conversion(write_file):
    with pytest.raises(BadInput, match="convert its values to numbers"):
        read_ratings(write_file("user,item,liked\n1,2,true\n"))
