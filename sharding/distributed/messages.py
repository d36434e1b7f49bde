"""The messages in the shards' inboxes. A record is a version byte followed by MessagePack.

Messages are column batches, because a Kafka record costs more than a rating's whole fan-out.
Every list field has an entry for each row, so any message can be split to fit a record.

Each `tag` and the order of the fields are stored formats. Append new fields, with a default.
"""

from itertools import pairwise
from typing import ClassVar, Self

import msgspec
import numpy as np

from sharding.domain.arrays import Int64Array, StructuredArray, UInt8Array
from sharding.domain.catalogue import Item
from sharding.domain.constants import END_OF_TIME, MAX_RECORD_BYTES, SUPERSEDES_NOTHING, UNDATED
from sharding.domain.events import Events
from sharding.domain.partitioning import get_shards
from sharding.domain.provenance import OFFSET_SHIFT, Barrier, Provenance
from sharding.domain.settings import Settings
from sharding.engine.merges import UserEvent
from sharding.engine.neighbour_lists import NeighbourList

FORMAT_VERSION = b"\x01"


class UnsupportedMessageVersionError(Exception):
    """An inbox holds a message from a later release."""


def get_sequence_numbers(offsets: Int64Array, indexes: Int64Array) -> Int64Array:
    """Number events by their position in an input partition.

    Args:
        offsets: For each event, the offset of its Kafka record.
        indexes: For each event, its index within that record.

    Returns:
        Numbers that increase within a partition.
    """
    return offsets << OFFSET_SHIFT | indexes


class _ColumnBatch(msgspec.Struct, array_like=True):
    """A message whose list fields are columns. Its length is its number of rows."""

    def slice_rows(self, rows: slice) -> Self:
        """Return a message with only `rows`. Fields that are not lists are copied unchanged."""
        fields = msgspec.structs.astuple(self)
        return type(self)(*(field[rows] if type(field) is list else field for field in fields))

    def __len__(self) -> int:
        return next(len(field) for field in msgspec.structs.astuple(self) if type(field) is list)


