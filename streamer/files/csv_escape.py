"""Escaping CSV cells with apostrophes, against formula injection and whitespace trimming.

Both directions depend only on the text inside any outer apostrophes, which escaping never
changes. Therefore `unescape_cell(escape_cell(text)) == text` for every text.
"""

import re

_FORMULA = re.compile(r"[=+@\uff1d\uff0b\uff0d\uff20]|-(?![0-9]+\Z)")


def escape_cell(text: str) -> str:
    """Prefixes a formula with an apostrophe, and encloses text with outer whitespace in two."""
    prefix, suffix = _get_affixes(text)
    return prefix + text + suffix


def unescape_cell(cell: str) -> str:
    """Trims `cell` and removes the apostrophes that `escape_cell` would have added."""
    text = cell.strip()
    if text.startswith("'"):
        prefix, suffix = _get_affixes(text)
        if text.endswith(suffix):
            return text.removeprefix(prefix).removesuffix(suffix)
    return text


def _get_affixes(text: str) -> tuple[str, str]:
    """Returns the prefix and the suffix that escape `text`."""
    inner_text = text.strip("'")
    if inner_text != inner_text.strip():
        return "'", "'"
    if _FORMULA.match(inner_text):
        return "'", ""
    return "", ""
