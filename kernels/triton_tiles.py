"""How the attention kernels are tiled for a shape and a card: a plain function, with no autotuning."""

from typing import NamedTuple

import torch


class Tile(NamedTuple):
    block: int  # positions that one program owns
    step: int  # positions that it visits at a time; divides block, or is 0 if one block holds the sequence
    warps: int
    stages: int  # depth of the loads' pipeline
    registers: int | None = None  # a cap for each thread, so that more programs run at once


class Tiles(NamedTuple):
    forward: Tile
    backward: Tile


def padded(size: int) -> int:
    """The next size that a tile can have: a power of two, and at least the 16 that tl.dot needs."""
    return max(16, 1 << (size - 1).bit_length())


def fits_one_block(length: int, dtype: torch.dtype) -> bool:
    """Whether one program takes a whole sequence. The same on every card, because traced shapes follow it."""
    return length <= (32 if dtype == torch.float32 else 64)


def choose_tiles(length: int, head_dim: int, dtype: torch.dtype, capability: tuple[int, int]) -> Tiles:
    """The largest tiles that stay in registers and leave room for a second program on a multiprocessor.

    On Hopper, blocks of 64 with four warps select the warp-group products. Heads of 32 or fewer avoid them:
    they gain least, and ptxas 12 has miscompiled such kernels (triton-lang/triton#10573 and #11366).
    """
    width = padded(head_dim)
    hopper = capability[0] == 9
    if fits_one_block(length, dtype):
        block = padded(length)
        if dtype == torch.float32:
            warps = 4 if block * width <= 1024 else 8
        elif hopper and block == 64:
            warps = 2 if width <= 32 else 4
        else:
            warps = block // 16 * (2 if width == 128 else 1)
        return Tiles(Tile(block, 0, warps, 1), Tile(block, 0, warps, 1))
    if dtype == torch.float32:
        tile = Tile(32, 16, 4, 1) if width <= 32 else Tile(16, 16, width // 16, 1)
        return Tiles(tile, tile)
    if width == 128:
        return Tiles(Tile(64, 32, 4, 2) if hopper else Tile(32, 32, 4, 2), Tile(32, 16, 4, 2))
    if not hopper:
        # Outside the A100, a multiprocessor's programs share 100 KB.
        step = 32 if width <= 32 or capability == (8, 0) else 16
        return Tiles(Tile(64, 32, 4, 2), Tile(64, step, 4, 2))
    if width <= 32:
        return Tiles(Tile(64, 32, 2, 2), Tile(32, 32, 2, 3))
    # Each block rotates all the keys before it, which favours taller blocks as the context grows.
    forward = Tile(128, 64, 8, 2, registers=128) if length > 512 and head_dim == 64 else Tile(64, 64, 4, 2)
    return Tiles(forward, Tile(64, 64 if head_dim == 64 else 32, 4, 3))
