"""`load`: creating a deployment from ratings, from a snapshot, or empty."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import msgspec

from sharding.domain.catalogue import Item
from sharding.domain.input_mapping import InputMapping
from sharding.domain.settings import DEFAULT_SETTINGS, RECENT, SUM, Settings
from sharding.engine.event_processor import EventProcessor
from streamer import files
from streamer.backends.base import Backend
from streamer.backends.memory import MemoryBackend
from streamer.backends.sqlite import SqliteBackend
from streamer.config import MEMORY_STORE, ConnectionConfig
from streamer.errors import BadUsage
from streamer.formatting import format_count
from streamer.operations.catalogue_report import report_id_matches
from streamer.operations.snapshot import Snapshot, open_snapshot
from streamer.operations.store_builder import StoreBuilder, infer_groups
from streamer.stores.base import Store
from streamer.stores.erasures import Erasures, decode_erasure_time, is_erased_history
from streamer.stores.memory import MemoryStore
from streamer.stores.sqlite.store import SqliteStore
from streamer.types import FilePath, ProgressCallback
from streamer.validation.mapping_options import (
    MappingOptions,
    check_has_weights,
    separate_equal_weights,
)
from streamer.validation.options import DEFAULT_SHARDS, apply_overrides

logger = logging.getLogger("streamer")


@dataclass(frozen=True, kw_only=True)
class LoadSources:
    """The data to load, and how to parse it. `Recommender.load` documents the fields."""

    ratings: Any
    items: Any
    neighbours_file: Any
    snapshot: FilePath | None
    mapping: MappingOptions
    item_columns: Mapping[str, str] | str | None
    encoding: str | None
    bad_rows_path: FilePath | None  # receives the invalid rows; with None they are an error


@dataclass(frozen=True, kw_only=True)
class SettingOverrides:
    """The settings that the caller specified. None keeps the snapshot's value or the default."""

    groups: str | None
    similarity: str | None
    min_rating: float | None
    renew: str | None
    list_size: int | None
    shards: int | None
    aggregate: str | None

    def apply_to(self, settings: Settings) -> Settings:
        """Return `settings` with the overrides. Raises `BadUsage` if one is invalid."""
        return apply_overrides(settings, **asdict(self))


@dataclass(frozen=True, kw_only=True)
class LoadRequest:
    """The arguments of a load. `Recommender.load` documents the fields."""

    sources: LoadSources
    overrides: SettingOverrides
    topic: str | None
    source_topic: str | None
    schema_registry: str | None
    topic_start: object  # "earliest", "latest", a date, or None
    replace: bool
    clear_erasures: bool


def load_deployment(
    config: ConnectionConfig, request: LoadRequest, progress: ProgressCallback
) -> Backend:
    """Create a deployment. Every source is read and validated before anything is written.

    Args:
        config: The location of the new deployment.
        request: The data and the settings.
        progress: Receives progress updates.

    Returns:
        The open deployment.

    Raises:
        BadInput: A source or an argument is invalid.
        StreamerError: A deployment exists and `replace` is not set, or the store fails.
    """
    request.overrides.apply_to(Settings())  # reject an invalid setting before a long read
    if request.overrides.similarity == RECENT and request.sources.neighbours_file is not None:
        raise BadUsage(
            "--neighbours-file (neighbours_file=) gives fixed lists, which --similarity recent "
            '(similarity="recent") would replace. Pass only one of them.'
        )
    if config.is_cluster:
        return _load_cluster(config, request, progress)
    is_sharded = request.overrides.shards not in (None, 1)
    if request.topic or request.topic_start is not None or is_sharded:
        raise BadUsage(
            "--shards, --topic and --from (shards=, topic=, from_=) need a cluster. "
            "Set --store (store=) to a redis:// URL, or remove them."
        )
    if request.source_topic is not None or request.schema_registry is not None:
        raise BadUsage(
            "--source-topic and --schema-registry (source_topic=, schema_registry=) need a "
            "cluster. Set --store (store=) to a redis:// URL, or remove them."
        )
    if config.store == MEMORY_STORE:
        return _load_memory(request, progress)
    return _load_sqlite(Path(config.store), request, progress)


