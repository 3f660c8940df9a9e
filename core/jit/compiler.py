"""How kernels are compiled, kept on disk, and spread over the cores.

Kernels take plain arrays and numbers, and write into arrays that the caller allocates. A stale, damaged or
unwritable cache, or a change in Numba's, costs only time.
"""

import ctypes
import inspect
import logging
import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from itertools import pairwise
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, is_jitted, register_jitable

from ..machine import cores

try:
    from numba.core.caching import FunctionCache, NullCache
    from numba.core.runtime import rtsys
except ImportError:
    FunctionCache = NullCache = object

logger = logging.getLogger(__name__)


F = TypeVar("F", bound=Callable[..., Any])
# Every fast-math flag but `nnan` and `ninf`: kernels mark what has no answer with NaN and infinity.
_FAST_MATH = {"nsz", "arcp", "contract", "afn", "reassoc"}
EXACT_OPTIONS: dict[str, Any] = {"error_model": "numpy", "nogil": True, "no_cfunc_wrapper": True}
with suppress(Exception):  # as when Numba has moved a private name
    from numba.core.cpu import CPUTargetOptions

    from .pipeline import LeanCompiler

    EXACT_OPTIONS["pipeline_class"] = LeanCompiler
    if hasattr(CPUTargetOptions, "_nrt"):
        EXACT_OPTIONS["_nrt"] = False  # no reference counts, since kernels allocate nothing
_OPTIONS = EXACT_OPTIONS | {"fastmath": _FAST_MATH}
_cores = cache(cores)  # counting them reads files, and a small fit takes less time
# A function that a cached kernel calls by address, so that the kernel need not be compiled again for it.
# It takes the address of a C-ordered array of floats, and the length of its lines.
Pointer = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_double), ctypes.c_int64)


def cache_on_disk(compiled: Any, decorator_file: str) -> None:
    """Keep a Numba function's code until its file, a callee's or its decorator's changes."""
    # Nothing is jitted under NUMBA_DISABLE_JIT. With no key to extend, stale code could be loaded.
    if is_jitted(compiled) and hasattr(FunctionCache, "_index_key"):
        try:
            compiled._cache = _DiskCache(compiled, decorator_file)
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
    def __init__(self, compiled: Any, decorator_file: str) -> None:
        super().__init__(compiled.py_func)
        self._function, self._decorator_file = compiled.py_func, Path(decorator_file)
        self._counts_references = compiled.targetoptions.get("_nrt", True)

    def _index_key(self, sig: Any, codegen: Any) -> Any:
        # Numba watches only the kernel's own file, and would miss an edit to a callee in another.
        files = _sources(self._function) | {self._decorator_file, Path(__file__).with_name("pipeline.py")}
        stamps = sorted(file.stat().st_mtime for file in files)
        return (*super()._index_key(sig, codegen), *stamps)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        # Numba's own version first loads all of its compiler, and SciPy: half a second that finished
        # code has no use for. It needs at most the run-time library.
        try:
            if self._counts_references:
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


def kernel(function: F) -> F:
    """Compile a function that Python calls. It releases the GIL, and is cached on disk."""
    compiled = numba.njit(**_OPTIONS)(function)
    cache_on_disk(compiled, __file__)
    return cast(F, compiled)


def helper(function: F) -> F:
    """Compile a function that only kernels may call. Leaving out Python's way in compiles faster."""
    return cast(F, numba.njit(**_OPTIONS, no_cpython_wrapper=True)(function))


def inline(function: F) -> F:
    """A helper that is always inlined, so that a loop around it can be vectorised."""
    return cast(F, numba.njit(**_OPTIONS, no_cpython_wrapper=True, forceinline=True)(function))


def either(function: F) -> F:
    """A helper that stays plain Python under an `interpreted` kernel. Keep it in that kernel's file."""
    return cast(F, register_jitable(**_OPTIONS)(function))


def interpreted(compiled: F) -> F:
    """A kernel as plain Python, for work too small to repay compiling. It divides by zero as quietly."""
    return np.errstate(all="ignore")(cast(F, getattr(compiled, "py_func", compiled)))


@intrinsic
def call(typing_context, address, data, length):  # type: ignore[no-untyped-def]  # Numba cannot read annotations here
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [args[1].type, args[2].type])
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), args[1:])
        return context.get_dummy_value()

    return types.void(address, data, length), generate


def compile_by_row(function: Callable[..., float], order: list[int]) -> Any:
    """A `Pointer` that fills the last line with `function` of the others, taken in this order."""
    from numba.np.unsafe.ndarray import to_fixed_tuple

    scalar, count = numba.njit(error_model="numpy")(getattr(function, "py_func", function)), len(order)
    lines = tuple(order)

    def by_row(data: Any, length: int) -> None:
        table = numba.carray(data, (count + 1, length))
        row = table[:count, 0].copy()
        for i in range(length):
            for j in range(count):
                row[j] = table[lines[j], i]
            table[count, i] = scalar(*to_fixed_tuple(row, count))

    return numba.cfunc(types.void(types.CPointer(types.float64), types.int64), error_model="numpy")(by_row)


def thread_count() -> int:
    """The cores this process may use, or NUMBA_NUM_THREADS where that is set."""
    return max(1, int(os.environ.get("NUMBA_NUM_THREADS") or _cores()))


def in_parallel(work: Callable[[int, int], object], count: int, *, grain: int = 1) -> None:
    """Call `work(start, stop)` on slices that cover `range(count)`, on all cores.

    `grain` is the fewest items worth a slice of their own (about a millisecond of work).
    These are plain threads: Numba's own pool kills forked children and resets torch's thread count.
    """
    threads = min(thread_count(), count // max(grain, 1))
    if threads <= 1:
        work(0, count)
        return
    slices = min(8 * threads, count // max(grain, 1))  # several a thread, to even out their loads
    edges = [count * i // slices for i in range(slices + 1)]
    waiting = iter(list(pairwise(edges)))

    def drain() -> None:
        for start, stop in waiting:
            work(start, stop)

    # The caller works too, rather than sleep while one more thread starts.
    with ThreadPoolExecutor(threads - 1) as pool:
        others = [pool.submit(drain) for _ in range(threads - 1)]
        try:
            drain()
        finally:
            deque(waiting, maxlen=0)  # after an error or Ctrl-C, start no more slices
        for other in others:
            other.result()
