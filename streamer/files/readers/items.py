"""Reading catalogues: titles, categories and availability."""

import ast
import csv
import json
import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any
from uuid import UUID

import numpy as np

from sharding.domain.arrays import BoolArray
from sharding.domain.catalogue import Item
from streamer.errors import BadInput
from streamer.files.formats.base import DictionaryColumn, Table
from streamer.files.formats.json_records import MAX_NESTING_DEPTH
from streamer.files.readers.bad_rows import check_bad_rows_path, get_skip_hint
from streamer.files.readers.sources import open_table
from streamer.files.readers.table_reader import TableReader, describe_column
from streamer.files.staging import is_path
from streamer.formatting import format_count, format_value
from streamer.types import FilePath
from streamer.validation.column_mapping import (
    ITEM_DETAIL_ROLES,
    TableSchema,
    format_columns_option,
    is_attribute_name,
    parse_column_overrides,
    rename_columns_option,
)
from streamer.validation.records import MAX_ITEM_BYTES, parse_item

log = logging.getLogger("streamer")
CATALOGUE_SCHEMA = TableSchema(
    required_roles=("item",),
    optional_roles=(*ITEM_DETAIL_ROLES, "op"),
    default_order=("item", "title", "categories"),
    accepts_id_column=True,
    ignores_extra_columns=True,
)
# Each row of MovieLens 100K's u.item ends with a 0 or 1 for each of these genres.
_MOVIELENS_GENRE_TEXT = """unknown Action Adventure Animation Children's Comedy Crime Documentary
    Drama Fantasy Film-Noir Horror Musical Mystery Romance Sci-Fi Thriller War Western"""
