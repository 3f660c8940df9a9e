"""How the attention kernels are tiled for a shape and a card: a plain function, with no autotuning."""

from typing import NamedTuple

import torch


class Tile(NamedTuple):
    block: int  # positions that one program owns
    step: int  # positions that it visits at a time; divides block, or is 0 if one block holds the sequence
    warps: int
    stages: int  # depth of the loads' pipeline


class Tiles(NamedTuple):
    forward: Tile
    backward: Tile


def padded(size: int) -> int:
    """The next size that a tile can have: a power of two, and at least the 16 that tl.dot needs."""
    return max(16, 1 << (size - 1).bit_length())


def fits_one_block(length: int, head_dim: int, dtype: torch.dtype) -> bool:
    """Whether one program takes a whole sequence. The same on every card, because traced shapes follow it."""
    return length <= (32 if dtype == torch.float32 else 64)


def choose_tiles(length: int, head_dim: int, dtype: torch.dtype, capability: tuple[int, int]) -> Tiles:
    if fits_one_block(length, head_dim, dtype):
        tile = Tile(padded(length), 0, padded(length) // 16, 1)
        return Tiles(tile, tile)
    tile = Tile(32, 32, 4, 1) if dtype == torch.float32 else Tile(64, 32, 4, 2)
    return Tiles(tile, tile)
