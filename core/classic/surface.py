"""Approach 3 of Hoffmann et al. 2022: fit L(N, D) = E + A/N^α + B/D^β to every run at once.

The coupled law and the laws of one variable are fitted in the same way.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ..arrays import Floats, count_pairs, measures
from ..errors import InputError
from ..forecast.backtest import back_test
from ..runs import OFF_LINE, UNVARIED, FitOptions, Runs, final_rows, group_budgets, resampling_groups
from ..solver.estimates import (
    Objective,
    bootstrap,
    check_resamples,
    checked_columns,
    fit_at,
    group_codes,
    intervals_of,
)
from ..solver.forms import CoupledLaw, OneVariableLaw
from ..solver.general import FormSolver
from ..solver.surface import SurfaceSolver
from .results import (
    COMPARED_AT,
    FEWEST_ROWS,
    OBJECTIVE_NAMES,
    CoupledFit,
    Diagnostics,
    Sensitivity,
    SizeStability,
    SurfaceFit,
    Trend,
    Variant,
    outliers,
    seed_noise,
)

_TREND_POINTS, _TREND_RESAMPLES = 64, 1000


class Unidentified(InputError):
    """No losses at these sizes and token counts could give the exponent."""

    code = "unidentified"


def fit_surface(
    N: ArrayLike,
    D: ArrayLike,
    loss: ArrayLike,
    *,
    resamples: int = 4000,
    groups: ArrayLike | None = None,
    seed: int = 0,
    objective: Objective = "huber",
    tied: bool = False,
    E: float | None = None,
) -> SurfaceFit:
    """The surface through exactly these rows, at its global optimum.

    `objective` is "huber" (of log residuals, δ = 1e-3), "squared" (error of the loss) or
    "log-squared". `tied` makes α = β, and `E` holds the floor fixed. `groups` names each row's run,
    so that a run's checkpoints are resampled together. There are no intervals with `resamples=0`,
    with no row to spare, or from the checkpoints of fewer than five runs.
    """
    N, D, loss = checked_columns(N=N, D=D, loss=loss)
    check_resamples(resamples, seed)
    codes = None if groups is None else group_codes(groups, loss.size)
    solver = SurfaceSolver(N, D, loss, objective, tied, E)
    identified = design_fault(N, D, tied=tied) is None
    fit = fit_at(SurfaceFit, solver, solver.optimum()[None], codes, resamples, seed, identified=identified)
    intervals = fit.intervals
    if fit.samples:
        a = np.asarray(fit.law.with_values(fit.samples).a)
        # Where every resample shares a blind spot, their agreement means nothing.
        exponents = intervals_of({"a": a, "b": 1 - a}) if identified else dict.fromkeys("ab", (0.0, 1.0))
        intervals = intervals | exponents
    in_table_units = solver.unit**2 if objective == "squared" else 1
    return replace(fit, intervals=intervals, objective=fit.objective * in_table_units)


def fit_coupled(
    N: ArrayLike,
    D: ArrayLike,
    loss: ArrayLike,
    *,
    resamples: int = 4000,
    groups: ArrayLike | None = None,
    seed: int = 0,
) -> CoupledFit:
    """L = E + (A/N^α + B/D^β)^k by the Huber loss of log residuals. The arguments are `fit_surface`'s."""
    N, D, loss = checked_columns(N=N, D=D, loss=loss)
    check_resamples(resamples, seed)
    if loss.size < len(CoupledLaw.bounds):
        raise InputError(f"The coupled law has six constants and needs as many runs, not {loss.size}.")
    law = CoupledLaw(**fit_surface(N, D, loss, resamples=0).values)
    solver = FormSolver(law, law.bounds, (N, D), loss)
    codes = None if groups is None else group_codes(groups, loss.size)
    return fit_at(CoupledFit, solver, solver.nearest_optimum()[None], codes, resamples, seed)


def fit_trend(
    x: ArrayLike, loss: ArrayLike, *, resamples: int = 4000, seed: int = 0, E: float | None = None
) -> Trend:
    """L = E + A·x^−α with intervals, fitted as the surface is: by the Huber loss of ln L.

    `fit_power_law` measures its residuals in ln(L − E), where a lower floor shrinks them all, so
    under much noise it leans towards E = 0. This does not. `E` holds the floor fixed.
    """
    x, loss = checked_columns(x=x, loss=loss)
    check_resamples(resamples, seed)
    solver = SurfaceSolver(x, None, loss, "huber", tied=True, floor=E)
    best = solver.optimum()
    _, found = bootstrap(solver, best[None], None, resamples, seed)
    samples = {name: values for name, values in found.items() if name in OneVariableLaw.bounds}
    law = OneVariableLaw(*(float(solver.values(best)[name]) for name in OneVariableLaw.bounds))
    return Trend(law=law, intervals=intervals_of(samples), samples=samples, points={"x": x, "loss": loss})


def design_fault(N: Floats, D: Floats, *, tied: bool = False) -> str | None:
    """Why no losses at these N and D could identify the exponent, if so."""
    x, y = np.log(N), np.log(D)
    for values, name in (x, "model sizes"), (y, "token counts"):
        low, high = values.min(), values.max()
        if high - low < UNVARIED:
            return f"all runs have the same {name[:-1]}"
        if not tied and not ((values > low + 0.01) & (values < high - 0.01)).any():
            return f"there are only two {name}, and a power law needs three"
    x, y = x - x.sum() / x.size, y - y.sum() / y.size
    slope = (x @ y) / (x @ x)
    if np.abs(y - slope * x).max() >= OFF_LINE:
        return None
    if abs(slope - 1) < 0.05:
        return f"every run has about {np.median(D / N):.3g} tokens per parameter"
    if abs(slope + 1) < 0.15:
        return "every run has the same budget"
    return "tokens follow from size in every run"


