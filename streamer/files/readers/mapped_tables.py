"""Applying an `InputMapping` to a source: record by record if it is nested, or else by column."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any

import msgspec
import numpy as np

from sharding.domain.arrays import BoolArray
from sharding.domain.constants import UNDATED
from sharding.domain.events import Events
from sharding.domain.input_mapping import InputMapping
from streamer.errors import BadInput, BadUsage
from streamer.files.formats.base import DictionaryColumn, Table, coalesce_columns
from streamer.files.formats.json_records import (
    JsonRecordTable,
    LocatedRecord,
    MalformedRecord,
    RecordIterator,
    iter_table_records,
)
from streamer.files.readers.sources import build_record_table, open_source
from streamer.files.readers.table_reader import TableReader
from streamer.files.staging import StagedFile
from streamer.formatting import format_value
from streamer.validation import snowplow
from streamer.validation.aliases import get_alias
from streamer.validation.column_mapping import (
    EVENTS_SCHEMA,
    FORMAT_OPTIONS,
    NO_COLUMN,
    RATINGS_SCHEMA,
    find_column,
    format_columns_option,
)
from streamer.validation.debezium import has_deleted_field
from streamer.validation.field_paths import FieldPath, is_plain_name, split_alternatives
from streamer.validation.mapping_options import DEBEZIUM, SNOWPLOW, normalize_event_type
from streamer.validation.record_mapper import RecordMapper
from streamer.validation.records import IMPLICIT_RATING

_NATIVE_COLUMNS = frozenset({"user", "item", "rating"})


class MappedSource:
    """Opens a source of events under a mapping, and counts the records of each event type.

    Args:
        mapping: The mapping.
        stored_mapping: The deployment's mapping, if `mapping` derives from it. A source need not
            have the columns that only the deployment names.
        counts_types: Whether to count event types even if the mapping has no weights.

    Attributes:
        type_counts: By event type, the number of records.
        ignored_count: The number of records that the mapping ignores.
        has_weights: Whether the mapping ignores some types, and gives the others their ratings.
        maps_records: Whether the source was converted to native records.
    """

    def __init__(
        self, mapping: InputMapping, *, stored_mapping: InputMapping | None, counts_types: bool
    ) -> None:
        self.type_counts: Counter[str] = Counter()
        self.ignored_count = 0
        self.maps_records = False
        self.has_weights = bool(mapping.weights)
        self._mapping = mapping
        self._is_stored = stored_mapping is not None
        stored_columns = stored_mapping.columns if stored_mapping else {}
        self._stored_roles = {
            role for role, value in stored_columns.items() if mapping.columns[role] == value
        }
        self._counts_types = counts_types
        self._reads_types = counts_types or bool(mapping.weights)
        self._schema = EVENTS_SCHEMA if self._reads_types else RATINGS_SCHEMA
        self._options = {
            key: value for key, value in mapping.columns.items() if key in FORMAT_OPTIONS
        }
        self._expressions = {
            role: value for role, value in mapping.columns.items() if role not in FORMAT_OPTIONS
        }

    @contextmanager
    def open_reader(self, source: Any, encoding: str | None) -> Iterator[TableReader]:
        """Yield the reader of `source`, as `open_table` does."""
        first_names = {
            role: split_alternatives(text)[0] for role, text in self._expressions.items()
        }
        with open_source(
            source,
            self._schema,
            first_names | self._options,
            encoding,
            read_records=self._read_records,
            read_lines=self._read_snowplow_lines,
        ) as table:
            if not isinstance(table, JsonRecordTable) and self._needs_records(table):
                table = self._map_records(partial(iter_table_records, table))
            if isinstance(table, JsonRecordTable) and self.maps_records:
                reader = self._build_record_reader(table)
            else:
                reader = self._build_column_reader(table)
            is_implicit = self._mapping.is_implicit and (self._is_stored or self._mapping.weights)
            if is_implicit and isinstance(table, JsonRecordTable) and "rating" in reader.columns:
                column = reader.columns["rating"]
                values = [IMPLICIT_RATING if value is None else value for value in column.values]
                reader.columns["rating"] = column._replace(values=values)
            yield reader

    def resolve_mapping(
        self, names: Sequence[str] | None, column_indexes: Mapping[str, int] | None
    ) -> InputMapping:
        """Return the mapping to store: with the source's exact names, and whether it has ratings.

        Args:
            names: The source's header, if any.
            column_indexes: The column of each role, or None if the source has no rows.
        """
        if column_indexes is None or self._is_stored:
            return self._mapping
        columns = dict(self._mapping.columns)
        if names and not self.maps_records:
            for role, index in column_indexes.items():
                if role in columns and "|" not in columns[role] + names[index] and names[index]:
                    columns[role] = names[index]
        is_implicit = self._mapping.is_implicit
        if not self._mapping.weights:
            is_implicit = "rating" not in column_indexes
        return msgspec.structs.replace(self._mapping, columns=columns, is_implicit=is_implicit)

    def resolve_overrides(self, column_names: Sequence[str] | None) -> dict[str, str]:
        """Return the overrides for a table, with the first alternative that each role has in it."""
        overrides = dict(self._options)
        for role, expression in self._expressions.items():
            if names := self._find_column_names(expression, column_names):
                overrides[role] = names[0]
            elif self._applies_without_column(role, expression, column_names):
                overrides[role] = expression
        return overrides

    def read_weights(self, reader: TableReader, rating_mask: BoolArray | None) -> "RowWeights":
        """Count the event types of the rows in `rating_mask`, and return the rows' weights."""
        column = reader.columns["event"]
        types = [normalize_event_type(value) for value in column.values]
        is_counted = np.ones(reader.row_count, np.bool_) if rating_mask is None else rating_mask
        is_counted = is_counted & reader.get_valid_mask()  # a repeated header is no event
        counts = np.bincount(column.codes[is_counted], minlength=len(types))
        for event_type, count in zip(types, counts.tolist(), strict=True):
            if count:
                self.type_counts[event_type] += count
        weights = RowWeights(self._mapping, DictionaryColumn(types, column.codes), is_counted)
        self.ignored_count = int(weights.is_ignored.sum())
        return weights

    def _applies_without_column(
        self, role: str, expression: str, column_names: Sequence[str] | None
    ) -> bool:
        if self._mapping.preset and role == "rating" and self._mapping.is_implicit:
            return False  # a preset names the field even if no weight is `value`
        if role not in self._stored_roles:
            return True  # `map_columns` reports a missing column
        if expression == NO_COLUMN:
            return not _NATIVE_COLUMNS.issubset(column_names or ())
        return expression.isdigit() and column_names is None

    def _find_column_names(self, expression: str, column_names: Sequence[str] | None) -> list[str]:
        if column_names is None or expression.isdigit():
            return []
        if expression in column_names:
            return [expression]
        indexes = (find_column(path, column_names) for path in split_alternatives(expression))
        return [column_names[index] for index in indexes if index is not None]

    def _build_record_reader(self, table: JsonRecordTable) -> TableReader:
        """Return the reader of native records, which may all lack a rating or a time."""
        mapping = self._mapping
        overrides = dict(self._options)
        if overrides.get("dates") == "days":
            overrides["dates"] = "unix"  # the mapper has converted them
        missing_roles = {"rating", "time"}.difference(table.column_names)
        needs_rating = bool(mapping.weights) or "rating" in self._expressions
        if "rating" in missing_roles and needs_rating and not mapping.is_implicit:
            table.add_empty_column("rating")  # so that each rating is reported as missing
            missing_roles.remove("rating")
        expression = self._expressions.get("time", NO_COLUMN)
        is_explicit = (
            "time" not in self._stored_roles and not mapping.preset and expression != NO_COLUMN
        )
        if "time" in missing_roles and is_explicit and table.row_count:
            raise BadUsage(
                f"--columns (columns=): no record has the time {format_value(expression)}"
            )
        # Native records among the others may have the role under an alias.
        overrides |= {
            role: NO_COLUMN
            for role in missing_roles & self._expressions.keys()
            if not any(RATINGS_SCHEMA.is_alias(role, name) for name in table.column_names)
        }
        return TableReader(table, RATINGS_SCHEMA, overrides)

    def _build_column_reader(self, table: Table) -> TableReader:
        overrides = self.resolve_overrides(table.column_names)
        reader = TableReader(table, self._schema, overrides)
        names = list(table.column_names or ())
        for role in self._expressions.keys() & reader.columns.keys():
            expression = self._expressions[role]
            for name in self._find_column_names(expression, names)[1:]:
                index = names.index(name)
                if reader.columns[role].numbers is not None:  # only a dictionary can be combined
                    reader.columns[role] = _read_column(table, reader.column_indexes[role])
                fallback = _read_column(table, index)
                reader.columns[role] = coalesce_columns(reader.columns[role], fallback)
                reader.alias_indexes.append(index)
        if self._mapping.weights and "event" not in reader.columns and not self._is_stored:
            raise BadInput(
                "--weights (weights=) needs the column of the event type. "
                f"Pass {format_columns_option('event=N')}, where N is its name or position."
            )
        return reader

    def _needs_records(self, table: Table) -> bool:
        """Return whether a table has change events, or a mapped field in a struct or a list."""
        names = table.column_names or ()
        if has_deleted_field(names):
            return True
        if table.delimiter:
            return False
        if self._mapping.preset == DEBEZIUM:
            return "after" in names
        return any(
            path not in names and FieldPath(path).root in names
            for expression in self._expressions.values()
            for path in split_alternatives(expression)
        )

    def _read_records(self, iter_records: RecordIterator) -> Table:
        expressions = self._expressions.values()
        has_stored_names = any(
            not text.isdigit()
            for role, text in self._expressions.items()
            if role in self._stored_roles
        )
        if (
            self._mapping.weights
            or self._mapping.preset
            or not all(map(is_plain_name, expressions))
            or has_stored_names
        ):
            return self._map_records(iter_records)
        table = build_record_table(iter_records, self._schema, self._mapping.columns)
        return self._map_records(iter_records) if has_deleted_field(table.column_names) else table

    def _read_snowplow_lines(self, file: StagedFile) -> Table | None:
        first_lines = islice(file.iter_lines(), 1)
        if self._mapping.preset == SNOWPLOW and any(map(snowplow.is_enriched_line, first_lines)):
            return self._map_records(partial(_iter_enriched_events, file))
        return None

    def _map_records(self, iter_records: RecordIterator) -> Table:
        self.maps_records = True
        return build_record_table(
            partial(self._iter_native_records, iter_records), RATINGS_SCHEMA, {}
        )

    def _iter_native_records(self, iter_records: RecordIterator) -> Iterator[LocatedRecord]:
        mapper = RecordMapper(self._mapping, counts_types=self._counts_types)
        mapped_names = {
            path for text in self._expressions.values() for path in split_alternatives(text)
        }
        # Unmapped fields are kept only for the check that none of them is the rating or the time.
        keeps_fields = not self._mapping.preset and not self._mapping.weights
        ignored_count = 0
        for located in iter_records():
            record = located.record
            native_records: Sequence[Any]
            if type(record) is MalformedRecord:
                is_tombstone = self._mapping.preset == DEBEZIUM and record.text == "None"
                native_records = [] if is_tombstone else [record]
            else:
                try:
                    native_records = mapper.map_record(record)
                except BadInput as error:
                    native_records = [MalformedRecord(reason=str(error), text=str(record))]
                else:
                    if keeps_fields:
                        others = _select_other_fields(record, mapped_names)
                        native_records = [{**others, **fields} for fields in native_records]
            ignored_count += not native_records
            for native_record in native_records:
                yield LocatedRecord(located.unit, located.number, native_record)
        self.type_counts = mapper.type_counts
        self.ignored_count = ignored_count


