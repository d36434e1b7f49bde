"""Finding header rows among the data, which result from concatenating files."""

from collections.abc import Mapping

import numpy as np

from streamer.files.formats.base import DictionaryColumn, Table
from streamer.validation.column_mapping import TableSchema, normalize_name

MAX_ALIAS_LENGTH = 30
_MAX_DECORATION_LENGTH = 3  # a byte-order mark and two quotes


def find_repeated_headers(
    table: Table,
    schema: TableSchema,
    column_indexes: Mapping[str, int],
    columns: Mapping[str, DictionaryColumn],
) -> dict[int, bool]:
    """Finds the rows that hold column names instead of data.

    Args:
        table: The source, for its header.
        schema: The roles whose aliases also count as column names.
        column_indexes: The column index of each role.
        columns: The values of each role.

    Returns:
        For the index of each such row, whether its columns are in the table's order.
    """
    if table.column_names is None and len(column_indexes) == 1:
        return {}
    header = table.column_names or ()
    normalized_names = {normalize_name(name) for name in header if not name.isdigit()} - {""}
    max_length = max([MAX_ALIAS_LENGTH, *(len(name) + _MAX_DECORATION_LENGTH for name in header)])

    def is_column_name(value: str) -> bool:
        # Later tiers have words such as "reader" and "book", which may be ids.
        is_alias = any(schema.get_alias_tier(role, value) in (0, 1) for role in schema.roles)
        return is_alias or normalize_name(value) in normalized_names

    def matches_role(role: str, value: str) -> bool:
        name = header[column_indexes[role]] if header else role
        return normalize_name(value) == normalize_name(name) or schema.is_alias(role, value)

    # For speed, candidate rows come from the required column with the fewest distinct values.
    required_columns = [columns[role] for role in schema.required_roles]
    smallest_column = min(required_columns, key=lambda column: len(column.values))
    if isinstance(smallest_column.values, np.ndarray):
        return {}
    candidate_codes = [
        code
        for code, value in enumerate(smallest_column.values)
        if isinstance(value, str)
        if value in header or (len(value) <= max_length and not value[-1:].isdigit())
        if normalize_name(value) in normalized_names or schema.is_known_name(value, {})
    ]
    if not candidate_codes:
        return {}

    identifying_roles = schema.required_roles if len(schema.required_roles) > 1 else column_indexes
    has_same_order = {}
    for row in np.flatnonzero(np.isin(smallest_column.codes, candidate_codes)).tolist():
        values = {role: columns[role].get_value(row) for role in column_indexes}
        is_text = all(map(_has_letter, values.values()))
        if is_text and all(is_column_name(values[role]) for role in identifying_roles):
            has_same_order[row] = all(matches_role(role, value) for role, value in values.items())
    return has_same_order


def _has_letter(value: object) -> bool:
    return isinstance(value, str) and any(map(str.isalpha, value))
