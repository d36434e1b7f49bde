"""Ranking of catalogue entries by how well their id or title matches a search text."""

import re
import unicodedata
from collections.abc import Sequence
from difflib import get_close_matches
from heapq import nsmallest
from typing import NamedTuple

from sharding.domain.catalogue import Item
from sharding.domain.partitioning import get_id_sort_key

MAX_CORRECTED_WORDS = 3  # each is compared with every distinct word of the catalogue
MIN_SPELLING_SIMILARITY = 0.8

_WORD_PATTERN = re.compile(r"[^\W_]+")
_ACCENT_PATTERN = re.compile("[\u0300-\u036f]")
_ROMAN_NUMERALS = ("i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix", "x")
_DIGITS_BY_NUMERAL = {numeral: str(value) for value, numeral in enumerate(_ROMAN_NUMERALS, 1)}
_EQUIVALENT_WORDS = _DIGITS_BY_NUMERAL | {
    digits: numeral for numeral, digits in _DIGITS_BY_NUMERAL.items()
}


class _Rank(NamedTuple):
    """The sort key of a title match: lower is better."""

    partial_word_count: int
    title_length: int
    id_sort_key: tuple[int, str]


def rank_items(items: Sequence[Item], text: str, count: int) -> list[Item]:
    """Select the items that best match a search text.

    A title matches if it contains every word of `text`, ignoring case, accents, punctuation and
    word order, and equating the Roman numerals up to X with their digits. If nothing matches,
    misspelled words are corrected.

    Args:
        items: The catalogue.
        text: An item id, or words of a title. An empty text matches every item.
        count: The maximum number of results.

    Returns:
        The items whose id is `text`, with or without its surrounding whitespace, and then the title
        matches: those with more whole words first, and then the shorter ones.
    """
    id_matches = [item for item in items if item.item in (text, text.strip())]
    id_matches.sort(key=lambda item: item.item != text)
    words = _split_words(text)
    if text.strip() and not words:  # only punctuation or symbols
        matches = [item for item in items if text.strip() in (item.title or "")][:count]
    else:
        titles = [_split_words(item.title or "") for item in items]
        matches = _match_titles(items, titles, words, count)
        if not matches and not id_matches:
            matches = _match_titles(items, titles, _correct_spelling(words, titles), count)
    return list(dict.fromkeys(id_matches + matches))[:count]


def _split_words(text: str) -> list[str]:
    """Return the words of `text`, in lower case and without accents."""
    return _WORD_PATTERN.findall(
        _ACCENT_PATTERN.sub("", unicodedata.normalize("NFKD", text).casefold())
    )


def _match_titles(
    items: Sequence[Item], titles: list[list[str]], words: list[str], count: int
) -> list[Item]:
    """Return the best `count` items whose words, at the same index of `titles`, match `words`."""
    ranks = {}
    for item, title_words in zip(items, titles, strict=True):
        joined_title = "".join(title_words)  # rejects most titles with one comparison
        partial_word_count = 0
        for word in words:
            if word not in title_words and _EQUIVALENT_WORDS.get(word) not in title_words:
                if word not in joined_title or not _has_partial_match(title_words, word):
                    break
                partial_word_count += 1
        else:
            ranks[item] = _Rank(
                partial_word_count=partial_word_count,
                title_length=len(item.title or ""),
                id_sort_key=get_id_sort_key(item.item),
            )
    return nsmallest(count, ranks, key=ranks.__getitem__)


def _has_partial_match(title_words: list[str], word: str) -> bool:
    """Whether `word` is inside one title word, or spans several from the start of one."""
    return any(
        word in title_word or "".join(title_words[index:]).startswith(word)
        for index, title_word in enumerate(title_words)
    )


def _correct_spelling(words: list[str], titles: list[list[str]]) -> list[str]:
    """Replace each alphabetic word that is in no title by the most similar one that is."""
    vocabulary = set[str]().union(*titles)
    unknown_words = [word for word in words if word.isalpha() and word not in vocabulary]
    corrections = {
        word: correction
        for word in unknown_words[:MAX_CORRECTED_WORDS]
        for correction in get_close_matches(word, vocabulary, n=1, cutoff=MIN_SPELLING_SIMILARITY)
    }
    return [corrections.get(word, word) for word in words]
