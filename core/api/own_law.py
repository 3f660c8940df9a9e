"""`fit_law` and `load_law`."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from ..analysis.own_law import LawOptions, TableFit, fit_table
from ..arrays import Floats, Interval
from ..describe.own_law import law_tables, law_warnings
from ..errors import InputError, option
from ..files import claim, write_file
from ..findings import Notices, as_html
from ..fits.forecast_fit import ForecastBacktest
from ..fits.results import FormulaFit, Objective
from ..laws.formula import Formula, FormulaLaw
from ..laws.library import LIBRARY
from ..stored import columns_of, plain, read_saved, typed
from ..tables.table import Exclusion, RunTable

FORMAT = 1
FILE_NAME = "law.json"


def fit_law(
    function: Callable[..., Any] | str,
    frame: Any,
    bounds: Mapping[str, Interval | float] | None = None,
    *,
    loss: str = "loss",
    columns: Mapping[str, str] | None = None,
    run: str | None = None,
    where: Any = None,
    resamples: int = 1000,
    seed: int = 0,
    objective: Objective = "huber",
    hold_out: str | Sequence[str] = (),
    log_pattern: str | None = None,
) -> "OwnLaw":
    """Fit a function, a formula or a law of the library to a DataFrame or a file, with no starting values.

    The arguments named in `bounds` are constants, each with its lowest and highest value, or one number to
    hold it there. The others are the table's columns, which `columns` can rename: {"x": "flops"}. `run` names
    the column whose rows are resampled together. `where`, `objective` and `hold_out` are as for any fit.
    """
    from ..fits.any_law import Form
    from ..fits.functions import arguments_of
    from ..tables.columns import read_columns

    bounds, renamed = dict(bounds or {}), dict(columns or {})
    if isinstance(function, str) and function in LIBRARY:
        function, usual = LIBRARY[function]
        bounds = usual | bounds
    law = Formula(function) if isinstance(function, str) else function
    frame = frame.frame if isinstance(frame, RunTable) else frame
    names = arguments_of(law, [*bounds, *renamed, *map(str, getattr(frame, "columns", ()))])
    if unused := [name for name in (*bounds, *renamed) if name not in names]:
        raise InputError(
            f"The law does not use {', '.join(map(repr, unused))}. Its names are {', '.join(names)}."
        )
    if not (inputs := [name for name in names if name not in bounds]):
        raise InputError(f"The law takes no column. Give {option('bounds')} for its constants alone.")
    hold_out = (hold_out,) if isinstance(hold_out, str) else tuple(hold_out)
    labels = [text.partition("=")[0] for text in hold_out]
    table = read_columns(
        frame,
        {x: renamed.get(x, x) for x in inputs},
        loss,
        run=run,
        where=where,
        labels=labels,
        log_pattern=log_pattern,
    )
    form = Form.of(law, {name: table.frame[name].to_numpy() for name in inputs}, bounds)
    options = LawOptions(resamples=resamples, seed=seed, objective=objective, hold_out=hold_out)
    return OwnLaw(**vars(fit_table(form, table, options)))


def load_law(path: str | os.PathLike[str], function: Callable[..., Any] | None = None) -> "OwnLaw":
    """Read what `fit_law` saved. Code is never saved, so a law with no formula needs its `function`."""

    def parse(saved: dict[str, Any]) -> OwnLaw:
        frame = pd.DataFrame(typed(saved, "runs", dict[str, list[float | str]]))
        excluded = typed(saved, "excluded", tuple[Exclusion, ...])
        table = RunTable(frame=frame, excluded=excluded, source=typed(saved, "source", dict))
        inputs, values = typed(saved, "inputs", tuple[str, ...]), typed(saved, "values", dict[str, float])
        columns: dict[str, Floats] = {name: typed(saved["runs"], name, Floats) for name in inputs}
        fit = typed({"law": saved | {"law": {}}}, "law", _Saved)
        given = Formula(fit.formula) if fit.formula else function
        if given is None:
            raise _NeedsFunction
        if isinstance(given, Formula) and not {*given.names} <= {*inputs, *values}:
            raise ValueError("its formula names something that it does not hold")
        from ..fits.any_law import Form

        law = FormulaLaw(
            Form.of(given, columns, fit.bounds).runnable.function, inputs, {x: values[x] for x in fit.bounds}
        )
        return OwnLaw(**vars(fit) | {"law": law}, table=table)

    try:
        found: OwnLaw = read_saved(path, FILE_NAME, "law", FORMAT, parse)
    except _NeedsFunction:
        raise InputError(
            f"The law in {path} has no formula, and code is never saved. Pass its {option('function')}."
        ) from None
    return found


class _NeedsFunction(Exception):
    pass


@dataclass(frozen=True, kw_only=True, eq=False)
class _Saved(FormulaFit):
    law: Any
    options: LawOptions
    scale: str
    backtest: ForecastBacktest | None


@dataclass(frozen=True, kw_only=True, eq=False)
class OwnLaw(TableFit):
    """A fitted law: its `values`, `intervals` and `objective`, and `predict` for other rows."""

    @cached_property
    def warnings(self) -> Notices:
        return Notices(law_warnings(self))

    def to_dict(self) -> dict[str, Any]:
        """Everything, as strict JSON."""
        return {
            "format": FORMAT,
            "formula": self.formula,
            "inputs": list(self.law.columns),
            "values": self.values,
            "source": self.table.source,
            "warnings": plain(self.warnings),
            **{x.name: plain(getattr(self, x.name)) for x in fields(_Saved) if x.name != "law"},
            "excluded": plain(self.table.excluded),
            "runs": columns_of(self.table.frame),
        }

    def save(self, path: str | Path, *, force: bool = False) -> None:
        """Write `law.json`, which `load_law` reads back. Only `force` replaces another kind of file."""
        claim(Path(path), "saved law", force)
        write_file(Path(path), json.dumps(self.to_dict(), allow_nan=False) + "\n")

    def _repr_html_(self) -> str:
        return as_html(law_tables(self), self.warnings)
