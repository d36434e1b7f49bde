"""The errors that callers are expected to handle. Each message states the cause and any fix."""

from collections.abc import Iterator
from contextlib import contextmanager


class StreamerError(Exception):
    """Base class of every failure that is not a bug."""


class BadInput(StreamerError, ValueError):
    """A file, an event or a value is invalid. No part of it was written."""


class BadUsage(BadInput):
    """An argument is invalid, by itself or in combination with another."""


class Unavailable(StreamerError):
    """Kafka, Redis, a worker or a locked file did not respond in time. Retrying is safe."""


@contextmanager
def translate_to_usage_error(prefix: str = "") -> Iterator[None]:
    """Re-raise `BadInput` as `BadUsage`, for a value that comes from an argument, not from data.

    Args:
        prefix: Text to prepend to the message verbatim, such as `"min_rating: "`.

    Raises:
        BadUsage: The block raised `BadInput`.
    """
    try:
        yield
    except BadInput as error:
        raise BadUsage(f"{prefix}{error}") from None
