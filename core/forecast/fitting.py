"""Fitting the forecast: one law through the runs nearest the next, with priors where they cannot decide.

Cheap runs bend towards a floor that larger ones go through, so a plain fit forecasts too high. This minimises

    Σ wᵢ·rᵢ² / σ²  +  Σ ((constant − its prior) / the prior's standard deviation)²

where rᵢ is a run's residual in ln loss, and σ their scatter. The weights wᵢ favour the largest and best
runs. They sum to 1, and not to the number of runs, since the misfit of a wrong form does not average out.
Only where the residuals are pure noise is each wᵢ 1. priors.py has every constant.
"""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import compress
from statistics import NormalDist
from typing import Any

import numpy as np
import pandas as pd

from ..arrays import Floats, Ints, Mask, Samples, count_pairs, measures
from ..errors import InputError
from ..models.flops import FlopCount
from ..runs import FitOptions, variable_of
from ..solver.estimates import OUTLIER_SIGMAS, band, intervals_of
from .backtest import HoldOutError, back_test, named_runs
from .law import Forecast, Variable, compute_of, inputs_of
from .outliers import find_suspects
from .priors import CONSTANTS, SIGMAS_95, CentredTrend
from .problem import OwnFit, Problem, Solution, weights_of

# A longer table is fitted through its weightiest quarter of these, and a sample of the rest.
_MOST_ROWS = 2048
_MOST_PAIRED = 600  # rows, in looking for a pattern
_JUDGING_DRAWS = 200  # whatever the user asks for, so that the same runs are left out


class NotDescribed(InputError):
    """More runs would not help: the loss does not follow the law."""


def forecast_of(rows: pd.DataFrame, options: FitOptions, count: FlopCount) -> Forecast:
    """The forecast of a table's rows, without a back-test."""
    if rows.empty:
        raise InputError("A forecast needs runs, and this table has none.")
    return _fit_rows(rows, variable_of(rows), options, count)


def with_backtest(forecast: Forecast, rows: pd.DataFrame, options: FitOptions) -> Forecast:
    """Held against the runs that `options` name, or else against the largest."""
    variable = forecast.variable
    x = rows[variable or "flops"].to_numpy(dtype=np.float64)
    loss = measures(rows)[-1]

    def tested(kept: Mask, held: Mask) -> Forecast:
        try:
            early = _fit_rows(rows[kept], variable, options, forecast.count)
        except InputError as error:
            raise HoldOutError.too_little(error) from error
        # Largest, then best.
        order = np.flatnonzero(held)[np.lexsort((loss[held], -np.log(x[held]).round(1)))]
        test = back_test(
            rows,
            x,
            inputs_of(rows, variable),
            kept,
            order,
            early.law,
            early.loss_interval if early.samples else None,
        )
        return replace(forecast, backtest=test)

    if options.hold_out:
        held = named_runs(rows, options.hold_out)
        return tested(~held, held)
    sound = ~rows["row"].isin(forecast.mistakes).to_numpy()
    top = x[sound].max()
    largest = sound & (x >= top / CONSTANTS.largest_within)
    largest &= loss <= CONSTANTS.near_best * loss[largest].min()
    fewest = CONSTANTS.backtest_fewest_runs_of_one_variable if variable else CONSTANTS.backtest_fewest_runs
    for reach in CONSTANTS.backtest_reaches:
        kept = (x <= CONSTANTS.backtest_slack * top / reach) & ~largest
        if kept.sum() >= fewest and variable_of(rows[kept]) == variable:
            with suppress(InputError):
                return tested(kept, largest)
    return forecast


def _fit_rows(
    rows: pd.DataFrame, variable: Variable | None, options: FitOptions, count: FlopCount
) -> Forecast:
    floor = options.E if variable in (None, "flops") else None  # laws of N or D alone level off above E
    forecast = fit_forecast(
        inputs_of(rows, variable),
        measures(rows)[-1],
        variable,
        E=floor,
        draws=options.resamples,
        seed=options.seed,
    )
    numbers = rows["row"].to_numpy()
    return replace(
        forecast,
        mistakes=tuple(numbers[list(forecast.mistakes)].tolist()),
        lone_run=None if forecast.lone_run is None else int(numbers[forecast.lone_run]),
        count=count,
        calibrated=forecast.calibrated and options.E is None,
    )


