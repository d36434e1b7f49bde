"""The entry point of one worker process.

The supervisor sends the `WorkerConfig` on standard input, because it can contain passwords and
other users can read a command line.
"""

import gc
import logging
import os
import signal
import sys
from threading import Event, Thread

import msgspec

from streamer.errors import StreamerError
from streamer.worker.supervisor import FATAL_EXIT_STATUS, WorkerConfig

GC_ALLOCATION_THRESHOLD = 100_000


def main() -> None:
    """Run a worker until SIGTERM or the end of standard input."""
    _configure_logging()
    config = msgspec.json.decode(sys.stdin.readline(), type=WorkerConfig)
    stop_event = Event()
    _install_stop_handlers(stop_event)

    # Imported here for start-up time: the stop handlers must not wait for numba to load.
    from streamer.warmup import warm_up_kernels
    from streamer.worker.metrics import WorkerMetrics
    from streamer.worker.runner import WorkerRunner

    try:
        metrics = WorkerMetrics()
        if config.metrics_port:
            metrics.start_server(config.metrics_host, config.metrics_port)
        warm_up_kernels()
        _tune_garbage_collector()
        WorkerRunner(config.connection_config, metrics, stop_event).run()
    except StreamerError as error:
        logging.getLogger("streamer.worker").error("%s", error)
        sys.exit(FATAL_EXIT_STATUS)


def _configure_logging() -> None:
    logging.basicConfig(format="%(asctime)s worker %(process)d %(levelname)s %(message)s")
    logging.getLogger("streamer").setLevel(logging.INFO)
    for library in ("kafka", "redis"):  # they log every retry during an outage
        logging.getLogger(library).propagate = False


def _install_stop_handlers(stop_event: Event) -> None:
    """Set `stop_event` on SIGTERM, and when the supervisor closes standard input or exits."""

    def wait_for_end_of_input() -> None:
        os.read(sys.stdin.fileno(), 1)  # unbuffered, so that no buffer lock is held at exit
        stop_event.set()

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the supervisor handles Ctrl-C
    # In a new thread, because the interrupted thread may be holding the event's lock.
    signal.signal(signal.SIGTERM, lambda *_: Thread(target=stop_event.set).start())
    Thread(target=wait_for_end_of_input, daemon=True).start()


def _tune_garbage_collector() -> None:
    """Keep the many short-lived records of a poll from triggering full collections."""
    gc.freeze()  # the objects of numba and the other libraries live as long as the process
    gc.set_threshold(GC_ALLOCATION_THRESHOLD)


if __name__ == "__main__":
    main()
