"""How kernels are compiled.

Kernels take plain arrays and numbers, and write into arrays that the caller allocates.
"""

import ctypes
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, register_jitable

from .cache import cache_on_disk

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


# A function that a cached kernel calls by address, so that the kernel need not be compiled again for it.
# It takes the address of a C-ordered array of floats, and the length of its lines.
Pointer = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_double), ctypes.c_int64)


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
