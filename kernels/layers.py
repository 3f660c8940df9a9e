"""The four operations that the model is made of, in plain PyTorch.

They are what `torch.compile` fuses on a GPU, and the reference for `cpu.layers`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import functional as F

from .attention import attention

NORM_EPSILON = 1e-6
Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


def _norm(x: Tensor, gain: Tensor) -> Tensor:
    return F.rms_norm(x, gain.shape, gain, NORM_EPSILON)


def embed(tokens: Tensor, table: Tensor) -> Tensor:
    return F.embedding(tokens, table)


def attend(
    x: Tensor, gain: Tensor, qkv: Tensor, out: Tensor, cos: Tensor, sin: Tensor, mix: Attention = attention
) -> Tensor:
    packed = F.linear(_norm(x, gain), qkv).unflatten(-1, (3, -1, 2 * cos.shape[1]))
    return x + F.linear(mix(packed, cos, sin).flatten(2), out)


def feed_forward(x: Tensor, gain: Tensor, up: Tensor, down: Tensor) -> Tensor:
    gate, value = F.linear(_norm(x, gain), up).chunk(2, dim=-1)
    return x + F.linear(F.silu(gate) * value, down)


def head_loss(x: Tensor, gain: Tensor, table: Tensor, targets: Tensor) -> Tensor:
    """Mean cross-entropy of the tied head."""
    return F.cross_entropy(F.linear(_norm(x, gain), table).flatten(0, 1), targets.flatten())


class Layers(NamedTuple):
    """One implementation of each operation. What passes from one to the next is theirs to define."""

    embed: Callable[..., Any] = embed
    attend: Callable[..., Any] = attend
    feed_forward: Callable[..., Any] = feed_forward
    head_loss: Callable[..., Tensor] = head_loss
