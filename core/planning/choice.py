"""Choosing, among candidate runs, those that leave the forecast at a target the least variance.

The variance is that of fits/forecast.py, linearised. There a run's weight is its share of the table's
compute, so a cheap run adds little and a dear one can drown the rest; and the errors that grow with reach
shrink only as the runs move towards the target. Gains are not additive, so the search is by exchange.
"""

from dataclasses import dataclass

import numpy as np

from ..arrays import Floats, Ints
from ..fits.forecast import PRIOR_SPREADS
from ..fits.forecast_fit import DROP, REACH, RUN
from ..models.flops import FlopCount
from .working_law import USUAL_SLOPE, WorkingLaw

# The target is its best model and the sizes this factor to either side, so that finding the size counts
# too: a little where the runs have found it, and much where they have not.
_AROUND_FOUND, _AROUND_UNKNOWN = 1.5, 3.0
_WORTH_A_RUN = 0.995  # one more must leave at most this share of the variance
_LEAST_SPAN = np.log(2.0)  # of compute, for a forecast
_EXCHANGES = 3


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
        return _Sums(*(values[rows] for values in vars(self).values()))

    def __add__(self, other: "_Sums") -> "_Sums":
        joins = (np.add, np.add, np.add, np.add, np.minimum, np.maximum)
        return _Sums(*map(np.ufunc.__call__, joins, vars(self).values(), vars(other).values()))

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
        self._prior = np.diag([PRIOR_SPREADS.get(name, np.inf) ** -2 for name in law.centred.bounds])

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
        open_ = np.setdiff1d(np.flatnonzero(costs <= limit * (1 + 1e-12)), chosen, assume_unique=True)
        if not len(open_):
            return [], np.inf
        variances = self._variance(self._with(chosen) + self._each[open_])
        return [int(open_[variances.argmin()])], float(variances.min())

    def _with(self, chosen: list[int]) -> _Sums:
        return self._made + self._each[np.array(chosen, np.int64)].total()

    def _variance(self, sums: _Sums) -> Floats:
        """Of ln loss at the target, but for the part that no run removes."""
        law, noise = self._law, max(self._law.scatter, RUN) ** 2
        as_one_run = sums.weighted_information / (noise * sums.weight[:, None, None])
        constants = self._of_constants(as_one_run + self._prior) / 4
        if law.fit and law.fit.noise_only:
            constants = constants / 4 + 0.75 * self._of_constants(sums.information / noise + self._prior / 4)
        steepness = law.fit.steepness if law.fit else np.exp(law.centred.slope) / USUAL_SLOPE
        centre = np.exp(sums.weighted_log_flops / sums.weight)
        drop = DROP * steepness * np.log(law.best_loss(np.array(self._flops)) / law.best_loss(centre))
        reach = REACH * np.maximum(np.log(self._flops) - sums.largest, 0)
        too_close = np.maximum(_LEAST_SPAN - (sums.largest - sums.smallest), 0)
        variance: Floats = constants + drop**2 + reach**2 + too_close
        return variance

    def _of_constants(self, precision: Floats) -> Floats:
        solved = np.linalg.solve(precision + np.eye(len(self._prior)) / 9, self._targets)
        variance: Floats = (self._targets * solved).sum(axis=1).mean(axis=1)
        return variance
