"""How a cell is computed. The choice follows from the cell and the hardware, never from a clock,
so that a CPU repeats a run exactly. A GPU may then drop what fails its checks (see `vetting`)."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from ...core.models.cards import peak_flops
from ...kernels.reference.head import LOGITS_AT_ONCE
from ..cell import Cell
from ..hardware import Processor

GPU_LANES = 4  # small runs that share a card
LARGE_VOCABULARY = 4096  # from which the logits outweigh a small model's activations, and come in pieces

_BF16_FROM_WIDTH = 128  # below it, converting costs more than faster products save
_CPU_ACTIVATIONS = 12 * 2**20  # bytes of a micro-batch, about a core's share of the last-level cache
_CPU_MIN_TOKENS = 1024  # of a micro-batch; fewer, and the products lose more than the cache gains
_THREAD_FLOPS = 4e8  # of a step for each thread; with less, threads queue for the interpreter
_CPU_COMPILE_FLOPS = 3e13  # some ten minutes, of which compiling takes under one
_GPU_FILLED_FLOPS = 2e11  # a step this large fills a big card, so that a second run only covers its pauses

# Enough to tell whether compiling repays on a GPU.
COMPILE_SECONDS = 30.0  # a shape
_COMPILED_SAVES = 0.5  # of the plain step's time
_PLAIN_LAYER_SECONDS = 4e-4  # for a layer's kernels to start, however little they do
_PLAIN_MFU = 0.1
_UNLISTED_PEAK = 1e14

ACCELERATIONS = {
    "triton_step": "Triton kernels",
    "compiled": "torch.compile",
    "triton": "Triton attention",
    "graph": "CUDA graph",
}


@dataclass(frozen=True, kw_only=True)
class Backend:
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

    def __str__(self) -> str:
        names = {"fused": "Numba kernels"} | ACCELERATIONS
        used = [label for name, label in names.items() if getattr(self, name)] or ["plain PyTorch"]
        return ", ".join([self.device, self.precision, *used])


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


def lanes_needed(cell: Cell, hardware: Processor) -> int:
    """How many of a worker's lanes the cell takes."""
    if hardware.memory is None:
        return 1
    # Vetting a shape briefly holds a second copy, so the runs on a card get under half of it.
    memory = _gpu_bytes(cell, cell.batch_size) / (0.45 * hardware.memory)
    least = GPU_LANES // 2 if cell.step_flops > _GPU_FILLED_FLOPS else 1
    return min(GPU_LANES, max(least, int(memory * GPU_LANES) + 1))


def runs_at_once(cell: Cell, hardware: Processor) -> int:
    """How many such cells one worker trains."""
    return GPU_LANES // lanes_needed(cell, hardware) if hardware.is_gpu else 1


def _even_part(batch_size: int, most: int, parts_multiple: int = 1) -> int:
    parts = -(-batch_size // max(1, most))
    parts = -(-parts // parts_multiple) * parts_multiple
    return -(-batch_size // parts)


def halved(backend: Backend, cell: Cell) -> Backend | None:
    """With half the micro-batch, if that can save a GPU's memory. A user's model may need its batch whole."""
    if backend.device == "cpu" or cell.model or backend.micro_batch == 1:
        return None
    return replace(backend, micro_batch=_even_part(cell.batch_size, backend.micro_batch // 2))


def _compiling_repays(cell: Cell, hardware: Processor, steps: int) -> bool:
    arithmetic = cell.step_flops / (_PLAIN_MFU * (peak_flops(hardware.name) or _UNLISTED_PEAK))
    return (
        _COMPILED_SAVES * steps * (cell.size.n_layer * _PLAIN_LAYER_SECONDS + arithmetic) >= COMPILE_SECONDS
    )


def choose_backend(cell: Cell, hardware: Processor, cores: int = 1, shape_steps: int = 0) -> Backend:
    """`shape_steps` counts the steps of all the cells that would share this one's compiled code.

    On a GPU it names every acceleration that is worth a trial, and `vetting` picks among them.
    """
    ours = cell.model is None
    if hardware.memory is not None:
        spare = 0.6 * hardware.memory - _gpu_bytes(cell, 0)
        fits = int(spare / (_gpu_bytes(cell, 1) - _gpu_bytes(cell, 0)))
        heads_suit = cell.size.head_dim % 8 == 0 and cell.size.head_dim <= 128
        triton = ours and heads_suit and hardware.can_compile and hardware.precision == "bf16"
        return Backend(
            device=hardware.device,
            precision=hardware.precision,
            micro_batch=_even_part(cell.batch_size, fits) if ours else cell.batch_size,
            compiled=hardware.can_compile and _compiling_repays(cell, hardware, max(cell.steps, shape_steps)),
            triton=triton,
            triton_step=triton and not cell.architecture.experts,
            graph=True,
        )
    precision = hardware.precision if cell.size.d_model >= _BF16_FROM_WIDTH else "fp32"
    threads = max(1, min(cores, cell.batch_size, int(cell.step_flops / _THREAD_FLOPS)))
    if not ours:
        compiled = hardware.can_compile and cell.flops >= _CPU_COMPILE_FLOPS
        return Backend(precision=precision, micro_batch=cell.batch_size, threads=threads, compiled=compiled)
    most = max(_CPU_ACTIVATIONS // _activations(cell), _CPU_MIN_TOKENS // cell.block_size)
    micro_batch = _even_part(cell.batch_size, most * (1 + cell.architecture.shares_blanks), threads)
    return Backend(precision=precision, micro_batch=micro_batch, threads=threads, fused=True)
