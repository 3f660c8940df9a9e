"""What a worker can be asked to do, and what it reports."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from ..core.errors import InputError
from .backend import choose_backend
from .cell import RECIPE, Cell, Record
from .corpus import Corpus
from .custom import ModelFactory
from .hardware import Hardware
from .placement import CHECKPOINT_SECONDS
from .run import Run
from .sources import noise_corpus
from .vetting import without_accelerations

log = logging.getLogger(__name__)

_TIMED_SECONDS = 0.5
_TIMED_FLOPS = 2e10  # of one step on a CPU; deeper models are timed on fewer layers


class Event(NamedTuple):
    """From a worker: its `Hardware`, a line to log, a job's `Progress`, checkpoint or result, or its loss."""

    kind: Literal["ready", "log", "progress", "checkpoint", "fork", "result", "lost"]
    job: str
    value: Any


@dataclass(frozen=True, kw_only=True)
class Job:
    name: str
    cell: Cell
    model: ModelFactory | None = None
    shape_steps: int = 0  # of every cell that would share this one's compiled code

    def run(self, hardware: Hardware, send: Callable[[Event], None], stopping: Callable[[], bool]) -> Any:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Train(Job):
    """Gives a `Record`, or None if it was stopped."""

    corpus: Corpus | None
    checkpoint: bytes | None = None
    inherited: bool = False  # the checkpoint is of the cell's trunk
    checkpoint_seconds: float = CHECKPOINT_SECONDS
    plain: bool = False  # leave out the accelerations, after a crash

    def run(
        self, hardware: Hardware, send: Callable[[Event], None], stopping: Callable[[], bool]
    ) -> Record | None:
        if self.cell.recipe != RECIPE:
            raise InputError("A worker has another version of isoflop. Install the same one on every node.")
        backend = choose_backend(self.cell, hardware, shape_steps=self.shape_steps)
        if self.plain and hardware.is_gpu:
            backend = without_accelerations(backend)
        run = Run(self.cell, self.corpus, hardware, backend, self.model)
        log.info("Training with %s.", run.backend)
        if self.checkpoint is not None:
            run.resume(self.checkpoint, self.inherited)
        return run.train(
            lambda progress: send(Event("progress", self.name, progress)),
            lambda checkpoint: send(Event("checkpoint", self.name, checkpoint)),
            stopping,
            self.checkpoint_seconds,
            lambda checkpoint: send(Event("fork", self.name, checkpoint)),
        )


@dataclass(frozen=True, kw_only=True)
class Time(Job):
    """Gives the FLOP/s at which the cell would train, from a moment on random tokens."""

    def run(self, hardware: Hardware, send: Callable[[Event], None], stopping: Callable[[], bool]) -> float:
        cell = self.cell
        backend = choose_backend(cell, hardware, shape_steps=self.shape_steps)
        if backend.fused and cell.step_flops > _TIMED_FLOPS:
            cell = replace(cell, batch_size=backend.micro_batch)
            n_layer = min(cell.size.n_layer, 2 + int(cell.size.n_layer * _TIMED_FLOPS / cell.step_flops))
            cell = replace(cell, size=replace(cell.size, n_layer=n_layer))
            cell = replace(cell, flops_per_token=cell.architecture.flops_per_token)
        cell = replace(cell, steps=100_000, warmup=100_000, eval_interval=None, cooldown=None)
        run = Run(cell, noise_corpus(cell.vocab_size), hardware, backend, self.model)
        began = time.perf_counter()
        while time.perf_counter() - began < _TIMED_SECONDS:
            run.advance()
        return run.progress().tokens_per_second * cell.flops_per_token
