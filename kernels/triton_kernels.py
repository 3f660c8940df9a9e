# mypy: allow-untyped-decorators
"""The Triton kernels of causal attention with rotary positions.

The algorithm is FlashAttention-2 (Dao 2023, arXiv:2307.08691). A program owns BLOCK positions of one head
of one sequence and walks over the other positions STEP at a time. Only the tile on the diagonal needs the
causal mask. Every output has a single writer, so results repeat exactly.

All tensors are contiguous:

    qkv, dqkv   (batch, length, 3, heads, DIM)
    out, dout   (batch, length, heads, DIM)
    cos, sin    (length, DIM / 2), fp32
    rotated     (batch, heads, 2, length, DIM): queries and keys after the rotation
    lse         (batch, heads, length), fp32: log2 of each softmax's denominator

A tile is WIDTH columns wide, a power of two, and holds zeros past the head size and the length. Queries and
keys pad each half separately, so that the partner of column i is always column i + WIDTH / 2.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)

# One binary serves every length and head count: compiling is a large part of a short sweep.
kernel = triton.jit(do_not_specialize=["length", "heads"])


@triton.jit
def _place(length: tl.tensor, heads: tl.tensor, BLOCK: tl.constexpr, DIM: tl.constexpr) -> tl.tensor:
    """This program's first position, then its head's 64-bit offsets into qkv, out and lse."""
    # A head's programs are neighbours, to share its keys in cache, and the longest walk starts first.
    blocks = tl.cdiv(length, BLOCK)
    start = (blocks - 1 - tl.program_id(0) % blocks) * BLOCK
    index = tl.program_id(0) // blocks
    head = index % heads
    before = (index - head).to(tl.int64) * length
    return start, (3 * before + head) * DIM, (before + head) * DIM, index.to(tl.int64) * length


@triton.jit
def _cells(
    rows: tl.tensor, length: tl.tensor, stride: tl.tensor, USED: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Offsets and mask of a tile whose first USED columns exist."""
    columns = tl.arange(0, WIDTH)[None, :]
    mask = rows[:, None] < length
    if USED < WIDTH:
        mask = mask & (columns < USED)
    return rows[:, None] * stride + columns, mask


