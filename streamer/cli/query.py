"""Subcommands that read a deployment."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import click

from streamer import Recommender
from streamer.cli.app import is_json_format, main, open_recommender, show_progress
from streamer.cli.options import create_default_option, length_option, page_options
from streamer.cli.output import print_answer, print_inspection, print_result, print_status
from streamer.errors import StreamerError
from streamer.formatting import escape_control_characters
from streamer.types import EXPORT_KINDS, ignore_progress
from streamer.validation.queries import PageOptions

explain_option = click.option(
    "--explain", is_flag=True, help="Show the terms that add up to each score."
)
timeout_option = create_default_option(
    "--timeout", Recommender.top5, type=float, help="Seconds to wait for a worker."
)


@main.command("top5")
@click.argument("users", metavar="USER...", nargs=-1, required=True)
@click.option("--at", metavar="DATE", help="Count only the events before this time.")
@length_option
@page_options
@explain_option
@click.option("--model", help="sequence, trending or a trained model, instead of the neighbours.")
@timeout_option
def show_top_lists(
    users: tuple[str, ...], page: PageOptions, model: str | None, **arguments: Any
) -> None:
    """Show each user's best items, now or at any date."""
    with open_recommender() as recommender:
        answers = recommender.top5_many(users, model=model, **page, **arguments)
    print_text = partial(print_answer, first_rank=page.get("offset", 0) + 1, model=model or "")
    for answer in answers:
        if len(answers) > 1 and not is_json_format():
            click.echo(f"User {escape_control_characters(answer.user)}:")
        print_result(answer, print_text)


@main.command("recommend")
@click.argument("items", metavar="ITEM...", nargs=-1, required=True)
@click.option("--user", help="Omit the items that this user has rated.")
@length_option
@page_options
@explain_option
@timeout_option
def recommend_items(items: tuple[str, ...], page: PageOptions, **arguments: Any) -> None:
    """Show the best items for a session or a cart, oldest item first. Nothing is written."""
    with open_recommender() as recommender:
        answer = recommender.recommend(items, **page, **arguments)
    print_result(answer, partial(print_answer, first_rank=page.get("offset", 0) + 1))


@main.command("inspect")
@click.argument("user")
def inspect_user(user: str) -> None:
    """Show a user's shard, neighbours, fans and candidate lists."""
    with open_recommender() as recommender:
        print_result(recommender.inspect(user), print_inspection)


@main.command("status")
@click.option("--check", is_flag=True, help="Fail if a shard has no worker.")
def show_status(check: bool) -> None:
    """Show the settings, the counts, and each shard's worker and lag."""
    with open_recommender() as recommender:
        status = recommender.status()
    print_result(status, print_status)
    unassigned_shards = [str(shard.shard) for shard in status.shards if not shard.worker]
    if check and unassigned_shards:
        raise StreamerError(
            f"shards with no worker: {', '.join(unassigned_shards)}. Run `streamer worker`."
        )


@main.command("export")
@click.argument("kind", type=click.Choice(EXPORT_KINDS))
@click.option(
    "-o", "--output", metavar="FILE", help="Ends in .csv, .tsv, .jsonl, .json or .parquet."
)
@click.option("--at", metavar="DATE", help="For top5 and neighbours: the lists as of this time.")
@click.option("--model", help="For top5 and similar: the model's name.")
@click.option("-n", type=int, help="For top5 and similar: the length of each list.")
@click.option(
    "--users", metavar="FILE", help="For top5 and ratings: only these users, one on each line."
)
@click.option("--items", metavar="FILE", help="For top5 and similar: list only these items.")
@click.option("--deny", metavar="FILE", help="For top5: user,item pairs that must not be listed.")
@page_options
@click.option("--titles", is_flag=True, help="For top5 and similar: add the items' titles.")
@click.option("--mahout", is_flag=True, help="For top5 and similar: Mahout's text formats.")
def export_data(
    kind: str,
    output: str | None,
    model: str | None,
    mahout: bool,
    page: PageOptions,
    **arguments: Any,
) -> None:
    """Write lists, similar items, neighbours, ratings, rejected events or a snapshot.

    Without -o, tables go to standard output as CSV, or as JSON Lines with --format json.
    """
    if mahout:
        output_format = "mahout"
    elif is_json_format():
        output_format = "json"
    else:
        output_format = "csv"
    # A progress bar would be drawn over a table on standard output.
    has_progress_bar = kind == "snapshot" or bool(model and output)
    with (
        open_recommender() as recommender,
        show_progress() if has_progress_bar else nullcontext(ignore_progress) as progress,
    ):
        recommender.export(
            kind, output, model=model, format=output_format, progress=progress, **page, **arguments
        )
