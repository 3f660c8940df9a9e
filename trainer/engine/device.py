"""What a cell trains on: a `Device`, which is one core or one card, and the `Backend` that it chooses.

The choice follows from the cell and the device, never from a clock, so that a CPU repeats a run exactly.
A card may then drop what fails its checks (see `vetting`). Another kind of device is a subclass, in `_KINDS`.
"""

import ctypes
import logging
import math
import os
import platform
import shutil
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...core.errors import InputError
from ...core.machine import cores
from ...core.models.cards import peak_flops
from ...kernels.reference.head import LOGITS_AT_ONCE
from ..cell import Cell
from . import cuda

log = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
LARGE_VOCABULARY = 4096  # from which the logits outweigh a small model's activations, and come in pieces
ACCELERATIONS = {
    "triton_step": "Triton kernels",
    "compiled": "torch.compile",
    "triton": "Triton attention",
    "graph": "CUDA graph",
}

# Widths from which bf16 pays on a CPU: in our kernels, and through oneDNN, which costs more to call.
_BF16_FROM_WIDTH, _ONEDNN_FROM_WIDTH = 64, 128
_CPU_ACTIVATIONS = 6 * 2**20  # bytes of a micro-batch, which should stay in the last-level cache
# Tokens of a micro-batch for each unit of width, and at most. With fewer, fetching the weights costs more.
_CPU_MIN_TOKENS_PER_WIDTH, _CPU_MIN_TOKENS = 8, 1024
_THREAD_FLOPS = 4e8  # of a step for each thread; with less, threads queue for the interpreter
_CPU_COMPILE_FLOPS = 3e13  # some ten minutes, of which compiling takes under one
_GPU_FILLED_FLOPS = 2e11  # a step this large fills a big card, so that a second run only covers its pauses
_ONE_RUN_MEMORY = 0.6  # of a card's free memory, for a run's micro-batch and weights
_ALL_RUNS_MEMORY = 0.45  # for the runs that share it, since vetting a shape briefly holds a second copy

# Enough to tell whether compiling repays on a GPU.
COMPILE_SECONDS = 30.0  # a shape
_COMPILED_SAVES = 0.5  # of the plain step's time
_PLAIN_LAYER_SECONDS = 4e-4  # for a layer's kernels to start, however little they do
_PLAIN_MFU = 0.1
_UNLISTED_PEAK = 1e14


@dataclass(frozen=True, kw_only=True)
class Backend:
    """How a step is computed."""

    device: str = "cpu"
    precision: str = "fp32"
    micro_batch: int  # sequences at a time; their gradients add up to the batch's
    threads: int = 1
    fused: bool = False  # the Numba layers
    compiled: bool = False  # torch.compile
    triton: bool = False  # Triton attention
    triton_step: bool = False  # the whole step as Triton kernels, in place of those two
    graph: bool = False  # one CUDA graph a step

    def switched(self, names: Collection[str], on: bool) -> "Backend":
        switches: dict[str, Any] = dict.fromkeys(names, on)
        return replace(self, **switches)

    def autocast(self) -> AbstractContextManager[Any]:
        if self.precision == "fp32" or self.fused:
            return nullcontext()
        return torch.autocast(torch.device(self.device).type, DTYPES[self.precision], cache_enabled=False)

    def __str__(self) -> str:
        names = {"fused": "Numba kernels"} | ACCELERATIONS
        used = [label for name, label in names.items() if getattr(self, name)] or ["plain PyTorch"]
        return ", ".join([self.device, self.precision, *used])


@dataclass
class Clock:
    """The time that a run has spent in its turns, and in waiting for them."""

    seconds: float = 0.0
    card_seconds: float = 0.0  # with each moment divided among the runs that had work on the card
    waited: float = 0.0
    flops: float = 0.0
    card_flops: float = 0.0  # that any run finished while this one trained

    @property
    def sharing(self) -> float:
        return self.seconds / self.card_seconds if self.card_seconds else 1.0

    @property
    def card_over_own(self) -> float:
        """Runs of unlike sizes get unequal shares of a card, so only the whole card's MFU is known."""
        return self.card_flops / self.flops if self.flops else 1.0


