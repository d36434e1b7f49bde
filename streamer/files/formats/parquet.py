"""Parquet files, read by DuckDB."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from streamer.errors import BadInput
from streamer.files.formats.base import SAMPLE_SIZE, DictionaryColumn, Table
from streamer.files.formats.duckdb_session import (
    DuckDbConnection,
    DuckDbError,
    connect_duckdb,
    query_columns,
)
from streamer.files.staging import StagedFile

_READ_PARQUET = "read_parquet(?, hive_partitioning = false)"
_ROWS_PER_FETCH = 10_000
_FLOAT_TYPES = {"FLOAT": np.float32, "DOUBLE": float}


class ParquetTable(Table):
    """A Parquet file. The constructor and each method raise `BadInput` if it is corrupt."""

    def __init__(self, file: StagedFile) -> None:
        self._path = file.path
        with self._connect() as connection:
            query = f"DESCRIBE FROM {_READ_PARQUET}"
            descriptions = connection.execute(query, [str(self._path)]).fetchall()
        self.column_names = [name for name, *_ in descriptions]
        self.column_count = len(descriptions)
        self._sql_types = [sql_type for _, sql_type, *_ in descriptions]

    def read_columns(self, column_indexes: Mapping[str, int]) -> dict[str, DictionaryColumn]:
        """Reads the columns as text, except for floats and integer times."""
        aliases = ", ".join(f"c{index}" for index in range(self.column_count))
        expressions = {
            role: _build_text_cast(f"c{index}", self._sql_types[index])
            for role, index in column_indexes.items()
        }
        with self._connect() as connection:
            source = f"{_READ_PARQUET} AS file({aliases})"
            columns = query_columns(connection, expressions, source, [str(self._path)])
        return {
            role: _restore_type(columns[role], sql_type=self._sql_types[index], role=role)
            for role, index in column_indexes.items()
        }

    def read_sample(self, indexes: Sequence[int]) -> dict[int, Sequence[Any]]:
        """Samples the columns as text."""
        casts = (_build_text_cast(f"#{index + 1}", self._sql_types[index]) for index in indexes)
        query = f"SELECT {', '.join(casts)} FROM {_READ_PARQUET} LIMIT {SAMPLE_SIZE}"
        with self._connect() as connection:
            rows = connection.execute(query, [str(self._path)]).fetchall()
        return {index: [row[offset] for row in rows] for offset, index in enumerate(indexes)}

    def iter_rows(self) -> Iterator[dict[str, Any]]:
        """Converts each row through JSON, which preserves its structs and lists."""
        with self._connect() as connection:
            query = f"SELECT to_json(parquet_row)::VARCHAR FROM {_READ_PARQUET} AS parquet_row"
            connection.execute(query, [str(self._path)])
            while rows := connection.fetchmany(_ROWS_PER_FETCH):
                yield from (json.loads(text) for (text,) in rows)  # msgspec rejects NaN

    @contextmanager
    def _connect(self) -> Iterator[DuckDbConnection]:
        try:
            with connect_duckdb(self._path.parent) as connection:
                yield connection
        except DuckDbError:
            raise BadInput("the Parquet file is corrupt or truncated") from None


def _build_text_cast(column: str, sql_type: str) -> str:
    if sql_type == "TIMESTAMP WITH TIME ZONE":  # in UTC, regardless of the local time zone
        return f"make_timestamp(epoch_us({column}))::VARCHAR"
    if sql_type.endswith("]"):  # a list
        return f"to_json({column})::VARCHAR"
    return f"{column}::VARCHAR"


def _restore_type(column: DictionaryColumn, *, sql_type: str, role: str) -> DictionaryColumn:
    """Converts text back to numbers where validation depends on the type."""
    convert: Any = _FLOAT_TYPES.get(sql_type)
    if role == "time" and sql_type.endswith(("INT", "INTEGER")):
        convert = int
    if convert is None:
        return column
    values = [None if text in (None, "nan", "-nan") else convert(text) for text in column.values]
    return column._replace(values=values)
