"""Exact k-nearest-neighbour search over sparse rows, which may be users, items or texts."""

from sharding.kernels.sparse import Rows
from sharding.similarity.all_pairs import find_nearest_rows
from sharding.similarity.measures import MEASURES
from sharding.similarity.query_search import find_nearest_among

__all__ = ["MEASURES", "Rows", "find_nearest_among", "find_nearest_rows"]
