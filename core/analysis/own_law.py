"""`fit_law` and `load_law`: a law of the user's own, held against runs that it has not seen."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast, get_type_hints

import numpy as np

from ..arrays import Floats, Interval, Mask
from ..classic.results import outliers
from ..errors import InputError, option
from ..files import claim, write_file
from ..findings import (
    Notice,
    Notices,
    Table,
    as_html,
    counted,
    ends_text,
    format_count,
    format_flops,
    format_loss,
    interval_text,
    listing,
    run_label,
)
from ..forecast.backtest import Backtest, HoldOutError, back_test, named_runs
from ..forecast.priors import CONSTANTS
from ..laws.library import LIBRARY
from ..raw.headers import read_header
from ..solver.estimates import POOR_FIT, Objective, SolvedFit, band, check_resamples, robust_scale
from ..stored import columns_of, plain, read_saved, typed
from ..tables.table import Exclusion, RunTable
from .listing import MOST_ROWS, Rows, RunList, reading_rows, run_list

if TYPE_CHECKING:
    from ..solver.formula import FormulaLaw, Speed

FORMAT = 1
FILE_NAME = "law.json"
_HELD_SHARE = 0.2  # of the rows, in a back-test
_BACKTEST_RESAMPLES = 200
_PYTHON_EFFORT = 0.25  # of the usual search, for a function that must be called from Python


@dataclass(frozen=True, kw_only=True)
class LawOptions:
    resamples: int
    seed: int
    objective: Objective
    hold_out: tuple[str, ...]


def fit_law(
    function: Callable[..., Any] | str,
    frame: Any,
    bounds: Mapping[str, Interval | float] | None = None,
    *,
    columns: Mapping[str, str] | None = None,
    resamples: int = 1000,
    seed: int = 0,
    objective: Objective = "huber",
    hold_out: str | Sequence[str] = (),
    **reading: Any,
) -> "OwnLaw":
    """Fit a function, a formula or a law of the library to a DataFrame or a file, with no starting values.

    The arguments named in `bounds` are constants, each with its lowest and highest value, or one number to
    hold it there. The others are the table's columns, which `columns` can rename: {"x": "flops"}. `reading`
    is the options of `read_runs`: `loss` is what the law predicts, and rows that share a `run` are resampled
    together. Every tuning trial and checkpoint is kept. `objective` and `hold_out` are as for any fit.
    """
    from ..solver.formula import Formula, arguments_of  # late, so that a report needs no Numba
    from ..tables.law_inputs import read_law_inputs
    from ..tables.read import ReadOptions

    check_resamples(resamples, seed)
    bounds, renamed = dict(bounds or {}), dict(columns or {})
    if isinstance(function, str) and function in LIBRARY:
        function, usual = LIBRARY[function]
        bounds = usual | bounds
    law = Formula(function) if isinstance(function, str) else function
    in_frame = getattr(frame.frame if isinstance(frame, RunTable) else frame, "columns", ())
    names = arguments_of(law, [*bounds, *renamed, *map(str, in_frame)])
    unused = [name for name in (*bounds, *renamed) if name not in names]
    if unused:
        raise InputError(
            f"The law does not use {', '.join(map(repr, unused))}. Its names are {', '.join(names)}."
        )
    inputs = [name for name in names if name not in bounds]
    if not inputs:
        raise InputError(f"The law takes no column. Give {option('bounds')} for its constants alone.")
    hold_out = (hold_out,) if isinstance(hold_out, str) else tuple(hold_out)
    labels = [text.partition("=")[0] for text in hold_out]
    table = read_law_inputs(frame, {x: renamed.get(x, x) for x in inputs}, labels, ReadOptions(**reading))
    options = LawOptions(resamples=resamples, seed=seed, objective=objective, hold_out=hold_out)
    return _fit_table(law, inputs, bounds, table, options)


def _fit_table(
    function: Any, inputs: list[str], bounds: Mapping[str, Any], table: RunTable, options: LawOptions
) -> "OwnLaw":
    from ..solver.formula import FormulaLaw, checked_bounds, runnable
    from ..solver.search import Search

    frame, bounds = table.frame, checked_bounds(bounds)
    ready = runnable(function, {name: frame[name].to_numpy() for name in inputs}, bounds)
    law = FormulaLaw(ready.function, tuple(inputs), {name: low for name, (low, _) in bounds.items()})

    def fit(rows: Any, resamples: int) -> OwnLaw:
        search = Search(
            law,
            bounds,
            [rows[name].to_numpy() for name in inputs],
            rows["loss"].to_numpy(),
            objective=options.objective,
            seed=options.seed,
            effort=_PYTHON_EFFORT if ready.speed == "python" else None,
        )
        groups = rows["run"].factorize()[0] if table.source["columns"]["run"] else None
        found, undetermined = search.fit(groups, resamples)
        return OwnLaw(
            law=cast(FormulaLaw, found.law),
            intervals=found.intervals,
            samples=found.samples,
            objective=found.objective,
            on_bound=found.on_bound,
            resampling=found.resampling,
            formula=ready.formula,
            bounds=dict(bounds),
            undetermined=undetermined,
            speed=ready.speed,
            options=options,
            scale=_scale(inputs, frame),
            table=replace(table, frame=rows),
        )

    whole = fit(frame, options.resamples)
    x = (frame[whole.scale] if whole.scale in frame else 6 * frame["params"] * frame["tokens"]).to_numpy()

    def tested(held: Mask) -> OwnLaw:
        early = fit(frame[~held], min(options.resamples, _BACKTEST_RESAMPLES))
        order = np.flatnonzero(held)[np.argsort(-x[held], kind="stable")]
        test = back_test(
            frame,
            x,
            whole.inputs(frame),
            ~held,
            order,
            early.law,
            early.run_interval if early.samples else None,
        )
        if not all(0 < run.predicted < np.inf for run in test.runs):
            raise InputError("The law then gives no loss for some of those runs.")
        return replace(whole, backtest=test)

    if options.hold_out:
        held = named_runs(frame, options.hold_out)
        try:
            return tested(held)
        except InputError as error:
            raise HoldOutError.too_little(error) from error
    if options.resamples:
        second_largest = x[x < x.max()].max(initial=-np.inf)
        with suppress(InputError):
            return tested(x > min(np.quantile(x, 1 - _HELD_SHARE), second_largest))
    return whole


def _scale(columns: Sequence[str], frame: Any) -> str:
    """Compute where the law has it, and else the input that spans the most orders of magnitude."""
    if "flops" in columns or {"params", "tokens"} <= {*columns}:
        return "flops"
    if "params" in columns:
        return "params"
    return max(columns, key=lambda name: np.ptp(np.log1p(abs(frame[name].to_numpy()))))


def _in_plain_units(values: Floats, column: str) -> Floats:
    header = read_header(column)
    return (header.log_base**values if header.log_base else values) * header.scale


@dataclass(frozen=True, kw_only=True, eq=False)
class OwnLaw(SolvedFit):
    """A fitted law: its `values`, `intervals` and `objective`, and `predict` for other rows."""

    law: "FormulaLaw"
    formula: str | None  # None for a function that amounts to none
    bounds: dict[str, Interval]
    undetermined: tuple[str, ...]  # the constants that the runs do not fix
    speed: "Speed"
    options: LawOptions
    scale: str  # the input along which the back-test reaches, or "flops" for 6ND
    backtest: Backtest | None = field(default=None, repr=False)
    table: RunTable = field(repr=False)

    def inputs(self, frame: Any) -> list[Floats]:
        """From a frame or a mapping, under the law's names or the table's."""
        in_table = self.table.source["columns"]
        names = [x if x in frame else in_table[x] for x in self.law.columns]
        lacking = [x for x, name in zip(self.law.columns, names, strict=True) if name not in frame]
        if lacking:
            raise InputError(f"A prediction needs {' and '.join(map(repr, lacking))}.")
        inputs = []
        for own, name in zip(self.law.columns, names, strict=True):
            values = np.asarray(frame[name], dtype=np.float64)
            has_unit = name != own and own in self.table.source.get("converted", ())
            inputs.append(_in_plain_units(values, name) if has_unit else values)
        return inputs

    def predict(self, frame: Any) -> Floats:
        inputs = np.broadcast_arrays(*self.inputs(frame))
        return np.broadcast_to(self.law.loss(*inputs), inputs[0].shape).copy()[()]

    def predict_interval(self, frame: Any) -> tuple[Floats, Floats]:
        """For one more run: the doubt about the constants and the runs' scatter, if the form is right."""
        return self.run_interval(*self.inputs(frame))

    def run_interval(self, *inputs: Floats) -> tuple[Floats, Floats]:
        losses, residuals = self.resampled_losses(*inputs), np.log1p(self.errors)
        scatter = max(robust_scale(residuals, len(self.bounds)), float(np.sqrt(np.mean(residuals**2))))
        normals = np.random.default_rng(self.options.seed).standard_normal(losses.shape[-1])
        return band(losses * np.exp(scatter * normals))

    @property
    def errors(self) -> Floats:
        """Observed over predicted loss, less 1, for each row."""
        errors: Floats = self.table.frame["loss"].to_numpy() / self.predict(self.table.frame) - 1
        return errors

    @cached_property
    def warnings(self) -> Notices:
        return Notices(_notices(self))

    def to_dict(self) -> dict[str, Any]:
        """Everything, as strict JSON."""
        return {
            "format": FORMAT,
            "formula": self.formula,
            "inputs": list(self.law.columns),
            "values": self.values,
            "source": self.table.source,
            "warnings": plain(self.warnings),
            **{name: plain(getattr(self, name)) for name in _STORED},
            "excluded": plain(self.table.excluded),
            "runs": columns_of(self.table.frame),
        }

    def save(self, path: str | Path, *, force: bool = False) -> None:
        """Write `law.json`, which `load_law` reads back. Only `force` replaces another kind of file."""
        claim(Path(path), "saved law", force)
        write_file(Path(path), json.dumps(self.to_dict(), allow_nan=False) + "\n")

    def _repr_html_(self) -> str:
        return as_html(law_tables(self), self.warnings)


