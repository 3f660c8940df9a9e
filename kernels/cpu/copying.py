"""Moving values: transposing, padding, looking rows up and moving columns."""

from typing import Any

from numba import types

from . import simd
from .simd import (
    I32,
    I64,
    LANES,
    Array,
    Indices,
    Int,
    Pointer,
    address,
    helper,
    kernel,
    least,
    load,
    primitive,
    row,
    splat,
    store,
    stride,
)


def _emit_exchange(builder: Any, a: Any, b: Any, distance: int) -> tuple[Any, Any]:
    """Swap the odd groups of `distance` lanes of a with the even groups of b: a step of a transposition."""
    low = [LANES + lane - distance if lane & distance else lane for lane in range(LANES)]
    high = [LANES + lane if lane & distance else lane + distance for lane in range(LANES)]
    return builder.shuffle_vector(a, b, simd.constant(low, I32)), builder.shuffle_vector(
        a, b, simd.constant(high, I32)
    )


@primitive(types.none, Pointer, Int, Pointer, Int)
def _transpose_square(builder: Any, source: Any, source_row: Any, target: Any, target_row: Any) -> None:
    """As many vectors as one has lanes, in registers."""

    def at(pointer: Any, step: Any, index: int) -> Any:
        return builder.gep(pointer, [builder.mul(step, I64(index))])

    rows = [simd.emit_load(builder, at(source, source_row, i)) for i in range(LANES)]
    distance = 1
    while distance < LANES:
        for i in range(LANES):
            if not i & distance:
                rows[i], rows[i + distance] = _emit_exchange(builder, rows[i], rows[i + distance], distance)
        distance *= 2
    for i, vector in enumerate(rows):
        simd.emit_store(builder, at(target, target_row, i), vector)


_square_room = simd.on_stack(LANES * LANES)


@simd.routine(Int, Int, Pointer, Int, Pointer, Int)
def transpose(rows: int, columns: int, source: Any, source_row: int, target: Any, target_row: int) -> None:
    """The target's rows are filled to a whole number of vectors with zeros."""
    square = _square_room()
    for i in range(0, rows, LANES):
        for j in range(0, columns, LANES):
            here, there = source + (i * source_row + j), target + (j * target_row + i)
            if i + LANES <= rows and j + LANES <= columns:
                _transpose_square(here, source_row, there, target_row)
                continue
            for u in range(LANES):
                present = columns - j if i + u < rows else 0
                store(square + u * LANES, load(here + u * source_row, present), LANES)
            _transpose_square(square, LANES, square, LANES)
            for v in range(least(LANES, columns - j)):
                store(there + v * target_row, load(square + v * LANES, LANES), LANES)


@helper(Int, Int, Pointer, Int, Pointer, Int)
def copy_padded(rows: int, columns: int, source: Any, source_row: int, target: Any, target_row: int) -> None:
    """Copy rows, filling each to a whole number of vectors with zeros."""
    for i in range(rows):
        for j in range(0, columns, LANES):
            store(target + (i * target_row + j), load(source + (i * source_row + j), columns - j), LANES)


@kernel
def copy_transposed(source: Array, target: Array) -> None:
    """Into an array that `activations` made."""
    rows, columns = source.shape
    transpose(rows, columns, address(source), stride(source, 0), address(target), stride(target, 0))


@kernel
def copy_tokens(tokens: Indices, vocabulary: int, flat: Indices) -> None:
    """They are checked here, since other kernels index memory with them."""
    sequences, length = tokens.shape
    for i in range(sequences):
        for t in range(length):
            if not 0 <= tokens[i, t] < vocabulary:
                raise IndexError("a token lies outside the vocabulary")
            flat[i * length + t] = tokens[i, t]


_STRIP = 128  # features of a vector of tokens that are transposed together
_strip_room = simd.on_stack(LANES * _STRIP)


@kernel
def look_up(table: Array, places: Indices, x: Array) -> None:
    """x = table[places].T, into an array that `activations` made."""
    (d, n), strip = x.shape, _strip_room()
    for start in range(0, n, LANES):
        count = least(LANES, n - start)
        for top in range(0, d, _STRIP):
            width = least(_STRIP, d - top)
            for i in range(count):
                copy_padded(1, width, row(table, places[start + i]) + top, 0, strip + i * _STRIP, 0)
            transpose(count, width, strip, _STRIP, row(x, top) + start, stride(x, 0))


@kernel
def look_up_backward(dx: Array, places: Indices, dtable: Array) -> None:
    """dtable[places] += dx.T, counting repeats."""
    (d, n), strip = dx.shape, _strip_room()
    for start in range(0, n, LANES):
        count = least(LANES, n - start)
        for top in range(0, d, _STRIP):
            width = least(_STRIP, d - top)
            transpose(width, count, row(dx, top) + start, stride(dx, 0), strip, _STRIP)
            for i in range(count):
                target = row(dtable, places[start + i]) + top
                for j in range(0, width, LANES):
                    total = load(target + j, width - j) + load(strip + (i * _STRIP + j), LANES)
                    store(target + j, total, width - j)


@kernel
def move_columns(x: Array, sources: Indices, y: Array, targets: Indices) -> None:
    """y = 0, then y[:, targets] += x[:, sources], counting repeats. `activations` must have made y.

    Neighbouring columns move together. Zeros fill their last vector, since a masked store can be slow.
    """
    (d, n), start = y.shape, 0
    for i in range(d):
        for j in range(0, n, LANES):
            store(row(y, i) + j, splat(0.0), LANES)
    while start < len(sources):
        source, target, count = sources[start], targets[start], 1
        most = least(LANES, len(sources) - start)
        while (
            count < most
            and sources[start + count] == source + count
            and targets[start + count] == target + count
        ):
            count += 1
        for i in range(d):
            total = load(row(y, i) + target, LANES) + load(row(x, i) + source, count)
            store(row(y, i) + target, total, LANES)
        start += count
