"""The kernels that both solvers share: the Huber loss, Newton's step within bounds, and drawing rows.

They are inlined, so that a constant `size` unrolls them.
"""

import numpy as np

from ..arrays import Floats
from ..jit.compiler import helper, inline

TARGET, WEIGHT = range(2)  # the first lines of a solver's `rows`
RESIDUAL, CHANGE = range(2)  # and of its `work`
# The lines of `small`, with a value for each constant. The Hessian and then its factors follow.
LOW, HIGH, LOGARITHMIC, DAMPED, POINT, TRIAL, GRADIENT, STEP, HELD, HESSIAN = range(10)


@inline
def huber(r: float, delta: float) -> float:
    inside = min(abs(r), delta)
    return inside * (abs(r) - 0.5 * inside)


@inline
def line_minimum(
    rows: Floats, work: Floats, n: int, delta: float, first: float, damped: float, top: float
) -> float:
    """The multiple of a step, up to `top`, that is best if each residual moves by its CHANGE in a line.

    `first` is the objective's slope at 0, and `damped` the curvature that damping adds.
    """
    low, high, low_slope, high_slope = 0.0, np.inf, first, 0.0
    t = min(1.0, top)
    for _ in range(12):
        slope, curvature = t * damped, damped
        for i in range(n):
            change = work[CHANGE, i]
            r = work[RESIDUAL, i] + t * change
            slope += rows[WEIGHT, i] * change * max(-delta, min(r, delta))
            curvature += rows[WEIGHT, i] * change * change if abs(r) <= delta else 0.0
        if abs(slope) < -0.05 * first or (slope < 0 and t == top):
            break
        if slope < 0:
            low, low_slope = t, slope
        else:
            high, high_slope = t, slope
        t -= slope / curvature
        if high == np.inf:
            t = min(t, 8 * low, top)
        elif not low < t < high:
            t = low + (high - low) * min(max(low_slope / (low_slope - high_slope), 0.1), 0.9)
    return t


@inline
def _solve(s: Floats, size: int) -> None:
    """Newton's step in the constants that are not held, by an LDLᵀ factorisation."""
    factor = HESSIAN + size  # LD goes above the diagonal, L below, and 1/D on it
    for j in range(size):
        pivot, step = s[HESSIAN + j, j], -s[GRADIENT, j]
        for k in range(j):
            entry = s[HESSIAN + j, k]
            for m in range(k):
                entry -= s[factor + m, j] * s[factor + k, m]
            s[factor + k, j], s[factor + j, k] = entry, entry * s[factor + k, k]
            pivot -= entry * s[factor + j, k]
            step -= s[factor + j, k] * s[STEP, k]
        s[factor + j, j] = 0.0 if s[HELD, j] != 0 or pivot <= 0 else 1 / pivot
        s[STEP, j] = step
    for j in range(size - 1, -1, -1):
        step = s[STEP, j] * s[factor + j, j]
        for k in range(j + 1, size):
            step -= s[factor + k, j] * s[STEP, k]
        s[STEP, j] = step


@inline
def choose_step(s: Floats, size: int) -> float:
    """Solve for a step that leaves no bound outwards. Returns the multiple of it that meets one."""
    for k in range(size):
        s[HELD, k] = s[POINT, k] <= s[LOW, k] if s[GRADIENT, k] > 0 else s[POINT, k] >= s[HIGH, k]
        s[HELD, k] += s[LOW, k] == s[HIGH, k]
    while True:
        _solve(s, size)
        reach, blocker = np.inf, 0
        for k in range(size):
            room = (s[LOW if s[STEP, k] < 0 else HIGH, k] - s[POINT, k]) / s[STEP, k]
            if s[STEP, k] != 0 and room < reach:
                reach, blocker = room, k
        if reach > 0:
            return reach
        s[HELD, blocker] = 1.0


@inline
def move(s: Floats, size: int, t: float) -> None:
    for k in range(size):
        moved, low, high = s[POINT, k] + t * s[STEP, k], s[LOW, k], s[HIGH, k]
        near = 1e-9 * abs(t * s[STEP, k])  # a step cut short at a bound must land on it exactly
        s[TRIAL, k] = low if moved <= low + near else high if moved >= high - near else moved


@helper
def draw_groups(key: int, draws: int, counts: Floats) -> None:
    """How often each group comes up, in `draws` draws with replacement."""
    for g in range(counts.size):
        counts[g] = 0
    state = np.uint64(key)
    for _ in range(draws):  # SplitMix64: each resample has its own stream, whichever thread takes it
        state += np.uint64(0x9E3779B97F4A7C15)
        z = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        counts[((z >> np.uint64(32)) * np.uint64(counts.size)) >> np.uint64(32)] += 1
