"""`next_runs`: from a table, a sum to spend and a target, to the runs to make next and what they will do."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ..arrays import Interval, count_pairs, measures, positive
from ..errors import InputError, option
from ..findings import (
    Notice,
    Notices,
    Table,
    as_html,
    format_count,
    format_flops,
    format_loss,
    format_share,
    format_times,
    interval_name,
    span,
)
from ..forecast.choice import Chooser, WorkingLaw
from ..forecast.fitting import forecast_of
from ..forecast.law import Forecast, Prediction, contradictions
from ..forecast.method import NotDescribed
from ..forecast.priors import CONSTANTS
from ..runs import Runs
from ..stored import plain
from ..tables.read import Source, read_candidates
from ..tables.table import MEASURES, RunTable
from .candidates import FOLDER, NextRun, listed_runs, possible_runs, with_settings
from .result import Analysis, analyze

_BELOW = 10.0  # a run this many times cheaper than any so far shows its own misfit, and not the law
_SAME_RUN = 0.01  # in ln N and ln D
_REFITS = 15  # with simulated losses
_NARROWER = 0.9  # an interval that keeps more of its width than this has hardly changed
_MOST_COLUMNS = 3  # of a user's own, that are shown


def next_runs(
    table: RunTable | pd.DataFrame | Analysis,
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
    analysis = table if isinstance(table, Analysis) else analyze(table, resamples=0)
    runs = analysis.runs
    if runs.rows.empty:
        raise InputError(
            "The table has no finished run on fresh data. Make one, at the smallest size of use."
        )
    if len(runs.measured) < 3 or not runs.table.counts:
        raise InputError(
            f"To price a run, the table needs real counts of two of {option('params')}, {option('tokens')} "
            f"and {option('flops')}. Give the missing one as a column, a number or a formula."
        )
    at = max(runs.next_budget, 10 * spend) if at is None else float(positive(option("at"), at))
    for name, flops in ("spend", spend), ("at", at):
        if not 1e-6 * runs.rows["flops"].min() < flops < 1e35:
            raise InputError(f"{option(name, flops)} is far from any run's FLOPs. Write it like 1e20.")
    listed = None if candidates is None else read_candidates(candidates, runs.table.source.get("columns", {}))
    return _choose(analysis, spend, at, listed, max_runs)


def _choose(
    analysis: Analysis, spend: float, at: float, listed: pd.DataFrame | None, most: int
) -> "NextRuns":
    runs = analysis.runs
    forecast = _forecast(runs.plain_rows, runs)
    law = (
        WorkingLaw.of_forecast(forecast) if forecast and not forecast.variable else WorkingLaw.near(runs.rows)
    )
    N, D, C, _ = measures(runs.rows)

    log_sizes, log_tokens = np.log(N), np.log(D)

    def is_new(run: NextRun) -> bool:
        squares = (log_sizes - math.log(run.params)) ** 2 + (log_tokens - math.log(run.tokens)) ** 2
        return bool(squares.min() > _SAME_RUN**2)

    offered = (
        possible_runs(runs, law.law, min(spend, at)) if listed is None else listed_runs(listed, runs.cost)
    )
    offered = list(filter(is_new, offered))
    largest = max((x.flops for x in offered if x.flops <= spend), default=0.0)
    offered = [x for x in offered if x.flops >= min(C.min() / _BELOW, largest / 2)]
    sizes, tokens, costs = np.array([(x.params, x.tokens, x.flops) for x in offered], float).reshape(-1, 3).T
    if not np.any(costs <= spend):
        raise InputError(_nothing_to_run(spend, costs.min(initial=np.inf), listed is not None))

    best = float(law.law.best_size(at, runs.cost))
    chooser = Chooser(law, (N, D), (sizes, tokens), 6 * best * at / float(runs.cost(best)))
    fewest = max(CONSTANTS.fewest_runs - count_pairs(N, D), 1 if law.size_found else 2)
    chosen = [with_settings(offered[i], analysis) for i in chooser.choose(costs, spend, fewest, most)]
    chosen.sort(key=lambda run: (run.flops, run.params))
    return NextRuns(analysis=analysis, forecast=forecast, law=law, spend=spend, at=at, runs=tuple(chosen))


def _forecast(rows: pd.DataFrame, runs: Runs) -> Forecast | None:
    """With all its draws, and without the back-test, which would double the cost."""
    try:
        return forecast_of(rows, replace(runs.options, resamples=CONSTANTS.draws), runs.cost)
    except NotDescribed as error:
        if rows is runs.plain_rows:
            raise InputError(f"No further run would give a forecast to narrow. {error}") from error
    except InputError:
        pass
    return None


def _nothing_to_run(spend: float, cheapest: float, listed: bool) -> str:
    if listed and np.isinf(cheapest):
        return "Every candidate is in the table already. List runs that have not been made."
    costs = f": the cheapest candidate costs {format_flops(cheapest)}" if listed else ""
    return f"No run can be made for {format_flops(spend)} FLOPs{costs}. Raise {option('spend')}."


@dataclass(frozen=True, kw_only=True)
class Expected:
    """Medians over refits with simulated losses. The forecast itself will move with the real ones."""

    width: float
    width_range: Interval  # four refits in five lie in it
    size_factor: float
    size_found: bool


@dataclass(frozen=True, kw_only=True, eq=False)
class NextRuns:
    """`runs` to make, the forecast `now`, and what is `expected` of it afterwards."""

    analysis: Analysis = field(repr=False)
    forecast: Forecast | None = field(repr=False)
    law: WorkingLaw = field(repr=False)
    spend: float
    at: float
    runs: tuple[NextRun, ...]  # the cheapest first

    @property
    def flops(self) -> float:
        return sum(run.flops for run in self.runs)

    @cached_property
    def now(self) -> Prediction | None:
        """What `isoflop fit --at` gives."""
        forecast = self.forecast
        return forecast.at(forecast.amount_for(self.at, self.analysis.runs.rows)) if forecast else None

    @cached_property
    def _refits(self) -> list[Prediction]:
        N, D, C = np.array([(run.params, run.tokens, run.flops) for run in self.runs], float).T
        made = self.analysis.runs.plain_rows[["row", "run", *MEASURES]]
        added = pd.DataFrame(
            {"row": made["row"].max() + 1 + np.arange(len(N)), "params": N, "tokens": D, "flops": C}
        )
        added["run"] = [f"new run {row}" for row in added["row"]]
        found = []
        for losses in self.law.plausible_losses(N, D, _REFITS, self.analysis.options.seed):
            rows = pd.concat([made, added.assign(loss=losses)], ignore_index=True)
            forecast = _forecast(rows, self.analysis.runs)
            if forecast:
                found.append(forecast.at(forecast.amount_for(self.at, rows)))
        return found

    @cached_property
    def expected(self) -> Expected | None:
        """None if the table would most likely still have no forecast."""
        refits = self._refits
        if len(refits) <= _REFITS / 2:
            return None
        low, width, high = np.quantile([x.width for x in refits], [0.1, 0.5, 0.9]).tolist()
        return Expected(
            width=width,
            width_range=(low, high),
            size_factor=float(np.quantile([x.size_factor for x in refits], 0.5, method="lower")),
            size_found=sum(x.size_found for x in refits) > len(refits) / 2,
        )

    @property
    def expected_interval(self) -> Interval | None:
        """The expected width, around today's forecast."""
        if not (self.now and self.expected):
            return None
        factor = math.exp(self.expected.width)
        return self.now.loss / factor, self.now.loss * factor

    @property
    def calibrated(self) -> bool:
        predictions = [self.now] if self.now else self._refits
        return any(x.forecast.calibrated for x in predictions)

    @cached_property
    def warnings(self) -> Notices:
        return Notices([*self.analysis.table.notices, *_notices(self)])

    def to_dict(self) -> dict[str, Any]:
        stated = "loss", "interval", "params", "params_interval", "size_found", "width", "size_factor"
        found = {
            "spend": self.spend,
            "at": self.at,
            "flops": self.flops,
            "runs": [run.to_dict() for run in self.runs],
            "now": self.now and {name: getattr(self.now, name) for name in stated},
            "expected": self.expected and plain(self.expected) | {"interval": self.expected_interval},
            "calibrated": self.calibrated,
            "warnings": self.warnings,
        }
        return dict(plain(found))

    def _repr_html_(self) -> str:
        return as_html(plan_tables(self), self.warnings)


