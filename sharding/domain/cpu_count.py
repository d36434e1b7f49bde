"""The size of thread pools."""


def get_cpu_count() -> int:
    """Return the number of CPUs that this process may use, given its affinity and cgroup quota."""
    # Imported here for start-up time: loky takes 50 ms, and most commands need no thread pool.
    from loky import cpu_count

    return int(cpu_count())
