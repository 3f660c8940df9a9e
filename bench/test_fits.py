"""The fits beside SciPy and NumPy, on the same work and with the same answers."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from bench.fit_baselines import numpy_power_law, scipy_bootstrap, scipy_surface
from isoflop.core import chinchilla_loss, fit_power_law, fit_surface, read_runs
from tests.conftest import PUBLIC_TABLES

CHINCHILLA = PUBLIC_TABLES / "chinchilla.csv"
OPTIMUM = 1.018274018e-3
SIZES = np.geomspace(1e6, 1e10, 12)

needs_chinchilla = pytest.mark.skipif(not CHINCHILLA.exists(), reason="needs the public run tables")


@pytest.fixture(scope="module")
def runs():
    frame = read_runs(CHINCHILLA, max_loss=3.44).frame
    return tuple(frame[name].to_numpy() for name in ("params", "tokens", "loss"))


@pytest.fixture(scope="module")
def losses():
    noise = np.random.default_rng(0).standard_normal((10_000, 12))
    return (1.8 + 400 * SIZES**-0.34) * (1 + 0.002 * noise)


@needs_chinchilla
@pytest.mark.benchmark(group="surface, 240 rows")
@pytest.mark.parametrize("by", ["scipy", "isoflop"])
def test_surface(benchmark, runs, by):
    def fit():
        return scipy_surface(*runs).cost if by == "scipy" else fit_surface(*runs, resamples=0).objective

    fit()
    assert benchmark(fit) == pytest.approx(OPTIMUM, rel=1e-8)


@needs_chinchilla
@pytest.mark.benchmark(group="surface, 240 rows, 4,000 resamples")
@pytest.mark.parametrize("by", ["scipy", "isoflop"])
def test_bootstrap(benchmark, runs, by):
    if by == "scipy":
        exponents = benchmark.pedantic(scipy_bootstrap, (*runs, 4000), rounds=1)[1]
        interval = np.quantile(exponents, [0.025, 0.975])
    else:
        interval = benchmark.pedantic(fit_surface, runs, rounds=20, warmup_rounds=1).intervals["a"]
    assert interval == pytest.approx([0.483, 0.557], abs=0.004)


@pytest.mark.benchmark(group="power law, 12 points × 4,000 floors")
@pytest.mark.parametrize("fit", [numpy_power_law, fit_power_law])
def test_power_law(benchmark, losses, fit):
    assert fit_power_law(SIZES, losses[0]) == pytest.approx(numpy_power_law(SIZES, losses[0]), rel=1e-9)
    benchmark(fit, SIZES, losses[0])


@pytest.mark.benchmark(group="power law, 10,000 curves")
def test_many_power_laws_numpy(benchmark, losses):
    # A curve at a time: all at once would be an array of 3.8 GB, and no quicker.
    laws = benchmark.pedantic(lambda: [numpy_power_law(SIZES, loss) for loss in losses], rounds=1)
    np.testing.assert_allclose(np.transpose(fit_power_law(SIZES, losses)), laws, rtol=1e-9)


@pytest.mark.benchmark(group="power law, 10,000 curves")
def test_many_power_laws_isoflop(benchmark, losses):
    laws = benchmark.pedantic(fit_power_law, (SIZES, losses), rounds=10, warmup_rounds=1)
    assert np.median(laws.E) == pytest.approx(1.8, abs=0.01)


@needs_chinchilla
@pytest.mark.benchmark(group="whole process")
@pytest.mark.parametrize("what", ["import scipy and pandas", "isoflop fit"])
def test_command(benchmark, what):
    command = [sys.executable, "-c", "import scipy.optimize, pandas; print('imported')"]
    if what == "isoflop fit":
        command = [Path(sys.executable).with_name("isoflop"), "fit", CHINCHILLA, "--max-loss", "3.44"]
    options = {"capture_output": True, "text": True, "check": True}
    done = benchmark.pedantic(subprocess.run, (command,), options, rounds=5, warmup_rounds=1)
    assert ("1.018274018e-03" if what == "isoflop fit" else "imported") in done.stdout


@pytest.mark.benchmark(group="surface, by rows")
@pytest.mark.parametrize("rows", [240, 24_000, 240_000])
def test_rows(benchmark, rows):
    rng = np.random.default_rng(0)
    N, D = 10 ** rng.uniform(7, 10, rows), 10 ** rng.uniform(9, 12, rows)
    loss = chinchilla_loss(N, D) * np.exp(0.005 * rng.standard_normal(rows))
    fit = benchmark.pedantic(fit_surface, (N, D, loss), {"resamples": 0}, rounds=5, warmup_rounds=1)
    assert fit.a == pytest.approx(0.28 / 0.62, abs=0.01)
