"""A record stream that runs while a test injects faults, and the check for data loss."""

import json
import time
from contextlib import contextmanager, suppress
from itertools import count, cycle, islice
from random import Random
from threading import Event, Thread

import psutil
from confluent_kafka import Producer

from tests.support import event_streams
from tests.support.cluster_harness import get_record_key
from tests.support.polling import wait_until
from tests.support.reference import Reference, assert_exact, export_neighbour_lists, get_item_scores

INITIAL_RATING_COUNT = 4000


def generate_initial_ratings():
    """Return the ratings that a workload's deployment is loaded with."""
    return event_streams.generate_ratings(Random(0), INITIAL_RATING_COUNT, users=150, items=200)


def generate_mixed_batches():
    """Yield batches of mixed records indefinitely, with growing numbers of users and items."""
    random = Random(1)
    for batch_index in count():
        yield event_streams.generate_mixed_records(
            random,
            40,
            users=160 + batch_index // 8,
            items=210 + batch_index // 8,
            start=INITIAL_RATING_COUNT + 40 * batch_index,
            forgets=0.004,
        )


class FaultWorkload:
    """Streams records to a deployment that was loaded with `generate_initial_ratings()`.

    `records` lists every record that the deployment is expected to have applied.
    """

    def __init__(self, cluster, batches=None, **producer_settings):
        self.cluster = cluster
        self.records = generate_initial_ratings()
        self.batches = batches or generate_mixed_batches()
        self.groups = None
        self._next_groups = cycle(["4x5,12x2", "6x2,6x1"])
        self._delivery_errors = []
        self._sent_count = 0
        self._stop_event = Event()
        self._thread = None
        settings = {"bootstrap.servers": cluster.connection["kafka"], "enable.idempotence": True}
        self._producer = Producer(settings | {"log_level": 0} | producer_settings)
        cluster.callback(self._stop_stream)

    def start_stream(self):
        """Start a thread that sends a batch every 0.1 s, and return the workload."""
        self._stop_event.clear()
        self._thread = Thread(target=self._stream_batches)
        self._thread.start()
        return self

    def send(self, records):
        """Produce `records` without waiting for acknowledgements."""
        self.records += records
        self._sent_count += len(records)
        for record in records:
            self._producer.produce(
                self.cluster.topic,
                json.dumps(record),
                get_record_key(record),
                on_delivery=lambda error, _: self._delivery_errors.append(error),
            )
        self._producer.poll(0)

    def send_batches(self, batch_count):
        """Produce the next `batch_count` batches."""
        self.send([record for batch in islice(self.batches, batch_count) for record in batch])

    def pause_stream(self):
        """Stop the stream and wait until Kafka has acknowledged every record."""
        self._stop_stream()
        assert self._producer.flush(60) == 0
        assert self._delivery_errors == [None] * self._sent_count

    def refresh(self):
        """Request a neighbour refresh with different `groups` from the previous one."""
        self.groups = next(self._next_groups)
        self.cluster.recommender.refresh(groups=self.groups)

    @contextmanager
    def suspend_workers_mid_stream(self, refresh=True):
        """Suspend the workers while they have lag, optionally request a refresh, and yield them."""
        self.pause_stream()
        self.cluster.recommender.wait(90)  # ensures that loading has finished on a slow machine
        self.start_stream()
        workers = self.cluster.get_worker_processes()

        def suspend_and_get_lag():
            _apply_to_processes(workers, psutil.Process.resume)
            time.sleep(0.03)
            _apply_to_processes(workers, psutil.Process.suspend)
            return self.cluster.get_lag()

        try:
            wait_until(suspend_and_get_lag)
            if refresh:
                self.refresh()
            yield workers
        finally:
            _apply_to_processes(workers, psutil.Process.resume)

    def assert_nothing_lost(self):
        """Stop the stream, then compare ratings, lists and settings with the reference."""
        recommender = self.cluster.recommender
        initial_sent_count = self._sent_count
        if self._thread:
            wait_until(lambda: self._sent_count > initial_sent_count + 200)
        self.pause_stream()
        recommender.wait(120)
        assert {"unrate", "forget", "item"} < {record.get("op") for record in self.records}
        reference = Reference(self.records)
        date = INITIAL_RATING_COUNT + 200
        assert_exact(recommender, reference, [date])
        status = recommender.status()
        neighbours = export_neighbour_lists(recommender, at=date)
        assert status.ratings == len(reference.get_all_ratings())
        assert status.settings["groups"] == self.groups
        fans = export_neighbour_lists(recommender)
        assert any(int(user[1:]) >= 150 for user in fans), "no new user has neighbours"
        for user in sorted(neighbours)[::20]:  # checks the workers' in-memory state
            expected = reference.rank_items(user, neighbours[user], date)
            assert get_item_scores(recommender.top5(user, date, timeout=30)) == expected[:5]
        assert "Traceback" not in self.cluster.log_path.read_text()

    def _stream_batches(self):
        while not self._stop_event.wait(0.1):
            self.send(next(self.batches))

    def _stop_stream(self):
        self._stop_event.set()
        if self._thread:
            self._thread.join()
        self._thread = None


def start_workload(cluster, worker_count=2, *arguments, batches=None, **options):
    """Load `cluster` with `options`, start its workers and return a running workload."""
    cluster.load(generate_initial_ratings(), groups="5x3,10x1", **options)
    cluster.start_workers(worker_count, *arguments)
    workload = FaultWorkload(cluster, batches)
    workload.send_batches(15)
    return workload.start_stream()


def _apply_to_processes(processes, action):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            action(process)
