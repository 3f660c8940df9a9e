import math
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from isoflop.core import InputError
from isoflop.core.models.architecture import addition_gpt
from isoflop.core.models.specs import Muon
from isoflop.trainer.engine.device import Backend, choose_backend, describe
from isoflop.trainer.engine.loop import Run
from isoflop.trainer.speed import StockRun
from tests.trainer.test_cards import H100

CPU = describe("cpu")


def train(cell, corpus, hardware=CPU, **changes):
    return Run(cell, corpus, hardware, replace(choose_backend(cell, hardware), **changes)).train(
        lambda _: None
    )


def test_the_schedule_warms_up_and_ends_on_a_tenth(make_cell):
    make_cell = partial(make_cell, recipe="classic")
    rates = [make_cell(steps=100, lr=0.01, warmup=5).rate(step) for step in range(100)]
    assert rates[:5] == pytest.approx([0.002, 0.004, 0.006, 0.008, 0.01])
    assert rates[4:] == sorted(rates[4:], reverse=True) and rates[-1] == pytest.approx(0.001)
    assert [make_cell(steps=steps).warmup for steps in (30, 600, 10_000)] == [10, 100, 500]
    assert make_cell(steps=1, lr=0.01).rate(0) == 0.01


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"micro_batch": 4},
        {"micro_batch": 2, "threads": 2},
        {"fused": False},
        {"fused": False, "micro_batch": 4},
    ],
    ids=str,
)
@pytest.mark.parametrize("experts", [1, 4])
def test_every_way_to_compute_a_step_gives_stocks_loss(make_cell, corpus, changes, experts):
    cell = make_cell("24/2/2", recipe="classic", experts=experts, lr=0.012 if experts == 1 else 0.002)
    stock = StockRun(cell, corpus, CPU)
    stock.advance(cell.steps)
    assert stock.evaluate() < 0.8 * math.log(256)
    assert train(cell, corpus, **changes).loss == pytest.approx(stock.evaluate(), rel=1e-4)


@pytest.mark.parametrize("settings", [{}, {"experts": 4}, {"optimizer": "adamw"}], ids=str)
def test_the_scaled_recipe_gives_the_loss_of_torchs_optimisers(make_cell, corpus, settings):
    cell = make_cell("24/2/3", lr=0.003, **settings)
    stock = StockRun(cell, corpus, CPU)
    stock.advance(cell.steps)
    tolerance = 1e-4 if "optimizer" in settings else 2e-3  # torch's Muon iterates in bf16
    assert train(cell, corpus).loss == pytest.approx(stock.evaluate(), rel=tolerance)


@pytest.mark.parametrize("settings", [{}, {"experts": 4}, {"optimizer": "adamw"}], ids=str)
def test_the_scaled_recipe_gives_one_loss_on_the_kernels_and_in_pytorch(make_cell, corpus, settings):
    cell = make_cell("24/2/3", lr=0.003, **settings)
    plain = train(cell, corpus, fused=False).loss
    assert plain < 0.8 * math.log(256)
    assert train(cell, corpus, micro_batch=2, threads=2).loss == pytest.approx(plain, rel=1e-4)


@pytest.mark.parametrize("changes", [{"precision": "bf16"}, {"precision": "fp16", "fused": False}], ids=str)
@pytest.mark.parametrize("experts", [1, 4])
def test_sixteen_bit_steps_stay_close(make_cell, corpus, changes, experts):
    cell = make_cell(experts=experts)
    assert train(cell, corpus, **changes).loss == pytest.approx(train(cell, corpus).loss, rel=0.01)


@pytest.mark.skipif(not CPU.can_compile, reason="needs a C++ compiler")
def test_the_compiled_step_of_a_gpu_is_right_and_compiles_once_a_shape(make_cell, corpus):
    from torch._dynamo.utils import counters

    record = train(make_cell(), corpus, fused=False, compiled=True)
    assert record.backend["compiled"]
    assert record.loss == pytest.approx(train(make_cell(), corpus).loss, rel=1e-4)
    graphs = counters["stats"]["unique_graphs"]
    train(make_cell(steps=7, seed=1, lr=0.003), corpus, fused=False, compiled=True)
    assert counters["stats"]["unique_graphs"] == graphs > 0


@pytest.mark.skipif(not CPU.can_compile, reason="needs a C++ compiler")
def test_a_users_model_is_compiled_for_a_long_run_and_keeps_its_loss(make_cell, corpus):
    def bigram(architecture):
        return torch.nn.Embedding(architecture.vocab_size, architecture.vocab_size), 1e6

    cell = make_cell(model=bigram)
    backends = choose_backend(cell, CPU), choose_backend(replace(cell, steps=10**6), CPU)
    eager, compiled = (Run(cell, corpus, CPU, backend, bigram).train(lambda _: None) for backend in backends)
    assert (eager.backend["compiled"], compiled.backend["compiled"]) == (False, True)
    assert compiled.loss == pytest.approx(eager.loss, rel=1e-4)


