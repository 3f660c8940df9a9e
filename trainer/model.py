"""The text model: a pre-norm decoder with RMSNorm, rotary positions, SwiGLU and a tied head."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ..core.architecture import Architecture, Size
from ..kernels.attention import rotary_tables
from ..kernels.layers import Layers

INIT_STD = 0.02


def _matrix(rows: int, columns: int, std: float = INIT_STD) -> nn.Parameter:
    return nn.Parameter(torch.randn(rows, columns) * std)


class Block(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        d, residual_std = size.d_model, INIT_STD / math.sqrt(2 * size.n_layer)
        self.attention_gain = nn.Parameter(torch.ones(d))
        self.qkv = _matrix(3 * d, d)
        self.out = _matrix(d, d, residual_std)
        self.mlp_gain = nn.Parameter(torch.ones(d))
        self.up = _matrix(2 * size.hidden, d)
        self.down = _matrix(d, size.hidden, residual_std)

    def forward(self, x: Any, cos: Tensor, sin: Tensor, layers: Layers) -> Any:
        x = layers.attend(x, self.attention_gain, self.qkv, self.out, cos, sin)
        return layers.feed_forward(x, self.mlp_gain, self.up, self.down)


class Transformer(nn.Module):
    """Maps tokens and their targets to the mean loss. `layers` says which kernels do the work."""

    cos: Tensor
    sin: Tensor

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        size = architecture.size
        self.layers = Layers()
        self.embedding = _matrix(architecture.vocab_size, size.d_model)
        self.blocks = nn.ModuleList(Block(size) for _ in range(size.n_layer))
        self.final_gain = nn.Parameter(torch.ones(size.d_model))
        cos, sin = rotary_tables(architecture.block_size, size.head_dim)
        self.register_buffer("cos", cos, persistent=False)
        self.register_buffer("sin", sin, persistent=False)

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        x, cos, sin = self.layers.embed(tokens, self.embedding), self.cos, self.sin
        for block in self.blocks:
            x = block(x, cos, sin, self.layers)
        return self.layers.head_loss(x, self.final_gain, self.embedding, targets)
