"""Wall-clock time, an injectable monotonic clock, and interval timers."""

import time
from datetime import UTC, datetime, timedelta

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MILLISECOND = timedelta(milliseconds=1)


def get_time_ms() -> int:
    """Return the wall-clock time in milliseconds since `EPOCH`."""
    return time.time_ns() // 1_000_000


class Clock:
    """The time source for timeouts and intervals. Tests inject a subclass with simulated time."""

    def get_monotonic_seconds(self) -> float:
        """Return a time that never decreases. Only differences between results are meaningful."""
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        """Block the calling thread for `seconds`."""
        time.sleep(seconds)


SYSTEM_CLOCK = Clock()


class IntervalTimer:
    """Limits a periodic task to one run per interval.

    Args:
        interval_seconds: The minimum time between two runs.
        clock: The time source.
        is_due_at_start: Whether the first run is due now, rather than after one interval.
    """

    def __init__(
        self, interval_seconds: float, clock: Clock, *, is_due_at_start: bool = False
    ) -> None:
        self._interval_seconds = interval_seconds
        self._clock = clock
        self._due_at = clock.get_monotonic_seconds() + (0 if is_due_at_start else interval_seconds)

    def restart_if_due(self) -> bool:
        """Return whether the interval has elapsed. If it has, start the next one from now."""
        now = self._clock.get_monotonic_seconds()
        if now < self._due_at:
            return False
        self._due_at = now + self._interval_seconds
        return True
