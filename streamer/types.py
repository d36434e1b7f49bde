"""Types and enumerations that several layers share, and the default progress callback."""

import os
from collections.abc import Callable

# Receives the name of the current stage of a long operation, and its completed fraction (0 to 1).
ProgressCallback = Callable[[str, float], None]
FilePath = str | os.PathLike[str]

EXPORT_KINDS = ("top5", "similar", "neighbours", "ratings", "rejected", "snapshot")


def ignore_progress(stage: str, fraction: float) -> None:
    """Discard a progress update. This is the default `ProgressCallback`."""
