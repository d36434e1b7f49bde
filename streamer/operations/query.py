"""Read-only queries: a user's list, an item's similar items, and the deployment's status.

This module imports neither NumPy nor numba at module level, to keep start-up time short.
"""

import time
from collections.abc import Sequence

import msgspec

from sharding.domain.constants import from_thousandths
from sharding.domain.query import Answer, Query
from streamer.backends.base import Backend
from streamer.errors import BadUsage
from streamer.formatting import format_timestamp
from streamer.results import Similar, Status
from streamer.validation.mapping_options import describe_mapping


def query_top_list(backend: Backend, query: Query, timeout: float) -> Answer:
    """Return a user's recommendations.

    Args:
        backend: The deployment to query.
        query: A validated query.
        timeout: The maximum number of seconds to wait for a worker or a locked store.

    Returns:
        The ranked items. `Answer.at` is set if the query has a date.

    Raises:
        StreamerError: The query names a model or a category that cannot be used.
        Unavailable: The timeout expired.
    """
    answer = backend.execute_query(query, timeout)
    if query.at is not None:
        answer.at = format_timestamp(query.at)
    return answer


def query_top_lists(backend: Backend, queries: Sequence[Query], timeout: float) -> list[Answer]:
    """Return `query_top_list` of each query, in order, reading all stored lists at once.

    Args:
        backend: The deployment to query.
        queries: Validated queries.
        timeout: The total number of seconds to wait for workers.
    """
    deadline = time.monotonic() + timeout
    stored_answers = backend.read_stored_answers(queries)
    return [
        answer or query_top_list(backend, query, max(deadline - time.monotonic(), 0))
        for query, answer in zip(queries, stored_answers, strict=True)
    ]


def query_similar_items(backend: Backend, query: Query, user: str | None = None) -> Similar:
    """Return the available items that a trained model ranks nearest to an item.

    Args:
        backend: The deployment that stores the model.
        query: A validated query whose `user` field holds the item id.
        user: A validated user id, whose rated items are omitted.

    Returns:
        The ranked items, and whether the model knows the item.

    Raises:
        BadUsage: The query names no trained model.
        StreamerError: The model is not stored, or does not support item similarity.
    """
    if query.model is None:
        raise BadUsage(
            "similar items require a trained model. "
            "Set --model (model=) to an item or content model."
        )
    from streamer.models import dispatch, inference  # deferred for start-up time

    with backend.open_catalogue_session() as (engine, store):
        dispatch.check_has_categories(engine, query)
        return inference.query_similar_items(
            engine, store, query, user, score_fallback=backend.score_fallback_items
        )


def get_status(backend: Backend) -> Status:
    """Return the deployment's settings, sizes, model names and per-shard state."""
    statistics = backend.get_statistics()
    settings = msgspec.structs.asdict(statistics.settings)
    del settings["revision"], settings["mapping"]
    settings |= describe_mapping(statistics.settings.mapping)
    if statistics.settings.is_recent:
        settings["renew"] = "always"
    if statistics.settings.min_rating is not None:
        settings["min_rating"] = from_thousandths(statistics.settings.min_rating)
    if statistics.topic:
        settings["topic"] = statistics.topic
    if statistics.source:
        settings["source_topic"] = statistics.source.name
        settings["schema_registry"] = statistics.source.schema_registry or None
    user_count = sum(shard.users for shard in statistics.shards)
    return Status(
        mode="cluster" if statistics.topic else "embedded",
        settings=settings,
        users=user_count,
        items=statistics.items,
        ratings=statistics.ratings,
        ratings_per_user=statistics.ratings / (user_count or 1),
        density=statistics.ratings / (user_count * statistics.items or 1),
        rejected=statistics.rejected,
        models=statistics.models,
        shards=statistics.shards,
        ignored=statistics.ignored,
    )
