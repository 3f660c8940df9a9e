import logging
import time
from dataclasses import replace

import pytest
import torch
from torch import nn

from isoflop.trainer.engine import step, vetting
from isoflop.trainer.engine.cuda import CardBroken
from isoflop.trainer.engine.device import Backend, describe
from isoflop.trainer.engine.vetting import Vetting

CPU = describe("cpu")


@pytest.fixture(autouse=True)
def no_verdicts(tmp_path, monkeypatch):
    monkeypatch.setenv("ISOFLOP_CACHE", str(tmp_path))


@pytest.fixture
def vet(make_cell, monkeypatch):
    """Vets "compiled" on the CPU, with the given stand-in for torch.compile."""

    def run(compiler, cell=None, timed=False, errors=None, **switches):
        cell = cell or make_cell()
        monkeypatch.setattr(step, "compile_layer", compiler)
        wanted = replace(Backend(micro_batch=cell.batch_size, compiled=True), **switches)
        return Vetting(cell, None, CPU, timed, on_error=([] if errors is None else errors).append).choose(
            wanted
        )

    return run


def spoiling(name, spoil):
    return lambda function: (
        (lambda *a, **k: spoil(function, *a, **k)) if function.__name__ == name else function
    )


def test_what_is_right_is_kept_and_what_cannot_run_here_is_dropped(vet, caplog):
    kept = vet(lambda function: function, graph=True, triton=True)
    assert (kept.compiled, kept.graph, kept.triton) == (True, False, False)
    assert "goes without CUDA graph" in caplog.text and "goes without Triton attention" in caplog.text


@pytest.mark.parametrize(
    ("name", "spoil", "reason"),
    [
        ("head_loss", lambda f, *a: 1.01 * f(*a), "losses differ"),
        ("head_loss", lambda f, *a: f(*a) * float("nan"), "losses differ"),
        ("attend", lambda f, x, gain, *a: f(x, gain.detach(), *a), "gradients differ"),
        ("adamw", lambda f, state, rate, *a, **k: f(state, rate * 0 + 1e-5, *a, **k), "update differs"),
    ],
)
def test_what_is_wrong_is_dropped_with_its_reason_and_not_tried_again(vet, caplog, name, spoil, reason):
    assert not vet(spoiling(name, spoil)).compiled
    assert reason in caplog.text
    assert not vet(lambda function: pytest.fail("vetted twice")).compiled


def test_what_is_slower_is_dropped(vet, caplog):
    caplog.set_level(logging.INFO, "isoflop")
    assert not vet(spoiling("attend", lambda f, *a: (time.sleep(0.05), f(*a))[1]), timed=True).compiled
    assert "slower" in caplog.text


def raising(error):
    def fail(*_):
        raise error

    return spoiling("attend", fail)


def test_an_error_is_reported_and_never_stored(vet, caplog):
    errors = []
    assert not vet(raising(OSError("Python.h: No such file")), errors=errors).compiled
    assert errors == ["compiled"] and "Python.h" in caplog.text
    for error in (torch.OutOfMemoryError, CardBroken):
        with pytest.raises(error):
            vet(raising(error()), errors=errors)
    assert errors == ["compiled"] * 2  # memory is not the acceleration's fault
    assert vet(lambda function: function).compiled


def rounding_otherwise(function):
    """Right, but each layer's input is off by what bf16 would lose."""

    def nudged(x, *rest, **options):
        return function(x + (x.bfloat16().float() - x).detach(), *rest, **options)

    return nudged if function.__name__ in ("attend", "experts") else function


def test_experts_pass_when_only_rounding_differs(vet, make_cell, monkeypatch, tmp_path):
    cell = make_cell("96/6/3", block_size=64, batch_size=4, experts=8)
    monkeypatch.setitem(vetting._TOLERANCE, "fp32", 0.01)
    assert vet(rounding_otherwise, cell).compiled
    monkeypatch.setenv("ISOFLOP_CACHE", str(tmp_path / "other"))
    monkeypatch.setattr(vetting, "_settle_routing", lambda model: None)
    assert not vet(rounding_otherwise, cell).compiled


@pytest.mark.parametrize("wrong", range(5), ids=["input", "gain", "router", "up", "down"])
def test_a_wrong_gradient_of_the_experts_is_caught_at_bf16s_tolerance(vet, make_cell, caplog, wrong):
    def spoil(function, *args):
        args = list(args)
        args[wrong] = 1.15 * args[wrong] - 0.15 * args[wrong].detach()
        return function(*args)

    assert not vet(spoiling("experts", spoil), make_cell("32/2/1", experts=8), precision="bf16").compiled
    assert "gradients differ" in caplog.text


@pytest.mark.skipif(not CPU.can_compile, reason="needs a C++ compiler")
def test_a_users_model_with_dropout_passes(make_cell):
    def model(architecture):
        return nn.Sequential(nn.Embedding(256, 16), nn.Dropout(0.5), nn.Linear(16, 256)), 1e4

    wanted = Backend(micro_batch=6, compiled=True)
    assert Vetting(make_cell(model=model), model, CPU, timed=False).choose(wanted) == wanted


@pytest.mark.parametrize(
    ("milliseconds", "steps", "chosen", "compiles"),
    [
        ({"triton_step": 1}, 10**4, {"triton_step"}, False),
        ({"triton_step": 1, "compiled": 2, "compiled triton": 2}, 10**6, {"triton_step"}, True),
        ({"triton_step": 3, "compiled": 2, "compiled triton": 1.5}, 10**6, {"compiled", "triton"}, True),
        # Triton attention beats the plain SDPA here, and loses to the compiled one that would run instead.
        ({"triton_step": 9, "compiled": 2, "compiled triton": 2.5}, 10**4, {"compiled"}, True),
    ],
)
def test_the_fastest_is_chosen_and_compiling_is_tried_only_where_it_may_repay(
    make_cell, monkeypatch, milliseconds, steps, chosen, compiles
):
    tried = set()

    def used(backend):
        return [name for name in ("triton_step", "compiled", "triton") if getattr(backend, name)]

    def verdict(self, backend):
        tried.update(used(backend))
        return {"fault": None, "seconds": (milliseconds | {"": 5})[" ".join(used(backend))] / 1000}

    monkeypatch.setattr(Vetting, "_verdict", verdict)
    wanted = Backend(micro_batch=6, triton_step=True, compiled=True, triton=True, graph=True)
    backend = Vetting(make_cell(), None, CPU, timed=True).choose(wanted, steps)
    assert set(used(backend)) == chosen and backend.graph and ("compiled" in tried) == compiles
