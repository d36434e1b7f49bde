"""`IntervalTimer` is due at most once per interval."""

from streamer.clock import IntervalTimer


def test_timer_is_due_once_per_interval(clock):
    timer = IntervalTimer(10, clock)
    clock.advance_time(9)
    assert not timer.restart_if_due()
    clock.advance_time(16)
    assert timer.restart_if_due()
    clock.advance_time(9)  # the interval restarted at 25, not at 20
    assert not timer.restart_if_due()
    clock.advance_time(1)
    assert timer.restart_if_due()


def test_timer_can_be_due_at_start(clock):
    timer = IntervalTimer(10, clock, is_due_at_start=True)
    assert timer.restart_if_due()
    assert not timer.restart_if_due()
