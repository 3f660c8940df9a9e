"""Checking each acceleration against the plain step, the first time that a shape meets a card."""

import copy
import logging
import math
import statistics
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ..cache import remember
from ..cell import Cell, ModelFactory
from ..hardware import Processor, versions
from .backend import ACCELERATIONS, COMPILE_SECONDS, Backend
from .cuda_graph import PreparedStep, build_in_turn
from .precompile import helpers_paused, precompile
from .transformer import Transformer
from .turns import CardBroken, Clock, check_card, turn

log = logging.getLogger(__name__)

_STEPS = 3
_RATE = 1e-5  # small, so that rounding does not send the two runs apart
_TOLERANCE = {"fp32": 5e-3, "fp16": 0.03, "bf16": 0.06}  # relative error of any one parameter's gradient
_SLOWER = 1.02
_SAMPLE_SECONDS, _WARM_SAMPLES, _SAMPLES = 0.015, 2, 5
_COMPILED_MAY_SAVE = 0.1  # of the Triton kernels' time, on a card that they were not tuned for

_one_at_a_time = defaultdict[Any, threading.Lock](threading.Lock)  # by shape


@dataclass(frozen=True)
class Trial:
    losses: Tensor
    gradients: list[Tensor]  # Adam's running mean, for each parameter
    moved: Tensor  # how far the weights went


def _fault(trial: Trial, plain: Trial, tolerance: float) -> str | None:
    # Written so that a NaN fails each comparison.
    if not torch.allclose(trial.losses, plain.losses, rtol=tolerance / 10):
        return "its losses differ from the plain step's"
    floor = 1e-3 * max(float(gradient.norm()) for gradient in plain.gradients)
    for ours, theirs in zip(trial.gradients, plain.gradients, strict=True):
        if not (ours - theirs).norm() <= tolerance * (theirs.norm() + floor):
            return "its gradients differ from the plain step's"
    if not torch.isclose(trial.moved, plain.moved, rtol=tolerance):
        return "its update differs from the plain step's"
    return None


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


@helpers_paused()
def _seconds_a_step(prepared: PreparedStep) -> float:
    """The median of several samples, once the other runs' work has drained and the card's clock has risen."""
    step, samples = prepared.step, []
    wait: Callable[[], object] = torch.cuda.synchronize if step.slot.is_cuda else lambda: None
    for _ in range(_WARM_SAMPLES + _SAMPLES):
        wait()
        began, steps = time.perf_counter(), 0
        while not steps or time.perf_counter() - began < _SAMPLE_SECONDS:
            step.slot.zero_()
            for _ in range(_STEPS):
                prepared.run()
            wait()
            steps += _STEPS
        samples.append((time.perf_counter() - began) / steps)
    return statistics.median(samples[_WARM_SAMPLES:])


@dataclass
class Vetting:
    """Of one shape on one card. What a trial finds is kept for that card and these versions. An error is
    not, since a full disk, a missing header or a broken context says nothing lasting."""

    cell: Cell
    model: ModelFactory | None
    hardware: Processor
    timed: bool  # never on a CPU, where a verdict from timing would make the loss depend on the clock
    clock: Clock = field(default_factory=Clock)
    on_error: Callable[[str], None] = lambda name: None  # told which acceleration raised it

    def choose(self, wanted: Backend, steps: int = 0) -> Backend:
        """The fastest of what is `wanted` and right, for a shape with this many steps to train."""
        self.wanted, self.plain = wanted, wanted.switched(ACCELERATIONS, False)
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
        candidate, level = base.switched([name], True), logging.WARNING
        try:
            if name == "compiled" and self.hardware.is_gpu:
                precompile(self.cell, self.wanted, self.hardware, self.model).result()
            fault = self._verdict(candidate)["fault"]
            if not fault and name != "graph" and self.timed:
                slower = self._seconds(candidate) / self._seconds(base)
                fault, level = f"it is {slower - 1:.0%} slower" if slower > _SLOWER else None, logging.INFO
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # compilers and drivers raise all kinds
            self.on_error(name)
            if isinstance(error, CardBroken):
                raise
            check_card(base.device)
            fault = f"it failed ({type(error).__name__}: {str(error).strip().partition(chr(10))[0]})"
        if fault:
            said = "Training %s on the %s goes without %s: %s."
            log.log(level, said, self.cell.size, self.hardware.name, ACCELERATIONS[name], fault)
        return base if fault else candidate

    def _seconds(self, backend: Backend) -> float:
        return float(self._verdict(backend)["seconds"]) if self.timed else 0.0

    def _verdict(self, backend: Backend) -> Any:
        def judge() -> dict[str, Any]:
            reference = self._reference
            with self._running(backend) as prepared, turn(backend.device, self.clock):
                fault = _fault(self._trial(prepared), reference, _TOLERANCE[backend.precision])
                return {"fault": fault, "seconds": _seconds_a_step(prepared) if self.timed else None}

        key = self.cell.shape, asdict(backend) | {"device": self.hardware.name}, self.timed, versions()
        return remember("trials", key, judge)

    @cached_property
    def _start(self) -> nn.Module:
        # Behind a projection of zeros no gradient flows, and a wrong one would pass.
        architecture = replace(self.cell.architecture, zero_residuals=False)
        model = build_in_turn(architecture, 0, self.model, self.plain.device, self.clock)
        if self.cell.architecture.experts:
            assert isinstance(model, Transformer)
            _settle_routing(model)
        return model

    @cached_property
    def _reference(self) -> Trial:
        with self._running(self.plain) as prepared, prepared.turn():
            return self._trial(prepared)

    def _running(self, backend: Backend) -> closing[PreparedStep]:
        return closing(PreparedStep(copy.deepcopy(self._start), self.cell, backend, _STEPS, self.clock))

    def _trial(self, prepared: PreparedStep) -> Trial:
        """A few steps from fixed weights on fixed random tokens."""
        step, start = prepared.step, prepared.step.state.weights.clone()
        tokens = torch.randint(
            self.cell.vocab_size, step.batches.shape, generator=torch.Generator().manual_seed(0)
        )
        step.stage(tokens, _RATE * torch.arange(1, _STEPS + 1))
        if self.model:
            torch.manual_seed(0)
        for _ in range(_STEPS):
            prepared.run()
        gradients = step.state.mean.clone().split([p.numel() for p in step.parameters])
        return Trial(step.losses.clone(), list(gradients), (step.state.weights - start).norm())
