"""Matrix products for the small, thin shapes of tiny transformers, on which a BLAS spends much of
its time packing. One register-tiled routine serves the linear layers, attention and Muon."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numba import types

from . import simd
from .copying import copy_padded, transpose
from .simd import I64, LANES, Array, Int, Pointer, address, helper, kernel, least, primitive, stride

Call = Callable[[], object]
NOTHING = np.empty((0, 0), np.float32)  # to add to a product

# Rows of a tile by its width in vectors, so that sums and operands just fill the registers.
_TILE_ROWS = {3: 8, 2: 8, 1: 8} if LANES == 16 else {3: 4, 2: 6, 1: 8}
_DEPTH = 256 if LANES == 8 else 128  # a panel of this many rows of b stays in the first-level cache
_PANEL_ARGUMENTS = (Int, Int, Int, Pointer, Int, Int, Pointer, Int, Pointer, Int, Pointer, Int, types.boolean)


def _emit_tile(builder: Any, rows: int, vectors: int, row: Any, arguments: tuple[Any, ...]) -> None:
    _, n, k, a, a_row, a_col, b, b_row, c, c_row, plus, plus_row, paired = arguments

    def at(pointer: Any, index: Any, stride: Any) -> Any:
        return builder.gep(pointer, [builder.mul(index, stride)])

    a, c, plus, lanes = at(a, row, a_row), at(c, row, c_row), at(plus, row, plus_row), I64(LANES)
    sums = {(i, j): simd.emit_variable(builder, simd.VECTOR) for i in range(rows) for j in range(vectors)}
    for total in sums.values():
        builder.store(simd.constant(0.0), total)
    targets = {(i, j): at(at(c, I64(i), c_row), I64(j), lanes) for i, j in sums}
    for target in targets.values():
        simd.emit_prefetch(builder, target)

    def emit_terms(fma: Any) -> None:
        with simd.emit_loop(builder, I64(0), k, 1) as p:
            right = [simd.emit_load(builder, at(at(b, p, b_row), I64(j), lanes)) for j in range(vectors)]
            for i in range(rows):
                left = simd.emit_splat(builder, builder.load(at(at(a, p, a_col), I64(i), a_row)))
                for j in range(vectors):
                    builder.store(fma(builder, left, right[j], builder.load(sums[i, j])), sums[i, j])

    if simd.HAS_BF16:
        with builder.if_else(paired) as (in_bf16, in_fp32):
            with in_bf16:
                emit_terms(simd.emit_paired_fma)
            with in_fp32:
                emit_terms(simd.emit_fma)
    else:
        emit_terms(simd.emit_fma)
    remaining = [None] * (vectors - 1) + [builder.sub(n, I64((vectors - 1) * LANES))]
    with builder.if_then(builder.icmp_signed("!=", plus_row, I64(0))):
        for (i, j), total in sums.items():
            old = simd.emit_load(builder, at(at(plus, I64(i), plus_row), I64(j), lanes), remaining[j])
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


@simd.routine(*_PANEL_ARGUMENTS)
def multiply_padded(
    m: int,
    n: int,
    k: int,
    a: Any,
    a_row: int,
    a_col: int,
    b: Any,
    b_row: int,
    c: Any,
    c_row: int,
    plus: Any,
    plus_row: int,
    paired: bool,
) -> None:
    """c (m, n) = a (m, k) @ b (k, n) + plus, by strides. It reads each row of b to the end of a vector.

    A stride of 0 leaves `plus` out. If they are `paired`, each value of a and b is two bf16 terms of the sum.
    """
    j = 0
    while j < n:
        width = _panel_width(n - j)
        if width > 2 * LANES:
            _panel3(m, width, k, a, a_row, a_col, b + j, b_row, c + j, c_row, plus + j, plus_row, paired)
        elif width > LANES:
            _panel2(m, width, k, a, a_row, a_col, b + j, b_row, c + j, c_row, plus + j, plus_row, paired)
        else:
            _panel1(m, width, k, a, a_row, a_col, b + j, b_row, c + j, c_row, plus + j, plus_row, paired)
        j += width


_panel_room = simd.on_stack(_DEPTH * 3 * LANES)


@simd.routine(Int, Int, Int, Pointer, Int, Int, Pointer, Int, Int, Pointer, Int, Pointer, Int, types.boolean)
def multiply(
    m: int,
    n: int,
    k: int,
    a: Any,
    a_row: int,
    a_col: int,
    b: Any,
    b_row: int,
    b_col: int,
    c: Any,
    c_row: int,
    plus: Any,
    plus_row: int,
    paired: bool,
) -> None:
    """The same for any b, a panel at a time. One that is transposed, or ends inside a vector, is copied."""
    room, step = _panel_room(), _DEPTH
    if _DEPTH < k < 2 * _DEPTH:  # two even passes, rather than a long one and a short one
        step = ((k >> 1) + LANES) & -LANES
    for p in range(0, k, step):
        depth, left, j = least(step, k - p), a + p * a_col, 0
        while j < n:
            width = _panel_width(n - j)
            source = b + (p * b_row + j * b_col)
            panel, panel_row = room, (width + LANES - 1) & -LANES
            if b_col != 1:
                transpose(width, depth, source, b_col, panel, panel_row)
            elif width < panel_row:
                copy_padded(depth, width, source, b_row, panel, panel_row)
            else:
                panel, panel_row = source, b_row
            multiply_padded(
                m,
                width,
                depth,
                left,
                a_row,
                a_col,
                panel,
                panel_row,
                c + j,
                c_row,
                plus + j,
                plus_row,
                paired,
            )
            j += width
        plus, plus_row = c, c_row


@kernel
def _multiply_arrays(a: Array, b: Array, c: Array, plus: Array, paired: bool) -> None:
    (m, n), k = c.shape, a.shape[1]
    left, a_row, a_col = address(a), stride(a, 0), stride(a, 1)
    right, b_row, b_col = address(b), stride(b, 0), stride(b, 1)
    out, c_row = address(c), stride(c, 0)
    added, plus_row = address(plus), stride(plus, 0) if plus.shape[0] else 0
    multiply(m, n, k, left, a_row, a_col, right, b_row, b_col, out, c_row, added, plus_row, paired)


def has_rows(x: Array) -> bool:
    """Whether the values of a row lie side by side, as they do unless it is transposed."""
    return x.strides[1] == x.itemsize


def product(a: Array, b: Array, c: Array, plus: Array = NOTHING, paired: bool = False) -> Call:
    """A function that sets c = a @ b + plus. Any of them may be transposed, `plus` only along with c."""
    if has_rows(c):
        return partial(_multiply_arrays, a, b, c, plus, paired)
    return partial(_multiply_arrays, b.T, a.T, c.T, plus.T, paired)
