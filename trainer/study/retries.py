"""Training a cell again, at half its rate, when it diverged, stalled or lies far above its neighbours.

The better of the two is the study's run, and the other is listed as a probe. A result can only add to the
evidence against a cell, so the order in which cells finish does not matter.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import combinations
from typing import Any

from ..cell import Record
from .grid import PlannedCell

Losses = list[tuple[PlannedCell, float]]


def _grouped(losses: Losses, key: Callable[[PlannedCell], Any]) -> Iterator[Losses]:
    groups = defaultdict[Any, Losses](list)
    for entry, loss in losses:
        groups[key(entry)].append((entry, loss))
    return iter(groups.values())


def _above_shorter_runs(losses: Losses, tolerance: float) -> Iterator[str]:
    """Those that another run of their model beat with no more tokens. Repeated data can do that fairly."""
    fresh = [run for run in losses if not run[0].cell.unique_tokens]
    for runs in _grouped(fresh, lambda e: e.cell.architecture):
        best = math.inf
        for entry, loss in sorted(runs, key=lambda run: (run[0].budget, run[1])):
            if loss > best + tolerance:
                yield entry.cell.id
            best = min(best, loss)


def _above_their_valley(losses: Losses, tolerance: float) -> Iterator[str]:
    """A valley is convex, so no size belongs above the line between a smaller and a larger one."""
    for runs in _grouped(losses, lambda e: (e.budget, e.cell.seed, e.cell.recipe)):
        points = sorted((math.log(entry.cell.params), loss, entry.cell.id) for entry, loss in runs)
        for (x0, y0, _), (x, y, name), (x1, y1, _) in combinations(points, 3):
            if x0 < x < x1 and y > y0 + (y1 - y0) * (x - x0) / (x1 - x0) + tolerance:
                yield name


def with_retries(
    entries: list[PlannedCell], results: Mapping[str, Record], note: Callable[[str], object]
) -> list[PlannedCell]:
    ended = [(entry, results[entry.cell.id]) for entry in entries if entry.cell.id in results]
    if not ended:
        return entries
    task = entries[0].cell.recipe.task
    losses = [
        (entry, math.log(max(record.loss, task.solved_below))) for entry, record in ended if record.loss
    ]
    tolerance = math.log1p(task.stalled_above)
    suspects = {entry.cell.id for entry, record in ended if record.status == "diverged"}
    suspects |= {*_above_shorter_runs(losses, tolerance), *_above_their_valley(losses, tolerance)}
    runs, beaten = [], []
    for entry in entries:
        if entry.cell.id in suspects:
            first, retry = (
                results[entry.cell.id],
                replace(entry, cell=replace(entry.cell, lr=entry.cell.lr / 2)),
            )
            fault = "diverged" if first.loss is None else "ended far above its neighbours"
            note(f"{entry} {fault}, so it is trained again at half the rate, and the better run is kept.")
            second = results.get(retry.cell.id)
            worse = second and first.loss is not None and (second.loss is None or second.loss > first.loss)
            entry, other = (entry, retry) if worse else (retry, entry)
            beaten.append(replace(other, role="probe"))
        runs.append(entry)
    return runs + beaten
