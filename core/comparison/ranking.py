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
from .multiplier import LeadFit, Leads

SURE = 0.975  # the chance at which the 95% interval of a lone rival's multiplier leaves 1
_DRAWS = 4000
_FORESEEN = 1e4  # times the runs' compute: no crossing is looked for further on, but for the budget asked
_POINTS = 49  # along a curve


@dataclass(frozen=True, kw_only=True)
class Ranked:
    """One candidate at the target budget, and under `runs_` at the largest budget that all have run."""

    name: str
    rank: int  # from 1
    chance_best: float
    multiplier: Estimate | None  # None where the baseline's runs cannot say what its losses would cost
    per_decade: Estimate | None
    epochs: float | None  # over its corpus, where that has a known size
    forecast: Estimate | None  # of its best loss, by its own runs alone; nothing is ranked by it
    runs_loss: float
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


def rank(
    analyses: dict[str, Analysis], fits: dict[str, LeadFit], at: float, rng: np.random.Generator
) -> Ranking:
    """The first of the `analyses` is the baseline, and the others have `fits` against it."""
    baseline, first_fit = next(iter(analyses)), next(iter(fits.values()))
    losses = {baseline: first_fit.baseline} | {name: fit.candidate for name, fit in fits.items()}
    runs_flops = min(at, *(own.largest for own in losses.values()))
    x = np.log([runs_flops, at])
    leads = [fit.at(x) for fit in fits.values()]
    chances = dict(zip(losses, _chances_of_best(leads, rng).tolist(), strict=True))
    means = dict(zip(losses, [0.0, *(lead.mean[1] for lead in leads)], strict=True))
    order = sorted(losses, key=lambda name: -means[name])

    ranked = []
    for place, name in enumerate(order, 1):
        here = there = per_decade = curve = None
        fit, own = fits.get(name), losses[name]
        loss = own.loss_at(own.fresh(x))
        if fit and fit.has_scale:
            loss = fit.losses(x)
            here, there = fit.estimate(runs_flops), fit.estimate(at)
            per_decade, curve = fit.per_decade(at), _curve(fit, at)
        elif name == baseline and own.exponent:
            here = there = Estimate(1.0, (1.0, 1.0))
        ranked.append(
            Ranked(
                name=name,
                rank=place,
                chance_best=chances[name][1],
                multiplier=there,
                per_decade=per_decade,
                epochs=own.corpus.epochs(at) if own.corpus else None,
                forecast=_forecast(analyses[name], own, at),
                runs_loss=float(loss[0]),
                runs_chance_best=chances[name][0],
                runs_multiplier=here,
                curve=curve,
            )
        )
    crossings = _crossings({name: losses[name] for name in order}, fits, max(at, _FORESEEN * runs_flops))
    return Ranking(
        candidates=tuple(ranked), baseline=baseline, flops=at, runs_flops=runs_flops, crossings=crossings
    )


def _chances_of_best(leads: list[Leads], rng: np.random.Generator) -> Floats:
    """A row for the baseline and then for each of the others, and a column for each budget."""
    if len(leads) == 1:  # exactly, so that the verdict and the interval cannot disagree
        ahead = [NormalDist().cdf(z) for z in leads[0].mean / leads[0].sd]
        return np.array([np.subtract(1, ahead), ahead])
    means, variances, shared = map(np.array, zip(*leads, strict=True))
    own = rng.standard_normal((len(leads) + 1, _DRAWS))
    together = rng.standard_normal((shared.shape[1], _DRAWS))
    chances = []
    for budget in range(means.shape[1]):
        # The baseline's luck is in every lead. It is put at half of the least variance.
        of_baseline = variances[:, budget].min() / 2
        draws = own * np.sqrt(np.append(of_baseline, variances[:, budget] - of_baseline))[:, None]
        draws[1:] += means[:, budget, None] + shared[:, :, budget] @ together
        chances.append(np.bincount(draws.argmax(axis=0), minlength=len(draws)) / _DRAWS)
    return np.array(chances).T


def _curve(fit: LeadFit, at: float) -> dict[str, Floats]:
    flops = np.geomspace(min(fit.candidate.flops[0], at), max(fit.candidate.largest, at), _POINTS)
    leads = fit.at(np.log(flops))
    multiplier, low, high = log_normal(leads.mean, leads.sd)
    return {"flops": flops, "multiplier": multiplier, "low": low, "high": high}


def _forecast(analysis: Analysis, losses: BestLosses, flops: float) -> Estimate | None:
    forecast = analysis.forecast
    if not (forecast and forecast.variable in (None, "flops") and analysis.table.counts):
        return None
    found = forecast.at(math.exp(losses.fresh(np.log([flops]))[0]))
    return Estimate(found.loss, found.interval)


class _Path(NamedTuple):
    """One candidate's lead along the budgets that are searched for crossings."""

    leads: Leads
    trend: float
    trend_variance: float


def _crossings(
    losses: dict[str, BestLosses], fits: dict[str, LeadFit], furthest: float
) -> tuple[Crossing, ...]:
    x = np.linspace(math.log(min(own.flops[0] for own in losses.values())), math.log(furthest), 2 * _POINTS)
    paths = {name: _Path(fit.at(x), *fit.trend) for name, fit in fits.items()}
    level = _Path(Leads(0 * x, 0 * x, np.zeros((1, x.size))), 0.0, 0.0)  # the baseline's
    found = []
    for one, other in combinations(losses, 2):
        begun = x >= math.log(max(losses[one].flops[0], losses[other].flops[0])) - 1e-9
        crossing = _crossing(x, begun, paths.get(one, level), paths.get(other, level))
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
    mine, theirs = one.leads, other.leads
    gap = Leads(mine.mean - theirs.mean, mine.variance + theirs.variance, mine.shared - theirs.shared)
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
