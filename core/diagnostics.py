"""How far a fit can be trusted: outliers, seed noise, a back-test, and what moves the answer."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np

from .arrays import Floats, measures
from .fits.budgets import group_budgets
from .fits.inputs import design_fault
from .fits.noise import OUTLIER_SIGMAS, robust_scale
from .fits.results import Frontier, Objective, SurfaceFit
from .models.flops import FlopCount

Refit = Callable[..., SurfaceFit]  # `fit_surface` with an analysis's options and no resamples

FEWEST_ROWS = 6  # for a surface that is more than an interpolation
REACH = 100  # sizes are compared at this multiple of the largest budget: laws are fitted to be extrapolated
SAME_EXPONENT = 0.02  # exponents this close agree, however narrow their intervals
MOVED = 2.0  # a factor in the best size that is worth a warning
_SMALLEST_OUTLIER = 0.01  # of the loss
_VARIANTS: dict[Objective, str] = {
    "huber": "with Huber loss",
    "log-squared": "with squared log error",
    "squared": "with squared error",
}


@dataclass(frozen=True)
class Agreement:
    agree: bool | None  # None with fewer than two approaches, or no intervals
    apart: tuple[tuple[str, str], ...] = ()  # the pairs of approaches that disagree


@dataclass(frozen=True)
class Outlier:
    row: int
    run: str
    error: float  # observed over predicted loss, less 1


@dataclass(frozen=True, kw_only=True)
class SeedNoise:
    spread: float  # the standard deviation of ln loss between runs of one size and token count
    cells: int  # that were run more than once


@dataclass(frozen=True, kw_only=True)
class Backtest:
    """The surface fitted to the runs below a budget, and judged on those above."""

    below: float  # FLOPs
    rows: int  # held out
    loss_error: float  # the mean of |predicted / observed − 1| over them
    worst_loss_error: float
    flops: float  # where the sizes are compared
    params: float  # the best size there, from the smaller runs alone
    params_from_all: float

    @property
    def moved(self) -> bool:
        return not 1 / MOVED < self.params / self.params_from_all < MOVED


@dataclass(frozen=True, kw_only=True)
class Variant:
    """The surface's answer under one choice that could reasonably have gone another way."""

    name: str
    a: float
    params: float
    tokens_per_param: float


@dataclass(frozen=True, kw_only=True)
class Sensitivity:
    flops: float  # where the sizes are compared
    variants: tuple[Variant, ...]  # the first is the fit itself

    @property
    def moved(self) -> bool:
        return any(not 1 / MOVED < x.params / self.variants[0].params < MOVED for x in self.variants)


@dataclass(frozen=True, kw_only=True)
class Diagnostics:
    residual: float | None = None  # the root mean square of the surface's log residuals
    outliers: tuple[Outlier, ...] = ()
    seed_noise: SeedNoise | None = None
    backtest: Backtest | None = None
    sensitivity: Sensitivity | None = None


def _refit(*rows: Floats, **options: Any) -> SurfaceFit:
    from .fits.surface import fit_surface  # late, so that a saved fit loads without Numba

    return fit_surface(*rows, resamples=0, **options)


def residuals(frame: Any, fit: SurfaceFit) -> Floats:
    """ln(observed / predicted loss)."""
    N, D, _, loss = measures(frame)
    return np.log(loss / fit.law.loss(N, D))


def outliers(frame: Any, fit: SurfaceFit) -> tuple[Outlier, ...]:
    """The rows far from the surface, the furthest first."""
    errors = residuals(frame, fit)
    far = np.flatnonzero(np.abs(errors) > max(OUTLIER_SIGMAS * robust_scale(errors, 5), _SMALLEST_OUTLIER))
    far = far[np.argsort(-np.abs(errors[far]), kind="stable")]
    rows, runs = frame["row"].iloc[far].tolist(), frame["run"].iloc[far].tolist()
    return tuple(map(Outlier, rows, runs, np.expm1(errors[far]).tolist()))


