"""Aliases of a JSON record's fields: the column names that files accept."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from sharding.domain.catalogue import Item
from streamer.errors import BadInput
from streamer.formatting import format_value
from streamer.validation.column_mapping import RATINGS_SCHEMA
from streamer.validation.epoch_days import describe_ambiguous_day, may_be_epoch_day
from streamer.validation.scalars import parse_event_time

FIELDS = ("op", "user", "item", "rating", "time", "title", "categories", "available", "into")
MAX_ALIAS_LENGTH = 100  # bounds the memory of the name caches
MIN_PLAUSIBLE_TIME_MS = 10**11  # in 1973
_FIELD_SET = frozenset(FIELDS)
JSON_DECODE_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_OBJECT_DECODER = msgspec.json.Decoder(dict[str, msgspec.Raw])


class OpFields(NamedTuple):
    """The fields that the records of one op use."""

    required: tuple[str, ...]
    optional: tuple[str, ...] = ("time",)


OP_FIELDS = {
    "rate": OpFields(required=("user", "item", "rating")),
    "unrate": OpFields(required=("user", "item")),
    "forget": OpFields(required=("user",)),
    "merge": OpFields(required=("user", "into")),
    "item": OpFields(required=("item",), optional=("title", "categories", "available")),
}


class Alias(NamedTuple):
    """A JSON key, `name`, that can be read as `field`."""

    name: str
    field: str
    tier: int  # the lowest takes precedence


class AliasValues(NamedTuple):
    """The result of `read_aliases`."""

    values: dict[str, Any]  # by field
    errors: list[str]  # one for each field that is ambiguous or cannot be decoded


def read_aliases(raw: bytes, field_keys: Mapping[str, str]) -> AliasValues:
    """Decode the fields that a record provides under aliases.

    A record that has its required fields under their native names needs no alias, and may use such
    a key for another purpose. In such a record, an ambiguous or implausible alias is ignored
    without an error.

    Args:
        raw: A JSON object. Any other input yields an empty result.
        field_keys: The topic's mapping from fields to JSON keys, as in `find_aliases`.

    Returns:
        The decoded, unvalidated values, and the errors.
    """
    result = AliasValues(values={}, errors=[])
    try:
        raw_values = _OBJECT_DECODER.decode(raw)
    except JSON_DECODE_ERRORS:
        return result
    if raw_values.keys() <= _FIELD_SET:
        return result
    aliases_by_field = find_aliases(raw_values, field_keys)
    if not aliases_by_field:
        return result
    op = _decode_op(raw_values.get(field_keys.get("op", "op")))
    if all(field_keys.get(field, field) in raw_values for field in OP_FIELDS[op].required):
        for field in OP_FIELDS[op].optional:
            if aliases := aliases_by_field.get(field):
                with suppress(BadInput, msgspec.ValidationError):
                    value = _decode_value(aliases, raw_values)
                    if _is_plausible(aliases[0], value, op):
                        result.values[field] = value
        return result
    if "op" in aliases_by_field:
        op = _decode_op(raw_values[aliases_by_field["op"][0].name])
    for field in ("op", *OP_FIELDS[op].required, *OP_FIELDS[op].optional):
        if aliases := aliases_by_field.get(field):
            try:
                result.values[field] = _decode_value(aliases, raw_values)
            except BadInput as error:
                result.errors.append(str(error))
    time = result.values.get("time")
    if time is not None and may_be_epoch_day(aliases_by_field["time"][0].name, time):
        result.errors.append(describe_ambiguous_day(time))
    return result


def find_aliases(keys: Collection[str], field_keys: Mapping[str, str]) -> dict[str, list[Alias]]:
    """Find the aliases of the fields that a record lacks under their native names.

    Args:
        keys: The record's JSON keys.
        field_keys: The topic's mapping from fields to JSON keys. A mapped field has no aliases,
            and a mapped key is not an alias.

    Returns:
        For each such field that has any, the aliases of the lowest tier.
    """
    aliases_by_field: dict[str, list[Alias]] = {}
    for key in keys:
        alias = None if key in FIELDS or key in field_keys.values() else get_alias(key)
        if alias is None or alias.field in keys or alias.field in field_keys:
            continue
        best_aliases = aliases_by_field.get(alias.field)
        if best_aliases is None or alias.tier < best_aliases[0].tier:
            aliases_by_field[alias.field] = [alias]
        elif alias.tier == best_aliases[0].tier:
            best_aliases.append(alias)
    return aliases_by_field


def get_alias(key: str) -> Alias | None:
    """Return the alias that matches the column name `key`, or None if it names no field."""
    return _match_alias(key) if len(key) <= MAX_ALIAS_LENGTH else None


@lru_cache(maxsize=4096)
def _match_alias(key: str) -> Alias | None:
    for field in FIELDS:
        if (tier := RATINGS_SCHEMA.get_alias_tier(field, key)) is not None:
            return Alias(name=key, field=field, tier=tier)
    return None


def _decode_op(raw: msgspec.Raw | None) -> str:
    """Return a key of `OP_FIELDS`. An invalid op is reported by the parser, not here."""
    if raw is not None:
        with suppress(*JSON_DECODE_ERRORS):
            if (op := msgspec.json.decode(raw, type=str)) in OP_FIELDS:
                return op
    return "rate"


def _decode_value(aliases: list[Alias], raw_values: Mapping[str, msgspec.Raw]) -> Any:
    first = aliases[0]
    for other in aliases[1:]:
        if raw_values[other.name] != raw_values[first.name]:
            raise BadInput(
                f"both {format_value(first.name)} and {format_value(other.name)} could be "
                f"the {first.field}: rename one to {format_value(first.field)}"
            )
    try:
        return msgspec.json.decode(raw_values[first.name])
    except JSON_DECODE_ERRORS as error:
        raise BadInput(f"cannot decode the field {format_value(first.name)}: {error}") from None


def _is_plausible(alias: Alias, value: object, op: str) -> bool:
    """Return whether `value` is likely to be intended as the field of an optional alias.

    Raises:
        BadInput: The field is the time, and `value` is invalid for it.
        msgspec.ValidationError: The field is an item's, and `value` is invalid for it.
    """
    if alias.field != "time":
        msgspec.convert({"item": "", alias.field: value}, Item)
        return True
    if (
        op in ("forget", "merge") and alias.tier > 1
    ):  # a user's `created_at` would limit the erasure
        return False
    # A small value under a generic name, such as `"epoch": 3`, is not a time.
    return parse_event_time(value) >= MIN_PLAUSIBLE_TIME_MS or alias.tier == 0
