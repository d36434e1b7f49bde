"""Mutations of the product, each of which breaks one numbered rule of docs/internals.md."""

import re

from msgspec.structs import replace

from sharding.distributed import event_order, item_order, replication
from sharding.distributed.forwarding import Forwarder
from sharding.distributed.messages import UsersErased
from sharding.distributed.outbox import Outbox
from sharding.distributed.state_machine import ShardStateMachine
from sharding.domain.partitioning import get_shard
from sharding.domain.storage import WriteBatch
from sharding.engine import merges
from streamer.backends.cluster import waiter
from streamer.kafka.client import KafkaClients
from streamer.stores.redis import store as redis_store
from streamer.stores.redis.store import RedisStore


def wrap_function(monkeypatch, owner, name, wrapper):
    """Replace `owner.name` by a call of `wrapper(original, *arguments)`."""
    original = getattr(owner, name)
    monkeypatch.setattr(
        owner, name, lambda *arguments, **keywords: wrapper(original, *arguments, **keywords)
    )


def delete_script_lines(monkeypatch, name, pattern):
    """Delete the matches of `pattern` from the Lua script `name`."""
    script, match_count = re.subn(pattern, "", getattr(redis_store, name))
    assert match_count
    monkeypatch.setattr(redis_store, name, script)


# Rule 1: routers may repeat, but never skip.


def accept_duplicate_events(monkeypatch):
    def claim_all_rows(original, *arguments):
        return original(*arguments) | True

    wrap_function(monkeypatch, ShardStateMachine, "_deduplicate_rows", claim_all_rows)


def skip_send_confirmation(monkeypatch):
    monkeypatch.setattr(KafkaClients, "confirm_sends", lambda *_: [])


# Rule 2: a step is one atomic write.


def omit_outbox_from_write(monkeypatch):
    def build_commands(original, store, shard, batch):
        checkpoint = batch.checkpoint and replace(batch.checkpoint, outbox=[])
        return original(store, shard, replace(batch, checkpoint=checkpoint))

    wrap_function(monkeypatch, RedisStore, "_build_commands", build_commands)


def commit_offset_separately(monkeypatch):
    def commit_writes(original, store, writes):
        checkpoints = {
            shard: WriteBatch(checkpoint=batch.checkpoint) for shard, batch in writes.items()
        }
        original(store, checkpoints)
        original(store, writes)

    wrap_function(monkeypatch, RedisStore, "commit_writes", commit_writes)


# Rule 3: fencing tokens.


def skip_write_fencing(monkeypatch):
    delete_script_lines(monkeypatch, "FENCED_WRITE", r"if token ~= .*")


def skip_idle_token_check(monkeypatch):
    monkeypatch.setattr(RedisStore, "verify_tokens", lambda *_: None)


def check_token_after_read(monkeypatch):
    def read_then_check(original, store, *arguments, **keywords):
        reply = original(store, *arguments, **keywords)
        store.verify_tokens(list(store._tokens))
        return reply

    wrap_function(monkeypatch, RedisStore, "_read_fenced", read_then_check)
    delete_script_lines(monkeypatch, "FENCED_READ", r"if ARGV.*")


def keep_token_constant(monkeypatch):
    def commit_writes(original, store, writes):
        tokens = dict(store._tokens)
        original(store, writes)
        store._tokens |= tokens

    wrap_function(monkeypatch, RedisStore, "commit_writes", commit_writes)
    delete_script_lines(monkeypatch, "FENCED_WRITE", r".*ARGV\[2\].*")


# Rule 4: a reload recomputes every list.


def trust_stored_lists(monkeypatch):
    def load_without_storing(original, state_machine, *arguments):
        original(state_machine, *arguments)
        state_machine.engine.recompute_stale_lists()
        state_machine.engine.drain_changed_users()

    wrap_function(monkeypatch, ShardStateMachine, "__init__", load_without_storing)


# Rule 5: history updates are versioned.


def ignore_version_gaps(monkeypatch):
    def apply_update(original, engine, update):
        original(engine, replace(update, delta_event_counts=update.event_counts))

    wrap_function(monkeypatch, replication, "apply_history_update", apply_update)


