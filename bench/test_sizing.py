"""Dense sizing grids beside vectorised NumPy, and one `isoflop size` beside importing SciPy and pandas."""

import subprocess
import sys
from dataclasses import astuple
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from isoflop.core import PRESETS, chinchilla_loss, inference_aware_optimum, lifetime_optimum

E, A, B, ALPHA, BETA = astuple(PRESETS["chinchilla"])
LOSSES, DEMANDS, SIZES = np.linspace(1.9, 3.0, 300), np.logspace(9, 15, 300), np.logspace(7, 12, 2000)


def tokens_needed():
    gap = LOSSES[:, None] - E - A / SIZES**ALPHA
    with np.errstate(invalid="ignore"):
        return np.where(gap > 0, (B / gap) ** (1 / BETA), np.inf)


def numpy_at_once():
    """One 300 × 300 × 2,000 array: 1.4 GB."""
    D = tokens_needed()
    best = ((6 * SIZES * D)[:, None] + 2 * SIZES * DEMANDS[:, None]).argmin(axis=-1)
    return SIZES[best], np.take_along_axis(D, best, axis=1)


def numpy_in_cache():
    """The same search in slices that stay in the cache, which is faster."""
    D = tokens_needed()
    training, serving = 6 * SIZES * D, 2 * SIZES * DEMANDS[:, None]
    best, scratch = np.empty((300, 300), dtype=np.intp), np.empty((15, 2000))
    for start in range(0, 300, 15):
        for i, row in enumerate(training):
            np.add(row, serving[start : start + 15], out=scratch).argmin(
                axis=1, out=best[i, start : start + 15]
            )
    return SIZES[best], np.take_along_axis(D, best, axis=1)


def ours():
    return inference_aware_optimum(LOSSES[:, None], DEMANDS, SIZES)


@pytest.mark.benchmark(group="sizing: 300 losses × 300 demands × 2,000 sizes")
@pytest.mark.parametrize(("search", "rounds"), [(numpy_at_once, 4), (numpy_in_cache, 8), (ours, 200)])
def test_grid(benchmark, search, rounds):
    N, D = benchmark.pedantic(search, rounds=rounds, warmup_rounds=1)
    expected = numpy_in_cache()
    assert_array_equal(N, expected[0])
    assert_allclose(D, expected[1], rtol=1e-10)


@pytest.mark.benchmark(group="sizing: 1e7 queries")
@pytest.mark.parametrize("exact", [False, True], ids=["on the grid", "exact"])
def test_ten_million_losses_and_demands(benchmark, exact):
    losses, demands = np.linspace(1.9, 3.0, 4000)[:, None], np.logspace(9, 15, 2500)
    N, D = benchmark.pedantic(
        inference_aware_optimum, (losses, demands), {"exact": exact}, rounds=4, warmup_rounds=1
    )
    assert np.abs(chinchilla_loss(N[:, ::50], D[:, ::50]) - losses).max() < 1e-12


@pytest.mark.benchmark(group="sizing: 1e7 queries")
def test_ten_million_budgets_demands_and_laws(benchmark):
    alpha, beta = np.random.default_rng(0).normal([[ALPHA], [BETA]], 0.02, (2, 4000))
    budgets, demands = np.logspace(20, 26, 50)[:, None, None], np.logspace(9, 15, 50)[:, None]
    N, D = benchmark.pedantic(
        lifetime_optimum, (budgets, demands, A, B, alpha, beta), rounds=4, warmup_rounds=1
    )
    assert_allclose(N * (6 * D + 2 * demands) / budgets, 1, rtol=1e-12)


@pytest.mark.benchmark(group="sizing: one query, whole process")
@pytest.mark.parametrize(
    "command",
    [
        [sys.executable, "-c", "import scipy.optimize, pandas"],
        [Path(sys.executable).with_name("isoflop"), "size", "--loss", "2.2", "--inference-tokens", "10T"],
    ],
    ids=["import scipy and pandas", "isoflop size"],
)
def test_start_up(benchmark, command):
    done = benchmark.pedantic(subprocess.run, (command,), {"capture_output": True}, rounds=5, warmup_rounds=1)
    assert done.returncode == 0