@dataclass(frozen=True, kw_only=True)
class Device(ABC):
    """One card, or one core. It crosses between processes, so it holds only facts."""

    id: str  # as torch names it
    name: str
    precision: str  # the fastest that it multiplies in
    can_compile: bool
    memory: int | None = None  # bytes that were free on a card when this process first looked

    # A card works while the host goes on, times its accelerations to choose among them, and may be left
    # broken by an error. Its runs share it as threads, where those on cores are processes.
    is_card: ClassVar[bool]
    lanes: ClassVar[int]  # small runs that train on it at once
    chunk_flops: ClassVar[float]  # about a second's training
    compiling_needs: ClassVar[str]  # for `can_compile`

    @staticmethod
    def find() -> dict[str, str | None]:
        """The cards of this kind, each with the reason why torch cannot use it, if it cannot."""
        return {}

    @classmethod
    @abstractmethod
    def describe(cls, id: str) -> "Device": ...

    @abstractmethod
    def backend(self, cell: Cell, cores: int, steps: int) -> Backend:
        """For a shape with this many steps to train. On a card, it names all that is worth a trial."""

    @abstractmethod
    def turn(self, clock: Clock, shared: bool = False, flops: float = 0.0) -> AbstractContextManager[None]:
        """Around any work on it, which is done and timed by the end. Other runs wait unless it is shared."""

    @abstractmethod
    def peak_memory(self) -> int | None:
        """The most bytes that this process has held on it."""

    @abstractmethod
    def _test_product(self, precision: str) -> tuple[int, Callable[[], object]]:
        """The side of a square matrix whose product reaches its peak, and a function that waits for one."""

    def lanes_needed(self, cell: Cell) -> int:
        return 1

    def runs_at_once(self, cell: Cell) -> int:
        return self.lanes // self.lanes_needed(cell)

    def halved(self, backend: Backend, cell: Cell) -> Backend | None:
        """With half the micro-batch, if that can save its memory."""
        return None

    def configure(self, backend: Backend) -> None:
        """Set this process up to train."""
        return

    def pinned(self, batch: Tensor) -> Tensor:
        """Ready to be copied to it while the host goes on."""
        return batch

    def synchronize(self) -> None:
        """Wait for the work of every run on it."""
        return

    def check(self) -> None:
        """After an error: raise `CardBroken` if this process can no longer trust it."""
        return

    def capture(self, step: Callable[[], None], warm_up: Callable[[], None]) -> cuda.Graph:
        raise RuntimeError(f"{self.id} has no graphs")

    def seed(self, seed: int) -> None:
        """Of the global generators, which a user's model draws its dropout masks from."""
        torch.manual_seed(seed)

    def is_out_of_memory(self, error: Exception) -> bool:
        by_class = isinstance(error, MemoryError | torch.OutOfMemoryError)
        return by_class or "can't allocate memory" in str(error)

    @cache  # noqa: B019 (a process has few devices)
    def peak(self, precision: str) -> tuple[float, str]:
        """The FLOP/s that MFU is a share of, and where the figure comes from."""
        listed = peak_flops(self.name)
        if listed and precision != "fp32":
            return listed, f"the data sheet's dense peak of the {self.name}"
        side, product = self._test_product(precision)
        best = math.inf
        for _ in range(12):
            start = time.perf_counter()
            product()
            best = min(best, time.perf_counter() - start)
        return 2 * side**3 / best, f"a measured {precision} matrix product"

    def to_dict(self) -> dict[str, Any]:
        """As a cell's record stores it."""
        facts = asdict(self)
        return {"device": facts.pop("id")} | facts


