"""The elementwise work of a transformer, each in one pass over the rows of (tokens, features)."""

import math

import numpy as np
from numpy.typing import NDArray

from .simd import (
    LANES,
    Array,
    address,
    blend,
    exp,
    first,
    fma,
    kernel,
    load,
    max_lanes,
    maximum,
    splat,
    sqrt,
    store,
    sum_lanes,
)

Tokens = NDArray[np.int64]


@kernel
def rms_norm(x: Array, gain: Array, epsilon: float, y: Array, scales: Array) -> None:
    """y = x·scale·gain, keeping each row's scale = 1/rms for the backward pass."""
    rows, d = x.shape
    for i in range(rows):
        squares = splat(0.0)
        for j in range(0, d, LANES):
            value = load(address(x) + (i * d + j), d - j)
            squares = fma(value, value, squares)
        scales[i, 0] = first(sum_lanes(squares))
    for i in range(0, rows, LANES):
        mean = load(address(scales) + i, rows - i) * splat(1 / d)
        store(address(scales) + i, splat(1.0) / sqrt(mean + splat(epsilon)), rows - i)
    for i in range(rows):
        scale = splat(scales[i, 0])
        for j in range(0, d, LANES):
            value = load(address(x) + (i * d + j), d - j) * scale
            store(address(y) + (i * d + j), value * load(address(gain) + j, d - j), d - j)


@kernel
def rms_norm_backward(dy: Array, x: Array, gain: Array, scales: Array, dgain: Array, skip: Array) -> None:
    """Turn dy into dx in place, plus the gradient `skip` of the residual path (if it has rows)."""
    rows, d = x.shape
    has_skip = skip.shape[0] > 0
    for i in range(rows):
        grad, row, scale = address(dy) + i * d, address(x) + i * d, splat(scales[i, 0])
        along = splat(0.0)
        for j in range(0, d, LANES):
            term = load(grad + j, d - j) * load(row + j, d - j) * scale
            along = fma(term, load(address(gain) + j, d - j), along)
            store(address(dgain) + j, load(address(dgain) + j, d - j) + term, d - j)
        along = sum_lanes(along) * scale * splat(1 / d)
        for j in range(0, d, LANES):
            dx = (
                load(grad + j, d - j) * load(address(gain) + j, d - j) - load(row + j, d - j) * along
            ) * scale
            if has_skip:
                dx = dx + load(address(skip) + (i * d + j), d - j)
            store(grad + j, dx, d - j)


@kernel
def swiglu(up: Array, hidden: Array) -> None:
    """hidden = silu(gate)·value for up = [gate | value], which is overwritten with the two derivatives."""
    rows, h = hidden.shape
    one = splat(1.0)
    for i in range(rows):
        gates, values = address(up) + 2 * i * h, address(up) + (2 * i + 1) * h
        for j in range(0, h, LANES):
            gate, value = load(gates + j, h - j), load(values + j, h - j)
            sigmoid = one / (one + exp(splat(0.0) - gate))
            silu = gate * sigmoid
            store(address(hidden) + (i * h + j), silu * value, h - j)
            store(gates + j, value * fma(silu, one - sigmoid, sigmoid), h - j)
            store(values + j, silu, h - j)


@kernel
def swiglu_backward(dhidden: Array, derivatives: Array) -> None:
    """Turn the derivatives that `swiglu` left into the gradient of [gate | value], in place."""
    rows, h = dhidden.shape
    for i in range(2 * rows):
        grad, row = address(dhidden) + (i >> 1) * h, address(derivatives) + i * h
        for j in range(0, h, LANES):
            store(row + j, load(row + j, h - j) * load(grad + j, h - j), h - j)


@kernel
def cross_entropy(logits: Array, targets: Tokens, weight: float) -> float:
    """The summed loss times `weight`. The logits are overwritten with its gradient."""
    rows, n = logits.shape
    total = 0.0
    for i in range(rows):
        row, top = address(logits) + i * n, splat(-math.inf)
        for j in range(0, n, LANES):
            top = maximum(blend(n - j, load(row + j, n - j), top), top)
        top = max_lanes(top)
        total += first(top) - logits[i, targets[i]]
        mass = splat(0.0)
        for j in range(0, n, LANES):
            share = blend(n - j, exp(load(row + j, n - j) - top), splat(0.0))
            store(row + j, share, n - j)
            mass = mass + share
        mass = sum_lanes(mass)
        total += math.log(first(mass))
        scale = splat(weight) / mass
        for j in range(0, n, LANES):
            store(row + j, load(row + j, n - j) * scale, n - j)
        logits[i, targets[i]] -= weight
    return total * weight


@kernel
def add_rows(table: Array, tokens: Tokens, rows: Array) -> None:
    """table[tokens] += rows, counting repeats."""
    count, d = rows.shape
    for i in range(count):
        target, source = address(table) + tokens[i] * d, address(rows) + i * d
        for j in range(0, d, LANES):
            store(target + j, load(target + j, d - j) + load(source + j, d - j), d - j)
