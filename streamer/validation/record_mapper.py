"""Conversion of a site's own records to native ones, by an `InputMapping`."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, cast

from sharding.domain.constants import from_thousandths
from sharding.domain.input_mapping import InputMapping
from streamer.errors import BadInput
from streamer.formatting import format_timestamp, format_value
from streamer.validation import debezium
from streamer.validation.aliases import FIELDS, MAX_ALIAS_LENGTH, OP_FIELDS
from streamer.validation.column_mapping import EVENTS_SCHEMA, NO_COLUMN
from streamer.validation.debezium import RowChange, Tombstone
from streamer.validation.epoch_days import (
    DAY_SECONDS,
    MAX_EPOCH_DAY,
    describe_ambiguous_day,
    may_be_epoch_day,
)
from streamer.validation.field_paths import (
    Elements,
    FieldPath,
    read_first_value,
    read_first_values,
    split_alternatives,
)
from streamer.validation.mapping_options import DEBEZIUM, NO_TYPE, normalize_event_type
from streamer.validation.records import MAX_MESSAGE_BYTES
from streamer.validation.scalars import parse_date

Record = Mapping[str, Any]

MAX_COUNTED_TYPES = 1000
NOT_AN_OBJECT_REASON = 'a record must be an object, such as {"user": ..., "item": ...}'
_OPS = tuple(OP_FIELDS)
_UNTIMED_FIELDS = {
    op: [field for field in (*fields.required, *fields.optional) if field != "time"]
    for op, fields in OP_FIELDS.items()
}
_PLAIN_TYPES = frozenset({str, int, float})
_ID_ROLES = ("user", "item")


class RecordMapper:
    """Maps one record at a time. The native records that it returns are not validated.

    Attributes:
        type_counts: The number of records of each event type so far. Without weights, types are
            counted only if `counts_types` was passed.
    """

    def __init__(self, mapping: InputMapping, *, counts_types: bool = False) -> None:
        self.type_counts: Counter[str] = Counter()
        self._mapping = mapping
        self._reads_types = counts_types or bool(mapping.weights)
        self._is_debezium = mapping.preset == DEBEZIUM
        self._paths = {
            role: [FieldPath(path) for path in split_alternatives(expression)]
            for role, expression in mapping.columns.items()
            if role in (*FIELDS, "event") and not expression.isdigit()
        }
        self._paths |= {role: [] for role in self._paths if mapping.columns[role] == NO_COLUMN}
        self._mapped_names = frozenset(
            path.text for role, paths in self._paths.items() for path in paths if path.text != role
        )
        # A value at one of these paths shows that a record is the site's own.
        self._own_paths = [
            path
            for role in (*_ID_ROLES, "rating", "op")
            for path in self._paths.get(role, ())
            if path.text != role
        ]
        self._own_id_paths = [
            path
            for role in _ID_ROLES
            for path in self._paths.get(role, ())
            if path.text not in FIELDS
        ]

    def map_record(self, record: Any) -> list[Record]:
        """Return the native records that `record` stands for, which are none if it is ignored.

        Args:
            record: A decoded JSON or Avro value, or a `Tombstone`. A native record is returned
                as it is.

        Raises:
            BadInput: The record is not an object, or a field is ambiguous.
        """
        if type(record) is Tombstone:
            return self._map_tombstone(debezium.unwrap_payload(record.key))
        if self._is_debezium:
            record = debezium.unwrap_payload(record)
            if record is None:  # a tombstone in a file, which has no key
                return []
        if type(record) is not dict and not isinstance(record, Mapping):
            raise BadInput(NOT_AN_OBJECT_REASON)
        if self._is_debezium and record.get("op") not in _OPS:
            change = debezium.read_change(record)
            return [] if change is None else self._map_change(change)
        if debezium.has_deleted_field(record):
            return self._map_change(debezium.read_flattened_change(record))
        if not self._is_native(record):
            return self._map_row(record)
        if "time" in self._mapping.columns or "dates" in self._mapping.columns:
            time = self._convert_time(record["time"]) if "time" in record else None
            return [{**record, "time": self._read_time(record) if time is None else time}]
        return [record]

    def map_plain_records(self, records: list[Any]) -> list[list[Record] | None]:
        """The fast path of `map_record`, by column, for a batch of decoded values.

        Returns:
            For each value, its native records, or None if it needs `map_record`.
        """
        results: list[list[Record] | None] = [None] * len(records)
        weights = self._mapping.weights
        needed_roles = {"user", "item", "time", "event" if weights else "rating"}
        if None in weights.values():
            needed_roles.add("rating")
        if (
            not needed_roles <= self._paths.keys()
            or any(path.text == "user" for path in self._paths["user"])
            or "op" in self._paths
            or self._is_debezium
            or self._reads_types != bool(weights)
        ):
            return results
        indexes = [
            index
            for index, record in enumerate(records)
            if type(record) is dict
            and "op" not in record
            and not debezium.has_deleted_field(record)
        ]
        rows = [records[index] for index in indexes]
        columns = [
            read_first_values(self._paths[role] if role in needed_roles else [], rows)
            for role in ("user", "item", "rating", "time", "event")
        ]
        ratings = {
            name: from_thousandths(value) for name, value in weights.items() if value is not None
        }
        for index, user, item, rating, time, event_type in zip(indexes, *columns, strict=True):
            is_plain = (
                type(user) in _PLAIN_TYPES
                and type(item) in _PLAIN_TYPES
                and type(time) in _PLAIN_TYPES
                and _read_day_number(time) is None
                and type(rating) is not Elements
            )
            if not is_plain:
                continue
            fields = {"op": "rate", "user": user, "item": item, "rating": rating, "time": time}
            if weights:
                if (
                    type(event_type) is not str
                    or event_type not in weights
                    or event_type in self._mapping.time_offsets
                ):
                    continue
                self.type_counts[event_type] += 1
                fields["event"] = event_type
                fields["rating"] = ratings.get(event_type, rating)
            results[index] = [fields]
        return results

    def _is_native(self, record: Record) -> bool:
        """Return whether `record` has the native id fields, and none of the mapping's own."""
        op: Any = record.get("op")
        if op in _OPS and all(_is_scalar(record.get(field)) for field in OP_FIELDS[op].required):
            # So is every record that streamer itself writes, even if the mapping swaps two names.
            return read_first_value(self._own_id_paths, record) is None
        if read_first_value(self._own_paths, record) is not None:
            return False
        if self._reads_types and self._read_field("event", record) is not None:
            return False
        has_native_id = any(_is_scalar(record.get(role)) for role in _ID_ROLES)
        if has_native_id and ("op" in record or "rating" in record):
            return True  # even if it is incomplete, so that it is rejected and not ignored
        # Under other names, a field that the mapping disables would be read.
        accepts_aliases = NO_COLUMN not in self._mapping.columns.values()
        names = [
            self._find_field_name(role, record) if accepts_aliases else role for role in _ID_ROLES
        ]
        return all(name is not None and _is_scalar(record.get(name)) for name in names)

    def _map_tombstone(self, key: Any) -> list[Record]:
        if not self._is_debezium or not isinstance(key, Mapping):
            return []
        removal = self._build_removal(key, time=None)
        return [] if None in (removal["user"], removal["item"]) else [removal]

    def _map_change(self, change: RowChange) -> list[Record]:
        if change.after is None:
            assert change.before is not None
            # A database may report 0 for the columns outside a deleted row's primary key.
            time = change.committed_at or self._read_time(change.before) or None
            removal = self._build_removal(change.before, time)
            if None in (removal["user"], removal["item"]):
                raise BadInput(
                    "the deleted row has no user or no item. Make the database report whole "
                    "rows, as with REPLICA IDENTITY FULL in PostgreSQL"
                )
            return [removal]

        time = change.committed_at
        if time is None or change.prefers_row_time(is_time_mapped="time" in self._paths):
            time = self._read_time(change.after) or time
        records = self._map_row(change.after, time)
        if change.before is not None:
            removal = self._build_removal(change.before, time)
            old_pair = (removal["user"], removal["item"])
            new_pair = tuple(self._read_field(role, change.after) for role in _ID_ROLES)
            if None not in old_pair and old_pair != new_pair:
                records.insert(0, removal)
        return records

    def _build_removal(self, row: Record, time: Any) -> Record:
        user = self._read_field("user", row)
        return {"op": "unrate", "user": user, "item": self._read_field("item", row), "time": time}

    def _map_row(self, row: Record, time: Any = None) -> list[Record]:
        weights = self._mapping.weights
        op = self._read_field("op", row) if "op" in self._paths else row.get("op")
        if op is None or (weights and op not in _OPS):
            op = "rate"
        fields: dict[str, Any] = {"op": op}
        event_type = self._read_event_type(row) if op == "rate" and self._reads_types else NO_TYPE
        if op == "rate" and weights:
            if event_type not in weights:
                return []
            fields["event"] = event_type
            if (weight := weights[event_type]) is not None:
                fields["rating"] = from_thousandths(weight)

        if op != "item" and (time is not None or (time := self._read_time(row)) is not None):
            offset_ms = self._mapping.time_offsets.get(event_type)
            fields["time"] = _add_time_offset(time, offset_ms) if offset_ms else time
        for field in _UNTIMED_FIELDS[op if op in _OPS else "rate"]:
            if field not in fields and (value := self._read_field(field, row)) is not None:
                fields[field] = value
        return _expand_elements(fields) if Elements in map(type, fields.values()) else [fields]

    def _read_event_type(self, row: Record) -> str:
        event_type = normalize_event_type(self._read_field("event", row))
        if event_type in self.type_counts or len(self.type_counts) < MAX_COUNTED_TYPES:
            self.type_counts[event_type] += 1
        return event_type

    def _read_field(self, role: str, row: Record) -> Any:
        """Return a role's value: by its expression, or else under its name or an alias."""
        paths = self._paths.get(role)
        if paths is not None:
            return read_first_value(paths, row)
        name = self._find_field_name(role, row)
        return None if name is None else row[name]

    def _find_field_name(self, role: str, row: Record) -> str | None:
        if role in row and role not in self._mapped_names:
            return role
        first, *others = _find_alias_names(tuple(row), self._mapped_names).get(role, [None])
        for other in others:
            if row[other] != row[first]:
                raise BadInput(
                    f"both {format_value(first)} and {format_value(other)} could be the {role}. "
                    f"Name one in --columns {role}=... (columns=)"
                )
        return cast(str | None, first)

    def _read_time(self, row: Record) -> Any:
        time = self._read_field("time", row)
        if (day := _read_day_number(time)) is None:
            return time
        if "dates" not in self._mapping.columns:
            name = self._mapping.columns.get("time") or self._find_field_name("time", row)
            if may_be_epoch_day(name or "", day):
                raise BadInput(describe_ambiguous_day(day))
        return self._convert_time(time)

    def _convert_time(self, time: Any) -> Any:
        day = _read_day_number(time) if self._mapping.columns.get("dates") == "days" else None
        return time if day is None else day * DAY_SECONDS


