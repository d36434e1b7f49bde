"""Reading neighbour lists that a user supplies."""

from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from sharding.domain.arrays import Float64Array, Int32Array
from streamer.files.formats.base import deduplicate_ids
from streamer.files.readers.sources import open_table
from streamer.files.readers.table_reader import TableReader
from streamer.formatting import format_value
from streamer.validation.column_mapping import TableSchema
from streamer.validation.columns import Column, RowErrors

NEIGHBOURS_SCHEMA = TableSchema(
    required_roles=("user", "neighbour"),
    optional_roles=("rank", "similarity", "coefficient"),
    default_order=("user", "neighbour"),
    accepts_overrides=False,
)


class NeighbourTable(NamedTuple):
    """Rows grouped by user, nearest first. Both id columns are codes into `users`."""

    users: list[str]
    user: Int32Array
    neighbour: Int32Array
    similarity: Float64Array | None  # NaN for an empty cell
    coefficient: Int32Array | None


def read_neighbours(source: Any, *, encoding: str | None = None) -> NeighbourTable:
    """Reads a table of users and their neighbours.

    Args:
        source: A path, "-", a data frame, a dict of columns or a list of records.
        encoding: The encoding of a text file, or None to detect it.

    Returns:
        Each user's rows in order of rank, or in source order without a rank column.
        `similarity` and `coefficient` are None if the source lacks that column.

    Raises:
        BadInput: The source is unreadable or has a bad row, a duplicate pair, or a user who is
            their own neighbour.
    """
    with open_table(source, NEIGHBOURS_SCHEMA, overrides={}, encoding=encoding) as reader:
        users = reader.parse_ids("user")
        neighbours = reader.parse_ids("neighbour")
        ranks = _parse_optional_column(reader, "rank")
        similarities = _parse_optional_column(reader, "similarity")
        coefficients = _parse_optional_column(reader, "coefficient")
        reader.report_bad_rows()
        rows = np.flatnonzero(reader.get_valid_mask()).astype(np.int32)  # not blank or a header

        codes = np.concatenate([users.codes[rows], neighbours.codes[rows] + len(users.ids)])
        user_ids, codes = deduplicate_ids(users.ids + neighbours.ids, codes, drop_unused=True)
        user_codes = codes[: len(rows)]
        neighbour_codes = codes[len(rows) :]
        for index, reason in _find_invalid_pairs(user_ids, user_codes, neighbour_codes).items():
            reader.row_errors[int(rows[index])] = reason
        reader.report_bad_rows()

    sort_keys = user_codes.astype(np.int64) << 32
    if ranks is not None:
        sort_keys += ranks[rows].astype(np.int64)
    order = np.argsort(sort_keys, kind="stable")
    return NeighbourTable(
        users=user_ids,
        user=user_codes[order],
        neighbour=neighbour_codes[order],
        similarity=None if similarities is None else similarities[rows[order]],
        coefficient=None if coefficients is None else coefficients[rows[order]].astype(np.int32),
    )


def _find_invalid_pairs(
    user_ids: list[str], user_codes: Int32Array, neighbour_codes: Int32Array
) -> RowErrors:
    """Returns the errors of the first self-reference and the first duplicate pair, by index."""
    errors: RowErrors = {}
    self_references = np.flatnonzero(user_codes == neighbour_codes)
    if len(self_references):
        index = int(self_references[0])
        errors[index] = f"{format_value(user_ids[user_codes[index]])} is their own neighbour"
    pairs = user_codes.astype(np.int64) << 32 | neighbour_codes
    if not np.diff(np.sort(pairs)).all():
        order = np.argsort(pairs, kind="stable")
        is_duplicate = np.diff(pairs[order]) == 0
        index = int(order[1:][is_duplicate].min())
        user = format_value(user_ids[user_codes[index]])
        neighbour = format_value(user_ids[neighbour_codes[index]])
        errors[index] = f"{user} has the neighbour {neighbour} twice"
    return errors


def _parse_optional_column(reader: TableReader, role: str) -> Float64Array | None:
    if role not in reader.columns:
        return None
    return reader.parse_numbers(role, partial(_parse_numbers, role))


def _parse_numbers(role: str, values: Column, errors: RowErrors) -> Float64Array:
    numbers = np.full(len(values), np.inf)  # infinity marks an unparsable value
    for index, value in enumerate(values):
        with suppress(TypeError, ValueError, OverflowError):
            numbers[index] = np.nan if value is None else float(value)
    if role == "similarity":
        is_valid = ~np.isinf(numbers)
        expected = "a number"
    else:
        minimum = 0 if role == "rank" else 1
        is_valid = (numbers >= minimum) & (numbers < 2**31) & (numbers == np.floor(numbers))
        expected = f"an integer of at least {minimum}"
    for index in np.flatnonzero(~is_valid).tolist():
        actual = "an empty cell" if values[index] is None else format_value(values[index])
        errors[index] = f"{role} must be {expected}, got {actual}"
    return numbers
