"""The result of `Recommender.tune`. Field names are also JSON keys."""

from sharding.domain.query import Result


class Estimate(Result):
    """A mean over queries, and the half-width of its 95% confidence interval."""

    value: float
    margin: float


class Period(Result):
    """A range of time in which lists were queried."""

    start: str
    end: str
    queries: int
    users: int


class Trial(Result):
    """The hit rates of one model, or of the neighbours with some settings."""

    label: str  # as the `model` of `evaluate` accepts it
    model: str  # "neighbours", or the name to pass to `top5`
    similarity: str | None  # None unless `model` is "neighbours", as is `groups`
    groups: str | None
    selection: Estimate  # the hit rate in the period that the choice is based on
    test: Estimate  # the hit rate in the later period
    gain: Estimate  # `test` minus that of the current settings, paired by query


class Tuning(Result):
    """A choice of neighbour settings and of a model, made on replayed ratings."""

    k: int
    hit_rating: int | float  # a rating of this or more is a hit
    trained_on: int  # the number of ratings before the selection period
    selection: Period
    test: Period
    current: Trial
    best_settings: Trial  # `current`, unless other neighbour settings are significantly better
    best: Trial  # `best_settings`, unless a model is significantly better
    applied: bool  # whether the deployment was changed to `best_settings`
    results: list[Trial]  # by descending hit rate in the selection period
