"""The repeated-data law of Muennighoff et al. 2023: two decay constants on top of a fixed surface."""

import math

import numpy as np
from numpy.typing import ArrayLike

from ..errors import InputError
from ..law import PRESETS, Floats, Law, RepeatedLaw
from .inputs import check_resamples, columns
from .problem import HUBER_DELTA
from .results import ONE_EPOCH, RepeatedFit, RepeatedRival, Samples, SurfaceFit, intervals_of

NAMES = ("rd_star", "rn_star")
BOUNDS = (math.log(1e-2), math.log(1e4))
MAX_RESAMPLES = 400  # plain NumPy does these refits
_LEVEL = 0.005  # optima whose objectives are this close cannot be told apart
_PUBLISHED = np.log([[RepeatedLaw.rd_star], [RepeatedLaw.rn_star]])
_GRID_ROWS = 1000
_BATCH = 200_000  # resamples × rows in one array


def fit_repeated(
    N: ArrayLike,
    D: ArrayLike,
    U: ArrayLike,
    loss: ArrayLike,
    *,
    base: str | Law | SurfaceFit = "muennighoff",
    resamples: int = MAX_RESAMPLES,
    seed: int = 0,
) -> RepeatedFit:
    """R*_D and R*_N by the Huber loss of log residuals, for runs of D tokens drawn from U unique ones.

    `base` is the surface for fresh data: a preset's name, a law, or a fit to runs that repeat
    nothing, whose own resamples then widen the intervals. Rows are resampled, 400 times at most.

    The objective is very flat. Of optima within 0.5% of the lowest, the one nearest the published
    constants is the fit, and the rest are its `rivals`.
    """
    N, D, U, loss = columns(N=N, D=D, U=U, loss=loss)
    check_resamples(resamples, seed)
    if np.count_nonzero(D > ONE_EPOCH * U) < 3:
        raise InputError("The repeated-data law needs three runs or more that repeat their data.")
    if isinstance(base, str) and base not in PRESETS:
        raise InputError(f"There is no law named {base!r}. The presets are {', '.join(PRESETS)}.")
    law = PRESETS[base] if isinstance(base, str) else base if isinstance(base, Law) else base.law
    runs = np.stack([N, D, U, np.log(loss)])

    axis = np.linspace(*BOUNDS, 15)
    grid = np.stack(np.meshgrid(axis, axis)).reshape(2, -1)
    scores = _huber(_residuals(law, grid, runs[:, :: 1 + N.size // _GRID_ROWS])).sum(axis=1)
    starts = np.hstack([_PUBLISHED, grid[:, scores.argsort()[:3]]])
    points, objectives = _descend(law, starts, runs, np.ones(N.size), 1e-12)
    optima: list[int] = []
    for i in np.abs(points - _PUBLISHED).sum(axis=0).argsort():
        new = all(np.abs(points[:, i] - points[:, j]).max() > 1 for j in optima)
        if new and objectives[i] <= (1 + _LEVEL) * objectives.min():
            optima.append(i)
    points, objectives = points[:, optima], objectives[optima]
    best = points[:, 0]
    base_name = base if isinstance(base, str) else "given" if isinstance(base, Law) else "fitted"

    count = min(resamples, MAX_RESAMPLES)
    bases = base.samples if isinstance(base, SurfaceFit) else {}
    bases = {name: np.resize(values, count) for name, values in bases.items()}
    samples: Samples = {}
    if count:
        rng, size, found = np.random.default_rng(seed), 1 + _BATCH // N.size, []
        for start in range(0, count, size):
            batch = min(size, count - start)
            weights = rng.multinomial(N.size, np.full(N.size, 1 / N.size), batch).astype(np.float64)
            varied = Law(**{k: v[start : start + batch, None] for k, v in bases.items()}) if bases else law  # type: ignore[arg-type]
            starts = points[:, np.arange(start, start + batch) % len(optima)]
            found.append(_descend(varied, starts, runs, weights, 1e-5)[0])
        samples = dict(zip(NAMES, np.exp(np.concatenate(found, axis=1)), strict=True))
    return RepeatedFit(
        law=RepeatedLaw(law, *np.exp(best).tolist()),
        objective=float(objectives[0]),
        base_name=base_name,
        rivals=tuple(
            RepeatedRival(rd_star, rn_star, objective, base_name)
            for rd_star, rn_star, objective in np.vstack([np.exp(points), objectives]).T[1:].tolist()
        ),
        intervals=intervals_of(samples),
        on_bound=tuple(name for name, value in zip(NAMES, best, strict=True) if value in BOUNDS),
        samples=samples | bases if samples else {},
    )


def _huber(residuals: Floats) -> Floats:
    size = np.abs(residuals)
    inside = np.minimum(size, HUBER_DELTA)
    return inside * (size - inside / 2)


def _residuals(base: Law, points: Floats, runs: Floats) -> Floats:
    """One line of log residuals for each column of `points`, which holds ln R*_D and ln R*_N."""
    N, D, U, target = runs
    residuals: Floats = np.log(RepeatedLaw(base, *np.exp(points)[..., None]).loss(N, D, U)) - target
    return residuals


def _descend(
    base: Law, points: Floats, runs: Floats, weights: Floats, tolerance: float
) -> tuple[Floats, Floats]:
    """Reweighted Gauss-Newton from every column of `points` at once. Steps grow while they pay."""
    residuals = _residuals(base, points, runs)
    objectives = (weights * _huber(residuals)).sum(axis=1)
    stretch = np.ones(points.shape[1])
    for _ in range(500):
        nudged = [_residuals(base, points + 1e-6 * nudge[:, None], runs) for nudge in np.eye(2)]
        jacobian = (np.stack(nudged, axis=1) - residuals[:, None]) / 1e-6
        pulled = jacobian * (weights * HUBER_DELTA / np.maximum(np.abs(residuals), HUBER_DELTA))[:, None]
        hessian = pulled @ jacobian.swapaxes(1, 2) + 1e-12 * np.eye(2)
        gradient = pulled @ residuals[..., None]
        # A constant that presses against its bound is held there.
        held = np.where(gradient[..., 0] > 0, BOUNDS[0] >= points.T, BOUNDS[1] <= points.T)
        step = -np.linalg.solve(hessian + 1e12 * held[..., None] * np.eye(2), gradient)
        if np.quantile(-(step * gradient).sum(axis=(1, 2)) / (objectives + 1e-20), 0.99) < tolerance:
            break
        trial = (points + stretch * step[..., 0].T.clip(-2, 2)).clip(*BOUNDS)
        trial_residuals = _residuals(base, trial, runs)
        reached = (weights * _huber(trial_residuals)).sum(axis=1)
        better = reached < objectives
        points, objectives = np.where(better, trial, points), np.minimum(reached, objectives)
        residuals = np.where(better[:, None], trial_residuals, residuals)
        stretch *= np.where(better, 1.6, 0.3)
    return points, objectives
