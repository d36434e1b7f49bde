"""`tune`: a choice of neighbour settings and of a model, by a replay of the user's own ratings.

The replayed ratings form two periods. The choice depends only on the first, so the hit rates of the
second are not inflated by it.
"""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from sharding.domain.arrays import Float64Array, Int32Array, Int64Array
from sharding.domain.constants import MIN_RATING_VALUE, UNDATED, from_thousandths
from sharding.domain.events import Events
from sharding.domain.settings import DEFAULT_SETTINGS, FIXED_SETTINGS, RECENT, Settings
from streamer.backends.base import Backend
from streamer.errors import BadUsage
from streamer.evaluation import dataset, holdout_split, plot
from streamer.evaluation.holdout_split import HoldoutSplit
from streamer.evaluation.metrics import compute_margin_of_error
from streamer.evaluation.model_spec import ModelSpec, group_by_settings, parse_model_spec
from streamer.evaluation.replayer import Replayer, sample_queries, sort_held_out
from streamer.evaluation.tuning_result import Estimate, Period, Trial, Tuning
from streamer.formatting import format_timestamp
from streamer.operations.refresh import refresh_neighbours
from streamer.types import FilePath, ProgressCallback
from streamer.validation.options import MAX_ITEMS, validate_integer

logger = logging.getLogger("streamer")

CANDIDATE_SETTINGS = (
    DEFAULT_SETTINGS,
    Settings(similarity=RECENT, groups="3x8,7x3,20x1"),
    Settings(similarity=RECENT, groups="10x8,40x3,150x1"),
    FIXED_SETTINGS,
)
CANDIDATE_MODELS = ("sequence", "trending", "item", "popular")

REPLAYED_FRACTION = 0.4  # of the ratings, for both periods together
MAX_REPLAYED_RATINGS = 400_000
MAX_SELECTION_QUERIES = 6000  # enough to detect a gain of about 0.01 in the hit rate
MAX_TEST_QUERIES = 3000
MIN_QUERIES = 50  # in each period


class TuningRequest(NamedTuple):
    """The unvalidated arguments of `Recommender.tune` and of `streamer tune`."""

    ratings: Any = None
    columns: Any = None
    encoding: str | None = None
    k: int = 5
    hit_rating: float | None = None
    apply: bool = False
    plot: FilePath | None = None


class _PeriodHits(NamedTuple):
    """The outcome of the queries of one period."""

    users: Int32Array  # by query
    hits_by_label: dict[str, Float64Array]  # by query: 1 if the list had the item, otherwise 0

    def estimate_hit_rate(self, label: str) -> Estimate:
        return self._estimate_mean(self.hits_by_label[label])

    def estimate_gain(self, label: str, baseline: str) -> Estimate:
        return self._estimate_mean(self.hits_by_label[label] - self.hits_by_label[baseline])

    def choose_label(self, labels: Sequence[str], baseline: str) -> str:
        """Return the best of the `labels` that significantly beat `baseline`, or `baseline`."""
        gains = {label: self.estimate_gain(label, baseline) for label in labels}
        winners = [label for label, gain in gains.items() if gain.value > gain.margin]
        return max(winners, key=lambda label: gains[label].value, default=baseline)

    def _estimate_mean(self, values: Float64Array) -> Estimate:
        return Estimate(float(values.mean()), margin=compute_margin_of_error(values, self.users))


