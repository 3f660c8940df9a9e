"""What happens around a card, checked without one."""

import queue
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch

from isoflop.core import InputError
from isoflop.trainer import Study, hardware, plan_study
from isoflop.trainer.cell import Record, Setup
from isoflop.trainer.engine import link
from isoflop.trainer.engine import loop as run
from isoflop.trainer.engine import turns as gpu
from isoflop.trainer.engine.backend import ACCELERATIONS, choose_backend
from isoflop.trainer.engine.link import Event, WorkerLost
from isoflop.trainer.engine.turns import CardBroken, Clock
from isoflop.trainer.hardware import Processor, describe, devices
from isoflop.trainer.placement import Placement
from isoflop.trainer.runners import jobs
from isoflop.trainer.runners.pool import Pool
from isoflop.trainer.runners.workers import LocalRunner
from isoflop.trainer.study.sweep import Sweep
from isoflop.trainer.study.timed import Pace

H100 = Processor(
    device="cuda:0", name="NVIDIA H100 80GB HBM3", precision="bf16", can_compile=True, memory=80 * 2**30
)


@pytest.fixture
def cards(monkeypatch):
    def install(*capabilities, starts=True, built_for=("sm_75", "sm_80", "sm_90a", "compute_100")):
        def is_available():
            if not starts:
                warnings.warn("The NVIDIA driver on your system is too old. Please update it.", stacklevel=1)
            return starts

        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "is_available", is_available)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: list(built_for))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda name: capabilities[int(name[5:])])

    return install


@pytest.mark.parametrize(
    ("card", "reason"), [({"starts": False}, "driver on your system is too old"), ({}, "no kernels.*6.1")]
)
def test_a_card_that_torch_cannot_use_leaves_the_cpu_and_a_reason(cards, caplog, card, reason):
    cards((6, 1), **card)
    assert devices(workers=2) == ["cpu", "cpu"] and "on the CPU" in caplog.text
    for wanted in ("cuda", "cuda:0"):
        with pytest.raises(InputError, match=reason):
            devices(wanted)


def test_only_the_cards_without_kernels_are_passed_over(cards):
    cards((7, 0), (7, 5), (8, 9), (9, 0), (9, 1), (12, 0))
    assert devices() == ["cuda:1", "cuda:2", "cuda:3", "cuda:5"]
    cards((9, 4), built_for=["gfx942"])
    assert devices() == ["cuda:0"]


@pytest.mark.parametrize(("visible", "expected"), [(None, "1"), ("4, 6", "6"), ("GPU-a,GPU-b", "GPU-b")])
def test_every_worker_sees_its_card_as_the_first(monkeypatch, visible, expected):
    monkeypatch.setattr(link.os, "environ", {"CUDA_VISIBLE_DEVICES": visible} if visible else {})
    assert link._as_first_card("cuda:1") == ("cuda:0", {"CUDA_VISIBLE_DEVICES": expected})


def test_the_micro_batch_starts_from_free_memory(monkeypatch, make_cell):
    card = SimpleNamespace(name=H100.name, major=9, total_memory=H100.memory)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (8 * 2**30, H100.memory))
    crowded = hardware.describe.__wrapped__("cuda:0")
    assert choose_backend(make_cell("512/10/8", 10, 256, 64), crowded).micro_batch == 32


def test_a_run_that_is_out_of_memory_halves_its_micro_batch_until_it_fits(monkeypatch, make_cell):
    def runner(model, cell, backend, capacity, clock):
        tried.append(backend.micro_batch)
        if backend.micro_batch > room:
            raise torch.OutOfMemoryError
        return SimpleNamespace(backend=backend, step=None)

    monkeypatch.setattr(run, "PreparedStep", runner)
    monkeypatch.setattr(run, "turn", lambda *_, **__: nullcontext())
    monkeypatch.setattr(run, "open_examples", lambda *_: None)
    cell, tried, room = make_cell(batch_size=24), [], 4
    backend = choose_backend(cell, H100).switched(ACCELERATIONS, False)
    run.Run(cell, None, H100, backend)
    assert tried == [24, 12, 6, 3]
    room = 0
    with pytest.raises(torch.OutOfMemoryError):
        run.Run(cell, None, H100, backend)


