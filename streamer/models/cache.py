"""Loading of stored models, which are cached until they are retrained."""

import io
from typing import NamedTuple, Self
from weakref import WeakKeyDictionary

import msgspec
import numpy as np

from sharding.engine.state import Engine
from sharding.kernels.sparse import Rows
from streamer.errors import BadUsage, StreamerError
from streamer.formatting import format_timestamp, format_value
from streamer.models import registry, training
from streamer.models.defaults import LIVE_MODELS
from streamer.models.protocol import Model, Options
from streamer.models.training import SerializedModel
from streamer.stores.base import CorruptValueError, Store


class LoadedModel(NamedTuple):
    """A deserialized model, which is independent of any engine."""

    metadata: SerializedModel  # without the arrays
    model: Model
    options: Options

    @classmethod
    def from_serialized(cls, serialized: SerializedModel) -> Self:
        """Decode the arrays and construct the model.

        Raises:
            StreamerError: The model's class is unavailable, or its version differs.
        """
        model_class = registry.get_model_class(serialized.kind)
        if (
            serialized.format != training.FORMAT_VERSION
            or serialized.version != model_class.version
        ):
            raise StreamerError(
                f"the model {serialized.kind} was built by an incompatible version (format "
                f"{serialized.format}, model version {serialized.version}). Train it again."
            )
        options = registry.validate_model_options(serialized.kind, serialized.options)
        arrays = {name: np.load(io.BytesIO(data)) for name, data in serialized.arrays.items()}
        return cls(
            metadata=msgspec.structs.replace(serialized, arrays={}),
            model=model_class(arrays, options, len(serialized.items)),
            options=options,
        )


class _ValidatedRows(NamedTuple):
    original: Rows
    validated: Rows


class BoundModel:
    """A model, with the mapping between its item indexes and one engine's item codes.

    Attributes:
        model: The implementation.
        options: The options that it was trained with.
        kind: The name under which its class is registered.
        built: The time of training, in ISO 8601 format.
        latest: The time of the last event in the training data, in milliseconds.
        codes: The engine's item code for each of the model's item indexes.
    """

    def __init__(self, engine: Engine, loaded_model: LoadedModel) -> None:
        metadata = loaded_model.metadata
        self.model = loaded_model.model
        self.options = loaded_model.options
        self.kind = metadata.kind
        self.built_at = format_timestamp(metadata.built)
        self.last_event_ms = metadata.latest
        self.item_codes = engine.intern_items(metadata.items)
        self._item_indexes = training.build_item_index_map(engine, self.item_codes)
        self._similarities: _ValidatedRows | None = None

    def get_item_index(self, code: int) -> int:
        """Return the model's index for an engine's item code, or -1 for an unknown item."""
        return int(self._item_indexes[code]) if 0 <= code < len(self._item_indexes) else -1

    def project_ratings(self, ratings: Rows) -> Rows:
        """Convert ratings by the engine's item codes to the model's input."""
        new_item_count = ratings.width - len(self._item_indexes)
        if new_item_count > 0:
            self._item_indexes = np.pad(self._item_indexes, (0, new_item_count), constant_values=-1)
        return training.project_ratings(
            ratings, self._item_indexes, len(self.item_codes), self.options
        )

    def compute_scores(self, ratings: Rows) -> Rows:
        """Score the candidates of some users.

        Args:
            ratings: A row for each user, by the engine's item codes.

        Returns:
            Scores by the model's item indexes: a row for each user, or one row for all of them.

        Raises:
            StreamerError: The model returned any other number of rows.
        """
        scores = self.model.scores(self.project_ratings(ratings))
        if scores.height not in (1, ratings.height):
            raise StreamerError(
                f"the model {self.kind} returned {scores.height} rows of scores for "
                f"{ratings.height} users. It must return one row per user, or a single row."
            )
        return self._validate_scores(scores)

    def get_similarities(self) -> Rows:
        """Return each item's nearest items, by the model's item indexes.

        Raises:
            BadUsage: The model has no item similarities.
        """
        similarities = self.model.similarities()
        if similarities is None:
            raise _build_no_similarities_error(self.kind)
        # Validation reads the whole matrix, so repeat it only if the model returns another object.
        if self._similarities is None or self._similarities.original is not similarities:
            self._similarities = _ValidatedRows(similarities, self._validate_scores(similarities))
        return self._similarities.validated

    def _validate_scores(self, scores: Rows) -> Rows:
        """Convert the model's output to the dtypes of the kernels, which do not check bounds.

        Raises:
            ValueError: `scores` is not a valid CSR matrix over the model's items.
        """
        values = scores.values.astype(float, copy=False)
        return scores._replace(values=values, width=len(self.item_codes)).checked()


class _LoadedEntry(NamedTuple):
    revision: str
    model: LoadedModel


class _BoundEntry(NamedTuple):
    revision: str
    model: BoundModel


# Both are keyed by model name. They are separate because engines are replaced more often than
# models are retrained.
_loaded_models: dict[str, _LoadedEntry] = {}
_bound_models: WeakKeyDictionary[Engine, dict[str, _BoundEntry]] = WeakKeyDictionary()


def load_stored_model(engine: Engine, store: Store, name: str) -> BoundModel:
    """Return the current revision of a stored model, from the cache if possible.

    Args:
        engine: The engine to bind the model to.
        store: The store that contains the model.
        name: The name under which the model was stored.

    Raises:
        BadUsage: No model is stored under `name`.
        StreamerError: The stored model is corrupt or incompatible.
    """
    revisions = store.read_model_revisions()
    if name not in revisions:
        if name in LIVE_MODELS:  # only a query for similar items tries to load one
            raise _build_no_similarities_error(name)
        kinds = registry.list_model_kinds()
        if name in kinds:
            raise BadUsage(
                f"the model {name} is not trained. Run `streamer train {name}` (Recommender.train)."
            )
        valid_names = ", ".join(dict.fromkeys(["neighbours", *sorted(revisions), *kinds]))
        raise BadUsage(f"there is no model {format_value(name)}. Valid models: {valid_names}.")
    revision = revisions[name]
    entries = _bound_models.setdefault(engine, {})
    if name not in entries or entries[name].revision != revision:
        model = BoundModel(engine, _load_revision(store, name=name, revision=revision))
        entries[name] = _BoundEntry(revision, model)
    return entries[name].model


def build_transient_model(
    engine: Engine, kind: str, options: Options, at: int | None = None
) -> BoundModel:
    """Train a model without storing or caching it.

    Args:
        engine: An engine to which every shard is assigned.
        kind: The model's kind.
        options: An instance of the model's `options_type`.
        at: Train only on the events before this time, in milliseconds.

    Raises:
        StreamerError: The model rejects the data or the options.
    """
    data, last_event_ms = training.collect_training_data(engine, kind, options, at)
    serialized = training.build_model(kind, options, data, last_event_ms)
    return BoundModel(engine, LoadedModel.from_serialized(serialized))


def _build_no_similarities_error(kind: str) -> BadUsage:
    return BadUsage(f"the model {kind} has no similar items. Use an item or content model.")


def _load_revision(store: Store, *, name: str, revision: str) -> LoadedModel:
    entry = _loaded_models.get(name)
    if entry is None or entry.revision != revision:
        try:
            serialized = msgspec.msgpack.decode(store.read_model(name), type=SerializedModel)
            entry = _LoadedEntry(revision, LoadedModel.from_serialized(serialized))
        except (msgspec.DecodeError, ValueError, LookupError, EOFError) as error:
            raise CorruptValueError(f"the model {name} cannot be read. Train it again.") from error
        _loaded_models[name] = entry
    return entry.model
