"""Detecting the layout of delimited text: its delimiter, its header and its first data row."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

from streamer.errors import BadInput
from streamer.files.formats.comments import find_commented_header, has_comment_marker, is_comment
from streamer.files.formats.text_rows import TextRow, split_rows
from streamer.files.staging import MAX_LINE_BYTES, StagedFile
from streamer.validation.column_mapping import MAX_COLUMNS, TableSchema, format_columns_option

DELIMITERS = ("::", "\t", ";", "|", ",", " ")
HEAD_LINE_COUNT = 200
MAX_TITLE_ROWS = 30
NETFLIX_ITEM_LINE = re.compile(r"([0-9]+):\s*")
_NUMBER_OR_DATE = re.compile(r"[+-]?[0-9][0-9.,:/TZ +-]*")
_ID_COLUMN_NAME = re.compile(r"[A-Za-z_ ]+([_ ](id|Id|ID)|[a-z]I[dD])")
_MATRIX_MARKET_BANNER = re.compile(r"%%MatrixMarket matrix coordinate \w+ general\s*")


class Layout(NamedTuple):
    """The structure of a delimited file."""

    delimiter: str
    column_names: list[str] | None  # None without a header
    column_count: int
    skip_lines: int  # the lines above the first data row
    title_line_count: int = 0  # those of them that are neither empty nor the header
    is_netflix: bool = False  # the Netflix Prize format, where a line "7:" sets the item


_NETFLIX_LAYOUT = Layout(
    delimiter=",",
    column_names=["item", "user", "rating", "date"],
    column_count=4,
    skip_lines=0,
    is_netflix=True,
)


class _Score(NamedTuple):
    """The evidence for a delimiter, most significant first. The greatest score is selected."""

    has_matching_header: bool
    is_regular_with_common_delimiter: bool
    is_regular: bool  # at least half of the rows have the same number of cells
    known_name_count: int
    usable_column_count: int
    is_not_pipe: bool  # `|` also occurs inside ids and lists of categories
    negated_first_cell_length: int  # prefers the delimiter that occurs first in a row


class _Candidate(NamedTuple):
    score: _Score
    layout: Layout


class _HeaderMatch(NamedTuple):
    row_index: int
    known_name_count: int


def detect_layout(file: StagedFile, schema: TableSchema, overrides: Mapping[str, str]) -> Layout:
    """Infers a file's layout from its first lines.

    Args:
        file: A text file.
        schema: The roles whose aliases identify a header.
        overrides: The `columns` option, which may name columns or disable quoting.

    Returns:
        The layout of the delimiter with the greatest score.

    Raises:
        BadInput: No delimiter yields a non-empty cell.
    """
    head = _read_head(file)
    first_line = next((line for line in head if line.strip()), None)
    if first_line is None:
        raise BadInput("the input is empty")
    if "rating" in schema.roles and NETFLIX_ITEM_LINE.fullmatch(first_line):
        return _NETFLIX_LAYOUT
    if first_line.startswith("%%MatrixMarket"):
        return _detect_matrix_market_layout(first_line, head)

    quoting = overrides.get("quotes") != "none"
    candidates = []
    for delimiter in DELIMITERS:
        if delimiter == "," or any(delimiter in line for line in head):
            all_rows = split_rows(head, delimiter, quoting=quoting)
            rows = [row for row in all_rows if row.nonempty_cells]
            if rows:
                candidates.append(_evaluate_with_comments(delimiter, rows, schema, overrides))
    if not candidates:
        message = "the input has only empty cells or unbalanced quotes"
        if schema.accepts_overrides:
            message += f". If quotes are text, pass {format_columns_option('quotes=none')}."
        raise BadInput(message)
    layout = max(candidates, key=lambda candidate: candidate.score).layout

    # A line with an unbalanced quote is a bad row, not a title to skip.
    for row in split_rows(head[: layout.skip_lines], layout.delimiter, quoting=quoting):
        if row.cells is None and layout.column_names is None and not is_comment(row.text):
            return layout._replace(skip_lines=row.line_number - 1)
    return layout


def _detect_matrix_market_layout(banner: str, head: Sequence[str]) -> Layout:
    """The first line after the comments holds the matrix's dimensions, and is not a row."""
    content_indexes = [i for i, line in enumerate(head) if line.strip() and line[0] != "%"]
    if not content_indexes or not _MATRIX_MARKET_BANNER.fullmatch(banner):
        raise BadInput(
            "a Matrix Market file must hold a general matrix in coordinate format. "
            "Convert it to one rating per row."
        )
    return Layout(
        delimiter=" ",
        column_names=None,
        column_count=2 if "pattern" in banner else 3,
        skip_lines=content_indexes[0] + 1,
    )


