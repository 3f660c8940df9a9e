"""The fit behind tuning.py: each model's best settings from its trials, and a power law through those.

The single best trial is mostly luck: the bottom is flat, and the grid is coarse. So ln loss is fitted
as a bowl in the settings' logarithms. Each point has its own bottom, and all share the bowl's shape,
whose cubic terms let a rate that is too high cost more than one that is too low.
"""

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from ..arrays import Floats, Interval, Ints

NEAR_BEST = 0.0025  # of the loss
_NEAR, _WIDEST = 0.01, 0.05  # in ln loss: the trials that count lie about this far above the best, or less
_NOISE_WIDTHS, _NOISIEST = 8, 0.1  # or this many times the noise, up to a limit
_DIVERGED = 0.25
_BEYOND = 0.7  # e-folds past the last value tried, at most, that a bottom is put
# Weak priors, for directions that a grid leaves open: the mean and the spread of a curvature, the spread
# of a cubic term, and that of a slope.
_CURVATURE, _CURVATURE_SPREAD, _CUBIC_SPREAD, _SLOPE_SPREAD = 0.008, 0.02, 0.005, 0.1
# The exponents in N and D that are expected, and their spreads. They are wide enough for runs to overrule
# them, and decide only what the runs cannot, as when tokens follow from size.
PRIORS = {
    "lr": ((-0.25, 0.0), (0.4, 0.3)),
    "batch_size": ((0.0, 0.4), (0.2, 0.3)),
    "weight_decay": ((0.0, 0.0), (0.5, 0.5)),
}
# Standard deviations of a setting's logarithm: of an optimum about the law, of one at the edge of its
# grid, and for each e-fold of N or D beyond the trials.
_USUAL_SCATTER, _EDGE, _REACH = 0.15, 0.5, 0.05
_COARSE, _FINE_SPACING = 0.45, 0.8  # and for each e-fold by which a grid is coarser than this
_PRIOR_POINTS = 3  # what the usual scatter counts as


@dataclass(frozen=True)
class HyperparameterLaw:
    """The best value of a training setting, as a power law in parameters N and tokens D."""

    coefficient: float
    params_exponent: float
    tokens_exponent: float

    def __call__(self, N: ArrayLike, D: ArrayLike) -> Floats:
        value: Floats = (
            self.coefficient * np.power(N, self.params_exponent) * np.power(D, self.tokens_exponent)
        )
        return value


@dataclass(frozen=True, kw_only=True)
class Optimum:
    params: float
    tokens: float
    value: float
    edge: int  # 1 where the best trial had the highest value tried, −1 the lowest, else 0


@dataclass(frozen=True, kw_only=True, eq=False)
class HyperparameterFit(HyperparameterLaw):
    column: str  # of the table
    covariance: list[list[float]] = field(repr=False)  # of ln coefficient and the two exponents
    scatter: float  # of the optima's logarithms about the law
    near_best: Interval | None  # the multiples of the best value that cost under 0.25% of the loss
    spacing: float  # between the logarithms of the values tried
    assumed: bool  # whether the trials leave an exponent to its prior
    optima: tuple[Optimum, ...] = field(repr=False)

    def interval(self, N: ArrayLike, D: ArrayLike) -> tuple[Floats, Floats]:
        """For the best value of one model. It is meant to hold 95%, which only simulations have checked."""
        logs = np.stack(np.broadcast_arrays(1.0, np.log(N), np.log(D)), axis=-1)
        tried = np.log([(x.params, x.tokens) for x in self.optima])
        beyond = logs[..., 1:] - logs[..., 1:].clip(tried.min(axis=0), tried.max(axis=0))
        # Grids that are coarse, or all stop short on one side, share their error.
        coarse = _COARSE * max(self.spacing - _FINE_SPACING, 0)
        shared = np.hypot(coarse, _EDGE * np.mean([x.edge for x in self.optima]))
        variance = ((logs @ self.covariance) * logs).sum(axis=-1) + self.scatter**2 + shared**2
        width = np.exp(2 * np.sqrt(variance + _REACH**2 * (beyond**2).sum(axis=-1)))
        return self(N, D) / width, self(N, D) * width


def fit_hyperparameter(
    setting: str, column: str, optima: tuple[Optimum, ...], near_best: Interval | None, spacing: float
) -> HyperparameterFit:
    logs, y = np.log([(x.params, x.tokens) for x in optima]), np.log([x.value for x in optima])
    centre, inside = logs.mean(axis=0), np.array([not x.edge for x in optima])
    design = np.column_stack([np.ones(len(y)), logs - centre])
    expected, precision = np.append(0, PRIORS[setting][0]), np.append(0, np.power(PRIORS[setting][1], -2))
    scatter, trust = _USUAL_SCATTER, np.ones(len(y))
    for _ in range(10):
        variances = scatter**2 + _EDGE**2 * ~inside
        weighted = design.T * trust / variances
        covariance = np.linalg.inv(weighted @ design + np.diag(precision))
        solution = covariance @ (weighted @ y + precision * expected)
        errors = (y - design @ solution) / np.sqrt(variances)
        trust = 2 / np.maximum(abs(errors), 2)  # Huber's weights, for a point whose trials went wrong
        spare = inside @ (1 - np.einsum("pi,ij,jp->p", design, covariance, weighted))
        squares = scatter**2 * inside @ (trust * errors**2) + _PRIOR_POINTS * _USUAL_SCATTER**2
        scatter = math.sqrt(squares / (spare + _PRIOR_POINTS))
    left_to_prior = np.linalg.eigvals(covariance * precision).real.max()
    uncentre = np.vstack([[1, *-centre], np.eye(3)[1:]])
    intercept, *exponents = (uncentre @ solution).tolist()
    return HyperparameterFit(
        math.exp(intercept),
        *exponents,
        column=column,
        covariance=(uncentre @ covariance @ uncentre.T).tolist(),
        scatter=scatter,
        near_best=near_best,
        spacing=spacing,
        assumed=bool(left_to_prior > 0.5),
        optima=optima,
    )


