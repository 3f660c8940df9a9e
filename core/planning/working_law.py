"""The law by which runs are judged before they are made."""

import math
from dataclasses import dataclass

import numpy as np

from ..analysis.result import Fits
from ..arrays import Floats, measures
from ..fits.bootstrap import Variation
from ..fits.forecast import GAP, PRIOR_SPREADS, USUAL_GAMMA, USUAL_SCATTER, USUAL_SHARE
from ..fits.forecast_fit import ForecastFit
from ..fits.solver import FormSolver
from ..laws.centred import CentredSurface
from ..laws.coupled import CoupledLaw
from ..models.flops import FlopCount

USUAL_SLOPE = USUAL_SHARE * USUAL_GAMMA
_SLOPE_SPREAD = 0.5
_NUDGE = 1e-6


@dataclass(frozen=True)
class WorkingLaw:
    """The table's forecast or, where it has none in N and D, the usual law brought near its runs."""

    centred: CentredSurface
    centre: list[float]  # N and D
    level: float  # the loss there
    fit: ForecastFit | None

    @property
    def law(self) -> CoupledLaw:
        law = self.centred.uncentred(self.centre, self.level)
        assert isinstance(law, CoupledLaw)
        return law

    @property
    def scatter(self) -> float:
        return self.fit.scatter if self.fit else USUAL_SCATTER

    @property
    def size_found(self) -> bool:
        return bool(self.fit and not self.fit.size_doubt)

    def best_loss(self, C: Floats) -> Floats:
        N = self.law.best_size(C, FlopCount())
        return self.law.loss(N, C / (6 * N))

    def gradients(self, N: Floats, D: Floats) -> Floats:
        """Of each model's ln loss in the centred constants."""
        values, count = self.centred.values, len(self.centred.values)
        nudged = np.array(list(values.values()))[:, None] + _NUDGE * np.eye(count, count + 1, 1)
        laws = self.centred.with_values(dict(zip(values, nudged, strict=True)))
        logs = np.log(laws.uncentred(self.centre, self.level).loss(N[:, None], D[:, None]))
        gradients: Floats = (logs[:, 1:] - logs[:, :1]) / _NUDGE
        return gradients

    def weights(self, N: Floats, D: Floats) -> Floats:
        """What the forecast would give each model: its compute, less as it lies above the best."""
        C = 6 * N * D
        weights: Floats = C / (1 + (np.log(self.law.loss(N, D) / self.best_loss(C)) / GAP) ** 2)
        return weights


def working_law(fits: Fits) -> WorkingLaw:
    fit = fits.forecast
    if not fit or fit.variable:
        return _usual_law(fits)
    law = fit.law
    assert isinstance(law, CoupledLaw)
    N = float(law.best_size(fit.centre, FlopCount()))
    centre = [N, fit.centre / (6 * N)]
    level = float(law.loss(*centre))
    floor = -math.log(1 - law.E / level)
    slope = math.log(law.k * law.alpha * law.a) - floor
    centred = CentredSurface(0.0, slope, floor, 0.0, math.log(law.beta / law.alpha), math.log(law.k))
    return WorkingLaw(centred, centre, level, fit)


def _usual_law(fits: Fits) -> WorkingLaw:
    N, D, C, loss = measures(fits.fitted_rows)
    weights = C / C.sum()
    *centre, level = (math.exp(weights @ np.log(x)) for x in (N, D, loss))
    usual = CentredSurface(slope=math.log(USUAL_SLOPE))
    spreads = PRIOR_SPREADS | {"slope": _SLOPE_SPREAD}
    solver = FormSolver(
        usual,
        usual.bounds,
        [N / centre[0], D / centre[1]],
        loss / level,
        weights=weights / USUAL_SCATTER**2,
        priors=lambda law: [(law.values[name] - usual.values[name]) / x for name, x in spreads.items()],
        delta=math.inf,
    )
    [point] = points = solver.points({})
    solver.descend(points, 1e-9, Variation())
    found = {name: float(x) for name, x in solver.values(point).items()}
    return WorkingLaw(usual.with_values(found), centre, level, None)
