"""A worker process in the simulation."""

from contextlib import suppress

from sharding.distributed.messages import decode_message
from streamer.errors import Unavailable
from streamer.stores.redis.store import FencedError
from streamer.worker.main_loop import FLUSH_INTERVAL_SECONDS, MainLoop
from streamer.worker.metrics import WorkerMetrics
from streamer.worker.shard_worker import IDLE_SECONDS, ShardWorker
from tests.simulation.fake_clients import SimulatedClock
from tests.simulation.scheduler import Process, yield_before

MAX_STEPS = 200_000  # a run that needs more is considered stuck
IDLE_EFFECTS = (("poll", IDLE_SECONDS * 1000), ("unassigned",))

_METRICS = WorkerMetrics()  # shared by all workers, and never read


class SimulatedWorker:
    """Runs the real `MainLoop` for each assignment, without threads or a consumer group.

    Attributes:
        shards: The assignment that the worker last received, which may be out of date.
        is_paused: If true, the cluster's scheduler does not run the worker.
        process: The current process. `crash` replaces it.
    """

    def __init__(self, cluster, shards):
        self._cluster = cluster
        self.shards = shards
        self.is_paused = False
        self.process = Process(self._run_assignments)

    def crash(self):
        """Kill the process and start a new one, as the supervisor would."""
        self.process.kill()
        self.process = Process(self._run_assignments)

    def run_until_effect(self, *prefix):
        """Run only this worker, and stop before its next effect that starts with `prefix`."""
        self._run_until(lambda effect: effect[: len(prefix)] == prefix)

    def run_until_sending(self, message_type):
        """Run only this worker, and stop before it sends a message of `message_type`."""

        def is_expected_send(effect):
            if effect[0] != "send":
                return False
            _kind, _partition, payload = effect
            return type(decode_message(payload)) is message_type

        self._run_until(is_expected_send)

    def run_until_idle(self):
        """Run only this worker, until it has nothing to read or to flush."""
        self._run_until(lambda effect: effect in IDLE_EFFECTS and not self.process.is_runnable)

    def _run_until(self, is_expected_effect):
        for _ in range(MAX_STEPS):
            self.process.run_step()
            if is_expected_effect(self.process.next_effect):
                return
        raise AssertionError(f"the worker did not reach the expected effect in {MAX_STEPS} steps")

    def _run_assignments(self):
        transport = self._cluster.create_transport()
        while True:
            if self.shards:
                with suppress(FencedError, Unavailable):
                    self._run_assignment(self.shards, transport)
            else:
                yield_before("unassigned", wake_condition=lambda: self.shards)

    def _run_assignment(self, shards, transport):
        clock = SimulatedClock(self._cluster.redis)
        worker = _InstrumentedShardWorker(self._cluster, transport, shards, clock)
        worker.start()
        main_loop = MainLoop(
            worker, transport=transport, metrics=_METRICS, clock=clock, on_progress=lambda _: None
        )
        main_loop.run_while(lambda: self.shards == shards)


class _InstrumentedShardWorker(ShardWorker):
    """Makes random steps slow, and tells the cluster when its fencing tokens were valid."""

    def __init__(self, cluster, transport, shards, clock):
        super().__init__(cluster.create_store(), transport, shards, clock)
        self._cluster = cluster
        self._simulated_clock = clock

    def poll_and_process(self):
        is_busy = super().poll_and_process()
        if is_busy and self._cluster.random.random() < self._cluster.slow_step_probability:
            self._simulated_clock.advance_time(FLUSH_INTERVAL_SECONDS)
        return is_busy

    def flush_popularity(self):
        undetected_losses = self._cluster.undetected_losses
        earlier_losses = {loss for loss in undetected_losses if loss.shard in self.assigned_shards}
        super().flush_popularity()  # raises unless the tokens are valid
        undetected_losses.difference_update(earlier_losses)