@dataclass(frozen=True)
class Optima:
    """Arrays have a row for each point and a column for each setting, in logarithms."""

    best: Floats  # NaN where the point tried one value only
    edge: Ints  # 1 where the best trial had the highest value tried, −1 the lowest, else 0
    near_best: Floats  # for each setting, the steps down and up that cost NEAR_BEST; NaN without a bowl


def find_optima(point: Ints, x: Floats, loss: Floats) -> Optima:
    """`point` is sorted, counts from 0, and has a finite loss under each number. `x` is trials × settings."""
    starts, count = np.flatnonzero(np.diff(point, prepend=-1)), x.shape[1]
    gap = np.log(loss / np.minimum.reduceat(loss, starts)[point])
    sound, order = gap < _DIVERGED, np.lexsort((gap, point))
    least, most = np.minimum.reduceat(x, starts), np.maximum.reduceat(x, starts)
    winner = x[order[starts]]
    edge = (winner == most).astype(np.int64) - (winner == least)
    # Past a value that diverged there is no bottom to look for.
    low = np.minimum.reduceat(np.where(sound[:, None], x, np.inf), starts) - _BEYOND * (edge < 0)
    high = np.maximum.reduceat(np.where(sound[:, None], x, -np.inf), starts) + _BEYOND * (edge > 0)

    # A coarse grid has no trials very near its best, and then those around it must do.
    neighbours = np.minimum(2 * count + (count > 1), np.add.reduceat(sound.astype(np.int64), starts) - 1)
    reach = gap[order[starts + neighbours]].clip(_NEAR, _WIDEST)[point]
    gap, noise = np.where(sound, gap, 0.0), 0.0
    close = sound * np.exp(-gap / NEAR_BEST)
    best = start = np.add.reduceat(close[:, None] * x, starts) / np.add.reduceat(close, starts)[:, None]
    for _ in range(10):
        scale = np.maximum(reach, min(_NOISE_WIDTHS * noise, _NOISIEST))
        weights = sound / (1 + (gap / scale) ** 2) ** 3 / (0.1 * scale) ** 2
        slopes, curvature, cubic, noise = _bowl(x - best[point], gap, weights, starts)
        if np.linalg.eigvalsh(curvature)[0] <= 1e-4:  # the trials near the best are all there is to go by
            best, near_best = start, np.full((count, 2), np.nan)
            continue
        best = (best - np.linalg.solve(curvature, slopes.T).T.clip(-_BEYOND, _BEYOND)).clip(low, high)
        near_best = _near_best(np.diag(curvature), cubic)
    return Optima(np.where(most > least, best, np.nan), edge, near_best)


def _bowl(z: Floats, gap: Floats, weights: Floats, starts: Ints) -> tuple[Floats, Floats, Floats, float]:
    """Each point's slopes at z = 0, the shared curvature and cubic terms, and the noise about them."""
    count = z.shape[1]
    i, j = np.triu_indices(count)
    own = np.column_stack([np.ones(len(z)), z])
    shared = np.column_stack([z[:, i] * z[:, j] / (1 + (i == j)), z**3, gap])
    # Each point's own level and slopes are eliminated first, which leaves a small system of shared terms.
    weighted = (own * weights[:, None])[:, :, None]
    prior = np.diag([0, *[_SLOPE_SPREAD**-2] * count])
    across = np.add.reduceat(weighted * shared[:, None], starts)
    solved = np.linalg.solve(np.add.reduceat(weighted * own[:, None], starts) + prior, across)
    normal = (shared * weights[:, None]).T @ shared - np.einsum("pki,pkj->ij", across, solved)
    precision = np.append(np.full(len(i), _CURVATURE_SPREAD**-2), np.full(count, _CUBIC_SPREAD**-2))
    expected = np.append(_CURVATURE * (i == j), np.zeros(count))
    terms = np.linalg.solve(normal[:-1, :-1] + np.diag(precision), normal[:-1, -1] + precision * expected)
    curvature = np.empty((count, count))
    curvature[i, j] = curvature[j, i] = terms[: len(i)]
    left = np.append(-terms, 1)
    noise = float(np.sqrt(abs(left @ normal @ left) / weights.sum()))
    return solved[:, 1:] @ left, curvature, terms[len(i) :], noise


def _near_best(curvature: Floats, cubic: Floats) -> Floats:
    """Where the bowl has risen by NEAR_BEST. A cubic turns over, so it may only halve the curvature."""
    curvature, cubic, sides = curvature[:, None], cubic[:, None], np.array([-1.0, 1.0])
    steps = sides * np.sqrt(2 * NEAR_BEST / curvature)
    for _ in range(20):
        steps = sides * np.sqrt(2 * NEAR_BEST / np.maximum(curvature + 2 * cubic * steps, curvature / 2))
    return np.asarray(steps)
