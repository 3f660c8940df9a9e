import subprocess
import sys
import tracemalloc
from dataclasses import astuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from isoflop.core import (
    PRESETS,
    chinchilla_loss,
    compute_optimal,
    compute_optimal_search,
    inference_aware_optimum,
    lifetime_optimum,
)
from isoflop.core.sizing.closed_forms import DENSE

CHINCHILLA = astuple(PRESETS["chinchilla"])
# Either side of the switch from NumPy to compiled code.
both_solvers = pytest.mark.parametrize("count", [3000, 5 * DENSE + 7])


def random_laws(count, seed=0):
    rng = np.random.default_rng(seed)
    A, B = 10 ** rng.uniform(0, 5, (2, count))
    alpha, beta = 10 ** rng.uniform(-1, 0.4, (2, count))
    return rng, (rng.uniform(0, 3, count), A, B, alpha, beta)


def try_every_size(loss, served, grid, E, A, B, alpha, beta):
    gap = loss - E - A / grid**alpha
    D = (B / gap[gap > 0]) ** (1 / beta)
    best = np.argmin(grid[gap > 0] * (6 * D + 2 * served))
    return grid[gap > 0][best], D[best]


@pytest.mark.parametrize(
    ("C", "expected"),
    [(1e20, (6.4486e8, 2.5846e10)), (1e22, (5.1605e9, 3.2297e11)), (5.76e23, (3.2190e10, 2.9823e12))],
)
def test_compute_optimal_worked_numbers(C, expected):
    N, D = compute_optimal(C)
    assert isinstance(N, float)
    assert_allclose((N, D), expected, rtol=5e-5)
    assert_allclose(6 * N * D, C, rtol=1e-14)


@pytest.mark.parametrize("law", PRESETS.values())
def test_compute_optimal_matches_its_search(law):
    budgets = np.geomspace(1e9, 1e32, 12).reshape(3, 4)
    constants = astuple(law)[1:]
    assert_allclose(
        compute_optimal(budgets, *constants), compute_optimal_search(budgets, *constants), rtol=3e-3
    )


def test_equal_exponents_keep_tokens_per_parameter_fixed():
    N, D = compute_optimal(np.geomspace(1e15, 1e27, 5), alpha=0.3, beta=0.3)
    assert_allclose(D / N, D[0] / N[0], rtol=1e-12)


@pytest.mark.parametrize(
    ("served", "on_grid", "exact"),
    [
        (0, (3.5381e9, 2.0433e11), (3.5389e9, 2.0429e11)),
        (1e12, (1.7323e9, 5.1100e11), (1.7292e9, 5.1249e11)),
        (1e13, (9.6826e8, 1.7972e12), (9.6844e8, 1.7963e12)),
        (1e14, (6.4700e8, 8.1701e12), (6.4535e8, 8.2753e12)),
    ],
)
def test_inference_aware_worked_numbers(served, on_grid, exact):
    assert_allclose(inference_aware_optimum(2.2, served), on_grid, rtol=5e-5)
    assert_allclose(inference_aware_optimum(2.2, served, exact=True), exact, rtol=5e-5)
    assert_allclose(chinchilla_loss(*inference_aware_optimum(2.2, served)), 2.2, rtol=1e-13)


@pytest.mark.parametrize("loss", [1.70, 9.0])
def test_the_search_goes_past_the_default_grid(loss):
    N, D = inference_aware_optimum(loss, 1e12)
    assert not 1e7 <= N <= 1e12
    expected = try_every_size(loss, 1e12, np.geomspace(1e2, 1e17, 200_000), *CHINCHILLA)
    assert_allclose(N, expected[0], rtol=2e-4)
    assert_allclose(chinchilla_loss(N, D), loss, rtol=1e-12)


