"""The disk cache of compiled kernels, keyed by a hash of every source that they depend on.

numba's own cache checks only the file that defines a function. It would run stale machine code
after a change to a callee or a constant in another file.
"""

import inspect
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from hashlib import sha256
from typing import Any

from numba.core import caching, config

_IMPORT_PATTERN = re.compile(r"^(?:from ([\w.]+) )?import (\([^)]*\)|.*)", re.MULTILINE)
_INSTALL_CACHE_DIRECTORY = os.path.join(os.path.dirname(__file__), "__pycache__")
_PACKAGE_NAME = __name__.partition(".")[0]
_GROUP_AND_OTHER_PERMISSIONS = 0o077


def enable_cache(dispatcher: Any) -> None:
    """Cache a numba dispatcher's machine code. Do nothing if no cache directory is writable."""
    if _find_cache_root():
        dispatcher._cache = _KernelCache(dispatcher.py_func)


@cache
def _read_source(module_name: str) -> str:
    with open(inspect.getfile(sys.modules[module_name]), encoding="utf-8") as file:
        return file.read()


@cache
def _find_imports(module_name: str) -> set[str]:
    """Return the top-level imports of `module_name` from its own package or from `sharding`."""
    names = set()
    for parent, members in _IMPORT_PATTERN.findall(_read_source(module_name)):
        prefix = f"{parent}." if parent else ""
        names.add(parent)
        names.update(prefix + member for member in re.findall(r"[\w.]+", members))
    packages = {_PACKAGE_NAME, module_name.partition(".")[0]}
    return {name for name in names if name in sys.modules and name.partition(".")[0] in packages}


@cache
def _hash_sources(module_name: str) -> str:
    """Return a digest of the module's source and of the sources that it imports, transitively."""
    visited: set[str] = set()
    pending = {module_name}
    while pending:
        visited |= pending
        pending = set().union(*map(_find_imports, pending)) - visited
    sources = "\0".join(map(_read_source, sorted(visited)))
    return sha256(sources.encode()).hexdigest()[:20]


def _iter_cache_roots() -> Iterator[str]:
    """Yield the candidate cache directories in order of preference."""
    if config.CACHE_DIR:  # NUMBA_CACHE_DIR
        yield config.CACHE_DIR
    yield _INSTALL_CACHE_DIRECTORY
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    if os.path.isabs(user_cache):
        yield os.path.join(user_cache, "streamer", "kernels")
    with suppress(OSError):
        # The cache contains executable code, so no other user may be able to write to it.
        private_directory = os.path.join(tempfile.gettempdir(), f"streamer-{os.getuid()}")
        os.makedirs(private_directory, 0o700, exist_ok=True)
        status = os.lstat(private_directory)
        if status.st_uid == os.getuid() and not status.st_mode & _GROUP_AND_OTHER_PERMISSIONS:
            yield private_directory


@cache
def _find_cache_root() -> str | None:
    """Return the first writable candidate directory, or None."""
    for directory in _iter_cache_roots():
        with suppress(OSError):
            os.makedirs(directory, exist_ok=True)
            tempfile.TemporaryFile(dir=directory).close()
            return directory
    return None


class _SourceHashLocator(caching._CacheLocator):  # type: ignore[misc]
    """Maps a kernel to the directory `<cache root>/<module>-<source hash>`."""

    def __init__(self, function: Callable[..., Any], path: str) -> None:
        self._function = function
        self._py_file = path  # numba reads this attribute for its warnings

    @classmethod
    def from_function(cls, function: Callable[..., Any], path: str) -> "_SourceHashLocator":
        return cls(function, path)

    def get_cache_path(self) -> str:
        return f"{_find_cache_root()}/{self._function.__module__}-{self.get_source_stamp()}"

    def get_source_stamp(self) -> str:
        return _hash_sources(self._function.__module__)

    def get_disambiguator(self) -> str:
        return str(self._function.__code__.co_firstlineno)


class _CacheImplementation(caching.CompileResultCacheImpl):  # type: ignore[misc]
    _locator_classes = (_SourceHashLocator,)


class _KernelCache(caching.FunctionCache):  # type: ignore[misc]
    _impl_class = _CacheImplementation
