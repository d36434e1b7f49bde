"""Tables of records: JSON Lines, one JSON array, or Python dicts."""

import codecs
import mmap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

import msgspec

from streamer.errors import BadInput
from streamer.files.formats.base import (
    SAMPLE_SIZE,
    BadRow,
    DictionaryColumn,
    DictionaryEncoder,
    Table,
)
from streamer.files.staging import MAX_LINE_BYTES, StagedFile, build_size_error
from streamer.validation.column_mapping import MAX_COLUMNS
from streamer.validation.columns import RowErrors
from streamer.validation.record_mapper import NOT_AN_OBJECT_REASON

RECORDS_PER_BATCH = 20_000
MAX_NESTING_DEPTH = 100
_VALUE_DECODER = msgspec.json.Decoder()
_ARRAY_DECODER = msgspec.json.Decoder(list[msgspec.Raw])
_DECODE_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


class MalformedRecord(msgspec.Struct):
    """Input that is not valid JSON, or not an object."""

    reason: str
    text: str


class LocatedRecord(msgspec.Struct, gc=False):
    """A record and its location. One is created per row, and a NamedTuple would be slower."""

    unit: str  # "line" or "record"
    number: int  # 1-based
    record: Any  # a mapping or a `MalformedRecord`


RecordIterator = Callable[[], Iterator[LocatedRecord]]  # each call reads the source again


class JsonRecordTable(Table):
    """A table with a column for each field that any record has.

    Args:
        iter_records: Returns a new iterator over the source. It is called again to locate bad rows.
        should_keep: Given a field's name and column index, whether to store its values. Other
            fields are only sampled.
    """

    column_names: Sequence[str]

    def __init__(
        self,
        iter_records: RecordIterator,
        should_keep: Callable[[str, int], bool],
    ) -> None:
        self._iter_records = iter_records
        self._should_keep = should_keep
        self._encoders: dict[Any, DictionaryEncoder | None] = {}
        self._samples: dict[int, list[Any]] = {}
        self.row_count = 0
        located_records = iter_records()
        while batch := [located.record for located in islice(located_records, RECORDS_PER_BATCH)]:
            records = [record for record in batch if type(record) is not MalformedRecord]
            self.has_malformed_rows |= len(records) < len(batch)
            self._append_records(records)
        self.column_names = list(map(str, self._encoders))
        self.column_count = len(self.column_names)

    def read_columns(self, column_indexes: Mapping[str, int]) -> dict[str, DictionaryColumn]:
        """Returns the columns that the constructor encoded."""
        encoders = [encoder or DictionaryEncoder() for encoder in self._encoders.values()]
        return {role: encoders[index].build_column() for role, index in column_indexes.items()}

    def read_sample(self, indexes: Sequence[int]) -> dict[int, Sequence[Any]]:
        """Returns non-null values from the batch in which each field first appears."""
        return {index: self._samples.get(index, []) for index in indexes}

    def read_distinct_values(self, indexes: Sequence[int]) -> dict[int, Sequence[Any]]:
        """Reads the source again, since only the fields with a role are stored."""
        table = JsonRecordTable(self._iter_records, should_keep=lambda _, index: index in indexes)
        columns = table.read_columns({str(index): index for index in indexes})
        return {index: list(columns[str(index)].values) for index in indexes}

    def add_empty_column(self, name: str) -> None:
        """Adds a column of nulls, for a field that every record may validly omit."""
        self._encoders[name] = self._create_encoder()
        self.column_names = [*self.column_names, name]
        self.column_count += 1

    def iter_bad_rows(self, row_errors: RowErrors) -> Iterator[BadRow]:
        """Reads the source again to find the location and text of each bad row."""
        row = 0
        for located in self._iter_records():
            record = located.record
            if type(record) is MalformedRecord:
                reason = record.reason
                text = record.text
            else:
                error = row_errors.get(row)
                row += 1
                if error is None:
                    continue
                reason = error
                text = msgspec.json.encode(record, enc_hook=str).decode()
            yield BadRow(location=f"{located.unit} {located.number}", reason=reason, text=text)

    def _append_records(self, records: Sequence[Mapping[Any, Any]]) -> None:
        for name in dict.fromkeys(chain.from_iterable(records)):
            index = len(self._encoders)
            # One column over the limit is enough for `map_columns` to reject the table.
            if name not in self._encoders and index <= MAX_COLUMNS:
                values = (record[name] for record in records if record.get(name) is not None)
                self._samples[index] = list(islice(values, SAMPLE_SIZE))
                is_kept = self._should_keep(str(name), index)
                self._encoders[name] = self._create_encoder() if is_kept else None
        for name, encoder in self._encoders.items():
            if encoder:
                encoder.extend([record.get(name) for record in records])
        self.row_count += len(records)

    def _create_encoder(self) -> DictionaryEncoder:
        """Returns an encoder with a null for each row read so far."""
        return DictionaryEncoder().extend([None] * self.row_count)


