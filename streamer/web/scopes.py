"""The scopes of API keys, and the scope that each operation, event and result field requires."""

from collections.abc import Sequence

import numpy as np
from starlette.exceptions import HTTPException

from sharding.domain.constants import MIN_RATING_VALUE, UNRATE
from sharding.domain.query import Answer
from streamer.validation.records import ParseResult, Rejection

READ = "read"
WRITE = "write"
METRICS = "metrics"
ADMIN = "admin"  # includes the other scopes
SCOPES = (READ, WRITE, METRICS, ADMIN)
ALL_SCOPES = frozenset(SCOPES)

# By operation id. None marks an operation that needs no key.
REQUIRED_SCOPES: dict[str, str | None] = {
    "health": None,
    "ready": None,
    "top5": READ,
    "top5_many": READ,
    "recommend": READ,
    "similar": READ,
    "items": READ,
    "write": WRITE,
    "wait": WRITE,
    "metrics": METRICS,
    "status": METRICS,
    "forget": ADMIN,
    "merge": ADMIN,
    # These reads return user ids or rating histories.
    "changes": ADMIN,
    "inspect": ADMIN,
    "scale": ADMIN,
    "timeline": ADMIN,
    "user_ratings": ADMIN,
    "users": ADMIN,
}
ADMIN_EVENT_REASON = f"erasing or merging a user requires an API key with the scope {ADMIN}"


def get_required_scope(operation_id: str) -> str | None:
    """Return the scope of an operation: None if it is public, and `ADMIN` if it is unclassified."""
    return REQUIRED_SCOPES.get(operation_id, ADMIN)


def check_scope(operation_id: str, granted_scopes: frozenset[str]) -> None:
    """Raise an `HTTPException` with status 403 unless `granted_scopes` allow the operation."""
    required_scope = get_required_scope(operation_id)
    if required_scope is not None and required_scope not in granted_scopes:
        raise HTTPException(
            403,
            f"the operation {operation_id} requires an API key with the scope {required_scope}",
            {"WWW-Authenticate": f'Bearer error="insufficient_scope", scope="{required_scope}"'},
        )


def find_forbidden_events(
    parsed: ParseResult, admin_flags: Sequence[bool]
) -> dict[int, list[Rejection]]:
    """Find the events that require `ADMIN`: all but ratings and their removals.

    The check applies to parsed events, so it covers every alias and mapping.

    Args:
        parsed: A batch of messages.
        admin_flags: For each message, whether its sender has the scope `ADMIN`.

    Returns:
        By the index of each message that is forbidden, the rejection of its first such event.
    """
    values = parsed.events.value
    requires_admin = np.logical_and(values < MIN_RATING_VALUE, values != UNRATE)
    rejections: dict[int, list[Rejection]] = {}
    for message_index, element_index in parsed.event_indexes[requires_admin].tolist():
        if not admin_flags[message_index] and message_index not in rejections:
            rejection = Rejection(message_index, element_index, ADMIN_EVENT_REASON, raw=b"")
            rejections[message_index] = [rejection]
    return rejections


def remove_neighbour_ids(result: object) -> None:
    """Remove other users' ids, in place, if `result` is an `Answer` or a list of them."""
    for answer in result if isinstance(result, list) else [result]:
        if isinstance(answer, Answer):
            for entry in answer.items:
                for reason in entry.because or ():
                    reason.neighbour = None
