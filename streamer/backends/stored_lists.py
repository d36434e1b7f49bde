"""Answering queries from stored lists alone, without an engine."""

from collections.abc import Callable

import msgspec

from sharding.domain.query import (
    POPULAR_LIST_LENGTH,
    Answer,
    Entry,
    FallbackList,
    Query,
    StoredList,
)

decode_stored_list = msgspec.json.Decoder(StoredList).decode
decode_fallback_list = msgspec.json.Decoder(FallbackList).decode


def answer_from_stored_list(
    query: Query, document: bytes, list_size: int | None, read_popular_list: Callable[[], bytes]
) -> Answer | None:
    """Answer a query from the user's stored list, or from the popular list if that is empty.

    Args:
        query: A validated query.
        document: The user's stored list, or b"" for an unknown user.
        list_size: The maximum length of a stored list; a shorter list is complete. With None,
            only a full page of the user's own list is an answer.
        read_popular_list: Returns the stored popular list, or b"". Called only if it is needed.

    Returns:
        The answer, or None if it needs an engine: for other scores, a filter other than `exclude`,
        an explanation, or items that the stored lists do not have.
    """
    has_item_filter = query.categories or query.excluded_categories or query.candidates is not None
    if has_item_filter or not query.has_stored_scores:
        return None
    stored_list = decode_stored_list(document) if document else StoredList([])
    if stored_list.items:
        if query.explain:
            return None
        source = "neighbours"
        entries = stored_list.items
        is_complete = list_size is not None and len(entries) < list_size
        excluded_items = query.exclude
    elif list_size is not None and (popular_document := read_popular_list()):
        fallback = decode_fallback_list(popular_document)
        source = fallback.source
        entries = fallback.items
        is_complete = len(entries) < POPULAR_LIST_LENGTH
        excluded_items = (*query.exclude, *(stored_list.rated or ()))
    else:
        return None
    entries = _exclude_items(entries, excluded_items)
    page = entries[query.offset : query.offset + query.n]
    needs_fallback = query.fill or (source == "neighbours" and not entries)
    if len(page) < query.n and (needs_fallback or not is_complete):
        return None
    if query.fill:
        for entry in page:
            entry.source = source
    return Answer(
        user=query.user,
        at=None,
        known=bool(document),
        source=source if page else "none",
        items=page,
    )


def _exclude_items(entries: list[Entry], items: tuple[str, ...]) -> list[Entry]:
    if not items:
        return entries
    excluded_items = set(items)
    return [entry for entry in entries if entry.item not in excluded_items]
