"""What a candidate's runs say of its best loss at each budget.

Every run counts, once the candidate's own law has moved it to the best size for its budget. So a budget
whose valley is unfinished is not taken for a bad one, nor a lucky run for a valley's bottom.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from ..analysis.result import Analysis
from ..arrays import Floats, Ints, measures
from ..runs import BUDGET_TOLERANCE, group_budgets
from ..solver.estimates import robust_scale
from .estimate import log_normal
from .repetition import Corpus

LawKind = Literal["surface", "ladder"]
REACH = math.log(10)  # how far past its runs a curve is believed, in ln compute
_MOST_BUDGETS = 12
_HALF_WEIGHTS = (0.003, 0.01, 0.03, 0.1)  # in ln loss: how far up its valley a run may count half
_CAUCHY = 2.385  # the usual width of Cauchy's weights, in standard deviations
_USUAL_NOISE = 0.003  # of ln loss; it counts as two runs beside those that measure the noise
_UNKNOWN_EXCESS = 0.15  # in ln loss: what a run may lose where no law or valley shows the best size
_USUAL_SLOPE = 0.05  # of ln loss against ln compute, where the runs give none


@dataclass(frozen=True, kw_only=True, eq=False)
class BestLosses:
    """The arrays have an entry for each budget."""

    flops: Floats
    loss: Floats
    error: Floats  # the standard deviation of ln loss
    lopsided: Floats  # the mean excess of runs that are too large, less that of those too small
    floor: float  # under the losses, which fall towards it as a power of compute
    largest: float  # run, in FLOPs
    law: LawKind | None  # only a surface moves runs to the best size
    corpus: Corpus | None

    @classmethod
    def of(cls, analysis: Analysis) -> "BestLosses":
        forecast = analysis.forecast
        rows = analysis.runs.rows if forecast else _records(analysis.runs.rows)
        _, _, C, loss = measures(rows)
        budgets = group_budgets(C, max(BUDGET_TOLERANCE, np.ptp(np.log(C)) / _MOST_BUDGETS))
        misses = _misses(analysis, rows)
        seeds = analysis.diagnostics.seed_noise
        weights, noise = _weights_and_noise(misses, budgets, seeds.spread if seeds else 0.0)

        best = loss * np.exp(-misses.excess)
        floor = min(float(forecast.values["E"]), 0.95 * float(best.min())) if forecast else 0.0
        law: LawKind | None = None
        if forecast:
            law = "ladder" if forecast.variable else "surface"
        runs = rows["run"].factorize()[0]
        points = []
        for budget in budgets:
            # In these terms the curve is straight, so a mean over unequal FLOPs lies on it.
            means = np.average(np.log([C[budget], best[budget] - floor]), axis=1, weights=weights[budget])
            # Checkpoints of one run share its luck.
            count = weights[budget].mean() * np.unique(runs[budget]).size
            lopsided = np.average(misses.lopsided[budget], weights=weights[budget])
            points.append((*np.exp(means), noise / math.sqrt(count), lopsided))
        flops, reducible, error, lopsided = np.array(points).T
        return cls(
            flops=flops,
            loss=floor + reducible,
            error=error,
            lopsided=lopsided,
            floor=floor,
            largest=float(analysis.runs.rows["flops"].max()),
            law=law,
            corpus=Corpus.of(analysis),
        )

    def fresh(self, x: Floats) -> Floats:
        """What each ln compute is worth on fresh data."""
        return self.corpus.fresh_compute(x) if self.corpus else x

    @cached_property
    def x(self) -> Floats:
        """Of its budgets."""
        return self.fresh(np.log(self.flops))

    @cached_property
    def exponent(self) -> float | None:
        """γ in L = floor + c·C^−γ. None unless the losses fall, over budgets 1.5× apart."""
        if np.ptp(self.x) < math.log(1.5):
            return None
        slope = np.polyfit(self.x - self.x[0], np.log(self.loss - self.floor), 1, w=1 / self.error)[0]
        return -float(slope) if slope < -1e-3 else None

    def compute_for(self, loss: Floats) -> tuple[Floats, Floats]:
        """The ln compute at which that power law reaches each loss, and −d ln C / d ln L there."""
        floor, exponent = (self.floor, self.exponent) if self.exponent else (0.0, _USUAL_SLOPE)
        # A rival may pass below the floor, so the curve leaves it along a tangent.
        last = floor + (self.loss.min() - floor) * math.exp(-exponent * REACH)
        on_curve = np.maximum(loss, last)
        steepness = on_curve / (exponent * (on_curve - floor))
        x = self.x.mean() + (np.log(self.loss - floor).mean() - np.log(on_curve - floor)) / exponent
        return x + steepness * np.log(on_curve / loss), steepness

    def loss_at(self, fresh: Floats) -> Floats:
        """For ln compute on fresh data: through its budgets, and on from there by that power law."""
        beyond = fresh - fresh.clip(self.x[0], self.x[-1])
        reducible = np.interp(fresh, self.x, np.log(self.loss - self.floor))
        loss: Floats = self.floor + np.exp(reducible - (self.exponent or _USUAL_SLOPE) * beyond)
        return loss

    def band(self) -> dict[str, Floats]:
        _, low, high = log_normal(np.log(self.loss), self.error)
        return {"flops": self.flops, "loss": self.loss, "low": low, "high": high}


class _Misses(NamedTuple):
    """For each run, in ln loss."""

    excess: Floats  # what its law says that it loses by not having the best size
    lopsided: Floats  # the same, but negative where it is too small
    residuals: Floats  # about that law
    constants: int  # that were fitted to them


def _misses(analysis: Analysis, rows: pd.DataFrame) -> _Misses:
    forecast, cost = analysis.forecast, analysis.runs.cost
    N, D, _, loss = measures(rows)
    if not forecast:
        return _misses_without_a_law(analysis, rows)
    if forecast.variable:
        none = np.zeros(len(rows))
        return _Misses(none, none, np.log1p(forecast.errors(rows)), constants=3)
    # The law is not believed outside the tokens per parameter that were tried.
    ratios, C = D / N, D * cost(N)
    limits = N * np.sqrt(ratios / ratios.max()), N * np.sqrt(ratios / ratios.min())
    sizes = np.clip(forecast.law.as_surface().best_size(C, cost), *limits)
    fitted = forecast.loss(N, D)
    excess = np.log(fitted / forecast.loss(sizes, C / cost(sizes)))
    return _Misses(excess, excess * np.sign(N - sizes), np.log(loss / fitted), constants=5)


def _misses_without_a_law(analysis: Analysis, rows: pd.DataFrame) -> _Misses:
    _, _, C, loss = measures(rows)
    line = np.stack([np.ones(C.size), np.log(C / C[0])], axis=1)
    residuals = np.log(loss) - line @ np.linalg.lstsq(line, np.log(loss))[0]
    bottoms = np.log(np.array([x.flops for x in analysis.valleys if x.bracketed], dtype=np.float64))
    is_bottom = (abs(np.log(C)[:, None] - bottoms) < BUDGET_TOLERANCE).any(axis=1)
    return _Misses(np.zeros(C.size), np.where(is_bottom, 0, _UNKNOWN_EXCESS), residuals, constants=2)


def _weights_and_noise(misses: _Misses, budgets: list[Ints], seed_noise: float) -> tuple[Floats, float]:
    """Each run's weight, and the standard deviation of ln loss for a weight of 1."""
    excess, _, residuals, constants = misses
    heights, strays = excess.copy(), residuals.copy()
    for budget in budgets:
        seen = excess[budget] + residuals[budget]
        best = seen.argsort()[:3]
        if best.size == 3:  # so the budget can speak for itself, even with one lucky run
            heights[budget] = np.maximum(excess[budget], seen - seen[best[1]])
            strays[budget] -= np.median(residuals[budget][best])

    # The worse the law describes the valleys' walls, the less they count. The choice is the likeliest
    # under Laplace's distribution, which one lucky run does not sway.
    choices = 1 / (1 + (heights / np.array(_HALF_WEIGHTS)[:, None]) ** 2)
    spread = (abs(residuals) * np.sqrt(choices)).mean(axis=1)
    weights = choices[(spread * np.exp(-np.log(choices).mean(axis=1) / 2)).argmin()]

    spare = max(residuals.size - constants, 0)
    scatter = robust_scale(residuals * np.sqrt(weights), constants // 2)
    noise = max(math.sqrt((spare * scatter**2 + 2 * _USUAL_NOISE**2) / (spare + 2)), seed_noise)
    return weights / (1 + weights * (strays / (_CAUCHY * noise)) ** 2), noise


def _records(rows: pd.DataFrame) -> pd.DataFrame:
    """The runs, with all their seeds, that are the best of their budget and beat every smaller budget."""
    loss = rows.groupby(["flops", "params"], dropna=False)["loss"].transform("mean").to_numpy()
    kept, record = np.zeros(len(rows), dtype=bool), math.inf
    for budget in group_budgets(rows["flops"].to_numpy(dtype=np.float64)):
        if loss[budget].min() < record:
            record = loss[budget].min()
            kept[budget] = loss[budget] == record
    return rows[kept]