_STORED = [x.name for x in fields(OwnLaw) if x.name not in ("law", "table")]


def load_law(path: str | os.PathLike[str], function: Callable[..., Any] | None = None) -> OwnLaw:
    """Read what `fit_law` saved. Code is never saved, so a law with no formula needs its `function`."""
    found = read_saved(path, FILE_NAME, "law", FORMAT, partial(_from_dict, function=function))
    if not found:
        raise InputError(
            f"The law in {path} has no formula, and code is never saved. Pass its {option('function')}."
        )
    return found


def _from_dict(saved: dict[str, Any], function: Callable[..., Any] | None) -> OwnLaw | None:
    import pandas as pd

    from ..solver.formula import Formula, FormulaLaw, Speed, checked_bounds, runnable

    hints = get_type_hints(OwnLaw, localns={"FormulaLaw": FormulaLaw, "Speed": Speed})
    stored = {name: typed(saved, name, hints[name]) for name in _STORED}
    table = RunTable(
        frame=pd.DataFrame(typed(saved, "runs", dict[str, list[float | str]])),
        excluded=typed(saved, "excluded", tuple[Exclusion, ...]),
        source=typed(saved, "source", dict),
    )
    inputs, values = typed(saved, "inputs", tuple[str, ...]), typed(saved, "values", dict[str, float])
    columns = {name: typed(saved["runs"], name, Floats) for name in inputs}
    given = Formula(stored["formula"]) if stored["formula"] else function
    if given is None:
        return None
    if isinstance(given, Formula) and not {*given.names} <= {*inputs, *values}:
        raise ValueError("its formula names something that it does not hold")
    ready = runnable(given, columns, checked_bounds(stored["bounds"]))
    law = FormulaLaw(ready.function, inputs, {name: values[name] for name in stored["bounds"]})
    return OwnLaw(law=law, table=table, **stored)


