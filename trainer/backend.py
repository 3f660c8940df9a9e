"""How a cell is computed. The choice follows from the cell and the hardware, never from a clock,
so that a CPU repeats a run exactly. A GPU may then drop what fails its checks (see `vetting`)."""

from dataclasses import dataclass

from ..kernels.head import LOGITS_AT_ONCE
from .cell import Cell
from .hardware import Hardware

GPU_LANES = 4  # small runs that share a card
LARGE_VOCABULARY = 4096  # from which the logits outweigh a small model's activations, and come in pieces

_BF16_FROM_WIDTH = 128  # below it, converting costs more than faster products save
_CPU_ACTIVATIONS = 12 * 2**20  # bytes of a micro-batch, about a core's share of the last-level cache
_CPU_MIN_TOKENS = 1024  # of a micro-batch; fewer, and the products lose more than the cache gains
_THREAD_FLOPS = 4e8  # of a step for each thread; with less, threads queue for the interpreter
_CPU_COMPILE_FLOPS = 3e13  # some ten minutes, of which compiling takes under one
_GPU_COMPILE_STEPS = 2000
_GPU_COMPILE_FLOPS = 2e15
_GPU_FILLED_FLOPS = 1e12  # a step this large keeps a big card busy by itself


@dataclass(frozen=True, kw_only=True)
class Backend:
    device: str = "cpu"
    precision: str = "fp32"
    micro_batch: int  # sequences at a time; their gradients add up to the batch's
    threads: int = 1
    fused: bool = False  # the Numba layers
    compiled: bool = False  # torch.compile
    triton: bool = False  # Triton attention
    graph: bool = False  # one CUDA graph a step

    def __str__(self) -> str:
        parts = {"Numba kernels": self.fused, "torch.compile": self.compiled}
        parts |= {"Triton attention": self.triton, "CUDA graph": self.graph}
        used = [name for name, on in parts.items() if on] or ["plain PyTorch"]
        return ", ".join([self.device, self.precision, *used])


def _activations(cell: Cell) -> int:
    """Bytes that one sequence holds for the backward pass, at four a value."""
    model, d = cell.architecture, cell.size.d_model
    mlp = model.top_k * (model.wide + model.hidden + (2 * d if model.experts else 0))
    return 4 * cell.block_size * cell.size.n_layer * (9 * d + round(model.capacity * mlp))


def _gpu_bytes(cell: Cell, sequences: int) -> int:
    """An upper estimate for the plain step: weights and their state twice over, activations, logits."""
    weights = cell.params if cell.model else cell.architecture.total_params
    in_pieces = cell.vocab_size >= LARGE_VOCABULARY and not cell.model
    logits = LOGITS_AT_ONCE if in_pieces else sequences * cell.block_size * cell.vocab_size
    return 40 * weights + sequences * _activations(cell) + 16 * logits


def lanes_needed(cell: Cell, hardware: Hardware) -> int:
    """How many of a worker's lanes the cell takes."""
    if hardware.memory is None:
        return 1
    # Vetting a shape briefly holds a second copy, so the runs on a card get under half of it.
    memory = _gpu_bytes(cell, cell.batch_size) / (0.45 * hardware.memory)
    load = max(memory, cell.step_flops / _GPU_FILLED_FLOPS / 2)
    return min(GPU_LANES, int(load * GPU_LANES) + 1)


def _even_part(batch_size: int, most: int, parts_multiple: int = 1) -> int:
    parts = -(-batch_size // max(1, most))
    parts = -(-parts // parts_multiple) * parts_multiple
    return -(-batch_size // parts)


def choose_backend(cell: Cell, hardware: Hardware, cores: int = 1, shape_steps: int = 0) -> Backend:
    """`shape_steps` counts the steps of all the cells that would share this one's compiled code."""
    ours = cell.model is None
    if hardware.memory is not None:
        steps = max(cell.steps, shape_steps)
        spare = 0.6 * hardware.memory - _gpu_bytes(cell, 0)
        fits = int(spare / (_gpu_bytes(cell, 1) - _gpu_bytes(cell, 0)))
        repays = steps >= _GPU_COMPILE_STEPS or steps * cell.step_flops >= _GPU_COMPILE_FLOPS
        return Backend(
            device=hardware.device,
            precision=hardware.precision,
            micro_batch=_even_part(cell.batch_size, fits) if ours else cell.batch_size,
            compiled=hardware.can_compile and repays,
            triton=ours and hardware.can_compile and hardware.precision == "bf16",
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
