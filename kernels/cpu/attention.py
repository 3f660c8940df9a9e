"""Causal attention with rotary positions on QKV as (3·d, tokens), skipping the masked half.

A block of queries holds its weights as (key, query), so that the softmax needs no reduction across lanes.
They are never normalised: a last row holds one over their sum, which scales the narrower output. The
forward pass keeps them, since a micro-batch of short contexts fits the cache.
"""

import math
from typing import Any

from numba import types

from . import simd
from .copying import transpose
from .matmul import multiply_padded
from .simd import (
    LANES,
    Array,
    Int,
    Pointer,
    address,
    blend,
    fma,
    helper,
    kernel,
    least,
    load,
    row,
    splat,
    store,
    stride,
)

BLOCK = 32  # queries handled together


@helper(Int, Int, Pointer, Int, Pointer, Int, Pointer, types.float64, types.float64)
def _rotate(
    half: int,
    length: int,
    source: Any,
    source_row: int,
    target: Any,
    target_row: int,
    angles: Any,
    scale: float,
    sign: float,
) -> None:
    """`angles` has the rows of cosines above those of sines."""
    for i in range(half):
        cosines, sines = angles + i * length, angles + (half + i) * length
        for t in range(0, length, LANES):
            left = length - t
            cos, sin = load(cosines + t, left) * splat(scale), load(sines + t, left) * splat(sign * scale)
            low, high = (
                load(source + (i * source_row + t), left),
                load(source + ((half + i) * source_row + t), left),
            )
            store(target + (i * target_row + t), low * cos - high * sin, left)
            store(target + ((half + i) * target_row + t), fma(high, cos, low * sin), left)


@helper(Int, Int, Pointer, Int, Pointer, Pointer, Int)
def _scale_columns(rows: int, columns: int, x: Any, x_row: int, factors: Any, y: Any, y_row: int) -> None:
    for j in range(0, columns, LANES):
        factor = load(factors + j, LANES)
        for i in range(rows):
            store(y + (i * y_row + j), load(x + (i * x_row + j), columns - j) * factor, columns - j)


@helper(Int, Int, Pointer)
def _softmax(start: int, keys: int, scores: Any) -> None:
    """Over the keys, for the vector of queries from `start`. A key after its query gets weight 0."""
    zero, top, seen = splat(0.0), load(scores, LANES), least(start + LANES, keys)
    for j in range(start):
        top = simd.maximum(load(scores + j * BLOCK, LANES), top)
    for j in range(start, seen):
        top = simd.maximum(blend(j - start, top, load(scores + j * BLOCK, LANES)), top)
    mass = zero
    for j in range(seen):
        weight = simd.exp(load(scores + j * BLOCK, LANES) - top)
        if j > start:
            weight = blend(j - start, zero, weight)
        store(scores + j * BLOCK, weight, LANES)
        mass = mass + weight
    for j in range(seen, keys):
        store(scores + j * BLOCK, zero, LANES)
    store(scores + keys * BLOCK, splat(1.0) / mass, LANES)


@helper(Int, Pointer, Pointer)
def _softmax_backward(keys: int, weights: Any, grads: Any) -> None:
    one, other = splat(0.0), splat(0.0)  # sums that take turns, since each product would wait for the last
    for j in range(keys):
        one, other = other, fma(load(weights + j * BLOCK, LANES), load(grads + j * BLOCK, LANES), one)
    mean = (one + other) * load(weights + keys * BLOCK, LANES)
    for j in range(keys):
        grad = load(grads + j * BLOCK, LANES) - mean
        store(grads + j * BLOCK, grad * load(weights + j * BLOCK, LANES), LANES)


@helper(Int, Int, Int, Pointer, Int, Int, Pointer, Int, Pointer, Int, types.boolean)
def _multiply(
    m: int, n: int, k: int, a: Any, a_row: int, a_col: int, b: Any, b_row: int, c: Any, c_row: int, add: bool
) -> None:
    multiply_padded(m, n, k, a, a_row, a_col, b, b_row, c, c_row, c, c_row if add else 0, False)


def weights_shape(d: int, tokens: int, angles: Array) -> tuple[int, int]:
    """A row for each head of each sequence."""
    head_dim, length = angles.shape
    keys = [min(start + BLOCK, length) for start in range(0, length, BLOCK)]
    return d // head_dim * tokens // length, (sum(keys) + len(keys)) * BLOCK


