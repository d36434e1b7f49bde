"""Units and sentinel values.

Ratings are integer thousandths and times are integer milliseconds, so sums have no rounding error.
This module must not import numpy: a client that only reads a stored list imports it.
"""

SCALE = 1000  # thousandths in one rating point
BILLION = 10**9

MAX_RATING = 1_000_000  # the largest absolute rating, in points
MIN_RATING_VALUE = -MAX_RATING * SCALE  # in thousandths

# Event values below MIN_RATING_VALUE mark the events that have no rating.
UNRATE = -(2**31)
FORGET = UNRATE + 1
MERGE = UNRATE + 2  # its item id is the id of the user to merge into. No history contains it

HOUR_MS = 3_600_000
DAY_MS = 24 * HOUR_MS

# Times fit in 48 bits. An undated event sorts before every dated one.
UNDATED = -(2**47)
END_OF_TIME = 2**47
# As `supersede_from`: the event had no time of its own, but overrides no later event.
SUPERSEDES_NOTHING = END_OF_TIME - 1
MERGE_TOMBSTONE_LIMIT = -(2**46)  # before the year 1. An earlier tombstone is that of a merge

MAX_RECORD_BYTES = 900_000  # below Kafka's default limit on the size of a record


def from_thousandths(value: int) -> int | float:
    """Convert thousandths to points: an int if the result is integral, otherwise a float."""
    points, remainder = divmod(value, SCALE)
    return value / SCALE if remainder else points
