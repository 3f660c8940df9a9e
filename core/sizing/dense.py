"""split.py compiled, for dense grids. `solve` and `snap` take contiguous blocks and match their namesakes.

Each stage is its own pass over a block: short independent iterations are what the processor's
vector units can overlap.
"""

from types import FunctionType
from typing import Any

import numpy as np

from ..arrays import Floats
from ..jit import vecmath
from ..jit.compiler import inline, kernel
from . import split
from .split import MAX_STEPS, SETTLED


@inline
def exp(x: float) -> float:
    value = vecmath.exp(min(max(x, -699.0), 699.0))
    return np.inf if x > 699 else value


@inline
def where(condition: bool, x: float, y: float) -> float:
    return x if condition else y


log = vecmath.log


def _compiled(function: Any) -> Any:
    """The same source, calling the exp, log and where above."""
    names = {**vars(split), "exp": exp, "log": log, "where": where}
    return inline(FunctionType(function.__code__, names))


start_from_loss = _compiled(split.start_from_loss)
start_from_budget = _compiled(split.start_from_budget)
guess = _compiled(split.guess)
step = _compiled(split.step)
params_from_loss = _compiled(split.params_from_loss)
params_from_budget = _compiled(split.params_from_budget)
gap_left = _compiled(split.gap_left)
tokens_closing = _compiled(split.tokens_closing)
cheaper = _compiled(split.cheaper)


def solve(by_loss: bool, *block: Floats) -> tuple[Floats, Floats]:
    work = np.empty((5, len(block[0])))
    _solve(by_loss, *_frozen(block), *work)
    return work[3], work[4]


def snap(grid: Floats, N: Floats, *block: Floats) -> tuple[Floats, Floats]:
    work = np.empty((6, len(N)))
    _neighbours(grid, N, work[0], work[1])
    _snap(*_frozen(block), *work)
    return work[4], work[5]


def _frozen(arrays: tuple[Floats, ...]) -> Any:
    """Numba compiles again for every mix of writable and read-only arguments, so make them one kind."""
    views = [x.view() for x in arrays]
    for view in views:
        view.flags.writeable = False
    return views


@kernel
def _solve(
    by_loss: bool,
    target: Floats,
    served: Floats,
    E: Floats,
    A: Floats,
    B: Floats,
    alpha: Floats,
    beta: Floats,
    z: Floats,
    g: Floats,
    t: Floats,
    N: Floats,
    D: Floats,
) -> None:
    count = len(target)
    if by_loss:
        for i in range(count):
            D[i], z[i], g[i] = start_from_loss(target[i] - E[i], served[i], B[i], alpha[i], beta[i])
    else:
        for i in range(count):
            D[i], z[i], g[i] = start_from_budget(target[i], served[i], A[i], B[i], alpha[i], beta[i])
    for i in range(count):
        t[i] = guess(z[i], g[i])
    for _ in range(MAX_STEPS):
        moving = 0
        for i in range(count):
            change = step(t[i], z[i], g[i])
            t[i] += change
            moving += abs(change) > SETTLED
        if not moving:
            break
    for i in range(count):
        D[i] = exp(D[i] + t[i])
    if by_loss:
        for i in range(count):
            N[i] = params_from_loss(t[i], target[i] - E[i], A[i], alpha[i], beta[i])
        for i in range(count):
            N[i] = exp(N[i])
    else:
        for i in range(count):
            N[i] = params_from_budget(D[i], target[i], served[i])


@kernel
def _neighbours(grid: Floats, N: Floats, below: Floats, above: Floats) -> None:
    last = len(grid) - 1
    origin = log(grid[0])
    density = last / max(log(grid[last]) - origin, 1e-9)
    for i in range(len(N)):
        above[i] = (log(N[i]) - origin) * density
    for i in range(len(N)):
        size = min(max(N[i], grid[0]), grid[last])
        # On a log-spaced grid this guess is right. On any other, halve.
        low = max(min(int(above[i]), last - 1), 0)
        high = min(low + 1, last)
        if not grid[low] <= size <= grid[high]:
            low, high = 0, last
            while high - low > 1:
                middle = (low + high) >> 1
                low, high = (middle, high) if grid[middle] < size else (low, middle)
        below[i], above[i] = grid[low], grid[high]


@kernel
def _snap(
    loss: Floats,
    served: Floats,
    E: Floats,
    A: Floats,
    B: Floats,
    alpha: Floats,
    beta: Floats,
    n1: Floats,
    n2: Floats,
    d1: Floats,
    d2: Floats,
    N: Floats,
    D: Floats,
) -> None:
    for n, d in ((n1, d1), (n2, d2)):
        for i in range(len(loss)):
            d[i] = log(n[i])
        for i in range(len(loss)):
            d[i] = gap_left(d[i], loss[i] - E[i], A[i], alpha[i])
        for i in range(len(loss)):
            d[i] = tokens_closing(d[i], B[i], beta[i])
        for i in range(len(loss)):
            d[i] = exp(d[i])
    for i in range(len(loss)):
        N[i], D[i] = cheaper(n1[i], d1[i], n2[i], d2[i], served[i])
