from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from isoflop.core import Size
from isoflop.trainer import Study, run_study, vetting
from isoflop.trainer.addition import sums
from isoflop.trainer.backend import choose_backend
from isoflop.trainer.benchmark import timing_cell
from isoflop.trainer.hardware import describe
from isoflop.trainer.run import Run
from isoflop.trainer.stock import StockRun

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    monkeypatch.setattr(vetting, "_SLOWER", float("inf"))


def start(cell, corpus, **changes):
    card = describe("cuda:0")
    return Run(cell, corpus, card, replace(choose_backend(cell, card, shape_steps=10**6), **changes))


def test_every_acceleration_passes_its_check_and_the_loss_is_stocks(make_cell, corpus, caplog):
    cell = make_cell("64/2/2", 150, 72, 16, lr=0.002)
    stock = StockRun(cell, corpus, describe("cuda:0"))
    stock.advance(cell.steps)
    record = start(cell, corpus).train(lambda _: None)
    assert "is off" not in caplog.text and record.backend["graph"]
    assert record.loss == pytest.approx(stock.evaluate(), rel=0.02)


@pytest.mark.parametrize("variant", [{"digits": 3}, {"experts": 4}, {"vocab_size": 50257}], ids=str)
def test_addition_experts_and_a_large_vocabulary_give_stocks_loss(corpus, variant, caplog):
    cell = replace(timing_cell(Size(64, 2, 2), 72, 32, **variant), steps=100, warmup=30, lr=0.002)
    stock = StockRun(cell, corpus, describe("cuda:0"))
    stock.advance(cell.steps)
    assert start(cell, corpus).train(lambda _: None).loss == pytest.approx(stock.evaluate(), rel=0.03)
    assert "is off" not in caplog.text


def test_the_card_makes_the_same_sums_as_the_cpu():
    assert sums(0, 10_000, 1, 15, "cuda:0").cpu().equal(sums(0, 10_000, 1, 15))


def test_fp16_with_loss_scaling(make_cell, corpus):
    cell = make_cell("64/2/2", 150, 72, 16, lr=0.002)
    half, full = (start(cell, corpus, precision=p, compiled=False, triton=False) for p in ("fp16", "fp32"))
    assert half.train(lambda _: None).loss == pytest.approx(full.train(lambda _: None).loss, rel=0.02)


def test_runs_that_share_the_card_or_resume_end_as_they_do_alone(make_cell, corpus):
    def loss(seed, resumed=False):
        run = start(make_cell("64/2/2", 300, 72, 16, seed, lr=0.002), corpus)
        if resumed:
            run.advance()
            checkpoint, run = run.checkpoint(), start(run.cell, corpus)
            run.resume(checkpoint)
        return run.train(lambda _: None).loss

    alone = [loss(seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as lanes:
        assert list(lanes.map(loss, range(4), [False, True] * 2)) == pytest.approx(alone, rel=5e-3)


def test_a_study_runs_on_the_card(text_file, tmp_path):
    study = Study(data=text_file, budgets=[2e10, 4e10], sizes="32/2/1,48/2/1", lr=0.003)
    assert len(run_study(study, tmp_path, device="cuda").frame) == 4
