"""Muon (Jordan et al. 2024) on the matrices at the front of a flat buffer.

Its update has the size of AdamW's (Liu et al. 2025), so that both take the same rates.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .adamw import MAX_NORM, WEIGHT_DECAY, AdamState

MOMENTUM = 0.9
COEFFICIENTS = 3.4445, -4.775, 2.0315  # of the Newton-Schulz polynomial
ADAMW_RMS = 0.2
LEAST_NORM = 1e-7


class Stack(NamedTuple):
    """Matrices of one shape that lie one after another."""

    matrices: int
    rows: int
    columns: int

    @property
    def size(self) -> int:
        return self.matrices * self.rows * self.columns

    @property
    def iterations(self) -> int:
        """A small matrix's singular values start closer to one."""
        return 3 if min(self.rows, self.columns) <= 64 else 5


def norms(x: Tensor) -> Tensor:
    """Of each matrix of a stack, to divide it by."""
    lengths: Tensor = torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True)
    return lengths.clamp(min=LEAST_NORM)


def orthogonalise(x: Tensor, iterations: int, dtype: torch.dtype) -> Tensor:
    """Bring the singular values of each matrix of a stack near one."""
    (a, b, c), tall = COEFFICIENTS, x.shape[1] > x.shape[2]
    x = (x / norms(x)).to(dtype)
    for _ in range(iterations):
        gram = x.mT @ x if tall else x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, x, polynomial, beta=a) if tall else torch.baddbmm(x, polynomial, x, beta=a)
    return x


def muon(
    state: AdamState,
    rate: Tensor,
    stacks: Sequence[Stack],
    dtype: torch.dtype = torch.float32,
    scaled: bool = False,
) -> None:
    """Clip all the gradients, then update these matrices and clear theirs. `mean` is the momentum.

    With a `scaled` loss, an overflow changes nothing here and leaves the other gradients NaN, so that
    AdamW skips the step too.
    """
    nesterov, rate = take_momentum(state, rate, stacks, scaled)
    directions = (orthogonalise(x, s.iterations, dtype) for x, s in zip(nesterov, stacks, strict=True))
    add_directions(state, rate, stacks, directions)


def take_momentum(
    state: AdamState, rate: Tensor, stacks: Sequence[Stack], scaled: bool
) -> tuple[list[Tensor], Tensor]:
    """Clip, and give each stack's Nesterov momentum, and the rate, which an overflow makes zero."""
    hidden = sum(stack.size for stack in stacks)
    grads, mean = state.grads[:hidden], state.mean[:hidden]
    norm = torch.linalg.vector_norm(state.grads) / state.loss_scale
    clip = (MAX_NORM / (norm + 1e-6)).clamp(max=1.0)
    if scaled:
        clean = norm.isfinite()
        state.grads.mul_(torch.where(clean, clip, math.nan))
        grads.copy_(torch.where(clean, grads / state.loss_scale, mean))
        rate = rate * clean
    else:
        state.grads.mul_(clip)
    mean.lerp_(grads, 1 - MOMENTUM)
    grads.lerp_(mean, MOMENTUM)
    return _views(grads, stacks), rate


def add_directions(
    state: AdamState, rate: Tensor, stacks: Sequence[Stack], directions: Iterable[Tensor]
) -> None:
    """Decay the matrices, move them, and clear their gradients."""
    hidden = sum(stack.size for stack in stacks)
    weights = state.weights[:hidden]
    weights.mul_(1 - WEIGHT_DECAY * rate)
    for matrices, direction in zip(_views(weights, stacks), directions, strict=True):
        matrices.addcmul_(direction, rate, value=-ADAMW_RMS * math.sqrt(max(matrices.shape[1:])))
    state.grads[:hidden].zero_()


def _views(flat: Tensor, stacks: Sequence[Stack]) -> list[Tensor]:
    parts = flat.split([stack.size for stack in stacks])
    return [part.view(stack) for part, stack in zip(parts, stacks, strict=True)]
