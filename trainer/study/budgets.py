"""A study that chooses its budgets to fill a given time.

Budgets rise about threefold, from as low as still makes a fair run. Each is chosen when the one
before it ends, from the time then left, so errors in the measured speeds do not add up. What time
remains after the last, and beside the confirmation, goes to further seeds.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from ...core.errors import InputError
from ...core.quantities import format_flops
from ..cell import Cell
from .data import DataSummary
from .design import AHEAD, REACH, Centre, Design, Note, Results, finished, usual_centre
from .grid import PlannedCell
from .pace import Pace, Timing
from .settings import Study

_RATIO = 3.0  # between budgets, as first laid out
_LEAST_RATIO, _MOST_RATIO = 1.5, 4.0
_FEWEST_BUDGETS, _MOST_BUDGETS = 3, 7
_SPARE = 0.04  # of the time: kept back from the budgets, and allowed over for a size at an edge
_MOST_SEEDS = 10
_CONFIRMING = 0.6  # of the time, at most
_LEAST_AHEAD = 1.5  # times the largest budget; a confirmation any nearer shows nothing


def _largest(fits: Callable[[float], bool], low: float, high: float) -> float:
    """By bisection in logarithms; `low` if nothing fits."""
    for _ in range(14):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low


def _rounded(budget: float) -> float:
    return float(f"{budget:.1e}")


def reopened(decided: dict[str, Any]) -> dict[str, Any]:
    """The decisions of a study that is given more time: all but those to stop."""
    seeds = [cell for name, cells in decided.items() if name.startswith("seeds") for cell in cells]
    kept = {
        name: value
        for name, value in decided.items()
        if value is not None and not name.startswith(("seeds", "confirm"))
    }
    return kept | {"seeds before": seeds} if kept else {}


class TimedDesign(Design):
    def __init__(
        self, study: Study, data: DataSummary, survey: dict[str, Any], timing: Timing, **options: Any
    ) -> None:
        assert study.time
        self.timing, self.spare = timing, _SPARE * study.time
        self.pace = Pace.from_survey(survey)
        self.most_confirming = _CONFIRMING * study.time * study.confirms
        self.reached: tuple[float, Centre] | None = None  # the largest budget so far
        super().__init__(study, data, scale=survey["scale"], **options)

    def lay_out(self, note: Note) -> list[Cell]:
        workers = self.pace.workers
        # Fill whole waves of workers: with more sizes, and beyond six with more seeds.
        if workers <= 6:
            self.width = min((4, 5, 6), key=lambda width: math.ceil(width / workers) / width)
        if self.study.varies("seed"):
            self.seeds = self.study.seeds or tuple(range(min(_MOST_SEEDS, max(1, workers // self.width))))
        self.budgets = self.timing.frozen("first budgets", self._first_budgets)
        self.top = self.budgets[-1]
        cells = [cell for budget in self.budgets for cell in self._cells(budget, usual_centre, self.top)]
        short_of_data = not self._enough_data(_LEAST_RATIO * self.top, usual_centre)
        if not cells:
            cause = "The corpus is too small" if short_of_data else "The time is too short"
            raise InputError(
                f"{cause} for even the smallest size to train for {self.study.min_steps} steps. "
                f"Give more {'--data' if short_of_data else '--time'}, or fewer --min-steps."
            )
        if short_of_data:
            note(
                f"The corpus limits the budgets to about {format_flops(self.budgets[-1])} FLOPs. "
                "Spare time goes to further seeds, and the study may end early. More data would help."
            )
        return cells

    def _cells(self, budget: float, centre: Centre, top: float) -> list[Cell]:
        entries = self.entries(budget, self.sizes(budget, centre, top))
        return [entry.cell for entry in entries + self.under_smaller_caps(entries)]

    def _feasible(self, budgets: list[float], centre: Centre, top: float, seconds: float) -> bool:
        """Whether the data and the time allow these budgets."""
        spans = (self.pace.span(self._cells(budget, centre, top)) for budget in budgets)
        return (
            self._enough_data(budgets[-1], centre)
            and sum(spans) + self._reserve(budgets[-1], centre) <= seconds
        )

    def _seconds_alone(self, budget: float, centre: Centre) -> float:
        size = min(self.candidates, key=lambda size: abs(math.log(self.params(size) / centre(budget))))
        entries = self.entries(budget, [size]) if self.grid.steps(size, budget) else []
        return self.pace.seconds(entries[0].cell) / self.pace.speedup if entries else 0.0

    def _reserve(self, largest: float, centre: Centre) -> float:
        return self.most_confirming and min(
            self.most_confirming, self._seconds_alone(AHEAD * largest, centre)
        )

    def _left(self) -> float:
        """Seconds, besides those kept for the confirmation."""
        return self.timing.left() - (self._reserve(*self.reached) if self.reached else 0)

    def confirmation_budget(self, largest: float, results: Results) -> float:
        """As far ahead as the time left allows."""

        def choose() -> float:
            self.pace.learn(results.values())
            left, centre = self.timing.left() + self.spare, self.reached[1] if self.reached else usual_centre
            if self._seconds_alone(AHEAD * largest, centre) <= left:
                return AHEAD * largest
            budget = _largest(lambda C: self._seconds_alone(C, centre) <= left, largest, AHEAD * largest)
            return _rounded(budget) if budget >= _LEAST_AHEAD * largest else 0.0

        return self.timing.frozen(f"confirm {largest}", choose)

    def _enough_data(self, budget: float, centre: Centre) -> bool:
        """Whether a size well below the best can train without repeating too much."""
        small = round(budget / (6 * centre(budget) / REACH))
        tokens = self.grid.tokens(max(self.study.sizes), budget) if self.study.sizes else small
        return not self.grid.repetition(tokens, self.max_epochs)

    def _fair(self, budget: float) -> bool:
        """Whether sizes on both sides of the expected best exist, and get enough steps."""
        sizes, centre = self.study.sizes or self.ladder, usual_centre(budget)
        below = [size for size in sizes if self.params(size) < centre]
        above = sorted((size for size in sizes if self.params(size) > 2 * centre), key=self.params)
        too_short = above and not self.allowed(above[0], budget)
        return len(below) >= (1 if self.study.sizes or self.study.ladder else 3) and not too_short

    def _first_budgets(self) -> list[float]:
        def ladder(top: float) -> list[float]:
            budgets = [top / _RATIO**k for k in reversed(range(_MOST_BUDGETS))]
            return [*filter(self._fair, budgets[:-_FEWEST_BUDGETS]), *budgets[-_FEWEST_BUDGETS:]]

        def fits(top: float) -> bool:
            return self._feasible(ladder(top), usual_centre, top, seconds)

        seconds = 0.85 * self.timing.left()  # the rest is for probes and edges
        most = seconds * self.pace.workers * max(speed for _, speed in self.pace.speeds)
        return [_rounded(budget) for budget in ladder(_largest(fits, 1e8, max(most, 1e9)))]

    def next_budget(self, earlier: list[float], centre: Centre, results: Results) -> float | None:
        if not earlier:
            budget: float | None = self.budgets[0]
        else:
            budget = self.timing.frozen(
                f"after {earlier[-1]}", partial(self._choose, earlier[-1], centre, results)
            )
        self.reached = budget or earlier[-1], centre
        return budget

    def _choose(self, last: float, centre: Centre, results: Results) -> float | None:
        """The next of the fewest evenly spaced budgets that use the time left."""
        self.pace.learn(results.values())
        seconds = self.timing.left() - self.spare

        def fits(count: int, ratio: float) -> bool:
            return self._feasible([last * ratio**k for k in range(1, count + 1)], centre, self.top, seconds)

        counts = range(1, 2 * _MOST_BUDGETS)
        count = next((count for count in counts if not fits(count, _MOST_RATIO)), counts[-1])
        ratio = _largest(partial(fits, count), 1.0, _MOST_RATIO)
        if count > 1 and ratio < 2:  # one more budget would cost too much of the top one's reach
            ratio = _largest(partial(fits, count - 1), 1.0, 2 * _MOST_RATIO)
        return _rounded(last * ratio) if ratio >= _LEAST_RATIO else None

    def repeats(self, cheapest: float) -> bool:
        """A dear budget must wait for spare time."""
        return super().repeats(cheapest) and cheapest < self.top / 2

    def affordable(self, entries: list[PlannedCell], note: Note) -> bool:
        def fits() -> bool:
            return self.pace.span(entry.cell for entry in entries) <= self._left() + self.spare

        if not (verdict := self.timing.frozen(f"add {entries[0].cell.id}", fits)):
            note(f"There is no time to add {entries[0]}.")
        return verdict

    def further(self, entries: list[PlannedCell], results: Results) -> list[PlannedCell]:
        """Rounds of further seeds, dearest cells first, as many as end in time."""
        if not self.study.varies("seed"):
            return []
        first = [entry for entry in entries if entry.cell.seed == self.seeds[0]]
        start = max(*self.seeds, 1) + 1
        spares = [entry for seed in range(start, start + _MOST_SEEDS) for entry in self.reseeded(first, seed)]
        before = set(self.timing.decided.get("seeds before", ()))
        added = [entry for entry in spares if entry.cell.id in before] if before else []

        def choose() -> list[str]:
            self.pace.learn(results.values())
            left, chosen = self._left(), list[Cell]()
            for entry in spares if left > self.spare / 2 else []:
                if entry not in added and self.pace.span([*chosen, entry.cell]) <= left:
                    chosen.append(entry.cell)
            return [cell.id for cell in chosen]

        while finished(entries + added, results):
            if not (chosen := self.timing.frozen(f"seeds after {len(entries) + len(added)}", choose)):
                break
            if not (more := [entry for entry in spares if entry.cell.id in chosen and entry not in added]):
                break
            added += more
        return added
