"""Interleavings that random scenarios rarely produce.

Each `run_*` function takes the `create_cluster` fixture, and raises `AssertionError` if an
invariant is violated.
"""

from msgspec.structs import replace

from sharding.distributed.messages import (
    ReplaceNeighbours,
    SearchRequest,
    SearchResponse,
    SubscribeRequest,
    encode_message,
)
from tests.simulation.invariants import (
    check_idle_state,
    check_lists,
    check_nearest_neighbours,
    has_neighbour,
    read_neighbour_list,
)
from tests.simulation.records import (
    FAN,
    INITIAL_RATINGS,
    NEIGHBOUR,
    NEW_USER,
    build_forget,
    build_ratings,
    find_user_id,
)


def run_first_write_loss(create_cluster):
    """Redis loses only the first write after a load, so the token of the load is still stored."""
    cluster = create_cluster(INITIAL_RATINGS, shards=1)
    worker = cluster.start_worker(0)
    cluster.run_until_idle()
    cluster.produce_records(*build_ratings(NEIGHBOUR, "x"))
    while cluster.store.read_checkpoints([0])[0].inbox_offset == 0:
        worker.process.run_step()
    cluster.lose_writes(shard=0, write_count=1)
    _process_records(cluster, *build_ratings(NEIGHBOUR, "y"))
    check_idle_state(cluster)


def run_idle_shard_write_loss(create_cluster):
    """Redis loses the writes of a shard that receives no further input."""
    cluster = create_cluster(INITIAL_RATINGS, shards=1)
    cluster.start_worker(0)
    cluster.run_until_idle()
    write_count = cluster.redis.write_count
    _process_records(cluster, *build_ratings(NEIGHBOUR, "x"))
    cluster.lose_writes(shard=0, write_count=cluster.redis.write_count - write_count)
    cluster.run_until_idle()
    check_idle_state(cluster)


def run_gradual_switch_to_recent(create_cluster):
    """A refresh to `recent` reaches shard 1 long before shard 0, which meanwhile gains a user."""
    cluster = create_cluster(build_ratings(NEIGHBOUR, "abc"))
    cluster.has_switched_mode = True
    cluster.start_worker(0)
    cluster.start_worker(1)
    settings = replace(cluster.settings, similarity="recent", revision=1)
    (record,) = encode_message(ReplaceNeighbours(settings, [], [], []))

    cluster.kafka.append_record(cluster.topics.inbox, 1, record)
    _process_records(cluster, *build_ratings(FAN, "a"))
    assert has_neighbour(cluster, FAN, NEIGHBOUR)
    late_user = find_user_id("late", shard=0)
    _process_records(cluster, *build_ratings(NEIGHBOUR, "x"), *build_ratings(late_user, "yz"))
    check_idle_state(cluster)

    cluster.kafka.append_record(cluster.topics.inbox, 0, record)
    cluster.run_until_idle()
    _process_records(cluster, *build_ratings(NEW_USER, "y"))
    assert check_nearest_neighbours(cluster, NEW_USER) == [late_user]


def run_reassignment_with_stale_replica(create_cluster):
    """A worker acquires a shard while an update about one of that shard's users is unread."""
    neighbour = find_user_id("neighbour", shard=0, shard_count=3)
    fan = find_user_id("fan", shard=1, shard_count=3)
    other_fan = find_user_id("other", shard=2, shard_count=3)
    ratings = [
        *build_ratings(neighbour, "abc"),
        *build_ratings(fan, "abd"),
        *build_ratings(other_fan, "abe"),
    ]
    cluster = create_cluster(ratings, shards=3)
    former_owner = cluster.start_worker(0, 1)
    new_owner = cluster.start_worker(2)
    cluster.run_until_idle()
    cluster.kafka.hidden_partitions = {(cluster.topics.inbox, 2)}
    _process_records(cluster, *build_ratings(neighbour, "x"))
    former_owner.shards = (1,)
    new_owner.shards = (0, 2)
    cluster.run_until_idle()
    # The update is now about one of the worker's own users, so the worker drops it.
    cluster.kafka.hidden_partitions = set()
    cluster.run_until_idle()
    check_idle_state(cluster)
    _process_records(cluster, *build_ratings(neighbour, "y"))
    check_idle_state(cluster)


