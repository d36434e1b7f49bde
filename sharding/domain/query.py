"""Queries for a user's list, and their results.

The docstrings of the result types are published as descriptions in the JSON schemas.
"""

from typing import Annotated, Any

from msgspec import Meta, Struct, field, json

POPULAR_LIST_LENGTH = 200  # the length of the stored fallback list


class Result(Struct):
    """The base class of the results that the API returns."""

    def to_dict(self) -> dict[str, Any]:
        """Return the result as plain values, equal to its decoded JSON form."""
        return json.decode(json.encode(self), type=dict[str, Any])


class Query(Struct, frozen=True, gc=False):
    """A request for one page of a user's list.

    Attributes:
        user: The user id, or "" for an anonymous session.
        at: Use only events dated before this time, in milliseconds. None means all events.
        n: The maximum number of items to return.
        offset: The number of leading items to skip, after filtering.
        exclude: Item ids to omit.
        categories: If not empty, return only items that have at least one of these categories.
        explain: Whether to return the terms of each score.
        model: The name of a trained model, or None for the neighbour formula.
        candidates: If not None, return only these distinct item ids.
        excluded_categories: Omit the items that have any of these categories.
        requires_all_categories: Whether an item needs all of `categories`.
        include_rated: Whether the user's rated items may be returned.
        fill: Whether to complete a short list from the fallback.
        session: If not None, distinct item ids, oldest first, that replace the user's ratings in
            the neighbour search.
    """

    user: str = field(name="user")
    at: int | None = field(name="at", default=None)
    n: int = field(name="n", default=5)
    offset: int = field(name="offset", default=0)
    exclude: tuple[str, ...] = field(name="exclude", default=())
    categories: tuple[str, ...] = field(name="categories", default=())
    explain: bool = field(name="explain", default=False)
    model: str | None = field(name="model", default=None)
    candidates: tuple[str, ...] | None = field(name="candidates", default=None)
    excluded_categories: tuple[str, ...] = field(name="excluded_categories", default=())
    requires_all_categories: bool = field(name="requires_all_categories", default=False)
    include_rated: bool = field(name="include_rated", default=False)
    fill: bool = field(name="fill", default=False)
    session: tuple[str, ...] | None = field(name="session", default=None)

    @property
    def has_filters(self) -> bool:
        """Whether the query omits any item by its id or its categories."""
        return bool(self.exclude or self.categories or self.excluded_categories) or (
            self.candidates is not None
        )

    @property
    def has_stored_scores(self) -> bool:
        """Whether the query ranks by the scores of the user's maintained list."""
        return self.at is None and self.session is None and not (self.model or self.include_rated)

    @property
    def is_plain(self) -> bool:
        """Whether the query is for the maintained list, without filters or explanation."""
        return self.has_stored_scores and not (self.has_filters or self.explain)


class Reason(Result, omit_defaults=True, kw_only=True, gc=False):
    """One term of a score: a neighbour's rating or, under a model, one of the user's items."""

    neighbour: str | None = field(name="neighbour", default=None)
    item: str | None = field(name="item", default=None)
    rating: int | float | None = field(name="rating", default=None)
    coefficient: int | float | None = field(name="coefficient", default=None)
    points: int | float = field(name="points")


class Entry(Result, omit_defaults=True, gc=False):
    """A recommended item and its score."""

    item: str = field(name="item")
    score: int | float = field(name="score")
    title: str | None = field(name="title", default=None)
    because: list[Reason] | None = field(name="because", default=None)
    source: str | None = field(name="source", default=None)  # set only with `fill`


class Answer(Result, omit_defaults=True, gc=False):
    """One page of a user's list, best first."""

    user: str = field(name="user")
    at: str | None = field(name="at")
    known: bool = field(name="known")
    # "neighbours", "trending", "popular", "catalogue", "none" or the name of a model
    source: str = field(name="source")
    items: list[Entry] = field(name="items")
    built: str | None = field(name="built", default=None)  # when the model was trained
    degraded: bool = field(name="degraded", default=False)  # answered without a needed worker


class StoredList(Struct, omit_defaults=True, gc=False):
    """A user's current list, as stored."""

    items: Annotated[list[Entry], Meta(description="Best first.")] = field(name="items")
    rated: Annotated[
        list[str] | None,
        Meta(description="Set only if `items` is empty: the items to exclude from the fallback."),
    ] = field(name="rated", default=None)


class FallbackList(Struct, omit_defaults=True, gc=False):
    """The stored list for unknown users and empty lists."""

    items: list[Entry] = field(name="items")
    source: str = field(name="source", default="popular")
