"""Which cells a study wants, given the results so far: its valleys, its twins, and their learning rates.

`wanted` is a function of the results alone, and each choice waits for all the results that it looks
at. So the order in which cells finish does not matter, and resuming is asking again.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from itertools import combinations
from typing import Any

import numpy as np

from ...core.errors import InputError
from ...core.findings import format_flops
from ...core.models import CLASSIC, FEW_EPOCHS
from ...core.models.architecture import Size
from ..cell import Cell, Record, built_in_counts, spent_flops
from .grid import Axis, Count, DataSummary, Grid, PlannedCell, axes_of, model_label
from .settings import Study
from .training import MOST_STEPS, check_steps

Results = Mapping[str, Record]
Centre = Callable[[float], float]  # from a budget to the parameters expected to be best
LearningRates = Callable[[Size], float | None]  # None leaves a size's to the recipe
Note = Callable[[str], object]  # takes what the user should hear, perhaps more than once
_Losses = list[tuple[PlannedCell, float]]

CONFIRM_AHEAD = 10  # times the largest budget, at which a forecast is confirmed
CELLS_IN_HAND = 16  # for each worker; with more, a design need not be asked after each result
VALLEY_SPREAD = 4.5  # a valley's sizes run from this many times below its centre to as many above
_VALLEY_SIZES = 4
_CHEAP = 0.1  # of the top budget; a valley below that gets two more sizes
_MOST_ADDED = 8  # sizes at the edges of one budget
_EDGE_STEP = 1.5  # the least factor by which a size added at an edge lies beyond it
_USUAL_TOKENS_PER_PARAMETER = 50  # of small models on bytes; only the first budget leans on it
_USUAL_SLOPE = 0.5  # of ln(best size) in ln(budget)
_SLOPE_RANGE = (0.2, 0.9)
_DECAY = 0.6  # of a valley's weight in that line, with each budget that follows it

_PROBE_SHARE = 0.01  # of the study's FLOPs, for each short run
_PROBE_MOST_OVER = 5  # times that share, for the smallest size; beyond it there is no probe
_PROBE_FEWEST_STEPS = 150
_PROBE_MOST_STEPS = 2000
_MOST_DOUBLINGS = 4


def usual_centre(budget: float) -> float:
    return math.sqrt(budget / 6 / _USUAL_TOKENS_PER_PARAMETER)


def predict_centre(bottoms: list[tuple[float, float]]) -> Centre:
    """A weighted line through earlier (budget, best size) in logarithms, with a prior on its slope."""
    if not bottoms:
        return usual_centre
    x, y = np.log(bottoms).T
    weights = _DECAY ** np.arange(len(bottoms))[::-1]
    x0, y0 = np.average(x, weights=weights), np.average(y, weights=weights)
    slope = (weights @ ((x - x0) * (y - y0)) + _USUAL_SLOPE) / (weights @ (x - x0) ** 2 + 1)
    slope = np.clip(slope, *_SLOPE_RANGE)
    return lambda budget: math.exp(y0 + slope * (math.log(budget) - x0))


def nearest_size(sizes: Iterable[Size], grid: Grid, params: float) -> Size:
    return min(sizes, key=lambda size: abs(math.log(grid.architecture(size).params / params)))


def finished(entries: Iterable[PlannedCell], results: Results) -> bool:
    return all(entry.cell.id in results for entry in entries)


def _ignore(note: str) -> None:
    pass


def _by_recipe(size: Size) -> None:
    pass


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
        self.study = study
        self.seeds = study.seeds or (0,)
        self.most_added = _MOST_ADDED if add_edges else 0
        self.width = _VALLEY_SIZES  # in a valley that the design picks
        self.max_epochs = study.max_epochs or (math.inf if study.sizes else FEW_EPOCHS)

        self.axes = axes_of(study)
        self.largest_grid = Grid(study, data, min(study.budgets or [scale]), cache(count))
        self.grid = self.grid_at({axis: axis.lead for axis in self.axes})  # under which the study adapts
        self.twin_grids = [
            (axis, axis.apply(self.grid, value)) for axis in self.axes for value in axis.further
        ]
        self.other_models = [grid for axis, grid in self.twin_grids if axis.changes_model]
        self.ladder = study.usable(self.grid.recipe.ladder)
        self.rungs = np.log([self.params(size) for size in self.ladder])

        self._first_notes: list[str] = []
        self.expected = self.lay_out(self._first_notes.append)
        if not self.expected:
            reason = next(iter(self._first_notes), "No size suits these budgets.")
            raise InputError(
                f"No cell is left to train. {reason} Change the data, or the limits on steps or epochs."
            )
        self.flops = spent_flops(self.expected) * (1 + len(self.other_models))

        chooses_lr = study.varies("lr") and not study.lr and study.adaptive
        is_classic = self.grid.recipe.name == CLASSIC
        self.retries = chooses_lr and not is_classic
        self.probe: RateProbe | None = None
        if chooses_lr and is_classic and self.grid.recipe.task.tunable:
            self.probe = RateProbe(self.grid, self.expected)
            if not self.probe.steps:
                self._first_notes.append("A probe would cost too much here, so each size has its usual rate.")

    def wanted(self, results: Results, note: Note = _ignore) -> list[PlannedCell]:
        """Every cell that is called for so far, finished or not, in the order to start them."""
        for text in self._first_notes:
            note(text)
        probes, rates = self._probed(results)
        if not finished(probes, results):
            return probes
        entries = self._valleys(results, rates, note)
        entries += self.twins(entries, rates, note)
        # Longest first keeps every worker busy to the end; the small sizes are the slow ones.
        entries.sort(key=lambda entry: (-entry.budget, entry.cell.seed, entry.cell.params))
        entries += self.spare_seeds(entries, results)
        self._note_repetition(entries, note)
        if self.retries:
            entries = _with_retries(entries, results, note)
        return list({entry.cell.id: entry for entry in entries + probes}.values())

    def single(
        self, size: Size, budget: float, seed: int, results: Results, grid: Grid | None = None
    ) -> PlannedCell:
        """A cell outside the study, made by its rules, and by default with each axis at its largest."""
        grid = grid or self.largest_grid
        steps = grid.steps(size, budget)
        if steps < 1:
            raise InputError(f"{format_flops(budget)} FLOPs are less than one step of {size}. Give more.")
        check_steps(steps)
        _, rates = self._probed(results)
        return PlannedCell(grid.at_budget(size, budget, rates(size), seed), budget, "seed")

    # A timed study overrides the next six.

    def lay_out(self, note: Note) -> list[Cell]:
        """Set the first budgets, and give the cells to run if each valley is where one would expect."""
        self.budgets = list(self.study.budgets or ())
        entries = []
        for budget in self.budgets:
            entries += self.entries(budget, self.sizes(budget, usual_centre, self.budgets[-1], note))
        return [entry.cell for entry in entries]

    def next_budget(self, earlier: list[float], centre: Centre, results: Results) -> float | None:
        return self.budgets[len(earlier)] if len(earlier) < len(self.budgets) else None

    def gets_second_seed(self, cheapest: float) -> bool:
        """Whether the cheapest budget is trained twice, to show the noise."""
        study = self.study
        return study.adaptive and study.varies("seed") and not study.seeds and len(self.seeds) == 1

    def affordable(self, entries: list[PlannedCell], note: Note) -> bool:
        return True

    def spare_seeds(self, entries: list[PlannedCell], results: Results) -> list[PlannedCell]:
        return []

    def confirmation_budget(self, largest: float, results: Results) -> float:
        """Where to test the forecast; 0 for nowhere."""
        return CONFIRM_AHEAD * largest

    @property
    def candidates(self) -> tuple[Size, ...]:
        return *(self.study.sizes or ()), *self.ladder

    def params(self, size: Size) -> int:
        """Of our own model, so that sizes can be compared without building a user's."""
        return self.grid.architecture(size).params

    def grid_at(self, values: Mapping[Axis, Any]) -> Grid:
        grid = self.largest_grid
        for axis, value in values.items():
            if axis.further:
                grid = axis.apply(grid, value)
        return grid

    def entries(
        self, budget: float, sizes: list[Size], rates: LearningRates = _by_recipe
    ) -> list[PlannedCell]:
        lr = {size: rates(size) for size in sizes}
        cells = (self.grid.at_budget(size, budget, lr[size], seed) for seed in self.seeds for size in sizes)
        return [PlannedCell(cell, budget) for cell in cells]

    def reseeded(self, entries: list[PlannedCell], seed: int) -> list[PlannedCell]:
        return [
            PlannedCell(self.grid.at_budget(e.cell.size, e.budget, e.cell.lr, seed), e.budget, "seed")
            for e in entries
        ]

    def twins(
        self, entries: list[PlannedCell], rates: LearningRates = _by_recipe, note: Note = _ignore
    ) -> list[PlannedCell]:
        """Each cell under every further value of an axis, where that makes it another cell."""
        twins = []
        for entry in entries:
            size = entry.cell.size
            for axis, grid in self.twin_grids:
                if entry.role == "seed" and not axis.changes_model:
                    continue
                if self.allowed(size, entry.budget, note, grid):
                    cell = grid.at_budget(size, entry.budget, rates(size), entry.cell.seed)
                    if cell != entry.cell:
                        twins.append(replace(entry, cell=cell))
        return twins

    def sizes(self, budget: float, centre: Centre, top: float, note: Note = _ignore) -> list[Size]:
        """The study's own sizes, or else rungs of the ladder spread around the centre."""
        if self.study.sizes or not self.study.adaptive:
            reasons: list[str] = []
            sizes = [x for x in self.study.sizes or self.ladder if self.allowed(x, budget, reasons.append)]
            if len(reasons) > 1:
                note(f"{reasons[0]} {len(reasons)} sizes are left out there in all.")
            elif reasons:
                note(reasons[0])
            return sizes
        # More sizes cost little at the cheap budgets, which anchor the far end of the line.
        width = self.width + 2 if budget < _CHEAP * top else self.width
        chosen: list[Size] = []
        for offset in sorted(np.linspace(-1, 1, width), key=abs):
            distances = np.abs(self.rungs - math.log(centre(budget) * VALLEY_SPREAD**offset))
            nearest = [self.ladder[i] for i in distances.argsort(kind="stable")[: 2 * width]]
            for size in nearest:
                if size not in chosen and self.allowed(size, budget):
                    chosen.append(size)
                    break
        if not chosen:
            self.allowed(nearest[0], budget, note)  # to say why not
        return sorted(chosen)

    def allowed(self, size: Size, budget: float, note: Note = _ignore, grid: Grid | None = None) -> bool:
        """An adaptive study leaves out a cell beyond its limits. A fixed one refuses an impossible cell."""
        grid = grid or self.grid
        if self.study.adaptive:
            objection = self._objection(size, budget, grid)
            if objection:
                note(f"{model_label(size, grid.recipe)} is left out at {format_flops(budget)}: {objection}.")
            return not objection
        steps = grid.steps(size, budget)
        if steps < 1:
            raise InputError(
                f"{format_flops(budget)} FLOPs are less than one step of {model_label(size, grid.recipe)}. "
                "Raise the budget."
            )
        check_steps(steps)
        return True

    def _objection(self, size: Size, budget: float, grid: Grid) -> str | None:
        study = self.study
        steps, tokens = grid.steps(size, budget), grid.tokens(size, budget)
        most_steps = min(study.max_steps or MOST_STEPS, MOST_STEPS)
        if steps < study.min_steps:
            return f"{steps} steps are fewer than {study.min_steps}"
        if steps > most_steps:
            return f"{steps:,} steps are more than {most_steps:,}"
        if tokens > (study.max_tokens_per_param or math.inf) * grid.architecture(size).params:
            return f"it would read over {study.max_tokens_per_param:g} tokens for each parameter"
        return grid.repetition(tokens, self.max_epochs)

    def _probed(self, results: Results) -> tuple[list[PlannedCell], LearningRates]:
        return self.probe.search(results) if self.probe else ([], _by_recipe)

    def _valleys(self, results: Results, rates: LearningRates, note: Note) -> list[PlannedCell]:
        """Budget by budget, each centred where the earlier ones point, as far as the results allow."""
        valleys: dict[float, list[PlannedCell]] = {}
        bottoms: list[tuple[float, float]] = []
        waits_for_each = self.study.time or not self.study.sizes
        while True:
            centre = predict_centre(bottoms)
            budget = self.next_budget(list(valleys), centre, results)
            if not budget:
                break
            entries = self.entries(budget, self.sizes(budget, centre, self.budgets[-1], note), rates)
            valleys[budget], bottom = self._valley(budget, entries, results, rates, note)
            if bottom:
                bottoms.append((budget, bottom))
            if waits_for_each and not finished(valleys[budget], results):
                break
        if valleys and self.gets_second_seed(min(valleys)):
            # Later budgets do not wait for the second seed, which may yet move the best size to an edge.
            cheapest = min(valleys)
            second = self.reseeded([entry for entry in valleys[cheapest] if entry.role == "grid"], 1)
            valleys[cheapest], _ = self._valley(cheapest, valleys[cheapest] + second, results, rates, note)
        return [entry for valley in valleys.values() for entry in valley]

    def _valley(
        self, budget: float, entries: list[PlannedCell], results: Results, rates: LearningRates, note: Note
    ) -> tuple[list[PlannedCell], float | None]:
        """A budget's cells, with sizes added while the best is at an edge; and its best size, once known."""
        for added in range(self.most_added + 1):
            if not self.study.adaptive or not finished(entries, results):
                break
            runs = [(self.params(entry.cell.size), loss) for entry, loss in _losses(entries, results)]
            if not runs:
                break
            from ...core.classic.valleys import find_valley

            valley = find_valley(*zip(*runs, strict=True))
            if valley.bracketed or added == self.most_added:
                return entries, valley.params
            # The next rung of the ladder on the open side, unless the size at that edge diverged or failed.
            tried = [self.params(entry.cell.size) for entry in entries]
            rungs = []
            if valley.extend != "larger" and min(tried) in valley.sizes:
                rungs += [size for size in self.ladder if self.params(size) <= min(tried) / _EDGE_STEP][-1:]
            if valley.extend != "smaller" and max(tried) in valley.sizes:
                rungs += [size for size in self.ladder if self.params(size) >= max(tried) * _EDGE_STEP][:1]
            beyond = [size for size in rungs if self.allowed(size, budget, note)]
            more = [replace(entry, role="edge") for entry in self.entries(budget, beyond, rates)]
            if not more or not self.affordable(more, note):
                return entries, valley.params
            entries = entries + more
        return entries, None

    def _note_repetition(self, entries: list[PlannedCell], note: Note) -> None:
        for entry in entries:
            if entry.cell.seed == self.seeds[0]:
                repetition = self.grid.repetition(entry.cell.tokens)
                if repetition:
                    note(f"{entry} repeats data: {repetition}.")
        cells = [entry.cell for entry in entries]
        for remark in filter(None, (axis.remark(cells) for axis in self.axes)):
            note(remark)


