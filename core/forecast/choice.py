"""Choosing, among candidate runs, those that leave the forecast at a target the least variance.

The variance is the forecast's own, linearised. There a run's weight is its share of the table's compute, so
a cheap run adds little and a large one can drown the rest; and the errors that grow with reach shrink only
as the runs move towards the target. Gains are not additive, so the search is by exchange.
"""

import math
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from ..arrays import Floats, Ints, measures
from ..models.flops import FlopCount
from ..solver.forms import CoupledLaw
from ..solver.general import FormSolver
from .law import Forecast, best_loss
from .priors import CONSTANTS, CentredSurface
from .problem import TOLERANCE

# The target is its best model and the sizes this factor to either side, so that finding the size counts
# too: a little where the runs have found it, and much where they have not.
_AROUND_FOUND, _AROUND_UNKNOWN = 1.5, 3.0
_WORTH_A_RUN = 0.995  # one more must leave at most this share of the variance
_LEAST_SPAN = np.log(2.0)  # of compute, for a forecast
_EXCHANGES = 3
_NUDGE = 1e-6  # of a constant, for its derivative


@dataclass(frozen=True)
class WorkingLaw:
    """The law by which runs are judged before they are made.

    It is the table's forecast or, where it has none in N and D, the usual law brought near its runs.
    """

    centred: CentredSurface
    centre: list[float]  # N and D
    centre_loss: float
    forecast: Forecast | None

    @classmethod
    def of_forecast(cls, forecast: Forecast) -> "WorkingLaw":
        law = forecast.law
        assert isinstance(law, CoupledLaw)
        N = float(law.best_size(forecast.centre, FlopCount()))
        centre = [N, forecast.centre / (6 * N)]
        centre_loss = float(law.loss(*centre))
        floor = -math.log(1 - law.E / centre_loss)
        centred = CentredSurface(
            log_slope=math.log(law.k * law.alpha * law.a) - floor,
            floor=floor,
            logit_a=math.log(law.beta / law.alpha),
            log_k=math.log(law.k),
        )
        return cls(centred, centre, centre_loss, forecast)

    @classmethod
    def near(cls, rows: Any) -> "WorkingLaw":
        N, D, C, loss = measures(rows)
        weights = C / C.sum()
        *centre, centre_loss = (math.exp(weights @ np.log(x)) for x in (N, D, loss))
        usual = CentredSurface(log_slope=math.log(CONSTANTS.slope))
        sds = CONSTANTS.prior_sds | {"log_slope": CONSTANTS.log_slope_sd}
        solver = FormSolver(
            usual,
            usual.bounds,
            [N / centre[0], D / centre[1]],
            loss / centre_loss,
            weights=weights / CONSTANTS.scatter**2,
            priors=lambda law: [(law.values[name] - usual.values[name]) / sd for name, sd in sds.items()],
            delta=math.inf,
        )
        return cls(solver.law_at(solver.nearest_optimum(TOLERANCE)), centre, centre_loss, None)

    @cached_property
    def law(self) -> CoupledLaw:
        return self.centred.uncentred(self.centre, self.centre_loss)

    @property
    def scatter(self) -> float:
        return self.forecast.scatter if self.forecast else CONSTANTS.scatter

    @property
    def fall_error(self) -> float:
        if self.forecast:
            return self.forecast.fall_error
        return CONSTANTS.fall_error_at(self.centred.slope / CONSTANTS.slope)

    @property
    def size_found(self) -> bool:
        return bool(self.forecast and not self.forecast.size_doubt)

    def gradients(self, N: Floats, D: Floats) -> Floats:
        """Of each model's ln loss in the centred constants."""
        values = self.centred.values
        nudged = np.array(list(values.values()))[:, None] + _NUDGE * np.eye(len(values), len(values) + 1, 1)
        laws = self.centred.with_values(dict(zip(values, nudged, strict=True)))
        logs = np.log(laws.uncentred(self.centre, self.centre_loss).loss(N[:, None], D[:, None]))
        gradients: Floats = (logs[:, 1:] - logs[:, :1]) / _NUDGE
        return gradients

    def weights(self, N: Floats, D: Floats) -> Floats:
        """What the forecast would give each model."""
        compute = 6 * N * D
        return CONSTANTS.weight(compute, np.log(self.law.loss(N, D) / best_loss(self.law, compute)))

    def plausible_losses(self, N: Floats, D: Floats, count: int, seed: int) -> Floats:
        """`count` lines, each by one of the forecast's draws, with the runs' own scatter."""
        laws = self.law
        if self.forecast:
            laws = laws.with_values(
                {name: values[:count, None] for name, values in self.forecast.samples.items()}
            )
        noise = self.scatter * np.random.default_rng(seed).normal(size=(count, len(N)))
        losses: Floats = laws.loss(N, D) * np.exp(noise)
        return losses


