"""Any number of candidates in order, at the runs' scale and at a larger budget.

A candidate's lead is ln of its compute multiplier: of the FLOPs that the baseline needs for the same
loss, over its own. Errors that all candidates share cancel in it, as they do not between two forecasts.
A lead is carried forward as it stands at the largest runs, since on real tables following its trend or the
forecasts does no better (bench/rankings.py). The trend only widens the range.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd

from ..analysis.result import Analysis
from ..arrays import Floats
from ..forecast.priors import CONSTANTS
from ..runs import group_budgets
from .multiplier import Estimate, estimate

DRAWS = 4000
DRIFT = 0.05  # the standard deviation of a lead's change for each e-fold of compute, beyond its trend
_SPAN, _POINTS = 100, 9  # the stretch of compute over which a trend is taken, and its budgets
_USUAL_SLOPE = 0.05  # of ln loss against ln compute, for runs at one budget
_FORESEEN = 1e4  # times the runs' compute: no crossing is looked for further on


@dataclass(frozen=True, kw_only=True)
class Ranked:
    """One candidate at the target budget, and under `runs_` at the largest budget that all have run."""

    name: str
    rank: int  # from 1
    chance_best: float
    multiplier: Estimate | None  # the baseline's compute over its own; None if the baseline has one budget
    forecast: Estimate | None  # of its best loss, by its own runs alone
    runs_loss: float
    runs_chance_best: float
    runs_multiplier: Estimate | None


@dataclass(frozen=True, kw_only=True)
class Crossing:
    before: str  # the one that is ahead with less compute
    after: str
    flops: float
    observed: bool  # or only foreseen, by carrying a trend on


@dataclass(frozen=True, kw_only=True)
class Ranking:
    """It iterates over its candidates, the best first."""

    candidates: tuple[Ranked, ...]
    baseline: str
    flops: float
    runs_flops: float
    crossings: tuple[Crossing, ...]

    def __len__(self) -> int:
        return len(self.candidates)

    def __getitem__(self, place: int) -> Ranked:
        return self.candidates[place]


@dataclass(frozen=True)
class BestRuns:
    """The lowest ln loss reached for each ln compute. Between and beyond the runs it follows a line."""

    x: Floats
    y: Floats
    largest: float  # ln compute of any run, even one that set no record

    @classmethod
    def of(cls, rows: pd.DataFrame) -> "BestRuns":
        logs = rows[["params", "flops"]].assign(loss=np.log(rows["loss"]))
        seeds = logs.groupby(["flops", "params"], dropna=False)["loss"].mean()
        flops, y = seeds.index.get_level_values("flops").to_numpy(float), seeds.to_numpy(float)
        best = np.array([budget[y[budget].argmin()] for budget in group_budgets(flops)])
        best = best[np.diff(np.minimum.accumulate(y[best]), prepend=np.inf) < 0]
        return cls(np.log(flops[best]), y[best], math.log(flops.max()))

    @property
    def has_slope(self) -> bool:
        return bool(np.ptp(self.x) > math.log(1.5))

    def _slopes(self) -> tuple[float, float]:
        """How fast the loss falls over the first and the last tenfold of compute."""
        if not self.has_slope:
            return _USUAL_SLOPE, _USUAL_SLOPE
        span = min(math.log(10), np.ptp(self.x))
        after, before = np.interp([self.x[0] + span, self.x[-1] - span], self.x, self.y)
        return (self.y[0] - after) / span, (before - self.y[-1]) / span

    def loss(self, x: Floats) -> Floats:
        first, last = self._slopes()
        # Larger runs that set no record show that the loss stood still.
        end = self.largest if self.largest > self.x[-1] + math.log(1.2) else self.x[-1]
        beyond: Floats = first * (self.x[0] - x).clip(0) - last * (x - end).clip(0)
        return np.interp(x, self.x, self.y) + beyond

    def compute(self, y: Floats) -> Floats:
        first, last = self._slopes()
        beyond: Floats = (self.y[-1] - y).clip(0) / last - (y - self.y[0]).clip(0) / first
        return np.interp(-y, -self.y, self.x) + beyond


@dataclass(frozen=True)
class Leads:
    """Arrays have a row for each candidate."""

    budgets: Floats  # ln compute, up to the largest that all have reached
    losses: Floats  # ln loss at each
    leads: Floats
    trends: Floats  # of the lead, for each e-fold of compute
    noise: Floats  # of the last lead
    measured: bool  # whether the baseline's runs give the scale of a lead

    @classmethod
    def of(cls, curves: Sequence[BestRuns], seed_noise: Floats, at: float) -> "Leads":
        top, first = min(math.log(at), *(x.largest for x in curves)), np.array([x.x[0] for x in curves])
        low = max(first.max(), top - math.log(_SPAN))
        budgets = np.linspace(low, top, _POINTS) if top - low > math.log(2) else np.array([top])
        losses = np.array([curve.loss(budgets) for curve in curves])
        leads, trends = curves[0].compute(losses) - curves[0].compute(losses[0]), np.zeros(len(curves))
        roughness = np.full(len(curves), 2 * CONSTANTS.run_error)
        if len(budgets) > 1:
            x, gaps = budgets - budgets.mean(), losses - losses.mean(axis=0)
            trends = leads @ x / (x @ x)
            left = gaps - gaps.mean(axis=1, keepdims=True) - np.outer(gaps @ x / (x @ x), x)
            roughness = np.sqrt((left**2).mean(axis=1) * len(curves) / (len(curves) - 1))
        noise = np.maximum(np.hypot(CONSTANTS.run_error, roughness), seed_noise) + 0.01 * (first - top).clip(
            0
        )
        ends = curves[0].compute(losses[:, -1:] + np.outer(noise, [-1, 1]))
        return cls(budgets, losses, leads, trends, (ends[:, 0] - ends[:, 1]) / 2, curves[0].has_slope)

    def draws(self, at: float, rng: np.random.Generator) -> Floats:
        """The leads at a budget: the estimate in column 0, then the draws."""
        reach = max(math.log(at) - self.budgets[-1], 0)
        apart = self.trends - self.trends.mean()
        spread = np.hypot(self.noise, reach * np.hypot(DRIFT, apart))
        normals = np.pad(rng.standard_normal((len(spread), DRAWS)), ((0, 0), (1, 0)))
        leads: Floats = self.leads[:, -1:] + spread[:, None] * normals
        return leads


def rank(
    candidates: dict[str, Analysis], forecasts: Sequence[Estimate | None], at: float, rng: np.random.Generator
) -> Ranking:
    """The first candidate is the baseline."""
    names, analyses = list(candidates), list(candidates.values())
    noise = np.array([x.diagnostics.seed_noise.spread if x.diagnostics.seed_noise else 0 for x in analyses])
    found = Leads.of([BestRuns.of(x.runs.rows) for x in analyses], noise, at)
    flops = math.exp(found.budgets[-1])
    here, there = found.draws(flops, rng), found.draws(at, rng)

    def chance(leads: Floats, i: int) -> float:
        return float(np.mean(leads[:, 1:].argmax(axis=0) == i))

    def multiplier(leads: Floats, i: int) -> Estimate | None:
        return estimate(np.exp((leads[i] - leads[0]).clip(-200, 200))) if found.measured else None

    order = np.argsort(-there[:, 0], kind="stable").tolist()
    ranked = tuple(
        Ranked(
            name=names[i],
            rank=place,
            chance_best=chance(there, i),
            multiplier=multiplier(there, i),
            forecast=forecasts[i],
            runs_loss=math.exp(found.losses[i, -1]),
            runs_chance_best=chance(here, i),
            runs_multiplier=multiplier(here, i),
        )
        for place, i in enumerate(order, 1)
    )
    crossings = tuple(filter(None, (_crossing(found, names, *pair) for pair in combinations(order, 2))))
    return Ranking(candidates=ranked, baseline=names[0], flops=at, runs_flops=flops, crossings=crossings)


def _crossing(found: Leads, names: list[str], i: int, j: int) -> Crossing | None:
    """Where two candidates changed places, or would if a trend that is beyond the noise went on."""
    x, gap, noise = found.budgets, found.leads[i] - found.leads[j], math.hypot(*found.noise[[i, j]])
    if gap[-1] < 0:
        i, j, gap = j, i, -gap
    if gap.min() < -2 * noise and gap[-1] > noise:
        last = np.flatnonzero(gap < 0)[-1] + np.arange(2)
        flops = math.exp(np.interp(0, gap[last], x[last]))
        return Crossing(before=names[j], after=names[i], flops=flops, observed=True)
    closing = found.trends[j] - found.trends[i]
    if closing * np.ptp(x) > 2 * noise and gap[-1] < closing * math.log(_FORESEEN):
        return Crossing(
            before=names[i], after=names[j], flops=math.exp(x[-1] + gap[-1] / closing), observed=False
        )
    return None
