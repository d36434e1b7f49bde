"""`refresh`: recomputing every user's neighbour list while the deployment stays writable."""

from functools import partial

import msgspec

from sharding.engine import neighbour_search
from sharding.engine.neighbour_lists import NeighbourList
from streamer.backends.base import Backend
from streamer.operations.similarity_check import validate_user_similarity
from streamer.types import ProgressCallback
from streamer.validation import options


def refresh_neighbours(
    backend: Backend, groups: str | None, similarity: str | None, progress: ProgressCallback
) -> None:
    """Search for every user's neighbours in the stored ratings, and write the new lists.

    Args:
        backend: The deployment to refresh.
        groups: New group sizes and coefficients, or None to keep the current ones.
        similarity: A new similarity measure, or None to keep the current one.
        progress: Receives progress updates.

    Raises:
        BadUsage: `groups` or `similarity` is invalid, or the similarity is undefined for the
            ratings.
        StreamerError: A load replaced the deployment during the refresh.
    """
    user_ids: list[str] = []
    erasure_times: list[int] = []
    neighbour_lists: list[NeighbourList] = []
    with backend.open_read_session() as (engine, store):
        generation = store.generation
        settings = options.apply_overrides(engine.settings, groups=groups, similarity=similarity)
        settings = msgspec.structs.replace(settings, revision=settings.revision + 1)
        progress("Reading ratings", 0)
        validate_user_similarity(engine, settings.similarity)
        chunks = neighbour_search.find_all_neighbours(
            engine, settings, partial(progress, "Finding neighbours")
        )
        for users, lists in chunks:
            user_ids += engine.users.get_ids(users)
            erasure_times += engine.get_erasure_times(users).tolist()
            neighbour_lists += lists
    progress("Writing neighbour lists", 0)
    backend.replace_neighbours(settings, user_ids, erasure_times, neighbour_lists, generation)
