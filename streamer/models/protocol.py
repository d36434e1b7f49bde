"""The public interface of a model. Packages register theirs as `streamer.models` entry points.

A model identifies items by their index in id order, and never receives user ids. The caller applies
the rules common to all lists: no rated or unavailable items, filters, ordering and dates.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar, NamedTuple

from msgspec import Meta, Struct

from sharding.domain.arrays import NumericArray
from sharding.domain.catalogue import Item
from sharding.kernels.sparse import Rows

__all__ = ["Arrays", "Count", "Model", "Options", "Rows", "Term", "Training"]

Arrays = dict[str, NumericArray]
Count = Annotated[int, Meta(ge=1, lt=2**31)]


class Options(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Base class of a model's options. Each field is a keyword parameter of `train`."""

    min_rating: float | None = None  # lower ratings are omitted from training and scoring


class Training(NamedTuple):
    """The input of `Model.train`."""

    ratings: Rows  # a row for each user who has ratings; values are integer thousandths
    items: Sequence[Item]  # the catalogue entry of each column
    progress: Callable[[float], object]  # call it with the completed fraction, from 0 to 1


class Term(NamedTuple):
    """One addend of a score, for explanations."""

    items: Sequence[int]  # indexes of the user's items that the term derives from
    points: float  # the contribution to the score
    rating: float | None = None  # the user's rating, if points = rating x coefficient
    coefficient: float | None = None


class Model(ABC):
    """A recommendation algorithm. `train` produces arrays, and an instance serves from them."""

    options_type: ClassVar[type[Options]] = Options
    version: ClassVar[int] = 1  # increment it when the meaning of the stored arrays changes
    learns_from_ratings: ClassVar[bool] = True  # if False, the model is valid for any query date

    @classmethod
    @abstractmethod
    def train(cls, data: Training, options: Any) -> Arrays:
        """Fit the model.

        Args:
            data: The ratings and the catalogue.
            options: An instance of `options_type`.

        Returns:
            All fitted state, as arrays of numbers or strings. They are stored without pickle.
        """

    @abstractmethod
    def __init__(self, arrays: Arrays, options: Any, width: int) -> None:
        """Prepare a trained model for serving.

        Args:
            arrays: The result of `train`.
            options: The options that `train` received.
            width: The number of items in the training data.
        """

    @abstractmethod
    def scores(self, users: Rows) -> Rows:
        """Score candidate items. Several threads may call this concurrently.

        Args:
            users: A row of ratings for each user, in integer thousandths.

        Returns:
            A row of scores for each user, or a single row that applies to all of them. Only
            positive scores are listed.
        """

    def terms(self, user: Rows, items: Sequence[int]) -> list[list[Term]]:
        """Explain scores.

        Args:
            user: A single row of ratings, in integer thousandths.
            items: The indexes of the items to explain.

        Returns:
            For each item, the terms that sum to its score. By default there are none.
        """
        return [[] for _ in items]

    def is_empty(self) -> bool:
        """Return whether no user can get a score. `train` does not store such a model."""
        return False

    def similarities(self) -> Rows | None:
        """Return a row of nearest items for each item, or None if the model has no similarities.

        This is called for every `similar` query, so cache an expensive result.
        """
        return None