# Rule 6: a change reaches the fans in all of a worker's shards.


def store_only_recipient_lists(monkeypatch):
    def handle_message(original, state_machine, shard, message):
        original(state_machine, shard, message)
        vars(state_machine).setdefault("recipients", set()).add(shard)

    def drain_writes(original, state_machine):
        writes = original(state_machine)
        recipients = vars(state_machine).pop("recipients", state_machine.checkpoints)
        return {
            shard: batch if shard in recipients else replace(batch, lists={})
            for shard, batch in writes.items()
        }

    wrap_function(monkeypatch, ShardStateMachine, "handle_message", handle_message)
    wrap_function(monkeypatch, ShardStateMachine, "drain_writes", drain_writes)


def omit_local_messages(monkeypatch):
    def add_remote_message(original, *arguments, is_local=False):
        if not is_local:
            original(*arguments)

    wrap_function(monkeypatch, Outbox, "add_message", add_remote_message)


# Rule 7: a subscription is never removed.


def unsubscribe_on_forget(monkeypatch):
    def on_users_erased(original, state_machine, users):
        original(state_machine, users)
        subscriptions = state_machine._subscriptions
        subscriptions.get_subscribers(users)
        subscriptions._subscribed[users] = False

    wrap_function(monkeypatch, ShardStateMachine, "on_users_erased", on_users_erased)


def unsubscribe_with_last_fan(monkeypatch):
    def handle_message(original, state_machine, shard, message):
        original(state_machine, shard, message)
        if type(message) is UsersErased:
            state_machine._subscriptions._subscribed[:, get_shard(message.users[0], 2)] = False

    wrap_function(monkeypatch, ShardStateMachine, "handle_message", handle_message)


# Rule 10: `wait` follows the whole chain of messages.


def wait_one_round(monkeypatch):
    monkeypatch.setattr(waiter, "MAX_ROUNDS", 1)


# Rules 11 and 12: barriers and provenance.


def ignore_erasure_barrier(monkeypatch):
    monkeypatch.setattr(event_order, "_is_erased", lambda *_: False)


def discard_provenance_on_reload(monkeypatch):
    monkeypatch.setattr(RedisStore, "read_event_provenance", lambda *_: {})


def skip_undated_write_tracking(monkeypatch):
    monkeypatch.setattr(event_order, "WINDOW_CAPACITY", 0)


def apply_item_changes_in_arrival_order(monkeypatch):
    monkeypatch.setattr(item_order, "_is_later", lambda *_: True)


# Rule 13: with `recent`, every worker replicates every user.


def skip_broadcast(monkeypatch):
    monkeypatch.setattr(ShardStateMachine, "_broadcast_deltas", lambda *_: None)


def ignore_new_remote_users(monkeypatch):
    def apply_update(original, engine, update):
        with monkeypatch.context() as context:
            context.setattr(engine, "has_all_users", False)
            original(engine, update)

    wrap_function(monkeypatch, replication, "apply_history_update", apply_update)


def skip_subscriptions_after_switch(monkeypatch):
    def replace_if_fixed(original, state_machine, *arguments):
        if not state_machine.engine.settings.is_recent:
            original(state_machine, *arguments)

    wrap_function(monkeypatch, ShardStateMachine, "on_neighbours_replaced", replace_if_fixed)


# Rule 14: merges forward events through the inboxes.


def ignore_late_join(monkeypatch):
    def add_source(original, table, event, link, histories, erased_by):
        return merges.Resolution() if erased_by else original(table, event, link, histories, None)

    wrap_function(monkeypatch, merges.MergeTable, "_add_source", add_source)


def skip_forward_rounds(monkeypatch):
    monkeypatch.setattr(waiter, "MAX_FORWARD_ROUNDS", 0)


def accept_repeated_forwards(monkeypatch):
    def handle_message(forwarder, shard, message):
        forwarder.resolve_events(shard, message.events)

    monkeypatch.setattr(Forwarder, "handle_message", handle_message)