@triton.jit
def _load(
    x: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    stride: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    offsets, mask = _cells(rows, length, stride, DIM, WIDTH)
    return tl.load(x + offsets, mask, other=0.0)


@triton.jit
def _store(
    x: tl.tensor, tile: tl.tensor, rows: tl.tensor, length: tl.tensor, stride: tl.tensor, DIM: tl.constexpr
) -> None:
    offsets, mask = _cells(rows, length, stride, DIM, tile.shape[1])
    tl.store(x + offsets, tile.to(x.dtype.element_ty), mask)


@triton.jit
def _paired_cells(rows: tl.tensor, length: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Offsets and mask of a tile of `rotated`, with each half padded separately."""
    columns = tl.arange(0, WIDTH)[None, :]
    mask = rows[:, None] < length
    if DIM < WIDTH:
        within = columns % (WIDTH // 2)
        mask = mask & (within < DIM // 2)
        columns = columns // (WIDTH // 2) * (DIM // 2) + within
    return rows[:, None] * DIM + columns, mask


@triton.jit
def _load_angles(
    cos: tl.tensor, sin: tl.tensor, rows: tl.tensor, length: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    offsets, mask = _cells(rows, length, DIM // 2, DIM // 2, WIDTH // 2)
    return tl.load(cos + offsets, mask, other=0.0), tl.load(sin + offsets, mask, other=0.0)


@triton.jit
def _load_rotating(
    x: tl.tensor, angles: tl.tensor, rows: tl.tensor, length: tl.tensor, stride: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    """Queries or keys, rotated in fp32 and rounded once, as the reference does."""
    c, s = angles
    first = _load(x, rows, length, stride, DIM // 2, c.shape[1])
    second = _load(x + DIM // 2, rows, length, stride, DIM // 2, c.shape[1])
    halves = tl.join((first * c - second * s).to(first.dtype), (second * c + first * s).to(first.dtype))
    # Summing an axis of size one costs nothing. Without it Triton moves the four inputs through shared
    # memory and repeats the rotation for each product that uses the result, which doubles the registers.
    return tl.sum(halves.permute(0, 2, 1).reshape(c.shape[0], 2 * c.shape[1], 1), 2)


@triton.jit
def _store_unrotating(
    x: tl.tensor,
    tile: tl.tensor,
    angles: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    stride: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    """Carry a gradient back through the scores' scale and the rotation, and store it."""
    c, s = angles
    # Rounded first, as in the reference: half the bytes to move between threads.
    tile = (tile * DIM**-0.5).to(x.dtype.element_ty)
    first, second = tile.reshape(c.shape[0], 2, c.shape[1]).permute(0, 2, 1).split()
    _store(x, first * c + second * s, rows, length, stride, DIM // 2)
    _store(x + DIM // 2, second * c - first * s, rows, length, stride, DIM // 2)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    """total + a @ b in fp32, with a rounded to b's type."""
    # Triton's default would round fp32 inputs to 10 bits. The 16-bit types use tensor cores regardless.
    return tl.dot(a.to(b.dtype), b, total, input_precision="ieee")


@triton.jit
def _scores(a: tl.tensor, b: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """Scaled products of a's rows with b's, in base 2 because exp2 is one instruction."""
    return _dot(a, tl.trans(b)) * (LOG2_E * DIM**-0.5)


@triton.jit
def _diagonal(q: tl.tensor, k: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """Causal softmax numerators of queries and keys at the same positions, and each row's top score."""
    index = tl.arange(0, q.shape[0])
    scores = tl.where(index[:, None] >= index[None, :], _scores(q, k, DIM), float("-inf"))
    top = tl.max(scores, 1)
    return tl.exp2(scores - top[:, None]), top


@kernel
def forward(
    qkv: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    out: tl.tensor,
    rotated: tl.tensor,
    lse: tl.tensor,
    length: tl.tensor,
    heads: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Write out, and unless they are None, rotated and lse. STEP is 0 when one block holds the sequence."""
    start, in_qkv, in_out, in_lse = _place(length, heads, BLOCK, DIM)
    model = heads * DIM
    qkv += in_qkv
    own = start + tl.arange(0, BLOCK)

    angles = _load_angles(cos, sin, own, length, DIM, WIDTH)
    q = _load_rotating(qkv, angles, own, length, 3 * model, DIM)
    k = _load_rotating(qkv + model, angles, own, length, 3 * model, DIM)
    v = _load(qkv + 2 * model, own, length, 3 * model, DIM, WIDTH)
    if rotated is not None:
        # Two more writes here spare both loops of the backward pass from rotating every tile they visit.
        offsets, mask = _paired_cells(own, length, DIM, WIDTH)
        tl.store(rotated + 2 * in_lse * DIM + offsets, q, mask)
        tl.store(rotated + (2 * in_lse + length) * DIM + offsets, k, mask)

    p, top = _diagonal(q, k, DIM)
    total = tl.sum(p, 1)
    mixed = _dot(p, v)

    if STEP > 0:
        for first in range(0, start, STEP):
            rows = first + tl.arange(0, STEP)
            their_angles = _load_angles(cos, sin, rows, length, DIM, WIDTH)
            their_k = _load_rotating(qkv + model, their_angles, rows, length, 3 * model, DIM)
            their_v = _load(qkv + 2 * model, rows, length, 3 * model, DIM, WIDTH)
            scores = _scores(q, their_k, DIM)
            new_top = tl.maximum(top, tl.max(scores, 1))
            fade = tl.exp2(top - new_top)
            weights = tl.exp2(scores - new_top[:, None])
            total = total * fade + tl.sum(weights, 1)
            mixed = _dot(weights, their_v, mixed * fade[:, None])
            top = new_top

    _store(out + in_out, mixed * (1 / total)[:, None], own, length, model, DIM)
    if lse is not None:
        tl.store(lse + in_lse + own, top + tl.log2(total), own < length)


@kernel
def backward_whole(
    qkv: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    dout: tl.tensor,
    dqkv: tl.tensor,
    length: tl.tensor,
    heads: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write dqkv when one block holds the sequence. Redoing the softmax is cheaper than reading it back."""
    _, in_qkv, in_out, _ = _place(length, heads, BLOCK, DIM)
    model = heads * DIM
    qkv += in_qkv
    dqkv += in_qkv
    own = tl.arange(0, BLOCK)

    angles = _load_angles(cos, sin, own, length, DIM, WIDTH)
    q = _load_rotating(qkv, angles, own, length, 3 * model, DIM)
    k = _load_rotating(qkv + model, angles, own, length, 3 * model, DIM)
    v = _load(qkv + 2 * model, own, length, 3 * model, DIM, WIDTH)
    do = _load(dout + in_out, own, length, model, DIM, WIDTH)

    p, _top = _diagonal(q, k, DIM)
    p *= (1 / tl.sum(p, 1))[:, None]
    dp = _dot(do, tl.trans(v))
    ds = (p * (dp - tl.sum(p * dp, 1)[:, None])).to(q.dtype)
    _store(dqkv + 2 * model, _dot(tl.trans(p.to(q.dtype)), do), own, length, 3 * model, DIM)
    _store_unrotating(dqkv, _dot(ds, k), angles, own, length, 3 * model, DIM)
    _store_unrotating(dqkv + model, _dot(tl.trans(ds), q), angles, own, length, 3 * model, DIM)


@triton.jit
def _load_queries(
    head: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    model: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Rotated queries, dout, lse, and Σ out·dout: the term that the softmax's gradient subtracts."""
    rotated, out, dout, lse = head
    offsets, mask = _paired_cells(rows, length, DIM, WIDTH)
    q = tl.load(rotated + offsets, mask, other=0.0)
    do = _load(dout, rows, length, model, DIM, WIDTH)
    delta = tl.sum(_load(out, rows, length, model, DIM, WIDTH).to(tl.float32) * do.to(tl.float32), 1)
    return q, do, tl.load(lse + rows, rows < length, other=0.0), delta


@kernel
def backward(
    qkv: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    out: tl.tensor,
    rotated: tl.tensor,
    lse: tl.tensor,
    dout: tl.tensor,
    dqkv: tl.tensor,
    length: tl.tensor,
    heads: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Write dqkv: a block's dk and dv from later queries, then its dq from earlier keys.

    The two walks add up to the same work in every program. They meet on the diagonal, which is computed
    once, and dk and dv leave the registers before dq enters. Queries past the length have dout = 0, so they
    add nothing.
    """
    start, in_qkv, in_out, in_lse = _place(length, heads, BLOCK, DIM)
    model = heads * DIM
    dqkv += in_qkv
    queries = (rotated + 2 * in_lse * DIM, out + in_out, dout + in_out, lse + in_lse)
    keys = rotated + (2 * in_lse + length) * DIM
    values = qkv + in_qkv + 2 * model
    own = start + tl.arange(0, BLOCK)

    offsets, mask = _paired_cells(own, length, DIM, WIDTH)
    k = tl.load(keys + offsets, mask, other=0.0)
    v = _load(values, own, length, 3 * model, DIM, WIDTH)
    q, do, own_lse, delta = _load_queries(queries, own, length, model, DIM, WIDTH)

    # Tiles named _t have a row for each key, so that they feed the next product without a transpose.
    # The diagonal comes first: given sums that start from zeros, ptxas runs Hopper's products one at a time.
    index = tl.arange(0, BLOCK)
    causal_t = index[:, None] <= index[None, :]
    p_t = tl.exp2(tl.where(causal_t, _scores(k, q, DIM) - own_lse[None, :], float("-inf")))
    dv = _dot(p_t, do)
    ds_t = (p_t * (_dot(v, tl.trans(do)) - delta[None, :])).to(q.dtype)
    dk = _dot(ds_t, q)

    for first in range(start + BLOCK, length, STEP):
        rows = first + tl.arange(0, STEP)
        their_q, their_do, their_lse, their_delta = _load_queries(queries, rows, length, model, DIM, WIDTH)
        later_t = tl.exp2(_scores(k, their_q, DIM) - their_lse[None, :])
        # Keep dv above dk. On Hopper it runs asynchronously, and Triton gives their_do no spare buffer
        # (triton-lang/triton#6691): only the wait for the next product stops a load from overwriting it.
        dv = _dot(later_t, their_do, dv)
        dk = _dot(later_t * (_dot(v, tl.trans(their_do)) - their_delta[None, :]), their_q, dk)

    angles = _load_angles(cos, sin, own, length, DIM, WIDTH)
    _store(dqkv + 2 * model, dv, own, length, 3 * model, DIM)
    _store_unrotating(dqkv + model, dk, angles, own, length, 3 * model, DIM)

    dq = _dot(tl.trans(ds_t), k)
    for first in range(0, start, STEP):
        rows = first + tl.arange(0, STEP)
        their_offsets, their_mask = _paired_cells(rows, length, DIM, WIDTH)
        their_k = tl.load(keys + their_offsets, their_mask, other=0.0)
        their_v = _load(values, rows, length, 3 * model, DIM, WIDTH)
        earlier = tl.exp2(_scores(q, their_k, DIM) - own_lse[:, None])
        dq = _dot(earlier * (_dot(do, tl.trans(their_v)) - delta[:, None]), their_k, dq)

    # Loaded again rather than held in registers through the loop.
    angles = _load_angles(cos, sin, own, length, DIM, WIDTH)
    _store_unrotating(dqkv, dq, angles, own, length, 3 * model, DIM)
