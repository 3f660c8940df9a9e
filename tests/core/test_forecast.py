import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from bench import forecasts
from isoflop.core import (
    CoupledLaw,
    InputError,
    advise,
    analyze,
    compare,
    fit_coupled,
    load_analysis,
    read_runs,
    size_model,
)
from tests.core.fits.examples import TRUE, grid, sweep

COUPLED = CoupledLaw(1.2, 3e3, 2e4, 0.36, 0.4, 0.6)


def frame_of(N, D, loss):
    return pd.DataFrame({"params": N, "tokens": D, "loss": loss})


def ladder(ratio=20):
    N = np.geomspace(2e7, 2e9, 8)
    return frame_of(N, ratio * N, 1.5 + 60 * (6 * ratio * N**2) ** -0.1)


@pytest.fixture(scope="module")
def noisy():
    return analyze(sweep(noise=0.003).assign(run=[f"run-{i}" for i in range(35)]), resamples=400)


@pytest.mark.parametrize("law", [TRUE, COUPLED])
def test_exact_runs_overrule_the_priors(law):
    analysis = analyze(frame_of(*grid(law=law)), resamples=0)
    assert analysis.forecast.values == pytest.approx({"k": 1} | law.values, rel=2e-3)
    assert size_model(compute=1e25, law=analysis).loss == pytest.approx(
        size_model(compute=1e25, law=law).loss, rel=1e-5
    )


def test_the_plain_coupled_fit_finds_its_constants_and_an_interval():
    assert fit_coupled(*grid(law=COUPLED), resamples=0).values == pytest.approx(COUPLED.values, rel=1e-5)
    low, high = fit_coupled(*grid(0.002, law=COUPLED, shape=(9, 8)), resamples=200).intervals["k"]
    assert 0.4 < low < COUPLED.k < high < 0.9


@pytest.mark.parametrize("count", [1, 30_000])
def test_the_coupled_law_is_sized_by_the_closed_forms(count):
    found = size_model(loss=np.full(count, 2.0), inference_tokens=1e12, law=COUPLED)
    N = np.geomspace(1e8, 1e12, 100_000)
    with np.errstate(invalid="ignore"):
        D = (COUPLED.B / (0.8 ** (1 / COUPLED.k) - COUPLED.A / N**COUPLED.alpha)) ** (1 / COUPLED.beta)
    assert_allclose(found.params, N[np.nanargmin(N * (3 * D + 1e12))], rtol=2e-4)
    assert_allclose(found.loss, 2.0, rtol=1e-10)


def test_real_runs_are_forecast_within_the_targets(public):
    found = forecasts.summary(forecasts.beyond(forecasts.real_tables()))
    assert found.error["loss"] < 0.015 and found.inside["loss"] > 0.9
    assert (found.loc["loss"].iloc[2:] < [0.09, 0.035, 0.05, 0.08]).all()
    assert found.error["best size"] < 0.33 and found.inside["best size"] > 0.85
    assert forecasts.farseer().error[0] < 0.006


def test_simulated_additive_laws_are_covered():
    assert (forecasts.summary(forecasts.simulated(24)).inside > 0.9).all()


def test_intervals_grow_with_reach_and_hold_a_runs_scatter(noisy):
    found = size_model(compute=[1e20, 1e21, 1e22, 1e24], law=noisy)
    for name in "loss", "params":
        low, high = found.intervals[name]
        assert (np.diff(high / low) > 0).all()
    assert found.intervals["loss"][1][0] / found.loss[0] > 1 + 1.96 * 0.003
    assert_allclose(noisy.forecast.loss_interval(found.params, found.tokens), found.intervals["loss"])


def test_the_loss_unit_changes_nothing_else():
    nats, bits = (
        size_model(compute=1e22, law=analyze(sweep(0.01).eval(f"loss = loss * {x}"), resamples=50))
        for x in (1, 0.31)
    )
    assert (bits.params, bits.loss) == pytest.approx((nats.params, 0.31 * nats.loss), rel=1e-4)


def test_the_backtest_has_not_seen_its_runs(noisy):
    test, frame = noisy.forecast.backtest, noisy.table.frame
    cheap = analyze(frame[frame.flops < 1.1e19][["params", "tokens", "loss"]], resamples=0).forecast
    assert (test.fitted, test.reach, test.inside) == (21, pytest.approx(10), len(test.runs))
    for run in test.runs:
        row = frame[frame.run == run.run].iloc[0]
        assert (run.predicted, run.actual) == pytest.approx(
            (cheap.loss(row.params, row.tokens), row.loss), rel=1e-5
        )


@pytest.mark.parametrize(
    ("names", "count"), [("run-3", 1), (["run-3?", "run-0"], 6), ("split=test", 7), ("flops=1e20", 7)]
)
def test_the_user_names_the_runs_to_hold_out(noisy, names, count):
    frame = sweep(noise=0.003).assign(run=noisy.table.frame.run, split=["train"] * 28 + ["test"] * 7)
    found = analyze(read_runs(frame, where={"split": "*"}), resamples=0, hold_out=names).forecast
    assert (len(found.backtest.runs), found.backtest.fitted) == (count, 35 - count)
    assert found.values == pytest.approx(noisy.forecast.values)


