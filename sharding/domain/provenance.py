"""An event's position in the input topic, and the partial order that positions define.

Kafka orders records within a partition only, and producers' clocks differ. So a write without a
time carries a *barrier*: the topic's end offsets at the moment of the call. Every record below
the barrier was acknowledged before the call, whatever its time and partition.

An *input partition* is a partition of the ratings topic, or `SOURCE_PARTITION_BASE` plus a
partition of the source topic.
"""

import msgspec

OFFSET_SHIFT = 20  # a record of 1 MB contains fewer than 2**20 events
SOURCE_PARTITION_BASE = 2**20


class Barrier(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The input topics' end offsets at the time of a call. The field order is a stored format."""

    called_at: int  # milliseconds, by the writer's clock
    end_offsets: tuple[int, ...]  # by partition of the ratings topic
    source_end_offsets: tuple[int, ...] = ()  # by partition of the source topic

    def get_end_offset(self, partition: int) -> int:
        """Return the end offset of an input partition, which is 0 if it did not exist."""
        offsets = self.end_offsets
        if partition >= SOURCE_PARTITION_BASE:
            offsets = self.source_end_offsets
            partition -= SOURCE_PARTITION_BASE
        return offsets[partition] if partition < len(offsets) else 0

    def get_end_offsets(self) -> dict[int, int]:
        """Return the end offsets by input partition."""
        source_offsets = enumerate(self.source_end_offsets, SOURCE_PARTITION_BASE)
        return dict(enumerate(self.end_offsets)) | dict(source_offsets)


class Provenance(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """An event's position in the input topic. The field order is a stored format."""

    partition: int
    sequence_number: int  # the record's offset << OFFSET_SHIFT | the event's index in the record
    time: int  # milliseconds
    barrier: Barrier | None = None

    def is_below(self, barrier: Barrier | None) -> bool:
        """Return whether Kafka had acknowledged the event at `barrier`. False if that is None."""
        offset = self.sequence_number >> OFFSET_SHIFT
        return barrier is not None and offset < barrier.get_end_offset(self.partition)

    def precedes(self, other: "Provenance") -> bool:
        """Return whether the event is known to have been written before `other`."""
        if self.is_below(other.barrier):
            return True
        if self.partition != other.partition or self.sequence_number >= other.sequence_number:
            return False
        if self.barrier and other.barrier:
            # A send that timed out may still be appended, after the record of a later call.
            return self.barrier.called_at <= other.barrier.called_at
        return True