def run_late_erasure_message(create_cluster):
    """A paused former owner reports a fan's erasure after the fan has returned.

    If shards unsubscribed, that message would undo the new owner's subscription.
    """
    cluster = create_cluster(INITIAL_RATINGS)
    routing_worker = cluster.start_worker(0)
    former_owner = cluster.start_worker(1)
    cluster.run_until_idle()
    cluster.produce_records(build_forget(FAN))
    routing_worker.run_until_idle()
    former_owner.run_until_effect("eval")
    former_owner.run_until_effect("send")
    former_owner.is_paused = True
    cluster.start_worker(1)
    cluster.run_until_idle()
    _process_records(cluster, *build_ratings(FAN, "ab", time=60))
    assert has_neighbour(cluster, FAN, NEIGHBOUR)
    _resume_worker(former_owner, shards=())
    cluster.run_until_idle()
    _process_records(cluster, *build_ratings(NEIGHBOUR, "x"))
    check_idle_state(cluster)


def run_forgotten_neighbour_return(create_cluster):
    """A forgotten user returns, twice, to a fan whose shard subscribed before the erasure."""
    cluster = create_cluster(INITIAL_RATINGS)
    cluster.start_worker(0)
    cluster.start_worker(1)
    _process_records(cluster, build_forget(NEIGHBOUR))
    _process_records(cluster, *build_ratings(NEIGHBOUR, "abx", time=60))
    _run_refresh(cluster)
    assert has_neighbour(cluster, FAN, NEIGHBOUR)
    _process_records(cluster, build_forget(NEIGHBOUR, time=70))
    _process_records(cluster, *build_ratings(NEIGHBOUR, "aby", time=80))
    _run_refresh(cluster)
    _process_records(cluster, *build_ratings(NEIGHBOUR, "z", time=90))
    assert has_neighbour(cluster, FAN, NEIGHBOUR)
    check_idle_state(cluster)


def run_crash_between_shard_writes(create_cluster):
    """A worker crashes between the commits of its two shards.

    The fan's new owner has already loaded, so only the local message can deliver the update.
    """
    cluster = create_cluster(INITIAL_RATINGS)
    worker = cluster.start_worker(0, 1)
    # The first send connects the producer, which causes a verification of the logs.
    _process_records(cluster, *build_ratings(NEIGHBOUR, "w"))
    cluster.produce_records(*build_ratings(NEIGHBOUR, "x"))
    worker.run_until_effect("confirm")  # after the commit of the input's fingerprint
    worker.run_until_effect("eval", 0)
    cluster.start_worker(1).run_until_idle()
    worker.run_until_effect("eval", 1)
    worker.shards = (0,)
    worker.crash()
    cluster.run_until_idle()
    check_idle_state(cluster)


def run_update_from_newer_owner(create_cluster):
    """A worker that has lost one of its shards receives an update about a user of that shard."""
    cluster = create_cluster(INITIAL_RATINGS)
    former_owner = _start_partly_fenced_worker(cluster)
    _process_records(cluster, *build_ratings(NEIGHBOUR, "x"))
    wait_process = cluster.start_wait(lambda: check_lists(cluster))
    _hide_first_shard(cluster)
    for _ in range(60):
        former_owner.process.run_step()
        while wait_process.is_runnable:
            wait_process.run_step()
    cluster.kafka.hidden_partitions = set()
    _resume_worker(former_owner, shards=(1,))
    cluster.run_until_exit(wait_process)


def run_search_of_fenced_shard(create_cluster):
    """A worker that has lost one of its shards finds a neighbour there who has been forgotten."""
    cluster = create_cluster(INITIAL_RATINGS)
    former_owner = _start_partly_fenced_worker(cluster)
    _process_records(cluster, build_forget(NEIGHBOUR))
    _process_records(cluster, *build_ratings(NEW_USER, "abc"))
    _hide_first_shard(cluster)
    former_owner.run_until_effect("eval", 1)
    former_owner.run_until_effect("poll")
    cluster.kafka.hidden_partitions = set()
    _resume_worker(former_owner, shards=(1,))
    cluster.run_until_idle()
    check_idle_state(cluster)


def run_read_of_lost_writes(create_cluster):
    """A former owner reads the new owner's writes, and Redis then loses them.

    The loss restores the former owner's token, so only the read itself can detect the problem.
    """
    cluster = create_cluster(INITIAL_RATINGS, shards=1)
    former_owner = cluster.start_worker(0)
    former_owner.run_until_effect("mget")
    former_owner.is_paused = True
    write_count = len(cluster.redis.undo_logs[0])
    new_owner = cluster.start_worker(0)
    _process_records(cluster, *build_ratings(NEIGHBOUR, "x"))
    former_owner.process.run_step()
    cluster.lose_writes(shard=0, write_count=len(cluster.redis.undo_logs[0]) - write_count)
    former_owner.is_paused = False
    new_owner.shards = ()
    new_owner.crash()
    cluster.run_until_idle()
    check_idle_state(cluster)