def test_a_clock_leaves_out_waiting_and_divides_shared_time(monkeypatch):
    now = [0.0]

    @contextmanager
    def stream(device, finishing):
        yield
        finishing.append(SimpleNamespace(synchronize=lambda: None))

    @contextmanager
    def behind_a_compile(shared=gpu._card.shared):
        now[0] += 30
        with shared():
            yield

    monkeypatch.setattr(gpu, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr(gpu, "_own_stream", stream)
    first, second, late = Clock(), Clock(), Clock()
    with gpu.turn("cuda:0", first, shared=True, flops=10):
        now[0] += 1
        with gpu.turn("cuda:0", second, shared=True, flops=70):
            now[0] += 4
    monkeypatch.setattr(gpu._card, "shared", behind_a_compile)
    with gpu.turn("cuda:0", late, shared=True):
        now[0] += 2
    assert (first, second, late) == (Clock(5, 3, 0, 10, 80), Clock(4, 2, 0, 70, 70), Clock(2, 2, 30))
    assert (first.sharing, first.card_over_own, late.card_over_own) == (5 / 3, 8, 1)


def test_runs_on_a_card_replay_together_but_capture_alone():
    card, inside, seen = gpu._Card(), [], []

    def visit(kind):
        with getattr(card, kind)():
            inside.append(kind)
            time.sleep(0.002)
            seen.append(tuple(inside))
            inside.remove(kind)

    with ThreadPoolExecutor(4) as lanes:
        list(lanes.map(visit, (["shared"] * 7 + ["alone"]) * 10))
    assert {together for together in seen if "alone" in together} == {("alone",)}
    assert max(map(len, seen)) > 1


def test_one_compile_does_not_slow_the_forecast_of_later_cells(make_cell):
    cells, pace = [make_cell(steps=10_000, seed=seed) for seed in range(3)], Pace([(1, 1e9)], 1)
    seconds = 4 * pace.seconds(cells[0])
    pace.learn(
        Record(cell=cell, status="done", seconds=seconds, sharing=4, setup_seconds=setup)
        for cell, setup in zip(cells, (1000, 0, 0), strict=True)
    )
    assert pace.correction == pytest.approx(1)


@pytest.fixture
def card_worker(monkeypatch):
    """Replaces the local workers with one that has an H100, and sends `answer`'s events for each job."""

    def install(answer):
        class Link:
            def __init__(self):
                self.events = queue.Queue()
                self.events.put(Event("ready", "", H100))
                started.append(self)

            def send(self, job):
                for kind, value in answer(job) if job else ():
                    self.events.put(Event(kind, job.name, value))

            def receive(self):
                if (event := self.events.get()) is None:
                    raise WorkerLost("killed")
                return event

            def close(self):
                self.events.put(None)

        started = []
        monkeypatch.setattr(Pool, "local", lambda *_: Pool([Link]))
        return started

    return install


def local_sweep(study, on_gpu=None):
    return Sweep(study, LocalRunner(study, Placement(), on_gpu))


def done(job):
    return [("result", Record(cell=job.cell, status="done", loss=2.0, evaluations=[(1, 2.0)]))]


def test_a_failed_capture_restarts_the_worker_and_is_not_held_against_other_cells(
    card_worker, text_file, tmp_path
):
    def answer(job):
        backend = job.backend(H100)
        seen.append((job.cell.size.d_model, backend.graph, backend.triton_step))
        if job.cell.size.d_model == 16 and backend.graph:
            return [("unusable", "graph"), ("result", CardBroken("no capture"))]
        return done(job) if len(workers) > 1 else []

    seen, told, workers = [], [], card_worker(answer)
    study = Study(data=text_file, budgets=1e10, sizes="16/1/1,24/1/1", lr=0.01)
    sweep = local_sweep(study, on_gpu=lambda: told.append("card"))
    sweep.run(tmp_path)
    assert sorted(seen) == [(16, False, True), (16, True, True), (24, True, True), (24, True, True)]
    assert (
        len(workers) == 2
        and sum(sweep.runner.failures.values()) == 1
        and len(sweep.results) == 2
        and told == ["card"]
    )


def test_a_cell_that_ran_out_of_memory_is_tried_with_less_and_keeps_its_kernels(
    card_worker, text_file, tmp_path
):
    def answer(job):
        seen.append(job.backend(H100))
        return done(job) if len(seen) == 3 else [("result", MemoryError("full"))]

    seen = []
    card_worker(answer)
    local_sweep(Study(data=text_file, budgets=1e10, sizes="16/1/1", lr=0.01, batch_size=16)).run(tmp_path)
    assert [(backend.micro_batch, backend.triton_step) for backend in seen] == [
        (16, True),
        (8, True),
        (4, True),
    ]


@pytest.mark.parametrize(("experts", "expected"), [(8, {128, 256}), (1, set())])
def test_the_first_probe_starts_compiling_every_shape_that_repays(
    card_worker, text_file, tmp_path, monkeypatch, experts, expected
):
    def answer(job):
        job.compile_ahead(H100)
        return [("result", InputError("far enough"))]

    compiling = set()
    monkeypatch.setattr(jobs, "precompile", lambda cell, *_: compiling.add(cell.size.d_model))
    card_worker(answer)
    with pytest.raises(InputError, match="far enough"):
        local_sweep(Study(data=text_file, budgets=1e16, sizes="128/4/2,256/8/4", experts=experts)).run(
            tmp_path
        )
    assert compiling == expected


def test_a_plan_counts_compiling(card_worker):
    def seconds(setup):
        card_worker(lambda job: [("progress", setup), ("result", 1e14)])
        return plan_study(Study(budgets=1e15, sizes="128/4/2,256/8/4", lr=1e-3)).seconds

    assert seconds(Setup(on_card=2, off_card=30)) - seconds(Setup(0, 0)) == pytest.approx(34)


HELPED = """
import os, time
from isoflop.core import Size
from isoflop.trainer import hardware
from isoflop.trainer.engine import backend, precompile, vetting
from isoflop.trainer.speed import benchmark
from torch._dynamo.utils import counters

cell, cpu = benchmark.timing_cell(Size(8, 3, 1), 4, 1), hardware.describe("cpu")
wanted = backend.Backend(micro_batch=1, compiled=True)
done = precompile.precompile(cell, wanted, cpu, None)
while not precompile._links:
    time.sleep(0.01)
with precompile.helpers_paused():
    (helper,) = precompile._links
    assert os.waitid(os.P_PID, helper.process.pid, os.WSTOPPED).si_code == os.CLD_STOPPED
done.result()
assert vetting.Vetting(cell, None, cpu, timed=False).choose(wanted) == wanted
assert counters["inductor"]["fxgraph_cache_hit"] and not counters["inductor"]["fxgraph_cache_miss"]
"""


@pytest.mark.skipif(not describe("cpu").can_compile, reason="needs a C++ compiler")
def test_a_helper_can_be_paused_and_leaves_the_worker_nothing_to_compile(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    result = subprocess.run([sys.executable, "-P", "-c", HELPED], capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr


def test_a_ray_address_without_its_client_names_the_extra(monkeypatch):
    pytest.importorskip("ray")
    from isoflop.trainer.runners import cluster

    monkeypatch.setattr(cluster, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"ray\[client\]"):
        cluster._connect("ray://127.0.0.1:10001")
