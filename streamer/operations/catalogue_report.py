"""A report of how a catalogue's ids match the ids of rated items."""

import logging
import re
from collections.abc import Iterable

from sharding.domain.catalogue import Item
from streamer.backends.base import Backend
from streamer.formatting import format_value

logger = logging.getLogger("streamer")

_ZERO_PADDING = re.compile(r"^0+(?=.)|\.0+$")
_ALL_ITEMS = -1  # as a limit on the number of items


def read_rated_ids(backend: Backend) -> set[str]:
    """Return the ids of a deployment's rated items, from the shards' item counts."""
    from sharding.engine import item_counts  # deferred for start-up time: it imports numba

    rated_ids = set[str]()
    with backend.open_catalogue_session() as (engine, store):
        for shard in range(engine.settings.shards):
            encoded_counts = store.read_item_counts(shard)
            rated_ids.update(item_counts.get_most_rated_items(encoded_counts, _ALL_ITEMS))
        rated_codes = engine.count_item_ratings().nonzero()[0]
        rated_ids.update(engine.items.get_ids(rated_codes))
    return rated_ids


def report_id_matches(items: Iterable[Item], rated_ids: Iterable[str]) -> None:
    """Log how many catalogue items are rated.

    The message is a warning with an example if ids differ only in formatting, or if fewer than
    half of the smaller set match.

    Args:
        items: The catalogue.
        rated_ids: The item ids of the events. The empty id of a `forget` is ignored.
    """
    catalogue_ids = {item.item for item in items}
    rated_ids = set(rated_ids) - {""}
    if not catalogue_ids or not rated_ids:
        return
    match_count = len(catalogue_ids & rated_ids)
    summary = f"{match_count:,} of {len(catalogue_ids):,} catalogue ids match a rated item"
    unrated_ids = catalogue_ids - rated_ids
    if not unrated_ids:
        logger.info("%s", summary)
        return
    uncatalogued_ids = {_normalize_id(item): item for item in rated_ids - catalogue_ids}
    near_matches = [item for item in unrated_ids if _normalize_id(item) in uncatalogued_ids]
    if near_matches:
        example = min(near_matches)
        logger.warning(
            "Only %s: the catalogue has %s where the ratings have %s. "
            "Ids are compared as text, so write them identically in both",
            summary,
            format_value(example),
            format_value(uncatalogued_ids[_normalize_id(example)]),
        )
    elif match_count * 2 < min(len(catalogue_ids), len(rated_ids)):
        logger.warning(
            "Only %s: the catalogue has ids such as %s, and the ratings such as %s",
            summary,
            format_value(min(unrated_ids)),
            format_value(min(uncatalogued_ids.values())),
        )
    else:
        logger.info("%s", summary)


def _normalize_id(item: str) -> str:
    """Remove leading zeros, a float's `.0`, surrounding spaces and letter case from an id."""
    return _ZERO_PADDING.sub("", item.strip().casefold())
