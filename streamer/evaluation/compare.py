"""`evaluate`: comparison of models and settings on held-out ratings."""

import logging
import time
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from sharding.domain.arrays import Float64Array
from sharding.domain.catalogue import Item
from sharding.domain.constants import from_thousandths
from sharding.domain.settings import Settings
from sharding.kernels import sparse
from streamer.backends.base import Backend
from streamer.errors import BadUsage
from streamer.evaluation import dataset, holdout_split, metrics, plot
from streamer.evaluation.holdout_split import HoldoutSplit
from streamer.evaluation.model_spec import (
    ModelSpec,
    OneOrMoreStrings,
    build_model_specs,
    parse_model_spec,
)
from streamer.evaluation.replay import replay_ratings
from streamer.formatting import format_value
from streamer.models import batch_inference, cache, registry
from streamer.models.defaults import DEFAULT_HOLDOUT, LIVE_MODELS
from streamer.models.live import LiveModel
from streamer.results import Evaluation, Quality, Replay
from streamer.types import FilePath, ProgressCallback
from streamer.validation.options import MAX_ITEMS, parse_optional_date, validate_integer

logger = logging.getLogger("streamer")


class EvaluationRequest(NamedTuple):
    """The unvalidated arguments of `Recommender.evaluate` and of `streamer evaluate`."""

    ratings: Any = None
    items: Any = None
    columns: Any = None
    encoding: str | None = None
    model: OneOrMoreStrings = None
    groups: OneOrMoreStrings = None
    similarity: OneOrMoreStrings = None
    k: int = 5
    holdout: float | None = None
    at: object = None
    hit_rating: float | None = None
    replay: bool = False
    plot: FilePath | None = None
    item_columns: Any = None


class _Measurement(NamedTuple):
    label: str
    user_metrics: dict[str, Float64Array]  # the result of `compute_ranking_metrics`
    coverage: float
    elapsed_seconds: float


def evaluate_models(
    backend: Backend | None, request: EvaluationRequest, report: ProgressCallback
) -> Evaluation | Replay:
    """Split the ratings, run the comparison or the replay, and write the plot if requested.

    Args:
        backend: The source of the ratings if `request.ratings` is None. It is only read.
        request: The data, the models and the split.
        report: Receives the progress.

    Returns:
        A `Replay` if `request.replay` is set, otherwise an `Evaluation`.

    Raises:
        BadUsage: An argument is invalid, or the split leaves nothing to train on or to evaluate.
        BadInput: The ratings or the items cannot be read.
    """
    k = validate_integer(request.k, "k", 1, MAX_ITEMS)
    at = parse_optional_date(request.at)
    if at is not None and request.holdout is not None:
        raise BadUsage("--at (at=) and --holdout (holdout=) are mutually exclusive. Pass only one.")
    holdout = _validate_holdout(request.holdout)
    specs = build_model_specs(
        models=request.model, groups=request.groups, similarities=request.similarity
    )
    hit_threshold = dataset.parse_hit_rating(request.hit_rating)
    if request.plot is not None:
        plot.validate_plot_path(request.plot)

    report("Reading ratings", 0)
    settings, events, items = dataset.read_dataset(
        backend,
        request.ratings,
        columns=request.columns,
        encoding=request.encoding,
        items=request.items,
        item_columns=request.item_columns,
    )
    split = holdout_split.split_ratings(events, items, holdout, at, per_user=not request.replay)
    del events  # free its memory before training
    hit_threshold = dataset.resolve_hit_threshold(split, hit_threshold)

    result: Evaluation | Replay
    if request.replay:
        specs = specs or [parse_model_spec("neighbours")]
        result = replay_ratings(
            split, settings, specs, k=k, hit_threshold=hit_threshold, report=report
        )
    else:
        result = _compare_models(
            split, settings, specs, k=k, hit_threshold=hit_threshold, report=report
        )
    if request.plot is not None:
        plot.write_plot(result, request.plot)
    return result


