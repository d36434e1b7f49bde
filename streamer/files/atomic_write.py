"""Replacing a file atomically."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from streamer.errors import StreamerError
from streamer.formatting import escape_control_characters
from streamer.types import FilePath


@contextmanager
def write_atomically(destination: FilePath, *, follow_symlinks: bool = True) -> Iterator[Path]:
    """Provides a temporary path, which is synced and renamed to `destination` on success.

    Args:
        destination: The file to create or replace. An existing file keeps its permissions. A
            device or a pipe is written directly instead.
        follow_symlinks: Whether to replace a symbolic link's target, rather than the link.

    Yields:
        The path that the caller must write.

    Raises:
        StreamerError: An `OSError` occurred, here or in the caller's block.
    """
    target = Path(os.path.realpath(destination) if follow_symlinks else destination)
    try:
        if target.exists() and not target.is_file():
            yield target
            return
        with TemporaryDirectory(prefix=".streamer-", dir=target.parent) as directory:
            temporary_path = Path(directory, target.name)
            yield temporary_path
            with temporary_path.open("r+b") as file:
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, temporary_path)
            temporary_path.replace(target)
    except OSError as error:
        raise build_write_error(destination, error.strerror or str(error)) from None


def build_write_error(destination: FilePath, reason: str) -> StreamerError:
    """Returns the error to raise when writing `destination` failed for `reason`."""
    label = escape_control_characters(os.fspath(destination))
    return StreamerError(f"cannot write {label}: {reason}")
