"""The runs that stand out from those around them, by a fit that no single run can steer."""

from typing import NamedTuple

import numpy as np

from ..arrays import Floats, Ints
from ..solver.estimates import OUTLIER_SIGMAS, robust_scale
from .law import best_loss
from .priors import CONSTANTS
from .problem import Problem, best_so_far

_WEIGHTIEST = 16  # runs, among which one may steer the forecast without being far out


class Suspects(NamedTuple):
    """By their positions."""

    far_out: list[int]
    steering: list[int]  # the one, if any, that is less far out but would pull the forecast most


def find_suspects(problem: Problem) -> Suspects:
    """The runs that lie off a robust law, in a way that their nearest neighbours do not.

    Neighbours share the misfit of a wrong form, and do not share a bad seed or a typing slip.
    """
    if problem.loss.size <= CONSTANTS.neighbours + 1:
        return Suspects([], [])
    problem = problem.centred
    near_best = CONSTANTS.weight(np.ones(problem.loss.size), _above_runner_up(problem))
    weights = near_best / CONSTANTS.scatter**2
    law = problem.solve(problem.usual, weights, delta=CONSTANTS.scatter).law
    residuals = problem.residuals(law)
    scatter = robust_scale(residuals, len(problem.free))
    shows_scatter = problem.degrees_of_freedom >= 2
    if shows_scatter and not scatter < CONSTANTS.most_scatter:  # the law is at fault, and not the runs
        return Suspects([], [])

    # The law is loose high on the walls of a valley.
    uncentred = law.uncentred([1.0] * len(problem.inputs), 1.0)
    excess = np.log(uncentred.loss(*problem.inputs) / best_loss(uncentred, problem.compute))
    spread = np.hypot(scatter if shows_scatter else 0, CONSTANTS.excess_error * excess / 2)
    least = CONSTANTS.contradiction if shows_scatter else CONSTANTS.gross_error
    far = np.flatnonzero(abs(residuals) > np.maximum(least, OUTLIER_SIGMAS * spread))
    far = far[_off_neighbours(problem, residuals, far) > CONSTANTS.unshared * abs(residuals[far])]
    if not shows_scatter:
        return Suspects(far.tolist(), [])

    weights = CONSTANTS.weight(problem.compute, excess)
    weighty = np.setdiff1d(weights.argsort()[-_WEIGHTIEST:], far)
    off = _off_neighbours(problem, residuals, weighty)
    pulls = np.where(off > CONSTANTS.contradiction / 2, weights[weighty] * off**2, 0)
    return Suspects(far.tolist(), [int(weighty[pulls.argmax()])] if pulls.any() else [])


def _off_neighbours(problem: Problem, residuals: Floats, rows: Ints) -> Floats:
    """How far the residuals of these rows are from those of the runs nearest to them in N and D."""
    places = np.log(problem.inputs)
    distances = ((places[:, rows, None] - places[:, None, :]) ** 2).sum(axis=0)
    distances[np.arange(rows.size), rows] = np.inf
    nearest = np.argpartition(distances, CONSTANTS.neighbours)[:, : CONSTANTS.neighbours]
    off: Floats = abs(residuals[rows] - np.median(residuals[nearest], axis=1))
    return off


def _above_runner_up(problem: Problem) -> Floats:
    """How far each ln loss is above the best for no more compute, without the best run of all.

    One loss that is far too low would otherwise make every larger run look poor.
    """
    compute, loss = problem.compute, problem.loss
    records = loss == best_so_far(compute, loss)
    above: Floats = np.log(loss / best_so_far(compute, np.where(records, np.inf, loss))).clip(0)
    return above
