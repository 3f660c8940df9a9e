"""Building a step, compiling it and capturing it as a CUDA graph, each in the turn that it needs."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import nn

from ...core.models.architecture import Architecture
from ..cell import Cell, ModelFactory
from .backend import Backend
from .build import build_model
from .step import Step
from .turns import CardBroken, Clock, turn

_capture_streams: dict[torch.cuda.Stream, bool] = {}  # and whether a live graph has it


def build_in_turn(
    architecture: Architecture, seed: int, factory: ModelFactory | None, device: str, clock: Clock
) -> nn.Module:
    """A user's model draws from the global generator, and so needs a turn. Ours does not."""
    with turn(device, clock) if factory else nullcontext():
        return build_model(architecture, seed, factory)


def _step_class(backend: Backend) -> type[Step]:
    if backend.fused:
        from .fused_step import FusedStep

        return FusedStep
    return Step


class PreparedStep:
    """A model's step, compiled and captured as the backend says, with its state as it was. Close it."""

    def __init__(self, model: nn.Module, cell: Cell, backend: Backend, capacity: int, clock: Clock) -> None:
        self.backend, self.clock, self.ours = backend, clock, not cell.model
        self.graph: torch.cuda.CUDAGraph | None = None
        with self.turn():
            self.step = _step_class(backend)(
                model, backend, (cell.batch_size, cell.block_size + 1), capacity, cell.recipe.optimizer
            )
        self.step.compile_kernels()
        self.run: Callable[[], None] = self.step
        with turn(backend.device, clock) if backend.graph else self.turn():
            before = {name: tensor.clone() for name, tensor in self.step.saved().items()}
            if backend.graph:
                self._capture()
            else:
                self._warm_up()
            self.step.restore(before)

    def turn(self, flops: float = 0.0) -> AbstractContextManager[None]:
        """Alone if a user's model may draw dropout masks, or if torch.compile may trace, as it cannot while
        a graph replays training steps. Those give their `flops`."""
        tracing = self.backend.compiled and not (flops and self.graph)
        return turn(self.backend.device, self.clock, self.ours and not tracing, flops)

    def _warm_up(self) -> None:
        self.step.slot.zero_()
        self.step()

    def _capture(self) -> None:
        # Graphs captured on one stream share cuBLAS's workspace. They would race on it, and from torch 2.13
        # destroying one frees it under the others. So a live graph has its stream to itself.
        lane, streams = torch.cuda.current_stream(), _capture_streams
        spare = (stream for stream, taken in streams.items() if not taken and stream.device == lane.device)
        self.stream = next(spare, None) or torch.cuda.Stream(priority=-1)  # from another pool than the lanes'
        streams.setdefault(self.stream, False)
        self.stream.wait_stream(lane)
        try:
            with torch.cuda.stream(self.stream):
                self._warm_up()  # traces, and makes the libraries' lazy allocations
                with _refusing_to_wait():
                    self._warm_up()
                self.graph = _record(self.step)
        finally:
            lane.wait_stream(self.stream)
        self.run, streams[self.stream] = self.graph.replay, True

    def close(self) -> None:
        """Left to the garbage collector, a graph could be destroyed in the middle of another's capture."""
        if self.graph:
            with turn(self.backend.device, self.clock):
                self.graph.reset()
            self.graph, self.run, _capture_streams[self.stream] = None, self.step, False


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """A step that asks the card for a value fails here harmlessly, where it would wreck a capture."""
    with warnings.catch_warnings(action="ignore"):  # that this mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def _record(step: Step) -> torch.cuda.CUDAGraph:
    """`torch.cuda.graph` would first wait for the other runs, and hand all cached memory back."""
    if torch.cuda.mem_get_info()[0] < torch.cuda.memory_reserved():  # nothing can be freed during a capture
        torch.cuda.empty_cache()
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="thread_local")
    try:
        try:
            step()
        finally:
            graph.capture_end()
    except torch.OutOfMemoryError:
        graph.reset()
        raise
    except Exception as error:
        raise CardBroken(f"a CUDA graph could not be captured: {error}".partition("\n")[0]) from error
    return graph
