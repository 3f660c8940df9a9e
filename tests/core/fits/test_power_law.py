import numpy as np
import pytest

from bench.fit_baselines import numpy_power_law
from isoflop.core import InputError, fit_power_law
from isoflop.core.classic.surface import fit_trend

N = np.geomspace(1e6, 1e10, 12)
C = np.geomspace(1e15, 1e22, 8)


def noisy(seed, noise=0.002):
    return (1.8 + 400 * N**-0.34) * (1 + noise * np.random.default_rng(seed).standard_normal(12))


@pytest.mark.parametrize("seed", range(5))
def test_twelve_noisy_points(seed):
    E, _, alpha = fit_power_law(N, noisy(seed))
    assert (E, alpha) == (pytest.approx(1.8, abs=0.1), pytest.approx(0.34, abs=0.04))


def test_loss_against_compute():
    assert fit_power_law(C, 1.5 + 60 * C**-0.1) == pytest.approx((1.5, 60, 0.1), rel=1e-3)


def test_losses_that_go_to_zero():
    assert fit_power_law(N, 400 * N**-0.5) == pytest.approx((0, 400, 0.5))


@pytest.mark.parametrize("n_grid", [1, 2, 17, 300, 4000, 30_000])
def test_the_floor_is_the_one_that_trying_them_all_finds(n_grid):
    rng = np.random.default_rng(n_grid)
    for _ in range(40 if n_grid > 4000 else 150):
        x = np.exp(rng.uniform(0, 12, rng.integers(4, 20)))
        noise = 10 ** rng.uniform(-4, -0.5) * rng.standard_normal(x.size)
        loss = (rng.uniform(0, 3) + 5 * x ** -rng.uniform(0.05, 1)) * np.exp(noise)
        assert fit_power_law(x, loss, n_grid) == pytest.approx(numpy_power_law(x, loss, n_grid), rel=1e-8)


def test_many_curves_in_one_call():
    losses = np.array([noisy(seed) for seed in range(1200)]).reshape(3, 400, 12)
    sizes = N.copy()
    laws = np.array(fit_power_law(sizes, losses))
    assert laws.shape == (3, 3, 400)
    assert laws[:, 2, 399].tolist() == list(fit_power_law(N, losses[2, 399]))
    assert np.array_equal(sizes, N)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (([1, 2], [2, 1]), "three points"),
        (([1, 1, 2, 2], [4, 3, 2, 1]), "three different values"),
        (([1, 2, 3], [2, np.nan, 1]), "L must be a finite"),
        (([0, 2, 3], [3, 2, 1]), "N must be a finite"),
        (([1, 2, 3], [3, 2, 1, 1]), "one of each"),
        (([1, 2, 3], [3, 2, 1], 0), "n_grid"),
    ],
)
def test_bad_input_names_its_cause(args, message):
    with pytest.raises(InputError, match=message):
        fit_power_law(*args)


def test_a_trend_is_exact_without_noise():
    trend = fit_trend(C, 1.5 + 60 * C**-0.1, resamples=0)
    assert (trend.E, trend.A, trend.alpha) == pytest.approx((1.5, 60, 0.1), rel=1e-8)


def test_a_trends_floor_does_not_sink_under_noise_and_its_intervals_cover():
    trends = [fit_trend(N, noisy(seed, 0.02), resamples=200, seed=seed) for seed in range(100)]
    assert np.median([trend.E for trend in trends]) == pytest.approx(1.8, abs=0.03)
    assert 88 <= sum(trend.intervals["E"][0] < 1.8 < trend.intervals["E"][1] for trend in trends) <= 99
    low, high = trends[0].loss_interval(1e11)
    assert low < trends[0].loss(1e11) < high
