"""Subcommands that train, query, evaluate and choose models."""

import sys
from functools import partial
from typing import Any

import click

from streamer import Recommender
from streamer.cli import model_output
from streamer.cli.app import (
    create_empty_recommender,
    is_json_format,
    main,
    open_recommender,
    show_progress,
)
from streamer.cli.options import (
    combine_options,
    create_default_option,
    file_options,
    item_columns_option,
    length_option,
    page_options,
)
from streamer.cli.output import print_result
from streamer.errors import BadUsage
from streamer.models import defaults
from streamer.validation.queries import PageOptions

MAX_TERMINAL_ROWS = 40

# A model's options default to None here, because a model rejects any option that it does not have.
min_rating_option = click.option("--min-rating", type=float, help="Ignore lower ratings.")
hit_rating_option = click.option(
    "--hit-rating",
    type=float,
    help="Minimum rating of a hit.",
    show_default="the median, and above 0",
)
plot_option = click.option(
    "--plot", metavar="FILE", help="Plot the comparison, as .png, .svg or .pdf."
)
rule_options = combine_options(
    click.option(
        "--min-support",
        type=float,
        help="Minimum fraction of baskets that contain a set.",
        show_default=str(defaults.DEFAULT_MIN_SUPPORT),
    ),
    click.option("--min-count", type=int, help="Minimum number of baskets that contain a set."),
    click.option(
        "--min-confidence",
        type=float,
        help="Minimum confidence of a rule.",
        show_default=str(defaults.DEFAULT_MIN_CONFIDENCE),
    ),
    click.option(
        "--max-length",
        type=int,
        help="Maximum number of items in a set.",
        show_default=f"{defaults.DEFAULT_MAX_LENGTH}; no limit with --min-support or --min-count",
    ),
)


@main.command("train")
@click.argument("model")
@click.option("--at", metavar="DATE", help="Train only on the events before this time.")
@click.option("--as", "as_", metavar="NAME", help="Name to store it under.", show_default="MODEL")
@min_rating_option
@click.option(
    "--similarity",
    help="item: cosine, cooccurrence, loglikelihood, tanimoto, cityblock, pearson or euclidean.",
    show_default=defaults.DEFAULT_ITEM_SIMILARITY,
)
@click.option(
    "--scoring",
    help="item, content: sum, or mean as in Mahout.",
    show_default=defaults.DEFAULT_SCORING,
)
@click.option(
    "--keep",
    type=int,
    help="item, content: similar items kept for each item.",
    show_default=str(defaults.DEFAULT_KEEP),
)
@click.option("--threshold", type=float, help="item, content: the minimum similarity kept.")
@click.option("--boolean", is_flag=True, default=None, help="item, content: every rating is 1.")
@click.option(
    "--max-user-ratings", type=int, help="item, content: score from this many strongest ratings."
)
@click.option("--min-user-ratings", type=int, help="item: train only on users with this many.")
@click.option("--sample", type=int, help="item: downsample users and items to about this many.")
@click.option(
    "--seed", type=int, help="item: the seed of --sample.", show_default=str(defaults.DEFAULT_SEED)
)
@rule_options
@click.option(
    "--option", metavar="NAME=VALUE", multiple=True, help="For a plug-in model. Repeatable."
)
def train_model(model: str, option: tuple[str, ...], **arguments: Any) -> None:
    """Build and store a model: item, popular, content or rules.

    Then `streamer top5 USER --model MODEL` applies it to the user's live ratings.
    The models sequence and trending need no training.
    """
    from streamer.models import registry  # deferred for start-up time

    extra_options = registry.parse_model_options(option)
    # Validated here, so that `--option` cannot set a parameter of `train` itself.
    registry.validate_model_options(model, extra_options)
    with open_recommender() as recommender, show_progress() as progress:
        trained = recommender.train(model, progress=progress, **(arguments | extra_options))
    print_result(trained, model_output.print_trained_model)


