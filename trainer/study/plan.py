"""A forecast of what a study will run, and how long that takes."""

import math
from dataclasses import dataclass
from typing import Any

from ...core.models.architecture import Size
from ...core.quantities import format_duration, format_flops
from .data import DataSummary, estimate_data
from .design import Design, usual_centre
from .grid import Grid, PlannedCell
from .pace import Pace
from .runner import Runner
from .settings import Study
from .simulation import Simulation
from .trunks import spent_flops

FINISH_SECONDS = 5.0  # fitting and the report
_OVERHEAD = 4.0 + FINISH_SECONDS  # with starting the workers
_ROUGH = "Parameters, tokens and steps are those of our model. The study will go by what your script reports."


def _size_for(study: Study, grid: Grid, budget: float) -> Size:
    centre = usual_centre(budget)
    return min(
        study.sizes or study.usable(grid.recipe.ladder),
        key=lambda size: abs(math.log(grid.architecture(size).params / centre)),
    )


def survey(study: Study, data: DataSummary, runner: Runner) -> dict[str, Any]:
    """For a timed study: the scale that the time allows, and the speed of sizes around it."""
    assert study.time

    def pace(scale: float, budgets: list[float]) -> Pace:
        grid = Grid(study, data, scale, runner.count)
        sized = [(_size_for(study, grid, budget), budget) for budget in budgets]
        return runner.measure([grid.at_budget(size, C) for size, C in sized])

    guess = runner.usual_budget()
    top = study.time * runner.workers * pace(guess, [guess]).speeds[0][1] / 8
    return pace(top / 30, [top / 1000, top / 30, top, top * 10]).survey(top / 30)


@dataclass(frozen=True)
class Plan:
    """What a study is expected to run. An adaptive one then follows its results."""

    entries: list[PlannedCell]
    grid: Grid
    simulation: Simulation
    seconds: float | None  # unknown for a command with given budgets, which planning does not run
    notes: list[str]

    @property
    def flops(self) -> float:
        return spent_flops([entry.cell for entry in self.entries])

    def _row(self, entry: PlannedCell) -> dict[str, Any]:
        cell, epochs = entry.cell, self.grid.epochs(entry.cell.tokens, entry.cell.unique_tokens)
        names = "params", "flops_per_token", "batch_size", "steps", "tokens", "flops", "seed", "unique_tokens"
        rates = {"lr": cell.lr, "warmup": cell.warmup}
        row = {name: getattr(cell, name) for name in names} | rates
        row |= {
            "experts": cell.architecture.experts or 1,
            "total_params": cell.params if cell.model else cell.architecture.total_params,
            "epochs": None if math.isnan(epochs) else epochs,
            "seconds": self.seconds and self.simulation.seconds[cell.id],
        }
        return {"size": str(cell.size), "budget": entry.budget} | row

    def to_dict(self) -> dict[str, Any]:
        entries = sorted(self.entries, key=lambda entry: (entry.budget, entry.cell.params, entry.cell.seed))
        return {
            "cells": [self._row(entry) for entry in entries if entry.role != "probe"],
            "probes": [self._row(e) for e in entries if e.role == "probe"],
            "block_size": self.grid.block_size,
            "batch_size": max(entry.cell.batch_size for entry in entries),
            "flops": self.flops,
            "seconds": self.seconds,
            "workers": self.simulation.pace.workers,
            "notes": self.notes,
        }


def make_plan(study: Study, runner: Runner) -> Plan:
    data, notes = (runner.data, [_ROUGH]) if study.command else estimate_data(study)
    add_edges = not study.sizes  # there is no foreseeing which of the given sizes' edges will want more
    if study.time:
        found = survey(study, data, runner)
        simulation = Simulation(Pace.from_survey(found), now=_OVERHEAD)
        design: Design = simulation.timed_design(
            study, data, found["scale"], count=runner.count, add_edges=add_edges
        )
    else:
        design = Design(study, data, runner.count, add_edges)
        pace = Pace([(1, 1e12)], runner.workers) if study.command else runner.measure(design.expected)
        for grid in design.other_grids:
            twins = [grid.at_budget(cell.size, cell.flops) for cell in design.expected]
            pace.with_experts[twins[0].architecture.experts] = runner.measure(twins).speeds
        simulation = Simulation(pace, now=_OVERHEAD)
    entries = simulation.play(design)
    setup = simulation.pace.setup_seconds(entry.cell for entry in entries)
    notes, seconds = notes + list(simulation.notes), simulation.now + setup
    if study.command and not study.time:
        return Plan(entries, design.grid, simulation, None, notes)
    if study.confirms and (budget := design.confirmation_budget(max(e.budget for e in entries), {})):
        cell = design.single(_size_for(study, design.grid, budget), budget, 0, {}).cell
        seconds += (took := simulation.pace.seconds(cell) / simulation.pace.speedup)
        notes.append(f"The time includes {format_duration(took)} to confirm at {format_flops(budget)} FLOPs.")
    return Plan(entries, design.grid, simulation, seconds, notes)
