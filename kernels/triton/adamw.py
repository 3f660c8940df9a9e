# mypy: allow-untyped-decorators
"""Clipping and AdamW in two launches: the gradient's norm, then the update."""

import math

import triton
import triton.language as tl
from torch import Tensor

from ..reference import adamw as reference
from .launch import Launch

BETA1, LOG2_BETA1 = tl.constexpr(reference.BETA1), tl.constexpr(math.log2(reference.BETA1))
EPSILON, WEIGHT_DECAY = tl.constexpr(reference.EPSILON), tl.constexpr(reference.WEIGHT_DECAY)
MAX_NORM = tl.constexpr(reference.MAX_NORM)
BLOCK, PARTS = tl.constexpr(2048), tl.constexpr(512)


@triton.jit
def sum_squares(grads: tl.tensor, sums: tl.tensor, updates: tl.tensor, size: tl.tensor) -> None:
    """Each of PARTS programs sums its share. The first also counts the update."""
    part = tl.program_id(0)
    total = tl.zeros((BLOCK,), tl.float32)
    for block in range(part, tl.cdiv(size, BLOCK), PARTS):
        own = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
        grad = tl.load(grads + own, own < size, other=0.0)
        total += grad * grad
    tl.store(sums + part, tl.sum(total))
    if part == 0:
        tl.store(updates, tl.load(updates) + 1)


@triton.jit
def clipping(sums: tl.tensor) -> tl.tensor:
    """The factor that clips the gradient whose squares these are."""
    norm = tl.sqrt(tl.sum(tl.load(sums + tl.arange(0, PARTS))))
    return tl.minimum(1 / (norm + 1e-6) * MAX_NORM, 1.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def update(
    weights: tl.tensor,
    grads: tl.tensor,
    means: tl.tensor,
    variances: tl.tensor,
    updates: tl.tensor,
    sums: tl.tensor,
    rate: tl.tensor,
    size: tl.tensor,
    decayed: tl.tensor,
    BETA2: tl.constexpr,
    LOG2_BETA2: tl.constexpr,
    BOOST: tl.constexpr,
) -> None:
    own = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = own < size
    weight, grad = tl.load(weights + own, inside), tl.load(grads + own, inside)
    mean, variance = tl.load(means + own, inside), tl.load(variances + own, inside, other=1.0)
    count = tl.load(updates)
    grad *= clipping(sums)
    mean += (grad - mean) * (1 - BETA1)
    variance += (grad * grad - variance) * (1 - BETA2)
    bias1, bias2 = 1 - tl.exp2(count * LOG2_BETA1), 1 - tl.exp2(count * LOG2_BETA2)
    move = mean / bias1 / (tl.sqrt(variance / bias2) + EPSILON)
    move = tl.where(own < decayed, move + weight * WEIGHT_DECAY, move * BOOST)
    tl.store(weights + own, weight - tl.load(rate) * move, inside)
    tl.store(means + own, mean, inside)
    tl.store(variances + own, variance, inside)
    tl.store(grads + own, 0.0, inside)


def norm_launch(state: reference.AdamState, sums: Tensor) -> Launch:
    return Launch(
        sum_squares, (PARTS.value,), state.grads, sums, state.updates, len(state.grads), num_warps=8
    )


def update_launch(
    state: reference.AdamState, sums: Tensor, rate: Tensor, decayed: int, beta2: float, boost: float
) -> Launch:
    size = len(state.weights)
    arguments = *state[:5], sums, rate, size, decayed, beta2, math.log2(beta2), float(boost)
    return Launch(update, (triton.cdiv(size, BLOCK.value),), *arguments, num_warps=8)


def launches(
    state: reference.AdamState, rate: Tensor, decayed: int, beta2: float, boost: float
) -> list[Launch]:
    """The reference's update, without loss scaling."""
    sums = state.weights.new_empty(PARTS.value)
    return [norm_launch(state, sums), update_launch(state, sums, rate, decayed, beta2, boost)]
