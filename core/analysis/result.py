"""`analyze`, its result, and `fit.json`, which docs/json.md describes. A saved fit loads without Numba."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar, get_type_hints

import numpy as np

from ..arrays import Floats, measures
from ..classic.results import (
    Agreement,
    Diagnostics,
    EnvelopeFit,
    Frontier,
    IsoflopFit,
    SurfaceFit,
    Trend,
    Valley,
    agreement,
)
from ..classic.wording import check_messages
from ..errors import InputError, check_predicted_a
from ..files import claim, is_kind, write_file
from ..findings import Notice, Notices, as_html
from ..forecast.backtest import HoldOutError
from ..forecast.law import Forecast
from ..laws import KINDS
from ..laws.kind import Kind
from ..runs import FitOptions, Runs, ValleyMethod, ValleyResampling
from ..solver.estimates import POOR_FIT, Objective
from ..stored import NOT_YET_FITTED, columns_of, plain, read_saved, typed
from ..study_format import loss_floor
from ..tables.table import MEASURES, Exclusion, RunTable
from .advice import TITLES, advise
from .summary import fit_notices, summary_tables

if TYPE_CHECKING:
    import pandas as pd

    from ..laws.experts import ExpertsFit
    from ..laws.repeated import RepeatedFit
    from ..laws.tuning import HyperparameterFits

T = TypeVar("T")
FORMAT = 1
FILE_NAME = "fit.json"
_STORED = ("refusals", "diagnostics", "predicted_a", "valleys", "trends", "envelope", "isoflop", "surface")


def analyze(
    table: "RunTable | pd.DataFrame",
    *,
    resamples: int = 4000,
    seed: int = 0,
    objective: Objective = "huber",
    tied: bool = False,
    E: float | None = None,
    valley_method: ValleyMethod = "local",
    valley_resampling: ValleyResampling = "noise",
    base_law: str | None = None,
    predicted_a: float | None = None,
    hold_out: str | Sequence[str] = (),
) -> "Analysis":
    """Make the forecast and back-test it; fit the envelope, the IsoFLOP valleys and the surface beside it.

    `objective`, `tied` and `E` go to `fit_surface`; `valley_method` and `valley_resampling` to
    `fit_isoflop`. `base_law` is the surface under the repeated-data law: a preset, or "fitted".
    `predicted_a` is the exponent you expected, kept to be shown beside the measured ones. E is held
    at 0 for an addition study. Only bad options raise: an approach that the table cannot support is
    None, and a warning says why. `hold_out` names the runs to back-test on, in place of the largest.
    """
    import pandas as pd

    from ..tables.read import read_runs

    if isinstance(table, pd.DataFrame):
        table = read_runs(table)
    if not isinstance(table, RunTable):
        raise InputError(
            "analyze takes a DataFrame or a run table. For a file, use analyze(read_runs(path))."
        )
    options = FitOptions(
        resamples=resamples,
        seed=seed,
        objective=objective,
        tied=tied,
        E=loss_floor(table.frame) if E is None else E,
        valley_method=valley_method,
        valley_resampling=valley_resampling,
        base_law=base_law,
        hold_out=(hold_out,) if isinstance(hold_out, str) else tuple(hold_out),
    )
    options.check(table.frame)
    check_predicted_a(predicted_a)
    return _fit_all(_runs_of(table, options), predicted_a)


def _runs_of(table: RunTable, options: FitOptions) -> Runs:
    rows = table.frame
    for kind in KINDS:
        rows = kind.plain_rows(rows)
    return Runs(table, options, rows)


def _fit_all(runs: Runs, predicted_a: float | None) -> "Analysis":
    from ..classic.envelope import envelope_of
    from ..classic.isoflop import isoflop_of, valleys_of
    from ..classic.surface import diagnose, surface_of, trends_of
    from ..forecast.fitting import far_out_rows

    refusals: dict[str, str] = {}
    forecast = _attempt(lambda: _forecast(runs), "no-forecast", refusals)
    contradicted = forecast.mistakes if forecast else far_out_rows(runs.plain_rows, runs.options)
    runs = replace(runs, contradicted=contradicted)
    envelope = isoflop = surface = None
    valleys: Sequence[Valley] = ()
    if runs.has_sizes_and_tokens:
        envelope = _attempt(lambda: envelope_of(runs), "no-envelope", refusals)
        isoflop = _attempt(lambda: isoflop_of(runs), "no-isoflop", refusals)
        surface = _attempt(lambda: surface_of(runs.plain_rows, runs.options), "no-surface", refusals)
        valleys = isoflop.budgets if isoflop else valleys_of(runs)
    else:
        lacking = " or ".join(name for name in ("params", "tokens") if name not in runs.measured)
        refusals["no-surface"] = f"The table has no {lacking}, so it gives no best size."
    laws = {kind.key: _attempt(partial(kind.fit, runs, forecast), kind.refusal, refusals) for kind in KINDS}
    return Analysis(
        runs=_with_strays(runs, laws),
        refusals=refusals,
        forecast=forecast,
        laws=laws,
        valleys=tuple(valley for valley in valleys if len(valley.sizes) > 1),
        trends=trends_of(runs.rows, runs.options),
        envelope=envelope,
        isoflop=isoflop,
        surface=surface,
        diagnostics=diagnose(runs, surface),
        predicted_a=predicted_a,
    )


def _with_strays(runs: Runs, laws: dict[str, Any]) -> Runs:
    strays = {row for kind in KINDS if laws.get(kind.key) for row in kind.contradicted(laws[kind.key])}
    return replace(runs, contradicted=tuple(sorted({*runs.contradicted, *strays}))) if strays else runs


def _forecast(runs: Runs) -> Forecast:
    from ..forecast.fitting import forecast_of, with_backtest

    rows = runs.plain_rows
    return with_backtest(forecast_of(rows, runs.options, runs.cost), rows, runs.options)


def _attempt(fit: Callable[[], T], code: str, refusals: dict[str, str]) -> T | None:
    """None where the table cannot support this fit, with the reason in `refusals`."""
    try:
        return fit()
    except HoldOutError:
        raise
    except InputError as error:
        refusals[getattr(error, "code", code)] = str(error)
        return None


@dataclass(frozen=True, kw_only=True, eq=False)
class Analysis:
    """Every fit that a table supports. An approach it cannot support is None, and a warning says why."""

    runs: Runs = field(repr=False)
    refusals: dict[str, str]  # why each of those is None, by the warning's code
    forecast: Forecast | None
    laws: dict[str, Any]  # the fit of each kind of law, by its key
    valleys: tuple[Valley, ...]  # budgets with several sizes, even where they give no exponent
    trends: dict[str, Trend]  # L(N), L(D) and L(C), under "params", "tokens" and "flops"
    envelope: EnvelopeFit | None
    isoflop: IsoflopFit | None
    surface: SurfaceFit | None
    diagnostics: Diagnostics
    predicted_a: float | None

    @property
    def table(self) -> RunTable:
        return self.runs.table

    @property
    def options(self) -> FitOptions:
        return self.runs.options

    @property
    def repeated(self) -> "RepeatedFit | None":
        return self.laws.get("repeated")

    @property
    def experts(self) -> "ExpertsFit | None":
        return self.laws.get("experts")

    @property
    def hyperparameters(self) -> "HyperparameterFits | None":
        return self.laws.get("hyperparameters")

    @property
    def kinds(self) -> dict[Kind[Any], Any]:
        """Each kind of law, with its fit or None."""
        return {kind: self.laws.get(kind.key) for kind in KINDS}

    @cached_property
    def frontiers(self) -> dict[str, Frontier]:
        """N*(C) by each approach that has one, all in the table's own FLOPs."""
        surface = self.surface.frontier(self.runs.cost) if self.surface else None
        found = {"envelope": self.envelope, "isoflop": self.isoflop, "surface": surface}
        return {name: frontier for name, frontier in found.items() if frontier}

    @property
    def agreement(self) -> Agreement:
        return agreement(self.frontiers)

    @property
    def is_sweep(self) -> bool:
        """Whether the runs were laid out as IsoFLOP valleys, and do not merely share a budget by chance."""
        in_valleys = sum(len(valley.sizes) for valley in self.valleys)
        return bool(self.isoflop) or 2 * in_valleys > self.runs.rows["run"].nunique()

    @property
    def has_surface(self) -> bool:
        """A floor of zero is an answer; any other bound means that a term of the law was not found."""
        return bool(self.surface and self.surface.identified and set(self.surface.on_bound) <= {"E"})

    @property
    def poor_fit(self) -> bool:
        return (self.diagnostics.residual or 0) > POOR_FIT

    def residuals(self, frame: "pd.DataFrame") -> tuple[str, Floats] | None:
        """The law that describes every row, and each row's observed over predicted loss, less 1."""
        N, D, _, loss = measures(frame)
        for kind, fit in self.kinds.items():
            predicted = kind.predict(fit, frame) if fit else None
            if predicted is not None:
                return kind.title, loss / predicted - 1
        if self.forecast and self.forecast.variable:
            return "the forecast", loss / self.forecast.loss(frame[self.forecast.variable].to_numpy()) - 1
        return (TITLES["surface"], loss / self.surface.law.loss(N, D) - 1) if self.surface else None

    @cached_property
    def warnings(self) -> Notices:
        """The table's notices, then the fits'."""
        return Notices([*self.table.notices, *fit_notices(self)])

    def to_dict(self) -> dict[str, Any]:
        """Everything, as strict JSON."""
        table, frame = self.table, self.table.frame
        stored = {name: plain(getattr(self, name)) for name in ("options", "agreement", *_STORED)}
        if self.surface:
            stored["surface"] = {"a": self.surface.a, **stored["surface"]}
        for name, message in check_messages(self).items():
            check = stored.get(name) or stored["diagnostics"][name]
            check["message"] = message
        return {
            "format": FORMAT,
            "source": table.source,
            "rows": {
                "used": len(frame),
                "excluded": plain(table.excluded),
                "contradicted": list(self.runs.contradicted),
            },
            "range": plain({name: (frame[name].min(), frame[name].max()) for name in MEASURES if len(frame)}),
            "loss_unit": table.loss_unit,
            "counts": table.counts,
            "notices": plain(table.notices),
            "warnings": plain(self.warnings),
            "cost": {"scale": self.runs.cost.scale, "power": self.runs.cost.power},
            **stored,
            **{kind.key: plain(fit) for kind, fit in self.kinds.items() if kind.stored_as},
            "forecast": self.forecast and self.forecast.to_dict(),
            "runs": columns_of(frame),
            "curves": None if table.curves is None else columns_of(table.curves),
        }

    def save(self, path: str | Path, *, force: bool = False) -> None:
        """Write `fit.json`, which `load_analysis` reads back. Only `force` replaces another kind of file."""
        claim(Path(path), "saved fit", force)
        # One top-level key a line: readable at its head, and far quicker to write than full indentation.
        lines = (f'  "{key}": {json.dumps(value, allow_nan=False)}' for key, value in self.to_dict().items())
        write_file(Path(path), "{\n" + ",\n".join(lines) + "\n}\n")

    def _repr_html_(self) -> str:
        return as_html(summary_tables(self, advise(self), None, details=True), self.warnings)