@pytest.mark.parametrize(
    "changes", [{}, {"experts": 4, "top_k": 2, **addition_gpt(2)}, {"vocab_size": 50257}], ids=str
)
def test_the_step_never_asks_the_device_for_a_value(make_cell, changes):
    """On the meta device there are no values, so a step that runs there can be captured."""
    from isoflop.trainer.engine.step import Step
    from isoflop.trainer.engine.transformer import build_model

    model = build_model(replace(make_cell().architecture, **changes), 0, None)
    step = Step(model, Backend(device="meta", micro_batch=4), (6, 17), 3, Muon())
    step()
    assert step.losses.is_meta


def test_a_run_resumed_at_any_chunk_ends_with_the_same_bits(make_cell, corpus):
    cell = make_cell(steps=330, eval_interval=120)
    unbroken, checkpoints = Run(cell, corpus, CPU, choose_backend(cell, CPU)), []
    record = unbroken.train(lambda _: None, checkpoints.append, checkpoint_seconds=0)
    assert len(checkpoints) >= 4 and [tokens for tokens, _ in record.evaluations] == [
        120 * 96,
        240 * 96,
        330 * 96,
    ]
    for checkpoint in checkpoints:
        run = Run(cell, corpus, CPU, choose_backend(cell, CPU))
        run.resume(checkpoint)
        assert run.done > 0
        resumed = run.train(lambda _: None)
        assert (resumed.loss, resumed.curve, resumed.evaluations) == (
            record.loss,
            record.curve,
            record.evaluations,
        )


def test_a_damaged_or_foreign_checkpoint_is_not_used(make_cell, corpus, caplog):
    def start(cell):
        return Run(cell, corpus, CPU, choose_backend(cell, CPU))

    run, other = start(make_cell(steps=150)), start(make_cell(steps=150, seed=1))
    run.advance(), other.advance()
    good = run.checkpoint()
    flipped = good[:5000] + bytes([good[5000] ^ 1]) + good[5001:]
    for bad in (b"", good[:20], good[:-1], flipped, other.checkpoint()):
        caplog.clear()
        run = start(make_cell(steps=150))
        run.resume(bad)
        assert run.done == 0 and "starts again" in caplog.text


def test_a_checkpoint_of_a_newer_format_is_refused(make_cell, corpus, monkeypatch):
    cell = make_cell(steps=150)
    run = Run(cell, corpus, CPU, choose_backend(cell, CPU))
    run.advance()
    with monkeypatch.context() as patch:
        patch.setattr("isoflop.trainer.engine.checkpoint.FORMAT", 3)
        newer = run.checkpoint()
    with pytest.raises(InputError, match="newer isoflop"):
        run.resume(newer)


def test_a_nan_stops_the_run_as_diverged(make_cell, corpus):
    cell = make_cell(steps=1000)
    run = Run(cell, corpus, CPU, choose_backend(cell, CPU))
    run.advance()
    run.step.state.weights[:] = torch.nan
    record = run.train(lambda _: None)
    assert (record.status, record.loss, run.done) == ("diverged", None, 200)
    assert "nan at step 101" in record.note and np.isfinite(record.curve).all()


def test_a_finite_blow_up_stops_early_too(make_cell, corpus):
    cell = make_cell(steps=5000, lr=8.0, warmup=1)
    run = Run(cell, corpus, CPU, choose_backend(cell, CPU))
    assert run.train(lambda _: None).status == "diverged" and run.done <= 200


def test_it_trains_and_says_so_without_a_compiler(make_cell, corpus, caplog):
    bare, cell = replace(CPU, can_compile=False), make_cell()
    assert train(cell, corpus, bare).loss == train(cell, corpus).loss and "full speed" in caplog.text
    assert (
        train(cell, corpus, bare, fused=False).status == "done"
        and "C++ compiler. Training is slower" in caplog.text
    )


def test_the_choice_follows_the_hardware(make_cell):
    def overnight(size):
        return make_cell(size, 3000, 256, 64)

    small, large = overnight("128/4/2"), overnight("512/10/8")
    assert str(choose_backend(small, H100)) == "cuda:0, bf16, Triton kernels, Triton attention, CUDA graph"
    assert choose_backend(small, H100, shape_steps=140_000).compiled
    assert (
        str(choose_backend(make_cell("128/4/2", experts=8), H100))
        == "cuda:0, bf16, Triton attention, CUDA graph"
    )
    assert str(choose_backend(make_cell("12/1/1"), H100)) == "cuda:0, bf16, CUDA graph"
    t4 = replace(H100, name="Tesla T4", precision="fp16")
    assert str(choose_backend(replace(small, steps=10_000), t4)) == "cuda:0, fp16, torch.compile, CUDA graph"
    # No shape of `quick` repays compiling: none has 20,000 steps.
    assert not choose_backend(make_cell("32/2/1", 20_000, 64, 16), H100).compiled
    assert str(choose_backend(small, replace(H100, can_compile=False))) == "cuda:0, bf16, CUDA graph"
    assert (H100.runs_at_once(small), H100.runs_at_once(large)) == (4, 2)
    assert choose_backend(large, H100).micro_batch == 64
    assert choose_backend(large, replace(H100, memory=8 * 2**30)).micro_batch == 32
    with_bf16 = replace(CPU, precision="bf16")
    assert [choose_backend(cell, with_bf16).precision for cell in (make_cell(), small)] == ["fp32", "bf16"]
