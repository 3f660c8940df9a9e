"""Training one cell. Every command and every kind of worker goes through `Run`."""

import ctypes
import gc
import hashlib
import logging
import math
import platform
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, replace

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from ...core.errors import InputError
from ...core.models.cards import peak_flops
from ..cell import Cell, ModelFactory, Progress, Record
from ..data.corpus import Corpus
from ..hardware import Processor, peak, versions
from ..placement import CHECKPOINT_SECONDS
from .backend import Backend, halved
from .cuda_graph import PreparedStep, build_in_turn
from .examples import Windows, open_examples
from .turns import Clock, turn
from .vetting import Vetting

log = logging.getLogger(__name__)

CHECKPOINT_FORMAT = 1
OUT_OF_MEMORY = "it ran out of memory; use a smaller size, a shorter context or fewer workers"
_CURVE_POINTS = 50
_CURVE_SEQUENCES = 256  # behind each point, at the least
_SMOOTHING = 25  # steps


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
    # Up to the fork, a checkpoint serves every branch of the trunk.
    total = hashlib.sha256(
        (cell.trunk if cell.trunk and len(tensors["losses"]) <= cell.fork else cell.id).encode()
    )
    for name in sorted(tensors):
        total.update(tensors[name].flatten().view(torch.uint8).numpy().data)
    return torch.tensor(list(total.digest()), dtype=torch.uint8)


