"""What an earlier version stored, from tests/stored, opens whole."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from torch import nn

from isoflop.core import load_analysis, read_runs, size_model
from isoflop.trainer import Single, Study, run_study, train_model

STORED = Path(__file__).parent / "stored"
TINY = {"block_size": 8, "batch_size": 4, "eval_iters": 2}
SUMS = {"data": "addition", "digits": 2, "batch_size": 8, "eval_iters": 2}


def squares(folder, count=5000):
    (path := folder / "squares.txt").write_text(" ".join(str(n * n) for n in range(count)))
    return path


@pytest.mark.parametrize(
    ("version", "settings", "finished", "continued"),
    [
        ("0.1.0", {"budgets": [1e7, 4e7]}, [3.975751280784607], 2.404635),
        (
            "0.2.0",
            {"budgets": [1e7, 2e7, 5e8], "warmup": 5, "schedule": "wsd"},
            [3.094153642654419, 2.4081138372421265],
            2.2125731706619263,
        ),
    ],
)
def test_a_study_keeps_its_finished_cells_and_continues_from_its_checkpoint(
    tmp_path, caplog, version, settings, finished, continued
):
    stored, steps = STORED / version / "study", []
    out = shutil.copytree(stored, tmp_path / "study")
    study = Study(data=squares(tmp_path), sizes="4/1/1", lr=0.01, **TINY, **settings)
    table = run_study(
        study, out, device="cpu", workers=1, watch=lambda now: steps.extend(p.steps for _, p in now.running)
    )
    assert table.frame.loss.tolist() == [*finished, pytest.approx(continued, rel=1e-4)]
    for record in (stored / "cells").iterdir():
        assert (out / "cells" / record.name).read_bytes() == record.read_bytes()
    assert min(steps) > 100 and "starts again" not in caplog.text and not any((out / "checkpoints").iterdir())


def corpora_that_0_2_0_read_differently():
    Path("shards/val").mkdir(parents=True)
    Path("shards/a.jsonl").write_text("".join(f'{{"id": {n}, "text": "{n * n}"}}\n' for n in range(2000)))
    squares(Path("shards/val"))
    (np.arange(30_000, dtype="<u2") * 7 % 3001).tofile("train.bin")
    (np.arange(3000, dtype="<u2") * 11 % 3001).tofile("val.bin")


@pytest.mark.parametrize(("data", "stored"), [("shards", "documents"), ("train.bin", "tokens")])
def test_a_study_whose_corpus_is_now_read_differently_continues_as_it_began(
    tmp_path, monkeypatch, caplog, made_up_runner, data, stored
):
    monkeypatch.chdir(tmp_path)
    corpora_that_0_2_0_read_differently()
    out = shutil.copytree(STORED / "0.2.0" / stored, Path("studies/study"))
    before, settings = read_runs(out), {"data": data, "sizes": "4/1/1", "lr": 0.01, "budgets": 1e8, **TINY}
    for _ in range(2):
        again = run_study(Study(**settings))
        assert again.frame[["run", "loss"]].equals(before.frame[["run", "loss"]])
    assert not made_up_runner and not (out / "earlier").exists() and "goes on so" in caplog.text
    assert again.source["study"]["fingerprint"] == before.source["study"]["fingerprint"]

    anew = run_study(Study(**settings, recipe="classic"), "new").frame.run.item()
    assert (
        anew == run_study(Study(**settings, text_column="text"), out).frame.run.item() != again.frame.run[0]
    )
    assert read_runs(out / "earlier" / "1").frame.loss.equals(before.frame.loss)


def test_a_stopped_study_opens_as_a_table():
    table = read_runs(STORED / "0.2.0" / "study")
    assert table.frame.loss.tolist() == [3.094153642654419, 2.4081138372421265] and len(table.excluded) == 1


def bigram(a):
    return nn.Embedding(a.vocab_size, a.vocab_size), 1e4


@pytest.mark.parametrize(
    ("settings", "name", "loss"),
    [
        (TINY, "139606f7adea", 2.4541715383529663),
        (SUMS, "2330292bd492", 1.6458687503287133),
        (TINY | {"experts": 4}, "90f12fbfc6fb", 2.4597325325012207),
        (SUMS | {"experts": 3, "top_k": 1, "capacity": 2}, "9d581ebf9999", 1.63961720212977),
        (TINY | {"schedule": "wsd", "cooldown": 0.3, "warmup": 4}, "f9d106fd369a", 2.429555892944336),
        (TINY | {"unique_tokens": 300}, "fb20234e1a02", 2.4304293394088745),
        (TINY | {"model": bigram}, "65e3392ad4e0", 5.903094053268433),
    ],
    ids=["text", "addition", "experts", "addition with experts", "wsd", "unique tokens", "own model"],
)
def test_cells_keep_the_names_and_losses_that_0_2_0_gave_them(tmp_path, settings, name, loss):
    settings = {"data": squares(tmp_path, 20_000)} | settings
    record = train_model(
        Single(recipe="classic", d_model=32, n_layer=2, max_steps=20, **settings), device="cpu"
    )
    assert (record.cell.id, record.loss) == (f"32x2x1-{name}", pytest.approx(loss, rel=1e-4))


def test_a_fit_of_0_1_0_keeps_its_numbers():
    analysis = load_analysis(STORED / "0.1.0" / "fit.json")
    assert analysis.surface.a == pytest.approx(0.7488638148467, abs=1e-12)
    assert analysis.isoflop.intervals["a"] == (0.583994797975772, 0.7305493055976107)
    answer = size_model(compute=1e13, law=analysis)
    assert answer.intervals["params"][0] < answer.params < answer.intervals["params"][1]


def test_a_fit_of_0_2_0_keeps_every_approach():
    analysis = load_analysis(STORED / "0.2.0" / "fit.json")
    assert analysis.surface.a == pytest.approx(0.7488638141586175, abs=1e-12)
    assert analysis.envelope.a == pytest.approx(0.47064345648681816, abs=1e-12)
    assert analysis.isoflop.intervals["a"] == (0.534161831613399, 0.7314909211548448)
    assert (len(analysis.valleys), len(analysis.table.frame)) == (4, 18)
    answer = size_model(compute=1e13, law=analysis)
    assert answer.intervals["params"][0] < answer.params < answer.intervals["params"][1]
    assert "isoflop train --data stdlib --d-model" in str(answer.to_dict())


def test_a_fit_of_0_2_0_keeps_its_law_of_repeated_data():
    law = load_analysis(STORED / "0.2.0" / "repeated-fit.json").repeated.law
    assert (law.base.E, law.rd_star, law.rn_star) == (
        1.184287304404339,
        31.195204041512337,
        1370.0575281981987,
    )


def stored_command_study(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(STORED.parent / "trainer" / "stand_in.py", "train.py")
    out = shutil.copytree(STORED / "1f0e29c" / "command", Path("studies/study"))
    settings = read_runs(out).source["study"]
    return out, {name: settings[name] for name in ("command", "budgets", "sizes", "lr")}


def test_a_command_study_continues_without_retraining_and_grows(tmp_path, monkeypatch):
    out, settings = stored_command_study(tmp_path, monkeypatch)
    before, columns = read_runs(out).frame, ["run", "params", "tokens", "flops", "loss"]
    assert run_study(Study(**settings)).frame[columns].equals(before[columns]) and not Path("calls").exists()
    grown = run_study(Study(**settings | {"budgets": "1e10,3e10,6e10"})).frame
    assert grown[columns][:4].equals(before[columns]) and len(Path("calls").read_text().splitlines()) == 2
    for record in (STORED / "1f0e29c" / "command" / "cells").iterdir():
        assert (out / "cells" / record.name).read_bytes() == record.read_bytes()


def test_a_cost_that_was_misread_is_read_again_before_any_cell_is_run_by_it(tmp_path, monkeypatch):
    out, settings = stored_command_study(tmp_path, monkeypatch)
    for path in out.glob("designs/*-count-*.json"):
        path.write_text(path.read_text().replace("768.0", "38.4"))
    grown = run_study(Study(**settings | {"budgets": "1e10,3e10,6e10"})).frame
    assert list(grown.flops) == pytest.approx(list(grown.budget), rel=0.01) and len(grown) == 6
