"""Steady training speed, ours beside the baselines.

Each case gets fresh workers, so that its set-up time and peak memory are its own. Ours runs
as it does in a study: one run on every core, or several on a card.
"""

import logging
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ...core.models.architecture import Size
from ...core.models.recipe import CLASSIC
from ...core.models.specs import ADDITION
from ..cell import Cell
from ..cores import cores
from ..data.files import noise_corpus
from ..engine.backend import choose_backend, runs_at_once
from ..engine.link import Job, ProcessLink, Report
from ..engine.loop import Run
from ..hardware import Processor, describe, devices, peak, versions
from ..runners.jobs import stepping, steps_a_second
from ..runners.pool import Pool
from ..study.grid import DataSummary, Grid
from ..study.training import Training
from .stock import StockRun

log = logging.getLogger(__name__)

OURS = "isoflop"
_ENDLESS = 1_000_000  # steps, all of them warm-up
_WARM_STEPS = 5  # of a baseline, by which it has compiled and recorded its graphs

_prepared: list[Callable[[], int]] = []  # in a worker: each trains for a moment, and says how many steps


@dataclass(frozen=True, kw_only=True)
class SpeedCase(Job):
    """A worker runs it twice: to set it up, and to time it."""

    seconds: float
    stock: dict[str, bool] | None = None  # the switches of `StockRun`
    backend: dict[str, Any] = field(default_factory=dict)  # for ours, what to change in the usual backend
    runs: int = 1  # side by side: threads on a GPU, and workers on a CPU
    on_main_thread = True  # the CUDA graphs of torch.compile belong to it

    def _prepare(self, hardware: Processor) -> str:
        """Add a run to `_prepared`, and say how it trains."""
        cell, corpus = self.cell, noise_corpus(self.cell.vocab_size)
        if self.stock is None:
            backend = replace(choose_backend(cell, hardware), **self.backend)
            # Not `_ENDLESS` steps, for which it would try torch.compile against the Triton kernels.
            run = Run(cell, corpus, hardware, backend, shape_steps=1)
            _prepared.append(stepping(run))
            return str(run.backend)
        stock, steps = StockRun(cell, corpus, hardware, **self.stock), 20 if hardware.is_gpu else 1
        stock.advance(_WARM_STEPS if hardware.is_gpu else 2)
        _prepared.append(lambda: (stock.advance(steps), steps)[1])
        return f"{hardware.device}, {stock.precision}"

    def run(self, hardware: Processor, report: Report, stopping: Callable[[], bool]) -> tuple[float, Any]:
        if _prepared:
            speed, memory = steps_a_second(_prepared, self.seconds), _peak_memory(hardware)
            return speed * self.cell.step_tokens, memory and memory // len(_prepared)
        began = time.perf_counter()
        backend, seconds = self._prepare(hardware), time.perf_counter() - began
        while hardware.is_gpu and len(_prepared) < self.runs:
            self._prepare(hardware)
        return seconds, backend


def timing_cell(size: Size, block_size: int, batch_size: int, vocab_size: int = 256, **variant: Any) -> Cell:
    """`variant` takes `experts`, `top_k`, `capacity` and `digits`, which sets the context and vocabulary.

    The recipe is the baselines' own, classic, unless `variant` names a `recipe`.
    """
    task: dict[str, Any] = {"data": ADDITION} if variant.get("digits") else {"block_size": block_size}
    variant.setdefault("recipe", CLASSIC)
    settings = Training(batch_size=batch_size, **task, **variant)
    grid = Grid(settings, DataSummary(len(settings.rules.task.symbols) or vocab_size))
    return replace(grid.cell(size, _ENDLESS), warmup=_ENDLESS)


def ours(cell: Cell, hardware: Processor, seconds: float) -> SpeedCase:
    runs = runs_at_once(cell, hardware) if hardware.is_gpu else cores()
    return SpeedCase(name=OURS, cell=cell, seconds=seconds, runs=runs)


