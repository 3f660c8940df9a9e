import time
from dataclasses import replace
from functools import partial

import pytest

from isoflop.trainer import step, vetting
from isoflop.trainer.backend import Backend
from isoflop.trainer.custom import build_model
from isoflop.trainer.hardware import describe


@pytest.fixture
def vet(make_cell, tmp_path, monkeypatch):
    """Vets "compiled" on the CPU, with the given stand-in for torch.compile."""
    monkeypatch.setenv("ISOFLOP_CACHE", str(tmp_path))
    cell = make_cell()

    def run(compiler, timed=False, **switches):
        monkeypatch.setattr(step, "_compiled", compiler)
        wanted = replace(Backend(micro_batch=6, compiled=True), **switches)
        return vetting.vet(
            cell, partial(build_model, cell.architecture, 0, None), wanted, describe("cpu"), timed
        )

    return run


def spoiling(name, spoil):
    return lambda function: (
        (lambda *a, **k: spoil(function, *a, **k)) if function.__name__ == name else function
    )


def test_what_is_right_is_kept_and_what_cannot_run_here_is_dropped(vet, caplog):
    kept = vet(lambda function: function, graph=True, triton=True)
    assert (kept.compiled, kept.graph, kept.triton) == (True, False, False)
    assert "The CUDA graph is off" in caplog.text and "Triton attention is off" in caplog.text


@pytest.mark.parametrize(
    ("name", "spoil", "reason"),
    [
        ("head_loss", lambda f, *a: 1.01 * f(*a), "losses differ"),
        ("head_loss", lambda f, *a: f(*a) * float("nan"), "losses differ"),
        ("attend", lambda f, x, gain, *a: f(x, gain.detach(), *a), "gradients differ"),
        (
            "adamw",
            lambda f, state, rate, *a, **k: f(state, rate * 0 + 1e-4, *a, **k),
            "differ",
        ),  # a frozen rate
        ("attend", lambda f, *a: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_what_is_wrong_is_dropped_with_its_reason(vet, caplog, name, spoil, reason):
    assert not vet(spoiling(name, spoil)).compiled
    assert reason in caplog.text


def test_what_is_slower_is_dropped_and_the_verdict_is_kept(vet, caplog):
    assert not vet(spoiling("attend", lambda f, *a: (time.sleep(0.1), f(*a))[1]), timed=True).compiled
    assert "slower" in caplog.text
    assert not vet(lambda function: pytest.fail("vetted twice"), timed=True).compiled
