"""Subcommands that write events."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from streamer import Recommender
from streamer.cli.app import Command, main, open_recommender, print_message, show_progress
from streamer.cli.options import file_options, skip_bad_rows_option, wait_option
from streamer.cli.output import print_result
from streamer.formatting import format_count

event_time_option = click.option("--at", metavar="DATE", help="Event time.", show_default="now")


@contextmanager
def open_for_writing(*, wait: bool) -> Iterator[Recommender]:
    """Open the deployment. With `wait`, block at the end until the lists reflect the writes."""
    with open_recommender() as recommender:
        yield recommender
        if wait:
            recommender.wait()


class _NegativeNumberCommand(Command):
    """A command that accepts `-1` as an argument, but still rejects other unknown options."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        known_flags = {flag for option in self.get_params(ctx) for flag in option.opts}
        for argument in args:
            if argument == "--":  # the remaining arguments are positional
                break
            flag, _, _ = argument.partition("=")
            if re.match(r"-[^\d.]", argument) and flag not in known_flags:
                raise click.NoSuchOption(argument, ctx=ctx)
        ctx.ignore_unknown_options = True
        return super().parse_args(ctx, args)


@main.command("rate", cls=_NegativeNumberCommand)
@click.argument("user")
@click.argument("item")
@click.argument("rating")
@event_time_option
@wait_option
def rate_item(wait: bool, **arguments: Any) -> None:
    """Record one rating."""
    with open_for_writing(wait=wait) as recommender:
        recommender.rate(**arguments)


@main.command("unrate")
@click.argument("user")
@click.argument("item")
@event_time_option
@wait_option
def unrate_item(wait: bool, **arguments: Any) -> None:
    """Remove one rating. Queries at earlier dates still count it."""
    with open_for_writing(wait=wait) as recommender:
        recommender.unrate(**arguments)


@main.command("forget")
@click.argument("user")
@wait_option
def forget_user(user: str, wait: bool) -> None:
    """Erase a user's ratings, history and lists permanently."""
    with open_for_writing(wait=wait) as recommender:
        recommender.forget(user)


@main.command("merge")
@click.argument("source")
@click.argument("target")
@wait_option
def merge_users(source: str, target: str, wait: bool) -> None:
    """Move a user's history and later events to another user."""
    with open_for_writing(wait=wait) as recommender:
        recommender.merge_users(source, target)


@main.command("produce")
@click.argument("file")
@file_options
@skip_bad_rows_option
@wait_option
def produce_events(file: str, wait: bool, **arguments: Any) -> None:
    """Write a file's events. - is standard input."""
    with show_progress() as progress, open_for_writing(wait=wait) as recommender:
        progress("Writing events", 0)
        event_count = recommender.produce(file, **arguments)
    _print_accepted_count(event_count, "event")


@main.command("items")
@click.argument("file")
@file_options
@skip_bad_rows_option
@wait_option
def update_items(file: str, wait: bool, **arguments: Any) -> None:
    """Add or change items' titles, categories and availability."""
    with open_for_writing(wait=wait) as recommender:
        item_count = recommender.items(file, **arguments)
    _print_accepted_count(item_count, "item")


@main.command("wait")
@click.option(
    "--timeout", type=float, help="Seconds.", show_default="no limit while workers are running"
)
def wait_for_writes(timeout: float | None) -> None:
    """Block until the lists reflect all earlier events."""
    with open_recommender() as recommender:
        recommender.wait(timeout)


def _print_accepted_count(count: int, noun: str) -> None:
    message = f"Wrote {format_count(count, noun)}."
    print_result({"accepted": count}, lambda _: print_message(message))
