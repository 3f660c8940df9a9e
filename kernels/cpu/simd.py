"""Vectors of fp32 and raw pointers for Numba, as portable LLVM IR.

Numba's loop vectoriser cannot hold a tile in registers or vectorise `exp`, so the kernels name
their vectors. `load` and `store` take the count of elements that remain, and mask a short tail.
A kernel takes views: the values of a row lie side by side, and its rows any distance apart.
"""

import ctypes
import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from inspect import Parameter, Signature
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable
from numpy.typing import NDArray

from ...core.jit.compiler import EXACT_OPTIONS, cache_on_disk, fix_signature
from ...core.jit.linking import for_any_layout, linked

_FEATURES = numba.config.CPU_FEATURES  # those that Numba compiles for, which may be fewer than the CPU's
if _FEATURES is None:
    _FEATURES = binding.get_host_cpu_features().flatten() if numba.config.ENABLE_AVX else ""
LANES = 16 if "+avx512f" in _FEATURES else 8
HAS_BF16 = LANES == 16 and "+avx512bf16" in _FEATURES
BF16_BY_ONEDNN = "+amx-bf16" in _FEATURES or not HAS_BF16  # it has AMX's tiles, and else emulates bf16
_LINE = 16  # values in a cache line

F32, I32, I64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
VECTOR = ir.VectorType(F32, LANES)
Array = NDArray[np.float32]
Indices = NDArray[np.int64]
Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(function: Function) -> Function:
    """Compiled on first use and cached on disk. It releases the GIL, and has no fast-math to reorder sums."""
    compiled = numba.njit(**EXACT_OPTIONS)(function)
    cache_on_disk(compiled, __file__)
    for_any_layout(compiled)
    return cast(Function, compiled)


def routine(*signature: Any) -> Callable[[Function], Function]:
    """A large function that several kernels call. It is compiled, or loaded, where it is defined."""

    def decorate(function: Function) -> Function:
        # It keeps its wrapper for Python, since the lean compiler makes no machine code without one.
        compiled = numba.njit(**EXACT_OPTIONS | {"no_cfunc_wrapper": False})(function)
        cache_on_disk(compiled, __file__)
        return cast(Function, linked(compiled, types.void(*signature)))

    return decorate


def helper(*signature: Any) -> Callable[[Function], Function]:
    """A function that only kernels call, with arguments of these types."""

    def decorate(function: Function) -> Function:
        compiled = numba.njit(**EXACT_OPTIONS, no_cpython_wrapper=True)(function)
        fix_signature(compiled, signature)
        return cast(Function, compiled)

    return decorate


def empty(rows: int, columns: int, stride: int = 0) -> Array:
    """Unlike NumPy's own arrays, it starts where a cache line does.

    A vector can be read past its end, and stored back there, as `move_columns` does.
    """
    stride = stride or columns
    memory = np.empty(rows * stride + 2 * _LINE, np.float32)
    offset = -ctypes.addressof(ctypes.c_char.from_buffer(memory.data)) % (4 * _LINE)
    return np.ndarray((rows, columns), np.float32, memory, offset, (4 * stride, 4))


def row_stride(columns: int) -> int:
    """An odd number of cache lines, so that a column does not crowd into a few cache sets."""
    return (math.ceil(columns / _LINE) | 1) * _LINE


def activations(features: int, tokens: int) -> Array:
    """Each row is followed by room for the rest of its last vector."""
    return empty(features, tokens, row_stride(tokens))


class VectorType(types.Type):  # type: ignore[misc]
    pass


class PointerType(types.Type):  # type: ignore[misc]
    pass


Vector, Pointer, Int = VectorType("isoflop.vector"), PointerType("isoflop.pointer"), types.int64
register_model(VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, VECTOR))
register_model(PointerType)(lambda manager, kind: models.PrimitiveModel(manager, kind, F32.as_pointer()))


