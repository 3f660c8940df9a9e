"""Muon, a matrix at a time, while that matrix is in the cache."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import types
from torch import Tensor

from ..reference.adamw import WEIGHT_DECAY, AdamState
from ..reference.muon import ADAMW_RMS, COEFFICIENTS, LEAST_NORM, MOMENTUM, Stack
from .adamw import clipping, norm
from .matmul import matmul
from .simd import LANES, Array, Int, Pointer, address, empty, fma, helper, kernel, load, splat, store

_A, _B, _C = COEFFICIENTS


@helper(Pointer, Int, types.float64, Pointer, types.float64, Pointer)
def _mix(target: Any, n: int, a: float, x: Any, b: float, y: Any) -> None:
    """target = a·x + b·y"""
    for i in range(0, n, LANES):
        store(target + i, fma(splat(a), load(x + i, n - i), splat(b) * load(y + i, n - i)), n - i)


@kernel
def _clip(grads: Array) -> None:
    values, n = address(grads), grads.shape[0]
    _mix(values, n, clipping(values, n), values, 0.0, values)


@kernel
def _update(
    weights: Array, grads: Array, mean: Array, rows: int, columns: int, iterations: int, rate: float
) -> None:
    n, tall = rows * columns, rows > columns
    short, long = (columns, rows) if tall else (rows, columns)
    x, y, gram, polynomial = (
        empty(rows, columns),
        empty(rows, columns),
        empty(short, short),
        empty(short, short),
    )
    for start in range(0, weights.shape[0], n):
        weight, grad, momentum = address(weights) + start, address(grads) + start, address(mean) + start
        _mix(momentum, n, MOMENTUM, momentum, 1 - MOMENTUM, grad)
        _mix(grad, n, MOMENTUM, momentum, 1 - MOMENTUM, grad)
        length = norm(grad, n)
        _mix(address(x), n, 1 / (LEAST_NORM if length < LEAST_NORM else length), grad, 0.0, grad)
        for _ in range(iterations):
            matmul(x, x, gram, tall, not tall, False)
            matmul(gram, gram, polynomial, False, False, False)
            _mix(address(polynomial), short * short, _B, address(gram), _C, address(polynomial))
            for i in range(short):
                polynomial[i, i] += _A
            matmul(x if tall else polynomial, polynomial if tall else x, y, False, False, False)
            x, y = y, x
        _mix(weight, n, 1 - rate * WEIGHT_DECAY, weight, -rate * ADAMW_RMS * math.sqrt(long), address(x))
        for i in range(0, n, LANES):
            store(grad + i, splat(0.0), n - i)


def fused_muon(state: AdamState, rate: Tensor, stacks: Sequence[Stack]) -> None:
    (weights, grads, mean), start, lr = map(np.asarray, state[:3]), 0, rate.item()
    _clip(grads)
    for stack in stacks:
        own = slice(start, start := start + stack.size)
        _update(weights[own], grads[own], mean[own], stack.rows, stack.columns, stack.iterations, lr)
