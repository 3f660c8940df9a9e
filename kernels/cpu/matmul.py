"""Matrix products for the small, thin shapes of tiny transformers, on which a BLAS spends much of
its time packing. One register-tiled routine serves the linear layers and attention."""

from typing import Any

import torch
from llvmlite import ir
from numba import types

from . import simd
from .simd import F32, I32, I64, LANES, Array, Int, Pointer, address, helper, kernel, load, primitive, store

# Rows of a tile by its width in vectors, so that sums and operands just fill the registers.
_TILE_ROWS = {3: 8, 2: 8, 1: 8} if LANES == 16 else {3: 4, 2: 6, 1: 8}
_DEPTH = 256 if LANES == 8 else 128  # a packed panel of this many rows stays in the first-level cache
_PANEL_ARGUMENTS = (Int, Int, Int, Pointer, Int, Int, Pointer, Int, Pointer, Int, types.boolean)


def _emit_tile(builder: Any, rows: int, vectors: int, row: Any, arguments: tuple[Any, ...]) -> None:
    _, n, k, a, a_row, a_col, b, b_row, c, c_row, add = arguments

    def at(pointer: Any, index: Any, stride: Any) -> Any:
        return builder.gep(pointer, [builder.mul(index, stride)])

    a, c, lanes = at(a, row, a_row), at(c, row, c_row), I64(LANES)
    sums = {(i, j): simd.emit_variable(builder, simd.VECTOR) for i in range(rows) for j in range(vectors)}
    for total in sums.values():
        builder.store(simd.constant(0.0), total)
    targets = {(i, j): at(at(c, I64(i), c_row), I64(j), lanes) for i, j in sums}
    for i in range(rows):
        for edge in (0, vectors * LANES - 1):
            simd.emit_prefetch(builder, builder.gep(targets[i, 0], [I64(edge)]))
    with simd.emit_loop(builder, I64(0), k, 1) as p:
        right = [simd.emit_load(builder, at(at(b, p, b_row), I64(j), lanes)) for j in range(vectors)]
        for i in range(rows):
            left = simd.emit_splat(builder, builder.load(at(at(a, p, a_col), I64(i), a_row)))
            for j in range(vectors):
                builder.store(simd.emit_fma(builder, left, right[j], builder.load(sums[i, j])), sums[i, j])
    remaining = [None] * (vectors - 1) + [builder.sub(n, I64((vectors - 1) * LANES))]
    with builder.if_then(add):
        for (i, j), total in sums.items():
            old = simd.emit_load(builder, targets[i, j], remaining[j])
            builder.store(builder.fadd(builder.load(total), old), total)
    for (i, j), total in sums.items():
        simd.emit_store(builder, targets[i, j], builder.load(total), remaining[j])


def _panel(vectors: int) -> Any:
    """All rows of a product that is `vectors` wide: full tiles, then smaller ones for the rest."""

    def emit(builder: Any, *arguments: Any) -> None:
        start, m = I64(0), arguments[0]
        for rows in sorted({_TILE_ROWS[vectors], 4, 1}, reverse=True):
            stop = builder.sub(m, builder.srem(builder.sub(m, start), I64(rows)))
            if rows == 6:  # leave four rows rather than two
                two_left = builder.icmp_signed("==", builder.sub(m, stop), I64(2))
                back = builder.and_(two_left, builder.icmp_signed(">", stop, I64(0)))
                stop = builder.select(back, builder.sub(stop, I64(6)), stop)
            with simd.emit_loop(builder, start, stop, rows) as row:
                _emit_tile(builder, rows, vectors, row, arguments)
            start = stop

    return primitive(types.none, *_PANEL_ARGUMENTS)(emit)


_panel1, _panel2, _panel3 = _panel(1), _panel(2), _panel(3)


@helper(Int)
def _panel_width(columns: int) -> int:
    """Three vectors at a time, but two and two rather than three and a slow single one."""
    if columns <= 3 * LANES:
        return columns
    return 2 * LANES if columns <= 4 * LANES else 3 * LANES


@helper(*_PANEL_ARGUMENTS)
def product(
    m: int, n: int, k: int, a: Any, a_row: int, a_col: int, b: Any, b_row: int, c: Any, c_row: int, add: bool
) -> None:
    """c (m, n) = or += a (m, k) @ b (k, n), by strides. Rows of b must be padded to whole vectors."""
    j = 0
    while j < n:
        width = _panel_width(n - j)
        if width > 2 * LANES:
            _panel3(m, width, k, a, a_row, a_col, b + j, b_row, c + j, c_row, add)
        elif width > LANES:
            _panel2(m, width, k, a, a_row, a_col, b + j, b_row, c + j, c_row, add)
        else:
            _panel1(m, width, k, a, a_row, a_col, b + j, b_row, c + j, c_row, add)
        j += width


