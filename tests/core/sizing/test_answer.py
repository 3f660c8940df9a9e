import json
import shlex
from dataclasses import astuple, replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from isoflop.core import (
    PRESETS,
    Architecture,
    Hardware,
    InputError,
    Law,
    Rate,
    RepeatedLaw,
    advise,
    analyze,
    compute_optimal,
    read_runs,
    size_model,
)
from isoflop.core.analysis.size import basis_of
from isoflop.core.models.flops import FlopCount
from tests.core.sizing import synthetic

SARDANA_HARDWARE = Hardware(Rate("a100", 0.5, 1.40), Rate(624e12, 0.4, 0.60), Rate(624e12, 0.2, 0.60))


def test_the_default_law_gives_chinchillas_own_advice():
    assert size_model(compute=5.76e23).tokens_per_param == pytest.approx(18, abs=0.5)
    assert size_model(compute=5.76e23, law="chinchilla").tokens_per_param == pytest.approx(93, abs=0.5)


def test_serving_saves_what_is_published():
    found = size_model(loss=2.2, inference_tokens=1e13, law="chinchilla")
    assert found.train_flops + found.inference_flops == pytest.approx(3.0e22, rel=0.01)
    assert found.saving == pytest.approx(0.60, abs=0.005)
    found = size_model(loss=1.947, inference_tokens=2e12, law="sardana")
    assert_allclose((found.params, found.tokens, 1 - found.saving), (2.418e10, 2.657e12, 0.9522), rtol=3e-4)


def test_sardanas_example_in_dollars():
    asked = {"input_tokens": 1e13, "output_tokens": 2.5e12, "hardware": SARDANA_HARDWARE, "law": "sardana"}
    found = size_model(loss=1.947, **asked)
    assert_allclose((found.params, found.tokens, 1 - found.saving), (2.053e10, 3.302e12, 0.8876), rtol=3e-4)
    assert found.inference_flops == pytest.approx(2 * found.params * 1.25e13)
    assert found.train_dollars == pytest.approx(found.train_flops / 156e12 / 3600 * 1.40)
    # The best model for what that one costs is that one.
    again = size_model(dollars=found.train_dollars + found.inference_dollars, **asked)
    assert_allclose((again.params, again.loss), (found.params, 1.947), rtol=1e-10)


def test_gpu_hours_are_flops_at_the_cards_peak():
    found = size_model(gpu_hours=1000, hardware=Hardware(Rate("H100", 0.3)))
    assert found.train_flops == pytest.approx(1000 * 3600 * 989e12 * 0.3)
    assert found.train_gpu_hours == pytest.approx(1000)
    assert found.train_dollars is None


def test_matching_a_compute_optimal_model():
    plain = size_model(compute=1e23)
    for asked in ({"match_params": plain.params}, {"match_compute": 1e23}):
        found = size_model(**asked, inference_tokens=[0, 1e13])
        assert_allclose(found.loss, plain.loss, rtol=1e-12)
        assert_allclose((found.params[0], *found.baseline_params), plain.params, rtol=1e-10)
        assert found.saving[0] == 0 < found.saving[1]


def test_a_given_model_and_its_waste():
    gpt3 = size_model(params=175e9, tokens=300e9)
    assert gpt3.loss == pytest.approx(PRESETS["epoch"].loss(175e9, 300e9))
    assert size_model(compute=(1 - gpt3.waste) * 3.15e23).loss == pytest.approx(gpt3.loss, rel=1e-12)
    assert gpt3.best_loss == pytest.approx(size_model(compute=3.15e23).loss)
    best = size_model(compute=1e22)
    assert size_model(params=best.params, tokens=best.tokens).waste < 1e-12


@pytest.mark.parametrize("served", [0, 1e13])
def test_the_size_range_ends_one_percent_above_the_best_loss(served):
    found = size_model(compute=[1e21, 1e24], inference_tokens=served)
    low, high = found.size_range
    assert (low < found.params).all() and (found.params < high).all()
    for N in (low, high):
        D = (np.array([1e21, 1e24]) - 2 * N * served) / (6 * N)
        assert_allclose(PRESETS["epoch"].loss(N, D), 1.01 * found.loss, rtol=1e-7)


