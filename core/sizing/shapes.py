"""Transformers as large ones are built today, for laws that do not come with a family of their own.

SwiGLU, RMSNorm, rotary positions, no biases, and eight key-value heads. Every width and head count
divides by eight, so that a layer splits over the GPUs of a node.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

from ..models.architecture import Size

NODE = 8
DEFAULT_VOCAB_SIZE, DEFAULT_CONTEXT = 32_000, 2048
_WIDTHS = (128, 256, 384, 512, 768, 1024, 1536, 2048, 2560, 3072, *range(4096, 20481, 1024))
_MLP_RATIOS = (8 / 3, 2.85, 3, 3.25, 3.5, 3.75, 4)
_UNTIED_FROM = 2048


@dataclass(frozen=True)
class Shape:
    size: Size
    n_kv_head: int
    hidden: int  # the MLP's width
    vocab_size: int
    block_size: int
    tied: bool  # whether the output head is the embedding

    @property
    def embedding_params(self) -> int:
        return (2 - self.tied) * self.vocab_size * self.size.d_model

    @property
    def kv_width(self) -> int:
        return self.n_kv_head * self.size.head_dim

    @property
    def params(self) -> int:
        d = self.size.d_model
        layer = d * (2 * d + 2 * self.kv_width + 3 * self.hidden + 2)
        return self.size.n_layer * layer + d + self.embedding_params

    @property
    def total_params(self) -> int:
        return self.params

    @property
    def oddness(self) -> float:
        """How far its depth and its MLP are from the usual, where 1 is a difference that a person notices."""
        d = self.size.d_model
        return math.hypot(
            math.log(self.size.n_layer / _usual_depth(d)) / 0.15, math.log(self.hidden / (3.5 * d)) / 0.3
        )


def _usual_depth(d_model: int) -> float:
    """32 layers at a width of 4,096, and about 60 at 8,192."""
    return float(32 * (d_model / 4096) ** (0.9 if d_model > 4096 else 0.6))


@lru_cache(maxsize=8)
def shapes(vocab_size: int, context: int) -> tuple[Shape, ...]:
    found = []
    for d in _WIDTHS:
        head_dim = next(x for x in (128, 64, 48, 32, 16) if d % (NODE * x) == 0 and (x < 128 or d > 1024))
        usual, grain = _usual_depth(d), min(256, d // 4)
        step = 4 if usual > 16 else 2
        for layers in range(step * math.ceil(0.6 * usual / step), round(1.5 * usual) + 1, step):
            size = Size(d, layers, d // head_dim)
            for hidden in sorted({grain * math.ceil(ratio * d / grain) for ratio in _MLP_RATIOS}):
                found.append(Shape(size, NODE, hidden, vocab_size, context, tied=d < _UNTIED_FROM))
    return tuple(found)