def load_analysis(path: str | os.PathLike[str]) -> Analysis:
    """Read a saved analysis, given its file or the folder that holds `fit.json`."""
    return read_saved(path, FILE_NAME, "fit", FORMAT, _from_dict)


def is_saved_fit(path: str | os.PathLike[str]) -> bool:
    """Whether a path holds a saved fit rather than runs. A folder with both holds runs."""
    path = Path(path).expanduser()
    if path.is_dir():
        return (path / FILE_NAME).exists() and not (path / "runs.csv").exists()
    if path.suffix.lower() != ".json" or not path.is_file():
        return False
    return path.name == FILE_NAME or is_kind(path, "saved fit")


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


def _frame(saved: dict[str, Any], key: str) -> "pd.DataFrame":
    """A measure that a table lacks is null throughout. Any other has a positive number in every row."""
    import pandas as pd

    frame = pd.DataFrame(typed(saved, key, dict[str, list[Any]]))
    for name in MEASURES:
        frame[name] = values = np.array(typed(saved[key], name, list[float | None]), dtype=np.float64)
        if key == "runs" and not ((values > 0).all() or (name != "loss" and np.isnan(values).all())):
            raise ValueError(f"in {key!r}, some {name} are not positive numbers")
    typed(saved[key], "run", list[str])
    for name in {"row", "budget", "unique_tokens"} & {*frame}:
        typed(saved[key], name, list[float])
    return frame


