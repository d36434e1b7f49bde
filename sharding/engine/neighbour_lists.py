"""The stored form of neighbour lists, and the rule for when a list is recomputed."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import pairwise

import msgspec
import numpy as np

from sharding.domain.arrays import Float64Array, Int32Array, NumericArray, StructuredArray
from sharding.domain.constants import BILLION
from sharding.domain.partitioning import get_id_sort_key
from sharding.domain.settings import get_coefficients
from sharding.kernels.history_codec import argsort_by_user
from sharding.kernels.id_table import IdVocabulary, decode_lines, encode_lines
from sharding.kernels.jit import kernel
from sharding.kernels.sparse import Rows

RENEWAL_RATING_COUNTS = (2, 5, 10, 20)  # reaching one of these triggers a neighbour search
NO_SIMILARITY = -(2**31)  # for a neighbours file without a similarity column
LIST_CHUNK_SIZE = 32_768  # lists per step of a bulk operation, to bound its temporary memory
_SIMILARITY_BYTES = 4


class NeighbourList(msgspec.Struct, array_like=True, gc=False):
    """One user's neighbours, nearest first. The field order is a stored format."""

    groups: str  # the `Settings.groups` that give each rank its coefficient
    # The user's number of ratings when the list was computed, or of events with `recent`.
    count_at_search: int
    ids: bytes = b""  # newline-terminated user ids
    similarities: bytes = b""  # billionths, as little-endian int32

    @property
    def size(self) -> int:
        """The number of neighbours."""
        return len(self.similarities) // _SIMILARITY_BYTES

    def get_pairs(self) -> list[tuple[str, int]]:
        """Return each neighbour's id and similarity in billionths, nearest first."""
        similarities = np.frombuffer(self.similarities, "<i4").tolist()
        return list(zip(decode_lines(self.ids), similarities, strict=True))

    def replace_pairs(self, pairs: Sequence[tuple[str, int]]) -> "NeighbourList":
        """Return a copy with the neighbours `pairs`, in the form that `get_pairs` returns."""
        return NeighbourList(
            groups=self.groups,
            count_at_search=self.count_at_search,
            ids=encode_lines([user_id for user_id, _ in pairs]),
            similarities=np.array([similarity for _, similarity in pairs], "<i4").tobytes(),
        )

    def remove_users(self, user_ids: set[str]) -> "NeighbourList":
        """Return a copy without `user_ids`. Later neighbours move up, and may change group."""
        pairs = self.get_pairs()
        return self.replace_pairs(
            [(user_id, similarity) for user_id, similarity in pairs if user_id not in user_ids]
        )

    def merge_lists(self, other_lists: Iterable["NeighbourList"]) -> "NeighbourList":
        """Merge the results of one search on several shards.

        Args:
            other_lists: Lists for the same user, computed with the same settings.

        Returns:
            The nearest neighbours of all the lists, as many as this list's `groups` hold, with
            ties in id order.
        """
        pairs = set(self.get_pairs())
        for other_list in other_lists:
            pairs.update(other_list.get_pairs())
        max_size = len(get_coefficients(self.groups))
        return self.replace_pairs(sorted(pairs, key=_get_rank_key)[:max_size])


EMPTY_NEIGHBOUR_LIST = NeighbourList(groups="1x1", count_at_search=0)
encode_neighbour_list = msgspec.msgpack.Encoder().encode
_decoder = msgspec.msgpack.Decoder(NeighbourList)


def decode_neighbour_list(data: bytes) -> NeighbourList:
    """Decode a stored list. b"", which a store returns for a missing list, gives an empty one."""
    return _decoder.decode(data) if data else EMPTY_NEIGHBOUR_LIST


