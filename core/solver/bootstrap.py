"""The bootstrap, for a law of any form: what to redraw, and the refits."""

import logging
import math
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from ..arrays import Floats, Ints, Samples
from ..jit.threads import in_parallel
from .estimates import OUTLIER_SIGMAS, Resampling, SolvedFit, intervals_of, robust_scale

logger = logging.getLogger(__name__)
Fit = TypeVar("Fit", bound=SolvedFit)

HUBER_DELTA = 1e-3
MANY_ROWS = 50  # from here on rows are resampled; fewer get fresh noise
FEWEST_RUNS = 5  # a law bends to the offsets of fewer, and resampling them covers far under 95%
EXACT, CLOSE = 1e-13, 1e-7  # tolerances: of a fit, and of a resample


class Variation(NamedTuple):
    """What start i is fitted to: `targets[i]`, or `draws` groups drawn with `keys[i]`, or else the rows."""

    targets: Floats = np.empty((0, 0))
    groups: Ints = np.empty(0, dtype=np.int64)
    keys: Ints = np.empty(0, dtype=np.int64)
    draws: int = 0


class Solver(Protocol):
    """A form and a table. A point holds the constants in the solver's own units, then the objective."""

    log_loss: Floats  # of each row
    free: int  # constants
    delta: float  # where the Huber loss turns straight

    def linearise(self, point: Floats) -> tuple[Floats, Floats]:
        """The fitted ln loss of each row, and its derivatives in the free constants."""

    def targets(self, log_loss: Floats) -> Floats:
        """Losses as `descend` takes them."""

    def descend(self, points: Floats, tolerance: float, variation: Variation) -> None:
        """Move each point to the nearest optimum."""

    def values(self, point: Floats) -> Samples:
        """The constants at a point, or at a column of them."""

    def law_at(self, point: Floats) -> Any: ...

    def on_bound(self, point: Floats) -> tuple[str, ...]: ...


def fit_at(
    kind: type[Fit],
    solver: Solver,
    optima: Floats,
    groups: Ints | None,
    resamples: int,
    seed: int,
    **own: Any,
) -> Fit:
    """The fit at the first of `optima`, with its resamples. `own` are the further fields of its `kind`."""
    resampling, samples = bootstrap(solver, optima, groups, resamples, seed)
    best = optima[0]
    return kind(
        law=solver.law_at(best),
        objective=float(best[-1]),
        on_bound=solver.on_bound(best),
        resampling=resampling,
        intervals=intervals_of(samples),
        samples=samples,
        **own,
    )


def bootstrap(
    solver: Solver, optima: Floats, groups: Ints | None, count: int, seed: int
) -> tuple[Resampling | None, Samples]:
    """Refits that start from each of `optima` in turn; none where nothing shows how large the noise is.

    `groups` numbers each row's run.
    """
    n = solver.log_loss.size
    runs = n if groups is None else int(groups.max()) + 1
    how: Resampling = "rows" if n >= MANY_ROWS else "noise"
    enough = n > solver.free
    if runs < n:
        how, enough = "runs", runs >= FEWEST_RUNS
    if not (count and enough):
        return None, {}
    rng = np.random.default_rng(seed)
    if how == "noise":
        variation = Variation(targets=solver.targets(_with_fresh_noise(solver, optima[0], count, rng)))
    elif how == "runs" and groups is not None:
        variation = Variation(groups=groups, keys=rng.integers(2**63, size=count), draws=runs)
    else:
        # A resample holds fewer distinct rows than the table, which overstates the spread by an amount
        # that grows with constants over rows. A few more draws undo that (see bench/coverage.py).
        keys = rng.integers(2**63, size=count)
        variation = Variation(groups=np.arange(n), keys=keys, draws=n + 3 * solver.free)
    if n * count > 1e8:
        logger.info(f"Refitting {n:,} rows {count:,} times for the intervals. Fewer resamples are quicker.")
    points = optima[np.arange(count) % len(optima)]

    def refit(start: int, stop: int) -> None:
        part = variation._replace(targets=variation.targets[start:stop], keys=variation.keys[start:stop])
        solver.descend(points[start:stop], CLOSE, part)

    in_parallel(refit, count, grain=1 + 30_000 // (n + 50))
    return how, solver.values(points.T)


def _with_fresh_noise(solver: Solver, best: Floats, count: int, rng: np.random.Generator) -> Floats:
    """A dozen residuals give only a rough idea of the noise, so every resample first draws a noise level that
    could have left them, and then the noise itself. This is what widens a normal interval into Student's.
    """
    fitted, jacobian = solver.linearise(best)
    residuals = solver.log_loss - fitted
    if solver.delta < math.inf:  # an outlier that does not move the fit should not widen it
        limit = OUTLIER_SIGMAS * max(robust_scale(residuals, solver.free), HUBER_DELTA)
        residuals = residuals.clip(-limit, limit)
    noise: Floats = draw_noise(residuals, jacobian, solver.delta, count, rng).clip(-5, 5)
    return fitted + noise


def exceeds(squares: float, dof: float, noise_squares: float, noise_dof: float) -> bool:
    """Whether one sum of squares is clearly more than another's noise explains: an F test, near 5%."""
    if dof <= 0 or noise_dof <= 0:
        return False
    dof = max(dof, 1)
    allowed = math.exp(1.645 * math.sqrt(2 / dof + 2 / noise_dof) + 1 / noise_dof - 1 / dof)
    return squares / dof > allowed * noise_squares / noise_dof


def draw_levels(squares: float, dof: float, count: int, rng: np.random.Generator) -> Floats:
    """Standard deviations that could have left this sum of squares on these degrees of freedom."""
    return np.sqrt(squares / rng.chisquare(dof, count))


def draw_noise(
    residuals: Floats, jacobian: Floats, delta: float, count: int, rng: np.random.Generator
) -> Floats:
    """`count` vectors of noise like that behind the residuals of a Huber fit with this Jacobian."""
    n, fitted = jacobian.shape
    left = residuals - jacobian @ np.linalg.lstsq(jacobian, residuals)[0]
    dof = n - fitted
    seen = math.sqrt(left @ left / (dof + 1))  # with the 1, bench/coverage.py centres on 95%
    # A Huber fit strays from the least-squares one by an amount that the residuals already show.
    # Only the rest of its variance is in doubt.
    doubtful = _efficiency(delta / (seen + 1e-300))
    levels = seen * np.sqrt(doubtful * draw_levels(dof, dof, count, rng) ** 2 + 1 - doubtful)
    noise: Floats = levels[:, None] * rng.standard_normal((count, n))
    return noise


def _efficiency(k: float) -> float:
    """The variance of least squares over that of a Huber fit, for normal noise and δ = k·σ."""
    k = min(k, 10.0)
    inside = math.erf(k / math.sqrt(2))
    density = math.exp(-k * k / 2) / math.sqrt(2 * math.pi)
    return inside**2 / (inside - 2 * k * density + k * k * (1 - inside))
