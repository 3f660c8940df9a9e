"""Checking each acceleration against the plain step, the first time that a shape meets a card.

torch.compile is too slow to wait for, so helper processes run it while the card trains. A helper takes one
step, which fills Inductor's cache on disk. The worker then only traces and loads.
"""

import copy
import logging
import math
import signal
import statistics
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor, nn
from torch.nn import functional as F

from ...core.machine import cores
from ...kernels.reference.head import IGNORED
from ..cell import Cell, ModelFactory
from ..machine import digest, remember, versions
from .cuda import CardBroken
from .device import ACCELERATIONS, COMPILE_SECONDS, Backend, Clock, Device
from .prepared import PreparedStep, build_in_turn
from .step import Step, inductor_cache
from .transformer import Transformer, build_model, scored
from .worker import Assignment, ProcessLink, Report

log = logging.getLogger(__name__)

_CHECKS_VERSION = 2  # raise it with any new check, so that stored verdicts are not trusted
_STEPS = 3
_RATE = 1e-5  # small, so that rounding does not send the two runs apart
_TOLERANCE = {"fp32": 5e-3, "fp16": 0.03, "bf16": 0.06}  # relative error of any one parameter's gradient
_UPDATE_RATE = 1e-2  # large, so that weights that have not taken the update give another loss
_UPDATE_SLACK = 3  # times the tolerance, since Newton-Schulz magnifies rounding
_WINDOWS_COMPARED = 4
_LEAST_SPREAD = 0.02  # nats, between the losses of tokens
_SLOWER = 1.02
_SAMPLE_SECONDS = 0.015
_WARM_SAMPLES, _SAMPLES = 2, 5
_COMPILED_MAY_SAVE = 0.1  # of the Triton kernels' time, on a card that they were not tuned for
_CORES_A_HELPER = 3