class RateProbe:
    """The classic recipe's learning rate for each size, from short runs of a small and a large one.

    Each is tried at half, once and twice its usual rate, and further out while the best is at an end.
    Other sizes take their own usual rate, times a factor interpolated in ln width.
    """

    def __init__(self, grid: Grid, expected: list[Cell]) -> None:
        """`expected` are the cells that the study will run, as far as can be told beforehand."""
        self.grid = grid
        self.steps: dict[Size, int] = {}
        allowance = _PROBE_SHARE * sum(cell.flops for cell in expected)
        sizes = sorted({cell.size for cell in expected}, key=lambda size: grid.counts(size).flops_per_token)
        if grid.steps(sizes[0], _PROBE_MOST_OVER * allowance) < _PROBE_FEWEST_STEPS:
            return
        affordable = [size for size in sizes if grid.steps(size, allowance) >= _PROBE_FEWEST_STEPS]
        for size in sizes[:1] + affordable[-1:]:
            longest = max(cell.steps for cell in expected if cell.size == size)
            steps = max(grid.steps(size, allowance), _PROBE_FEWEST_STEPS)
            self.steps[size] = min(steps, _PROBE_MOST_STEPS, longest)

    def search(self, results: Results) -> tuple[list[PlannedCell], LearningRates]:
        """The short runs that are called for so far, and each size's rate once they all have results."""
        probes = []
        doublings: dict[int, float] = {}  # by width
        for size in self.steps:
            entries, best = self._search(size, results)
            probes += entries
            if best is not None:
                doublings[size.d_model] = best
        widths, known = np.array(sorted(doublings.items()) or [(1, 0.0)]).T

        def rate(size: Size) -> float:
            exponent = np.interp(math.log(size.d_model), np.log(widths), known)
            return float(f"{self.grid.recipe.usual_rate(size) * 2.0**exponent:.2g}")

        return probes, rate

    def _search(self, size: Size, results: Results) -> tuple[list[PlannedCell], float | None]:
        """A size's short runs, and log2 of its best rate over the usual one."""
        usual = self.grid.recipe.usual_rate(size)
        doublings = [-1, 0, 1]
        while True:
            cells = [self.grid.cell(size, self.steps[size], usual * 2.0**k) for k in doublings]
            entries = [PlannedCell(cell, cell.flops, "probe") for cell in cells]
            if any(cell.id not in results or results[cell.id].status == "failed" for cell in cells):
                return entries, None
            ends = [results[cell.id].loss for cell in cells]
            losses = [math.inf if loss is None else loss for loss in ends]
            best = int(np.argmin(losses))
            if 0 < best < len(cells) - 1:
                low, middle, high = losses[best - 1 : best + 2]
                # The vertex of a parabola; beside a diverged run, stay well back.
                shift = (low - high) / (2 * (low - 2 * middle + high)) if math.isfinite(low + high) else -0.5
                return entries, doublings[best] + shift
            if abs(doublings[best]) >= _MOST_DOUBLINGS:
                return entries, doublings[best]
            doublings = sorted([*doublings, doublings[best] + (1 if best else -1)])


