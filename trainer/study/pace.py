"""How long cells will take, and how long is left."""

import heapq
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from statistics import median_low
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..cell import Cell, Record

Decision = TypeVar("Decision")


class Setup(NamedTuple):
    """The seconds that a shape costs a GPU's worker the first time."""

    on_card: float  # checking, tracing and capturing
    off_card: float  # compiling, which other runs train through


@dataclass
class Pace:
    """Measured speeds of one worker, by FLOPs per token. Other sizes are interpolated in logarithms."""

    speeds: list[tuple[float, float]]  # FLOPs per token, and FLOP/s
    workers: int
    correction: float = 1.0  # how much longer finished cells took than the speeds foretold
    setups: list[Setup] = field(default_factory=list)  # of the shapes that were timed on a GPU
    speedup: float = 1.0  # of a cell that has the machine to itself
    start_seconds: float = 0.0  # that every cell of a user's script takes besides training
    # In place of `speeds`, for a study's further counts of experts: routing takes time but few FLOPs.
    with_experts: dict[int | None, list[tuple[float, float]]] = field(default_factory=dict)

    def survey(self, scale: float) -> dict[str, Any]:
        """As a timed study stores it."""
        stored = {"speeds": self.speeds, "workers": self.workers, "speedup": self.speedup}
        return stored | {"scale": scale, "start": self.start_seconds}

    @classmethod
    def from_survey(cls, survey: dict[str, Any]) -> "Pace":
        speedup, start = survey.get("speedup", 1.0), survey.get("start", 0.0)
        return cls(survey["speeds"], survey["workers"], speedup=speedup, start_seconds=start)

    def _measured_seconds(self, cell: Cell) -> float:
        sizes, speeds = np.log(sorted(self.with_experts.get(cell.architecture.experts, self.speeds))).T
        evaluations = math.ceil(cell.steps / (cell.eval_interval or cell.steps))
        held_out = evaluations * cell.eval_windows * cell.block_size * cell.flops_per_token / 3
        speed = math.exp(np.interp(math.log(cell.flops_per_token), sizes, speeds))
        return (cell.flops + held_out) / speed

    def seconds(self, cell: Cell) -> float:
        return self.start_seconds + self.correction * self._measured_seconds(cell)

    def learn(self, records: Iterable[Record]) -> None:
        if done := [record for record in records if record.status == "done"]:
            # A shape's first cell also compiles, which the cells to come will not repeat.
            usual = median_low(record.setup_seconds for record in done)
            took = sum(
                (record.seconds + min(record.setup_seconds, usual)) / record.sharing for record in done
            )
            took = max(took - self.start_seconds * len(done), took / 4)
            self.correction = took / sum(self._measured_seconds(record.cell) for record in done)

    def setup_seconds(self, cells: Iterable[Cell]) -> float:
        """What these cells' shapes add: the longest compile, and each one's time on the card."""
        if not self.setups:
            return 0.0
        on_card, off_card = np.transpose(self.setups)
        return float(off_card.max() + np.median(on_card) * len({cell.shape for cell in cells}))

    def span(self, cells: Iterable[Cell]) -> float:
        """Seconds until the last ends, when each goes in turn to the first free worker."""
        free = [0.0] * self.workers
        for cell in cells:
            heapq.heapreplace(free, free[0] + self.seconds(cell))
        return max(free)


@dataclass
class Timing:
    """All that a timed study knows of time. What it decides from that is frozen, so that it can resume."""

    left: Callable[[], float]  # seconds
    decided: dict[str, Any] = field(default_factory=dict)
    save: Callable[[], None] = lambda: None

    def frozen(self, name: str, decide: Callable[[], Decision]) -> Decision:
        """The JSON value decided under this name, decided now if need be."""
        if name not in self.decided:
            self.decided[name] = decide()
            self.save()
        decision: Decision = self.decided[name]
        return decision
