"""Which runs share a budget. Measured FLOPs never quite agree, since a run takes a whole number of steps."""

import numpy as np

from ..law import Floats
from .inputs import Ints

TOLERANCE = 0.15  # in ln C: runs further apart than this never share a budget


def group_budgets(C: Floats, tolerance: float = TOLERANCE) -> list[Ints]:
    """The rows of each budget, from the smallest budget up.

    The fullest window of ln C becomes a budget, then the fullest of what is left, and so on. Joining
    neighbours instead would chain the scattered runs between two budgets into one.
    """
    order = C.argsort(kind="stable")
    logs = np.log(C[order])
    ends = logs.searchsorted(logs + tolerance, side="right")
    budgets, gaps = [], [(0, C.size)]
    while gaps:
        low, high = gaps.pop()
        if low < high:
            stops = np.minimum(ends[low:high], high)
            # Among equally full windows, the tightest.
            fullness = stops - np.arange(low, high) - (logs[stops - 1] - logs[low:high])
            start = low + int(fullness.argmax())
            stop = int(stops[start - low])
            budgets.append((start, stop))
            gaps += [(low, start), (stop, high)]
    return [order[start:stop] for start, stop in sorted(budgets)]


def typical(C: Floats) -> float:
    """A budget's FLOPs: the median, which is exact where the runs agree."""
    ordered = np.sort(C)
    return float(ordered[(C.size - 1) // 2] + ordered[C.size // 2]) / 2
