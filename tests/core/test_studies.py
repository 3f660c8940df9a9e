"""The analysis of studies with trunks, repeated data, another count, or no floor."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from isoflop.core import Law, RepeatedLaw, RunTable, analyze, fit_envelope, fit_isoflop
from isoflop.core.analysis.listing import runs_table
from isoflop.core.analysis.summary import fit_tables
from tests.core.fits.examples import TRUE, curves, sweep


def table_of(frame, **more):
    rows = np.arange(len(frame)) + 1
    return RunTable(frame=frame.assign(row=rows, run=rows.astype(str)), **more)


def branches(seed=0, shared=0.005, own=0.0005):
    """Five sizes at each of four budgets, from eight trunks."""
    trunk = (np.arange(4)[:, None] + np.arange(5)).ravel()
    N, C = 2.5e7 * 2.0**trunk, np.repeat(1e18 * 4.0 ** np.arange(4), 5)
    rng = np.random.default_rng(seed)
    luck = np.exp(shared * rng.standard_normal(8)[trunk] + own * rng.standard_normal(20))
    loss = TRUE.loss(N, C / (6 * N)) * luck
    return pd.DataFrame(
        {"params": N, "tokens": C / (6 * N), "flops": C, "loss": loss, "trunk": trunk.astype(str)}
    )


def test_trunks_keep_the_exponent_and_widen_its_interval():
    ratios = []
    for seed in range(10):
        rows = branches(seed)
        apart, together = (
            fit_isoflop(rows.flops, rows.params, rows.loss, trunks=x, resamples=500)
            for x in (None, rows.trunk)
        )
        assert together.a == apart.a
        ratios.append(np.ptp(together.intervals["a"]) / np.ptp(apart.intervals["a"]))
    assert np.median(ratios) > 1.1


@pytest.mark.parametrize("options", [{}, {"valley_resampling": "runs"}, {"valley_method": "spline"}])
def test_trunks_reach_every_bootstrap(options):
    together = analyze(table_of(branches()), resamples=300, **options)
    apart = analyze(table_of(branches().drop(columns="trunk")), resamples=300, **options)
    assert (together.surface.resampling, apart.surface.resampling) == ("runs", "noise")
    low, high = together.isoflop.intervals["a"]
    assert low < TRUE.a < high and (low, high) != apart.isoflop.intervals["a"]


def test_copies_of_a_trunks_curve_do_not_narrow_the_envelope():
    trunks = curves(12).assign(trunk=lambda rows: rows.run)
    copies = pd.concat(trunks.assign(run=trunks.run + str(-i)) for i in range(15))
    once = fit_envelope(trunks.flops, trunks.params, trunks.loss, groups=trunks.run, resamples=200)
    found = analyze(table_of(branches(), curves=copies), resamples=200).envelope
    assert (found.a, found.intervals) == (once.a, once.intervals)


def test_repeated_runs_stay_out_of_the_envelope():
    fresh = curves().assign(unique_tokens=lambda rows: rows.tokens)
    memorised = fresh.assign(run="capped " + fresh.run, unique_tokens=1e6, loss=fresh.params**-0.1)
    points = pd.concat([fresh, memorised], ignore_index=True)
    finals = points.drop_duplicates("run", keep="last").assign(row=np.arange(40) + 1)
    found = analyze(RunTable(frame=finals, curves=points), resamples=0)
    assert found.envelope.a == pytest.approx(TRUE.a, abs=0.02)


def test_a_capped_twin_is_no_second_seed():
    fresh = sweep().assign(unique_tokens=lambda rows: rows.tokens, seed=0)
    twins = fresh.assign(unique_tokens=fresh.tokens / 2, loss=fresh.loss * 1.0001)
    alone, both = (
        analyze(table_of(pd.concat(parts, ignore_index=True)), resamples=20)
        for parts in ([fresh], [fresh, twins])
    )
    assert both.isoflop.intervals == alone.isoflop.intervals


def test_a_small_study_gives_its_own_worth_of_repeats():
    law = RepeatedLaw(Law(1.0, 12.0, 60.0, 0.3, 0.35), 8.0, 5.0)
    grid = np.meshgrid([8e3, 2e4, 6e4], [1e11, 3e11, 1e12, 3e12], [1e5, 4e5, 2e6, np.inf])
    N, C, U = (axis.ravel() for axis in grid)
    D = C / (6 * N)
    frame = pd.DataFrame({"params": N, "tokens": D, "flops": C, "loss": law.loss(N, D, np.minimum(U, D))})
    found = analyze(table_of(frame.assign(unique_tokens=np.where(np.inf > U, U, D))), resamples=0).repeated
    assert (found.base_name, found.law.rd_star) == ("fitted", pytest.approx(8, rel=1e-3))


def test_recounted_runs_are_interpolated_onto_common_budgets():
    N, C = (axis.ravel() for axis in np.meshgrid(np.geomspace(2e7, 5e9, 9), np.geomspace(1e18, 1e21, 6)))
    C = C * N / (N + 3e4 * N**0.45)  # what is left without the embeddings
    frame = pd.DataFrame({"params": N, "tokens": C / (6 * N), "flops": C, "loss": TRUE.loss(N, C / (6 * N))})
    found = analyze(table_of(frame, source={"recounted": True}), resamples=100)
    assert found.isoflop.a == pytest.approx(TRUE.a, abs=0.015)
    assert len(found.valleys) <= 7
    few = analyze(table_of(frame.head(9), source={"recounted": True}), resamples=0)
    assert few.isoflop is None and any("no three sizes" in notice.message for notice in few.warnings)


def test_addition_has_no_floor_and_shows_its_accuracy():
    frame = sweep().assign(data="addition", digits=3, accuracy=np.arange(35) / 50, dropped=np.nan)
    frame["loss"] = replace(TRUE, E=0.01).loss(frame.params, frame.tokens)
    found = analyze(table_of(frame), resamples=0)
    assert (found.options.E, found.surface.law.E, found.trends["flops"].E) == (0, 0, 0)
    assert runs_table(found).notes[1:] == ["Accuracy: 0.0% to 68.0% exactly right on sums of up to 3 digits"]
    _, header, rows, *_ = fit_tables(found)["valleys"]
    assert (header[-1], rows[0][-1]) == ("Accuracy", f"{frame.loss[:7].argmin() / 50:.1%}")
