"""The interface of `Engine`."""

import numpy as np
import pytest
from msgspec.structs import replace

from sharding.domain.catalogue import Item
from sharding.domain.partitioning import get_shard
from sharding.domain.settings import Settings
from sharding.engine import item_counts, queries
from sharding.engine.rating_state import REMOTE
from sharding.engine.state import Engine
from sharding.kernels.id_table import IdVocabulary
from streamer.stores.memory import MemoryStore
from tests.support.engine_helpers import (
    build_neighbour_list,
    build_ratings,
    create_owner,
    save_writes,
)

MANY_IDS = [f"id{number}" for number in range(100)]


@pytest.fixture
def store():
    """A store in which "fan" has the neighbour "author", who has rated "x" and "y"."""
    store = MemoryStore(Settings(renew="never"))
    owner = create_owner(store)
    owner.process_events(build_ratings("author", {"x": 5, "y": 3}))
    owner.replace_neighbours(
        owner.engine.intern_users(["fan"]), [build_neighbour_list({"author": 1})]
    )
    save_writes(owner, store)
    return store


@pytest.fixture
def engine(store):
    return Engine(store.settings, store, [0])


def apply_ratings(engine, user_id, ratings):
    engine.apply_events(engine.encode_events(build_ratings(user_id, ratings)))


def get_top_items(engine, user_id):
    top_lists = queries.get_current_lists(engine, engine.intern_users([user_id]))
    return engine.items.get_ids(top_lists.columns)


def test_intern_users_assigns_owner_shards():
    store = MemoryStore(Settings(shards=4))
    engine = Engine(store.settings, store, [3, 1])
    users = engine.intern_users(MANY_IDS)
    shards = np.array([get_shard(user_id, 4) for user_id in MANY_IDS])
    is_owned = np.isin(shards, [3, 1])
    assert engine.get_owner_shards(users).tolist() == np.where(is_owned, shards, REMOTE).tolist()
    assert engine.select_remote_users(users).tolist() == users[~is_owned].tolist()
    assert engine.select_shard_users(users, 1).tolist() == users[shards == 1].tolist()
    groups = engine.iter_rows_by_shard(users[is_owned])
    assert [(shard, rows.tolist()) for shard, rows in groups] == [
        (shard, np.flatnonzero(shards[is_owned] == shard).tolist()) for shard in (3, 1)
    ]


def test_set_remote_item_counts_resizes_arrays_and_adds_counts(engine):
    remote_items = IdVocabulary()
    remote_items.intern_ids(["x", *MANY_IDS])
    counts = np.full(len(remote_items), 2, np.int32)
    encoded_counts = item_counts.encode_item_counts(
        remote_items, rating_counts=counts + 1, like_counts=counts
    )
    engine.set_remote_item_counts([encoded_counts, b""])
    assert len(engine.unavailable) >= len(engine.items) > len(MANY_IDS)
    totals = engine.count_item_likes()
    assert totals[engine.items.find_codes(["x", "y", "id0"])].tolist() == [3, 1, 2]


def test_decode_histories_resizes_arrays_without_applying_events(engine):
    users = engine.intern_users(["author"])
    decoded = engine.decode_histories(users, engine.read_histories(["author"]))
    assert decoded.event_counts.tolist() == [2]
    assert len(engine.unavailable) >= len(engine.items) >= 2
    assert engine.get_rating_counts(users).tolist() == [0]


def test_materialize_lists_loads_neighbours_on_demand(engine):
    (author,) = engine.intern_users(["author"])
    assert engine.find_loaded_users(["author", "unknown"]).tolist() == [-1, -1]
    assert get_top_items(engine, "fan") == ["x", "y"]
    assert engine.find_loaded_users(["author", "unknown"]).tolist() == [author, -1]


def test_apply_events_updates_fan_list_and_statistics(engine):
    get_top_items(engine, "fan")
    engine.drain_changed_users()
    engine.drain_statistics()
    apply_ratings(engine, "author", {"z": 4})
    assert get_top_items(engine, "fan") == ["x", "z", "y"]
    assert engine.users.get_ids(engine.drain_changed_users()) == ["fan"]
    assert engine.drain_statistics().delivery_count == 1
    assert engine.drain_statistics().delivery_count == 0


def test_reload_histories_keeps_newer_version_in_memory(engine):
    users = engine.intern_users(["author"])
    engine.load_histories(users)
    apply_ratings(engine, "author", {"z": 4})
    engine.reload_histories(users)
    assert engine.get_history_versions(users).event_counts.tolist() == [3]


def test_item_availability_updates_top_lists(engine):
    get_top_items(engine, "fan")
    engine.apply_item_changes([Item("x", available=False)], version=1)
    assert get_top_items(engine, "fan") == ["y"]
    engine.apply_item_changes([Item("x", available=True)], version=2)
    assert get_top_items(engine, "fan") == ["x", "y"]


@pytest.mark.parametrize(
    ("settings", "expected_counts"),
    [
        (Settings(), [0, 1, 0, 0, 1, 0]),
        (Settings(renew="never"), [0] * 6),
        (Settings(similarity="recent"), [1] * 6),
    ],
)
def test_claim_due_users_reports_each_threshold_once(engine, settings, expected_counts):
    engine.update_settings(settings)
    users = engine.intern_users(["new", "new"])
    claim_counts = []
    for item_id in MANY_IDS[:6]:
        apply_ratings(engine, "new", {item_id: 5})
        claim_counts.append(len(engine.claim_due_users(users)))
    assert claim_counts == expected_counts


def test_update_settings_ignores_older_revision(engine):
    newer_settings = replace(engine.settings, revision=2)
    engine.update_settings(newer_settings)
    engine.update_settings(replace(engine.settings, revision=1))
    assert engine.settings == newer_settings
