"""Catalogues, neighbour lists, id lists and baskets."""

import pytest

from sharding.domain.catalogue import Item
from streamer.errors import BadInput
from streamer.files import read_baskets, read_id_rows, read_items, read_neighbours

EXPECTED_ITEMS = [
    Item("01", "Amélie, or: Fate", ("Comedy", "Romance")),
    Item("2", "Book", ("Drama",)),
]
COMEDY_ROMANCE_FLAGS = "|0" * 5 + "|1|0|0|0|0|0|0|0|0|1|0|0|0|0"
DRAMA_FLAGS = "|0" * 8 + "|1" + "|0" * 10


@pytest.mark.parametrize("encoding", ["utf-8", "latin-1"])
@pytest.mark.parametrize(
    "text",
    [
        "01::Amélie, or: Fate::Comedy|Romance\n2::Book::Drama\n",
        '01,"Amélie, or: Fate",Comedy|Romance\n2,Book,Drama\n',
        'movieId,title,genres\n01,"Amélie, or: Fate",Comedy|Romance\n2,Book,Drama\n',
        "Name;Year;Category;ID\nAmélie, or: Fate;2001;Comedy, Romance;01\nBook;1;Drama;2\n",
        "sku\ttitle\ttags\n01\tAmélie, or: Fate\t['Comedy', 'Romance']\n2\tBook\tDrama\n",
        f"01|Amélie, or: Fate|01-Jan-2001||url{COMEDY_ROMANCE_FLAGS}\n2|Book|||url{DRAMA_FLAGS}\n",
    ],
)
def test_catalogue_formats_give_the_same_items(write_file, text, encoding):
    assert read_items(write_file(text.encode(encoding))) == EXPECTED_ITEMS


def test_availability_is_parsed_as_boolean(write_file):
    items = read_items(write_file("item,available\na,No\nb,1\nc,\n"))
    assert items == [Item("a", available=False), Item("b", available=True), Item("c")]
    with pytest.raises(BadInput, match="line 3: available must be true or false, got 'soon'"):
        read_items(write_file("item,available\na,No\nb,soon\n"))


def test_title_keeps_leading_quote_in_unquoted_format(write_file):
    assert read_items(write_file('1::"Cats" Live::Music\n'))[0].title == '"Cats" Live'


def format_pairs(table):
    codes = zip(table.user, table.neighbour, strict=True)
    return [table.users[user] + table.users[neighbour] for user, neighbour in codes]


@pytest.mark.parametrize("header", ["", "user,neighbor\n"])
def test_neighbours_keep_their_order(write_file, header):
    table = read_neighbours(write_file(header + "a,z\nb,a\n,\na,b\n"))
    assert format_pairs(table) == ["az", "ab", "ba"]
    assert (sorted(table.users), table.similarity, table.coefficient) == (list("abz"), None, None)


def test_neighbours_are_sorted_by_rank(write_file):
    text = "user,rank,neighbour,similarity,coefficient\na,10,b,0.25,1\na,9,c,0.412117064,3\n"
    table = read_neighbours(write_file(text))
    assert format_pairs(table) == ["ac", "ab"]
    assert table.similarity.tolist() == [0.412117064, 0.25]
    assert table.coefficient.tolist() == [3, 1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("user,neighbour\na,b\n\na,a\n", "line 4: 'a' is their own neighbour"),
        ("a,b\nb,a\n,\na,b\n", "line 4: 'a' has the neighbour 'b' twice"),
        ("user,rank,neighbour\na,1.5,b\n", "line 2: rank must be an integer of at least 0"),
    ],
)
def test_neighbour_errors_name_the_line(write_file, text, message):
    with pytest.raises(BadInput, match=message):
        read_neighbours(write_file(text))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("userId\n1\n\n007\n", ["1", "007"]),
        ("ann\n1\n2\n", ["ann", "1", "2"]),
        ("ann\nuser\n", ["ann", "user"]),
        ("Jane Doe\nJohn Roe\n", ["Jane Doe", "John Roe"]),
        ("auth0|1\nauth0|2\n", ["auth0|1", "auth0|2"]),
        ("age;user\n30;a\n", ["a"]),
    ],
)
def test_id_list_has_optional_header(write_file, text, expected):
    assert read_id_rows(write_file(text), ["user"]) == [(user,) for user in expected]


@pytest.mark.parametrize("text", ["a,b\nc,1\n", "item,user\nb,a\n1,c\n", "a b\nc 1\n"])
def test_id_pairs_are_read_in_role_order(write_file, text):
    assert read_id_rows(write_file(text), ["user", "item"]) == [("a", "b"), ("c", "1")]


def test_baskets_are_split_by_detected_delimiter(write_file):
    assert read_baskets(write_file("1 2  3 \r\n\r\n4\r\n")) == [["1", "2", "3"], ["4"]]
    text = 'whole milk\n"jam, plum", tea,,\n'
    assert read_baskets(write_file(text)) == [["whole milk"], ["jam, plum", "tea"]]
    with pytest.raises(BadInput, match=r"line 2: .*control character"):
        read_baskets(write_file("a,b\nc,\x1b[2J\n"))
