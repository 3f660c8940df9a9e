"""How far a surface can be trusted: outliers, seed noise, and what moves its answer. surface.py refits it."""

import math
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np

from ..arrays import Floats, measures
from ..solver.estimates import OUTLIER_SIGMAS, Objective, robust_scale
from .results import Frontier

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
