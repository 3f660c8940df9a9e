"""The coupled law and users' own laws, beside SciPy. The solver was not tuned on the users' forms here."""

import numpy as np
import pandas as pd
import pytest

from bench.cases import baseline, ours
from bench.fit_baselines import scipy_coupled, scipy_search
from isoflop.core import analyze, fit_coupled, fit_law, size_model
from isoflop.core.solver.general import STARTS

SIZES = {"E": (0, 3), "A": (1, 1e5), "alpha": (0.05, 1)}


def vocabulary(N, D, V, E, A, alpha, B, beta, c, best):
    return E + A / N**alpha + B / D**beta + c * np.log(V / best) ** 2


def precision(N, D, V, E, A, alpha, B, beta, bits):
    return E + A / (N * (1 - np.exp(-np.log2(V) / bits))) ** alpha + B / D**beta


# Each: the function, its bounds and its true constants.
FORMS = {
    "vocabulary": (
        vocabulary,
        SIZES | {"B": (1, 1e5), "beta": (0.05, 1), "c": (0, 0.1), "best": (1e3, 1e6)},
        (1.7, 400, 0.33, 1500, 0.35, 0.01, 4e4),
    ),
    "precision": (
        precision,
        SIZES | {"B": (1, 1e5), "beta": (0.05, 1), "bits": (1, 30)},
        (1.7, 400, 0.33, 1500, 0.35, 9),
    ),
}


@pytest.mark.parametrize("resamples", [0, 1000])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("by", [baseline("SciPy"), ours("isoflop")])
def test_own_law(benchmark, by, form, resamples, timed):
    benchmark.group = f"`fit_law`, {form}, 200 rows, {STARTS} starts" + ", 1,000 resamples" * bool(resamples)
    (law, bounds, truth), rng = FORMS[form], np.random.default_rng(1)
    inputs = [10 ** rng.uniform(*ends, 200) for ends in ((7, 10), (9, 12), (3, 5.5))]
    loss = law(*inputs, *truth) * rng.lognormal(0, 0.004, 200)
    frame = pd.DataFrame(dict(zip("NDV", inputs, strict=True))).assign(loss=loss)
    if by == "SciPy":
        work = (STARTS, resamples) if timed else (2, resamples // 500)
        best = benchmark.pedantic(scipy_search, (law, inputs, loss, bounds, *work)).cost
        assert fit_law(law, frame, bounds, resamples=0).objective <= best * (1 + 1e-9)
    else:
        fit = benchmark.pedantic(
            fit_law, (law, frame, bounds), {"resamples": resamples}, rounds=5, warmup_rounds=1
        )
        assert fit.values["alpha"] == pytest.approx(0.33, abs=0.03)


@pytest.mark.parametrize("resamples", [0, 1000])
@pytest.mark.parametrize("by", [baseline("SciPy, one start"), ours("isoflop")])
def test_coupled(benchmark, usual_runs, by, resamples, timed):
    benchmark.group = f"Coupled law, {usual_runs[0]}" + ", 1,000 resamples" * bool(resamples)
    runs, rng = usual_runs[1].to_numpy().T.copy(), np.random.default_rng(0)

    def by_scipy():
        fit = scipy_coupled(*runs)
        for _ in range(resamples if timed else 2):
            scipy_coupled(*runs[:, rng.integers(runs.shape[1], size=runs.shape[1])], fit.x)

    assert fit_coupled(*runs, resamples=0).objective == pytest.approx(scipy_coupled(*runs).cost, rel=1e-7)
    work = by_scipy if by != "isoflop" else lambda: fit_coupled(*runs, resamples=resamples)
    benchmark.pedantic(work, rounds=1 if resamples and by != "isoflop" else 20)


@pytest.mark.parametrize("approach", [baseline("the plain surface", "surface"), ours("forecast")])
def test_a_grid_by_the_forecast(benchmark, usual_runs, approach, timed):
    benchmark.group = "1,000 losses × 1,000 demands, by a fit"
    points, analysis = 1000 if timed else 150, analyze(usual_runs[1], resamples=0)
    asked = {
        "loss": np.linspace(2.1, 3, points)[:, None],
        "inference_tokens": np.geomspace(1e9, 1e15, points),
    }
    found = benchmark.pedantic(
        lambda: size_model(**asked, law=analysis, approach=approach), rounds=5, warmup_rounds=1
    )
    np.testing.assert_allclose(found.loss[:, 0], asked["loss"][:, 0], rtol=1e-9)