def _with_retries(entries: list[PlannedCell], results: Results, note: Note) -> list[PlannedCell]:
    """Train a cell again, at half its rate, when it diverged, stalled or lies far above its neighbours.

    The better of the two is the study's run, and the other is listed as a probe. A result can only add to
    the evidence against a cell, so the order in which cells finish does not matter.
    """
    ended = [entry for entry in entries if entry.cell.id in results]
    if not ended:
        return entries
    task = entries[0].cell.recipe.task
    losses = [(entry, math.log(max(loss, task.solved_below))) for entry, loss in _losses(ended, results)]
    tolerance = math.log1p(task.stalled_above)
    suspects = {entry.cell.id for entry in ended if results[entry.cell.id].status == "diverged"}
    suspects |= {*_above_shorter_runs(losses, tolerance), *_above_their_valley(losses, tolerance)}
    runs, beaten = [], []
    for entry in entries:
        if entry.cell.id not in suspects:
            runs.append(entry)
            continue
        retry = replace(entry, cell=replace(entry.cell, lr=entry.cell.lr / 2))
        first, second = results[entry.cell.id], results.get(retry.cell.id)
        fault = "diverged" if first.loss is None else "ended far above its neighbours"
        note(f"{entry} {fault}, so it is trained again at half the rate, and the better run is kept.")
        is_worse = second and first.loss is not None and (second.loss is None or second.loss > first.loss)
        runs.append(entry if is_worse else retry)
        beaten.append(replace(retry if is_worse else entry, role="probe"))
    return runs + beaten


