"""The bottom of one budget's valley of loss against ln N."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from ..jit import helper, kernel
from ..law import Floats
from .inputs import check_choice, columns
from .results import Valley, ValleyMethod

# A bottom: ln N there, the height there, and the parabola (its curvature, and the sizes it went through).
WHERE, HEIGHT, CURVATURE, FIRST, LAST, SIDE = range(6)
BRACKETED, SMALLER, LARGER, BOTH = range(4)
_EXTEND: tuple[Literal["smaller", "larger", "both"] | None, ...] = (None, "smaller", "larger", "both")

NEAREST = 5  # the local parabola goes through this many sizes,
SHALLOW = 0.04  # and through any more whose ln loss is within this of the lowest


def find_valley(N: ArrayLike, loss: ArrayLike, *, method: ValleyMethod = "local") -> Valley:
    """The best size among runs of one budget. Runs of one size are seeds, and are averaged.

    A valley is bracketed if it has three sizes or more and the lowest loss is at neither end.
    `method` is "local" (a parabola of ln loss near the lowest), "parabola" (the textbook's: of the
    loss, through every size) or "spline" (Akima's, of ln loss, as in Porian et al. 2024).
    """
    check_choice("method", method, ValleyMethod)
    return Profile.of(*columns(N=N, loss=loss), method).valley()


@dataclass(frozen=True, eq=False)
class Profile:
    """One budget's runs by size, and their bottom."""

    sizes: Floats
    counts: Floats  # of runs at each size
    heights: Floats  # mean ln loss at each size
    run_sizes: np.ndarray  # each run's place in `sizes`
    run_heights: Floats
    method: ValleyMethod
    bottom: Floats

    @classmethod
    def of(cls, N: Floats, loss: Floats, method: ValleyMethod) -> "Profile":
        sizes = np.array(sorted(set(N.tolist())))
        places, heights = sizes.searchsorted(N), np.log(loss)
        counts = np.bincount(places).astype(np.float64)
        means = np.bincount(places, heights) / counts
        bottom = bottoms(sizes, means[None], counts[None], method)[0]
        return cls(sizes, counts, means, places, heights, method, bottom)

    @property
    def bracketed(self) -> bool:
        return bool(self.bottom[SIDE] == BRACKETED)

    def valley(self, flops: float | None = None, interval: tuple[float, float] | None = None) -> Valley:
        lowest = self.sizes[self.heights.argmin()]
        return Valley(
            flops=flops,
            params=math.exp(self.bottom[WHERE]) if self.bracketed else float(lowest),
            loss=math.exp(self.bottom[HEIGHT]),
            bracketed=self.bracketed,
            extend=_EXTEND[int(self.bottom[SIDE])],
            sizes=tuple(self.sizes.tolist()),
            losses=tuple(np.exp(self.heights).tolist()),
            interval=interval,
        )


def bottoms(sizes: Floats, heights: Floats, counts: Floats, method: ValleyMethod) -> Floats:
    """The bottom of each line of `heights`. A size whose count is 0 is absent from that line."""
    found = np.empty((len(heights), 6))
    x = np.log(sizes)
    textbook = method == "parabola"
    _parabolas(x, np.exp(heights) if textbook else heights, counts, textbook, np.empty((3, x.size)), found)
    if textbook:  # a steep valley's parabola can dip below zero
        lowest = np.where(counts > 0, heights, np.inf).min(axis=1)
        found[:, HEIGHT] = np.log(found[:, HEIGHT], out=lowest, where=found[:, HEIGHT] > 0)
    if method == "spline":
        _splines(x, heights, counts, np.empty((3, x.size)), np.empty((2, x.size + 3)), found)
    return found


@helper
def _present(x: Floats, heights: Floats, counts: Floats, points: Floats) -> int:
    n = 0
    for i in range(x.size):
        if counts[i] > 0:
            points[0, n], points[1, n], points[2, n] = x[i], heights[i], counts[i]
            n += 1
    return n


@helper
def _vertex(points: Floats, first: int, last: int) -> tuple[float, float, float]:
    """The vertex, its height and the curvature of the weighted least-squares parabola."""
    weight = centre = mean = 0.0
    for i in range(first, last + 1):
        weight += points[2, i]
        centre += points[2, i] * points[0, i]
        mean += points[2, i] * points[1, i]
    centre, mean = centre / weight, mean / weight
    m2 = m3 = m4 = y1 = y2 = 0.0
    for i in range(first, last + 1):
        x, y, w = points[0, i] - centre, points[1, i] - mean, points[2, i] / weight
        m2, m3, m4 = m2 + w * x * x, m3 + w * x * x * x, m4 + w * x * x * x * x
        y1, y2 = y1 + w * x * y, y2 + w * x * x * y
    curvature = (y2 - m3 / m2 * y1) / (m4 - m2 * m2 - m3 * m3 / m2)
    shift = -(y1 - curvature * m3) / m2 / (2 * curvature)
    return centre + shift, mean - curvature * (m2 + shift * shift), curvature


@kernel
def _parabolas(
    x: Floats, heights: Floats, counts: Floats, whole: bool, points: Floats, found: Floats
) -> None:
    for k in range(len(heights)):
        n = _present(x, heights[k], counts[k], points)
        best = 0
        for i in range(n):
            if points[1, i] < points[1, best]:
                best = i
        at, lowest = points[0, best], points[1, best]
        found[k, WHERE], found[k, HEIGHT], found[k, CURVATURE] = at, lowest, 0.0
        found[k, FIRST] = found[k, LAST] = best
        found[k, SIDE] = BOTH if n < 2 else SMALLER if best == 0 else LARGER
        if best == 0 or best >= n - 1 or points[1, n - 1] == lowest:
            continue
        first, last = (0, n - 1) if whole else (best - 1, best + 1)
        while last - first + 1 < min(NEAREST, n):
            if last == n - 1 or (first > 0 and at - points[0, first - 1] < points[0, last + 1] - at):
                first -= 1
            else:
                last += 1
        for i in range(n):
            if points[1, i] < lowest + SHALLOW:
                first, last = min(first, i), max(last, i)
        while True:
            where, height, curvature = _vertex(points, first, last)
            if (curvature > 0 and points[0, first] < where < points[0, last]) or last - first == 2:
                break
            # A far wall has dragged the vertex out of the valley. The three lowest alone never do.
            if last == best + 1 or (first < best - 1 and at - points[0, first] > points[0, last] - at):
                first += 1
            else:
                last -= 1
        found[k, WHERE], found[k, HEIGHT], found[k, CURVATURE] = where, height, curvature
        found[k, FIRST], found[k, LAST], found[k, SIDE] = first, last, BRACKETED


@kernel
def _splines(
    x: Floats, heights: Floats, counts: Floats, points: Floats, slopes: Floats, found: Floats
) -> None:
    """Move each bracketed bottom to the minimum of Akima's (1970) spline."""
    chords, tangents = slopes[0], slopes[1]
    for k in range(len(heights)):
        if found[k, SIDE] != BRACKETED:
            continue
        n = _present(x, heights[k], counts[k], points)
        for i in range(n - 1):
            chords[i + 2] = (points[1, i + 1] - points[1, i]) / (points[0, i + 1] - points[0, i])
        for i in range(2):  # two more chords at each end, carrying on the trend
            chords[1 - i] = 2 * chords[2 - i] - chords[3 - i]
            chords[n + 1 + i] = 2 * chords[n + i] - chords[n - 1 + i]
        for i in range(n):
            left, right = abs(chords[i + 3] - chords[i + 2]), abs(chords[i + 1] - chords[i])
            share = left / (left + right) if left + right > 0 else 0.5
            tangents[i] = share * chords[i + 1] + (1 - share) * chords[i + 2]
        found[k, HEIGHT] = np.inf
        for i in range(n - 1):
            width, start = points[0, i + 1] - points[0, i], tangents[i]
            square = 3 * chords[i + 2] - 2 * start - tangents[i + 1]
            cube = start + tangents[i + 1] - 2 * chords[i + 2]
            turn = -start / (square + math.sqrt(max(square * square - 3 * cube * start, 0.0)))
            for t in (0.0, turn if 0 < turn < 1 else 0.0):
                height = points[1, i] + width * t * (start + t * (square + t * cube))
                if height < found[k, HEIGHT]:
                    found[k, WHERE], found[k, HEIGHT] = points[0, i] + width * t, height
