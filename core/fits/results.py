"""What the fits return. Nothing here needs Numba, so a saved fit loads quickly.

Every fit keeps its resamples in `samples`, an array for each parameter, so that any prediction can
be given an interval. With no resamples, `samples` and `intervals` are empty.
"""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..arrays import Floats, Interval, Samples, floats
from ..errors import InputError
from ..laws.chinchilla import Law
from ..laws.coupled import CoupledLaw
from ..laws.experts import ExpertsLaw
from ..laws.form import LawForm
from ..laws.formula import FormulaLaw
from ..laws.one_variable import OneVariableLaw
from ..laws.repeated import RepeatedLaw
from ..laws.valleys import size_on_line
from ..models.flops import FlopCount

Objective = Literal["huber", "squared", "log-squared"]
ValleyMethod = Literal["local", "parabola", "spline"]
ValleyResampling = Literal["noise", "runs"]
Resampling = Literal["noise", "rows", "runs"]

TAIL = 0.025


def intervals_of(samples: Samples) -> dict[str, Interval]:
    """The central 95% of each constant's resamples."""
    if not samples:
        return {}
    low, high = np.quantile(np.stack(list(samples.values())), (TAIL, 1 - TAIL), axis=1).tolist()
    return dict(zip(samples, zip(low, high, strict=True), strict=True))


def band(predictions: Floats) -> tuple[Floats, Floats]:
    """The central 95% along the last axis. A resample with no answer counts as infinite."""
    ordered, rank = np.sort(predictions), int(TAIL * predictions.shape[-1])
    low, high = (
        np.where(np.isnan(end), np.inf, end)[()] for end in (ordered[..., rank], ordered[..., -1 - rank])
    )
    return low, high


def line_intervals(samples: Samples) -> dict[str, Interval]:
    return intervals_of({"a": samples["a"], "b": 1 - samples["a"], **samples} if samples else {})


@dataclass(frozen=True, kw_only=True, eq=False)
class Estimates:
    """Fitted values with their 95% intervals."""

    intervals: dict[str, Interval] = field(default_factory=dict)
    samples: Samples = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        if len({len(x) for x in self.samples.values()}) > 1:
            raise ValueError("its constants have different numbers of resamples")

    @property
    def values(self) -> dict[str, float]:
        raise NotImplementedError

    def to_frame(self) -> Any:
        """A pandas table of the values, and the ends of their intervals."""
        import pandas as pd

        ends = pd.DataFrame(self.intervals, index=["low", "high"]).T
        return pd.DataFrame({"value": self.values}).join(ends).dropna(axis=1, how="all")

    def _repr_html_(self) -> str:
        return str(self.to_frame().to_html(float_format="{:.4g}".format))

    def _resampled(self) -> Samples:
        if not self.samples:
            raise InputError(
                "This fit has no resamples, so it gives no intervals. Fit it with resamples above 0."
            )
        return self.samples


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
class LawFit(Estimates):
    """A law of any form, fitted."""

    law: LawForm

    @property
    def values(self) -> dict[str, float]:
        return self.law.values

    def loss_interval(self, *inputs: ArrayLike, **named: ArrayLike) -> tuple[Floats, Floats]:
        """The interval of the law's loss. One run's own noise comes on top."""
        return band(self.resampled_losses(*inputs, *named.values()))

    def resampled_losses(self, *inputs: ArrayLike) -> Floats:
        """Under each resampled law, along a new last axis."""
        return self.law.with_values(self._resampled()).loss(*(floats(x)[..., None] for x in inputs))


@dataclass(frozen=True, kw_only=True, eq=False)
class SurfaceFit(LawFit):
    law: Law
    objective: float
    on_bound: tuple[str, ...]  # the constants whose optimum is on a bound
    identified: bool  # False where the design cannot tell the effect of N from that of D
    resampling: Resampling | None

    @property
    def a(self) -> float:
        return self.law.a

    def frontier(self, cost: FlopCount | None = None) -> Frontier:
        """The best size for each budget, where a token costs `cost(N)` FLOPs (6N unless given)."""
        count = cost or FlopCount()
        samples = (
            self.law.with_values(self.samples).frontier_line(count.scale, count.power) if self.samples else {}
        )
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
class CoupledFit(LawFit):
    law: CoupledLaw
    objective: float
    on_bound: tuple[str, ...]
    resampling: Resampling | None


@dataclass(frozen=True, kw_only=True, eq=False)
class FormulaFit(LawFit):
    law: FormulaLaw
    formula: str | None  # None for a function that amounts to none
    bounds: dict[str, Interval]
    objective: float
    on_bound: tuple[str, ...]
    undetermined: tuple[str, ...]  # the constants that the runs do not fix
    resampling: Resampling | None
    speed: Literal["traced", "compiled", "python"]


@dataclass(frozen=True, kw_only=True, eq=False)
class ExpertsFit(LawFit):
    law: ExpertsLaw
    counts: tuple[int, ...]  # of experts, that were tried
    tokens_vary: bool  # apart from size; else the law has no term for them
    undetermined: tuple[str, ...]
    total_line: Interval  # all parameters over the active ones: its intercept, and its slope in the experts
    total_assumed: bool  # whether the table gave no total

    def total_ratio(self, experts: int) -> float:
        return max(self.total_line[0] + self.total_line[1] * experts, 1.0) if experts > 1 else 1.0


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
class RepeatedRival:
    rd_star: float
    rn_star: float
    objective: float
    base_name: str


@dataclass(frozen=True, kw_only=True, eq=False)
class RepeatedFit(LawFit):
    law: RepeatedLaw
    objective: float
    base_name: str  # the preset that was held fixed, or "fitted" or "given"
    rivals: tuple[RepeatedRival, ...]  # other constants that describe the runs as well or better
    on_bound: tuple[str, ...]
    resampling: Resampling | None = "rows"
