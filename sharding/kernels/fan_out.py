"""Propagation of rating changes to the top-k lists of all materialized fans.

For each batch, `deliver_changes` updates lists incrementally and queues those that become stale.
`recompute_stale_lists` then rebuilds each queued list once. Users and items are codes, and scores
are thousandths.
"""

from typing import NamedTuple

import numpy as np

from sharding.domain.arrays import BoolArray, Int32Array, Int64Array
from sharding.domain.constants import END_OF_TIME, UNRATE
from sharding.kernels.id_table import get_id_order
from sharding.kernels.jit import KernelStruct, as_int64, get_row, grow_array, kernel
from sharding.kernels.neighbour_graph import NeighbourGraph, get_fan_links
from sharding.kernels.rating_table import (
    CHANGE_ITEM,
    CHANGE_NEW_VALUE,
    CHANGE_OLD_VALUE,
    CHANGE_USER,
    ITEM,
    get_rating,
)
from sharding.kernels.scoring import (
    TARGET,
    Scorer,
    compute_score,
    get_contribution,
    score_candidates,
    select_top_k,
)
from sharding.kernels.top_k import (
    NEEDS_EXACT_SCORE,
    OUTCOME,
    STALE,
    TopKTable,
    deliver_change,
    insert_candidate,
    rebuild_list,
    remove_rated_item,
)

_MAX_LOOKUP_BUDGET = 2**30  # fits in the int32 field of LIST_STATE


class FanOutState(KernelStruct):
    """The top-k lists, the inputs from which they are computed, and the queue of stale lists."""

    scorer: Scorer
    graph: NeighbourGraph
    lists: TopKTable
    stale_queue: Int32Array  # list indexes, without duplicates
    stale_count: int  # the used length of `stale_queue`
    pending: Int32Array  # shape (list_capacity, 2): the output buffer of `deliver_change`


class TopLists(NamedTuple):
    """Top-k lists in CSR form, with one row per user, best first."""

    starts: Int64Array  # shape (user_count + 1,): offsets into the other arrays
    items: Int32Array
    scores: Int64Array


@kernel
def create_fan_out_state(scorer: Scorer, graph: NeighbourGraph, lists: TopKTable) -> FanOutState:
    """Create the state for an empty `graph` and an empty `lists`."""
    return FanOutState(
        scorer=scorer,
        graph=graph,
        lists=lists,
        stale_queue=np.zeros(0, np.int32),
        stale_count=as_int64(0),
        pending=np.zeros((0, 2), np.int32),
    )


@kernel
def resize_fan_out_state(state: FanOutState, lists: TopKTable) -> None:
    """Replace the top-k table with `lists`, the result of its `grow` method."""
    list_capacity = len(lists.states)
    state.lists = lists
    state.stale_queue = grow_array(state.stale_queue, list_capacity)
    state.pending = grow_array(state.pending, list_capacity)


@kernel
def invalidate_lists(state: FanOutState, users: Int32Array) -> int:
    """Mark lists as stale and as changed, so that they are recomputed and stored.

    Args:
        state: The state to update.
        users: Shape (user_count,): materialized users.

    Returns:
        The total number of stale lists.
    """
    for user in users:
        list_index = as_int64(state.graph.list_index_by_user[user])
        state.lists.states[list_index].is_changed = True
        _mark_stale(state, list_index)
    return state.stale_count


@kernel
def deliver_changes(state: FanOutState, changes: Int32Array) -> tuple[int, int]:
    """Apply rating changes to the lists of their authors and of their authors' fans.

    Args:
        state: The state to update. Afterwards, each list is exact or is queued as stale.
        changes: Shape (change_count, 4): the result of the latest `apply_events`.

    Returns:
        The number of deliveries (pairs of a change and a fan), and the total number of stale
        lists. The tuple is not named, for the same reason as that of `apply_events`.
    """
    graph = state.graph
    scorer = state.scorer
    lists = state.lists
    pending = state.pending
    order = get_id_order(scorer.item_ids)
    ratings = scorer.rating_table.ratings
    delivery_count = 0
    lookups = [(0, 0) for _ in range(0)]  # an empty list that numba can type: (list index, item)
    for change in changes:
        author = change[CHANGE_USER]
        item = as_int64(change[CHANGE_ITEM])
        old_value = change[CHANGE_OLD_VALUE]
        new_value = change[CHANGE_NEW_VALUE]

        author_list = as_int64(graph.list_index_by_user[author])
        if author_list >= 0 and (old_value == UNRATE or new_value == UNRATE):
            list_state = lists.states[author_list]
            # An empty list is stored together with the user's rated items.
            list_state.is_changed |= list_state.candidate_count == 0
            # No counter bounds the score of a rated item, so removing a rating needs a recompute.
            if new_value == UNRATE or remove_rated_item(lists, order, author_list, item) == STALE:
                _mark_stale(state, author_list)

        new_contribution = as_int64(get_contribution(new_value, scorer.min_rating))
        difference = new_contribution - get_contribution(old_value, scorer.min_rating)
        if difference == 0 or scorer.is_unavailable[item]:
            continue
        fans = get_fan_links(graph, as_int64(author))
        delivery_count += len(fans)
        for row in range(deliver_change(lists, order, fans, item, difference, pending)):
            list_index = as_int64(pending[row, TARGET])
            outcome = pending[row, OUTCOME]
            if outcome == NEEDS_EXACT_SCORE:
                fan = graph.user_by_list_index[list_index]
                if get_rating(get_row(ratings, fan), item) != UNRATE:
                    continue
                lists.states[list_index].lookup_budget -= 1
                lookups.append((list_index, item))
            if outcome == STALE or lists.states[list_index].lookup_budget < 0:
                _mark_stale(state, list_index)

    # Exact scores come from the rating table, which already includes all of `changes`. Inserting
    # one before the last delivery could count a change twice.
    for list_index, item in lookups:
        if not lists.states[list_index].is_stale:
            score = compute_score(scorer, graph.neighbours[list_index], item)
            if insert_candidate(lists, order, list_index, item, score) == STALE:
                _mark_stale(state, list_index)
    return delivery_count, state.stale_count


