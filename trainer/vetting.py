"""Checking each acceleration against the plain step, the first time that a shape meets a card."""

import logging
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from .backend import Backend
from .cache import remember
from .cell import Cell
from .gpu import runner
from .hardware import DTYPES, Hardware, versions
from .step import Step

log = logging.getLogger(__name__)

# The graph comes first, so that the others are timed without the cost of launching kernels.
ACCELERATIONS = {"graph": "The CUDA graph", "triton": "Triton attention", "compiled": "torch.compile"}
_STEPS = 3
_RATE = 1e-4  # small, so that rounding does not send the two runs apart
_TOLERANCE = {"fp32": 5e-3, "fp16": 0.03, "bf16": 0.06}  # relative error of any one parameter's gradient
_SLOWER = 1.05


@dataclass(frozen=True)
class Trial:
    losses: Tensor
    gradients: list[Tensor]  # Adam's running mean, for each parameter
    moved: Tensor  # how far the weights went
    seconds: float


def try_backend(cell: Cell, build: Callable[[], nn.Module], backend: Backend) -> Trial:
    """A few steps from fixed weights on fixed random tokens."""
    shape = (cell.batch_size, cell.block_size + 1)
    step = Step(build(), backend, shape, _STEPS)
    run, start = runner(step), step.state.weights.clone()
    batches = torch.randint(cell.vocab_size, (_STEPS, *shape), generator=torch.Generator().manual_seed(0))
    seconds = []
    torch.manual_seed(0)
    for _ in range(3):
        step.stage(batches, _RATE * torch.arange(1, _STEPS + 1))
        began = time.perf_counter()
        for _ in range(_STEPS):
            run()
        losses = step.losses.to("cpu", copy=True)
        seconds.append(time.perf_counter() - began)
    gradients = step.state.mean.cpu().split([p.numel() for p in step.parameters])
    return Trial(losses, list(gradients), (step.state.weights - start).norm().cpu(), min(seconds))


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


def _attention_fault(cell: Cell, backend: Backend) -> str | None:
    from ..kernels.triton_attention import check_against_sdpa, why_unusable

    size, device = cell.size, torch.device(backend.device)
    shape = backend.micro_batch, cell.block_size, size.n_head, size.head_dim
    return why_unusable(device, size.head_dim) or check_against_sdpa(
        *shape, DTYPES[backend.precision], device
    )


def _switch(backend: Backend, **switches: Any) -> Backend:
    return replace(backend, **switches)


def without_accelerations(backend: Backend) -> Backend:
    return _switch(backend, **dict.fromkeys(ACCELERATIONS, False))


def _find_faults(cell: Cell, build: Callable[[], nn.Module], wanted: Backend, timed: bool) -> dict[str, str]:
    """Add the accelerations one by one, keeping those that are right and no slower."""
    kept, faults = without_accelerations(wanted), {}
    plain = best = try_backend(cell, build, kept)
    for name in ACCELERATIONS:
        if not getattr(wanted, name):
            continue
        candidate = _switch(kept, **{name: True})
        try:
            fault = _attention_fault(cell, candidate) if name == "triton" else None
            if not fault:
                trial = try_backend(cell, build, candidate)
                fault = _fault(trial, plain, _TOLERANCE[wanted.precision])
                if timed and not fault and trial.seconds > _SLOWER * best.seconds:
                    fault = f"it is {trial.seconds / best.seconds - 1:.0%} slower"
        except torch.OutOfMemoryError:
            raise  # says nothing lasting about the acceleration
        except Exception as error:  # compilers and drivers raise all kinds
            fault = f"it failed ({type(error).__name__}: {str(error).strip().partition(chr(10))[0]})"
        if fault:
            faults[name] = fault
        else:
            kept, best = candidate, trial
    return faults


def vet(
    cell: Cell, build: Callable[[], nn.Module], wanted: Backend, hardware: Hardware, timed: bool
) -> Backend:
    """`wanted`, less what fails or is slower here. The verdict is kept for this card and these versions."""
    if wanted == without_accelerations(wanted):
        return wanted
    key = cell.shape, asdict(wanted) | {"device": hardware.name}, versions()
    faults: dict[str, str] = remember("vetting", key, lambda: _find_faults(cell, build, wanted, timed))
    for name, fault in faults.items():
        log.warning("%s is off for %s on the %s: %s.", ACCELERATIONS[name], cell.size, hardware.name, fault)
    return _switch(wanted, **dict.fromkeys(faults, False))
