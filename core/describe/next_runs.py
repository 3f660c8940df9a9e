"""The runs to make next, and what they will do for the forecast."""

import math
from collections.abc import Iterator

from ..errors import option
from ..findings import Notice, Table
from ..planning.candidates import FOLDER, NextRun
from ..planning.plan import Plan
from ..quantities import format_count, format_flops, format_loss, format_share, format_times, span
from .hyperparameters import setting_format, setting_label

_NARROWER = 0.9  # an interval that keeps more of its width than this has hardly changed
_MOST_COLUMNS = 3  # of a user's own, that are shown


def plan_tables(plan: Plan) -> list[Table]:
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
        cells |= {"Steps": f"{run.build.steps:,}"} if run.build.steps else {}
    if settings := run.hyperparameters:
        for name, value in settings.values.items():
            cells[setting_label(name, settings.batch_unit)] = setting_format(name)(float(value))
    own = [name for name in run.columns if name not in cells][:_MOST_COLUMNS]
    return cells | {name: str(run.columns[name]) for name in own}


def _notes(plan: Plan) -> Iterator[str]:
    if any(run.build and not run.build.command for run in plan.runs):
        yield "A shape is width/layers/heads. Any model of your own with about those parameters will do."
    if plan.runs[0].command:
        yield f"Run these, and then fit the study together with the folder {FOLDER}."
    if not any(run.hyperparameters and run.hyperparameters.lr for run in plan.runs) and not plan.runs[0].row:
        yield "The table does not show the best learning rate. Set it as you did for the other runs."


def _forecast_table(plan: Plan) -> Table:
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
            + ("The interval will move with the real losses." if plan.law.fit else "They assume a usual law.")
        ]
    return Table(title, ("", "Loss", "95% interval", "Best size"), rows, notes)


def _size(factor: float, found: bool) -> str:
    return f"in a range of {format_times(factor)}" if found and math.isfinite(factor) else "not determined"


def plan_warnings(plan: Plan) -> Iterator[Notice]:
    now, after = plan.now, plan.expected
    more = f"Raise {option('spend')}" + ", or list other candidates" * bool(plan.runs[0].row)
    if not after:
        yield Notice("no-forecast", f"Even with these runs the table will have no forecast. {more}.")
    elif not after.size_found:
        yield Notice(
            "size-undetermined", "These runs may not settle the best size. Ask again once they are in."
        )
    if after and now and now.size_found and after.width > _NARROWER * now.width:
        largest = format_flops(plan.fits.fitted_rows["flops"].max())
        yield Notice(
            "little-gain",
            f"These runs will hardly narrow the interval of the loss. It narrows most with runs between "
            f"your largest, of {largest} FLOPs, and the target." + f" {more}." * (plan.spend < plan.at),
        )
