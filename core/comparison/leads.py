"""A candidate's lead over the reference, against compute: the one estimate that a comparison is read from.

With x for ln compute on fresh data, the reference needs x + lead(x) for the loss that the candidate reaches
at x. Each of the candidate's budgets measures that, and

    lead(x) = level + trend·x + a random walk in x + the runs' noise.

The level is free. The trend may be none, and the walk and the noise may each have one of several sizes.
Every combination is a Gaussian process, and they are averaged by their likelihood. So a trend must be clear
to count, and the more the leads wander, the more the largest budgets decide.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np

from ..arrays import Floats
from .best_losses import BestLosses, outside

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
_CURVE_DOUBT = 0.1  # for each e-fold that the reference's curve is carried past its runs
_LAWLESS_DOUBT = 0.5  # the same, where those runs give no law


class Leads(NamedTuple):
    """At several budgets."""

    mean: Floats
    variance: Floats  # of the errors that are this candidate's own
    shared: Floats  # a row of signed standard deviations for each error that moves all candidates together

    @property
    def sd(self) -> Floats:
        sd: Floats = np.sqrt(self.variance + (self.shared**2).sum(axis=0))
        return sd

    def over(self, other: "Leads") -> "Leads":
        return Leads(self.mean - other.mean, self.variance + other.variance, self.shared - other.shared)


@dataclass(frozen=True, kw_only=True, eq=False)
class LeadFit:
    reference: BestLosses
    candidate: BestLosses
    measured: Floats  # the lead at each of the candidate's budgets
    # For each combination:
    trend_variances: Floats
    walk_variances: Floats
    precisions: Floats  # the inverse covariance of the measured leads
    chances: Floats

    @classmethod
    def of(cls, reference: BestLosses, candidate: BestLosses) -> "LeadFit":
        measured, noise, doubt = _measure(reference, candidate)
        has_ladder = "ladder" in (reference.law, candidate.law)
        sizes = (_LADDER_WALKS, _LADDER_NOISES) if has_ladder else (_WALKS, _NOISES)
        trends, walks, noises = np.square(list(product(_TRENDS, *sizes))).T
        x, y = candidate.x - candidate.x[-1], measured - measured[-1]
        covariances = _prior(x, x, trends, walks) + noises[:, None, None] * noise + doubt
        precisions = np.linalg.inv(covariances)
        log_likelihoods = -(y @ precisions @ y + np.linalg.slogdet(covariances)[1]) / 2
        chances = np.exp(log_likelihoods - log_likelihoods.max())
        return cls(
            reference=reference,
            candidate=candidate,
            measured=measured,
            trend_variances=trends,
            walk_variances=walks,
            precisions=precisions,
            chances=chances / chances.sum(),
        )

    @cached_property
    def trend(self) -> tuple[float, float]:
        """For each e-fold of compute, and its variance."""
        x = self.candidate.x - self.candidate.x[-1]
        prior = self.trend_variances[:, None]
        mean, variance = self._posterior((prior * x)[:, None], prior)
        return float(mean[0]), float(variance[0])

    def at(self, x: Floats) -> Leads:
        budgets = self.candidate.x
        t, trends, walks = x - budgets[-1], self.trend_variances, self.walk_variances
        variances = _LEVEL**2 + np.outer(trends, t**2) + np.outer(walks, abs(t))
        change, variance = self._posterior(_prior(t, budgets - budgets[-1], trends, walks), variances)
        lead, beyond = self.measured[-1] + change, outside(x, budgets)
        carried = outside(x - beyond + lead, self.reference.x).clip(-abs(lead), abs(lead))
        shared = _TREND_DOUBT * self.trend[0] * beyond, _CURVE_DOUBT * carried
        unseen = _UNSEEN_WALK**2 * abs(beyond) + (_UNSEEN_TREND * beyond) ** 2
        return Leads(lead, variance + unseen, np.array(shared))

    def _posterior(self, covariances: Floats, variances: Floats) -> tuple[Floats, Floats]:
        """The mean and variance of quantities with these priors, over all the combinations."""
        weights = covariances @ self.precisions
        means = weights @ (self.measured - self.measured[-1])
        mean = self.chances @ means
        left = (variances - (weights * covariances).sum(axis=-1)).clip(0)
        return mean, self.chances @ (left + (means - mean) ** 2)


def _measure(reference: BestLosses, candidate: BestLosses) -> tuple[Floats, Floats, Floats]:
    """The lead at each of the candidate's budgets, and two covariances: of noise, and of the laws' errors."""
    own, own_steepness = reference.compute_for(reference.loss)
    needed, steepness = reference.compute_for(candidate.loss)
    # The reference's curve goes through its budgets, and its power law only fills in between and beyond.
    order = own.argsort()
    shares = np.array([np.interp(needed, own[order], row) for row in np.eye(own.size)[:, order]]).T
    needed = needed - shares @ (own - reference.x)
    errors = shares * own_steepness * reference.error
    noise = np.diag((steepness * candidate.error) ** 2) + errors @ errors.T
    # Which side is ahead is in doubt only where the reference reached neither that budget nor that loss.
    by_budget, by_loss = outside(candidate.x, reference.x), outside(needed, reference.x)
    unrun = by_budget.clip(np.minimum(by_loss, 0), np.maximum(by_loss, 0))
    doubts = np.array(
        [
            (_CURVE_DOUBT if reference.law else _LAWLESS_DOUBT) * unrun,
            steepness * candidate.size_doubt,
            shares @ (own_steepness * reference.size_doubt),
        ]
    )
    return needed - candidate.x, noise, doubts.T @ doubts


def _prior(s: Floats, t: Floats, trend_variances: Floats, walk_variances: Floats) -> Floats:
    """The covariance of the leads at `s` with those at `t`, for each combination."""
    walk = (abs(s)[:, None] + abs(t) - abs(s[:, None] - t)) / 2
    return _LEVEL**2 + trend_variances[:, None, None] * np.outer(s, t) + walk_variances[:, None, None] * walk
