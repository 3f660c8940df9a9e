"""A law fitted with no starting values: a search of its bounds, and which constants the runs leave open."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..arrays import Floats, Interval, Ints
from ..errors import InputError
from .estimates import EXACT, HUBER_DELTA, Objective, SolvedFit, check_choice, fit_at
from .forms import Bounds, LawForm
from .general import MAX_STEPS, FormSolver

_SEARCH_ROWS = 1024  # a longer table is searched through a sample, then polished whole
_WIDE = 50  # bounds this many times apart are searched on a logarithmic scale
_LOOSE = 0.5  # a constant whose interval covers this share of its bounds is not determined


class Search:
    """The global optimum of a law within `bounds`. Equal bounds hold a constant."""

    @np.errstate(all="ignore")
    def __init__(
        self,
        law: LawForm,
        bounds: Mapping[str, Interval],
        inputs: Sequence[Floats],
        loss: Floats,
        *,
        objective: Objective = "huber",
        seed: int = 0,
        effort: float | None = None,
    ) -> None:
        """`effort` scales the number of starts. By default it grows with the number of constants."""
        check_choice("objective", objective, Objective)
        self.bounds, self.seed = bounds, seed
        scaled = {name: search_scale(ends) for name, ends in bounds.items()}
        self._free = [name for name, x in scaled.items() if x.low < x.high]
        if loss.size < len(self._free):
            raise InputError(
                f"A law with {len(self._free)} free constants needs as many runs, and has {loss.size}."
            )
        delta = HUBER_DELTA if objective == "huber" else math.inf

        def solver_of(rows: Any) -> FormSolver:
            return FormSolver(
                law, scaled, [x[rows] for x in inputs], loss[rows], delta=delta, logs=objective != "squared"
            )

        self._solver = solver_of(slice(None))
        effort = effort or max(1, len(self._free) / 6)
        if loss.size <= _SEARCH_ROWS:
            points = self._solver.search(seed, effort)
        else:
            sample = np.random.default_rng(seed).choice(loss.size, _SEARCH_ROWS, replace=False)
            points = solver_of(sample).search(seed, effort)
            self._solver.descend_on_all_cores(points, EXACT, MAX_STEPS)
        if not np.isfinite(points[:, -1]).any():
            raise InputError(_why_undefined(law, scaled, inputs))
        self._best = points[points[:, -1].argmin()]

    @property
    def objective(self) -> float:
        return float(self._best[-1])

    @np.errstate(all="ignore")
    def fit(self, groups: Ints | None, resamples: int) -> tuple[SolvedFit, tuple[str, ...]]:
        """The optimum with its resamples, and the constants that the runs do not determine."""
        fit = fit_at(SolvedFit, self._solver, self._best[None], groups, resamples, self.seed)
        confounded = _confounded(self._solver, self._best)
        loose = [
            name for name, ends in fit.intervals.items() if _share(self._solver.bounds[name], *ends) > _LOOSE
        ]
        undetermined = tuple(name for name in self._free if name in confounded or name in loose)
        intervals = fit.intervals
        if intervals:  # every resample shares a blind spot, so their agreement means nothing
            intervals = intervals | {name: self.bounds[name] for name in confounded}
        on_bound = tuple(name for name in fit.on_bound if name in self._free)
        return replace(fit, intervals=intervals, on_bound=on_bound), undetermined


def search_scale(ends: Interval) -> Bounds:
    low, high = ends
    if low == 0 and high >= _WIDE:
        return Bounds(1e-9, high, log=True)
    return Bounds(low, high, log=0 < _WIDE * low <= high)


def value_at(bounds: Bounds, share: float) -> float:
    """This share of the way through the bounds."""
    low, high, log = bounds
    return float(low * (high / low) ** share if log else low + share * (high - low))


def _share(bounds: Bounds, low: float, high: float) -> float:
    """Of the bounds, that an interval covers."""
    if bounds.low == bounds.high:
        return 0.0
    if bounds.log:
        return math.log(high / low) / math.log(bounds.high / bounds.low)
    return (high - low) / (bounds.high - bounds.low)


def _confounded(solver: FormSolver, best: Floats) -> list[str]:
    """The constants that can change, alone or together, without changing any prediction."""
    free = np.array([x.low < x.high for x in solver.bounds.values()])
    jacobian = solver.linearise(best)[1][:, free]
    lengths = np.linalg.norm(jacobian, axis=0)
    scaled = np.where(lengths > 1e-7 * lengths.max(), jacobian / lengths, 0.0)
    sizes, directions = np.linalg.eigh(scaled.T @ scaled)
    blind = np.linalg.norm(directions[:, sizes <= 1e-11 * sizes.max()], axis=1) > 0.02
    return [str(name) for name in np.array(list(solver.bounds))[free][blind]]


def _why_undefined(law: LawForm, bounds: Mapping[str, Bounds], inputs: Sequence[Floats]) -> str:
    middle = law.with_values({name: value_at(x, 0.5) for name, x in bounds.items()})
    losses = np.broadcast_to(middle.loss(*inputs), inputs[0].shape)
    row = int(np.argmin((losses > 0) & np.isfinite(losses)))
    names = getattr(law, "columns", None) or law.inputs
    where = ", ".join(f"{name} = {x[row]:g}" for name, x in zip(names, inputs, strict=True))
    value = "NaN" if np.isnan(losses[row]) else f"{losses[row]:g}"
    return (
        "The formula gives no positive, finite loss for every run anywhere within the bounds. In their "
        f"middle it gives {value} where {where}. Look for a division by zero, or a logarithm or a power "
        "of a negative number."
    )
