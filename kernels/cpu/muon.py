"""Muon, a matrix at a time, while that matrix is in the cache."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import types
from torch import Tensor

from ..reference.adamw import WEIGHT_DECAY, AdamState
from ..reference.muon import ADAMW_RMS, COEFFICIENTS, LEAST_NORM, MOMENTUM, Stack
from . import simd
from .adamw import clipping, norm
from .bf16 import pair
from .copying import transpose
from .matmul import multiply
from .simd import (
    LANES,
    Array,
    Indices,
    Int,
    Pointer,
    activations,
    address,
    fma,
    helper,
    kernel,
    least,
    load,
    row,
    splat,
    store,
)

_A, _B, _C = COEFFICIENTS
_COLUMNS = 32  # of a symmetric product, that are computed together


@helper(Pointer, Int, types.float64, Pointer, types.float64, Pointer)
def _mix(target: Any, n: int, a: float, x: Any, b: float, y: Any) -> None:
    """target = a·x + b·y"""
    for i in range(0, n, LANES):
        store(target + i, fma(splat(a), load(x + i, n - i), splat(b) * load(y + i, n - i)), n - i)


@helper(Int, Int, Pointer, Int, Int, Pointer, Pointer, types.boolean)
def _gram(n: int, k: int, x: Any, x_row: int, x_col: int, gram: Any, room: Any, bf16: bool) -> None:
    """gram = x @ x.T for x (n, k). Its lower part is computed, a few columns at a time, and mirrored."""
    if bf16:
        half = (k + 1) >> 1
        if x_col == 1:
            pair(n, k, x, x_row, room, half, True)
            x_row = half
        else:
            pair(k, n, x, x_col, room, n, False)
        x, k = room, half
    step = n if n & (LANES - 1) else _COLUMNS
    for j in range(0, n, step):
        width, rest, corner = least(step, n - j), x + j * x_row, gram + j * (n + 1)
        multiply(n - j, width, k, rest, x_row, x_col, rest, x_col, x_row, corner, n, corner, 0, bf16)
        transpose(n - j - width, width, corner + width * n, n, corner + width, n)


@kernel
def _update(
    weights: Array, grads: Array, mean: Array, matrices: Indices, rate: float, room: Array, bf16: bool
) -> None:
    """`matrices` has each one's rows, columns and iterations."""
    weight, grad, momentum = address(weights), address(grads), address(mean)
    x, y, gram, polynomial = row(room, 0), row(room, 1), row(room, 2), row(room, 3)
    left_pairs, right_pairs = row(room, 4), row(room, 5)
    _mix(grad, grads.shape[0], clipping(grad, grads.shape[0]), grad, 0.0, grad)
    for index in range(matrices.shape[0]):
        rows, columns = matrices[index, 0], matrices[index, 1]
        n, is_tall = rows * columns, rows > columns
        short, long = (columns, rows) if is_tall else (rows, columns)
        x_row, x_col = (1, columns) if is_tall else (columns, 1)
        _mix(momentum, n, MOMENTUM, momentum, 1 - MOMENTUM, grad)
        _mix(grad, n, MOMENTUM, momentum, 1 - MOMENTUM, grad)
        length = norm(grad, n)
        _mix(x, n, 1 / (LEAST_NORM if length < LEAST_NORM else length), grad, 0.0, grad)
        for _ in range(matrices[index, 2]):
            _gram(short, long, x, x_row, x_col, gram, left_pairs, bf16)
            _gram(short, short, gram, 1, short, polynomial, left_pairs, bf16)
            _mix(polynomial, short * short, _B, gram, _C, polynomial)
            for i in range(short):
                simd.add_to(polynomial + i * (short + 1), _A)
            left, right, k = (x, polynomial, short) if is_tall else (polynomial, x, short)
            if bf16:
                k = (short + 1) >> 1
                pair(rows, short, left, short, left_pairs, k, True)
                pair(short, columns, right, columns, right_pairs, columns, False)
                left, right = left_pairs, right_pairs
            multiply(rows, columns, k, left, k, 1, right, columns, 1, y, columns, y, 0, bf16)
            x, y = y, x
        _mix(weight, n, 1 - rate * WEIGHT_DECAY, weight, -rate * ADAMW_RMS * math.sqrt(long), x)
        for i in range(0, n, LANES):
            store(grad + i, splat(0.0), n - i)
        weight, grad, momentum = weight + n, grad + n, momentum + n


class FusedMuon:
    """`reference.muon` for these stacks. It multiplies in bf16 if asked to, where the CPU can."""

    def __init__(self, stacks: Sequence[Stack], precision: str = "fp32") -> None:
        shapes = [(stack.rows, stack.columns, stack.iterations) for stack in stacks]
        self.matrices = np.repeat(shapes, [stack.matrices for stack in stacks], axis=0)
        self.room = activations(6, max(stack.rows * stack.columns for stack in stacks))
        self.bf16 = precision == "bf16" and simd.HAS_BF16

    def __call__(self, state: AdamState, rate: Tensor) -> None:
        weights, grads, mean = map(np.asarray, state[:3])
        _update(weights, grads, mean, self.matrices, float(rate), self.room, self.bf16)
