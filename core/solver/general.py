"""The solver for a law of any form: damped Gauss-Newton within bounds, with a line search.

With δ = 1e-3 most rows lie on the straight part of the Huber loss, which has no curvature. Giving
them the weight δ/|r| (reweighted least squares) is safe but takes hundreds of steps. Here that
weight fades from step to step, which leaves Newton's method on the rows inside δ.

surface.py is its fast path for Chinchilla's form.
"""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from typing import Any, NamedTuple

import numpy as np

from ..arrays import Floats, Ints, Samples
from ..jit.compiler import helper, in_parallel, kernel
from ..jit.vecmath import exp
from .estimates import EXACT, HUBER_DELTA, Variation
from .forms import Bounds, LawForm
from .newton import (
    CHANGE,
    DAMPED,
    GRADIENT,
    HESSIAN,
    HIGH,
    LOGARITHMIC,
    LOW,
    POINT,
    RESIDUAL,
    STEP,
    TARGET,
    TRIAL,
    WEIGHT,
    choose_step,
    draw_groups,
    huber,
    line_minimum,
    move,
)
from .tape import Tape, backward, forward

MAX_STEPS = 400
STARTS = 128
_PRIOR_SCALE = 1e-6  # keeps a prior's residual where the Huber loss is a square
GIVEN_WEIGHT = 2  # the further line of `rows`: a row's weight before any resampling
STIFFNESS = 2  # and of `work`: a row's weight in the Hessian


def evaluate(tape: Tape, constants: Floats) -> Floats:
    """The kernel's own value of a tape, in every row."""
    slots = tape.slots.copy()
    rows = np.zeros((3, slots.shape[1]))
    small = np.zeros((HESSIAN, constants.size))
    work = Work(tape.operations, slots, slots, rows, rows, small, 1.0)
    descend_all(work, np.append(constants, 0.0)[None], EXACT, 0, Variation(), np.empty(0))
    result: Floats = slots[-1]
    return result


def compile_kernels() -> None:
    """Now, rather than in the first fit."""
    evaluate(Tape(lambda constant: constant, 1, 1), np.ones(1))


