"""Subcommands that create and run a deployment."""

import inspect
import signal
from functools import partial
from typing import Any

import click

from sharding.domain.settings import (
    AGGREGATES,
    DEFAULT_SETTINGS,
    FIXED_SETTINGS,
    RENEW_POLICIES,
    SIMILARITIES,
)
from streamer import Recommender, Status
from streamer.cli.app import (
    get_connection_arguments,
    main,
    open_recommender,
    print_message,
    show_progress,
)
from streamer.cli.options import (
    create_default_option,
    file_options,
    item_columns_option,
    skip_bad_rows_option,
    wait_option,
)
from streamer.cli.output import print_preview, print_result
from streamer.cli.write import open_for_writing
from streamer.validation.mapping_options import PRESETS
from streamer.validation.options import DEFAULT_SHARDS

groups_option = partial(
    click.option,
    "--groups",
    metavar="SIZExCOEFFICIENT,...",
    help="Neighbour groups, nearest first.",
)
similarity_option = partial(
    click.option,
    "--similarity",
    type=click.Choice(SIMILARITIES),
    help="With recent, a user's neighbours follow each of their events. Others give fixed lists.",
)


@main.command("load")
@click.argument("ratings", required=False)
@click.option("--items", metavar="FILE", help="A catalogue of titles and categories.")
@item_columns_option
@groups_option(show_default=f"{DEFAULT_SETTINGS.groups}; with fixed lists {FIXED_SETTINGS.groups}")
@similarity_option(show_default=DEFAULT_SETTINGS.similarity)
@click.option("--neighbours-file", metavar="FILE", help="Precomputed lists: user,neighbour rows.")
@click.option("--min-rating", type=float, help="Lower ratings contribute nothing to a score.")
@click.option(
    "--renew",
    type=click.Choice(RENEW_POLICIES),
    help="Whose fixed lists are recomputed as ratings arrive. Alone, it selects cosine.",
    show_default=FIXED_SETTINGS.renew,
)
@click.option(
    "--list-size",
    type=int,
    help="Number of items in each stored list.",
    show_default=str(DEFAULT_SETTINGS.list_size),
)
@file_options
@click.option(
    "--weights",
    metavar="TYPE=RATING,...",
    help="The rating of each event type: view=1,purchase=10,review=value. Others are ignored.",
)
@click.option(
    "--preset",
    type=click.Choice(list(PRESETS)),
    help="Default --columns and --weights of a format.",
)
@click.option(
    "--aggregate",
    type=click.Choice(AGGREGATES),
    help="How a user's events of one item combine into a rating.",
    show_default=DEFAULT_SETTINGS.aggregate,
)
@skip_bad_rows_option
@click.option(
    "--shards",
    type=int,
    help="In a cluster: the maximum number of active workers.",
    show_default=str(DEFAULT_SHARDS),
)
@click.option("--topic", help="In a cluster: the ratings topic.", show_default="NAME.ratings")
@click.option("--source-topic", help="In a cluster: an existing topic to read and never write.")
@click.option(
    "--schema-registry", metavar="URL", help="The registry of the source topic's schemas."
)
@click.option(
    "--from", "from_", metavar="earliest|latest|DATE", help="Where to start consuming the topic."
)
@click.option("--snapshot", metavar="FILE", help="Restore a file written by `export snapshot`.")
@click.option("--replace", is_flag=True, help="Discard the existing deployment.")
@click.option("--clear-erasures", is_flag=True, help="With --replace: load forgotten users too.")
@click.option("--dry-run", is_flag=True, help="Show how records would be read. Write nothing.")
def load_deployment(ratings: str | None, dry_run: bool, **arguments: Any) -> None:
    """Create the deployment: store the ratings, find neighbours and build every list.

    Without RATINGS it starts empty.
    """
    if dry_run:
        arguments |= get_connection_arguments()
        arguments["source_topic"] = arguments["source_topic"] or arguments["topic"]
        names = arguments.keys() & inspect.signature(Recommender.preview).parameters.keys()
        preview = Recommender.preview(ratings, **{name: arguments[name] for name in names})
        print_result(preview, print_preview)
        return
    with show_progress() as progress:
        recommender = Recommender.load(
            ratings, **get_connection_arguments(), **arguments, progress=progress
        )
    with recommender:
        status = recommender.status()
    print_result(status, _print_load_summary)


@main.command("refresh")
@groups_option(show_default="unchanged")
@similarity_option(show_default="unchanged")
@wait_option
def refresh_neighbours(wait: bool, **arguments: Any) -> None:
    """Recompute every neighbour list from the stored ratings."""
    with show_progress() as progress, open_for_writing(wait=wait) as recommender:
        recommender.refresh(**arguments, progress=progress)


@main.command("worker")
@create_default_option("-n", Recommender.worker, help="Number of processes.")
@click.option(
    "--metrics-port", type=int, help="First port for Prometheus metrics, one for each process."
)
@create_default_option("--metrics-host", Recommender.worker, help="Address for the metrics.")
def run_workers(**arguments: Any) -> None:
    """Run shard workers until Ctrl-C or SIGTERM. More can start on any machine."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with open_recommender() as recommender:
        recommender.worker(**arguments)


def _print_load_summary(status: Status) -> None:
    print_message(
        f"Loaded {status.ratings:,} ratings of {status.items:,} items by {status.users:,} users."
    )
