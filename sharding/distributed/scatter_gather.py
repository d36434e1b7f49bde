"""Neighbour searches that are waiting for responses from other workers' shards."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sharding.distributed.messages import SearchResponse
from sharding.domain.arrays import Int32Array
from sharding.engine.neighbour_lists import NeighbourList


class CompletedSearches(NamedTuple):
    """The users for whom every shard has responded, and the merged list of each."""

    users: Int32Array
    lists: list[NeighbourList]


@dataclass
class _PendingSearch:
    request_id: str
    shard: int  # the user's shard
    inbox_offset: int  # in that shard's inbox, at or before the record that triggered the search
    awaited_shards: set[int]
    local_list: NeighbourList
    remote_lists: list[NeighbourList]


class PendingSearches:
    """At most one scatter-gather search per user, held in memory only.

    Args:
        nonce: Distinguishes this instance's request ids from those of any other.
        remote_shards: The shards that must respond to each search.
    """

    def __init__(self, nonce: str, remote_shards: list[int]) -> None:
        self.remote_shards = remote_shards
        self._nonce = nonce
        self._request_count = 0
        self._searches: dict[int, _PendingSearch] = {}  # by user code

    def start_search(
        self,
        *,
        shard: int,
        inbox_offset: int,
        users: Int32Array,
        local_lists: Sequence[NeighbourList],
    ) -> str:
        """Register a search. It replaces a user's earlier one, but keeps that one's offset.

        Args:
            shard: The shard that owns `users`.
            inbox_offset: At or before the record that triggered the search.
            users: The users to find neighbours for.
            local_lists: For each user, the result of searching the assigned shards.

        Returns:
            The `request_id` to send to the remote shards.
        """
        self._request_count += 1
        request_id = f"{self._nonce}.{self._request_count}"
        for user, local_list in zip(users.tolist(), local_lists, strict=True):
            previous = self._searches.get(user)
            self._searches[user] = _PendingSearch(
                request_id=request_id,
                shard=shard,
                inbox_offset=previous.inbox_offset if previous else inbox_offset,
                awaited_shards=set(self.remote_shards),
                local_list=local_list,
                remote_lists=[],
            )
        return request_id

    def add_response(self, users: Int32Array, response: SearchResponse) -> CompletedSearches:
        """Record one shard's results. Duplicates and responses to other requests are ignored.

        Args:
            users: The codes of `response.users`.
            response: A remote shard's response.

        Returns:
            The searches that this response completes. They remain pending until they are passed
            to `cancel_searches`.
        """
        completed_users = []
        merged_lists = []
        for user, remote_list in zip(users.tolist(), response.lists, strict=True):
            search = self._searches.get(user)
            if search is None or search.request_id != response.request_id:
                continue
            if response.shard not in search.awaited_shards:
                continue
            search.awaited_shards.remove(response.shard)
            search.remote_lists.append(remote_list)
            if not search.awaited_shards:
                completed_users.append(user)
                merged_lists.append(search.local_list.merge_lists(search.remote_lists))
        return CompletedSearches(np.array(completed_users, np.int32), merged_lists)

    def cancel_searches(self, users: Int32Array) -> None:
        """Remove the searches of those of `users` who have one."""
        if self._searches:
            for user in users.tolist():
                self._searches.pop(user, None)

    def get_pending_offsets(self, shard: int) -> list[int]:
        """Return the inbox offset of each pending search for a user of `shard`."""
        return [search.inbox_offset for search in self._searches.values() if search.shard == shard]
