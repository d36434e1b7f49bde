"""The record headers of the ratings topic: a write's barrier, and a count of ignored records."""

from collections.abc import Mapping, Sequence

import msgspec

from sharding.domain.provenance import Barrier

Headers = Sequence[tuple[str, bytes]]
HEADER_NAME = "streamer-barrier"
IGNORED_COUNT_HEADER = "streamer-ignored"
_MAX_COUNT_DIGITS = 12


class _HeaderValue(msgspec.Struct, omit_defaults=True):
    topic_id: str = msgspec.field(name="topic_id")
    end_offsets: tuple[int, ...] = msgspec.field(name="end_offsets")
    source_id: str = msgspec.field(name="source_id", default="")
    source_end_offsets: tuple[int, ...] = msgspec.field(name="source_end_offsets", default=())


_decode = msgspec.json.Decoder(_HeaderValue).decode


def encode_barrier(
    topic_id: str,
    end_offsets: Mapping[int, int],
    source_id: str = "",
    source_end_offsets: Mapping[int, int] | None = None,
) -> Headers:
    """The headers for a write that starts when the topics' partitions end at these offsets."""
    value = _HeaderValue(
        topic_id=topic_id,
        end_offsets=_list_offsets(end_offsets),
        source_id=source_id,
        source_end_offsets=_list_offsets(source_end_offsets or {}),
    )
    return [(HEADER_NAME, msgspec.json.encode(value))]


def decode_barrier(
    headers: Headers, *, topic_id: str, source_id: str, called_at: int
) -> Barrier | None:
    """The barrier in `headers`, without the offsets of any other source topic.

    Returns:
        None if there is no valid barrier, or if it refers to another ratings topic.
    """
    try:
        value = _decode(dict(headers).get(HEADER_NAME) or b"")
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None
    source_end_offsets = value.source_end_offsets if value.source_id == source_id else ()
    has_valid_offsets = all(0 <= n < 2**43 for n in value.end_offsets + source_end_offsets)
    if value.topic_id != topic_id or not value.end_offsets or not has_valid_offsets:
        return None
    return Barrier(called_at, value.end_offsets, source_end_offsets)


def encode_ignored_count(record_count: int) -> Headers:
    """The headers that report records which a writer ignored instead of sending them."""
    return [(IGNORED_COUNT_HEADER, b"%d" % record_count)]


def decode_ignored_count(headers: Headers) -> int:
    """The count in `headers`, or 0 if there is no valid one."""
    digits = dict(headers).get(IGNORED_COUNT_HEADER) or b""
    return int(digits) if digits.isdigit() and len(digits) <= _MAX_COUNT_DIGITS else 0


def _list_offsets(offsets: Mapping[int, int]) -> tuple[int, ...]:
    return tuple(offsets[partition] for partition in range(len(offsets)))