def primitive(result: Any, *arguments: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *values)` callable from kernels, with this signature."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def define(*_: Any) -> Any:
            return result(*arguments), lambda context, builder, _, values: emit(builder, *values)

        # Numba reads the number of arguments, after its typing context, from the signature.
        names = [Parameter(f"x{i}", Parameter.POSITIONAL_OR_KEYWORD) for i in range(len(arguments) + 1)]
        define.__signature__ = Signature(names)  # type: ignore[attr-defined]
        return intrinsic(define)

    return decorate


def call_llvm(builder: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(builder.module.declare_intrinsic(name, fnty=kind), values)


def constant(value: Any, element: Any = F32) -> Any:
    return ir.Constant(ir.VectorType(element, LANES), value if isinstance(value, list) else [value] * LANES)


def emit_variable(builder: Any, kind: Any) -> Any:
    with builder.goto_entry_block():  # LLVM keeps only these in registers
        return builder.alloca(kind)


@contextmanager
def emit_loop(builder: Any, start: Any, stop: Any, step: int) -> Iterator[Any]:
    """Repeat what the block emits, for each index of `range(start, stop, step)`."""
    before, (test, body, after) = builder.block, [builder.append_basic_block() for _ in range(3)]
    builder.branch(test)
    builder.position_at_end(test)
    index = builder.phi(I64)
    index.add_incoming(start, before)
    builder.cbranch(builder.icmp_signed("<", index, stop), body, after)
    builder.position_at_end(body)
    yield index
    index.add_incoming(builder.add(index, I64(step), flags=["nsw"]), builder.block)
    builder.branch(test)
    builder.position_at_end(after)


def emit_splat(builder: Any, scalar: Any) -> Any:
    vector = builder.insert_element(ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, I32(0))
    return builder.shuffle_vector(vector, vector, constant(0, I32))


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call_llvm(builder, f"llvm.fmuladd.v{LANES}f32", VECTOR, a, b, c)


def emit_paired_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """c plus the two products of the bf16 pairs in each lane of a and b. It needs `HAS_BF16`."""
    halves = ir.VectorType(_BFloat(), 2 * LANES)
    a, b = builder.bitcast(a, halves), builder.bitcast(b, halves)
    return call_llvm(builder, "llvm.x86.avx512bf16.dpbf16ps.512", VECTOR, c, a, b)


class _BFloat(ir.HalfType):  # type: ignore[misc]
    """LLVM's type, which llvmlite lacks."""

    def __new__(cls) -> Any:
        return object.__new__(cls)

    def __str__(self) -> str:
        return "bfloat"


def _mask(builder: Any, count: Any) -> Any:
    lanes = constant(list(range(LANES)), I32)
    return builder.icmp_signed("<", lanes, emit_splat(builder, builder.trunc(count, I32)))


def emit_load(builder: Any, pointer: Any, count: Any = None) -> Any:
    address = builder.bitcast(pointer, VECTOR.as_pointer())
    if count is None:
        return builder.load(address, align=4)
    slot = emit_variable(builder, VECTOR)
    with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, tail):
        with whole:
            builder.store(emit_load(builder, pointer), slot)
        with tail:
            name, mask = f"llvm.masked.load.v{LANES}f32.p0", _mask(builder, count)
            builder.store(call_llvm(builder, name, VECTOR, address, I32(4), mask, constant(0.0)), slot)
    return builder.load(slot)


def emit_store(builder: Any, pointer: Any, vector: Any, count: Any = None) -> None:
    address = builder.bitcast(pointer, VECTOR.as_pointer())
    if count is None:
        builder.store(vector, address, align=4)
        return
    with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, tail):
        with whole:
            emit_store(builder, pointer, vector)
        # A masked store takes tens of cycles on AMD's AVX2, and most tails here are half a vector.
        with tail, builder.if_else(builder.icmp_signed("==", count, I64(LANES // 2))) as (half, other):
            with half:
                lanes = ir.VectorType(I32, LANES // 2)(list(range(LANES // 2)))
                low = builder.shuffle_vector(vector, vector, lanes)
                builder.store(low, builder.bitcast(pointer, low.type.as_pointer()), align=4)
            with other:
                name, mask = f"llvm.masked.store.v{LANES}f32.p0", _mask(builder, count)
                call_llvm(builder, name, ir.VoidType(), vector, address, I32(4), mask)


def emit_prefetch(builder: Any, pointer: Any) -> None:
    """A hint, harmless at any address."""
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(2), I32(1))


def _emit_max(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _emit_reduce(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    step = LANES // 2
    while step:
        partner = constant([lane ^ step for lane in range(LANES)], I32)
        vector = combine(vector, builder.shuffle_vector(vector, vector, partner))
        step //= 2
    return vector


@intrinsic  # type: ignore[untyped-decorator]
def address(_: Any, array: Any) -> Any:
    """The first element of an fp32 array, which the caller must keep alive."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return context.make_array(array)(context, builder, values[0]).data

    return Pointer(array), emit


@intrinsic  # type: ignore[untyped-decorator]
def stride(_: Any, array: Any, axis: Any) -> Any:
    """In values, not bytes."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        strides = context.make_array(array)(context, builder, values[0]).strides
        return builder.ashr(builder.extract_value(strides, axis.literal_value), I64(2))

    return (Int(array, axis), emit) if isinstance(axis, types.IntegerLiteral) else None


@intrinsic  # type: ignore[untyped-decorator]
def row(_: Any, array: Any, index: Any) -> Any:
    """The first element of a row."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        view = context.make_array(array)(context, builder, values[0])
        step = builder.ashr(builder.extract_value(view.strides, 0), I64(2))
        return builder.gep(view.data, [builder.mul(step, values[1])])

    return Pointer(array, Int), emit


def on_stack(size: int) -> Any:
    """A function that gives the kernel which calls it room for this many values."""

    def emit(builder: Any) -> Any:
        room = emit_variable(builder, ir.ArrayType(F32, size))
        room.align = 4 * _LINE
        return builder.bitcast(room, F32.as_pointer())

    return primitive(Pointer)(emit)


least = primitive(Int, Int, Int)(lambda builder, a, b: builder.select(builder.icmp_signed("<", a, b), a, b))
load = primitive(Vector, Pointer, Int)(emit_load)
store = primitive(types.none, Pointer, Vector, Int)(emit_store)
prefetch = primitive(types.none, Pointer)(emit_prefetch)
splat = primitive(Vector, types.float64)(lambda builder, x: emit_splat(builder, builder.fptrunc(x, F32)))
fma = primitive(Vector, Vector, Vector, Vector)(emit_fma)
maximum = primitive(Vector, Vector, Vector)(_emit_max)
sqrt = primitive(Vector, Vector)(lambda builder, x: call_llvm(builder, f"llvm.sqrt.v{LANES}f32", VECTOR, x))
first = primitive(types.float64, Vector)(
    lambda builder, x: builder.fpext(builder.extract_element(x, I32(0)), ir.DoubleType())
)
# Reductions leave their result in every lane.
sum_lanes = primitive(Vector, Vector)(lambda builder, x: _emit_reduce(builder, x, builder.fadd))
max_lanes = primitive(Vector, Vector)(
    lambda builder, x: _emit_reduce(builder, x, lambda a, b: _emit_max(builder, a, b))
)


@primitive(types.none, Pointer, types.float32)
def add_to(builder: Any, pointer: Any, x: Any) -> None:
    builder.store(builder.fadd(builder.load(pointer), x), pointer)


@primitive(Vector, Int, Vector, Vector)
def blend(builder: Any, count: Any, low: Any, high: Any) -> Any:
    """The first `count` lanes of `low`, and the rest of `high`."""
    return builder.select(_mask(builder, count), low, high)


@primitive(Vector, Vector, Vector)
def bf16_pairs(builder: Any, low: Any, high: Any) -> Any:
    """Both rounded to the nearest bf16, side by side in each lane."""
    low, high = (
        builder.add(builder.bitcast(x, ir.VectorType(I32, LANES)), constant(2**15, I32)) for x in (low, high)
    )
    pairs = builder.or_(builder.lshr(low, constant(16, I32)), builder.and_(high, constant(-(2**16), I32)))
    return builder.bitcast(pairs, VECTOR)


@primitive(Vector, Vector)
def exp(builder: Any, x: Any) -> Any:
    """e^x to about 2e-7, as 2^n·e^r. Zero below -50, which keeps slow subnormals out of products."""
    negligible = builder.fcmp_ordered("<", x, constant(-50.0))
    x = builder.select(builder.fcmp_ordered("<", constant(80.0), x), constant(80.0), x)
    magic = constant(1.5 * 2**23)  # adding it rounds to a whole number, left in the low bits
    shifted = emit_fma(builder, x, constant(1.4426950408889634), magic)
    r = emit_fma(builder, builder.fsub(shifted, magic), constant(-0.6931471805599453), x)
    series = constant(0.008290315)
    for coefficient in (0.04189793, 0.16667636, 0.4999915, 0.9999997, 1.0):
        series = emit_fma(builder, series, r, constant(coefficient))
    whole, bits = (builder.bitcast(value, ir.VectorType(I32, LANES)) for value in (shifted, series))
    result = builder.add(bits, builder.shl(whole, constant(23, I32)))  # n goes into the exponent
    return builder.select(negligible, constant(0.0), builder.bitcast(result, VECTOR))


def _define(operation: Any, left: Any, right: Any, emit: Callable[..., Any]) -> None:
    def typer(a: Any, b: Any) -> Any:
        return left if a == left and isinstance(b, right) else None

    type_callable(operation)(lambda _: typer)
    lower_builtin(operation, left, right)(lambda context, builder, _, values: emit(builder, *values))


_define(operator.add, Vector, VectorType, ir.IRBuilder.fadd)
_define(operator.sub, Vector, VectorType, ir.IRBuilder.fsub)
_define(operator.mul, Vector, VectorType, ir.IRBuilder.fmul)
_define(operator.truediv, Vector, VectorType, ir.IRBuilder.fdiv)
_define(operator.add, Pointer, types.Integer, lambda builder, pointer, n: builder.gep(pointer, [n]))
