import re
from dataclasses import replace

import pytest
import torch

from isoflop.core import InputError, Size
from isoflop.trainer import Single, Study, load_study, run_study, train_model
from isoflop.trainer.addition import Sums, sums
from isoflop.trainer.backend import choose_backend
from isoflop.trainer.benchmark import timing_cell
from isoflop.trainer.custom import build_model
from isoflop.trainer.hardware import describe
from isoflop.trainer.run import Run
from isoflop.trainer.stock import StockRun
from isoflop.trainer.study import ADDITION_SYMBOLS


@pytest.mark.parametrize("digits", [1, 2, 3, 6, 15])
def test_every_example_is_a_true_sum_in_its_place(digits):
    operands = []
    for row in sums(10**10, 10**10 + 2000, 3, digits).tolist():
        text = "".join(ADDITION_SYMBOLS[token] for token in row)
        a, b = map(int, re.match(r" *(\d+)\+(\d+)=", text).groups())
        assert text == f"{a}+{b}=".rjust(2 * digits + 2) + str(a + b).ljust(digits + 1)
        operands.append((a, b))
    shares = (torch.tensor(operands, dtype=torch.float64) + 0.5) / 10**digits
    assert shares.max() < 1 and shares.mean(0).tolist() == pytest.approx([0.5, 0.5], abs=0.03)
    assert abs(shares.T.corrcoef()[0, 1]) < 0.08


def test_examples_follow_from_their_seed_and_number_and_do_not_recur():
    assert torch.equal(sums(0, 50, 1, 6)[20:], sums(20, 50, 1, 6))
    rows = torch.cat([sums(0, 5000, 0, 6), sums(0, 5000, 1, 6), Sums(6, 0, 5000, "cpu").held_out()])
    assert len(rows.unique(dim=0)) == 15_000


def test_examples_are_made_without_asking_the_device_for_a_value():
    assert sums(0, 7, 0, 6, "meta").shape == (7, 21)


def test_the_family_runs_from_thousands_to_ten_million_parameters_at_6nd():
    cells = [timing_cell(size, 0, 512, digits=6) for size in load_study("addition").sizes]
    assert (min(c.params for c in cells), max(c.params for c in cells)) == (3_648, 9_452_032)
    assert all(cell.flops == 6 * cell.params * cell.tokens and cell.size.head_dim <= 32 for cell in cells)


def test_only_the_answer_is_scored():
    model, rows = (
        build_model(timing_cell(Size(16, 2, 1), 0, 4, digits=2).architecture, 0, None),
        sums(0, 4, 0, 2),
    )
    loss, counted = model(rows[:, :-1], rows[:, 1:]), []
    for position in range(8):
        targets = rows[:, 1:].clone()
        targets[:, position] = ADDITION_SYMBOLS.index("=") - (position == 4)
        counted.append(bool(model(rows[:, :-1], targets) != loss))
    assert counted == [False] * 5 + [True] * 3


def test_skipping_unscored_positions_gives_stocks_loss():
    cell = replace(
        timing_cell(Size(24, 2, 1), 0, 12, digits=3), steps=40, warmup=10, lr=0.003, eval_windows=24
    )
    cpu = describe("cpu")
    stock = StockRun(cell, None, cpu)
    stock.advance(cell.steps)
    for changes in ({}, {"fused": False, "micro_batch": 5}):
        run = Run(cell, None, cpu, replace(choose_backend(cell, cpu), **changes))
        assert run.train(lambda _: None).loss == pytest.approx(stock.evaluate(), rel=1e-4)


def test_one_digit_sums_are_learnt():
    short, long = (
        train_model(
            Single(data="addition", digits=1, d_model=32, n_layer=1, max_steps=n, lr=0.005, eval_iters=2)
        )
        for n in (10, 500)
    )
    assert short.accuracy < 0.3 and long.accuracy == 1 and long.loss < 0.05 and long.epochs is None


def test_a_study_of_experts_on_addition_tabulates_its_measures(tmp_path):
    study = Study(
        data="addition", digits=2, experts=4, capacity=1, budgets=[1e9], sizes="16/1/1", lr=0.01, eval_iters=2
    )
    row = run_study(study, tmp_path, workers=1).frame.iloc[0]
    assert row.flops == 6 * row.params * row.tokens and row.total_params == row.params + 2 * 2 * 16 * 32
    assert row.digits == 2 and 0 <= row.accuracy < 0.5 and 0 < row.dropped < 0.5


def test_a_study_can_change_task(text_file):
    assert load_study(data="addition") == load_study("addition-cpu")
    assert load_study("moe-cpu", data="addition").block_size is None
    assert load_study("moe-cpu", experts="1").variant == {}
    with pytest.raises(InputError, match="--block-size applies to text"):
        load_study("moe-cpu", data="addition", block_size=64)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"digits": 3}, "--digits needs --data addition"),
        ({"data": "addition", "digits": 16}, "at most 15"),
        ({"data": "addition", "unique_tokens": "1M"}, "applies to text"),
        ({"top_k": 1}, "--top-k needs --experts"),
        ({"experts": 4, "top_k": 5}, "--top-k can be at most 4"),
        ({"experts": 4, "model": print}, "built-in model"),
        ({"cooldown": 0.1}, "needs --schedule wsd"),
        ({"schedule": "linear"}, "cosine, wsd"),
        ({"unique_tokens": "1M,2M"}, "One model takes one"),
    ],
)
def test_settings_that_would_be_ignored_are_refused(settings, cause):
    with pytest.raises(InputError, match=cause):
        Single(**settings)
