"""What a worker can be asked to do, and what it reports."""

import logging
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial

from ...core.errors import InputError
from ..cell import Cell, Record, Setup
from ..data.corpus import Corpus
from ..data.files import noise_corpus
from ..engine.backend import Backend, choose_backend, halved, runs_at_once
from ..engine.link import Job, Report
from ..engine.loop import Run
from ..engine.precompile import precompile
from ..hardware import Processor
from ..placement import CHECKPOINT_SECONDS

log = logging.getLogger(__name__)

_TIMED_SECONDS = 0.5
_TIMED_FLOPS = 2e10  # of one step on a CPU; deeper models are timed on fewer layers


@dataclass(frozen=True, kw_only=True)
class CellJob(Job):
    shape_steps: int = 0  # of every cell that would share this one's compiled code
    upcoming: Mapping[Cell, int] = field(default_factory=dict)  # a cell of each shape to come, and its steps

    def compile_ahead(self, hardware: Processor) -> None:
        """On a GPU, start helpers on the shapes that will need torch.compile, this one first."""
        for cell, steps in [(self.cell, self.shape_steps), *self.upcoming.items()] if hardware.is_gpu else ():
            backend = choose_backend(cell, hardware, shape_steps=steps)
            if backend.compiled and not backend.triton_step:
                precompile(cell, backend, hardware, self.model)


@dataclass(frozen=True, kw_only=True)
class Train(CellJob):
    """Gives a `Record`, or None if it was stopped."""

    corpus: Corpus | None
    checkpoint: bytes | None = None
    inherited: bool = False  # the checkpoint is of the cell's trunk
    checkpoint_seconds: float = CHECKPOINT_SECONDS
    without: frozenset[str] = frozenset()  # accelerations that have failed on a GPU
    halvings: int = 0  # of the micro-batch: one for each time that the cell has run out of memory
    cores: int = 1

    def backend(self, hardware: Processor) -> Backend:
        backend = choose_backend(self.cell, hardware, self.cores, shape_steps=self.shape_steps)
        for _ in range(self.halvings):
            backend = halved(backend, self.cell) or backend
        return backend.switched(self.without, False) if hardware.is_gpu else backend

    def run(self, hardware: Processor, report: Report, stopping: Callable[[], bool]) -> Record | None:
        if self.cell.recipe.version != type(self.cell.recipe).version:
            raise InputError("A worker has another version of isoflop. Install the same one on every node.")
        self.compile_ahead(hardware)
        backend = self.backend(hardware)
        kinds = "unusable", "progress", "checkpoint", "fork"
        on_error, on_progress, on_checkpoint, on_fork = (partial(report, kind) for kind in kinds)
        run = Run(self.cell, self.corpus, hardware, backend, self.model, self.shape_steps, on_error)
        with closing(run):
            log.info("Training with %s.", run.backend)
            if self.checkpoint is not None:
                run.resume(self.checkpoint, self.inherited)
            return run.train(on_progress, on_checkpoint, stopping, self.checkpoint_seconds, on_fork)


def steps_a_second(advances: list[Callable[[], int]], seconds: float) -> float:
    """Of runs that train side by side, each through a function that says how many steps it took."""

    def count(advance: Callable[[], int]) -> int:
        steps = 0
        while not steps or time.perf_counter() - began < seconds:
            steps += advance()
        return steps

    began, (first, *others) = time.perf_counter(), advances
    with ThreadPoolExecutor(len(advances)) as lanes:
        counts = lanes.map(count, others)
        return (count(first) + sum(counts)) / (time.perf_counter() - began)


def stepping(run: Run) -> Callable[[], int]:
    return lambda: -run.done + run.advance().steps


@dataclass(frozen=True, kw_only=True)
class MeasureSpeed(CellJob):
    """Gives the FLOP/s at which a worker would train such cells, from a moment on random tokens.

    On a GPU it first reports, as its progress, the `Setup` of the shape.
    """

    def run(self, hardware: Processor, report: Report, stopping: Callable[[], bool]) -> float:
        self.compile_ahead(hardware)
        cell = self.cell
        backend = choose_backend(cell, hardware, shape_steps=self.shape_steps)
        if backend.fused and cell.step_flops > _TIMED_FLOPS:
            cell = replace(cell, batch_size=backend.micro_batch)
            n_layer = min(cell.size.n_layer, 2 + int(cell.size.n_layer * _TIMED_FLOPS / cell.step_flops))
            cell = replace(cell, size=replace(cell.size, n_layer=n_layer))
            cell = replace(cell, flops_per_token=cell.architecture.flops_per_token)
        cell = replace(cell, steps=100_000, warmup=100_000, eval_interval=None)
        arguments = cell, noise_corpus(cell.vocab_size), hardware, backend, self.model, self.shape_steps
        with ExitStack() as stack:
            runs = [
                stack.enter_context(closing(Run(*arguments))) for _ in range(runs_at_once(cell, hardware))
            ]
            if hardware.is_gpu:
                on_card = runs[0].setup_clock.seconds
                report("progress", Setup(on_card, runs[0].setup_seconds - on_card))
            return steps_a_second(list(map(stepping, runs)), _TIMED_SECONDS) * cell.step_flops
