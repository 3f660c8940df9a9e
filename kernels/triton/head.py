# mypy: allow-untyped-decorators
"""The head and its cross-entropy, without ever storing the logits.

They are computed twice: first for each block's part of the softmax's denominator, and then, once the parts
are combined, for their gradient. With a large vocabulary that is cheaper than a pass over them in memory.
`matmul_kernels` explains the squares, scales and radial.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..reference.head import IGNORED
from .blocks import in_blocks, opened
from .launch import Launch
from .matmul import tiled_launch
from .matmul_kernels import normed_product, place, product
from .tiles import Tile

IGNORED_TARGET = tl.constexpr(IGNORED)
ROWS, PARTS_AT_ONCE = tl.constexpr(32), tl.constexpr(16)

kernel = triton.jit(do_not_specialize=["parts", "vocabulary"])


@kernel
def softmax_parts(
    x: tl.tensor,
    squares: tl.tensor,
    w: tl.tensor,
    targets: tl.tensor,
    scales: tl.tensor,
    right: tl.tensor,
    log_totals: tl.tensor,
    means: tl.tensor,
    rows: tl.tensor,
    vocabulary: tl.tensor,
    width: tl.tensor,
    parts: tl.tensor,
    PARTS: tl.constexpr,
) -> None:
    """For each block of words, the log of its denominator and its mean logit. And the target's logit."""
    x, w = opened(x), opened(w)
    COLUMNS: tl.constexpr = w.block_shape[0]
    row, column, own = place(vocabulary, x.block_shape[0], COLUMNS)
    target = tl.load(targets + own, own < rows, other=IGNORED_TARGET).to(tl.int32) - column
    logits, r = normed_product(x, squares, w, row, column, rows, width, parts, PARTS, COLUMNS)
    word = tl.arange(0, COLUMNS)[None, :]
    tl.store(scales + own, r, (own < rows) & (column == 0))
    here = (target >= 0) & (target < COLUMNS)
    tl.store(right + own, tl.sum(tl.where(word == target[:, None], logits, 0.0), 1), here)
    masked = tl.where(word < vocabulary - column, logits, float("-inf"))
    top = tl.max(masked, 1)
    weights = tl.exp(masked - top[:, None])
    total, part = tl.sum(weights, 1), column // COLUMNS * rows + own
    tl.store(log_totals + part, top + tl.log(total), own < rows)
    tl.store(means + part, tl.sum(weights * logits, 1) / total, own < rows)


@kernel
def combine(
    log_totals: tl.tensor,
    means: tl.tensor,
    right: tl.tensor,
    targets: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    log_total: tl.tensor,
    losses: tl.tensor,
    radial: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    parts: tl.tensor,
) -> None:
    own = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    top = tl.load(log_totals + own, own < rows, other=0.0)
    total, mean = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.float32)
    for first in range(0, parts, PARTS_AT_ONCE):
        part = first + tl.arange(0, PARTS_AT_ONCE)[:, None]
        exists = (part < parts) & (own < rows)
        logs = tl.load(log_totals + part * rows + own, exists, other=float("-inf"))
        new_top = tl.maximum(top, tl.max(logs, 0))
        fade, weights = tl.exp(top - new_top), tl.exp(logs - new_top)
        mean = mean * fade + tl.sum(weights * tl.load(means + part * rows + own, exists, other=0.0), 0)
        top, total = new_top, total * fade + tl.sum(weights, 0)
    scored = tl.load(targets + own, own < rows, other=IGNORED_TARGET) != IGNORED_TARGET
    share, logit = tl.where(scored, tl.load(weight), 0.0), tl.load(right + own, scored, other=0.0)
    r, top = tl.load(scales + own, own < rows, other=0.0), top + tl.log(total)
    tl.store(log_total + own, top, own < rows)
    tl.store(losses + own, share * (top - logit), own < rows)
    tl.store(radial + own, share * (mean / total - logit) * r * r / width, own < rows)


@kernel
def logit_gradients(
    x: tl.tensor,
    w: tl.tensor,
    targets: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    log_total: tl.tensor,
    dlogits: tl.tensor,
    rows: tl.tensor,
    vocabulary: tl.tensor,
    width: tl.tensor,
) -> None:
    x, w, dlogits = opened(x), opened(w), opened(dlogits)
    COLUMNS: tl.constexpr = w.block_shape[0]
    row, column, own = place(vocabulary, x.block_shape[0], COLUMNS)
    target = tl.load(targets + own, own < rows, other=IGNORED_TARGET).to(tl.int32)
    r, top = tl.load(scales + own, own < rows, other=0.0), tl.load(log_total + own, own < rows, other=0.0)
    share = tl.where(target == IGNORED_TARGET, 0.0, tl.load(weight) * r)
    logits = product(x, w, row, column, width, COLUMNS, True) * r[:, None]
    word = column + tl.arange(0, COLUMNS)[None, :]
    grad = tl.where(word < vocabulary, tl.exp(logits - top[:, None]), 0.0)
    grad = tl.where(word == target[:, None], grad - 1, grad) * share[:, None]
    dlogits.store([row, column], grad.to(dlogits.dtype))


def loss(
    tile: Tile,
    x: Tensor,
    squares: Tensor,
    table: Tensor,
    targets: Tensor,
    weight: Tensor,
    outputs: tuple[Tensor, Tensor, Tensor | None, Tensor],
) -> list[Launch]:
    """Write the `outputs`: scales, each row's loss times `weight`, the logits' gradient, and radial.

    The gradient's rows may be longer than the vocabulary, by zeros. Evaluation gives None for it.
    """
    (scales, losses, dlogits, radial), shape = outputs, (len(x), len(table))
    (rows, width), parts = x.shape, triton.cdiv(len(table), tile.columns)
    log_totals, means = (scales.new_empty(parts, rows) for _ in range(2))
    right, log_total = (scales.new_empty(rows) for _ in range(2))
    x, table = in_blocks(x, tile.rows, tile.depth), in_blocks(table, tile.columns, tile.depth)
    first = x, squares, table, targets, scales, right, log_totals, means
    second = log_totals, means, right, targets, weight, scales, log_total, losses, radial
    launches = [
        tiled_launch(softmax_parts, tile, shape, *first, *shape, width, sums=squares),
        Launch(combine, (triton.cdiv(rows, ROWS.value),), *second, rows, width, parts),
    ]
    if dlogits is not None:
        third = x, table, targets, weight, scales, log_total, in_blocks(dlogits, tile.rows, tile.columns)
        launches.append(tiled_launch(logit_gradients, tile, shape, *third, *shape, width))
    return launches