@dataclass(kw_only=True)
class _ParsedSources:
    """The validated content of a load's sources, ready to be written to a store."""

    settings: Settings
    snapshot: Snapshot | None
    ratings: files.RatingsReadResult | None
    items: list[Item]
    neighbours: files.NeighbourTable | None
    ignored_count: int
    progress: ProgressCallback

    def fill_store(self, store: Store, erasures: Erasures) -> EventProcessor:
        """Write everything to an empty store, except the data that `erasures` excludes."""
        builder = StoreBuilder(store, self.progress)
        builder.add_erasures(erasures)
        reuses_neighbours = self._can_reuse_neighbours()
        if self.snapshot is not None:
            builder.copy_store(self.snapshot.store, copy_neighbours=reuses_neighbours)
        item_changes = list(self.items)
        if self.ratings is not None:
            item_changes += self.ratings.items
            builder.add_events(self.ratings.events)
            self.ratings = None  # frees memory for the neighbour search
        builder.add_items(item_changes)
        if self.neighbours is not None:
            builder.add_neighbours(self.neighbours)
        elif not reuses_neighbours:
            builder.find_neighbours()
        if builder.dropped_rating_count:
            logger.warning(
                "Dropped %s of forgotten users. To load them, pass --clear-erasures "
                "(clear_erasures=True).",
                format_count(builder.dropped_rating_count, "rating"),
            )
        if builder.returned_user_count:
            logger.warning(
                "Loaded the ratings of %s that are dated after the erasure.",
                format_count(builder.returned_user_count, "forgotten user"),
            )
        return builder.finish_build()

    def _can_reuse_neighbours(self) -> bool:
        """Return whether a snapshot's neighbour lists were computed with the new settings."""
        return (
            self.snapshot is not None
            and self.snapshot.settings.groups == self.settings.groups
            and self.snapshot.settings.similarity == self.settings.similarity
            and self.snapshot.settings.aggregate == self.settings.aggregate
        )


def _load_cluster(
    config: ConnectionConfig, request: LoadRequest, progress: ProgressCallback
) -> Backend:
    # Deferred for start-up time: an embedded load does not need the cluster's clients.
    from streamer.backends.cluster.input_plan import InputRequest
    from streamer.backends.cluster.loader import ClusterLoader

    with (
        closing(ClusterLoader(config, request.replace)) as loader,
        _parse_sources(request, progress) as parsed,
    ):
        settings = parsed.settings
        input_checkpoint = parsed.snapshot.input_checkpoint if parsed.snapshot else None
        if request.overrides.shards is None and settings.shards == 1 and input_checkpoint is None:
            settings = apply_overrides(settings, shards=DEFAULT_SHARDS)
        input_request = InputRequest(
            topic=request.topic,
            source_topic=request.source_topic,
            schema_registry=request.schema_registry,
            start=request.topic_start,
        )
        return loader.create_deployment(
            settings,
            parsed.fill_store,
            input_checkpoint,
            input_request,
            clear_erasures=request.clear_erasures,
            ignored_count=parsed.ignored_count,
        )


def _load_memory(request: LoadRequest, progress: ProgressCallback) -> Backend:
    with _parse_sources(request, progress) as parsed:
        store = MemoryStore(apply_overrides(parsed.settings, shards=1))
        backend = MemoryBackend(store, parsed.fill_store(store, {}))
        backend.add_ignored_count(parsed.ignored_count)
        return backend


def _load_sqlite(path: Path, request: LoadRequest, progress: ProgressCallback) -> Backend:
    if os.path.exists(path) and not request.replace:  # fail before a long read
        with closing(SqliteStore(path)) as store:
            store.check_not_loaded()
    with (
        _parse_sources(request, progress) as parsed,
        _open_target_store(path) as store,
        store.open_transaction(write=True),
    ):
        if not request.replace:
            store.check_not_loaded()
        keeps_erasures = store.is_loaded() and not request.clear_erasures
        tombstones = store.get_tombstones() if keeps_erasures else {}
        erasures = {
            key: decode_erasure_time(tombstone)
            for key, tombstone in tombstones.items()
            if is_erased_history(tombstone)
        }
        store.create_tables(apply_overrides(parsed.settings, shards=1))
        processor = parsed.fill_store(store, erasures)
        store.index_fans()
        if parsed.ignored_count:
            store.add_ignored_count(parsed.ignored_count)
    backend = SqliteBackend(store, processor)
    backend.vacuum_store()
    return backend


