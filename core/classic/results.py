"""What the classic fits and their checks return. Nothing here needs Numba."""

import math
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..arrays import Floats, Interval, Samples, floats, measures
from ..models.flops import FlopCount
from ..runs import ValleyMethod
from ..solver.estimates import (
    OUTLIER_SIGMAS,
    Estimates,
    LawFit,
    Objective,
    Resampling,
    SolvedFit,
    band,
    intervals_of,
    robust_scale,
)
from ..solver.forms import EXPONENT, FLOOR, LOG_LIMIT, SCALE, Bounds, CoupledLaw, Law, LawForm, OneVariableLaw

FEWEST_ROWS = 6  # for a surface that is more than an interpolation
COMPARED_AT = 100  # times the largest budget, for best sizes: laws are fitted to be extrapolated
SAME_EXPONENT = 0.02  # exponents this close agree, however narrow their intervals
MOVED = 2.0  # a factor in the best size that is worth a warning
_SMALLEST_OUTLIER = 0.01  # of the loss
OBJECTIVE_NAMES: dict[Objective, str] = {
    "huber": "with Huber loss",
    "log-squared": "with squared log error",
    "squared": "with squared error",
}
_LEAST_SHARE = 0.01  # of the reducible loss, for either wall of a valley


def fit_lines(x: Floats, y: Floats, weights: Floats) -> Samples:
    """Weighted least squares along the last axis. Each line needs weight on two values of x."""
    origin = x[0]
    x = x - origin
    total = weights.sum(axis=-1)
    weighted = weights * y
    mean_x, mean_y = weights @ x / total, weighted.sum(axis=-1) / total
    a = (weighted @ x / total - mean_x * mean_y) / (weights @ np.square(x) / total - mean_x**2)
    return {"a": a, "intercept": mean_y - a * (mean_x + origin)}


def line_intervals(samples: Samples) -> dict[str, Interval]:
    return intervals_of({"a": samples["a"], "b": 1 - samples["a"], **samples} if samples else {})


def size_on_line(intercept: Any, a: Any, C: ArrayLike) -> Floats:
    size: Floats = np.exp(np.clip(intercept + a * np.log(floats(C)), -LOG_LIMIT, LOG_LIMIT))
    return size


@dataclass(frozen=True, kw_only=True, eq=False)
class Frontier(Estimates):
    """The compute-optimal size, ln N* = intercept + a ln C."""

    a: float
    intercept: float

    @property
    def b(self) -> float:
        """The exponent in D* ∝ C^b, where C = 6ND."""
        return 1 - self.a

    @property
    def values(self) -> dict[str, float]:
        return {"a": self.a, "b": self.b, "intercept": self.intercept}

    def params(self, C: ArrayLike) -> Floats:
        """The best size for C FLOPs."""
        return size_on_line(self.intercept, self.a, C)

    def params_interval(self, C: ArrayLike) -> tuple[Floats, Floats]:
        lines = self._resampled()
        return band(size_on_line(lines["intercept"], lines["a"], floats(C)[..., None]))


@dataclass(frozen=True, kw_only=True, eq=False)
class SurfaceFrontier(Frontier):
    """A surface's best sizes. Unless a token's cost is a power of N, they bend, and `a` is at the runs."""

    law: Law
    law_samples: Samples = field(repr=False)
    count: FlopCount

    def params(self, C: ArrayLike) -> Floats:
        return self.law.best_size(C, self.count)

    def params_interval(self, C: ArrayLike) -> tuple[Floats, Floats]:
        self._resampled()
        return band(self.law.with_values(self.law_samples).best_size(floats(C)[..., None], self.count))


@dataclass(frozen=True, kw_only=True)
class Valley:
    """Loss against size at one budget. Where it is not bracketed, the bottom is the best size tried."""

    flops: float | None = None
    params: float  # the bottom
    loss: float  # at the bottom
    bracketed: bool
    extend: Literal["smaller", "larger", "both"] | None  # the side that needs more sizes
    sizes: tuple[float, ...]  # distinct, rising
    losses: tuple[float, ...]  # at each size: the geometric mean of its seeds
    interval: Interval | None = None  # of `params`


@dataclass(frozen=True, kw_only=True, eq=False)
class IsoflopFit(Frontier):
    budgets: tuple[Valley, ...]  # all of them; the line goes through those that are bracketed
    method: ValleyMethod
    resampling: Resampling | None


