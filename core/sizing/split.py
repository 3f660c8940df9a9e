"""The exact split of a cost 6N(D + S) between parameters and tokens, where S is tokens served / 3.

At the optimum αA/N^α = βB/D^β · (1 + S/D) (Sardana et al. 2023). With D₀ the answer when nothing is
served and t = ln(D/D₀), both a fixed loss and a fixed budget turn that into one equation,

    t = g · ln(1 + e^(z − t)),

so a question is a `start` that gives (ln D₀, z, g), a few `step`s on t, and a `finish`.

Every function is elementwise: NumPy runs it on arrays, and dense.py compiles the same source.
"""

from typing import Any

import numpy as np

Real = Any  # an array under NumPy, one float under Numba

# Halley's method cubes the error, so a step this small leaves under 1e-12 in ln D.
SETTLED = 3e-4
MAX_STEPS = 50
TINY = 1e-300
BEND = 1.5  # of the hyperbola in `guess`: the value from which two steps are enough


def exp(x: Real) -> Real:
    return np.exp(x)


def log(x: Real) -> Real:
    return np.log(x)


def where(condition: Real, x: Real, y: Real) -> Real:
    return np.where(condition, x, y)


def start_from_loss(gap: Real, served: Real, B: Real, alpha: Real, beta: Real) -> tuple[Real, Real, Real]:
    """`gap` is the target loss less the floor E."""
    a = beta / (alpha + beta)
    log_d0 = log(B / ((1 - a) * gap)) / beta
    return log_d0, log(a * served / 3 + TINY) - log_d0, 1 / beta


def start_from_budget(
    budget: Real, served: Real, A: Real, B: Real, alpha: Real, beta: Real
) -> tuple[Real, Real, Real]:
    log_d0 = (log(beta * B / (alpha * A)) + alpha * log(budget / 6)) / (alpha + beta)
    return log_d0, log(served / 3 + TINY) - log_d0, (1 - alpha) / (alpha + beta)


def guess(z: Real, g: Real) -> Real:
    """The root, were ln(1 + e^v) a hyperbola with the same asymptotes."""
    return g * (z + (z * z + BEND * (1 + g)) ** 0.5) / (2 + 2 * g)


def step(t: Real, z: Real, g: Real) -> Real:
    """Halley's correction to t."""
    v = z - t
    small = exp(-abs(v))
    inverse = 1 / (1 + small)
    error = g * (where(v > 0, v, 0.0) + log(1 + small)) - t
    slope = 1 + g * where(v > 0, inverse, small * inverse)
    damped = slope * slope - error * g * small * inverse * inverse / 2
    return error * slope / where(damped > slope * slope / 2, damped, slope * slope / 2)


def params_from_loss(t: Real, gap: Real, A: Real, alpha: Real, beta: Real) -> Real:
    """ln N: the parameters' term is what the tokens' term leaves of the gap."""
    return log(A / (gap * (1 - alpha / (alpha + beta) * exp(-beta * t)))) / alpha


def params_from_budget(D: Real, budget: Real, served: Real) -> Real:
    return budget / (6 * D + 2 * served)


def gap_left(log_n: Real, gap: Real, A: Real, alpha: Real) -> Real:
    """What a size leaves of the gap, for its tokens to close."""
    return gap - A * exp(-alpha * log_n)


def tokens_closing(left: Real, B: Real, beta: Real) -> Real:
    """ln D, or infinity where the size leaves nothing."""
    return where(left > 0, log(where(left > 0, left, B) / B) / -beta, np.inf)


def cheaper(n1: Real, d1: Real, n2: Real, d2: Real, served: Real) -> tuple[Real, Real]:
    """Whichever of two models costs less over its life."""
    first = n1 * (3 * d1 + served) <= n2 * (3 * d2 + served)
    return where(first, n1, n2), where(first, d1, d2)


def solve(
    by_loss: bool, target: Real, served: Real, E: Real, A: Real, B: Real, alpha: Real, beta: Real
) -> tuple[Real, Real]:
    """(N, D) for a target loss above E, or for a lifetime budget."""
    if by_loss:
        log_d0, z, g = start_from_loss(target - E, served, B, alpha, beta)
    else:
        log_d0, z, g = start_from_budget(target, served, A, B, alpha, beta)
    t = _root(z, g) if np.any(served) else np.zeros_like(z)
    D = exp(log_d0 + t)
    if by_loss:
        return exp(params_from_loss(t, target - E, A, alpha, beta)), D
    return params_from_budget(D, target, served), D


def _root(z: Real, g: Real) -> Real:
    t = guess(z, g)
    for _ in range(MAX_STEPS):
        change = step(t, z, g)
        t = t + change
        if not (abs(change) > SETTLED).any():
            break
    return t


def snap(
    grid: Real, N: Real, loss: Real, served: Real, E: Real, A: Real, B: Real, alpha: Real, beta: Real
) -> tuple[Real, Real]:
    """The best size on a sorted grid. Cost has one valley, so it is a neighbour of the exact N."""
    above = np.searchsorted(grid, N)
    n1, n2 = grid[np.maximum(above - 1, 0)], grid[np.minimum(above, len(grid) - 1)]
    d1, d2 = (exp(tokens_closing(gap_left(log(n), loss - E, A, alpha), B, beta)) for n in (n1, n2))
    return cheaper(n1, d1, n2, d2, served)