@contextmanager
def _open_target_store(path: Path) -> Iterator[SqliteStore]:
    """Open or create `path`. If the block fails, close the store, and delete it if it is new."""
    existed = os.path.exists(path)
    store = SqliteStore(path)
    try:
        yield store
    except BaseException:
        is_unused = not existed and not store.is_loaded()
        store.close()
        if is_unused:
            path.unlink()
        raise


@contextmanager
def _parse_sources(request: LoadRequest, progress: ProgressCallback) -> Iterator[_ParsedSources]:
    """Read and validate every source. A snapshot stays open until the block ends."""
    sources = request.sources
    with ExitStack() as stack:
        snapshot = None
        if sources.snapshot is not None:
            if sources.ratings is not None or sources.neighbours_file is not None:
                raise BadUsage(
                    "--snapshot (snapshot=) contains ratings and neighbours, so it cannot be "
                    "combined with ratings or --neighbours-file (neighbours_file=)"
                )
            snapshot = stack.enter_context(open_snapshot(Path(sources.snapshot)))
        settings = snapshot.settings if snapshot else DEFAULT_SETTINGS
        mapping = sources.mapping.apply_to(settings.mapping)
        check_has_weights(mapping)
        if (request.overrides.aggregate or settings.aggregate) == SUM:
            mapping = separate_equal_weights(mapping)
        ratings = _read_ratings(sources, mapping, progress)
        items = _read_catalogue(sources, ratings)
        settings = msgspec.structs.replace(
            settings, mapping=ratings.mapping if ratings else mapping
        )
        neighbours = None
        if sources.neighbours_file is not None:
            neighbours = files.read_neighbours(sources.neighbours_file, encoding=sources.encoding)
            groups = infer_groups(neighbours) if request.overrides.groups is None else None
            settings = apply_overrides(settings, renew="never", groups=groups)
        parsed = _ParsedSources(
            settings=request.overrides.apply_to(settings),
            snapshot=snapshot,
            ratings=ratings,
            items=items,
            neighbours=neighbours,
            ignored_count=ratings.ignored_count if ratings else 0,
            progress=progress,
        )
        del ratings  # this frame stays alive, and must not prevent `fill_store` from freeing them
        yield parsed


def _read_ratings(
    sources: LoadSources, mapping: InputMapping, progress: ProgressCallback
) -> files.RatingsReadResult | None:
    if sources.ratings is None:
        return None
    progress("Reading ratings", 0)
    ratings = files.read_ratings(
        sources.ratings,
        mapping=mapping,
        encoding=sources.encoding,
        bad_rows=sources.bad_rows_path,
    )
    if isinstance(sources.ratings, str | os.PathLike) and logger.isEnabledFor(logging.INFO):
        for line in ratings.format_summary():
            logger.info("%s", line)
    return ratings


def _read_catalogue(sources: LoadSources, ratings: files.RatingsReadResult | None) -> list[Item]:
    if sources.items is None:
        if sources.item_columns is not None:
            raise BadUsage("--item-columns (item_columns=) requires --items (items=)")
        return []
    bad_rows_path = sources.bad_rows_path
    if bad_rows_path is not None and ratings is not None and ratings.skipped_count:
        # That file already contains the invalid rows of the ratings.
        bad_rows_path = Path(bad_rows_path)
        bad_rows_path = bad_rows_path.with_stem(f"{bad_rows_path.stem}-items")
    items = files.read_items(
        sources.items,
        columns=sources.item_columns,
        encoding=sources.encoding,
        bad_rows=bad_rows_path,
        columns_flag="--item-columns",
    )
    if ratings is not None:
        report_id_matches(items, ratings.events.items)
    return items
