import numpy as np
import pandas as pd
import pytest
from scipy.interpolate import Akima1DInterpolator

from bench import coverage
from bench.public_tables import public_table
from isoflop.core import InputError, find_valley, find_valleys, fit_isoflop
from isoflop.core.classic.valleys import locate
from isoflop.core.runs import group_budgets
from tests.core.fits.examples import TRUE, sweep

PORIAN = {
    "rw-base-long-kaplan-kaplan-train": 0.835,
    "rw-base-long-kaplan-standard-val": 0.706,
    "rw-base-short-kaplan-standard-val": 0.602,
    "rw-base-short-chinchilla-standard-val": 0.571,
    "rw-tuned-short-const-standard-val": 0.497,
}
METHODS = ["local", "parabola", "spline"]


def fit(frame, resamples=0, **options):
    return fit_isoflop(frame.flops, frame.params, frame.loss, resamples=resamples, **options)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("N", "loss", "extend"),
    [
        ([1e6, 2e6, 4e6, 8e6], [3.00, 2.80, 2.65, 2.55], "larger"),
        ([1e6, 2e6, 4e6, 8e6], [3.00, 2.60, 2.50, 2.49], "larger"),  # though a parabola turns inside
        ([1e6, 2e6, 4e6, 8e6], [2.5, 2.9, 3.0, 2.8], "smaller"),  # concave
        ([1e6, 2e6], [3.0, 2.8], "larger"),
        ([1e6, 2e6, 4e6], [3.0, 2.8, 2.8], "larger"),
        ([1e6, 1e6], [3.0, 2.9], "both"),
        ([1.0e6, 1.15e6, 1.3e6], [3.0, 2.9, 3.0], "both"),  # too narrow to be a valley
        ([1.0e6, 1.01e6, 4e6], [3.0, 2.9, 3.0], "smaller"),
    ],
)
def test_an_unbracketed_valley_says_where_to_look(N, loss, extend, method):
    valley = find_valley(N, loss, method=method)
    assert (valley.bracketed, valley.extend) == (False, extend)
    assert valley.params in N


def test_a_parabola_gives_its_vertex_whatever_the_order():
    N = np.array([8e6, 1e6, 16e6, 2e6, 4e6])
    valley = find_valley(N, 2 * np.exp(0.03 * np.log(N / 3e6) ** 2))
    assert (valley.params, valley.loss) == pytest.approx((3e6, 2))
    assert valley.sizes == tuple(sorted(N))


def test_seeds_are_averaged_and_never_minimised_over():
    valley = find_valley([1, 2, 2, 4], [3.0, 2.0, 2.88, 3.0])
    assert (valley.params, valley.loss) == pytest.approx((2, 2.4))


@pytest.mark.parametrize("seed", range(5))
def test_a_ragged_valley_keeps_its_bottom_among_its_sizes(seed):
    rng = np.random.default_rng(seed)
    for _ in range(100):
        N, loss = np.exp(rng.uniform(5, 12, (2, rng.integers(3, 12)))) ** [[1], [0.1]]
        valley = find_valley(N, loss)
        assert valley.bracketed == (
            1.1 * N.min() < N[loss.argmin()] < N.max() / 1.1 and N.max() > 1.5 * N.min()
        )
        assert N.min() * 0.999 <= valley.params <= N.max() * 1.001


@pytest.mark.parametrize("seed", range(10))
def test_the_spline_is_akimas(seed):
    rng = np.random.default_rng(seed)
    x = np.linspace(-2, 2, rng.integers(4, 10)) + 0.2
    y = 0.1 * x**2 + 0.01 * rng.standard_normal(x.size)
    dense = np.linspace(x[0], x[-1], 100_001)
    valley = find_valley(np.exp(x), np.exp(y), method="spline")
    assert np.log(valley.params) == pytest.approx(dense[Akima1DInterpolator(x, y)(dense).argmin()], abs=1e-4)


def test_measured_flops_fall_into_budgets():
    groups = group_budgets(np.array([1.5e15, 0.98e15, 2.4e15, 1.00e15, 1.03e15]))
    assert [rows.tolist() for rows in groups] == [[1, 3, 4], [0], [2]]


def test_a_little_extra_compute_does_not_move_the_bottom():
    exact = sweep(noise=0.0)
    C = exact.flops * np.resize(np.geomspace(0.95, 1.05, 7), 35)
    measured = exact.assign(flops=C, loss=TRUE.loss(exact.params, C / (6 * exact.params)))
    assert fit(measured).params(1e19) == pytest.approx(fit(exact).params(1e19), rel=0.015)


def test_a_ladder_is_no_sweep(public):
    with pytest.raises(InputError, match="needs two budgets"):
        fit(public_table(public, "gemstones").frame.query("tokens > 3.45e11"))


