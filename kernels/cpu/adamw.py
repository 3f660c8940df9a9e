"""Gradient clipping and AdamW in two passes over memory."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from ..reference.adamw import BETA1, BETA2, EPSILON, MAX_NORM, WEIGHT_DECAY, AdamState
from .simd import (
    LANES,
    Array,
    Int,
    Pointer,
    address,
    blend,
    first,
    fma,
    helper,
    kernel,
    load,
    splat,
    sqrt,
    store,
    sum_lanes,
)

_SUMMED_IN_FP32 = 4096


@helper(Pointer, Int)
def norm(values: Any, n: int) -> float:
    total = 0.0
    for start in range(0, n, _SUMMED_IN_FP32):
        squares = splat(0.0)
        for i in range(start, start + _SUMMED_IN_FP32 if start + _SUMMED_IN_FP32 < n else n, LANES):
            value = load(values + i, n - i)
            squares = fma(value, value, squares)
        total += first(sum_lanes(squares))
    return math.sqrt(total)


@helper(Pointer, Int)
def clipping(grads: Any, n: int) -> float:
    clip = MAX_NORM / (norm(grads, n) + 1e-6)
    return 1.0 if clip > 1 else clip


@kernel
def _update(
    weights: Array,
    grads: Array,
    mean: Array,
    variance: Array,
    count: float,
    rate: float,
    decayed: int,
    beta2: float,
    boost: float,
) -> None:
    n, zero = weights.shape[0], splat(0.0)
    scale = splat(clipping(address(grads), n))
    unbias_mean, unbias_variance = splat(1 / (1 - BETA1**count)), splat(1 / (1 - beta2**count))
    for i in range(0, n, LANES):
        grad = load(address(grads) + i, n - i) * scale
        m = fma(load(address(mean) + i, n - i), splat(BETA1), grad * splat(1 - BETA1))
        v = fma(load(address(variance) + i, n - i), splat(beta2), grad * grad * splat(1 - beta2))
        move = m * unbias_mean / (sqrt(v * unbias_variance) + splat(EPSILON))
        weight, decay = load(address(weights) + i, n - i), blend(decayed - i, splat(WEIGHT_DECAY), zero)
        rates = blend(decayed - i, splat(rate), splat(boost * rate))
        store(address(weights) + i, weight - rates * fma(decay, weight, move), n - i)
        store(address(mean) + i, m, n - i)
        store(address(variance) + i, v, n - i)
        store(address(grads) + i, zero, n - i)


def fused_adamw(state: AdamState, rate: Tensor, decayed: int, beta2: float = BETA2, boost: float = 1) -> None:
    weights, grads, mean, variance, updates = map(np.asarray, state[:5])
    updates += 1
    _update(weights, grads, mean, variance, float(updates), rate.item(), decayed, beta2, float(boost))
