"""Collecting the responses to a neighbour search."""

import numpy as np
import pytest

from sharding.distributed.messages import SearchResponse
from sharding.distributed.scatter_gather import PendingSearches
from tests.support.engine_helpers import build_neighbour_list

USERS = np.array([7], np.int32)


@pytest.fixture
def searches():
    return PendingSearches("nonce", remote_shards=[1, 2])


def start_search(searches, inbox_offset=10):
    local_lists = [build_neighbour_list({"local": 5})]
    return searches.start_search(
        shard=0, inbox_offset=inbox_offset, users=USERS, local_lists=local_lists
    )


def add_response(searches, request_id, shard, similarity=1):
    """Return the neighbours of each search that the response completes."""
    lists = [build_neighbour_list({f"remote{shard}": similarity})]
    completed = searches.add_response(USERS, SearchResponse(request_id, shard, ["a"], lists))
    return [neighbour_list.get_pairs() for neighbour_list in completed.lists]


def test_last_response_completes_search_with_merged_list(searches):
    request_id = start_search(searches)
    assert add_response(searches, request_id, shard=1, similarity=3) == []
    assert add_response(searches, request_id, shard=2, similarity=9) == [
        [("remote2", 9), ("local", 5)]
    ]


def test_duplicate_response_is_ignored(searches):
    request_id = start_search(searches)
    add_response(searches, request_id, shard=1)
    assert add_response(searches, request_id, shard=1) == []
    assert add_response(searches, request_id, shard=2) != []
    assert add_response(searches, request_id, shard=2) == []


def test_restarted_search_ignores_old_responses_and_keeps_offset(searches):
    old_request_id = start_search(searches, inbox_offset=10)
    start_search(searches, inbox_offset=20)
    assert add_response(searches, old_request_id, shard=1) == []
    assert add_response(searches, old_request_id, shard=2) == []
    assert searches.get_pending_offsets(0) == [10]
    assert searches.get_pending_offsets(3) == []


def test_cancelled_search_releases_offset_and_never_completes(searches):
    request_id = start_search(searches)
    add_response(searches, request_id, shard=1)
    searches.cancel_searches(USERS)
    assert searches.get_pending_offsets(0) == []
    assert add_response(searches, request_id, shard=2) == []
