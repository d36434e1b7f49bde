"""The interface between a shard and its store: read protocols and the write batch."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from msgspec import Struct, field

from sharding.domain.catalogue import Item
from sharding.domain.settings import Settings


class RaterCandidates(NamedTuple):
    """The users who may have rated some items.

    Attributes:
        item_histories: The indexed events of each item, in the format of a history, with the user
            id in place of the item id.
        unindexed_users: The ids of the users who have later events, of any item.
    """

    item_histories: list[bytes]
    unindexed_users: list[str]


class ShardReader(Protocol):
    """Read access to a store. Results follow the order of the keys, with b"" for a missing key."""

    def read_user_ids(self, shard: int) -> list[str]:
        """Return the ids of the users that `shard` owns."""

    def read_histories(self, keys: Sequence[str]) -> list[bytes]:
        """Return the encoded history for each history key."""

    def read_neighbour_lists(self, users: Sequence[str]) -> list[bytes]:
        """Return the encoded neighbour list of each user."""

    def read_fans(self, users: Sequence[str]) -> list[str]:
        """Return a superset of the fans of `users`. Only a partially loaded shard calls this."""

    def read_rater_candidates(self, items: Sequence[str]) -> RaterCandidates | None:
        """Return the stored raters of `items`, or None if the store has no index by item."""

    def read_subscribers(self, keys: Sequence[str]) -> list[bytes]:
        """Return the encoded set of subscribed shards for each history key."""

    def read_catalogue(self) -> tuple[int, list[Item]]:
        """Return the catalogue's version (the number of changes so far) and its items."""

    def read_item_counts(self, shard: int) -> bytes:
        """Return the encoded rating counts by item of the users that `shard` owns."""


class ClusterShardReader(ShardReader, Protocol):
    """Read access to a cluster's store, which also has the input positions that order events."""

    def read_event_provenance(self, shard: int) -> dict[str, bytes]:
        """Return all of the encoded `EventOrder` entries of `shard`."""

    def read_item_provenance(self, items: Sequence[str]) -> list[bytes]:
        """Return the encoded input positions of the latest changes to each item."""

    def read_merge_links(self, shard: int) -> dict[str, bytes]:
        """Return the encoded `MergeLink` of each user of `shard` who has one."""


class OutboxMessage(Struct, array_like=True):
    """An encoded message for the inboxes of `shards`. The field order is a stored format.

    A local message is for shards of the same worker, which have already applied its update. It
    is sent only if the worker fails before it has verified that they are still assigned to it.
    """

    shards: list[int]
    payload: bytes
    is_local: bool = False


class Fingerprint(Struct, frozen=True):
    """Identifies the last record read from a partition, to detect a truncated log."""

    offset: int = field(name="offset")
    checksum: int = field(name="checksum")


class ShardCheckpoint(Struct):
    """A shard's progress, stored atomically with every write."""

    settings: Settings = field(name="settings")
    inbox_offset: int = field(name="offset", default=0)  # of the next inbox record
    # Every effect of the inbox records below this offset has been stored or sent.
    completed_offset: int = field(name="settled", default=0)
    # The latest event applied, by input partition; for item changes, by `get_item_stream_key`.
    sequence_numbers: dict[int, int] = field(name="tags", default_factory=dict)
    # The next offset to read, for each input partition that this shard's owner routes.
    input_offsets: dict[int, int] = field(name="positions", default_factory=dict)
    outbox: list[OutboxMessage] = field(name="outbox", default_factory=list)
    rating_count: int = field(name="ratings", default=0)
    rejected_count: int = field(name="rejected", default=0)
    # The inbox offset at which the shard's item counts were computed.
    item_counts_offset: int = field(name="tallied", default=-1)
    inbox_fingerprint: Fingerprint | None = field(name="inbox_fingerprint", default=None)
    # By input partition. Stored before the records are routed, so it may exceed `input_offsets`.
    input_fingerprints: dict[int, Fingerprint] = field(
        name="input_fingerprints", default_factory=dict
    )
    # By input partition: the records below this offset were written before `load` stored data
    # from another source, such as a file, and are replayed over that data.
    replay_end_offsets: dict[int, int] = field(name="replay_end_offsets", default_factory=dict)
    # Whether every shard has sent each history update to all shards since `load`, and always will.
    # Shards then need no subscriptions.
    has_full_replication: bool = field(name="has_full_replication", default=False)
    ignored_count: int = field(name="ignored", default=0)  # records that the mapping ignored
    forwarded_count: int = field(name="forwarded", default=0)  # events sent on because of a merge
    # By sending shard: the number of the last forwarded event that was received.
    forward_numbers: dict[int, int] = field(name="forward_numbers", default_factory=dict)


class WriteBatch(Struct):
    """One shard's changes. In the dictionaries by user and in `event_provenance`, b"" deletes."""

    appended_histories: dict[str, bytes] = {}  # by history key
    replaced_histories: dict[str, bytes] = {}
    subscribers: dict[str, bytes] = {}
    neighbours: dict[str, bytes] = {}  # by user
    lists: dict[str, bytes] = {}
    merge_links: dict[str, bytes] = {}
    items: list[Item] = []
    catalogue_version: int = 0
    event_provenance: dict[str, bytes] = {}
    item_provenance: dict[str, bytes] = {}
    item_counts: bytes | None = None
    popular_list: bytes | None = None
    checkpoint: ShardCheckpoint | None = None
    authors: list[str] = []  # the ids of the users whose histories changed, forgotten ones included
