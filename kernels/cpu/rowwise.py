"""The elementwise work of a transformer, each in one pass over the rows of (tokens, features)."""

import math

import numpy as np
from numpy.typing import NDArray

from .simd import LANES, Array, address, exp, first, fma, kernel, load, splat, sqrt, store, sum_lanes

Tokens = NDArray[np.int64]
_GELU_SLOPE, _GELU_CUBIC = math.sqrt(8 / math.pi), 0.044715  # of the tanh form, as a sigmoid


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
def gelu(up: Array, hidden: Array) -> None:
    """hidden = GPT-2's GELU of `up`, which is overwritten with the derivative."""
    n, one = hidden.shape[0] * hidden.shape[1], splat(1.0)
    for i in range(0, n, LANES):
        x = load(address(up) + i, n - i)
        linear = x * splat(_GELU_SLOPE)
        cubic = linear * (x * x * splat(_GELU_CUBIC))
        sigmoid = one / (one + exp(splat(0.0) - linear - cubic))
        store(address(hidden) + i, x * sigmoid, n - i)
        store(
            address(up) + i, fma(fma(cubic, splat(3.0), linear), sigmoid - sigmoid * sigmoid, sigmoid), n - i
        )


@kernel
def activation_backward(dhidden: Array, derivatives: Array) -> None:
    """Turn the derivatives that `swiglu` or `gelu` left into the gradient of their input, in place."""
    rows, h = dhidden.shape
    shift = 1 if derivatives.shape[1] > h else 0
    for i in range(rows << shift):
        grad, row = address(dhidden) + (i >> shift) * h, address(derivatives) + i * h
        for j in range(0, h, LANES):
            store(row + j, load(row + j, h - j) * load(grad + j, h - j), h - j)


@kernel
def add_rows(table: Array, tokens: Tokens, rows: Array) -> None:
    """table[tokens] += rows, counting repeats."""
    count, d = rows.shape
    for i in range(count):
        target, source = address(table) + tokens[i] * d, address(rows) + i * d
        for j in range(0, d, LANES):
            store(target + j, load(target + j, d - j) + load(source + j, d - j), d - j)