class RoutedEvents(_ColumnBatch, tag="Routed"):
    """Events from the input topic, for the shard that owns their authors."""

    users: list[str]
    items: list[str]
    packed_rows: bytes  # a ROW_DTYPE for each event
    kinds: bytes = b""  # a byte for each event, or empty if all are ORDINARY
    barriers: dict[tuple[int, int], Barrier] = {}  # by the (partition, offset) of a record
    routed_at: int = 0  # milliseconds, by the router's clock

    ROW_DTYPE: ClassVar = np.dtype(
        [("partition", "<i4"), ("sequence_number", "<i8"), ("value", "<i4"), ("time", "<i8")]
    )
    ORDINARY: ClassVar = 0
    UNDATED: ClassVar = 1  # written without a time, in a record with a barrier
    FUTURE_DATED: ClassVar = 2  # dated after its record's timestamp or the router's clock
    TOMBSTONE: ClassVar = 3  # an `unrate` that takes the time of the rating that it removes
    UNORDERED: ClassVar = 4  # written without a time or a barrier, with `sum` or `max`

    @classmethod
    def from_events(
        cls, events: Events, partitions: Int64Array, sequence_numbers: Int64Array
    ) -> Self:
        """Build a message of ORDINARY events.

        Args:
            events: Events with one id per row, as `Events.from_columns` builds them.
            partitions: The input partition of each event.
            sequence_numbers: The result of `get_sequence_numbers` for each event.
        """
        rows = np.empty(events.size, cls.ROW_DTYPE)
        rows["partition"] = partitions
        rows["sequence_number"] = sequence_numbers
        rows["value"] = events.value
        rows["time"] = events.time
        return cls(users=list(events.users), items=list(events.items), packed_rows=rows.tobytes())

    @property
    def rows(self) -> StructuredArray:
        """A read-only view of `packed_rows`."""
        return np.frombuffer(self.packed_rows, self.ROW_DTYPE)

    @property
    def partitions(self) -> Int64Array:
        """The input partition of each event."""
        return self.rows["partition"]

    @property
    def sequence_numbers(self) -> Int64Array:
        """The position of each event in its input partition."""
        return self.rows["sequence_number"]

    def get_events(self) -> Events:
        """Return the events without their provenance."""
        rows = self.rows
        return Events.from_columns(self.users, self.items, rows["value"], rows["time"])

    def get_user_events(self, rows: Int64Array) -> list[UserEvent]:
        """Return the events at the indexes `rows`, each with its provenance."""
        events = []
        for index, (partition, number, value, time), kind in zip(
            rows.tolist(),
            self.rows[rows].tolist(),
            self.get_row_kinds()[rows].tolist(),
            strict=True,
        ):
            barrier = None
            supersede_from = self.get_supersede_time(kind)
            if kind == self.UNDATED:
                barrier = self.barriers[partition, number >> OFFSET_SHIFT]
            provenance = Provenance(partition, number, time, barrier)
            events.append(
                UserEvent(
                    self.users[index], self.items[index], value, time, supersede_from, provenance
                )
            )
        return events

    def get_supersede_time(self, kind: int) -> int:
        """Return the `supersede_from` of a kind of event, where the order of arrival is unknown."""
        if kind == self.UNDATED:
            return self.routed_at
        if kind == self.TOMBSTONE:
            return UNDATED
        return SUPERSEDES_NOTHING if kind == self.UNORDERED else END_OF_TIME

    def get_row_kinds(self) -> UInt8Array:
        """Return the kind of each event, such as ORDINARY."""
        return np.frombuffer(self.kinds or bytes(len(self.users)), np.uint8)

    def slice_rows(self, rows: slice) -> Self:
        """Return a message with only `rows`, and only the barriers that they need."""
        return self._select_rows(rows, users=self.users[rows], items=self.items[rows])

    def split_by_shard(self, shard_count: int) -> dict[int, Self]:
        """Return a message for each shard that owns an author, keeping the events' order."""
        owners = np.array(get_shards(self.users, shard_count), np.uint8)
        order = np.argsort(owners, kind="stable")
        indexes = order.tolist()
        sorted_message = self._select_rows(
            order,
            users=[self.users[index] for index in indexes],
            items=[self.items[index] for index in indexes],
        )
        ends = np.cumsum(np.bincount(owners)).tolist()
        return {
            shard: sorted_message.slice_rows(slice(start, end))
            for shard, (start, end) in enumerate(pairwise([0, *ends]))
            if start < end
        }

    def _select_rows(
        self, indexes: slice | Int64Array, *, users: list[str], items: list[str]
    ) -> Self:
        """Return the rows at `indexes`, whose ids the caller has already selected."""
        rows = self.rows[indexes]
        if not self.kinds:
            return type(self)(users=users, items=items, packed_rows=rows.tobytes())
        kinds = self.get_row_kinds()[indexes]
        undated_rows = rows[kinds == self.UNDATED]
        offsets = undated_rows["sequence_number"] >> OFFSET_SHIFT
        records = zip(undated_rows["partition"].tolist(), offsets.tolist(), strict=True)
        return type(self)(
            users=users,
            items=items,
            packed_rows=rows.tobytes(),
            kinds=kinds.tobytes(),
            barriers={record: self.barriers[record] for record in records},
            routed_at=self.routed_at,
        )


class RoutedItemChanges(_ColumnBatch, tag="RoutedItems"):
    """Item changes from the input topic, for the shard that owns the catalogue."""

    items: list[Item]
    partitions: list[int]
    sequence_numbers: list[int]
    times: list[int] = []  # their records' timestamps; empty in a message from release 0.1
    barriers: list[Barrier | None] = []

    def get_provenances(self) -> list[Provenance]:
        """Return the position of each change in the input topic."""
        times = self.times or [UNDATED] * len(self)
        barriers = self.barriers or [None] * len(self)
        return list(map(Provenance, self.partitions, self.sequence_numbers, times, barriers))


