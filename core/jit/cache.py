"""Compiled kernels on disk. A stale, damaged or unwritable cache, or a change in Numba's, costs only time."""

import inspect
import logging
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

from numba.extending import is_jitted

try:
    from numba.core.caching import FunctionCache, NullCache
    from numba.core.runtime import rtsys
except ImportError:
    FunctionCache = NullCache = object

logger = logging.getLogger(__name__)


def cache_on_disk(compiled: Any, decorator_file: str) -> None:
    """Keep a Numba function's code until its file, a callee's or its decorator's changes."""
    # Nothing is jitted under NUMBA_DISABLE_JIT. With no key to extend, stale code could be loaded.
    if is_jitted(compiled) and hasattr(FunctionCache, "_index_key"):
        try:
            compiled._cache = _DiskCache(compiled.py_func, decorator_file)
        except Exception:  # as when neither the install nor the user's cache folder can be written
            compiled._cache = _NoCache()


def never_stored(compiled: Any) -> bool:
    """Whether a kernel has a cache on disk, and nothing in it yet."""
    try:
        return not compiled._cache._cache_file._load_index()
    except Exception:
        return False


@cache
def _announce() -> None:
    logger.info("Compiling numerical kernels for this machine. It takes a few seconds, the first time only.")


def _sources(function: FunctionType) -> set[Path]:
    """The files of a kernel and of every compiled function under it."""
    files = {Path(inspect.getfile(function))}
    for name in function.__code__.co_names:
        callee = function.__globals__.get(name)
        if callee is not None and is_jitted(callee) and callee.py_func is not function:
            files |= _sources(callee.py_func)
    return files


class _DiskCache(FunctionCache):  # type: ignore[misc]
    def __init__(self, function: FunctionType, decorator_file: str) -> None:
        super().__init__(function)
        self._function, self._decorator_file = function, Path(decorator_file)

    def _index_key(self, sig: Any, codegen: Any) -> Any:
        # Numba watches only the kernel's own file, and would miss an edit to a callee in another.
        stamps = sorted(file.stat().st_mtime for file in _sources(self._function) | {self._decorator_file})
        return (*super()._index_key(sig, codegen), *stamps)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        # Numba's own version first loads all of its compiler, and SciPy: half a second that finished
        # code has no use for. It needs only the run-time library.
        try:
            rtsys.initialize(target_context)
            if (found := self._load_overload(sig, target_context)) is not None:
                return found
        except Exception:
            with suppress(Exception):
                self.flush()  # nothing can be saved under a damaged index
        return _announce()

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(Exception):  # a full disk costs the next start some seconds, not this answer
            super().save_overload(sig, data)


class _NoCache(NullCache):  # type: ignore[misc]
    def load_overload(self, sig: Any, target_context: Any) -> None:
        _announce()


def fix_signature(compiled: Any, signature: tuple[Any, ...]) -> None:
    """Unlike `njit(signature)`, compile nothing yet. Without this private method, compiling takes longer."""
    if usual := getattr(compiled, "get_call_template", None):
        compiled.get_call_template = lambda *_: usual(signature, {})
