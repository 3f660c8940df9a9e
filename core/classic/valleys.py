"""The bottom of a budget's valley of loss against ln N.

Near its bottom a valley is a parabola in ln loss. Further up, its walls lean and flatten:

    ln L = h + k·(x² + skew·x³ + flare·x⁴),    x = ln N − ln N*

A parabola alone is then off centre, and four free terms a valley would drown in the noise. So the
budgets share one skew and one flare, which are shrunk towards 0 as far as the noise leaves them in doubt.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..arrays import Floats, Interval, Ints
from ..jit.compiler import either, interpreted, kernel
from ..runs import ValleyMethod
from ..solver.estimates import check_choice, checked_columns, exceeds
from .results import Valley

SHALLOW = 0.04  # in ln loss: this far up its walls, a valley is taken to be smooth
_USUAL_SHAPE = np.array([0.05, 0.01])  # the prior's spread of skew and flare; published laws lie within it
_EXTEND: tuple[Literal["smaller", "larger", "both"] | None, ...] = (None, "smaller", "larger", "both")
_POWERS, _RIDGE = np.arange(5), 1e-14 * np.eye(3)
# What is found: ln N at the bottom, the height there, the first and last size under the parabola, a verdict.
WHERE, HEIGHT, FIRST, LAST, SIDE = range(5)
BRACKETED, SMALLER, LARGER, BOTH = range(4)
NEAREST = 5  # a parabola goes through at least this many sizes, where there are so many
# Closer sizes differ more by their shape and their noise than by the valley they lie in.
MARGIN = math.log(1.1)  # the least step from the best size to the smallest and to the largest
SPAN = math.log(1.5)  # and from the smallest to the largest
_SHORT = 64  # heights


def find_valley(N: ArrayLike, loss: ArrayLike, *, method: ValleyMethod = "local") -> Valley:
    """The best size among runs of one budget. Runs of one size are seeds, and are averaged.

    A valley is bracketed if it has three sizes or more, spanning at least 1.5×, and the best is
    at least 10% from either end.

    `method` is "local" (a parabola of ln loss, as far up the walls as one fits), "parabola" (the
    textbook's: of the loss, through every size) or "spline" (Akima's, as in Porian et al. 2024).
    """
    check_choice("method", method, ValleyMethod)
    N, loss = checked_columns(N=N, loss=loss)
    return find_bottoms([Profile.of(N, loss, np.arange(N.size))], method)[0][0].valley()


@dataclass(frozen=True, eq=False)
class Profile:
    """One budget's runs, by size."""

    sizes: Floats
    counts: Floats  # of runs at each size
    heights: Floats  # mean ln loss at each size
    run_sizes: Ints  # each run's place in `sizes`
    run_heights: Floats
    run_trunks: Ints  # equal for runs that share their training, in this budget or another

    @classmethod
    def of(cls, N: Floats, loss: Floats, trunks: Ints) -> "Profile":
        sizes = np.array(sorted(set(N.tolist())))
        places, heights = sizes.searchsorted(N), np.log(loss)
        counts = np.bincount(places).astype(np.float64)
        return cls(sizes, counts, np.bincount(places, heights) / counts, places, heights, trunks)


class Scatter(NamedTuple):
    """What a parabola of ln loss leaves unexplained in a bracketed valley."""

    squares: float  # of the residuals, the seeds' among them
    dof: int  # their degrees of freedom
    leverage: float  # the variance of the bottom's ln N, were the noise's variance 1
    misfit: Floats  # the residual at each size
    shape_misfit: Floats  # the residuals that a usual skew and a usual flare would each leave
    shape_pull: Floats  # and how far each would put the true bottom from the vertex
    pulls: Floats  # how each size's height moves the bottom's ln N


