"""A lock that `fork()` waits for, so that a child never inherits a half-finished operation."""

import os
from threading import RLock
from weakref import WeakSet

ACQUIRE_TIMEOUT_SECONDS = 0.05


class ForkLock:
    """A reentrant lock that the forking thread holds during `fork()`.

    A subclass may override the two hooks, which are called with the lock held.
    """

    def __init__(self) -> None:
        self._lock = RLock()
        self.acquire = self._lock.acquire
        self.release = self._lock.release
        with _registry_lock:
            _registry.add(self)

    def prepare_fork(self) -> None:
        """Called in the parent, before the fork."""

    def finish_fork_in_child(self) -> None:
        """Called in the child, after the fork."""

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()


_registry: WeakSet[ForkLock] = WeakSet()
_registry_lock = RLock()
_acquired_locks: list[ForkLock] = []  # guarded by `_registry_lock`


def _acquire_all() -> None:
    """Acquire every lock. On contention, release them all: a lock's holder may need another."""
    contended_lock = _try_acquire_all()
    while contended_lock:
        _release_all()
        with contended_lock:
            contended_lock = _try_acquire_all()
    for lock in _acquired_locks:
        lock.prepare_fork()


def _try_acquire_all() -> ForkLock | None:
    """Acquire locks until one times out, and return that one."""
    _registry_lock.acquire()
    for lock in _registry:
        if not lock.acquire(timeout=ACQUIRE_TIMEOUT_SECONDS):
            return lock
        _acquired_locks.append(lock)
    return None


def _release_all() -> None:
    while _acquired_locks:
        _acquired_locks.pop().release()
    _registry_lock.release()


def _release_all_in_child() -> None:
    for lock in _acquired_locks:
        lock.finish_fork_in_child()
    _release_all()


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(
        before=_acquire_all, after_in_parent=_release_all, after_in_child=_release_all_in_child
    )
