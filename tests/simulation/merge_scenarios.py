"""Hand-written interleavings of merges, in the form of `scripted_scenarios`."""

from itertools import pairwise

from sharding.distributed.messages import ForwardedEvents, decode_message
from tests.simulation.invariants import check_idle_state, check_lists
from tests.simulation.records import FAN, INITIAL_RATINGS, find_user_id

CHAIN_LENGTH = 12


def run_repeated_forward(create_cluster):
    """A forwarded undated rating, which its time does not identify, reaches its inbox twice."""
    visitor = find_user_id("visitor", shard=0)
    cluster = create_cluster(INITIAL_RATINGS, aggregate="sum")
    cluster.start_worker(0, 1)
    cluster.produce_undated({"op": "merge", "user": visitor, "into": FAN})
    cluster.produce_undated({"user": visitor, "item": "a", "rating": 1})
    cluster.move_reference_events(visitor, FAN)
    cluster.run_until_idle()
    for record in list(cluster.kafka.topics[cluster.topics.inbox][1]):
        if isinstance(decode_message(record.value), ForwardedEvents):
            cluster.kafka.append_record(cluster.topics.inbox, 1, record.value)
    cluster.run_until_idle()
    check_idle_state(cluster)


def run_wait_for_chain_of_merges(create_cluster):
    """A rating crosses many merges, while `wait` advances after each step of a worker."""
    users = [find_user_id(f"alias{index}-", shard=index % 2) for index in range(CHAIN_LENGTH)]
    cluster = create_cluster(INITIAL_RATINGS)
    workers = [cluster.start_worker(0), cluster.start_worker(1)]
    for source, target in pairwise(users):
        cluster.produce_undated({"op": "merge", "user": source, "into": target})
    cluster.run_until_idle()
    cluster.produce_undated({"user": users[0], "item": "a", "rating": 1})
    cluster.move_reference_events(users[0], users[-1])
    process = cluster.start_wait(lambda: check_lists(cluster))
    while not process.dead:
        for worker in workers:
            worker.run_until_idle()
            while process.is_runnable:
                process.run_step()
