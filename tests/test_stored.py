"""What an earlier version stored, from tests/stored, opens whole."""

import shutil
from pathlib import Path

import pytest

from isoflop.core import load_analysis, size_model
from isoflop.trainer import Study, run_study

STORED = Path(__file__).parent / "stored" / "0.1.0"


def test_a_study_keeps_its_finished_cell_and_continues_from_its_checkpoint(tmp_path, caplog):
    out, text = shutil.copytree(STORED / "study", tmp_path / "study"), tmp_path / "squares.txt"
    text.write_text(" ".join(str(n * n) for n in range(5000)))
    study = Study(
        data=text, budgets=[1e7, 4e7], sizes="4/1/1", lr=0.01, block_size=8, batch_size=4, eval_iters=2
    )
    losses = run_study(study, out, device="cpu", workers=1).frame.loss.tolist()
    assert losses == [3.975751280784607, pytest.approx(2.404635, rel=1e-4)]
    (record,) = (STORED / "study" / "cells").iterdir()
    assert (out / "cells" / record.name).read_bytes() == record.read_bytes()
    assert "starts again" not in caplog.text and not any((out / "checkpoints").iterdir())


def test_a_fit_keeps_its_numbers():
    analysis = load_analysis(STORED / "fit.json")
    assert analysis.surface.a == pytest.approx(0.7488638148467, abs=1e-12)
    assert analysis.isoflop.intervals["a"] == (0.583994797975772, 0.7305493055976107)
    answer = size_model(compute=1e13, law=analysis)
    assert answer.intervals["params"][0] < answer.params < answer.intervals["params"][1]