def test_scattered_runs_do_not_chain_two_budgets_together():
    C = np.r_[np.full(6, 1e15), np.geomspace(1.1e15, 2.8e15, 12), np.full(6, 3e15)]
    groups = group_budgets(C)
    assert sorted(np.concatenate(groups)) == list(range(C.size))
    assert all(C[rows].max() / C[rows].min() < 1.17 for rows in groups)
    assert set(range(6)) <= set(groups[0])


@pytest.mark.parametrize(("method", "error"), [("local", 0.0), ("parabola", -0.029), ("spline", 0.008)])
def test_off_centre_sizes_without_noise(method, error):
    design = coverage.three_by_five(0.6)
    found = fit_isoflop(design.C, design.N, coverage.LAW.loss(design.N, design.D), method=method, resamples=0)
    assert found.a - coverage.LAW.a == pytest.approx(error, abs=0.002)


@pytest.mark.parametrize(("method", "tolerance"), [("local", 0.035), ("spline", 0.01)])
def test_porians_five_exponents(public, method, tolerance):
    runs = pd.read_csv(public / "porian.csv").rename(columns={"n": "params"})
    found = {name: fit(rows, method=method).a for name, rows in runs.groupby("experiment")}
    assert found == pytest.approx(PORIAN, abs=tolerance)


def test_the_textbook_parabola_gives_the_published_figures(public):
    llama = fit(public_table(public, "llama3").frame, method="parabola")
    assert (np.exp(-llama.intercept) / 6, llama.b) == pytest.approx((0.299355, 0.536779), abs=1e-6)
    assert fit(public_table(public, "cs336").frame, method="parabola").a == pytest.approx(0.514579, abs=1e-6)


@pytest.mark.parametrize("design", [coverage.three_by_five(), coverage.nine_by_eight(10)])
def test_the_default_is_about_as_steady_as_the_textbook(design):
    assert coverage.error_ratio(design, 0.002, trials=200) < 1.3


@pytest.mark.parametrize("design", [coverage.three_by_five(), coverage.nine_by_eight()])
def test_intervals_cover_without_being_wide(design):
    covered, width = coverage.simulate("IsoFLOP", design, 0.01, "equal", trials=300)
    assert 0.91 <= covered <= 0.985
    assert 0.8 < width < 1.5


def test_bottoms_that_wander_widen_the_interval():
    calm = sweep(noise=0.0002)
    wandering = calm.assign(params=calm.params * np.repeat([1, 1.3, 0.8, 1.25, 0.9], 7))
    narrow, wide = (np.ptp(fit(frame, 1000).intervals["a"]) for frame in (calm, wandering))
    assert wide > 0.15 > 10 * narrow


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("resampling", ["noise", "runs"])
def test_every_method_has_seeded_intervals(method, resampling):
    found, again = (fit(sweep(seeds=2), 300, method=method, resampling=resampling) for _ in range(2))
    low, high = found.intervals["a"]
    assert low < TRUE.a < high < low + 0.3
    assert found.intervals == again.intervals
    assert all(valley.interval[0] < valley.params < valley.interval[1] for valley in found.budgets)


def test_an_unbracketed_budget_is_listed_and_left_out():
    frame = sweep()
    short = fit(frame.iloc[:-4])
    assert [valley.bracketed for valley in short.budgets] == [True] * 4 + [False]
    assert short.a == fit(frame.iloc[:-7]).a


def test_a_threshold_leaves_out_saturated_budgets():
    frame = sweep()
    threshold = frame.loss.iloc[-7:].max() + 1e-6
    assert fit(frame, min_loss=threshold).a == fit(frame[frame.loss >= threshold]).a != fit(frame).a


def test_with_nothing_to_measure_the_noise_by_there_is_no_interval():
    found = fit(sweep().iloc[[1, 3, 5, 8, 10, 12]], 100)
    assert (found.intervals, found.resampling) == ({}, None)


def test_one_valley_is_no_exponent():
    frame = sweep(budgets=[1e18])
    assert find_valleys(frame.flops, frame.params, frame.loss)[0].bracketed
    with pytest.raises(InputError, match="needs two budgets"):
        fit(frame)


@pytest.mark.parametrize("method", ["local", "parabola", "spline"])
def test_one_interpreted_line_equals_many_compiled_ones(method):
    rng, sizes = np.random.default_rng(0), np.geomspace(1e6, 1e8, 7)
    heights = 0.02 * np.log(sizes / 1e7) ** 2 + 0.03 * rng.standard_normal((200, 7))
    counts = np.maximum(rng.integers(3, size=heights.shape), np.eye(7)[3])
    singly = [locate(sizes, h[None], c[None], method, 0.04)[0] for h, c in zip(heights, counts, strict=True)]
    np.testing.assert_allclose(singly, locate(sizes, heights, counts, method, 0.04), rtol=1e-9, atol=1e-12)