class RowWeights:
    """The effect of a mapping's weights on each row of a table.

    Args:
        mapping: The mapping.
        types: The event type of each row.
        is_rating: For each row, whether it is a rating, to which weights apply.

    Attributes:
        is_ignored: For each row, whether its type has no weight.
        has_weight: For each row, whether its type has a fixed weight.
        has_own_value: For each row, whether its type takes the row's own rating.
    """

    def __init__(
        self, mapping: InputMapping, types: DictionaryColumn, is_rating: BoolArray
    ) -> None:
        weights = mapping.weights
        self._mapping = mapping
        self._types = types
        is_listed = np.array([not weights or name in weights for name in types.values], np.bool_)
        is_fixed = np.array([weights.get(name) is not None for name in types.values], np.bool_)
        self.is_ignored: BoolArray = is_rating & ~is_listed[types.codes]
        self.has_weight: BoolArray = is_rating & is_fixed[types.codes]
        has_value = np.array([weights.get(name, 0) is None for name in types.values], np.bool_)
        self.has_own_value: BoolArray = is_rating & has_value[types.codes]

    def apply_to(self, events: Events) -> None:
        """Set the values and add the time offsets in place. `events` has an event for each row."""
        mapping = self._mapping
        names, codes, _ = self._types
        weights = np.array([mapping.weights.get(name) or 0 for name in names], np.int32)
        np.copyto(events.value, weights[codes], where=self.has_weight)
        if mapping.time_offsets:
            offsets = np.array([mapping.time_offsets.get(name, 0) for name in names], np.int64)
            np.add(events.time, offsets[codes], out=events.time, where=events.time != UNDATED)


def _read_column(table: Table, index: int) -> DictionaryColumn:
    return table.read_columns({"alternative": index})["alternative"]


def _select_other_fields(record: Mapping[str, Any], mapped_names: set[str]) -> dict[str, Any]:
    return {
        name: value
        for name, value in record.items()
        if name not in mapped_names and not get_alias(str(name)) and not str(name).startswith("__")
    }


def _iter_enriched_events(file: StagedFile) -> Iterator[LocatedRecord]:
    for number, line in enumerate(file.iter_lines(), 1):
        if line.isspace():
            continue
        record: Any
        try:
            if not snowplow.is_enriched_line(line):
                raise BadInput(f"an enriched event must have {snowplow.FIELD_COUNT} fields")
            record = snowplow.decode_enriched_line(line)
        except BadInput as error:
            record = MalformedRecord(reason=str(error), text=line.rstrip("\r\n"))
        yield LocatedRecord("line", number, record)
