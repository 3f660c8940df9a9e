"""Some runs, the weight of each, and the law through them for given weights and priors."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..arrays import Floats, Ints, Mask
from ..solver.forms import Bounds
from ..solver.general import FormSolver
from .law import Variable, compute_of
from .priors import CONSTANTS, CentredSurface, CentredTrend

TOLERANCE = 1e-9
_NO_PRIORS = 1e-12  # a variance of the runs so small that the priors count for nothing


def best_so_far(compute: Floats, loss: Floats) -> Floats:
    """For each run, the lowest loss of any that costs no more."""
    order = compute.argsort(kind="stable")
    last_as_cheap = compute[order].searchsorted(CONSTANTS.same_compute * compute, side="right") - 1
    best: Floats = np.minimum.accumulate(loss[order])[last_as_cheap]
    return best


def weights_of(compute: Floats, loss: Floats) -> Floats:
    """They favour the largest and best runs, and sum to 1."""
    weights = CONSTANTS.weight(compute / compute.max(), np.log(loss / best_so_far(compute, loss)))
    return weights / float(weights.sum())


class Solution(NamedTuple):
    law: Any  # centred
    solver: FormSolver
    point: Floats


@dataclass(frozen=True)
class Problem:
    """`inputs` are N and D, or the one `variable`. With the loss, they are multiples of the `centre`."""

    inputs: list[Floats]
    loss: Floats
    variable: Variable | None
    known_floor: float | None  # it is taken off the losses, and what is left has none
    runs: Ints  # equal for the checkpoints of one run
    centre: list[float]
    centre_loss: float = 1.0

    @classmethod
    def of(
        cls,
        inputs: list[Floats],
        loss: Floats,
        variable: Variable | None,
        E: float | None,
        runs: Ints | None = None,
    ) -> "Problem":
        runs = np.arange(loss.size) if runs is None else runs
        return cls(inputs, loss - (E or 0), variable, E, runs, [1.0] * len(inputs))

    def of_rows(self, rows: Ints | Mask) -> "Problem":
        return replace(
            self, inputs=[x[rows] for x in self.inputs], loss=self.loss[rows], runs=self.runs[rows]
        )

    @cached_property
    def run_count(self) -> int:
        return np.unique(self.runs).size

    @cached_property
    def weights(self) -> Floats:
        return weights_of(self.compute, self.loss)

    @cached_property
    def centred(self) -> "Problem":
        """On the weighted geometric means of the inputs and of the loss."""
        means = [math.exp(self.weights @ np.log(x)) for x in self.inputs]
        mean_loss = math.exp(self.weights @ np.log(self.loss))
        inputs = [x / mean for x, mean in zip(self.inputs, means, strict=True)]
        return replace(self, inputs=inputs, loss=self.loss / mean_loss, centre=means, centre_loss=mean_loss)

    def in_table_units(self, centred: Any) -> Any:
        law = centred.uncentred(self.centre, self.centre_loss)
        return law.with_values({"E": law.E + (self.known_floor or 0)})

    @property
    def compute(self) -> Floats:
        return compute_of(self.inputs)

    @property
    def even_weights(self) -> Floats:
        return np.full(self.loss.size, 1 / self.loss.size)

    @property
    def is_of_one_count(self) -> bool:
        return self.variable in ("params", "tokens")

    @property
    def usual_slope(self) -> float:
        """In a law of N or of D it is twice that in compute, which grows as their squares."""
        return CONSTANTS.slope * (2 if self.is_of_one_count else 1)

    @property
    def usual_bend(self) -> float:
        return CONSTANTS.bend * self.usual_slope / CONSTANTS.slope

    @cached_property
    def usual(self) -> CentredTrend:
        """The law that the priors expect, but for its floor."""
        usual = CentredTrend() if self.variable else CentredSurface()
        return usual if self.known_floor is None else usual.with_values({"floor": 0.0})

    @cached_property
    def free(self) -> dict[str, Bounds]:
        bounds = self.usual.bounds
        return {name: x for name, x in bounds.items() if name != "floor" or self.known_floor is None}

    @property
    def degrees_of_freedom(self) -> int:
        return self.loss.size - len(self.free)

    def solve(
        self, start: Any, weights: Floats, bend: float | None = None, *, delta: float = math.inf
    ) -> Solution:
        """`weights` are those of the squared residuals, and `bend` replaces the usual in the priors."""
        traced = self._usual_solver if bend in (None, self.usual_bend) else self._solver(bend)
        solver = traced.reweighted(start, weights, delta)
        point = solver.nearest_optimum(TOLERANCE)
        return Solution(solver.law_at(point), solver, point)

    @cached_property
    def _usual_solver(self) -> FormSolver:
        return self._solver(self.usual_bend)

    def _solver(self, bend: Any) -> FormSolver:
        sds = {name: sd for name, sd in CONSTANTS.prior_sds.items() if name in self.free}
        usual = self.usual

        def priors(law: Any) -> list[Any]:
            # γ = slope + bend, and ln γ = floor + ln slope.
            expected = usual.values | {"floor": np.log(1 + bend * np.exp(-law.log_slope))}
            return [(getattr(law, name) - expected[name]) / sd for name, sd in sds.items()]

        return FormSolver(usual, self.free, self.inputs, self.loss, priors=priors)

    def residuals(self, law: Any) -> Floats:
        residuals: Floats = np.log(self.loss / law.loss(*self.inputs))
        return residuals

    def without_priors(self, start: Any, weights: Floats) -> "OwnFit":
        """What the runs alone show. The `weights` sum to 1."""
        law, solver, point = self.solve(start, weights / _NO_PRIORS)
        dof = self.degrees_of_freedom
        if dof <= 0:
            return OwnFit(law, point, CONSTANTS.scatter, 0.0, law.bend, math.inf)
        residuals = self.residuals(law)
        jacobian = solver.weighted_jacobian(point)[: self.loss.size] * math.sqrt(_NO_PRIORS)
        leverage = (np.linalg.qr(jacobian)[0] ** 2).sum(axis=1)
        misfit = math.sqrt(weights @ residuals**2 / max(weights @ (1 - leverage), 1e-12))
        student = math.exp(1.215 / dof + 0.65 / dof**2)  # t's 97.5% point over the normal's, to 2%
        scatter = max(misfit * student, 1e-7)
        if "floor" not in self.free:
            return OwnFit(law, point, scatter, misfit, 0.0, 0.0)

        # The law cannot steepen, and its floor also shapes its valleys. So a regression measures the bend,
        # with a parabola in ln compute in place of the floor: ln L* = … + slope·bend·x²/2.
        roots, place = np.sqrt(weights), list(self.free).index("floor")
        jacobian[:, place] = roots * law.slope * np.log(math.prod(self.inputs)) ** 2 / 2
        pulls = np.linalg.pinv(jacobian, rcond=1e-7) * roots  # of each residual on each constant
        left = roots * residuals - jacobian @ (pulls @ residuals)
        noise = scatter * math.sqrt(left @ left / max(weights @ residuals**2, 1e-300))
        bend, error = law.bend + pulls[place] @ residuals, noise * math.sqrt(pulls[place] @ pulls[place])
        return OwnFit(law, point, scatter, misfit, float(bend), error)


class OwnFit(NamedTuple):
    law: Any  # centred
    point: Floats
    scatter: float  # the misfit, widened as Student's t is
    misfit: float  # the standard deviation of the runs about the law
    bend: float  # below 0 where the slope steepens, which the law itself cannot follow
    bend_error: float  # its standard error, were the residuals independent

    @property
    def steepening(self) -> bool:
        return bool(self.bend + CONSTANTS.pattern_sigmas * self.bend_error < 0)
