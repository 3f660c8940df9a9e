from dataclasses import astuple

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import least_squares

from bench import coverage
from bench.fit_baselines import huber, scipy_many_starts
from bench.public_tables import public_table
from isoflop.core import InputError, Law, compute_optimal, fit_surface
from isoflop.core.models.flops import FlopCount
from tests.core.fits.examples import OPTIMA, TRUE, curves, grid, triple


def fit(*columns, **options):
    return fit_surface(*columns, resamples=0, **options)


@pytest.mark.parametrize(("copies", "unit"), [(1, 1), (50, 1), (1, 1e6), (200, 1)])
def test_noise_free_runs_give_their_law(copies, unit):
    N, D, loss = (np.tile(column, copies) for column in grid())
    law = fit(N / unit, D, loss).law
    assert astuple(law) == pytest.approx((1.8, 400 / unit**0.33, 1500, 0.33, 0.36), rel=1e-7)


@pytest.mark.parametrize("seed", range(20))
def test_any_law_is_recovered(seed):
    rng = np.random.default_rng(seed)
    alpha, beta = rng.uniform(0.08, 1.2, 2)
    law = Law(
        rng.uniform(0, 3), rng.uniform(0.1, 2) * 3e8**alpha, rng.uniform(0.1, 2) * 3e10**beta, alpha, beta
    )
    assert astuple(fit(*grid(law=law)).law) == pytest.approx(astuple(law), rel=1e-5, abs=1e-6)


@pytest.mark.parametrize("name", OPTIMA)
def test_public_tables_reach_their_optimum(public, name):
    *law, objective = OPTIMA[name]
    N, D, loss = triple(public_table(public, name).frame)
    found = fit(N, D, loss)
    assert found.objective == pytest.approx(objective, rel=2e-9, abs=1e-15)
    assert found.objective == pytest.approx(huber(np.log(found.law.loss(N, D) / loss)), rel=1e-9, abs=1e-15)
    assert astuple(found.law) == pytest.approx(law, rel=1e-3)
    assert found.on_bound == ()


@pytest.mark.parametrize("name", ["chinchilla", "gemstones", "llama3", "marin"])
def test_small_subsets_are_never_above_scipy(public, name):
    rng = np.random.default_rng(0)
    columns = triple(public_table(public, name).frame)
    for _ in range(2):
        rows = rng.choice(columns[0].size, rng.integers(15, 31), replace=False)
        subset = [column[rows] for column in columns]
        assert fit(*subset).objective <= scipy_many_starts(*subset, 6, rng) * (1 + 1e-8)


def test_a_long_table_is_polished_on_every_row():
    N, D, loss = grid(0.01, shape=(80, 70))
    found = fit(N, D, loss)
    assert found.objective <= scipy_many_starts(N, D, loss, 2, np.random.default_rng(0)) * (1 + 1e-9)


def test_three_raised_losses_barely_move_the_fit():
    N, D, loss = grid()
    loss[[4, 13, 22]] *= 1.05
    assert fit(N, D, loss).a == pytest.approx(TRUE.a, abs=0.002)


def test_losses_that_go_to_zero_have_their_floor_on_its_bound():
    N, D, loss = grid(law=Law(-1e-5, 400.0, 1500.0, 0.5, 0.45))
    found = fit(N, D, loss)
    assert (found.law.E, found.on_bound) == (0, ("E",))
    assert found.a == pytest.approx(0.45 / 0.95, abs=0.002)


def test_losses_that_rise_with_size_are_on_a_bound():
    N, D, _ = grid()
    assert {"A", "alpha"} & set(fit(N, D, 2 + 1500 / D**0.36 + 0.01 * np.log(N)).on_bound)


@pytest.mark.parametrize("objective", ["squared", "log-squared"])
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("floor", [None, 0.0, 1.7])
def test_options_reach_the_least_squares_optimum(objective, tied, floor):
    N, D, loss = grid(0.005)
    found = fit(N, D, loss, objective=objective, tied=tied, E=floor)

    def residuals(p):
        law = Law(p[0] if floor is None else floor, np.exp(p[1]), np.exp(p[2]), p[3], p[3] if tied else p[4])
        return law.loss(N, D) - loss if objective == "squared" else np.log(law.loss(N, D) / loss)

    reference = least_squares(residuals, [1.5, 5, 6, 0.3, 0.3], x_scale="jac", ftol=1e-14, xtol=1e-14)
    assert found.objective == pytest.approx(reference.cost, rel=1e-7)
    assert not tied or found.law.alpha == found.law.beta
    assert floor in (None, found.law.E)