def _read_head(file: StagedFile) -> list[str]:
    head = []
    total_length = 0
    for line in file.iter_lines():
        head.append(line)
        total_length += len(line)
        if (len(head) >= HEAD_LINE_COUNT and line.strip()) or total_length > MAX_LINE_BYTES:
            break
    return head


def _evaluate_with_comments(
    delimiter: str, rows: Sequence[TextRow], schema: TableSchema, overrides: Mapping[str, str]
) -> _Candidate:
    """Like `_evaluate_delimiter`, for rows that may include comments or a commented header."""
    unmarked_rows = [row for row in rows if not has_comment_marker(row.text)]
    if not unmarked_rows:
        return _evaluate_delimiter(delimiter, rows, schema, overrides)
    column_count = _get_modal_cell_count(unmarked_rows)

    def is_comment_row(row: TextRow) -> bool:
        if row.cell_count != column_count:
            return has_comment_marker(row.text)
        # `# 1,5,4` may be a row, which the reader rejects unless ids are literal.
        may_be_row = column_count > 1 and delimiter != " "
        return is_comment(row.text) and not (
            may_be_row and ("ids" in overrides or _has_number(row))
        )

    comments = [row.text for row in takewhile(is_comment_row, rows)]
    data_rows = [row for row in rows if not is_comment_row(row)]
    score, layout = _evaluate_delimiter(delimiter, data_rows, schema, overrides)
    title_line_count = layout.title_line_count + len(comments)
    names = layout.column_names
    if names is None:
        names = find_commented_header(comments, delimiter, layout.column_count, schema, overrides)
        if names is not None:
            title_line_count -= 1
    return _Candidate(score, layout._replace(column_names=names, title_line_count=title_line_count))


def _evaluate_delimiter(
    delimiter: str, rows: Sequence[TextRow], schema: TableSchema, overrides: Mapping[str, str]
) -> _Candidate:
    """Returns the score and the layout of `delimiter`, given the non-empty rows that it yields."""
    default_column_count = len(schema.default_order)
    is_id_list = default_column_count == 1
    header = _find_known_header(rows, schema, overrides)
    has_known_header = header.known_name_count >= len(schema.required_roles)
    if has_known_header:
        title_row_count = header.row_index
    else:
        title_row_count = 0 if is_id_list else _count_title_rows(rows)
    rows = rows[title_row_count:]
    first_row = rows[0]

    column_count = _get_modal_cell_count(rows)
    regular_rows = [row.cells for row in rows if row.cells and len(row.cells) == column_count]
    is_regular = len(regular_rows) * 2 >= len(rows) and (column_count > 1 or is_id_list)
    is_common_delimiter = delimiter in ",\t" if is_id_list else delimiter != " "
    has_regular_header = has_known_header and first_row.cell_count == column_count
    score = _Score(
        has_matching_header=has_regular_header and is_regular,
        is_regular_with_common_delimiter=is_regular and is_common_delimiter,
        is_regular=is_regular,
        known_name_count=header.known_name_count,
        usable_column_count=min(column_count, default_column_count),
        is_not_pipe=delimiter != "|",
        negated_first_cell_length=-len(regular_rows[-1][0]),
    )

    if has_known_header or (not is_id_list and _is_likely_header(rows, header.known_name_count)):
        column_names = [cell.strip() for cell in first_row.cells or ()]
        column_count = len(column_names)
        line_breaks = re.findall(r"\r\n?|\n", first_row.text.rstrip("\r\n"))
        skip_lines = first_row.line_number + len(line_breaks)
    else:
        column_names = None
        skip_lines = first_row.line_number - 1
        while column_count > default_column_count and _is_blank(regular_rows, column_count - 1):
            column_count -= 1
    layout = Layout(
        delimiter=delimiter,
        column_names=column_names,
        column_count=column_count,
        skip_lines=skip_lines,
        title_line_count=title_row_count,
    )
    return _Candidate(score, layout)


