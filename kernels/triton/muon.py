# mypy: allow-untyped-decorators
"""Clipping, Muon and AdamW: three launches around the library's Newton-Schulz products, and AdamW's two.

A launch takes every matrix, whatever its shape. Its grid is (tiles of the largest, matrices), and `table` has
a row for each matrix: where it starts in the flat buffers and in the iteration's, its rows and its columns.
All four are multiples of ALIGNED.
"""

import math
from collections.abc import Callable, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..reference import muon as reference
from ..reference.adamw import AdamState
from ..reference.stacked_muon import NewtonSchulz
from . import adamw
from .adamw import WEIGHT_DECAY, clipping
from .launch import Launch

MOMENTUM, ADAMW_RMS = tl.constexpr(reference.MOMENTUM), tl.constexpr(reference.ADAMW_RMS)
LEAST_NORM = tl.constexpr(reference.LEAST_NORM)
SIDE, TILES_AT_ONCE = tl.constexpr(64), tl.constexpr(256)

kernel = triton.jit(do_not_specialize=["tiles"])


@triton.jit
def _matrix(table: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    """This program's row of the table."""
    entry = table + 4 * tl.program_id(1)
    start, held = tl.multiple_of(tl.load(entry), ALIGNED), tl.multiple_of(tl.load(entry + 1), ALIGNED)
    rows, columns = tl.multiple_of(tl.load(entry + 2), ALIGNED), tl.multiple_of(tl.load(entry + 3), ALIGNED)
    return start, held, rows.to(tl.int32), columns.to(tl.int32)


@triton.jit
def _tile(rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """This program's offsets in its matrix and in the transpose, and which exist."""
    across = tl.cdiv(columns, SIDE)
    row = tl.program_id(0) // across * SIDE + tl.arange(0, SIDE)[:, None]
    column = tl.program_id(0) % across * SIDE + tl.arange(0, SIDE)[None, :]
    return row * columns + column, column * rows + row, (row < rows) & (column < columns)


@kernel
def momentum(
    grads: tl.tensor,
    means: tl.tensor,
    sums: tl.tensor,
    squares: tl.tensor,
    table: tl.tensor,
    tiles: tl.tensor,
    ALIGNED: tl.constexpr,
) -> None:
    """Leave Nesterov's momentum in place of the gradient, and each tile's sum of its squares."""
    start, _, rows, columns = _matrix(table, ALIGNED)
    own, _transposed, inside = _tile(rows, columns)
    grad = tl.load(grads + start + own, inside, other=0.0) * clipping(sums)
    mean = tl.load(means + start + own, inside, other=0.0)
    mean += (grad - mean) * (1 - MOMENTUM)
    nesterov = grad + (mean - grad) * MOMENTUM
    tl.store(means + start + own, mean, inside)
    tl.store(grads + start + own, nesterov, inside)
    tl.store(squares + tl.program_id(1) * tiles + tl.program_id(0), tl.sum(nesterov * nesterov))


@kernel
def normalise(
    grads: tl.tensor,
    squares: tl.tensor,
    inputs: tl.tensor,
    table: tl.tensor,
    tiles: tl.tensor,
    ALIGNED: tl.constexpr,
) -> None:
    """Write each matrix wide, and with a norm of one."""
    start, held, rows, columns = _matrix(table, ALIGNED)
    own, transposed, inside = _tile(rows, columns)
    nesterov = tl.load(grads + start + own, inside, other=0.0)
    total = tl.zeros((TILES_AT_ONCE,), tl.float32)
    for first in range(0, tiles, TILES_AT_ONCE):
        tile = first + tl.arange(0, TILES_AT_ONCE)
        total += tl.load(squares + tl.program_id(1) * tiles + tile, tile < tiles, other=0.0)
    norm = tl.maximum(tl.sqrt(tl.sum(total)), LEAST_NORM, propagate_nan=tl.PropagateNan.ALL)
    if rows > columns:
        tl.store(inputs + held + transposed, nesterov / norm, inside)
    else:
        tl.store(inputs + held + own, nesterov / norm, inside)


@triton.jit
def move(
    weights: tl.tensor,
    grads: tl.tensor,
    outputs: tl.tensor,
    rate: tl.tensor,
    table: tl.tensor,
    ALIGNED: tl.constexpr,
) -> None:
    start, held, rows, columns = _matrix(table, ALIGNED)
    own, transposed, inside = _tile(rows, columns)
    weight = tl.load(weights + start + own, inside, other=0.0)
    if rows > columns:
        direction = tl.load(outputs + held + transposed, inside, other=0.0)
    else:
        direction = tl.load(outputs + held + own, inside, other=0.0)
    scale = tl.sqrt(tl.maximum(rows, columns).to(tl.float32)) * ADAMW_RMS
    change = direction.to(tl.float32) * scale + weight * WEIGHT_DECAY
    tl.store(weights + start + own, weight - tl.load(rate) * change, inside)
    tl.store(grads + start + own, 0.0, inside)


class TritonMuon:
    """The reference's `muon` and then its `adamw` on the other weights, without loss scaling."""

    def __init__(
        self, stacks: Sequence[reference.Stack], dtype: torch.dtype, device: str, beta2: float, boost: float
    ) -> None:
        self.constants = beta2, boost
        self.iterate = NewtonSchulz(stacks, dtype, device)
        table = []
        self.hidden = 0
        for (matrices, rows, columns), held in zip(stacks, self.iterate.starts, strict=True):
            offsets = range(0, matrices * rows * columns, rows * columns)
            table += [(self.hidden + offset, held + offset, rows, columns) for offset in offsets]
            self.hidden += offsets.stop
        self.table = torch.tensor(table, device=device)
        self.aligned = math.gcd(8, *(side for stack in stacks for side in stack[1:]))
        tiles = max(triton.cdiv(s.rows, SIDE.value) * triton.cdiv(s.columns, SIDE.value) for s in stacks)
        self.squares = torch.zeros(len(table), tiles, device=device)
        self.sums = torch.zeros(adamw.PARTS.value, device=device)

    def launches(self, state: AdamState, rate: Tensor) -> list[Callable[[], object]]:
        matrices, tiles = self.squares.shape

        def each_tile(kernel: object, *args: object) -> Launch:
            return Launch(kernel, (tiles, matrices), *args, self.aligned, num_warps=8)

        return [
            adamw.norm_launch(state, self.sums),
            each_tile(momentum, state.grads, state.mean, self.sums, self.squares, self.table, tiles),
            each_tile(normalise, state.grads, self.squares, self.iterate.inputs, self.table, tiles),
            *self.iterate.launches,
            each_tile(move, state.weights, state.grads, self.iterate.outputs, rate, self.table),
            adamw.update_launch(state.after(self.hidden), self.sums, rate, 0, *self.constants),
        ]
