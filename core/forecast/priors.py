"""Every constant of the forecast, and the law in the terms that its priors speak of.

The fit, its intervals and the choice of next runs all read `CONSTANTS`. Differences of loss are in ln loss.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ..arrays import Floats
from ..solver.forms import Bounds, CoupledLaw, LawForm, OneVariableLaw

_STEEPEST = 10.0  # of α and β, so that A and B stay finite in any units


@dataclass(frozen=True, kw_only=True)
class Constants:
    # What a forecast needs.
    fewest_runs: int = 5
    fewest_runs_of_one_variable: int = 3
    least_span: float = 1.9  # the largest run over the smallest: 2×, less rounding

    most_e_folds: float = 40  # between the least and most of N, D or the loss; more is a wrong column
    most_log_count: float = 65  # of ln N and ln D, likewise

    # A run's weight is its compute / (1 + (its loss above the best for no more compute / half_weight_gap)²).
    half_weight_gap: float = 0.02
    same_compute: float = 1.05  # a run this many times as large counts as costing no more

    most_scatter: float = 0.1  # of the runs about the law; with more it does not describe them

    # A run is left out where the law of the others misses it by this much, and by more than its interval.
    contradiction: float = 0.03
    neighbours: int = 3  # the nearest runs, which share the misfit of a wrong form
    unshared: float = 0.75  # the part of a suspect's residual that they must not share
    gross_error: float = 0.4  # a miss that is no seed and no bend, however few the other runs are
    lone_lead: float = 2  # a run this many times as large as any other may be the only witness of a bend

    # The priors. The best loss is L* = E + c·C^−γ, and its slope is s = −d ln L*/d ln C = γ·(1 − E/L*).
    slope: float = 0.05  # the usual s, by which a table is called steep or shallow
    bend: float = 0.07  # −d ln s/d ln C, which is γ − s: 0 for no floor, and below 0 where s steepens
    k: float = 0.5
    scatter: float = 0.005  # of runs about the law, until they show their own
    # Their standard deviations, each in the constant of `CentredSurface` that it is named after.
    floor_sd: float = 0.2
    log_size_sd: float = 2.0
    logit_a_sd: float = 0.5
    log_k_sd: float = 0.4
    log_slope_sd: float = 0.5  # only in planning for a table that has no forecast yet

    # Where the residuals pass for pure noise, every run counts in full.
    noise_max: float = 0.015  # their greatest scatter
    noise_over_scatter: float = 1.5  # their greatest scatter, over that of the weighted fit
    # From so many standard errors on, residuals are like their neighbours', or a slope is steepening.
    pattern_sigmas: float = 1.5

    # Laws are drawn around the fit by Laplace's approximation.
    draws: int = 1000  # at most
    draw_scale: float = 0.5  # of its deviations in the best loss, since the errors below come on top
    widest_draw: float = 3.0  # the standard deviation of a constant that nothing fixes
    rival_share: float = 0.25  # of the draws, for a second reading of the runs that cannot be ruled out

    # Standard deviations of a real run about those laws, beside the runs' own scatter.
    run_error: float = 0.002  # of any run
    reach_error: float = 0.002  # for each e-fold of compute beyond the largest run
    fall_error: float = 0.05  # a share of the fall in L* from the centre of the runs, at the usual slope
    excess_error: float = 0.4  # a share of how far a model lies above the best of its budget
    off_ladder_error: float = 0.015  # for each e-fold of tokens per parameter away from a ladder's runs
    off_ladder_growth: float = 0.004  # for the square of those e-folds
    # And of ln of the best size.
    size_error: float = 0.12  # at the centre of the runs
    size_reach_error: float = 0.04  # for each e-fold of compute from there

    supported_ratio: float = 2.0  # advice goes at most this far outside the tokens per parameter tried
    undetermined_size: float = 10  # an interval on the best size this wide, end to end, leaves it open

    # The back-test holds out the largest runs that someone would train, and refits to much smaller ones.
    largest_within: float = 1.5  # a factor of the largest run's compute
    near_best: float = 1.03  # a factor of the best loss among those
    backtest_reaches: tuple[float, ...] = (10, 3, 1.5)  # it takes the first that leaves enough runs
    backtest_slack: float = 1.15  # so that a budget 10× smaller is not lost to rounding
    backtest_fewest_runs: int = 8
    backtest_fewest_runs_of_one_variable: int = 4

    @property
    def prior_sds(self) -> dict[str, float]:
        return {
            "floor": self.floor_sd,
            "log_size": self.log_size_sd,
            "logit_a": self.logit_a_sd,
            "log_k": self.log_k_sd,
        }

    def weight(self, compute: Floats, above_best: Floats) -> Floats:
        weight: Floats = compute / (1 + (above_best / self.half_weight_gap) ** 2)
        return weight

    def fall_error_at(self, steepness: float) -> float:
        """The further a slope is from the usual, either way, the less likely it is to last."""
        return self.fall_error * max(steepness, 1 / steepness)

    def extrapolation_variance(self, beyond: Floats, fall: Floats, fall_error: float) -> Floats:
        """Of ln loss, `beyond` e-folds past the largest run, where ln L* has changed by `fall`."""
        variance: Floats = (self.reach_error * np.maximum(beyond, 0)) ** 2 + (fall_error * fall) ** 2
        return variance


CONSTANTS = Constants()
_USUAL_LOG_K = math.log(CONSTANTS.k)


@dataclass(frozen=True)
class CentredTrend(LawForm):
    """L* = E + c·C^−γ, with compute and loss measured from the centre of the runs.

    The runs fix these three constants almost separately, as they do not E, c and γ.
    """

    log_loss: Any = 0.0  # ln L* at the centre
    log_slope: Any = -3.0  # ln of −d ln L*/d ln C there
    floor: Any = 0.9  # −ln(1 − E/L*) there: 0 for no floor

    inputs: ClassVar[tuple[str, ...]] = ("x",)
    bounds: ClassVar = {"log_loss": Bounds(-5, 5), "log_slope": Bounds(-9, 1.5), "floor": Bounds(0, 8)}

    @property
    def gamma(self) -> Any:
        return np.exp(self.log_slope + self.floor)

    @property
    def slope(self) -> float:
        return math.exp(self.log_slope)

    @property
    def bend(self) -> float:
        return float(self.gamma) - self.slope

    def loss(self, *inputs: Floats) -> Floats:
        return self.uncentred([1.0] * len(inputs), 1.0).loss(*inputs)

    def uncentred(self, centre: Sequence[float], loss: float) -> LawForm:
        """In the table's own units, given the inputs and the loss at the centre."""
        E, reducible = self._floor_and_rest(loss)
        gamma = np.minimum(self.gamma, _STEEPEST)
        return OneVariableLaw(E, reducible * np.exp(gamma * math.log(centre[0])), gamma)

    def _floor_and_rest(self, loss: float) -> tuple[Any, Any]:
        best = loss * np.exp(self.log_loss)
        share = np.exp(-self.floor)
        return best * (1 - share), best * share


