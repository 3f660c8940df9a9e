"""Numba's compiler, less the work that our kernels have no use for. What a kernel computes is unchanged.

It leans on Numba's private names. Where they have changed, Numba's own compiler takes over.
"""

import gc
import logging
from collections.abc import Callable
from typing import Any

from llvmlite import binding as llvm
from numba import types
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.compiler_machinery import register_pass
from numba.core.lowering import Lower
from numba.core.typed_passes import NativeLowering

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


class _Lower(Lower):  # type: ignore[misc]
    """Numba copies an array's whole description at each `x[i, j]`, for LLVM to optimise away again."""

    def lower_getitem(self, result_type: Any, expression: Any, array: Any, index: Any, signature: Any) -> Any:
        if not self._is_element(array, index):
            return super().lower_getitem(result_type, expression, array, index, signature)
        value = self.builder.load(self._address(array, index))
        return self.context.cast(self.builder, value, self.typeof(array.name).dtype, result_type)

    def lower_setitem(self, array: Any, index: Any, value: Any, signature: Any) -> Any:
        if not self._is_element(array, index):
            return super().lower_setitem(array, index, value, signature)
        types_from_and_to = self.typeof(value.name), self.typeof(array.name).dtype
        stored = self.context.cast(self.builder, self.loadvar(value.name), *types_from_and_to)
        return self.builder.store(stored, self._address(array, index))

    def delvar(self, name: str) -> None:
        if self.context.enable_nrt:  # without reference counts there is nothing to release
            super().delvar(name)

    def _is_element(self, array: Any, index: Any) -> bool:
        """Whether this is one number of a C-ordered array, with no bounds to check."""
        array_type, index_type = self.typeof(array.name), self.typeof(index.name)
        if not isinstance(array_type, types.Array) or self.context.enable_boundscheck:
            return False
        axes = index_type if isinstance(index_type, types.BaseTuple) else [index_type]
        return (
            array_type.layout == "C"
            and array_type.aligned
            and array_type.dtype in (types.float64, types.int64)
            and [types.unliteral(axis) for axis in axes] == [types.intp] * array_type.ndim
        )

    def _address(self, array: Any, index: Any) -> Any:
        builder, array_type = self.builder, self.typeof(array.name)
        field = self.context.data_model_manager[array_type].get_field_position
        description, indices = self.loadvar(array.name), self.loadvar(index.name)
        is_tuple = isinstance(self.typeof(index.name), types.BaseTuple)
        offset = self.context.get_constant(types.intp, 0)
        for axis in range(array_type.ndim):
            i = builder.extract_value(indices, axis) if is_tuple else indices
            length = builder.extract_value(description, [field("shape"), axis])
            i = builder.select(builder.icmp_signed("<", i, i.type(0)), builder.add(i, length), i)
            offset = builder.add(builder.mul(offset, length), i) if axis else i
        return builder.gep(builder.extract_value(description, field("data")), [offset])


@register_pass(mutates_CFG=True, analysis_only=False)
class _Lowering(NativeLowering):  # type: ignore[misc]
    _name = "isoflop_lowering"
    lowering_class = _Lower


def _on_roomy_stack(work: Callable[[Any], Any], argument: Any) -> Any:
    """CPython keeps frames in 16 KB blocks, and asks the system for one at each call that crosses an edge.

    That can double the time to compile. This frame gets a block of 512 KB, and leaves half to its callees.
    """
    return work(argument)


_on_roomy_stack.__code__ = _on_roomy_stack.__code__.replace(co_stacksize=2**15)


class LeanCompiler(Compiler):  # type: ignore[misc]
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._arguments = arguments

    def define_pipelines(self) -> list[Any]:
        [pipeline] = super().define_pipelines()
        pipeline.passes = [(_Lowering if x is NativeLowering else x, text) for x, text in pipeline.passes]
        pipeline.finalize()
        return [pipeline]

    def compile_extra(self, function: Any) -> Any:
        collecting = gc.isenabled()
        gc.disable()  # compiling makes millions of objects, and nearly all live until it ends
        try:
            library = _HelperLibrary if self.state.flags.no_cpython_wrapper else _KernelLibrary
            self.state.library = library(self.state.targetctx.codegen(), function.__qualname__)
            self.state.library.enable_object_caching()
            return _on_roomy_stack(super().compile_extra, function)
        except Exception:
            logger.debug("Leaving %s to Numba's own compiler.", function, exc_info=True)
            return Compiler(*self._arguments).compile_extra(function)
        finally:
            if collecting:
                gc.enable()
