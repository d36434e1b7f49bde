"""The types of output column, and the formatting of their cells as CSV or JSON text."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from sharding.domain.arrays import Int64Array
from sharding.domain.constants import SCALE, UNDATED
from streamer.files.csv_escape import escape_cell


@dataclass(frozen=True)
class DictionaryText:
    """A dictionary-encoded text column: the value of `row` is `names[codes[row]]`."""

    names: Sequence[str]
    codes: NDArray[Any]

    def __len__(self) -> int:
        return len(self.codes)


@dataclass(frozen=True)
class _IntegerColumn:
    values: NDArray[Any] | Sequence[int]

    def __len__(self) -> int:
        return len(self.values)


class ThousandthsColumn(_IntegerColumn):
    """Ratings or scores in thousandths, written as exact decimals."""


class TimestampColumn(_IntegerColumn):
    """Unix times in milliseconds, written in ISO 8601. `UNDATED` is written as an empty cell."""


OutputColumn = Sequence[Any] | NDArray[Any] | DictionaryText | ThousandthsColumn | TimestampColumn
CellFormatter = Callable[[Any], str]
ColumnFormatter = Callable[[slice], list[str]]

_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')
# A column gets the first Parquet type whose Python types cover all of its values.
_PARQUET_TYPES = {
    "BOOLEAN": (bool, np.bool_),
    "BIGINT": (int, np.integer),
    "DOUBLE": (int, float, np.number),
    "VARCHAR[]": (list, tuple),
}


def format_csv_cell(value: Any) -> str:
    """Formats a value as an escaped CSV cell. None and NaN are empty; a list is joined by `|`."""
    if value is None or isinstance(value, (float, int, np.number, np.bool_)):
        return format_json_cell(value).removesuffix("null")
    if isinstance(value, list | tuple):
        value = "|".join(map(str, value))
    text = escape_cell(str(value))
    if _NEEDS_QUOTES.search(text):
        return '"' + text.replace('"', '""') + '"'
    return text


def format_json_cell(value: Any) -> str:
    """Formats a value as JSON. A float has no exponent, and is `null` unless it is finite."""
    if isinstance(value, float) and 1e-4 <= abs(value) < 1e16:  # where `repr` has no exponent
        return float.__repr__(value).removesuffix(".0")
    if isinstance(value, float | np.floating):
        return np.format_float_positional(value, trim="-") if math.isfinite(value) else "null"
    return msgspec.json.encode(value.item() if isinstance(value, np.generic) else value).decode()


def build_column_formatter(column: OutputColumn, format_cell: CellFormatter) -> ColumnFormatter:
    """Builds a formatter that, where the column's type allows, formats each distinct value once.

    Args:
        column: The values to format.
        format_cell: `format_csv_cell` or `format_json_cell`.

    Returns:
        A function from a slice of rows to the text of their cells.
    """
    if isinstance(column, DictionaryText):
        texts = np.array([format_cell(name) for name in column.names], object)
        return lambda rows: texts[column.codes[rows]].tolist()
    if isinstance(column, TimestampColumn):
        return lambda rows: _format_timestamps(_slice_integers(column, rows), format_cell)
    if isinstance(column, ThousandthsColumn):
        return lambda rows: _format_numbers(_slice_integers(column, rows), _format_thousandths)
    if isinstance(column, np.ndarray) and column.dtype.kind in "iufb":
        return lambda rows: _format_numbers(column[rows], format_cell)
    return lambda rows: list(map(format_cell, column[rows]))


def infer_parquet_type(column: OutputColumn) -> str:
    """Returns the name of the DuckDB type in which to write `column`."""
    if isinstance(column, DictionaryText):
        return "VARCHAR"
    if isinstance(column, _IntegerColumn):
        return "TIMESTAMPTZ" if isinstance(column, TimestampColumn) else "DECIMAL(18, 3)"
    if isinstance(column, np.ndarray) and column.dtype != object:
        value_types = {column.dtype.type}
    else:
        value_types = set(map(type, column)) - {type(None)}
    for parquet_type, python_types in _PARQUET_TYPES.items():
        if value_types and all(issubclass(value_type, python_types) for value_type in value_types):
            return parquet_type
    return "VARCHAR"


def _slice_integers(column: _IntegerColumn, rows: slice) -> Int64Array:
    return np.asarray(column.values[rows], np.int64)


def _format_numbers(numbers: NDArray[Any], format_number: CellFormatter) -> list[str]:
    distinct_numbers, codes = np.unique(numbers, return_inverse=True)
    distinct_texts = np.array([format_number(number) for number in distinct_numbers], object)
    texts: list[str] = distinct_texts[codes].tolist()
    return texts


def _format_thousandths(thousandths: int) -> str:
    sign = "-" if thousandths < 0 else ""
    integer_part, fraction = divmod(abs(int(thousandths)), SCALE)
    return f"{sign}{integer_part}.{fraction:03}".rstrip("0").rstrip(".")


def _format_timestamps(times_ms: Int64Array, format_cell: CellFormatter) -> list[str]:
    """The vectorized form of `formatting.format_timestamp`."""
    quote = format_cell("")[:1]  # JSON quotes text; CSV does not
    null_text = format_cell(None)
    texts = np.datetime_as_string(times_ms.astype("datetime64[ms]")).tolist()
    return [
        null_text if is_undated else f"{quote}{text.removesuffix('.000')}Z{quote}"
        for text, is_undated in zip(texts, (times_ms == UNDATED).tolist(), strict=True)
    ]
