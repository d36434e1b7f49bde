"""Training of a model on an engine's ratings, and the serialized form of the result."""

import io
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
import numpy as np

from sharding.domain.arrays import Int32Array, NumericArray
from sharding.domain.catalogue import Item
from sharding.domain.constants import END_OF_TIME, UNDATED
from sharding.engine import queries
from sharding.engine.state import Engine
from sharding.kernels import sparse
from sharding.kernels.sparse import Rows
from streamer.clock import get_time_ms
from streamer.models import eligibility, registry
from streamer.models.protocol import Options, Training
from streamer.validation.scalars import parse_rating

FORMAT_VERSION = 1


class SerializedModel(msgspec.Struct):
    """A trained model, as it is stored in MessagePack.

    Attributes:
        format: The `FORMAT_VERSION` of this structure.
        kind: The name under which the model class is registered.
        version: The `version` of the model class.
        options: The training options by name.
        built: The time of training, in milliseconds.
        latest: The time of the last event in the training data, in milliseconds.
        ratings: The number of ratings in the training data.
        items: The item ids, by the model's item index.
        arrays: The result of `Model.train`, in NumPy's .npy format without pickle.
    """

    format: int = msgspec.field(name="format")
    kind: str = msgspec.field(name="kind")
    version: int = msgspec.field(name="version")
    options: dict[str, Any] = msgspec.field(name="options")
    built: int = msgspec.field(name="built")
    latest: int = msgspec.field(name="latest")
    ratings: int = msgspec.field(name="ratings")
    items: list[str] = msgspec.field(name="items")
    arrays: dict[str, bytes] = msgspec.field(name="arrays")


class TrainingInput(NamedTuple):
    """The result of `collect_training_data`."""

    data: Training
    last_event_ms: int


def collect_training_data(
    engine: Engine,
    kind: str,
    options: Options,
    at: int | None,
    progress: Callable[[float], object] = lambda fraction: None,
) -> TrainingInput:
    """Copy the ratings and the catalogue that a model is trained on.

    Args:
        engine: An engine to which every shard is assigned.
        kind: The model's kind. A model that does not learn from ratings receives none.
        options: Supplies `min_rating`.
        at: Use only the events before this time, in milliseconds. None uses all events.
        progress: Passed on to the model, which calls it with the completed fraction.

    Returns:
        The training data, and the time of the last event that it reflects.
    """
    users = np.empty(0, np.int32)
    if registry.get_model_class(kind).learns_from_ratings:
        engine.load_all_histories()
        users = engine.get_owned_users()
    before = END_OF_TIME if at is None else at
    ratings, last_event_ms = _read_ratings(engine, users, before)

    catalogue_items = engine.catalogue.items
    is_included = ratings.column_counts() > 0
    is_included[engine.items.find_codes(list(catalogue_items))] = True
    sorted_codes = engine.items.get_sorted_codes()
    item_codes = sorted_codes[is_included[sorted_codes]]
    item_ids = engine.items.get_ids(item_codes)
    items = [catalogue_items.get(item_id) or Item(item_id) for item_id in item_ids]

    ratings = project_ratings(
        ratings, build_item_index_map(engine, item_codes), len(items), options
    )
    ratings = sparse.filter_rows_by_length(ratings, 1)
    return TrainingInput(Training(ratings, items, progress), last_event_ms)


def build_model(kind: str, options: Options, data: Training, last_event_ms: int) -> SerializedModel:
    """Train and serialize a model. This needs no access to the engine.

    Args:
        kind: The model's kind.
        options: An instance of the model's `options_type`.
        data: From `collect_training_data`.
        last_event_ms: From `collect_training_data`.

    Raises:
        StreamerError: The model rejects the data or the options.
    """
    model_class = registry.get_model_class(kind)
    arrays = model_class.train(data, options)

    # Score one user now, so that a model that cannot serve never replaces a stored one, and so that
    # the first query finds these kernels compiled.
    model = model_class(arrays, options, len(data.items))
    model.scores(sparse.slice_rows(data.ratings, 0, 1))
    eligibility.warm_up_kernel()

    return SerializedModel(
        format=FORMAT_VERSION,
        kind=kind,
        version=model_class.version,
        options=msgspec.to_builtins(options),
        built=get_time_ms(),
        latest=last_event_ms,
        ratings=len(data.ratings.values),
        items=[item.item for item in data.items],
        arrays={name: _encode_array(array) for name, array in arrays.items()},
    )


def build_item_index_map(engine: Engine, item_codes: Int32Array) -> Int32Array:
    """Return, for each of the engine's item codes, its index in `item_codes`, or -1."""
    item_indexes = np.full(len(engine.items), -1, np.int32)
    item_indexes[item_codes] = np.arange(len(item_codes))
    return item_indexes


def project_ratings(ratings: Rows, item_indexes: Int32Array, width: int, options: Options) -> Rows:
    """Convert an engine's ratings to a model's input.

    Args:
        ratings: A column for each of the engine's item codes.
        item_indexes: The result of `build_item_index_map`.
        width: The number of items in the model.
        options: Supplies `min_rating`.

    Returns:
        The ratings by the model's item indexes, without unknown items and low ratings.
    """
    ratings = ratings._replace(columns=item_indexes[ratings.columns], width=width)
    is_included = ratings.columns >= 0
    if options.min_rating is not None:
        is_included &= ratings.values >= parse_rating(options.min_rating)
    return sparse.filter_entries(ratings, is_included)


def _read_ratings(engine: Engine, users: Int32Array, before: int) -> tuple[Rows, int]:
    """Return the users' ratings as of `before`, and the time of the last event they reflect."""
    ratings, times = queries.get_ratings_as_of(engine, users, before)
    last_rating_ms = int(times.max(initial=UNDATED))
    # Removals are events too. The engine keeps only the time of each user's last rewrite, so if
    # that is at or after `before`, assume that another one occurred just before it.
    last_rewrite_ms = int(engine.get_rewrite_times(users).max(initial=UNDATED))
    return ratings, max(last_rating_ms, min(last_rewrite_ms, before - 1))


def _encode_array(array: NumericArray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return buffer.getvalue()
