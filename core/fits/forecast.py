"""The forecast: one law, fitted to the runs nearest the next one, with priors where they cannot decide.

Cheap runs bend towards a floor that larger ones go through, so a plain fit forecasts too high. Here the
dearest and best runs count most, and the floor, k and the split have priors from real tables. Misfit
does not average out, so against those priors the whole table counts as one run, of its own scatter.
Only where the law leaves nothing but noise does every run count in full. docs/forecasts.md has the rest.
"""

import math
from dataclasses import dataclass, replace
from functools import cache
from statistics import NormalDist
from typing import Any

import numpy as np

from ..arrays import Floats, Mask
from ..errors import InputError
from ..laws.centred import CentredSurface, CentredTrend
from ..models.flops import FlopCount
from .bootstrap import Variation
from .forecast_fit import ForecastFit
from .results import band, intervals_of
from .solver import FormSolver

MAX_DRAWS = 1000
GAP = 0.02  # in ln loss: a run this far above the best counts half
USUAL_GAMMA, USUAL_GAMMA_OF_COUNT = 0.12, 0.3  # the exponent of the best loss in C, and in N or D
USUAL_SHARE = 0.05 / 0.12  # of the loss that is above the floor
USUAL_SCATTER = 0.005
PRIOR_SPREADS = {"floor": 0.2, "split": 2.0, "tilt": 0.5, "bend": 0.4}
_MISTAKE = 0.08  # in ln loss, below a robust fit
_MOST_ROWS = 2048
_TOLERANCE = 1e-9


@dataclass(frozen=True)
class _Runs:
    """Runs measured from their weighted centre."""

    start: CentredTrend
    inputs: list[Floats]
    loss: Floats
    usual_gamma: float
    floorless: bool

    @classmethod
    def centred(cls, like: "_Runs", weights: Floats) -> tuple["_Runs", list[float], float]:
        *centre, loss = (math.exp(weights @ np.log(x)) for x in (*like.inputs, like.loss))
        inputs = [x / at for x, at in zip(like.inputs, centre, strict=True)]
        return replace(like, inputs=inputs, loss=like.loss / loss), centre, loss

    def solve(
        self, start: Any, weights: Floats, gamma: float, *, looser: float = 1.0, delta: float = math.inf
    ) -> tuple[Any, FormSolver, Floats]:
        """`weights` are those of squared log residuals, beside priors that expect this γ."""

        def priors(law: Any) -> list[Any]:
            # Runs that fall faster than γ can have no floor under it, so the prior then asks for none.
            off = {"floor": law.floor - np.maximum(math.log(gamma) - law.slope, 0)}
            off |= {
                x: law.values[x] - self.start.values[x] for x in ("split", "tilt", "bend") if x in law.bounds
            }
            return [x / (looser * PRIOR_SPREADS[name]) for name, x in off.items() if name in free]

        free = {name: x for name, x in start.bounds.items() if not (self.floorless and name == "floor")}
        solver = FormSolver(start, free, self.inputs, self.loss, weights=weights, priors=priors, delta=delta)
        [point] = points = solver.points({})
        solver.descend(points, _TOLERANCE, Variation())
        return start.with_values({name: float(x) for name, x in solver.values(point).items()}), solver, point

    def residuals(self, law: Any) -> Floats:
        residuals: Floats = np.log(self.loss / law.loss(*self.inputs))
        return residuals

    def alone(self, start: Any, weights: Floats) -> tuple[Any, float]:
        """The law that the runs choose without priors, and their scatter: more where few are to spare."""
        if (spare := self.loss.size - len(start.bounds) + self.floorless) <= 0:
            return start, USUAL_SCATTER
        law, solver, point = self.solve(start, weights / 1e-12, self.usual_gamma)
        leverage = (np.linalg.qr(solver.weighted_jacobian(point))[0][: self.loss.size] ** 2).sum(axis=1)
        variance = weights @ self.residuals(law) ** 2 / max(weights @ (1 - leverage), 1e-12)
        student = math.exp(1.215 / spare + 0.65 / spare**2)  # t's 97.5% point over the normal's, to 2%
        return law, max(math.sqrt(variance) * student, 1e-7)