def _validate_holdout(holdout: object) -> float:
    if holdout is None:
        return DEFAULT_HOLDOUT
    if not (isinstance(holdout, float) and 0 < holdout < 1):
        raise BadUsage(
            "--holdout (holdout=) must be between 0 and 1, such as 0.2, got "
            f"{format_value(holdout)}"
        )
    return holdout


def _build_default_specs(items: Sequence[Item]) -> list[ModelSpec]:
    """Return the neighbours and each built-in model that the catalogue supports."""
    kinds = ["neighbours", *LIVE_MODELS, *registry.BUILT_IN_MODELS]
    if not any(item.title or item.categories for item in items):
        kinds.remove("content")
    return [parse_model_spec(kind) for kind in kinds]


def _compare_models(
    split: HoldoutSplit,
    settings: Settings,
    requested_specs: Sequence[ModelSpec],
    *,
    k: int,
    hit_threshold: int,
    report: ProgressCallback,
) -> Evaluation:
    """Measure each of `requested_specs`, or the default ones, and rank them by mean nDCG."""
    relevant = holdout_split.select_events(split.held_out, split.held_out.value >= hit_threshold)
    test_users, relevant_rows = np.unique(relevant.user, return_inverse=True)
    is_training_item = np.bincount(split.training.item, minlength=len(relevant.items)) > 0
    filters = batch_inference.RankingFilters(k)

    measurements = []
    builder = None
    for spec in requested_specs or _build_default_specs(split.items):
        report_progress = partial(report, f"Evaluating {spec.label}")
        report_progress(0)
        # The other models can share any deployment, but the neighbours depend on its settings.
        if builder is None or spec.options is None:
            builder = holdout_split.create_store_builder(
                split.training, split.items, spec.apply_settings(settings)
            )
        engine = builder.engine
        start_seconds = time.perf_counter()
        user_codes = engine.intern_users(relevant.users)[test_users]
        item_codes = engine.intern_items(relevant.items)
        model: cache.BoundModel | LiveModel | None = None
        if spec.options is None:
            builder.find_neighbours()
        elif spec.kind in LIVE_MODELS:
            model = LiveModel(spec.kind)
        else:
            try:
                model = cache.build_transient_model(engine, spec.kind, spec.options)
            except BadUsage as error:
                if requested_specs:
                    raise
                logger.warning("Skipped the model %s: %s", spec.label, error)
                continue
        lists = batch_inference.rank_items_for_users(
            engine, model, user_codes, at=None, filters=filters, progress=report_progress
        )
        elapsed_seconds = time.perf_counter() - start_seconds

        relevant_items = sparse.build_from_pairs(
            relevant_rows, item_codes[relevant.item], len(user_codes), len(engine.items)
        )
        is_listed = lists.column_counts()[item_codes[is_training_item]] > 0
        measurements.append(
            _Measurement(
                label=spec.label,
                user_metrics=metrics.compute_ranking_metrics(lists, relevant_items, k),
                coverage=float(is_listed.mean()),
                elapsed_seconds=elapsed_seconds,
            )
        )

    measurements.sort(key=lambda measurement: -measurement.user_metrics["ndcg"].mean())
    best = measurements[0]
    return Evaluation(
        k=k,
        split=split.description,
        hit_rating=from_thousandths(hit_threshold),
        trained_on=split.training.size,
        held_out=split.held_out.size,
        users=len(test_users),
        best=best.label,
        results=[_summarize_measurement(measurement, best=best) for measurement in measurements],
    )


def _summarize_measurement(measurement: _Measurement, *, best: _Measurement) -> Quality:
    """Average the metrics over users, and run a paired test of the nDCG against `best`."""
    user_metrics = measurement.user_metrics
    means = {name: float(values.mean()) for name, values in user_metrics.items()}
    margins = {
        name: metrics.compute_margin_of_error(values) for name, values in user_metrics.items()
    }
    ndcg_deficits = best.user_metrics["ndcg"] - user_metrics["ndcg"]
    return Quality(
        model=measurement.label,
        **means,
        coverage=measurement.coverage,
        margins=margins,
        rivals_best=bool(ndcg_deficits.mean() <= metrics.compute_margin_of_error(ndcg_deficits)),
        seconds=round(measurement.elapsed_seconds, 3),
    )
