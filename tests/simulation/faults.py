"""The kinds of fault, and the random decision to inject one."""

from collections import Counter
from enum import StrEnum, auto
from math import inf


class Fault(StrEnum):
    """A kind of fault."""

    # Decided for each request to Redis.
    READ_FAILURE = auto()
    DELAYED_WRITE = auto()  # the client gets an error, and the write may be applied later
    LOST_REPLY = auto()  # the write is applied, but the client gets an error
    RETRIED_WRITE = auto()  # the client library sends the write twice
    # Decided for each request to Kafka.
    SEND_FAILURE = auto()  # the client gets a timeout, and the record may be appended later
    DUPLICATE_SEND = auto()
    PARTITION_LAG = auto()  # a poll omits a partition that has records
    SHORT_FETCH = auto()
    RECONNECT = auto()
    # Decided for each delayed write or unconfirmed record.
    DROPPED_REQUEST = auto()
    # Decided for each burst of scheduler steps.
    CRASH = auto()
    PAUSE = auto()
    REBALANCE = auto()
    WRITE_LOSS = auto()  # Redis fails over to a lagging replica
    REFRESH = auto()
    INTERRUPTED_REFRESH = auto()


# These never make a worker reload, so they do not count against the budget.
UNLIMITED_FAULTS = {
    Fault.RETRIED_WRITE,
    Fault.DUPLICATE_SEND,
    Fault.PARTITION_LAG,
    Fault.SHORT_FETCH,
    Fault.DROPPED_REQUEST,
}


class FaultInjector:
    """Decides which faults occur, and counts them.

    Attributes:
        probabilities: By fault. A fault without an entry is never injected.
        budget: How many more faults may be injected, apart from `UNLIMITED_FAULTS`. Without a
            limit, the workers would spend most of a run reloading.
        counts: How often each fault has been injected.
    """

    def __init__(self, random, budget=inf):
        self._random = random
        self.probabilities = {}
        self.budget = budget
        self.counts = Counter()

    def should_inject_fault(self, fault):
        """Decide whether `fault` occurs now. If it does, count it."""
        is_limited = fault not in UNLIMITED_FAULTS
        if is_limited and self.budget <= 0:
            return False
        if self._random.random() >= self.probabilities.get(fault, 0):
            return False
        self.counts[fault] += 1
        if is_limited:
            self.budget -= 1
        return True
