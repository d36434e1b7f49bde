"""The commands of `deploy/local`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import click

from deploy.dependencies import LaunchError, lock_file, print_note
from deploy.servers import Kafka, Redis, find_free_port

DEFAULT_PORTS = {"Redis": 6379, "Kafka": 9092}


class LocalServers(NamedTuple):
    """The servers of one data directory."""

    redis: Redis
    kafka: Kafka


directory_option = click.option(
    "--folder",
    "directory",
    type=click.Path(file_okay=False, path_type=Path),
    default=Path(__file__).parents[1] / ".local",
    help="Directory for data and logs.  [default: .local in the checkout]",
)


@click.group()
def main() -> None:
    """Run Apache Kafka and Redis on loopback, without Docker or root."""


@main.command("up")
@directory_option
def start_servers(directory: Path) -> None:
    """Start the servers that are not running, and print their addresses.

    To use them from this shell: eval "$(deploy/local up)"
    """
    with lock_servers(directory) as (redis, kafka), ExitStack() as on_failure:
        for server in (redis, kafka):
            preferred_port = server.last_port or DEFAULT_PORTS[server.name]
            if server.pid:
                server.port = preferred_port
            else:
                server.port = find_free_port(preferred_port)
                on_failure.callback(server.start(detach=True).stop)
                print_note(f"Started {server.name} on port {server.port}. Its log is {server.log}")
        on_failure.pop_all()
    click.echo(f"export STREAMER_STORE={redis.url} STREAMER_KAFKA={kafka.address}")


@main.command("down")
@directory_option
def stop_servers(directory: Path) -> None:
    """Stop the servers that `up` started. Their data is preserved."""
    with lock_servers(directory) as servers:
        for server in servers:
            was_running = server.pid is not None
            server.stop()
            print_note(
                f"Stopped {server.name}." if was_running else f"{server.name} is not running."
            )


@contextmanager
def lock_servers(directory: Path) -> Iterator[LocalServers]:
    """Lock `directory` against concurrent commands, and yield its servers."""
    try:
        with lock_file(directory / "lock"):
            yield LocalServers(redis=Redis(directory / "redis"), kafka=Kafka(directory / "kafka"))
    except (LaunchError, OSError) as error:
        raise click.ClickException(str(error)) from error
