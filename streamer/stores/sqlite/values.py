"""Checks of the values read from a SQLite file, which has no checksums.

They reject values that the decoders accept but that would make later code fail. Each function
raises `CorruptValueError`.
"""

from collections.abc import Iterable

import msgspec

from sharding.domain.settings import Settings, parse_groups
from streamer.stores.base import CorruptValueError

SIMILARITY_BYTES = 4
ROW_ID_BYTES = 4

_settings_decoder = msgspec.json.Decoder(Settings)


def check_blob(value: object) -> bytes:
    """Return `value` if it is bytes. A damaged record header can change its type."""
    if not isinstance(value, bytes):
        raise CorruptValueError(f"expected a BLOB, got {type(value).__name__}")
    return value


def check_ids(ids: Iterable[str]) -> None:
    """Check that no id contains a newline, which separates encoded ids."""
    if any("\n" in name for name in ids):
        raise CorruptValueError("an id contains a newline")


def check_history(data: bytes) -> bytes:
    """Return `data` if it is empty or ends with a complete event."""
    if data and not data.endswith(b"\n"):
        raise CorruptValueError("a history is truncated")
    return data


def check_neighbour_list(data: bytes) -> bytes:
    """Return `data` if it is a neighbour list whose lengths are consistent."""
    # Imported here for start-up time: reading a stored list must not import numba.
    from sharding.engine.neighbour_lists import decode_neighbour_list

    neighbour_list = decode_neighbour_list(data)
    id_count = neighbour_list.ids.count(b"\n")
    if len(neighbour_list.similarities) != SIMILARITY_BYTES * id_count:
        raise CorruptValueError("a neighbour list has unequal numbers of ids and similarities")
    if id_count > _get_group_capacity(neighbour_list.groups):
        raise CorruptValueError("a neighbour list is longer than its groups")
    return data


def decode_settings(value: object) -> Settings:
    """Decode the column `state.settings`, and check that its groups are valid."""
    settings = _settings_decoder.decode(check_blob(value))
    _get_group_capacity(settings.groups)
    return settings


def decode_row_ids(data: bytes) -> list[int]:
    """Decode an entry of the fan index: 32-bit ids of rows of the table `neighbours`."""
    if len(data) % ROW_ID_BYTES:
        raise CorruptValueError("a row of the fan index is truncated")
    return memoryview(data).cast("i").tolist()


def _get_group_capacity(groups: str) -> int:
    try:
        return sum(size for size, _ in parse_groups(groups))
    except ValueError:
        raise CorruptValueError(f"invalid groups {groups!r}") from None
