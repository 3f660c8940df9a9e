"""The fits beside SciPy, NumPy and the `chinchilla` package, on the same work and with the same answers."""

import numpy as np
import pytest

from bench.cases import baseline, ours, scattered_runs
from bench.fit_baselines import numpy_power_law, peer_surface, scipy_bootstrap, scipy_surface
from isoflop.core import fit_power_law, fit_surface

SIZES = np.geomspace(1e6, 1e10, 12)


@pytest.fixture
def runs(usual_runs):
    return tuple(usual_runs[1].to_numpy().T.copy())


@pytest.fixture(scope="module")
def losses(timed):
    noise = np.random.default_rng(0).standard_normal((10_000 if timed else 100, 12))
    return (1.8 + 400 * SIZES**-0.34) * (1 + 0.002 * noise)


@pytest.mark.parametrize(
    "fit",
    [
        baseline("SciPy, one start", lambda *runs: scipy_surface(*runs).cost),
        ours(lambda *runs: fit_surface(*runs, resamples=0).objective),
    ],
)
def test_surface(benchmark, usual_runs, runs, fit):
    benchmark.group = f"Surface, {usual_runs[0]}"
    assert fit(*runs) == pytest.approx(scipy_surface(*runs).cost, rel=1e-8)
    benchmark(fit, *runs)


@pytest.mark.baseline("`chinchilla`, one start")
def test_surface_by_the_peer(benchmark, usual_runs, runs, tmp_path):
    pytest.importorskip("chinchilla")
    benchmark.group = f"Surface, {usual_runs[0]}"
    objective = benchmark.pedantic(peer_surface(*runs, tmp_path), rounds=5, warmup_rounds=1)
    assert objective == pytest.approx(fit_surface(*runs, resamples=0).objective, rel=1e-6)


@pytest.mark.baseline("SciPy")
def test_bootstrap_by_scipy(benchmark, usual_runs, runs, timed):
    benchmark.group = f"Surface, {usual_runs[0]}, 4,000 resamples"
    exponents = benchmark.pedantic(scipy_bootstrap, (*runs, 4000 if timed else 100))[1]
    low, high = fit_surface(*runs).intervals["a"]
    chance = (0.06 if timed else 0.3) * (high - low)  # the two draw different resamples
    assert np.quantile(exponents, [0.025, 0.975]) == pytest.approx([low, high], abs=chance)


def test_bootstrap(benchmark, usual_runs, runs):
    benchmark.group = f"Surface, {usual_runs[0]}, 4,000 resamples"
    fit = benchmark.pedantic(fit_surface, runs, rounds=20, warmup_rounds=1)
    assert fit.intervals["a"][0] < fit.a < fit.intervals["a"][1]


@pytest.mark.parametrize("rows", [24_000, pytest.param(240_000, marks=pytest.mark.unguarded)])
def test_surface_of_many_rows(benchmark, rows, timed):
    benchmark.group = f"Surface, {rows:,} rows"
    runs = tuple(scattered_runs(rows if timed else rows // 10).to_numpy().T.copy())
    fit = benchmark.pedantic(fit_surface, runs, {"resamples": 0}, rounds=5, warmup_rounds=1)
    assert fit.a == pytest.approx(0.28 / 0.62, abs=0.01)


@pytest.mark.benchmark(group="`fit_power_law`, 12 points × 4,000 floors")
@pytest.mark.parametrize("fit", [baseline("NumPy", numpy_power_law), ours(fit_power_law)])
def test_power_law(benchmark, losses, fit):
    assert fit_power_law(SIZES, losses[0]) == pytest.approx(numpy_power_law(SIZES, losses[0]), rel=1e-9)
    benchmark(fit, SIZES, losses[0])


@pytest.mark.baseline("NumPy")
@pytest.mark.benchmark(group="`fit_power_law`, 10,000 curves")
def test_many_power_laws_by_numpy(benchmark, losses):
    # A curve at a time: all at once would be an array of 3.8 GB, and no quicker.
    laws = benchmark.pedantic(lambda: [numpy_power_law(SIZES, loss) for loss in losses])
    np.testing.assert_allclose(np.transpose(fit_power_law(SIZES, losses)), laws, rtol=1e-9)


@pytest.mark.benchmark(group="`fit_power_law`, 10,000 curves")
def test_many_power_laws(benchmark, losses):
    laws = benchmark.pedantic(fit_power_law, (SIZES, losses), rounds=10, warmup_rounds=1)
    assert np.median(laws.E) == pytest.approx(1.8, abs=0.01)
