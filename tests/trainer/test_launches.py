"""What a card would launch, counted on meta tensors, and the batches that it evaluates."""

import pytest
import torch

pytest.importorskip("triton")

from bench.launches import count, meta_step, update
from isoflop.core import Architecture, Size
from isoflop.trainer.engine import step as step_module
from isoflop.trainer.engine.device import Backend
from isoflop.trainer.engine.evaluation import plain_batch
from isoflop.trainer.engine.transformer import build_model


def test_the_count_has_the_copy_of_a_product_out_of_place_and_no_views():
    x = torch.empty(2, 4, 4, device="meta")
    assert count(lambda: torch.baddbmm(x, x.mT, x)).launches == 2
    assert count(lambda: x.baddbmm_(x.mT, x.view(2, 4, 4))).launches == 1


@pytest.mark.parametrize("width", [32, 40, 64, 96, 128, 256, 512])
def test_clipping_muon_and_adamw_take_at_most_35_launches(width):
    assert update(meta_step(width, "triton_step")).launches <= 35


def test_without_triton_muon_takes_at_most_55():
    step = meta_step(128, "graph")
    assert count(lambda: step.update.muon(step.state, step.rates[0])).launches <= 55


@pytest.mark.parametrize(("width", "least_tokens"), [(32, 2**15), (128, 2**15), (512, 2**14)])
def test_the_triton_kernels_evaluate_large_batches_in_bounded_memory(width, least_tokens):
    evaluation = meta_step(width, "triton_step").evaluation
    held = sum(value.nbytes for value in vars(evaluation).values() if isinstance(value, torch.Tensor))
    assert evaluation.tokens.numel() >= least_tokens and held < 1.05 * 2**28


def test_the_plain_layers_take_large_batches_only_on_a_card():
    small, large = Architecture(Size(32, 2, 2), 256, 64), Architecture(Size(1024, 2, 8), 50257, 2048)
    card = Backend(device="cuda:0", micro_batch=4)
    assert plain_batch(small, card) > 256 and plain_batch(large, card) == 4
    assert plain_batch(small, Backend(micro_batch=4)) == 4


@pytest.mark.parametrize("experts", [None, 4])
def test_the_batch_does_not_change_what_is_measured(monkeypatch, experts):
    model = build_model(Architecture(Size(16, 2, 2), 50, 12, experts=experts), 0, None)
    step = step_module.Step(model, Backend(micro_batch=2), (2, 13), 1)
    windows = torch.randint(50, (23, 13), generator=torch.Generator().manual_seed(0))
    small = step.evaluate(windows)
    monkeypatch.setattr(step_module, "plain_batch", lambda *_: 16)
    assert step.evaluate(windows) == pytest.approx(small, rel=1e-5)


def test_a_users_model_keeps_its_batch(monkeypatch):
    layer, batches = torch.nn.Embedding(50, 50), []
    layer.register_forward_pre_hook(lambda _, inputs: batches.append(len(inputs[0])))
    model = build_model(Architecture(Size(16, 1, 1), 50, 12), 0, lambda _: (layer, 1.0))
    monkeypatch.setattr(step_module, "plain_batch", lambda *_: 16)
    step_module.Step(model, Backend(micro_batch=2), (2, 13), 1).evaluate(
        torch.zeros(6, 13, dtype=torch.int64)
    )
    assert batches == [2, 2, 2]
