"""Numba's compiler, less the work that our kernels have no use for. What a kernel computes is unchanged.

It leans on Numba's private names. Where they have changed, Numba's own compiler takes over.
"""

import gc
import logging
from typing import Any

from llvmlite import binding as llvm
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler

logger = logging.getLogger(__name__)


class _KernelLibrary(JITCodeLibrary):  # type: ignore[misc]
    """One round of LLVM's optimiser, where Numba runs three. Unrolling takes long, and gains nothing here."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        options.loop_vectorization = True
        options.slp_vectorization = options.loop_unrolling = False
        builder = llvm.create_pass_builder(self._codegen._tm, options)
        builder.getModulePassManager().run(self._final_module, builder)


class _HelperLibrary(_KernelLibrary):
    """Numba optimises a function and makes its machine code, and does both again within each caller.

    A helper runs only as part of a kernel, so here that is left to the kernel.
    """

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True
        self._get_module_for_linking()  # keeps a copy for the callers
        for function in self._final_module.functions:
            if not function.is_declaration:
                function.linkage = "available_externally"  # LLVM makes no machine code for these
        super()._finalize_final_module()


class LeanCompiler(Compiler):  # type: ignore[misc]
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._arguments = arguments

    def compile_extra(self, function: Any) -> Any:
        collecting = gc.isenabled()
        gc.disable()  # compiling makes millions of objects, and nearly all live until it ends
        try:
            library = _HelperLibrary if self.state.flags.no_cpython_wrapper else _KernelLibrary
            self.state.library = library(self.state.targetctx.codegen(), function.__qualname__)
            self.state.library.enable_object_caching()
            return super().compile_extra(function)
        except Exception:
            logger.debug("Leaving %s to Numba's own compiler.", function, exc_info=True)
            return Compiler(*self._arguments).compile_extra(function)
        finally:
            if collecting:
                gc.enable()
