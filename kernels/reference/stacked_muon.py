"""Muon in few launches: the matrices iterate together, on buffers that are kept.

The transpose of a matrix has the transposed result, so a tall matrix is held wide, and joins the wide ones of
its shape. Matrices with the same short side have Gram matrices of one shape, which share their launches too.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from .adamw import AdamState
from .muon import COEFFICIENTS, Stack, add_directions, norms, take_momentum


def _wide(stack: Stack) -> tuple[int, int]:
    return min(stack.rows, stack.columns), max(stack.rows, stack.columns)


class NewtonSchulz:
    """Write normalised matrices to `inputs`, call it, and read them orthogonalised from `outputs`.

    Both are flat. Each stack lies in them from its place in `starts`, with its matrices wide.
    """

    def __init__(self, stacks: Sequence[Stack], dtype: torch.dtype, device: str) -> None:
        self.stacks = stacks
        self.starts = [0] * len(stacks)
        counts = Counter[tuple[int, int]]()
        total = 0
        for i in sorted(range(len(stacks)), key=lambda i: _wide(stacks[i])):
            self.starts[i] = total
            total += stacks[i].size
            counts[_wide(stacks[i])] += stacks[i].matrices
        merged = [Stack(count, *shape) for shape, count in counts.items()]
        self.inputs, self.outputs = (torch.zeros(total, dtype=dtype, device=device) for _ in range(2))
        sizes = [stack.size for stack in merged]
        parts = zip(merged, self.inputs.split(sizes), self.outputs.split(sizes), strict=True)
        self.launches: list[Callable[[], object]] = []
        for _, alike in groupby(parts, lambda part: part[0].rows):
            pairs = [(x.view(stack), y.view(stack)) for stack, x, y in alike]
            self.launches += _iterations(pairs)

    def __call__(self) -> None:
        for launch in self.launches:
            launch()

    def views(self, buffer: Tensor) -> Iterator[Tensor]:
        """Each stack's part of `inputs` or `outputs`, in that stack's own shape."""
        for stack, start in zip(self.stacks, self.starts, strict=True):
            wide = buffer[start : start + stack.size].view(stack.matrices, *_wide(stack))
            yield wide.mT if stack.rows > stack.columns else wide


def _iterations(pairs: list[tuple[Tensor, Tensor]]) -> Iterator[Callable[[], object]]:
    """y = (a + b·G + c·G²) x with G = x xᵀ, for pairs (x, y) of one short side; then from y to x, and so on.

    With `a` on the polynomial's diagonal, no product needs a copy to add to.
    """
    a, b, c = COEFFICIENTS
    first = pairs[0][0]
    side, iterations = first.shape[1], Stack(*first.shape).iterations
    assert iterations % 2, "the last iteration must write to the outputs"
    counts = [len(x) for x, _ in pairs]
    grams, polynomials = (first.new_zeros(sum(counts), side, side) for _ in range(2))
    # In fp32, since bf16 would round `a` the same way in every matrix and step.
    diagonal = a * torch.eye(side, device=first.device)
    for _ in range(iterations):
        for (x, _), gram in zip(pairs, grams.split(counts), strict=True):
            yield partial(torch.bmm, x, x.mT, out=gram)
        yield partial(torch.add, diagonal, grams, alpha=b, out=polynomials)
        yield partial(polynomials.baddbmm_, grams, grams, alpha=c)
        for (x, y), polynomial in zip(pairs, polynomials.split(counts), strict=True):
            yield partial(torch.bmm, polynomial, x, out=y)
        pairs = [(y, x) for x, y in pairs]


class StackedMuon:
    """`muon`, to rounding."""

    def __init__(
        self, stacks: Sequence[Stack], dtype: torch.dtype, device: str, scaled: bool = False
    ) -> None:
        self.stacks, self.scaled = stacks, scaled
        self.iterate = NewtonSchulz(stacks, dtype, device)
        self.inputs = list(self.iterate.views(self.iterate.inputs))
        self.outputs = list(self.iterate.views(self.iterate.outputs))

    def __call__(self, state: AdamState, rate: Tensor) -> None:
        nesterov, rate = take_momentum(state, rate, self.stacks, self.scaled)
        for matrices, normalised in zip(nesterov, self.inputs, strict=True):
            torch.div(matrices, norms(matrices), out=normalised)
        self.iterate()
        add_directions(state, rate, self.stacks, self.outputs)
