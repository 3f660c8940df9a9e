"""`fit.json`: the fits as JSON, and back. docs/json.md describes the format."""

import os
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, TypedDict, get_type_hints

import numpy as np
import pandas as pd

from ..errors import InputError
from ..files import is_kind
from ..findings import Notice
from ..fits.forecast_fit import ForecastFit
from ..fits.hyperparameters import PRIORS
from ..laws.coupled import CoupledLaw
from ..laws.one_variable import OneVariableLaw
from ..stored import columns_of, plain, read_saved, typed
from ..tables.table import Exclusion, RunTable
from .result import REFUSALS, Fits

FORMAT = 1
FILE_NAME = "fit.json"
_STORED = [field.name for field in fields(Fits)[2:-1]]
_MEASURES = ("params", "tokens", "flops", "loss")


def to_dict(fits: Fits) -> dict[str, Any]:
    """All but the sentences."""
    table, frame = fits.table, fits.table.frame
    stored = {name: plain(getattr(fits, name)) for name in ("agreement", *_STORED, "forecast")}
    if fits.surface:
        stored["surface"] = {"a": fits.surface.a, **stored["surface"]}
    return {
        "format": FORMAT,
        "source": table.source,
        "rows": {"used": len(frame), "excluded": plain(table.excluded)},
        "range": plain({name: (frame[name].min(), frame[name].max()) for name in _MEASURES if len(frame)}),
        "loss_unit": table.loss_unit,
        "counts": table.counts,
        "notices": plain(table.notices),
        "warnings": [],
        "cost": {"scale": fits.cost.scale, "power": fits.cost.power},
        **stored,
        "runs": columns_of(frame),
        "curves": None if table.curves is None else columns_of(table.curves),
    }


def is_saved_fit(path: str | os.PathLike[str]) -> bool:
    """Whether a path holds a saved fit rather than runs. A folder with both holds runs."""
    path = Path(path).expanduser()
    if path.is_dir():
        return (path / FILE_NAME).exists() and not (path / "runs.csv").exists()
    if path.suffix.lower() != ".json" or not path.is_file():
        return False
    return path.name == FILE_NAME or is_kind(path, "saved fit")


def load_fits(path: str | os.PathLike[str]) -> Fits:
    return read_saved(path, FILE_NAME, "fit", FORMAT, _fits)


class _Filters(TypedDict):
    where: dict[str, str | list[str]]
    min_loss: float | None
    max_loss: float | None


class _Source(TypedDict, total=False):
    name: str
    sha256: str
    columns: dict[str, str | None]
    count: str | None
    filters: _Filters
    study: dict[str, Any]


def _frame(saved: dict[str, Any], key: str) -> pd.DataFrame:
    """A measure that a table lacks is null throughout. Any other has a positive number in every row."""
    frame = pd.DataFrame(typed(saved, key, dict[str, list[Any]]))
    for name in _MEASURES:
        frame[name] = values = np.array(typed(saved[key], name, list[float | None]), dtype=np.float64)
        if key == "runs" and not ((values > 0).all() or (name != "loss" and np.isnan(values).all())):
            raise ValueError(f"in {key!r}, some {name} are not positive numbers")
    typed(saved[key], "run", list[str])
    for name in {"row", "budget", "unique_tokens"} & {*frame}:
        typed(saved[key], name, list[float])
    return frame


def _fits(saved: dict[str, Any]) -> Fits:
    typed(saved, "source", _Source)
    table = RunTable(
        frame=_frame(saved, "runs"),
        excluded=typed(saved["rows"], "excluded", tuple[Exclusion, ...]),
        notices=typed(saved, "notices", tuple[Notice, ...]),
        curves=None if saved["curves"] is None else _frame(saved, "curves"),
        loss_unit=typed(saved, "loss_unit", str),
        counts=typed(saved, "counts", bool),
        source=saved["source"],
    )
    for fit in filter(
        None, (saved["surface"], saved["repeated"], saved["experts"], *saved["trends"].values())
    ):
        fit["law"] = fit.copy()
    hints = get_type_hints(Fits, localns={"RunTable": RunTable})
    warnings = typed(saved, "warnings", list[Notice])
    refusals = {notice.code: notice.message for notice in warnings if notice.code in REFUSALS}
    fits = Fits(
        table=table,
        refusals=refusals,
        forecast=None,
        **{name: typed(saved, name, hints[name]) for name in _STORED},
    )
    if fits.surface:
        typed(saved["diagnostics"], "residual", float)
    for fit in filter(None, (fits.surface, fits.isoflop, fits.envelope, *fits.trends.values())):
        if (fit.samples or fit.intervals) and {*fit.values} - {"b"} - {*fit.samples} | {*fit.values} - {
            *fit.intervals
        }:
            raise ValueError("a constant lacks its resamples or its interval")
    for name, law in fits.hyperparameters.laws.items() if fits.hyperparameters else ():
        if name not in PRIORS or not law.optima or np.shape(law.covariance) != (3, 3):
            raise ValueError(f"its law of {name!r} is incomplete")
    return _with_forecast(fits, saved)


def _with_forecast(fits: Fits, saved: dict[str, Any]) -> Fits:
    if "forecast" not in saved:  # written before there was one
        from .backtest import forecast_table

        try:
            return replace(fits, forecast=forecast_table(fits.fitted_rows, fits.options))
        except InputError as error:
            return replace(fits, refusals=fits.refusals | {"no-forecast": str(error)})
    if saved["forecast"] is None:
        return fits
    fit = typed({"forecast": saved["forecast"] | {"law": {}}}, "forecast", ForecastFit)
    fit = replace(fit, law=typed(saved, "forecast", OneVariableLaw if fit.variable else CoupledLaw))
    drawn = fit.samples | fit.shocks
    if drawn and (drawn.keys() != {*fit.values, "loss", "size"} or len({len(x) for x in drawn.values()}) > 1):
        raise ValueError("its forecast lacks some of its draws")
    return replace(fits, forecast=fit)
