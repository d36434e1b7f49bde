"""Events as rows that tests can compare with plain tuples."""

from typing import NamedTuple

from streamer.files import read_ratings


class EventRow(NamedTuple):
    """One event, with decoded ids."""

    user: str
    item: str
    value: int  # in thousandths
    time: int  # Unix time in milliseconds


def get_event_rows(events):
    """Returns an `EventRow` for each of `events`."""
    events = events.take(slice(None))
    columns = (events.users, events.items, events.value.tolist(), events.time.tolist())
    return [EventRow(*fields) for fields in zip(*columns, strict=True)]


def read_rows(source, **options):
    """Returns an `EventRow` for each event that `read_ratings` finds in `source`."""
    return get_event_rows(read_ratings(source, **options).events)