class ForwardedEvents(_ColumnBatch, tag="Forwarded"):
    """Events that a merge sends from one user's shard to another's."""

    shard: int  # the sender
    numbers: list[int]  # increasing, in the order in which the sender forwarded them
    events: list[UserEvent]


class HistoryUpdate(_ColumnBatch, tag="Changes"):
    """The versions and latest events of some users' histories, for a subscribed shard."""

    users: list[str]
    erased_at: list[int]  # the time of the `forget` that starts the history, or UNDATED
    event_counts: list[int]  # events in the whole history
    delta_event_counts: list[int]  # events in the delta; 0 if only the version is sent
    deltas: list[bytes]  # the encoded suffix of the history


class CatalogueUpdate(_ColumnBatch, tag="ItemChanges"):
    """Consecutive item changes, from the catalogue's owner to every other shard."""

    items: list[Item]
    versions: list[int]  # the catalogue's version after each change


class SubscribeRequest(_ColumnBatch, tag="Subscribe"):
    """Asks the owner of `users` to send their history updates to `shard`."""

    shard: int
    users: list[str]


class UsersErased(_ColumnBatch, tag="Erased"):
    """Tells a shard to remove forgotten users from its neighbour lists."""

    users: list[str]


class SearchRequest(_ColumnBatch, tag="Search"):
    """Asks a shard for the nearest neighbours of `users` among its own users."""

    request_id: str
    shard: int  # the requesting shard
    settings: Settings
    users: list[str]


class SearchResponse(_ColumnBatch, tag="Found"):
    """One shard's results for a `SearchRequest`."""

    request_id: str
    shard: int  # the responding shard
    users: list[str]
    lists: list[NeighbourList]


class ReplaceNeighbours(_ColumnBatch, tag="Relist"):
    """Neighbour lists from a refresh, for the shard that owns `users`."""

    settings: Settings
    users: list[str]
    erased_at: list[int]  # a list computed before its user was forgotten is discarded
    lists: list[NeighbourList]


Message = (
    RoutedEvents
    | RoutedItemChanges
    | ForwardedEvents
    | HistoryUpdate
    | CatalogueUpdate
    | SubscribeRequest
    | UsersErased
    | SearchRequest
    | SearchResponse
    | ReplaceNeighbours
)
_encoder = msgspec.msgpack.Encoder()
_decoder = msgspec.msgpack.Decoder(Message)


def encode_message(message: Message) -> list[bytes]:
    """Encode a message as Kafka record values.

    Returns:
        One record, or several in row order if one would exceed MAX_RECORD_BYTES.
    """
    record = FORMAT_VERSION + _encoder.encode(message)
    if len(record) <= MAX_RECORD_BYTES:
        return [record]
    if len(message) > 1:
        middle = len(message) // 2
        first_half = message.slice_rows(slice(middle))
        second_half = message.slice_rows(slice(middle, None))
        return encode_message(first_half) + encode_message(second_half)
    # Input limits bound every row except a history delta. Without the delta, the receiver sees a
    # version gap and reads the history from the store.
    if isinstance(message, HistoryUpdate):
        message = msgspec.structs.replace(message, delta_event_counts=[0], deltas=[b""])
    return [FORMAT_VERSION + _encoder.encode(message)]


def decode_message(record: bytes) -> Message:
    """Decode one of the records that `encode_message` returns.

    Raises:
        UnsupportedMessageVersionError: The record's version byte is not FORMAT_VERSION.
        msgspec.DecodeError: The rest of the record is not a valid message.
    """
    if record[:1] != FORMAT_VERSION:
        raise UnsupportedMessageVersionError(
            f"inbox message has format version {record[:1].hex()}, but this release supports "
            f"{FORMAT_VERSION.hex()}. A newer streamer wrote it: upgrade this worker."
        )
    message: Message = _decoder.decode(memoryview(record)[1:])
    return message
