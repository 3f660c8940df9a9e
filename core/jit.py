"""How core compiles its kernels, and spreads them over the cores.

Kernels take plain arrays and numbers, and write into arrays that the caller allocates.
"""

import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.extending import register_jitable

from .jit_cache import cache_on_disk

F = TypeVar("F", bound=Callable[..., Any])

# Every fast-math flag but `nnan` and `ninf`: kernels mark what has no answer with NaN and infinity.
_OPTIONS = {
    "fastmath": {"nsz", "arcp", "contract", "afn", "reassoc"},
    "error_model": "numpy",
    "nogil": True,
    "no_cfunc_wrapper": True,
}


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


def thread_count() -> int:
    """The cores this process may use, or NUMBA_NUM_THREADS where that is set."""
    return max(1, int(os.environ.get("NUMBA_NUM_THREADS") or numba.config.NUMBA_DEFAULT_NUM_THREADS))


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
