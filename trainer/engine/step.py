"""The training step in PyTorch, on any device.

It reads its batch and rate from buffers on the device and logs its loss to another, so it never
waits for the host and a CUDA graph can replay it as it is.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from ...core.models.specs import AdamW
from ...kernels.reference.adamw import AdamState
from ...kernels.reference.head import LOGITS_AT_ONCE, loss_piece, piecewise_head_loss
from ...kernels.reference.layers import Layers
from ..hardware import DTYPES
from .backend import LARGE_VOCABULARY, Backend
from .compiler import compile_function, compile_layer
from .optimizer import Optimizer
from .transformer import Transformer, scored_count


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
        self.model, self.backend = model.to(backend.device), backend
        self.count = partial(scored_count, cast(Any, model).architecture)
        self.update = Optimizer(model, optimizer or AdamW(), backend)
        self.parameters = self.update.parameters
        weights = torch.cat([p.detach().flatten() for p in self.parameters])
        grads = bind(self.parameters, weights)
        if isinstance(model, Transformer):
            model.layers = _layers(backend, model.architecture.vocab_size)
        elif backend.compiled:
            model.forward = compile_function(model.forward, fullgraph=False)
        self.kernels = None
        if backend.triton_step:
            from .triton_model import TritonModel

            self.kernels = TritonModel(
                cast(Transformer, model), backend.micro_batch, DTYPES[backend.precision]
            )
        zeros = partial(torch.zeros, device=backend.device)
        loss_scale = zeros(()) + (2.0**14 if backend.precision == "fp16" else 1.0)
        self.state = AdamState(
            weights, grads, zeros(len(weights)), zeros(len(weights)), zeros(()), loss_scale
        )
        self.batches = zeros(capacity, *batch_shape, dtype=torch.int64)
        self.rates, self.losses, self.slot = zeros(capacity), zeros(capacity), zeros(1, dtype=torch.int64)

    def compile_kernels(self) -> None:
        """Our Triton kernels, ahead of the first call and without touching the card."""
        if self.slot.is_cuda and (self.kernels or self.backend.triton):
            from ...kernels.triton import adamw, attention, launch

            if self.kernels:
                update = adamw.launches(*self.update.adamw_arguments(self.state, self.rates))
                launches = [*self.kernels.launches, *update]
            else:
                architecture = cast(Transformer, self.model).architecture
                shape = 1, architecture.block_size, 3, architecture.size.n_head, architecture.size.head_dim
                launches = [
                    *attention.launches(self.rates.new_empty(shape, dtype=DTYPES[self.backend.precision]))
                ]
            launch.compile_all(launches, self.backend.device)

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
        with self._autocast():
            loss = self.model(part[:, :-1], part[:, 1:])
        loss.backward(self.state.loss_scale * share)
        return cast(Tensor, loss.detach() * share)

    def _autocast(self) -> AbstractContextManager[Any]:
        backend = self.backend
        if backend.precision == "fp32" or backend.fused:
            return nullcontext()
        return torch.autocast(self.slot.device.type, DTYPES[backend.precision], cache_enabled=False)

    @torch.no_grad()
    def evaluate(self, windows: Tensor) -> dict[str, float]:
        """The mean loss, and what else the model measures. Too short to repay compiling, it runs eagerly."""
        model: Any = self.model.eval()
        totals, weights = defaultdict[str, Any](int), defaultdict[str, Any](int)
        eager = torch.compiler.set_stance("force_eager") if self.backend.compiled else nullcontext()
        with eager, self._autocast():
            for part in windows.to(self.backend.device).split(self.backend.micro_batch):
                for name, value in model.measure(part[:, :-1], part[:, 1:]).items():
                    weight = self.count(part) if name == "loss" else len(part)
                    totals[name] += torch.as_tensor(value, dtype=torch.float64) * weight
                    weights[name] += weight
        model.train()
        return {name: float(total / weights[name]) for name, total in totals.items()}

    def saved(self) -> dict[str, Tensor]:
        """The live tensors that a resumed run needs."""
        state = {name: value for name, value in self.state._asdict().items() if name != "grads"}
        return state | {f"buffer.{name}": buffer for name, buffer in self.model.named_buffers()}

    def restore(self, saved: dict[str, Tensor]) -> None:
        for name, tensor in self.saved().items():
            tensor.copy_(saved[name])
        self.state.grads.zero_()
