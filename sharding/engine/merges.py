"""Merging one user, the *source*, into another, the *target*.

The source's history is replaced by a tombstone, and its events are *forwarded* to the target, as
are its later ones. Each user's state depends only on the events that reach that user, so source
and target may be in different shards. Three more kinds of event exist for this:

- `JOIN` tells a user that `item` has been merged into them, directly or through other users.
- `UNLINK` tells a user that `item`, their source or their target, has been forgotten.
- `PROBE` breaks a cycle. A merge into one of the user's own sources is ignored, but concurrent
  merges can still form one. Each user whose target joins them sends a probe, which passes only
  earlier merges. So one probe returns, that of the latest merge, which is then undone.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol
from zlib import crc32

import msgspec
import numpy as np

from sharding.domain.arrays import Int64Array
from sharding.domain.constants import (
    DAY_MS,
    END_OF_TIME,
    FORGET,
    MERGE,
    MERGE_TOMBSTONE_LIMIT,
    UNDATED,
)
from sharding.domain.events import Events
from sharding.domain.provenance import Provenance
from sharding.kernels import history_codec
from sharding.kernels.id_table import IdVocabulary

JOIN = MERGE + 1
UNLINK = MERGE + 2
PROBE = MERGE + 3


class UserEvent(msgspec.Struct, array_like=True, gc=False):
    """An event on its way to a user. The field order is a stored format."""

    user: str
    item: str  # a user id, unless the event is a rating, an `unrate` or a `forget`
    value: int
    time: int
    supersede_from: int = END_OF_TIME  # see `rating_table.apply_events`
    provenance: Provenance | None = None  # of the input record that caused it, in a cluster
    merged_at: int = UNDATED  # with JOIN and PROBE, the time at which `item` was merged


class MergeLink(msgspec.Struct, array_like=True):
    """A user's part in merges. The field order is a stored format."""

    sources: dict[str, int] = {}  # the merge time of each direct or indirect source
    target: str = ""  # empty unless the user has been merged
    merged_at: int = UNDATED
    erased_at: int = UNDATED  # the time of the user's last `forget` before the merge
    # The events that were forwarded, since a snapshot may copy the target before they arrive.
    history: bytes = b""


class Resolution(NamedTuple):
    """What an event causes: events to apply to its user, and events for other users."""

    local: Sequence[UserEvent] = ()
    forwarded: Sequence[UserEvent] = ()


class HistorySource(Protocol):
    """The current state of the users, which must reflect every earlier local event."""

    def get_erasure_time(self, user: str) -> int:
        """Return the time of the tombstone of the user's history, or UNDATED."""

    def read_current_history(self, user: str) -> bytes:
        """Return the user's encoded events, without the tombstone."""


decode_link = msgspec.msgpack.Decoder(MergeLink).decode


