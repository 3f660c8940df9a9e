"""Cross-entropy over logits held as (vocabulary, tokens)."""

import math

import numpy as np
from numpy.typing import NDArray

from .simd import LANES, Array, Indices, exp, kernel, least, load, maximum, row, splat, store

_BLOCK = 32  # words at a time: they stay in the cache, and one long fp32 sum would lose the small terms


@kernel
def cross_entropy(logits: Array, targets: Indices, sums: Array, loss: NDArray[np.float64]) -> None:
    """Put the summed loss in `loss`, and leave its gradient in `logits`.

    Each column of that is still to be divided by its mass, in the first of the two rows of `sums`.
    """
    (vocabulary, n), masses, tops = logits.shape, row(sums, 0), row(sums, 1)
    total, unlogged = 0.0, 1.0
    for j in range(n):
        sums[0, j], sums[1, j] = 0, logits[targets[j], j]
        total -= sums[1, j]
    for start in range(0, vocabulary, _BLOCK):
        for j in range(0, n, LANES):
            top = load(tops + j, n - j)
            for v in range(start, least(start + _BLOCK, vocabulary)):
                top = maximum(load(row(logits, v) + j, n - j), top)
            store(tops + j, top, n - j)
    for start in range(0, vocabulary, _BLOCK):
        for j in range(0, n, LANES):
            top, mass = load(tops + j, n - j), splat(0.0)
            for v in range(start, least(start + _BLOCK, vocabulary)):
                weight = exp(load(row(logits, v) + j, n - j) - top)
                store(row(logits, v) + j, weight, n - j)
                mass = mass + weight
            store(masses + j, load(masses + j, n - j) + mass, n - j)
    for j in range(n):
        logits[targets[j], j] -= sums[0, j]
        total += sums[1, j]
        unlogged *= sums[0, j]
        if unlogged > 1e290:  # one logarithm serves many tokens
            total, unlogged = total + math.log(unlogged), 1.0
    loss[0] = total + math.log(unlogged)


@kernel
def divide_columns(x: Array, sums: Array, scale: float, y: Array) -> None:
    """y = scale·x / the first row of `sums`"""
    d, n = x.shape
    for j in range(0, n, LANES):
        factor = splat(scale) / load(row(sums, 0) + j, n - j)
        for i in range(d):
            store(row(y, i) + j, load(row(x, i) + j, n - j) * factor, n - j)