@dataclass(frozen=True, kw_only=True, eq=False)
class EnvelopeFit(Frontier):
    # flops, params, loss of the best run at each budget that the line goes through
    points: dict[str, Floats] = field(repr=False)


@dataclass(frozen=True, kw_only=True, eq=False)
class SurfaceFit(SolvedFit):
    law: Law
    identified: bool  # False where the design cannot tell the effect of N from that of D

    @property
    def a(self) -> float:
        return self.law.a

    def frontier(self, cost: FlopCount | None = None) -> Frontier:
        """The best size for each budget, where a token costs `cost(N)` FLOPs (6N unless given)."""
        count = cost or FlopCount()
        samples = {}
        if self.samples:
            samples = self.law.with_values(self.samples).frontier_line(count.scale, count.power)
        line = self.law.frontier_line(count.scale, count.power)
        return SurfaceFrontier(
            a=float(line["a"]),
            intercept=float(line["intercept"]),
            intervals=line_intervals(samples),
            samples=samples,
            law=self.law,
            law_samples=self.samples,
            count=count,
        )


@dataclass(frozen=True, kw_only=True, eq=False)
class CoupledFit(SolvedFit):
    law: CoupledLaw


class PowerLaw(NamedTuple):
    """L = E + A·x^−α."""

    E: float
    A: float
    alpha: float


@dataclass(frozen=True, kw_only=True, eq=False)
class Trend(LawFit):
    """The one-variable law through the best loss at each value of N, D or C."""

    law: OneVariableLaw
    points: dict[str, Floats] = field(repr=False)  # x, loss

    E = property(lambda self: self.law.E)
    A = property(lambda self: self.law.A)
    alpha = property(lambda self: self.law.alpha)

    def loss(self, x: ArrayLike) -> Floats:
        return self.law.loss(x)


@dataclass(frozen=True)
class ValleyLaw(LawForm):
    """The law that IsoFLOP valleys measure: where each budget's bottom lies, and how low it is.

    A valley's walls are those of the surface with these two exponents, so they add no constant.
    """

    E: float
    R: float
    gamma: float
    intercept: float
    a: float
    count: FlopCount  # what a token costs in the budgets
    budget: float  # where `as_surface` touches this law

    inputs = ("params", "tokens")
    formula = "L = {E} + {R}/C^{gamma} at the best size, ln N = {intercept} + {a} ln C"
    bounds: ClassVar = {
        "E": FLOOR,
        "R": SCALE,
        "gamma": EXPONENT,
        "intercept": Bounds(-math.inf, math.inf),
        "a": Bounds(0, 1),
    }

    def loss(self, N: ArrayLike, D: ArrayLike) -> Floats:
        C, share = self.count(N) * floats(D), self._share
        off = floats(N) / self.best_size(C, self.count)
        walls = share * off ** (-self.gamma / share) + (1 - share) * off ** (self.gamma / (1 - share))
        loss: Floats = self.E + self.R / C**self.gamma * walls
        return loss

    @property
    def _share(self) -> Any:
        return np.clip(self.a, _LEAST_SHARE, 1 - _LEAST_SHARE)

    def best_size(self, C: ArrayLike, count: FlopCount) -> Floats:
        return size_on_line(self.intercept, self.a, C)

    def tokens_suiting(self, N: Floats, count: FlopCount) -> Floats:
        tokens: Floats = np.exp((np.log(N) - self.intercept) / self.a) / count(N)
        return tokens

    def as_surface(self) -> Law:
        C, share = self.budget, self._share
        N, reducible = self.best_size(C, self.count), self.R / C**self.gamma
        alpha, beta = self.gamma / share, self.gamma / (1 - share)
        A, B = reducible * share * N**alpha, reducible * (1 - share) * (C / self.count(N)) ** beta
        return Law(self.E, A, B, alpha, beta)

    def is_surface_at(self, N: Floats, D: Floats, *limits: Floats) -> Any:
        return (self._share == self.a) & (not self.count.extra) & np.isfinite(N * D)