class MergeTable:
    """The links of the owned users, and the rules that change them.

    Args:
        stored_links: All encoded links, by user id.
        find_links: Returns the encoded links of those users who have one. It replaces
            `stored_links` where other processes may change the store.
    """

    def __init__(
        self,
        stored_links: Mapping[str, bytes] = {},
        *,
        find_links: Callable[[Sequence[str]], Mapping[str, bytes]] | None = None,
    ) -> None:
        self._links = {user: decode_link(data) for user, data in stored_links.items()}
        self._find_links = find_links
        self._unsaved_users: set[str] = set()

    def find_linked_users(self, users: Iterable[str]) -> set[str]:
        """Return those of `users` who have a source or a target."""
        if self._find_links:
            users = set(users)
            for user, data in self._find_links(list(users - self._unsaved_users)).items():
                self._links[user] = decode_link(data)
        return self._links.keys() & users if self._links else set()

    def get_target(self, user: str) -> str:
        """Return the user's direct target, or ""."""
        return self._get_link(user).target

    def resolve_event(
        self, event: UserEvent, histories: HistorySource, *, erased_by: Provenance | None = None
    ) -> Resolution:
        """Decide what an event of an owned user causes, and update that user's link.

        Args:
            event: Any event. The caller applies the result's local events before the next call
                reads `histories`.
            histories: The users' state.
            erased_by: The provenance of the user's last `forget`, if that covers the event's.
        """
        link = self._get_link(event.user)
        if event.value == JOIN:
            return self._add_source(event, link, histories, erased_by)
        if event.value == PROBE:
            return self._pass_probe(event, link)
        if erased_by:
            return Resolution()
        if event.value == MERGE:
            return self._merge_user(event, link, histories)
        if event.value == UNLINK:
            is_linked = event.item == link.target or event.item in link.sources
            return self._erase_linked_users(event, link) if is_linked else Resolution()
        if event.value == FORGET:
            is_undated = event.supersede_from < END_OF_TIME
            if (link.target or link.sources) and (
                is_undated or event.time > _get_forget_time(event.user, link, histories)
            ):
                return self._erase_linked_users(event, link)
            return Resolution(local=() if link.target else [event])
        if not link.target:
            return Resolution(local=[event])
        if _precedes_erasure(event, link.erased_at):
            return Resolution()
        return Resolution(forwarded=[msgspec.structs.replace(event, user=link.target)])

    def drain_changes(self) -> dict[str, bytes]:
        """Return the links to store since the last call, by user id. b"" deletes."""
        changes = {
            user: msgspec.msgpack.encode(self._links[user]) if user in self._links else b""
            for user in self._unsaved_users
        }
        self._unsaved_users.clear()
        if self._find_links:
            self._links.clear()
        return changes

    def _get_link(self, user: str) -> MergeLink:
        if self._find_links and user not in self._links:
            self.find_linked_users([user])
        return self._links.get(user) or MergeLink()

    def _save_link(self, user: str, link: MergeLink) -> None:
        self._links[user] = link
        self._unsaved_users.add(user)

    def _merge_user(
        self, event: UserEvent, link: MergeLink, histories: HistorySource
    ) -> Resolution:
        source = event.user
        target = event.item
        if link.target or target == source or target in link.sources:
            return Resolution()
        erased_at = histories.get_erasure_time(source)
        if _precedes_erasure(event, erased_at):
            return Resolution()
        history = histories.read_current_history(source)
        # The tombstone is dated as early as its version allows, so that it erases no late event.
        tombstones = [UserEvent(source, "", FORGET, erased_at + 1)] if history else []
        merged_at = max(event.time, erased_at + 1)
        self._save_link(source, MergeLink(link.sources, target, merged_at, erased_at, history))
        joins = [
            msgspec.structs.replace(event, user=target, item=user, value=JOIN, merged_at=time)
            for user, time in [(source, merged_at), *link.sources.items()]
        ]
        events = decode_moved_events(history, source=source, target=target)
        if event.provenance:
            provenance = msgspec.structs.replace(event.provenance, barrier=None)
            for moved_event in events:
                moved_event.provenance = provenance
        return Resolution(local=tombstones, forwarded=joins + events)

    def _add_source(
        self,
        event: UserEvent,
        link: MergeLink,
        histories: HistorySource,
        erased_by: Provenance | None,
    ) -> Resolution:
        user = event.user
        source = event.item
        erased_at = _get_forget_time(user, link, histories)
        if erased_by or _precedes_erasure(event, erased_at):  # forgotten while it was in transit
            time = max(event.time, erased_at)
            return Resolution(
                forwarded=[UserEvent(source, user, UNLINK, time, provenance=erased_by)]
            )
        if source == user or link.sources.get(source, UNDATED) >= event.merged_at:
            return Resolution()
        link.sources[source] = event.merged_at
        self._save_link(user, link)
        forwarded = [msgspec.structs.replace(event, user=link.target)] if link.target else []
        if source == link.target:
            forwarded.append(UserEvent(source, user, PROBE, event.time, merged_at=link.merged_at))
        return Resolution(forwarded=forwarded)

    def _pass_probe(self, event: UserEvent, link: MergeLink) -> Resolution:
        if not link.target or (event.merged_at, event.item) < (link.merged_at, event.user):
            return Resolution()
        if event.item != event.user:
            return Resolution(forwarded=[msgspec.structs.replace(event, user=link.target)])
        self._save_link(event.user, MergeLink(link.sources))
        return Resolution()

    def _erase_linked_users(self, event: UserEvent, link: MergeLink) -> Resolution:
        del self._links[event.user]
        self._unsaved_users.add(event.user)
        erasure = msgspec.structs.replace(event, item="", value=FORGET, supersede_from=UNDATED)
        return Resolution(
            local=[erasure],
            forwarded=[
                msgspec.structs.replace(event, user=other, item=event.user, value=UNLINK)
                for other in dict.fromkeys([link.target, *link.sources])
                if other
            ],
        )


def convert_to_columns(events: Sequence[UserEvent]) -> tuple[Events, Int64Array]:
    """Return the arguments of `EventProcessor.process_events` for resolved events."""
    columns = Events.from_columns(
        [event.user for event in events],
        [event.item for event in events],
        [event.value for event in events],
        [event.time for event in events],
    )
    return columns, np.array([event.supersede_from for event in events], np.int64)


def decode_moved_events(history: bytes, *, source: str, target: str) -> list[UserEvent]:
    """Return the events of the source's encoded `history`, as events of the target.

    An undated event gets a time on 1970-01-01 that depends on `source`. It still precedes the
    dated events, and is not taken for a repeat of an undated event of another user.
    """
    items = IdVocabulary()
    events, _ = history_codec.decode_histories(np.zeros(1, np.int32), [history], items)
    times = np.where(events.time == UNDATED, crc32(source.encode()) % DAY_MS, events.time)
    return [
        UserEvent(target, item, value, time)
        for item, value, time in zip(
            items.get_ids(events.item), events.value.tolist(), times.tolist(), strict=True
        )
    ]


def _get_forget_time(user: str, link: MergeLink, histories: HistorySource) -> int:
    return link.erased_at if link.target else histories.get_erasure_time(user)


def _precedes_erasure(event: UserEvent, erased_at: int) -> bool:
    return erased_at >= MERGE_TOMBSTONE_LIMIT and event.time < erased_at < event.supersede_from