@kernel
def attention(qkv: Array, angles: Array, out: Array, weights: Array) -> None:
    """Q and K are left rotated, and Q scaled. `activations` must have made `qkv`."""
    (dim, length), (d, tokens) = angles.shape, out.shape
    step, out_row, scale, index = stride(qkv, 0), stride(out, 0), 1 / math.sqrt(dim), 0
    for head in range(0, d, dim):
        for token in range(0, tokens, length):
            q, k, v = row(qkv, head) + token, row(qkv, d + head) + token, row(qkv, 2 * d + head) + token
            _rotate(dim >> 1, length, q, step, q, step, address(angles), scale, 1.0)
            _rotate(dim >> 1, length, k, step, k, step, address(angles), 1.0, 1.0)
            p = row(weights, index)
            for i in range(0, length, BLOCK):
                keys, mixed = least(i + BLOCK, length), row(out, head) + (token + i)
                queries, padded = keys - i, (keys - i + LANES - 1) & -LANES
                _multiply(keys, padded, dim, k, 1, step, q + i, step, p, BLOCK, False)
                for j in range(0, queries, LANES):
                    _softmax(i + j, keys, p + j)
                _multiply(dim, queries, keys, v, step, 1, p, BLOCK, mixed, out_row, False)
                _scale_columns(dim, queries, mixed, out_row, p + keys * BLOCK, mixed, out_row)
                p = p + (keys + 1) * BLOCK
            index += 1


def room_shape(angles: Array) -> tuple[int, int]:
    """For one head's gradients of K and V, and for one block's: of its weights, twice, and of its output."""
    head_dim, length = angles.shape
    return 3 * head_dim + 2 * BLOCK, max(length, BLOCK)


@kernel
def attention_backward(dout: Array, angles: Array, weights: Array, qkv: Array, room: Array) -> None:
    """Turn the QKV that `attention` left into its gradient."""
    (dim, length), (d, tokens) = angles.shape, dout.shape
    step, room_row, scale, index = stride(qkv, 0), stride(room, 0), 1 / math.sqrt(dim), 0
    dk, dv, do = row(room, 0), row(room, dim), row(room, 2 * dim)
    ds, by_query = row(room, 3 * dim), row(room, 3 * dim + BLOCK)
    for head in range(0, d, dim):
        for token in range(0, tokens, length):
            q, k, v = row(qkv, head) + token, row(qkv, d + head) + token, row(qkv, 2 * d + head) + token
            index += 1
            p = row(weights, index)
            # The last block comes first: it sees every key, so the others have something to add to.
            for i in range((length - 1) & -BLOCK, -1, -BLOCK):
                keys, dmixed = least(i + BLOCK, length), row(dout, head) + (token + i)
                queries, add, p = keys - i, keys < length, p + (keys + 1) * -BLOCK
                padded, padded_keys = (queries + LANES - 1) & -LANES, (keys + LANES - 1) & -LANES
                _scale_columns(dim, queries, dmixed, stride(dout, 0), p + keys * BLOCK, do, BLOCK)
                _multiply(keys, padded, dim, v, 1, step, do, BLOCK, ds, BLOCK, False)
                for j in range(0, queries, LANES):
                    _softmax_backward(keys, p + j, ds + j)
                transpose(keys, padded, p, BLOCK, by_query, room_row)
                _multiply(dim, padded_keys, queries, do, BLOCK, 1, by_query, room_row, dv, room_row, add)
                transpose(keys, padded, ds, BLOCK, by_query, room_row)
                _multiply(dim, padded_keys, queries, q + i, step, 1, by_query, room_row, dk, room_row, add)
                _multiply(dim, queries, keys, k, step, 1, ds, BLOCK, q + i, step, False)
            _rotate(dim >> 1, length, q, step, q, step, address(angles), scale, -1.0)
            _rotate(dim >> 1, length, dk, room_row, k, step, address(angles), 1.0, -1.0)
            for i in range(dim):
                for t in range(0, length, LANES):
                    store(v + (i * step + t), load(dv + (i * room_row + t), LANES), length - t)
