"""A table's forecast: which runs it takes, which the others contradict, and which it is tested on."""

from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import compress

import numpy as np
import pandas as pd

from ..arrays import Floats, Ints, Mask, measures
from ..errors import InputError
from ..models.flops import FlopCount
from ..runs import FitOptions, variable_of
from ..solver.estimates import OUTLIER_SIGMAS
from .backtest import HoldOutError, back_test, named_runs
from .law import Forecast, Variable, compute_of, inputs_of
from .method import Fit, check_runs, fit_runs
from .outliers import find_suspects
from .priors import CONSTANTS
from .problem import Problem, weights_of

# A longer table is fitted through its weightiest quarter of these, and a sample of the rest.
_MOST_ROWS = 2048
_JUDGING_DRAWS = 200  # whatever the user asks for, so that the same runs are left out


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
    N, D, _, loss = measures(rows)
    variable = variable_of(rows) if np.isnan(N + D).any() else None
    inputs = inputs_of(rows, variable)
    kept = _thinned(compute_of(inputs), loss, options.seed)
    far_out = find_suspects(Problem.of(inputs, loss, variable, None).of_rows(kept)).far_out
    return tuple(rows["row"].to_numpy()[kept[far_out]].tolist())


@np.errstate(all="ignore")
def fit_forecast(
    inputs: list[Floats], loss: Floats, variable: Variable | None, *, E: float | None, draws: int, seed: int
) -> Forecast:
    """`inputs` are N and D, or the one `variable`. `E` is a known floor. Runs are known by position."""
    check_runs(inputs, loss)
    rows = _thinned(compute_of(inputs), loss, seed)
    problem = Problem.of(inputs, loss, variable, E).of_rows(rows)

    @cache
    def fit_without(*left_out: int) -> Fit:
        return fit_runs(problem.of_rows(np.delete(np.arange(rows.size), left_out)) if left_out else problem)

    # Each suspect is held against the forecast of the other runs.
    suspects, lone = find_suspects(problem), _lone_run(problem)
    tried = sorted({*suspects.far_out, *suspects.steering, *lone})
    contradicted: set[int] = {*suspects.far_out}
    witnesses: set[int] = set()
    disagrees = False
    with suppress(InputError):  # the others may be too few to judge by
        if tried:
            others = fit_without(*tried).forecast(_JUDGING_DRAWS, 0)
            held, actual = [x[rows[tried]] for x in inputs], loss[rows[tried]]
            low, high = others.loss_interval(*held)
            outside, errors = (actual < low) | (actual > high), abs(np.log(actual / others.loss(*held)))
            far = errors > max(CONSTANTS.contradiction, OUTLIER_SIGMAS * others.scatter)
            contradicted = {*compress(tried, outside & far)}
            witnesses = {*lone} & {*compress(tried, errors < CONSTANTS.gross_error)}
            disagrees = bool(witnesses & {*compress(tried, outside)})

    # A lone run may have failed, or may be the only witness of a bend. The interval holds both readings.
    rival = None
    if witnesses:
        with suppress(InputError):  # no law goes through a run that is worse than smaller ones
            rival = fit_without(*sorted(contradicted ^ witnesses))
    return replace(
        fit_without(*sorted(contradicted)).forecast(draws, seed, rival),
        mistakes=tuple(rows[sorted(contradicted)].tolist()),
        lone_run=int(rows[lone[0]]) if rival and disagrees else None,
    )


def _lone_run(problem: Problem) -> list[int]:
    """The largest run, if it is far beyond the others and they are enough to judge it."""
    second, largest = problem.compute.argsort()[-2:].tolist()
    is_lone = problem.compute[largest] > CONSTANTS.lone_lead * problem.compute[second]
    return [largest] if is_lone and problem.degrees_of_freedom > 2 else []


def _thinned(compute: Floats, loss: Floats, seed: int) -> Ints:
    if compute.size <= _MOST_ROWS:
        return np.arange(compute.size)
    weightiest = _MOST_ROWS // 4
    order = np.argpartition(-weights_of(compute, loss), weightiest)
    rest = np.random.default_rng(seed).choice(order[weightiest:], _MOST_ROWS - weightiest, replace=False)
    return np.sort(np.concatenate([order[:weightiest], rest]))
