"""`serve`: the HTTP API and the console."""

import signal
from collections.abc import Callable

from streamer import Recommender
from streamer.cli.app import main, open_recommender, print_message
from streamer.cli.options import address_options


@main.command("serve")
@address_options
def serve_deployment(host: str, port: int) -> None:
    """Serve the HTTP API and the console until Ctrl-C or SIGTERM."""
    with open_recommender() as recommender:
        run_server(recommender, host, port)


def run_server(
    recommender: Recommender, host: str, port: int, on_ready: Callable[[str], object] | None = None
) -> None:
    """Serve until Ctrl-C or SIGTERM, printing the URL once the server is ready.

    Args:
        recommender: The deployment to serve.
        host: The address to listen on.
        port: The port to listen on, or 0 for a free one.
        on_ready: Called with the URL after it is printed.
    """

    def announce_url(url: str) -> None:
        print_message(f"Serving the console and the API at {url} (Ctrl-C stops it)")
        if on_ready is not None:
            on_ready(url)

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    recommender.serve(host, port, ready=announce_url)
