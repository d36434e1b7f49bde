"""Debezium's change events: the envelope, the flattened form and tombstones."""

from collections.abc import Container, Mapping
from typing import Any, NamedTuple

from streamer.errors import BadInput
from streamer.formatting import format_value

DELETED_FIELD = "__deleted"  # added by the ExtractNewRecordState transformation
_UPPER_DELETED_FIELD = DELETED_FIELD.upper()  # as a data warehouse exports it
_SNAPSHOT_OP = "r"
_CREATE_OP = "c"
_DELETE_OP = "d"
_ROW_OPS = (_SNAPSHOT_OP, _CREATE_OP, "u", _DELETE_OP)

Row = Mapping[str, Any]


class Tombstone(NamedTuple):
    """A Kafka record without a value. `key` is its decoded key, or None."""

    key: Any


class RowChange(NamedTuple):
    """The change of one database row.

    Attributes:
        before: The former row, if the event has it. It may have only the primary key.
        after: The new row, or None for a deletion.
        committed_at: The time of the change in the database, if the event has it.
        op: Debezium's code of the operation, if the event has it.
    """

    before: Row | None
    after: Row | None
    committed_at: Any = None
    op: Any = None

    def prefers_row_time(self, *, is_time_mapped: bool) -> bool:
        """Return whether a time in the new row takes precedence over `committed_at`.

        A column such as `created_at` does not order the updates of a row. A snapshot, however,
        reports the time of the snapshot for every row.
        """
        return self.op == _SNAPSHOT_OP or (self.op == _CREATE_OP and is_time_mapped)


def has_deleted_field(names: Container[str]) -> bool:
    """Return whether the field names are those of a flattened change event."""
    return DELETED_FIELD in names or _UPPER_DELETED_FIELD in names


def is_deleted_marker(value: object) -> bool:
    """Return whether a value of `DELETED_FIELD` marks a deleted row."""
    return value is True or (isinstance(value, str) and value.lower() == "true")


def unwrap_payload(record: Any) -> Any:
    """Remove the wrapper of Kafka Connect's JSON converter, if `record` has one."""
    is_wrapped = isinstance(record, Mapping) and record.keys() == {"schema", "payload"}
    return record["payload"] if is_wrapped else record


def read_flattened_change(record: Row) -> RowChange:
    """Return the change that a flattened event, or any plain row, describes."""
    op = record.get("__op")
    committed_at = record.get("__source_ts_ms") or record.get("__ts_ms")
    marker = record.get(DELETED_FIELD, record.get(_UPPER_DELETED_FIELD))
    if op == _DELETE_OP or is_deleted_marker(marker):
        return RowChange(before=record, after=None, committed_at=committed_at, op=op)
    return RowChange(before=None, after=record, committed_at=committed_at, op=op)


def read_change(record: Row) -> RowChange | None:
    """Return the change that an event of either form describes.

    Returns:
        None for an event without a row, such as a truncation or a logical message.

    Raises:
        BadInput: An envelope lacks the row that its operation requires.
    """
    source = record.get("source")
    op = record.get("op")
    if op is None or not ("after" in record or "before" in record or isinstance(source, Mapping)):
        return read_flattened_change(record)
    if op not in _ROW_OPS:
        return None
    row_field = "before" if op == _DELETE_OP else "after"
    if not isinstance(record.get(row_field), Mapping):
        raise BadInput(f"the change event with op {format_value(op)} has no row in '{row_field}'")
    committed_at = source.get("ts_ms") if isinstance(source, Mapping) else None
    before = record.get("before")
    return RowChange(
        before=before if isinstance(before, Mapping) else None,
        after=None if op == _DELETE_OP else record["after"],
        committed_at=committed_at or record.get("ts_ms"),
        op=op,
    )