def surface_of(rows: pd.DataFrame, options: FitOptions) -> SurfaceFit:
    """A table's surface, unless its design cannot give one."""
    N, D, _, loss = measures(rows)
    needed = FEWEST_ROWS - options.tied - (options.E is not None)
    cells = count_pairs(N, D)
    if cells < needed:
        raise InputError(
            f"A surface needs {needed} different pairs of size and tokens; this table has {cells}."
        )
    fault = design_fault(N, D, tied=options.tied)
    if fault:
        raise Unidentified(
            f"The split between parameters and tokens cannot be identified: {fault}. "
            "Train three sizes or more at each of several budgets."
        )
    return _refit(options)(
        N, D, loss, groups=resampling_groups(rows), resamples=options.resamples, seed=options.seed
    )


def _refit(options: FitOptions) -> Callable[..., SurfaceFit]:
    return partial(fit_surface, resamples=0, objective=options.objective, tied=options.tied, E=options.E)


def trends_of(frame: pd.DataFrame, options: FitOptions) -> dict[str, Trend]:
    """L(N), L(D) and L(C), each through the losses that nothing smaller has beaten."""
    trends = {}
    loss = frame["loss"].to_numpy(dtype=np.float64)
    for name in "params", "tokens", "flops":
        x = frame[name].to_numpy(dtype=np.float64)
        if np.isnan(x).any():
            continue
        best = np.array([rows[loss[rows].argmin()] for rows in group_budgets(x)], dtype=np.int64)
        best = best[loss[best] <= np.minimum.accumulate(loss[best])]
        best = best[:: 1 + best.size // _TREND_POINTS]
        if best.size >= 3 and loss[best[-1]] < loss[best[0]]:
            resamples = min(options.resamples, _TREND_RESAMPLES)
            floor = options.E if name == "flops" else None  # the other two level off above E
            with suppress(InputError):  # values that cannot be counts
                trends[name] = fit_trend(x[best], loss[best], resamples=resamples, seed=options.seed, E=floor)
    return trends


def diagnose(runs: Runs, surface: SurfaceFit | None) -> Diagnostics:
    noise = seed_noise(final_rows(runs.plain_rows))
    if surface is None:
        return Diagnostics(seed_noise=noise)
    N, D, C, loss = measures(runs.plain_rows)
    residuals = np.log(loss / surface.law.loss(N, D))
    far_budget = COMPARED_AT * float(C.max())
    return Diagnostics(
        residual=float(np.sqrt(np.mean(residuals**2))),
        outliers=outliers(runs.plain_rows, residuals),
        seed_noise=noise,
        backtest=size_stability(runs, surface, far_budget),
        sensitivity=sensitivity(runs, surface, far_budget),
    )


def size_stability(
    runs: Runs, fit: SurfaceFit, flops: float, below: float | None = None
) -> SizeStability | None:
    """Refit to the runs under `below` FLOPs; score its losses above, and its best size at `flops`.

    By default the largest budgets, about a third of the rows, are held out. None where the rest cannot
    identify a surface.
    """
    N, D, C, loss = measures(runs.plain_rows)
    if below is None:
        starts = np.array([C[rows[0]] for rows in group_budgets(C)])
        below = float(starts[np.abs(np.sort(C).searchsorted(starts) - 2 / 3 * C.size).argmin()])
    kept = below > C
    if kept.all() or kept.sum() < FEWEST_ROWS or design_fault(N[kept], D[kept]):
        return None
    early = _refit(runs.options)(N[kept], D[kept], loss[kept])
    test = back_test(runs.plain_rows, C, [N, D], kept, np.flatnonzero(~kept), early.law, most=None)
    return SizeStability(
        below=below,
        rows=len(test.runs),
        loss_error=test.error,
        worst_loss_error=max(test.errors),
        flops=flops,
        params=float(early.law.best_size(flops, runs.cost)),
        params_from_all=float(fit.law.best_size(flops, runs.cost)),
    )


def sensitivity(runs: Runs, fit: SurfaceFit, flops: float) -> Sensitivity:
    """The answer under the other objectives, and without the 2% of rows that fit worst."""
    N, D, _, loss = measures(runs.plain_rows)
    refit, cost = _refit(runs.options), runs.cost
    fits = {"as fitted": fit}
    for objective, name in OBJECTIVE_NAMES.items():
        if objective != runs.options.objective:
            fits[name] = refit(N, D, loss, objective=objective)
    residuals = np.log(loss / fit.law.loss(N, D))
    worst = math.ceil(0.02 * loss.size)
    kept = np.sort(np.abs(residuals).argsort(kind="stable")[:-worst])
    if kept.size >= FEWEST_ROWS and not design_fault(N[kept], D[kept]):
        name = f"without the {worst} worst rows" if worst > 1 else "without the worst row"
        fits[name] = refit(N[kept], D[kept], loss[kept])
    variants = []
    for name, surface in fits.items():
        a = surface.law.frontier_line(cost.scale, cost.power)["a"]
        size = float(surface.law.best_size(flops, cost))
        variants.append(
            Variant(name=name, a=a, params=size, tokens_per_param=flops / float(cost(size)) / size)
        )
    return Sensitivity(flops=flops, variants=tuple(variants))
