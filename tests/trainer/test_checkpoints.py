import threading
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch

from isoflop.trainer.engine import checkpoint, loop
from isoflop.trainer.engine.checkpoint import Snapshot, read_checkpoint
from isoflop.trainer.engine.device import choose_backend, describe
from isoflop.trainer.engine.loop import Run

CPU = describe("cpu")
PATIENCE = 30  # seconds, after which a test that would hang fails


@pytest.fixture
def start(make_cell, corpus):
    def run(**settings):
        cell = make_cell(**{"steps": 350} | settings)
        return Run(cell, corpus, CPU, choose_backend(cell, CPU))

    return run


def steps_of(file):
    return len(safetensors.torch.load(file)["losses"])


def test_a_snapshot_is_a_safetensors_file_of_the_tensors_as_they_were(make_cell, tmp_path):
    tensors = {
        "losses": torch.rand(3),
        "flags": torch.tensor([True, False, True]),
        "turned": torch.rand(3, 5).bfloat16().T,
        "count": torch.tensor(7),
        "empty": torch.zeros(0, 2, dtype=torch.float64),
    }
    before = {name: tensor.clone() for name, tensor in tensors.items()}
    snapshot = Snapshot(tensors, make_cell())
    tensors["losses"].zero_()
    path = tmp_path / "file"
    path.write_bytes(snapshot.finish())
    for found in safetensors.torch.load_file(path), read_checkpoint(path.read_bytes(), make_cell(), 0):
        torch.testing.assert_close({name: found[name] for name in before}, before, rtol=0, atol=0)


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_only_adamws_variance_is_kept_and_format_1_resumes_alike(start, monkeypatch, optimizer):
    run = start(optimizer=optimizer)
    run.advance()
    state, new = run.step.state, run.checkpoint()
    unused = run.step.update.hidden if optimizer == "muon" else 0
    assert torch.equal(safetensors.torch.load(new)["variance"], state.variance[unused:])
    assert not state.variance[:unused].any()
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "FORMAT", 1)
        patch.setattr(run.step.update, "adamw_start", 0)
        old = run.checkpoint()
    for file in old, new:
        resumed = start(optimizer=optimizer)
        resumed.resume(file)
        torch.testing.assert_close(resumed.step.state, state, rtol=0, atol=0)


def test_training_goes_on_during_a_delivery(start):
    run, events, trained = start(steps=1000, schedule="wsd"), [], threading.Event()

    def report(progress):
        events.append(progress.steps)
        if progress.steps == run.cell.steps:
            trained.set()

    def deliver(file):
        assert trained.wait(PATIENCE)
        events.append(f"fork at {steps_of(file)}")

    assert run.train(report, on_fork=deliver).status == "done"
    assert events[-4:] == [800, 900, 1000, "fork at 800"]


def test_a_stop_delivers_the_fork_and_then_the_last_step(start):
    run, files = start(steps=1000, schedule="wsd"), []
    record = run.train(lambda _: None, files.append, lambda: run.done > 800, on_fork=files.append)
    assert record is None and [steps_of(file) for file in files] == [800, 900]


def fail(_):
    raise OSError("the disk is gone")


@pytest.mark.parametrize("steps", [150, 1000], ids=["the last", "an earlier one"])
def test_an_error_in_a_delivery_ends_the_run(start, steps):
    run = start(steps=steps)
    with pytest.raises(OSError, match="disk is gone"):
        run.train(lambda _: None, fail, checkpoint_seconds=0)
    assert run.done <= 200


@pytest.mark.parametrize("fails", [False, True])
def test_ctrl_c_waits_for_a_delivery_and_neither_error_hides_the_other(start, monkeypatch, caplog, fails):
    run, files, pressed = start(), [], threading.Event()
    run.advance()

    def press():
        pressed.set()
        raise KeyboardInterrupt

    def deliver(file):
        assert pressed.wait(PATIENCE)
        (fail if fails else files.append)(file)

    monkeypatch.setattr(run, "advance", press)
    with pytest.raises(KeyboardInterrupt):
        run.train(lambda _: None, deliver, checkpoint_seconds=0)
    assert "disk is gone" in caplog.text if fails else steps_of(files[0]) == 100


def test_a_records_seconds_count_its_checkpoints_and_its_speed_does_not(start, monkeypatch):
    run, now = start(), [0.0]

    def slow_snapshot(*arguments):
        now[0] += 1000
        return Snapshot(*arguments)

    monkeypatch.setattr(loop, "time", SimpleNamespace(perf_counter=lambda: now[0], monotonic=lambda: 0))
    monkeypatch.setattr(loop, "Snapshot", slow_snapshot)
    record = run.train(lambda _: None, lambda _: None, checkpoint_seconds=0)
    assert record.seconds == pytest.approx(3000 + run.clock.seconds, abs=500)
    assert run.step_seconds <= run.clock.seconds
