"""The layers of `reference.layers`, fused for a CPU, with their backward passes written out.

Activations are (features, tokens). A vector then spans tokens, and is full however narrow the model.

A whole step can take a fifth of a millisecond, so there is no autograd: each operation hands the next its
output with a function that takes its gradient. Gradients of weights are added straight into `.grad`, which
must exist, so micro-batches cost no extra pass. Tokens may be tensors or, more cheaply, arrays.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..reference.experts import BALANCE
from ..reference.head import IGNORED, logits
from ..reference.layers import Layers
from ..reference.norm import NORM_EPSILON
from .activation import activation_backward, gelu, swiglu
from .attention import attention, attention_backward, room_shape, weights_shape
from .bf16 import Bf16Products
from .copying import copy_tokens, copy_transposed, look_up, look_up_backward, move_columns
from .experts import gather, route, route_backward, scatter, softmax
from .head import cross_entropy, divide_columns
from .matmul import NOTHING, Call, product
from .norm import rms_norm, rms_norm_backward
from .simd import LANES, Array, Indices, activations, empty

_LOGITS_IN_CACHE = 2**16  # values
_HEAD_TOKENS = 96  # at the least, however large the vocabulary, to keep the products efficient

# From the gradient of an operation's output to that of its input. It may overwrite what it kept.
Backward = Callable[[Array], Array]


class Stream(NamedTuple):
    """The residual stream as (width, tokens), and the way back to the embedding."""

    values: Array
    length: int
    tape: list[Backward]
    shared: tuple[Indices, Indices] | None = (
        None  # once deduplicated: each token's column, and each column's token
    )

    def then(self, values: Array, backward: Backward) -> "Stream":
        if torch.is_grad_enabled():
            self.tape.append(backward)
        return Stream(values, self.length, self.tape, self.shared)


class Loss(float):
    """A mean loss, and the way back from it."""

    latest: Callable[[], float]  # after the same calls have been made again
    start: Callable[[float], Array]
    tape: list[Backward]

    def backward(self, scale: float = 1.0) -> None:
        """Add `scale` times the loss's gradient to the weights' gradients."""
        grad = self.start(scale)
        del self.start  # so that a second pass fails, rather than read overwritten values
        while self.tape:
            grad = self.tape.pop()(grad)


class _FusedLayers:
    def __init__(self, precision: str, calls: list[Call] | None) -> None:
        self.product = Bf16Products() if precision == "bf16" else product
        self.calls = calls
        self.scale = 1.0  # of the loss, during its backward pass
        self.views: dict[int, tuple[Tensor, Array, Array]] = {}
        self.angles: Array | None = None

    def run(self, function: Callable[..., object], *arguments: Any) -> None:
        function(*arguments)
        if self.calls is not None:
            self.calls.append(partial(function, *arguments))

    def multiply(self, a: Array, b: Array, c: Array, plus: Array = NOTHING) -> None:
        self.run(self.product(a, b, c, plus))

    def transposed(self, x: Array) -> Array:
        y = activations(*x.T.shape)
        self.run(copy_transposed, x, y)
        return y

    def view(self, tensor: Tensor) -> tuple[Array, Array]:
        """A tensor's values and gradient as arrays. Neither may move once they have been used."""
        if id(tensor) not in self.views:
            values = tensor.detach().numpy()
            if values.dtype != np.float32 or (tensor.requires_grad and tensor.grad is None):
                raise TypeError("the fused layers need fp32 weights whose gradients exist")
            self.views[id(tensor)] = tensor, values, values if tensor.grad is None else tensor.grad.numpy()
        return self.views[id(tensor)][1:]

    def linear(self, x: Array, weight: Tensor, residual: Array = NOTHING) -> tuple[Array, Backward]:
        values, dvalues = self.view(weight)
        y = activations(len(values), x.shape[1])
        self.multiply(values, x, y, residual)

        def backward(dy: Array) -> Array:
            self.multiply(dy, x.T, dvalues, dvalues)
            self.multiply(values.T, dy, x)
            return x

        return y, backward

    def grouped(self, x: Array, weight: Tensor, edges: Indices, y: Array) -> Backward:
        """`linear` into y, with a matrix of its own for the tokens between each two edges."""
        values, dvalues = self.view(weight)
        groups = [(i, slice(*span)) for i, span in enumerate(pairwise(edges.tolist())) if span[0] < span[1]]
        for i, own in groups:
            self.multiply(values[i], x[:, own], y[:, own])

        def backward(dy: Array) -> Array:
            for i, own in groups:
                dweight = dvalues[i]
                self.multiply(dy[:, own], x[:, own].T, dweight, dweight)
                self.multiply(values[i].T, dy[:, own], x[:, own])
            return x

        return backward

    def norm(self, x: Array, gain: Tensor) -> tuple[Array, Callable[[Array, Array], Array]]:
        (values, dgain), y, kept = self.view(gain), activations(*x.shape), activations(2, x.shape[1])
        self.run(rms_norm, x, values, NORM_EPSILON, y, kept)

        def backward(dy: Array, skip: Array) -> Array:
            self.run(rms_norm_backward, dy, x, values, kept, dgain, skip)
            return dy

        return y, backward

    def activate(self, wide: Array, width: int) -> tuple[Array, Backward]:
        hidden = activations(width, wide.shape[1])
        self.run(gelu if len(wide) == width else swiglu, wide, hidden)

        def backward(dy: Array) -> Array:
            self.run(activation_backward, dy, wide)
            return wide

        return hidden, backward

    def flat_tokens(self, tokens: ArrayLike, table: Array) -> Indices:
        sequences = np.atleast_2d(np.asarray(tokens, np.int64))
        flat = np.empty(sequences.size, np.int64)
        self.run(copy_tokens, sequences, len(table), flat)
        return flat

    def look_up(self, table: Array, dtable: Array, places: Indices) -> tuple[Array, Backward]:
        """These rows of the table, as columns. The way back passes their gradient on."""
        x = activations(table.shape[1], len(places))
        self.run(look_up, table, places, x)

        def backward(dx: Array) -> Array:
            self.run(look_up_backward, dx, places, dtable)
            return dx

        return x, backward

    def take(self, x: Array, places: Indices | None) -> tuple[Array, Backward]:
        """These tokens' columns."""
        if places is None:
            return x, lambda dy: dy
        y, in_order = activations(len(x), len(places)), np.arange(len(places))
        self.run(move_columns, x, places, y, in_order)

        def backward(dy: Array) -> Array:
            self.run(move_columns, dy, in_order, x, places)
            return x

        return y, backward

    def embed(self, tokens: Tensor | Indices, table: Tensor) -> Stream:
        values, dtable = self.view(table)
        x, backward = self.look_up(values, dtable, self.flat_tokens(tokens, values))
        return Stream(x, tokens.shape[1], [backward])

    def add_positions(self, x: Stream, table: Tensor) -> Stream:
        places = np.tile(np.arange(x.length), x.values.shape[1] // x.length)
        y, backward = self.look_up(*self.view(table), places)
        self.run(np.add, y, x.values, y)
        return x.then(y, backward)

    def deduplicate(self, x: Stream, alike: ArrayLike) -> Stream:
        places, same = np.arange(x.values.shape[1]), np.asarray(alike)
        first = np.where(
            same, same.argmax(0) * x.length + places[: x.length], places.reshape(same.shape)
        ).ravel()
        kept = first == places
        shared = (kept.cumsum() - 1)[first], places[kept]
        return x.then(*self.take(x.values, shared[1]))._replace(shared=shared)

    def attend(self, x: Stream, gain: Tensor, qkv: Tensor, out: Tensor, cos: Tensor, sin: Tensor) -> Stream:
        if self.angles is None:
            self.angles = torch.cat([cos, sin], dim=1).T.contiguous().numpy()
        angles = self.angles
        if x.length != len(cos):
            raise ValueError(f"the rotation covers {len(cos)} positions, not {x.length}")
        normed, norm_back = self.norm(x.values, gain)
        spread, gathered = x.shared or (None, None)  # attention alone needs every token in its place
        packed, qkv_back = self.linear(normed, qkv)
        packed, spread_back = self.take(packed, spread)
        shape = len(normed), packed.shape[1]
        mixed, weights = activations(*shape), empty(*weights_shape(*shape, angles))
        self.run(attention, packed, angles, mixed, weights)
        mixed, gather_back = self.take(mixed, gathered)
        y, out_back = self.linear(mixed, out, x.values)

        def backward(dy: Array) -> Array:
            room = activations(*room_shape(angles))
            self.run(attention_backward, gather_back(out_back(dy)), angles, weights, packed, room)
            return norm_back(qkv_back(spread_back(packed)), dy)

        return x.then(y, backward)

    def feed_forward(self, x: Stream, gain: Tensor, up: Tensor, down: Tensor) -> Stream:
        normed, norm_back = self.norm(x.values, gain)
        wide, up_back = self.linear(normed, up)
        hidden, activate_back = self.activate(wide, down.shape[-1])
        y, down_back = self.linear(hidden, down, x.values)
        return x.then(y, lambda dy: norm_back(up_back(activate_back(down_back(dy))), dy))

    def experts(
        self, x: Stream, gain: Tensor, router: Tensor, up: Tensor, down: Tensor, top_k: int, capacity: int
    ) -> tuple[Stream, None, float]:
        """The balancing loss is not returned: its gradient joins the others on the way back.

        Tokens go to their experts, and come back, as rows.
        """
        (d, tokens), (weights, dweights) = x.values.shape, self.view(router)
        columns, norm_back = self.norm(x.values, gain)
        normed = self.transposed(columns)
        shares, gates, ones = empty(tokens, len(weights)), empty(tokens, top_k), np.ones((tokens, top_k), "f")
        chosen, slots = np.empty((2, tokens, top_k), np.int64)
        loads = np.zeros((tokens // x.length, len(weights)), np.int64)
        edges = np.zeros(len(weights) + 1, np.int64)
        product(normed, weights.T, shares)()
        softmax(shares)
        route(shares, capacity, chosen, gates, slots, loads, edges)
        kept, y = int(edges[-1]), self.transposed(x.values)
        rows, wide, outputs = empty(kept, d), activations(up.shape[1], kept), empty(kept, d)
        scatter(normed, slots, ones, rows)
        up_back = self.grouped(rows.T, up, edges, wide)
        hidden, activate_back = self.activate(wide, down.shape[-1])
        down_back = self.grouped(hidden, down, edges, outputs.T)
        gather(outputs, slots, gates, y)

        def backward(dy: Array) -> Array:
            pressure = self.scale * BALANCE * len(weights) / (top_k * x.length * tokens)
            dscores = (pressure * loads).astype(np.float32).repeat(x.length, axis=0)
            copy_transposed(dy, y)
            route_backward(y, outputs, chosen, slots, shares, dscores)
            product(dscores.T, normed, dweights, dweights)()
            product(dscores, weights, normed)()
            scatter(y, slots, gates, outputs)
            up_back(activate_back(down_back(outputs.T)))
            gather(rows, slots, ones, normed)
            copy_transposed(normed, columns)
            return norm_back(columns, dy)

        return x.then(self.transposed(y), backward), None, 1 - kept / slots.size

    def last_positions(self, x: Stream, positions: int) -> Stream:
        places = (x.shared[0] if x.shared else np.arange(x.values.shape[1])).reshape(-1, x.length)
        taken = x.then(*self.take(x.values, places[:, -positions:].ravel()))
        return taken._replace(length=positions, shared=None)

    def logits(self, x: Stream, gain: Tensor, table: Tensor) -> Tensor:
        """For reading only: no gradient goes back through these."""
        return logits(torch.from_numpy(x.values).T.unflatten(0, (-1, x.length)), gain, table).detach()

    def head_loss(self, x: Stream, gain: Tensor, table: Tensor, targets: ArrayLike) -> Loss:
        """Takes the loss and its gradient a few tokens at a time, in products that fit the cache."""
        (values, dtable), wanted = self.view(table), np.asarray(targets)
        counted = wanted != IGNORED
        if not counted.all():
            x, wanted = x.then(*self.take(x.values, np.flatnonzero(counted))), wanted[counted]
        (normed, norm_back), wanted = self.norm(x.values, gain), self.flat_tokens(wanted, values)
        (d, tokens), words = normed.shape, len(values)
        step = min(tokens, max(_HEAD_TOKENS, _LOGITS_IN_CACHE // (words * LANES) * LANES))
        pieces = [
            slice(start, start + _LOGITS_IN_CACHE // step)
            for start in range(0, words, _LOGITS_IN_CACHE // step)
        ]
        all_scores, all_weighted = activations(words, step), activations(d, step)
        sums, losses, unscaled = (
            activations(2, tokens),
            np.empty((math.ceil(tokens / step), 1)),
            empty(words, d),
        )
        if torch.is_grad_enabled():
            self.run(unscaled.fill, 0)
        for start, loss in zip(range(0, tokens, step), losses, strict=True):
            own = slice(start, start + step)
            part = normed[:, own]
            scores, weighted = all_scores[:, : part.shape[1]], all_weighted[:, : part.shape[1]]
            for piece in pieces:
                self.multiply(values[piece], part, scores[piece])
            self.run(cross_entropy, scores, wanted[own], sums[:, own], loss)
            if torch.is_grad_enabled():
                self.run(divide_columns, part, sums[:, own], 1.0, weighted)
                for piece in pieces:
                    dpiece = unscaled[piece]
                    self.multiply(scores[piece], weighted.T, dpiece, dpiece)
                    self.multiply(values[piece].T, scores[piece], part, part if piece.start else NOTHING)

        def backward(scale: float) -> Array:
            self.scale = scale
            self.run(divide_columns, normed, sums, scale / tokens, normed)
            self.run(np.multiply, unscaled, np.float32(scale / tokens), unscaled)
            self.run(np.add, dtable, unscaled, dtable)
            return norm_back(normed, NOTHING)

        def mean() -> float:
            return float(sum(losses.flat) / tokens)

        result = Loss(mean())
        result.latest, result.start, result.tape = mean, backward, x.tape
        return result


def fused_layers(precision: str = "fp32", calls: list[Call] | None = None) -> Layers:
    """The fused layers for one model, with their linear products in "fp32" or "bf16".

    They add what they do to `calls`. Where no shape depends on the tokens, making those calls again
    repeats the work on whatever the same array of tokens then holds.
    """
    fused = _FusedLayers(precision, calls)
    return Layers(*(getattr(fused, name) for name in Layers._fields))