def test_the_repeated_data_law():
    law = RepeatedLaw()
    assert law.loss(6.34e9, 242e9, 25e9) == pytest.approx(2.2256441, abs=2e-6)
    assert law.loss(1e10, 1e9, 1e12) == law.base.loss(1e10, 1e9)
    assert law.loss(1e20, 1e20, 1e9) == pytest.approx(law.floor(1e9))


@pytest.mark.parametrize(
    "flops",
    [FlopCount(), FlopCount(7.5), FlopCount(6, 3000, 0.63), FlopCount(6, 1e10, 0), FlopCount(0, 30, 0.9)],
)
@pytest.mark.parametrize("unique", [None, 3e9, 1e11, 1.7e11, 1e15])
@pytest.mark.parametrize("served", [0, 1e12])
def test_answers_beat_every_other_size(flops, unique, served):
    basis = replace(basis_of("muennighoff", repeats=bool(unique)), flops=flops)
    asked = {"inference_tokens": served, "unique_tokens": unique, "law": basis}
    found = size_model(compute=1e22, **asked)
    assert found.train_flops + found.inference_flops == pytest.approx(1e22, rel=1e-10)
    N = np.geomspace(1e7, 1e12, 100_000)
    D = 1e22 / flops(N) - served / 3
    N, D = N[D > 0], D[D > 0]
    losses = basis.law.loss(N, D, unique) if unique else basis.law.loss(N, D)
    assert found.loss <= losses.min() * (1 + 1e-12)
    assert found.params == pytest.approx(N[losses.argmin()], rel=2e-4)
    again = size_model(loss=found.loss, **asked)
    assert_allclose((again.params, again.tokens), (found.params, found.tokens), rtol=1e-6)


def test_little_data_has_its_own_floor_and_an_answer_at_any_budget():
    with pytest.raises(InputError, match=f"so few unique tokens is {RepeatedLaw().floor(1e8):.6g}"):
        size_model(loss=2.2, unique_tokens=1e8)
    found = size_model(compute=np.geomspace(1e17, 1e30, 14), unique_tokens=1e8)
    assert (np.diff(found.params) > 0).all() and (np.diff(found.tokens) > 0).all()
    assert "borrowed-decay" in size_model(compute=1e22, unique_tokens=1e10, law="epoch").warnings


def test_a_table_of_repeated_runs_sizes_by_its_own_constants(public):
    analysis = analyze(read_runs(public / "repeated-data.csv"), resamples=40, base_law="muennighoff")
    found = size_model(compute=1e22, unique_tokens=25e9, law=analysis)
    assert found.loss == pytest.approx(analysis.repeated.law.loss(found.params, found.tokens, 25e9))
    assert found.intervals["epochs"][0] < found.epochs < found.intervals["epochs"][1]
    assert [notice.code for notice in found.warnings] == ["contradicted", "fixed-surface"]
    assert advise(analysis).unique_tokens == 178e9


def test_reach():
    assert size_model(compute=1e15).reach["flops"] == pytest.approx(1e15 / 1.4e18)
    assert set(size_model(compute=1e20).reach.values()) == {1}
    assert size_model(compute=1e24, law=synthetic.table()).reach["flops"] == pytest.approx(1000)
    assert size_model(compute=1e24, law=Law(1, 400, 400, 0.3, 0.3)).reach == {}


def test_a_fits_resamples_give_every_number_an_interval():
    analysis = synthetic.table()
    found = size_model(compute=1e23, law=analysis, approach="surface")
    samples = {name: x for name, x in analysis.surface.samples.items() if name != "E"}
    expected = np.quantile(compute_optimal(1e23, **samples)[0], [0.025, 0.975])
    assert_allclose(found.intervals["params"], expected, rtol=0.01)

    found = size_model(loss=2.1, inference_tokens=1e12, hardware=SARDANA_HARDWARE, law=analysis)
    assert set(found.intervals) == set(found.numbers)
    for name in found.numbers.keys() - {"loss"}:
        assert found.intervals[name][0] < found.numbers[name] < found.intervals[name][1]
    assert size_model(compute=1e23).intervals == {}


