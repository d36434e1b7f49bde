"""Click options that several subcommands share."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import click

from streamer import Recommender
from streamer.validation.queries import CATEGORY_MATCHES

Decorator = Callable[[Any], Any]


def combine_options(*decorators: Decorator) -> Decorator:
    """Combine click decorators into one that lists the options in the given order."""

    def decorate_command(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate_command


def create_default_option(flag: str, method: Callable[..., Any], **attributes: Any) -> Decorator:
    """Create an option that takes its default from a method's signature, and shows it in the help.

    Args:
        flag: The option's flag. `--metrics-host` corresponds to the parameter `metrics_host`.
        method: The `Recommender` method that receives the option.
        **attributes: Other arguments of `click.option`.
    """
    parameter = inspect.signature(method).parameters[flag.lstrip("-").replace("-", "_")]
    return click.option(flag, default=parameter.default, show_default=True, **attributes)


def _collect_page_option(context: click.Context, option: click.Parameter, value: Any) -> None:
    """Collect the `PageOptions` that were given in the command's argument `page`."""
    page = context.params.setdefault("page", {})
    if value:
        page[option.name] = value


_create_page_option = partial(click.option, expose_value=False, callback=_collect_page_option)
page_options = combine_options(
    _create_page_option("--offset", type=int, help="Number of leading items to skip."),
    _create_page_option(
        "--exclude", metavar="ITEM", multiple=True, help="Omit an item. Repeatable."
    ),
    _create_page_option(
        "--candidate",
        "candidates",
        metavar="ITEM",
        multiple=True,
        help="List only such items. Repeatable.",
    ),
    _create_page_option("--category", multiple=True, help="Only items in a category. Repeatable."),
    _create_page_option(
        "--category-match",
        type=click.Choice(CATEGORY_MATCHES),
        help="Whether an item needs any or all of the categories.",
        show_default=CATEGORY_MATCHES[0],
    ),
    _create_page_option(
        "--exclude-category", metavar="CATEGORY", multiple=True, help="Omit a category. Repeatable."
    ),
    _create_page_option("--include-rated", is_flag=True, help="List already rated items too."),
    _create_page_option("--fill", is_flag=True, help="Complete a short list from the fallback."),
)
length_option = create_default_option("-n", Recommender.top5, help="Number of items.")
wait_option = click.option("--wait", is_flag=True, help="Block until the lists reflect the write.")
file_options = combine_options(
    click.option(
        "--columns",
        metavar="ROLE=COLUMN,...",
        help="By name, position or path: user=uid|visitor,item=products[].sku,event=2. Also "
        "rating=none, dates=dmy, decimal=comma, quotes=none, ids=literal.",
    ),
    click.option("--encoding", help="Text encoding, such as cp1252."),
)
item_columns_option = click.option(
    "--item-columns", metavar="ROLE=COLUMN,...", help="Like --columns, for the --items file."
)
skip_bad_rows_option = click.option(
    "--skip-bad-rows", is_flag=True, help="Skip invalid rows, and save them in bad-rows.csv."
)
address_options = combine_options(
    create_default_option(
        "--host", Recommender.serve, help="A non-loopback address requires STREAMER_API_KEY."
    ),
    create_default_option("--port", Recommender.serve, help="0 selects a free port."),
)
