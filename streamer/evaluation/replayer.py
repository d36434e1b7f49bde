"""An in-memory deployment that receives held-out ratings in time order, and is queried between."""

from collections.abc import Callable
from functools import partial

import numpy as np

from sharding.domain.arrays import Int64Array
from sharding.domain.events import Events
from sharding.domain.query import Answer, Query
from sharding.domain.settings import Settings
from sharding.engine import queries
from streamer.evaluation.holdout_split import (
    HoldoutSplit,
    compute_tie_breakers,
    create_store_builder,
    select_events,
)
from streamer.evaluation.model_spec import ModelSpec
from streamer.models import cache, inference
from streamer.models.defaults import LIVE_MODELS
from streamer.models.live import LiveModel
from streamer.validation.options import apply_overrides

MAX_UNSAVED_EVENTS = 50_000  # bounds the memory of the writes that the processor collects

# Maps a user, as an index into the events' user ids, and a length to the ids of the listed items.
ListFunction = Callable[[int, int], list[str]]


def sort_held_out(split: HoldoutSplit) -> HoldoutSplit:
    """Return `split` with its held-out ratings in time order."""
    time_order = np.lexsort((compute_tie_breakers(split.held_out), split.held_out.time))
    return split._replace(held_out=select_events(split.held_out, time_order))


def sample_queries(indexes: Int64Array, max_count: int) -> Int64Array:
    """Return a seeded sample of at most `max_count` of `indexes`, in ascending order."""
    return np.sort(np.random.default_rng(0).permutation(indexes)[:max_count])


class Replayer:
    """Loads the training set of a split, and applies its held-out ratings on request.

    Args:
        split: The result of `sort_held_out`.
        settings: The settings of the deployment.
        list_size: Replaces that of `settings`.

    Attributes:
        events: The held-out ratings.
        applied_count: The length of the prefix of `events` that has been applied.
    """

    events: Events

    def __init__(self, split: HoldoutSplit, settings: Settings, list_size: int) -> None:
        settings = apply_overrides(settings, list_size=list_size)
        builder = create_store_builder(split.training, split.items, settings)
        builder.find_neighbours()
        self.events = split.held_out
        self.applied_count = 0
        self._processor = builder.finish_build()

    def create_list_function(self, spec: ModelSpec) -> ListFunction:
        """Return a function that lists items as `top5` would, with the fallback.

        A model that needs training is trained once, on the ratings that have been applied so far.

        Raises:
            BadUsage: The model rejects the data or its options.
        """
        engine = self._processor.engine
        execute_query: Callable[[Query], Answer]
        if spec.options is None:
            execute_query = partial(queries.execute_query, engine)
        elif spec.kind in LIVE_MODELS:
            execute_query = partial(LiveModel(spec.kind).execute_query, engine)
        elif spec.kind == "popular" and spec.options.min_rating is None:  # live until trained
            execute_query = partial(inference.build_popular_answer, engine)
        else:
            model = cache.build_transient_model(engine, spec.kind, spec.options)
            execute_query = partial(inference.apply_model, engine, model, spec.kind)

        def list_items(user: int, length: int) -> list[str]:
            answer = execute_query(Query(self.events.users[user], n=length))
            return [entry.item for entry in answer.items]

        return list_items

    def apply_events_before(self, time_ms: int) -> None:
        """Apply, as one batch, the remaining ratings that are dated before `time_ms`."""
        stop = int(np.searchsorted(self.events.time, time_ms))
        if stop <= self.applied_count:
            return
        self._processor.process_events(self.events.take(slice(self.applied_count, stop)))
        self.applied_count = stop
        if self._processor.unsaved_event_count > MAX_UNSAVED_EVENTS:
            self._processor.drain_writes(lists=False)  # discarded: no query here reads the store
