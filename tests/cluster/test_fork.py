"""A `Recommender` of a cluster works on both sides of `fork()`, as under gunicorn --preload."""

import json
import subprocess
import sys

import pytest

PROGRAM = """
import json, os, signal, sys
from streamer import Recommender

def use_connections(user):
    recommender.rate(user, "X", 1)
    assert recommender.top5("A").items[0].item == "Z"
    with recommender._backend.open_catalogue_session():
        pass
    recommender.status()

def get_kafka_client():
    return recommender._backend._kafka._kafka_clients._producer._current_client

recommender = Recommender.open(**json.loads(sys.argv[1]))
use_connections("before")
client = get_kafka_client()
# This record is still in the producer's buffer at the time of the fork, because of linger_ms.
client.send(sys.argv[3], b'{"user": "buffered", "item": "X", "rating": 1}')
# As if other threads were inside these critical sections at the time of the fork.
locks = [recommender._backend._lock, recommender._backend._catalogue_lock]
for lock in locks:
    lock.acquire()
if os.fork() == 0:
    signal.alarm(60)
    use_connections("child")
    if sys.argv[2] == "close":
        recommender.close()
    sys.exit()  # runs atexit handlers and finalizers
for lock in locks:
    lock.release()
assert os.wait()[1] == 0
use_connections("parent")
assert get_kafka_client() is client
"""


@pytest.mark.parametrize("exit_mode", ["close", pytest.param("exit", marks=pytest.mark.faults)])
def test_recommender_works_in_the_parent_and_the_child(isolated_cluster, exit_mode):
    ratings = {"user": list("AABB"), "item": list("XYXZ"), "rating": [4] * 4}
    isolated_cluster.configure_kafka(linger_ms=200, batch_size=16384)
    isolated_cluster.load(ratings)
    connection = json.dumps(isolated_cluster.connection, default=str)
    command = [sys.executable, "-c", PROGRAM, connection, exit_mode, isolated_cluster.topic]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")
    assert isolated_cluster.get_lag() == 4
