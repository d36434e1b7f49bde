"""Reading lists of ids, and baskets."""

from collections.abc import Sequence
from typing import Any

from streamer.errors import BadInput
from streamer.files.csv_escape import unescape_cell
from streamer.files.formats.text_rows import UNBALANCED_QUOTES_REASON, split_rows
from streamer.files.readers.sources import open_table
from streamer.files.staging import StagedFile, stage_input
from streamer.types import FilePath
from streamer.validation.column_mapping import TableSchema
from streamer.validation.columns import InvalidRowError, parse_ids

_BASKET_DELIMITERS = (",", ";", "\t")  # in order of precedence


def read_id_rows(
    source: Any, roles: Sequence[str], *, encoding: str | None = None
) -> list[tuple[str, ...]]:
    """Reads a table of ids, with or without a header.

    Args:
        source: A path, "-", a data frame, a dict of columns or a list of records.
        roles: The columns to read, such as ("user", "item"). Other columns are ignored.
        encoding: The encoding of a text file, or None to detect it.

    Returns:
        For each row, its ids in the order of `roles`.

    Raises:
        BadInput: The source is unreadable, lacks a column or has a bad row.
    """
    schema = TableSchema(
        required_roles=tuple(roles),
        optional_roles=(),
        default_order=tuple(roles),
        accepts_id_column=len(roles) == 1,
        ignores_extra_columns=True,
        accepts_overrides=False,
    )
    with open_table(source, schema, overrides={}, encoding=encoding) as reader:
        columns = [reader.parse_ids(role) for role in roles]
        reader.report_bad_rows()
    is_valid = reader.get_valid_mask()
    id_lists = ([ids[code] for code in codes[is_valid].tolist()] for ids, codes in columns)
    return list(zip(*id_lists, strict=True))


def read_baskets(source: FilePath, *, encoding: str | None = None) -> list[list[str]]:
    """Reads a text file with one basket per line.

    Args:
        source: A path or "-". The delimiter is the first of comma, semicolon and tab that occurs
            in the file, or else a space.
        encoding: The file's encoding, or None to detect it.

    Returns:
        The item ids of each non-empty line.

    Raises:
        BadInput: The file is unreadable or not text, or has an invalid id or unbalanced quotes.
    """
    with stage_input(source, encoding) as file:
        if file.format != "text":
            raise BadInput(f"baskets must be plain text, one basket per line, got {file.format}")
        baskets = []
        for row in split_rows(file.iter_lines(), _detect_basket_delimiter(file)):
            if row.cells is None:
                raise BadInput(f"line {row.line_number}: {UNBALANCED_QUOTES_REASON}")
            try:
                if basket := parse_ids(list(map(unescape_cell, row.nonempty_cells)), "item"):
                    baskets.append(basket)
            except InvalidRowError as error:
                raise BadInput(f"line {row.line_number}: {error.reason}") from None
    return baskets


def _detect_basket_delimiter(file: StagedFile) -> str:
    used_delimiters = {
        delimiter
        for line in file.iter_lines()
        for delimiter in _BASKET_DELIMITERS
        if delimiter in line
    }
    return min(used_delimiters, key=_BASKET_DELIMITERS.index, default=" ")
