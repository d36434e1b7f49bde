"""The interface between the operations and a deployment: in memory, on a file or in a cluster."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:  # reading a stored list must not import numpy, numba or kafka
    from sharding.domain.catalogue import Item
    from sharding.domain.events import Events
    from sharding.domain.input_mapping import InputMapping
    from sharding.domain.query import Answer, Query
    from sharding.domain.settings import Settings
    from sharding.engine.fallback import ItemScores
    from sharding.engine.neighbour_lists import NeighbourList
    from sharding.engine.state import Engine
    from streamer.config import ConnectionConfig, SourceTopic
    from streamer.kafka.topics import InputCheckpoint
    from streamer.results import ShardStatus
    from streamer.stores.base import Store
    from streamer.types import FilePath


class BackendTraits(NamedTuple):
    """The properties of a backend that its callers adapt to.

    Attributes:
        has_local_reads: Whether `read_stored_answers` does no network I/O, so that an event
            loop may call it.
        defers_list_storage: Whether a write leaves the changed lists unstored until `wait`.
        description: The backend's name in messages: "the cluster" or "the store".
    """

    has_local_reads: bool
    defers_list_storage: bool
    description: str


class BackendStatistics(NamedTuple):
    """The size and state of a deployment.

    Attributes:
        settings: The current settings.
        items: The number of items that have a rating.
        ratings: The number of current ratings.
        rejected: The number of input records that were dead-lettered.
        models: The names of the trained models, sorted.
        shards: The status of each shard.
        topic: The input topic, or None if the deployment is embedded.
        source: The topic that the deployment only reads, if any.
        ignored: The number of records that the mapping has ignored.
    """

    settings: Settings
    items: int
    ratings: int
    rejected: int
    models: list[str]
    shards: list[ShardStatus]
    topic: str | None = None
    source: SourceTopic | None = None
    ignored: int = 0


class Backend(Protocol):
    """An open deployment.

    Terms:
        Embedded: The engine runs in this process, in memory or on a SQLite file. A write is
            reflected in the lists when it returns.
        Cluster: Writes go to Kafka, and workers store the resulting lists in Redis. A write is
            reflected in the lists after `wait`.
        Stored list: A user's encoded recommendation list, which can be read without an engine.
        Generation: An identifier of the deployment's data that changes with each `load`.

    Every method is thread-safe and, unless it says otherwise, may block on a lock, the disk or
    the network. Every method may raise `Unavailable` if a server or a locked file does not
    respond in time, and `StreamerError` for any other failure of the storage.
    """

    traits: BackendTraits

    def write_events(self, events: Events | None, items: Sequence[Item]) -> None:
        """Write item changes and events, and block until they are durable.

        Args:
            events: Validated events, or None. Undated events get the time of the write.
            items: Catalogue entries to add or replace.
        """

    def get_mapping(self) -> InputMapping:
        """Return the mapping of the current generation."""

    def add_ignored_count(self, record_count: int) -> None:
        """Add to the number of records that the mapping has ignored, durably."""

    def execute_query(self, query: Query, timeout: float) -> Answer:
        """Answer any query, from a stored list if possible.

        Args:
            query: A validated query.
            timeout: The seconds to wait for a worker's reply. Unused if embedded.

        Raises:
            BadInput: The query names an unknown model or cannot apply to this catalogue.
            Unavailable: No worker replied to a dated query within `timeout`. A current list is
                then answered from the stored lists, as `degraded`.
        """

    def read_stored_answers(self, queries: Sequence[Query]) -> list[Answer | None]:
        """Answer queries from the current lists, without waiting for a writer or a worker.

        Returns:
            One entry per query: its answer, or None if it requires `execute_query`.
        """

    def score_fallback_items(self, engine: Engine) -> ItemScores:
        """Score the fallback items, by the codes of the engine of an open catalogue session."""

    def read_stored_lists(self) -> dict[str, bytes] | None:
        """Return every stored list by user id, or None if lists must come from the engine."""

    def open_read_session(self) -> AbstractContextManager[tuple[Engine, Store]]:
        """Open an engine that owns every shard and loads on demand, with its store.

        An embedded session blocks this backend's other calls. A cluster session blocks nothing,
        and may observe concurrent writes.

        Raises:
            StreamerError: A load replaced the cluster's deployment during the session.
        """

    def open_catalogue_session(self) -> AbstractContextManager[tuple[Engine, Store]]:
        """Open a cheaper session than `open_read_session`, whose engine may only be asked items.

        Catalogue sessions of one backend exclude each other.
        """

    def open_store_session(self) -> AbstractContextManager[Store]:
        """Open the store alone. In a cluster, this takes no lock."""

    def replace_neighbours(
        self,
        settings: Settings,
        users: list[str],
        erased_at: list[int],
        neighbour_lists: list[NeighbourList],
        generation: str,
    ) -> None:
        """Write the result of a refresh.

        Args:
            settings: The settings that the refresh used, which become the current ones.
            users: The ids of the users whose neighbours are replaced.
            erased_at: Per user, the time of the latest `forget` that the refresh saw. The list
                of a user who was forgotten since then is discarded.
            neighbour_lists: Per user, the new neighbours.
            generation: The generation that the refresh read.

        Raises:
            StreamerError: A load has replaced `generation`.
        """

    def save_model(self, name: str, revision: str, data: bytes, generation: str) -> None:
        """Store a trained model, replacing any of the same name.

        Args:
            name: The name that queries use.
            revision: An identifier that changes with each training.
            data: The serialized model.
            generation: The generation that the model was trained on.

        Raises:
            StreamerError: A load has replaced `generation`.
        """

    def get_statistics(self) -> BackendStatistics:
        """Return the deployment's counts and the status of its shards."""

    def read_dead_letters(self) -> list[dict[str, Any]]:
        """Return the rejected input records. An embedded backend raises on write, so has none."""

    def get_input_checkpoint(self) -> InputCheckpoint | None:
        """Return the input offsets before which every event is stored, or None if embedded."""

    def get_cluster_config(self) -> ConnectionConfig:
        """Return the configuration with which a worker connects to this deployment.

        Raises:
            BadUsage: The deployment is embedded.
        """

    def is_stored_at(self, path: FilePath) -> bool:
        """Return whether `path` is the file that contains this deployment. Never raises."""

    def warm_up(self) -> None:
        """Load or connect now what the first requests would otherwise wait for."""

    def wait(self, timeout: float | None) -> None:
        """Block until the stored lists reflect every earlier write.

        Args:
            timeout: The maximum seconds to block. With None, block while progress is possible.

        Raises:
            Unavailable: `timeout` expired, or a shard has no worker.
        """

    def close(self) -> None:
        """Release the connections. Every acknowledged write is already durable."""
