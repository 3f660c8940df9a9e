"""The dense model's forward and backward pass as one list of Triton launches, on buffers of their own.

There is no autograd: `kernels.triton.matmul_kernels` gives the gradients. Activations, the residual stream
among them, are in the products' precision; sums, weights and their gradients are in fp32.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from triton import cdiv

from ...kernels.reference.attention import rotary_frequencies
from ...kernels.reference.head import IGNORED
from ...kernels.triton import attention, matmul
from ...kernels.triton.blocks import capability
from ...kernels.triton.embedding import embed
from ...kernels.triton.head import loss
from ...kernels.triton.tiles import Tile, product_tiles
from ...kernels.triton.weights import Matrices, add_gradients, copy_weights
from .device import LARGE_VOCABULARY
from .transformer import Transformer, scored

Launches = Iterator[Callable[[], object]]


def _stacked(views: Sequence[Any]) -> Tensor:
    """Evenly spaced views of one buffer as one view, with a first axis for the layers."""
    first: Tensor = views[0].detach()
    step = views[1].storage_offset() - first.storage_offset() if len(views) > 1 else 0
    return first.as_strided((len(views), *first.shape), (step, *first.stride()))


def _matrices(owners: Sequence[Any], name: str, gain: str | None = None, half: int = 1) -> Matrices:
    def with_grads(part: str) -> tuple[Tensor, Tensor]:
        parameters = [getattr(owner, part) for owner in owners]
        return _stacked(parameters), _stacked([parameter.grad for parameter in parameters])

    gains, gain_grads = with_grads(gain) if gain else (None, None)
    return Matrices(*with_grads(name), gains, gain_grads, half)


class TritonModel:
    """For a model whose parameters, and whose gradients, are views of one flat buffer."""

    def __init__(self, model: Transformer, sequences: int, dtype: torch.dtype) -> None:
        self.model, self.architecture, size = model, model.architecture, model.architecture.size
        length, hidden, wide = self.architecture.block_size, self.architecture.hidden, self.architecture.wide
        layers, rows, d = size.n_layer, sequences * length, size.d_model
        words = 64 * cdiv(self.architecture.vocab_size, 64)  # so that each row of logits is aligned
        floats = partial(torch.zeros, device=model.embedding.device)
        new = partial(floats, dtype=dtype)

        self.tiles = product_tiles(rows, d, capability(model.embedding))
        blocks = list(model.blocks)
        self.matrices = {
            "qkv": _matrices(blocks, "qkv", "attention_gain", size.head_dim // 2),
            "out": _matrices(blocks, "out"),
            "up": _matrices(blocks, "up", "mlp_gain"),
            "down": _matrices(blocks, "down"),
        }
        self.copies = {name: new(m.weights.shape) for name, m in self.matrices.items()}
        self.matrices["head"] = _matrices([model], "embedding", "final_gain")
        self.copies["head"] = new(1, words, d)
        self.frequencies = None
        if model.positions is None:
            self.frequencies = floats(d + self.tiles.normed.columns)
            frequencies = rotary_frequencies(size.head_dim, self.architecture.rotary_base)
            self.frequencies[:d] = frequencies.repeat(2 * size.n_head)

        self.tokens, self.targets = (floats(sequences, length, dtype=torch.int64) for _ in range(2))
        self.weight, self.losses = floats(()), floats(rows)
        # The residual stream before each attention and the head, and before each MLP.
        self.x, self.dx = new(2, layers + 1, rows, d)
        self.mid, self.dmid = new(2, layers, rows, d)
        self.scales, self.mid_scales = [floats(rows) for _ in self.x], [floats(rows) for _ in self.mid]
        self.qkv, self.dqkv = new(2, layers, rows, 3 * d)
        self.mixed, self.dmixed = new(layers, rows, d), new(rows, d)
        self.lse = [floats(size.n_head, rows) for _ in range(layers)]
        self.hidden, self.dwide = new(layers, rows, hidden), new(layers, rows, wide)
        self.gates = new(0 if self.tiles.mlp else layers, rows, hidden)
        self.dlogits = new(rows, words)
        self.one_hot = new(rows, words) if words < LARGE_VOCABULARY else None
        self.sums = floats(max(size.n_head, cdiv(hidden, 64)), rows)  # squares, and then radial
        self.launches: list[Callable[[], object]] = [
            *(copy_weights(self.matrices[name], copy) for name, copy in self.copies.items()),
            *self._forward(),
            *self._backward(),
            *self._weight_gradients(),
        ]

    def __call__(self, windows: Tensor, whole: Any) -> Tensor:
        """These windows' part of the loss of a batch whose `scored_count` is `whole`. Adds its gradient."""
        tokens, targets = windows[:, :-1], scored(self.architecture, windows[:, :-1], windows[:, 1:])
        if targets.shape != self.targets.shape:
            self.targets.fill_(IGNORED)
        self.tokens[: len(windows)] = tokens
        self.targets[: len(windows), -targets.shape[1] :] = targets
        self.weight.fill_(1 / whole if self.architecture.answer_length else 1 / (whole * targets.shape[1]))
        for launch in self.launches:
            launch()
        return self.losses.sum()

    def _heads(self, matrix: Tensor, *packed: int) -> Tensor:
        return matrix.view(*self.tokens.shape, *packed, self.architecture.size.n_head, -1)

    def _parts(self, tile: Tile, matrix: Tensor) -> Tensor:
        return self.sums[: cdiv(matrix.shape[1], tile.columns)]

    def _forward(self) -> Launches:
        model, tiles, w, squares = self.model, self.tiles, self.copies, self.sums[:1]
        yield embed(self.tokens, model.embedding, model.positions, self.x[0], squares, self.one_hot)
        for i in range(len(self.mid)):
            x, qkv, mixed, mid, hidden, y = (
                t[i] for t in (self.x, self.qkv, self.mixed, self.mid, self.hidden, self.x[1:])
            )
            rotation, scales = (self.frequencies, self.tokens.shape[1]), self.mid_scales[i]
            yield matmul.normed(tiles.normed, x, squares, w["qkv"][i], qkv, self.scales[i], *rotation)
            yield attention.forward(self._heads(qkv, 3), self._heads(mixed), self.lse[i])
            out, up, down = weights = w["out"][i], w["up"][i], w["down"][i]
            if tiles.mlp:
                yield matmul.mlp(tiles.mlp, mixed, x, weights, mid, hidden, y, squares, scales)
            else:
                squares = self._parts(tiles.residual, x)
                yield matmul.residual(tiles.residual, mixed, out, x, mid, squares)
                yield matmul.activated(tiles.activated, mid, squares, up, self.gates[i], hidden, scales)
                yield matmul.residual(tiles.residual, hidden, down, mid, y, squares)
        table = w["head"][0, : len(model.embedding)]
        outputs = self.scales[-1], self.losses, self.dlogits, self.sums
        yield from loss(tiles.head, self.x[-1], squares, table, self.targets, self.weight, outputs)

    def _backward(self) -> Launches:
        tiles, w = self.tiles, self.copies
        through_norm = partial(matmul.normed_backward, tiles.normed_backward)
        nothing_after = torch.zeros_like(self.dmixed)
        yield through_norm(self.dlogits, w["head"][0], self.sums[:1], self.x[-1], nothing_after, self.dx[-1])
        for i in reversed(range(len(self.mid))):
            dy, dwide, dmid, dmixed = self.dx[i + 1], self.dwide[i], self.dmid[i], self.dmixed
            mid, hidden, scales = self.mid[i], self.hidden[i], self.mid_scales[i]
            out, up, down = weights = w["out"][i], w["up"][i], w["down"][i]
            if tiles.mlp:
                yield matmul.mlp_backward(tiles.mlp, dy, mid, scales, weights, dwide, dmid, dmixed)
            else:
                tile, radial = tiles.activated_backward, self._parts(tiles.activated_backward, hidden)
                yield matmul.activated_backward(tile, dy, down, self.gates[i], hidden, scales, dwide, radial)
                yield through_norm(dwide, up, radial, mid, dy, dmid)
                yield partial(torch.mm, dmid, out, out=dmixed)
            radial = self.sums[: self.architecture.size.n_head]
            saved = self._heads(self.qkv[i], 3), self._heads(self.mixed[i]), self.lse[i]
            grads = self._heads(dmixed), self._heads(self.dqkv[i], 3)
            yield from attention.backward(*saved, *grads, self.frequencies, self.scales[i], radial)
            yield through_norm(self.dqkv[i], w["qkv"][i], radial, self.x[i], dmid, self.dx[i])

    def _weight_gradients(self) -> Launches:
        """Last, so that one product serves all the layers."""
        factors = {
            "qkv": (self.dqkv, self.x[:-1]),
            "out": (self.dmid, self.mixed),
            "up": (self.dwide, self.mid),
            "down": (self.dx[1:], self.hidden),
            "head": (self.dlogits[None], self.x[-1:]),
        }
        for name, matrices in self.matrices.items():
            yield from add_gradients(matrices, *factors[name])
        table, dx, tokens = _matrices([self.model], "embedding"), self.dx[0], self.tokens
        if self.one_hot is not None:
            yield from add_gradients(table, self.one_hot[None], dx[None])
        else:
            scatter, words = torch.ops.aten.embedding_dense_backward, self.architecture.vocab_size
            yield lambda: table.grads.add_(scatter(dx.float(), tokens.flatten(), words, -1, False))
        if self.model.positions is not None:
            grads = _matrices([self.model], "positions").grads
            yield lambda: grads.add_(dx.unflatten(0, tokens.shape).sum(0, dtype=grads.dtype))