def plan_tables(plan: NextRuns) -> list[Table]:
    cells = [_cells(run) for run in plan.runs]
    header = list(dict.fromkeys(name for row in cells for name in row))
    title = f"Next runs, for {format_flops(plan.flops)} of {format_flops(plan.spend)} FLOPs"
    runs = Table(title, header, [[row.get(name, "") for name in header] for row in cells], list(_notes(plan)))
    commands = [run.command for run in plan.runs if run.command]
    return [runs._replace(command="\n  ".join(commands) or None), _forecast_table(plan)]


def _cells(run: NextRun) -> dict[str, str]:
    cells = {"Row": str(run.row)} if run.row else {}
    cells |= {"Parameters": format_count(run.params), "Tokens": format_count(run.tokens)}
    cells["FLOPs"] = format_flops(run.flops)
    if run.build:
        cells["Shape"] = str(run.build.architecture.size)
        if run.build.steps:
            cells["Steps"] = f"{run.build.steps:,}"
    if run.hyperparameters:
        cells |= {label: value for label, value, _ in run.hyperparameters.rows()}
    own = [name for name in run.columns if name not in cells][:_MOST_COLUMNS]
    return cells | {name: str(run.columns[name]) for name in own}


def _notes(plan: NextRuns) -> Iterator[str]:
    if any(run.build and not run.build.command for run in plan.runs):
        yield "A shape is width/layers/heads. Any model of your own with about those parameters will do."
    if plan.runs[0].command:
        yield f"Run these, and then fit the study together with the folder {FOLDER}."
    if not any(run.hyperparameters and run.hyperparameters.lr for run in plan.runs) and not plan.runs[0].row:
        yield "The table does not show the best learning rate. Set it as you did for the other runs."


