"""The command group, and what every subcommand shares: global options, logging and errors."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import click

from streamer import Recommender
from streamer.cli.interrupts import enforce_interrupt
from streamer.config import DEFAULT_NAME, DEFAULT_STORE, MEMORY_STORE
from streamer.errors import BadUsage, StreamerError
from streamer.types import ProgressCallback

SERVER_COMMANDS = ("demo", "serve", "worker")  # for these, Ctrl-C is the normal shutdown
CONNECTION_OPTIONS = ("store", "kafka", "kafka_config", "name")
MAX_DISPLAYED_FRACTION = 0.99  # at 1, rich would stop the spinner and the clock between stages


def _store_global_option(
    context: click.Context, option: click.Parameter, value: str | None
) -> None:
    """Save a value in `context.meta`, which the group and its subcommand share."""
    if value is not None:
        context.meta[f"streamer.{option.name}"] = value


def _get_global_option(name: str) -> Any:
    return click.get_current_context().meta.get(f"streamer.{name}")


def _create_global_options() -> list[click.Parameter]:
    """Create the options that are accepted both before and after a subcommand's name."""

    def create_option(flag: str, **attributes: Any) -> click.Option:
        return click.Option([flag], expose_value=False, callback=_store_global_option, **attributes)

    return [
        create_option(
            "--store",
            metavar="PATH|URL",
            help="SQLite file or Redis URL.",
            show_default=f"STREAMER_STORE or {DEFAULT_STORE}",
        ),
        create_option(
            "--kafka",
            metavar="SERVERS",
            help="Kafka's bootstrap servers.",
            show_default="STREAMER_KAFKA",
        ),
        create_option(
            "--kafka-config",
            metavar="FILE",
            help="TLS, SASL and other Kafka settings.",
            show_default="STREAMER_KAFKA_CONFIG",
        ),
        create_option(
            "--name",
            metavar="NAME",
            help="Prefix of keys and topics.",
            show_default=f"STREAMER_NAME or {DEFAULT_NAME}",
        ),
        create_option("--format", type=click.Choice(["table", "json"]), help="Output format."),
    ]


class Command(click.Command):
    """A subcommand that accepts the global options and reports expected failures in one line."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.params += _create_global_options()

    def invoke(self, ctx: click.Context) -> Any:
        """Run the command, printing the library's log messages to standard error.

        Raises:
            click.ClickException: An expected failure: exit status 2 for `BadUsage`, otherwise 1.
        """
        handler = _MessageHandler()
        logger = logging.getLogger("streamer")
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
        try:
            with nullcontext() if self.name in SERVER_COMMANDS else enforce_interrupt():
                return super().invoke(ctx)
        except BadUsage as error:
            raise _UsageException(str(error)) from None
        except BrokenPipeError:  # click handles it by exiting silently
            raise
        except (StreamerError, OSError) as error:  # OSError: e.g. standard output on a full disk
            raise click.ClickException(str(error)) from None
        finally:
            logger.removeHandler(handler)


class _UsageException(click.ClickException):
    """Has the exit status of `click.UsageError`, but does not print the usage text."""

    exit_code = click.UsageError.exit_code


class _MessageHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_message(self.format(record))


@click.group(params=_create_global_options(), context_settings={"max_content_width": 100})
@click.version_option(package_name="top5-streamer")
def main() -> None:
    """A recommender whose lists are never stale.

    Start with `streamer demo`. Then `streamer load ratings.csv` and `streamer top5 USER`.
    """


main.command_class = Command


def get_connection_arguments() -> dict[str, Any]:
    """Return the global options as keyword arguments of `Recommender.open` and `load`."""
    return {name: _get_global_option(name) for name in CONNECTION_OPTIONS}


def open_recommender() -> Recommender:
    """Open the deployment that the global options identify."""
    return Recommender.open(**get_connection_arguments())


def create_empty_recommender() -> Recommender:
    """Create an empty in-memory deployment, for a command that only analyses a file."""
    return Recommender.load(store=MEMORY_STORE, name=DEFAULT_NAME)


def is_json_format() -> bool:
    """Return whether `--format json` was passed."""
    return bool(_get_global_option("format") == "json")


def print_message(text: str) -> None:
    """Print a message to standard error, which keeps standard output free for results."""
    print(text, file=sys.stderr, flush=True)  # looked up on each call: a progress bar replaces it


@contextmanager
def show_progress() -> Iterator[ProgressCallback]:
    """Yield a callback that draws a progress bar on a terminal, or else prints each stage once."""
    # Deferred for start-up time.
    from rich.console import Console
    from rich.progress import BarColumn, Progress, SpinnerColumn, TimeElapsedColumn

    console = Console(stderr=True)
    is_terminal = console.is_terminal
    printed_stages = set[str]()
    with Progress(
        SpinnerColumn(),
        "{task.description}",
        BarColumn(),
        TimeElapsedColumn(),
        console=console,
        transient=True,
        disable=not is_terminal,
        redirect_stdout=False,
    ) as progress_bar:
        task = progress_bar.add_task("Starting", total=1)

        def update_progress(stage: str, fraction: float) -> None:
            completed = min(fraction, MAX_DISPLAYED_FRACTION)
            progress_bar.update(task, description=stage, completed=completed)
            if not is_terminal and stage not in printed_stages:
                printed_stages.add(stage)
                print_message(stage)

        yield update_progress
