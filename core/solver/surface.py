"""The solver's fast path for the surface and the one-variable law, which needs no starting values."""

import math

import numpy as np

from ..arrays import Floats, Ints, Samples
from ..errors import InputError
from ..jit.compiler import helper, inline, kernel
from ..jit.vecmath import exp
from .estimates import EXACT, HUBER_DELTA, Objective, Variation, check_choice
from .forms import EXPONENT, Law
from .newton import HIGH, LOW, TARGET, WEIGHT, draw_groups, huber
from .surface_descent import (
    ALPHA,
    BETA,
    MIN_SCALE,
    OBJECTIVE,
    SMALL_SHAPE,
    WORK_LINES,
    A,
    B,
    E,
    Goal,
    X,
    Y,
    descend,
)

# The grid is cut into blocks, and the best cell of each block is a start.
_BLOCKS, _BLOCK = 6, 3
_EXPONENTS = np.geomspace(0.03, EXPONENT.high, _BLOCKS * _BLOCK)
_CELLS = (
    np.arange(_EXPONENTS.size**2)
    .reshape(_BLOCKS, _BLOCK, _BLOCKS, _BLOCK)
    .swapaxes(1, 2)
    .reshape(_BLOCKS**2, -1)
)
_SEARCH_ROWS = 2048  # a longer table is searched through a sample, then polished whole
U, V = range(2)  # the powers of N and of D
_SMALL = np.zeros(SMALL_SHAPE)
_SMALL[LOW, :OBJECTIVE], _SMALL[HIGH, :OBJECTIVE] = zip(*(x[:2] for x in Law.bounds.values()), strict=True)