class FormSolver:
    """Minimises the Huber loss of log residuals over the constants in `bounds`; `law` gives the others."""

    def __init__(
        self,
        law: LawForm,
        bounds: Mapping[str, Bounds],
        inputs: Sequence[Floats],
        loss: Floats,
        *,
        weights: Floats | None = None,
        priors: Callable[[Any], list[Any]] = lambda _: [],
        delta: float = HUBER_DELTA,
        logs: bool = True,
    ) -> None:
        """`priors` gives a law's distances from what is expected, each in standard deviations.

        Without `logs`, residuals are of the loss itself.
        """
        self.law, self.bounds, self.free, self.priors = law, bounds, len(bounds), priors
        self.log_loss, self.delta, self.logs, n = np.log(loss), delta, logs, loss.size
        # A prior is one more row.
        total = n + len(priors(law))
        self.inputs, self._prior_rows = [np.resize(x, total) for x in inputs], np.eye(total - n, total, n)
        self._rows = np.zeros((3, total))
        self._rows[TARGET, :n] = self.targets(self.log_loss)
        self._rows[WEIGHT:, :n] = 1.0 if weights is None else weights
        self._rows[WEIGHT:, n:] = _PRIOR_SCALE**-2
        self._tape = Tape(lambda *x: self._predict(dict(zip(bounds, x, strict=True)), logs), self.free, total)
        self._small = np.zeros((HESSIAN + 2 * self.free, self.free))
        for j, (low, high, log) in enumerate(bounds.values()):
            self._small[[LOW, HIGH, LOGARITHMIC], j] = *(np.log([low, high]) if log else (low, high)), log
            # Damping takes a step of 1 as large, or a tenth of the bounds where those are wider.
            self._small[DAMPED, j] = 1 if log or not 10 < high - low < np.inf else (10 / (high - low)) ** 2

    def reweighted(self, law: LawForm, weights: Floats, delta: float) -> "FormSolver":
        """The same rows and priors, from another start. It spares tracing the law again."""
        solver = copy(self)
        solver.law, solver.delta, solver._rows = law, delta, self._rows.copy()
        solver._rows[WEIGHT:, : weights.size] = weights
        return solver

    def _predict(self, values: Mapping[str, Any], logs: bool = True) -> Floats:
        law = self.law.with_values(values)
        found = np.log(law.loss(*self.inputs)) if logs else law.loss(*self.inputs)
        if len(self._prior_rows):
            found = found * (1 - self._prior_rows.sum(axis=0))
            for prior, row in zip(self.priors(law), self._prior_rows, strict=True):
                found = found + prior * (_PRIOR_SCALE * row)
        return found

    def points(self, values: Mapping[str, Any]) -> Floats:
        """Starts at these values, which broadcast, and at the law's own for the other constants."""
        values = self.law.values | dict(values)
        columns = [np.log(values[name]) if x.log else values[name] for name, x in self.bounds.items()]
        points = np.stack(np.broadcast_arrays(*columns, 0.0), axis=-1).reshape(-1, self.free + 1)
        points[:, :-1] = points[:, :-1].clip(self._small[LOW], self._small[HIGH])
        return points

    def nearest_optimum(self, tolerance: float = EXACT) -> Floats:
        """From the law's own constants."""
        points = self.points({})
        self.descend(points, tolerance, Variation())
        best: Floats = points[0]
        return best

    def best_of(self, points: Floats, count: int) -> Floats:
        self.descend(points, EXACT, Variation(), steps=0)
        return points[points[:, -1].argsort(kind="stable")[:count]]

    def search(self, seed: int, effort: float = 1.0) -> Floats:
        """The optima found from starts all over the bounds, the best first.

        Random points are scored, the better ones take a few steps, and the best of those go on to the end.
        A point's own score favours laws whose terms vanish, so half of the starts are chosen blind.
        """
        rng, starts = np.random.default_rng(seed), max(int(STARTS * effort), 8)
        points = np.zeros((8 * starts, self.free + 1))
        # Each constant's values are evenly spread: a Latin hypercube.
        shares = rng.permuted(np.tile(np.linspace(0, 1, len(points) + 2)[1:-1], (self.free, 1)), axis=1).T
        points[:, :-1] = self._small[LOW] + shares * (self._small[HIGH] - self._small[LOW])
        self.descend_on_all_cores(points, EXACT, 0)
        points = points[np.isfinite(points[:, -1])]
        blind, rest = points[: starts // 2], points[starts // 2 :]
        points = np.vstack([blind, rest[rest[:, -1].argsort(kind="stable")[: starts // 2]]])
        for keep, tolerance, steps in (starts, 1e-4, 20), (starts // 4, 1e-7, 80), (4, EXACT, 3 * MAX_STEPS):
            points = points[:keep]
            self.descend_on_all_cores(points, tolerance, steps)
            points = points[points[:, -1].argsort(kind="stable")]
        return points

    def descend_on_all_cores(self, points: Floats, tolerance: float, steps: int) -> None:
        def work(start: int, stop: int) -> None:
            self.descend(points[start:stop], tolerance, Variation(), steps)

        in_parallel(
            work, len(points), grain=1 + 2_000_000 // (self._tape.slots.size * (1 + 3 * min(steps, 30)))
        )

    def descend(self, points: Floats, tolerance: float, variation: Variation, steps: int = MAX_STEPS) -> None:
        slots, rows = self._tape.slots.copy(), self._rows.copy()
        arrays = slots, np.empty_like(slots), rows, np.zeros_like(rows), self._small.copy()
        counts = np.empty(variation.groups.max(initial=-1) + 1)
        descend_all(
            Work(self._tape.operations, *arrays, self.delta), points, tolerance, steps, variation, counts
        )

    def linearise(self, point: Floats) -> tuple[Floats, Floats]:
        nudged = point[:-1, None] + 1e-7 * np.eye(self.free, self.free + 1, 1)
        fitted = np.broadcast_to(
            self._predict(self.values(nudged[..., None])), (self.free + 1, self._rows.shape[1])
        )
        return fitted[0], np.nan_to_num(fitted[1:] - fitted[0]).T / 1e-7

    def weighted_jacobian(self, point: Floats) -> Floats:
        jacobian: Floats = self.linearise(point)[1] * np.sqrt(self._rows[WEIGHT, :, None])
        return jacobian

    def around(self, point: Floats, normal: Floats, widest: float) -> Floats:
        """Draws about an optimum, from standard normals: Laplace's approximation, at most this wide."""
        root = np.linalg.qr(np.vstack([self.weighted_jacobian(point), np.eye(self.free) / widest]), mode="r")
        drawn: Floats = point[:-1, None] + np.linalg.inv(root) @ normal[: self.free]
        return drawn.clip(self._small[LOW, :, None], self._small[HIGH, :, None])

    def targets(self, log_loss: Floats) -> Floats:
        return log_loss if self.logs else np.exp(log_loss)

    def values(self, point: Floats) -> Samples:
        pairs = zip(self.bounds.items(), point, strict=False)
        return {name: np.exp(x) if bounds.log else x.copy() for (name, bounds), x in pairs}

    def law_at(self, point: Floats) -> Any:
        return self.law.with_values({name: float(x) for name, x in self.values(point).items()})

    def on_bound(self, point: Floats) -> tuple[str, ...]:
        inside = (self._small[LOW] < point[:-1]) & (point[:-1] < self._small[HIGH])
        return tuple(name for name, within in zip(self.bounds, inside, strict=True) if not within)


class Work(NamedTuple):
    operations: Ints
    slots: Floats
    slopes: Floats  # the first lines are the Jacobian
    rows: Floats
    work: Floats
    small: Floats
    delta: float


@helper
def _linearise(slots: Floats, jacobian: Floats, rows: Floats, work: Floats, s: Floats, terms: Any) -> None:
    """The gradient and the lower half of the Gauss-Newton Hessian, at the point last evaluated."""
    (delta, fade, damping), n, last = terms, slots.shape[1], len(slots) - 1
    for i in range(n):
        r = work[RESIDUAL, i] = slots[last, i] - rows[TARGET, i]
        work[STIFFNESS, i] = rows[WEIGHT, i] * (1.0 if abs(r) <= delta else fade * delta / abs(r))
    for j in range(s.shape[1]):
        total, scale = 0.0, slots[j, 0] if s[LOGARITHMIC, j] else 1.0
        for i in range(n):
            slope = jacobian[j, i] * scale
            slope = jacobian[j, i] = slope if abs(slope) < np.inf else 0.0  # as in a branch not taken
            total += slope * rows[WEIGHT, i] * max(-delta, min(work[RESIDUAL, i], delta))
        s[GRADIENT, j] = total
        for k in range(j + 1):
            total = 0.0
            for i in range(n):
                total += work[STIFFNESS, i] * jacobian[j, i] * jacobian[k, i]
            s[HESSIAN + j, k] = total
        s[HESSIAN + j, j] += 1e-13 * total + damping * s[DAMPED, j]


@helper
def _strayed(slots: Floats, jacobian: Floats, rows: Floats, work: Floats, s: Floats, t: float) -> None:
    """The gradient of a second-order correction, which brings residuals back to the planned line."""
    last = len(slots) - 1
    for j in range(s.shape[1]):
        total = 0.0
        for i in range(slots.shape[1]):
            strayed = slots[last, i] - rows[TARGET, i] - work[RESIDUAL, i] - t * work[CHANGE, i]
            total += work[STIFFNESS, i] * jacobian[j, i] * strayed
        s[GRADIENT, j] = total


@kernel
def descend_all(
    w: Work, points: Floats, tolerance: float, steps: int, variation: Variation, counts: Floats
) -> None:
    """Descend from each of `points`, in place. With no `steps`, that only scores them.

    It is one loop, with one call of each helper, since Numba compiles a helper again at every level above it.
    """
    operations, slots, jacobian, rows, work, s, delta = w
    targets, groups, keys, draws = variation
    n, size, last = rows.shape[1], s.shape[1], len(slots) - 1
    for k in range(len(points)):
        if keys.size:
            draw_groups(keys[k], draws, counts)
            for i in range(groups.size):
                rows[WEIGHT, i] = rows[GIVEN_WEIGHT, i] * counts[groups[i]]
        for i in range(targets.shape[1]):
            rows[TARGET, i] = targets[k, i]
        for j in range(size):
            s[TRIAL, j] = points[k, j]
        objective, fade, damping, slope, t = np.inf, 1.0, 1e-3, 0.0, 1.0
        taken, tries = 0, 0  # steps, and trials of the present step
        while True:
            for j in range(size):
                value = exp(s[TRIAL, j]) if s[LOGARITHMIC, j] else s[TRIAL, j]
                for i in range(n):
                    slots[j, i] = value
            forward(operations, slots)
            reached = 0.0
            for i in range(n):
                reached += rows[WEIGHT, i] * huber(slots[last, i] - rows[TARGET, i], delta)
            correcting = 0 < tries < 3 and reached > objective + 0.25 * t * slope
            if correcting:
                _strayed(slots, jacobian, rows, work, s, t)
            elif tries and not reached < objective:  # back to the point, with more caution
                if damping > 1e9:
                    break
                fade, damping, tries = min(fade * 4, 1.0), max(damping * 20, 1e-2), 0
                for j in range(size):
                    s[TRIAL, j] = points[k, j]
                continue
            else:
                if tries:
                    fade, damping = max(fade * min(max(0.3 / t, 0.05), 2.0), 1e-6), max(damping * 0.2, 1e-9)
                objective, taken, tries = reached, taken + 1, 0
                for j in range(size):
                    points[k, j] = s[TRIAL, j]
                if taken > steps or not objective < np.inf:
                    break
                backward(operations, slots, jacobian)
                _linearise(slots, jacobian, rows, work, s, (delta, fade, damping * objective))
            for j in range(size):
                s[POINT, j] = s[TRIAL, j]
            top, tries = choose_step(s, size), tries + 1
            if not correcting:
                slope = damped = 0.0
                for j in range(size):
                    step = s[STEP, j]
                    slope += s[GRADIENT, j] * step
                    damped += damping * objective * s[DAMPED, j] * step * step
                    for i in range(n):
                        work[CHANGE, i] = (work[CHANGE, i] if j else 0.0) + step * jacobian[j, i]
                if not -slope > tolerance * objective + 1e-30 * n:
                    break
                t = line_minimum(rows, work, n, delta, slope, damped, top)
            move(s, size, 1.0 if correcting else t)
        points[k, size] = objective if objective < np.inf else np.inf
