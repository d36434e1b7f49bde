"""Replicas of what other workers own: neighbours' histories and the catalogue.

Updates are versioned. The receiver ignores versions that it has already applied and applies the
next one. If a version is missing, it reloads from the owner's store. Updates may therefore be
duplicated, delayed or reordered.
"""

import numpy as np

from sharding.distributed.messages import CatalogueUpdate, HistoryUpdate
from sharding.domain.arrays import Int32Array, Int64Array
from sharding.engine.rating_state import REMOTE
from sharding.engine.state import Engine
from sharding.kernels.history_codec import HistoryDeltas


def build_version_update(engine: Engine, users: Int32Array) -> HistoryUpdate:
    """Return an update with the history versions of the owned `users`, and no events."""
    versions = engine.get_history_versions(users)
    return HistoryUpdate(
        users=engine.users.get_ids(users),
        erased_at=versions.erased_at.tolist(),
        event_counts=versions.event_counts.tolist(),
        delta_event_counts=[0] * len(users),
        deltas=[b""] * len(users),
    )


def build_delta_update(engine: Engine, deltas: HistoryDeltas, rows: Int64Array) -> HistoryUpdate:
    """Return an update with the versions and the new events of the selected `rows` of `deltas`."""
    update = build_version_update(engine, deltas.users[rows])
    update.delta_event_counts = deltas.event_counts[rows].tolist()
    update.deltas = [deltas.data[row] for row in rows.tolist()]
    return update


def apply_history_update(engine: Engine, update: HistoryUpdate) -> None:
    """Bring replicas up to the versions in `update`.

    Owned users are skipped, as are unloaded ones unless the engine has all users.
    """
    if engine.has_all_users:
        # From the store, since a delayed update may have events that were erased since.
        engine.load_histories(engine.select_remote_users(engine.intern_users(update.users)))
    users = engine.find_loaded_users(update.users)
    rows = np.flatnonzero(users >= 0)
    rows = rows[engine.get_local_shard_indexes(users[rows]) == REMOTE]
    users = users[rows]
    erased_at = np.array(update.erased_at, np.int64)[rows]
    event_counts = np.array(update.event_counts, np.int64)[rows]
    delta_starts = event_counts - np.array(update.delta_event_counts, np.int64)[rows]

    replica = engine.get_history_versions(users)
    # A `forget` starts a new history, of which the replica has no events.
    applied_counts = np.where(erased_at == replica.erased_at, replica.event_counts, 0)
    is_newer = (erased_at >= replica.erased_at) & (event_counts > applied_counts)
    is_contiguous = is_newer & (delta_starts <= applied_counts)
    if is_contiguous.any():
        deltas = [update.deltas[row] for row in rows[is_contiguous].tolist()]
        engine.apply_history_deltas(users[is_contiguous], deltas, event_counts[is_contiguous])
    engine.reload_histories(users[is_newer & ~is_contiguous])


def apply_catalogue_update(engine: Engine, update: CatalogueUpdate) -> None:
    """Bring the replica of the catalogue up to the last version in `update`."""
    latest_version = update.versions[-1]
    missing_count = latest_version - engine.catalogue.version
    if missing_count > len(update):
        engine.reload_catalogue()
    elif missing_count > 0:
        engine.apply_item_changes(update.items[-missing_count:], latest_version)
