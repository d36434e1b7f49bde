"""The text formats of Apache Mahout's RecommenderJob and ItemSimilarityJob."""

import re
from collections.abc import Iterator
from itertools import islice, pairwise

import numpy as np

from sharding.kernels import sparse
from streamer.errors import BadInput
from streamer.files.writers.table_writer import Destination, write_text
from streamer.formatting import format_value
from streamer.operations.export_lists import RankedLists

LINES_PER_BLOCK = 4096
_CANONICAL_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")


def write_mahout_format(lists: RankedLists, output: Destination) -> None:
    """Write users' lists as `user<TAB>[item:score,...]`, or item pairs as `a<TAB>b<TAB>score`.

    Args:
        lists: The lists to write. Empty ones are omitted.
        output: A path, a stream, or None for standard output.

    Raises:
        BadInput: An id is not a 64-bit integer. Nothing was written.
        StreamerError: The output cannot be written.
    """
    _validate_ids(lists)
    lines = _format_item_pairs(lists) if lists.is_item_similarity else _format_user_lists(lists)
    write_text(_join_lines(lines), output)


def _validate_ids(lists: RankedLists) -> None:
    non_empty_rows = np.flatnonzero(np.diff(lists.rows.starts)).tolist()
    owner_ids = [lists.owner_ids[row] for row in non_empty_rows]
    item_ids = [lists.item_ids[code] for code in np.unique(lists.rows.columns).tolist()]
    for identifier in owner_ids + item_ids:
        if not _CANONICAL_INTEGER.fullmatch(identifier) or abs(int(identifier)) >= 2**63:
            raise BadInput(
                f"the id {format_value(identifier)} is not a 64-bit integer, as Mahout requires. "
                'Export without --mahout (format="mahout").'
            )


def _format_user_lists(lists: RankedLists) -> Iterator[str]:
    rows = lists.rows
    scores = rows.values.astype(np.float32)  # Mahout prints Java floats
    entries = [
        f"{lists.item_ids[item]}:{np.format_float_positional(score, trim='0')}"
        for item, score in zip(rows.columns.tolist(), scores, strict=True)
    ]
    for user, (start, stop) in zip(lists.owner_ids, pairwise(rows.starts.tolist()), strict=True):
        if stop > start:
            yield f"{user}\t[{','.join(entries[start:stop])}]\n"


def _format_item_pairs(lists: RankedLists) -> Iterator[str]:
    """Format each pair once, lower id first, if either item lists the other."""
    rows = lists.rows
    owner_ids = [int(lists.owner_ids[row]) for row in sparse.get_row_indexes(rows).tolist()]
    item_ids = [int(lists.item_ids[code]) for code in rows.columns.tolist()]
    lower_ids, higher_ids = np.sort([owner_ids, item_ids], axis=0)
    order = np.lexsort([higher_ids, lower_ids])
    is_first_occurrence = np.ones(len(order), bool)
    is_first_occurrence[1:] = (np.diff(lower_ids[order]) != 0) | (np.diff(higher_ids[order]) != 0)
    order = order[is_first_occurrence]
    return map(
        "{}\t{}\t{}\n".format,
        lower_ids[order].tolist(),
        higher_ids[order].tolist(),
        rows.values[order].tolist(),
    )


def _join_lines(lines: Iterator[str]) -> Iterator[str]:
    """Join lines into blocks, because each write has a fixed cost."""
    while block := "".join(islice(lines, LINES_PER_BLOCK)):
        yield block
