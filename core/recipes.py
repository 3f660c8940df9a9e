"""The rules of the `scaled` recipe that sizing needs too: its ladder, batch size and learning rate.

docs/models.md states them. They were tuned on the CPU kernels, at 3e10 to 5e12 FLOPs.
"""

import math

from .architecture import LADDER, Size

CLASSIC, SCALED = "classic", "scaled"
ADAMW, MUON = "adamw", "muon"
USUAL_OPTIMIZER = {CLASSIC: ADAMW, SCALED: MUON}
USUAL_SCHEDULE = {CLASSIC: "cosine", SCALED: "linear"}

# A run of this many FLOPs is for a GPU, which needs this many tokens in a step to be kept busy.
_CARD_FLOPS, _CARD_TOKENS = 1e15, 16_384
# Of the batch and of the rate for text. Addition leaves its plateaus sooner in many small steps.
_ADDITION_SHARE = 0.5
_STEEPER_FROM = 64  # the width from which the rate falls as 1/d, and not as 1/√d
_TRUNK_STEPS = 1000  # stand for the length of a WSD run, which its trunk cannot know


def scaled_size(d_model: int) -> Size:
    """Two layers at the least, since one cannot copy from its context, and more and smaller heads."""
    usual = Size.usual(d_model)
    heads = [d_model // size for size in (32 if d_model >= 128 else 16, 16, 8) if d_model % size == 0]
    n_head = next((count for count in heads if count > 1), usual.n_head) if d_model < 256 else usual.n_head
    return Size(d_model, max(2, usual.n_layer), n_head)


LADDERS = {
    CLASSIC: LADDER,
    SCALED: tuple(map(scaled_size, sorted({4, 56, 160, *(size.d_model for size in LADDER)}))),
}


def scaled_batch(block_size: int, tokens: float, flops: float, d_model: int, addition: bool) -> int:
    """The sequences in a step of a run of so many tokens and FLOPs. A power of two, so that shapes are few.

    Muon's cost for a step grows with the width, and 8 tokens for each unit of width keep it a small share.
    """
    card = _CARD_TOKENS * min(1, math.sqrt(flops / _CARD_FLOPS))
    wanted = max(
        0.9 * math.sqrt(tokens) * (_ADDITION_SHARE if addition else 1), 8 * d_model, card, block_size
    )
    return int(2 ** round(math.log2(wanted / block_size)))


def scaled_rate(d_model: int, step_tokens: int, steps: int | None, optimizer: str, addition: bool) -> float:
    """The hidden matrices' peak learning rate. A WSD run gives no `steps`."""
    by_width = min(math.sqrt(32 / d_model), math.sqrt(32 * _STEEPER_FROM) / d_model)
    by_length = (min(step_tokens, 2048) / max(steps or _TRUNK_STEPS, 400)) ** 0.25
    rate = 0.019 * by_width * by_length * (_ADDITION_SHARE if addition else 1)
    return float(f"{rate if optimizer == MUON else 0.7 * rate:.2g}")
