"""The dense model's forward pass as Triton launches, on buffers of their own; and evaluation through it.

Activations, the residual stream among them, are in the products' precision; sums are in fp32.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from triton import cdiv

from ...kernels.reference.attention import rotary_frequencies
from ...kernels.reference.head import IGNORED, logits
from ...kernels.triton import attention, matmul
from ...kernels.triton.embedding import embed
from ...kernels.triton.head import loss
from ...kernels.triton.tiles import ProductTiles, Tile
from ...kernels.triton.weights import Matrices, copy_weights
from .device import Backend
from .evaluation import evaluation_batch
from .transformer import Transformer, exact_matches, scored

Launches = Iterator[Callable[[], object]]


def _stacked(views: Sequence[Any]) -> Tensor:
    """Evenly spaced views of one buffer as one view, with a first axis for the layers."""
    first: Tensor = views[0].detach()
    step = views[1].storage_offset() - first.storage_offset() if len(views) > 1 else 0
    return first.as_strided((len(views), *first.shape), (step, *first.stride()))


def layer_matrices(owners: Sequence[Any], name: str, gain: str | None = None, half: int = 1) -> Matrices:
    def with_grads(part: str) -> tuple[Tensor, Tensor]:
        parameters = [getattr(owner, part) for owner in owners]
        return _stacked(parameters), _stacked([parameter.grad for parameter in parameters])

    gains, gain_grads = with_grads(gain) if gain else (None, None)
    return Matrices(*with_grads(name), gains, gain_grads, half)


class Weights:
    """A model's matrices as the kernels read them. Its parameters, and its gradients, must be views of one
    flat buffer."""

    def __init__(self, model: Transformer, tiles: ProductTiles, dtype: torch.dtype) -> None:
        self.model, self.tiles, self.dtype = model, tiles, dtype
        architecture, size = model.architecture, model.architecture.size
        floats = partial(torch.zeros, device=model.embedding.device)
        blocks = list(model.blocks)
        self.matrices = {
            "qkv": layer_matrices(blocks, "qkv", "attention_gain", size.head_dim // 2),
            "out": layer_matrices(blocks, "out"),
            "up": layer_matrices(blocks, "up", "mlp_gain"),
            "down": layer_matrices(blocks, "down"),
        }
        self.copies = {name: floats(m.weights.shape, dtype=dtype) for name, m in self.matrices.items()}
        self.matrices["head"] = layer_matrices([model], "embedding", "final_gain")
        self.words = 64 * cdiv(architecture.vocab_size, 64)  # so that each row of logits is aligned
        self.copies["head"] = floats(1, self.words, size.d_model, dtype=dtype)
        self.frequencies = None
        if model.positions is None:
            self.frequencies = floats(size.d_model + tiles.normed.columns)
            frequencies = rotary_frequencies(size.head_dim, architecture.rotary_base)
            self.frequencies[: size.d_model] = frequencies.repeat(2 * size.n_head)


class Forward:
    """It keeps the activations of `kept` layers: all of them for a backward pass, or one that each reuses."""

    def __init__(self, weights: Weights, sequences: int, kept: int) -> None:
        self.weights, self.model, self.tiles = weights, weights.model, weights.tiles
        self.architecture, size = self.model.architecture, self.model.architecture.size
        length, hidden = self.architecture.block_size, self.architecture.hidden
        rows, d = sequences * length, size.d_model
        floats = partial(torch.zeros, device=self.model.embedding.device)
        new = partial(floats, dtype=weights.dtype)

        self.tokens, self.targets = (floats(sequences, length, dtype=torch.int64) for _ in range(2))
        self.weight, self.losses = floats(()), floats(rows)
        # The residual stream before each attention and the head, and before each MLP.
        self.x, self.mid = new(kept + 1, rows, d), new(kept, rows, d)
        self.scales, self.mid_scales = [floats(rows) for _ in self.x], [floats(rows) for _ in self.mid]
        self.qkv, self.mixed = new(kept, rows, 3 * d), new(kept, rows, d)
        self.lse = [floats(size.n_head, rows) for _ in range(kept)]
        self.hidden, self.gates = new(kept, rows, hidden), new(0 if self.tiles.mlp else kept, rows, hidden)
        self.sums = floats(max(size.n_head, cdiv(hidden, 64)), rows)  # squares, and then radial

    def _load(self, tokens: Tensor, targets: Tensor) -> None:
        """These may be fewer than it holds, and the `targets` only those of the last positions."""
        if targets.shape != self.targets.shape:
            self.targets.fill_(IGNORED)
        self.tokens[: len(tokens)] = tokens
        self.targets[: len(tokens), -targets.shape[1] :] = targets

    def _heads(self, matrix: Tensor, *packed: int) -> Tensor:
        return matrix.view(*self.tokens.shape, *packed, self.architecture.size.n_head, -1)

    def _parts(self, tile: Tile, matrix: Tensor) -> Tensor:
        return self.sums[: cdiv(matrix.shape[1], tile.columns)]

    def _stream(self, layer: int) -> Tensor:
        return self.x[layer % len(self.x)]

    def _forward(self, one_hot: Tensor | None = None, dlogits: Tensor | None = None) -> Launches:
        model, tiles, w, squares = self.model, self.tiles, self.weights.copies, self.sums[:1]
        for name, copy in w.items():
            yield copy_weights(self.weights.matrices[name], copy)
        yield embed(self.tokens, model.embedding, model.positions, self.x[0], squares, one_hot)
        for layer in range(len(model.blocks)):
            x, y, i = self._stream(layer), self._stream(layer + 1), layer % len(self.mid)
            qkv, mixed, mid, hidden = (t[i] for t in (self.qkv, self.mixed, self.mid, self.hidden))
            rotation, scales = (self.weights.frequencies, self.tokens.shape[1]), self.mid_scales[i]
            yield matmul.normed(tiles.normed, x, squares, w["qkv"][layer], qkv, self.scales[i], *rotation)
            yield attention.forward(self._heads(qkv, 3), self._heads(mixed), self.lse[i])
            out, up, down = weights = w["out"][layer], w["up"][layer], w["down"][layer]
            if tiles.mlp:
                yield matmul.mlp(tiles.mlp, mixed, x, weights, mid, hidden, y, squares, scales)
            else:
                squares = self._parts(tiles.residual, x)
                yield matmul.residual(tiles.residual, mixed, out, x, mid, squares)
                yield matmul.activated(tiles.activated, mid, squares, up, self.gates[i], hidden, scales)
                yield matmul.residual(tiles.residual, hidden, down, mid, y, squares)
        x, table = self._stream(len(model.blocks)), w["head"][0, : len(model.embedding)]
        outputs = self.scales[-1], self.losses, dlogits, self.sums
        yield from loss(tiles.head, x, squares, table, self.targets, self.weight, outputs)


class TritonEvaluation(Forward):
    """It shares the training step's copies of the weights, and its tiles, and so most compiled kernels."""

    def __init__(self, weights: Weights, backend: Backend) -> None:
        architecture = weights.model.architecture
        activations = 7 * architecture.size.d_model + 2 * architecture.hidden
        softmax_parts = 2 * cdiv(architecture.vocab_size, weights.tiles.head.columns)
        token_bytes = weights.dtype.itemsize * activations + 4 * softmax_parts  # the rest is a few percent
        self.batch = evaluation_batch(architecture, backend, token_bytes)
        super().__init__(weights, self.batch, kept=1)
        self.weight.fill_(1)
        self.launches = list(self._forward())

    def token_losses(self, tokens: Tensor, targets: Tensor) -> Tensor:
        """Of each of the `scored` targets, and zero where one is ignored. The next call overwrites them."""
        self._load(tokens, targets)
        for launch in self.launches:
            launch()
        return self.losses.view_as(self.tokens)[: len(targets), -targets.shape[1] :]

    def measure(self, tokens: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """As `Transformer.measure`, for up to `batch` sequences."""
        model, targets = self.model, scored(self.architecture, tokens, targets)
        found = {"loss": self.token_losses(tokens, targets).sum() / (targets != IGNORED).sum()}
        if self.architecture.answer_length:
            x = self._stream(len(model.blocks)).unflatten(0, self.tokens.shape)
            answers = x[: len(targets), -targets.shape[1] :].float()
            found["accuracy"] = exact_matches(logits(answers, model.final_gain, model.embedding), targets)
        return found
