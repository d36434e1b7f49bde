"""Replicas converge although updates are duplicated, reordered or lost."""

import pytest

from sharding.distributed import replication
from sharding.distributed.messages import CatalogueUpdate
from sharding.domain.catalogue import Item
from sharding.domain.constants import FORGET
from sharding.domain.events import Events
from sharding.domain.partitioning import get_history_key
from sharding.domain.settings import Settings
from sharding.engine import queries
from sharding.engine.state import Engine
from streamer.stores.memory import MemoryStore
from tests.support.engine_helpers import build_ratings, create_owner, save_writes


@pytest.fixture
def store():
    return MemoryStore(Settings(renew="never"))


@pytest.fixture
def owner(store):
    return create_owner(store)


@pytest.fixture
def replica(store):
    """An engine that owns no shard, and has loaded the user "a"."""
    engine = Engine(store.settings, store, [])
    engine.load_histories(engine.intern_users(["a"]))
    return engine


def publish_event(owner, store, event):
    """Store one event of the user "a", and return the update that carries it."""
    owner.process_events(event)
    write = owner.drain_writes()[0]
    store.write_batch(0, write)
    update = replication.build_version_update(owner.engine, owner.engine.intern_users(["a"]))
    update.delta_event_counts = [1]
    update.deltas = [(write.appended_histories | write.replaced_histories)[get_history_key("a")]]
    return update


def publish_ratings(owner, store, item_ids):
    return [publish_event(owner, store, build_ratings("a", {item: 5})) for item in item_ids]


def get_rated_items(engine):
    (user,) = engine.intern_users(["a"])
    return sorted(engine.items.get_ids(queries.get_user_ratings(engine, user).items))


def test_next_history_version_is_applied_from_its_delta(owner, store, replica):
    first, _ = publish_ratings(owner, store, ["x", "y"])
    replication.apply_history_update(replica, first)
    assert get_rated_items(replica) == ["x"]  # a reload would also have found "y"


def test_history_version_gap_reloads_from_store(owner, store, replica):
    _, second, _ = publish_ratings(owner, store, ["x", "y", "z"])
    replication.apply_history_update(replica, second)
    assert get_rated_items(replica) == ["x", "y", "z"]


def test_history_update_from_before_forget_is_ignored(owner, store, replica):
    first, second = publish_ratings(owner, store, ["x", "y"])
    erasure = publish_event(owner, store, Events.from_columns(["a"], [""], [FORGET], [2]))
    for update in (first, erasure, second, first):
        replication.apply_history_update(replica, update)
    versions = replica.get_history_versions(replica.intern_users(["a"]))
    assert get_rated_items(replica) == []
    assert versions.erased_at.tolist() == [2]
    assert versions.event_counts.tolist() == [1]


def test_history_update_skips_unloaded_user(owner, store):
    engine = Engine(store.settings, store, [])
    engine.intern_users(["a"])
    (update,) = publish_ratings(owner, store, ["x"])
    replication.apply_history_update(engine, update)
    assert get_rated_items(engine) == []


def test_catalogue_update_applies_only_missing_versions(replica):
    first = Item("x", "First")
    second = Item("x", "Second")
    replication.apply_catalogue_update(replica, CatalogueUpdate([first], [1]))
    replication.apply_catalogue_update(replica, CatalogueUpdate([first, second], [1, 2]))
    replication.apply_catalogue_update(replica, CatalogueUpdate([first], [1]))
    assert replica.catalogue.version == 2
    assert replica.catalogue.titles == {"x": "Second"}


def test_catalogue_version_gap_reloads_from_store(owner, store, replica):
    owner.apply_item_changes([Item("x", "X"), Item("y", "Y")])
    save_writes(owner, store)
    replication.apply_catalogue_update(replica, CatalogueUpdate([Item("y", "Y")], [2]))
    assert replica.catalogue.titles == {"x": "X", "y": "Y"}
