"""Answers from the stored lists and the catalogue alone, for when a worker is missing."""

from functools import partial

from sharding.domain.query import Answer, Query
from sharding.engine import fallback, queries
from sharding.engine.fallback import ItemScores
from sharding.engine.state import Engine
from streamer.backends.stored_lists import decode_fallback_list, decode_stored_list
from streamer.models.dispatch import check_has_categories
from streamer.stores.redis.store import RedisStore


def build_degraded_answer(engine: Engine, store: RedisStore, query: Query) -> Answer:
    """Apply a query's filters to the user's stored list and to the stored fallback list.

    Args:
        engine: An engine with the current catalogue, which needs to own no shard.
        store: The store of the active generation.
        query: An undated query. Its model, explanation and session are ignored.

    Raises:
        BadUsage: The query filters by category, and the catalogue has none.
    """
    check_has_categories(engine, query)
    document = store.connection.read_stored_list(query.user, len(store.shards))
    entries = decode_stored_list(document).items if document else []
    excluded_items = queries.read_excluded_items(engine, query, query.user)
    scores = fallback.convert_entries(engine, "neighbours", entries)
    page = fallback.complete_page(
        engine,
        query,
        scores.source,
        partial(fallback.rank_items, engine, scores, excluded_items),
        excluded_items=excluded_items,
        score_fallback=partial(read_stored_fallback, store),
    )
    return Answer(
        user=query.user,
        at=None,
        known=bool(document),
        source=page.source,
        items=page.entries,
        degraded=True,
    )


def read_stored_fallback(store: RedisStore, engine: Engine) -> ItemScores:
    """Return the stored fallback list as scores by the item codes of `engine`."""
    stored_list = decode_fallback_list(store.connection.read_popular_list() or b'{"items":[]}')
    return fallback.convert_entries(engine, stored_list.source, stored_list.items)
