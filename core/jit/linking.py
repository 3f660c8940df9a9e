"""Compiling a function only once: for arrays of any layout, and for all the kernels that call it."""

import threading
from typing import Any

from llvmlite import binding
from numba import types


def for_any_layout(compiled: Any) -> None:
    """Make what a function's first call compiles serve arrays of any strides, and compile no more."""
    usual, lock = compiled.compile, threading.Lock()

    def compile_once(signature: tuple[Any, ...]) -> Any:
        with lock:
            if not compiled.signatures:
                usual(tuple(t.copy(layout="A") if isinstance(t, types.Array) else t for t in signature))
                compiled.disable_compile()
        return compiled

    compiled.compile = compile_once


def linked(compiled: Any, signature: Any) -> Any:
    """Compile now, and give what kernels call it by. Numba would compile a copy of it in each."""
    compiled.compile(signature)
    result = compiled.overloads[signature.args]
    name = f"{compiled.py_func.__module__}.{compiled.py_func.__name__}"
    binding.add_symbol(name, result.library.get_pointer_to_function(result.fndesc.llvm_cfunc_wrapper_name))
    return types.ExternalFunction(name, signature)
