"""Sharing a card between runs, and capturing a step as a CUDA graph. No-ops on a CPU."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from .step import Step

# Runs that share a card are threads. Each holds this lock to issue work and lets go to wait for it,
# so their kernels overlap while compiling, capturing and seeding never do.
_issuing = threading.RLock()
_lane = threading.local()


@contextmanager
def turn(device: str) -> Iterator[None]:
    """Issue work on this thread's own stream, and on leaving wait until it is done."""
    if device == "cpu":
        yield
        return
    with _issuing, torch.cuda.device(device):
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
