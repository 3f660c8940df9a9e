"""Forecasts from tables with a bad run, a bend of their own, or no law at all."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from bench import forecasts
from isoflop.core import (
    InputError,
    Law,
    RepeatedLaw,
    advise,
    analyze,
    fit_law,
    load_analysis,
    next_runs,
    read_runs,
    size_model,
)

LAW = Law(1.82, 478.0, 2143.0, 0.347, 0.367)
ADDITION = Path(__file__).parents[2] / "examples" / "addition"


def runs_at(flops, sizes, noise=0.003, seed=0):
    """`sizes` are multiples of about the best."""
    C = np.repeat(flops, len(sizes))
    N = np.tile(sizes, len(flops)) * (C / 120) ** 0.5
    loss = LAW.loss(N, C / 6 / N) * np.random.default_rng(seed).lognormal(0, noise, N.size)
    return pd.DataFrame({"params": N, "tokens": C / 6 / N, "loss": loss})


def sweep(seed=0):
    return runs_at([1e17, 3e17, 1e18, 3e18, 1e19], [0.25, 0.5, 1, 2, 4], seed=seed)


def scaled(frame, place, factor):
    return frame.assign(loss=frame.loss.mask(frame.index == place, frame.loss * factor))


def answer(frame, flops=1e21):
    return size_model(compute=flops, law=analyze(frame, resamples=400))


def width(sizing):
    low, high = sizing.intervals["loss"]
    return np.log(high / low)


@pytest.mark.parametrize("seed", range(12))
def test_one_bad_run_gives_the_answer_without_it_and_is_named(seed):
    rng = np.random.default_rng(seed)
    place, factor = 5 * rng.integers(5) + rng.integers(1, 4), [0.5, 0.93, 1.07, 3.5][seed % 4]
    frame = scaled(sweep(seed), place, factor)
    found, without = analyze(frame, resamples=200), analyze(frame.drop(place), resamples=200)
    assert found.forecast.values == pytest.approx(without.forecast.values, rel=1e-4)
    assert [x.loss for x in found.valleys] == pytest.approx([x.loss for x in without.valleys])
    for result in found, size_model(compute=1e21, law=found), next_runs(found, spend=1e19):
        [named] = [x for x in result.warnings if f"row {place + 1} " in x.message]
        assert named.code == ("too-good" if factor < 1 else "contradicted")
    assert f"row {place + 1} " in str(size_model(compute=1e21, law=found, approach="isoflop").warnings)


@pytest.mark.parametrize("noise", [0.001, 0.005, 0.01])
def test_ordinary_noise_is_not_accused(noise):
    tables = (runs_at([1e17, 1e18, 1e19, 1e20], [0.3, 0.6, 1, 2, 4], noise, seed) for seed in range(20))
    assert sum(bool(analyze(x, resamples=0).forecast.mistakes) for x in tables) <= 1


@pytest.mark.parametrize("factor", [0.9, 0.94, 0.975, 1.025, 1.06, 1.1])
def test_a_lone_large_run_that_disagrees_widens_the_interval_to_both_readings(factor):
    lone = runs_at([1e20], [1], noise=0)
    alone, found = answer(sweep()), answer(pd.concat([sweep(), scaled(lone, 0, factor)], ignore_index=True))
    low, high = found.intervals["loss"]
    assert low < alone.loss < high and low < factor * size_model(compute=1e21, law=LAW).loss < high
    if abs(factor - 1) > 0.05:
        assert "lone-run" in found.warnings and width(found) > width(alone)
        assert found.loss == pytest.approx(alone.loss)


def test_a_lone_large_run_that_agrees_narrows_the_interval():
    found = answer(pd.concat([sweep(), runs_at([1e20], [1], noise=0)], ignore_index=True))
    assert not found.warnings and width(found) < width(answer(sweep()))


def test_a_lone_large_run_that_diverged_is_no_second_reading():
    found = answer(pd.concat([sweep(), runs_at([1e20], [1]).assign(loss=10.8)], ignore_index=True))
    assert [x.code for x in found.warnings] == ["contradicted"]
    assert width(found) == pytest.approx(width(answer(sweep())))


@pytest.mark.parametrize("sizes", [5, 9])
def test_a_diverged_run_does_not_move_a_lone_valley(sizes, tmp_path):
    frame = runs_at([1e19], np.geomspace(0.25, 4, sizes))
    found = analyze(scaled(frame, 0, 3.6), resamples=0)
    assert found.valleys[0].loss == pytest.approx(frame.loss.min(), rel=0.01)
    found.save(tmp_path / "fit.json")
    assert "contradicted" in load_analysis(tmp_path).warnings


def test_a_saved_fit_names_the_same_runs(tmp_path):
    lone = scaled(runs_at([1e20], [1]), 0, 1.07)
    found = analyze(pd.concat([scaled(sweep(), 12, 0.9), lone], ignore_index=True), resamples=100)
    found.save(tmp_path / "fit.json")
    before, after = (size_model(compute=1e22, law=x).to_dict() for x in (found, tmp_path))
    assert before == after and [x["code"] for x in after["warnings"]] == ["too-good", "lone-run"]

    saved = found.to_dict()
    saved["forecast"]["lone_run"] = 99
    (tmp_path / "fit.json").write_text(json.dumps(saved))
    with pytest.raises(InputError, match="names rows that it does not hold"):
        load_analysis(tmp_path)


def test_a_steepening_slope_is_said_and_reached():
    def loss(frame):
        x = np.log(6 * frame.params * frame.tokens / 1e17)
        return 2.7 * np.exp(
            -0.012 * x - 0.0015 * x**2 + 0.004 * np.log(frame.tokens / frame.params / 20) ** 2
        )

    frame = sweep().assign(loss=lambda t: loss(t) * np.random.default_rng(0).lognormal(0, 0.002, len(t)))
    target = runs_at([1e21], [1])
    found = size_model(params=target.params[0], tokens=target.tokens[0], law=analyze(frame, resamples=400))
    low, high = found.intervals["loss"]
    assert "steepening" in found.warnings and low < loss(target)[0] < high


@pytest.mark.parametrize("seed", range(5))
def test_the_interval_reaches_a_law_with_no_floor_that_fits_as_well(seed):
    floorless = Law(0, 9.0, 12.0, 0.1, 0.1)
    frame = runs_at([1e18, 3e18, 1e19], [0.25, 0.5, 1, 2, 4])
    noise = np.random.default_rng(seed).lognormal(0, 0.004, len(frame))
    found = answer(frame.assign(loss=floorless.loss(frame.params, frame.tokens) * noise))
    assert found.intervals["loss"][0] < size_model(compute=1e21, law=floorless).loss


def test_a_task_that_is_suddenly_solved_has_no_forecast():
    analysis = analyze(read_runs(ADDITION), resamples=100)
    assert analysis.forecast is None and "misses these runs" in analysis.refusals["no-forecast"]
    best = advise(analysis).best
    assert (best.approach, best.loss) == ("isoflop", None)
    with pytest.raises(InputError, match="No further run"):
        next_runs(analysis, spend=1e13)


def test_no_interval_is_printed_that_spans_orders_of_magnitude(isoflop, tmp_path):
    sweep().to_csv(tmp_path / "runs.csv", index=False)
    text = isoflop("fit", tmp_path / "runs.csv", "--at", "1e40", "--out", tmp_path).out
    assert "its range is undetermined" in " ".join(text.split())
    text = isoflop("size", "--law", tmp_path, "--compute", "1e40").out
    assert re.search(r"Parameters +\S+ +undetermined", text)


def test_a_table_of_size_and_loss_leads_with_its_own_power_law(isoflop, tmp_path):
    N = np.array([1e6, 4e6, 1.6e7, 6e7, 1.1e8])
    frame = pd.DataFrame({"params": N, "loss": (1.2 + 2000 / N**0.6) * [1, 1.005, 0.995, 0.997, 1.005]})
    frame.to_csv(tmp_path / "runs.csv", index=False)
    forecast = analyze(frame, resamples=200).forecast
    assert forecast.values["alpha"] == pytest.approx(0.6, abs=0.03)
    assert forecast.at(1.1e9).loss == pytest.approx(1.2075, abs=0.005)
    text = isoflop("fit", tmp_path / "runs.csv").out
    assert text.index(f"the exponent is {forecast.values['alpha']:.2f}") < text.index("Back-test")


def test_a_ladder_shows_the_exponent_of_its_runs_and_not_of_the_prior(isoflop, tmp_path):
    C = np.geomspace(1e17, 1e20, 6)
    frame = pd.DataFrame({"flops": C, "loss": (2 + (C / 1e17) ** -0.3) * [1, 1.01, 0.99, 1.01, 0.99, 1.01]})
    frame.to_csv(tmp_path / "runs.csv", index=False)
    analysis = analyze(frame)
    assert analysis.forecast.values["alpha"] < analysis.trends["flops"].alpha - 0.05
    assert f"exponent is {analysis.trends['flops'].alpha:.2f}" in isoflop("fit", tmp_path / "runs.csv").out


def test_a_count_given_as_the_budget_is_refused_with_the_budget_that_was_meant(isoflop, tmp_path):
    D = np.geomspace(1e8, 3e10, 30)
    curve = pd.DataFrame({"run": "a", "params": 2e9, "tokens": D, "loss": 2 + 400 / D**0.3})
    curve.to_csv(tmp_path / "curve.csv", index=False)
    assert "give --at 4.2e21" in isoflop("fit", tmp_path / "curve.csv", "--at", "350B").err
    assert "For 350B tokens" in isoflop("fit", tmp_path / "curve.csv", "--at", "4.2e21").out
    with pytest.raises(InputError, match="is in FLOPs"):
        advise(analyze(sweep(), resamples=0), 350e9)


def test_real_tables_meet_the_targets_with_a_bad_run_and_with_a_bend(public):
    for factor in 0.94, 1.06:
        assert (
            forecasts.summary(forecasts.beyond(forecasts.real_tables(), factor=factor)).error["loss"] < 0.012
        )
    bent = forecasts.summary(forecasts.beyond(forecasts.real_tables("forecasts-2"))).loc["loss"]
    assert bent.error < 0.025 and bent.inside > 0.9 and bent.score < 0.15
    assert forecasts.summary(forecasts.beyond(forecasts.other_tables())).inside["best size"] > 0.85


def test_four_sizes_that_show_no_floor_are_forecast_with_one_and_shown_without(isoflop, tmp_path):
    N = np.array([1e7, 3e7, 1e8, 3e8])
    frame = pd.DataFrame({"params": N, "loss": 12 * N**-0.07 * [0.998, 1.003, 1.001, 0.997]})
    frame.to_csv(tmp_path / "runs.csv", index=False)
    found = analyze(frame, resamples=400).forecast.at(3e9)
    assert found.interval[0] < 12 * 3e9**-0.07 < found.loss
    assert "exponent is 0.07" in isoflop("fit", tmp_path / "runs.csv").out


@pytest.mark.parametrize("top", [[3.4, 4.9], [1.3, 1.3], [3.4, 4.9, 5.2]])
def test_a_ladder_whose_largest_runs_broke_says_so(top):
    loss = [1.42, 1.21, 1.19, *top]
    frame = pd.DataFrame({"params": 1e6 * 3.0 ** np.arange(len(loss)), "val_loss": loss})
    with pytest.raises(InputError, match=r"The largest runs are worse.*rows 4, 5"):
        read_runs(frame)


def test_a_sweep_whose_largest_runs_broke_says_so():
    broken = runs_at([1e20], [0.7, 1.4]).assign(loss=[3.9, 5.1])
    found = answer(pd.concat([sweep(), broken], ignore_index=True))
    assert "largest-worse" in found.warnings and found.loss == pytest.approx(answer(sweep()).loss)


def sizes(count, seed=0):
    N = np.geomspace(1e7, 1e7 * 2.5 ** (count - 1), count)
    loss = (1.75 + 430 / N**0.31) * np.random.default_rng(seed).lognormal(0, 0.003, count)
    return pd.DataFrame({"params": N, "loss": loss})


@pytest.mark.parametrize(
    ("count", "place", "factor"),
    [(7, 0, 0.94), (7, 0, 1.06), (6, 0, 1.35), (5, 1, 1.35), (5, 4, 3.5), (4, 2, 3)],
)
def test_a_bad_run_in_a_short_table_of_sizes_is_left_out(count, place, factor):
    found, without = (
        analyze(x, resamples=0).forecast
        for x in (scaled(sizes(count), place, factor), sizes(count).drop(place))
    )
    assert found.mistakes == (place + 1,) and found.values == pytest.approx(without.values)


def test_a_short_ladder_does_not_follow_a_lucky_top_run():
    frame = runs_at(1e17 * 4.8 ** np.arange(6), [1])
    found, without = (analyze(x, resamples=200) for x in (scaled(frame, 5, 0.94), frame[:5]))
    assert "lone-run" in found.warnings
    assert found.forecast.at(1e22).loss == pytest.approx(without.forecast.at(1e22).loss)


def test_a_steepening_ladder_is_said_and_reached():
    x = np.arange(8) * np.log(4)
    frame = pd.DataFrame({"flops": 1e17 * np.exp(x), "loss": 3 * np.exp(-0.015 * x - 0.002 * x**2)})
    analysis, far = analyze(frame, resamples=400), x[-1] + np.log(100)
    assert "steepening" in analysis.warnings
    assert analysis.forecast.at(1e17 * np.exp(far)).interval[0] < 3 * np.exp(-0.015 * far - 0.002 * far**2)


@pytest.mark.parametrize("factor", [0.94, 3])
def test_a_runs_checkpoints_do_not_vouch_for_each_other(factor):
    N = np.repeat(2e7 * 2.2 ** np.arange(6), 20)
    D = N * np.tile(np.arange(2, 42, 2), 6)
    loss = LAW.loss(N, D) * np.random.default_rng(0).lognormal(0, 0.002, N.size)
    frame = pd.DataFrame({"run": np.repeat(list("abcdef"), 20), "params": N, "tokens": D, "loss": loss})
    found = answer(frame.assign(loss=loss * np.where(frame.run == "f", factor, 1)), 2e22)
    assert found.loss == pytest.approx(size_model(compute=2e22, law=LAW).loss, rel=0.01)
    assert [x for x in found.warnings if "f in row 120" in x.message]


def test_two_lucky_runs_are_both_left_out():
    assert analyze(scaled(scaled(sweep(), 20, 0.94), 22, 0.94), resamples=0).forecast.mistakes == (21, 23)


@pytest.mark.parametrize("factor", [0.93, 2])
def test_a_bad_run_does_not_steer_the_law_for_experts(factor, tmp_path):
    frame = pd.concat([sweep(i).assign(experts=x) for i, x in enumerate((1, 4, 16))], ignore_index=True)
    frame["loss"] *= LAW.loss(frame.params * frame.experts**0.3, frame.tokens) / LAW.loss(
        frame.params, frame.tokens
    )
    analyze(scaled(frame, 72, factor), resamples=50).save(tmp_path / "fit.json")
    found = size_model(compute=1e21, law=tmp_path)
    assert found.loss == pytest.approx(answer(frame.drop(72)).loss) and "row 73" in str(found.warnings)


def test_a_diverged_run_does_not_steer_the_law_of_repeated_data():
    frame = sweep().assign(unique_tokens=3e8)
    frame["loss"] = RepeatedLaw(LAW).loss(frame.params, frame.tokens, 3e8)
    found = analyze(scaled(frame, 21, 2), resamples=0)
    without = analyze(frame.drop(21), resamples=0)
    assert found.repeated.values == pytest.approx(without.repeated.values) and found.runs.contradicted == (
        22,
    )


def test_the_trials_of_a_contradicted_run_give_no_best_rate():
    def trial(shift):
        best = 0.3 * sweep().params ** -0.3
        return sweep().assign(lr=best * 2.0**shift, loss=sweep().loss * (1 + 0.004 * shift**2))

    frame = pd.concat(map(trial, range(-2, 3)), ignore_index=True)
    found = analyze(scaled(frame, 122, 0.9), resamples=0).hyperparameters.laws["lr"]
    assert len(found.optima) == 24 and found.params_exponent == pytest.approx(-0.3, abs=0.02)


def test_a_law_of_ones_own_names_a_run_far_from_it():
    law = fit_law(
        "E + A/params^a", scaled(sizes(9), 3, 2), {"E": (0, 3), "A": (1, 1e4), "a": (0, 1)}, resamples=0
    )
    assert "row 4 (+" in next(x.message for x in law.warnings if x.code == "outliers")


def test_a_budget_given_to_a_table_of_sizes_is_refused(isoflop, tmp_path):
    sizes(6).to_csv(tmp_path / "runs.csv", index=False)
    assert "--at is in parameters" in isoflop("fit", tmp_path / "runs.csv", "--at", "1e21").err


def test_epochs_that_are_not_plain_numbers_are_refused():
    with pytest.raises(InputError, match="plain numbers"):
        read_runs(sweep().assign(epochs=[f"{x / 3e8:.1f}x" for x in sweep().tokens]))


def test_a_scores_unit_is_its_headers_or_that_of_most_cells():
    frame = sweep()
    shares = 0.25 + 0.7 / (1 + (frame.loss / 3.2) ** 10)
    slipped = scaled(frame.assign(loss=shares), 3, 100).loss
    scores = answer(frame.assign(a_acc=shares, b_acc=slipped, **{"c_acc (%)": shares})).scores
    assert scores["b_acc"].value == pytest.approx(scores["a_acc"].value) and "c_acc (%)" not in scores
