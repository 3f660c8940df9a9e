"""Playing a design through on an imaginary clock, with imagined losses."""

import heapq
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..cell import Record
from .budgets import TimedDesign
from .data import DataSummary
from .design import PLENTY, Design, usual_centre
from .grid import PlannedCell
from .pace import Pace, Timing
from .settings import Study
from .trunks import own_shares


def usual_loss(entry: PlannedCell) -> float:
    """A loss that is lowest at the usual rate and the usual size."""
    cell = entry.cell
    if entry.role == "probe":
        return 2 + 0.05 * math.log(cell.lr / cell.recipe.usual_rate(cell.size)) ** 2
    level: float = entry.budget**-0.2  # or a longer run could seem to have stalled
    return level * (2 + 0.05 * math.log(cell.architecture.params / usual_centre(entry.budget)) ** 2)


@dataclass
class Simulation:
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
        while True:
            if len(queued) < (PLENTY * self.pace.workers if design.study.adaptive else 1):
                entries = design.wanted(self.results, self.notes.setdefault)
                queued = deque(entry for entry in entries if entry.cell.id not in self.seconds)
                shares = own_shares(entry.cell for entry in entries)
            while queued and len(running) < self.pace.workers:
                name = (entry := queued.popleft()).cell.id
                self.seconds[name] = self.pace.seconds(entry.cell) * shares.get(name, 1)
                heapq.heappush(running, (self.now + self.seconds[name], name, entry))
            if not running:
                return entries
            self.now, name, entry = heapq.heappop(running)
            value, seconds = loss(entry), self.seconds[name]
            status = "diverged" if value is None else "done"
            self.results[name] = Record(cell=entry.cell, status=status, loss=value, seconds=seconds)  # type: ignore[arg-type]
