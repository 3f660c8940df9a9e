"""The held-out loss, and how many sequences a card takes at a time for it."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...core.models.architecture import Architecture
from .device import LARGE_VOCABULARY, Backend
from .transformer import scored_count

Measure = Callable[[Tensor, Tensor], dict[str, Any]]  # as `Transformer.measure`

_MOST_TOKENS = 2**15  # of a pass; these fill a large card
_MOST_BYTES = 2**28


def evaluation_batch(architecture: Architecture, backend: Backend, token_bytes: float) -> int:
    """As many sequences as fill a card in bounded memory, and at least those of training, which needs more.

    It follows from the shape alone, so that vetting checks the very batch that a cell is scored in.
    """
    if backend.device == "cpu":  # its micro-batch fits the cache
        return backend.micro_batch
    tokens = min(_MOST_TOKENS, int(_MOST_BYTES / token_bytes))
    return max(backend.micro_batch, tokens // architecture.block_size)


def plain_batch(architecture: Architecture, backend: Backend) -> int:
    """`evaluation_batch` for the plain layers, by an upper estimate of what one of them holds, in fp32."""
    model, size = architecture, architecture.size
    attention = 12 * size.d_model + 2 * size.n_head * model.block_size  # SDPA may have to store its scores
    mlp = 2 * model.top_k * max(1, model.capacity) * (model.wide + model.hidden + 2 * size.d_model)
    routing = (model.experts or 0) * (size.d_model + 4)
    # A larger vocabulary's logits come in pieces, whose size does not grow with the batch.
    logits = 4 * min(model.vocab_size, LARGE_VOCABULARY)
    return evaluation_batch(architecture, backend, 4 * (attention + mlp + routing + logits))


def mean_measures(
    measure: Measure, architecture: Architecture, windows: Tensor, batch: int
) -> dict[str, float]:
    """The mean loss, and what else the model measures."""
    totals, weights = defaultdict[str, Any](int), defaultdict[str, Any](int)
    for part in windows.split(batch):
        for name, value in measure(part[:, :-1], part[:, 1:]).items():
            weight = scored_count(architecture, part) if name == "loss" else len(part)
            totals[name] += torch.as_tensor(value, dtype=torch.float64) * weight
            weights[name] += weight
    return {name: float(total / weights[name]) for name, total in totals.items()}