def _from_dict(saved: dict[str, Any]) -> Analysis:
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
    runs = _runs_of(table, typed(saved, "options", FitOptions))
    for fit in saved["surface"], *saved["trends"].values(), *(saved.get(kind.key) for kind in KINDS):
        if fit:
            fit["law"] = fit.copy()  # a law's constants are stored beside its intervals
    hints = get_type_hints(Analysis)
    stored = {name: typed(saved, name, hints[name]) for name in _STORED}

    if saved["forecast"] == NOT_YET_FITTED:
        forecast = _attempt(lambda: _forecast(runs), "no-forecast", stored["refusals"])
    else:
        forecast = None if saved["forecast"] is None else Forecast.from_dict(saved["forecast"], runs.cost)
    contradicted = forecast.mistakes if forecast else typed(saved["rows"], "contradicted", tuple[int, ...])
    if forecast and not {*contradicted, forecast.lone_run} <= {*runs.plain_rows["row"], None}:
        raise ValueError("its forecast names rows that it does not hold")
    runs = replace(runs, contradicted=contradicted)
    laws: dict[str, Any] = {}
    for kind in KINDS:
        if not kind.stored_as:
            laws[kind.key] = _attempt(partial(kind.fit, runs, forecast), kind.refusal, stored["refusals"])
        elif saved.get(kind.key) is not None:
            laws[kind.key] = typed(saved, kind.key, kind.stored_as)
            kind.check(laws[kind.key])
    analysis = Analysis(runs=_with_strays(runs, laws), forecast=forecast, laws=laws, **stored)

    if analysis.surface:
        typed(saved["diagnostics"], "residual", float)
    for fit in analysis.surface, analysis.isoflop, analysis.envelope, *analysis.trends.values():
        if fit and (fit.samples or fit.intervals):
            names = fit.values.keys()
            if not (names - {"b"} <= fit.samples.keys() and names <= fit.intervals.keys()):
                raise ValueError("a constant lacks its resamples or its interval")
    return analysis
