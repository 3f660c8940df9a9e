"""Refusing a model that this machine cannot hold, without building it or loading torch."""

import math
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ...core.errors import InputError
from ...core.models.architecture import Size
from ...core.quantities import format_count
from ..data.tokenizer import KNOWN_VOCABULARIES
from .training import Training

_LARGEST_CARD = 300e9  # bytes; only torch could tell those of the cards here
_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
_LONGEST_CONTEXT = 2**17


def _memory() -> float:
    sizes = [math.inf]
    with suppress(AttributeError, OSError, ValueError):
        sizes.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(OSError, ValueError):  # a container's
        sizes.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(sizes)


def check_memory(settings: Training, sizes: Iterable[Size], device: str | None) -> None:
    """By a lower bound: weights, gradients and the optimiser's state, and one sequence's activations."""
    if settings.model or getattr(settings, "command", None):
        return
    if (context := settings.block_size or 64) > _LONGEST_CONTEXT:
        raise InputError(f"--block-size can be at most {_LONGEST_CONTEXT:,}, and is {context:,}.")
    may_have_gpu = device != "cpu" and (os.name != "posix" or any(map(os.path.exists, _GPU_DRIVERS)))
    memory = min(_LARGEST_CARD, _memory() * (4 if may_have_gpu else 1))  # weights are drawn on the CPU
    vocab_size = settings.vocab_size or KNOWN_VOCABULARIES.get(settings.tokenizer) or 256
    for size in sizes:
        params = settings.rules.architecture(size, vocab_size, context).total_params
        if (needed := 16 * params + 32 * context * size.n_layer * size.d_model) > memory:
            raise InputError(
                f"{size} has {format_count(params)} parameters, and needs {needed / 1e9:,.0f} GB to train, "
                f"where there are {memory / 1e9:,.0f} GB at most. Lower its width, depth, --vocab-size, "
                "--experts or --block-size."
            )
