"""The settings that a deployment was loaded with."""

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from msgspec import Struct, field

from sharding.domain.input_mapping import NATIVE_MAPPING, InputMapping

RECENT = "recent"  # the similarity whose neighbours follow each event; the others' lists are fixed
SIMILARITIES = (RECENT, "cosine", "jaccard", "pearson")
RENEW_POLICIES = ("newcomers", "never")
LATEST = "latest"
SUM = "sum"
AGGREGATES = (LATEST, SUM, "max")


class Settings(Struct, frozen=True):
    """The stored settings of a deployment. The defaults are those of fixed neighbour lists.

    Attributes:
        groups: The neighbour groups, nearest first, as SIZExCOEFFICIENT pairs.
        similarity: The measure that selects neighbours, one of SIMILARITIES.
        min_rating: In thousandths. Lower ratings add nothing to a score. None means no minimum.
        renew: Which users get new neighbours between refreshes, one of RENEW_POLICIES.
            It has no effect with RECENT.
        list_size: The length of each stored list.
        shards: The number of shards.
        revision: Incremented by each refresh, which may change `groups` and `similarity`.
        mapping: How to read a site's own records.
        aggregate: How the events of a user and an item combine into a rating, one of AGGREGATES.
    """

    groups: str = field(name="groups", default="20x3,80x1")
    similarity: str = field(name="similarity", default="cosine")
    min_rating: int | None = field(name="min_rating", default=None)
    renew: str = field(name="renew", default="newcomers")
    list_size: int = field(name="list_size", default=5)
    shards: int = field(name="shards", default=1)
    revision: int = field(name="revision", default=0)
    mapping: InputMapping = field(name="mapping", default=NATIVE_MAPPING)
    aggregate: str = field(name="aggregate", default=LATEST)

    @property
    def is_recent(self) -> bool:
        """Whether a user's neighbours are searched again after each of their events."""
        return self.similarity == RECENT

    @property
    def has_rating_scale(self) -> bool:
        """Whether a low positive rating is a dislike, unlike a low total or event weight."""
        weights = self.mapping.weights.values()
        return self.aggregate != SUM and (not weights or None in weights)


FIXED_SETTINGS = Settings()
DEFAULT_SETTINGS = Settings(groups="5x8,15x3,80x1", similarity=RECENT)  # of a new deployment


class NeighbourGroup(NamedTuple):
    """Consecutive ranks of a neighbour list that share a coefficient."""

    size: int
    coefficient: int


@cache
def parse_groups(groups: str) -> tuple[NeighbourGroup, ...]:
    """Parse a validated `Settings.groups` value, such as "20x3,80x1"."""
    pairs = (group.split("x") for group in groups.split(","))
    return tuple(NeighbourGroup(int(size), int(coefficient)) for size, coefficient in pairs)


@cache
def get_coefficients(groups: str) -> tuple[int, ...]:
    """Return the coefficient of each neighbour rank, nearest first: (3, 3, 1) for "2x3,1x1"."""
    return tuple(group.coefficient for group in parse_groups(groups) for _ in range(group.size))


def get_latest_settings(settings: Iterable[Settings]) -> Settings:
    """Return the settings with the highest revision.

    Args:
        settings: The settings of at least one shard. They differ during a refresh, which
            updates one shard at a time.
    """
    return max(settings, key=lambda candidate: candidate.revision)
