"""`next_runs`."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import pandas as pd

from ..analysis.result import Fits
from ..arrays import positive
from ..describe.next_runs import plan_tables, plan_warnings
from ..errors import InputError, option
from ..findings import Notices, as_html
from ..planning.candidates import NextRun
from ..planning.plan import Plan, plan_runs
from ..stored import plain
from ..tables.candidates import read_candidates
from ..tables.sources import Source
from ..tables.table import RunTable
from .analysis import analyze


def next_runs(
    table: RunTable | pd.DataFrame | Fits,
    *,
    spend: float,
    at: float | None = None,
    candidates: Source | None = None,
    max_runs: int = 8,
) -> "NextRuns":
    """The runs, costing `spend` FLOPs or less together, that most narrow the forecast `at` a budget.

    `at` is by default ten times the larger of `spend` and the largest run. `candidates` is a file or a
    DataFrame of runs to choose from, with two of parameters, tokens and FLOPs; a loss in it is never read.
    """
    spend = float(positive(option("spend"), spend))
    if not isinstance(max_runs, int) or not 1 <= max_runs <= 64:
        raise InputError(f"{option('max_runs')} is a whole number from 1 to 64, not {max_runs!r}.")
    fits = table if isinstance(table, Fits) else analyze(table, resamples=0)
    if fits.fitted_rows.empty:
        raise InputError(
            "The table has no finished run on fresh data. Make one, at the smallest size of use."
        )
    if len(fits.measured) < 3 or not fits.table.counts:
        raise InputError(
            f"To price a run, the table needs real counts of two of {option('params')}, {option('tokens')} "
            f"and {option('flops')}. Give the missing one as a column, a number or a formula."
        )
    at = max(fits.next_budget, 10 * spend) if at is None else float(positive(option("at"), at))
    for name, flops in ("spend", spend), ("at", at):
        if not 1e-6 * fits.fitted_rows["flops"].min() < flops < 1e35:
            raise InputError(f"{option(name, flops)} is far from any run's FLOPs. Write it like 1e20.")
    listed = None if candidates is None else read_candidates(candidates, fits.table.source.get("columns", {}))
    plan = plan_runs(fits, spend, at, listed, max_runs)
    return NextRuns(**{field.name: getattr(plan, field.name) for field in fields(plan)})


@dataclass(frozen=True, kw_only=True, eq=False)
class NextRuns(Plan):
    """`runs` to make, the forecast `now`, and what is `expected` of it afterwards."""

    @cached_property
    def warnings(self) -> Notices:
        return Notices([*self.fits.table.notices, *plan_warnings(self)])

    def to_dict(self) -> dict[str, Any]:
        now, after = self.now, self.expected
        found = {
            "spend": self.spend,
            "at": self.at,
            "flops": self.flops,
            "runs": [_run(run) for run in self.runs],
            "now": now and vars(now) | {"width": now.width, "size_factor": now.size_factor},
            "expected": after and vars(after) | {"interval": self.expected_interval},
            "warnings": list(self.warnings),
        }
        return dict(plain(found))

    def _repr_html_(self) -> str:
        return as_html(plan_tables(self), self.warnings)


def _run(run: NextRun) -> dict[str, Any]:
    shape, settings = run.build.to_dict() if run.build else {}, run.hyperparameters
    return {
        "params": run.params,
        "tokens": run.tokens,
        "flops": run.flops,
        "steps": shape.get("steps"),
        "lr": settings and settings.lr,
        "command": run.command,
        "model": shape or None,
        "hyperparameters": settings and settings.values | {"intervals": settings.intervals},
        "row": run.row,
        "columns": run.columns,
    }
