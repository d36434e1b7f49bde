"""The neighbour graph, indexed in both directions.

A user is *materialized* if their top-k list is maintained in this process. Each materialized user
has a dense *list index*. A *link* is a row of TARGET and COEFFICIENT: the target is a user code in
a list of neighbours, and a list index in a list of fans.

Replacing a neighbour list costs amortized constant time per link. It increments the list's version,
which makes its old fan links *obsolete*. They are removed when a list of fans is next compacted.
"""

import numpy as np
from numba.typed import List

from sharding.domain.arrays import Int32Array, StructuredArray
from sharding.kernels.jit import (
    KernelStruct,
    as_index,
    as_int64,
    get_row,
    grow_array,
    inline,
    inline_leaf,
    kernel,
)
from sharding.kernels.scoring import COEFFICIENT, TARGET

_VERSION = 2  # the third column of a fan link: the version of the neighbour list that it mirrors
_FAN_LINK_COLUMNS = 3
_MIN_SPARE_LINKS = 4
_FAN_COUNTS = np.dtype([("link_count", "i4"), ("obsolete_count", "i4"), ("capacity", "i4")])


class NeighbourGraph(KernelStruct):
    """The neighbours of each materialized user, and the materialized fans of each user."""

    list_count: int  # the number of materialized users
    list_index_by_user: Int32Array  # -1 for a user who is not materialized
    user_by_list_index: Int32Array
    versions: Int32Array  # by list index
    neighbours: list[Int32Array]  # by list index, shape (neighbour_count, 2): links, nearest first
    fans: list[Int32Array]  # by user, shape (capacity, 3). Read it with `get_fan_links`
    fan_counts: StructuredArray  # by user: _FAN_COUNTS. `link_count` includes obsolete links


@kernel
def create_graph() -> NeighbourGraph:
    """Create an empty graph."""
    neighbours = List([np.empty((0, 2), np.int32)])  # numba infers the type from this placeholder
    neighbours.clear()
    return NeighbourGraph(
        list_count=as_int64(0),
        list_index_by_user=np.zeros(0, np.int32),
        user_by_list_index=np.zeros(0, np.int32),
        versions=np.zeros(0, np.int32),
        neighbours=neighbours,
        fans=neighbours.copy(),
        fan_counts=np.zeros(0, _FAN_COUNTS),
    )


@kernel
def resize_graph(graph: NeighbourGraph, user_count: int) -> None:
    """Ensure capacity for the user codes below `user_count`."""
    graph.list_index_by_user = grow_array(graph.list_index_by_user, user_count)
    graph.fan_counts = grow_array(graph.fan_counts, user_count)
    empty_links = np.empty((0, _FAN_LINK_COLUMNS), np.int32)
    for user in range(len(graph.fans), len(graph.list_index_by_user)):
        graph.list_index_by_user[user] = -1
        graph.fans.append(empty_links)


@kernel
def set_neighbours(
    graph: NeighbourGraph,
    users: Int32Array,
    sizes: Int32Array,
    targets: Int32Array,
    coefficients: Int32Array,
) -> int:
    """Replace the neighbours of `users`, and assign a list index to each who has none.

    Args:
        graph: The graph to update, with capacity for every user and neighbour.
        users: Shape (user_count,): distinct user codes.
        sizes: Shape (user_count,): each user's number of neighbours.
        targets: Shape (link_count,): the concatenated neighbours' codes.
        coefficients: Shape (link_count,): their coefficients.

    Returns:
        The resulting number of materialized users.
    """
    max_list_count = graph.list_count + len(users)
    graph.user_by_list_index = grow_array(graph.user_by_list_index, max_list_count)
    graph.versions = grow_array(graph.versions, max_list_count)
    link = 0
    for position, user in enumerate(users):
        neighbours = np.empty((sizes[position], 2), np.int32)
        for rank in range(len(neighbours)):
            neighbours[rank, TARGET] = targets[link]
            neighbours[rank, COEFFICIENT] = coefficients[link]
            link += 1
        list_index = as_int64(graph.list_index_by_user[user])
        if list_index < 0:
            list_index = graph.list_count
            graph.list_index_by_user[user] = list_index
            graph.user_by_list_index[list_index] = user
            graph.list_count += 1
            graph.neighbours.append(neighbours)
        else:
            _remove_fan_links(graph, list_index)
            graph.neighbours[list_index] = neighbours
        _add_fan_links(graph, list_index)
    return graph.list_count


