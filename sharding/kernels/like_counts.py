"""The number of current likes of each item, which ranks the fallback list."""

from sharding.domain.arrays import Int32Array, StructuredArray
from sharding.kernels.jit import kernel
from sharding.kernels.rating_table import (
    CHANGE_ITEM,
    CHANGE_NEW_VALUE,
    CHANGE_OLD_VALUE,
    CHANGE_USER,
)


@kernel
def update_like_counts(
    like_counts: Int32Array, users: StructuredArray, changes: Int32Array, min_like_value: int
) -> None:
    """Apply the rating changes of owned users to `like_counts`.

    Args:
        like_counts: Shape (item_capacity, shard_count), by item code and local shard index.
        users: Shape (user_capacity,): `rating_table.USER_STATE` records.
        changes: Shape (change_count, 4), from `rating_table.apply_events`.
        min_like_value: The lowest rating that is a like, in thousandths. It exceeds UNRATE.
    """
    for index in range(len(changes)):
        shard_index = users[changes[index, CHANGE_USER]].local_shard_index
        if shard_index >= 0:
            was_liked = changes[index, CHANGE_OLD_VALUE] >= min_like_value
            is_liked = changes[index, CHANGE_NEW_VALUE] >= min_like_value
            like_counts[changes[index, CHANGE_ITEM], shard_index] += is_liked - was_liked