@kernel
def _mark_stale(state: FanOutState, list_index: int) -> None:
    if not state.lists.states[list_index].is_stale:
        state.lists.states[list_index].is_stale = True
        state.stale_queue[state.stale_count] = list_index
        state.stale_count += 1


@kernel
def recompute_stale_lists(state: FanOutState, lookup_budget_ratio: float) -> None:
    """Rebuild every stale list from scratch, and reset its lookup budget.

    Args:
        state: The state to update. Afterwards, every list is exact.
        lookup_budget_ratio: The number of neighbours' ratings that a list may look up before its
            next recompute, per item or counter that this recompute processes.
    """
    scorer = state.scorer
    lists = state.lists
    table = scorer.rating_table
    for list_index in state.stale_queue[: state.stale_count]:
        user = as_int64(state.graph.user_by_list_index[list_index])
        neighbours = state.graph.neighbours[list_index]
        items, scores = score_candidates(scorer, table, user, neighbours, as_int64(END_OF_TIME))
        top_indexes = select_top_k(scorer.item_ids, items, scores, lists.items.shape[1])
        rebuild_list(lists, as_int64(list_index), items, scores, top_indexes, table.ratings[user])
        recompute_cost = len(items) + lists.counters.shape[1]
        lookup_cost = len(neighbours) + 1
        lookup_budget = lookup_budget_ratio * recompute_cost / lookup_cost
        lists.states[list_index].lookup_budget = min(lookup_budget, _MAX_LOOKUP_BUDGET)
    state.stale_count = 0


@kernel
def get_top_lists(state: FanOutState, users: Int32Array) -> TopLists:
    """Copy the visible part of each user's list.

    Args:
        state: The state to read, with no stale list.
        users: Shape (user_count,): materialized users.
    """
    lists = state.lists
    starts = np.zeros(len(users) + 1, np.int64)
    items = np.empty(len(users) * lists.list_size, np.int32)
    scores = np.empty(len(items), np.int64)
    count = 0
    for position, user in enumerate(users):
        list_index = state.graph.list_index_by_user[user]
        for rank in range(min(lists.states[list_index].candidate_count, lists.list_size)):
            items[count] = lists.items[list_index, rank]
            scores[count] = lists.scores[list_index, rank]
            count += 1
        starts[position + 1] = count
    return TopLists(starts, items[:count], scores[:count])


@kernel
def drain_changed_users(state: FanOutState) -> Int32Array:
    """Return the users whose lists have changed since the previous call, in list index order."""
    list_states = state.lists.states
    user_by_list_index = state.graph.user_by_list_index
    users = np.empty(state.graph.list_count, np.int32)
    count = 0
    for list_index in range(len(users)):
        if list_states[list_index].is_changed:
            list_states[list_index].is_changed = False
            users[count] = user_by_list_index[list_index]
            count += 1
    return users[:count]


@kernel
def find_affected_users(
    state: FanOutState, is_modified: BoolArray, is_restored: BoolArray
) -> Int32Array:
    """Find the users whose lists a catalogue change may affect.

    Args:
        state: The state to read.
        is_modified: Shape (item_capacity,): the items whose metadata changed.
        is_restored: Shape (item_capacity,): the items that became available again.

    Returns:
        The materialized users who have a modified item as a candidate, or who have a neighbour
        with an entry for a restored item.
    """
    graph = state.graph
    table = state.scorer.rating_table
    lists = state.lists
    is_affected = np.zeros(graph.list_count, np.bool_)
    for list_index in range(graph.list_count):
        for item in lists.items[list_index, : lists.states[list_index].candidate_count]:
            is_affected[list_index] |= is_modified[item]
    if is_restored.any():
        for user in range(len(table.ratings)):
            for rating in table.ratings[user]:
                if is_restored[rating[ITEM]]:
                    for link in get_fan_links(graph, user):
                        is_affected[link[TARGET]] = True
                    break

    users = np.empty(graph.list_count, np.int32)
    count = 0
    for list_index in range(graph.list_count):
        users[count] = graph.user_by_list_index[list_index]
        count += is_affected[list_index]
    return users[:count]
