"""A learning rate for each size, from short runs of a small and a large one.

Each is tried at half, once and twice its usual rate, and further out while the best is at an end.
Other sizes take their own usual rate, times a factor interpolated in ln width.
"""

import math
from collections.abc import Callable, Mapping

import numpy as np

from ...core.models.architecture import Size
from ..cell import Cell, Record
from .grid import Grid, PlannedCell

_SHARE = 0.01  # of the study's FLOPs, for each short run
_MOST_OVER = 5  # times that share, for the smallest size; beyond it there is no probe
_FEWEST_STEPS, _MOST_STEPS = 150, 2000
_MOST_DOUBLINGS = 4


class RateProbe:
    def __init__(self, grid: Grid, expected: list[Cell]) -> None:
        """`expected` are the cells that the study will run, as far as can be told beforehand."""
        self.grid, self.steps = grid, dict[Size, int]()
        allowance = _SHARE * sum(cell.flops for cell in expected)
        sizes = sorted({cell.size for cell in expected}, key=lambda size: grid.counts(size).flops_per_token)
        affordable = [size for size in sizes if grid.steps(size, allowance) >= _FEWEST_STEPS]
        if grid.steps(sizes[0], _MOST_OVER * allowance) < _FEWEST_STEPS:
            return
        for size in sizes[:1] + affordable[-1:]:
            longest = max(cell.steps for cell in expected if cell.size == size)
            self.steps[size] = min(max(grid.steps(size, allowance), _FEWEST_STEPS), _MOST_STEPS, longest)

    def search(self, results: Mapping[str, Record]) -> tuple[list[PlannedCell], Callable[[Size], float]]:
        """The short runs that are called for so far, and each size's rate once they all have results."""
        found = {size: self._search(size, results) for size in self.steps}
        factors = {size.d_model: factor for size, (_, factor) in found.items() if factor is not None}

        def rate(size: Size) -> float:
            widths, known = np.array(sorted(factors.items() or [(1, 0.0)])).T
            factor = np.interp(math.log(size.d_model), np.log(widths), known)
            return float(f"{self.grid.recipe.usual_rate(size) * 2.0**factor:.2g}")

        return [entry for entries, _ in found.values() for entry in entries], rate

    def _search(self, size: Size, results: Mapping[str, Record]) -> tuple[list[PlannedCell], float | None]:
        """A size's short runs, and log2 of its best rate over the usual one."""
        doublings, usual = [-1, 0, 1], self.grid.recipe.usual_rate(size)
        while True:
            cells = [self.grid.cell(size, self.steps[size], usual * 2.0**k) for k in doublings]
            entries = [PlannedCell(cell, cell.flops, "probe") for cell in cells]
            if any(cell.id not in results or results[cell.id].status == "failed" for cell in cells):
                return entries, None
            losses = [math.inf if (loss := results[cell.id].loss) is None else loss for cell in cells]
            best = int(np.argmin(losses))
            at_end = best in (0, len(cells) - 1)
            if at_end and abs(doublings[best]) < _MOST_DOUBLINGS:
                doublings = sorted([*doublings, doublings[best] + (1 if best else -1)])
                continue
            shift = 0.0
            if not at_end:
                low, middle, high = losses[best - 1 : best + 2]
                # The vertex of a parabola; beside a diverged run, stay well back.
                shift = (low - high) / (2 * (low - 2 * middle + high)) if math.isfinite(low + high) else -0.5
            return entries, doublings[best] + shift
