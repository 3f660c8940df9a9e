"""general.py's method, unrolled and tuned for the surface's five constants.

The kernels work on L = E + A·exp(−αx) + B·exp(−βy), where x and y are ln N and ln D about their
means and the loss is in units of its geometric mean, so that every parameter is near 1.
"""

from typing import NamedTuple

import numpy as np

from ..arrays import Floats
from ..jit.compiler import helper
from ..jit.vecmath import exp, log
from .forms import SCALE
from .newton import (
    CHANGE,
    DAMPED,
    GRADIENT,
    HESSIAN,
    LOW,
    POINT,
    RESIDUAL,
    STEP,
    TARGET,
    TRIAL,
    WEIGHT,
    choose_step,
    huber,
    line_minimum,
    move,
)

E, A, B, ALPHA, BETA, OBJECTIVE = range(6)  # a point: the parameters, then the objective there
X, Y = 2, 3  # the further lines of `rows`
U, V, Q = 2, 3, 4  # and of `work`: ∂r/∂A, ∂r/∂B and ∂r/∂E
CURVATURE = DAMPED  # here that line of `small` holds curvature to add to the exponents'
WORK_LINES, SMALL_SHAPE = 5, (HESSIAN + 10, 6)

MIN_SCALE = SCALE.low  # of A and B: above 0, so that the best size stays finite
MAX_STEPS = 400


class Goal(NamedTuple):
    delta: float  # where the Huber loss turns straight
    logs: bool  # residuals of ln loss, not of loss
    tied: bool  # α = β
    single: bool  # one term only: B stays at its least
    floor: float  # E if it is held fixed, else NaN


@helper
def _evaluate(rows: Floats, n: int, goal: Goal, work: Floats, point: Floats) -> float:
    """The objective at a point. Leaves the residuals and their derivatives in `work`."""
    floor, a, b, alpha, beta = point[E], point[A], point[B], point[ALPHA], point[BETA]
    # Two short loops overlap their rows in the processor better than one long one.
    for i in range(n):
        work[U, i] = exp(-alpha * rows[X, i])
        work[V, i] = exp(-beta * rows[Y, i])
    total = 0.0
    for i in range(n):
        loss = floor + a * work[U, i] + b * work[V, i]
        q = 1 / loss if goal.logs else 1.0
        r = (log(loss) if goal.logs else loss) - rows[TARGET, i]
        work[U, i] *= q
        work[V, i] *= q
        work[Q, i] = q
        work[RESIDUAL, i] = r
        total += rows[WEIGHT, i] * huber(r, goal.delta)
    return total


