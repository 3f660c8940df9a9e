"""Plain estimates of the memory that a model needs, in GB. They leave out a framework's own buffers."""

from dataclasses import dataclass

from ..models.architecture import Architecture
from .shapes import Shape


@dataclass(frozen=True, kw_only=True)
class Memory:
    training: float  # 16-bit weights and gradients, and AdamW's 32-bit weights and two moments
    activations: float  # of one sequence, with fused attention and no recomputation
    serving: float  # 16-bit weights, and the keys and values of one sequence
    cache: float  # those keys and values, which each further sequence adds


def memory_of(model: Shape | Architecture) -> Memory:
    d, layers, length = model.size.d_model, model.size.n_layer, model.block_size
    kv_width = model.kv_width if isinstance(model, Shape) else d
    cache = 2 * 2 * layers * kv_width * length
    # A layer keeps the inputs of its two norms and their outputs, Q, K, V, attention's output, and the
    # MLP's gate, value and product. The loss needs 32-bit logits.
    kept = 2 * layers * (6 * d + 2 * kv_width + 3 * model.hidden) + 4 * model.vocab_size
    return Memory(
        training=16 * model.total_params / 1e9,
        activations=kept * length / 1e9,
        serving=(2 * model.total_params + cache) / 1e9,
        cache=cache / 1e9,
    )