def _find_known_header(
    rows: Sequence[TextRow], schema: TableSchema, overrides: Mapping[str, str]
) -> _HeaderMatch:
    """Returns the row above the data that has the most known column names."""
    best_match = _HeaderMatch(row_index=0, known_name_count=0)
    column_count = _get_modal_cell_count(rows)
    for index, row in enumerate(rows[:MAX_TITLE_ROWS]):
        cells = row.nonempty_cells
        name_count = sum(schema.is_known_name(cell, overrides) for cell in cells[: MAX_COLUMNS + 1])
        # A single known name may be an id or a title, so it counts only in a header's position.
        is_leading_header = index == 0 and (not _has_number(row) or _has_matrix_header(rows))
        if name_count > best_match.known_name_count and (
            name_count > 1 or is_leading_header or _is_list_header(rows, index)
        ):
            best_match = _HeaderMatch(row_index=index, known_name_count=name_count)
        if len(cells) >= column_count and _has_number(row):
            break  # the first data row
    return best_match


def _is_list_header(rows: Sequence[TextRow], index: int) -> bool:
    """Whether row `index` is one cell below Excel's `sep=` line, or a title and an empty line."""
    if index == 0 or len(rows[index].nonempty_cells) != 1:
        return False
    previous_row = rows[index - 1]
    follows_empty_line = rows[index].line_number > previous_row.line_number + 1
    has_title = " " in rows[0].text.strip() and follows_empty_line
    return has_title or previous_row.text.startswith("sep=")


def _count_title_rows(rows: Sequence[TextRow]) -> int:
    """Counts the leading rows that consist of one non-numeric cell."""
    for index, row in enumerate(rows[:MAX_TITLE_ROWS]):
        if len(row.nonempty_cells) > 1 or _has_number(row):
            return index
    return 0


def _is_likely_header(rows: Sequence[TextRow], known_name_count: int) -> bool:
    """Whether the first row is non-numeric, and has a column name or is followed by numbers."""
    if _has_number(rows[0]):
        return known_name_count > 0 and _has_matrix_header(rows)
    if _ID_COLUMN_NAME.fullmatch(rows[0].nonempty_cells[0]):
        return True
    # In a table of id pairs, either id may be a word.
    quantifier = any if len(rows[0].nonempty_cells) > 2 else all
    is_numeric = [
        quantifier(map(_NUMBER_OR_DATE.fullmatch, row.nonempty_cells)) for row in rows[1:6]
    ]
    return known_name_count > 0 or (bool(is_numeric) and all(is_numeric))


def _has_matrix_header(rows: Sequence[TextRow]) -> bool:
    """Whether the first row is like `user,101,102`: a label that is not repeated, then ids."""
    label, *item_ids = rows[0].nonempty_cells
    if _NUMBER_OR_DATE.fullmatch(label) or any(row.nonempty_cells[0] == label for row in rows[1:]):
        return False
    return len(item_ids) > 1 and all(map(_NUMBER_OR_DATE.fullmatch, item_ids))


def _has_number(row: TextRow) -> bool:
    return any(map(_NUMBER_OR_DATE.fullmatch, row.nonempty_cells))


def _is_blank(rows: Sequence[Sequence[str]], column_index: int) -> bool:
    return not any(cells[column_index].strip() for cells in rows)


def _get_modal_cell_count(rows: Sequence[TextRow]) -> int:
    frequencies = Counter(row.cell_count for row in rows)
    return max(frequencies, key=frequencies.__getitem__, default=0)
