"""A columnar batch of rating events."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sharding.domain.arrays import BoolArray, Int32Array, Int64Array
from sharding.domain.constants import UNDATED


class Events(NamedTuple):
    """Validated events in arrival order, with dictionary-encoded ids.

    The event in `row` has the user id `users[user[row]]` and the item id `items[item[row]]`.
    `users` and `items` may contain duplicate and unused ids. A `FORGET` event has the item id "".
    """

    users: Sequence[str]
    items: Sequence[str]
    user: Int32Array  # indexes into `users`
    item: Int32Array  # indexes into `items`
    value: Int32Array  # thousandths, UNRATE, FORGET or MERGE
    time: Int64Array  # milliseconds, or UNDATED

    @classmethod
    def from_columns(
        cls, users: Sequence[str], items: Sequence[str], values: ArrayLike, times: ArrayLike
    ) -> Self:
        """Build a batch from columns that have one entry per event.

        Args:
            users: User ids.
            items: Item ids.
            values: Ratings in thousandths, UNRATE or FORGET. They are copied.
            times: Times in milliseconds, or UNDATED. They are copied.
        """
        rows = np.arange(len(users), dtype=np.int32)
        return cls(users, items, rows, rows, np.array(values, np.int32), np.array(times, np.int64))

    @classmethod
    def concatenate(cls, batches: Sequence["Events"]) -> Self:
        """Join batches in order.

        Args:
            batches: At least one batch. Each must have one user id and one item id per event,
                as the results of `from_columns` and `take` do.
        """
        return cls.from_columns(
            users=list(chain.from_iterable([batch.users for batch in batches])),
            items=list(chain.from_iterable([batch.items for batch in batches])),
            values=np.concatenate([batch.value for batch in batches]),
            times=np.concatenate([batch.time for batch in batches]),
        )

    @property
    def size(self) -> int:
        """The number of events."""
        return len(self.user)

    def take(self, rows: slice | BoolArray | NDArray[np.intp]) -> "Events":
        """Select events, as `numpy.take` does.

        Args:
            rows: A slice, a mask or an array of indexes.

        Returns:
            A batch with one id per event, so a small selection does not retain all of the ids.
        """
        users = list(map(self.users.__getitem__, self.user[rows].tolist()))
        items = list(map(self.items.__getitem__, self.item[rows].tolist()))
        return Events.from_columns(users, items, values=self.value[rows], times=self.time[rows])

    def fill_missing_times(self, default_time: int | Int64Array) -> "Events":
        """Return a copy in which every UNDATED time is replaced.

        Args:
            default_time: Milliseconds, as one time for all events or as one time per event.
        """
        time = np.where(self.time == UNDATED, default_time, self.time)
        return Events(self.users, self.items, self.user, self.item, self.value, time)