def run_unrate_after_forget(create_cluster):
    """The first event of a forgotten user is an `unrate`."""
    cluster = create_cluster(INITIAL_RATINGS)
    cluster.start_worker(0, 1)
    _process_records(cluster, build_forget(NEIGHBOUR))
    _process_records(cluster, {"op": "unrate", "user": NEIGHBOUR, "item": "a", "time": 60})
    check_idle_state(cluster)


def run_crash_during_search(create_cluster, message_type):
    """A worker crashes just before it sends the search's message of `message_type`."""
    cluster = create_cluster(INITIAL_RATINGS)
    routing_worker = cluster.start_worker(0)
    searching_worker = cluster.start_worker(1)
    cluster.run_until_idle()
    cluster.produce_records(*build_ratings(NEW_USER, "ac"))
    routing_worker.run_until_idle()
    senders = {
        SearchRequest: searching_worker,
        SearchResponse: routing_worker,
        SubscribeRequest: searching_worker,
    }
    for sent_type, worker in senders.items():
        if sent_type is message_type:
            worker.run_until_sending(message_type)
            worker.crash()
            break
        worker.run_until_idle()
    _wait_and_check_lists(cluster)
    assert check_nearest_neighbours(cluster, NEW_USER) == [NEIGHBOUR, FAN]
    _process_records(cluster, *build_ratings(NEIGHBOUR, "x"))
    check_idle_state(cluster)


def run_repeated_crashes_before_search(create_cluster):
    """A worker repeatedly crashes before it sends a search request. Its outbox must not grow."""
    cluster = create_cluster(INITIAL_RATINGS)
    routing_worker = cluster.start_worker(0)
    searching_worker = cluster.start_worker(1)
    cluster.produce_records(*build_ratings(NEW_USER, "ac"))
    routing_worker.run_until_idle()
    for _ in range(3):
        searching_worker.run_until_sending(SearchRequest)
        searching_worker.crash()
    assert len(cluster.store.read_checkpoints([1])[1].outbox) == 1


def run_crash_during_forget(create_cluster, message_type):
    """A worker crashes just before it sends the erasure's message of `message_type`."""
    cluster = create_cluster(INITIAL_RATINGS)
    owner = cluster.start_worker(0)
    cluster.start_worker(1)
    cluster.run_until_idle()
    cluster.produce_records(build_forget(NEIGHBOUR))
    owner.run_until_sending(message_type)
    owner.crash()
    assert has_neighbour(cluster, FAN, NEIGHBOUR)
    _wait_and_check_lists(cluster)
    cluster.run_until_idle()
    check_idle_state(cluster)


def run_crash_during_refresh(create_cluster):
    """`refresh` is killed between two shards, and the first one's worker crashes before a send."""
    cluster = create_cluster(INITIAL_RATINGS, renew="never")
    worker = cluster.start_worker(0)
    cluster.start_worker(1)
    _process_records(cluster, *build_ratings(NEW_USER, "abcx"))
    refresh_process = cluster.start_refresh(groups="1x7")
    while refresh_process.next_effect[:2] != ("send", 1):
        refresh_process.run_step()
    refresh_process.kill()
    worker.run_until_sending(SubscribeRequest)
    worker.crash()
    cluster.produce_records(*build_ratings(NEW_USER, "y"))
    _wait_and_check_lists(cluster)
    assert read_neighbour_list(cluster, NEIGHBOUR).groups == "1x7"
    assert read_neighbour_list(cluster, FAN).groups == "2x3,3x1"
    assert has_neighbour(cluster, NEIGHBOUR, NEW_USER)

    _run_refresh(cluster)
    assert check_nearest_neighbours(cluster, NEIGHBOUR) == [NEW_USER]
    assert check_nearest_neighbours(cluster, FAN) == [NEIGHBOUR]
    assert check_nearest_neighbours(cluster, NEW_USER) == [NEIGHBOUR]
    check_idle_state(cluster)


def _process_records(cluster, *records):
    cluster.produce_records(*records)
    cluster.run_until_idle()


def _run_refresh(cluster):
    cluster.run_until_exit(cluster.start_refresh())
    cluster.run_until_idle()


def _wait_and_check_lists(cluster):
    cluster.run_until_exit(cluster.start_wait(lambda: check_lists(cluster)))


def _start_partly_fenced_worker(cluster):
    """Return a paused worker that owns shard 1, and has not detected that it lost shard 0."""
    worker = cluster.start_worker(0, 1)
    cluster.run_until_idle()
    worker.is_paused = True
    cluster.start_worker(0)
    return worker


def _hide_first_shard(cluster):
    """Hide the input partition and the inbox of shard 0 from the workers."""
    cluster.kafka.hidden_partitions = {(cluster.topics.ratings, 0), (cluster.topics.inbox, 0)}


def _resume_worker(worker, shards):
    worker.shards = shards
    worker.is_paused = False
