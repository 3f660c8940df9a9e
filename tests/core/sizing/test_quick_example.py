from pathlib import Path

from isoflop.core import advise, analyze, read_runs


def test_the_advice_from_a_real_study_is_the_size_that_then_trained_best():
    """At 1e13 FLOPs, 64/3/2, 80/3/2, 96/4/3 and 128/4/2 reached 1.209, 1.207, 1.219 and 1.323.

    The study's surface alone would pick the last.
    """
    advice = advise(analyze(read_runs(Path(__file__).parents[3] / "examples" / "quick")))
    assert (advice.flops, advice.best.approach) == (1e13, "isoflop")
    assert "--d-model 80 --n-layer 3" in advice.build.command