def baselines(cell: Cell, hardware: Processor, seconds: float) -> list[SpeedCase]:
    """Tuned stock is left out on a CPU without bf16 instructions, where it is many times slower."""
    switches = {"stock, eager": {}, "stock, compiled": {"compiled": True}}
    if not hardware.is_gpu and hardware.precision == "bf16":
        switches["tuned stock, eager"] = {"tuned": True}
    if hardware.is_gpu or hardware.precision == "bf16":
        switches["tuned stock, compiled"] = {"tuned": True, "compiled": True}
    return [
        SpeedCase(name=name, cell=cell, seconds=seconds, stock=stock)
        for name, stock in switches.items()
        if hardware.can_compile or "compiled" not in stock
    ]


def _peak_memory(hardware: Processor) -> int | None:
    if hardware.is_gpu:
        return torch.cuda.max_memory_reserved(hardware.device)
    if sys.platform == "win32":
        return None
    if sys.platform == "linux":  # where getrusage would start from the parent's figure
        status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
        return int(status["VmHWM"].split()[0]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


class SpeedTest:
    """A case's workers, set up and waiting to be timed."""

    def __init__(self, case: SpeedCase, hardware: Processor) -> None:
        self.case, self.hardware, self.errors = case, hardware, list[str]()
        self.jobs = [replace(case, name=str(i)) for i in range(1 if hardware.is_gpu else case.runs)]
        self.pool = Pool([partial(ProcessLink, hardware.device, all_cores=True)] * len(self.jobs))
        self.pool.wait_for(len(self.jobs))
        self.setups = self._run()

    def _run(self) -> list[Any]:
        ends = [event.value for event in self.pool.run_alone([] if self.errors else self.jobs)]
        self.errors += [str(end).splitlines()[-1] for end in ends if not isinstance(end, tuple)]
        return ends

    def result(self) -> dict[str, Any]:
        case, cell = self.case, self.case.cell
        row: dict[str, Any] = {"size": str(cell.size), "contender": case.name, "runs": case.runs}
        with closing(self.pool):
            timings = self._run()
        if self.errors:
            return row | {"error": self.errors[0]}
        (speeds, memories), (seconds, backend) = zip(*timings, strict=True), max(self.setups)
        work = cell.work_per_token(fused=case.stock is None and not self.hardware.is_gpu)
        return row | {
            "tokens_per_second": sum(speeds),
            "flops_per_second": sum(speeds) * cell.flops_per_token,
            "mfu": sum(speeds) * work / machine_peak(self.hardware)[0],
            "setup_seconds": seconds,
            "peak_memory": memories[0],
            "backend": backend,
        }


def machine_peak(hardware: Processor) -> tuple[float, str]:
    """One peak for every case: the card's, or that of all cores in their fastest precision."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    rate, source = peak(hardware, hardware.precision)
    torch.set_num_threads(threads)
    return rate * (1 if hardware.is_gpu else cores()), source


def measure_speed(
    sizes: Sequence[Size],
    block_size: int,
    batch_size: int,
    *,
    vocab_size: int = 256,
    baseline: bool = False,
    seconds: float = 3.0,
    device: str | None = None,
    **variant: Any,
) -> dict[str, Any]:
    """Tokens per second, MFU, set-up time (compiling included) and one run's peak memory, for each size.

    `digits` times addition. `experts`, `top_k` and `capacity` time a sparse model, against the dense one.
    """
    hardware, rows = describe(devices(device)[0]), []
    for size in sizes:
        cell = timing_cell(size, block_size, batch_size, vocab_size, **variant)
        others = baselines(cell, hardware, seconds)
        if cell.architecture.experts:
            dense = timing_cell(size, block_size, batch_size, vocab_size, digits=variant.get("digits"))
            others = [replace(ours(dense, hardware, seconds), name=f"{OURS}, dense")]
        block_size = cell.block_size
        for case in [ours(cell, hardware, seconds), *(others if baseline else [])]:
            log.info("Timing %s: %s.", size, case.name)
            rows.append(SpeedTest(case, hardware).result())
    rate, source = machine_peak(hardware)
    about = {"hardware": hardware.name, "device": hardware.device, "cores": cores(), "versions": versions()}
    about |= {"block_size": block_size, "batch_size": batch_size, "peak_flops": rate, "peak": source}
    return about | {"results": rows}
