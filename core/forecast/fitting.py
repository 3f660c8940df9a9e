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
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..arrays import Floats, Ints, Mask, count_pairs, measures
from ..errors import InputError
from ..models.flops import FlopCount
from ..runs import FitOptions, variable_of
from ..solver.estimates import MAD_TO_SIGMA, band, intervals_of
from ..solver.forms import Bounds
from ..solver.general import FormSolver
from .backtest import HoldOutError, back_test, named_runs
from .law import Forecast, Variable, compute_of, inputs_of
from .priors import CONSTANTS, CentredSurface, CentredTrend

# A longer table is fitted through its weightiest quarter of these, and a sample of the rest.
_MOST_ROWS = 2048
_MOST_PAIRED = 600  # rows, in looking for a pattern
_NO_PRIORS = 1e-12  # a variance of the runs so small that the priors count for nothing
TOLERANCE = 1e-9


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
    largest = (x >= x.max() / CONSTANTS.largest_within) & ~rows["row"].isin(forecast.mistakes).to_numpy()
    if not largest.any():
        return forecast
    largest &= loss <= CONSTANTS.near_best * loss[largest].min()
    fewest = CONSTANTS.backtest_fewest_runs_of_one_variable if variable else CONSTANTS.backtest_fewest_runs
    for reach in CONSTANTS.backtest_reaches:
        kept = (x <= CONSTANTS.backtest_slack * x.max() / reach) & ~largest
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
    mistakes = tuple(rows["row"].iloc[list(forecast.mistakes)].tolist())
    return replace(
        forecast, mistakes=mistakes, count=count, calibrated=forecast.calibrated and options.E is None
    )


@np.errstate(all="ignore")
def fit_forecast(
    inputs: list[Floats], loss: Floats, variable: Variable | None, *, E: float | None, draws: int, seed: int
) -> Forecast:
    """`inputs` are N and D, or the one `variable`. `E` is a known floor, and `mistakes` are positions."""
    compute = compute_of(inputs)
    _check(compute, inputs, loss)
    usual: Any = CentredTrend() if variable else CentredSurface()
    if E is not None:  # it is taken off the losses, and what is left has none
        usual = usual.with_values({"floor": 0.0})
    usual_gamma = CONSTANTS.gamma if variable in (None, "flops") else CONSTANTS.gamma_of_count
    problem = _Problem(usual, usual_gamma, inputs, loss - (E or 0), floorless=E is not None)

    # 1. Choose the runs, and weigh them.
    rows = _thinned(compute, loss, seed)
    mistaken = _too_good(problem.of_rows(rows))
    mistakes, rows = rows[mistaken], rows[~mistaken]
    problem = problem.of_rows(rows)
    larger = np.log(compute[rows]) > np.log([compute.min(), compute.max()]).mean()
    if problem.loss[larger].min() >= problem.loss[~larger].min():
        raise InputError("The larger runs reach no lower loss than the smaller, so there is no forecast.")
    weights = _weights(compute[rows], problem.loss)
    problem, centre, centre_loss = problem.centred(weights)

    # 2. A first fit shows how steep the runs are, and one without priors shows their scatter.
    first = problem.solve(usual, weights / CONSTANTS.scatter**2, usual_gamma).law
    own, scatter = problem.without_priors(first, weights)
    steepness = first.steepness * CONSTANTS.gamma / usual_gamma

    # 3. The fit. Steep tables have a larger γ, but no more floor is expected than the runs themselves show.
    gamma = min(usual_gamma * math.sqrt(steepness), max(own.gamma, usual_gamma))
    fit = problem.solve(first, weights / scatter**2, gamma)
    normals = _normals(len(usual.bounds) + 2, min(draws, CONSTANTS.draws), seed)
    loss_normals, size_normals, constant_normals = normals[0], normals[1], normals[2:]
    drawn = fit.draws(CONSTANTS.draw_scale * constant_normals)

    # 4. Where the law leaves nothing but noise, every run counts in full.
    unweighted, noise = problem.without_priors(first, np.full(rows.size, 1 / rows.size))
    noise_only = _is_noise(problem, unweighted, noise, scatter)
    if noise_only:
        scatter = noise
        fit = problem.solve(
            unweighted, np.full(rows.size, 1 / noise**2), gamma, widening=CONSTANTS.noise_prior_widening
        )
        doubting = int(CONSTANTS.noise_doubt * loss_normals.size)
        drawn[:, doubting:] = fit.draws(constant_normals[:, doubting:])

    # 5. Back to the table's units.
    def in_table_units(centred: Any) -> Any:
        law = centred.uncentred(centre, centre_loss)
        return law.with_values({"E": law.E + (E or 0)})

    best = in_table_units(fit.law)
    laws = in_table_units(fit.law.with_values(fit.solver.values(drawn))).values if draws else {}
    samples = {name: np.broadcast_to(values, loss_normals.shape).copy() for name, values in laws.items()}
    forecast = Forecast(
        law=best.with_values({name: float(value) for name, value in best.values.items()}),
        samples=samples,
        intervals=intervals_of(samples),
        variable=variable,
        centre=centre[0] if variable else 6 * centre[0] * centre[1],
        largest=float(compute.max()),
        scatter=scatter,
        steepness=steepness,
        noise_only=noise_only,
        normal_draws={"loss": loss_normals, "size": size_normals} if draws else {},
        calibrated=E is None,
        mistakes=tuple(mistakes.tolist()),
    )
    return forecast if variable else _with_size_doubt(forecast, inputs[1] / inputs[0])


