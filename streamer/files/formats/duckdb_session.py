"""DuckDB connections, and the queries that return dictionary-encoded columns.

No other module imports DuckDB.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from sharding.domain.cpu_count import get_cpu_count
from streamer.files.formats.base import DictionaryColumn

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

DuckDbConnection: TypeAlias = "DuckDBPyConnection"

# Converts the two most common time formats to a Unix time, and any other to 0. A number of 9 or
# more digits cannot be a date such as 20010131. From 1980 on, a time in milliseconds is large
# enough for its unit to be detected.
_UNIX_TIME_SQL = r"""CASE
    WHEN number >= 100000000 AND (NOT contains({0}, '.') OR suffix({0}, '.0')) THEN number
    WHEN regexp_full_match({0},
        '(19[89]|20\d)\d-\d\d-\d\d([T ]([01]\d|2[0-3]):\d\d:\d\d(\.\d{{1,6}})?(Z|\+00(:00)?)?)?')
        THEN epoch_us(try_cast({0} AS TIMESTAMP)) // 1000
    ELSE 0 END"""
# For each role, passes a DOUBLE through, or fails if the value's original text could matter.
_CHECKED_NUMBER_SQL = {
    "rating": "CASE WHEN isfinite({0}) THEN {0} ELSE error('not a plain number') END",
    "time": "CASE WHEN {0} BETWEEN 1e8 AND 9e15 AND {0} = floor({0}) THEN {0}::BIGINT "
    "ELSE error('not a plain number') END",
}


class DuckDbError(Exception):
    """DuckDB could not read or write a file."""


@contextmanager
def connect_duckdb(temporary_directory: Path) -> Iterator[DuckDbConnection]:
    """Opens an in-memory database that loads no extensions.

    Args:
        temporary_directory: Where DuckDB spills data that exceeds its memory limit.

    Yields:
        The connection, which is closed on exit.

    Raises:
        DuckDbError: A query in the block failed. The message is the first line of DuckDB's.
    """
    # Imported here for start-up time.
    import duckdb

    config: dict[str, Any] = {
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "python_enable_replacements": False,
        "temp_directory": str(temporary_directory / "spill"),
        "threads": get_cpu_count(),  # DuckDB's own count ignores affinity
    }
    with duckdb.connect(config=config) as connection:
        connection.execute("SET enable_progress_bar = false")
        try:
            yield connection
        except duckdb.Error as error:
            raise DuckDbError(str(error).partition("\n")[0]) from None


def query_columns(
    connection: DuckDbConnection,
    expressions: Mapping[str, str],
    source: str,
    parameters: list[Any],
    numeric_roles: Collection[str] = (),
) -> dict[str, DictionaryColumn]:
    """Evaluates SQL expressions over a source. No SQL text may come from a user.

    Args:
        connection: A new connection, in which this function creates tables.
        expressions: The expression of each role, of type VARCHAR unless the role is numeric.
        source: The body of the FROM clause.
        parameters: The values of the placeholders in `source`.
        numeric_roles: The roles, of "rating" and "time", whose expression is a DOUBLE. This is
            much faster, but the query fails at a cell whose original text could matter.

    Returns:
        The column of each role, in source order.
    """
    text_sql = {role: sql for role, sql in expressions.items() if role not in numeric_roles}
    number_sql = {
        role: _CHECKED_NUMBER_SQL[role].format(expressions[role]) for role in numeric_roles
    }
    if time_sql := text_sql.get("time"):
        # A failing cast is slow, so it is not attempted on dates.
        cast = f"CASE WHEN NOT contains({time_sql}, '-') THEN try_cast({time_sql} AS BIGINT) END"
        source = f"(SELECT *, {cast} AS number FROM {source})"
        source = f"(SELECT *, coalesce({_UNIX_TIME_SQL.format(time_sql)}, 0) AS unix FROM {source})"
        number_sql["time"] = "unix"
        text_sql["time"] = f"CASE WHEN unix = 0 THEN {time_sql} END"

    select_list = [f"{sql} AS {role}_text" for role, sql in text_sql.items()]
    select_list += [f"{sql} AS {role}_number" for role, sql in number_sql.items()]
    query = f"CREATE TABLE cells AS SELECT {', '.join(select_list)} FROM {source}"
    connection.execute(query, parameters)
    [(row_count,)] = connection.execute("SELECT count(*) FROM cells").fetchall()

    null_column = DictionaryColumn([None], np.broadcast_to(np.int32(0), row_count))
    columns = dict.fromkeys(expressions, null_column)
    for role in text_sql:
        columns[role] = _encode_column(connection, f"{role}_text", row_count)
    for role in number_sql:
        numbers = _fetch_array(connection, f"SELECT {role}_number FROM cells")
        columns[role] = columns[role]._replace(numbers=numbers)
    return columns


def _encode_column(connection: DuckDbConnection, column: str, row_count: int) -> DictionaryColumn:
    """Encodes by a join, which takes half the time of a cast to ENUM but may reorder rows."""
    connection.execute(
        "CREATE OR REPLACE TABLE dictionary AS SELECT text, (row_number() OVER (ORDER BY text) - 1)"
        f"::INTEGER AS code FROM (SELECT DISTINCT {column} AS text FROM cells "
        f"WHERE {column} IS NOT NULL)"
    )
    dictionary = connection.sql("SELECT text FROM dictionary ORDER BY code")
    values = [text for (text,) in dictionary.fetchall()]
    # The row and its code are packed into one integer, since one column is fetched faster than two.
    packed = _fetch_array(
        connection, f"SELECT cells.rowid << 32 | code FROM cells JOIN dictionary ON {column} = text"
    )
    null_code = len(values)
    codes = np.full(row_count, null_code, np.int32)
    joined_codes = packed.astype(np.int32)
    joined_rows = np.right_shift(packed, 32, out=packed)
    codes[joined_rows] = joined_codes
    if len(joined_rows) < row_count:
        values.append(None)
    return DictionaryColumn(values, codes)


def _fetch_array(connection: DuckDbConnection, query: str) -> NDArray[Any]:
    (column,) = connection.sql(query).fetchnumpy().values()
    return np.asarray(column)
