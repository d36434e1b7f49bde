"""Running a part of a test in a forked child process."""

import multiprocessing
from contextlib import contextmanager

FORK_CONTEXT = multiprocessing.get_context("fork")
CHILD_TIMEOUT_SECONDS = 120


@contextmanager
def run_in_child(function):
    """Call `function` in a child while the block runs, then assert that the child succeeded."""
    child = FORK_CONTEXT.Process(target=function)
    child.start()
    try:
        yield
        child.join(CHILD_TIMEOUT_SECONDS)
        assert child.exitcode == 0
    finally:
        child.kill()
