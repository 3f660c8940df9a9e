"""The training step: forward, backward and update, on any device.

It reads its batch and rate from buffers on the device and logs its loss to another, so it never
waits for the host and a CUDA graph can replay it as it is.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache, partial
from importlib import import_module
from itertools import groupby
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from ...core.models.specs import AdamW, Muon
from ...kernels.reference.adamw import AdamState, adamw
from ...kernels.reference.head import LOGITS_AT_ONCE, loss_piece, piecewise_head_loss
from ...kernels.reference.layers import Layers
from ...kernels.reference.muon import Stack, muon
from ...kernels.reference.stacked_muon import StackedMuon
from .device import DTYPES, LARGE_VOCABULARY, Backend
from .evaluation import mean_measures, plain_batch
from .transformer import Transformer, scored_count

_FP16_LOSS_SCALE = 2.0**14  # at the start


class Step:
    """Stage up to `capacity` batches with `stage`, call the step once for each, then read `losses`."""

    def __init__(
        self,
        model: nn.Module,
        backend: Backend,
        batch_shape: Sequence[int],
        capacity: int,
        optimizer: AdamW | None = None,
    ) -> None:
        self.model = model.to(backend.device)
        self.backend = backend
        self.count = partial(scored_count, cast(Any, model).architecture)
        self.update = Optimizer(model, optimizer or AdamW(), backend)
        self.parameters = self.update.parameters
        weights = torch.cat([p.detach().flatten() for p in self.parameters])
        grads = bind(self.parameters, weights)
        if isinstance(model, Transformer):
            model.layers = _layers(backend, model.architecture.vocab_size)
        elif backend.compiled:
            model.forward = _compile_function(model.forward, fullgraph=False)
        self.kernels = self.evaluation = None
        if backend.triton_step:
            from .triton_forward import TritonEvaluation
            from .triton_model import TritonModel

            self.kernels = TritonModel(
                cast(Transformer, model), backend.micro_batch, DTYPES[backend.precision]
            )
            self.evaluation = TritonEvaluation(self.kernels.weights, backend)
        zeros = partial(torch.zeros, device=backend.device)
        loss_scale = zeros(()) + (_FP16_LOSS_SCALE if backend.precision == "fp16" else 1.0)
        self.state = AdamState(
            weights, grads, zeros(len(weights)), zeros(len(weights)), zeros(()), loss_scale
        )
        self.batches = zeros(capacity, *batch_shape, dtype=torch.int64)
        self.rates = zeros(capacity)
        self.losses = zeros(capacity)
        self.slot = zeros(1, dtype=torch.int64)  # which of the staged batches is next

    def compile_kernels(self) -> None:
        """Our Triton kernels, ahead of the first call and without touching the card."""
        if self.slot.is_cuda and (self.kernels or self.backend.triton):
            from ...kernels.triton import attention, launch

            if self.kernels:
                launches = self.triton_launches()
            else:
                architecture = cast(Transformer, self.model).architecture
                shape = 1, architecture.block_size, 3, architecture.size.n_head, architecture.size.head_dim
                qkv = self.rates.new_empty(shape, dtype=DTYPES[self.backend.precision])
                launches = list(attention.launches(qkv))
            launch.compile_all(launches, self.backend.device)

    def triton_launches(self) -> list[Callable[[], object]]:
        """Those of training and of evaluation."""
        assert self.kernels and self.evaluation and self.update.launches
        update = self.update.launches(self.state, self.rates)
        return [*self.kernels.launches, *update, *self.evaluation.launches]

    def stage(self, batches: Tensor, rates: Tensor) -> None:
        self.batches[: len(batches)].copy_(batches, non_blocking=True)
        self.rates[: len(rates)].copy_(rates)
        self.slot.zero_()

    def __call__(self) -> None:
        batch = self.batches.index_select(0, self.slot)[0]
        whole = self.count(batch)
        losses = [self._backward(part, whole) for part in batch.split(self.backend.micro_batch)]
        self.update(self.state, self.rates.index_select(0, self.slot)[0])
        self.losses.index_copy_(0, self.slot, sum(losses[1:], losses[0])[None])
        self.slot.add_(1)

    def _backward(self, part: Tensor, whole: Any) -> Tensor:
        """Add a micro-batch's gradient, and give its share of the batch's loss."""
        if self.kernels:
            return self.kernels(part, whole)
        share = self.count(part) / whole
        with self.backend.autocast():
            loss = self.model(part[:, :-1], part[:, 1:])
        loss.backward(self.state.loss_scale * share)
        return cast(Tensor, loss.detach() * share)

    @torch.no_grad()
    def evaluate(self, windows: Tensor, plain: bool = False) -> dict[str, float]:
        """The mean loss, and what else the model measures.

        The Triton step has a forward pass for it, unless `plain`. The layers run eagerly, since evaluation is
        too short to repay compiling.
        """
        model: Any = self.model
        architecture, windows = model.architecture, windows.to(self.backend.device)
        if self.evaluation and not plain:
            return mean_measures(self.evaluation.measure, architecture, windows, self.evaluation.batch)
        batch = self.backend.micro_batch  # a user's model may need it whole, and its memory is unknown
        if isinstance(model, Transformer):
            batch = plain_batch(architecture, self.backend)
        eager = torch.compiler.set_stance("force_eager") if self.backend.compiled else nullcontext()
        model.eval()
        with eager, self.backend.autocast():
            measures = mean_measures(model.measure, architecture, windows, batch)
        model.train()
        return measures

    def saved(self) -> dict[str, Tensor]:
        """The live tensors that a resumed run needs."""
        state = {name: value for name, value in self.state._asdict().items() if name != "grads"}
        state["variance"] = self.state.variance[self.update.adamw_start :]  # Muon keeps none
        return state | {f"buffer.{name}": buffer for name, buffer in self.model.named_buffers()}

    def restore(self, saved: dict[str, Tensor]) -> None:
        for name, tensor in self.saved().items():
            tensor.copy_(saved[name])
        self.state.grads.zero_()


class Optimizer:
    """Which weights take which update.

    Its `parameters` are in the order of the flat buffers: the hidden matrices, which decay, come first.
    """

    def __init__(self, model: nn.Module, spec: AdamW, backend: Backend) -> None:
        hidden = [(p, stack) for p, stack in _hidden_matrices(model, spec) if p.requires_grad]
        known = {id(p) for p, _ in hidden}
        rest = [p for p in model.parameters() if p.requires_grad and id(p) not in known]
        self.parameters = [p for p, _ in hidden] + rest
        self.hidden = sum(p.numel() for p, _ in hidden)
        stacks = []
        if isinstance(spec, Muon):
            alike = groupby((stack for _, stack in hidden), lambda stack: stack[1:])
            stacks = [Stack(sum(stack.matrices for stack in some), *shape) for shape, some in alike]
        self.adamw_start = self.hidden if stacks else 0  # Muon has the weights before it
        self.constants = spec.beta2, spec.boost or 1.0
        self.launches = self.muon = None  # the Triton step has one list of launches for both optimisers
        if backend.triton_step:
            self.launches = _triton_launches(backend, stacks, self.hidden, *self.constants)
        elif stacks:
            self.muon = _muon(backend, stacks)
        self.adamw = _adamw(backend)

    def __call__(self, state: AdamState, rate: Tensor) -> None:
        if self.launches:
            for launch in self.launches(state, rate):
                launch()
        elif self.muon:
            self.muon(state, rate)
            self.adamw(state.after(self.hidden), rate, 0, *self.constants)
        else:
            self.adamw(state, rate, self.hidden, *self.constants)


def _hidden_matrices(model: nn.Module, spec: AdamW) -> list[tuple[nn.Parameter, Stack]]:
    """In an order that brings those of one shape together, and so makes few and large products."""
    if not spec.boost:
        return [(p, Stack(1, len(p), p.numel() // len(p))) for p in model.parameters() if p.ndim >= 2]
    found = model.hidden_matrices()  # type: ignore[operator]
    stacks = [(p, Stack(p.numel() // (rows * p.shape[-1]), rows, p.shape[-1])) for p, rows in found]
    return sorted(stacks, key=lambda pair: pair[1][1:])


def _adamw(backend: Backend) -> Callable[..., None]:
    if backend.fused:
        from ...kernels.cpu.adamw import fused_adamw

        return fused_adamw
    return partial(compile_layer(adamw) if backend.compiled else adamw, scaled=backend.precision == "fp16")


def _muon(backend: Backend, stacks: list[Stack]) -> Callable[[AdamState, Tensor], None]:
    if backend.fused:
        from ...kernels.cpu.muon import FusedMuon

        return FusedMuon(stacks, backend.precision)
    dtype, scaled = DTYPES[backend.precision], backend.precision == "fp16"
    if backend.graph:  # and so vetted against the plain step, which takes the reference
        return StackedMuon(stacks, dtype, backend.device, scaled)
    return partial(muon, stacks=stacks, dtype=dtype, scaled=scaled)


def _triton_launches(
    backend: Backend, stacks: list[Stack], hidden: int, beta2: float, boost: float
) -> Callable[[AdamState, Tensor], Sequence[Callable[[], object]]]:
    from ...kernels.triton.adamw import launches
    from ...kernels.triton.muon import TritonMuon

    if stacks:
        return TritonMuon(stacks, DTYPES[backend.precision], backend.device, beta2, boost).launches
    return partial(launches, decayed=hidden, beta2=beta2, boost=boost)


def _layers(backend: Backend, vocab_size: int) -> Layers:
    layers = Layers()
    if backend.compiled:
        heavy = ("attend", "feed_forward", "experts", "head_loss")
        layers = Layers(**{name: compile_layer(getattr(layers, name)) for name in heavy})
    if vocab_size >= LARGE_VOCABULARY:
        # Compiled, a piece never exists in fp32, so that four times the logits fit in the same memory.
        piece, times = (compile_layer(loss_piece), 4) if backend.compiled else (loss_piece, 1)
        layers = layers._replace(
            head_loss=partial(piecewise_head_loss, piece=piece, most=times * LOGITS_AT_ONCE)
        )
    if backend.triton:
        from ...kernels.triton.attention import fused_attention

        layers = layers._replace(attend=partial(layers.attend, mix=fused_attention))
    return layers


def bind(parameters: list[nn.Parameter], weights: Tensor) -> Tensor:
    """Make the parameters views of `weights`, and their gradients views of the result."""
    grads, sizes = torch.zeros_like(weights), [p.numel() for p in parameters]
    for parameter, weight, grad in zip(parameters, weights.split(sizes), grads.split(sizes), strict=True):
        parameter.data = weight.view_as(parameter)
        parameter.grad = grad.view_as(parameter)
    return grads


# Only these three functions touch private names of Dynamo and Inductor. If torch renames one, training is
# slower and no less right: `vetting` drops whatever fails.


def _compile_function(function: Callable[..., Any], fullgraph: bool) -> Callable[..., Any]:
    options: dict[str, Any] = {"fallback_random": True}  # or dropout would draw masks of its own
    compiled: Callable[..., Any] = torch.compile(
        function, fullgraph=fullgraph, dynamic=False, options=options
    )
    # Past its usual limit of eight shapes, Dynamo would fall back to eager without a word.
    compiled = torch._dynamo.config.patch(recompile_limit=1024, accumulated_recompile_limit=4096)(compiled)
    return compiled


@cache
def compile_layer(function: Callable[..., Any]) -> Callable[..., Any]:
    """Layer by layer, so that compile time does not grow with depth, and once a process for each shape."""
    return _compile_function(function, fullgraph=True)


def inductor_cache() -> Path:
    import_module("torch._inductor.compile_fx")  # takes seconds, and names the folder
    return Path(os.environ["TORCHINDUCTOR_CACHE_DIR"])