class Run:
    """A cell in training. Steps go in chunks of about a second, which do not depend on any clock."""

    def __init__(
        self,
        cell: Cell,
        corpus: Corpus | None,
        hardware: Processor,
        backend: Backend,
        model: ModelFactory | None = None,
        shape_steps: int = 0,
        on_error: Callable[[str], None] = lambda name: None,
    ) -> None:
        """`shape_steps` are all that this shape will train for, by default the cell's own. `on_error` is told
        of each acceleration that could not run."""
        began = time.perf_counter()
        self.cell, self.corpus, self.hardware = cell, corpus, hardware
        self.examples, self.measures = open_examples(cell, corpus, backend.device), dict[str, float]()
        self.chunk = max(1, min(100, int((3e13 if hardware.is_gpu else 3e10) / cell.step_flops)))
        self.losses = np.zeros(cell.steps, np.float32)
        self.done, self.inherited, self.evaluations = 0, 0, list[tuple[float, float]]()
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
        self.setup_clock, self.clock, self.ahead = Clock(), Clock(), dict[tuple[int, int], Tensor]()
        vetting = Vetting(cell, model, hardware, hardware.is_gpu, self.setup_clock, on_error)
        self.prepared = self._start(vetting, backend, shape_steps or cell.steps)
        self.backend, self.step, self.prepared.clock = self.prepared.backend, self.prepared.step, self.clock
        with turn(backend.device, self.setup_clock, shared=peak_flops(hardware.name) is not None):
            rate, self.peak_source = peak(hardware, backend.precision)
        self.peak = rate * backend.threads
        self.setup_seconds = time.perf_counter() - began - self.setup_clock.waited

    def _start(self, vetting: Vetting, wanted: Backend, steps: int) -> PreparedStep:
        """With ever smaller micro-batches, for as long as a GPU runs out of memory."""
        cell, clock = self.cell, self.setup_clock
        while True:
            try:
                backend = replace(vetting).choose(wanted, steps)
                model = build_in_turn(cell.architecture, cell.seed, vetting.model, backend.device, clock)
                return PreparedStep(model, cell, backend, self.chunk, clock)
            except torch.OutOfMemoryError:
                if not (smaller := halved(wanted, cell)):
                    raise
            wanted = smaller
            log.info(
                "%s ran out of memory, and now takes %d sequences at a time.", cell.size, wanted.micro_batch
            )
            with turn(wanted.device, clock):
                gc.collect()

    def close(self) -> None:
        self.prepared.close()

    def _stop_after(self, start: int) -> int:
        cell, interval = self.cell, self.cell.eval_interval or self.cell.steps
        stop = min(start + self.chunk, cell.steps, (start // interval + 1) * interval)
        return min(stop, cell.fork) if start < cell.fork else stop

    def _batches(self, start: int, stop: int) -> Tensor:
        batches = self.examples.training(start * self.cell.batch_size, stop * self.cell.batch_size)
        batches = batches.view(stop - start, self.cell.batch_size, -1)
        return batches.pin_memory() if self.hardware.is_gpu and batches.is_cpu else batches

    def advance(self) -> Progress:
        """Train one chunk, and evaluate if that is due. Waiting for a turn on the card is not timed."""
        cell, start, stop, began = self.cell, self.done, self._stop_after(self.done), self.clock.seconds
        with self.prepared.turn((stop - start) * cell.step_flops):
            batches = (
                self.ahead.pop((start, stop)) if (start, stop) in self.ahead else self._batches(start, stop)
            )
            self.step.stage(batches, torch.tensor([cell.rate(i) for i in range(start, stop)]))
            for i in range(start, stop):
                # A user's model may draw dropout masks, which must not depend on where a run started.
                if cell.model and (i == start or cell.trunk):
                    torch.manual_seed(cell.seed * 2**32 + i)
                self.prepared.run()
            if self.hardware.is_gpu and stop < cell.steps:  # while the card is busy
                following = stop, self._stop_after(stop)
                self.ahead = {following: self._batches(*following)}
        with turn(self.backend.device, self.clock, shared=True):
            self.losses[start:stop] = self.step.losses[: stop - start].numpy(force=True)
        self.done = stop
        self.step_seconds += self.clock.seconds - began
        if (stop % (cell.eval_interval or cell.steps) == 0 or stop == cell.steps) and not self.divergence():
            with self.prepared.turn():
                self.measures = self.step.evaluate(self.examples.held_out())
            self.evaluations.append((stop * cell.step_tokens, self.measures["loss"]))
        self.seconds += self.clock.seconds - began
        return self.progress()

    def progress(self) -> Progress:
        speed = self.done * self.cell.step_tokens / self.step_seconds
        loss = float(self.losses[max(0, self.done - _SMOOTHING) : self.done].mean())
        held_out = dict(self.evaluations[-1:]).get(self.done * self.cell.step_tokens)
        mfu = speed * self.clock.card_over_own * self.cell.work_per_token(self.backend.fused) / self.peak
        return Progress(self.done, loss, speed, mfu, held_out)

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
        on_fork: Callable[[bytes], None] | None = None,
    ) -> Record | None:
        """Train to the end, and close. Once `stopping`, hand over a checkpoint and return None."""
        due = time.monotonic() + checkpoint_seconds
        with closing(self):
            while self.done < self.cell.steps and not self.divergence():
                stop = stopping()
                if on_checkpoint and self.done and (stop or time.monotonic() >= due):
                    on_checkpoint(self.checkpoint())
                    due = time.monotonic() + checkpoint_seconds
                if stop:
                    return None
                on_progress(self.advance())
                if on_fork and self.done == self.cell.fork and not self.divergence():
                    on_fork(self.checkpoint())
        return self.record()

    def _check_data(self) -> None:
        if self.corpus:
            self.corpus.check_unchanged()

    def checkpoint(self) -> bytes:
        self._check_data()
        with turn(self.backend.device, self.setup_clock, shared=True):
            tensors = {
                name: tensor.to("cpu", copy=True).contiguous() for name, tensor in self.step.saved().items()
            }
        tensors |= {
            "format": torch.tensor(CHECKPOINT_FORMAT),
            "losses": torch.from_numpy(self.losses[: self.done]),
            "evaluations": torch.tensor(self.evaluations, dtype=torch.float64),
            "inherited": torch.tensor(self.inherited),
            "seconds": torch.tensor([self.seconds, self.step_seconds]),
        }
        return safetensors.torch.save(tensors | {"checksum": _checksum(tensors, self.cell)})

    def resume(self, checkpoint: bytes, inherited: bool = False) -> None:
        """An `inherited` checkpoint is of the trunk, whose time another branch has counted."""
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
        with turn(self.backend.device, self.setup_clock, shared=True):
            self.step.restore(tensors)
        self.done = len(tensors["losses"])
        self.losses[: self.done] = tensors["losses"].numpy()
        self.evaluations = [tuple(point) for point in tensors["evaluations"].tolist()]
        self.seconds, self.step_seconds = tensors["seconds"].tolist()
        self.inherited = self.done if inherited else int(tensors.get("inherited", 0))
        self.seconds *= not inherited

    def _curve(self) -> list[tuple[float, float]]:
        points = max(1, min(_CURVE_POINTS, self.done, self.done * self.cell.batch_size // _CURVE_SEQUENCES))
        spans = np.array_split(np.arange(self.done), points)
        curve = [
            (float(span.mean() + 0.5) * self.cell.step_tokens, float(self.losses[span].mean()))
            for span in spans
        ]
        return [point for point in curve if math.isfinite(point[1])]

    def record(self) -> Record:
        self._check_data()
        fault, progress, corpus = self.divergence(), self.progress(), self.corpus
        text, measures = corpus and corpus.bytes_per_token, {} if fault else self.measures
        loss, examples = None if fault else self.evaluations[-1][1], self.examples
        return Record(
            cell=self.cell,
            status="diverged" if fault else "done",
            loss=loss,
            bits_per_byte=loss / math.log(2) / text if loss is not None and text else None,
            accuracy=measures.get("accuracy"),
            dropped=measures.get("dropped"),
            note=fault or "",
            curve=self._curve(),
            evaluations=[point for point in self.evaluations if math.isfinite(point[1])],
            epochs=examples.split.epochs(self.cell.tokens) if isinstance(examples, Windows) else None,
            inherited_steps=self.inherited,
            seconds=self.seconds,
            setup_seconds=self.setup_seconds,
            sharing=self.clock.sharing,
            tokens_per_second=progress.tokens_per_second,
            mfu=progress.mfu,
            peak=self.peak_source,
            backend=asdict(self.backend),
            hardware=asdict(self.hardware),
            versions=versions(),
        )
