"""The supervisor of `streamer worker -n N`: starts N processes and restarts those that exit."""

import logging
import os
import subprocess
import sys
import time
from contextlib import closing, suppress
from threading import Event

import msgspec

from streamer.config import ConnectionConfig
from streamer.errors import StreamerError
from streamer.stores.redis.connection import RedisConnection
from streamer.validation import options

log = logging.getLogger("streamer")

FATAL_EXIT_STATUS = 3  # a worker's exit status for a failure that a restart would not fix
STOP_TIMEOUT_SECONDS = 15
MIN_RESTART_INTERVAL_SECONDS = 2  # between two starts of the same worker
POLL_INTERVAL_SECONDS = 0.2
MAX_PORT = 65_535


class WorkerConfig(msgspec.Struct):
    """The configuration that a worker process reads from its standard input."""

    connection_config: ConnectionConfig = msgspec.field(name="connection_config")
    metrics_host: str = msgspec.field(name="metrics_host")
    metrics_port: int | None = msgspec.field(name="metrics_port")


class WorkerProcess:
    """A child process, started on construction.

    It exits when `stdin_pipe` closes, which also happens if the supervisor is killed.
    """

    def __init__(self, config: WorkerConfig) -> None:
        self.config = config
        self.started_at = time.monotonic()
        # -P keeps the working directory, and any `streamer.py` in it, off the import path.
        command = [sys.executable, "-P", "-m", "streamer.worker"]
        # By default glibc keeps an arena per thread, and never releases those of Kafka's threads.
        environment = {"MALLOC_ARENA_MAX": "1", **os.environ}
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, env=environment)
        assert self.process.stdin
        self.stdin_pipe = self.process.stdin
        with suppress(BrokenPipeError):
            self.stdin_pipe.write(msgspec.json.encode(config) + b"\n")


def supervise_workers(
    connection_config: ConnectionConfig,
    worker_count: int,
    metrics_host: str,
    metrics_port: int | None,
    stop_event: Event,
) -> None:
    """Run worker processes until `stop_event` is set or Ctrl-C is pressed, then stop them.

    Args:
        connection_config: The addresses of Redis and Kafka, and the deployment's name.
        worker_count: The number of processes.
        metrics_host: The address on which the workers serve Prometheus metrics.
        metrics_port: The first worker's metrics port. Each further worker uses the next port.
            None disables the metrics servers.
        stop_event: Set it, from any thread, to make this function return.

    Raises:
        BadUsage: `worker_count` or `metrics_port` is out of range.
        StreamerError: Redis or Kafka is unusable at the start, or a worker has exited with an
            error that a restart would not fix.
    """
    options.validate_integer(worker_count, "n (-n)", 1, options.MAX_SHARDS)
    if metrics_port is not None:
        max_first_port = MAX_PORT - worker_count + 1
        options.validate_integer(metrics_port, "metrics_port (--metrics-port)", 1, max_first_port)
    _check_servers(connection_config)
    workers: list[WorkerProcess] = []
    try:
        for index in range(worker_count):
            port = None if metrics_port is None else metrics_port + index
            workers.append(WorkerProcess(WorkerConfig(connection_config, metrics_host, port)))
        while not stop_event.wait(POLL_INTERVAL_SECONDS):
            _restart_exited_workers(workers)
    except KeyboardInterrupt:
        pass
    finally:
        _stop_workers(workers)


def _check_servers(config: ConnectionConfig) -> None:
    """Fail immediately on a wrong address. The workers retry later outages indefinitely."""
    # Imported here for start-up time: a worker imports this module before it handles signals.
    from streamer.kafka.client import KafkaClients

    with (
        closing(RedisConnection(config.store, config.name)) as connection,
        closing(KafkaClients(config)) as kafka,
    ):
        connection.check_eviction_policy()
        kafka.require_topic(connection.require_deployment().topic)


def _restart_exited_workers(workers: list[WorkerProcess]) -> None:
    """Replace each exited process in `workers`. Raise `StreamerError` after a fatal exit."""
    for index, worker in enumerate(workers):
        exit_status = worker.process.poll()
        if exit_status is None:
            continue
        pid = worker.process.pid
        if exit_status == FATAL_EXIT_STATUS:
            raise StreamerError(
                f"worker process {pid} exited with status {exit_status} (unrecoverable error); "
                "see its log on stderr"
            )
        if time.monotonic() > worker.started_at + MIN_RESTART_INTERVAL_SECONDS:
            log.warning("Worker process %d exited with status %d: restarting it", pid, exit_status)
            worker.stdin_pipe.close()
            workers[index] = WorkerProcess(worker.config)


def _stop_workers(workers: list[WorkerProcess]) -> None:
    """Request a graceful stop, and kill the processes that exceed `STOP_TIMEOUT_SECONDS`."""
    for worker in workers:
        worker.stdin_pipe.close()
    deadline = time.monotonic() + STOP_TIMEOUT_SECONDS
    for worker in workers:
        with suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
            worker.process.wait(max(0, deadline - time.monotonic()))
        worker.process.kill()  # loses no data, but the group rebalances only after a timeout
        worker.process.wait()
