"""The kernel cache never serves stale code, and needs no writable install or home directory."""

import os
import subprocess
import sys

import pytest

CALLER_SOURCE = """
from package.callee import get_value
from sharding.kernels.jit import kernel

@kernel
def call():
    return get_value()
"""
CALLEE_TEMPLATE = """
from package.constants import FACTOR
from sharding.kernels.jit import kernel

@kernel
def get_value():
    return FACTOR * {}
"""
MAIN_SOURCE = "from package.caller import call; print(call(), sum(call.stats.cache_hits.values()))"


@pytest.fixture
def package(tmp_path):
    directory = tmp_path / "package"
    directory.mkdir()
    (directory / "__init__.py").touch()
    (directory / "caller.py").write_text(CALLER_SOURCE)
    (directory / "callee.py").write_text(CALLEE_TEMPLATE.format(1))
    (directory / "constants.py").write_text("FACTOR = 1")
    return directory


def run_kernel(package, setup="", **environment):
    """Return the kernel's result and its number of cache hits, from a new process."""
    output = subprocess.check_output(
        [sys.executable, "-B", "-c", setup + MAIN_SOURCE],
        cwd=package.parent,
        env=os.environ | environment,
    )
    return tuple(map(int, output.split()))


def test_edit_to_callee_or_constant_invalidates_cache(package, tmp_path):
    environment = {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    assert run_kernel(package, **environment) == (1, 0)
    assert run_kernel(package, **environment) == (1, 1)
    (package / "callee.py").write_text(CALLEE_TEMPLATE.format(2))
    assert run_kernel(package, **environment) == (2, 0)
    (package / "constants.py").write_text("FACTOR = 3")
    assert run_kernel(package, **environment) == (6, 0)


def test_read_only_install_uses_private_temporary_directory(package, tmp_path):
    # A path below a file cannot be created, even by root.
    unwritable = str(package / "caller.py" / "directory")
    setup = f"from sharding.kernels import cache; cache._INSTALL_CACHE_DIRECTORY = {unwritable!r}; "
    environment = dict.fromkeys(["NUMBA_CACHE_DIR", "HOME", "XDG_CACHE_HOME"], unwritable)
    environment["TMPDIR"] = str(tmp_path)
    assert run_kernel(package, setup, **environment) == (1, 0)
    assert run_kernel(package, setup, **environment) == (1, 1)
    (tmp_path / f"streamer-{os.getuid()}").chmod(0o777)  # now writable by other users
    assert run_kernel(package, setup, **environment) == (1, 0)