@np.errstate(all="ignore")
def fit_forecast(
    inputs: list[Floats], loss: Floats, variable: Any, *, E: float | None, draws: int, seed: int
) -> ForecastFit:
    """`inputs` are N and D, or the one `variable`. `E` is a known floor, and `mistakes` are positions."""
    x = inputs[0] if variable else 6 * inputs[0] * inputs[1]
    _check(x, inputs, loss, variable)
    rows = _thinned(x, loss, seed)
    start = CentredTrend() if variable else CentredSurface()
    usual = USUAL_GAMMA if variable in (None, "flops") else USUAL_GAMMA_OF_COUNT
    start = start if E is None else start.with_values({"floor": 0.0})
    runs = _Runs(start, [values[rows] for values in inputs], loss[rows] - (E or 0), usual, E is not None)
    mistaken = _too_good(runs, x[rows])
    mistakes, rows = rows[mistaken], rows[~mistaken]
    runs = replace(runs, inputs=[values[~mistaken] for values in runs.inputs], loss=runs.loss[~mistaken])
    dear = np.log(x[rows]) > np.log([x.min(), x.max()]).mean()
    if runs.loss[dear].min() >= runs.loss[~dear].min():
        raise InputError("The larger runs reach no lower loss than the smaller, so there is no forecast.")
    weights = _weights(x[rows], runs.loss)
    runs, centre, level = _Runs.centred(runs, weights)

    first = runs.solve(start, weights / USUAL_SCATTER**2, usual)[0]
    own, scatter = runs.alone(first, weights)
    steepness = math.exp(first.slope) / (USUAL_SHARE * usual)
    # Steep tables have a larger γ, but no more floor is expected than the runs themselves show.
    gamma = min(usual * math.sqrt(steepness), max(own.gamma, usual))
    law, solver, point = runs.solve(first, weights / scatter**2, gamma)
    normal = _normals(len(start.bounds) + 2, min(draws, MAX_DRAWS), seed)
    drawn = solver.around(point, 0.5 * normal[2:])

    plain, noise = runs.alone(first, np.full(rows.size, 1 / rows.size))
    spare = rows.size - solver.free
    if noise_only := spare >= 6 and noise < min(1.5 * scatter, 0.015) and not _patterned(runs, plain):
        law, solver, point = runs.solve(plain, np.full(rows.size, 1 / noise**2), gamma, looser=2.0)
        scatter, rest = noise, slice(normal.shape[1] // 4, None)  # a quarter allows for a wrong verdict
        drawn[:, rest] = solver.around(point, normal[2:, rest])

    def in_table_units(centred: Any) -> Any:
        found = centred.uncentred(centre, level)
        return found.with_values({"E": found.E + (E or 0)})

    best, shape = in_table_units(law), normal[0].shape
    laws = in_table_units(law.with_values(solver.values(drawn))).values if draws else {}
    samples = {name: np.broadcast_to(values, shape).copy() for name, values in laws.items()}
    fit = ForecastFit(
        law=best.with_values({name: float(value) for name, value in best.values.items()}),
        samples=samples,
        intervals=intervals_of(samples),
        variable=variable,
        centre=centre[0] if variable else 6 * centre[0] * centre[1],
        largest=float(x.max()),
        scatter=scatter,
        steepness=steepness,
        noise_only=bool(noise_only),
        shocks={"loss": normal[0], "size": normal[1]} if draws else {},
        mistakes=tuple(mistakes.tolist()),
    )
    return fit if variable else _with_size_doubt(fit, inputs[1] / inputs[0])


def _check(x: Floats, inputs: list[Floats], loss: Floats, variable: str | None) -> None:
    fewest, runs = 3 if variable else 5, np.unique(inputs[0] + 1j * inputs[-1]).size
    if runs < fewest:
        raise InputError(f"A forecast needs {fewest} different runs, and this table has {runs}.")
    if x.max() < 1.9 * x.min():
        raise InputError(
            "A forecast needs runs at least 2× apart in compute. Add a larger or smaller budget."
        )
    if max(np.ptp(np.log(values)) for values in (*inputs, loss)) > 40 or abs(np.log(inputs)).max() > 65:
        raise InputError("N, D or loss spans more orders of magnitude than any runs do. Check the columns.")


def _best_so_far(x: Floats, loss: Floats) -> Floats:
    """For each run, the lowest loss of any that costs no more."""
    order = x.argsort(kind="stable")
    best: Floats = np.minimum.accumulate(loss[order])[x[order].searchsorted(1.05 * x, side="right") - 1]
    return best


def _weights(x: Floats, loss: Floats) -> Floats:
    weights: Floats = x / x.max() / (1 + (np.log(loss / _best_so_far(x, loss)) / GAP) ** 2)
    return weights / float(weights.sum())


def _thinned(x: Floats, loss: Floats, seed: int) -> Any:
    """Every row; or of a long table the weightiest, and a sample of the rest."""
    if x.size <= _MOST_ROWS:
        return np.arange(x.size)
    order, top = np.argpartition(-_weights(x, loss), _MOST_ROWS // 4), _MOST_ROWS // 4
    rest = np.random.default_rng(seed).choice(order[top:], _MOST_ROWS - top, replace=False)
    return np.sort(np.concatenate([order[:top], rest]))


def _too_good(runs: _Runs, x: Floats) -> Mask:
    """Records too far below a robust fit to be true. One would make every dearer run look poor."""
    suspects = (runs.loss == _best_so_far(x, runs.loss)) & (np.sort(x)[-2] >= x / 2)
    for i in np.flatnonzero(suspects):
        others = np.delete(runs.loss, i)[np.delete(x, i) <= 1.05 * x[i]]
        suspects[i] = runs.loss[i] < (1 - _MISTAKE / 2) * others.min(initial=np.inf)
    if not suspects.any() or x.size < 8:
        return np.zeros(x.size, dtype=bool)
    runs = _Runs.centred(runs, np.full(x.size, 1 / x.size))[0]
    law = runs.solve(runs.start, np.full(x.size, USUAL_SCATTER**-2), runs.usual_gamma, delta=USUAL_SCATTER)[0]
    below = -runs.residuals(law)
    spread = 1.4826 * np.median(abs(below))
    mistaken: Mask = suspects & (below > max(_MISTAKE, 5 * spread)) & (spread < 0.03)
    return mistaken


def _patterned(runs: _Runs, law: Any) -> bool:
    """Whether each run's residual resembles its nearest neighbour's, as misfit does and noise does not."""
    step = 1 + runs.loss.size // 600
    residuals, places = runs.residuals(law)[::step], np.log(runs.inputs)[:, ::step]
    apart = sum((x[:, None] - x) ** 2 for x in places) + np.diag(np.full(residuals.size, np.inf))
    alike = residuals @ residuals[apart.argmin(axis=1)] / max(residuals @ residuals, 1e-300)
    return bool(math.sqrt(residuals.size) * alike >= 1.5)


@cache
def _normals(lines: int, count: int, seed: int) -> Floats:
    """Each line holds the normal's quantiles in a random order, which steadies an interval's ends."""
    quantiles = [NormalDist().inv_cdf((i + 0.5) / count) for i in range(count)]
    normals = np.random.default_rng(seed).permuted(np.tile(quantiles, (lines, 1)), axis=1)
    normals.flags.writeable = False
    return normals


def _with_size_doubt(fit: ForecastFit, ratios: Floats) -> ForecastFit:
    law: Any = fit.law
    N = law.best_size(fit.centre, FlopCount())
    D, low, high = fit.centre / (6 * N), 1.0, 1.0
    if fit.samples:
        low, high = map(
            float, band(law.with_values(fit.laws_around(N, D)).best_size(fit.centre, FlopCount()))
        )
    tried = float(ratios.min()), float(ratios.max())
    doubt: Any = "outside" if not tried[0] <= D / N <= tried[1] else "wide" if high > 4 * low else None
    return replace(fit, ratios=tried, size_doubt=doubt)
