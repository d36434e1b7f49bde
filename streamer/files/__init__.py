"""Reading ratings, catalogues and id lists from files and data frames, and writing tables."""

from streamer.files.formats.base import BadRow
from streamer.files.readers.id_lists import read_baskets, read_id_rows
from streamer.files.readers.items import read_items
from streamer.files.readers.neighbours import NeighbourTable, read_neighbours
from streamer.files.readers.ratings import read_ratings
from streamer.files.readers.ratings_result import RatingsReadResult
from streamer.files.writers.cell_format import DictionaryText, ThousandthsColumn, TimestampColumn
from streamer.files.writers.table_writer import check_destination, write_table

__all__ = [
    "BadRow",
    "DictionaryText",
    "NeighbourTable",
    "RatingsReadResult",
    "ThousandthsColumn",
    "TimestampColumn",
    "check_destination",
    "read_baskets",
    "read_id_rows",
    "read_items",
    "read_neighbours",
    "read_ratings",
    "write_table",
]
