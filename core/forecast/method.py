"""The forecast's method: one law through the runs nearest the next, with priors where they cannot decide.

Cheap runs bend towards a floor that larger ones go through, so a plain fit forecasts too high. This minimises

    Σ wᵢ·rᵢ² / σ²  +  Σ ((constant − its prior) / the prior's standard deviation)²

where rᵢ is a run's residual in ln loss, and σ their scatter. The weights wᵢ favour the largest and best
runs. They sum to 1, and not to the number of runs, since the misfit of a wrong form does not average out.
Only where the residuals are pure noise is each wᵢ 1. priors.py has every constant.
"""

import math
from dataclasses import dataclass, replace
from functools import cache
from statistics import NormalDist
from typing import Any

import numpy as np

from ..arrays import Floats, Samples, count_pairs
from ..errors import InputError
from ..models.flops import FlopCount
from ..runs import AHEAD
from ..solver.estimates import SIGMAS_95, band, intervals_of
from .law import Forecast, compute_of
from .priors import CONSTANTS, CentredTrend
from .problem import OwnFit, Problem, Solution

_MOST_PAIRED = 600  # rows, in looking for a pattern


class NotDescribed(InputError):
    """More runs would not help: the loss does not follow the law."""


def fit_runs(problem: Problem) -> "Fit":
    check_runs(problem.inputs, problem.loss)
    compute = problem.compute
    larger = np.log(compute) > np.log([compute.min(), compute.max()]).mean()
    if problem.loss[larger].min() >= problem.loss[~larger].min():
        raise InputError("The larger runs reach no lower loss than the smaller, so there is no forecast.")
    weights, problem = problem.weights, problem.centred

    # 1. The runs alone show their scatter, their slope and its bend.
    first = problem.solve(problem.usual, weights / CONSTANTS.scatter**2).law
    own = problem.without_priors(first, weights)
    even = problem.even_weights
    plain = problem.without_priors(first, even)
    if problem.variable:  # a ladder's weight is in its last two runs, which show neither scatter nor bend
        own = plain
    if own.misfit > CONSTANTS.most_scatter:
        raise NotDescribed(
            f"The law of the forecast misses these runs by {math.expm1(own.misfit):.0%}, so there is no "
            "forecast. It describes a loss that falls smoothly, and not a task that is suddenly solved, "
            "several experiments together, or runs that diverged."
        )
    steepness = first.slope / problem.usual_slope

    # 2. The weighted fit. Mistuned small runs exaggerate a bend, so only less than the usual is believed.
    # And a steep slope does not last, so that is believed only of shallow runs.
    least_believed = problem.usual_bend * max(2 * steepness - 1, 0)
    bend = min(max(own.bend + own.bend_error, least_believed), problem.usual_bend)
    weighted = problem.solve(first, weights / own.scatter**2, bend)

    # 3. Where the law leaves nothing but noise, every run counts in full.
    noise_only = _is_noise(problem, plain, own.scatter)
    is_own = problem.is_of_one_count and _can_stand_alone(problem, plain, weighted)
    if not (noise_only or is_own):
        return Fit(problem, weighted, weighted, own, own.scatter, steepness)
    in_full = problem.solve(plain.law, np.full(even.size, plain.scatter**-2), bend)
    if is_own:
        in_full = in_full._replace(law=plain.law, point=plain.point)
    return Fit(problem, in_full, weighted, plain, plain.scatter, steepness, noise_only, is_own)


def _can_stand_alone(problem: Problem, plain: OwnFit, weighted: Solution) -> bool:
    """Whether a law of N or D alone is forecast by the fitted power law that its users come for."""
    if plain.misfit > CONSTANTS.contradiction:
        return False
    if problem.loss.size < CONSTANTS.fewest_runs:  # so few often miss a floor that is there
        return bool(plain.law.bend > weighted.law.bend)
    # The smallest run is the likeliest to be mistuned, and the fit passes near it wherever it lies.
    [x] = problem.inputs
    larger = x > x.min()
    without = problem.without_priors(plain.law, larger / larger.sum()).law
    ahead = AHEAD * x.max()
    return bool(abs(np.log(without.loss(ahead) / plain.law.loss(ahead))) < CONSTANTS.contradiction)


