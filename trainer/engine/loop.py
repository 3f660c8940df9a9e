"""Training one cell, and the examples that it trains on. Every command and worker goes through `Run`."""

import gc
import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, replace

import numpy as np
import torch
from torch import Tensor

from ...core.models.cards import peak_flops
from ...core.models.specs import ADDITION_SYMBOLS, Addition
from ..cell import Cell, ModelFactory, Progress, Record
from ..data.corpus import Corpus
from ..data.split import Split
from ..data.windows import WindowReader
from ..machine import CHECKPOINT_SECONDS, versions
from .checkpoint import Sender, Snapshot, read_checkpoint
from .device import Backend, Clock, Device
from .prepared import PreparedStep, build_in_turn
from .transformer import BLANK
from .vetting import Vetting

log = logging.getLogger(__name__)

_LONGEST_CHUNK = 100  # steps
_CURVE_POINTS = 50
_CURVE_SEQUENCES = 256  # behind each point, at the least
_SMOOTHING = 25  # steps
_DIVERGED = 1.1  # times the untrained model's loss
_PLUS, _EQUALS = map(ADDITION_SYMBOLS.index, "+=")
_HELD_OUT = -1  # a seed that no run has


class Run:
    """A cell in training. Steps go in chunks of about a second, which do not depend on any clock."""

    def __init__(
        self,
        cell: Cell,
        corpus: Corpus | None,
        device: Device,
        backend: Backend,
        model: ModelFactory | None = None,
        shape_steps: int = 0,
        on_error: Callable[[str], None] = lambda name: None,
    ) -> None:
        """`shape_steps` are all that this shape will train for, by default the cell's own. `on_error` is told
        of each acceleration that could not run."""
        began = time.perf_counter()
        self.cell, self.corpus, self.device = cell, corpus, device
        self.examples = open_examples(cell, corpus, device.id)
        self.chunk = max(1, min(_LONGEST_CHUNK, int(device.chunk_flops / cell.step_flops)))
        self.ahead: dict[tuple[int, int], Tensor] = {}  # the next chunk's batches, by its start and stop
        self.done = self.inherited = 0  # steps
        self.losses = np.zeros(cell.steps, np.float32)
        self.evaluations: list[tuple[float, float]] = []  # tokens, held-out loss
        self.measures: dict[str, float] = {}  # of the last evaluation
        self.seconds = self.step_seconds = 0.0
        self.setup_clock, self.clock = Clock(), Clock()

        device.configure(backend)
        if not device.can_compile:
            effect = "Training is slower"
            if backend.fused:
                effect = "The Numba kernels need none, and run at full speed"
            log.warning("torch.compile is off, for want of %s. %s.", device.compiling_needs, effect)
        vetting = Vetting(cell, model, device, device.is_card, self.setup_clock, on_error)
        self.prepared = self._start(vetting, backend, shape_steps or cell.steps)
        self.prepared.clock = self.clock
        self.backend, self.step = self.prepared.backend, self.prepared.step
        with device.turn(self.setup_clock, shared=peak_flops(device.name) is not None):
            rate, self.peak_source = device.peak(backend.precision)
        self.peak = rate * backend.threads
        self.setup_seconds = time.perf_counter() - began - self.setup_clock.waited

    def _start(self, vetting: Vetting, wanted: Backend, steps: int) -> PreparedStep:
        """With ever smaller micro-batches, for as long as a GPU runs out of memory."""
        cell, device, clock = self.cell, self.device, self.setup_clock
        while True:
            try:
                backend = replace(vetting).choose(wanted, steps)
                model = build_in_turn(cell.architecture, cell.seed, vetting.model, device, clock)
                return PreparedStep(model, cell, backend, self.chunk, device, clock)
            except torch.OutOfMemoryError:
                smaller = device.halved(wanted, cell)
                if not smaller:
                    raise
            wanted = smaller
            log.info(
                "%s ran out of memory, and now takes %d sequences at a time.", cell.size, wanted.micro_batch
            )
            with device.turn(clock):
                gc.collect()

    def close(self) -> None:
        self.prepared.close()

    def _stop_after(self, start: int) -> int:
        cell = self.cell
        interval = cell.eval_interval or cell.steps
        stop = min(start + self.chunk, cell.steps, (start // interval + 1) * interval)
        return min(stop, cell.fork) if start < cell.fork else stop

    def _batches(self, start: int, stop: int) -> Tensor:
        batches = self.examples.training(start * self.cell.batch_size, stop * self.cell.batch_size)
        return self.device.pinned(batches.view(stop - start, self.cell.batch_size, -1))

    def advance(self) -> Progress:
        """Train one chunk, and evaluate if that is due. Waiting for a turn on the card is not timed."""
        cell = self.cell
        start, stop = self.done, self._stop_after(self.done)
        began = self.clock.seconds
        with self.prepared.turn((stop - start) * cell.step_flops):
            batches = self.ahead.pop((start, stop), None)
            if batches is None:
                batches = self._batches(start, stop)
            self.step.stage(batches, torch.tensor([cell.rate(i) for i in range(start, stop)]))
            for i in range(start, stop):
                # A user's model may draw dropout masks, which must not depend on where a run started.
                if cell.model and (i == start or cell.trunk):
                    self.device.seed(cell.seed * 2**32 + i)
                self.prepared.run()
            if self.device.is_card and stop < cell.steps:  # while the card is busy
                following = stop, self._stop_after(stop)
                self.ahead = {following: self._batches(*following)}
        with self.device.turn(self.clock, shared=True):
            self.losses[start:stop] = self.step.losses[: stop - start].numpy(force=True)
        self.done = stop
        self.step_seconds += self.clock.seconds - began
        is_due = stop == cell.steps or stop % (cell.eval_interval or cell.steps) == 0
        if is_due and not self.divergence():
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
        levels = []
        if self.evaluations and self.done == self.cell.steps:
            levels.append(self.evaluations[-1][1])
        if self.done >= _SMOOTHING:
            levels.append(float(np.median(recent)))
        for level in levels:
            if not level <= _DIVERGED * self.losses[0]:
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
        """Train to the end, and close. Once `stopping`, hand over a checkpoint and return None.

        `on_checkpoint` and `on_fork` are called on another thread, and have returned before this does.
        """
        due = time.monotonic() + checkpoint_seconds
        stop = False

        def wait() -> None:
            with self._counted():
                sender.wait()

        def send(deliver: Callable[[bytes], None]) -> None:
            wait()  # so that memory holds one snapshot
            sender.send(self.snapshot(), deliver)

        with closing(self), Sender() as sender:
            while self.done < self.cell.steps and not self.divergence():
                stop = stopping()
                if on_checkpoint and self.done and (stop or time.monotonic() >= due):
                    send(on_checkpoint)
                    due = time.monotonic() + checkpoint_seconds
                if stop:
                    break
                on_progress(self.advance())
                sender.check()
                if on_fork and self.done == self.cell.fork and not self.divergence():
                    send(on_fork)
            wait()
        return None if stop else self.record()

    @contextmanager
    def _counted(self) -> Iterator[None]:
        """Time spent on a checkpoint, without any wait for a turn on the card."""
        began, waited = time.perf_counter(), self.clock.waited
        yield
        self.seconds += time.perf_counter() - began - (self.clock.waited - waited)

    def _check_data(self) -> None:
        if self.corpus:
            self.corpus.check_unchanged()

    def snapshot(self) -> Snapshot:
        self._check_data()
        history = {
            "losses": torch.from_numpy(self.losses[: self.done]),
            "evaluations": torch.tensor(self.evaluations, dtype=torch.float64),
            "inherited": torch.tensor(self.inherited),
            "seconds": torch.tensor([self.seconds, self.step_seconds]),
        }
        with self._counted(), self.device.turn(self.clock, shared=True):
            return Snapshot(self.step.saved() | history, self.cell)

    def checkpoint(self) -> bytes:
        return self.snapshot().finish()

    def resume(self, checkpoint: bytes, inherited: bool = False) -> None:
        """An `inherited` checkpoint is of the trunk, whose time another branch has counted."""
        with self._counted():
            tensors = read_checkpoint(checkpoint, self.cell, self.step.update.adamw_start)
            if tensors:
                self._restore(tensors, inherited)

    def _restore(self, tensors: dict[str, Tensor], inherited: bool) -> None:
        with self.device.turn(self.clock, shared=True):
            self.step.restore(tensors)
        self.done = len(tensors["losses"])
        self.losses[: self.done] = tensors["losses"].numpy()
        self.evaluations = [tuple(point) for point in tensors["evaluations"].tolist()]
        self.seconds, self.step_seconds = tensors["seconds"].tolist()
        self.inherited = self.done if inherited else int(tensors.get("inherited", 0))
        if inherited:
            self.seconds = 0.0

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
        fault = self.divergence()
        progress = self.progress()
        measures = {} if fault else self.measures
        loss = None if fault else self.evaluations[-1][1]
        bits_per_byte = epochs = None
        if loss is not None and self.corpus and self.corpus.bytes_per_token:
            bits_per_byte = loss / math.log(2) / self.corpus.bytes_per_token
        if isinstance(self.examples, Windows):
            epochs = self.examples.split.epochs(self.cell.tokens)
        return Record(
            cell=self.cell,
            status="diverged" if fault else "done",
            loss=loss,
            bits_per_byte=bits_per_byte,
            accuracy=measures.get("accuracy"),
            dropped=measures.get("dropped"),
            note=fault or "",
            curve=self._curve(),
            evaluations=[point for point in self.evaluations if math.isfinite(point[1])],
            epochs=epochs,
            inherited_steps=self.inherited,
            seconds=self.seconds,
            setup_seconds=self.setup_seconds,
            sharing=self.clock.sharing,
            tokens_per_second=progress.tokens_per_second,
            mfu=progress.mfu,
            peak=self.peak_source,
            backend=asdict(self.backend),
            hardware=self.device.to_dict(),
            versions=versions(),
        )


def open_examples(cell: Cell, corpus: Corpus | None, device: str) -> "Windows | Sums":
    """What the cell's task trains on and is scored on, as rows of context + 1 tokens."""
    task = cell.recipe.task
    if isinstance(task, Addition):
        return Sums(task.digits, cell.seed, cell.eval_windows, device)
    assert corpus
    return Windows(cell, corpus)


class Windows:
    """Examples from a corpus."""

    def __init__(self, cell: Cell, corpus: Corpus) -> None:
        self.seed = cell.seed
        self.reader = WindowReader(corpus, cell.block_size)
        self.validation = WindowReader(corpus.validation or corpus, cell.block_size)
        self.split = Split(
            corpus.length, cell.block_size, cell.eval_windows, cell.unique_tokens, corpus.validation_length
        )

    def training(self, start: int, stop: int) -> Tensor:
        """The rows at these places in the run's order."""
        return torch.from_numpy(self.reader.read(self.split.training(start, stop, self.seed)))

    def held_out(self) -> Tensor:
        return torch.from_numpy(self.validation.read(self.split.held_out()))


class Sums:
    """Examples that never run out."""

    def __init__(self, digits: int, seed: int, held_out: int, device: str) -> None:
        self.digits, self.seed, self.count, self.device = digits, seed, held_out, device

    def training(self, start: int, stop: int) -> Tensor:
        return sums(start, stop, self.seed, self.digits, self.device)

    def held_out(self) -> Tensor:
        return sums(0, self.count, _HELD_OUT, self.digits, self.device)


def sums(start: int, stop: int, seed: int, digits: int, device: str = "cpu") -> Tensor:
    """A seed's examples with these numbers, such as `142+17=159`, as (examples, 3·digits + 3) tokens.

    Each operand's length is drawn evenly, so that short sums lead up to long ones. Blanks before the question
    put every `=` in one place, and blanks after the answer fill its `digits` + 1 positions. An example is a
    hash of its seed and number, so any device makes the same ones, and a run can resume anywhere.
    """
    key = int(_mix(torch.tensor(seed + 2**32)))
    draws = _mix(_mix(torch.arange(2 * start, 2 * stop, device=device)) ^ key)
    powers = torch.tensor([10**i for i in range(digits + 2)], device=device)
    lengths = ((draws & 0xFFFF) * digits >> 16) + 1
    low = powers.index_select(0, lengths - 1) * (lengths > 1)
    a, b = (low + (_mix(draws) & 2**63 - 1) % (powers.index_select(0, lengths) - low)).view(-1, 2).T
    # Row i holds each number without its last i digits. Dividing floats is exact here, and vectorised.
    heads = (torch.stack([a, b, a + b])[:, None].double() / powers[:, None]).floor_()
    figures = heads[:, :-1].sub(heads[:, 1:], alpha=10).byte()
    present = heads[:, :-1] > 0
    present[:, 0] = True
    figures.masked_fill_(~present, BLANK)
    _, b_length, c_length = present.sum(1)

    tokens = torch.full((stop - start, 3 * digits + 3), BLANK, dtype=torch.uint8, device=device)
    equals = 2 * digits + 1
    place = torch.arange(digits + 1, device=device)
    plus = (equals - 1 - b_length)[:, None]
    tokens[:, digits + 1 : equals] = figures[1, :-1].flip(0).T
    tokens.scatter_(1, plus - 1 - place[:-1], figures[0, :-1].T).scatter_(1, plus, _PLUS)
    tokens[:, equals] = _EQUALS
    # For each length of answer, the order that puts its first figure first and its blanks last.
    turned = torch.stack([(length - 1 - place) % (digits + 1) for length in range(digits + 2)])
    tokens[:, equals + 1 :] = figures[2].T.gather(1, turned.index_select(0, c_length))
    return tokens.long()


def _mix(x: Tensor) -> Tensor:
    """The finaliser of SplitMix64, in signed integers."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ (x >> shift & 2 ** (64 - shift) - 1)) * (factor - 2**64)
    return x ^ (x >> 31 & 2**33 - 1)
