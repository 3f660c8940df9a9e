"""The operations of `kernels.layers`, fused for a CPU, with their backward passes written out.

Each is one autograd node, which matters when a whole step takes a millisecond. Gradients of
weights are added straight into `.grad`, which must exist, so micro-batches cost no extra pass.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from ..layers import NORM_EPSILON, Layers
from .attention import attention, attention_backward
from .products import PRODUCTS, Product
from .rowwise import add_rows, cross_entropy, rms_norm, rms_norm_backward, swiglu, swiglu_backward
from .simd import Array, empty

_LOGITS_AT_ONCE = 2**16  # values; a large vocabulary still gets 128 rows, to keep the products efficient


def _rows(x: Tensor) -> Array:
    return x.contiguous().numpy(force=True).reshape(-1, x.shape[-1])


def _grad(weight: Tensor) -> Array:
    assert weight.grad is not None, "the fused layers add into existing gradients"
    return weight.grad.numpy()


class _Linear:
    """x @ weight.T, remembering what its backward pass needs."""

    def __init__(self, product: Product, x: Array, weight: Tensor) -> None:
        self.product, self.x, self.weight, self.values = product, x, weight, weight.numpy(force=True)

    def forward(self, residual: Array | None = None) -> Array:
        y = empty(len(self.x), len(self.values))
        if residual is not None:
            y[:] = residual
        self.product(self.x, self.values, y, False, True, residual is not None)
        return y

    def backward(self, dy: Array, dweight: Array | None = None) -> Array:
        """The gradient of x, written over x."""
        self.product(dy, self.x, _grad(self.weight) if dweight is None else dweight, True, False, True)
        self.product(dy, self.values, self.x, False, False, False)
        return self.x


class _Norm:
    """RMSNorm, remembering what its backward pass needs."""

    def __init__(self, x: Tensor, gain: Tensor) -> None:
        self.x, self.shape, self.gain, self.values = _rows(x), x.shape, gain, gain.numpy(force=True)
        self.y, self.scales = empty(*self.x.shape), empty(len(self.x), 1)
        rms_norm(self.x, self.values, NORM_EPSILON, self.y, self.scales)

    def backward(self, dy: Array, skip: Array) -> Tensor:
        rms_norm_backward(dy, self.x, self.values, self.scales, _grad(self.gain), skip)
        return self.tensor(dy)

    def tensor(self, rows: Array) -> Tensor:
        return torch.from_numpy(rows.reshape(self.shape))


def _take(ctx: Any) -> Any:
    """What the forward pass kept. Backward overwrites it, so it is handed over only once."""
    kept = ctx.kept
    del ctx.kept
    return kept


class _Embed(Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, table: Tensor) -> Tensor:
        ctx.kept = tokens, table
        return torch.embedding(table, tokens)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        tokens, table = _take(ctx)
        add_rows(_grad(table), tokens.numpy().ravel(), _rows(dy))
        return None, None


class _Attend(Function):
    @staticmethod
    def forward(
        ctx: Any,
        product: Product,
        x: Tensor,
        gain: Tensor,
        qkv: Tensor,
        out: Tensor,
        cos: Tensor,
        sin: Tensor,
    ) -> Tensor:
        norm, angles = _Norm(x, gain), (cos.numpy(), sin.numpy())
        if x.shape[1] != len(cos):
            raise ValueError(f"the rotation covers {len(cos)} positions, not {x.shape[1]}")
        first = _Linear(product, norm.y, qkv)
        mixed, heads, weights = attention(first.forward(), *angles)
        last = _Linear(product, mixed, out)
        ctx.kept = norm, first, last, (*angles, heads, weights)
        return norm.tensor(last.forward(norm.x))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (norm, first, last, state), dy = _take(ctx), _rows(grad)
        dx = norm.backward(first.backward(attention_backward(last.backward(dy), *state)), dy)
        return None, dx, None, None, None, None, None


class _FeedForward(Function):
    @staticmethod
    def forward(ctx: Any, product: Product, x: Tensor, gain: Tensor, up: Tensor, down: Tensor) -> Tensor:
        norm = _Norm(x, gain)
        first = _Linear(product, norm.y, up)
        wide, hidden = first.forward(), empty(len(norm.x), down.shape[1])
        swiglu(wide, hidden)
        last = _Linear(product, hidden, down)
        ctx.kept = norm, first, last, wide
        return norm.tensor(last.forward(norm.x))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (norm, first, last, wide), dy = _take(ctx), _rows(grad)
        swiglu_backward(last.backward(dy), wide)
        return None, norm.backward(first.backward(wide), dy), None, None, None


class _HeadLoss(Function):
    """Takes the loss and its gradient a few rows at a time, while their logits are in the cache."""

    @staticmethod
    def forward(
        ctx: Any, product: Product, training: bool, x: Tensor, gain: Tensor, table: Tensor, targets: Tensor
    ) -> Tensor:
        norm, wanted, loss = _Norm(x, gain), targets.numpy().ravel(), 0.0
        if not 0 <= wanted.min() <= wanted.max() < len(table):
            raise IndexError("a target lies outside the vocabulary")
        dtable = empty(*table.shape)
        dtable.fill(0)
        step = max(128, _LOGITS_AT_ONCE // len(table))
        for i in range(0, len(wanted), step):
            head = _Linear(product, norm.y[i : i + step], table)
            logits = head.forward()
            loss += cross_entropy(logits, wanted[i : i + step], 1 / len(wanted))
            if training:
                head.backward(logits, dtable)
        ctx.kept = norm, table, dtable
        return torch.scalar_tensor(loss)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (norm, table, dtable), scale = _take(ctx), grad.item()
        norm.y *= scale
        dtable *= scale
        _grad(table)[...] += dtable
        return None, None, norm.backward(norm.y, norm.y[:0]), None, None, None


def fused_layers(precision: str = "fp32") -> Layers:
    """The fused layers, with their linear products in "fp32" or "bf16"."""
    product = PRODUCTS[precision]
    return Layers(
        embed=_Embed.apply,
        attend=partial(_Attend.apply, product),
        feed_forward=partial(_FeedForward.apply, product),
        head_loss=lambda *inputs: _HeadLoss.apply(product, torch.is_grad_enabled(), *inputs),
    )
