"""A candidate's compute multiplier against compute: the one estimate that a comparison is read from.

Its lead is ln of the multiplier, and x is ln compute. Each of its budgets measures the lead, and

    lead(x) = level + trend·x + a random walk in x + the runs' noise.

The level is free. The trend may be none, and the walk and the noise may each have one of several sizes.
Every combination is a Gaussian process, and they are averaged by their likelihood. So a trend must be clear
to count, and the more the leads wander, the more the largest budgets decide.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np

from ..arrays import Floats
from .best_losses import REACH, BestLosses
from .estimate import Estimate

# Standard deviations, with every combination equally likely beforehand.
_TRENDS = (0.0, 0.1)  # for each e-fold of compute
_WALKS = (0.01, 0.03, 0.1, 0.3)  # over one e-fold
_NOISES = (1, 2)  # times what the runs show
# A ladder's one run a budget cannot tell noise from the law's misfit, nor show that a lead holds still.
_LADDER_WALKS = (0.03, 0.1, 0.3)
_LADDER_NOISES = (0.5, 1, 2)
_LEVEL = 10.0  # so wide as to say nothing
# And those of what the runs cannot show.
_UNSEEN_WALK = 0.04  # over one e-fold beyond the runs
_UNSEEN_TREND = 0.01  # for each e-fold there
_TREND_DOUBT = 0.5  # a share of what the trend adds there, since real trends level off
_BASELINE_DOUBT = 0.1  # for each e-fold that the baseline's curve is carried past its runs
_LAWLESS_DOUBT = 0.5  # the same, where those runs give no law
_EXCESS_DOUBT = 0.2  # a share of a budget's correction to the best size, where its runs lie to one side
_REPEATS_DOUBT = 0.25  # a share of what repeating data changes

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


class Leads(NamedTuple):
    """At several budgets."""

    mean: Floats
    variance: Floats  # of the errors that are this pair's own
    shared: Floats  # a row of signed standard deviations for each error that moves all candidates together

    @property
    def sd(self) -> Floats:
        sd: Floats = np.sqrt(self.variance + (self.shared**2).sum(axis=0))
        return sd


@dataclass(frozen=True, kw_only=True, eq=False)
class LeadFit:
    baseline: BestLosses
    candidate: BestLosses
    measured: Floats  # the lead at each of the candidate's budgets
    # For each combination:
    trend_variances: Floats
    walk_variances: Floats
    precisions: Floats  # the inverse covariance of the measured leads
    chances: Floats

    @classmethod
    def of(cls, baseline: BestLosses, candidate: BestLosses) -> "LeadFit":
        measured, noise, doubt = _measure(baseline, candidate)
        has_ladder = "ladder" in (baseline.law, candidate.law)
        sizes = (_LADDER_WALKS, _LADDER_NOISES) if has_ladder else (_WALKS, _NOISES)
        trends, walks, noises = np.square(list(product(_TRENDS, *sizes))).T
        x, y = candidate.x - candidate.x[-1], measured - measured[-1]
        covariances = _prior(x, x, trends, walks) + noises[:, None, None] * noise + doubt
        precisions = np.linalg.inv(covariances)
        log_likelihoods = -(y @ precisions @ y + np.linalg.slogdet(covariances)[1]) / 2
        chances = np.exp(log_likelihoods - log_likelihoods.max())
        return cls(
            baseline=baseline,
            candidate=candidate,
            measured=measured,
            trend_variances=trends,
            walk_variances=walks,
            precisions=precisions,
            chances=chances / chances.sum(),
        )

    @property
    def has_scale(self) -> bool:
        """Whether the baseline's runs come near enough to say what the candidate's losses would cost it."""
        distances = _outside(self.candidate.x + self.measured, self.baseline.x)
        return bool(self.baseline.exponent and abs(distances).min() <= REACH)

    @cached_property
    def trend(self) -> tuple[float, float]:
        """For each e-fold of compute, and its variance."""
        x = self.candidate.x - self.candidate.x[-1]
        prior = self.trend_variances[:, None]
        mean, variance = self._posterior((prior * x)[:, None], prior)
        return float(mean[0]), float(variance[0])

    def at(self, x: Floats) -> Leads:
        budgets, fresh = self.candidate.x, self.candidate.fresh(x)
        t, trends, walks = fresh - budgets[-1], self.trend_variances, self.walk_variances
        variances = _LEVEL**2 + np.outer(trends, t**2) + np.outer(walks, abs(t))
        change, variance = self._posterior(_prior(t, budgets - budgets[-1], trends, walks), variances)
        lead, repeats = self.measured[-1] + change, self._repeats(x)
        beyond = _outside(fresh, budgets)
        carried = _outside(fresh - beyond + lead, self.baseline.x).clip(-abs(lead), abs(lead))
        shared = _TREND_DOUBT * self.trend[0] * beyond, _BASELINE_DOUBT * carried, _REPEATS_DOUBT * repeats
        unseen = _UNSEEN_WALK**2 * abs(beyond) + (_UNSEEN_TREND * beyond) ** 2
        return Leads(lead + repeats, variance + unseen, np.array(shared))

    def estimate(self, flops: float) -> Estimate:
        """Of the multiplier itself."""
        leads = self.at(np.log([flops]))
        return Estimate.of_log(leads.mean[0], leads.sd[0])

    def losses(self, x: Floats) -> Floats:
        """The candidate's best, as the baseline's curve and the lead give them."""
        return self.baseline.loss_at(self.baseline.fresh(x) + self.at(x).mean)

    def per_decade(self, flops: float) -> Estimate | None:
        """The trend, and what repeating data does over the 10× up to this budget."""
        if not self.candidate.exponent:
            return None
        trend, variance = self.trend
        before, after = self._repeats(math.log(flops) - np.array([_DECADE, 0]))
        sd = math.hypot(_DECADE * math.sqrt(variance), _REPEATS_DOUBT * (after - before))
        return Estimate.of_log(_DECADE * trend + after - before, sd)

    def multiplier(self, flops: float) -> Multiplier:
        budgets = np.geomspace(self.candidate.flops[0], self.candidate.flops[-1], _LEVELS)
        leads = self.at(np.log(budgets))
        estimates = map(Estimate.of_log, leads.mean, leads.sd)
        losses = self.losses(np.log(budgets))
        return Multiplier(
            approach="forecast" if self.baseline.law == self.candidate.law == "surface" else "trend",
            flops=flops,
            overall=self.estimate(flops),
            per_decade=self.per_decade(flops),
            levels=tuple(
                Level(loss=loss, baseline_flops=C * x.value, candidate_flops=C, multiplier=x)
                for loss, C, x in zip(losses.tolist(), budgets.tolist(), estimates, strict=True)
            ),
        )

    def _repeats(self, x: Floats) -> Floats:
        return self.candidate.fresh(x) - self.baseline.fresh(x)

    def _posterior(self, covariances: Floats, variances: Floats) -> tuple[Floats, Floats]:
        """The mean and variance of quantities with these priors, over all the combinations."""
        weights = covariances @ self.precisions
        means = weights @ (self.measured - self.measured[-1])
        mean = self.chances @ means
        left = (variances - (weights * covariances).sum(axis=-1)).clip(0)
        return mean, self.chances @ (left + (means - mean) ** 2)


def _measure(baseline: BestLosses, candidate: BestLosses) -> tuple[Floats, Floats, Floats]:
    """The lead at each of the candidate's budgets, and two covariances: of noise, and of the laws' errors."""
    own, own_steepness = baseline.compute_for(baseline.loss)
    needed, steepness = baseline.compute_for(candidate.loss)
    # The baseline's curve goes through its budgets, and its power law only fills in between and beyond.
    order = own.argsort()
    shares = np.array([np.interp(needed, own[order], row) for row in np.eye(own.size)[:, order]]).T
    needed = needed - shares @ (own - baseline.x)
    errors = shares * own_steepness * baseline.error
    noise = np.diag((steepness * candidate.error) ** 2) + errors @ errors.T
    # Which side is ahead is in doubt only where the baseline reached neither that budget nor that loss.
    by_budget, by_loss = _outside(candidate.x, baseline.x), _outside(needed, baseline.x)
    unrun = by_budget.clip(np.minimum(by_loss, 0), np.maximum(by_loss, 0))
    doubts = np.array(
        [
            (_BASELINE_DOUBT if baseline.law else _LAWLESS_DOUBT) * unrun,
            _EXCESS_DOUBT * steepness * candidate.lopsided,
            _EXCESS_DOUBT * shares @ (own_steepness * baseline.lopsided),
        ]
    )
    return needed - candidate.x, noise, doubts.T @ doubts


def _prior(s: Floats, t: Floats, trend_variances: Floats, walk_variances: Floats) -> Floats:
    """The covariance of the leads at `s` with those at `t`, for each combination."""
    walk = (abs(s)[:, None] + abs(t) - abs(s[:, None] - t)) / 2
    return _LEVEL**2 + trend_variances[:, None, None] * np.outer(s, t) + walk_variances[:, None, None] * walk


def _outside(x: Floats, budgets: Floats) -> Floats:
    """How far above the largest, or below the smallest."""
    distance: Floats = x - x.clip(budgets[0], budgets[-1])
    return distance
