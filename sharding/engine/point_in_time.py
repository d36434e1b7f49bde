"""Read-only rating tables that show users' ratings as of a past time."""

from collections.abc import Sequence

import numpy as np

from sharding.domain.arrays import Int32Array, Int64Array
from sharding.domain.constants import END_OF_TIME
from sharding.engine.aggregation import Aggregator
from sharding.engine.state import Engine
from sharding.kernels import rating_table
from sharding.kernels.rating_table import RatingTable


def build_snapshot_view(engine: Engine, users: Int32Array, before: int) -> RatingTable:
    """Build a table of the ratings that `users` had just before a time.

    Rows are shared with the engine, except that the history of a user who has since replaced or
    removed a rating is replayed from the store.

    Args:
        engine: The source of the ratings.
        users: Loaded users.
        before: An exclusive upper bound on event times, in milliseconds.

    Returns:
        A table whose row `i` is exact for `users[i]` when it is read with the same `before`.
    """
    is_rewritten = engine.get_rewrite_times(users) >= before
    replayed_rows = np.flatnonzero(is_rewritten)
    shared_rows = np.flatnonzero(~is_rewritten)
    replayed_ids = engine.users.get_ids(users[replayed_rows])
    view = _replay_histories(engine, replayed_ids, replayed_rows, len(users), before)
    rating_table.share_rows(view, shared_rows, engine.rating_table, users[shared_rows])
    return view


def build_view_from_store(engine: Engine, user_ids: Sequence[str]) -> RatingTable:
    """Return a table whose row `i` holds the stored ratings of `user_ids[i]`. Loads no user."""
    row_count = len(user_ids)
    return _replay_histories(engine, user_ids, np.arange(row_count), row_count, END_OF_TIME)


def _replay_histories(
    engine: Engine, user_ids: Sequence[str], rows: Int64Array, row_count: int, before: int
) -> RatingTable:
    """Return a new table with the stored events of `user_ids[i]` applied to row `rows[i]`."""
    view = rating_table.create_rating_table(0)
    rating_table.resize_rating_table(view, row_count, 0)
    if user_ids:
        histories = engine.read_histories(user_ids)
        events = engine.decode_histories(rows.astype(np.int32), histories).events
        Aggregator(view, engine.settings.aggregate).apply_events(events.take(events.time < before))
    return view
