"""A form that the product has never seen is fitted, resampled and sized with no code of its own."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pytest
from numpy.testing import assert_allclose

from isoflop.core import InputError, Law, RepeatedLaw, advise, analyze, fit_surface, size_model
from isoflop.core.arrays import floats
from isoflop.core.solver.estimates import EXACT, Variation, bootstrap
from isoflop.core.solver.forms import Bounds, LawForm
from isoflop.core.solver.general import FormSolver
from tests.core.fits.examples import TRUE, grid
from tests.core.sizing import synthetic


@dataclass(frozen=True)
class WithCrossTerm(LawForm):
    E: float = 1.8
    A: float = 400.0
    B: float = 1500.0
    alpha: float = 0.33
    beta: float = 0.36
    cross: float = 0.5

    inputs = ("params", "tokens")
    formula = "L = {E} + u + v + {cross}·u·v"
    bounds: ClassVar = {**Law.bounds, "cross": Bounds(0, 10)}

    def loss(self, N, D):
        u, v = self.A / floats(N) ** self.alpha, self.B / floats(D) ** self.beta
        return self.E + u + v + self.cross * u * v

    def as_surface(self):
        return Law(self.E, self.A, self.B, self.alpha, self.beta)


def fitted(law, inputs, loss, **start):
    solver = FormSolver(law, law.bounds, inputs, loss)
    points = solver.points(start)
    solver.descend(points, EXACT, Variation())
    return solver, points


def test_a_new_form_gives_back_its_constants():
    N, D, _ = grid()
    law = WithCrossTerm()
    solver, [best] = fitted(law, (N, D), law.loss(N, D), E=1.0, A=100.0, alpha=0.25, beta=0.4, cross=0.0)
    assert solver.values(best) == pytest.approx(law.values, rel=1e-6)


@pytest.mark.parametrize(
    ("seed", "shape"), [(seed, shape) for seed in range(4) for shape in [(6, 5), (9, 8)]]
)
def test_the_solver_and_its_fast_path_agree(seed, shape):
    N, D, loss = grid(0.004, seed, shape=shape)
    fast = fit_surface(N, D, loss, resamples=200)
    solver, points = fitted(TRUE, (N, D), loss)
    assert points[0, -1] == pytest.approx(fast.objective, rel=1e-8)
    how, samples = bootstrap(solver, points, None, 200, 0)
    assert how == fast.resampling
    assert np.median(abs(samples["alpha"] - fast.samples["alpha"])) < 1e-4


def test_a_constant_stops_at_its_bound():
    N, D, _ = grid()
    solver, [best] = fitted(WithCrossTerm(), (N, D), WithCrossTerm(cross=-0.2).loss(N, D))
    assert solver.on_bound(best) == ("cross",)


@pytest.mark.parametrize("served", [0, 1e13])
def test_a_new_form_is_sized(served):
    law = WithCrossTerm()
    found = size_model(compute=1e22, inference_tokens=served, law=law)
    N = np.geomspace(1e7, min(1e12, 1e22 / (2 * served + 1)), 100_000)[:-1]
    assert found.params == pytest.approx(N[law.loss(N, (1e22 - 2 * N * served) / (6 * N)).argmin()], rel=2e-4)
    again = size_model(loss=found.loss, inference_tokens=served, law=law)
    assert_allclose((again.params, again.tokens), (found.params, found.tokens), rtol=1e-6)


def test_a_repeated_law_with_no_limit_is_its_surface():
    assert size_model(compute=1e22, law=RepeatedLaw(TRUE)).params == size_model(compute=1e22, law=TRUE).params


@pytest.mark.parametrize("flops", [3e13, 1e18])
@pytest.mark.parametrize("approach", ["surface", "isoflop"])
def test_one_answer_has_one_interval(flops, approach):
    analysis = analyze(synthetic.study_rows(noise=0.01), resamples=400)
    answer, line = size_model(compute=flops, law=analysis, approach=approach), analysis.frontiers[approach]
    [advised] = (x for x in advise(analysis, flops).opinions if x.approach == approach)
    for size, interval in (
        (line.params(flops), line.params_interval(flops)),
        (advised.params, advised.intervals["params"]),
    ):
        assert_allclose((size, *interval), (answer.params, *answer.intervals["params"]), rtol=1e-8)


def test_the_valleys_answer_a_loss_and_a_size_on_their_line():
    asked = {"law": synthetic.study(), "approach": "isoflop"}
    best = size_model(compute=1e16, **asked)
    for question in {"loss": best.loss}, {"match_params": best.params}:
        assert size_model(**question, **asked).train_flops == pytest.approx(1e16, rel=1e-6)


def test_a_further_input_is_never_taken_as_endless():
    class OfBits(WithCrossTerm):
        inputs = ("params", "tokens", "bits")

    with pytest.raises(InputError, match="'bits' is sized at one value"):
        size_model(compute=1e22, law=OfBits())
