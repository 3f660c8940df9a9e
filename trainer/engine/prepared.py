"""A step that is ready to train: built, compiled and captured as its backend says."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from torch import nn

from ...core.models.architecture import Architecture
from ..cell import Cell, ModelFactory
from .cuda import Graph
from .device import Backend, Clock, Device
from .step import Step
from .transformer import build_model


class PreparedStep:
    """A model's step, compiled and captured as the backend says, with its state as it was. Close it."""

    def __init__(
        self, model: nn.Module, cell: Cell, backend: Backend, capacity: int, device: Device, clock: Clock
    ) -> None:
        self.backend, self.device, self.clock = backend, device, clock
        self.is_ours = not cell.model
        self.graph: Graph | None = None
        step_class = Step
        if backend.fused:
            from .fused_step import FusedStep  # a card has no use for Numba

            step_class = FusedStep
        batch_shape = cell.batch_size, cell.block_size + 1
        with self.turn():
            self.step = step_class(model, backend, batch_shape, capacity, cell.recipe.optimizer)
        self.step.compile_kernels()
        self.run: Callable[[], None] = self.step
        with device.turn(clock) if backend.graph else self.turn():
            before = {name: tensor.clone() for name, tensor in self.step.saved().items()}
            if backend.graph:
                self.graph = device.capture(self.step, self._warm_up)
                self.run = self.graph.replay
            else:
                self._warm_up()
            self.step.restore(before)

    def turn(self, flops: float = 0.0) -> AbstractContextManager[None]:
        """A turn on the device. One for training steps gives their `flops`.

        It is taken alone if a user's model may draw dropout masks, or if torch.compile may trace, which it
        cannot while a graph replays.
        """
        replays = flops and self.graph
        may_trace = self.backend.compiled and not replays
        return self.device.turn(self.clock, shared=self.is_ours and not may_trace, flops=flops)

    def _warm_up(self) -> None:
        self.step.slot.zero_()
        self.step()

    def close(self) -> None:
        if self.graph:
            self.graph.close(self.clock)
            self.graph = None
            self.run = self.step


def build_in_turn(
    architecture: Architecture, seed: int, factory: ModelFactory | None, device: Device, clock: Clock
) -> nn.Module:
    """A user's model draws from the global generator, and so needs a turn. Ours does not."""
    with device.turn(clock) if factory else nullcontext():
        return build_model(architecture, seed, factory)
