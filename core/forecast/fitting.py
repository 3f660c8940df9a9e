"""A table's forecast: which runs it takes, which the others contradict, and which it is tested on."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd

from ..arrays import Floats, Ints, Mask, measures
from ..errors import InputError
from ..models.flops import FlopCount
from ..runs import FitOptions, variable_of
from .backtest import HoldOutError, back_test, named_runs
from .law import Forecast, Variable, compute_of, inputs_of
from .method import Fit, check_runs, fit_runs
from .outliers import find_suspects, judge
from .priors import CONSTANTS
from .problem import Problem, weights_of

# A longer table is fitted through its weightiest quarter of these, and a sample of the rest.
_MOST_ROWS = 2048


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
        runs=_runs_of(rows),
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
    far_out, _ = find_suspects(Problem.of(inputs, loss, variable, None, _runs_of(rows)).of_rows(kept))
    return tuple(rows["row"].to_numpy()[kept[far_out]].tolist())


def _runs_of(rows: pd.DataFrame) -> Ints:
    codes: Ints = rows["run"].factorize()[0]
    return codes


@np.errstate(all="ignore")
def fit_forecast(
    inputs: list[Floats],
    loss: Floats,
    variable: Variable | None,
    *,
    E: float | None,
    draws: int,
    seed: int,
    runs: Ints | None = None,
) -> Forecast:
    """`inputs` are N and D, or the one `variable`. `E` is a known floor. Rows are known by position.

    `runs` are equal for the checkpoints of one run.
    """
    check_runs(inputs, loss)
    rows = _thinned(compute_of(inputs), loss, seed)
    problem = Problem.of(inputs, loss, variable, E, runs).of_rows(rows)
    fits: dict[bytes, Fit] = {}

    def fit_without(left_out: Mask) -> Fit:
        key = left_out.tobytes()
        if key not in fits:
            fits[key] = fit_runs(problem.of_rows(~left_out) if left_out.any() else problem)
        return fits[key]

    contradicted, lone, arguable = judge(problem, fit_without)
    rival = None
    if arguable.any():
        with suppress(InputError):  # no law goes through a run that is worse than smaller ones
            rival = fit_without(contradicted ^ arguable)
    disagrees = rival and (lone & contradicted).any()
    return replace(
        fit_without(contradicted).forecast(draws, seed, rival),
        mistakes=tuple(rows[contradicted].tolist()),
        lone_run=int(rows[lone][-1]) if disagrees else None,
    )


def _thinned(compute: Floats, loss: Floats, seed: int) -> Ints:
    if compute.size <= _MOST_ROWS:
        return np.arange(compute.size)
    weightiest = _MOST_ROWS // 4
    order = np.argpartition(-weights_of(compute, loss), weightiest)
    rest = np.random.default_rng(seed).choice(order[weightiest:], _MOST_ROWS - weightiest, replace=False)
    return np.sort(np.concatenate([order[:weightiest], rest]))
