"""Scenarios in which Kafka loses the end of a log and reuses its offsets.

Each `run_*` function takes the `create_cluster` fixture, and raises `AssertionError` if a new
record is skipped without a `TruncationError`.
"""

from contextlib import suppress

from streamer.kafka.truncation import TruncationError
from tests.simulation.invariants import check_lists
from tests.simulation.records import FAN, INITIAL_RATINGS, NEIGHBOUR, build_ratings

LOST_RECORD_COUNT = 3


def produce_ratings(cluster, item_prefix, record_count):
    """Append `record_count` input records, each with a rating of a different item."""
    for index in range(record_count):
        cluster.produce_records(*build_ratings(NEIGHBOUR, [f"{item_prefix}{index}"]))


def create_cluster_with_history(create_cluster):
    """Return a cluster whose idle worker has read one input and inbox record for each rating."""
    cluster = create_cluster(INITIAL_RATINGS, shards=1)
    cluster.start_worker(0)
    for index in range(LOST_RECORD_COUNT + 1):
        produce_ratings(cluster, f"old{index}-", 1)
        cluster.run_until_idle()
    return cluster


def truncate_and_refill(cluster, topic_kind, new_record_count):
    """Replace the last `LOST_RECORD_COUNT` records of the "ratings" or the "inbox" topic."""
    topic = getattr(cluster.topics, topic_kind)
    cluster.kafka.truncate_log(topic, partition=0, record_count=LOST_RECORD_COUNT)
    if topic_kind == "ratings":
        produce_ratings(cluster, "new", new_record_count)
    else:  # simulate another worker's messages
        first_record = cluster.kafka.topics[topic][0][0]
        for _ in range(new_record_count):
            cluster.kafka.append_record(topic, 0, first_record.value, key=b"1")


def run_truncation_before_restart(create_cluster):
    """The worker restarts after the truncation."""
    cluster = create_cluster_with_history(create_cluster)
    truncate_and_refill(cluster, "ratings", new_record_count=5)
    cluster.workers[0].crash()
    _assert_applied_or_reported(cluster)


def run_truncation_with_reconnect(create_cluster):
    """The worker keeps running, and its clients reconnect."""
    cluster = create_cluster_with_history(create_cluster)
    truncate_and_refill(cluster, "ratings", new_record_count=5)
    _assert_applied_or_reported(cluster)


def run_truncation_before_wait(create_cluster):
    """No worker runs, and the stored offset equals the new end of the log."""
    cluster = create_cluster_with_history(create_cluster)
    cluster.workers[0].is_paused = True
    truncate_and_refill(cluster, "ratings", new_record_count=LOST_RECORD_COUNT)
    with suppress(TruncationError):
        cluster.run_until_exit(cluster.start_wait(lambda: check_lists(cluster)))


def run_truncation_of_uncommitted_input(create_cluster):
    """The routing worker crashes after its send, so only the receiver knows the lost offsets."""
    cluster = create_cluster(INITIAL_RATINGS)
    routing_worker = cluster.start_worker(0)
    cluster.start_worker(1)
    cluster.run_until_idle()
    cluster.produce_records(*build_ratings(FAN, "x"))
    routing_worker.run_until_effect("confirm")
    routing_worker.crash()
    routing_worker.is_paused = True
    cluster.run_until_idle()
    cluster.kafka.truncate_log(cluster.topics.ratings, partition=0, record_count=1)
    cluster.produce_records(*build_ratings(FAN, "y"))
    routing_worker.is_paused = False
    _assert_applied_or_reported(cluster)


def _assert_applied_or_reported(cluster):
    with suppress(TruncationError):
        cluster.run_until_idle()
        check_lists(cluster)
