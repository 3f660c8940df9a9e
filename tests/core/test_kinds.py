"""A kind of law that the product has never seen is fitted, stored, sized and said with no other code."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest

from isoflop.core import InputError, RunTable, analyze, load_analysis, size_model
from isoflop.core.analysis import listing, result, size, summary
from isoflop.core.findings import Notice, Table
from isoflop.core.laws import KINDS
from isoflop.core.laws.kind import Kind
from isoflop.report import write_report
from tests.core.fits.examples import sweep


@dataclass(frozen=True)
class Penalty:
    share: float


class Quantised(Kind):
    """Runs in 8 bits lose a fixed share of their loss."""

    key, refusal, stored_as = "quantised", "no-quantised-law", Penalty

    def plain_rows(self, frame):
        return frame[frame["bits"] == 16]

    def fit(self, runs, forecast):
        low = runs.table.frame.query("bits == 8")
        if len(low) < 3:
            raise InputError("It needs three runs in 8 bits.")
        return Penalty(float(np.mean(low.loss / forecast.loss(low.params, low.tokens)) - 1))

    def table(self, fit):
        return Table("Quantising", notes=[f"It costs {fit.share:.0%}."])

    def notices(self, fit, analysis):
        return [Notice("bits", "Some runs are in 8 bits.")]

    def advise(self, fit, sizing):
        return fit and float(sizing.loss) * (1 + fit.share)

    def answer_json(self, sizing):
        return {"loss_in_8_bits": sizing.advice_of(self.key)}


@pytest.fixture(autouse=True)
def one_more_kind(monkeypatch):
    kinds = (*KINDS, Quantised())
    for module in listing, result, size, summary:
        monkeypatch.setattr(module, "KINDS", kinds)


def table(in_8_bits):
    full = sweep(noise=0.0).assign(bits=16)
    frame = pd.concat([full, full[:in_8_bits].assign(bits=8, loss=1.05 * full.loss)], ignore_index=True)
    return RunTable(frame=frame.assign(row=frame.index + 1, run=frame.index.astype(str)))


def test_it_is_fitted_stored_sized_and_said(tmp_path):
    analyze(table(10), resamples=100).save(tmp_path / "fit.json")
    analysis = load_analysis(tmp_path)
    assert analysis.laws["quantised"].share == pytest.approx(0.05, abs=1e-3)
    assert analysis.diagnostics.residual < 1e-6 and "bits" in analysis.warnings
    answer = size_model(compute=1e22, law=analysis).to_dict()
    assert answer["loss_in_8_bits"] == pytest.approx(1.05 * answer["loss"], rel=1e-3)
    assert size_model(compute=1e22, law="epoch").to_dict()["loss_in_8_bits"] is None
    write_report(analysis, tmp_path / "report.html")
    assert "It costs 5%." in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("stored_as", [Penalty, None])
def test_its_refusal_is_a_warning_that_a_saved_fit_keeps(tmp_path, monkeypatch, stored_as):
    monkeypatch.setattr(Quantised, "stored_as", stored_as)
    analyze(table(2), resamples=0).save(tmp_path / "fit.json")
    assert Notice("no-quantised-law", "It needs three runs in 8 bits.") in load_analysis(tmp_path).warnings
