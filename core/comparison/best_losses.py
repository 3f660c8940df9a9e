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
from ..forecast.law import Forecast
from ..models.flops import FlopCount
from ..runs import BUDGET_TOLERANCE, UNVARIED, group_budgets
from ..solver.estimates import robust_scale
from .estimate import log_normal
from .repetition import Corpus, corpora_of

LawKind = Literal["surface", "ladder"]
REACH = math.log(10)  # how far past its runs a curve is believed, in ln compute
_MOST_BUDGETS = 12
_HALF_WEIGHTS = (0.003, 0.01, 0.03, 0.1)  # in ln loss: how far up its valley a run may count half
_CAUCHY = 2.385  # the usual width of Cauchy's weights, in standard deviations
_USUAL_NOISE = 0.003  # of ln loss; it counts as two runs beside those that measure the noise
_EXCESS_DOUBT = 0.2  # a share of a run's correction to the best size
_UNKNOWN_EXCESS = 0.03  # in ln loss: what a run may lose where no law or valley shows the best size
_USUAL_SLOPE = 0.05  # of ln loss against ln compute, where the runs give none


@dataclass(frozen=True, kw_only=True, eq=False)
class BestLosses:
    """The arrays have an entry for each budget."""

    flops: Floats
    loss: Floats
    error: Floats  # the standard deviation of ln loss
    size_doubt: Floats  # that of an error which all budgets share, where runs lie to one side of the best
    untried: Floats  # what a law says that they still lose in ln loss, since no run has a better size
    floor: float  # under the losses, which fall towards it as a power of compute
    smallest: float  # run, in FLOPs
    largest: float
    law: LawKind | None  # only a surface moves runs to the best size
    corpus: Corpus | None

    @classmethod
    def of(cls, analysis: Analysis, corpus: Corpus | None, surface: Forecast | None) -> "BestLosses":
        """`surface` is another candidate's, which shows what runs without one lose by their sizes."""
        forecast = analysis.forecast
        rows = analysis.runs.rows if forecast else _records(analysis.runs.rows)
        _, _, C, loss = measures(rows)
        budgets = group_budgets(C, max(BUDGET_TOLERANCE, np.ptp(np.log(C)) / _MOST_BUDGETS))
        misses = _misses(analysis, rows, surface)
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
            sizes = np.average([misses.size_doubt[budget], misses.untried[budget]], 1, weights[budget])
            points.append((*np.exp(means), noise / math.sqrt(count), *sizes))
        flops, reducible, error, size_doubt, untried = np.array(points).T
        return cls(
            flops=flops,
            loss=floor + reducible,
            error=error,
            size_doubt=size_doubt,
            untried=untried,
            floor=floor,
            smallest=float(analysis.runs.rows["flops"].min()),
            largest=float(analysis.runs.rows["flops"].max()),
            law=law,
            corpus=corpus,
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

    def loss_at(self, flops: float) -> float | None:
        """Through its budgets. None outside its runs."""
        if not self.smallest * math.exp(-BUDGET_TOLERANCE) <= flops <= self.largest:
            return None
        [x] = self.fresh(np.log([flops]))
        # A budget is the mean of its runs, so the curve goes on a little way to the last of them.
        beyond = (self.exponent or _USUAL_SLOPE) * (x - x.clip(self.x[0], self.x[-1]))
        return self.floor + math.exp(np.interp(x, self.x, np.log(self.loss - self.floor)) - beyond)

    def shares_a_loss_with(self, other: "BestLosses") -> bool:
        """Whether its runs come within `REACH` of one of the other's losses."""
        return bool(abs(outside(self.compute_for(other.loss)[0], self.x)).min() <= REACH)

    def band(self) -> dict[str, Floats]:
        _, low, high = log_normal(np.log(self.loss), self.error)
        return {"flops": self.flops, "loss": self.loss, "low": low, "high": high}


def best_losses_of(analyses: dict[str, Analysis]) -> dict[str, BestLosses]:
    """Of those that have runs with FLOPs."""
    usable = {name: x for name, x in analyses.items() if len(x.runs.rows) and "flops" in x.runs.measured}
    # What one candidate lacks is borrowed from the fullest, whatever order they were given in.
    rows = {name: x.runs.rows for name, x in usable.items()}
    fullest = sorted(usable, key=lambda name: (-len(rows[name]), rows[name]["loss"].min()))
    corpora = corpora_of({name: usable[name] for name in fullest})
    forecasts = (usable[name].forecast for name in fullest)
    surface = next((x for x in forecasts if x and not x.variable), None)
    return {name: BestLosses.of(x, corpora.get(name), surface) for name, x in usable.items()}


def outside(x: Floats, ends: Floats) -> Floats:
    """How far above the last, or below the first."""
    distance: Floats = x - x.clip(ends[0], ends[-1])
    return distance


class _Misses(NamedTuple):
    """For each run, in ln loss."""

    excess: Floats  # what its law says that it loses beside the best of the ratios that were tried
    untried: Floats  # what a law says that it loses beyond that, for which it is not corrected
    size_doubt: Floats  # a standard deviation, negative where the run is too small
    residuals: Floats  # about that law
    constants: int  # that were fitted to them


def _misses(analysis: Analysis, rows: pd.DataFrame, surface: Forecast | None) -> _Misses:
    forecast, cost = analysis.forecast, analysis.runs.cost
    N, D, _, loss = measures(rows)
    none = np.zeros(len(rows))
    if not forecast or forecast.variable:
        # One model's checkpoints stand for that model. Other runs stand for a recipe, which has other sizes.
        has_sizes = analysis.runs.has_sizes_and_tokens and np.ptp(np.log(N)) > UNVARIED
        untried = _excess(surface, N, D, cost) if surface and has_sizes else none
        if forecast:
            return _Misses(none, abs(untried), none, np.log1p(forecast.errors(rows)), constants=3)
        return _misses_without_a_law(analysis, rows, abs(untried))
    # The law is not believed outside the tokens per parameter that were tried.
    ratios, C = D / N, D * cost(N)
    limits = N * np.sqrt(ratios / ratios.max()), N * np.sqrt(ratios / ratios.min())
    sizes = np.clip(forecast.law.as_surface().best_size(C, cost), *limits)
    untried = _excess(forecast, sizes, C / cost(sizes), cost)
    excess = _excess(forecast, N, D, cost) - untried
    residuals = np.log(loss / forecast.loss(N, D))
    return _Misses(abs(excess), abs(untried), _EXCESS_DOUBT * excess, residuals, constants=5)


def _excess(surface: Forecast, N: Floats, D: Floats, cost: FlopCount) -> Floats:
    """What each run loses beside the best size for its FLOPs, in ln loss; negative where it is too small."""
    C = D * cost(N)
    best = surface.law.as_surface().best_size(C, cost)
    excess: Floats = np.log(surface.loss(N, D) / surface.loss(best, C / cost(best))) * np.sign(N - best)
    return excess


def _misses_without_a_law(analysis: Analysis, rows: pd.DataFrame, untried: Floats) -> _Misses:
    _, _, C, loss = measures(rows)
    line = np.stack([np.ones(C.size), np.log(C / C[0])], axis=1)
    residuals = np.log(loss) - line @ np.linalg.lstsq(line, np.log(loss))[0]
    bottoms = np.log(np.array([x.flops for x in analysis.valleys if x.bracketed], dtype=np.float64))
    is_bottom = (abs(np.log(C)[:, None] - bottoms) < BUDGET_TOLERANCE).any(axis=1)
    untried, size_doubt = (np.where(is_bottom, 0, x) for x in (untried, _UNKNOWN_EXCESS))
    return _Misses(np.zeros(C.size), untried, size_doubt, residuals, constants=2)


def _weights_and_noise(misses: _Misses, budgets: list[Ints], seed_noise: float) -> tuple[Floats, float]:
    """Each run's weight, and the standard deviation of ln loss for a weight of 1."""
    excess, residuals, constants = misses.excess, misses.residuals, misses.constants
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