_one_at_a_time = defaultdict[Any, threading.Lock](threading.Lock)  # by shape
_started: dict[str, Future[None]] = {}  # the shapes that helpers have been given
_links: set[ProcessLink] = set()  # to the helpers
_helpers = threading.Semaphore(max(1, cores() // _CORES_A_HELPER))


@dataclass(frozen=True)
class _TrialRun:
    """What a few steps gave."""

    losses: Tensor
    gradients: list[Tensor]  # Adam's running mean, for each parameter
    moved: Tensor  # how far the weights went
    updates: list[Tensor]  # of each parameter, for a given gradient


@dataclass
class Vetting:
    """Of one shape on one card. What a trial finds is kept for that card and these versions. An error is
    not, since a full disk, a missing header or a broken context says nothing lasting."""

    cell: Cell
    model: ModelFactory | None
    device: Device
    timed: bool  # never on a CPU, where a verdict from timing would make the loss depend on the clock
    clock: Clock = field(default_factory=Clock)
    on_error: Callable[[str], None] = lambda name: None  # told which acceleration raised it

    def choose(self, wanted: Backend, steps: int = 0) -> Backend:
        """The fastest of what is `wanted` and right, for a shape with this many steps to train."""
        self.wanted = wanted
        self.plain = wanted.switched(ACCELERATIONS, False)
        with _one_at_a_time[self.cell.shape]:
            # The graph comes first, so that the others are timed without the cost of launching kernels.
            base = self._add("graph", self.plain)
            kernels = self._add("triton_step", base)
            if kernels.triton_step and _COMPILED_MAY_SAVE * steps * self._seconds(kernels) < COMPILE_SECONDS:
                return kernels
            # Attention comes last, so that it is held against what would run in its place.
            layers = self._add("triton", self._add("compiled", base))
            return min(kernels, layers, key=self._seconds) if kernels.triton_step else layers

    def _add(self, name: str, base: Backend) -> Backend:
        if not getattr(self.wanted, name):
            return base
        candidate = base.switched([name], True)
        level = logging.WARNING
        try:
            if name == "compiled" and self.device.is_card:
                precompile(self.cell, self.wanted, self.device, self.model).result()
            fault = self._verdict(candidate)["fault"]
            if not fault and name != "graph" and self.timed:
                slower = self._seconds(candidate) / self._seconds(base)
                if slower > _SLOWER:
                    fault = f"it is {slower - 1:.0%} slower"
                    level = logging.INFO
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # compilers and drivers raise all kinds
            self.on_error(name)
            if isinstance(error, CardBroken):
                raise
            self.device.check()
            first_line = str(error).strip().partition("\n")[0]
            fault = f"it failed ({type(error).__name__}: {first_line})"
        if fault:
            said = "Training %s on the %s goes without %s: %s."
            log.log(level, said, self.cell.size, self.device.name, ACCELERATIONS[name], fault)
        return base if fault else candidate

    def _seconds(self, backend: Backend) -> float:
        return float(self._verdict(backend)["seconds"]) if self.timed else 0.0

    def _verdict(self, backend: Backend) -> Any:
        def judge() -> dict[str, Any]:
            reference, tolerance = self._reference, _TOLERANCE[backend.precision]
            with self._running(backend) as prepared, self.device.turn(self.clock):
                fault = _fault(self._trial(prepared), reference, tolerance)
                fault = fault or _evaluation_fault(prepared.step, tolerance)
                return {"fault": fault, "seconds": _seconds_a_step(prepared) if self.timed else None}

        key = self.cell.shape, asdict(backend) | {"device": self.device.name}, self.timed, versions()
        return remember("trials", (*key, _CHECKS_VERSION), judge)

    @cached_property
    def _start(self) -> nn.Module:
        # Behind a projection of zeros no gradient flows, and a wrong one would pass.
        architecture = replace(self.cell.architecture, zero_residuals=False)
        model = build_in_turn(architecture, 0, self.model, self.device, self.clock)
        if self.cell.architecture.experts:
            assert isinstance(model, Transformer)
            _settle_routing(model)
        return model

    @cached_property
    def _reference(self) -> _TrialRun:
        with self._running(self.plain) as prepared, prepared.turn():
            return self._trial(prepared)

    def _running(self, backend: Backend) -> closing[PreparedStep]:
        model = copy.deepcopy(self._start)
        return closing(PreparedStep(model, self.cell, backend, _STEPS, self.device, self.clock))

    def _trial(self, prepared: PreparedStep) -> _TrialRun:
        """A few steps from fixed weights on fixed random tokens."""
        step = prepared.step
        start = step.state.weights.clone()
        tokens = torch.randint(
            self.cell.vocab_size, step.batches.shape, generator=torch.Generator().manual_seed(0)
        )
        step.stage(tokens, _RATE * torch.arange(1, _STEPS + 1))
        if self.model:
            self.device.seed(0)
        for _ in range(_STEPS):
            prepared.run()
        sizes = [p.numel() for p in step.parameters]
        gradients, moved = step.state.mean.clone().split(sizes), (step.state.weights - start).norm()
        return _TrialRun(step.losses.clone(), list(gradients), moved, list(_given_update(step).split(sizes)))


def _given_update(step: Step) -> Tensor:
    """How the weights move for a fixed random gradient. A real one's update cannot be compared value by
    value, since Muon and AdamW both magnify its smallest parts, which are rounding."""
    state, start = step.state, step.state.weights.clone()
    state.mean.zero_()
    state.variance.zero_()
    state.grads.normal_(generator=torch.Generator(start.device).manual_seed(0)).mul_(state.loss_scale)
    step.update(state, step.rates.new_full((), _UPDATE_RATE))
    return (state.weights - start).cpu()  # to spare the card's memory


def _fault(trial: _TrialRun, plain: _TrialRun, tolerance: float) -> str | None:
    # Written so that a NaN fails each comparison.
    if not torch.allclose(trial.losses, plain.losses, rtol=tolerance / 10):
        return "its losses differ from the plain step's"
    floor = 1e-3 * max(float(gradient.norm()) for gradient in plain.gradients)
    for ours, theirs in zip(trial.gradients, plain.gradients, strict=True):
        if not (ours - theirs).norm() <= tolerance * (theirs.norm() + floor):
            return "its gradients differ from the plain step's"
    if not torch.isclose(trial.moved, plain.moved, rtol=tolerance):
        return "its update differs from the plain step's"
    for ours, theirs in zip(trial.updates, plain.updates, strict=True):
        if not (ours - theirs).norm() <= _UPDATE_SLACK * tolerance * theirs.norm():
            return "its update differs from the plain step's"
    return None


@torch.no_grad()
def _evaluation_fault(step: Step, tolerance: float) -> str | None:
    """The Triton kernels' evaluation against the plain layers', on the same weights.

    On random tokens a wrong model has much the same mean loss, so some windows are compared token by token.
    """
    if not step.evaluation:
        return None
    model, batch = step.evaluation.model, step.evaluation.batch
    architecture, fault = model.architecture, "its held-out loss differs from the plain evaluation's"
    shape = batch + 1 + batch // 2, architecture.block_size + 1  # with a last pass that is not full
    windows = torch.randint(architecture.vocab_size, shape, generator=torch.Generator().manual_seed(0))
    windows = windows.to(step.backend.device)
    tokens = windows[:batch, :-1]
    targets = scored(architecture, tokens, windows[:batch, 1:])
    some = torch.linspace(0, batch - 1, min(batch, _WINDOWS_COMPARED)).long().tolist()
    ours = step.evaluation.token_losses(tokens, targets)[some]
    with step.backend.autocast():
        plain = torch.stack([_token_losses(model, tokens[i], targets[i]) for i in some])
    counted = plain[targets[some] != IGNORED]
    spread = (counted - counted.mean()).norm() + _LEAST_SPREAD * math.sqrt(len(counted))
    if not (ours - plain).norm() <= tolerance * spread:
        return fault
    means = (step.evaluate(windows, plain=is_plain)["loss"] for is_plain in (False, True))
    return None if math.isclose(*means, rel_tol=tolerance / 10) else fault


def _token_losses(model: Transformer, tokens: Tensor, targets: Tensor) -> Tensor:
    """Of one window, by the plain layers."""
    logits = model.layers.logits(model.features(tokens[None])[0], model.final_gain, model.embedding)
    return F.cross_entropy(logits[0].float(), targets, ignore_index=IGNORED, reduction="none")


@torch.no_grad()
def _settle_routing(model: Transformer) -> None:
    """Rounding breaks near-ties between experts either way, and two right steps then differ by 10% and more.

    So two columns of the residual stream are kept for the routers, which read nothing else. Experts lie
    around a circle in that plane, and each token a quarter of the way from one to the next: no ties.
    """
    experts = model.architecture.experts or 1

    def around(places: Tensor) -> Tensor:
        return torch.view_as_real(torch.polar(torch.ones(()), 2 * math.pi / experts * places))

    model.embedding[:, :2] = 4 * model.embedding.std() * around(torch.arange(len(model.embedding)) + 0.25)
    if model.positions is not None:
        model.positions[:, :2] = 0
    for shift, block in enumerate(model.blocks):
        parts: Any = block
        parts.out[:2] = parts.down[:, :2] = 0
        parts.router.zero_()[:, :2] = around(torch.arange(experts) + float(shift))


def _seconds_a_step(prepared: PreparedStep) -> float:
    """The median of several samples, once the other runs' work has drained and the card's clock has risen."""
    samples = []
    with helpers_paused():
        for _ in range(_WARM_SAMPLES + _SAMPLES):
            prepared.device.synchronize()
            began = time.perf_counter()
            steps = 0
            while not steps or time.perf_counter() - began < _SAMPLE_SECONDS:
                prepared.step.slot.zero_()
                for _ in range(_STEPS):
                    prepared.run()
                prepared.device.synchronize()
                steps += _STEPS
            samples.append((time.perf_counter() - began) / steps)
    return statistics.median(samples[_WARM_SAMPLES:])


def precompile(cell: Cell, backend: Backend, device: Device, model: ModelFactory | None) -> Future[None]:
    """Start compiling this shape, unless that has begun. It keeps no process alive."""
    backend = backend.switched(["graph", "triton_step"], False)
    done: Future[None] = Future()
    work = _Compile(name="compile", cell=cell, backend=backend, model=model, threads=torch.get_num_threads())
    key = digest([cell.shape, backend, work.threads, device.name, versions()])
    if _started.setdefault(key, done) is done:
        threading.Thread(target=_help, args=(work, key, done), daemon=True).start()
    return _started[key]


@contextmanager
def helpers_paused() -> Iterator[None]:
    """Helpers time kernels on the card too, which would make a step that is being timed look slow."""
    processes = [link.process for link in _links.copy()]
    try:
        for process in processes:
            process.send_signal(signal.SIGSTOP)  # nothing, once it has ended
        yield
    finally:
        for process in processes:
            process.send_signal(signal.SIGCONT)


def _help(work: "_Compile", key: str, done: Future[None]) -> None:
    """A failure is not reported here: the worker will meet it too, and say what it is."""
    try:
        with suppress(Exception):
            # The mark lies in Inductor's cache, so that they vanish together. The lock is for other workers.
            mark = inductor_cache() / "isoflop" / key
            with FileLock(mark.with_suffix(".lock")):
                if not mark.exists() and _compiled_by_helper(work):
                    mark.touch()
    finally:
        done.set_result(None)


def _compiled_by_helper(work: "_Compile") -> bool:
    with _helpers, closing(ProcessLink(work.backend.device, pausable=True)) as link:
        _links.add(link)
        link.send(work)
        event = link.receive()
        while event.kind != "result":
            event = link.receive()
        return event.value is None


@dataclass(frozen=True, kw_only=True)
class _Compile(Assignment):
    """What a helper does: each step that vetting may try."""

    backend: Backend
    threads: int  # the worker's, since Inductor's cache key has them

    def run(self, device: Device, report: Report, stopping: Callable[[], bool]) -> None:
        cell = self.cell
        torch.set_num_threads(self.threads)
        for triton in {False, self.backend.triton}:
            model = build_model(cell.architecture, 0, self.model)
            backend = replace(self.backend, device=device.id, triton=triton)
            step = Step(model, backend, (cell.batch_size, cell.block_size + 1), 1, cell.recipe.optimizer)
            if isinstance(model, Transformer):  # layers share their code, and the card its memory
                del model.blocks[2:]
                model.architecture = replace(
                    cell.architecture, size=replace(cell.size, n_layer=len(model.blocks))
                )
            step()