def test_five_small_runs_predict_the_published_large_ones(public):
    runs = pd.read_csv(public / "overtraining.csv").rename(columns={"loss_c4_val": "loss"})
    multiplier = runs.chinchilla_multiplier
    small = (runs.model.str.startswith("d=") & (multiplier == 1)) | (
        runs.model.str.startswith("d=96") & (multiplier == 16)
    )
    law = fit(*triple(runs[small]), objective="squared", tied=True).law
    errors = np.abs(law.loss(runs.params, runs.tokens) / runs.loss - 1)
    assert errors[(runs.model == "open_lm_1b") & (multiplier == 32)].item() == pytest.approx(
        0.007103, abs=2e-6
    )
    assert errors[runs.model == "open_lm_7b"].item() == pytest.approx(0.007320, abs=2e-6)


def test_one_ratio_of_tokens_to_parameters_gives_no_confident_exponent():
    N = np.geomspace(1e7, 1e10, 12)
    found = fit_surface(N, 20 * N, TRUE.loss(N, 20 * N), resamples=50)
    assert not found.identified
    assert found.intervals["a"] == (0, 1)


def test_chinchillas_standard_errors_are_the_published_ones(public):
    found = fit_surface(*triple(public_table(public, "chinchilla-240").frame))
    errors = [found.samples[name].std() for name in ("E", "alpha", "beta")] + [Law(**found.samples).a.std()]
    assert errors == pytest.approx([0.0257, 0.0154, 0.0206, 0.020], rel=0.08)


@pytest.mark.parametrize(
    ("design", "pattern"),
    [
        (coverage.three_by_five(), "equal"),
        (coverage.nine_by_eight(), "by size"),
        (coverage.ladder(), "correlated"),
    ],
)
def test_intervals_cover_without_being_wide(design, pattern):
    covered, width = coverage.simulate("surface", design, 0.01, pattern, trials=200, resamples=150)
    assert 0.9 <= covered <= 0.99
    assert 0.8 < width < 1.5


@pytest.mark.parametrize("shape", [(6, 5), (10, 8)])
def test_resamples_follow_the_seed_and_not_the_threads(monkeypatch, shape):
    def samples(threads, seed):
        monkeypatch.setenv("NUMBA_NUM_THREADS", str(threads))
        return fit_surface(*grid(0.01, shape=shape), resamples=1500, seed=seed).samples["alpha"]

    assert np.array_equal(samples(1, 0), samples(3, 0))
    assert not np.array_equal(samples(1, 0), samples(1, 1))


def test_the_table_chooses_what_is_resampled():
    def resampling(*columns, **options):
        found = fit_surface(*columns, resamples=20, **options)
        assert bool(found.intervals) == (found.resampling is not None)
        return found.resampling

    assert resampling(*grid(0.01)) == resampling(*grid(0.01), groups=range(30)) == "noise"
    assert resampling(*grid(0.01, shape=(10, 8))) == "rows"
    assert resampling(*triple(curves(8)), groups=curves(8).run) == "runs"
    assert resampling(*triple(curves(4)), groups=curves(4).run) is None
    assert resampling(*(column[::7] for column in grid(0.01))) is None


def test_predictions_have_intervals():
    found = fit_surface(*grid(0.003), resamples=500)
    low, high = found.loss_interval([1e11, 1e12], 1e13)
    assert np.all((low < TRUE.loss([1e11, 1e12], 1e13)) & (TRUE.loss([1e11, 1e12], 1e13) < high))
    low, high = found.frontier().params_interval(1e24)
    assert low < compute_optimal(1e24, *astuple(TRUE)[1:])[0] < high
    with pytest.raises(InputError, match="no resamples"):
        fit(*grid()).loss_interval(1e9, 1e9)


@pytest.mark.parametrize(
    "cost", [FlopCount(), FlopCount(0, 20.0, 0.9), FlopCount(6, 1e10, 0), FlopCount(6, 3e3, 0.6)]
)
def test_the_frontier_is_the_best_size_at_the_tables_own_cost(cost):
    sizes = np.geomspace(1e7, 1e12, 200_000)
    best = sizes[TRUE.loss(sizes, 1e21 / cost(sizes)).argmin()]
    assert fit(*grid()).frontier(cost).params(1e21) == pytest.approx(best, rel=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"loss": np.r_[np.nan, np.ones(29)]}, "loss must be a finite number above zero.*position 0"),
        ({"N": -np.ones(30)}, "N must be a finite number above zero"),
        ({"D": np.ones(29)}, "one value a run"),
        ({"N": ["big"] * 30}, "must be numbers"),
        ({"N": [1, 2], "D": [3, 4], "loss": [2, 1]}, "5 free constants"),
        ({"N": [], "D": [], "loss": []}, "no runs"),
        ({"N": np.geomspace(1, 1e200, 30)}, "orders of magnitude"),
        ({"groups": [1, 2]}, "one label"),
        ({"resamples": -1}, "resamples"),
        ({"seed": -1}, "seed"),
        ({"objective": "l1"}, "huber, squared"),
        ({"E": 9.0}, "below the lowest loss"),
    ],
)
def test_bad_input_names_its_cause(change, message):
    with pytest.raises(InputError, match=message):
        fit_surface(**dict(zip(("N", "D", "loss"), grid(), strict=True)) | change)