def test_a_grid_has_the_answers_and_intervals_of_its_points():
    budgets, served = np.geomspace(1e12, 1e15, 70), np.geomspace(1e6, 1e9, 30)
    grid = size_model(compute=budgets[:, None], inference_tokens=served, law=synthetic.study())
    point = size_model(compute=budgets[66], inference_tokens=served[5], law=synthetic.study())
    for name, value in point.numbers.items():
        assert grid.numbers[name][66, 5] == pytest.approx(value, rel=1e-8)
        assert_allclose(np.array(grid.intervals[name])[:, 66, 5], point.intervals[name], rtol=1e-8)


def test_a_target_below_some_resampled_floors_is_unbounded():
    analysis = synthetic.table()
    found = size_model(loss=analysis.surface.law.E + 0.01, law=analysis)
    assert "near-floor" in found.warnings
    assert json.loads(json.dumps(found.to_dict(), allow_nan=False))["intervals"]["params"][1] is None


def test_a_saved_fit_sizes_identically(tmp_path):
    synthetic.study().save(tmp_path / "fit.json")
    expected = size_model(compute=1e14, law=synthetic.study()).to_dict()
    assert size_model(compute=1e14, law=tmp_path).to_dict() == expected


@pytest.mark.parametrize("compute", [3e11, 1e13, 1e15])
def test_a_study_is_sized_in_its_own_flops(compute):
    found = size_model(compute=compute, law=synthetic.study())
    model = found.build.architecture
    assert 6 * found.params * found.tokens < 0.98 * compute
    assert compute / found.tokens / found.params == pytest.approx(
        model.flops_per_token / model.params, rel=0.04
    )
    assert found.build.tokens * model.flops_per_token == pytest.approx(compute, rel=1e-3)


def test_a_tables_own_flop_count_is_kept():
    rows = synthetic.table_rows().assign(flops=lambda rows: 7.5 * rows["params"] * rows["tokens"])
    found = size_model(compute=1e22, law=analyze(rows, resamples=0))
    assert 7.5 * found.params * found.tokens == pytest.approx(1e22)


def test_the_command_trains_the_nearest_model():
    analysis = analyze(synthetic.study_rows(data="my texts/a.txt"), resamples=0)
    found = size_model(compute=1e15, law=analysis)
    words = shlex.split(found.build.command)
    flags = dict(zip(words[2::2], words[3::2], strict=True))
    size = found.build.architecture.size
    assert words[:2] == ["isoflop", "train"] and flags["--data"] == "my texts/a.txt"
    assert tuple(int(flags[name]) for name in ("--d-model", "--n-layer", "--n-head")) == astuple(size)
    assert float(flags["--lr"]) == pytest.approx(0.32 / size.d_model, rel=0.05)
    assert Architecture(size, 256, 64).params == pytest.approx(found.params, rel=0.5)
    assert "outruns-corpus" in found.warnings


def test_the_nearest_model_still_reaches_the_loss():
    build = size_model(loss=2.2, inference_tokens=1e14).build
    assert build.command is None
    assert PRESETS["epoch"].loss(build.architecture.params, build.tokens) == pytest.approx(2.2, abs=1e-6)
    assert size_model(compute=1e32).build is None


def test_runs_at_one_ratio_give_no_size():
    N = np.geomspace(1e7, 1e10, 10)
    rows = pd.DataFrame({"params": N, "tokens": 20 * N, "loss": PRESETS["epoch"].loss(N, 20 * N)})
    with pytest.raises(InputError, match="cannot be identified"):
        size_model(compute=1e22, law=analyze(rows, resamples=0))


def test_values_that_are_not_counts_give_no_size():
    analysis = synthetic.table()
    with pytest.raises(InputError, match="not real counts"):
        size_model(compute=1e22, law=synthetic.with_table(analysis, counts=False))
