"""Training one cell. Every command and every kind of worker goes through `Run`."""

import ctypes
import hashlib
import logging
import math
import platform
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from ..core.errors import InputError
from .backend import Backend
from .cell import Cell, Record
from .corpus import Corpus, Split
from .custom import ModelFactory, build_model
from .gpu import runner, turn
from .hardware import Hardware, peak, versions
from .placement import CHECKPOINT_SECONDS
from .step import Step
from .vetting import vet

log = logging.getLogger(__name__)

CHECKPOINT_FORMAT = 1
OUT_OF_MEMORY = "it ran out of memory; use a smaller size, a shorter context or fewer workers"
_CURVE_POINTS = 50
_CURVE_SEQUENCES = 256  # behind each point, at the least
_SMOOTHING = 25  # steps


@dataclass(frozen=True)
class Progress:
    steps: int
    loss: float  # training loss over the last few steps
    tokens_per_second: float
    mfu: float
    held_out: float | None  # if it was taken at this step


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)


def _keep_freed_memory() -> None:
    """Or glibc returns each step's activations to the system, and the next step faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        # Padding is what keeps a thread's heaps, which the trim threshold does not govern.
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        for setting, size in ((trim_threshold, 2**30), (top_pad, 2**26), (mmap_threshold, 2**25)):
            ctypes.CDLL(None).mallopt(setting, size)


def _checksum(tensors: dict[str, Tensor], cell: Cell) -> Tensor:
    total = hashlib.sha256(cell.id.encode())
    for name in sorted(tensors):
        total.update(tensors[name].flatten().view(torch.uint8).numpy().data)
    return torch.tensor(list(total.digest()), dtype=torch.uint8)


class Run:
    """A cell in training. Steps go in chunks of about a second, which do not depend on any clock."""

    def __init__(
        self,
        cell: Cell,
        corpus: Corpus,
        hardware: Hardware,
        backend: Backend,
        model: ModelFactory | None = None,
    ) -> None:
        began = time.perf_counter()
        self.cell, self.corpus, self.hardware = cell, corpus, hardware
        self.tokens, self.split = corpus.tokens(), Split(corpus.length, cell.block_size, cell.eval_windows)
        self.chunk = max(1, min(100, int((3e13 if hardware.is_gpu else 3e10) / cell.step_flops)))
        self.losses = np.zeros(cell.steps, np.float32)
        self.done, self.evaluations = 0, list[tuple[float, float]]()
        self.seconds = self.step_seconds = 0.0
        if not hardware.is_gpu:
            _keep_freed_memory()
            torch.set_num_threads(1 if backend.fused else backend.threads)
        if not hardware.can_compile:
            needs = "Triton and a C++ compiler" if hardware.is_gpu else "a C++ compiler"
            effect = (
                "The Numba kernels need none, and run at full speed"
                if backend.fused
                else "Training is slower"
            )
            log.warning("torch.compile is off, for want of %s. %s.", needs, effect)
        build = partial(build_model, cell.architecture, cell.seed, model)
        with turn(backend.device):
            # On a CPU a verdict from timing would make the loss depend on the clock.
            self.backend = vet(cell, build, backend, hardware, timed=hardware.is_gpu)
            self.step = Step(build(), self.backend, (cell.batch_size, cell.block_size + 1), self.chunk)
            self.run_step = runner(self.step)
            rate, self.peak_source = peak(hardware, backend.precision)
        self.peak = rate * backend.threads
        self.setup_seconds = time.perf_counter() - began

    def advance(self) -> Progress:
        """Train one chunk, and evaluate if that is due."""
        cell, start, began = self.cell, self.done, time.perf_counter()
        interval = cell.eval_interval or cell.steps
        stop = min(start + self.chunk, cell.steps, (start // interval + 1) * interval)
        windows = self.split.training(start * cell.batch_size, stop * cell.batch_size, cell.seed)
        batches = torch.from_numpy(self.split.read(self.tokens, windows)).unflatten(0, (stop - start, -1))
        with turn(self.backend.device, shared=self.backend.graph and not cell.model):
            if cell.model:  # it may draw dropout masks, which must not depend on where a run resumed
                torch.manual_seed(cell.seed * 2**32 + start)
            self.step.stage(batches, torch.tensor([cell.rate(i) for i in range(start, stop)]))
            for _ in range(start, stop):
                self.run_step()
        with turn(self.backend.device, shared=True):
            self.losses[start:stop] = self.step.losses[: stop - start].numpy(force=True)
        self.done = stop
        self.step_seconds += time.perf_counter() - began
        if (stop % interval == 0 or stop == cell.steps) and not self.divergence():
            held_out = torch.from_numpy(self.split.read(self.tokens, self.split.held_out()))
            with turn(self.backend.device):
                self.evaluations.append((stop * cell.step_tokens, self.step.evaluate(held_out)))
        self.seconds += time.perf_counter() - began
        return self.progress()

    def progress(self) -> Progress:
        speed = self.done * self.cell.step_tokens / self.step_seconds
        loss = float(self.losses[max(0, self.done - _SMOOTHING) : self.done].mean())
        held_out = dict(self.evaluations[-1:]).get(self.done * self.cell.step_tokens)
        return Progress(self.done, loss, speed, speed * self.cell.flops_per_token / self.peak, held_out)

    def divergence(self) -> str | None:
        """Why the run is not worth finishing, if it is not."""
        recent = self.losses[max(0, self.done - max(self.chunk, _SMOOTHING)) : self.done]
        broken = np.flatnonzero(~np.isfinite(recent))
        if len(broken):
            return f"the loss was {recent[broken[0]]} at step {self.done - len(recent) + broken[0] + 1}"
        # A spike can pass, so only a lasting loss above that of the untrained model counts.
        levels = [loss for _, loss in self.evaluations[-1:] if self.done == self.cell.steps]
        levels += [float(np.median(recent))] if self.done >= _SMOOTHING else []
        for level in levels:
            if not level <= 1.1 * self.losses[0]:
                return f"the loss rose from {self.losses[0]:.3g} to {level:.3g} by step {self.done}"
        return None

    def train(
        self,
        on_progress: Callable[[Progress], None],
        on_checkpoint: Callable[[bytes], None] | None = None,
        stopping: Callable[[], bool] = lambda: False,
        checkpoint_seconds: float = CHECKPOINT_SECONDS,
    ) -> Record | None:
        """Train to the end. Once `stopping`, hand over a checkpoint and return None."""
        due = time.monotonic() + checkpoint_seconds
        while self.done < self.cell.steps and not self.divergence():
            stop = stopping()
            if on_checkpoint and self.done and (stop or time.monotonic() >= due):
                self.corpus.check_unchanged()
                on_checkpoint(self.checkpoint())
                due = time.monotonic() + checkpoint_seconds
            if stop:
                return None
            on_progress(self.advance())
        self.corpus.check_unchanged()
        return self.record()

    def checkpoint(self) -> bytes:
        with turn(self.backend.device):
            tensors = {
                name: tensor.to("cpu", copy=True).contiguous() for name, tensor in self.step.saved().items()
            }
        tensors |= {
            "format": torch.tensor(CHECKPOINT_FORMAT),
            "losses": torch.from_numpy(self.losses[: self.done]),
            "evaluations": torch.tensor(self.evaluations, dtype=torch.float64),
            "seconds": torch.tensor([self.seconds, self.step_seconds]),
        }
        return safetensors.torch.save(tensors | {"checksum": _checksum(tensors, self.cell)})

    def resume(self, checkpoint: bytes) -> None:
        try:
            tensors = safetensors.torch.load(checkpoint)
            whole = torch.equal(tensors.pop("checksum"), _checksum(tensors, self.cell))
        except (SafetensorError, KeyError):
            whole = False
        if not whole:
            log.warning(
                "The checkpoint of %s is truncated or damaged, so that cell starts again.", self.cell.id
            )
            return
        if (version := int(tensors["format"])) > CHECKPOINT_FORMAT:
            raise InputError(
                f"The checkpoint of {self.cell.id} has format {version}, from a newer isoflop. "
                "Upgrade to continue it."
            )
        with turn(self.backend.device):
            self.step.restore(tensors)
        self.done = len(tensors["losses"])
        self.losses[: self.done] = tensors["losses"].numpy()
        self.evaluations = [tuple(point) for point in tensors["evaluations"].tolist()]
        self.seconds, self.step_seconds = tensors["seconds"].tolist()

    def _curve(self) -> list[tuple[float, float]]:
        points = max(1, min(_CURVE_POINTS, self.done, self.done * self.cell.batch_size // _CURVE_SEQUENCES))
        spans = np.array_split(np.arange(self.done), points)
        curve = [
            (float(span.mean() + 0.5) * self.cell.step_tokens, float(self.losses[span].mean()))
            for span in spans
        ]
        return [point for point in curve if math.isfinite(point[1])]

    def record(self) -> Record:
        fault, progress, text = self.divergence(), self.progress(), self.corpus.bytes_per_token
        loss = None if fault else self.evaluations[-1][1]
        return Record(
            cell=self.cell,
            status="diverged" if fault else "done",
            loss=loss,
            bits_per_byte=loss / math.log(2) / text if loss is not None and text else None,
            note=fault or "",
            curve=self._curve(),
            evaluations=[point for point in self.evaluations if math.isfinite(point[1])],
            epochs=self.split.epochs(self.cell.tokens),
            seconds=self.seconds,
            setup_seconds=self.setup_seconds,
            tokens_per_second=progress.tokens_per_second,
            mfu=progress.mfu,
            peak=self.peak_source,
            backend=asdict(self.backend),
            hardware=asdict(self.hardware),
            versions=versions(),
        )
