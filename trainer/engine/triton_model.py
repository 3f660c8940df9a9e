"""The dense model's forward and backward pass as one list of Triton launches, on buffers of their own.

There is no autograd: `kernels.triton.matmul_kernels` gives the gradients. Those of activations are in the
products' precision, and those of weights in fp32.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...kernels.triton import attention, matmul
from ...kernels.triton.blocks import capability
from ...kernels.triton.tiles import product_tiles
from ...kernels.triton.weights import add_gradients
from .device import LARGE_VOCABULARY
from .transformer import Transformer, scored
from .triton_forward import Forward, Launches, Weights, layer_matrices


class TritonModel(Forward):
    def __init__(self, model: Transformer, sequences: int, dtype: torch.dtype) -> None:
        architecture, size = model.architecture, model.architecture.size
        rows = sequences * architecture.block_size
        weights = Weights(model, product_tiles(rows, size.d_model, capability(model.embedding)), dtype)
        super().__init__(weights, sequences, kept=size.n_layer)
        self.dx, self.dmid, self.dqkv = map(torch.zeros_like, (self.x, self.mid, self.qkv))
        new = self.x.new_zeros
        self.dmixed, self.dwide = new(rows, size.d_model), new(size.n_layer, rows, architecture.wide)
        self.dlogits = new(rows, weights.words)
        self.one_hot = new(rows, weights.words) if weights.words < LARGE_VOCABULARY else None
        self.launches: list[Callable[[], object]] = [
            *self._forward(self.one_hot, self.dlogits),
            *self._backward(),
            *self._weight_gradients(),
        ]

    def __call__(self, windows: Tensor, whole: Any) -> Tensor:
        """These windows' part of the loss of a batch whose `scored_count` is `whole`. Adds its gradient."""
        tokens, targets = windows[:, :-1], scored(self.architecture, windows[:, :-1], windows[:, 1:])
        self._load(tokens, targets)
        self.weight.fill_(1 / whole if self.architecture.answer_length else 1 / (whole * targets.shape[1]))
        for launch in self.launches:
            launch()
        return self.losses.sum()

    def _backward(self) -> Launches:
        tiles, w = self.tiles, self.weights.copies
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
            yield from attention.backward(*saved, *grads, self.weights.frequencies, self.scales[i], radial)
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
        for name, matrices in self.weights.matrices.items():
            yield from add_gradients(matrices, *factors[name])
        table, dx, tokens = layer_matrices([self.model], "embedding"), self.dx[0], self.tokens
        if self.one_hot is not None:
            yield from add_gradients(table, self.one_hot[None], dx[None])
        else:
            scatter, words = torch.ops.aten.embedding_dense_backward, self.architecture.vocab_size
            yield lambda: table.grads.add_(scatter(dx.float(), tokens.flatten(), words, -1, False))
        if self.model.positions is not None:
            grads = layer_matrices([self.model], "positions").grads
            yield lambda: grads.add_(dx.unflatten(0, tokens.shape).sum(0, dtype=grads.dtype))