@pytest.mark.parametrize(("names", "message"), [("nobody", "no run in use matches"), ("*", "too little")])
def test_a_bad_hold_out_is_refused(names, message):
    with pytest.raises(InputError, match=message):
        analyze(sweep(), resamples=0, hold_out=names)


def test_a_ladder_forecasts_a_loss_and_no_size(isoflop, tmp_path):
    analysis, N = analyze(ladder(), resamples=200), 2e10
    found = size_model(params=N, tokens=20 * N, law=analysis)
    assert found.loss == pytest.approx(1.5 + 60 * (120 * N * N) ** -0.1, rel=1e-5) and not found.warnings
    other = size_model(params=N / 4, tokens=80 * N, law=analysis)
    assert "off-ladder" in other.warnings and np.ptp(other.intervals["loss"]) > 2 * np.ptp(
        found.intervals["loss"]
    )
    assert json.dumps(found.to_dict(), allow_nan=False) and advise(analysis) is None
    ladder().to_csv(tmp_path / "runs.csv", index=False)
    far = isoflop("fit", tmp_path / "runs.csv", "--at", 120 * N * N, "--json").json()["extrapolation"][
        "forecast"
    ]
    assert (far["loss"], far["params"]) == (pytest.approx(found.loss), None)


def test_sizes_at_one_length_give_a_law_of_size():
    N = np.geomspace(1e7, 1e10, 8)
    fit = analyze(frame_of(N, 3e11, 2 + 400 / N**0.34), resamples=0).forecast
    assert (fit.variable, fit.values) == (
        "params",
        pytest.approx({"E": 2, "A": 400, "alpha": 0.34}, rel=1e-4),
    )


def test_an_optimum_far_outside_the_runs_is_not_the_answer():
    N, ratio = (x.ravel() for x in np.meshgrid(np.geomspace(1e7, 1e9, 4), [400, 1000, 2500]))
    analysis = analyze(frame_of(N, ratio * N, TRUE.loss(N, ratio * N)), resamples=100)
    found = size_model(compute=1e23, law=analysis)
    assert (found.tokens_per_param, found.train_flops) == pytest.approx((200, 1e23))
    assert "held-back" in found.warnings and "size-undetermined" in found.warnings
    assert found.intervals["tokens_per_param"][0] < size_model(compute=1e23, law=TRUE).tokens_per_param
    assert size_model(loss=found.loss, law=analysis).params == pytest.approx(found.params, rel=1e-6)


def test_step_laws_table_gives_a_sensible_size(public):
    found = size_model(
        compute=4.6e22, law=analyze(read_runs(public / "steplaw.csv", loss="smooth loss"), resamples=50)
    )
    assert 10 < found.tokens_per_param < 100


def test_a_mistyped_loss_is_left_out():
    frame = sweep()
    frame.loc[17, "loss"] *= 0.8
    analysis = analyze(frame, resamples=0)
    assert analysis.forecast.mistakes == (18,) and "too-good" in analysis.warnings
    assert size_model(compute=1e21, law=analysis).loss == pytest.approx(
        size_model(compute=1e21, law=TRUE).loss, rel=0.005
    )


@pytest.mark.parametrize("frame", [sweep(budgets=[1e19]), sweep().assign(loss=2.0)])
def test_runs_that_show_no_progress_give_no_forecast(frame):
    assert "no-forecast" in analyze(frame, resamples=0).warnings


def test_a_fit_saved_without_a_forecast_gets_the_same_one(noisy, tmp_path):
    saved = noisy.to_dict()
    del saved["forecast"]
    (tmp_path / "fit.json").write_text(json.dumps(saved))
    assert load_analysis(tmp_path).to_dict() == noisy.to_dict()


def test_compare_forecasts_both_sides(noisy):
    better = analyze(sweep(seed=1).eval("loss = 0.9 * loss"), resamples=400)
    best, baseline = compare(noisy, better, at=1e22, resamples=50).ranking
    assert baseline.forecast.value == pytest.approx(size_model(compute=1e22, law=noisy).loss)
    assert best.forecast.interval[0] < 0.9 * baseline.forecast.value < best.forecast.interval[1]


def test_only_checked_intervals_are_called_95(noisy):
    assert "95%" in size_model(compute=1e22, law=noisy)._repr_html_()
    assert "95%" not in size_model(compute=1e22, law=noisy, approach="surface")._repr_html_()
    addition = analyze(read_runs(Path(__file__).parents[2] / "examples" / "addition"), resamples=50)
    assert "95%" not in size_model(compute=1e14, law=addition, approach="isoflop")._repr_html_()