@dataclass(frozen=True)
class Fit:
    problem: Problem
    best: Solution
    weighted: Solution  # the same, unless every run counts in full
    own: OwnFit
    scatter: float
    steepness: float
    noise_only: bool = False
    without_priors: bool = False

    def laws(self, normals: Floats) -> Samples:
        """In the table's units, one for each column of standard normals."""
        solver, point = self.weighted.solver, self.weighted.point
        drawn = solver.around(point, normals, CONSTANTS.widest_draw)
        for line, name in enumerate(self.problem.free):
            if name in CentredTrend.bounds:
                drawn[line] = point[line] + CONSTANTS.draw_scale * (drawn[line] - point[line])
        if self.best is not self.weighted:
            rest = slice(int(CONSTANTS.rival_share * normals.shape[1]), None)
            drawn[:, rest] = self.best.solver.around(self.best.point, normals[:, rest], CONSTANTS.widest_draw)
        laws = self.problem.in_table_units(self.best.law.with_values(solver.values(drawn)))
        return {name: np.broadcast_to(x, normals.shape[1]).copy() for name, x in laws.values.items()}

    @property
    def further_fall(self) -> float:
        """To the least bend that the runs allow: no floor at the least, unless they show less still."""
        law, own = self.best.law, self.own
        least = own.bend - SIGMAS_95 * own.bend_error
        if not own.steepening:
            least = max(least, 0)
        return float(law.slope * max(law.bend - least, 0) / 2)

    def forecast(self, draws: int, seed: int, rival: "Fit | None" = None) -> Forecast:
        problem = self.problem
        normals = _normals(len(problem.usual.bounds) + 2, min(draws, CONSTANTS.draws), seed)
        samples = self.laws(normals[2:]) if draws else {}
        law = problem.in_table_units(self.best.law)
        inputs = [x * centre for x, centre in zip(problem.inputs, problem.centre, strict=True)]
        forecast = Forecast(
            law=law.with_values({name: float(value) for name, value in law.values.items()}),
            samples=samples,
            intervals=intervals_of(samples),
            variable=problem.variable,
            centre=float(compute_of([np.asarray(x) for x in problem.centre])),
            largest=float(compute_of(inputs).max()),
            scatter=self.scatter,
            fall_error=CONSTANTS.fall_error_at(self.steepness),
            further_fall=self.further_fall,
            steepening=self.own.steepening,
            noise_only=self.noise_only,
            without_priors=self.without_priors,
            normal_draws={"loss": normals[0], "size": normals[1]} if draws else {},
            calibrated=problem.known_floor is None,
        )
        if not problem.variable:
            forecast = _with_size_doubt(forecast, inputs[1] / inputs[0])
        if not (rival and draws):
            return forecast
        kept = int((1 - CONSTANTS.rival_share) * normals.shape[1])
        theirs = rival.laws(normals[2:, kept:])
        both = {name: np.append(values[:kept], theirs[name]) for name, values in samples.items()}
        return replace(forecast, samples=both, intervals=intervals_of(both))


def check_runs(inputs: list[Floats], loss: Floats) -> None:
    compute = compute_of(inputs)
    fewest = CONSTANTS.fewest_runs if len(inputs) > 1 else CONSTANTS.fewest_runs_of_one_variable
    runs = count_pairs(inputs[0], inputs[-1])
    if runs < fewest:
        raise InputError(f"A forecast needs {fewest} different runs, and this table has {runs}.")
    if compute.max() < CONSTANTS.least_span * compute.min():
        raise InputError(
            "A forecast needs runs at least 2× apart in compute. Add a larger or smaller budget."
        )
    widest = max(np.ptp(np.log(values)) for values in (*inputs, loss))
    if widest > CONSTANTS.most_e_folds or abs(np.log(inputs)).max() > CONSTANTS.most_log_count:
        raise InputError("N, D or loss spans more orders of magnitude than any runs do. Check the columns.")


def _is_noise(problem: Problem, plain: OwnFit, weighted_scatter: float) -> bool:
    """Whether the residuals are small, and unlike their nearest neighbours', as those of misfit are not.

    Few runs, or few values of an input, would follow the law whatever its form.
    """
    is_small = plain.scatter < min(CONSTANTS.noise_over_scatter * weighted_scatter, CONSTANTS.noise_max)
    fewest_values = min(np.unique(x).size for x in problem.inputs)
    is_testable = problem.loss.size >= 2 * len(problem.free) and fewest_values >= CONSTANTS.fewest_runs
    if plain.steepening or not (is_small and is_testable):
        return False
    step = 1 + problem.loss.size // _MOST_PAIRED
    residuals = problem.residuals(plain.law)[::step]
    places = np.log(problem.inputs)[:, ::step]
    distances = sum((x[:, None] - x) ** 2 for x in places) + np.diag(np.full(residuals.size, np.inf))
    correlation = residuals @ residuals[distances.argmin(axis=1)] / max(residuals @ residuals, 1e-300)
    return bool(math.sqrt(residuals.size) * correlation < CONSTANTS.pattern_sigmas)


@cache
def _normals(lines: int, count: int, seed: int) -> Floats:
    """Each line holds the normal's quantiles in a random order, which steadies an interval's ends."""
    quantiles = [NormalDist().inv_cdf((i + 0.5) / count) for i in range(count)]
    normals = np.random.default_rng(seed).permuted(np.tile(quantiles, (lines, 1)), axis=1)
    normals.flags.writeable = False
    return normals


def _with_size_doubt(forecast: Forecast, ratios: Floats) -> Forecast:
    law: Any = forecast.law
    N = law.best_size(forecast.centre, FlopCount())
    D = forecast.centre / (6 * N)
    tried = float(ratios.min()), float(ratios.max())
    if not tried[0] <= D / N <= tried[1]:
        return replace(forecast, ratios=tried, size_doubt="outside")
    if forecast.samples:
        low, high = band(law.with_values(forecast.laws_around(N, D)).best_size(forecast.centre, FlopCount()))
        if high > CONSTANTS.undetermined_size * low:
            return replace(forecast, ratios=tried, size_doubt="wide")
    return replace(forecast, ratios=tried)
