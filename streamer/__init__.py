"""A real-time recommender: user-based collaborative filtering, updated with every rating."""

from typing import TYPE_CHECKING

from sharding.domain.query import Answer, Entry, Reason
from streamer.errors import BadInput, BadUsage, StreamerError, Unavailable
from streamer.recommender import Recommender
from streamer.results import Inspection, Preview, Similar, Status, UserRatings
from streamer.validation.queries import PageOptions

__all__ = [
    "Answer",
    "AsyncRecommender",
    "BadInput",
    "BadUsage",
    "Entry",
    "Inspection",
    "PageOptions",
    "Preview",
    "Reason",
    "Recommender",
    "Similar",
    "Status",
    "StreamerError",
    "Unavailable",
    "UserRatings",
]

if TYPE_CHECKING:
    from streamer.async_recommender import AsyncRecommender
else:

    def __getattr__(name: str) -> type:
        """Import `AsyncRecommender` on first use, so that other programs do not import asyncio."""
        if name != "AsyncRecommender":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from streamer.async_recommender import AsyncRecommender

        return AsyncRecommender
