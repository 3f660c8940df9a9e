import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn

from bench.gpu_traffic import launches
from isoflop.core import Architecture, Size
from isoflop.core.models.architecture import addition_gpt
from isoflop.trainer import Single, Study, run_study, train_model
from isoflop.trainer.engine import evaluation, vetting
from isoflop.trainer.engine.device import Backend, Clock, choose_backend, describe
from isoflop.trainer.engine.loop import Run, sums
from isoflop.trainer.engine.step import Step
from isoflop.trainer.engine.transformer import build_model
from isoflop.trainer.speed import StockRun, timing_cell
from tests.kernels.step_check import gradient_error

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    monkeypatch.setattr(vetting, "_SLOWER", float("inf"))


@pytest.fixture
def bf16():
    if describe("cuda:0").precision != "bf16":
        pytest.skip("needs compute capability 8.0")


def start(cell, corpus, model=None, **changes):
    card = describe("cuda:0")
    return Run(cell, corpus, card, replace(choose_backend(cell, card), **changes), model)


def stock_loss(cell, corpus):
    stock = StockRun(cell, corpus, describe("cuda:0"))
    stock.advance(cell.steps)
    return stock.evaluate()


def records(folder):
    return [json.loads(path.read_text()) for path in folder.glob("cells/*")]


def with_dropout(architecture):
    d = architecture.size.d_model
    return nn.Sequential(nn.Embedding(256, d), nn.Dropout(0.5), nn.Linear(d, 256)), 6 * 256 * d


def test_a_study_runs_on_the_card(text_file, tmp_path):
    study = Study(data=text_file, budgets=[2e10, 4e10], sizes="12/1/1,32/2/1,48/2/1", lr=0.003)
    assert len(run_study(study, tmp_path, device="cuda").frame) == 6
    assert all(record["backend"]["graph"] and 1 <= record["sharing"] <= 4 for record in records(tmp_path))


def test_experts_compile_in_a_helper_pass_their_check_and_give_stocks_loss(
    corpus, caplog, tmp_path, monkeypatch
):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    # At ten times this rate, seeds of stock itself end 3% apart, and so do runs that differ in rounding.
    cell = replace(timing_cell(Size(256, 8, 4), 256, 16, 4099, experts=8), steps=60, warmup=20, lr=1e-4)
    record = start(cell, corpus, compiled=True).train(lambda _: None)
    assert record.backend["compiled"] and "goes without" not in caplog.text
    assert [mark for mark in tmp_path.glob("isoflop/*") if not mark.suffix]
    assert record.loss == pytest.approx(stock_loss(cell, corpus), rel=0.02)


@pytest.mark.parametrize("recipe", ["scaled", "classic"])
@pytest.mark.parametrize("variant", [{}, {"digits": 3}, {"vocab_size": 50257}], ids=str)
def test_the_triton_kernels_pass_their_check_and_give_stocks_loss(bf16, corpus, variant, recipe, caplog):
    cell = timing_cell(Size(64, 2, 2), 72, 32, recipe=recipe, **variant)
    cell = replace(cell, steps=100, warmup=30, lr=0.002)
    record = start(cell, corpus).train(lambda _: None)
    assert record.backend["triton_step"] and record.backend["graph"] and "goes without" not in caplog.text
    assert record.loss == pytest.approx(stock_loss(cell, corpus), rel=0.03)


@pytest.mark.parametrize(
    ("architecture", "batch_size", "micro_batch"),
    [
        (Architecture(Size(8, 1, 1), 256, 64), 16, 16),
        (Architecture(Size(80, 3, 2), 1000, 131), 7, 4),
        (Architecture(Size(128, 2, 2), 50257), 64, 64),
        (Architecture(Size(320, 2, 5)), 64, 64),
        (Architecture(Size(384, 2, 6)), 64, 64),
        (Architecture(Size(1024, 1, 8), 256, 2048), 4, 4),
        (Architecture(Size(192, 2, 6), 13, 20, **addition_gpt(6)), 512, 512),
    ],
    ids=lambda value: str(getattr(value, "size", value)),
)
def test_gradients_are_autograds_to_rounding(bf16, architecture, batch_size, micro_batch):
    assert gradient_error(architecture, batch_size, micro_batch, "cuda:0", "bf16") < 0.04


def step_of(size, **switches):
    cell = timing_cell(Size.parse(size), 64, 4, recipe="scaled")
    backend = Backend(device="cuda:0", micro_batch=4, **{"precision": "bf16"} | switches)
    return Step(build_model(cell.architecture, 0, None), backend, (4, 65), 1, cell.recipe.optimizer)


@pytest.mark.parametrize("size", ["40/2/5", "128/4/4", "512/2/8"])
@pytest.mark.parametrize("way", ["graph", "triton_step"])
def test_muon_in_a_graph_is_the_reference_to_rounding(bf16, size, way):
    ours, exact = step_of(size, **{way: True}), step_of(size, precision="fp32")
    rate, before, card = torch.tensor(0.01, device="cuda:0"), exact.state.weights.clone(), describe("cuda:0")
    gradients = torch.randn(3, len(before), generator=torch.Generator().manual_seed(0)).cuda()
    saved = {name: tensor.clone() for name, tensor in ours.saved().items()}
    update = partial(ours.update, ours.state, rate)
    torch.cuda.synchronize()
    with card.turn(Clock()):
        graph = card.capture(update, update)
        ours.restore(saved)
        for grads in gradients:
            ours.state.grads[:] = exact.state.grads[:] = grads
            graph.replay()
            exact.update(exact.state, rate)
    graph.close(Clock())
    assert (ours.state.weights - exact.state.weights).norm() < 0.04 * (exact.state.weights - before).norm()