def iter_list_records(values: Iterable[Any]) -> Iterator[LocatedRecord]:
    """Yields Python values as records. A value that is no mapping is malformed."""
    for number, value in enumerate(values, 1):
        yield LocatedRecord("record", number, _check_record(value))


def iter_table_records(table: Table) -> Iterator[LocatedRecord]:
    """Yields the rows of a table that has a header as records, and then its malformed rows."""
    for number, row in enumerate(table.iter_rows(), 1):
        yield LocatedRecord("row", number, row)
    if table.has_malformed_rows:
        for bad_row in table.iter_bad_rows({}):
            unit, _, number_text = bad_row.location.partition(" ")
            record = MalformedRecord(reason=bad_row.reason, text=bad_row.text)
            yield LocatedRecord(unit, int(number_text), record)


def iter_file_records(file: StagedFile) -> Iterator[LocatedRecord]:
    """Yields the records of a JSON array, or of JSON Lines in which a line may be an array.

    Raises:
        BadInput: A line or an element is too large, or a multi-line array is invalid JSON.
    """
    if (elements := _split_json_array(file)) is not None:
        for number, element in enumerate(elements, 1):
            if len(element) > MAX_LINE_BYTES:
                raise build_size_error(f"record {number}")
            yield LocatedRecord("record", number, _check_record(_decode_json(element)))
        return
    for number, line in enumerate(file.iter_lines(), 1):
        if line.isspace():
            continue
        value = _decode_json(line)
        if type(value) is dict:
            yield LocatedRecord("line", number, value)
        else:
            for element in value if type(value) is list else [value]:
                yield LocatedRecord("line", number, _check_record(element))


def _split_json_array(file: StagedFile) -> list[msgspec.Raw] | None:
    """Returns memory-mapped views of the elements if the file is one array, or else None."""
    with file.path.open("rb") as handle:
        data = memoryview(mmap.mmap(handle.fileno(), 0, access=mmap.ACCESS_READ))
    bom_length = len(codecs.BOM_UTF8)
    if bytes(data[:bom_length]) == codecs.BOM_UTF8:
        data = data[bom_length:]
    try:
        return _ARRAY_DECODER.decode(data)
    except _DECODE_ERRORS as error:
        head = bytes(data[:MAX_LINE_BYTES]).lstrip()
        first_line = head.splitlines()[0].strip()
        if first_line == b"{" and len(data) <= MAX_LINE_BYTES:  # one multi-line record
            return [msgspec.Raw(head)]
        if first_line.startswith(b"[") and not first_line.endswith(b"]"):
            raise BadInput(_describe_decode_error(error)) from None
        return None


def _decode_json(encoded: str | msgspec.Raw) -> Any:
    """Returns the decoded value, or a `MalformedRecord`."""
    try:
        value = _VALUE_DECODER.decode(encoded)
        if len(encoded) > 2 * MAX_NESTING_DEPTH and _is_too_deep(value):
            raise RecursionError
        return value
    except _DECODE_ERRORS as error:
        text = encoded if isinstance(encoded, str) else bytes(encoded).decode(errors="replace")
        return MalformedRecord(reason=_describe_decode_error(error), text=text.rstrip("\r\n"))


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING_DEPTH + 1):
        containers = [
            node.values() if type(node) is dict else node
            for node in level
            if type(node) in (list, dict)
        ]
        if not containers:
            return False
        level = list(chain.from_iterable(containers))
    return True


def _describe_decode_error(error: Exception) -> str:
    if type(error) is RecursionError:
        return f"the JSON is nested too deeply: the limit is {MAX_NESTING_DEPTH} levels"
    return f"invalid JSON: {error}"


def _check_record(value: Any) -> Any:
    """Returns `value` if it is a mapping, or else a `MalformedRecord`."""
    if isinstance(value, dict | MalformedRecord | Mapping):
        return value
    return MalformedRecord(reason=NOT_AN_OBJECT_REASON, text=str(value))
