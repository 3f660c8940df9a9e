"""The model: a pre-norm decoder with RMSNorm, an MLP or experts in each block, and a tied head."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ...core.models.architecture import Architecture
from ...kernels.reference.attention import rotary_tables
from ...kernels.reference.head import IGNORED
from ...kernels.reference.layers import Layers
from ..data.addition import BLANK, answers

_ROUTER_STD = 0.02


def _init_std(architecture: Architecture) -> float:
    return architecture.init_std or 1 / math.sqrt(architecture.size.d_model)


def _matrix(generator: torch.Generator | None, *shape: int, std: float) -> nn.Parameter:
    return nn.Parameter(torch.randn(*shape, generator=generator) * std)


def scored(architecture: Architecture, tokens: Tensor, targets: Tensor) -> Tensor:
    """The targets of the positions, at the end of each sequence, that the loss is on."""
    return answers(tokens, targets, architecture.scored) if architecture.answer_length else targets


def scored_count(architecture: Architecture, windows: Tensor) -> Any:
    """What these windows weigh in a mean loss. On addition it is a tensor, since answers differ in length."""
    if not architecture.answer_length:
        return len(windows)
    return (scored(architecture, windows[:, :-1], windows[:, 1:]) != IGNORED).sum()


def exact_matches(logits: Tensor, targets: Tensor) -> Tensor:
    """The share of answers with every token right, which are those that greedy decoding gets right."""
    return ((logits.argmax(-1) == targets) | (targets == IGNORED)).all(-1).float().mean()


class Block(nn.Module):
    def __init__(self, architecture: Architecture, generator: torch.Generator | None = None) -> None:
        super().__init__()
        d, std = architecture.size.d_model, _init_std(architecture)
        residual_std = 0.0 if architecture.zero_residuals else std / math.sqrt(2 * architecture.size.n_layer)
        experts = [architecture.experts] if architecture.experts else []
        self.attention_gain = nn.Parameter(torch.ones(d))
        self.qkv = _matrix(generator, 3 * d, d, std=std)
        self.out = _matrix(generator, d, d, std=residual_std)
        self.mlp_gain = nn.Parameter(torch.ones(d))
        self.up = _matrix(generator, *experts, architecture.wide, d, std=std)
        self.down = _matrix(generator, *experts, d, architecture.hidden, std=residual_std)
        self.router = _matrix(generator, *experts, d, std=_ROUTER_STD) if experts else None


class Transformer(nn.Module):
    """Maps tokens and their targets to the mean loss. `layers` says which kernels do the work."""

    cos: Tensor
    sin: Tensor

    def __init__(self, architecture: Architecture, generator: torch.Generator | None = None) -> None:
        super().__init__()
        self.architecture, size, std = architecture, architecture.size, _init_std(architecture)
        self.layers = Layers()
        table = architecture.vocab_size, size.d_model
        self.embedding = _matrix(generator, *table, std=architecture.embedding_std or std)
        self.blocks = nn.ModuleList(Block(architecture, generator) for _ in range(size.n_layer))
        self.final_gain = nn.Parameter(torch.ones(size.d_model))
        cos, sin = rotary_tables(architecture.block_size, size.head_dim, architecture.rotary_base)
        self.positions = None
        if architecture.positions == "learned":  # and nothing is rotated
            self.positions = _matrix(generator, architecture.block_size, size.d_model, std=std)
            cos, sin = torch.ones_like(cos), torch.zeros_like(sin)
        self.register_buffer("cos", cos, persistent=False)
        self.register_buffer("sin", sin, persistent=False)

    def hidden_matrices(self) -> Iterator[tuple[nn.Parameter, int]]:
        """Each with the rows of one of its maps: Q, K and V are three, and SwiGLU's gate and value two."""
        d = self.architecture.size.d_model
        for block in self.blocks:
            parts: Any = block
            yield from ((parts.qkv, d), (parts.out, d), (parts.up, self.architecture.hidden), (parts.down, d))

    def features(self, tokens: Tensor) -> tuple[Any, list[Any], list[Any]]:
        """What the head reads; and each layer of experts' balancing loss and dropped share."""
        architecture, layers, cos, sin = self.architecture, self.layers, self.cos, self.sin
        x, length, balances, dropped = layers.embed(tokens, self.embedding), architecture.block_size, [], []
        if self.positions is not None:
            x = layers.add_positions(x, self.positions)
        if architecture.shares_blanks:  # those before a question are all the same, and the others are ignored
            x = layers.deduplicate(x, tokens == BLANK)
        for left, block in zip(reversed(range(architecture.size.n_layer)), self.blocks, strict=True):
            x = layers.attend(x, block.attention_gain, block.qkv, block.out, cos, sin)
            if not left and architecture.scored < length:  # nothing reads the other positions again
                x, length = layers.last_positions(x, architecture.scored), architecture.scored
            if architecture.experts:
                routing = architecture.top_k, architecture.expert_capacity(length)
                x, balance, share = layers.experts(
                    x, block.mlp_gain, block.router, block.up, block.down, *routing
                )
                balances += [] if balance is None else [balance]
                dropped.append(share)
            else:
                x = layers.feed_forward(x, block.mlp_gain, block.up, block.down)
        return x, balances, dropped

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        (x, balances, _), targets = self.features(tokens), scored(self.architecture, tokens, targets)
        loss = self.layers.head_loss(x, self.final_gain, self.embedding, targets)
        for balance in balances:  # it steers the gradient, and is no part of the loss that is logged
            loss = loss + (balance - balance.detach())
        return loss

    def measure(self, tokens: Tensor, targets: Tensor) -> dict[str, Any]:
        """The loss, with `accuracy` on addition and the share `dropped` by experts."""
        (x, _, dropped), targets = self.features(tokens), scored(self.architecture, tokens, targets)
        found = {"loss": self.layers.head_loss(x, self.final_gain, self.embedding, targets)}
        if self.architecture.answer_length:
            found["accuracy"] = exact_matches(self.layers.logits(x, self.final_gain, self.embedding), targets)
        return found | ({"dropped": sum(dropped) / len(dropped)} if dropped else {})
