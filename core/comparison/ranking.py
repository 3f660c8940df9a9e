"""Any number of candidates in order at one budget, and where they change places, by their multipliers."""

import math
from dataclasses import dataclass
from itertools import combinations
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from ..analysis.result import Analysis
from ..arrays import Floats, Mask
from ..solver.estimates import SIGMAS_95
from .best_losses import BestLosses
from .estimate import Estimate, log_normal
from .leads import Leads
from .multiplier import Standings

SURE = 0.975  # the chance at which the 95% interval of a lone rival's multiplier leaves 1
_DRAWS = 4000
_FORESEEN = 1e4  # times the runs' compute: no crossing is looked for further on, but for the budget asked
_POINTS = 49  # along a curve


@dataclass(frozen=True, kw_only=True)
class Ranked:
    """One candidate at the target budget, and under `runs_` at the largest that none falls short of."""

    name: str
    rank: int  # from 1
    chance_best: float
    beats_baseline: bool  # clearly, whoever is the best
    multiplier: Estimate | None  # None where the baseline's runs cannot say what its losses would cost
    per_decade: Estimate | None
    epochs: float | None  # over its corpus, where that has a known size
    forecast: Estimate | None  # of its best loss, by its own runs alone; nothing is ranked by it
    runs_loss: float | None  # None where its runs begin above that budget
    runs_chance_best: float
    runs_multiplier: Estimate | None
    curve: dict[str, Floats] | None  # the multiplier against compute: flops, multiplier, low and high


@dataclass(frozen=True, kw_only=True)
class Crossing:
    before: str  # the one that is ahead with less compute
    after: str
    flops: float
    observed: bool  # or only foreseen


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

    @property
    def winner(self) -> str | None:
        """None where the runs cannot tell."""
        return self[0].name if self[0].chance_best >= SURE else None


def rank(analyses: dict[str, Analysis], standings: Standings, at: float, rng: np.random.Generator) -> Ranking:
    losses, baseline = standings.losses, standings.baseline
    runs_flops = min(at, *(own.largest for own in losses.values()))
    leads = {name: standings.leads(name, np.log([runs_flops, at])) for name in losses}
    order = sorted(losses, key=lambda name: -leads[name].mean[1])
    chances = _chances_of_best([leads[name] for name in order], rng).tolist()

    ranked = []
    for place, (name, (runs_chance, chance)) in enumerate(zip(order, chances, strict=True), 1):
        own, gap = losses[name], leads[name].over(leads[baseline])
        here, there = standings.estimates(name, [runs_flops, at])
        ranked.append(
            Ranked(
                name=name,
                rank=place,
                chance_best=chance,
                beats_baseline=bool(gap.mean[1] > SIGMAS_95 * gap.sd[1]),
                multiplier=there,
                per_decade=standings.per_decade(name, at) if there else None,
                epochs=own.corpus.epochs(at) if own.corpus else None,
                forecast=_forecast(analyses[name], own, at),
                runs_loss=own.loss_at(runs_flops),
                runs_chance_best=runs_chance,
                runs_multiplier=here,
                curve=None if name == baseline else _curve(standings, name, at),
            )
        )
    crossings = _crossings(standings, order, max(at, _FORESEEN * runs_flops))
    return Ranking(
        candidates=tuple(ranked), baseline=baseline, flops=at, runs_flops=runs_flops, crossings=crossings
    )


def _chances_of_best(leads: list[Leads], rng: np.random.Generator) -> Floats:
    """A row for each candidate, and a column for each budget."""
    if len(leads) == 2:  # exactly, so that the verdict and the interval cannot disagree
        gap = leads[0].over(leads[1])
        ahead = [NormalDist().cdf(z) for z in gap.mean / gap.sd]
        return np.array([ahead, np.subtract(1, ahead)])
    means, variances, shared = map(np.array, zip(*leads, strict=True))
    own = rng.standard_normal((len(leads), _DRAWS))
    together = rng.standard_normal((shared.shape[1], _DRAWS))
    chances = []
    for budget in range(means.shape[1]):
        errors = own * np.sqrt(variances[:, budget, None]) + shared[:, :, budget] @ together
        best = (means[:, budget, None] + errors).argmax(axis=0)
        chances.append(np.bincount(best, minlength=len(leads)) / _DRAWS)
    return np.array(chances).T


def _curve(standings: Standings, name: str, at: float) -> dict[str, Floats] | None:
    own = standings.losses[name]
    flops = np.geomspace(min(own.flops[0], at), max(own.largest, at), _POINTS)
    flops = flops[standings.has_multiplier(name, np.log(flops))]
    if flops.size < 2:
        return None
    logs = standings.log_multipliers(name, np.log(flops))
    multiplier, low, high = log_normal(logs.mean, logs.sd)
    return {"flops": flops, "multiplier": multiplier, "low": low, "high": high}


def _forecast(analysis: Analysis, losses: BestLosses, flops: float) -> Estimate | None:
    forecast = analysis.forecast
    if not (forecast and forecast.variable in (None, "flops") and analysis.table.counts):
        return None
    corpus = losses.corpus and (losses.corpus.own or losses.corpus)
    found = forecast.at(math.exp(corpus.fresh_compute(np.log([flops]))[0]) if corpus else flops)
    return Estimate(found.loss, found.interval)


class _Path(NamedTuple):
    """One candidate's lead along the budgets that are searched for crossings."""

    leads: Leads
    trend: float
    trend_variance: float


def _crossings(standings: Standings, order: list[str], furthest: float) -> tuple[Crossing, ...]:
    losses = standings.losses
    x = np.linspace(math.log(min(own.flops[0] for own in losses.values())), math.log(furthest), 2 * _POINTS)
    paths = {name: _Path(standings.leads(name, x), *standings.trend(name)) for name in order}
    found = []
    for one, other in combinations(order, 2):
        begun = x >= math.log(max(losses[one].flops[0], losses[other].flops[0])) - 1e-9
        crossing = _crossing(x, begun, paths[one], paths[other])
        if crossing:
            flops, one_overtakes = crossing
            before, after = (other, one) if one_overtakes else (one, other)
            observed = flops <= min(losses[one].largest, losses[other].largest)
            found.append(Crossing(before=before, after=after, flops=flops, observed=observed))
    return tuple(found)


def _crossing(x: Floats, begun: Mask, one: _Path, other: _Path) -> tuple[float, bool] | None:
    """Where a clear lead is last lost, and whether it is to `one`.

    It is lost if the other side leads clearly later on, or if a clear trend takes it away.
    """
    gap = one.leads.over(other.leads)
    clear = np.sign(gap.mean) * (begun & (abs(gap.mean) > SIGMAS_95 * gap.sd))
    if not clear.any():
        return None
    closing = one.trend - other.trend
    is_trend = closing**2 > SIGMAS_95**2 * (one.trend_variance + other.trend_variance)
    ends_ahead = np.sign(closing) if is_trend and closing * gap.mean[-1] > 0 else clear[clear != 0][-1]
    behind = np.flatnonzero(clear == -ends_ahead)
    if not behind.size:
        return None
    after = behind[-1] + int((ends_ahead * gap.mean[behind[-1] :] > 0).argmax())
    step = [after - 1, after]
    return math.exp(np.interp(0, ends_ahead * gap.mean[step], x[step])), bool(ends_ahead > 0)