@np.errstate(all="ignore")
def far_out_rows(rows: pd.DataFrame, options: FitOptions) -> tuple[int, ...]:
    """The contradicted rows of a table that has no forecast to hold them against, such as one valley."""
    if len(rows) < CONSTANTS.fewest_runs or options.E is not None:
        return ()
    variable, loss = variable_of(rows), measures(rows)[-1]
    inputs = inputs_of(rows, variable)
    kept = _thinned(compute_of(inputs), loss, options.seed)
    far_out = find_suspects(Problem.of(inputs, loss, variable, None).of_rows(kept)).far_out
    return tuple(rows["row"].to_numpy()[kept[far_out]].tolist())


@np.errstate(all="ignore")
def fit_forecast(
    inputs: list[Floats], loss: Floats, variable: Variable | None, *, E: float | None, draws: int, seed: int
) -> Forecast:
    """`inputs` are N and D, or the one `variable`. `E` is a known floor. Runs are known by position."""
    _check(inputs, loss)
    rows = _thinned(compute_of(inputs), loss, seed)
    problem = Problem.of(inputs, loss, variable, E).of_rows(rows)

    @cache
    def fit_without(*left_out: int) -> _Fit:
        return _fit(problem.of_rows(np.delete(np.arange(rows.size), left_out)) if left_out else problem)

    # Each suspect is held against the forecast of the other runs.
    suspects, lone = find_suspects(problem), _lone_run(problem)
    tried = sorted({*suspects.far_out, *suspects.steering, *lone})
    contradicted, disagreeing = suspects.far_out, []
    with suppress(InputError):  # the others may be too few to judge by
        if tried:
            others, held = fit_without(*tried).forecast(_JUDGING_DRAWS, 0), [x[rows[tried]] for x in inputs]
            actual, (low, high) = loss[rows[tried]], others.loss_interval(*held)
            outside = (actual < low) | (actual > high)
            least = max(CONSTANTS.contradiction, OUTLIER_SIGMAS * others.scatter)
            far = abs(np.log(actual / others.loss(*held))) > least
            contradicted = list(compress(tried, outside & far))
            disagreeing = [i for i in compress(tried, outside) if i in lone]

    # A lone run may have failed, or may be the only witness of a bend. The interval holds both readings.
    rival = fit_without(*sorted({*contradicted} ^ {*disagreeing})) if disagreeing else None
    return replace(
        fit_without(*contradicted).forecast(draws, seed, rival),
        mistakes=tuple(rows[contradicted].tolist()),
        lone_run=int(rows[disagreeing[0]]) if disagreeing else None,
    )


def _lone_run(problem: Problem) -> list[int]:
    """The largest run, if it is far beyond the others and they are enough to judge it."""
    second, largest = problem.compute.argsort()[-2:].tolist()
    is_lone = problem.compute[largest] > CONSTANTS.lone_lead * problem.compute[second]
    return [largest] if is_lone and problem.degrees_of_freedom > 2 else []


def _fit(problem: Problem) -> "_Fit":
    _check(problem.inputs, problem.loss)
    compute = problem.compute
    larger = np.log(compute) > np.log([compute.min(), compute.max()]).mean()
    if problem.loss[larger].min() >= problem.loss[~larger].min():
        raise InputError("The larger runs reach no lower loss than the smaller, so there is no forecast.")
    weights, problem = problem.weights, problem.centred

    # 1. The runs alone show their scatter, their slope and its bend.
    first = problem.solve(problem.usual, weights / CONSTANTS.scatter**2).law
    own = problem.without_priors(first, weights)
    if own.misfit > CONSTANTS.most_scatter:
        raise NotDescribed(
            f"The law of the forecast misses these runs by {math.expm1(own.misfit):.0%}, so there is no "
            "forecast. It describes a loss that falls smoothly, and not a task that is suddenly solved, or "
            "several experiments together."
        )
    steepness = first.slope / problem.usual_slope

    # 2. The weighted fit. Mistuned small runs exaggerate a bend, so only less than the usual is believed.
    # And a steep slope does not last, so that is believed only of shallow runs.
    least_believed = problem.usual_bend * max(2 * steepness - 1, 0)
    bend = min(max(own.bend + own.bend_error, least_believed), problem.usual_bend)
    weighted = problem.solve(first, weights / own.scatter**2, bend)
    fit = _Fit(problem, weighted, weighted, own, own.scatter, steepness, noise_only=False)

    # 3. Where the law leaves nothing but noise, every run counts in full.
    even = problem.even_weights
    plain = problem.without_priors(first, even)
    noise_only = _is_noise(problem, plain, own.scatter)
    if not (noise_only or problem.is_of_one_count):
        return fit
    in_full = problem.solve(plain.law, np.full(even.size, plain.scatter**-2), bend)
    if problem.is_of_one_count:  # its users come for the fitted power law, so the priors only widen it
        in_full = in_full._replace(law=plain.law, point=plain.point)
    return replace(fit, best=in_full, own=plain, scatter=plain.scatter, noise_only=noise_only)