@dataclass(frozen=True)
class CentredSurface(CentredTrend):
    """L = E + (A/N^α + B/D^β)^k, as its best loss and where the best size lies."""

    log_size: Any = 0.0  # ln of the best size at the centre
    logit_a: Any = 0.0  # of the exponent in N* ∝ C^a, which is ln(β/α)
    log_k: Any = _USUAL_LOG_K

    inputs = ("params", "tokens")
    bounds: ClassVar = {
        **CentredTrend.bounds,
        "log_size": Bounds(-15, 15),
        "logit_a": Bounds(-3, 3),
        "log_k": Bounds(-3, 1.5),
    }

    def uncentred(self, centre: Sequence[float], loss: float) -> CoupledLaw:
        E, reducible = self._floor_and_rest(loss)
        k = np.exp(self.log_k)
        odds = np.exp(self.logit_a)
        unlimited_beta = self.gamma / k * (1 + odds)  # from γ = k·αβ/(α + β)
        alpha = np.minimum(unlimited_beta / odds, _STEEPEST)
        beta = np.minimum(unlimited_beta, _STEEPEST)
        # At the best size the two terms stand as β to α.
        scale = reducible ** (1 / k) / (alpha + beta)
        A = scale * beta * np.exp(alpha * (math.log(centre[0]) + self.log_size))
        B = scale * alpha * np.exp(beta * (math.log(centre[1]) - self.log_size))
        return CoupledLaw(E, A, B, alpha, beta, k)
