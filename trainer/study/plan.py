"""What a study will run and how long that takes, from playing its design on an imaginary clock."""

import heapq
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ...core.findings import format_duration, format_flops
from ..cell import Record, own_shares, spent_flops
from .design import CELLS_IN_HAND, Design, nearest_size, usual_centre
from .grid import AXES, DataSummary, Grid, PlannedCell, estimate_data
from .settings import Study
from .sweep import Runner
from .timed import FINISH_SECONDS, Pace, TimedDesign, Timing, survey

_OVERHEAD = 4.0 + FINISH_SECONDS  # with starting the workers
_ANY_SPEEDS = [(1.0, 1e12)]  # for a command, whose time is not reported
_ROUGH = "Parameters, tokens and steps are those of our model. The study will go by what your script reports."
_CELL_COLUMNS = (
    "params",
    "flops_per_token",
    "batch_size",
    "steps",
    "tokens",
    "flops",
    "seed",
    "lr",
    "warmup",
)


@dataclass(frozen=True)
class StudyPlan:
    """What a study is expected to run. An adaptive one then follows its results."""

    entries: list[PlannedCell]
    grid: Grid
    simulation: "Simulation"
    seconds: float | None  # unknown for a command with given budgets, which planning does not run
    notes: list[str]

    @property
    def flops(self) -> float:
        return spent_flops([entry.cell for entry in self.entries])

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

    def _row(self, entry: PlannedCell) -> dict[str, Any]:
        cell = entry.cell
        row: dict[str, Any] = {"size": str(cell.size), "budget": entry.budget}
        row |= {name: getattr(cell, name) for name in _CELL_COLUMNS}
        for axis in AXES:
            row |= axis.columns(cell)
        epochs = self.grid.epochs_of(cell)
        row["epochs"] = None if math.isnan(epochs) else epochs
        row["seconds"] = None if self.seconds is None else self.simulation.seconds[cell.id]
        return row


def make_plan(study: Study, runner: Runner) -> StudyPlan:
    data, notes = (runner.data, [_ROUGH]) if study.command else estimate_data(study)
    add_edges = not study.sizes  # there is no foreseeing which of the given sizes' edges will want more
    design: Design
    if study.time:
        found = survey(study, data, runner)
        simulation = Simulation(Pace.from_survey(found), now=_OVERHEAD)
        design = simulation.timed_design(study, data, found.scale, count=runner.count, add_edges=add_edges)
    else:
        design = Design(study, data, runner.count, add_edges)
        simulation = Simulation(_measure(design, runner), now=_OVERHEAD)
    entries = simulation.play(design)
    notes += simulation.notes
    if study.command and not study.time:
        return StudyPlan(entries, design.grid, simulation, None, notes)

    pace = simulation.pace
    seconds = simulation.now + pace.setup_seconds(entry.cell for entry in entries)
    budget = design.confirmation_budget(max(entry.budget for entry in entries), {}) if study.confirms else 0
    if budget:
        size = nearest_size(study.sizes or design.ladder, design.grid, usual_centre(budget))
        took = pace.seconds(design.single(size, budget, 0, {}).cell) / pace.speedup
        seconds += took
        notes.append(f"The time includes {format_duration(took)} to confirm at {format_flops(budget)} FLOPs.")
    return StudyPlan(entries, design.grid, simulation, seconds, notes)


def _measure(design: Design, runner: Runner) -> Pace:
    if design.study.command:
        return Pace(_ANY_SPEEDS, runner.workers)
    pace = runner.measure(design.expected)
    for grid in design.other_models:
        twins = [grid.at_budget(cell.size, cell.flops) for cell in design.expected]
        pace.by_model[grid.recipe.model] = runner.measure(twins).speeds
    return pace


def usual_loss(entry: PlannedCell) -> float:
    """A loss that is lowest at the usual rate and the usual size."""
    cell = entry.cell
    if entry.role == "probe":
        return 2 + 0.05 * math.log(cell.lr / cell.recipe.usual_rate(cell.size)) ** 2
    level: float = entry.budget**-0.2  # or a longer run could seem to have stalled
    return level * (2 + 0.05 * math.log(cell.architecture.params / usual_centre(entry.budget)) ** 2)


@dataclass
class Simulation:
    """An imaginary clock, on which cells take the time that `pace` says, and end with imagined losses."""

    pace: Pace
    now: float = 0.0
    results: dict[str, Record] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)  # that each cell took
    notes: dict[str, None] = field(default_factory=dict)  # the design's, in order and once each

    def timed_design(self, study: Study, data: DataSummary, scale: float, **options: Any) -> TimedDesign:
        survey = self.pace.survey(scale)
        return TimedDesign(study, data, survey, Timing(lambda: (study.time or 0) - self.now), **options)

    def play(
        self, design: Design, loss: Callable[[PlannedCell], float | None] = usual_loss
    ) -> list[PlannedCell]:
        running: list[tuple[float, str, PlannedCell]] = []
        queued = deque[PlannedCell]()
        in_hand = CELLS_IN_HAND * self.pace.workers if design.study.adaptive else 1
        while True:
            if len(queued) < in_hand:
                entries = design.wanted(self.results, self.notes.setdefault)
                queued = deque(entry for entry in entries if entry.cell.id not in self.seconds)
                shares = own_shares(entry.cell for entry in entries)
            while queued and len(running) < self.pace.workers:
                entry = queued.popleft()
                name = entry.cell.id
                self.seconds[name] = self.pace.seconds(entry.cell) * shares.get(name, 1)
                heapq.heappush(running, (self.now + self.seconds[name], name, entry))
            if not running:
                return entries
            self.now, name, entry = heapq.heappop(running)
            value = loss(entry)
            self.results[name] = Record(
                cell=entry.cell,
                status="diverged" if value is None else "done",
                loss=value,
                seconds=self.seconds[name],
            )
