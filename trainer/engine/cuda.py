"""What only a CUDA card does: being found, being shared by several runs, and replaying graphs.

The rest of the trainer reaches this through `device.Cuda`.
"""

import re
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from .device import Clock

_capture_streams: dict[torch.cuda.Stream, bool] = {}  # and whether a live graph has it


class CardBroken(RuntimeError):
    """A CUDA error or a failed capture, after which this process cannot trust the card."""


def find_cards() -> dict[str, str | None]:
    """Each card that the driver lists, and why torch cannot use it, if it cannot."""
    names = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    with warnings.catch_warnings(record=True, action="always") as said:
        if names and not torch.cuda.is_available():
            cause = str(said[-1].message).partition(". ")[0] if said else "the driver may be too old for it"
            return dict.fromkeys(names, f"torch {torch.__version__} cannot start CUDA ({cause})")
        capabilities = {name: torch.cuda.get_device_capability(name) for name in names}
    reasons: dict[str, str | None] = dict.fromkeys(names)
    for name, (major, minor) in capabilities.items():
        if not _has_kernels((major, minor), torch.cuda.get_arch_list()):
            reasons[name] = (
                f"torch {torch.__version__} has no kernels for its compute capability, {major}.{minor}"
            )
    return reasons


def _has_kernels(capability: tuple[int, int], built_for: list[str]) -> bool:
    """Machine code (sm_86) runs on later cards of its generation, and PTX (compute_86) on all later cards."""
    for kind, major, minor, exact_only in re.findall(r"(sm|compute)_(\d+)(\d)(a?)", " ".join(built_for)):
        target = int(major), int(minor)
        carries_over = not exact_only and (kind == "compute" or target[0] == capability[0])
        if target == capability or (carries_over and target < capability):
            return True
    return not any(name.startswith(("sm_", "compute_")) for name in built_for)  # as on ROCm


class _Card:
    """Runs that share a card are threads. Any number may issue work at once, but one that traces, captures
    or draws random numbers touches the process's global state, and does so alone."""

    def __init__(self) -> None:
        self.gate = threading.Lock()
        self.changed = threading.Condition()
        self.issuing = 0  # runs that are issuing work
        self.working = 0  # runs that have work on the card
        self.share = 0.0  # seconds, with each moment divided among those
        self.flops = 0.0
        self.updated = 0.0

    @contextmanager
    def alone(self) -> Iterator[None]:
        with self.gate:
            with self.changed:
                self.changed.wait_for(lambda: not self.issuing)
            yield

    @contextmanager
    def shared(self) -> Iterator[None]:
        with self.gate, self.changed:
            self.issuing += 1
        try:
            yield
        finally:
            with self.changed:
                self.issuing -= 1
                self.changed.notify_all()

    def tick(self, arrivals: int, flops: float = 0.0) -> tuple[float, float, float]:
        """The time, the share of it due to a run that never left the card, and the FLOPs done."""
        with self.changed:
            now = time.perf_counter()
            if self.working:
                self.share += (now - self.updated) / self.working
            self.working += arrivals
            self.flops += flops
            self.updated = now
            return now, self.share, self.flops


class _Lane(threading.local):
    def __init__(self) -> None:
        self.streams: dict[str, torch.cuda.Stream] = {}  # of this thread, by device


_card = _Card()
_lane = _Lane()


@contextmanager
def turn(device: str, clock: "Clock", shared: bool = False, flops: float = 0.0) -> Iterator[None]:
    """Issue work on this thread's own stream, and wait until it is done. `flops` are those of training.

    A shared turn lets others in while it waits. One taken alone does not: in torch 2.11, all graphs read
    their dropout seed from one place on the card, where the next run's would replace it.
    """
    asked = time.perf_counter()
    finishing: list[torch.cuda.Event] = []
    arrival = None
    try:
        with _card.shared() if shared else _card.alone():
            arrival = _card.tick(1)
            with _own_stream(device, finishing):
                yield
            if not shared:
                finishing[0].synchronize()
        finishing[0].synchronize()
    finally:
        if arrival:
            began, share_before, flops_before = arrival
            now, share_after, flops_after = _card.tick(-1, flops)
            clock.waited += began - asked
            clock.seconds += now - began
            clock.card_seconds += share_after - share_before
            if flops:
                clock.flops += flops
                clock.card_flops += flops_after - flops_before


@contextmanager
def _own_stream(device: str, finishing: list[torch.cuda.Event]) -> Iterator[None]:
    if device not in _lane.streams:
        _lane.streams[device] = torch.cuda.Stream(device)
    with torch.cuda.device(device), torch.cuda.stream(_lane.streams[device]):
        yield
        finishing.append(torch.cuda.current_stream().record_event())


class Graph:
    """A step, captured as a CUDA graph. Make it in a turn that is taken alone, and close it."""

    def __init__(self, device: str, step: Callable[[], None], warm_up: Callable[[], None]) -> None:
        self.device = device
        lane = torch.cuda.current_stream()
        self.stream = _spare_stream(lane.device)
        self.stream.wait_stream(lane)
        try:
            with torch.cuda.stream(self.stream):
                warm_up()  # traces, and makes the libraries' lazy allocations
                with _refusing_to_wait():
                    warm_up()
                self._graph = _record(step)
        finally:
            lane.wait_stream(self.stream)
        _capture_streams[self.stream] = True

    def replay(self) -> None:
        self._graph.replay()

    def close(self, clock: "Clock") -> None:
        """Left to the garbage collector, a graph could be destroyed in the middle of another's capture."""
        with turn(self.device, clock):
            self._graph.reset()
        del self._graph  # before another graph may have its stream
        _capture_streams[self.stream] = False


def _spare_stream(device: torch.device) -> torch.cuda.Stream:
    # Graphs captured on one stream share cuBLAS's workspace. They would race on it, and from torch 2.13
    # destroying one frees it under the others. So a live graph has its stream to itself.
    for stream, taken in _capture_streams.items():
        if not taken and stream.device == device:
            return stream
    stream = torch.cuda.Stream(priority=-1)  # from another pool than the lanes'
    _capture_streams.setdefault(stream, False)
    return stream


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """A step that asks the card for a value fails here harmlessly, where it would wreck a capture."""
    with warnings.catch_warnings(action="ignore"):  # that this mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def _record(step: Callable[[], None]) -> torch.cuda.CUDAGraph:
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