class SurfaceSolver:
    """The surface in centred units, or with no D the law L = E + A/N^α."""

    def __init__(
        self, N: Floats, D: Floats | None, loss: Floats, objective: Objective, tied: bool, floor: float | None
    ) -> None:
        check_choice("objective", objective, Objective)
        if floor is not None and not 0 <= floor < loss.min():
            raise InputError(f"A fixed E must be at least 0 and below the lowest loss, {loss.min():.6g}.")
        single, tied = D is None, tied or D is None
        self.free = 5 - single - tied - (floor is not None)
        if loss.size < self.free:
            raise InputError(
                f"A law with {self.free} free constants needs as many runs, and has {loss.size}."
            )
        self.rows = np.ones((4, loss.size))
        logs = np.log((N, N if D is None else D, loss))
        self.centre = logs.sum(axis=1) / loss.size
        logs -= self.centre[:, None]
        self.rows[X:], self.log_loss = logs[:2], logs[2]
        if np.abs(logs).max() > 40 or np.abs(self.centre).max() > 80:
            raise InputError(
                "N, D or loss spans more orders of magnitude than any runs do. Check the columns."
            )
        self.unit, self.floor = math.exp(self.centre[2]), floor
        self.rows[TARGET] = loss / self.unit if objective == "squared" else self.log_loss
        self.delta = HUBER_DELTA if objective == "huber" else math.inf
        self.goal = Goal(
            delta=self.delta,
            logs=objective != "squared",
            tied=bool(tied),
            single=single,
            floor=math.nan if floor is None else floor / self.unit,
        )
        # A constant whose bounds are equal takes no step of its own.
        self._small = small = _SMALL.copy()
        if single:
            small[HIGH, B] = small[LOW, B]
        if tied:
            small[HIGH, BETA] = small[LOW, BETA]
        if floor is not None:
            small[[LOW, HIGH], E] = self.goal.floor

    def optimum(self) -> Floats:
        rows, n = self.rows, self.rows.shape[1]
        if n > _SEARCH_ROWS:
            rows = rows.take(np.random.default_rng(0).choice(n, _SEARCH_ROWS, replace=False), axis=1)
        count = _EXPONENTS.size
        grid = np.empty((count * count, 6))
        powers = np.empty((2, count + 1, rows.shape[1] + 3))
        scan(rows, self.goal, _EXPONENTS, powers, grid.reshape(count, count, 6))
        starts = grid[_CELLS[np.arange(len(_CELLS)), grid[_CELLS, OBJECTIVE].argmin(axis=1)]]
        starts = starts[starts[:, OBJECTIVE].argsort()[: _BLOCKS if self.goal.tied else _start_count(n)]]
        self.descend(starts, EXACT, Variation(), rows)
        if n > _SEARCH_ROWS:  # the sample may rank its optima differently from the whole table
            starts = starts[np.unique(starts[:, ALPHA:OBJECTIVE].round(3), axis=0, return_index=True)[1]]
            self.descend(starts, EXACT, Variation())
        best: Floats = starts[starts[:, OBJECTIVE].argmin()]
        return best

    def linearise(self, point: Floats) -> tuple[Floats, Floats]:
        x, y = self.rows[X], self.rows[Y]
        u, v = point[A] * np.exp(-point[ALPHA] * x), point[B] * np.exp(-point[BETA] * y)
        fitted = point[E] + u + v
        slopes = [u, u * x + v * y, v] if self.goal.tied else [u, u * x, v, v * y]
        if self.goal.single:
            slopes = slopes[:2]
        if self.floor is None:
            slopes.append(np.ones_like(x))
        return np.log(fitted), np.stack(slopes, axis=1) / fitted[:, None]

    def targets(self, log_loss: Floats) -> Floats:
        return log_loss if self.goal.logs else np.exp(log_loss)

    def descend(
        self, points: Floats, tolerance: float, variation: Variation, rows: Floats | None = None
    ) -> None:
        rows = self.rows if rows is None else rows
        counts = np.empty(variation.groups.max() + 1 if variation.draws else 0)
        work = np.empty((WORK_LINES, rows.shape[1]))
        _descend_all(
            rows, self.goal, points, tolerance, variation, (rows.copy(), counts, work, self._small.copy())
        )

    def values(self, point: Floats) -> Samples:
        return {
            "E": point[E] * self.unit if self.floor is None else np.full_like(point[E], self.floor),
            "A": point[A] * self.unit * np.exp(point[ALPHA] * self.centre[0]),
            "B": point[B] * self.unit * np.exp(point[BETA] * self.centre[1]),
            "alpha": point[ALPHA].copy(),
            "beta": point[BETA].copy(),
        }

    def law_at(self, point: Floats) -> Law:
        return Law(**{name: float(value) for name, value in self.values(point).items()})

    def on_bound(self, point: Floats) -> tuple[str, ...]:
        floor, a, b, *exponents = point[:OBJECTIVE].tolist()
        hits = [floor == 0 and self.floor is None, a <= MIN_SCALE, b <= MIN_SCALE]
        hits += [not EXPONENT.low < value < EXPONENT.high for value in exponents]
        return tuple(name for name, hit in zip(Law.bounds, hits, strict=True) if hit)


def compile_kernels() -> None:
    """Now, rather than in the first fit."""
    N = np.array([1.0, 2.0, 4.0])
    SurfaceSolver(N, None, 1 + 1 / N, "huber", tied=True, floor=None).optimum()


