"""In-memory tables: pandas, Polars and Arrow tables, and dicts of columns."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from streamer.errors import BadInput
from streamer.files.formats.base import SAMPLE_SIZE, DictionaryColumn, DictionaryEncoder, Table
from streamer.validation.columns import Column, has_only_types


class DataFrameTable(Table):
    """An in-memory table, recognized by its attributes so that no library is imported.

    Args:
        source: A pandas, Polars or Arrow table, or a mapping from names to columns. A named
            pandas index counts as columns.

    Raises:
        BadInput: `source` has another type.
    """

    def __init__(self, source: Any) -> None:
        if isinstance(source, Mapping):
            labels = list(source)
            self._get_column = list(source.values()).__getitem__
        elif hasattr(source, "column_names"):  # Arrow
            labels = source.column_names
            self._get_column = source.column
        elif hasattr(source, "to_series"):  # Polars
            labels = source.columns
            self._get_column = source.to_series
        elif hasattr(source, "iloc") and hasattr(source, "columns"):  # pandas
            if any(name is not None and name not in source for name in source.index.names):
                source = source.reset_index(allow_duplicates=True)
            labels = source.columns.tolist()
            self._get_column = lambda index: source.iloc[:, index]
        else:
            raise BadInput(
                f"cannot read a {type(source).__name__}. Pass a path, a pandas, Polars or Arrow "
                "table, a dict of columns or a list of records."
            )
        self.column_count = len(labels)
        has_default_labels = labels == list(range(self.column_count))
        self.column_names = None if has_default_labels else list(map(str, labels))

    def read_unencoded_columns(self, column_indexes: Mapping[str, int]) -> dict[str, Column]:
        """Like `read_columns`, but returns lists or NumPy arrays without dictionary encoding."""
        columns = {
            role: _convert_column(self._get_column(index), role)
            for role, index in column_indexes.items()
        }
        if len(set(map(len, columns.values()))) > 1:
            lengths = ", ".join(f"{role} {len(column)}" for role, column in columns.items())
            raise BadInput(f"the columns differ in length: {lengths}")
        return columns

    def read_columns(self, column_indexes: Mapping[str, int]) -> dict[str, DictionaryColumn]:
        """Encodes the columns, with each library's null values as None."""
        columns = self.read_unencoded_columns(column_indexes)
        return {role: _encode_column(column) for role, column in columns.items()}

    def read_sample(self, indexes: Sequence[int]) -> dict[int, Sequence[Any]]:
        """Samples the columns. An unused dict entry may be no column; its sample is empty."""
        samples: dict[int, Sequence[Any]] = {}
        for index in indexes:
            samples[index] = []
            with suppress(TypeError, ValueError, LookupError):
                column = self._get_column(index)
                head = getattr(column, "iloc", column)[:SAMPLE_SIZE]
                samples[index] = list(_convert_column(head, role=""))
        return samples

    def read_distinct_values(self, indexes: Sequence[int]) -> dict[int, Sequence[Any]]:
        """Reads the columns separately, omitting an unused dict entry that is no column."""
        distinct_values = {}
        for index in indexes:
            with suppress(BadInput, TypeError, ValueError):
                distinct_values.update(super().read_distinct_values([index]))
        return distinct_values


def _convert_column(column: Any, role: str) -> Column:
    """Converts a library's column to a NumPy array if that is lossless, or else to a list."""
    if isinstance(column, list | tuple | range):
        return column
    if hasattr(column, "dt") and getattr(column.dtype, "tz", None):
        column = column.dt.tz_convert(None)  # otherwise pandas creates an object for each value
    array = np.asarray(column)
    if array.ndim != 1 and not hasattr(column, "to_list"):
        raise BadInput(f"the {role} column must be a list or a one-dimensional array")
    if array.dtype.kind in "iuM":
        return array
    if array.dtype.kind == "f" and array.ndim == 1 and not np.isnan(array).any():
        return array
    for method_name in ("to_pylist", "to_list"):  # NumPy converts integers with nulls to floats
        if hasattr(column, method_name) and array.dtype != np.float32:
            return list(getattr(column, method_name)())
    return array if array.dtype.kind == "f" else list(array.tolist())


def _encode_column(column: Column) -> DictionaryColumn:
    if not isinstance(column, np.ndarray) and column:
        first_type = type(column[0])
        if first_type in (int, float) and has_only_types(column, first_type):
            with suppress(OverflowError):
                column = np.array(column, first_type)
    if isinstance(column, np.ndarray):
        values, codes = np.unique(column, return_inverse=True)
        encoded = DictionaryColumn(values, codes.astype(np.int32))
        has_nulls = values.dtype.kind == "f" and np.isnan(values).any()
        if not has_nulls:
            return encoded
    else:
        encoded = DictionaryEncoder().extend(column).build_column()
    return encoded._replace(values=[None if _is_null(value) else value for value in encoded.values])


def _is_null(value: object) -> bool:
    if isinstance(value, float | np.floating | np.datetime64):
        return bool(value != value)  # NaN or NaT
    return type(value).__name__ in ("NAType", "NaTType")
