"""From a run table to every fit it supports."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np
import pandas as pd

from .. import diagnostics
from ..arrays import measures
from ..errors import InputError, check_predicted_a, option
from ..fits.budgets import group_budgets
from ..fits.envelope import fit_envelope
from ..fits.inputs import check_choice, check_resamples, design_fault
from ..fits.isoflop import find_valleys, fit_isoflop
from ..fits.repeated import fit_repeated
from ..fits.results import (
    EnvelopeFit,
    IsoflopFit,
    Objective,
    RepeatedFit,
    RepeatedRival,
    SurfaceFit,
    Trend,
    Valley,
    ValleyMethod,
    ValleyResampling,
)
from ..fits.surface import fit_surface
from ..fits.trend import fit_trend
from ..laws.chinchilla import PRESETS
from ..laws.repeated import ONE_EPOCH
from ..tables.table import RunTable
from .backtest import HoldOutError, forecast_table
from .experts import fit_experts
from .hyperparameters import fit_hyperparameters
from .result import POOR_FIT, FitOptions, Fits
from .rows import draws_of, final_rows, fresh_curves, fresh_rows, unique_read, valley_rows

T = TypeVar("T")

_TREND_POINTS, _TREND_RESAMPLES = 64, 1000
_OWN_BASE_GAIN = 3  # how many times better a table's own surface must fit, to replace the published one


def fit_all(table: RunTable, options: FitOptions, predicted_a: float | None) -> Fits:
    """Only bad options raise."""
    _check(options, predicted_a, table.frame)
    frame = fresh_rows(table.frame)
    refusals = {}

    lacking = [name for name in ("params", "tokens") if frame[name].isna().any()]

    def attempt(code: str, fit: Callable[[], T]) -> T | None:
        try:
            if lacking and code not in ("no-forecast", "no-experts-law"):
                raise InputError(f"The table has no {' or '.join(lacking)}, so it gives no best size.")
            return fit()
        except HoldOutError:
            raise
        except InputError as error:
            if not lacking or code in ("no-surface", "no-forecast", "no-experts-law"):
                refusals[getattr(error, "code", code)] = str(error)
            return None

    envelope = attempt("no-envelope", lambda: _envelope(table, options))
    isoflop = attempt("no-isoflop", lambda: _isoflop(table, options))
    surface = attempt("no-surface", lambda: _surface(frame, options))
    repeated = attempt("no-repeated-law", lambda: _repeated(table.frame, options))
    forecast = attempt("no-forecast", lambda: forecast_table(frame, options))
    valleys = isoflop.budgets if isoflop else () if lacking else _valleys(table, options)
    fits = Fits(
        table=table,
        refusals=refusals,
        diagnostics=diagnostics.Diagnostics(),
        predicted_a=predicted_a,
        options=options,
        valleys=tuple(valley for valley in valleys if len(valley.sizes) > 1),
        trends=_trends(frame, options),
        envelope=envelope,
        isoflop=isoflop,
        surface=surface,
        repeated=repeated,
        hyperparameters=fit_hyperparameters(table.trials) if table.trials and not lacking else None,
        experts=attempt("no-experts-law", lambda: fit_experts(table.frame, options)),
        forecast=forecast,
    )
    return replace(fits, diagnostics=_diagnose(fits))


class _Unidentified(InputError):
    code = "unidentified"


def _check(options: FitOptions, predicted_a: float | None, frame: pd.DataFrame) -> None:
    check_resamples(options.resamples, options.seed)
    check_choice("objective", options.objective, Objective)
    check_choice("The valley method", options.valley_method, ValleyMethod)
    check_choice("The valley resampling", options.valley_resampling, ValleyResampling)
    lowest = frame["loss"].min() if len(frame) else math.inf
    if options.E is not None and not 0 <= options.E < lowest:
        raise InputError(f"A fixed E must be at least 0 and below the lowest loss, {lowest:.6g}.")
    if options.base_law not in (None, "fitted", *PRESETS):
        raise InputError(f"The base law is fitted or one of {', '.join(PRESETS)}; not {options.base_law!r}.")
    check_predicted_a(predicted_a)


def _envelope(table: RunTable, options: FitOptions) -> EnvelopeFit:
    curves = fresh_curves(table)
    curves = curves[np.isfinite(curves["loss"]) & (curves["loss"] > 0) & (curves["flops"] > 0)]
    if not curves["run"].duplicated().any():
        raise InputError("An envelope needs loss curves, and this table has one row a run.")
    return fit_envelope(
        curves["flops"],
        curves["params"],
        curves["loss"],
        groups=pd.factorize(curves["run"])[0],
        trunks=draws_of(curves) if "trunk" in curves else None,
        resamples=options.resamples,
        seed=options.seed,
    )


def _isoflop(table: RunTable, options: FitOptions) -> IsoflopFit:
    return fit_isoflop(
        **valley_rows(table),
        resamples=options.resamples,
        seed=options.seed,
        method=options.valley_method,
        resampling=options.valley_resampling,
    )


def _valleys(table: RunTable, options: FitOptions) -> tuple[Valley, ...]:
    try:
        rows = valley_rows(table)
        del rows["trunks"]  # they matter only to intervals
        return tuple(find_valleys(**rows, method=options.valley_method))
    except InputError:  # the IsoFLOP fit has already said why
        return ()


def _refit(options: FitOptions) -> diagnostics.Refit:
    return partial(fit_surface, resamples=0, objective=options.objective, tied=options.tied, E=options.E)


def _surface(frame: pd.DataFrame, options: FitOptions) -> SurfaceFit:
    N, D, _, loss = measures(frame)
    needed = diagnostics.FEWEST_ROWS - options.tied - (options.E is not None)
    cells = np.unique(N + 1j * D).size
    if cells < needed:
        raise InputError(
            f"A surface needs {needed} different pairs of size and tokens; this table has {cells}."
        )
    if fault := design_fault(N, D, tied=options.tied):
        raise _Unidentified(
            f"The split between parameters and tokens cannot be identified: {fault}. "
            "Train three sizes or more at each of several budgets."
        )
    return _refit(options)(N, D, loss, groups=draws_of(frame), resamples=options.resamples, seed=options.seed)


def _repeated(frame: pd.DataFrame, options: FitOptions) -> RepeatedFit | None:
    """The repeated-data law. It stands on the published surface, so that its constants can be set
    beside the published ones, unless a surface of the table's own describes the runs far better.
    """
    if "unique_tokens" not in frame:
        return None
    N, D, _, loss = measures(frame)
    U = unique_read(frame)
    if np.all(D <= ONE_EPOCH * U):
        return None
    fit = partial(fit_repeated, N, D, U, loss, seed=options.seed)
    if options.base_law not in (None, "fitted"):
        return fit(base=str(options.base_law), resamples=options.resamples)
    published = fit(base="muennighoff", resamples=0)
    try:
        start = _surface(fresh_rows(frame), replace(options, resamples=0))
    except InputError as error:
        if options.base_law or np.median(np.abs(np.log(published.law.loss(N, D, U) / loss))) > POOR_FIT:
            raise InputError(
                "The repeated-data law needs a surface for fresh data, and the runs that repeat little give "
                f"none. {error} Or name a published surface with {option('base_law')}."
            ) from error
        return fit(base="muennighoff", resamples=options.resamples)
    own = fit(base=start, resamples=0)
    if options.base_law or _OWN_BASE_GAIN * own.objective < published.objective:
        return fit(base=start, resamples=options.resamples)
    chosen = fit(base="muennighoff", resamples=options.resamples)
    rival = RepeatedRival(own.law.rd_star, own.law.rn_star, own.objective, own.base_name)
    return replace(chosen, rivals=(*chosen.rivals, rival)) if own.objective < chosen.objective else chosen


def _trends(frame: pd.DataFrame, options: FitOptions) -> dict[str, Trend]:
    """L(N), L(D) and L(C), each through the losses that nothing smaller has beaten."""
    trends = {}
    loss = frame["loss"].to_numpy(dtype=np.float64)
    for name in "params", "tokens", "flops":
        x = frame[name].to_numpy(dtype=np.float64)
        if np.isnan(x).any():
            continue
        best = np.array([rows[loss[rows].argmin()] for rows in group_budgets(x)], dtype=np.int64)
        best = best[loss[best] <= np.minimum.accumulate(loss[best])]
        best = best[:: 1 + best.size // _TREND_POINTS]
        if best.size >= 3 and loss[best[-1]] < loss[best[0]]:
            resamples = min(options.resamples, _TREND_RESAMPLES)
            floor = options.E if name == "flops" else None  # the other two level off above E
            with suppress(InputError):  # values that cannot be counts
                trends[name] = fit_trend(x[best], loss[best], resamples=resamples, seed=options.seed, E=floor)
    return trends


def _diagnose(fits: Fits) -> diagnostics.Diagnostics:
    frame, surface, options = fits.fitted_rows, fits.surface, fits.options
    noise = diagnostics.seed_noise(final_rows(frame))
    if surface is None:
        return diagnostics.Diagnostics(seed_noise=noise)
    refit = _refit(options)
    return diagnostics.Diagnostics(
        residual=float(np.sqrt(np.mean(diagnostics.residuals(frame, surface) ** 2))),
        outliers=diagnostics.outliers(frame, surface),
        seed_noise=noise,
        backtest=diagnostics.backtest(frame, surface, cost=fits.cost, refit=refit),
        sensitivity=diagnostics.sensitivity(
            frame, surface, objective=options.objective, cost=fits.cost, refit=refit
        ),
    )