@np.errstate(all="ignore")
def valley_law(line: IsoflopFit, losses: LawFit, count: FlopCount, C: float) -> LawFit:
    """The valleys' line, with the best `losses` of a surface or of L(C) as they are near C FLOPs."""

    def best_losses(law: Any) -> dict[str, Any]:
        if law.inputs == ("x",):
            return {"E": law.E, "R": law.A, "gamma": law.alpha}
        N = law.best_size(C, count)
        gamma = law.alpha * law.beta / (law.alpha + count.slope(N) * law.beta)
        return {"E": law.E, "R": (law.loss(N, C / count(N)) - law.E) * C**gamma, "gamma": gamma}

    constants = {name: float(x) for name, x in best_losses(losses.law).items()}
    law = ValleyLaw(**constants, intercept=line.intercept, a=line.a, count=count, budget=C)
    resampled = best_losses(losses.law.with_values(losses.samples)) if line.samples else {}
    samples = {name: np.resize(x, len(line.samples["a"])) for name, x in resampled.items()}
    return LawFit(law=law, samples=samples | line.samples)


@dataclass(frozen=True)
class Agreement:
    agree: bool | None  # None with fewer than two approaches, or no intervals
    apart: tuple[tuple[str, str], ...] = ()  # the pairs of approaches that disagree


@dataclass(frozen=True)
class Outlier:
    row: int
    run: str
    error: float  # observed over predicted loss, less 1


@dataclass(frozen=True, kw_only=True)
class SeedNoise:
    spread: float  # the standard deviation of ln loss between runs of one size and token count
    cells: int  # that were run more than once


@dataclass(frozen=True, kw_only=True)
class SizeStability:
    """The surface fitted to the runs below a budget, and judged on those above."""

    below: float  # FLOPs
    rows: int  # held out
    loss_error: float  # the mean of |predicted / observed − 1| over them
    worst_loss_error: float
    flops: float  # where the sizes are compared
    params: float  # the best size there, from the smaller runs alone
    params_from_all: float

    @property
    def moved(self) -> bool:
        return not 1 / MOVED < self.params / self.params_from_all < MOVED


@dataclass(frozen=True, kw_only=True)
class Variant:
    """The surface's answer under one choice that could reasonably have gone another way."""

    name: str
    a: float
    params: float
    tokens_per_param: float


@dataclass(frozen=True, kw_only=True)
class Sensitivity:
    flops: float  # where the sizes are compared
    variants: tuple[Variant, ...]  # the first is the fit itself

    @property
    def moved(self) -> bool:
        return any(not 1 / MOVED < x.params / self.variants[0].params < MOVED for x in self.variants)


@dataclass(frozen=True, kw_only=True)
class Diagnostics:
    residual: float | None = None  # the root mean square of the surface's log residuals
    outliers: tuple[Outlier, ...] = ()
    seed_noise: SeedNoise | None = None
    backtest: SizeStability | None = None
    sensitivity: Sensitivity | None = None


def outliers(frame: Any, errors: Floats) -> tuple[Outlier, ...]:
    """The rows far from the surface, the furthest first, given ln(observed / predicted loss)."""
    far = np.flatnonzero(np.abs(errors) > max(OUTLIER_SIGMAS * robust_scale(errors, 5), _SMALLEST_OUTLIER))
    far = far[np.argsort(-np.abs(errors[far]), kind="stable")]
    rows, runs = frame["row"].iloc[far].tolist(), frame["run"].iloc[far].tolist()
    return tuple(map(Outlier, rows, runs, np.expm1(errors[far]).tolist()))


def seed_noise(finals: Any) -> SeedNoise | None:
    """The scatter between runs of one size and token count, given each run's last row."""
    loss = measures(finals)[-1]
    keys = [name for name in ("params", "tokens", "unique_tokens") if name in finals]
    cells = finals.groupby(keys, dropna=False).ngroup().to_numpy(dtype=np.int64)
    counts = np.bincount(cells)
    scatter = np.log(loss) - (np.bincount(cells, np.log(loss)) / counts)[cells]
    if not np.abs(scatter).max(initial=0) > 1e-12:  # no repeats, or mere copies
        return None
    spread = math.sqrt(scatter @ scatter / (loss.size - counts.size))
    return SeedNoise(spread=spread, cells=int(np.count_nonzero(counts > 1)))


def agreement(frontiers: dict[str, Frontier]) -> Agreement:
    """Two exponents agree unless they are further apart than their intervals together allow."""
    if len(frontiers) < 2 or not all(frontier.intervals for frontier in frontiers.values()):
        return Agreement(None)
    apart = []
    for pair in combinations(sorted(frontiers, key=lambda name: frontiers[name].a), 2):
        low, high = (frontiers[name] for name in pair)
        allowed = math.hypot(low.intervals["a"][1] - low.a, high.a - high.intervals["a"][0])
        if high.a - low.a > max(allowed, SAME_EXPONENT):
            apart.append(pair)
    return Agreement(not apart, tuple(apart))
