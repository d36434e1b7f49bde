"""Splitting of titles into terms, including scripts that have no spaces between words."""

import re
import unicodedata
from functools import cache

# Scripts without spaces in which a character is a word or a syllable, and therefore a term.
_SYLLABIC_CHARACTER_PATTERN = re.compile(
    "["
    "\u3040-\u30ff\u31f0-\u31ff"  # kana
    "\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"  # Han
    "\ua000-\ua48f"  # Yi
    "]"
)
# Scripts without spaces in which a character is a letter, which unrelated titles share too.
_UNSPACED_RUN_PATTERN = re.compile(
    "["
    "\u0e00-\u0eff"  # Thai and Lao
    "\u1000-\u109f\ua9e0-\ua9ff\uaa60-\uaa7f"  # Myanmar
    "\u1780-\u17ff"  # Khmer
    "\u1950-\u19df\u1a20-\u1aaf\uaa80-\uaadf"  # Tai Le, New Tai Lue, Tai Tham and Tai Viet
    "\u1a00-\u1a1f\u1b00-\u1b7f\ua980-\ua9df"  # Buginese, Balinese and Javanese
    "\u3100-\u312f"  # Bopomofo
    "]+"
)


def tokenize_title(title: str) -> list[str]:
    """Return the case-folded words of `title`, or bigrams where words have no boundaries."""
    normalized = unicodedata.normalize("NFKC", title).casefold()
    text = "".join(map(_mark_word_boundaries, normalized))
    return _UNSPACED_RUN_PATTERN.sub(_expand_to_bigrams, text).split()


@cache
def _mark_word_boundaries(character: str) -> str:
    """Surround a syllabic character with spaces, and replace punctuation and symbols with one."""
    if _SYLLABIC_CHARACTER_PATTERN.match(character):
        return f" {character} "
    return character if unicodedata.category(character)[0] in "LMN" else " "


def _expand_to_bigrams(match: re.Match[str]) -> str:
    """Return each pair of adjacent letters, with their combining marks, between spaces."""
    run = match[0]
    starts = [
        index for index, character in enumerate(run) if unicodedata.category(character)[0] != "M"
    ]
    boundaries = [*starts, len(run)]
    bigrams = [run[start:stop] for start, stop in zip(boundaries, boundaries[2:], strict=False)]
    return f" {' '.join(bigrams) or run} "