def tune_deployment(backend: Backend, request: TuningRequest, report: ProgressCallback) -> Tuning:
    """Replay the ratings over the candidates, choose, and apply or plot the result if requested.

    Args:
        backend: Gives the current settings, and the ratings if `request.ratings` is None.
        request: The data and the options.
        report: Receives the progress.

    Returns:
        The choice, and each candidate's hit rates.

    Raises:
        BadUsage: An argument is invalid, the ratings are undated or too few, or `request.apply`
            could replace the lists of a neighbours file.
        BadInput: The ratings cannot be read.
    """
    k = validate_integer(request.k, "k", 1, MAX_ITEMS)
    hit_threshold = dataset.parse_hit_rating(request.hit_rating)
    if request.plot is not None:
        plot.validate_plot_path(request.plot)
    with backend.open_read_session() as (engine, _):
        settings = engine.settings
    _check_neighbours_file(settings, apply=request.apply)

    report("Reading ratings", 0)
    split = _split_dataset(
        dataset.read_dataset(
            backend, request.ratings, columns=request.columns, encoding=request.encoding
        )
    )
    hit_threshold = dataset.resolve_hit_threshold(split, hit_threshold)
    tuning = _compare_candidates(split, settings, k=k, hit_threshold=hit_threshold, report=report)

    if request.plot is not None:
        plot.write_plot(tuning, request.plot)
    best = tuning.best_settings
    if request.apply and best != tuning.current:
        refresh_neighbours(backend, groups=best.groups, similarity=best.similarity, progress=report)
        tuning.applied = True
    return tuning


def _check_neighbours_file(settings: Settings, *, apply: bool) -> None:
    """Reject `apply`, or else log a warning, if the lists may come from a neighbours file."""
    # A store does not record the source of its lists, but `load` sets this policy for a file.
    if settings.is_recent or settings.renew != "never":
        return
    cause = "the deployment has renew=never, so its neighbour lists may come from --neighbours-file"
    if apply:
        raise BadUsage(
            f"{cause}, and --apply (apply=True) would discard them. Run `streamer tune` without "
            "it, and then the `streamer refresh` command that it prints."
        )
    logger.warning(
        "Note: %s. The current settings are measured with %s neighbours instead, and `refresh` "
        "would discard such lists.",
        cause,
        settings.similarity,
    )


def _split_dataset(data: dataset.Dataset) -> HoldoutSplit:
    """Hold out the ratings of both periods, in time order."""
    events = data.events
    times = events.time[events.value >= MIN_RATING_VALUE]
    if not len(times):
        raise BadUsage("there are no ratings to tune on. Load some, or pass RATINGS (ratings=).")
    dated_times = times[times > UNDATED]
    if not len(dated_times) or dated_times.min() == dated_times.max():
        raise BadUsage(
            "tune replays the ratings in time order, but they have no times, or all the same. "
            "Compare models with `streamer evaluate` (Recommender.evaluate) instead."
        )
    replayed_count = min(int(REPLAYED_FRACTION * len(times)), MAX_REPLAYED_RATINGS)
    cutoff_index = min(len(times) - replayed_count, len(times) - 1)
    cutoff_ms = max(int(np.partition(times, cutoff_index)[cutoff_index]), int(times.min()) + 1)
    try:
        split = holdout_split.split_ratings(events, data.items, 0, at=cutoff_ms, per_user=False)
    except BadUsage:  # its message names options of `evaluate`
        raise BadUsage(
            "there are too few ratings to tune on: the latest ones only repeat or remove earlier "
            "ones. Keep the current settings until there are more."
        ) from None
    return sort_held_out(split)


