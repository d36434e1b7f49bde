"""Cooperative processes, which yield to the scheduler before each effect on Redis or Kafka."""

from greenlet import getcurrent, greenlet


class Process(greenlet):
    """A simulated process that runs `target`.

    Attributes:
        next_effect: The kind of the effect before which the process is suspended, then its
            details, such as ("send", partition, value).
        wake_condition: If the effect blocks, a function that returns whether it can complete.
        is_preemptible: If false, the process does not yield.
    """

    def __init__(self, target):
        super().__init__(target)
        self.next_effect = ("start",)
        self.wake_condition = None
        self.is_preemptible = True

    @property
    def is_runnable(self):
        """Whether the process is alive and not blocked."""
        return not self.dead and (self.wake_condition is None or self.wake_condition())

    def run_step(self):
        """Run until the next effect. For a blocked process, this is a timeout."""
        self.switch()

    def kill(self):
        """End the process before its next effect."""
        self.throw()


def yield_before(*effect, wake_condition=None):
    """Suspend the current process before `effect`. Outside a process, return immediately."""
    process = getcurrent()
    if isinstance(process, Process) and process.is_preemptible:
        process.next_effect = effect
        process.wake_condition = wake_condition
        process.parent.switch()