@helper
def _linearise(
    rows: Floats, n: int, goal: Goal, work: Floats, point: Floats, fade: float, extra: float, s: Floats
) -> None:
    """The gradient and the lower half of the Gauss-Newton Hessian, with rows outside δ faded."""
    a, b = point[A], point[B]
    g0 = g1 = g2 = g3 = g4 = bend3 = bend4 = 0.0
    for i in range(n):
        r = work[RESIDUAL, i]
        pull = rows[WEIGHT, i] * max(-goal.delta, min(r, goal.delta))
        u, v, x, y = pull * work[U, i], pull * work[V, i], rows[X, i], rows[Y, i]
        g0, g1, g2, g3, g4 = g0 + pull * work[Q, i], g1 + u, g2 + v, g3 + u * x, g4 + v * y
        bend3, bend4 = bend3 + u * x * x, bend4 + v * y * y
        work[CHANGE, i] = rows[WEIGHT, i] * (1.0 if abs(r) <= goal.delta else fade * goal.delta / abs(r))
    h00 = h10 = h11 = h20 = h21 = h22 = h30 = h31 = h32 = h33 = h40 = h41 = h42 = h43 = h44 = 0.0
    for i in range(n):
        w, j0, j1, j2 = work[CHANGE, i], work[Q, i], work[U, i], work[V, i]
        j3, j4 = -a * j1 * rows[X, i], -b * j2 * rows[Y, i]
        w0, w1, w2, w3, w4 = w * j0, w * j1, w * j2, w * j3, w * j4
        h00, h10, h11 = h00 + w0 * j0, h10 + w1 * j0, h11 + w1 * j1
        h20, h21, h22 = h20 + w2 * j0, h21 + w2 * j1, h22 + w2 * j2
        h30, h31, h32 = h30 + w3 * j0, h31 + w3 * j1, h32 + w3 * j2
        h40, h41, h42 = h40 + w4 * j0, h41 + w4 * j1, h42 + w4 * j2
        h33, h43, h44 = h33 + w3 * j3, h43 + w4 * j3, h44 + w4 * j4
    g3, g4, bend3, bend4 = -a * g3, -b * g4, a * bend3, b * bend4
    if goal.tied:  # β's column joins α's
        h30, h31, h32, h33 = h30 + h40, h31 + h41, h32 + h42, h33 + 2 * h43 + h44
        g3, bend3 = g3 + g4, bend3 + bend4
    s[CURVATURE, ALPHA], s[CURVATURE, BETA] = max(bend3, 0.0) + extra, max(bend4, 0.0) + extra
    hessian = (h00, h10, h11, h20, h21, h22, h30, h31, h32, h33, h40, h41, h42, h43, h44)
    gradient = (g0, g1, g2, g3, g4)
    for j in range(5):
        s[GRADIENT, j], s[POINT, j] = gradient[j], point[j]
        for k in range(j + 1):
            s[HESSIAN + j, k] = hessian[j * (j + 1) // 2 + k]
        s[HESSIAN + j, j] += 1e-13 * s[HESSIAN + j, j] + s[CURVATURE, j]


@helper
def _search_line(
    rows: Floats, n: int, goal: Goal, work: Floats, point: Floats, s: Floats, top: float
) -> float:
    """The multiple of the step, up to `top`, that is best if the residuals move in straight lines."""
    d_floor, d_a, d_b = s[STEP, E], s[STEP, A], s[STEP, B]
    d_alpha, d_beta = point[A] * s[STEP, ALPHA], point[B] * s[STEP, ALPHA if goal.tied else BETA]
    for i in range(n):
        along_a, along_b = d_a - d_alpha * rows[X, i], d_b - d_beta * rows[Y, i]
        work[CHANGE, i] = d_floor * work[Q, i] + along_a * work[U, i] + along_b * work[V, i]
    damped = (
        s[CURVATURE, ALPHA] * s[STEP, ALPHA] * s[STEP, ALPHA]
        + s[CURVATURE, BETA] * s[STEP, BETA] * s[STEP, BETA]
    )
    return line_minimum(rows, work, n, goal.delta, s[GRADIENT, OBJECTIVE], damped, top)


@helper
def _move(goal: Goal, point: Floats, s: Floats, t: float) -> None:
    """Take the step along a curve that keeps the loss and its two slopes at the centre on course.

    The objective's valleys bend sharply in (E, A, α) and hardly at all in those three.
    """
    move(s, 5, t)
    if goal.tied:
        s[TRIAL, BETA] = s[TRIAL, ALPHA]
    centre = s[TRIAL, E] + s[TRIAL, A] + s[TRIAL, B]
    for k in range(A, ALPHA):
        if s[TRIAL, k] > MIN_SCALE:
            turn = (s[TRIAL, k] - point[k]) * (1 - point[k + 2] / s[TRIAL, k + 2])
            s[TRIAL, k] = max(s[TRIAL, k] - turn, 0.1 * s[TRIAL, k], MIN_SCALE)
    terms = s[TRIAL, A] + s[TRIAL, B]
    low = s[LOW, E]
    if s[TRIAL, E] > low and centre - terms > low:
        s[TRIAL, E] = centre - terms
        return
    s[TRIAL, E] = low
    for k in range(A, ALPHA):
        if s[TRIAL, k] > MIN_SCALE:
            s[TRIAL, k] = max(s[TRIAL, k] * (centre - low) / terms, MIN_SCALE)


@helper
def descend(
    rows: Floats, n: int, goal: Goal, point: Floats, tolerance: float, work: Floats, s: Floats
) -> None:
    """Move `point` to a local optimum over the first n rows, and record the objective there."""
    objective = _evaluate(rows, n, goal, work, point)
    fade, damping = 1.0, 1e-2  # damping shortens the exponents' steps
    for _ in range(MAX_STEPS):
        _linearise(rows, n, goal, work, point, fade, damping * objective, s)
        top = choose_step(s, 5)
        slope = 0.0
        for k in range(5):
            slope += s[GRADIENT, k] * s[STEP, k]
        s[GRADIENT, OBJECTIVE] = slope
        if not -slope > tolerance * objective + 1e-30 * n:
            break
        t = best = _search_line(rows, n, goal, work, point, s, top)
        reached, tries = np.inf, 0
        while not reached < objective and tries < 12:
            _move(goal, point, s, t)
            reached = _evaluate(rows, n, goal, work, s[TRIAL])
            t, tries = 0.25 * t, tries + 1
        if not reached < objective:
            break
        objective = reached
        for k in range(5):
            point[k] = s[TRIAL, k]
        if tries > 1:
            fade, damping = min(fade * 4, 1.0), max(damping * 10, 1e-2)
        else:
            fade, damping = max(fade * min(max(0.3 / best, 0.05), 2.0), 1e-6), max(damping * 0.2, 1e-9)
    point[OBJECTIVE] = objective
