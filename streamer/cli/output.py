"""Printing of results. The text is plain, because importing rich would slow `top5` by half."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from typing import TypeVar

import click
import msgspec

from sharding.domain.query import Answer, Entry, Reason
from streamer.cli.app import is_json_format, print_message
from streamer.formatting import escape_control_characters, format_count
from streamer.results import Inspection, Preview, Status

Result = TypeVar("Result")

MAX_DISPLAYED_IDS = 12
STATUS_LABEL_WIDTH = 18
INDENT = "  "
TRENDING_SIGNIFICANT_DIGITS = 4


def print_result(result: Result, print_text: Callable[[Result], None]) -> None:
    """Print `result` as JSON if `--format json` was passed, and with `print_text` otherwise."""
    if is_json_format():
        click.echo(msgspec.json.format(msgspec.json.encode(result), indent=0))
    else:
        print_text(result)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], indent: str = "") -> None:
    """Print aligned columns. Nothing is printed if there are no rows.

    Args:
        header: The column names.
        rows: The values, where None is an empty cell. A column of only None is omitted.
        indent: A prefix for each line.
    """
    columns = [
        _format_column(name, values)
        for name, *values in zip(header, *rows, strict=True)
        if any(value is not None for value in values)
    ]
    if not columns:
        return
    lines = [indent + "  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]
    lines[0] = click.style(lines[0], bold=True)
    click.echo("\n".join(lines))


def print_entries(
    entries: Sequence[Entry], *, first_rank: int, score_header: str, source: str = ""
) -> None:
    """Print the ranked items of the list `source`, numbering them from `first_rank`."""
    rows = [
        (rank, entry.item, _round_score(entry, source), entry.source, entry.title)
        for rank, entry in enumerate(entries, first_rank)
    ]
    print_table(["rank", "item", score_header, "source", "title"], rows)


def print_answer(answer: Answer, first_rank: int = 1, model: str = "") -> None:
    """Print a user's list, followed by the terms of each score if it has explanations.

    Args:
        answer: The result of `Recommender.top5`.
        first_rank: The rank of the first item.
        model: The name of the trained model that was queried, if any.
    """
    user = escape_control_characters(answer.user) or "the session"
    if answer.user and not answer.known:
        print_message(f"The user {user} is unknown.")
    if answer.degraded:
        print_message("No worker answered, so this list comes from the stored lists alone.")
    if answer.source == "popular":
        print_message("These are the most rated items.")
    elif answer.source == "trending":
        print_message("These are the trending items.")
    elif not answer.items:
        date_clause = f" at {answer.at}" if answer.at else ""
        print_message(f"Nothing to list for {user}{date_clause}.")
    if answer.built:
        print_message(f"The model {escape_control_characters(model)} was built at {answer.built}.")
    print_entries(answer.items, first_rank=first_rank, score_header="score", source=answer.source)
    for entry in answer.items:
        if entry.because:
            click.echo(f"\n{escape_control_characters(entry.title or entry.item)}: {entry.score}")
            terms = map(msgspec.structs.astuple, entry.because)
            print_table(Reason.__struct_fields__, terms, INDENT)


def print_inspection(inspection: Inspection) -> None:
    """Print a user's shard, neighbours, fans and candidate lists."""
    user = escape_control_characters(inspection.user)
    if not inspection.known:
        print_message(f"The user {user} is unknown.")
    click.echo(f"User {user}: shard {inspection.shard}, {inspection.ratings:,} ratings")
    neighbours_by_group = [
        (group.coefficient, [neighbour.user for neighbour in group.neighbours])
        for group in inspection.groups
    ]
    fans_by_coefficient = defaultdict[int, list[str]](list)
    for fan in inspection.fans:
        fans_by_coefficient[fan.coefficient].append(fan.user)
    items_by_rating = [
        (candidates.rating, candidates.items) for candidates in inspection.candidates
    ]
    _print_id_groups("Neighbours, nearest first", neighbours_by_group, key_header="coefficient")
    _print_id_groups("Fans", list(fans_by_coefficient.items()), key_header="coefficient")
    _print_id_groups("Candidate lists", items_by_rating, key_header="rating")


def print_status(status: Status) -> None:
    """Print a deployment's settings and counts, followed by a table of its shards."""
    values_by_label = {
        "mode": status.mode,
        **{name.replace("_", " "): value for name, value in status.settings.items()},
        "users": f"{status.users:,}",
        "items": f"{status.items:,}",
        "ratings": f"{status.ratings:,}",
        "ratings per user": f"{status.ratings_per_user:,.1f}",
        "density": f"{100 * status.density:.3g}%",
        "rejected": f"{status.rejected:,}",
        "ignored": f"{status.ignored:,}"
        if status.ignored or "weights" in status.settings
        else None,
        "models": ", ".join(status.models) or None,
    }
    for label, value in values_by_label.items():
        if value is not None:
            click.echo(label.ljust(STATUS_LABEL_WIDTH) + escape_control_characters(str(value)))
    click.echo()
    rows = [
        (shard.shard, shard.worker or "none", shard.lag, shard.users) for shard in status.shards
    ]
    print_table(["shard", "worker", "lag", "users"], rows)


def print_preview(preview: Preview) -> None:
    """Print the first events, the counts by event type, and the first reasons for rejection."""
    fields = ("op", "user", "item", "into", "rating", "time")
    print_table(fields, [[event.get(field) for field in fields] for event in preview.events])
    if preview.event_types:
        has_weights = any(event_type.weight is not None for event_type in preview.event_types)
        no_weight = "ignored" if has_weights or preview.ignored else None
        rows = [
            (each.name, each.count, no_weight if each.weight is None else each.weight)
            for each in preview.event_types
        ]
        click.echo()
        print_table(["event type", "records", "weight"], rows)
    click.echo(
        f"\n{format_count(preview.accepted, 'event')}, {preview.ignored:,} ignored, "
        f"{preview.rejected:,} rejected. Nothing was written."
    )
    for reason in preview.reasons:
        click.echo(INDENT + escape_control_characters(reason))


def _round_score(entry: Entry, list_source: str) -> float | Decimal:
    """Round a trending score, which may have any magnitude. Other scores are unchanged."""
    if (entry.source or list_source) != "trending":
        return entry.score
    return Decimal(f"{entry.score:#.{TRENDING_SIGNIFICANT_DIGITS}g}")


def _format_column(name: str, values: Sequence[object]) -> list[str]:
    """Pad the header and the cells to equal width. Numbers are right-aligned."""
    cells = [name]
    cells += ["" if value is None else escape_control_characters(str(value)) for value in values]
    width = max(map(len, cells))
    if all(isinstance(value, int | float | Decimal | None) for value in values):
        return [cell.rjust(width) for cell in cells]
    return [cell.ljust(width) for cell in cells]


def _print_id_groups(
    title: str, groups: Sequence[tuple[float, list[str]]], *, key_header: str
) -> None:
    """Print a section with a row for each (key, ids) pair."""
    click.echo(f"\n{title}:" if groups else f"\n{title}: none")
    rows = [(key, len(ids), _format_id_sample(ids)) for key, ids in groups]
    print_table([key_header, "count", "ids"], rows, INDENT)


def _format_id_sample(ids: Sequence[str]) -> str:
    text = ", ".join(ids[:MAX_DISPLAYED_IDS])
    return f"{text}, ..." if len(ids) > MAX_DISPLAYED_IDS else text