@dataclass(frozen=True)
class _Fit:
    problem: Problem
    best: Solution
    weighted: Solution  # the same, unless every run counts in full
    own: OwnFit
    scatter: float
    steepness: float
    noise_only: bool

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
    def steepening(self) -> bool:
        return bool(self.own.bend + self.own.bend_error < 0)

    @property
    def further_fall(self) -> float:
        """To the least bend that the runs allow: no floor at the least, unless they show less still."""
        law, own = self.best.law, self.own
        least = own.bend - SIGMAS_95 * own.bend_error
        if not self.steepening:
            least = max(least, 0)
        return float(law.slope * max(law.bend - least, 0) / 2)

    def forecast(self, draws: int, seed: int, rival: "_Fit | None" = None) -> Forecast:
        problem = self.problem
        normals = _normals(len(problem.usual.bounds) + 2, min(draws, CONSTANTS.draws), seed)
        samples = self.laws(normals[2:]) if draws else {}
        if rival and draws:
            last = slice(int((1 - CONSTANTS.rival_share) * normals.shape[1]), None)
            for name, values in rival.laws(normals[2:, last]).items():
                samples[name][last] = values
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
            steepening=self.steepening,
            noise_only=self.noise_only,
            normal_draws={"loss": normals[0], "size": normals[1]} if draws else {},
            calibrated=problem.known_floor is None,
        )
        return forecast if problem.variable else _with_size_doubt(forecast, inputs[1] / inputs[0])


def _check(inputs: list[Floats], loss: Floats) -> None:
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


def _thinned(compute: Floats, loss: Floats, seed: int) -> Ints:
    if compute.size <= _MOST_ROWS:
        return np.arange(compute.size)
    weightiest = _MOST_ROWS // 4
    order = np.argpartition(-weights_of(compute, loss), weightiest)
    rest = np.random.default_rng(seed).choice(order[weightiest:], _MOST_ROWS - weightiest, replace=False)
    return np.sort(np.concatenate([order[:weightiest], rest]))


def _is_noise(problem: Problem, plain: OwnFit, weighted_scatter: float) -> bool:
    """Whether the residuals are small, and unlike their nearest neighbours', as those of misfit are not.

    Few runs, or few values of an input, would follow the law whatever its form.
    """
    is_small = plain.scatter < min(CONSTANTS.noise_over_scatter * weighted_scatter, CONSTANTS.noise_max)
    fewest_values = min(np.unique(x).size for x in problem.inputs)
    if not is_small or problem.loss.size < 2 * len(problem.free) or fewest_values < CONSTANTS.fewest_runs:
        return False
    step = 1 + problem.loss.size // _MOST_PAIRED
    residuals = problem.residuals(plain.law)[::step]
    places = np.log(problem.inputs)[:, ::step]
    distances = sum((x[:, None] - x) ** 2 for x in places) + np.diag(np.full(residuals.size, np.inf))
    correlation = residuals @ residuals[distances.argmin(axis=1)] / max(residuals @ residuals, 1e-300)
    return bool(math.sqrt(residuals.size) * correlation < CONSTANTS.noise_pattern_sigmas)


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