@both_solvers
def test_exact_answers_are_optimal_under_any_law(count):
    rng, (E, A, B, alpha, beta) = random_laws(count)
    served = 10 ** rng.uniform(0, 25, count) * (rng.random(count) > 0.1)
    loss, budget = E + 10 ** rng.uniform(-2, 1, count), 10 ** rng.uniform(6, 35, count)
    cheapest = inference_aware_optimum(loss, served, None, E, A, B, alpha, beta, exact=True)
    best = lifetime_optimum(budget, served, A, B, alpha, beta)
    assert_allclose(chinchilla_loss(*cheapest, E, A, B, alpha, beta), loss, rtol=1e-11)
    assert_allclose(best[0] * (6 * best[1] + 2 * served), budget, rtol=1e-12)
    for N, D in (cheapest, best):
        # A FLOP spent on parameters buys as much as one spent on tokens.
        assert_allclose(alpha * A / N**alpha, beta * B / D**beta * (1 + served / (3 * D)), rtol=1e-10)


@both_solvers
@pytest.mark.parametrize(
    "grid",
    [
        np.logspace(7, 12, 2000),
        np.linspace(1e12, 1e8, 301),
        np.array([7e10, 1e9, 7e9, 1e9]),
        np.array([7e10]),
    ],
    ids=["log-spaced", "falling", "unsorted", "single"],
)
def test_a_grid_gives_what_trying_every_size_gives(count, grid):
    rng = np.random.default_rng(1)
    loss, served = rng.uniform(1.85, 6, count), 10 ** rng.uniform(6, 17, count)
    alpha = rng.uniform(0.33, 0.4, count)
    N, D = inference_aware_optimum(loss, served, grid, alpha=alpha)
    picks = rng.integers(count, size=400)
    expected = np.array(
        [try_every_size(loss[i], served[i], grid, *CHINCHILLA[:3], alpha[i], 0.28) for i in picks]
    )
    assert_array_equal(N[picks], expected[:, 0])
    assert_allclose(D[picks], expected[:, 1], rtol=1e-9)


def test_axes_come_in_any_order_and_either_solver_agrees():
    loss, served, beta = np.linspace(1.9, 3, 50), np.geomspace(1e9, 1e15, 60), np.linspace(0.25, 0.35, 40)
    whole = inference_aware_optimum(loss[:, None, None], served[:, None], beta=beta)
    turned = inference_aware_optimum(loss[::-1], served[:, None, None], beta=beta[:, None])
    assert_allclose(np.transpose(turned, (0, 3, 1, 2))[:, ::-1], whole, rtol=1e-12)
    few = inference_aware_optimum(loss[:, None], served, beta=beta[7])
    assert_allclose(np.array(whole)[..., 7], few, rtol=1e-10)
    assert inference_aware_optimum(np.empty((0, 3)), 1e9)[0].shape == (0, 3)


def test_a_dense_grid_needs_memory_for_its_answers_only(monkeypatch):
    monkeypatch.setenv("NUMBA_NUM_THREADS", "2")
    loss, served = np.linspace(1.9, 3, 1500)[:, None], np.geomspace(1e9, 1e15, 1500)
    inference_aware_optimum(loss[:50], served)
    tracemalloc.start()
    N, D = inference_aware_optimum(loss, served)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < N.nbytes + D.nbytes + 8e6


@both_solvers
def test_unreachable_targets_name_the_floor(count):
    with pytest.raises(ValueError, match=r"loss of 1\.69: the floor under this law is 1\.69"):
        inference_aware_optimum(np.linspace(3, 1.69, count), 0)
    with pytest.raises(ValueError, match=r"the largest, 1e\+08, stops at 2\.464"):
        inference_aware_optimum(np.linspace(3, 2.2, count), 0, [1e7, 1e8])


@pytest.mark.parametrize(
    "call",
    [
        lambda: compute_optimal(0),
        lambda: compute_optimal([1e20, np.nan]),
        lambda: compute_optimal(1e20, alpha=-0.3),
        lambda: inference_aware_optimum(2.2, -1),
        lambda: inference_aware_optimum(2.2, np.inf),
        lambda: inference_aware_optimum(2.2, 0, []),
        lambda: inference_aware_optimum(2.2, 0, [1e9, np.nan]),
        lambda: inference_aware_optimum(2.2, 0, [1e10], exact=True),
    ],
)
def test_bad_arguments_are_refused(call):
    with pytest.raises(ValueError):
        call()


def test_one_answer_loads_no_heavy_library():
    code = (
        "import sys; from isoflop.core import size_model; size_model(loss=2.2).to_dict();"
        "print({'numba', 'pandas', 'torch', 'matplotlib'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