class _Solution(NamedTuple):
    law: Any  # centred
    solver: FormSolver
    point: Floats

    def draws(self, normals: Floats) -> Floats:
        return self.solver.around(self.point, normals, CONSTANTS.widest_draw)


@dataclass(frozen=True)
class _Problem:
    """Some runs, and the law that the priors expect of them."""

    usual: CentredTrend
    usual_gamma: float
    inputs: list[Floats]
    loss: Floats
    floorless: bool

    @property
    def free(self) -> dict[str, Bounds]:
        return {name: x for name, x in self.usual.bounds.items() if not (self.floorless and name == "floor")}

    @property
    def degrees_of_freedom(self) -> int:
        return self.loss.size - len(self.free)

    def of_rows(self, rows: Ints) -> "_Problem":
        return replace(self, inputs=[x[rows] for x in self.inputs], loss=self.loss[rows])

    def centred(self, weights: Floats) -> tuple["_Problem", list[float], float]:
        """Measured from the weighted geometric means of the inputs and of the loss, which come with it."""
        centre = [math.exp(weights @ np.log(x)) for x in self.inputs]
        centre_loss = math.exp(weights @ np.log(self.loss))
        inputs = [x / mean for x, mean in zip(self.inputs, centre, strict=True)]
        return replace(self, inputs=inputs, loss=self.loss / centre_loss), centre, centre_loss

    def solve(
        self, start: Any, weights: Floats, gamma: float, *, widening: float = 1.0, delta: float = math.inf
    ) -> _Solution:
        """`weights` are those of the squared residuals, beside priors that expect this γ."""
        sds = {name: widening * sd for name, sd in CONSTANTS.prior_sds.items() if name in self.free}

        def priors(law: Any) -> list[Any]:
            # ln γ = floor + log_slope. Runs that fall faster than γ leave no room for a floor.
            floor = np.maximum(math.log(gamma) - law.log_slope, 0)
            expected = self.usual.values | {"floor": floor}
            return [(law.values[name] - expected[name]) / sd for name, sd in sds.items()]

        solver = FormSolver(
            start, self.free, self.inputs, self.loss, weights=weights, priors=priors, delta=delta
        )
        point = solver.nearest_optimum(TOLERANCE)
        return _Solution(solver.law_at(point), solver, point)

    def residuals(self, law: Any) -> Floats:
        residuals: Floats = np.log(self.loss / law.loss(*self.inputs))
        return residuals

    def without_priors(self, start: Any, weights: Floats) -> tuple[Any, float]:
        """The law that the runs alone choose, and their scatter about it, widened as Student's t is."""
        dof = self.degrees_of_freedom
        if dof <= 0:
            return start, CONSTANTS.scatter
        law, solver, point = self.solve(start, weights / _NO_PRIORS, self.usual_gamma)
        leverage = (np.linalg.qr(solver.weighted_jacobian(point))[0][: self.loss.size] ** 2).sum(axis=1)
        variance = weights @ self.residuals(law) ** 2 / max(weights @ (1 - leverage), 1e-12)
        student = math.exp(1.215 / dof + 0.65 / dof**2)  # t's 97.5% point over the normal's, to 2%
        return law, max(math.sqrt(variance) * student, 1e-7)


