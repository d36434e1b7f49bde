"""The interface of every input format: a table of dictionary-encoded, unvalidated columns."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from sharding.domain.arrays import Int32Array
from streamer.validation.columns import Column, RowErrors

SAMPLE_SIZE = 200
_EXACT_KEY_TYPES = frozenset({str, int, type(None)})


class DictionaryColumn(NamedTuple):
    """A column whose `row` holds `values[codes[row]]`, so each distinct value is parsed once."""

    values: Column  # None is an empty cell
    codes: Int32Array
    # For each row, the number that DuckDB parsed. In a time column, 0 defers to `values`.
    numbers: NDArray[Any] | None = None

    def get_value(self, row: int) -> Any:
        """Returns the dictionary value of `row`, with a NumPy number as a Python one."""
        value = self.values[self.codes[row]]
        return value.item() if isinstance(value, np.number) else value


class IdColumn(NamedTuple):
    """A column of validated ids, whose `row` holds `ids[codes[row]]`."""

    ids: list[str]
    codes: Int32Array


class BadRow(NamedTuple):
    """A row that is malformed or failed validation."""

    location: str  # such as "line 7"
    reason: str
    text: str


class Table(ABC):
    """A source of rows in one format."""

    column_names: Sequence[str] | None  # None without a header
    column_count: int
    notes: Sequence[str] = ()  # for the user, on how the source was interpreted
    delimiter = ""  # empty unless the source is delimited text
    has_malformed_rows = False  # rows that cannot be split into cells; set by `read_columns`

    @abstractmethod
    def read_columns(self, column_indexes: Mapping[str, int]) -> dict[str, DictionaryColumn]:
        """Reads entire columns, omitting malformed rows.

        Args:
            column_indexes: The 0-based column index of each role.

        Returns:
            The column of each role. All have the same length.

        Raises:
            BadInput: The source cannot be parsed.
        """

    @abstractmethod
    def read_sample(self, indexes: Sequence[int]) -> dict[int, Sequence[Any]]:
        """Returns the first `SAMPLE_SIZE` values, at most, of each column in `indexes`."""

    def read_distinct_values(self, indexes: Sequence[int]) -> dict[int, Sequence[Any]]:
        """Returns the distinct values, including None, of each whole column in `indexes`."""
        columns = self.read_columns({f"unused{index}": index for index in indexes})
        return {index: list(columns[f"unused{index}"].values) for index in indexes}

    def iter_rows(self) -> Iterator[dict[str, Any]]:
        """Yields each well-formed row as its values by column name. It requires a header."""
        names = self.column_names or ()
        columns = self.read_columns({f"column{index}": index for index in range(len(names))})
        for row in range(len(columns["column0"].codes)):
            values = (column.get_value(row) for column in columns.values())
            yield dict(zip(names, values, strict=True))

    def iter_bad_rows(self, row_errors: RowErrors) -> Iterator[BadRow]:
        """Yields the malformed rows and the invalid rows, in source order.

        Args:
            row_errors: The reason for each invalid row, by its index in `read_columns`' result.
        """
        for row in sorted(row_errors):
            yield BadRow(location=f"row {row + 1}", reason=row_errors[row], text="")

    def add_note(self, note: str) -> None:
        """Appends to `notes`."""
        self.notes = [*self.notes, note]


class DictionaryEncoder:
    """Builds a `DictionaryColumn` from batches of Python values."""

    def __init__(self) -> None:
        self._values: list[Any] = []
        self._code_by_key: dict[object, int] = {}
        self._code_batches: list[Int32Array] = [np.empty(0, np.int32)]

    def extend(self, values: Sequence[Any]) -> Self:
        """Appends a row for each of `values`, and returns this encoder."""
        keys = values
        if not set(map(type, values)) <= _EXACT_KEY_TYPES:
            # True, 1 and 1.0 compare equal, and a list is unhashable.
            keys = [
                value if type(value) in _EXACT_KEY_TYPES else (repr(value),) for value in values
            ]
        for key, value in dict(zip(keys, values, strict=True)).items():
            if key not in self._code_by_key:
                self._code_by_key[key] = len(self._values)
                self._values.append(value)
        codes = map(self._code_by_key.__getitem__, keys)
        self._code_batches.append(np.fromiter(codes, np.int32, len(keys)))
        return self

    def build_column(self) -> DictionaryColumn:
        """Returns the column of all rows appended so far."""
        return DictionaryColumn(self._values, np.concatenate(self._code_batches))


def coalesce_columns(primary: DictionaryColumn, fallback: DictionaryColumn) -> DictionaryColumn:
    """Returns the values of `primary`, with those of `fallback` in its empty cells."""
    is_empty = np.array([value is None for value in primary.values], np.bool_)[primary.codes]
    codes = np.where(is_empty, fallback.codes + len(primary.values), primary.codes)
    values = [*primary.values, *fallback.values]
    used_codes, codes = np.unique(codes, return_inverse=True)
    return DictionaryColumn([values[code] for code in used_codes.tolist()], codes.astype(np.int32))


def deduplicate_ids(ids: Sequence[str], codes: Int32Array, *, drop_unused: bool) -> IdColumn:
    """Re-encodes an id column so that its dictionary has no duplicates.

    Args:
        ids: The dictionary. Distinct raw values, such as 7 and "7", may have become equal ids.
        codes: An index into `ids` for each row.
        drop_unused: Whether ids that no row refers to must be removed. Otherwise they may remain.

    Returns:
        A column with the same id in each row.
    """
    if not drop_unused and len(set(ids)) == len(ids):
        return IdColumn(list(ids), codes)
    is_used = np.zeros(len(ids), np.bool_)
    is_used[codes] = True
    used_ids = [ids[code] for code in np.flatnonzero(is_used).tolist()]
    encoded = DictionaryEncoder().extend(used_ids).build_column()
    new_codes = np.zeros(len(ids), np.int32)
    new_codes[is_used] = encoded.codes
    return IdColumn(list(encoded.values), new_codes[codes])
