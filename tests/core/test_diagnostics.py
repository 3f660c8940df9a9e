import numpy as np
import pandas as pd
import pytest

from bench.public_tables import public_table
from isoflop.core import analyze
from isoflop.core.classic.results import Frontier, agreement
from isoflop.core.classic.surface import sensitivity, size_stability
from isoflop.core.models.flops import FlopCount
from tests.core.fits.examples import grid, sweep


def frame_of(N, D, loss):
    return pd.DataFrame({"params": N, "tokens": D, "loss": loss})


@pytest.mark.parametrize("noise", [0.0, 0.002])
def test_raised_losses_are_named(noise):
    N, D, loss = grid(noise)
    assert analyze(frame_of(N, D, loss), resamples=0).diagnostics.outliers == ()
    loss[[4, 13, 22]] *= 1.05
    analysis = analyze(frame_of(N, D, loss), resamples=0)
    assert {outlier.row for outlier in analysis.diagnostics.outliers} == {5, 14, 23}
    assert any(notice.code == "outliers" and "row 14 (+" in notice.message for notice in analysis.warnings)


def test_seeds_give_the_noise_floor():
    noise = analyze(sweep(noise=0.004, seeds=3), resamples=0).diagnostics.seed_noise
    assert (noise.spread, noise.cells) == (pytest.approx(0.004, rel=0.2), 35)
    assert analyze(sweep(), resamples=0).diagnostics.seed_noise is None


def test_the_backtest_holds_out_whole_budgets():
    test = analyze(sweep(noise=0.0), resamples=0).diagnostics.backtest
    assert (test.below, test.rows) == (3e19, 14)
    assert test.loss_error < 1e-8
    assert test.params == pytest.approx(test.params_from_all)


def test_small_runs_predict_chinchillas_losses_but_not_its_size(public):
    analysis = analyze(public_table(public, "chinchilla-240"), resamples=0)
    test = size_stability(analysis.runs, analysis.surface, below=1e20, flops=5.76e23)
    assert test.loss_error < 0.01
    assert (test.params, test.params_from_all) == pytest.approx((192e9, 73e9), rel=0.01)


def test_chinchillas_five_worst_rows_move_its_advice(public):
    analysis = analyze(public_table(public, "chinchilla"), resamples=0)
    found = sensitivity(analysis.runs, analysis.surface, flops=5.76e23)
    ratios = {variant.name: round(variant.tokens_per_param) for variant in found.variants}
    assert ratios["as fitted"] == 7
    assert ratios["without the 5 worst rows"] in (17, 18)


def test_the_cost_of_a_token_is_the_tables_own():
    frame = sweep()
    assert FlopCount.of_runs(frame)(1e9) == 6e9
    cost = FlopCount.of_runs(frame.assign(tokens=frame.flops / (12 * frame.params**0.95)))
    assert (cost.scale, cost.power) == pytest.approx((12, 0.95))


@pytest.mark.parametrize(
    ("other", "half_width", "agree"),
    [(0.55, 0.05, True), (0.6, 0.05, False), (0.51, 1e-6, True), (0.9, None, None)],
)
def test_agreement(other, half_width, agree):
    def line(a):
        intervals = {"a": tuple(a + half_width * np.array([-1, 1]))} if half_width else {}
        return Frontier(a=a, intercept=0.0, intervals=intervals)

    assert agreement({"isoflop": line(0.5), "surface": line(other)}).agree is agree
