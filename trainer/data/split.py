"""Which windows of a corpus are held out, and the order in which a run reads the rest."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ...core.errors import InputError, option

Indices = NDArray[np.int64]

_HELD_OUT_AT_MOST = 10  # one window in this many
_EPOCH_STRIDE = 1_000_003  # between the keys that shuffle one seed's epochs


@dataclass(frozen=True)
class Split:
    """A corpus cut into windows of `block_size` + 1 tokens that share none.

    The held-out windows are evenly spaced through the validation set, or else through the corpus, and
    depend on no seed. With `unique_tokens`, a run keeps to the windows that it meets first, in a new order
    each epoch.
    """

    length: int
    block_size: int
    eval_windows: int
    unique_tokens: float | None = None
    validation_length: int = 0

    def __post_init__(self) -> None:
        if self.windows < _HELD_OUT_AT_MOST:
            raise InputError(
                f"The corpus has {self.length:,} tokens, and a context of {self.block_size} needs at least "
                f"{_HELD_OUT_AT_MOST * (self.block_size + 1):,}. Give more data or a smaller --block-size."
            )
        if 0 < self.validation_length <= self.block_size:
            raise InputError(
                f"The validation set has {self.validation_length:,} tokens, and needs "
                f"{self.block_size + 1:,} for one context. Give {option('validation')} more data, "
                f"or lower {option('block_size')}."
            )

    @property
    def windows(self) -> int:
        return self.length // (self.block_size + 1)

    @property
    def _validation_windows(self) -> int:
        return self.validation_length // (self.block_size + 1)

    @property
    def n_held_out(self) -> int:
        return min(self.eval_windows, self._validation_windows or self.windows // _HELD_OUT_AT_MOST)

    @property
    def n_train(self) -> int:
        return self.windows if self.validation_length else self.windows - self.n_held_out

    @property
    def n_unique(self) -> int:
        return max(1, int(min(self.n_train, (self.unique_tokens or math.inf) / self.block_size)))

    def epochs(self, tokens: int) -> float:
        return tokens / (self.n_unique * self.block_size)

    def held_out(self) -> Indices:
        windows = self._validation_windows or self.windows
        return (2 * np.arange(self.n_held_out) + 1) * windows // (2 * self.n_held_out)

    def training(self, start: int, stop: int, seed: int) -> Indices:
        """The windows at these places in a seed's order. Each comes once an epoch."""
        epoch, place = np.divmod(np.arange(start, stop), self.n_unique)
        if self.n_unique < self.n_train:
            place = np.where(epoch, _shuffle(place, self.n_unique, epoch * _EPOCH_STRIDE + seed), place)
            epoch = np.zeros_like(epoch)
        rank = _shuffle(place, self.n_train, epoch * _EPOCH_STRIDE + seed)
        if self.validation_length:
            return rank
        return rank + np.searchsorted(self._training_before, rank, side="right")

    @cached_property
    def _training_before(self) -> Indices:
        """The number of training windows before each held-out one."""
        return self.held_out() - np.arange(self.n_held_out)


def _shuffle(places: Indices, n: int, keys: Indices) -> Indices:
    """A random permutation of range(n) for each key, in no memory: a Feistel network on the
    smallest square above n, applied again to whatever lands outside."""
    side = np.uint64(math.isqrt(n) + 1)
    values = places.astype(np.uint64)
    salt = _mix(keys.astype(np.uint64) + np.uint64(1)) << np.uint64(24)
    outside = np.arange(len(values))
    while len(outside):
        left, right = np.divmod(values[outside], side)
        salts = salt[outside]
        for turn in range(4):
            left, right = right, (left + _mix(salts + right * np.uint64(4) + np.uint64(turn))) % side
        values[outside] = left * side + right
        outside = outside[values[outside] >= n]
    return values.astype(np.int64)


def _mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    x = (x ^ (x >> np.uint64(31))) * np.uint64(0x9E3779B97F4A7C15)
    return (x ^ (x >> np.uint64(29))) * np.uint64(0xD1B54A32D192ED03) >> np.uint64(24)
