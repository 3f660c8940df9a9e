"""How long cells will take, and how long is left."""

import heapq
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .cell import Cell, Record


@dataclass
class Pace:
    """Measured speeds of one worker, by FLOPs per token. Other sizes are interpolated in logarithms."""

    speeds: list[tuple[float, float]]  # FLOPs per token, and FLOP/s
    workers: int
    correction: float = 1.0  # how much longer finished cells took than the speeds foretold

    def _measured_seconds(self, cell: Cell) -> float:
        sizes, speeds = np.log(sorted(self.speeds)).T
        evaluations = math.ceil(cell.steps / (cell.eval_interval or cell.steps))
        held_out = evaluations * cell.eval_windows * cell.block_size * cell.flops_per_token / 3
        return (cell.flops + held_out) / math.exp(np.interp(math.log(cell.flops_per_token), sizes, speeds))

    def seconds(self, cell: Cell) -> float:
        return self.correction * self._measured_seconds(cell)

    def learn(self, records: Iterable[Record]) -> None:
        if done := [record for record in records if record.status == "done"]:
            took = sum((record.seconds + record.setup_seconds) / record.sharing for record in done)
            self.correction = took / sum(self._measured_seconds(record.cell) for record in done)

    def span(self, cells: Iterable[Cell]) -> float:
        """Seconds until the last ends, when each goes in turn to the first free worker."""
        free = [0.0] * self.workers
        for cell in cells:
            heapq.heapreplace(free, free[0] + self.seconds(cell))
        return max(free)


@dataclass
class Timing:
    """All that a timed study knows of time. What it decides from that is frozen, so that it can resume."""

    pace: Pace
    left: Callable[[], float]  # seconds
    frozen: Callable[
        [str, Callable[[], Any]], Any
    ]  # the JSON value decided under a name, decided now if need be