def build_neighbour_lists(
    users: IdVocabulary,
    groups: str,
    counts_at_search: NumericArray,
    neighbours: Rows,
) -> list[NeighbourList]:
    """Convert the rows of a matrix to lists.

    Args:
        users: The vocabulary that `neighbours` refers to.
        groups: The `groups` of every list.
        counts_at_search: The `count_at_search` of each list.
        neighbours: A row for each list: user codes, nearest first, and similarities in billionths.
    """
    id_lines, line_offsets = users.get_lines(neighbours.columns)
    packed_similarities = neighbours.values.astype("<i4", copy=False).tobytes()
    id_ranges = pairwise(line_offsets.take(neighbours.starts).tolist())
    similarity_ranges = pairwise(neighbours.starts.tolist())
    return [
        NeighbourList(
            groups=groups,
            count_at_search=count_at_search,
            ids=id_lines[id_start:id_end],
            similarities=packed_similarities[_SIMILARITY_BYTES * start : _SIMILARITY_BYTES * end],
        )
        for count_at_search, (id_start, id_end), (start, end) in zip(
            counts_at_search.tolist(), id_ranges, similarity_ranges, strict=True
        )
    ]


def convert_to_billionths(similarities: Float64Array) -> Int32Array:
    """Return similarities in their stored unit. NaN becomes NO_SIMILARITY."""
    billionths: Float64Array = np.nan_to_num(np.rint(similarities * BILLION), nan=NO_SIMILARITY)
    return billionths.astype(np.int32)


def iter_fans_by_user(
    numbered_lists: Sequence[tuple[int, bytes]],
) -> Iterator[tuple[str, Int32Array]]:
    """Invert neighbour lists into a fan index.

    Args:
        numbered_lists: Pairs of a number that identifies a list's owner and the encoded list.

    Returns:
        Each user id that occurs in a list, with the numbers of the lists that contain it.
    """
    users = IdVocabulary()
    lists = [decode_neighbour_list(data) for _, data in numbered_lists]
    neighbours = users.intern_lines(b"".join([neighbour_list.ids for neighbour_list in lists]))
    list_numbers = np.array([number for number, _ in numbered_lists], "<i4")
    sizes = [neighbour_list.size for neighbour_list in lists]
    fans = np.repeat(list_numbers, sizes)[argsort_by_user(neighbours)]
    ends = np.cumsum(np.bincount(neighbours))
    return zip(users.ids, np.split(fans, ends), strict=False)  # the last split is empty


def concatenate_coefficients(lists: Sequence[NeighbourList]) -> Int32Array:
    """Return the coefficient of every neighbour in `lists`, concatenated in list order."""
    coefficients = [
        get_coefficient_array(neighbour_list.groups)[: neighbour_list.size]
        for neighbour_list in lists
    ]
    if len(coefficients) == 1:  # a single write
        return coefficients[0]
    return np.concatenate([np.empty(0, np.int32), *coefficients])


@kernel
def claim_due_users(records: StructuredArray, users: Int32Array) -> Int32Array:
    """Select the users who have reached a renewal threshold since their last neighbour search.

    Args:
        records: `rating_table.USER_STATE` by user code. A selected user's
            `count_at_search` is updated, so that a threshold triggers only one search.
        users: User codes, of shape (event count,). Duplicates are allowed.

    Returns:
        The distinct codes of the selected users.
    """
    due_users = np.empty(len(users), np.int32)
    due_count = 0
    for user in users:
        record = records[user]
        for threshold in RENEWAL_RATING_COUNTS:
            if record.count_at_search < threshold <= record.rating_count:
                record.count_at_search = record.rating_count
                due_users[due_count] = user
                due_count += 1
    return due_users[:due_count]


@kernel
def claim_changed_users(records: StructuredArray, users: Int32Array) -> Int32Array:
    """Select the users who have had an event since their last search, as `claim_due_users` does."""
    due_users = np.empty(len(users), np.int32)
    due_count = 0
    for user in users:
        record = records[user]
        if record.count_at_search != record.event_count:
            record.count_at_search = record.event_count
            due_users[due_count] = user
            due_count += 1
    return due_users[:due_count]


@cache
def get_coefficient_array(groups: str) -> Int32Array:
    """Return `get_coefficients(groups)` as an array. It is cached, so do not modify it."""
    return np.array(get_coefficients(groups), np.int32)


def _get_rank_key(pair: tuple[str, int]) -> tuple[int, tuple[int, str]]:
    user_id, similarity = pair
    return -similarity, get_id_sort_key(user_id)
