"""Matrix products of bf16 values, summed in fp32.

AVX-512 multiplies two bf16 terms in each fp32 lane. So a sum's second half is folded into its first,
and the usual routine goes on as if each pair were one value.
"""

import math
from functools import partial
from typing import Any

import torch
from numba import types
from torch import Tensor

from . import simd
from .matmul import NOTHING, Call, has_rows, product
from .simd import LANES, Array, Int, Pointer, address, bf16_pairs, kernel, load, store, stride


@simd.routine(Int, Int, Pointer, Int, Pointer, Int, types.boolean)
def pair(
    rows: int, columns: int, source: Any, source_row: int, target: Any, target_row: int, across: bool
) -> None:
    """Round to bf16, and fold the lower rows into the upper; or `across`, the right columns into the left."""
    height, width = (rows, (columns + 1) >> 1) if across else ((rows + 1) >> 1, columns)
    for i in range(height):
        low = source + i * source_row
        if across:
            high, present = low + width, columns - width
        else:
            high, present = low + height * source_row, width if i + height < rows else 0
        for j in range(0, width, LANES):
            pairs = bf16_pairs(load(low + j, width - j), load(high + j, present - j))
            store(target + (i * target_row + j), pairs, width - j)


@kernel
def _pair_arrays(source: Array, target: Array, across: bool) -> None:
    rows, columns = source.shape
    pair(rows, columns, address(source), stride(source, 0), address(target), stride(target, 0), across)


class Bf16Products:
    """`product` in bf16, for one thread. All operands are rounded into the same, cached, memory."""

    def __init__(self) -> None:
        self.rooms = [NOTHING, NOTHING]

    def __call__(self, a: Array, b: Array, c: Array, plus: Array = NOTHING) -> Call:
        if simd.BF16_BY_ONEDNN:
            return partial(_by_onednn, *map(torch.from_numpy, (a, b, c, plus)))
        (left, round_left), (right, round_right) = self._paired(a, 0), self._paired(b.T, 1)
        finish = product(left, right.T, c, plus, paired=True)
        return lambda: (round_left(), round_right(), finish())

    def _paired(self, x: Array, side: int) -> tuple[Array, Call]:
        """Room for x with its columns in pairs, and the function that fills it."""
        half = math.ceil(x.shape[1] / 2)
        if has_rows(x):
            room = self._room(side, len(x), half)
            return room, partial(_pair_arrays, x, room, True)
        room = self._room(side, half, len(x))
        return room.T, partial(_pair_arrays, x.T, room, False)

    def _room(self, side: int, rows: int, columns: int) -> Array:
        size = rows * simd.row_stride(columns)
        if self.rooms[side].size < size:
            self.rooms[side] = simd.empty(1, size)
        return self.rooms[side][0, :size].reshape(rows, -1)[:, :columns]


def _by_onednn(a: Tensor, b: Tensor, c: Tensor, plus: Tensor) -> None:
    result = a.bfloat16() @ b.bfloat16()
    if len(plus):
        torch.add(plus, result, out=c)
    else:
        c.copy_(result)