@dataclass(eq=False)
class Bottom:
    profile: Profile
    method: ValleyMethod
    depth: float  # how far up the walls the parabola reaches
    found: Floats  # as `locate` gives it
    shift: float = 0.0  # from the vertex to the bottom

    @classmethod
    def of(cls, profile: Profile, method: ValleyMethod, depth: float) -> "Bottom":
        found = locate(profile.sizes, profile.heights[None], profile.counts[None], method, depth)[0]
        return cls(profile, method, depth, found)

    @property
    def bracketed(self) -> bool:
        return bool(self.found[SIDE] == BRACKETED)

    @property
    def window(self) -> slice:
        return slice(int(self.found[FIRST]), int(self.found[LAST]) + 1)

    @property
    def where(self) -> float:
        """ln N at the bottom."""
        sizes = self.profile.sizes
        return min(max(float(self.found[WHERE]) + self.shift, math.log(sizes[0])), math.log(sizes[-1]))

    @cached_property
    def scatter(self) -> Scatter:
        profile, window = self.profile, self.window
        x = np.log(profile.sizes[window]) - self.found[WHERE]
        terms = x[:, None] ** _POWERS
        terms = np.column_stack([terms, profile.heights[window]]) * np.sqrt(profile.counts[window, None])
        parabola, rest = terms[:, :3], terms[:, 3:]  # the rest: x³, x⁴ and the heights
        estimator = np.linalg.inv(parabola.T @ parabola + _RIDGE) @ parabola.T
        fitted = estimator @ rest
        left = rest - parabola @ fitted
        curvature = max(float(fitted[2, 2]), 1e-9)
        seeds = profile.run_heights - profile.heights[profile.run_sizes]
        pulls = np.zeros(profile.sizes.size)
        pulls[window] = -estimator[1] / (2 * curvature)
        return Scatter(
            squares=float(left[:, 2] @ left[:, 2] + seeds @ seeds),
            dof=x.size - 3 + seeds.size - profile.sizes.size,
            leverage=float(estimator[1] @ estimator[1]) / (2 * curvature) ** 2,
            misfit=left[:, 2],
            shape_misfit=left[:, :2] * (curvature * _USUAL_SHAPE),
            shape_pull=fitted[1, :2] * (_USUAL_SHAPE / 2),
            pulls=pulls * np.sqrt(profile.counts),
        )

    def valley(self, flops: float | None = None, interval: Interval | None = None) -> Valley:
        profile = self.profile
        return Valley(
            flops=flops,
            params=math.exp(self.where) if self.bracketed else float(profile.sizes[profile.heights.argmin()]),
            loss=math.exp(self.found[HEIGHT]),
            bracketed=self.bracketed,
            extend=_EXTEND[int(self.found[SIDE])],
            sizes=tuple(profile.sizes.tolist()),
            losses=tuple(np.exp(profile.heights).tolist()),
            interval=interval,
        )


class SharedShape(NamedTuple):
    """The shape that the bracketed valleys share, and the noise that it leaves."""

    terms: Floats  # skew and flare, in multiples of the usual
    covariance: Floats  # of those two, were the noise's variance 1
    squares: float
    dof: float


def find_bottoms(profiles: list[Profile], method: ValleyMethod) -> tuple[list[Bottom], SharedShape]:
    """Each profile's bottom.

    Sizes high on the walls steady a parabola, but drag it aside if the valley is ragged there. The
    local method takes them in only if, over all the valleys, they fit as well as those lower down.
    """
    bottoms = [Bottom.of(profile, method, SHALLOW) for profile in profiles]
    shared_shape = _fit_shape(bottoms, shaped=method == "local")
    if method != "local":
        return bottoms, shared_shape
    if any(b.bracketed and b.scatter.misfit.size < b.profile.sizes.size for b in bottoms):
        wide = [Bottom.of(profile, method, math.inf) for profile in profiles]
        whole = _fit_shape(wide, shaped=True)
        added = whole.squares - shared_shape.squares, whole.dof - shared_shape.dof
        if shared_shape.dof > 0 and not exceeds(*added, shared_shape.squares, shared_shape.dof):
            bottoms, shared_shape = wide, whole
    for bottom in bottoms:
        if bottom.bracketed:
            bottom.shift = float(bottom.scatter.shape_pull @ shared_shape.terms)
    return bottoms, shared_shape


