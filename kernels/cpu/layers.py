"""The layers of `reference.layers`, fused for a CPU, with their backward passes written out.

A whole step can take a millisecond, so there is no autograd: each operation hands the next its rows
with a function that takes their gradient. Gradients of weights are added straight into `.grad`, which
must exist, so micro-batches cost no extra pass. Tokens may be tensors or, more cheaply, arrays.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..reference.experts import BALANCE
from ..reference.head import IGNORED, logits
from ..reference.layers import Layers
from ..reference.norm import NORM_EPSILON
from .activation import activation_backward, gelu, swiglu
from .attention import attention, attention_backward
from .embedding import add_rows
from .experts import gather, route, route_backward, scatter, softmax
from .head import cross_entropy
from .matmul import bf16_matmul, matmul
from .norm import rms_norm, rms_norm_backward
from .simd import Array, Indices, empty

_LOGITS_IN_CACHE = 2**16  # values
_HEAD_ROWS = 96  # at the least, however large the vocabulary, to keep the products efficient

# From the gradient of an operation's output to that of its input. It may overwrite what it kept.
Backward = Callable[[Array], Array]


class Stream(NamedTuple):
    """The residual stream as (tokens, width), and the way back to the embedding."""

    rows: Array
    length: int
    tape: list[Backward]
    shared: tuple[Indices, Indices] | None = None  # once deduplicated: each token's row, and each row's token

    def then(self, rows: Array, backward: Backward) -> "Stream":
        if torch.is_grad_enabled():
            self.tape.append(backward)
        return Stream(rows, self.length, self.tape, self.shared)


class Loss(float):
    """A mean loss, and the way back from it. It and its scale are rounded to fp32, as tensors would be."""

    start: Callable[[float], Array]
    tape: list[Backward]

    def backward(self, scale: float = 1.0) -> None:
        """Add `scale` times the loss's gradient to the weights' gradients."""
        grad = self.start(float(np.float32(scale)))
        del self.start  # so that a second pass fails, rather than read overwritten values
        while self.tape:
            grad = self.tape.pop()(grad)


class _FusedLayers:
    def __init__(self, precision: str) -> None:
        self.product = {"fp32": matmul, "bf16": bf16_matmul}[precision]
        self.scale = 1.0  # of the loss, during its backward pass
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

    def grouped(self, x: Array, weight: Tensor, edges: Indices) -> tuple[Array, Backward]:
        """`linear`, with a matrix of its own for the rows between each two edges."""
        (values, dvalues), y = self.view(weight), empty(len(x), weight.shape[1])
        groups = [(i, slice(*span)) for i, span in enumerate(pairwise(edges.tolist())) if span[0] < span[1]]
        for i, rows in groups:
            self.product(x[rows], values[i], y[rows], False, True, False)

        def backward(dy: Array) -> Array:
            for i, rows in groups:
                self.product(dy[rows], x[rows], dvalues[i], True, False, True)
                self.product(dy[rows], values[i], x[rows], False, False, False)
            return x

        return y, backward

    def norm(self, x: Array, gain: Tensor) -> tuple[Array, Callable[[Array, Array], Array]]:
        (values, dgain), y, scales = self.view(gain), empty(*x.shape), empty(len(x), 1)
        rms_norm(x, values, NORM_EPSILON, y, scales)

        def backward(dy: Array, skip: Array) -> Array:
            rms_norm_backward(dy, x, values, scales, dgain, skip)
            return dy

        return y, backward

    def embed(self, tokens: Tensor | Indices, table: Tensor) -> Stream:
        values, dtable = self.view(table)
        flat = _checked_tokens(tokens, values)

        def backward(dy: Array) -> Array:
            add_rows(dtable, flat, dy)
            return dy

        return Stream(values.take(flat, axis=0), tokens.shape[1], [backward])

    def add_positions(self, x: Stream, table: Tensor) -> Stream:
        values, dtable = (array.reshape(-1) for array in self.view(table))

        def backward(dy: Array) -> Array:
            np.add(dtable, dy.reshape(-1, len(values)).sum(0), out=dtable)
            return dy

        return x.then((x.rows.reshape(-1, len(values)) + values).reshape(x.rows.shape), backward)

    def deduplicate(self, x: Stream, alike: ArrayLike) -> Stream:
        places, same = np.arange(len(x.rows)), np.asarray(alike)
        first = np.where(
            same, same.argmax(0) * x.length + places[: x.length], places.reshape(same.shape)
        ).ravel()
        kept = first == places
        shared = (kept.cumsum() - 1)[first], places[kept]
        return x.then(*_take(x.rows, shared[1]))._replace(shared=shared)

    def attend(self, x: Stream, gain: Tensor, qkv: Tensor, out: Tensor, cos: Tensor, sin: Tensor) -> Stream:
        angles = self.view(cos)[0], self.view(sin)[0]
        if x.length != len(angles[0]):
            raise ValueError(f"the rotation covers {len(angles[0])} positions, not {x.length}")
        normed, norm_back = self.norm(x.rows, gain)
        packed, qkv_back = self.linear(normed, *self.view(qkv))
        spread, gathered = x.shared or (None, None)  # attention alone needs every token in its place
        packed, spread_back = _take(packed, spread)
        mixed, *kept = attention(packed, *angles)
        mixed, gather_back = _take(mixed, gathered)
        y, out_back = self.linear(mixed, *self.view(out), x.rows)

        def backward(dy: Array) -> Array:
            dpacked = attention_backward(gather_back(out_back(dy)), *angles, *kept)
            return norm_back(qkv_back(spread_back(dpacked)), dy)

        return x.then(y, backward)

    def feed_forward(self, x: Stream, gain: Tensor, up: Tensor, down: Tensor) -> Stream:
        normed, norm_back = self.norm(x.rows, gain)
        wide, up_back = self.linear(normed, *self.view(up))
        hidden, activate_back = _activate(wide, down.shape[-1])
        y, down_back = self.linear(hidden, *self.view(down), x.rows)
        return x.then(y, lambda dy: norm_back(up_back(activate_back(down_back(dy))), dy))

    def experts(
        self, x: Stream, gain: Tensor, router: Tensor, up: Tensor, down: Tensor, top_k: int, capacity: int
    ) -> tuple[Stream, None, float]:
        """The balancing loss is not returned: its gradient joins the others on the way back."""
        (tokens, d), (weights, dweights) = x.rows.shape, self.view(router)
        normed, norm_back = self.norm(x.rows, gain)
        shares, gates, ones = empty(tokens, len(weights)), empty(tokens, top_k), np.ones((tokens, top_k), "f")
        chosen, slots = np.empty((2, tokens, top_k), np.int64)
        loads = np.zeros((tokens // x.length, len(weights)), np.int64)
        edges = np.zeros(len(weights) + 1, np.int64)
        matmul(normed, weights, shares, False, True, False)
        softmax(shares)
        route(shares, capacity, chosen, gates, slots, loads, edges)
        rows, y = empty(edges[-1], d), x.rows.copy()
        scatter(normed, slots, ones, rows)
        wide, up_back = self.grouped(rows, up, edges)
        hidden, activate_back = _activate(wide, down.shape[-1])
        outputs, down_back = self.grouped(hidden, down, edges)
        gather(outputs, slots, gates, y)

        def backward(dy: Array) -> Array:
            pressure = self.scale * BALANCE * len(weights) / (top_k * x.length * tokens)
            dscores = (pressure * loads).astype(np.float32).repeat(x.length, axis=0)
            route_backward(dy, outputs, chosen, slots, shares, dscores)
            matmul(dscores, normed, dweights, True, False, True)
            matmul(dscores, weights, normed, False, False, False)
            scatter(dy, slots, gates, outputs)
            gather(up_back(activate_back(down_back(outputs))), slots, ones, normed)
            return norm_back(normed, dy)

        return x.then(y, backward), None, 1 - len(rows) / slots.size

    def last_positions(self, x: Stream, positions: int) -> Stream:
        places = (x.shared[0] if x.shared else np.arange(len(x.rows))).reshape(-1, x.length)
        return x.then(*_take(x.rows, places[:, -positions:].ravel()))._replace(length=positions, shared=None)

    def logits(self, x: Stream, gain: Tensor, table: Tensor) -> Tensor:
        """For reading only: no gradient goes back through these."""
        return logits(torch.from_numpy(x.rows).unflatten(0, (-1, x.length)), gain, table).detach()

    def head_loss(self, x: Stream, gain: Tensor, table: Tensor, targets: ArrayLike) -> Loss:
        """Takes the loss and its gradient a few rows at a time, in products that fit the cache."""
        (values, dtable), wanted, loss = self.view(table), np.asarray(targets).ravel(), 0.0
        counted = wanted != IGNORED
        if not counted.all():
            x, wanted = x.then(*_take(x.rows, np.flatnonzero(counted))), wanted[counted]
        (normed, norm_back), wanted = self.norm(x.rows, gain), _checked_tokens(wanted, values)
        step = _HEAD_ROWS * max(1, _LOGITS_IN_CACHE // (_HEAD_ROWS * len(values)))
        words = _LOGITS_IN_CACHE // step
        pieces = [slice(start, start + words) for start in range(0, len(values), words)]
        unscaled = np.zeros_like(values)
        for i in range(0, len(wanted), step):
            rows = normed[i : i + step]
            scores, shares = empty(len(values), len(rows)), empty(len(rows), 1)
            for piece in pieces:
                self.product(values[piece], rows, scores[piece], False, True, False)
            loss += cross_entropy(scores, wanted[i : i + step], shares) / len(wanted)
            if torch.is_grad_enabled():
                weighted = rows * shares
                for piece in pieces:
                    self.product(scores[piece], weighted, unscaled[piece], False, False, True)
                    self.product(scores[piece], values[piece], rows, True, False, piece.start > 0)
                rows *= shares

        def start(scale: float) -> Array:
            self.scale = scale
            np.multiply(normed, scale / len(wanted), out=normed)
            np.multiply(unscaled, scale / len(wanted), out=unscaled)
            np.add(dtable, unscaled, out=dtable)
            return norm_back(normed, normed[:0])

        result = Loss(np.float32(loss))
        result.start, result.tape = start, x.tape
        return result


def _take(rows: Array, places: Indices | None) -> tuple[Array, Backward]:
    if places is None:
        return rows, lambda dy: dy
    shape = rows.shape

    def backward(dy: Array) -> Array:
        add_rows(dx := np.zeros(shape, np.float32), places, dy)
        return dx

    return rows.take(places, axis=0), backward


def _activate(wide: Array, width: int) -> tuple[Array, Backward]:
    hidden = empty(len(wide), width)
    (gelu if wide.shape[1] == width else swiglu)(wide, hidden)

    def backward(dy: Array) -> Array:
        activation_backward(dy, wide)
        return wide

    return hidden, backward


def _checked_tokens(tokens: ArrayLike, table: Array) -> Indices:
    """Checked here, since the kernels index memory with them."""
    flat = np.ascontiguousarray(tokens, np.int64).ravel()
    if flat.view(np.uint64).max() >= table.shape[0]:
        raise IndexError("a token lies outside the vocabulary")
    return flat


def fused_layers(precision: str = "fp32") -> Layers:
    """The fused layers for one model, with their linear products in "fp32" or "bf16"."""
    fused = _FusedLayers(precision)
    return Layers(*(getattr(fused, name) for name in Layers._fields))