def _add_time_offset(time: Any, offset_ms: int) -> Any:
    with suppress(BadInput, OverflowError):  # validation reports the original value
        return format_timestamp(parse_date(time) + offset_ms)
    return time


def _is_scalar(value: object) -> bool:
    return value is not None and not isinstance(value, dict | list)


def _read_day_number(time: object) -> int | None:
    """Return `time` as an integer, if it is one that is small enough to count days."""
    if type(time) is str and len(time) < len(str(MAX_EPOCH_DAY)) and time.isdecimal():
        return int(time)
    return time if type(time) is int and abs(time) < MAX_EPOCH_DAY else None


@lru_cache(maxsize=256)
def _find_alias_names(names: tuple[Any, ...], mapped_names: frozenset[str]) -> dict[str, list[Any]]:
    """Return, by role, the field names that are its aliases in the tier that takes precedence."""
    candidates = [
        name
        for name in names
        if isinstance(name, str) and len(name) <= MAX_ALIAS_LENGTH and name not in mapped_names
    ]
    names_by_role = {}
    for role in EVENTS_SCHEMA.roles:
        tiers = {
            name: tier
            for name in candidates
            if (tier := EVENTS_SCHEMA.get_alias_tier(role, name)) is not None
        }
        if tiers:
            names_by_role[role] = [name for name in tiers if tiers[name] == min(tiers.values())]
    return names_by_role


def _expand_elements(fields: dict[str, Any]) -> list[Record]:
    """Return a record for each index of the fields that are `Elements`."""
    arrays = {
        field: value
        for field, value in fields.items()
        if type(value) is Elements and field != "categories"
    }
    if not arrays:
        return [fields]
    element_count, *other_counts = set(map(len, arrays.values()))
    if other_counts:
        raise BadInput(f"the arrays of the {' and the '.join(arrays)} differ in length")
    repeated_length = sum(len(str(fields[field])) for field in fields.keys() - arrays.keys())
    if element_count * repeated_length > MAX_MESSAGE_BYTES:
        raise BadInput(f"the record's {element_count:,} events are over the limit of 1 MB")
    return [
        fields | dict(zip(arrays, values, strict=True))
        for values in zip(*arrays.values(), strict=True)
    ]
