"""The interface of a deployment's storage: in memory, in a SQLite file or in Redis."""

from typing import Protocol

from sharding.domain.settings import LATEST, Settings
from sharding.domain.storage import ShardReader, WriteBatch
from streamer.errors import StreamerError

# The versions of the stored format, which snapshots share.
FIRST_FORMAT = 1
FORMAT = 2  # the latest


class CorruptValueError(StreamerError):
    """A stored value does not have its expected format."""


class Store(ShardReader, Protocol):
    """The data of one deployment. A store keeps encoded values and computes nothing.

    Terms:
        History: A user's encoded events. After a `forget`, it starts with a tombstone.
        History key: The hash of a user id under which the history is stored. Unlike the id, it
            may remain in the store after a `forget`.
        Provenance: The position in the input topic of the record that caused a change.
        Revision: An identifier of a model that changes each time the model is trained.

    A read of a missing key returns b"". Every method may block on the disk or the network, and may
    raise `Unavailable` if Redis or a locked file does not respond in time, or `StreamerError` for
    any other failure of the storage. Use an embedded store only inside a session of its `Backend`,
    which provides the lock and the transaction.

    Attributes:
        settings: The deployment's settings. In a cluster, these are the settings of the load, and
            the shards' checkpoints have those of the last refresh.
        generation: An identifier of the data that changes with each `load`.
    """

    settings: Settings
    generation: str

    def write_batch(self, shard: int, batch: WriteBatch) -> None:
        """Store one shard's changes during a load, or in an embedded deployment.

        A worker uses `RedisStore.commit_writes` instead.
        """

    def read_history_keys(self) -> list[str]:
        """Return the key of every history, including those of forgotten users, in any order."""

    def read_erasure_provenance(self) -> dict[str, bytes]:
        """Return the provenance of each user's last `forget`, by history key. Empty if embedded."""

    def read_merge_links(self, shard: int) -> dict[str, bytes]:
        """Return the encoded `MergeLink` of each user of `shard` who has one."""

    def read_model_revisions(self) -> dict[str, str]:
        """Return the revision of each trained model, by name."""

    def read_model(self, name: str) -> bytes:
        """Return a serialized model. `name` must be a key of `read_model_revisions`."""

    def save_model(self, name: str, revision: str, data: bytes) -> None:
        """Store a serialized model and its revision atomically, replacing any named `name`."""


def check_generation(store: Store, expected_generation: str) -> None:
    """Reject a result that was computed from a deployment that a load has since replaced.

    Raises:
        StreamerError: `store.generation` is not `expected_generation`.
    """
    if store.generation != expected_generation:
        raise StreamerError(
            "the deployment was replaced by a load during this call, so the result was discarded: "
            "run it again"
        )


def get_format(settings: Settings) -> int:
    """Return the lowest format version that can hold a deployment, so that older readers can."""
    is_basic = (
        not settings.is_recent and settings.mapping.is_native and settings.aggregate == LATEST
    )
    return FIRST_FORMAT if is_basic else FORMAT


def check_format(version: int, location: str) -> None:
    """Reject data that a newer version of streamer wrote.

    Args:
        version: The format version of the data.
        location: The name of the data in the error message, such as its path.

    Raises:
        StreamerError: `version` is greater than `FORMAT`.
    """
    if version > FORMAT:
        raise StreamerError(
            f"{location} has format {version}, and this version of streamer reads formats up to "
            f"{FORMAT}: upgrade it"
        )
