"""The `streamer` command. Each subcommand parses its arguments, calls `Recommender` and prints.

Importing a subcommand module registers its commands with `main`.
"""

from streamer.cli import admin, demo, models, query, serve, write
from streamer.cli.app import main

__all__ = ["admin", "demo", "main", "models", "query", "serve", "write"]
