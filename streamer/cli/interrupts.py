"""Ctrl-C aborts a command, even if a library wraps or discards the KeyboardInterrupt.

DuckDB raises its own error instead. Python discards an exception that is raised in a finalizer or
in a ctypes callback, and numba runs both while it loads a kernel.
"""

import _thread
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

REDELIVERY_SECONDS = 0.1


class _InterruptHandler:
    """Records a SIGINT, and raises KeyboardInterrupt again until the command ends."""

    def __init__(self) -> None:
        self.is_interrupted = False
        self.is_finished = threading.Event()
        self._is_redelivery = False

    def handle_signal(self, *_: object) -> None:
        """Handle SIGINT in the main thread."""
        is_redelivery = self._is_redelivery
        self._is_redelivery = False
        self.is_interrupted = True
        sys.unraisablehook = lambda _: None  # do not print an interrupt that Python discards
        # While an exception is being handled, cleanup is running: only the user interrupts that.
        if not self.is_finished.is_set() and not (is_redelivery and sys.exception()):
            raise KeyboardInterrupt

    def redeliver_signal(self) -> None:
        """Repeat a received SIGINT periodically. Runs in a background thread."""
        while not self.is_finished.wait(REDELIVERY_SECONDS):
            if self.is_interrupted:
                self._is_redelivery = True
                _thread.interrupt_main()


@contextmanager
def enforce_interrupt() -> Iterator[None]:
    """After a SIGINT the block raises KeyboardInterrupt, whatever else it raises or returns."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield  # for example a background job, which ignores SIGINT
        return
    handler = _InterruptHandler()
    unraisable_hook = sys.unraisablehook
    redelivery_thread = threading.Thread(target=handler.redeliver_signal, daemon=True)
    redelivery_thread.start()
    try:
        signal.signal(signal.SIGINT, handler.handle_signal)
        yield
    finally:
        handler.is_finished.set()
        redelivery_thread.join()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.unraisablehook = unraisable_hook
        if handler.is_interrupted:
            raise KeyboardInterrupt