def _fit_shape(bottoms: list[Bottom], *, shaped: bool) -> SharedShape:
    scatters = [bottom.scatter for bottom in bottoms if bottom.bracketed]
    squares, dof = sum(s.squares for s in scatters), sum(s.dof for s in scatters)
    if not (shaped and dof):
        return SharedShape(np.zeros(2), np.zeros((2, 2)), squares, dof)
    design, misfit = (
        np.concatenate([s.shape_misfit for s in scatters]),
        np.concatenate([s.misfit for s in scatters]),
    )
    information = design.T @ design
    noise = squares / dof + 1e-12 * (1 + information.trace())
    covariance: Floats = np.linalg.inv(information + noise * np.eye(2))  # ridge regression
    shape = covariance @ (misfit @ design)
    left = misfit - design @ shape
    squares = max(squares + float(left @ left - misfit @ misfit), 0.0)
    # However well the walls fit, keep enough degrees of freedom to draw a noise level with.
    return SharedShape(shape, covariance, squares, max(dof - float((covariance * information).sum()), 1.0))


def locate(sizes: Floats, heights: Floats, counts: Floats, method: ValleyMethod, depth: float) -> Floats:
    """The bottom of each line of `heights`. A size whose count is 0 is absent from that line.

    The parabola goes through the sizes nearest the lowest, and any more within `depth` of its height.
    """
    found = np.empty((len(heights), 5))
    x, points = np.log(sizes), np.empty((3, sizes.size))
    # A default fit looks at one short line at a time, which is not worth waiting for the compiler.
    parabolas = _parabolas if heights.size > _SHORT else interpreted(_parabolas)
    if method == "parabola":
        parabolas(x, np.exp(heights), counts, math.inf, False, points, found)
        lowest = np.where(counts > 0, heights, np.inf).min(axis=1)  # a steep parabola can dip below zero
        found[:, HEIGHT] = np.log(found[:, HEIGHT], out=lowest, where=found[:, HEIGHT] > 0)
    else:
        parabolas(x, heights, counts, depth, True, points, found)
    if method == "spline":
        _splines(x, heights, counts, points, np.empty((2, x.size + 3)), found)
    return found


@either
def _present(x: Floats, heights: Floats, counts: Floats, points: Floats) -> int:
    n = 0
    for i in range(x.size):
        if counts[i] > 0:
            points[0, n], points[1, n], points[2, n] = x[i], heights[i], counts[i]
            n += 1
    return n


@either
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
    x: Floats, heights: Floats, counts: Floats, depth: float, may_narrow: bool, points: Floats, found: Floats
) -> None:
    for k in range(len(heights)):
        n = _present(x, heights[k], counts[k], points)
        best = 0
        for i in range(n):
            if points[1, i] < points[1, best]:
                best = i
        at, lowest = points[0, best], points[1, best]
        found[k, WHERE], found[k, HEIGHT], found[k, FIRST], found[k, LAST] = at, lowest, best, best
        left, right = at - points[0, 0], points[0, n - 1] - at
        found[k, SIDE] = SMALLER if left < MARGIN else LARGER
        if left + right < SPAN:
            found[k, SIDE] = BOTH
        if min(left, right) < MARGIN or left + right < SPAN or points[1, n - 1] == lowest:
            continue
        first, last = best - 1, best + 1
        while last - first + 1 < min(NEAREST, n):
            if last == n - 1 or (first > 0 and at - points[0, first - 1] < points[0, last + 1] - at):
                first -= 1
            else:
                last += 1
        for i in range(n):
            if points[1, i] < lowest + depth:
                first, last = min(first, i), max(last, i)
        while True:
            where, height, curvature = _vertex(points, first, last)
            if curvature > 0 and points[0, first] < where < points[0, last]:
                found[k, WHERE], found[k, HEIGHT] = where, height
                found[k, FIRST], found[k, LAST], found[k, SIDE] = first, last, BRACKETED
                break
            if not may_narrow or last - first == 2:
                found[k, SIDE] = SMALLER if 2 * best < n else LARGER
                break
            # A far wall has dragged the vertex out of the valley; the lowest and its neighbours never do.
            if last == best + 1 or (first < best - 1 and at - points[0, first] > points[0, last] - at):
                first += 1
            else:
                last -= 1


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
