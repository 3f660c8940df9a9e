"""The forecast's law, and how far a real run may lie from it. docs/forecasts.md gives the evidence."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from ..arrays import Floats, Interval, Samples, floats
from ..models.flops import FlopCount
from .results import LawFit, band

# Standard deviations of ln loss, beyond the doubt about the constants and the scatter of the runs.
RUN = 0.002  # of any run
REACH = 0.002  # for each e-fold beyond the largest run
DROP = 0.05  # a share of the fall in ln loss from the centre of the runs, and more in a steep table
EXCESS = 0.4  # a share of how far a model lies above the best of its budget
# And of ln of the best size: at the centre of the runs, and for each e-fold of compute from there.
SIZE, SIZE_REACH = 0.12, 0.04


@dataclass(frozen=True, kw_only=True)
class HeldOutRun:
    run: str
    row: int
    x: float  # its FLOPs, or the variable of a one-variable law
    predicted: float
    interval: Interval | None
    actual: float

    @property
    def inside(self) -> bool | None:
        return self.interval[0] <= self.actual <= self.interval[1] if self.interval else None


@dataclass(frozen=True, kw_only=True)
class ForecastBacktest:
    """The same forecast, made without some runs and held against them."""

    fitted: int  # runs
    reach: float  # the largest run held out, over the largest fitted
    runs: tuple[HeldOutRun, ...]  # the largest first

    @property
    def error(self) -> float:
        return float(np.mean([abs(run.predicted / run.actual - 1) for run in self.runs]))

    @property
    def inside(self) -> int:
        return sum(bool(run.inside) for run in self.runs)


@dataclass(frozen=True, kw_only=True, eq=False)
class ForecastFit(LawFit):
    """A coupled law of N and D, or a law of one `variable`. `samples` are draws of its constants."""

    variable: Literal["params", "tokens", "flops"] | None
    centre: float  # of the weighted runs, in 6ND or the variable
    largest: float  # run, likewise
    scatter: float  # of ln loss about the law
    steepness: float  # how fast the loss falls, over the usual
    noise_only: bool  # whether the law leaves nothing but noise, so that the runs overruled the priors
    shocks: Samples = field(repr=False)  # for each draw, a standard normal for its "loss" and its "size"
    ratios: Interval | None = None  # the tokens per parameter that were tried
    size_doubt: Literal["wide", "outside"] | None = None  # why the runs do not determine the best size
    mistakes: tuple[int, ...] = ()  # rows left out as too good to be true
    backtest: ForecastBacktest | None = None

    def loss(self, *inputs: ArrayLike) -> Floats:
        return self.law.loss(*inputs)

    def loss_interval(self, *inputs: ArrayLike, **named: ArrayLike) -> tuple[Floats, Floats]:
        """The 95% interval for the loss of one real run."""
        return band(self.real_losses(*inputs, *named.values()))

    def real_losses(self, *inputs: ArrayLike) -> Floats:
        """A plausible loss for each draw, along a new last axis."""
        return self.resampled_losses(*inputs) * self.loss_factors(*(floats(x)[..., None] for x in inputs))

    def loss_factors(self, *inputs: Floats, extra: Any = 0.0) -> Floats:
        """For each draw, a real run's loss over the law's. Inputs are columns, and `extra` is more error."""
        x = inputs[0] if self.variable else 6 * inputs[0] * inputs[1]
        best = self.best_loss(x)
        errors = (
            REACH * np.log(np.maximum(x / self.largest, 1)),
            DROP * self.steepness * np.log(best / self.best_loss(self.centre)),
            EXCESS * np.log(self.loss(*inputs) / best),
        )
        spread = np.sqrt(self.scatter**2 + RUN**2 + extra**2 + sum(error**2 for error in errors))
        factors: Floats = np.exp(self.shocks["loss"] * spread)
        return factors

    def best_loss(self, x: Any) -> Floats:
        if (N := self.law.best_size(x, FlopCount())) is None:
            return self.loss(x)
        return self.loss(N, x / (6 * N))

    def laws_around(self, N: Floats, D: Floats) -> Samples:
        """The draws, each with its errors in the loss and in the best size at that model's reach."""
        laws, factors = self.samples, self.loss_factors(N, D)
        shift = self.shocks["size"] * np.hypot(SIZE, SIZE_REACH * np.log(6 * N * D / self.centre))
        scale = np.log(factors) / laws["k"]
        A, B = (
            laws["A"] * np.exp(scale + laws["alpha"] * shift),
            laws["B"] * np.exp(scale - laws["beta"] * shift),
        )
        return laws | {"E": laws["E"] * factors, "A": A, "B": B}