def _check(compute: Floats, inputs: list[Floats], loss: Floats) -> None:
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


def _best_so_far(compute: Floats, loss: Floats) -> Floats:
    """For each run, the lowest loss of any that costs no more."""
    order = compute.argsort(kind="stable")
    last_as_cheap = compute[order].searchsorted(CONSTANTS.same_compute * compute, side="right") - 1
    best: Floats = np.minimum.accumulate(loss[order])[last_as_cheap]
    return best


def _weights(compute: Floats, loss: Floats) -> Floats:
    weights = CONSTANTS.weight(compute / compute.max(), np.log(loss / _best_so_far(compute, loss)))
    return weights / float(weights.sum())


def _thinned(compute: Floats, loss: Floats, seed: int) -> Ints:
    if compute.size <= _MOST_ROWS:
        return np.arange(compute.size)
    weightiest = _MOST_ROWS // 4
    order = np.argpartition(-_weights(compute, loss), weightiest)
    rest = np.random.default_rng(seed).choice(order[weightiest:], _MOST_ROWS - weightiest, replace=False)
    return np.sort(np.concatenate([order[:weightiest], rest]))


def _too_good(problem: _Problem) -> Mask:
    """Records too far below a robust fit to be true. One would make every larger run look poor."""
    compute, loss = compute_of(problem.inputs), problem.loss
    has_rival = np.sort(compute)[-2] >= compute / CONSTANTS.mistake_lead
    suspects: Mask = (loss == _best_so_far(compute, loss)) & has_rival
    for i in np.flatnonzero(suspects):
        others = np.delete(loss, i)[np.delete(compute, i) <= CONSTANTS.same_compute * compute[i]]
        suspects[i] = loss[i] < (1 - CONSTANTS.mistake / 2) * others.min(initial=np.inf)
    if not suspects.any() or loss.size < CONSTANTS.mistake_fewest_runs:
        return np.zeros(loss.size, dtype=bool)
    problem = problem.centred(np.full(loss.size, 1 / loss.size))[0]
    weights = np.full(loss.size, CONSTANTS.scatter**-2)
    robust = problem.solve(problem.usual, weights, problem.usual_gamma, delta=CONSTANTS.scatter).law
    below = -problem.residuals(robust)
    scatter = MAD_TO_SIGMA * np.median(abs(below))
    far_below = below > max(CONSTANTS.mistake, CONSTANTS.mistake_sigmas * scatter)
    mistaken: Mask = suspects & far_below & (scatter < CONSTANTS.mistake_max_scatter)
    return mistaken


def _is_noise(problem: _Problem, law: Any, noise: float, weighted_scatter: float) -> bool:
    """Whether the residuals are small, and unlike their nearest neighbours', as those of misfit are not."""
    is_small = noise < min(CONSTANTS.noise_over_scatter * weighted_scatter, CONSTANTS.noise_max)
    if problem.degrees_of_freedom < CONSTANTS.noise_spare_runs or not is_small:
        return False
    step = 1 + problem.loss.size // _MOST_PAIRED
    residuals = problem.residuals(law)[::step]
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
