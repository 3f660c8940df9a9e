"""Which cells a study wants, given the results so far.

`wanted` is a function of the results alone, and each choice waits for all the results that it looks
at. So the order in which cells finish does not matter, and resuming is asking again.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import numpy as np

from ...core.errors import InputError
from ...core.models.architecture import Size
from ...core.models.recipe import CLASSIC
from ...core.quantities import format_flops
from ..cell import Cell, Record, built_in_counts
from .data import DataSummary
from .grid import Count, Grid, PlannedCell, model_label
from .limits import MOST_STEPS, check_steps
from .retries import with_retries
from .settings import Study
from .trunks import spent_flops
from .tuning import RateProbe

Results = Mapping[str, Record]
Centre = Callable[[float], float]  # from a budget to the parameters expected to be best
Rate = Callable[[Size], float]
Note = Callable[[str], object]  # takes what the user should hear, perhaps more than once

AHEAD = 10  # times the largest budget, at which a forecast is confirmed
_MOST_ADDED = 8  # sizes at the edges of one budget
PLENTY = 16  # cells in hand for each worker; with more, a design need not be asked after each result
REACH = 4.5  # a valley's sizes run from this many times below its centre to as many above
_STEP = 1.5  # the least by which a size added at an edge lies beyond it
_CHEAP = 0.1  # of the top budget
_USUAL_TOKENS_PER_PARAMETER = 50  # of small models on bytes; only the first budget leans on it
_USUAL_MAX_EPOCHS = 4  # up to which repeated tokens are nearly as good as new (Muennighoff et al. 2023)


def usual_centre(budget: float) -> float:
    return math.sqrt(budget / 6 / _USUAL_TOKENS_PER_PARAMETER)


def predict_centre(bottoms: list[tuple[float, float]]) -> Centre:
    """A line through earlier (budget, best size) in logarithms. Later ones count more, and its slope
    is drawn towards one half for as long as they span little."""
    if not bottoms:
        return usual_centre
    (x, y), weights = np.log(bottoms).T, 0.6 ** np.arange(len(bottoms))[::-1]
    x0, y0 = np.average(x, weights=weights), np.average(y, weights=weights)
    slope = np.clip((weights @ ((x - x0) * (y - y0)) + 0.5) / (weights @ (x - x0) ** 2 + 1), 0.2, 0.9)
    return lambda budget: math.exp(y0 + slope * (math.log(budget) - x0))


def _ignore(note: str) -> None:
    pass


def finished(entries: Iterable[PlannedCell], results: Results) -> bool:
    return all(entry.cell.id in results for entry in entries)


class Design:
    """A study with given budgets. `TimedDesign` also chooses those."""

    def __init__(
        self,
        study: Study,
        data: DataSummary,
        count: Count = built_in_counts,
        add_edges: bool = True,
        scale: float = 0,
    ) -> None:
        self.study, self.seeds, self.most_added = study, study.seeds or (0,), _MOST_ADDED * add_edges
        scale = min(study.budgets or [scale])
        self.grids = {experts: Grid(study, data, scale, count, experts) for experts in study.expert_counts}
        self.grid, *self.other_grids = self.grids.values()  # the study adapts under its fewest experts
        self.ladder = study.usable(self.grid.recipe.ladder)
        self.max_epochs = study.max_epochs or (math.inf if study.sizes else _USUAL_MAX_EPOCHS)
        self.width = 4  # sizes in a valley that the design picks
        self.rungs = np.log([self.params(size) for size in self.ladder])
        self._first_notes: list[str] = []
        self.expected = self.lay_out(self._first_notes.append)
        if not self.expected:
            reason = next(iter(self._first_notes), "No size suits these budgets.")
            raise InputError(
                f"No cell is left to train. {reason} Change the data, or the limits on steps or epochs."
            )
        self.flops = spent_flops(self.expected) * len(self.grids)
        tuned, classic = (
            study.varies("lr") and not study.lr and study.adaptive,
            self.grid.recipe.name == CLASSIC,
        )
        self.retries = tuned and not classic
        probed = tuned and classic and self.grid.recipe.task.tunable
        self.probe = RateProbe(self.grid, self.expected) if probed else None
        if self.probe and not self.probe.steps:
            self._first_notes.append("A probe would cost too much here, so each size has its usual rate.")

    def lay_out(self, note: Note) -> list[Cell]:
        """Set the first budgets, and give the cells to run if each valley is where one would expect."""
        self.budgets = list(self.study.budgets or ())
        sized = [(C, self.sizes(C, usual_centre, self.budgets[-1], note)) for C in self.budgets]
        return [entry.cell for budget, sizes in sized for entry in self.entries(budget, sizes)]

    def next_budget(self, earlier: list[float], centre: Centre, results: Results) -> float | None:
        return self.budgets[len(earlier)] if len(earlier) < len(self.budgets) else None

    def repeats(self, cheapest: float) -> bool:
        """Whether this budget gets a second seed, to show the noise."""
        study = self.study
        return study.adaptive and study.varies("seed") and not study.seeds and len(self.seeds) == 1

    def affordable(self, entries: list[PlannedCell], note: Note) -> bool:
        return True

    def wanted(self, results: Results, note: Note = _ignore) -> list[PlannedCell]:
        """Every cell that is called for so far, finished or not, in the order to start them."""
        for text in self._first_notes:
            note(text)
        probes, rate = self.probe.search(results) if self.probe else ([], None)
        if not finished(probes, results):
            return probes
        valleys: dict[float, list[PlannedCell]] = {}
        bottoms: list[tuple[float, float]] = []
        while budget := self.next_budget(list(valleys), centre := predict_centre(bottoms), results):
            entries = self.entries(budget, self.sizes(budget, centre, self.budgets[-1], note), rate)
            valleys[budget], bottom = self.valley(budget, entries, results, rate, note)
            bottoms += [(budget, bottom)] if bottom else []
            if (self.study.time or not self.study.sizes) and not finished(valleys[budget], results):
                break
        if valleys and self.repeats(cheapest := next(iter(valleys))):
            # Later budgets do not wait for the second seed, which may yet move the best size to an edge.
            second = self.reseeded([entry for entry in valleys[cheapest] if entry.role == "grid"], 1)
            valleys[cheapest] = self.valley(cheapest, valleys[cheapest] + second, results, rate, note)[0]
        entries = [entry for valley in valleys.values() for entry in valley]
        entries += self.under_smaller_caps(entries) + self.with_more_experts(entries, rate, note)
        # Longest first keeps every worker busy to the end; the small sizes are the slow ones.
        entries.sort(key=lambda entry: (-entry.budget, entry.cell.seed, entry.cell.params))
        entries += self.further(entries, results)
        for entry in entries:
            if entry.cell.seed == self.seeds[0] and (repeats := self.grid.repetition(entry.cell.tokens)):
                note(f"{entry} repeats data: {repeats}.")
        if capped := [e.cell.tokens / e.cell.unique_tokens for e in entries if e.cell.unique_tokens]:
            note(f"Cells repeat their capped data, as asked, for up to {max(capped):.3g} epochs.")
        entries = with_retries(entries, results, note) if self.retries else entries
        return list({entry.cell.id: entry for entry in entries + probes}.values())

    def under_smaller_caps(self, entries: list[PlannedCell]) -> list[PlannedCell]:
        """A twin of each cell for each further cap that it is long enough to meet."""
        firsts = (entry for entry in entries if entry.role != "seed")
        twins = ((e, self.grid.capped(e.cell, cap)) for e in firsts for cap in self.grid.smaller_caps)
        return [replace(entry, cell=cell) for entry, cell in twins if cell != entry.cell]

    def with_more_experts(
        self, entries: list[PlannedCell], rate: Rate | None, note: Note
    ) -> list[PlannedCell]:
        """A twin of each cell for each further count. Its router costs FLOPs, so it has its own steps."""
        return [
            replace(e, cell=grid.at_budget(size, e.budget, rate(size) if rate else None, e.cell.seed))
            for grid in self.other_grids
            for e in entries
            if self.allowed(size := e.cell.size, e.budget, note, grid)
        ]

    def further(self, entries: list[PlannedCell], results: Results) -> list[PlannedCell]:
        return []

    def reseeded(self, entries: list[PlannedCell], seed: int) -> list[PlannedCell]:
        cells = ((self.grid.at_budget(e.cell.size, e.budget, e.cell.lr, seed), e.budget) for e in entries)
        return [PlannedCell(cell, budget, "seed") for cell, budget in cells]

    @property
    def candidates(self) -> tuple[Size, ...]:
        return *(self.study.sizes or ()), *self.ladder

    def single(
        self, size: Size, budget: float, seed: int, results: Results, experts: int | None = None
    ) -> PlannedCell:
        """A cell outside the study, made by its rules, and by default with its most experts."""
        grid = self.grids[experts or max(self.grids)]
        if (steps := grid.steps(size, budget)) < 1:
            raise InputError(f"{format_flops(budget)} FLOPs are less than one step of {size}. Give more.")
        check_steps(steps)
        lr = self.probe.search(results)[1](size) if self.probe else None
        return PlannedCell(grid.at_budget(size, budget, lr, seed), budget, "seed")

    def confirmation_budget(self, largest: float, results: Results) -> float:
        """Where to test the forecast; 0 for nowhere."""
        return AHEAD * largest

    def params(self, size: Size) -> int:
        """Of our own model, so that sizes can be compared without building a user's."""
        return self.grid.architecture(size).params

    def allowed(self, size: Size, budget: float, note: Note = _ignore, grid: Grid | None = None) -> bool:
        study, grid = self.study, grid or self.grid
        steps, tokens, model = grid.steps(size, budget), grid.tokens(size, budget), grid.architecture(size)
        if not study.adaptive and steps < 1:
            short = f"{format_flops(budget)} FLOPs are less than one step of {model_label(model)}"
            raise InputError(f"{short}. Raise the budget.")
        if not study.adaptive:
            check_steps(steps)
        objection = grid.repetition(tokens, self.max_epochs)
        if steps < study.min_steps:
            objection = f"{steps} steps are fewer than {study.min_steps}"
        elif steps > (most := min(study.max_steps or MOST_STEPS, MOST_STEPS)):
            objection = f"{steps:,} steps are more than {most:,}"
        elif tokens > (study.max_tokens_per_param or math.inf) * model.params:
            objection = f"it would read over {study.max_tokens_per_param:g} tokens for each parameter"
        if objection and study.adaptive:
            note(f"{model_label(model)} is left out at {format_flops(budget)}: {objection}.")
        return not (objection and study.adaptive)

    def sizes(self, budget: float, centre: Centre, top: float, note: Note = _ignore) -> list[Size]:
        """The study's own sizes, or else rungs of the ladder spread around the centre."""
        if self.study.sizes or not self.study.adaptive:
            reasons: list[str] = []
            sizes = [x for x in self.study.sizes or self.ladder if self.allowed(x, budget, reasons.append)]
            if reasons:
                note(reasons[0] + f" {len(reasons)} sizes are left out there in all." * (len(reasons) > 1))
            return sizes
        # More sizes cost little at the cheap budgets, which anchor the far end of the line.
        width, chosen = self.width + 2 * (budget < _CHEAP * top), list[Size]()
        for offset in sorted(np.linspace(-1, 1, width), key=abs):
            distances = np.abs(self.rungs - math.log(centre(budget) * REACH**offset))
            nearest = [self.ladder[i] for i in distances.argsort(kind="stable")[: 2 * width]]
            free = (size for size in nearest if size not in chosen and self.allowed(size, budget))
            chosen += [size] if (size := next(free, None)) else []
        if not chosen:
            self.allowed(nearest[0], budget, note)
        return sorted(chosen)

    def entries(self, budget: float, sizes: list[Size], rate: Rate | None = None) -> list[PlannedCell]:
        grid, rates = self.grid, {size: rate(size) if rate else None for size in sizes}
        cells = (grid.at_budget(s, budget, rates[s], seed) for seed in self.seeds for s in sizes)
        return [PlannedCell(cell, budget) for cell in cells]

    def valley(
        self, budget: float, entries: list[PlannedCell], results: Results, rate: Rate | None, note: Note
    ) -> tuple[list[PlannedCell], float | None]:
        """A budget's cells, with sizes added while the best is at an edge; and its best size, once known."""
        for added in range(self.most_added + 1):
            if not self.study.adaptive or not finished(entries, results):
                break
            runs = [(self.params(e.cell.size), loss) for e in entries if (loss := results[e.cell.id].loss)]
            if not runs:
                break
            from ...core.classic.valleys import find_valley

            valley = find_valley(*zip(*runs, strict=True))
            if valley.bracketed or added == self.most_added:
                return entries, valley.params
            # The next rung of the ladder on the open side, unless the size at that edge diverged or failed.
            tried, rungs = [self.params(entry.cell.size) for entry in entries], []
            if valley.extend != "larger" and min(tried) in valley.sizes:
                rungs += [size for size in self.ladder if self.params(size) <= min(tried) / _STEP][-1:]
            if valley.extend != "smaller" and max(tried) in valley.sizes:
                rungs += [size for size in self.ladder if self.params(size) >= max(tried) * _STEP][:1]
            beyond = [size for size in rungs if self.allowed(size, budget, note)]
            more = [replace(entry, role="edge") for entry in self.entries(budget, beyond, rate)]
            if not more or not self.affordable(more, note):
                return entries, valley.params
            entries = entries + more
        return entries, None