def law_tables(fit: OwnLaw) -> list[Table]:
    title = f"{fit.table.source['columns']['loss']} = {fit.formula or 'your function'}"
    note = (
        f"Objective ({fit.options.objective}) {fit.objective:.6g} over {len(fit.table.frame):,} rows; "
        f"residuals {_residual(fit):.2%} (root mean square)."
    )
    constants = fit.constants_table(title, [note], fit.on_bound)
    return [constants, fit.backtest.table(fit.scale, calibrated=False)] if fit.backtest else [constants]


def prediction_table(fit: OwnLaw, at: Mapping[str, float]) -> Table:
    interval = interval_text(fit.predict_interval(at) if fit.samples else None, format_loss)
    where = ", ".join(f"{name} = {format_flops(x)}" for name, x in at.items())
    return Table(f"At {where}", notes=[f"The law gives {format_loss(float(fit.predict(at)))}{interval}."])


def law_setup(fit: OwnLaw) -> Rows:
    bounds = "; ".join(f"{name} {ends_text(ends, '{:g}'.format)}" for name, ends in fit.bounds.items())
    return [("Rows", f"{len(fit.table.frame):,}"), ("Bounds", bounds), *reading_rows(fit.table, fit.options)]


def law_run_table(fit: OwnLaw) -> RunList:
    frame, names = fit.table.frame, fit.table.source["columns"]
    shown = {name: (names[name], format_count) for name in fit.law.columns}
    notes = ["A residual is how far the actual value lies above the law."]
    return run_list(fit.table, len(frame), frame[:MOST_ROWS], fit.errors[:MOST_ROWS], shown, notes, set())


