"""Finds the programs that the servers require, and fetches the missing ones into a cache."""

import asyncio
import fcntl
import os
import re
import shutil
import subprocess
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

POM = Path(__file__).with_name("pom.xml")
COPY_DEPENDENCIES_GOAL = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies"


class LaunchError(Exception):
    """A server, or a program that it needs, could not be set up."""


@cache
def find_java() -> Path:
    """Return Java 17 or later, from the PATH or else from conda-forge."""
    return find_on_path("java", min_major_version=17) or install_from_conda(
        "java", package="openjdk", versions=">=17,<22"
    )


@cache
def find_redis_server() -> Path:
    """Return Redis 7 or later, from the PATH or else from conda-forge."""
    return find_on_path("redis-server", min_major_version=7) or install_from_conda(
        "redis-server", package="redis-server", versions=">=7"
    )


def find_maven() -> Path:
    """Return Maven, from the PATH or else from conda-forge."""
    return find_on_path("mvn") or install_from_conda("mvn", package="maven", versions=">=3.8,<4")


def fetch_kafka_jars() -> Path:
    """Return the cache directory with the jars in pom.xml and their dependencies."""

    def download_jars(directory: Path) -> None:
        print_note("Fetching Kafka's jars with Maven (once).")
        # Maven must use the Java from `find_java`, which may not be on the PATH.
        path = os.pathsep.join([str(find_java().parent), *os.get_exec_path()])
        run_command(
            *(find_maven(), "--batch-mode", "--quiet", "--file", POM, COPY_DEPENDENCIES_GOAL),
            *("-DincludeScope=runtime", f"-DoutputDirectory={directory}"),
            env={**os.environ, "PATH": path, "JAVA_HOME": ""},
        )

    return ensure_cached(f"kafka-{zlib.crc32(POM.read_bytes()):08x}", download_jars)


def find_on_path(program: str, min_major_version: int = 0) -> Path | None:
    """Return `program` from the PATH, or None if it is missing or below `min_major_version`."""
    executable = shutil.which(program)
    if executable and min_major_version:
        version_output = subprocess.run(
            [executable, "--version"], capture_output=True, text=True
        ).stdout
        major = re.search(r"\d+", version_output)
        if not major or int(major[0]) < min_major_version:
            return None
    return Path(executable).absolute() if executable else None


def install_from_conda(program: str, package: str, versions: str) -> Path:
    """Install a conda-forge package into the cache, unless it is already there.

    Args:
        program: The name of an executable in the package.
        package: The conda-forge package name.
        versions: A conda version constraint, such as ">=7".

    Returns:
        The path of the executable.

    Raises:
        LaunchError: The package could not be resolved or installed.
    """

    async def install_package(prefix: Path) -> None:
        import rattler  # deferred to reduce start-up time

        print_note(f"Installing {package} {versions} from conda-forge into {prefix} (once).")
        try:
            records = await rattler.solve(
                ["conda-forge"],
                [f"{package} {versions}"],
                virtual_packages=rattler.VirtualPackage.detect(),
            )
            await rattler.install(records, prefix, show_progress=False)
        except Exception as error:  # rattler's errors share no base class
            raise LaunchError(
                f"Could not install {package} from conda-forge: {error}\n"
                f"Put {program} {versions} on the PATH, or try again."
            ) from error

    return (
        ensure_cached(package, lambda prefix: asyncio.run(install_package(prefix)))
        / "bin"
        / program
    )


def ensure_cached(name: str, populate: Callable[[Path], None]) -> Path:
    """Return a cache directory, which is populated on first use.

    Args:
        name: The directory's name in the cache.
        populate: Creates and populates the directory. If it is interrupted, the next call discards
            the partial contents and runs it again.
    """
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "streamer"
    directory = root.absolute() / name
    with lock_file(root / f"{name}.lock"):
        if not (directory / ".complete").exists():
            shutil.rmtree(directory, ignore_errors=True)
            populate(directory)
            (directory / ".complete").touch()
    return directory


@contextmanager
def lock_file(path: Path) -> Iterator[None]:
    """Acquire an exclusive lock on `path`, blocking until it is available."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def run_command(
    *command: str | Path, cwd: Path | None = None, env: dict[str, str] | None = None
) -> None:
    """Run a command to completion and capture its output.

    Raises:
        LaunchError: The exit status is not zero. The message includes the output.
    """
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    if result.returncode:
        raise LaunchError(f"{command[0]} failed:\n{(result.stdout + result.stderr).strip()}")


def print_note(text: str) -> None:
    """Print a progress message to stderr, since a shell may evaluate stdout."""
    print(text, file=sys.stderr)
