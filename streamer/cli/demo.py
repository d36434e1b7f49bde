"""`demo`: a walkthrough on generated data, in memory."""

import sys
from typing import NamedTuple

import click

from streamer import Answer, Entry, Recommender
from streamer.cli.app import main, show_progress
from streamer.cli.options import address_options
from streamer.cli.output import INDENT, print_answer, print_table
from streamer.cli.serve import run_server
from streamer.config import MEMORY_STORE

DEMO_USER = "42"
VISITOR = "visitor"
VISITOR_GENRES = ("Horror", "Romance", "Science fiction")
VISITOR_LIST_SIZE = 3
PAST_DATE = "2024-07-01"
MAX_DISPLAYED_FANS = 8


class _Position(NamedTuple):
    """An item's rank and score in a list."""

    rank: int | None = None  # None if the item is not in the list
    score: float = 0

    def __str__(self) -> str:
        return "not listed" if self.rank is None else f"#{self.rank}, score {self.score}"


class _ListChange(NamedTuple):
    """The rated item's position in a fan's list. The field names are the table's header."""

    fan: str
    coefficient: int
    before: _Position
    after: _Position


@main.command("demo")
@click.option("--serve", is_flag=True, help="Serve the console instead of the walkthrough.")
@address_options
def run_demo(serve: bool, host: str, port: int) -> None:
    """Watch ratings change their author's list and their fans' lists, on generated data."""
    from streamer.cli import demo_data  # deferred for start-up time

    with show_progress() as progress:
        recommender = Recommender.load(
            demo_data.generate_ratings(),
            MEMORY_STORE,
            items=demo_data.generate_films(),
            progress=progress,
        )
    with recommender:
        if serve:
            run_server(recommender, host, port, on_ready=_open_browser)
        else:
            _run_walkthrough(recommender)


def _open_browser(url: str) -> None:
    if sys.stdout.isatty():
        click.launch(f"{url}/#user={DEMO_USER}")


def _run_walkthrough(recommender: Recommender) -> None:
    status = recommender.status()
    _print_heading(
        f"1. {status.users} users have given {status.ratings:,} ratings "
        f"to {status.items} made-up films."
    )
    click.echo("Each has 100 neighbours: the users who lately rated what they lately rated.")

    _print_heading("2. A new visitor's list follows each of their ratings.")
    _demonstrate_visitor(recommender)

    _print_heading(f"3. User {DEMO_USER}'s top 5 is a weighted sum of their neighbours' ratings.")
    answer = recommender.top5(DEMO_USER)
    print_answer(answer)

    previous_neighbour_ids = _get_neighbour_ids(recommender)
    _demonstrate_rating(recommender, film=answer.items[0])

    new_count = len(_get_neighbour_ids(recommender) - previous_neighbour_ids)
    _print_heading(f"5. User {DEMO_USER} now has {new_count} new neighbours, and so a new list.")
    print_answer(recommender.top5(DEMO_USER))

    _print_heading(f"6. Any date can be queried. This was their list on {PAST_DATE}.")
    print_answer(recommender.top5(DEMO_USER, at=PAST_DATE))
    click.echo("\nNow with your own data: streamer load ratings.csv && streamer top5 USER")


def _demonstrate_visitor(recommender: Recommender) -> None:
    """Rate a film of each of VISITOR_GENRES as a new user, and print the list after each."""
    from streamer.cli import demo_data  # deferred for start-up time

    genres_by_item = {film["item"]: film["categories"][0] for film in demo_data.generate_films()}

    def print_list(caption: str, previous_entries: list[Entry] | None) -> list[Entry]:
        entries = recommender.top5(VISITOR, n=VISITOR_LIST_SIZE).items
        previous_items = {entry.item for entry in previous_entries or entries}
        click.echo(caption)
        for rank, entry in enumerate(entries, 1):
            mark = "" if entry.item in previous_items else click.style("  new", fg="green")
            click.echo(f"{INDENT}{rank}  {entry.title} ({genres_by_item[entry.item]}){mark}")
        return entries

    entries = print_list("Before their first rating, they get the trending films:", None)
    for hour, genre in enumerate(VISITOR_GENRES):
        [film] = recommender.top5(VISITOR, n=1, category=genre).items
        # The clock could give two ratings the same millisecond, and so the same weight.
        recommender.rate(VISITOR, film.item, 5, at=f"{demo_data.LAST_DAY}T{hour:02}:00:00Z")
        entries = print_list(f"They give {film.title} ({genre}) 5 stars:", entries)


def _get_neighbour_ids(recommender: Recommender) -> set[str]:
    groups = recommender.inspect(DEMO_USER).groups
    return {neighbour.user for group in groups for neighbour in group.neighbours}


def _demonstrate_rating(recommender: Recommender, film: Entry) -> None:
    """Rate `film` as the demo user, and print how the fans' lists change."""
    fans = recommender.inspect(DEMO_USER).fans
    old_answers = [recommender.top5(fan.user) for fan in fans]
    recommender.rate(DEMO_USER, film.item, 5)
    new_answers = [recommender.top5(fan.user) for fan in fans]
    changes = [
        _ListChange(
            fan=fan.user,
            coefficient=fan.coefficient,
            before=_find_position(old_answer, film.item),
            after=_find_position(new_answer, film.item),
        )
        for fan, old_answer, new_answer in zip(fans, old_answers, new_answers, strict=True)
        if new_answer != old_answer
    ]
    changes.sort(key=lambda change: change.before.rank == change.after.rank)  # rank changes first
    _print_heading(
        f"4. User {DEMO_USER} gives {film.title} 5 stars. "
        f"It reaches their {len(fans)} fans at once."
    )
    click.echo(f"{len(changes)} of their lists change. Where the film stands in some of them:")
    print_table(_ListChange._fields, changes[:MAX_DISPLAYED_FANS])


def _find_position(answer: Answer, item: str) -> _Position:
    for rank, entry in enumerate(answer.items, 1):
        if entry.item == item:
            return _Position(rank=rank, score=entry.score)
    return _Position()


def _print_heading(text: str) -> None:
    click.secho(f"\n{text}", fg="cyan", bold=True)
