"""Sending tokens to experts and back, as `reference.experts` defines it.

A CPU has no use for static shapes, so each expert gets just the rows that it keeps, side by side.
`slots` (tokens, top_k) says in which row each choice went; a dropped one has none, and is negative.
"""

import math

import numpy as np

from . import simd
from .simd import LANES, Array, Indices, blend, exp, first, fma, kernel, load, row, splat, store


@kernel
def softmax(scores: Array) -> None:
    """Of each row, in place."""
    rows, n = scores.shape
    for i in range(rows):
        own, top, mass = row(scores, i), splat(-math.inf), splat(0.0)
        for j in range(0, n, LANES):
            top = simd.maximum(blend(n - j, load(own + j, n - j), top), top)
        for j in range(0, n, LANES):
            weight = blend(n - j, exp(load(own + j, n - j) - simd.max_lanes(top)), splat(0.0))
            store(own + j, weight, n - j)
            mass = mass + weight
        for j in range(0, n, LANES):
            store(own + j, load(own + j, n - j) / simd.sum_lanes(mass), n - j)


@kernel
def route(
    shares: Array,
    capacity: int,
    chosen: Indices,
    gates: Array,
    slots: Indices,
    loads: Indices,
    edges: Indices,
) -> None:
    """Fill in each token's experts, gates and rows, each sequence's `loads` and the `edges` between
    experts' rows. The last two start at zero.
    """
    (tokens, count), top_k = shares.shape, chosen.shape[1]
    length = tokens // loads.shape[0]
    for t in range(tokens):
        sequence = t // length
        for k in range(top_k):
            best, most = 0, np.float32(-0.5)
            for e in range(count):
                better = shares[t, e] > most
                best, most = (e if better else best), (shares[t, e] if better else most)
            chosen[t, k] = best
            gates[t, k], shares[t, best] = shares[t, best], -1  # out of the running
            loads[sequence, best] += 1
            kept = loads[sequence, best] <= capacity
            slots[t, k] = edges[best + 1] if kept else -1
            edges[best + 1] += kept
        for k in range(top_k - 1, -1, -1):
            shares[t, chosen[t, k]] = gates[t, k]
    for e in range(count):
        edges[e + 1] += edges[e]
    for t in range(tokens):
        for k in range(top_k):
            if slots[t, k] >= 0:
                slots[t, k] += edges[chosen[t, k]]


@kernel
def scatter(x: Array, slots: Indices, gates: Array, rows: Array) -> None:
    """rows[slots] = gates·x."""
    tokens, d = x.shape
    for t in range(tokens):
        for k in range(slots.shape[1]):
            if slots[t, k] >= 0:
                target, gate = row(rows, slots[t, k]), splat(gates[t, k])
                for j in range(0, d, LANES):
                    store(target + j, load(row(x, t) + j, d - j) * gate, d - j)


@kernel
def gather(rows: Array, slots: Indices, gates: Array, x: Array) -> None:
    """x += gates·rows[slots], summed over a token's choices."""
    tokens, d = x.shape
    for t in range(tokens):
        for k in range(slots.shape[1]):
            if slots[t, k] >= 0:
                source, target = row(rows, slots[t, k]), row(x, t)
                for j in range(0, d, LANES):
                    total = fma(load(source + j, d - j), splat(gates[t, k]), load(target + j, d - j))
                    store(target + j, total, d - j)


@kernel
def route_backward(
    dy: Array, outputs: Array, chosen: Indices, slots: Indices, shares: Array, grads: Array
) -> None:
    """From the balancing loss's gradient of the shares in `grads`, to the whole gradient of their scores."""
    (tokens, d), count = dy.shape, shares.shape[1]
    for t in range(tokens):
        for k in range(slots.shape[1]):
            if slots[t, k] >= 0:
                output, along = row(outputs, slots[t, k]), splat(0.0)
                for j in range(0, d, LANES):
                    along = fma(load(output + j, d - j), load(row(dy, t) + j, d - j), along)
                grads[t, chosen[t, k]] += first(simd.sum_lanes(along))
    for t in range(tokens):
        share, grad, mean = row(shares, t), row(grads, t), splat(0.0)
        for j in range(0, count, LANES):
            mean = fma(load(share + j, count - j), load(grad + j, count - j), mean)
        for j in range(0, count, LANES):
            centred = load(grad + j, count - j) - simd.sum_lanes(mean)
            store(grad + j, centred * load(share + j, count - j), count - j)