@primitive(types.none, Pointer, Int, Pointer, Int)
def _transpose_block(builder: Any, source: Any, source_row: Any, target: Any, target_row: Any) -> None:
    """Transpose 4 × 4 values in registers."""
    quad = ir.VectorType(F32, 4).as_pointer()

    def at(pointer: Any, stride: Any, row: int) -> Any:
        return builder.bitcast(builder.gep(pointer, [builder.mul(stride, I64(row))]), quad)

    rows = [builder.load(at(source, source_row, i), align=4) for i in range(4)]
    halves = [ir.Constant(ir.VectorType(I32, 4), order) for order in ([0, 4, 1, 5], [2, 6, 3, 7])]
    for _ in range(2):
        rows = [builder.shuffle_vector(rows[i], rows[i + 2], half) for i in range(2) for half in halves]
    for i, row in enumerate(rows):
        builder.store(row, at(target, target_row, i), align=4)


@primitive(types.none, Pointer, Pointer)
def _copy_one(builder: Any, source: Any, target: Any) -> None:
    builder.store(builder.load(source), target)


@helper(Int, Int, Pointer, Int, Pointer, Int)
def transpose(rows: int, columns: int, source: Any, source_row: int, target: Any, target_row: int) -> None:
    for i in range(0, rows, 4):
        for j in range(0, columns, 4):
            here, there = source + (i * source_row + j), target + (j * target_row + i)
            if i + 4 <= rows and j + 4 <= columns:
                _transpose_block(here, source_row, there, target_row)
                continue
            for corner in range(16):
                u, v = corner >> 2, corner & 3
                if i + u < rows and j + v < columns:
                    _copy_one(here + (u * source_row + v), there + (v * target_row + u))


@helper(Int, Int, Pointer, Int, Pointer, Int)
def copy_padded(rows: int, columns: int, source: Any, source_row: int, target: Any, target_row: int) -> None:
    """Copy rows, filling each to a whole number of vectors with zeros."""
    for i in range(rows):
        ahead = source + (i + 16) * source_row  # the hardware does not foresee long strides
        simd.prefetch(ahead)
        simd.prefetch(ahead + (columns - 1))
        for j in range(0, columns, LANES):
            store(target + (i * target_row + j), load(source + (i * source_row + j), columns - j), LANES)


@primitive(Pointer, types.boolean)
def _stack_panel(builder: Any, zeroed: Any) -> Any:
    panel = simd.emit_variable(builder, ir.ArrayType(F32, _DEPTH * 3 * LANES))
    panel.align = 64
    start = builder.bitcast(panel, F32.as_pointer())
    size = builder.select(zeroed, I64(4 * panel.allocated_type.count), I64(0))
    simd.call_llvm(
        builder, "llvm.memset.p0.i64", ir.VoidType(), start, ir.IntType(8)(0), size, ir.IntType(1)(0)
    )
    return start


@kernel
def matmul(a: Array, b: Array, c: Array, flip_a: bool, flip_b: bool, add: bool) -> None:
    """c = or += a @ b, with a or b transposed where flipped."""
    m, n = c.shape
    k = a.shape[0] if flip_a else a.shape[1]
    a_row, a_col = (1, m) if flip_a else (k, 1)
    packed = _stack_panel(flip_b and n % LANES > 0)  # transposing leaves the padding as it was
    passes = (k + _DEPTH - 1) // _DEPTH
    step = ((k + passes - 1) // passes + 3) // 4 * 4
    for p in range(0, k, step):
        depth = step if p + step <= k else k - p
        j = 0
        while j < n:
            width = _panel_width(n - j)
            padded = (width + LANES - 1) // LANES * LANES
            if flip_b:
                transpose(width, depth, address(b) + (j * k + p), k, packed, padded)
            else:
                copy_padded(depth, width, address(b) + (p * n + j), n, packed, padded)
            left, out = address(a) + p * a_col, address(c) + j
            product(m, width, depth, left, a_row, a_col, packed, padded, out, n, add or p > 0)
            j += width


def bf16_matmul(a: Array, b: Array, c: Array, flip_a: bool, flip_b: bool, add: bool) -> None:
    """`matmul` with the rounding of bf16 autocast, through oneDNN."""
    left, right, target = torch.from_numpy(a).bfloat16(), torch.from_numpy(b).bfloat16(), torch.from_numpy(c)
    result = (left.T if flip_a else left) @ (right.T if flip_b else right)
    (target.add_ if add else target.copy_)(result)