@inline
def _remove_fan_links(graph: NeighbourGraph, list_index: int) -> None:
    graph.versions[list_index] += 1
    fan_counts = graph.fan_counts
    neighbours = graph.neighbours[list_index]
    for rank in range(len(neighbours)):
        neighbour = as_int64(neighbours[rank, TARGET])
        counts = fan_counts[neighbour]
        counts.obsolete_count += 1
        if 2 * counts.obsolete_count > counts.link_count + _MIN_SPARE_LINKS:
            _compact_fans(graph, neighbour)


@inline
def _add_fan_links(graph: NeighbourGraph, list_index: int) -> None:
    version = graph.versions[list_index]
    fan_counts = graph.fan_counts
    all_fans = graph.fans
    neighbours = graph.neighbours[list_index]
    for rank in range(len(neighbours)):
        neighbour = as_int64(neighbours[rank, TARGET])
        if fan_counts[neighbour].link_count == fan_counts[neighbour].capacity:
            _compact_fans(graph, neighbour)
    for rank in range(len(neighbours)):  # without a call, the CPU overlaps the cache misses
        counts = fan_counts[neighbours[rank, TARGET]]
        fans = get_row(all_fans, neighbours[rank, TARGET])
        fans[counts.link_count, TARGET] = list_index
        fans[counts.link_count, COEFFICIENT] = neighbours[rank, COEFFICIENT]
        fans[counts.link_count, _VERSION] = version
        counts.link_count += 1


@kernel
def _compact_fans(graph: NeighbourGraph, user: int) -> None:
    """Remove a user's obsolete fan links, and reallocate if too few or too many rows are spare."""
    counts = graph.fan_counts[user]
    fans = graph.fans[user]
    old_links = fans[: counts.link_count]
    counts.link_count -= counts.obsolete_count
    counts.obsolete_count = 0
    spare_count = counts.link_count // 4 + _MIN_SPARE_LINKS
    if not spare_count // 2 <= counts.capacity - counts.link_count <= 4 * spare_count:
        counts.capacity = counts.link_count + spare_count
        fans = np.empty((counts.capacity, _FAN_LINK_COLUMNS), np.int32)
        graph.fans[user] = fans
    _copy_current_links(old_links, fans, graph.versions)


@inline_leaf
def _copy_current_links(source: Int32Array, destination: Int32Array, versions: Int32Array) -> None:
    """Copy the links that are not obsolete. `destination` may be `source`, or needs a spare row."""
    count = 0
    for row in range(len(source)):  # branch-free: always write, and advance only to retain
        is_current = source[row, _VERSION] == versions[as_index(source[row, TARGET])]
        for column in range(_FAN_LINK_COLUMNS):
            destination[as_index(count), column] = source[row, column]
        count += is_current


@inline
def get_fan_links(graph: NeighbourGraph, user: int) -> Int32Array:
    """Return the links to the materialized fans of `user`, with shape (fan_count, 3)."""
    counts = graph.fan_counts[user]
    if counts.obsolete_count:
        _compact_fans(graph, as_int64(user))
    fans: Int32Array = get_row(graph.fans, user)[: counts.link_count]
    return fans


@kernel
def select_unmaterialized(graph: NeighbourGraph, users: Int32Array) -> Int32Array:
    """Return the codes in `users` that have no list index, in order, duplicates included."""
    unmaterialized = np.empty(len(users), np.int32)
    count = 0
    for user in users:
        unmaterialized[count] = user
        count += graph.list_index_by_user[user] < 0
    return unmaterialized[:count]


@kernel
def get_neighbours(graph: NeighbourGraph, user: int) -> Int32Array:
    """Return a user's links, nearest first, without copying.

    Returns:
        Shape (neighbour_count, 2): TARGET and COEFFICIENT. Empty if `user` is not materialized.
    """
    list_index = graph.list_index_by_user[user]
    return graph.neighbours[list_index] if list_index >= 0 else np.empty((0, 2), np.int32)


@kernel
def get_fans(graph: NeighbourGraph, user: int) -> Int32Array:
    """Return the user codes of the materialized fans of `user`, with shape (fan_count,)."""
    links = get_fan_links(graph, user)
    fans = np.empty(len(links), np.int32)
    for row, link in enumerate(links):
        fans[row] = graph.user_by_list_index[link[TARGET]]
    return fans
