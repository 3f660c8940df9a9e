from dataclasses import replace

import pytest

from isoflop.cli.fit_steps import present
from isoflop.core import advise, analyze, size_model
from tests.core.sizing import synthetic


def test_the_advice_is_the_forecasts_answer_for_ten_times_the_compute(capsys):
    advice = advise(synthetic.table())
    expected = size_model(compute=1e22, law=synthetic.table())
    assert (advice.flops, advice.best.params) == (1e22, expected.params)
    assert advice.best.intervals["params"] == expected.intervals["params"]
    assert [opinion.approach for opinion in advice.opinions] == ["forecast", "surface", "isoflop"]
    assert not advice.warnings
    present(synthetic.study(), None, False)
    printed = capsys.readouterr().out
    assert "For 3e13 FLOPs, 10× the largest run" in printed and "isoflop train --data stdlib" in printed


def test_a_surface_on_a_bound_is_left_out():
    analysis = synthetic.table()
    advice = advise(replace(analysis, surface=replace(analysis.surface, on_bound=("alpha",))))
    assert [opinion.approach for opinion in advice.opinions] == ["forecast", "isoflop"]


def test_noisy_runs_are_said_to_be_noisy():
    rows = (synthetic.study_rows(noise=noise, budgets=(1e11, 3e11)) for noise in (0.002, 0.06))
    quiet, noisy = (advise(analyze(x, resamples=200)).best.intervals["loss"] for x in rows)
    assert noisy[1] / noisy[0] > 1.15 > 1.1 > quiet[1] / quiet[0]


@pytest.mark.parametrize("rows", [1, 4])
def test_no_fit_means_no_advice(rows, capsys):
    present(analyze(synthetic.study_rows().head(rows)), None, False)
    assert "Train" not in capsys.readouterr().out
