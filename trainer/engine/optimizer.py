"""Which weights take which update, and that update on each backend."""

from collections.abc import Callable
from functools import partial
from itertools import groupby

from torch import Tensor, nn

from ...core.models.specs import AdamW, Muon
from ...kernels.reference.adamw import AdamState, adamw
from ...kernels.reference.muon import Stack, muon
from ..hardware import DTYPES
from .backend import Backend
from .compiler import compile_layer


def _hidden_matrices(model: nn.Module, spec: AdamW) -> list[tuple[nn.Parameter, Stack]]:
    """In an order that brings those of one shape together, and so makes few and large products."""
    if not spec.boost:
        return [(p, Stack(1, len(p), p.numel() // len(p))) for p in model.parameters() if p.ndim >= 2]
    found = model.hidden_matrices()  # type: ignore[operator]
    stacks = [(p, Stack(p.numel() // (rows * p.shape[-1]), rows, p.shape[-1])) for p, rows in found]
    return sorted(stacks, key=lambda pair: pair[1][1:])


class Optimizer:
    """Its `parameters` are in the order of the flat buffers: the hidden matrices, which decay, come first."""

    def __init__(self, model: nn.Module, spec: AdamW, backend: Backend) -> None:
        hidden = [(p, stack) for p, stack in _hidden_matrices(model, spec) if p.requires_grad]
        known = {id(p) for p, _ in hidden}
        rest = [p for p in model.parameters() if p.requires_grad and id(p) not in known]
        self.parameters, self.hidden = [p for p, _ in hidden] + rest, sum(p.numel() for p, _ in hidden)
        self.constants, self.adamw = (spec.beta2, spec.boost or 1.0), _adamw(backend)
        self.muon = None
        if isinstance(spec, Muon) and hidden:
            alike = groupby((stack for _, stack in hidden), lambda stack: stack[1:])
            stacks = [Stack(sum(stack.matrices for stack in some), *shape) for shape, some in alike]
            self.muon = partial(_muon(backend), stacks=stacks)

    def adamw_arguments(self, state: AdamState, rate: Tensor) -> tuple[AdamState, Tensor, int, float, float]:
        if self.muon:
            return state.after(self.hidden), rate, 0, *self.constants
        return state, rate, self.hidden, *self.constants

    def __call__(self, state: AdamState, rate: Tensor) -> None:
        if self.muon:
            self.muon(state, rate)
        self.adamw(*self.adamw_arguments(state, rate))


def _adamw(backend: Backend) -> Callable[..., None]:
    if backend.fused:
        from ...kernels.cpu.adamw import fused_adamw

        return fused_adamw
    if backend.triton_step:
        from ...kernels.triton.adamw import triton_adamw

        return triton_adamw
    return partial(compile_layer(adamw) if backend.compiled else adamw, scaled=backend.precision == "fp16")


def _muon(backend: Backend) -> Callable[..., None]:
    if backend.fused:
        from ...kernels.cpu.muon import fused_muon

        return fused_muon
    return partial(muon, dtype=DTYPES[backend.precision], scaled=backend.precision == "fp16")
