"""Timing, command and reporting helpers that the benchmarks share."""

import subprocess
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import psutil


class TimedResult(NamedTuple):
    """The duration of a function's fastest run, and the result of its last run."""

    seconds: float
    result: Any


def measure_seconds(function: Callable[..., Any], *arguments: Any) -> float:
    """Return the wall-clock duration of one call of `function(*arguments)`."""
    start_time = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start_time


def measure_command(*command: str | Path) -> float:
    """Return the duration in seconds of a command, which must succeed."""
    return measure_seconds(lambda: subprocess.run(command, check=True, capture_output=True))


def format_flags(options: Mapping[str, object]) -> list[str]:
    """Convert keyword arguments to `--name=value` flags."""
    return [f"--{name}={value}" for name, value in options.items()]


def get_cpu_seconds(process: psutil.Process) -> float:
    """Return the user and system CPU time that `process` has used."""
    cpu_times = process.cpu_times()
    return cpu_times.user + cpu_times.system


def print_result(label: str, *, measured: float, baseline: float, unit: str) -> None:
    """Print two figures and their ratio, which is comparable between machines."""
    print(
        f"{label:58}{_format_figure(measured):>10} /{_format_figure(baseline):>8} "
        f"{unit:10}{measured / baseline:8.2f}x",
        flush=True,
    )


def _format_figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
