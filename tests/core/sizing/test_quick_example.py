from pathlib import Path

import pytest

from isoflop.core import advise, analyze, read_runs, size_model


def test_the_advice_from_a_real_study_is_the_size_that_then_trained_best():
    """At 1e13 FLOPs and a rate of 0.004, widths 64, 80, 96 and 128 reached 1.209, 1.207, 1.219 and 1.323.

    The study's surface alone would pick 595K parameters, between the last two.
    """
    analysis = analyze(read_runs(Path(__file__).parents[3] / "examples" / "quick"))
    advice = advise(analysis)
    assert (advice.flops, advice.best.approach) == (1e13, "isoflop")
    assert "--d-model 80 --n-layer 3" in advice.build.command
    answer = size_model(compute=1e13, law=analysis)
    assert (answer.params, answer.tokens) == pytest.approx((advice.best.params, advice.best.tokens), rel=1e-9)
    assert answer.intervals["params"] == pytest.approx(advice.best.intervals["params"], rel=0.01)
    assert answer.build.command == advice.build.command
    assert "follows-valleys" in answer.warnings
    surface = size_model(compute=1e13, law=analysis, approach="surface")
    assert surface.params > 1.5 * answer.params and "valleys-differ" in surface.warnings