def _start_count(rows: int) -> int:
    """Few rows leave many local optima, and make each descent cheap."""
    return min(max(1500 // rows, 6), _BLOCKS**2)


@kernel
def scan(rows: Floats, goal: Goal, exponents: Floats, powers: Floats, points: Floats) -> None:
    """At each pair of exponents, solve for E, A and B by least squares on relative errors, and score it.

    `powers` is scratch space of shape (2, exponents + 1, rows); `points` is (exponents, exponents, 6).
    """
    n, count = rows.shape[1], exponents.size
    qq = qt = 0.0
    for i in range(n):  # each row's residual is q·(E + A·u + B·v) − t
        q, t = (exp(-rows[TARGET, i]), 1.0) if goal.logs else (1.0, rows[TARGET, i])
        powers[U, count, i], powers[V, count, i] = q, t
        qq, qt = qq + q * q, qt + q * t
    for axis in range(2):
        for j in range(count):
            exponent = exponents[j]
            own = with_q = with_t = 0.0
            for i in range(n):
                u = exp(-exponent * rows[X + axis, i]) * powers[U, count, i]
                powers[axis, j, i] = u
                own, with_q, with_t = (
                    own + u * u,
                    with_q + u * powers[U, count, i],
                    with_t + u * powers[V, count, i],
                )
            powers[axis, j, n], powers[axis, j, n + 1], powers[axis, j, n + 2] = own, with_q, with_t
    for j in range(count):
        uu, uq, ut = powers[U, j, n], powers[U, j, n + 1], powers[U, j, n + 2]
        for k in range(count):
            if goal.tied and j != k:
                points[j, k, OBJECTIVE] = np.inf
                continue
            vv, vq, vt = powers[V, k, n], powers[V, k, n + 1], powers[V, k, n + 2]
            if goal.single:
                vv = vq = vt = 0.0
            uv = 0.0
            for i in range(n):
                uv += powers[U, j, i] * powers[V, k, i]
            uv *= not goal.single
            su, sv = uq / qq, vq / qq
            a, b = _pair(uu - su * uq, uv - su * vq, vv - sv * vq, ut - su * qt, vt - sv * qt)
            floor = qt / qq - a * su - b * sv
            if floor < 0 or goal.floor >= 0:
                floor = goal.floor if goal.floor >= 0 else 0.0
                a, b = _pair(uu, uv, vv, ut - floor * uq, vt - floor * vq)
            score = 0.0
            for i in range(n):
                loss = floor * powers[U, count, i] + a * powers[U, j, i] + b * powers[V, k, i]
                score += huber(loss - powers[V, count, i], goal.delta)
            points[j, k, E], points[j, k, A], points[j, k, B] = floor, a, b
            points[j, k, ALPHA], points[j, k, BETA] = exponents[j], exponents[k]
            points[j, k, OBJECTIVE] = score


@inline
def _pair(uu: float, uv: float, vv: float, ut: float, vt: float) -> tuple[float, float]:
    """Least squares for two coefficients, neither of them negative."""
    uu, vv = uu + 1e-12, vv + 1e-12
    determinant = uu * vv - uv * uv
    a, b = (ut * vv - vt * uv) / determinant, (vt * uu - ut * uv) / determinant
    if not (determinant > 0 and a > 0 and b > 0):
        a, b = (ut / uu, 0.0) if ut * abs(ut) * vv > vt * abs(vt) * uu else (0.0, vt / vv)
    return max(a, MIN_SCALE), max(b, MIN_SCALE)


@helper
def _draw(rows: Floats, groups: Ints, key: int, draws: int, counts: Floats, drawn: Floats) -> int:
    """Draw groups with replacement; pack their rows, weighted by how often they came, into `drawn`."""
    draw_groups(key, draws, counts)
    n = 0
    for i in range(groups.size):
        weight = counts[groups[i]]
        drawn[X, n], drawn[Y, n] = rows[X, i], rows[Y, i]
        drawn[TARGET, n], drawn[WEIGHT, n] = rows[TARGET, i], weight
        n += weight > 0
    return n


@kernel
def _descend_all(
    rows: Floats,
    goal: Goal,
    points: Floats,
    tolerance: float,
    variation: Variation,
    scratch: tuple[Floats, Floats, Floats, Floats],
) -> None:
    """Descend from each of `points`, in place.

    `scratch` is a copy of the rows, a count for each group, and `descend`'s two arrays.
    """
    targets, groups, keys, draws = variation
    varied, counts, work, small = scratch
    for k in range(len(points)):
        n = _draw(rows, groups, keys[k], draws, counts, varied) if keys.size else rows.shape[1]
        for i in range(targets.shape[1]):
            varied[TARGET, i] = targets[k, i]
        descend(varied, n, goal, points[k], tolerance, work, small)
