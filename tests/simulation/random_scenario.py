"""One seeded run: a random deployment, a mixed stream of events, and continuous random faults."""

from contextlib import closing
from random import Random

import pytest

from sharding.distributed import messages
from sharding.domain.settings import RECENT, SIMILARITIES, Settings
from sharding.engine.state import Engine, TopKConfig
from tests.simulation.faults import Fault, FaultInjector
from tests.simulation.invariants import check_idle_state, check_lists, check_nearest_neighbours
from tests.simulation.simulated_cluster import SimulatedCluster
from tests.support import event_streams

# Each scenario scales each of these by a random factor from 0 to 1.
MAX_FAULT_PROBABILITIES = {
    Fault.READ_FAILURE: 0.001,
    Fault.DELAYED_WRITE: 0.005,
    Fault.LOST_REPLY: 0.005,
    Fault.RETRIED_WRITE: 0.05,
    Fault.SEND_FAILURE: 0.02,
    Fault.DUPLICATE_SEND: 0.03,
    Fault.DROPPED_REQUEST: 0.5,
    Fault.PARTITION_LAG: 0.6,
    Fault.SHORT_FETCH: 0.9,
    Fault.RECONNECT: 0.01,
    Fault.CRASH: 0.02,
    Fault.PAUSE: 0.04,
    Fault.REBALANCE: 0.02,
    Fault.WRITE_LOSS: 0.04,
    Fault.REFRESH: 0.02,
    Fault.INTERRUPTED_REFRESH: 0.1,
}
STREAM_FAULT_BUDGET = 15
MAX_WAIT_FAULT_BUDGET = 5
GROUPS = ("1x1", "2x3,3x1", "1x1000,2x7,5x1")
USER_COUNT = 12
INITIAL_USER_COUNT = 9
ITEM_COUNT = 14
PHASE_SECONDS = 100  # between the first event times of consecutive phases
FAR_FUTURE_SECONDS = 10_000  # later than every rating of every phase
NEW_USER = "<new>"


def run_scenario(seed, scenario_class=None):
    """Run the scenario of `seed`, and return how often each fault was injected.

    `scenario_class` is a subclass of `RandomScenario` to run instead of it.

    Raises:
        AssertionError: An invariant is violated, or the cluster makes no progress.
    """
    with (
        pytest.MonkeyPatch.context() as monkeypatch,
        closing((scenario_class or RandomScenario)(monkeypatch, Random(seed))) as scenario,
    ):
        scenario.run_phases()
        return scenario.faults.counts


def _delimit_user_ids(records):
    """Put user ids in angle brackets, so that a search of the stored bytes has no false match."""
    return [
        record | {"user": f"<{record['user']}>"} if "user" in record else record
        for record in records
    ]


def _randomize_limits(monkeypatch, random):
    """Choose buffer and message sizes, including ones that a small data set exceeds."""
    top_k_config = TopKConfig(
        spare_candidate_count=random.choice([0, 1, 3]),
        counter_count=random.choice([1, 4, 16]),
        lookup_budget_ratio=random.choice([0.25, 1e6]),
    )
    monkeypatch.setattr(Engine, "top_k_config", top_k_config)
    monkeypatch.setattr(Engine, "trending_window", random.choice([2, 10, 8000]))
    monkeypatch.setattr(messages, "MAX_RECORD_BYTES", random.choice([200, 400, 900_000]))


def _generate_settings(random):
    return Settings(
        groups=random.choice(GROUPS),
        similarity=random.choice([RECENT, *SIMILARITIES]),
        min_rating=random.choice([None, None, 3000, -1000]),
        renew=random.choice(["newcomers"] * 5 + ["never"]),
        list_size=random.choice([1, 3, 5]),
        shards=random.choice([1, 2, 2, 3, 3, 4, 5, 6, 7, 8]),
    )


