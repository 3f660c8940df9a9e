import numpy as np
import pandas as pd
import pytest

from isoflop.core import InputError, Law, RepeatedLaw, analyze, fit_repeated, read_runs

BYTES = RepeatedLaw(Law(0.9, 20.0, 90.0, 0.35, 0.33), rd_star=6.0, rn_star=2.5)


def runs(epochs=(1, 3, 10, 40)):
    grid = np.meshgrid(np.geomspace(1e4, 1e7, 4), np.geomspace(1e6, 1e8, 4), epochs)
    N, U, times = (axis.ravel() for axis in grid)
    return pd.DataFrame(
        {"params": N, "tokens": U * times, "unique_tokens": U, "loss": BYTES.loss(N, U * times, U)}
    )


def test_known_constants_are_recovered():
    frame = runs()
    law = fit_repeated(frame.params, frame.tokens, frame.unique_tokens, frame.loss, base=BYTES.base).law
    assert (law.rd_star, law.rn_star) == pytest.approx((6.0, 2.5), rel=1e-4)


def test_the_published_constants_and_their_rivals(public):
    analysis = analyze(read_runs(public / "repeated-data.csv"), resamples=40)
    fit = analysis.repeated
    assert (fit.law.rd_star, fit.law.rn_star) == pytest.approx((15.388, 5.310), rel=2e-3)
    assert fit.objective == pytest.approx(0.01582594, rel=1e-6)
    assert fit.law.loss(6.34e9, 242e9, 25e9) == pytest.approx(2.2256441, rel=1e-4)
    assert {rival.base_name for rival in fit.rivals} == {"muennighoff", "fitted"}
    assert {"rival-optimum", "repeated-data"} <= {notice.code for notice in analysis.warnings}
    assert len(analysis.runs.plain_rows) == 57
    assert analysis.diagnostics.seed_noise is None  # runs that differ in unique tokens are not seeds


def test_a_table_far_from_the_published_surface_stands_on_its_own():
    frame = runs()
    fit = analyze(frame, resamples=20).repeated
    assert fit.base_name == "fitted"
    assert fit.law.loss(frame.params, frame.tokens, frame.unique_tokens) == pytest.approx(
        frame.loss, rel=1e-5
    )
    assert fit.law.rd_star == pytest.approx(6.0, rel=1e-3)
    assert len(fit.samples["alpha"]) == len(fit.samples["rd_star"]) == 20
    assert analyze(frame, resamples=0, base_law="epoch").repeated.base_name == "epoch"


def test_with_no_surface_to_stand_on_there_is_no_law():
    analysis = analyze(runs(epochs=(10, 40)), resamples=0)
    assert analysis.repeated is None
    assert "no-repeated-law" in {notice.code for notice in analysis.warnings}


def test_runs_that_repeat_nothing_give_no_law():
    frame = runs(epochs=(1,))
    assert analyze(frame, resamples=0).repeated is None
    with pytest.raises(InputError, match="repeat their data"):
        fit_repeated(frame.params, frame.tokens, frame.unique_tokens, frame.loss)