class Cpu(Device):
    is_card = False
    lanes = 1
    chunk_flops = 3e10
    compiling_needs = "a C++ compiler"

    @classmethod
    def describe(cls, id: str) -> "Cpu":
        features = torch.cpu.get_capabilities()
        name = str(features.get("cpu_name") or platform.machine())
        precision = "bf16" if features.get("avx512_bf16") or features.get("amx_bf16") else "fp32"
        return cls(id=id, name=name, precision=precision, can_compile=_has_compiler())

    def backend(self, cell: Cell, cores: int, steps: int) -> Backend:
        from ...kernels.cpu import simd  # late, since a card has no use for Numba

        by_onednn = cell.model or simd.BF16_BY_ONEDNN
        is_wide = cell.size.d_model >= (_ONEDNN_FROM_WIDTH if by_onednn else _BF16_FROM_WIDTH)
        precision = self.precision if is_wide else "fp32"
        threads = max(1, min(cores, cell.batch_size, int(cell.step_flops / _THREAD_FLOPS)))
        if cell.model:
            compiled = self.can_compile and cell.flops >= _CPU_COMPILE_FLOPS
            return Backend(
                precision=precision, micro_batch=cell.batch_size, threads=threads, compiled=compiled
            )
        least_tokens = min(_CPU_MIN_TOKENS_PER_WIDTH * cell.size.d_model, _CPU_MIN_TOKENS)
        most = max(_CPU_ACTIVATIONS // _activations(cell), least_tokens // cell.block_size)
        if not cell.architecture.has_fixed_shapes:  # so each micro-batch costs the interpreter more
            most *= 2
        micro_batch = _even_part(cell.batch_size, most, threads)
        return Backend(precision=precision, micro_batch=micro_batch, threads=threads, fused=True)

    @contextmanager
    def turn(self, clock: Clock, shared: bool = False, flops: float = 0.0) -> Iterator[None]:
        began = time.perf_counter()
        yield
        clock.seconds += time.perf_counter() - began
        clock.card_seconds = clock.seconds

    def configure(self, backend: Backend) -> None:
        # Or glibc returns each step's activations to the system, and the next step faults them in again.
        if platform.libc_ver()[0] == "glibc":
            # Padding is what keeps a thread's heaps, which the trim threshold does not govern.
            trim_threshold, top_pad, mmap_threshold = -1, -2, -3
            for setting, size in ((trim_threshold, 2**30), (top_pad, 2**26), (mmap_threshold, 2**25)):
                ctypes.CDLL(None).mallopt(setting, size)
        torch.set_num_threads(1 if backend.fused else backend.threads)

    def peak_memory(self) -> int | None:
        if sys.platform == "win32":
            return None
        if sys.platform == "linux":  # where getrusage would start from the parent's figure
            status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
            return int(status["VmHWM"].split()[0]) * 1024
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    def _test_product(self, precision: str) -> tuple[int, Callable[[], object]]:
        a = _random_square(384, self.id, precision)
        if precision != "fp32":
            return len(a), lambda: (a @ a)[0, 0].item()
        from ...kernels.cpu.matmul import product  # torch's library is slow on some CPUs

        return len(a), product(a.numpy(), a.numpy(), a.clone().numpy())


@dataclass(frozen=True, kw_only=True)
class Cuda(Device):
    memory: int = field()  # always known, so with no default

    is_card = True
    lanes = 4
    chunk_flops = 3e13
    compiling_needs = "Triton and a C++ compiler"

    @staticmethod
    def find() -> dict[str, str | None]:
        return cuda.find_cards()

    @classmethod
    def describe(cls, id: str) -> "Cuda":
        card = torch.cuda.get_device_properties(id)
        # By capability, since torch reports emulated bf16 as supported.
        if card.major >= 8:
            precision = "bf16"
        elif card.major == 7:
            precision = "fp16"
        else:
            precision = "fp32"
        can_compile = _has_compiler() and card.major >= 7 and find_spec("triton") is not None
        free, _ = torch.cuda.mem_get_info(id)
        return cls(id=id, name=card.name, precision=precision, can_compile=can_compile, memory=free)

    def backend(self, cell: Cell, cores: int, steps: int) -> Backend:
        ours = cell.model is None
        spare = _ONE_RUN_MEMORY * self.memory - _gpu_bytes(cell, 0)
        fits = int(spare / (_gpu_bytes(cell, 1) - _gpu_bytes(cell, 0)))
        heads_suit = cell.size.head_dim % 8 == 0 and cell.size.head_dim <= 128
        triton = ours and heads_suit and self.can_compile and self.precision == "bf16"
        return Backend(
            device=self.id,
            precision=self.precision,
            micro_batch=_even_part(cell.batch_size, fits) if ours else cell.batch_size,
            compiled=self.can_compile and self._compiling_repays(cell, steps),
            triton=triton,
            triton_step=triton and not cell.architecture.experts,
            graph=True,
        )

    def _compiling_repays(self, cell: Cell, steps: int) -> bool:
        arithmetic = cell.step_flops / (_PLAIN_MFU * (peak_flops(self.name) or _UNLISTED_PEAK))
        step_seconds = cell.size.n_layer * _PLAIN_LAYER_SECONDS + arithmetic
        return _COMPILED_SAVES * steps * step_seconds >= COMPILE_SECONDS

    def lanes_needed(self, cell: Cell) -> int:
        share = _gpu_bytes(cell, cell.batch_size) / (_ALL_RUNS_MEMORY * self.memory)
        least = self.lanes // 2 if cell.step_flops > _GPU_FILLED_FLOPS else 1
        return min(self.lanes, max(least, int(share * self.lanes) + 1))

    def halved(self, backend: Backend, cell: Cell) -> Backend | None:
        if cell.model or backend.micro_batch == 1:  # a user's model may need its batch whole
            return None
        return replace(backend, micro_batch=_even_part(cell.batch_size, backend.micro_batch // 2))

    def turn(self, clock: Clock, shared: bool = False, flops: float = 0.0) -> AbstractContextManager[None]:
        return cuda.turn(self.id, clock, shared, flops)

    def pinned(self, batch: Tensor) -> Tensor:
        return batch.pin_memory() if batch.is_cpu else batch

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def check(self) -> None:
        """Most errors leave the card usable, but a kernel's fault breaks it for the whole process."""
        try:
            with self.turn(Clock()):
                self.synchronize()
        except RuntimeError as error:
            raise cuda.CardBroken(str(error).partition("\n")[0]) from error

    def capture(self, step: Callable[[], None], warm_up: Callable[[], None]) -> cuda.Graph:
        return cuda.Graph(self.id, step, warm_up)

    def peak_memory(self) -> int:
        return torch.cuda.max_memory_reserved(self.id)

    def _test_product(self, precision: str) -> tuple[int, Callable[[], object]]:
        a = _random_square(4096, self.id, precision)
        return len(a), lambda: (a @ a)[0, 0].item()


_KINDS: dict[str, type[Device]] = {"cpu": Cpu, "cuda": Cuda}


def devices(wanted: str | None = None, workers: int | None = None) -> list[str]:
    """The id of a device for each worker: every card that torch can use, or with none, every core."""
    all_cores = ["cpu"] * (workers or cores())
    if wanted == "cpu":
        return all_cores
    cards = {id: reason for kind in _KINDS.values() for id, reason in kind.find().items()}
    is_automatic = wanted in (None, "auto")
    asked = [id for id in cards if is_automatic or wanted in (id, id.partition(":")[0])]
    usable = [id for id in asked if not cards[id]]
    for id in asked:
        if cards[id]:
            problem = f"{id} cannot be used: {cards[id]}. Install a torch that suits the card and its driver"
            if not (usable or is_automatic):
                raise InputError(f"{problem}, or give --device cpu.")
            log.warning("%s. Training goes on %s.", problem, "without it" if usable else "on the CPU")
    if usable:
        return usable[:workers]
    if is_automatic:
        return all_cores
    choices = ["cpu", *(id for id, reason in cards.items() if not reason)]
    raise InputError(f"There is no device {wanted!r} here. Give --device as one of: {', '.join(choices)}.")


@cache
def describe(id: str) -> Device:
    return _KINDS[id.partition(":")[0]].describe(id)


def choose_backend(cell: Cell, device: Device, cores: int = 1, shape_steps: int = 0) -> Backend:
    """`shape_steps` counts the steps of all the cells that would share this one's compiled code."""
    return device.backend(cell, cores, max(cell.steps, shape_steps))


def _has_compiler() -> bool:
    names = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]
    return any(map(shutil.which, names))


def _random_square(side: int, device: str, precision: str) -> Tensor:
    return torch.rand(side, side, generator=torch.Generator().manual_seed(0)).to(device, DTYPES[precision])


def _activations(cell: Cell) -> int:
    """Bytes that one sequence holds for the backward pass, at four a value."""
    model, d = cell.architecture, cell.size.d_model
    mlp = model.top_k * (model.wide + model.hidden + (2 * d if model.experts else 0))
    return 4 * cell.block_size * cell.size.n_layer * (9 * d + round(model.capacity * mlp))


def _gpu_bytes(cell: Cell, sequences: int) -> int:
    """An upper estimate for the plain step: weights and their state twice over, activations, logits."""
    weights = cell.params if cell.model else cell.architecture.total_params
    logits = sequences * cell.block_size * cell.vocab_size
    # A large vocabulary's are in fp32 only a piece at a time, but our kernels keep their gradient whole.
    in_pieces = cell.vocab_size >= LARGE_VOCABULARY and not cell.model
    logit_bytes = 16 * LOGITS_AT_ONCE + 2 * logits if in_pieces else 16 * logits
    return 40 * weights + sequences * _activations(cell) + logit_bytes


def _even_part(batch_size: int, most: int, parts_multiple: int = 1) -> int:
    """The size of the fewest even parts of at most `most`, whose number is a multiple of `parts_multiple`."""
    parts = math.ceil(batch_size / max(1, most))
    parts = math.ceil(parts / parts_multiple) * parts_multiple
    return math.ceil(batch_size / parts)
