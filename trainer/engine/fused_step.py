"""The training step on a CPU, through the Numba layers."""

import copy
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from torch import nn

from ...core.models.specs import AdamW
from ...kernels.cpu.layers import Loss, fused_layers
from ...kernels.cpu.matmul import Call
from ...kernels.cpu.simd import Indices
from ...kernels.reference.adamw import AdamState
from .device import Backend
from .step import Step, bind


class FusedStep(Step):
    """The step on the Numba layers, in one thread or several.

    It can take 200 microseconds, and each call into PyTorch about ten once the layers have emptied the
    cache. So it works on NumPy's views of the buffers.
    """

    def __init__(
        self,
        model: nn.Module,
        backend: Backend,
        batch_shape: Sequence[int],
        capacity: int,
        optimizer: AdamW | None = None,
    ) -> None:
        super().__init__(model, backend, batch_shape, capacity, optimizer)
        # Each further thread has a replica with the same weights and gradients of its own.
        copies = [copy.deepcopy((model, self.parameters)) for _ in range(backend.threads - 1)]
        self.other_grads = [bind(parameters, self.state.weights).numpy() for _, parameters in copies]
        self.replicas = [
            _Replica(each, backend.precision) for each in (model, *(other for other, _ in copies))
        ]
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

    def _accumulate(self, whole: int, replica: "_Replica", parts: Sequence[Any]) -> float:
        """Add the gradients of one thread's micro-batches, and give their share of the batch's loss."""
        total = 0.0
        for part in parts:
            share = float(self.count(part) / whole)
            total += share * replica.train(part, share)
        return total


class _Replica:
    """One thread's model. Like a CUDA graph, it replays the calls of its first micro-batch of each size."""

    def __init__(self, model: Any, precision: str) -> None:
        self.model, self.precision = model, precision
        model.layers = fused_layers(precision)
        self.recordings: dict[int, tuple[Indices, list[Call], Loss]] = {}

    def train(self, windows: Indices, share: float) -> float:
        """Add `share` of these windows' gradient, and give their loss. A size has one share."""
        if not self.model.architecture.has_fixed_shapes:
            return self._through_layers(windows, share)
        if len(windows) not in self.recordings:
            return self._record(windows.copy(), share)
        inputs, calls, loss = self.recordings[len(windows)]
        inputs[:] = windows
        for call in calls:
            call()
        return loss.latest()

    def _through_layers(self, windows: Indices, share: float) -> Loss:
        loss: Loss = self.model.forward(windows[:, :-1], windows[:, 1:])
        loss.backward(share)
        return loss

    def _record(self, inputs: Indices, share: float) -> float:
        calls: list[Call] = []
        usual, self.model.layers = self.model.layers, fused_layers(self.precision, calls)
        loss = self._through_layers(inputs, share)
        self.model.layers = usual
        self.recordings[len(inputs)] = inputs, calls, loss
        return loss
