"""Users and input records for hand-written scenarios."""

from itertools import count

from sharding.domain.partitioning import get_shard


def find_user_id(prefix, shard, shard_count=2):
    """Return a user id that starts with `prefix` and belongs to `shard`."""
    candidates = (f"<{prefix}{index}>" for index in count())
    return next(user for user in candidates if get_shard(user, shard_count) == shard)


def build_ratings(user, items, time=1):
    """Return one rating record for each element of `items`."""
    return [{"user": user, "item": item, "rating": 4, "time": time} for item in items]


def build_forget(user, time=50):
    """Return a record that erases the user's events up to `time`."""
    return {"op": "forget", "user": user, "time": time}


NEIGHBOUR = find_user_id("neighbour", shard=0)
FAN = find_user_id("fan", shard=1)
NEW_USER = find_user_id("new", shard=1)
# These make each of the two users the other's neighbour.
INITIAL_RATINGS = build_ratings(NEIGHBOUR, "abc") + build_ratings(FAN, "abd")