_MOVIELENS_GENRES = _MOVIELENS_GENRE_TEXT.split()
_FIRST_GENRE_COLUMN = 5
_AVAILABILITY_VALUES = {
    **dict.fromkeys(("true", "t", "yes", "y", "1", "1.0", "in stock"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0", "0.0", "out of stock"), False),
}
_SQL_NULLS = ("\\N", "NULL")  # other null markers, such as "None" and "NA", may be real text
_AVAILABILITY_NAME = re.compile(r"avail|stock|active|enabled|discontinued|sold", re.IGNORECASE)
_MAX_LOGGED_COLUMNS = 20
# A quoted string, and any whitespace that alone separates it from the next one.
_STRING_LITERAL = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")(\s+(?=['"]))?""")
_UNQUOTED_ARRAY = re.compile(r"\[[^][{}\r\n]*\]|\{[^][{}\r\n]*\}")  # from Spark or PostgreSQL


def read_items(
    source: Any,
    *,
    columns: str | Mapping[str, str] | None = None,
    encoding: str | None = None,
    bad_rows: FilePath | None = None,
    columns_flag: str = "--columns",
) -> list[Item]:
    """Reads a catalogue.

    Args:
        source: A path, "-", a data frame, a dict of columns or a list of records.
        columns: Column overrides, such as "item=sku,title=2".
        encoding: The encoding of a text file, or None to detect it.
        bad_rows: A CSV file in which to save bad rows, which are then skipped.
        columns_flag: The flag that supplies `columns`, for use in messages.

    Returns:
        An item for each valid row. A field that is absent or empty is None.

    Raises:
        BadInput: The source is unreadable or ambiguous, or has a bad row and `bad_rows` is None.
        BadUsage: `columns` or `encoding` is invalid, or `bad_rows` is the source.
    """
    try:
        overrides = parse_column_overrides(columns)
        check_bad_rows_path(source, bad_rows)
        with open_table(source, CATALOGUE_SCHEMA, overrides, encoding) as reader:
            if _has_genre_flags(reader.table) and "categories" not in overrides:
                reader.columns["categories"] = _read_genre_flags(reader)
            items = parse_item_rows(reader, np.ones(reader.row_count, np.bool_))
            skipped_count = reader.report_bad_rows(bad_rows, hint=get_skip_hint(source))
    except BadInput as error:
        raise type(error)(rename_columns_option(str(error), columns_flag)) from None
    if is_path(source):
        _log_column_mapping(reader)
    _warn_of_ignored_columns(reader, overrides, columns_flag)
    if skipped_count:
        skipped_rows = format_count(skipped_count, "bad catalogue row")
        log.warning("Skipped %s, saved in %s", skipped_rows, bad_rows)
    return items


def parse_item_rows(reader: TableReader, row_mask: BoolArray) -> list[Item]:
    """Parses rows as catalogue items.

    Args:
        reader: The table. Invalid rows are added to its `row_errors`.
        row_mask: For each row, whether to parse it.

    Returns:
        An item for each valid row in `row_mask`.
    """
    item_ids, codes = reader.parse_ids("item", row_mask)
    items = []
    for row in np.flatnonzero(row_mask).tolist():
        try:
            op = reader.get_value("op", row)
            if op not in (None, "item"):
                raise BadInput(f"op must be 'item' in a catalogue, got {format_value(op)}")
            if row not in reader.row_errors:
                title = _parse_title(reader.get_value("title", row))
                categories = _parse_categories(reader.get_value("categories", row))
                available = _parse_availability(reader.get_value("available", row))
                items.append(parse_item(item_ids[codes[row]], title, categories, available))
        except BadInput as error:
            reader.row_errors.setdefault(row, str(error))
    return items


def _log_column_mapping(reader: TableReader) -> None:
    descriptions = [
        f"{role} from {describe_column(reader.table.column_names, index)}"
        for role, index in reader.column_indexes.items()
    ]
    log.info("catalogue: %s", ", ".join([*descriptions, *reader.table.notes]))


def _warn_of_ignored_columns(
    reader: TableReader, overrides: Mapping[str, str], columns_flag: str
) -> None:
    """Names the ignored columns that may hold a detail for which no column was found."""
    unused_names = [
        name
        for index, name in enumerate(reader.table.column_names or ())
        if index not in reader.column_indexes.values() and not is_attribute_name(name)
    ]
    missing_roles = [
        role for role in ITEM_DETAIL_ROLES if role not in reader.columns and role not in overrides
    ]
    if "available" in missing_roles and not any(map(_AVAILABILITY_NAME.search, unused_names)):
        missing_roles.remove("available")
    if unused_names and missing_roles:
        option = format_columns_option(",".join(f"{role}=NAME" for role in missing_roles))
        log.warning(
            "The catalogue has no column recognized as %s, and these are ignored: %s. "
            "To read one, pass %s.",
            " or ".join(missing_roles),
            ", ".join(map(format_value, unused_names[:_MAX_LOGGED_COLUMNS])),
            rename_columns_option(option, columns_flag),
        )


def _parse_title(value: object) -> str | None:
    if value is not None and not isinstance(value, str) and type(value) not in (int, float):
        raise BadInput(f"title must be text, got {format_value(value)}")
    return None if value is None or value in _SQL_NULLS else str(value)


def _parse_categories(value: Any) -> list[str] | None:
    if isinstance(value, str):
        value = _split_categories(value)
    return None if value is None else list(dict.fromkeys(_flatten_categories(value)))


def _split_categories(text: str) -> Any:
    if text in _SQL_NULLS:
        return None
    if text in ("{}", "(no genres listed)"):
        return ()
    separator = next((character for character in "|;" if character in text), ",")
    if text.startswith(("[", "{")) and len(text) < MAX_ITEM_BYTES:
        with suppress(ValueError, RecursionError):
            return json.loads(text)
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return ast.literal_eval(_insert_missing_commas(text))
        if _UNQUOTED_ARRAY.fullmatch(text):
            names = next(csv.reader([text[1:-1]], delimiter=separator, skipinitialspace=True), [])
            return [name.strip() for name in names if name.strip() not in ("", *_SQL_NULLS)]
    return [name.strip() for name in text.split(separator) if name.strip()]


def _insert_missing_commas(text: str) -> str:
    """NumPy prints an array as `['a' 'b']`, in which Python would concatenate the strings."""
    return _STRING_LITERAL.sub(lambda match: f"{match[1]}," if match[2] else match[1], text)


def _flatten_categories(value: Any, depth: int = 0) -> Iterator[str]:
    """Yields the names in nested lists, and that of an object such as {"id": 7, "name": "Pop"}."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping) and "name" in value:
        value = value["name"]
    if isinstance(value, list | tuple | set | frozenset) and depth < MAX_NESTING_DEPTH:
        elements = sorted(value, key=str) if isinstance(value, set | frozenset) else value
        for element in elements:
            yield from _flatten_categories(element, depth + 1)
    elif isinstance(value, str | UUID) or type(value) is int:
        yield str(value)
    elif value is not None:
        raise BadInput(f"a category must be text or a list of text, got {format_value(value)}")


def _parse_availability(value: object) -> bool | None:
    if value is None or str(value) in _SQL_NULLS:
        return None
    is_available = _AVAILABILITY_VALUES.get(str(value).lower())
    if is_available is None:
        raise BadInput(f"available must be true or false, got {format_value(value)}")
    return is_available


def _has_genre_flags(table: Table) -> bool:
    """Whether the table has the layout of MovieLens 100K's u.item."""
    return (
        table.column_names is None
        and table.delimiter == "|"
        and table.column_count == _FIRST_GENRE_COLUMN + len(_MOVIELENS_GENRES)
    )


def _read_genre_flags(reader: TableReader) -> DictionaryColumn:
    flag_indexes = range(_FIRST_GENRE_COLUMN, reader.table.column_count)
    flag_columns = reader.table.read_columns({f"flag{index}": index for index in flag_indexes})
    flags_by_genre = dict(zip(_MOVIELENS_GENRES, flag_columns.values(), strict=True))
    genre_lists = [
        [genre for genre, flags in flags_by_genre.items() if flags.get_value(row) == "1"]
        for row in range(reader.row_count)
    ]
    return DictionaryColumn(genre_lists, np.arange(reader.row_count, dtype=np.int32))