def _notices(fit: OwnLaw) -> Iterator[Notice]:
    yield from fit.table.notices
    left_out = fit.table.excluded
    if left_out:
        reasons = listing(list(dict.fromkeys(x.reason for x in left_out)), 3, "; ")
        verb = "is" if len(left_out) == 1 else "are"
        yield Notice("left-out", f"{counted(len(left_out), 'row')} {verb} left out: {reasons}.")
    if fit.speed == "python":
        yield Notice(
            "slower",
            "Numba cannot compile this function, so the fit calls it from Python, which is much slower.",
        )
    if fit.undetermined:
        yield Notice(
            "undetermined",
            f"The data do not determine {', '.join(fit.undetermined)}: very different values fit as well. "
            "Hold one fixed, or add runs that vary what it acts on.",
        )
    if fit.on_bound:
        yield Notice(
            "on-bound",
            f"The optimum is on a bound of {', '.join(fit.on_bound)}. Widen it, unless it is a true limit.",
        )
    if fit.options.resamples and not fit.samples:
        yield Notice("no-interval", "There are no intervals: too few runs show how large the noise is.")
    far = [
        x for x in outliers(fit.table.frame, np.log1p(fit.errors)) if abs(x.error) > CONSTANTS.contradiction
    ]
    if far:
        rows = listing([f"{run_label(x.run, x.row)} ({x.error:+.1%})" for x in far], 6)
        yield Notice("outliers", f"Far from the law, and kept in the fit and its intervals: {rows}.")
    if _residual(fit) > POOR_FIT:
        yield Notice(
            "poor-fit", f"The law misses the losses by {_residual(fit):.1%}, so its form may not suit them."
        )


def _residual(fit: OwnLaw) -> float:
    return float(np.sqrt(np.mean(fit.errors**2)))
