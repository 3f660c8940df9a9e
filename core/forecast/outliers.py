"""The runs that the others contradict: suspects by a robust fit, each held against the others' forecast."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..arrays import Floats, Ints, Mask
from ..errors import InputError
from ..solver.estimates import OUTLIER_SIGMAS, robust_scale
from .law import best_loss
from .method import Fit
from .priors import CONSTANTS
from .problem import Problem, Solution, best_so_far

_MOST_REFITS = 10  # runs: in a table of no more, each is left out in turn
_WEIGHTIEST = 16  # rows of a longer one, among which one may steer the forecast without being far out
_JUDGING_DRAWS = 200  # whatever the user asks for, so that the same runs are left out


class Verdict(NamedTuple):
    """Each has an entry for every row."""

    contradicted: Mask
    witness: Mask  # of a lone run, which may have failed, or may be the only one to show a bend


def judge(problem: Problem, fit_without: Callable[[Mask], Fit]) -> Verdict:
    far_out, steering = find_suspects(problem)
    lone, nobody = _lone_run(problem), np.zeros(problem.loss.size, dtype=bool)
    if np.sum(~(far_out | steering | lone)) <= len(problem.free):  # too few would be left to judge it
        lone = nobody
    tried = far_out | steering | lone
    if not tried.any():
        return Verdict(nobody, nobody)
    try:
        fit = fit_without(tried)
    except InputError:  # the others are too few to judge by
        return Verdict(far_out, nobody)
    others, inputs = fit.forecast(_JUDGING_DRAWS, 0), [x[tried] for x in problem.inputs]
    expected = others.loss(*inputs)
    errors, reaches = np.zeros((2, tried.size))
    errors[tried] = np.log((problem.loss[tried] + (problem.known_floor or 0)) / expected)
    low, high = others.loss_interval(*inputs)
    # The error as a share of the way to that end of the interval.
    reaches[tried] = errors[tried] / np.log(np.where(errors[tried] < 0, low, high) / expected)

    dof = fit.problem.degrees_of_freedom
    least = CONSTANTS.contradiction if dof > 0 else CONSTANTS.most_scatter
    is_far = abs(errors) > max(least, OUTLIER_SIGMAS * fit.own.misfit)
    # Half of the interval is enough where the scatter is known, or where both readings will be kept.
    contradicted = is_far & (reaches > np.where(lone | (dof > 2), 1 / 2, 1))
    contradicted |= lone & (reaches > 1)
    for run in steering, lone:  # its checkpoints go or stay together
        if run.any():
            contradicted[run & ~far_out] = contradicted[run].mean() > 1 / 2
    is_arguable = lone.any() and abs(errors[lone]).max() < CONSTANTS.gross_error
    return Verdict(contradicted, lone if is_arguable else nobody)


def find_suspects(problem: Problem) -> tuple[Mask, Mask]:
    """The rows that are far out, and those of the one other run that pulls the law most, if it pulls much."""
    far_out = np.zeros(problem.loss.size, dtype=bool)
    if problem.run_count <= CONSTANTS.neighbours:
        return far_out, far_out
    problem = problem.centred

    # A first fit finds the valleys, so that the second can look to their bottoms, where the law is best.
    above_best = np.log(problem.loss / best_so_far(problem.compute, problem.loss))
    weights = 1 / (1 + (above_best / CONSTANTS.gross_error) ** 2)
    robust = _robust_fit(problem, problem.usual, weights)
    uncentred = robust.law.uncentred([1.0] * len(problem.inputs), 1.0)
    excess = np.log(uncentred.loss(*problem.inputs) / best_loss(uncentred, problem.compute))
    if not problem.variable:
        weights = CONSTANTS.weight(weights, excess)
        robust = _robust_fit(problem, robust.law, weights)
    residuals = problem.residuals(robust.law)

    scatter, least = robust_scale(residuals, len(problem.free)), CONSTANTS.contradiction
    if problem.degrees_of_freedom <= 2:  # too few to show their scatter
        scatter, least = 0.0, CONSTANTS.gross_error
    if not scatter < CONSTANTS.most_scatter:  # the law is at fault, and not the runs
        return far_out, far_out
    spread = np.hypot(scatter, CONSTANTS.excess_error * excess / 2)
    far = np.flatnonzero(abs(residuals) > np.maximum(least, OUTLIER_SIGMAS * spread))
    # Neighbours share the misfit of a wrong form, and do not share a bad seed or a typing slip.
    far_out[far] = _off_neighbours(problem, residuals, far) > CONSTANTS.unshared * abs(residuals[far])

    weights = weights * ~far_out
    candidates = np.unique(problem.runs[~far_out])
    if candidates.size > _MOST_REFITS:
        shares = weights * problem.compute
        weighty = shares.argsort()[-_WEIGHTIEST:]
        off = _off_neighbours(problem, residuals, weighty)
        pulls = np.where(off > CONSTANTS.contradiction / 2, shares[weighty] * off**2, 0)
        candidates = np.unique(problem.runs[weighty[pulls > 0][pulls[pulls > 0].argsort()[-2:]]])
    return far_out, _most_pulling(problem, robust.law, weights, candidates)


def _robust_fit(problem: Problem, start: object, weights: Floats) -> Solution:
    return problem.solve(start, weights / CONSTANTS.scatter**2, delta=CONSTANTS.scatter)


def _most_pulling(problem: Problem, law: object, weights: Floats, candidates: Ints) -> Mask:
    """Of the runs that a fit without them misses, the one without which the rest fit best."""
    found, least_objective = np.zeros(weights.size, dtype=bool), np.inf
    for candidate in candidates:
        run = problem.runs == candidate
        without = _robust_fit(problem, law, weights * ~run)
        miss = abs(np.median(problem.residuals(without.law)[run]))
        if miss > CONSTANTS.contradiction / 2 and without.point[-1] < least_objective:
            found, least_objective = run, without.point[-1]
    return found


def _off_neighbours(problem: Problem, residuals: Floats, rows: Ints) -> Floats:
    """How far the residuals of these rows are from those of the other runs nearest to them in N and D."""
    places = np.log(problem.inputs)
    distances = ((places[:, rows, None] - places[:, None, :]) ** 2).sum(axis=0)
    distances[problem.runs[rows, None] == problem.runs] = np.inf
    nearest = np.argpartition(distances, CONSTANTS.neighbours)[:, : CONSTANTS.neighbours]
    off: Floats = abs(residuals[rows] - np.median(residuals[nearest], axis=1))
    return off


def _lone_run(problem: Problem) -> Mask:
    """One of the largest runs, if it is far beyond the others in compute or size, and they can judge it."""
    compute = problem.compute
    if problem.run_count < CONSTANTS.fewest_runs:
        return np.zeros(compute.size, dtype=bool)
    for scale in compute, problem.inputs[0]:
        run: Mask = problem.runs == problem.runs[scale.argmax()]
        is_large = CONSTANTS.lone_lead * compute[run].max() > compute.max()
        if is_large and scale.max() > CONSTANTS.lone_lead * scale[~run].max():
            return run
    return np.zeros(compute.size, dtype=bool)
