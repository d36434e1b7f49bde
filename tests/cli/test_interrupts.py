"""Ctrl-C prints "Aborted!", whatever a library does with the KeyboardInterrupt."""

import signal
import time
from contextlib import suppress

import pytest
from click.testing import CliRunner

from streamer.cli.app import Command


def send_interrupt():
    signal.raise_signal(signal.SIGINT)


def wrap_interrupt():
    try:
        send_interrupt()
    except KeyboardInterrupt:
        raise RuntimeError("Query interrupted") from None


def discard_interrupt():
    with suppress(KeyboardInterrupt):
        send_interrupt()


def interrupt_finalizer_and_continue():
    class Finalized:
        def __del__(self):
            send_interrupt()

    Finalized()
    for _ in range(500):
        time.sleep(0.01)
    print("completed")


@pytest.fixture(autouse=True)
def install_default_handler():
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, previous_handler) is signal.default_int_handler


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "callback", [wrap_interrupt, discard_interrupt, interrupt_finalizer_and_continue]
)
def test_interrupt_aborts_command(callback):
    result = CliRunner().invoke(Command("load", callback=callback))
    assert (result.exit_code, result.output.strip()) == (1, "Aborted!")


def test_redelivery_does_not_interrupt_cleanup():
    def clean_up_slowly():
        try:
            send_interrupt()
        finally:
            time.sleep(0.35)
            print("cleaned up")

    assert CliRunner().invoke(Command("load", callback=clean_up_slowly)).stdout == "cleaned up\n"


def test_server_command_exits_normally():
    assert CliRunner().invoke(Command("serve", callback=discard_interrupt)).exit_code == 0
