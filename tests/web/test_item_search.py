"""The ranking of `GET /items`."""

import pytest

from sharding.domain.catalogue import Item
from streamer.operations.item_search import rank_items

TITLES_BY_ID = {
    "1": "WALL·E (2008)",
    "2": "Wall Street (1987)",
    "3": "Terminator 2: Judgment Day (1991)",
    "4": "Terminator, The (1984)",
    "5": "Rocky III",
    "6": "Rocky II (1979)",
    "7": "Amélie",
    "8": "300 (2007)",
    "9": "M*A*S*H",
    "10": "千と千尋の神隠し",
    "300": "Quiz Show",
    "589": None,
    "589 ": None,
}
ITEMS = [Item(item_id, title) for item_id, title in TITLES_BY_ID.items()]


@pytest.mark.parametrize(
    ("text", "expected_ids"),
    [
        ("Wall-E", ["1", "2"]),
        ("walle", ["1"]),
        ("Terminator II", ["3"]),
        ("The Terminator", ["4"]),
        ("termnator", ["4", "3"]),
        ("rocky 2", ["6"]),
        ("rocky ii", ["6", "5"]),
        ("AMELIE", ["7"]),
        ("千尋", ["10"]),
        ("*", ["9"]),
        (" 300 ", ["300", "8"]),
        ("589 ", ["589 ", "589"]),
        ("unrelated", []),
    ],
)
def test_item_search_ranks_ids_then_whole_words_then_substrings(text, expected_ids):
    assert [item.item for item in rank_items(ITEMS, text, count=5)] == expected_ids


def test_match_across_words_starts_at_a_word_boundary():
    items = [Item("1", "The Spider-Man")]
    assert rank_items(items, "spiderman", 5) == items
    assert rank_items(items, "erma", 5) == []
