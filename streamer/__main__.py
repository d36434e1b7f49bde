"""The entry point of `python -m streamer`."""

from streamer.cli import main

main(prog_name="streamer")