def _losses(ended: list[PlannedCell], results: Results) -> _Losses:
    """Of those that have one."""
    pairs = ((entry, results[entry.cell.id].loss) for entry in ended)
    return [(entry, loss) for entry, loss in pairs if loss]


def _grouped(losses: _Losses, key: Callable[[PlannedCell], Any]) -> Iterator[_Losses]:
    groups = defaultdict[Any, _Losses](list)
    for entry, loss in losses:
        groups[key(entry)].append((entry, loss))
    return iter(groups.values())


def _above_shorter_runs(losses: _Losses, tolerance: float) -> Iterator[str]:
    """Those that another run of their model beat with no more tokens. Repeated data can do that fairly."""
    fresh = [run for run in losses if not run[0].cell.unique_tokens]
    for runs in _grouped(fresh, lambda e: (e.cell.size, e.cell.recipe)):
        best = math.inf
        for entry, loss in sorted(runs, key=lambda run: (run[0].budget, run[1])):
            if loss > best + tolerance:
                yield entry.cell.id
            best = min(best, loss)


def _above_their_valley(losses: _Losses, tolerance: float) -> Iterator[str]:
    """A valley is convex, so no size belongs above the line between a smaller and a larger one."""
    for runs in _grouped(losses, lambda e: (e.budget, e.cell.seed, e.cell.recipe)):
        points = sorted((math.log(entry.cell.params), loss, entry.cell.id) for entry, loss in runs)
        for (x0, y0, _), (x, y, name), (x1, y1, _) in combinations(points, 3):
            if x0 < x < x1 and y > y0 + (y1 - y0) * (x - x0) / (x1 - x0) + tolerance:
                yield name
