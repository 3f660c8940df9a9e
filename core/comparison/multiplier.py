"""Each candidate's compute multiplier over the baseline, from their leads over one reference.

The runs choose the reference. So the order, the chances and the crossings are the same for any baseline.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..arrays import Floats, Mask
from .best_losses import REACH, BestLosses, outside
from .estimate import Estimate
from .leads import LeadFit, Leads

_LEVELS = 17
_DECADE = math.log(10)


@dataclass(frozen=True, kw_only=True)
class Level:
    """The least compute with which each side reaches one loss."""

    loss: float
    baseline_flops: float
    candidate_flops: float
    multiplier: Estimate


@dataclass(frozen=True, kw_only=True)
class Multiplier:
    """The baseline's compute over the candidate's, at equal loss. Above 1, the candidate is the better."""

    approach: str  # "forecast" where each side's law moved its runs to the best size, else "trend"
    flops: float  # the candidate's, for the next two
    overall: Estimate
    per_decade: Estimate | None  # the factor it changes by for 10× the compute; None from one budget
    levels: tuple[Level, ...]  # from the candidate's smallest budget to its largest


@dataclass(frozen=True, kw_only=True, eq=False)
class Standings:
    """Its methods take a candidate's name, and x for ln compute."""

    losses: dict[str, BestLosses]  # of the candidates that are ranked, the baseline first
    fits: dict[str, LeadFit]  # of all but the reference

    @classmethod
    def of(cls, losses: dict[str, BestLosses]) -> "Standings":
        """A rival that is far from the reference in both loss and compute is left out, if two remain."""
        baseline, reference = next(iter(losses)), _reference(losses)
        near = {name: x for name, x in losses.items() if name == baseline or _is_near(losses[reference], x)}
        ranked = near if len(near) > 1 else losses
        fits = {name: LeadFit.of(losses[reference], x) for name, x in ranked.items() if name != reference}
        return cls(losses=ranked, fits=fits)

    @property
    def baseline(self) -> str:
        return next(iter(self.losses))

    def leads(self, name: str, x: Floats) -> Leads:
        """Over the reference on fresh data. No part of one candidate's `variance` is another's."""
        corpus, fresh = self.losses[name].corpus, self.losses[name].fresh(x)
        # The reference's luck is in every lead. It is put at half of the variance of the surest.
        of_reference = self._surest.at(self._surest.candidate.fresh(x)).variance / 2
        mean, variance, shared = 0 * x, of_reference, np.zeros((2, x.size))
        if name in self.fits:
            mean, variance, shared = self.fits[name].at(fresh)
            variance = np.maximum(variance - of_reference, variance / 2)
        own, common = corpus.doubts(x) if corpus else (0 * x, 0 * x)
        shared = np.vstack([shared, common, self._untried(name, fresh)])
        return Leads(mean + fresh - x, variance + own**2, shared)

    def trend(self, name: str) -> tuple[float, float]:
        """Of its lead, for each e-fold of compute, and the variance."""
        return self.fits[name].trend if name in self.fits else (0.0, 0.0)

    def log_multipliers(self, name: str, x: Floats) -> Leads:
        mine, baseline = self.leads(name, x), self.leads(self.baseline, x)
        gap = mine.over(baseline)
        scale = self._exchange_rate(x + baseline.mean, x + mine.mean)
        return Leads(scale * gap.mean, scale**2 * gap.variance, scale * gap.shared)

    def has_multiplier(self, name: str, x: Floats) -> Mask:
        """Where the baseline's runs can say what the candidate's loss, at its nearest budget, would cost."""
        baseline, own = self.losses[self.baseline], self.losses[name]
        if not (baseline.exponent and baseline.shares_a_loss_with(own)):
            return np.zeros(x.size, dtype=bool)
        needed = baseline.compute_for(own.loss)[0]
        # That the candidate has run larger budgets is no obstacle, so only the lead itself counts.
        carried = np.minimum(abs(outside(needed, baseline.x)), abs(needed - own.x))
        is_known: Mask = np.interp(x, np.log(own.flops), carried) <= REACH
        return is_known

    def estimates(self, name: str, flops: list[float]) -> list[Estimate | None]:
        """Of the multiplier itself."""
        if name == self.baseline:
            return [Estimate(1.0, (1.0, 1.0)) if self.losses[name].exponent else None] * len(flops)
        x = np.log(flops)
        logs = self.log_multipliers(name, x)
        rows = zip(self.has_multiplier(name, x), logs.mean, logs.sd, strict=True)
        return [Estimate.of_log(mean, sd) if is_known else None for is_known, mean, sd in rows]

    def per_decade(self, name: str, flops: float) -> Estimate | None:
        """The trend, and what repeating data does over the 10× up to this budget."""
        own, baseline = self.losses[name], self.losses[self.baseline]
        if name == self.baseline or not own.exponent:
            return None
        x = math.log(flops) - np.array([_DECADE, 0])
        (mine, my_variance), (theirs, their_variance) = self.trend(name), self.trend(self.baseline)
        change = _DECADE * (mine - theirs) + np.diff(own.fresh(x) - baseline.fresh(x))[0]
        (my_error, my_share), (their_error, their_share) = (
            np.diff(side.corpus.doubts(x))[:, 0] if side.corpus else (0, 0) for side in (own, baseline)
        )
        of_trends = _DECADE * math.sqrt(my_variance + their_variance)
        sd = math.hypot(of_trends, my_error, their_error, my_share - their_share)
        [scale] = self._exchange_rate(*np.split(x + self.leads(name, x).mean, 2))
        return Estimate.of_log(scale * change, scale * sd)

    def multiplier(self, name: str, flops: float, overall: Estimate) -> Multiplier:
        own = self.losses[name]
        budgets = np.geomspace(own.flops[0], own.flops[-1], _LEVELS).clip(max=own.largest).tolist()
        estimates = self.estimates(name, budgets)
        return Multiplier(
            approach="forecast" if self.losses[self.baseline].law == own.law == "surface" else "trend",
            flops=flops,
            overall=overall,
            per_decade=self.per_decade(name, flops),
            levels=tuple(
                Level(loss=loss, baseline_flops=C * x.value, candidate_flops=C, multiplier=x)
                for loss, C, x in zip(map(own.loss_at, budgets), budgets, estimates, strict=True)
                if loss and x
            ),
        )

    def _untried(self, name: str, fresh: Floats) -> Floats:
        """What a size that no run has might add to its lead. Candidates that both lack it gain alike."""
        own = self.losses[name]
        _, steepness = self._surest.reference.compute_for(own.loss)
        return np.interp(fresh, own.x, steepness * own.untried)

    @cached_property
    def _surest(self) -> LeadFit:
        x = np.array([max(own.x[-1] for own in self.losses.values())])
        return min(self.fits.values(), key=lambda fit: fit.at(x).variance[0])

    @cached_property
    def _baseline_curve(self) -> tuple[Floats, Floats]:
        """The reference's ln compute for the same loss, and the baseline's."""
        budgets = self.losses[self.baseline].x
        x = np.union1d(budgets, budgets[-1] + np.arange(-100.0, 100.0))
        return np.maximum.accumulate(x + self.fits[self.baseline].at(x).mean), x

    def _exchange_rate(self, start: Floats, end: Floats) -> Floats:
        """The baseline's e-folds of compute for each of the reference's, between two of those."""
        if self.baseline not in self.fits:
            return np.ones(start.size)
        low, high = np.minimum(start, end) - 1e-6, np.maximum(start, end) + 1e-6
        rate: Floats = np.diff(np.interp([low, high], *self._baseline_curve), axis=0)[0] / (high - low)
        return rate


def _reference(losses: dict[str, BestLosses]) -> str:
    """The one whose curve must be carried least far, for its length, to reach each other's lowest loss."""
    lowest = np.log([own.loss.min() for own in losses.values()])

    def stretch(name: str) -> tuple[float, float]:
        own = np.sort(np.log(losses[name].loss))
        return abs(outside(lowest, own)).sum() / np.ptp(own) if losses[name].exponent else math.inf, own[0]

    return min(losses, key=stretch)


def _is_near(reference: BestLosses, other: BestLosses) -> bool:
    return reference.shares_a_loss_with(other) or abs(outside(other.x, reference.x)).min() <= REACH