def seed_noise(finals: Any) -> SeedNoise | None:
    """The scatter between runs of one size and token count, given each run's last row."""
    loss = measures(finals)[-1]
    keys = [name for name in ("params", "tokens", "unique_tokens") if name in finals]
    cells = finals.groupby(keys, dropna=False).ngroup().to_numpy(dtype=np.int64)
    counts = np.bincount(cells)
    scatter = np.log(loss) - (np.bincount(cells, np.log(loss)) / counts)[cells]
    if not np.abs(scatter).max(initial=0) > 1e-12:  # no repeats, or mere copies
        return None
    spread = math.sqrt(scatter @ scatter / (loss.size - counts.size))
    return SeedNoise(spread=spread, cells=int(np.count_nonzero(counts > 1)))


def backtest(
    frame: Any,
    fit: SurfaceFit,
    *,
    below: float | None = None,
    flops: float | None = None,
    cost: FlopCount | None = None,
    refit: Refit = _refit,
) -> Backtest | None:
    """Refit to the runs under `below` FLOPs; score its losses above, and its best size at `flops`.

    By default the largest budgets, about a third of the rows, are held out. None where the rest
    cannot identify a surface.
    """
    N, D, C, loss = measures(frame)
    if below is None:
        starts = np.array([C[rows[0]] for rows in group_budgets(C)])
        below = float(starts[np.abs(np.sort(C).searchsorted(starts) - 2 / 3 * C.size).argmin()])
    kept = below > C
    if kept.all() or kept.sum() < FEWEST_ROWS or design_fault(N[kept], D[kept]):
        return None
    early = refit(N[kept], D[kept], loss[kept])
    errors = np.abs(early.law.loss(N[~kept], D[~kept]) / loss[~kept] - 1)
    cost, flops = cost or FlopCount.of_runs(frame), flops or REACH * float(C.max())
    size, size_from_all = (float(surface.law.best_size(flops, cost)) for surface in (early, fit))
    return Backtest(
        below=below,
        rows=errors.size,
        loss_error=float(errors.mean()),
        worst_loss_error=float(errors.max()),
        flops=flops,
        params=size,
        params_from_all=size_from_all,
    )


def sensitivity(
    frame: Any,
    fit: SurfaceFit,
    *,
    objective: Objective = "huber",
    flops: float | None = None,
    cost: FlopCount | None = None,
    refit: Refit = _refit,
) -> Sensitivity:
    """The answer under the other objectives, and without the 2% of rows that fit worst."""
    N, D, C, loss = measures(frame)
    fits = {"as fitted": fit}
    for other, name in _VARIANTS.items():
        if other != objective:
            fits[name] = refit(N, D, loss, objective=other)
    worst = math.ceil(0.02 * loss.size)
    kept = np.sort(np.abs(residuals(frame, fit)).argsort(kind="stable")[:-worst])
    if kept.size >= FEWEST_ROWS and not design_fault(N[kept], D[kept]):
        name = f"without the {worst} worst rows" if worst > 1 else "without the worst row"
        fits[name] = refit(N[kept], D[kept], loss[kept])

    cost, flops = cost or FlopCount.of_runs(frame), flops or REACH * float(C.max())
    variants = []
    for name, surface in fits.items():
        a, size = (
            surface.law.frontier_line(cost.scale, cost.power)["a"],
            float(surface.law.best_size(flops, cost)),
        )
        variants.append(
            Variant(name=name, a=a, params=size, tokens_per_param=flops / float(cost(size)) / size)
        )
    return Sensitivity(flops=flops, variants=tuple(variants))


def agreement(frontiers: dict[str, Frontier]) -> Agreement:
    """Two exponents agree unless they are further apart than their intervals together allow."""
    if len(frontiers) < 2 or not all(frontier.intervals for frontier in frontiers.values()):
        return Agreement(None)
    apart = []
    for pair in combinations(sorted(frontiers, key=lambda name: frontiers[name].a), 2):
        low, high = (frontiers[name] for name in pair)
        allowed = math.hypot(low.intervals["a"][1] - low.a, high.a - high.intervals["a"][0])
        if high.a - low.a > max(allowed, SAME_EXPONENT):
            apart.append(pair)
    return Agreement(not apart, tuple(apart))