@main.command("similar")
@click.argument("item")
@create_default_option("--model", Recommender.similar, help="A trained item or content model.")
@click.option("--user", help="Omit the items that this user has rated.")
@length_option
@page_options
def show_similar_items(item: str, page: PageOptions, **arguments: Any) -> None:
    """Show the items nearest to an item."""
    with open_recommender() as recommender:
        similar = recommender.similar(item, **page, **arguments)
    first_rank = page.get("offset", 0) + 1
    print_result(similar, partial(model_output.print_similar_items, first_rank=first_rank))


@main.command("rules")
@click.option(
    "--baskets", metavar="FILE", help="One basket per line.", show_default="each user's liked items"
)
@rule_options
@min_rating_option
@click.option("--itemsets", is_flag=True, help="List the frequent sets instead of the rules.")
@click.option(
    "-n",
    type=int,
    help="Maximum number of results.",
    show_default=f"{MAX_TERMINAL_ROWS} on a terminal, otherwise all",
)
@click.option("--encoding", help="Text encoding of the baskets, such as cp1252.")
def mine_rules(baskets: str | None, n: int | None, **arguments: Any) -> None:
    """Find frequent sets of items, and association rules."""
    if n is None and sys.stdout.isatty() and not is_json_format():
        n = MAX_TERMINAL_ROWS
    with _open_recommender_for(baskets) as recommender:
        mined = recommender.rules(baskets, n=n, **arguments)
    print_result(mined, model_output.print_mining_result)


@main.command("evaluate")
@click.argument("ratings", required=False)
@click.option(
    "--model",
    multiple=True,
    help='A model and its options, such as "item keep=50 boolean". Repeatable.',
    show_default="each built-in model",
)
@click.option("--groups", multiple=True, help="Neighbour groups to compare. Repeatable.")
@click.option("--similarity", multiple=True, help="A user similarity to compare. Repeatable.")
@create_default_option("-k", Recommender.evaluate, help="Length of the lists.")
@click.option(
    "--holdout",
    type=float,
    help="Fraction of the ratings to hold out, latest first.",
    show_default=str(defaults.DEFAULT_HOLDOUT),
)
@click.option("--at", metavar="DATE", help="Hold out everything from this time on instead.")
@hit_rating_option
@click.option("--replay", is_flag=True, help="Compare live lists with lists rebuilt daily.")
@plot_option
@click.option("--items", metavar="FILE", help="Titles and categories, for the content model.")
@item_columns_option
@file_options
def evaluate_models(ratings: str | None, **arguments: Any) -> None:
    """Compare models on held-out ratings: a file's, or the deployment's. Nothing is changed."""
    _check_columns_have_file(ratings, arguments["columns"])
    with show_progress() as progress, _open_recommender_for(ratings) as recommender:
        result = recommender.evaluate(ratings, progress=progress, **arguments)
    print_result(result, model_output.print_evaluation)


@main.command("tune")
@click.argument("ratings", required=False)
@click.option("--apply", is_flag=True, help="Refresh with the best neighbour settings.")
@create_default_option("-k", Recommender.tune, help="Length of the lists.")
@hit_rating_option
@plot_option
@file_options
def tune_deployment(ratings: str | None, apply: bool, **arguments: Any) -> None:
    """Choose neighbour settings and a model by replaying a file, or the deployment's ratings."""
    _check_columns_have_file(ratings, arguments["columns"])
    with (
        show_progress() as progress,
        open_recommender() if apply else _open_recommender_for(ratings) as recommender,
    ):
        tuning = recommender.tune(ratings, apply=apply, progress=progress, **arguments)
    print_result(tuning, model_output.print_tuning)


def _check_columns_have_file(ratings: str | None, columns: str | None) -> None:
    if ratings is None and columns:
        raise BadUsage("--columns requires a RATINGS file")


def _open_recommender_for(input_file: str | None) -> Recommender:
    """Open the deployment, unless the command analyses a file, which must work without one."""
    return open_recommender() if input_file is None else create_empty_recommender()