class RandomScenario:
    """Drives a `SimulatedCluster` with random input and faults, and checks the invariants.

    Args:
        monkeypatch: Applies the random size limits.
        random: The source of every decision, so that a seed reproduces a run.
    """

    def __init__(self, monkeypatch, random):
        self._random = random
        self.faults = FaultInjector(random, budget=0)
        _randomize_limits(monkeypatch, random)
        settings = _generate_settings(random)
        initial_ratings = event_streams.generate_ratings(
            random, random.choice([0, 20, 60]), INITIAL_USER_COUNT, ITEM_COUNT
        )
        self._cluster = self._create_cluster(
            monkeypatch,
            random,
            settings,
            _delimit_user_ids(initial_ratings),
            partition_count=random.choice([1, 2, 3, 5]),
            faults=self.faults,
            slow_step_probability=0.1,
        )
        self._fault_probabilities = {
            fault: probability * random.choice([0, 0.3, 1])
            for fault, probability in MAX_FAULT_PROBABILITIES.items()
        }
        self._skewed_write_probability = random.choice([0, 0.3, 0.6])
        self._pending_records = []
        self._refresh_processes = []
        self._pending_assignments = {}  # by worker: the shards that it has not been notified of
        for _ in range(random.randint(1, 4)):
            self._cluster.start_worker()
        self._rebalance_shards()

    def close(self):
        """Kill the cluster's processes."""
        self._cluster.close()

    def run_phases(self):
        """Run one or two phases of input and `wait`, then check the idle state and a new user."""
        for phase in range(1, self._random.choice([1, 2]) + 1):
            self._stream_records(start_time=phase * PHASE_SECONDS)
            self._restore_wait_preconditions()
            self._run_wait(self._check_lists)
        self._stop_faults()
        check_idle_state(self._cluster)
        if self._cluster.settings.renew != "never" or self._is_always_recent():
            self._check_new_user()

    def _create_cluster(self, *arguments, **options):
        return SimulatedCluster(*arguments, **options)

    def _check_lists(self):
        check_lists(self._cluster)

    def _is_always_recent(self):
        return self._cluster.settings.is_recent and not self._cluster.has_switched_mode

    def _stream_records(self, start_time):
        random = self._random
        record_count = random.choice([10, 40, 80])
        records = event_streams.generate_mixed_records(
            random, record_count, USER_COUNT, ITEM_COUNT, start_time, 0.03, 0.08
        )
        for index in range(random.randrange(3)):
            record = {
                "user": f"u{random.randrange(USER_COUNT)}",
                "op": random.choice(["forget", "bad"]),
                "time": FAR_FUTURE_SECONDS + start_time + index,  # erases all later ratings too
            }
            records.insert(random.randrange(len(records)), record)
        self._pending_records = _delimit_user_ids(records)
        self.faults.probabilities = self._fault_probabilities
        self.faults.budget = STREAM_FAULT_BUDGET
        self._run_until(lambda: not self._pending_records and random.random() < 0.05)

    def _restore_wait_preconditions(self):
        """End the two faults that `wait` does not cover. All other faults continue.

        It cannot detect a write loss before the shard's worker does, nor a refresh in transit.
        """
        cluster = self._cluster
        disabled_faults = {Fault.WRITE_LOSS: 0, Fault.REFRESH: 0}
        self.faults.probabilities = self._fault_probabilities | disabled_faults
        self._run_until(lambda: not cluster.undetected_losses and not self._get_running_refreshes())
        while self._refresh_processes and cluster.kafka.pending_sends:
            cluster.complete_pending_request()

    def _run_wait(self, on_return):
        process = self._cluster.start_wait(on_return)
        self.faults.budget = self._random.randint(0, MAX_WAIT_FAULT_BUDGET)
        # With priority, `wait` returns at the earliest possible moment.
        has_priority = self._random.random() < 0.5

        def has_returned():
            while has_priority and process.is_runnable:
                process.run_step()
            return process.dead

        self._run_until(has_returned)

    def _stop_faults(self):
        self.faults.probabilities = {}
        for worker in self._cluster.workers:
            self._deliver_assignment(worker)
            worker.is_paused = False
        self._cluster.run_until_idle()

    def _check_new_user(self):
        """Check that a new user gets the same neighbours as from a full search."""
        cluster = self._cluster
        if self._refresh_processes:  # an interrupted refresh leaves shards with different settings
            cluster.run_until_exit(cluster.start_refresh())
            cluster.run_until_idle()
        ratings = [
            {"user": NEW_USER, "item": str(item), "rating": item % 5 + 1, "time": 1}
            for item in self._random.sample(range(ITEM_COUNT), 5)
        ]
        cluster.produce_records(*ratings)
        self.faults.probabilities = {
            fault: self._fault_probabilities[fault]
            for fault in (Fault.CRASH, Fault.PAUSE, Fault.SEND_FAILURE)
        }

        def check_result():
            check_lists(cluster)
            check_nearest_neighbours(cluster, NEW_USER)

        self._run_wait(check_result)

    def _run_until(self, is_done):
        self._cluster.run_until(is_done, before_burst=self._inject_events)

    def _inject_events(self):
        """Randomly produce input, complete delayed actions and inject faults."""
        random = self._random
        worker = random.choice(self._cluster.workers)
        if self._pending_records and random.random() < 0.2:
            self._produce_batch()
        if random.random() < 0.1:
            self._cluster.complete_pending_request()
            if not worker.is_paused:
                self._deliver_assignment(worker)
        if worker.is_paused and random.random() < 0.05:
            worker.is_paused = False
        self._inject_faults(worker)

    def _inject_faults(self, worker):
        random = self._random
        cluster = self._cluster
        should_inject_fault = self.faults.should_inject_fault
        if should_inject_fault(Fault.CRASH):
            worker.crash()
        if should_inject_fault(Fault.PAUSE):
            worker.is_paused = True
            if random.random() < 0.5:  # the pause exceeds the group's session timeout
                self._rebalance_shards()
        if should_inject_fault(Fault.REBALANCE):
            self._rebalance_shards()
        if should_inject_fault(Fault.WRITE_LOSS):
            shard = random.choice(cluster.store.shards)
            cluster.lose_writes(shard, write_count=random.choice([1, 1, 2, 5, 20]))
        if should_inject_fault(Fault.REFRESH):
            process = cluster.start_refresh(
                groups=random.choice([None, *GROUPS]),
                similarity=random.choice([None, *SIMILARITIES]),
            )
            self._refresh_processes.append(process)
        running_refreshes = self._get_running_refreshes()
        if running_refreshes and should_inject_fault(Fault.INTERRUPTED_REFRESH):
            running_refreshes[0].kill()

    def _get_running_refreshes(self):
        return [process for process in self._refresh_processes if not process.dead]

    def _produce_batch(self):
        record_count = self._random.choice([1, 1, 2, 5, 20])
        self._cluster.produce_records(*self._pending_records[:record_count])
        del self._pending_records[:record_count]
        while self._random.random() < self._skewed_write_probability:
            self._produce_skewed_record()

    def _produce_skewed_record(self):
        """Produce a record that its time and partition alone would put in the wrong order."""
        random = self._random
        user = f"<skewed{random.randrange(2)}>"
        item = str(random.randrange(3))
        rating = {"user": user, "item": item, "rating": random.randint(1, 5)}
        other_records = [
            {"op": "unrate", "user": user, "item": item},
            {"op": "forget", "user": user},
            {"op": "item", "item": item, "available": random.random() < 0.5},
        ]
        record = random.choice([rating] * 5 + other_records)
        if record is rating and random.random() < 0.7:
            partition = random.randrange(len(self._cluster.input_logs))
            self._cluster.produce_future_dated(record, partition)
        else:
            self._cluster.produce_undated(record)

    def _rebalance_shards(self):
        """Reassign the shards. Each worker keeps its old assignment until it is notified."""
        workers = self._cluster.workers
        members = [worker for worker in workers if not worker.is_paused] or workers
        owners = {shard: self._random.choice(members) for shard in self._cluster.store.shards}
        self._pending_assignments = {
            worker: tuple(shard for shard, owner in owners.items() if owner is worker)
            for worker in workers
        }
        for worker in members:
            if self._random.random() < 0.7:
                self._deliver_assignment(worker)

    def _deliver_assignment(self, worker):
        if worker in self._pending_assignments:
            worker.shards = self._pending_assignments.pop(worker)
