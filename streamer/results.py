"""The results of `Recommender`'s methods.

Field names are also JSON keys, and class names and docstrings appear in the OpenAPI document.
"""

from typing import Any

from sharding.domain.query import Entry, Result


class Neighbour(Result):
    """One of a user's nearest neighbours. `similarity` is null if a neighbours file omits it."""

    user: str
    rank: int
    similarity: float | None


class Group(Result):
    """Neighbours of consecutive ranks whose ratings are weighted by the same coefficient."""

    coefficient: int
    neighbours: list[Neighbour]


class Fan(Result):
    """A user who has the inspected user as a neighbour."""

    user: str
    coefficient: int  # the weight of the inspected user's ratings in this fan's scores


class Candidates(Result):
    """The items to which the user gave one rating. They are candidates for the fans' lists."""

    rating: int | float
    items: list[str]


class Inspection(Result):
    """A user's shard, rating count, neighbours, fans and candidate lists."""

    user: str
    known: bool
    shard: int
    ratings: int
    groups: list[Group]
    fans: list[Fan]
    candidates: list[Candidates]


class UserRating(Result):
    """One of a user's current ratings. `time` is null if it is undated."""

    item: str
    rating: int | float
    time: str | None
    title: str | None


class UserRatings(Result):
    """A user's own current ratings, latest first."""

    user: str
    ratings: list[UserRating]


class ShardStatus(Result):
    """A shard's worker, backlog and user count."""

    shard: int
    worker: str | None
    lag: int | None  # records not yet routed or applied; None without Kafka
    users: int


class Status(Result):
    """A deployment's settings, sizes, trained models and shards."""

    mode: str
    settings: dict[str, str | int | float | None]
    users: int
    items: int
    ratings: int
    ratings_per_user: float
    density: float
    rejected: int
    models: list[str]
    shards: list[ShardStatus]
    ignored: int = 0  # records of an event type without a weight


class EventType(Result):
    """The records of one event type in a preview."""

    name: str
    count: int
    weight: int | float | str | None  # a rating, "value", or None if `weights` does not list it


class Preview(Result):
    """How a load would read a file, or the first records of a topic."""

    events: list[dict[str, Any]]  # the first ones, as native records
    event_types: list[EventType]  # by descending count
    accepted: int  # events and item changes
    ignored: int
    rejected: int
    reasons: list[str]  # of the first rejected records


class Trained(Result):
    """A summary of a model that was trained and stored."""

    name: str
    model: str  # the kind of model, which is also the default name
    options: dict[str, Any]
    built: str
    items: int
    ratings: int
    bytes: int


class Similar(Result):
    """The items nearest to an item, according to a trained model."""

    item: str
    known: bool  # whether the item was in the model's training data
    source: str  # the model's name
    items: list[Entry]
    built: str


class FrequentSet(Result, gc=False):
    """Items that occur together in `count` baskets, a fraction `support` of all baskets."""

    items: tuple[str, ...]
    count: int
    support: float


class Rule(Result, gc=False):
    """Baskets that contain all of `antecedent` tend to contain `consequent`."""

    antecedent: tuple[str, ...]
    consequent: str
    count: int
    support: float
    confidence: float
    lift: float


class Mined(Result, omit_defaults=True):
    """Frequent itemsets or association rules, with the thresholds that were applied."""

    baskets: int
    min_count: int
    max_length: int | None
    found: int  # the total number of results; `itemsets` or `rules` contains the first `n`
    itemsets: list[FrequentSet] | None = None
    rules: list[Rule] | None = None


class Quality(Result):
    """One model's metrics, averaged over the users with a held-out hit, empty lists included."""

    model: str
    precision: float
    recall: float
    ndcg: float
    hit_rate: float
    coverage: float  # the fraction of the training items that appear in at least one list
    margins: dict[str, float]  # by metric: the half-width of its 95% confidence interval
    rivals_best: bool  # whether its nDCG is statistically tied with the best, paired by user
    seconds: float


class Evaluation(Result):
    """A comparison of models on held-out ratings, ordered by descending nDCG."""

    k: int
    split: str
    hit_rating: int | float  # a held-out rating of this or more is a hit
    trained_on: int
    held_out: int
    users: int
    best: str
    results: list[Quality]


class Freshness(Result):
    """The hit rate of one list update policy in a replay."""

    lists: str  # "live", or how often they are rebuilt
    hits: int
    hit_rate: float
    margin: float  # the half-width of the 95% confidence interval


class Replay(Result):
    """A comparison of live lists with periodically rebuilt lists, on replayed ratings."""

    k: int
    split: str
    hit_rating: int | float
    trained_on: int
    held_out: int
    asked: int  # the number of lists that were queried
    users: int
    gain: float  # the live hit rate minus that of daily lists with newly rated items removed
    margin: float
    results: list[Freshness]
