"""`train`: building a model from a deployment's ratings and storing it."""

import secrets
from collections.abc import Mapping
from functools import partial
from typing import Any

import msgspec

from streamer.backends.base import Backend
from streamer.clock import get_time_ms
from streamer.config import validate_name
from streamer.errors import BadUsage
from streamer.formatting import format_timestamp, format_value
from streamer.models import live, registry
from streamer.models.cache import LoadedModel
from streamer.models.defaults import LIVE_MODELS
from streamer.models.training import SerializedModel, build_model, collect_training_data
from streamer.results import Trained
from streamer.types import ProgressCallback
from streamer.validation.options import parse_optional_date

REVISION_BYTES = 8
RESERVED_NAMES = ("neighbours", "none")  # values of `Answer.source`


def train_model(
    backend: Backend,
    kind: str,
    *,
    name: str | None,
    at: object,
    option_values: Mapping[str, Any],
    progress: ProgressCallback,
) -> Trained:
    """Train a model and store it, replacing any model of the same name.

    A live model needs no training, so nothing is stored for it.

    Args:
        backend: The deployment that provides the ratings and stores the model.
        kind: A registered kind of model.
        name: The name to store it under. None means `kind`.
        at: Use only the ratings dated before this time. None uses all of them.
        option_values: The model's unvalidated options. None selects an option's default.
        progress: Receives progress updates.

    Returns:
        A summary of the stored model.

    Raises:
        BadUsage: The kind, the name, the date or an option is invalid, or the model is empty.
        StreamerError: A load replaced the deployment during training.
    """
    options = registry.validate_model_options(kind, option_values)
    before = parse_optional_date(at)
    name = kind if name is None else _validate_model_name(name, kind)
    if kind in LIVE_MODELS:
        return _describe_live_model(backend, kind, name=name, before=before)
    progress("Reading ratings", 0)
    with backend.open_read_session() as (engine, store):
        generation = store.generation
        training_data, latest_time = collect_training_data(
            engine, kind, options, before, partial(progress, "Training")
        )
        # Until a deployment has its first rating, an empty model is the correct result.
        learns_from_ratings = registry.get_model_class(kind).learns_from_ratings
        allows_empty_model = learns_from_ratings and not engine.count_item_ratings().any()
    # Training runs outside the session, so that it does not block writers.
    model = build_model(kind, options, training_data, latest_time)
    if not allows_empty_model:
        _validate_not_empty(model, before)
    progress("Storing the model", 0)
    encoded_model = msgspec.msgpack.encode(model)
    backend.save_model(name, secrets.token_hex(REVISION_BYTES), encoded_model, generation)
    return Trained(
        name=name,
        model=kind,
        options=model.options,
        built=format_timestamp(model.built),
        items=len(model.items),
        ratings=model.ratings,
        bytes=len(encoded_model),
    )


def _describe_live_model(backend: Backend, kind: str, *, name: str, before: int | None) -> Trained:
    """Return an empty summary, or raise `BadUsage` if `name` would not select the live model."""
    if name != kind or before is not None:
        raise BadUsage(
            f"the model {kind} is live and stores nothing, so --as (as_=) and --at (at=) do not "
            f"apply. Query it with `streamer top5 USER --model {kind} --at DATE`."
        )
    with backend.open_store_session() as store:
        if not live.find_live_model(store, kind):
            raise BadUsage(
                f"a model that was stored with --as (as_=) {kind} hides the live model {kind}. "
                "Run `streamer load --replace` to discard the stored models."
            )
    built = format_timestamp(get_time_ms())
    return Trained(name=kind, model=kind, options={}, built=built, items=0, ratings=0, bytes=0)


def _validate_not_empty(serialized: SerializedModel, before: int | None) -> None:
    """Raise `BadUsage`, naming the non-default options, if the model can recommend nothing."""
    loaded = LoadedModel.from_serialized(serialized)
    lacks_ratings = loaded.model.learns_from_ratings and not serialized.ratings
    if not lacks_ratings and not loaded.model.is_empty():
        return
    changed_options = registry.format_changed_options(loaded.options)
    if before is not None:
        changed_options.append(f"--at (at=) {format_timestamp(before)}")
    raise BadUsage(
        f"the model {serialized.kind} would be empty with "
        f"{', '.join(changed_options) or 'the default options'}, so it was not stored. "
        "Use less restrictive options, or add data."
    )


def _validate_model_name(name: str, kind: str) -> str:
    validate_name(name, "--as (as_=)")
    # A stored model may hide a live one, because earlier releases allowed those names.
    reserved_names = {*RESERVED_NAMES, *registry.list_model_kinds()} - {*LIVE_MODELS}
    if name != kind and name in reserved_names:
        raise BadUsage(f"--as (as_=): the name {format_value(name)} is reserved. Use another name.")
    return name
