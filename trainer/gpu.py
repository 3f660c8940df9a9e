"""Sharing a card between runs, and capturing a step as a CUDA graph. No-ops on a CPU."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from .step import Step

_lane = threading.local()


class _Card:
    """Runs that share a card are threads. Any number may replay their graphs at once, but one that
    compiles, captures or runs eagerly touches the process's global state, and does so alone."""

    def __init__(self) -> None:
        self.gate, self.changed, self.sharing = threading.Lock(), threading.Condition(), 0

    @contextmanager
    def alone(self) -> Iterator[None]:
        with self.gate:
            with self.changed:
                self.changed.wait_for(lambda: not self.sharing)
            yield

    @contextmanager
    def shared(self) -> Iterator[None]:
        with self.gate, self.changed:
            self.sharing += 1
        try:
            yield
        finally:
            with self.changed:
                self.sharing -= 1
                self.changed.notify_all()


_card = _Card()


@contextmanager
def turn(device: str, shared: bool = False) -> Iterator[None]:
    """Issue work on this thread's own stream; on leaving, let others in and wait until it is done."""
    if device == "cpu":
        yield
        return
    with _card.shared() if shared else _card.alone(), torch.cuda.device(device):
        # Graphs captured on one stream would share cuBLAS's workspace, and race on it.
        if device not in vars(_lane):
            vars(_lane)[device] = torch.cuda.Stream(device)
        with torch.cuda.stream(vars(_lane)[device]):
            yield
            finished = torch.cuda.current_stream().record_event()
    finished.synchronize()


def runner(step: Step) -> Callable[[], None]:
    """The step, compiled and captured as its backend says, with its state as it was. Call it in a `turn`."""
    before = {name: tensor.clone() for name, tensor in step.saved().items()}
    for _ in range(2 if step.backend.graph else 1):  # compiles, and makes the libraries' lazy allocations
        step.slot.zero_()
        step()
    run: Callable[[], None] = step
    if step.backend.graph:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream(), capture_error_mode="thread_local"):
            step()
        run = graph.replay
    step.restore(before)
    return run
