"""The check that precedes a search for every user's neighbours."""

from sharding.domain.arrays import iter_chunks
from sharding.domain.constants import END_OF_TIME
from sharding.engine import queries
from sharding.engine.state import Engine
from streamer.validation.pearson import validate_pearson_ratings


def validate_user_similarity(engine: Engine, similarity: str) -> None:
    """Check that a similarity measure is defined for the users' ratings.

    Args:
        engine: An engine to which every shard is assigned.
        similarity: The value of `Settings.similarity` for the search.

    Raises:
        BadUsage: `similarity` is pearson, and no user's ratings vary.
    """
    if similarity != "pearson":
        return
    engine.load_all_histories()
    chunks = (
        queries.get_ratings_as_of(engine, users, END_OF_TIME).ratings
        for users in iter_chunks(engine.get_owned_users())
    )
    validate_pearson_ratings(chunks, row_name="user", alternative="jaccard")
