"""The runs that the others contradict: suspects by a robust fit, each held against the others' forecast."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from ..arrays import Floats, Ints, Mask, count_pairs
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
    lone: Mask  # a run that may have failed, or may be the only one to show a bend
    arguable: Mask  # rows that the interval must allow to be right, and to be wrong


class _Misses(NamedTuple):
    """Of some rows, by the forecast of the others. The other rows have none."""

    errors: Floats  # in ln loss
    reaches: Floats  # each error as a share of the way to that end of the interval
    is_far: Mask
    scatter_is_known: bool


def judge(problem: Problem, fit_without: Callable[[Mask], Fit]) -> Verdict:
    """A run's checkpoints go or stay together, but for those that are far out by themselves."""
    far_out, steering = find_suspects(problem)
    lone, nobody = _lone_run(problem), np.zeros(problem.loss.size, dtype=bool)
    steering = steering & ~lone
    contradicted, arguable = far_out, nobody

    with suppress(InputError):  # the others may be too few to judge by
        if (far_out | steering).any():
            misses = _misses(problem, far_out | steering, fit_without)
            is_out = misses.is_far & (misses.reaches > (1 / 2 if misses.scatter_is_known else 1))
            contradicted = (far_out & is_out) | _if_most(steering, is_out)
            if not misses.scatter_is_known:
                arguable = _if_most(steering & contradicted, abs(misses.errors) < CONSTANTS.most_scatter)

    with suppress(InputError):
        if lone.any() and np.sum(~(contradicted | lone)) > len(problem.free):
            misses = _misses(problem, contradicted | lone, fit_without)
            # Leaving it out costs little, since the interval holds both readings.
            is_out = (misses.reaches > 1) | (misses.is_far & (misses.reaches > 1 / 2))
            contradicted = contradicted | _if_most(lone, is_out)
            is_off = _if_most(lone, misses.reaches > 1 / 2).any()
            if is_off and abs(misses.errors[lone]).max() < CONSTANTS.gross_error:
                return Verdict(contradicted, lone, arguable | lone)
    return Verdict(contradicted, nobody, arguable)


def _if_most(run: Mask, holds: Mask) -> Mask:
    """All the rows of a run, if something holds for most of them."""
    rows: Mask = run & (2 * np.sum(run & holds) > run.sum())
    return rows


def _misses(problem: Problem, held: Mask, fit_without: Callable[[Mask], Fit]) -> _Misses:
    fit = fit_without(held)
    others, inputs = fit.forecast(_JUDGING_DRAWS, 0), [x[held] for x in problem.inputs]
    expected, (low, high) = others.loss(*inputs), others.loss_interval(*inputs)
    errors, reaches = np.zeros((2, held.size))
    errors[held] = np.log((problem.loss[held] + (problem.known_floor or 0)) / expected)
    reaches[held] = errors[held] / np.log(np.where(errors[held] < 0, low, high) / expected)

    # Seeds show noise, but only different models show how well the law fits.
    models, constants = count_pairs(fit.problem.inputs[0], fit.problem.inputs[-1]), len(problem.free)
    least = CONSTANTS.contradiction if models > constants else CONSTANTS.most_scatter
    is_far = abs(errors) > max(least, OUTLIER_SIGMAS * fit.own.misfit)
    return _Misses(errors, reaches, is_far, scatter_is_known=models >= 2 * constants)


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
