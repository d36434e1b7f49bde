"""Compare the hit rate of streamer's lists with that of implicit's, on a replayed ratings file.

python -m benchmarks.quality RATINGS --hit-rating 4 [--columns user=1,item=2,time=3]

docs/quality.md gives the method.
"""

import argparse
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from math import inf
from typing import Any, NamedTuple

import numpy as np
from implicit.utils import ParameterWarning
from threadpoolctl import threadpool_limits

from benchmarks.quality_baselines import MODEL_FACTORIES, RECENCY_HALF_LIVES, ImplicitBaseline
from sharding.domain.constants import MIN_RATING_VALUE, SCALE
from sharding.domain.events import Events
from streamer import Recommender, files
from streamer.evaluation.holdout_split import compute_tie_breakers, normalize_events, select_events
from streamer.evaluation.metrics import compute_margin_of_error
from streamer.evaluation.replayer import sample_queries

LOADED_FRACTION = 0.8
QUERY_COUNT = 5000
TRAINING_COUNT = 5  # of each implicit model: before the replay, and four times during it

Lists = list[list[str]]  # item ids, by query


class Workload(NamedTuple):
    """The ratings of a replay, and the ones that are preceded by a query."""

    events: Events  # in time order
    loaded_count: int
    query_indexes: list[int]

    def count_earlier_events(self, index: int) -> int:
        """Return the number of ratings that are dated strictly before the rating `index`."""
        return int(np.searchsorted(self.events.time, self.events.time[index]))

    def build_columns(self, start: int, stop: int) -> dict[str, Any]:
        """Return a range of the ratings as a source for `Recommender`."""
        events = self.events.take(slice(start, stop))
        return {
            "user": events.users,
            "item": events.items,
            "rating": (events.value / SCALE).tolist(),
            "time": (events.time / 1000).tolist(),
        }

    def mark_hits(self, lists: Lists) -> np.ndarray:
        """Return, for each query, 1 if its list has the item that is rated next, or else 0."""
        item_ids = [self.events.items[item] for item in self.events.item[self.query_indexes]]
        return np.array([item in items for item, items in zip(item_ids, lists, strict=True)], float)


def read_workload(path: str, columns: str | None, hit_rating: float) -> Workload:
    """Read the first rating of each (user, item) pair, and sample the queries."""
    events = normalize_events(files.read_ratings(path, columns=columns).events)
    events = select_events(events, events.value >= MIN_RATING_VALUE)
    events = select_events(events, np.lexsort((compute_tie_breakers(events), events.time)))
    _, first_rows = np.unique(np.column_stack([events.user, events.item]), True, axis=0)
    events = select_events(events, np.sort(first_rows))
    cutoff_ms = events.time[int(LOADED_FRACTION * events.size)]
    is_relevant = (events.time >= cutoff_ms) & (events.value >= hit_rating * SCALE)
    return Workload(
        events,
        loaded_count=int(np.searchsorted(events.time, cutoff_ms)),
        query_indexes=sample_queries(np.flatnonzero(is_relevant), QUERY_COUNT).tolist(),
    )


def replay_streamer(workload: Workload, models: Sequence[str], **options: Any) -> dict[str, Lists]:
    """Return the lists of each of `models`, from a deployment that is loaded with `options`."""
    events = workload.events
    lists = defaultdict[str, Lists](list)
    written_count = workload.loaded_count
    loaded = workload.build_columns(0, written_count)
    with Recommender.load(loaded, ":memory:", **options) as recommender:
        if "item" in models:
            recommender.train("item")
        for index in workload.query_indexes:
            earlier_count = workload.count_earlier_events(index)
            if earlier_count > written_count:
                recommender.rate_many(workload.build_columns(written_count, earlier_count))
                written_count = earlier_count
            for model in models:
                answer = recommender.top5(events.users[events.user[index]], model=model)
                lists[model].append([entry.item for entry in answer.items])
    return lists


def replay_implicit(
    workload: Workload, create_model: Callable[[], Any], fallback_lists: Lists
) -> dict[float, Lists]:
    """Return one model's lists by the half-life of the history's weights, which is inf for none."""
    baseline = ImplicitBaseline(create_model, workload.events)
    lists = defaultdict[float, Lists](list)
    for positions in np.array_split(np.arange(len(fallback_lists)), TRAINING_COUNT):
        for position in positions.tolist():
            index = workload.query_indexes[position]
            earlier_count = workload.count_earlier_events(index)
            if position == positions[0]:
                baseline.train_model(earlier_count)
            baseline.extend_histories(earlier_count)
            user = int(workload.events.user[index])
            for half_life in (inf, *RECENCY_HALF_LIVES):
                items = baseline.list_items(user, half_life, fallback_lists[position])
                lists[half_life].append(items)
    return lists


def print_hit_rate(workload: Workload, label: str, *variants: Lists) -> None:
    """Print the hit rate of the best of `variants`, with its 95% confidence interval."""
    hits = max(map(workload.mark_hits, variants), key=np.mean)
    margin = compute_margin_of_error(hits, workload.events.user[workload.query_indexes])
    print(f"{hits.mean():.3f} ±{margin:.3f}  {label}", flush=True)


def compare_recommenders(workload: Workload, hit_rating: float) -> None:
    """Print a hit rate for each of streamer's modes and models, and for each baseline."""
    lists = replay_streamer(workload, ["neighbours", "sequence", "trending", "popular"])
    for model, model_lists in lists.items():
        print_hit_rate(workload, f"--model {model}", model_lists)
    fixed_lists = replay_streamer(workload, ["neighbours"], similarity="cosine")
    print_hit_rate(workload, "--similarity cosine", *fixed_lists.values())

    with Recommender.load(store=":memory:") as recommender:
        loaded = workload.build_columns(0, workload.loaded_count)
        tuning = recommender.tune(loaded, hit_rating=hit_rating)
    settings = tuning.best_settings
    tuned_lists = replay_streamer(
        workload, [tuning.best.model], similarity=settings.similarity, groups=settings.groups
    )
    print_hit_rate(workload, f"tune, which picks {tuning.best.label}", *tuned_lists.values())

    for label, factories in MODEL_FACTORIES.items():
        runs = [replay_implicit(workload, factory, lists["trending"]) for factory in factories]
        print_hit_rate(workload, label, *(run[inf] for run in runs))
        weighted_lists = [run[half_life] for run in runs for half_life in RECENCY_HALF_LIVES]
        print_hit_rate(workload, f"{label}, latest ratings weighted up", *weighted_lists)


def main() -> None:
    """Run the comparison on the file on the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ratings")
    parser.add_argument("--hit-rating", type=float, default=1, help="the minimum rating of a hit")
    parser.add_argument("--columns", help="as in `streamer load`")
    args = parser.parse_args()
    warnings.simplefilter("ignore", ParameterWarning)  # its kNN warns of its own conversions
    workload = read_workload(args.ratings, args.columns, args.hit_rating)
    with threadpool_limits(1, "blas"):  # as implicit requires
        compare_recommenders(workload, args.hit_rating)


if __name__ == "__main__":
    main()