def _sample_periods(events: Events, hit_threshold: int) -> list[Int64Array]:
    """Return the indexes of the queried events of the selection period and of the test period."""
    relevant_indexes = np.flatnonzero(events.value >= hit_threshold)
    times = events.time[relevant_indexes]
    test_start = np.searchsorted(times, max(times[len(times) // 2], times[0] + 1))
    periods = np.split(relevant_indexes, [test_start])
    if min(map(len, periods)) < MIN_QUERIES:
        raise BadUsage(
            f"there are too few ratings to tune on: each of two periods needs {MIN_QUERIES} "
            f"ratings of {from_thousandths(hit_threshold)} or more, got {len(periods[0])} and "
            f"{len(periods[1])}. Keep the current settings until there are more, or decrease "
            "--hit-rating (hit_rating=)."
        )
    return list(map(sample_queries, periods, [MAX_SELECTION_QUERIES, MAX_TEST_QUERIES]))


def _build_specs(current_settings: Settings) -> list[ModelSpec]:
    """Return the distinct candidates, starting with the current settings."""
    texts = [
        f"neighbours similarity={settings.similarity} groups={settings.groups}"
        for settings in (current_settings, *CANDIDATE_SETTINGS)
    ]
    return [parse_model_spec(text) for text in dict.fromkeys([*texts, *CANDIDATE_MODELS])]


def _compare_candidates(
    split: HoldoutSplit, settings: Settings, *, k: int, hit_threshold: int, report: ProgressCallback
) -> Tuning:
    events = split.held_out
    selection_indexes, test_indexes = _sample_periods(events, hit_threshold)
    selection = _PeriodHits(events.user[selection_indexes], {})
    test = _PeriodHits(events.user[test_indexes], {})
    specs = _build_specs(settings)
    completed_count = 0

    def report_replay(spec_count: int, fraction: float) -> None:
        report("Replaying", (completed_count + fraction * spec_count) / len(specs))

    for spec_settings, shared_specs in group_by_settings(specs, settings):
        report_replay(0, 0)
        replayer = Replayer(split, spec_settings, list_size=k)
        progress = partial(report_replay, len(shared_specs))
        for period, indexes in ((selection, selection_indexes), (test, test_indexes)):
            period.hits_by_label.update(
                _replay_period(replayer, shared_specs, indexes, k, progress)
            )
        completed_count += len(shared_specs)

    current = specs[0].label
    trials = {
        spec.label: Trial(
            label=spec.label,
            model=spec.kind,
            similarity=spec.setting_overrides.get("similarity"),
            groups=spec.setting_overrides.get("groups"),
            selection=selection.estimate_hit_rate(spec.label),
            test=test.estimate_hit_rate(spec.label),
            gain=test.estimate_gain(spec.label, baseline=current),
        )
        for spec in specs
    }
    settings_labels = [spec.label for spec in specs if spec.kind == "neighbours"]
    best_settings = selection.choose_label(settings_labels, baseline=current)
    best = selection.choose_label(CANDIDATE_MODELS, baseline=best_settings)
    return Tuning(
        k=k,
        hit_rating=from_thousandths(hit_threshold),
        trained_on=split.training.size,
        selection=_describe_period(events, selection_indexes),
        test=_describe_period(events, test_indexes),
        current=trials[current],
        best_settings=trials[best_settings],
        best=trials[best],
        applied=False,
        results=sorted(trials.values(), key=lambda trial: -trial.selection.value),
    )


def _replay_period(
    replayer: Replayer,
    specs: Sequence[ModelSpec],
    query_indexes: Int64Array,
    k: int,
    progress: Callable[[float], object],
) -> dict[str, Float64Array]:
    """Train the models at the start of a period, and return each one's hits by query."""
    events = replayer.events
    replayer.apply_events_before(events.time[query_indexes[0]])
    list_functions = [replayer.create_list_function(spec) for spec in specs]
    hits = np.zeros((len(specs), len(query_indexes)))
    for column, index in enumerate(query_indexes.tolist()):
        progress(index / events.size)
        replayer.apply_events_before(events.time[index])
        user = int(events.user[index])
        item_id = events.items[events.item[index]]
        hits[:, column] = [item_id in list_items(user, k) for list_items in list_functions]
    return {spec.label: spec_hits for spec, spec_hits in zip(specs, hits, strict=True)}


def _describe_period(events: Events, query_indexes: Int64Array) -> Period:
    return Period(
        start=format_timestamp(int(events.time[query_indexes[0]])),
        end=format_timestamp(int(events.time[query_indexes[-1]])),
        queries=len(query_indexes),
        users=len(np.unique(events.user[query_indexes])),
    )
