"""SwiGLU and GELU on (features, tokens), each in one pass that also leaves its derivatives."""

import math

from .simd import LANES, Array, exp, fma, kernel, load, row, splat, store

_GELU_SLOPE, _GELU_CUBIC = math.sqrt(8 / math.pi), 0.044715  # of the tanh form, as a sigmoid


@kernel
def swiglu(up: Array, hidden: Array) -> None:
    """hidden = silu(gate)·value, for `up` with the gates above the values. It is left the derivatives."""
    (h, n), one = hidden.shape, splat(1.0)
    for i in range(h):
        gates, values = row(up, i), row(up, h + i)
        for j in range(0, n, LANES):
            gate, value = load(gates + j, n - j), load(values + j, n - j)
            sigmoid = one / (one + exp(splat(0.0) - gate))
            silu = gate * sigmoid
            store(row(hidden, i) + j, silu * value, n - j)
            store(gates + j, value * fma(silu, one - sigmoid, sigmoid), n - j)
            store(values + j, silu, n - j)


@kernel
def gelu(up: Array, hidden: Array) -> None:
    """hidden = GPT-2's GELU of `up`, which is left with the derivative."""
    (h, n), one = hidden.shape, splat(1.0)
    for i in range(h):
        for j in range(0, n, LANES):
            x = load(row(up, i) + j, n - j)
            linear = x * splat(_GELU_SLOPE)
            cubic = linear * (x * x * splat(_GELU_CUBIC))
            sigmoid = one / (one + exp(splat(0.0) - linear - cubic))
            derivative = fma(fma(cubic, splat(3.0), linear), sigmoid - sigmoid * sigmoid, sigmoid)
            store(row(hidden, i) + j, x * sigmoid, n - j)
            store(row(up, i) + j, derivative, n - j)


@kernel
def activation_backward(dhidden: Array, derivatives: Array) -> None:
    """Turn the derivatives that `swiglu` or `gelu` left into the gradient of their input, in place."""
    h, n = dhidden.shape
    for i in range(h):
        for part in range(i, derivatives.shape[0], h):
            grad, own = row(dhidden, i), row(derivatives, part)
            for j in range(0, n, LANES):
                store(own + j, load(own + j, n - j) * load(grad + j, n - j), n - j)
