"""The operations of `kernels.layers`, fused for a CPU, with their backward passes written out.

A whole step can take a millisecond, so autograd sees one node, the loss: each operation hands the
next its rows with a function that takes their gradient. Gradients of weights are added straight
into `.grad`, which must exist, so micro-batches cost no extra pass.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..layers import NORM_EPSILON, Layers
from .attention import attention, attention_backward
from .products import PRODUCTS
from .rowwise import add_rows, cross_entropy, rms_norm, rms_norm_backward, swiglu, swiglu_backward
from .simd import Array, empty

_LOGITS_AT_ONCE = 2**16  # values; a large vocabulary still gets 128 rows, to keep the products efficient

# From the gradient of an operation's output to that of its input. It may overwrite what it kept.
Backward = Callable[[Array], Array]


class Stream(NamedTuple):
    """The residual stream as (tokens, width), and the way back to the embedding."""

    rows: Array
    length: int
    tape: list[Backward]

    def then(self, rows: Array, backward: Backward) -> "Stream":
        if torch.is_grad_enabled():
            self.tape.append(backward)
        return Stream(rows, self.length, self.tape)


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, loss: float, start: Callable[[float], Array], tape: list[Backward]
    ) -> Tensor:
        ctx.start, ctx.tape = start, tape
        return torch.scalar_tensor(loss)

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> Any:
        grad = ctx.start(scale.item())
        del ctx.start  # so that a second pass fails, rather than read overwritten values
        while ctx.tape:
            grad = ctx.tape.pop()(grad)
        return None, None, None, None


class _Fused:
    def __init__(self, precision: str) -> None:
        self.product = PRODUCTS[precision]
        self.views: dict[int, tuple[Tensor, Array, Array]] = {}

    def view(self, tensor: Tensor) -> tuple[Array, Array]:
        """A tensor's values and gradient as arrays. Neither may move once they have been used."""
        if id(tensor) not in self.views:
            values = tensor.detach().numpy()
            if values.dtype != np.float32 or (tensor.requires_grad and tensor.grad is None):
                raise TypeError("the fused layers need fp32 weights whose gradients exist")
            self.views[id(tensor)] = tensor, values, values if tensor.grad is None else tensor.grad.numpy()
        return self.views[id(tensor)][1:]

    def linear(
        self, x: Array, weight: Array, dweight: Array, residual: Array | None = None
    ) -> tuple[Array, Backward]:
        y = empty(len(x), len(weight))
        if residual is not None:
            y[:] = residual
        self.product(x, weight, y, False, True, residual is not None)

        def backward(dy: Array) -> Array:
            self.product(dy, x, dweight, True, False, True)
            self.product(dy, weight, x, False, False, False)
            return x

        return y, backward

    def norm(self, x: Array, gain: Tensor) -> tuple[Array, Callable[[Array, Array], Array]]:
        (values, dgain), y, scales = self.view(gain), empty(*x.shape), empty(len(x), 1)
        rms_norm(x, values, NORM_EPSILON, y, scales)

        def backward(dy: Array, skip: Array) -> Array:
            rms_norm_backward(dy, x, values, scales, dgain, skip)
            return dy

        return y, backward

    def embed(self, tokens: Tensor, table: Tensor) -> Stream:
        (values, dtable), flat = self.view(table), _token_row(tokens, table)

        def backward(dy: Array) -> Array:
            add_rows(dtable, flat, dy)
            return dy

        return Stream(values.take(flat, axis=0), tokens.shape[1], [backward])

    def attend(self, x: Stream, gain: Tensor, qkv: Tensor, out: Tensor, cos: Tensor, sin: Tensor) -> Stream:
        angles = self.view(cos)[0], self.view(sin)[0]
        if x.length != len(angles[0]):
            raise ValueError(f"the rotation covers {len(angles[0])} positions, not {x.length}")
        normed, norm_back = self.norm(x.rows, gain)
        packed, qkv_back = self.linear(normed, *self.view(qkv))
        mixed, *kept = attention(packed, *angles)
        y, out_back = self.linear(mixed, *self.view(out), x.rows)
        return x.then(y, lambda dy: norm_back(qkv_back(attention_backward(out_back(dy), *angles, *kept)), dy))

    def feed_forward(self, x: Stream, gain: Tensor, up: Tensor, down: Tensor) -> Stream:
        normed, norm_back = self.norm(x.rows, gain)
        wide, up_back = self.linear(normed, *self.view(up))
        hidden = empty(len(wide), wide.shape[1] // 2)
        swiglu(wide, hidden)
        y, down_back = self.linear(hidden, *self.view(down), x.rows)

        def backward(dy: Array) -> Array:
            swiglu_backward(down_back(dy), wide)
            return norm_back(up_back(wide), dy)

        return x.then(y, backward)

    def head_loss(self, x: Stream, gain: Tensor, table: Tensor, targets: Tensor) -> Tensor:
        """Takes the loss and its gradient a few rows at a time, while their logits are in the cache."""
        (values, dtable), wanted, loss = self.view(table), _token_row(targets, table), 0.0
        normed, norm_back = self.norm(x.rows, gain)
        unscaled, step = np.zeros_like(values), max(128, _LOGITS_AT_ONCE // len(values))
        for i in range(0, len(wanted), step):
            logits, head_back = self.linear(normed[i : i + step], values, unscaled)
            loss += cross_entropy(logits, wanted[i : i + step], 1 / len(wanted))
            if torch.is_grad_enabled():
                head_back(logits)

        def start(scale: float) -> Array:
            if scale != 1:
                np.multiply(normed, scale, out=normed)
                np.multiply(unscaled, scale, out=unscaled)
            np.add(dtable, unscaled, out=dtable)
            return norm_back(normed, normed[:0])

        result: Tensor = _Loss.apply(table, loss, start, x.tape)  # type: ignore[no-untyped-call]
        return result


def _token_row(tokens: Tensor, table: Tensor) -> Any:
    """Checked here, since the kernels index memory with them."""
    flat = tokens.numpy().astype(np.int64).ravel()
    if flat.view(np.uint64).max() >= table.shape[0]:
        raise IndexError("a token lies outside the vocabulary")
    return flat


def fused_layers(precision: str = "fp32") -> Layers:
    """The fused layers for one model, with their linear products in "fp32" or "bf16"."""
    fused = _Fused(precision)
    return Layers(fused.embed, fused.attend, fused.feed_forward, fused.head_loss)
