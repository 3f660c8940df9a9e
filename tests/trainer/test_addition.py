import re
from dataclasses import replace

import pytest
import torch

from isoflop.core import InputError, Size
from isoflop.core.models.recipe import Recipe
from isoflop.core.models.specs import ADDITION_SYMBOLS
from isoflop.trainer import Single, Study, load_study, run_study, train_model
from isoflop.trainer.engine.device import choose_backend, describe
from isoflop.trainer.engine.loop import Run, Sums, sums
from isoflop.trainer.engine.transformer import build_model
from isoflop.trainer.speed import StockRun, timing_cell
from isoflop.trainer.study.design import Design
from isoflop.trainer.study.grid import DataSummary


@pytest.mark.parametrize("digits", [1, 2, 3, 6, 15])
def test_every_example_is_a_true_sum_in_its_place(digits):
    operands = []
    for row in sums(10**10, 10**10 + 2000, 3, digits).tolist():
        text = "".join(ADDITION_SYMBOLS[token] for token in row)
        a, b = map(int, re.match(r" *(\d+)\+(\d+)=", text).groups())
        assert text == f"{a}+{b}=".rjust(2 * digits + 2) + str(a + b).ljust(digits + 1)
        operands.append((a, b))
    lengths = torch.tensor([[len(str(n)) for n in pair] for pair in operands])
    assert lengths.flatten().bincount()[1:].tolist() == pytest.approx([4000 / digits] * digits, rel=0.2)
    assert {a % 10 for a, _ in operands} == set(range(10)) == {int(str(b)[0]) for _, b in operands} | {0}
    assert digits == 1 or abs(lengths.T.corrcoef()[0, 1]) < 0.08


def test_examples_follow_from_their_seed_and_number():
    assert torch.equal(sums(0, 50, 1, 6)[20:], sums(20, 50, 1, 6))
    rows = torch.cat([sums(0, 500, 0, 15), sums(0, 500, 1, 15), Sums(15, 0, 500, "cpu").held_out()])
    assert len(rows.unique(dim=0)) > 1495


def test_examples_are_made_without_asking_the_device_for_a_value():
    assert sums(0, 7, 0, 6, "meta").shape == (7, 21)


def test_the_family_runs_from_thousands_to_ten_million_parameters_at_6nd():
    cells = [timing_cell(size, 0, 512, digits=6) for size in load_study("addition").sizes]
    assert (min(c.params for c in cells), max(c.params for c in cells)) == (3_648, 9_452_032)
    assert all(cell.flops == 6 * cell.params * cell.tokens and cell.size.head_dim <= 32 for cell in cells)


@pytest.mark.parametrize(("text", "counted"), [("  1+2=3  ", 2), (" 10+2=12 ", 3), ("70+50=120", 3)])
def test_only_the_answer_and_its_end_are_scored(text, counted):
    model = build_model(timing_cell(Size(16, 2, 1), 0, 4, digits=2).architecture, 0, None)
    row = torch.tensor([list(map(ADDITION_SYMBOLS.index, text))])
    loss, moved = model(row[:, :-1], row[:, 1:]), []
    for position in range(8):
        targets = row[:, 1:].clone()
        targets[:, position] = ADDITION_SYMBOLS.index("=") - (position == 4)
        moved.append(bool(model(row[:, :-1], targets) != loss))
    assert moved == [False] * 5 + [True] * counted + [False] * (3 - counted)


def test_skipping_unscored_positions_gives_stocks_loss():
    cell = replace(
        timing_cell(Size(32, 2, 1), 0, 12, digits=3, recipe="classic"),
        steps=40,
        warmup=10,
        lr=0.003,
        eval_windows=24,
    )
    cpu = describe("cpu")
    stock = StockRun(cell, None, cpu)
    stock.advance(cell.steps)
    for changes in ({}, {"micro_batch": 1, "threads": 2}, {"fused": False, "micro_batch": 5}):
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


def test_no_rate_is_chosen_from_short_runs():
    design = Design(Study(data="addition", recipe="classic", budgets=[1e13, 1e14]), DataSummary(13))
    assert {
        (entry.role, entry.cell.lr == Recipe().usual_rate(entry.cell.size)) for entry in design.wanted({})
    } == {
        ("grid", True),
        ("seed", True),
    }


def test_a_study_can_change_task():
    assert load_study(data="addition") == load_study("addition-cpu")
    assert load_study("moe-cpu", data="addition").block_size is None
    assert load_study("moe-cpu", experts="1", confirm=True) == load_study("quick")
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
        ({"schedule": "constant"}, "linear, cosine, wsd"),
        ({"unique_tokens": "1M,2M"}, "One model takes one"),
    ],
)
def test_settings_that_would_be_ignored_are_refused(settings, cause):
    with pytest.raises(InputError, match=cause):
        Single(**settings)
