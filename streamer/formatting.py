"""Formatting of values for messages and output, including the escaping of untrusted text."""

import re
import reprlib

from streamer.clock import EPOCH, MILLISECOND

MAX_VALUE_LENGTH = 60
MAX_INTEGER_BITS = 1000  # `repr` is slow for much larger integers, and eventually raises
_ELLIPSIS = "..."

# Control codes, line separators, bidirectional overrides and unpaired surrogates.
_UNSAFE_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(text: str) -> str:
    """Replace each character that a terminal would interpret by its escape, such as `\\x1b`.

    The result is a single line. Brackets are not escaped, so pass it to rich as a `Text` object
    rather than as markup.
    """
    return _UNSAFE_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def format_count(count: int, noun: str) -> str:
    """Format a count with a regular singular or plural noun: `1 item`, `1,200 items`."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def format_value(value: object) -> str:
    """Format a value for a message: its `repr`, truncated to `MAX_VALUE_LENGTH` characters."""
    if isinstance(value, int) and value.bit_length() > MAX_INTEGER_BITS:
        return "a huge number"
    # reprlib limits the depth, where `repr` would overflow the stack on deeply nested input.
    text = reprlib.repr(value) if isinstance(value, list | dict) else repr(value)
    if len(text) <= MAX_VALUE_LENGTH:
        return text
    return text[: MAX_VALUE_LENGTH - len(_ELLIPSIS)] + _ELLIPSIS


def format_timestamp(time_ms: int) -> str:
    """Format milliseconds since the Unix epoch as ISO 8601 in UTC, omitting a zero fraction."""
    text = (EPOCH + time_ms * MILLISECOND).isoformat(timespec="milliseconds")
    return text.removesuffix("+00:00").removesuffix(".000") + "Z"