def test_the_update_takes_at_most_35_launches(bf16):
    step = step_of("128/4/4", triton_step=True)
    update = partial(step.update, step.state, step.rates[0])
    update()
    torch.cuda.synchronize()
    assert launches(update) <= 35


@pytest.mark.parametrize("variant", [{}, {"digits": 3}, {"vocab_size": 50257}, {"experts": 4}], ids=str)
def test_evaluation_in_large_batches_is_that_of_small_ones(bf16, corpus, variant, monkeypatch):
    cell = replace(timing_cell(Size(64, 2, 2), 72, 4, **variant), steps=200, warmup=10, eval_windows=1001)
    run = start(cell, corpus)
    run.train(lambda _: None)
    monkeypatch.setattr(evaluation, "_MOST_TOKENS", 0)
    small = run.step.evaluate(run.examples.held_out(), plain=True)
    assert run.measures == pytest.approx(small, rel=2e-3, abs=5e-3)


def test_a_checkpoint_sent_while_the_card_trains_resumes_to_the_same_bits(bf16, make_cell, corpus):
    cell, checkpoints = make_cell("128/2/2", 400, 128, 16), []
    loss = start(cell, corpus).train(lambda _: None, checkpoints.append, checkpoint_seconds=0).loss
    run = start(cell, corpus)
    run.resume(checkpoints[1])
    assert run.done == 200 and run.train(lambda _: None).loss == loss


def test_the_card_makes_the_same_sums_as_the_cpu():
    assert sums(0, 10_000, 1, 15, "cuda:0").cpu().equal(sums(0, 10_000, 1, 15))


def test_fp16_with_loss_scaling(make_cell, corpus):
    cell, off = make_cell("64/2/2", 150, 72, 16, lr=0.002), {"triton": False, "triton_step": False}
    half, full = (
        start(cell, corpus, precision=p, **off).train(lambda _: None).loss for p in ("fp16", "fp32")
    )
    assert half == pytest.approx(full, rel=0.02)


@pytest.mark.parametrize("model", [None, with_dropout], ids=["ours", "dropout"])
def test_runs_that_share_the_card_or_resume_end_as_they_do_alone(bf16, make_cell, corpus, model):
    def loss(cell, resumed=False):
        run = start(cell, corpus, model)
        if resumed:
            run.advance()
            checkpoint = run.checkpoint()
            run.close()
            run = start(cell, corpus, model)
            run.resume(checkpoint)
        return run.train(lambda _: None).loss

    # Made here, as a study makes them in its own process: inspecting a model draws from the global generator.
    cells = [make_cell("128/2/2", 600, 128, 16, seed, lr=0.002, model=model) for seed in range(4)]
    alone = [loss(cell) for cell in cells]
    with ThreadPoolExecutor(4) as lanes:
        assert list(lanes.map(loss, cells * 3, [False, True] * 6)) == alone * 3


def test_closing_one_graph_leaves_a_later_one_whole(make_cell, corpus):
    cell = make_cell("256/2/4", 100, 128, 16, lr=0.002)
    expected = start(cell, corpus).train(lambda _: None).loss
    earlier, later = start(cell, corpus), start(cell, corpus)
    earlier.close()
    torch.cuda.empty_cache()
    assert later.train(lambda _: None).loss == pytest.approx(expected, rel=1e-3)


def test_a_users_model_with_dropout_is_compiled(make_cell, corpus, caplog):
    cell = make_cell("64/1/1", 100, 64, 16, model=with_dropout)
    eager, compiled = (
        start(cell, corpus, with_dropout, compiled=on).train(lambda _: None) for on in (False, True)
    )
    assert compiled.backend["compiled"] and compiled.backend["graph"] and "goes without" not in caplog.text
    assert compiled.loss == pytest.approx(eager.loss, rel=2e-3)


def awkward(meddle):
    class Awkward(nn.Embedding):
        def forward(self, tokens):
            meddle(tokens)
            return super().forward(tokens)

    return lambda architecture: (Awkward(256, 256), 6 * 256 * 256 + architecture.size.d_model)


def test_a_model_that_asks_for_a_value_trains_without_the_graph(text_file, caplog):
    model = awkward(lambda tokens: tokens.max().item())
    record = train_model(Single(data=text_file, max_steps=20, model=model), device="cuda")
    assert (
        record.status == "done" and not record.backend["graph"] and "goes without CUDA graph" in caplog.text
    )


def test_a_failed_capture_costs_a_worker_and_no_cell(text_file, tmp_path, caplog):
    model = awkward(lambda tokens: torch.cuda.current_stream().record_event().synchronize())
    study = Study(data=text_file, budgets=[2e10, 4e10, 6e10], sizes="16/1/1", lr=0.01, model=model)
    assert len(run_study(study, tmp_path, device="cuda").frame) == 3
    assert "could not be captured" in caplog.text and not any(
        r["backend"]["graph"] for r in records(tmp_path)
    )


def test_a_batch_that_does_not_fit_is_split(make_cell, corpus):
    cell = make_cell("256/4/4", 10, 256, 256, lr=0.001)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(
        (torch.cuda.memory_reserved() + 2e9) / torch.cuda.mem_get_info()[1]
    )
    try:
        record = start(cell, corpus, micro_batch=256).train(lambda _: None)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert record.backend["micro_batch"] < 256
    assert record.loss == pytest.approx(stock_loss(cell, corpus), rel=0.02)
