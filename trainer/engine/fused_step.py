"""The training step on a CPU, through the Numba layers."""

import copy
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, cast

from torch import nn

from ...core.models.specs import AdamW
from ...kernels.reference.adamw import AdamState
from .device import Backend
from .step import Step, bind
from .transformer import Transformer


class FusedStep(Step):
    """The step on the Numba layers, in one thread or several.

    It can take a millisecond, and each call into PyTorch about ten microseconds once the layers have emptied
    the cache. So it works on NumPy's views of the buffers.
    """

    def __init__(
        self,
        model: nn.Module,
        backend: Backend,
        batch_shape: Sequence[int],
        capacity: int,
        optimizer: AdamW | None = None,
    ) -> None:
        from ...kernels.cpu.layers import fused_layers

        super().__init__(model, backend, batch_shape, capacity, optimizer)
        # Each further thread has a replica with the same weights and gradients of its own.
        copies = [copy.deepcopy((model, self.parameters)) for _ in range(backend.threads - 1)]
        self.other_grads = [bind(parameters, self.state.weights).numpy() for _, parameters in copies]
        self.replicas = cast(list[Transformer], [model, *(replica for replica, _ in copies)])
        for replica in self.replicas:
            replica.layers = fused_layers(backend.precision)
        self.map = ThreadPoolExecutor(backend.threads).map if copies else map
        self.state_view: Any = AdamState._make(tensor.numpy() for tensor in self.state)
        self.views = [tensor.numpy() for tensor in (self.batches, self.rates, self.losses, self.slot)]

    def __call__(self) -> None:
        batches, rates, losses, slot = self.views
        batch = batches[slot[0]]
        size = self.backend.micro_batch
        threads = len(self.replicas)
        parts = [batch[start : start + size] for start in range(0, len(batch), size)]
        shares = [parts[i::threads] for i in range(threads)]
        losses[slot[0]] = sum(self.map(partial(self._accumulate, self.count(batch)), self.replicas, shares))
        for grads in self.other_grads:
            self.state_view.grads[:] += grads
            grads.fill(0)
        self.update(self.state_view, rates[slot[0]])
        slot[0] += 1

    def _accumulate(self, whole: int, model: Any, parts: Sequence[Any]) -> float:
        """Add the gradients of one thread's micro-batches, and give their share of the batch's loss."""
        total = 0.0
        for part in parts:
            loss = model.forward(part[:, :-1], part[:, 1:])
            share = float(self.count(part) / whole)
            loss.backward(share)
            total += loss * share
        return total
