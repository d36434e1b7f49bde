"""Routing of a query to the neighbour lists or to a model, embedded or on the user's shard."""

from sharding.domain.query import Answer, Query
from sharding.engine import queries
from sharding.engine.state import Engine
from streamer.errors import BadUsage
from streamer.formatting import format_value
from streamer.models import inference, live
from streamer.stores.base import Store


def execute_query(engine: Engine, store: Store, query: Query) -> Answer:
    """Compute a user's list.

    Args:
        engine: An engine to which the user's shard is assigned.
        store: The store that contains the trained models.
        query: Its `model` names a model, or is None for the neighbours.

    Raises:
        BadUsage: The category filter or the model cannot be applied.
    """
    check_has_categories(engine, query)
    if query.model is None:
        return queries.execute_query(engine, query)
    if live_model := live.find_live_model(store, query.model):
        return live_model.execute_query(engine, query)
    return inference.execute_model_query(engine, store, query.model, query)


def check_has_categories(engine: Engine, query: Query) -> None:
    """Raise `BadUsage` if `query` filters by category and the catalogue has never had any."""
    categories = query.categories + query.excluded_categories
    if categories and not engine.catalogue.has_categories:
        raise BadUsage(
            f"cannot filter by category {format_value(categories[0])}: the catalogue has no "
            "categories. Add them with `streamer items` (Recommender.items)."
        )
