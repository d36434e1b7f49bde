"""Dates as numbers of days since 1970, as Debezium and Avro write them."""

from sharding.domain.constants import DAY_MS
from streamer.clock import get_time_ms
from streamer.validation.column_mapping import RATINGS_SCHEMA, format_columns_option

DAY_SECONDS = DAY_MS // 1000
MAX_EPOCH_DAY = 100_000  # with `dates=days`, a larger number is still a Unix time
_FIRST_PLAUSIBLE_DAY = 7305  # 1990-01-01


def may_be_epoch_day(field_name: str, value: object) -> bool:
    """Return whether a time is more likely to be a day number than a Unix time in 1970."""
    return (
        type(value) is int
        and _FIRST_PLAUSIBLE_DAY <= value < MAX_EPOCH_DAY
        and value <= get_time_ms() // DAY_MS + 1
        and RATINGS_SCHEMA.get_alias_tier("time", field_name) != 0
    )


def describe_ambiguous_day(value: int) -> str:
    """Return the error message for a time for which `may_be_epoch_day` is true."""
    return (
        f"the time {value} may be a number of days since 1970 or a Unix time. "
        f"Pass {format_columns_option('dates=days', 'dates=unix')}."
    )
