"""Sums such as `142+17=159`, made on the device.

Each operand's length is drawn evenly, so that short sums lead up to long ones. Blanks before the
question put every `=` in one place, and blanks after the answer fill its `digits` + 1 positions.
An example is a hash of its seed and number, so any device makes the same ones, and a run can resume anywhere.
"""

import torch
from torch import Tensor

from ...core.models.specs import ADDITION_SYMBOLS
from ...kernels.reference.head import IGNORED

_PLUS, _EQUALS, BLANK = map(ADDITION_SYMBOLS.index, "+= ")
_HELD_OUT = -1  # a seed that no run has


def _mix(x: Tensor) -> Tensor:
    """The finaliser of SplitMix64, in signed integers."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ (x >> shift & 2 ** (64 - shift) - 1)) * (factor - 2**64)
    return x ^ (x >> 31 & 2**33 - 1)


def sums(start: int, stop: int, seed: int, digits: int, device: str = "cpu") -> Tensor:
    """A seed's examples with these numbers, as (examples, 3·digits + 3) tokens."""
    key = int(_mix(torch.tensor(seed + 2**32)))
    draws = _mix(_mix(torch.arange(2 * start, 2 * stop, device=device)) ^ key)
    powers = torch.tensor([10**i for i in range(digits + 2)], device=device)
    lengths = ((draws & 0xFFFF) * digits >> 16) + 1
    low = powers.index_select(0, lengths - 1) * (lengths > 1)
    a, b = (low + (_mix(draws) & 2**63 - 1) % (powers.index_select(0, lengths) - low)).view(-1, 2).T
    # Row i holds each number without its last i digits. Dividing floats is exact here, and vectorised.
    heads = (torch.stack([a, b, a + b])[:, None].double() / powers[:, None]).floor_()
    figures, present = heads[:, :-1].sub(heads[:, 1:], alpha=10).byte(), heads[:, :-1] > 0
    present[:, 0] = True
    figures, (_, b_length, c_length) = figures.masked_fill_(~present, BLANK), present.sum(1)

    tokens = torch.full((stop - start, 3 * digits + 3), BLANK, dtype=torch.uint8, device=device)
    equals, place = 2 * digits + 1, torch.arange(digits + 1, device=device)
    plus = (equals - 1 - b_length)[:, None]
    tokens[:, digits + 1 : equals] = figures[1, :-1].flip(0).T
    tokens.scatter_(1, plus - 1 - place[:-1], figures[0, :-1].T).scatter_(1, plus, _PLUS)
    tokens[:, equals] = _EQUALS
    turned = torch.stack(
        [(length - 1 - place) % (digits + 1) for length in range(digits + 2)]
    )  # blanks go last
    tokens[:, equals + 1 :] = figures[2].T.gather(1, turned.index_select(0, c_length))
    return tokens.long()


def answers(tokens: Tensor, targets: Tensor, length: int) -> Tensor:
    """The targets that are scored: an answer, and the blank that ends a short one."""
    last = targets[:, -length:]
    return last + (IGNORED - last) * (tokens[:, -length:] == BLANK)  # arithmetic serves NumPy's arrays too


class Sums:
    """Examples that never run out."""

    def __init__(self, digits: int, seed: int, held_out: int, device: str) -> None:
        self.digits, self.seed, self.count, self.device = digits, seed, held_out, device

    def training(self, start: int, stop: int) -> Tensor:
        return sums(start, stop, self.seed, self.digits, self.device)

    def held_out(self) -> Tensor:
        return sums(0, self.count, _HELD_OUT, self.digits, self.device)