def _forecast_table(plan: NextRuns) -> Table:
    now, after, title = plan.now, plan.expected, f"Forecast at {format_flops(plan.at)} FLOPs"
    rows, notes = [("Now", "none", "", "none")], []
    if now:
        width = f"±{format_share(now.width)}"
        rows = [("Now", width, span(now.interval, format_loss), _size(now.size_factor, now.size_found))]
    if after:
        interval = span(plan.expected_interval, format_loss)
        rows += [
            ("After", f"±{format_share(after.width)}", interval, _size(after.size_factor, after.size_found))
        ]
        notes = [
            f"Refits with simulated losses mostly give ±{span(after.width_range, format_share)}. "
            + (
                "The interval will move with the real losses."
                if plan.law.forecast
                else "They assume a usual law."
            )
        ]
    return Table(title, ("", "Loss", interval_name(plan.calibrated), "Best size"), rows, notes)


def _size(factor: float, found: bool) -> str:
    return f"in a range of {format_times(factor)}" if found and math.isfinite(factor) else "not determined"


def _notices(plan: NextRuns) -> Iterator[Notice]:
    now, after, runs = plan.now, plan.expected, plan.analysis.runs
    yield from contradictions(runs, plan.forecast)
    if plan.forecast:
        yield from (x for x in plan.forecast.notices(runs) if x.code in ("lone-run", "steepening"))
    more = f"Raise {option('spend')}"
    if plan.runs[0].row:
        more += ", or list other candidates"
    if not after:
        yield Notice("no-forecast", f"Even with these runs the table will have no forecast. {more}.")
    elif not after.size_found:
        yield Notice(
            "size-undetermined", "These runs may not settle the best size. Ask again once they are in."
        )
    if after and now and now.size_found and after.width > _NARROWER * now.width:
        largest = format_flops(runs.rows["flops"].max())
        message = (
            f"These runs will hardly narrow the interval of the loss. It narrows most with runs between "
            f"your largest, of {largest} FLOPs, and the target."
        )
        yield Notice("little-gain", f"{message} {more}." if plan.spend < plan.at else message)
