"""Dense sizing grids beside vectorised NumPy."""

from dataclasses import astuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from bench.cases import baseline, ours
from isoflop.core import PRESETS, chinchilla_loss, inference_aware_optimum, lifetime_optimum, size_model

E, A, B, ALPHA, BETA = astuple(PRESETS["chinchilla"])
DEMANDS, SIZES = np.logspace(9, 15, 300), np.logspace(7, 12, 2000)


def tokens_needed(losses):
    gap = losses[:, None] - E - A / SIZES**ALPHA
    with np.errstate(invalid="ignore"):
        return np.where(gap > 0, (B / gap) ** (1 / BETA), np.inf)


def numpy_at_once(losses):
    """One 300 × 300 × 2,000 array: 1.4 GB."""
    D = tokens_needed(losses)
    best = ((6 * SIZES * D)[:, None] + 2 * SIZES * DEMANDS[:, None]).argmin(axis=-1)
    return SIZES[best], np.take_along_axis(D, best, axis=1)


def numpy_in_cache(losses):
    """The same search in slices that stay in the cache, which is faster."""
    D = tokens_needed(losses)
    training, serving = 6 * SIZES * D, 2 * SIZES * DEMANDS[:, None]
    best, scratch = np.empty((len(losses), 300), dtype=np.intp), np.empty((15, 2000))
    for start in range(0, 300, 15):
        for i, row in enumerate(training):
            np.add(row, serving[start : start + 15], out=scratch).argmin(
                axis=1, out=best[i, start : start + 15]
            )
    return SIZES[best], np.take_along_axis(D, best, axis=1)


def by_isoflop(losses):
    return inference_aware_optimum(losses[:, None], DEMANDS, SIZES)


@pytest.mark.benchmark(group="Sizing, 300 losses × 300 demands × 2,000 sizes")
@pytest.mark.parametrize(
    ("search", "rounds"),
    [
        baseline("NumPy, one array", numpy_at_once, 4),
        baseline("NumPy, in slices that fit the cache", numpy_in_cache, 8),
        ours(by_isoflop, 200),
    ],
)
def test_grid(benchmark, search, rounds, timed):
    losses = np.linspace(1.9, 3.0, 300 if timed else 10)
    N, D = benchmark.pedantic(search, (losses,), rounds=rounds, warmup_rounds=1)
    expected = numpy_in_cache(losses)
    assert_array_equal(N, expected[0])
    assert_allclose(D, expected[1], rtol=1e-10)


@pytest.mark.benchmark(group="Sizing, 4,000 losses × 2,500 demands")
@pytest.mark.parametrize(
    "exact",
    [pytest.param(False, id="on the grid", marks=pytest.mark.unguarded), pytest.param(True, id="exact")],
)
def test_ten_million_losses_and_demands(benchmark, exact, timed):
    losses, demands = np.linspace(1.9, 3.0, 4000 if timed else 40)[:, None], np.logspace(9, 15, 2500)
    N, D = benchmark.pedantic(
        inference_aware_optimum, (losses, demands), {"exact": exact}, rounds=4, warmup_rounds=1
    )
    assert np.abs(chinchilla_loss(N[:, ::50], D[:, ::50]) - losses).max() < 1e-12


@pytest.mark.benchmark(group="Sizing, 50 budgets × 50 demands × 4,000 laws")
def test_ten_million_budgets_demands_and_laws(benchmark, timed):
    alpha, beta = np.random.default_rng(0).normal([[ALPHA], [BETA]], 0.02, (2, 4000 if timed else 40))
    budgets, demands = np.logspace(20, 26, 50)[:, None, None], np.logspace(9, 15, 50)[:, None]
    N, D = benchmark.pedantic(
        lifetime_optimum, (budgets, demands, A, B, alpha, beta), rounds=4, warmup_rounds=1
    )
    assert_allclose(N * (6 * D + 2 * demands) / budgets, 1, rtol=1e-12)


@pytest.mark.benchmark(group="Sizing, 1,000 budgets × 1,000 largest sizes")
def test_a_million_limited_answers(benchmark, timed):
    budgets, limits = np.logspace(20, 26, 1000 if timed else 30)[:, None], np.logspace(9, 12, 1000)
    asked = {"compute": budgets, "max_params": limits}
    found = benchmark.pedantic(size_model, kwargs=asked, rounds=4, warmup_rounds=1)
    assert_allclose(found.params, np.minimum(size_model(compute=budgets).params, limits), rtol=1e-9)


@pytest.mark.benchmark(group="Sizing, 90 budgets × 100 demands, within 80 GB")
@pytest.mark.parametrize("max_memory", [baseline("no limit", None), ours(80)])
def test_a_grid_under_a_memory_limit(benchmark, max_memory):
    if max_memory:
        benchmark.extra_info["target:"] = "1.5× as long"
    asked = {"compute": np.logspace(20, 26, 90)[:, None], "inference_tokens": np.logspace(9, 15, 100)}
    found = benchmark.pedantic(
        size_model, kwargs=asked | {"max_memory": max_memory}, rounds=50, warmup_rounds=1
    )
    assert (found.params.max() < 40e9) == bool(max_memory)  # at two bytes a parameter