@dataclass(frozen=True)
class _Sums:
    """What decides the variance, for each of several sets of runs."""

    weight: Floats
    weighted_log_flops: Floats
    weighted_information: Floats
    information: Floats
    smallest: Floats  # ln FLOPs
    largest: Floats

    @classmethod
    def of_each(cls, law: WorkingLaw, N: Floats, D: Floats) -> "_Sums":
        weights, x, gradients = law.weights(N, D), np.log(6 * N * D), law.gradients(N, D)
        information = gradients[:, :, None] * gradients[:, None, :]
        return cls(weights, weights * x, weights[:, None, None] * information, information, x, x)

    def __getitem__(self, rows: Ints) -> "_Sums":
        return _Sums(*(getattr(self, x.name)[rows] for x in fields(self)))

    def __add__(self, other: "_Sums") -> "_Sums":
        return _Sums(
            self.weight + other.weight,
            self.weighted_log_flops + other.weighted_log_flops,
            self.weighted_information + other.weighted_information,
            self.information + other.information,
            np.minimum(self.smallest, other.smallest),
            np.maximum(self.largest, other.largest),
        )

    def total(self) -> "_Sums":
        sums = self.weight, self.weighted_log_flops, self.weighted_information, self.information
        ends = self.smallest.min(initial=np.inf), self.largest.max(initial=-np.inf)
        return _Sums(*(x[None] for x in (*(values.sum(axis=0) for values in sums), *ends)))


class Chooser:
    """`runs` and `candidates` are each N and D. `flops` is the target, as 6ND."""

    def __init__(
        self, law: WorkingLaw, runs: tuple[Floats, Floats], candidates: tuple[Floats, Floats], flops: float
    ) -> None:
        self._law, self._flops = law, flops
        self._made, self._each = _Sums.of_each(law, *runs).total(), _Sums.of_each(law, *candidates)
        around = _AROUND_FOUND if law.size_found else _AROUND_UNKNOWN
        sizes = law.law.best_size(flops, FlopCount()) * np.array([1 / around, 1, around])
        self._targets = law.gradients(sizes, flops / (6 * sizes)).T
        self._prior = np.diag([CONSTANTS.prior_sds.get(name, np.inf) ** -2 for name in law.centred.bounds])

    def choose(self, costs: Floats, spend: float, fewest: int, most: int) -> list[int]:
        """The places of the candidates to run: from `fewest`, if they can be afforded, to `most`."""
        counts = {min(max(count, fewest), most) for count in (1, 2, 3, 4, 6, most)}
        found = [self._improved(self._evenly(costs, spend, x), costs, spend, most) for x in sorted(counts)]

        def rank(chosen: list[int]) -> tuple[int, float]:
            variance = float(self._variance(self._with(chosen))[0])
            return max(fewest - len(chosen), 0), variance / _WORTH_A_RUN ** len(chosen)

        return min(filter(None, found), key=rank, default=[])

    def _evenly(self, costs: Floats, spend: float, count: int) -> list[int]:
        chosen: list[int] = []
        for left in range(count, 0, -1):
            chosen += self._best_to_add(chosen, costs, (spend - costs[chosen].sum()) / left)[0]
        return chosen

    def _improved(self, chosen: list[int], costs: Floats, spend: float, most: int) -> list[int]:
        for _ in range(_EXCHANGES):
            before = set(chosen)
            for _ in range(len(chosen)):
                leaving, *chosen = chosen
                chosen += self._best_to_add(chosen, costs, spend - costs[chosen].sum())[0] or [leaving]
            while len(chosen) < most:
                more, variance = self._best_to_add(chosen, costs, spend - costs[chosen].sum())
                if not variance < _WORTH_A_RUN * self._variance(self._with(chosen))[0]:
                    break
                chosen += more
            if set(chosen) == before:
                break
        return chosen

    def _best_to_add(self, chosen: list[int], costs: Floats, limit: float) -> tuple[list[int], float]:
        affordable = np.setdiff1d(np.flatnonzero(costs <= limit * (1 + 1e-12)), chosen, assume_unique=True)
        if not len(affordable):
            return [], np.inf
        variances = self._variance(self._with(chosen) + self._each[affordable])
        return [int(affordable[variances.argmin()])], float(variances.min())

    def _with(self, chosen: list[int]) -> _Sums:
        return self._made + self._each[np.array(chosen, np.int64)].total()

    def _variance(self, sums: _Sums) -> Floats:
        """Of ln loss at the target, but for the part that no run removes. It follows `fit_runs`."""
        law = self._law
        noise = max(law.scatter, CONSTANTS.run_error) ** 2
        weighted = sums.weighted_information / (noise * sums.weight[:, None, None])
        of_constants = CONSTANTS.draw_scale**2 * self._of_constants(weighted + self._prior)
        if law.forecast and law.forecast.noise_only:
            in_full = self._of_constants(sums.information / noise + self._prior)
            of_constants = CONSTANTS.rival_share * of_constants + (1 - CONSTANTS.rival_share) * in_full
        centre = np.exp(sums.weighted_log_flops / sums.weight)
        fall = np.log(best_loss(law.law, np.array(self._flops)) / best_loss(law.law, centre))
        of_reach = CONSTANTS.extrapolation_variance(np.log(self._flops) - sums.largest, fall, law.fall_error)
        too_close = np.maximum(_LEAST_SPAN - (sums.largest - sums.smallest), 0)  # a penalty: no forecast yet
        variance: Floats = of_constants + of_reach + too_close
        return variance

    def _of_constants(self, precision: Floats) -> Floats:
        """The variance at the targets that constants of this precision leave."""
        widest = np.eye(len(self._prior)) / CONSTANTS.widest_draw**2
        variance: Floats = (
            (self._targets * np.linalg.solve(precision + widest, self._targets)).sum(axis=1).mean(axis=1)
        )
        return variance
